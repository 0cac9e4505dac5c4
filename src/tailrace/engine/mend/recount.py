"""Mends an aggregate: counts the groups that are in doubt again, and writes those whose results differ.

Sums cannot be corrected for changes that a reading may or may not have, so this step takes an exact snapshot. The
changes that the stream has had since are added to its count.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tailrace.engine.context import Context
from tailrace.engine.mend.filters import rows_in_scope, target_rows
from tailrace.engine.mend.sides import Sides
from tailrace.engine.mend.step import StepOrder, StepResult
from tailrace.engine.mend.touched import Touched
from tailrace.engine.tables.route import Route
from tailrace.engine.tuning.metered import MeteredSnapshot
from tailrace.model.batch import Batch, Mask, Op, Packed, Rows
from tailrace.model.errors import Side, Stopped, arising_at
from tailrace.model.failpoints import failpoint
from tailrace.model.position import LAST_MARK
from tailrace.model.row_sets import distinct, is_among
from tailrace.model.scope import MAX_VALUES, Doubt, Scope, rows_with
from tailrace.model.target import Target, View
from tailrace.shape.groups import Groups
from tailrace.shape.shape import Memory, Outcome, Shape


@dataclass(frozen=True, kw_only=True)
class Recount(StepResult):
    """Its rows have the names from before `rename`. Its one batch has the rows that the target shows, as deletes."""

    scope: Scope
    counted: Groups
    also_covered: Rows
    """These groups were counted, whether or not the scope names them in so many words."""

    def covers(self, groups: Rows) -> Mask:
        names = [column.name for column in self.counted.aggregate.by]
        return _named_by(self.scope, groups) | is_among(groups, [self.also_covered], names)


def doubts_after_tally(
    outcome: Outcome, shape: Shape, memory: Memory, present: Sequence[Doubt], mark: str
) -> list[Doubt]:
    is_truncated = any(batch.is_op(Op.TRUNCATE).any() for batch in outcome.tallied)
    if is_truncated and memory.groups and not memory.groups.complete:
        return [Doubt("it was truncated, and not all of its groups' counts were stored", mark=mark)]
    return doubts_about_groups(Rows.concat(outcome.uncounted), shape, present, mark)


def doubts_about_groups(groups: Rows, shape: Shape, present: Sequence[Doubt], mark: str) -> list[Doubt]:
    """Doubts those of these groups that no doubt names yet."""
    for doubt in present:
        groups = groups.take(~_named_by(doubt.scope, groups))
    if not len(groups):
        return []
    reason = "a group lost its minimum or maximum, or its count was not stored"
    return [Doubt(reason, _scope_of(groups, shape), mark)]


def _scope_of(groups: Rows, shape: Shape) -> Scope:
    names = shape.searchable
    if not names:
        return Scope()
    return rows_with(names, groups.to_tuples(names))


def _named_by(scope: Scope, groups: Rows) -> Mask:
    """Which groups are in the scope for certain, however a server compares values. A user's condition is ignored."""
    if scope.ranges:
        return np.zeros(len(groups), np.bool_)
    if not scope.values:
        return np.ones(len(groups), np.bool_)
    return is_among(groups, [Rows.from_tuples(scope.values.columns, scope.values.rows)], scope.values.columns)


