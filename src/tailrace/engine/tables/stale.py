"""What a batch's `STALE` changes put in doubt."""

from collections.abc import Iterator

import pyarrow.compute as pc

from tailrace.model.batch import Batch, Cascade, Op, as_mask
from tailrace.model.foreign_keys import Action, Collation, firings_from, next_firings
from tailrace.model.schema import TableName
from tailrace.model.scope import Doubt, Scope, rows_with


def doubts_of(batch: Batch, table: TableName) -> list[Doubt]:
    """Its cascades are doubted too, so a caller that derives them takes their stand-ins out first."""
    is_stale = batch.is_op(Op.STALE)
    stands_in = is_stale & (batch.known_order == 0)
    marks = set(batch.marks.filter(is_stale & ~stands_in).to_pylist())
    doubts = [doubt for doubt in batch.doubts if doubt.mark in marks]
    if unexplained := marks - {doubt.mark for doubt in doubts}:
        doubts.append(Doubt("it changed in a way that the log does not show", mark=max(unexplained)))
    for cascade in dict.fromkeys(batch.cascades):
        changes = cascade.changes.take(as_mask(pc.is_in(cascade.changes.marks, batch.marks.filter(stands_in))))
        if len(changes):
            scope = _scope_of(cascade, changes, table)
            doubts.append(Doubt(f"{cascade.key} may have cascaded", scope, changes.marks[-1].as_py()))
    return doubts


def _scope_of(cascade: Cascade, changes: Batch, table: TableName) -> Scope:
    """Without a search, only the parent's own children can be named, and only if they spell its values as it does."""
    key = cascade.key
    kinds = set(changes.is_op(Op.DELETE).tolist())
    onward = [firing for is_delete in kinds for firing in next_firings(cascade.keys, key, is_delete)]
    comes_back = any(below.child == table for below, _ in firings_from(cascade.keys, onward))
    is_exact = key.collations == (Collation(),) * len(key.columns)
    if key.child != table or comes_back or not is_exact or changes.old.lacks(key.columns).any():
        return Scope()

    def values() -> Iterator[tuple[str | None, ...]]:
        new = changes.new.filled_from(changes.old, key.columns).take(changes.has_new)
        for rows in (changes.old, new):
            yield from rows.to_tuples(key.columns)
        if any(key.action(is_delete) is not Action.CASCADE for is_delete in kinds):
            yield (None,) * len(key.columns)

    return rows_with(key.columns, values())
