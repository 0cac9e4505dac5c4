"""Carries one cycle through to its commit, and decides what becomes of a table that makes it fail."""

import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime

from tailrace.engine.after_cycle.queue import StepQueue
from tailrace.engine.apply.row_writer import WRITING, RouteFailed, WriteResult, WriterTools
from tailrace.engine.apply.schema_keeper import SchemaKeeper
from tailrace.engine.apply.writer import Writer
from tailrace.engine.capture.spill import SpillFiles
from tailrace.engine.context import Context
from tailrace.engine.load.order import FinishedLoad
from tailrace.engine.load.scheduler import LoadScheduler
from tailrace.engine.mend.scheduler import MendScheduler
from tailrace.engine.mend.work import MendWork
from tailrace.engine.plan.protection import possible_swap
from tailrace.engine.tables.evolving import change_due_keys, change_key
from tailrace.engine.tables.layouts import Altered, Mismatch, NewKey, Unconfirmed
from tailrace.engine.tables.route import Route, readers_of
from tailrace.engine.tables.table_states import CycleEffects, TableStates
from tailrace.engine.tuning.cycles import Tuner
from tailrace.engine.tuning.meter import Meter
from tailrace.engine.two_way.direction import direction_of
from tailrace.model.checkpoint import Checkpoint, Counts, CycleRecord
from tailrace.model.errors import BadRow, Locked, Stale, TableError
from tailrace.model.failpoints import failpoint
from tailrace.model.position import Position
from tailrace.model.schema import Table
from tailrace.model.times import EPOCH, from_micros
from tailrace.shape.reference import OutdatedReference
from tailrace.shape.shape import Outcome

log = logging.getLogger(__name__)

_WARN_SECONDS = 60
_SURVEY_FROM = 2
"""Once so many tables have had bad rows in one cycle, one try looks for all the others."""


class _Surveyed(Exception):
    """It rolls back a try that has only looked for bad rows."""

    def __init__(self, tables: Sequence[str]) -> None:
        self.tables = tables


