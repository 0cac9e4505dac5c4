"""One step of a mend: in a thread of its own, it reads a part of a doubt's scope and finds what has to be written."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

from tailrace.engine.capture.shared_readings import Visit
from tailrace.engine.capture.spill import SpillFiles
from tailrace.engine.context import Context
from tailrace.engine.mend import resend
from tailrace.engine.mend.differences import Findings, differences_at, differences_in
from tailrace.engine.mend.meaning import misleading_text
from tailrace.engine.mend.overlaps import overlapping_keys
from tailrace.engine.mend.sides import Sides
from tailrace.engine.tables.archive import KEPT_ROWS_FIX, archived_scopes, would_lose_archived
from tailrace.engine.tables.route import Route
from tailrace.engine.tuning.metered import MeteredSnapshot
from tailrace.model.batch import Batch, Op, Packed, Rows
from tailrace.model.checkpoint import Rejection
from tailrace.model.destination import Mode
from tailrace.model.errors import Side, Stopped, TableError, arising_at
from tailrace.model.failpoints import failpoint
from tailrace.model.position import Position
from tailrace.model.schema import ORDERED_KINDS, Kind, Table
from tailrace.model.scope import Doubt, Range, Scope, rows_with
from tailrace.model.source import Snapshot
from tailrace.model.target import Target

_BYTES_IN_MEMORY = 32 << 20


@dataclass(frozen=True)
class StepOrder:
    route: Route
    doubt: Doubt
    after: Position
    """Where the target stood when the step began. Every change since then is noted in `Touched`."""
    rows: int
    """About how many rows it should cover, where the table can be taken in ranges."""
    reads_target: bool
    only: Rows | None = None
    """Rows of a keyless table that changed during the step before, and so have to be counted again."""
    verifies: bool = False
    """The differences are to be counted, not written."""

    @property
    def sends_whole_table(self) -> bool:
        return not self.reads_target and resend.needs_whole_table(self.doubt, self.route.shape)


@dataclass(frozen=True)
class StepResult:
    batches: Sequence[Callable[[], Batch]]
    through: str
    """The source was read at this mark or before it, so nothing may be written until the target has got there."""
    time: int
    """When the source was read, in microseconds since 1970."""
    mended_below: str | None
    """Where the next step goes on. None if this was the doubt's last."""
    in_pieces: bool
    """The batches may be written in several cycles."""
    rows_read: int
    rejected: Sequence[Rejection]
    finished_at: float
    findings: Findings | None = None
    """Only a step that `verifies` has them."""


def run_step(order: StepOrder, context: Context, target: Target, is_wanted: Callable[[], bool]) -> StepResult:
    route = order.route
    if order.sends_whole_table and would_lose_archived(route.state):
        raise TableError("Sending it whole would remove the rows kept from dropped partitions.", KEPT_ROWS_FIX)
    with ExitStack() as stack:
        snapshot = stack.enter_context(closing(_reading(order, context, is_wanted)))
        view = stack.enter_context(closing(target.view_for_load())) if order.reads_target else None
        sides = Sides(route.shape, route.destination, route.memory, snapshot, view)
        sides.archived = archived_scopes(route.state, route.shape)
        scope, mended_below = _next_range(order, sides)
        findings = None
        if order.verifies:
            sides.compared = compared_columns(route)
            findings = Findings(scope, overlapping=_overlapping(order, sides, scope, context))
            assert view
            findings.misleading = misleading_text(route.shape, view)
        changes = _changes(order, sides, scope, context, findings)
        if mended_below is None and (nulls := _outside_ranges(order, sides)):
            changes = chain(changes, differences_in(sides, nulls, context.home.folder, findings))
        batches = _kept(changes, SpillFiles(context.home.folder))
    failpoint("mend.read")
    assert snapshot.time is not None
    return StepResult(
        batches=batches,
        through=snapshot.position.mark,
        time=snapshot.time,
        mended_below=mended_below,
        in_pieces=bool(view and view.narrows),
        rows_read=sum(outcome.counts.read for outcome in sides.outcomes),
        rejected=[rejection for outcome in sides.outcomes for rejection in outcome.rejected],
        finished_at=time.monotonic(),
        findings=findings,
    )


def _reading(order: StepOrder, context: Context, is_wanted: Callable[[], bool]) -> Snapshot:
    """The step shares it with those of other targets that mend the same rows."""
    route = order.route
    table = route.shape.table
    # A few rows are not worth waiting for another target, and targets are not verified in step with each other.
    goes_alone = order.verifies or order.only is not None or order.doubt.scope.values
    targets = sum(route.name in tables for tables in context.watcher.reading.plan.targets.values())
    visit = Visit(
        subject=(table.id, table.columns, order.doubt.scope, order.sends_whole_table),
        start=order.doubt.mended_below,
        targets=1 if goes_alone else targets,
        after=order.after,
        is_wanted=is_wanted,
    )
    opener = partial(_open_reading, context, table, order.sends_whole_table)
    snapshot = context.readings.open(visit, opener, SpillFiles(context.home.folder))
    # A shared reading goes on while any step wants it, so this one has to stop by itself.
    return MeteredSnapshot(snapshot, lambda _: _require(is_wanted))


