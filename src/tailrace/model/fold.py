"""Reduces a batch to its net effect, column by column, through key changes and truncates."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tailrace.model.batch import Batch, Indices, Mask, Op, Rows

Fetch = Callable[[Rows, Sequence[str]], Rows]
"""Given keys, reads these columns of the stored rows, in the same order. A row not found has them missing."""


def fold(batch: Batch, key: Sequence[str], names: Sequence[str], fetch: Fetch | None = None) -> Batch:
    """The last truncate, if any, then at most one change per key, none of which alters a key.

    Each has the key's image from before the batch and from after it. Cells still missing are unchanged in the row
    stored under that same key: those of a row that changed its key come from `fetch`.
    Without a key the rows are a multiset, and the result has deletes and inserts that do not cancel.
    """
    truncates = np.flatnonzero(batch.is_op(Op.TRUNCATE))
    if len(truncates):
        rest = batch.take(np.arange(truncates[-1] + 1, len(batch)))
        return Batch.concat([batch.take(truncates[-1:]), fold(rest, key, names)])
    if not batch.has_old.any():
        return batch
    if not key:
        return _fold_multiset(batch, names)
    events = _Events(batch, key)
    batch = _fill(batch, events, key, names, fetch, moved_only=True)
    first, last = events.order[events.starts], events.order[np.append(events.starts[1:], True)]
    existed, exists = events.is_old[first], ~events.is_old[last]
    # A source that cannot tell inserts from updates may delete a key and then update it, which is still one update.
    kept = np.flatnonzero(existed | exists)
    kept = kept[np.argsort(events.row[last[kept]], kind="stable")]
    before, after = events.row[first[kept]], events.row[last[kept]]
    ops = np.where(existed[kept], np.where(exists[kept], Op.UPDATE, Op.DELETE), Op.INSERT).astype(np.uint8)
    return replace(replace(batch, old=Rows(len(batch))).take(after), ops=ops, old=batch.old.take(before))


def complete(batch: Batch, key: Sequence[str], names: Sequence[str], fetch: Fetch | None = None) -> Batch:
    """The same changes, with missing cells filled from earlier changes to the row, or else from `fetch`."""
    if not key or not (batch.new.lacks(names) & batch.has_new).any():
        return batch
    return _fill(batch, _Events(batch, key), key, names, fetch, moved_only=False)


def codes(values: pa.Array) -> Indices:
    """Equal values get equal numbers, counted from zero."""
    numbers: Indices = pc.dictionary_encode(values).indices.to_numpy()
    return numbers


class _Events:
    """Each change gives up an old key, takes a new one, or both. `order` lists these by key, then by time."""

    def __init__(self, batch: Batch, key: Sequence[str]) -> None:
        count = len(batch)
        keys = pa.concat_arrays([batch.old.encode(key), batch.new.encode(key)])
        happened = np.flatnonzero(np.column_stack([batch.has_old, batch.has_new]))
        self.row: Indices = happened // 2
        self.is_old: Mask = happened % 2 == 0
        self.key = codes(keys.take(self.row + count * ~self.is_old))
        self.order = np.argsort(self.key, kind="stable")
        self.starts: Mask = np.diff(self.key[self.order], prepend=-1) != 0


def _fill(
    batch: Batch, events: _Events, key: Sequence[str], names: Sequence[str], fetch: Fetch | None, moved_only: bool
) -> Batch:
    gaps = {name: gap for name in names if (gap := batch.new.lacks([name]) & batch.has_new).any()}
    if not gaps:
        return batch
    rows = np.arange(len(batch))
    earlier, later = events.order[:-1], events.order[1:]
    linked = ~events.starts[1:] & ~events.is_old[earlier] & events.is_old[later]
    previous = rows.copy()
    previous[events.row[later[linked]]] = events.row[earlier[linked]]

    donors = {name: _follow(np.where(gap, previous, rows)) for name, gap in gaps.items()}
    cells = {name: batch.new.column(name).take(donor) for name, donor in donors.items()}
    gaps = {name: gaps[name][donor] for name, donor in donors.items()}
    new = batch.new.with_cells(cells, gaps)

    origins = batch.old.select(key).take(_follow(previous))
    wanted = np.logical_or.reduce(list(gaps.values()))
    if moved_only:
        wanted &= origins.differs(new, key)
    if fetch and wanted.any():
        needed = [name for name, gap in gaps.items() if (gap & wanted).any()]
        found = Rows.concat([fetch(origins.take(wanted), needed), Rows(1)])
        new = new.filled_from(found.take(np.where(wanted, np.cumsum(wanted) - 1, len(found) - 1)), needed)
    return replace(batch, new=new)


def _follow(pointers: Indices) -> Indices:
    """Where each chain of pointers ends, by doubling."""
    while not np.array_equal(further := pointers[pointers], pointers):
        pointers = further
    return pointers


def _fold_multiset(batch: Batch, names: Sequence[str]) -> Batch:
    removed, added = np.flatnonzero(batch.has_old), np.flatnonzero(batch.has_new)
    value = codes(pa.concat_arrays([batch.old.encode(names).take(removed), batch.new.encode(names).take(added)]))
    row = np.concatenate([removed, added])
    sign = np.repeat([-1, 1], [len(removed), len(added)])
    balance = np.bincount(value, sign).astype(np.int64)
    parts = []
    for op, direction in ((Op.DELETE, -1), (Op.INSERT, 1)):
        example = np.zeros(len(balance), np.int64)
        example[value[sign == direction]] = row[sign == direction]
        part = batch.take(np.repeat(example, np.maximum(balance * direction, 0)))
        parts.append(replace(part, ops=np.full(len(part), op, np.uint8)))
    return Batch.concat(parts)
