"""Mends a target that cannot be read back, such as Kafka or plain files, by sending it the source's rows again."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from tailrace.engine.mend.sides import Sides
from tailrace.model.batch import Batch, Op, Rows
from tailrace.model.destination import Destination
from tailrace.model.fold import fold
from tailrace.model.position import LAST_MARK
from tailrace.model.row_sets import is_among
from tailrace.model.scope import Doubt, Scope
from tailrace.shape.shape import Shape


def doubted_keys(doubt: Doubt, shape: Shape) -> Rows | None:
    """In the target's columns, if the doubt is about some keys and nothing else."""
    values = doubt.scope.values
    if not values or doubt.scope != Scope(values=values):
        return None
    names = [shape.plain[name] for name in values.columns]
    return Rows.from_tuples(names, values.rows) if set(names) == set(shape.destination.key) else None


def needs_whole_table(doubt: Doubt, shape: Shape) -> bool:
    """Only a truncate removes rows whose keys nobody knows, and rows without a key cannot be sent twice."""
    if not shape.destination.key:
        return True
    return doubt.may_remove and doubted_keys(doubt, shape) is None


def when_sent_whole(shape: Shape) -> str:
    """Tells the user when `needs_whole_table` holds."""
    if not shape.destination.key:
        return "whenever any row is in doubt, since there is no key"
    return "at a reload without --where, and if rows may have gone unlogged, as with a dropped partition or a lost log"


def rows_of_scope(sides: Sides, scope: Scope) -> Iterator[Batch]:
    for part in sides.source(scope):
        for rows in filter(len, part()):
            yield _as_updates(sides, rows)


def rows_of_keys(sides: Sides, keys: Rows) -> Iterator[Batch]:
    """A key that the source no longer has is deleted."""
    gone = np.ones(len(keys), np.bool_)
    for rows in filter(len, sides.source_with(keys)):
        gone &= ~is_among(keys, [rows], sides.table.key)
        yield _as_updates(sides, rows)
    if gone.any():
        yield replace(Batch.of(sides.shape.table.id, Op.DELETE, keys.take(gone), "", 0), layout=sides.table.names)


def _as_updates(sides: Sides, rows: Rows) -> Batch:
    return replace(Batch.of(sides.shape.table.id, Op.UPDATE, rows, "", 0), old=rows.select(sides.table.key))


def whole_table(
    table: Destination,
    snapshot: Iterable[Batch],
    snapshot_mark: str,
    changes: Sequence[Batch],
    netted_by: Sequence[str] = (),
) -> Iterator[Batch]:
    """A truncate, and then the table as it is now: the snapshot's rows, brought up to date by the later changes.

    The user's own key need be unique only between transactions, so its changes are first `netted_by` these columns.
    """
    identity = table.key or table.names
    later = [batch for batch in (batch.between(snapshot_mark, LAST_MARK) for batch in changes) if len(batch)]
    if any(batch.is_op(Op.TRUNCATE).any() for batch in later):
        # The source emptied the table itself, and the target has had every change since.
        return
    if later and netted_by:
        later = [fold(Batch.concat(later), (), netted_by)]
    yield Batch.of("", Op.TRUNCATE, Rows(1), "", 0)
    touched = [rows for batch in later for rows in (batch.old.take(batch.has_old), batch.new.take(batch.has_new))]
    outdated = []
    for batch in snapshot:
        changed = is_among(batch.new, touched, identity)
        outdated.append(Batch.of("", Op.INSERT, batch.new.take(changed), "", 0))
        yield Batch.of("", Op.LOAD, batch.new.take(~changed), "", 0)
    if later:
        net = fold(Batch.concat([*outdated, *later]), table.key, table.names)
        yield Batch.of("", Op.LOAD, net.new.take(net.has_new), "", 0)
