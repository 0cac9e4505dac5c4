"""Writes one cycle's rows: joins finished loads, takes the spool's changes through their routes, and adds mends."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from tailrace.engine.apply.gathering import Gathering
from tailrace.engine.apply.row_writer import RouteFailed, RowWriter, WriteResult, WriterTools
from tailrace.engine.capture.spool import Segment
from tailrace.engine.load.order import FinishedLoad
from tailrace.engine.mend.recount import Recount, after_recount, doubts_about_groups
from tailrace.engine.mend.touched import Touched
from tailrace.engine.mend.work import MendWork
from tailrace.engine.plan.policy import Policy
from tailrace.engine.tables.archive import archived_scopes, sparing_archived, without_archived, without_former_parts
from tailrace.engine.tables.layouts import Conformed, Mismatch, NewKey, Unconfirmed, conform_own, without_alterations
from tailrace.engine.tables.residues import without_residues
from tailrace.engine.tables.route import Route, readers_of
from tailrace.engine.tables.stale import doubts_of
from tailrace.model.batch import Batch, Op, constant
from tailrace.model.checkpoint import Checkpoint, Counts
from tailrace.model.destination import Mode
from tailrace.model.errors import Locked, Stale, TableError
from tailrace.model.foreign_keys import declared_keys
from tailrace.model.scope import Doubt
from tailrace.model.target import Cycle
from tailrace.model.times import to_micros
from tailrace.model.together import Join, TableFailed, WritingTogether
from tailrace.shape.shape import Outcome

_Delivery = tuple[Route, Batch, str]
"""A route takes those of the batch's changes that come after this mark."""