class CycleRunner:
    def __init__(
        self,
        states: TableStates,
        loads: LoadScheduler,
        mends: MendScheduler,
        steps: StepQueue,
        schema: SchemaKeeper,
        context: Context,
        meter: Meter,
        tuner: Tuner,
    ) -> None:
        self.review_after = 0.0
        """No cycle should run until the catalog has been read again since this time."""
        self._states = states
        self._loads = loads
        self._mends = mends
        self._steps = steps
        self._schema = schema
        self._context = context
        self._isolating: set[str] = set()
        self._bad_tables = 0
        """So many tables have each made this cycle start again for a bad row."""
        self._is_survey_due = False
        self._reviewed: dict[str, Table | None] = {}
        """The tables for whose failure in this cycle the catalog has already been asked, as they were then."""
        self._has_confirmed = False
        direction = direction_of(states.plan, states.target, states.checkpoints.target, context.site)
        self._tools = WriterTools(
            direction,
            meter,
            tuner,
            self._isolating,
            self._reviewed,
            self._can_mend,
            states.checkpoints.target.reads_back,
            self._is_confirmed,
            SpillFiles(context.home.folder),
        )
        self._warned_at: dict[str, float] = {}

    def run(
        self,
        start: Position,
        end: Position,
        loads: Sequence[FinishedLoad] = (),
        mends: Sequence[MendWork] = (),
        held: Sequence[str] = (),
    ) -> dict[str, Counts] | None:
        """Returns each table's counts if it committed. If a table fails it does not, and the next call does better.

        With `held`, the cycle is only for those tables, which stand at `start`. The target's position then stays.
        """
        self._forget_outdated_reviews()
        try:
            with self._tools.meter.spending(WRITING):
                result = self._attempt(start, end, loads, mends, held)
        except RouteFailed as failure:
            if failure.route.name in self._states.routes and _is_about_the_key(failure):
                return self._reach_new_key(failure, start, held)
            self._recover(failure)
            return None
        except _Surveyed as survey:
            self._isolate_together(survey.tables)
            return None
        self._bad_tables = 0
        self._reviewed.clear()
        self._has_confirmed = False
        self._tools.direction.committed(result.outcomes)
        for name, outcome in result.outcomes.items():
            self._warn_of_rows(name, outcome)
        self._isolating.difference_update(result.outcomes, (work.name for work in mends))
        self._mends.committed(result.touched, mends, result.mended)
        for load in loads:
            self._loads.joined(load, result.outcomes[load.name].counts)
        change_due_keys(self._states)
        return {name: outcome.counts for name, outcome in result.outcomes.items()}

    def _reach_new_key(self, failure: RouteFailed, start: Position, held: Sequence[str]) -> dict[str, Counts] | None:
        """Commits the transactions that came under the table's old key, if any are left, or else gives it the new."""
        error = failure.error
        if isinstance(error, NewKey) and error.earlier > start.mark:
            return self.run(start, Position(error.earlier, start.resume), held=held)
        change_key(self._states, failure.route.name)
        return None

    def _forget_outdated_reviews(self) -> None:
        """A review that found an alteration may have been followed by another, so the catalog can be asked again."""
        for name, table in list(self._reviewed.items()):
            if self._states.state(name).source != table:
                del self._reviewed[name]
                self._isolating.discard(name)

    def _attempt(
        self,
        start: Position,
        end: Position,
        loads: Sequence[FinishedLoad],
        mends: Sequence[MendWork],
        held: Sequence[str],
    ) -> WriteResult:
        states = self._states
        spool = self._context.spool
        checkpoint = states.checkpoints.draft
        started_at = datetime.now(UTC)
        joining = {
            load.name: states.joining_route(load.name, load.shape, load.evolution, load.mark, load.memory)
            for load in loads
        }
        fresh = spool.segments(start.mark, end.mark) if end > start else []
        # An instalment has brought its table's changes as far as its own mark, and the rest wait for a later cycle.
        earliest = min((load.mark for load in loads if not load.instalment), default=start.mark)
        segments = spool.segments(earliest, end.mark) if earliest < start.mark else fresh
        readers = readers_of(states.routes[name] for name in held) if held else states.readers
        tools = self._tools
        if self._is_survey_due:
            self._is_survey_due = False
            tools = replace(tools, isolating={*states.routes, *joining}, surveys=True)
        begun_at = time.monotonic()
        with states.checkpoints.cycle() as cycle:
            writer = Writer(cycle, start.mark, end.mark, checkpoint, states.policy, tools, self._mends.touched)
            writer.join(loads, joining)
            writer.apply(segments, readers, applied=len(segments) - len(fresh))
            if tools.surveys:
                raise _Surveyed([name for name, outcome in writer.result.outcomes.items() if outcome.rejected])
            for work in mends:
                writer.mend(work, states.routes[work.name])
            written_at = time.monotonic()
            result = writer.result
            checkpoint = _advanced(checkpoint, checkpoint.position if held else end, result)
            mended = {work.name: (work.order.doubt, work.leaves(result.touched[work.name])) for work in mends}
            sent = {load.name: load.instalment.state for load in loads if load.instalment}
            effects = CycleEffects(end, joining, held, result.memories, result.doubts, mended, sent, result.quarantines)
            record = None
            if result.outcomes:
                record = self._record(checkpoint, start, effects, result.outcomes, started_at)
                if result.wrote:
                    record = self._steps.inside(cycle, record)
                failpoint("cycle.written")
            next_states = states.after_cycle(effects)
            rejected = [rejection for outcome in result.outcomes.values() for rejection in outcome.rejected]
            states.checkpoints.commit(cycle, checkpoint, next_states, record, rejected)
        if record:
            failpoint("cycle.committed")
            self._steps.committed(record)
        if record and not loads and not mends:
            self._tell_tuner(record, sum(segment.nbytes for segment in fresh), begun_at, written_at)
        states.committed(effects, next_states)
        return result

    def _record(
        self,
        checkpoint: Checkpoint,
        start: Position,
        effects: CycleEffects,
        outcomes: Mapping[str, Outcome],
        started_at: datetime,
    ) -> CycleRecord:
        tables = {}
        for name, outcome in outcomes.items():
            outcome.counts.quarantined = len(outcome.rejected)
            route = effects.joining.get(name) or self._states.routes[name]
            tables[str(route.destination.name)] = outcome.counts
        return CycleRecord(
            id=checkpoint.cycle_id,
            from_position=start.mark,
            to_position=effects.end.mark,
            started_at=started_at,
            committed_at=datetime.now(UTC),
            source_committed_at=checkpoint.source_committed_at,
            tables=tables,
        )

    def _tell_tuner(self, record: CycleRecord, nbytes: int, begun_at: float, written_at: float) -> None:
        tuner = self._tools.tuner
        now = time.monotonic()
        rows = sum(counts.read for counts in record.tables.values())
        is_behind = self._context.spool.first_after(record.to_position) is not None and nbytes >= tuner.cycle_bytes
        tuner.cycled(nbytes, rows, now - begun_at, now - written_at, is_behind)

    def _warn_of_rows(self, name: str, outcome: Outcome) -> None:
        counts = outcome.counts
        route = self._states.routes.get(name)
        # While a table is in doubt, changes are expected not to fit.
        is_expected = not route or bool(route.state.doubts) or route.shape.table.inexact
        has_drifted = not is_expected and (counts.unmatched or (name in self._isolating and not outcome.rejected))
        if not has_drifted and not counts.quarantined:
            return
        if time.monotonic() - self._warned_at.get(name, -_WARN_SECONDS) <= _WARN_SECONDS:
            return
        self._warned_at[name] = time.monotonic()
        if has_drifted:
            fix = "`tailrace verify TASK --repair` finds and mends any drift."
            target = self._states.target
            if counts.unmatched:
                log.warning("%s: %d updates or deletes found no row on %s. %s", name, counts.unmatched, target, fix)
            else:
                log.warning("%s: an insert met a row that was in its way on %s, and replaced it. %s", name, target, fix)
        if counts.quarantined:
            first = outcome.rejected[0]
            log.warning("%d rows quarantined in tailrace_exceptions. The first: %s", counts.quarantined, first)

    def _recover(self, failure: RouteFailed) -> None:
        """It first asks the catalog, since a schema change that we have yet to follow explains most failures."""
        name = failure.route.name
        error = failure.error
        if isinstance(error, Locked):
            self._loads.postpone(name)
        elif isinstance(error, TableError) and self._schema.make_way():
            # The target has been changed, so the same cycle is tried again.
            pass
        elif isinstance(error, BadRow) and failure.route.state.doubts and name not in self._isolating:
            self._isolating.add(name)
        elif isinstance(error, Unconfirmed):
            self._has_confirmed = True
            self.review_after = time.monotonic()
            self._context.watcher.request()
        elif isinstance(error, Altered) and name in self._states.routes:
            self._states.altered.add(name)
            self.review_after = time.monotonic()
            self._context.watcher.request(new_plan=True)
        elif isinstance(error, Mismatch | TableError) and name not in self._reviewed:
            self._reviewed[name] = self._states.state(name).source
            self.review_after = time.monotonic()
            self._context.watcher.request()
        elif isinstance(error, OutdatedReference) and name in self._states.routes:
            self._states.forget_references(name)
        elif isinstance(error, Stale):
            self._recover_stale(failure.route, error)
        elif isinstance(error, BadRow) and self._tools.direction.retries_bad_row(name):
            # An application may just have written that key, which the next try finds.
            pass
        elif isinstance(error, BadRow) and name not in self._isolating:
            self._isolating.add(name)
            self._bad_tables += 1
            # Where applications write too, a refusal may be a lost race, which only an ordinary try can tell.
            self._is_survey_due = self._bad_tables >= _SURVEY_FROM and not self._states.policy.applications_write
        else:
            self._states.refuse(name, error)

    def _isolate_together(self, names: Sequence[str]) -> None:
        """Takes the steps that `_recover` takes for a bad row, with one reading of the catalog for all the tables."""
        for name in names:
            state = self._states.state(name)
            # A refusal may be the only sign that a table's key has changed.
            if name in self._isolating or state.old_key is not None:
                continue
            self._isolating.add(name)
            self._reviewed[name] = state.source
        self.review_after = time.monotonic()
        self._context.watcher.request()

    def _is_confirmed(self, described_at: float) -> bool:
        """The catalog is asked only once in a cycle, or a table that is analysed all the time would stop them all."""
        if not described_at or self._has_confirmed:
            return True
        reading = self._context.watcher.reading
        return reading.plan is self._states.plan and reading.read_at > described_at

    def _can_mend(self, route: Route, whole_table: bool) -> bool:
        states = self._states
        return states.policy.mends and not (whole_table and possible_swap(route.shape, states.plan.lineages))

    def _recover_stale(self, route: Route, error: Stale) -> None:
        """The table is in a doubt that no mend can remove."""
        states = self._states
        if swap := possible_swap(route.shape, states.plan.lineages):
            states.suspend(route.name, swap)
        elif route.name in states.routes:
            states.start_load(route.name, error.message)
        else:
            self._loads.start_again(route.name)


def _is_about_the_key(failure: RouteFailed) -> bool:
    """Where the log has whole rows, the only sign of a new key may be a row that the old one does not allow."""
    return failure.route.state.old_key is not None and isinstance(failure.error, NewKey | BadRow)


def _advanced(checkpoint: Checkpoint, position: Position | None, result: WriteResult) -> Checkpoint:
    applied_at = checkpoint.source_committed_at
    if result.last_time is not None:
        applied_at = max(from_micros(result.last_time), applied_at or EPOCH)
    cycle_id = checkpoint.cycle_id + 1 if result.outcomes else checkpoint.cycle_id
    return replace(
        checkpoint, position=position, source_committed_at=applied_at, cycle_id=cycle_id, next_seq=result.next_seq
    )