def _open_reading(
    context: Context, table: Table, exact: bool, after: Position, is_wanted: Callable[[], bool]
) -> Snapshot:
    def note(rows: Rows | Packed) -> None:
        _require(is_wanted)
        context.throttle.spend(rows.nbytes, partial(_require, is_wanted))

    read_at = time.time_ns() // 1000
    with arising_at(Side.SOURCE):
        source = context.source
        snapshot = source.snapshot_while(is_wanted) if exact else source.reading_of(table, after, is_wanted)
    metered = MeteredSnapshot(snapshot, note)
    metered.time = snapshot.time or read_at
    return metered


def _require(is_wanted: Callable[[], bool]) -> None:
    if not is_wanted():
        raise Stopped


def compared_columns(route: Route) -> tuple[str, ...]:
    """Those that the target must have right. In a log of changes, a looked-up value stays as it was at the change."""
    shape = route.shape
    if shape.lookups and route.destination.mode is Mode.CHANGES:
        return tuple(name for name in shape.compared if name in (*shape.plain.values(), *route.destination.key))
    return shape.compared


def _overlapping(order: StepOrder, sides: Sides, scope: Scope, context: Context) -> list[Rows]:
    table = sides.table
    if not sides.view or table.mode is not Mode.HISTORY or not table.key or scope.where or order.only is not None:
        return []
    return overlapping_keys(sides.view, table, scope.renamed(sides.shape.plain), context.home.folder)


def _next_range(order: StepOrder, sides: Sides) -> tuple[Scope, str | None]:
    """The part of the doubt's scope that this step covers, and the value at which that part ends.

    The ranges of the steps cover every value on either side, even where the two sides order text differently.
    """
    doubt = order.doubt
    column = _range_column(sides)
    if column is None or order.only is not None:
        return doubt.scope, None
    low = doubt.mended_below
    rest = doubt.scope if low is None else doubt.scope.within(Range(column, low))
    is_few_keys = resend.doubted_keys(doubt, sides.shape) is not None
    high = None if is_few_keys else sides.snapshot.cut(sides.shape.table, rest, column, order.rows)
    if high is None:
        return rest, None
    return doubt.scope.within(Range(column, low, high)), high


def _outside_ranges(order: StepOrder, sides: Sides) -> Scope | None:
    """NULL lies in no range, so the last of several steps also takes the rows whose key begins with it."""
    scope = order.doubt.scope
    if order.doubt.mended_below is None or order.only is not None:
        return None
    column = _range_column(sides)
    if column is None:
        return None
    names = scope.values.columns if scope.values else ()
    rows = scope.values.rows if scope.values else ((),)
    if column in names:
        nulls = [row for row in rows if row[names.index(column)] is None]
        return replace(scope, values=rows_with(names, nulls).values) if nulls else None
    return replace(scope, values=rows_with([*names, column], [(*row, None) for row in rows]).values)


def _range_column(sides: Sides) -> str | None:
    """A step that takes a range reads only that range if both sides can find it, by the key's first column."""
    shape = sides.shape
    if not sides.view or not sides.view.narrows or not sides.snapshot.narrows or shape.rekeyed:
        return None
    first = next((column for column in shape.table.columns if (column.name,) == shape.table.key[:1]), None)
    if first is None or shape.plain.get(first.name) not in sides.table.key:
        return None
    if first.type.kind not in (*ORDERED_KINDS, Kind.TEXT, Kind.UUID):
        return None
    # A target that keeps numbers as text, say, would be read whole in every step. Asking reads nothing.
    has_ranges = sides.view.rows_in(sides.table, Scope((Range(shape.plain[first.name]),))) is not None
    return first.name if has_ranges else None


def _changes(
    order: StepOrder, sides: Sides, scope: Scope, context: Context, findings: Findings | None
) -> Iterator[Batch]:
    if order.only is not None:
        return differences_at(sides, order.only, context.home.folder, findings)
    if order.reads_target:
        if not sides.snapshot.narrows:
            # The source is read whole in any case, and then no row has to be looked up in it afterwards.
            scope = replace(scope, ranges=(), values=None)
        if not sides.table.key and _has_text_values(sides, scope):
            # The two sides may not take the same texts for equal, and without a key no row can be looked up afterwards.
            scope = replace(scope, values=None)
        return differences_in(sides, scope, context.home.folder, findings)
    if order.sends_whole_table:
        return (Batch.of("", Op.LOAD, rows, "", 0) for part in sides.source(Scope()) for rows in part())
    if (keys := resend.doubted_keys(order.doubt, sides.shape)) is not None:
        return resend.rows_of_keys(sides, keys)
    return resend.rows_of_scope(sides, scope)


def _has_text_values(sides: Sides, scope: Scope) -> bool:
    names = scope.values.columns if scope.values else ()
    return any(column.name in names and column.type.kind is Kind.TEXT for column in sides.shape.table.columns)


def _kept(batches: Iterator[Batch], spill: SpillFiles) -> list[Callable[[], Batch]]:
    kept = []
    nbytes = 0
    for batch in filter(len, batches):
        nbytes += batch.nbytes
        kept.append(spill.put(batch) if nbytes > _BYTES_IN_MEMORY else _holding(batch))
    return kept


def _holding(batch: Batch) -> Callable[[], Batch]:
    return lambda: batch