class Writer:
    """It changes nothing but the cycle, and takes the changes whose marks lie in (after, through]."""

    def __init__(
        self,
        cycle: Cycle,
        after: str,
        through: str,
        checkpoint: Checkpoint,
        policy: Policy,
        tools: WriterTools,
        touched: dict[str, Touched],
    ) -> None:
        self.result = WriteResult(checkpoint.next_seq, touched)
        self._applied_at = checkpoint.source_committed_at
        self._cycle = cycle
        self._after = after
        self._through = through
        self._policy = policy
        self._tools = tools
        self._rows = RowWriter(cycle, through, checkpoint, policy, tools, self.result)
        self._gathering = Gathering(self._rows, through, policy, tools)
        self._joined: list[Route] = []
        self._cuts: list[str] = []
        """Those of `_cuts_for_cascades` that are still ahead."""
        self._under_old_key: dict[str, set[str]] = defaultdict(set)
        """The marks of the changes taken so far, for each table whose key is about to change."""

    def join(self, loads: Sequence[FinishedLoad], routes: Mapping[str, Route]) -> None:
        joins = []
        for load in loads:
            route = routes[load.name]
            self.result.outcomes[route.name] = Outcome(replace(load.counts), list(load.rejected))
            self._rows.quarantined.loaded(route, load.rejected)
            if load.instalment and not load.instalment.is_first:
                self._continue_load(route, load.instalment.changes)
            if load.loader and route.destination.mode is Mode.CHANGES:
                load.loader.number_changes(load.mark, self.result.next_seq)
                self.result.next_seq += 2 * load.counts.written
            if load.loader:
                joins.append((route, Join(load.loader, load.time)))
            with self._rows.blaming(route):
                for read_batch in load.batches:
                    self._rows.hook.write(route, read_batch(), load.replacing)
                for doubt in load.doubts:
                    self._rows.doubt(route, doubt)
            self._joined.append(route)
        if joins:
            self._join_loaders(joins)
            self.result.wrote = True

    def _join_loaders(self, joins: Sequence[tuple[Route, Join]]) -> None:
        if isinstance(self._cycle, WritingTogether) and self._cycle.saves_trips:
            try:
                self._cycle.join_all([join for _, join in joins])
            except TableFailed as failure:
                route = next(route for route, _ in joins if route.destination.name == failure.table)
                raise RouteFailed(route, failure.error) from failure.error
            return
        for route, join in joins:
            try:
                self._cycle.join(*join)
            except (Stale, TableError, Locked) as error:
                raise RouteFailed(route, error) from error

    def _continue_load(self, route: Route, changes: Sequence[Callable[[], Batch]]) -> None:
        self._rows.continuing.add(route.name)
        for read_batch in changes:
            with self._rows.blaming(route):
                self._gathering.add(route, read_batch())
            if self._gathering.is_enough():
                self._gathering.flush()
        self._gathering.flush()
        self._gathering.flush_netted()

    def apply(self, segments: Sequence[Segment], readers: Mapping[str, Sequence[Route]], applied: int) -> None:
        """The first `applied` segments are only for the tables that have just joined."""
        joined = readers_of(self._joined)
        routes = [route for found in (readers, joined) for routes in found.values() for route in routes]
        self._cuts = _cuts_for_cascades(routes)
        self._rows.begin_holding()
        for index, segment in enumerate(segments):
            self._take_segment(segment, readers if index >= applied else {}, joined)
            if self._gathering.is_enough():
                self._gathering.flush()
        self._gathering.flush()
        self._gathering.flush_netted()
        self._rows.end_holding()
        for route, write in self._rows.hook.last_writes(routes):
            with self._rows.blaming(route):
                write()

    def mend(self, work: MendWork, route: Route) -> None:
        """Comes after `apply`. The rows are ordinary changes, at the cycle's end and no earlier than any before."""
        result = self.result
        applied_at = to_micros(self._applied_at) if self._applied_at else 0
        time = max(work.result.time, applied_at, result.last_time or 0)
        written_before = result.outcomes[route.name].counts.written if route.name in result.outcomes else 0
        self._rows.passing.discard(route.name)
        with self._rows.blaming(route):
            if work.rejected:
                result.outcomes[route.name].rejected += work.rejected
                self._rows.refuse_bad_rows(route)
                self._rows.quarantined.read_again(route, work.rejected, result.touched[route.name])
            # A partition may have been dropped since the step began.
            raised = result.doubts.get(route.name, []) if self._policy.keeps_partitions else []
            archived = [] if route.shape.aggregate else archived_scopes(route.state, route.shape, raised)
            found = self._mending_changes(work, route, time)
            for batch in filter(len, (without_archived(batch, archived, route.destination) for batch in found)):
                marks = constant(self._through, len(batch))
                times = np.full(len(batch), time, np.int64)
                table = route.shape.table.id
                changes = replace(batch, table=table, marks=marks, times=times, layout=route.destination.names)
                self._rows.write_now(route, without_residues(changes, route.state), mending=True)
            cancelled = work.cancelled_out(result.touched[route.name])
            self._rows.doubt_keys(route, cancelled, "the changes of a row that was in doubt cancelled out")
        written = result.outcomes[route.name].counts.written if route.name in result.outcomes else 0
        result.mended[route.name] = Counts(written=written - written_before)

    def _take_segment(
        self, segment: Segment, streaming: Mapping[str, Sequence[Route]], joined: Mapping[str, Sequence[Route]]
    ) -> None:
        is_wanted = any(table in streaming or table in joined for table in segment.tables)
        if not is_wanted and not self._rows.hook.reads_every_segment:
            return
        self._follow_references(segment, streaming, self._after)
        self._follow_references(segment, joined, "")
        deliveries: Iterable[_Delivery] = self._deliveries(segment, streaming, joined)
        if self._cuts:
            deliveries = self._take_through_cuts(list(deliveries), segment)
        for route, batch, after in deliveries:
            self._take(route, batch, after, segment)

    def _take_through_cuts(self, deliveries: list[_Delivery], segment: Segment) -> list[_Delivery]:
        """Takes the changes up to each cut that the segment passes, and settles their cascades. Returns the rest."""
        last_mark = max((batch.marks[-1].as_py() for _, batch, _ in deliveries), default="")
        while self._cuts and self._cuts[0] < last_mark:
            cut = self._cuts.pop(0)
            for route, batch, after in deliveries:
                if len(earlier := batch.between("", cut)):
                    self._take(route, earlier, after, segment)
            self._gathering.flush_children()
            deliveries = [(route, batch, max(after, cut)) for route, batch, after in deliveries]
        return deliveries

    def _deliveries(
        self, segment: Segment, streaming: Mapping[str, Sequence[Route]], joined: Mapping[str, Sequence[Route]]
    ) -> Iterator[_Delivery]:
        later = []
        for batch in self._rows.hook.incoming(segment.batches(), self._after, self._through):
            for route in streaming.get(batch.table, ()):
                # A segment keeps no order between tables, and one that gave up its name had its changes first.
                if batch.table == route.shape.table.id and route.former_tables:
                    later.append((route, batch, self._after))
                else:
                    yield route, batch, self._after
            for route in joined.get(batch.table, ()):
                yield route, batch, route.state.since
        yield from later

    def _follow_references(self, segment: Segment, readers: Mapping[str, Sequence[Route]], after: str) -> None:
        routes = {route.name: route for table in segment.tables for route in readers.get(table, ())}
        for name, route in routes.items():
            if route.shape.lookups:
                with self._rows.blaming(route):
                    memory = self._rows.memory(route)
                    self.result.memories[name] = self._gathering.following.take(route, memory, segment, after)

    def _take(self, route: Route, batch: Batch, after: str, segment: Segment) -> None:
        batch = batch.between(max(after, route.state.since), self._through)
        if not len(batch):
            return
        self.result.last_time = max(self.result.last_time or 0, int(batch.times[-1]))
        if not route.owns(batch.table):
            return
        omitted = segment.omitted[batch.table]
        with self._rows.blaming(route):
            if batch.ops.max() == Op.ALTER:
                batch = without_alterations(batch, route)
            if batch.cascades and batch.table == route.shape.table.id:
                batch = self._gathering.cascades.take(route, batch)
            if route.state.archived and route.owns(batch.table):
                batch = sparing_archived(batch, route.destination)
            if len(batch) and batch.ops.max() == Op.STALE:
                batch = self._without_stale(route, batch)
            if len(batch):
                self._take_own(route, batch, omitted)

    def _take_own(self, route: Route, batch: Batch, omitted: frozenset[str]) -> None:
        batch = without_former_parts(batch, route.state)
        table = route.shape.table
        if self._policy.keeps_partitions and batch.table == table.id and not batch.parts <= table.parts:
            reason = "a partition came and went, whose bounds were never seen"
            if route.name not in self._tools.reviewed:
                raise Mismatch(reason)
            self._rows.doubt(route, Doubt(reason, mark=self._through, partition_dropped=True))
        if batch.relation and not self._tools.is_confirmed(batch.relation.repeated_at):
            raise Unconfirmed("the log described it again")
        try:
            for found in conform_own(batch, route, omitted):
                self._doubt_unconformed(route, found, batch.marks[-1].as_py())
                if route.state.old_key:
                    self._under_old_key[route.name].update(found.batch.marks.unique().to_pylist())
                self._gathering.add(route.writing_kept(found.kept), found.batch)
        except NewKey as error:
            earlier = (mark for mark in self._under_old_key[route.name] if mark < error.mark)
            raise NewKey(error.mark, max(earlier, default="")) from None

    def _doubt_unconformed(self, route: Route, found: Conformed, mark: str) -> None:
        if found.doubt:
            is_known = any(doubt.scope.is_whole_table and doubt.mark >= mark for doubt in route.state.doubts)
            if found.may_be_explained and not is_known and route.name not in self._tools.reviewed:
                raise Mismatch(found.doubt)
            self._rows.doubt(route, Doubt(found.doubt, found.scope, mark))

    def _without_stale(self, route: Route, batch: Batch) -> Batch:
        for doubt in doubts_of(batch, route.shape.table.name):
            self._rows.doubt(route, doubt)
        return batch.take(~batch.is_op(Op.STALE))

    def _mending_changes(self, work: MendWork, route: Route, time: int) -> Iterable[Batch]:
        touched = self.result.touched[route.name]
        if not isinstance(work.result, Recount):
            return work.changes(touched)
        memory = self._rows.memory(route)
        assert memory.groups
        groups, batch, lost = after_recount(work.order, work.result, memory.groups, touched, self._through, time)
        self.result.memories[route.name] = replace(memory, groups=groups)
        self._rows.raise_own(route, doubts_about_groups(lost, route.shape, (), self._through))
        return [batch]


def _cuts_for_cascades(routes: Iterable[Route]) -> list[str]:
    """Returns, in order, the marks at which a child table may lose a column that the target keeps.

    Its changes from either side are written apart, and a cascade can be derived only until later ones are written.
    """
    cuts: set[str] = set()
    for route in routes:
        transition = route.state.transition
        if transition and transition.kept and declared_keys(route.shape.table):
            cuts.update(stretch.through for stretch in transition.stretches)
    return sorted(cuts)
