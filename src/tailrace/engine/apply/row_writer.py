"""Hands one cycle's shaped rows to the target, and keeps account of what became of them: counts, bad rows, doubts."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field

from tailrace.engine.apply.held_writes import HeldWrites
from tailrace.engine.apply.quarantined import QuarantinedRows
from tailrace.engine.apply.unknown_cells import are_for_missing_cells, incomplete_updates
from tailrace.engine.capture.spill import SpillFiles
from tailrace.engine.mend.touched import Touched
from tailrace.engine.plan.policy import Policy
from tailrace.engine.tables.bad_rows import refuse_bad_rows
from tailrace.engine.tables.doubts import scope_of_keys
from tailrace.engine.tables.route import Route
from tailrace.engine.tuning.cycles import Tuner
from tailrace.engine.tuning.meter import Meter
from tailrace.engine.two_way.direction import Direction
from tailrace.model.batch import Batch, Rows
from tailrace.model.checkpoint import Checkpoint, Counts
from tailrace.model.destination import Destination, Mode
from tailrace.model.errors import Locked, Stale, TableError
from tailrace.model.quarantine import Quarantine
from tailrace.model.read_ahead import ReadingAhead
from tailrace.model.schema import TableName
from tailrace.model.scope import Doubt
from tailrace.model.search import Reference
from tailrace.model.target import Care, Cycle, Written
from tailrace.model.together import TableFailed, Write, WritingTogether
from tailrace.shape.shape import Memory, Outcome

WRITING = "writing"
SHAPING = "shaping "
"""These two are activities on the meter. A table's name follows the second."""


class RouteFailed(Exception):
    """The cycle must be tried again, with something done about this route."""

    def __init__(self, route: Route, error: Stale | TableError | Locked) -> None:
        self.route = route
        self.error = error


@dataclass(frozen=True)
class WriterTools:
    """What the writers of one target share, from cycle to cycle."""

    direction: Direction
    meter: Meter
    tuner: Tuner
    isolating: Collection[str]
    """The tables that raised `BadRow` at an earlier try of this cycle."""
    reviewed: Collection[str]
    """The tables about which the catalog has been asked during this cycle."""
    can_mend: Callable[[Route, bool], bool]
    """Whether a doubt about the table, or about all of it, can be left to a mend."""
    reads_back: Callable[[Destination], bool]
    is_confirmed: Callable[[float], bool]
    """Whether a table that the log described again at this time can be taken to be the one that we know."""
    spill: SpillFiles
    surveys: bool = False
    """This try only looks for bad rows and is then rolled back, so it goes on past them."""


@dataclass
class WriteResult:
    """What the cycle has done, if it commits. The mappings are by table name."""

    next_seq: int
    touched: dict[str, Touched]
    outcomes: dict[str, Outcome] = field(default_factory=lambda: defaultdict(Outcome))
    memories: dict[str, Memory] = field(default_factory=dict)
    doubts: dict[str, list[Doubt]] = field(default_factory=dict)
    quarantines: dict[str, Quarantine] = field(default_factory=dict)
    mended: dict[str, Counts] = field(default_factory=dict)
    """What the mends wrote. It is in `outcomes` too."""
    wrote: bool = False
    last_time: int | None = None
    """The commit time of the last change."""


