"""Both sides of a table at exactly one position, for rows that the stream does not make right by touching them.

Those are an aggregate's groups, and the counted copies of a row without a key. The source's rows come from an exact
snapshot, and the log brings them to the position at which a view of the target was opened. So apply never waits.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial

from tailrace.engine.apply.session import Session
from tailrace.engine.capture.spool import Spool
from tailrace.engine.mend.resend import whole_table
from tailrace.engine.mend.sides import Sides
from tailrace.engine.mend.step import compared_columns
from tailrace.engine.mend.watches import Watch
from tailrace.engine.tables.archive import archived_scopes
from tailrace.engine.tables.layouts import conform
from tailrace.engine.tables.route import Route
from tailrace.engine.tuning.metered import MeteredSnapshot
from tailrace.model.batch import Batch, Op, Rows
from tailrace.model.destination import Destination
from tailrace.model.errors import Stale
from tailrace.model.position import Position
from tailrace.model.schema import Table
from tailrace.model.scope import Scope
from tailrace.model.source import Part, Snapshot
from tailrace.model.target import View
from tailrace.operations.verify.stepper import Stepper


@dataclass(frozen=True)
class _Opened:
    route: Route
    position: Position
    view: View


@contextmanager
def exact_sides(stepper: Stepper, route: Route) -> Iterator[Sides]:
    """The position is that of `Sides.snapshot`."""
    task = stepper.task
    context = task.context
    with ExitStack() as stack:
        with stepper.watching(route) as watch:
            context.spool.hold(watch, watch.after.mark)
            try:
                snapshot = context.source.snapshot_while(lambda: not task.runtime.stopping.is_set())
                stack.enter_context(closing(snapshot))
                task.refresh()
                stepper.reach(snapshot.position.mark)
                opened = task.result(stepper.applier, stepper.applier.ask(partial(_open_view, watch)))
                stack.enter_context(closing(opened.view))
                changes = _changes(context.spool, opened.route, snapshot.position.mark, opened.position.mark)
            finally:
                context.spool.hold(watch, None)
        paced = MeteredSnapshot(snapshot, lambda rows: context.throttle.spend(rows.nbytes, task.runtime.sleep))
        source = _BroughtForward(paced, changes, opened.position)
        sides = Sides(opened.route.shape, route.destination, opened.route.memory, source, opened.view)
        sides.compared = compared_columns(route)
        sides.archived = archived_scopes(opened.route.state, opened.route.shape)
        yield sides


def _open_view(watch: Watch, session: Session) -> _Opened:
    """This runs between two cycles, so the view is at the target's position."""
    position = session.checkpoints.committed.position
    if session.mends.watches.end(watch) is None or position is None:
        raise Stale("it was being altered or mended")
    return _Opened(session.states.routes[watch.route.name], position, session.checkpoints.target.view())


def _changes(spool: Spool, route: Route, after: str, through: str) -> dict[str, list[Batch]]:
    """By the id of each table that the shape reads."""
    needs = {need.table.id: need for need in reversed(route.shape.needs)}
    changes: dict[str, list[Batch]] = {table: [] for table in needs}
    for segment in spool.segments(after, through):
        for batch in segment.batches():
            if batch.table not in needs or not len(batch := batch.between(after, through)):
                continue
            need = needs[batch.table]
            found = conform(batch, need, None, segment.omitted[batch.table])
            is_partial = (found.batch.has_new & found.batch.new.lacks(need.columns)).any()
            if found.doubt or is_partial or batch.ops.max() >= Op.TRUNCATE:
                raise Stale("it changed in a way that the log does not show in full")
            changes[batch.table].append(found.batch)
    return changes


class _BroughtForward(Snapshot):
    """A snapshot's rows as they are after some later changes."""

    def __init__(self, snapshot: Snapshot, changes: Mapping[str, Sequence[Batch]], position: Position) -> None:
        self.position = position
        self.narrows = snapshot.narrows
        self._snapshot = snapshot
        self._changes = changes

    def parts(self, table: Table, columns: Sequence[str]) -> Sequence[Part]:
        return self._changed(table, columns, self._snapshot.parts(table, columns))

    def parts_in(self, table: Table, columns: Sequence[str], scope: Scope) -> Sequence[Part] | None:
        """The later rows all come too, whatever the scope. A search for some rows leaves the others out."""
        parts = self._snapshot.parts_in(table, columns, scope)
        return None if parts is None else self._changed(table, columns, parts)

    def _changed(self, table: Table, columns: Sequence[str], parts: Sequence[Part]) -> Sequence[Part]:
        changes = self._changes[table.id]
        if not changes:
            return parts
        wanted = tuple(column for column in table.columns if column.name in columns)
        layout = Destination(table.name, wanted, table.key if set(table.key) <= set(columns) else ())

        def read() -> Iterator[Rows]:
            earlier = (Batch.of("", Op.LOAD, rows, "", 0) for part in parts for rows in part())
            for batch in whole_table(layout, earlier, self._snapshot.position.mark, changes):
                if batch.is_op(Op.LOAD).any():
                    yield batch.new.select(columns)

        return [read]

    def close(self) -> None:
        self._snapshot.close()