def run_recount(order: StepOrder, context: Context, target: Target, is_wanted: Callable[[], bool]) -> Recount:
    def require_wanted() -> None:
        if not is_wanted():
            raise Stopped

    def note(rows: Rows | Packed) -> None:
        require_wanted()
        context.throttle.spend(rows.nbytes, require_wanted)

    route = order.route
    shape = route.shape
    groups = route.memory.groups
    assert groups
    by = [column.name for column in groups.aggregate.by]
    scope = replace(order.doubt.scope, where="")
    with ExitStack() as stack:
        view = stack.enter_context(closing(target.view_for_load())) if order.reads_target else None
        # The target is read first, so that it has no group that is younger than the snapshot.
        stored = _joined(target_rows(view, route.destination, scope.renamed(shape.plain))) if view else None
        read_at = time.time_ns() // 1000
        with arising_at(Side.SOURCE):
            snapshot = stack.enter_context(closing(context.source.snapshot_while(is_wanted)))
        metered = MeteredSnapshot(snapshot, note)
        sides = Sides(shape, route.destination, shape.remember(metered), metered, None)
        counted = _count(sides, scope)
        remembered = _joined(rows_in_scope(iter([groups.results]), scope, groups.aggregate.columns))
        shown = remembered
        if view and stored is not None:
            shown = _in_own_spelling(stored, Rows.concat([counted.results, remembered]), route, view)
        suspects = distinct(Rows.concat([remembered.select(by), shown.select(by)]), by)
        counted = _with_groups(counted, suspects.take(~_named_by(scope, suspects)), sides)
    failpoint("mend.read")
    return Recount(
        batches=[lambda: Batch.of(shape.table.id, Op.DELETE, shown, "", 0)],
        through=snapshot.position.mark,
        time=snapshot.time or read_at,
        mended_below=None,
        in_pieces=False,
        rows_read=sum(outcome.counts.read for outcome in sides.outcomes),
        rejected=[rejection for outcome in sides.outcomes for rejection in outcome.rejected],
        finished_at=time.monotonic(),
        scope=scope,
        counted=counted,
        also_covered=Rows.concat([suspects, groups.aggregate.groups_of(counted.state)]),
    )


def _joined(pieces: Iterator[Rows]) -> Rows:
    return Rows.concat([Rows(0), *pieces])


def _count(sides: Sides, scope: Scope) -> Groups:
    aggregate = sides.shape.aggregate
    assert aggregate
    return Groups(aggregate, aggregate.count(rows for part in sides.source(scope) for rows in part()))


def _with_groups(counted: Groups, groups: Rows, sides: Sides) -> Groups:
    """The source may not take these groups to be in the scope, so it is asked for them before they count as gone."""
    aggregate = counted.aggregate
    by = [column.name for column in aggregate.by]
    groups = groups.take(~is_among(groups, [aggregate.groups_of(counted.state)], by))
    states = [counted.state]
    for some in groups.in_pieces(MAX_VALUES):
        state = _count(sides, _scope_of(some, sides.shape)).state
        states.append(state.filter(is_among(aggregate.groups_of(state), [some], by)))
    return Groups(aggregate, pa.concat_tables(states))


def _in_own_spelling(stored: Rows, ours: Rows, route: Route, view: View) -> Rows:
    """Gives the target's rows our names, and our spelling of each group and each result that they agree with."""
    names = route.shape.names
    own_names = {new: name for name, new in names.items()}
    stored = stored.rename(own_names)
    if not len(stored) or not len(ours):
        return stored
    assert route.shape.aggregate
    respelled = view.respell(route.destination, ours.rename(names)).rename(own_names)
    cells = dict(stored.cells)
    for columns in ([column.name for column in route.shape.aggregate.by], list(names)):
        places = pc.index_in(stored.encode(columns), respelled.encode(columns))
        for name in columns:
            cells[name] = pc.if_else(places.is_valid(), ours.column(name).take(places), cells[name])
    return Rows(len(stored), cells)


def after_recount(
    order: StepOrder, recount: Recount, groups: Groups, touched: Touched, mark: str, time: int
) -> tuple[Groups, Batch, Rows]:
    """Like `Groups.after`, for a recount that a cycle through this mark takes in."""
    shape = order.route.shape
    aggregate = groups.aggregate
    by = [column.name for column in aggregate.by]
    counted = recount.counted
    later = [batch for batch in (batch.between(recount.through, LAST_MARK) for batch in touched.tallied) if len(batch)]
    if later:
        counted = counted.after(Batch.concat(later))[0]
    counted = counted.only(recount.covers)

    shown = groups.only(recount.covers).results
    if order.reads_target:
        # Of a group that the stream has written since, the target was perhaps read too early.
        own_names = {shape.names[name]: name for name in by}
        written = [rows.rename(own_names) for rows in (*touched.settled, *touched.uncertain)]
        stored = recount.batches[0]().old
        shown = Rows.concat([shown.take(is_among(shown, written, by)), stored.take(~is_among(stored, written, by))])
    changes = aggregate.difference(shown, counted.results, shape.table.id, mark, time)
    groups = groups.replacing(recount.covers, counted)
    if recount.scope.is_whole_table:
        groups = replace(groups, complete=True)
    return groups, shape.renamed(changes), counted.lost