class RowWriter:
    def __init__(
        self,
        cycle: Cycle,
        through: str,
        checkpoint: Checkpoint,
        policy: Policy,
        tools: WriterTools,
        result: WriteResult,
    ) -> None:
        self.result = result
        self.hook = tools.direction.begin(cycle, checkpoint.cycle_id + 1, self.write)
        self.quarantined = QuarantinedRows(result.quarantines, checkpoint.cycle_id + 1)
        self.continuing: set[str] = set()
        """The tables whose loads go on in this cycle, after an earlier instalment."""
        self.passing: set[str] = set()
        """The tables whose changes on their way are from before `Route.passes_bad_rows_through`."""
        self._cycle = cycle
        self._through = through
        self._policy = policy
        self._tools = tools
        self._held: HeldWrites | None = None
        self._together: dict[TableName, tuple[Route, Write]] | None = None
        """These writes wait to share their round trips. It is None while writes are made at once."""
        self._passed: dict[str, int] = {}
        """How many of each table's rejected rows were passed over."""

    @contextmanager
    def blaming(self, route: Route) -> Iterator[None]:
        try:
            yield
        except (Stale, TableError) as error:
            raise RouteFailed(route, error) from error

    def doubt(self, route: Route, doubt: Doubt) -> None:
        if not self._tools.can_mend(route, doubt.scope.is_whole_table):
            raise Stale(doubt.reason)
        self.result.doubts.setdefault(route.name, []).append(doubt)

    def doubt_keys(self, route: Route, keys: Rows, reason: str) -> None:
        if len(keys):
            self.doubt(route, Doubt(reason, scope_of_keys(keys, route.shape), self._through))

    def raise_own(self, route: Route, doubts: Sequence[Doubt]) -> None:
        """For doubts that come from the shape, so that nothing has happened behind the log."""
        if doubts:
            self.result.doubts.setdefault(route.name, []).extend(doubts)

    def doubts_about(self, route: Route) -> list[Doubt]:
        return [*route.state.doubts, *self.result.doubts.get(route.name, ())]

    def will_be_compared(self, route: Route) -> bool:
        return bool(self.doubts_about(route)) and self._tools.reads_back(route.destination)

    def memory(self, route: Route) -> Memory:
        return self.result.memories.get(route.name, route.memory)

    def find(self, route: Route, reference: Reference, values: Rows, limit: int) -> Rows | None:
        self.write_held(route.name)
        with self.blaming(route):
            return self._cycle.find(route.destination, reference, values, limit)

    def refuse_bad_rows(self, route: Route) -> None:
        rejected = self.result.outcomes[route.name].rejected
        if route.name in self.passing and not self._policy.quarantines:
            # A version that a history cannot hold is at least kept among the exceptions.
            if not route.destination.mode.keeps_history:
                rejected.clear()
            self._passed[route.name] = len(rejected)
        goes_on = self._policy.quarantines or self._tools.surveys
        refuse_bad_rows(rejected[self._passed.get(route.name, 0) :], goes_on)

    def begin_holding(self) -> None:
        """From now on, writes wait if the target can read ahead for all of them at once."""
        if isinstance(self._cycle, ReadingAhead):
            self._held = HeldWrites(self._cycle, self._tools.spill)

    @property
    def is_holding(self) -> bool:
        return self._held is not None

    def end_holding(self) -> None:
        self.write_held()
        self._held = None

    @contextmanager
    def writing_together(self) -> Iterator[None]:
        """The writes that are made meanwhile may wait until the end, or until `write_held`."""
        saves_trips = isinstance(self._cycle, WritingTogether) and self._cycle.saves_trips
        # Two-way replication reads and writes the target by itself, between these writes.
        if not saves_trips or self._policy.applications_write or self._together is not None:
            yield
            return
        self._together = {}
        try:
            yield
            self._write_together()
        finally:
            self._together = None

    def _write_together(self) -> None:
        if not self._together:
            return
        assert isinstance(self._cycle, WritingTogether)
        waiting = self._together
        self._together = {}
        try:
            with self._tools.meter.spending(WRITING):
                results = self._cycle.write_all([write for _, write in waiting.values()])
        except TableFailed as failure:
            route, _ = waiting[failure.table]
            with self.blaming(route):
                raise failure.error from failure.error.__cause__
        for (route, write), written in zip(waiting.values(), results, strict=True):
            with self.blaming(route):
                self._account(route, write.batch, written)

    def write(self, route: Route, batch: Batch) -> None:
        isolate = route.name in self._tools.isolating
        # What becomes of a bad row in a table that is in doubt depends on how far the cycle has come.
        if self._held and not (isolate and route.state.doubts):
            self._held.add(route, batch, Care(isolate=isolate, overwrite=self._may_overwrite(route)))
        else:
            self.write_now(route, batch)

    def write_held(self, name: str | None = None) -> None:
        if name is None or any(route.name == name for route, _ in (self._together or {}).values()):
            self._write_together()
        if self._held:
            for route, batch in self._held.release(name):
                with self.blaming(route):
                    self.write_now(route, batch)

    def write_now(self, route: Route, batch: Batch, mending: bool = False) -> None:
        """Within `writing_together`, a write that expects no bad rows still waits for those of other tables."""
        table = route.destination
        if self._together and table.name in self._together:
            self._write_together()
        isolate = route.name in self._tools.isolating
        is_tuned = table.mode is Mode.MIRROR and not isolate and not self._policy.applications_write
        applying = self._tools.tuner.applying(route.name, batch) if is_tuned else nullcontext(False)
        overwrite = self._may_overwrite(route)
        if isolate and not overwrite and not mending and table.mode is not Mode.CHANGES:
            overwrite = self._makes_way(route, batch)
        first_seq = self.result.next_seq
        self.result.next_seq += 2 * len(batch)
        with self._tools.meter.spending(WRITING), applying as replaces_rows:
            care = Care(first_seq, isolate, overwrite, replaces_rows, mending, route.name in self.continuing)
            if self._together is not None and not isolate:
                self._together[table.name] = (route, Write(table, batch, care))
                return
            written = self._cycle.write(table, batch, care)
        self._account(route, batch, written)

    def _account(self, route: Route, batch: Batch, written: Written) -> None:
        result = self.result
        result.wrote = True
        outcome = result.outcomes[route.name]
        outcome.counts.written += written.rows
        if not route.shape.table.inexact:
            outcome.counts.unmatched += written.unmatched
        outcome.rejected += written.rejected
        is_log_in_doubt = route.destination.mode is Mode.CHANGES and self.will_be_compared(route)
        if written.rejected and is_log_in_doubt and are_for_missing_cells(written.rejected, batch, route.destination):
            # Those changes are kept among the exceptions, and a mend brings their rows.
            written.incomplete += len(written.rejected)
            if not self._policy.quarantines:
                self._passed[route.name] = len(outcome.rejected)
        self.refuse_bad_rows(route)
        self.quarantined.written(route, batch, written.rejected)
        if written.incomplete and not self._policy.applications_write:
            keys = incomplete_updates(batch, route.destination)
            self.doubt_keys(route, keys, "an update found no row, and the log left out its unchanged values")

    def _may_overwrite(self, route: Route) -> bool:
        if route.shape.table.inexact:
            return True
        # Under the user's own key, the row in the way may be one that is about to move.
        return not route.shape.rekeyed and not self._policy.applications_write

    def _makes_way(self, route: Route, batch: Batch) -> bool:
        """A row in the way may be one that the source has lost. Else the key is not unique, which a mend then finds."""
        if not route.destination.key or not any(doubt.may_remove for doubt in self.doubts_about(route)):
            return False
        keys = batch.new.select(route.destination.key).take(batch.has_new)
        if len(keys):
            reason = "a new row may have replaced one that was in doubt"
            self.doubt(route, Doubt(reason, scope_of_keys(keys, route.shape), self._through, may_remove=False))
        return True
