"""Gathers each table's changes within a cycle, so that many are shaped, netted and written together."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import pyarrow.compute as pc

from tailrace.engine.apply.cascades import Cascades, Unwritten
from tailrace.engine.apply.row_writer import SHAPING, RowWriter, WriterTools
from tailrace.engine.apply.unknown_cells import incomplete_updates, without_incomplete_inserts
from tailrace.engine.lookups.following import Following
from tailrace.engine.mend.recount import doubts_after_tally
from tailrace.engine.mend.touched import with_passing_keys_deleted, without_idle_updates
from tailrace.engine.plan.policy import Policy
from tailrace.engine.tables.route import Route
from tailrace.engine.tuning.cycles import write_bytes
from tailrace.model.batch import Batch, Op, Rows
from tailrace.model.destination import Mode
from tailrace.model.fold import complete, fold
from tailrace.model.position import LAST_MARK
from tailrace.shape.shape import Outcome

_NET_BYTES = 256 << 20


@dataclass
class _Gathered:
    """One table's changes that wait to be written together."""

    route: Route
    batches: list[Batch]


class Gathering:
    def __init__(self, rows: RowWriter, through: str, policy: Policy, tools: WriterTools) -> None:
        self.cascades = Cascades(policy, rows.find)
        self.following = Following(through, tools.reviewed)
        self._rows = rows
        self._result = rows.result
        self._through = through
        self._policy = policy
        self._tools = tools
        self._gathered: dict[str, _Gathered] = {}
        self._gathered_bytes = 0
        self._netted: dict[str, tuple[Route, Batch]] = {}
        self._flushed_early: dict[str, str] = {}
        """The tables that were written in the middle of a segment, and the mark of the last such change."""

    def add(self, route: Route, batch: Batch) -> None:
        if not len(batch):
            return
        through = route.passes_bad_rows_through if route.state.doubts else ""
        if through and batch.marks[0].as_py() <= through:
            self._rows.passing.add(route.name)
            self._add_to_gathered(route, batch.between("", through))
            batch = batch.between(through, LAST_MARK)
        if len(batch):
            if route.name in self._rows.passing:
                self._flush_early(route)
                self._rows.passing.discard(route.name)
            self._add_to_gathered(route, batch)

    def is_enough(self) -> bool:
        """Inserts have nothing to fold, so a good amount of them is written without being copied to join more."""
        share = self._gathered_bytes / write_bytes()
        if share < 0.25:
            return False
        batches = (batch for gathered in self._gathered.values() for batch in gathered.batches)
        return share >= 1 or not any(batch.has_old.any() for batch in batches)

    def _add_to_gathered(self, route: Route, batch: Batch) -> None:
        if self._waits_with_other_columns(route):
            self._flush_early(route)
        self._gathered.setdefault(route.name, _Gathered(route, [])).batches.append(batch)
        self._gathered_bytes += batch.nbytes

    def _waits_with_other_columns(self, route: Route) -> bool:
        """Changes from before a column was dropped are written apart from those after."""
        if not route.state.transition:
            return False
        waiting = [self._gathered[route.name].route] if route.name in self._gathered else []
        waiting += [self._netted[route.name][0]] if route.name in self._netted else []
        return any(other.shape.names != route.shape.names for other in waiting)

    def flush(self) -> None:
        for route in self.following.routes.values():
            if route.name not in self._gathered:
                self._add_to_gathered(route, Batch.of(route.shape.table.id, Op.INSERT, Rows(0), "", 0))
        self._write_gathered(list(self._gathered))
        self._gathered_bytes = 0
        if sum(batch.nbytes for _, batch in self._netted.values()) > _NET_BYTES:
            self.flush_netted()

    def flush_children(self) -> None:
        """Writes only the tables that cascades may have reached, so it may come in the middle of a segment."""
        self._write_gathered([name for name in self._gathered if name in self.cascades.routes])

    def _write_gathered(self, names: Sequence[str]) -> None:
        children = {}
        with self._rows.writing_together():
            for name in names:
                gathered = self._gathered[name]
                route = gathered.route
                with self._rows.blaming(route), self._tools.meter.spending(SHAPING + route.name):
                    batch = self._shaped(gathered)
                    if route.name in self.cascades.routes:
                        # This route may have a column that the source has dropped since.
                        self.cascades.routes[route.name] = route
                        children[route.name] = batch
                    else:
                        self._write_shaped(route, batch)
        if self.cascades.routes:
            self._write_children(children)
        for name in names:
            del self._gathered[name]

    def _flush_early(self, route: Route) -> None:
        """Writes what one table has gathered, because its next changes cannot be written together with those."""
        if gathered := self._gathered.pop(route.name, None):
            self._flushed_early[route.name] = max(pc.max(batch.marks).as_py() or "" for batch in gathered.batches)
            self._write_shaped(gathered.route, self._shaped(gathered))
        self.flush_netted()

    def _shaped(self, gathered: _Gathered) -> Batch:
        route = gathered.route
        batch = self._shape(route, Batch.concat(gathered.batches))
        return self._with_looked_up(route, batch) if route.name in self.following.routes else batch

    def _with_looked_up(self, route: Route, shaped: Batch) -> Batch:
        # The target's rows are a safe start only if it has had every earlier change, and none is still to be derived.
        can_find = (
            route.name not in self._flushed_early
            and route.name not in self.cascades.routes
            and not self._policy.settings.net
        )
        shaped, doubts = self.following.settle(route, shaped, partial(self._rows.find, route) if can_find else None)
        self._rows.raise_own(route, doubts)
        return shaped

    def _note_tallied(self, route: Route, outcome: Outcome) -> None:
        """Keeps what a recount that is under way will need, and asks for one where it is due."""
        result = self._result
        if touched := result.touched.get(route.name):
            result.touched[route.name] = replace(touched, tallied=(*touched.tallied, *outcome.tallied))
        present = self._rows.doubts_about(route)
        doubts = doubts_after_tally(outcome, route.shape, self._rows.memory(route), present, self._through)
        self._rows.raise_own(route, doubts)
        outcome.tallied.clear()
        outcome.uncounted.clear()

    def _write_children(self, shaped: Mapping[str, Batch]) -> None:
        """Writes the tables that cascades may have reached, each with the changes that are derived for it."""
        unwritten = {}
        for name, route in self.cascades.routes.items():
            if self._waits_with_other_columns(route):
                self.flush_netted()
            self._rows.write_held(name)
            nothing = replace(Batch.of(route.shape.table.id, Op.INSERT, Rows(0), "", 0), layout=route.destination.names)
            unwritten[name] = Unwritten(
                earlier=self._netted[name][1] if name in self._netted else nothing,
                logged=shaped.get(name, nothing),
                doubts=self._rows.doubts_about(route),
                written_through=self._flushed_early.get(name, ""),
                reads_back=self._tools.reads_back(route.destination),
            )
        with self._rows.writing_together():
            for route, batch, doubts in self.cascades.settle(unwritten):
                with self._rows.blaming(route):
                    for doubt in doubts:
                        self._rows.doubt(route, doubt)
                    if len(batch):
                        derived = len(batch) - len(unwritten[route.name].logged)
                        self._result.outcomes[route.name].counts.read += derived
                        self._write_shaped(route, batch)

    def _shape(self, route: Route, logged: Batch) -> Batch:
        outcome = self._result.outcomes[route.name]
        rejected_before = len(outcome.rejected)
        keeps_history = route.destination.mode.keeps_history
        batch, memory = route.shape.changes(logged, self._rows.memory(route), outcome, whole_old=keeps_history)
        self._result.memories[route.name] = memory
        if outcome.tallied:
            self._note_tallied(route, outcome)
        self._rows.refuse_bad_rows(route)
        rejected = outcome.rejected[rejected_before:]
        if self._rows.is_holding and (rejected or logged.is_op(Op.TRUNCATE).any()):
            # Quarantined rows are followed in the order of their changes.
            self._rows.write_held(route.name)
        self._rows.quarantined.shaped(route, logged, rejected)
        while outcome.underived:
            self._rows.doubt_keys(
                route, outcome.underived.pop(), "the log left out a value from which a column is derived"
            )
        batch, keys = without_incomplete_inserts(batch, route.destination)
        self._rows.doubt_keys(route, keys, "the log left out a value of a new row")
        return batch

    def _write_shaped(self, route: Route, batch: Batch) -> None:
        if route.state.doubts:
            moved = incomplete_updates(batch, route.destination, moved_only=True)
            self._rows.doubt_keys(route, moved, "a row that was in doubt changed its key")
        table = route.destination
        is_netted = self._policy.settings.net or (route.shape.rekeyed and not table.mode.keeps_history)
        touched = self._result.touched.get(route.name)
        if touched and len(noted := without_idle_updates(batch, table) if is_netted else batch):
            touched = touched.after(noted)
            self._result.touched[route.name] = touched.before_netting(noted) if is_netted else touched
        if is_netted:
            self._add_to_netted(route, batch)
        elif len(batch):
            if touched and table.key and table.mode is Mode.MIRROR and self._rows.will_be_compared(route):
                batch = with_passing_keys_deleted(batch, table)
            self._rows.hook.write(route, batch)

    def _add_to_netted(self, route: Route, batch: Batch) -> None:
        table = route.destination
        if route.name in self._netted:
            batch = Batch.concat([self._netted[route.name][1], batch])
        if route.shape.rekeyed:
            # The user's own key need be unique only between transactions, so rows are first netted by value.
            batch = fold(batch, (), route.shape.compared)
        if self._policy.settings.net:
            batch = fold(complete(batch, table.key, table.names), table.key, table.names)
        self._netted[route.name] = (route, batch)

    def flush_netted(self) -> None:
        with self._rows.writing_together():
            for route, batch in self._netted.values():
                left = without_idle_updates(batch, route.destination)
                if touched := self._result.touched.get(route.name):
                    self._result.touched[route.name] = touched.after_netting(left)
                if len(left):
                    with self._rows.blaming(route):
                        self._rows.write(route, left)
        self._netted = {}
