"""Reduces a batch to its net effect, column by column, through key changes and truncates."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from tailrace.model.batch import Batch, Indices, Mask, Op, Rows
from tailrace.model.key_events import KeyEvents, codes

Fetch = Callable[[Rows, Sequence[str]], Rows]
"""Given keys, reads these columns of the stored rows, in the same order. A row not found has them missing."""


def fold(batch: Batch, key: Sequence[str], names: Sequence[str], fetch: Fetch | None = None) -> Batch:
    """Returns the last truncate, if any, then at most one change per key, none of which alters a key.

    Each has the key's image from before the batch and from after it. Cells still missing are unchanged in the row
    stored under that same key: those of a row that changed its key come from `fetch`.
    Without a key the rows are a multiset, and the result has deletes and inserts that do not cancel.
    """
    truncates = np.flatnonzero(batch.is_op(Op.TRUNCATE))
    if len(truncates):
        last_truncate = batch.take(truncates[-1:])
        rest = batch.take(np.arange(truncates[-1] + 1, len(batch)))
        return Batch.concat([last_truncate, fold(rest, key, names)])
    if not batch.has_old.any():
        return batch
    if not key:
        return _fold_multiset(batch, names)
    events = KeyEvents.of(batch, key)
    first = np.flatnonzero(events.first)
    last = np.flatnonzero(events.last)
    if len(first) == len(batch) and np.array_equal(events.row[first], events.row[last]):
        # Each change has a key to itself, so nothing needs to be copied. A loaded row counts as an insert.
        return replace(batch, ops=np.maximum(batch.ops, np.uint8(Op.INSERT)))
    batch = _fill_missing(batch, events, key, names, fetch, moved_only=True)

    # Only a key's first and last events count. So a source that cannot tell inserts from updates may delete a key
    # and then update it, which is still one update.
    existed = events.is_old[first]
    exists = ~events.is_old[last]
    ops = np.where(existed, np.where(exists, Op.UPDATE, Op.DELETE), Op.INSERT).astype(np.uint8)

    # A key that came and went leaves nothing. The others stay in the order of their last changes.
    kept = np.flatnonzero(existed | exists)
    kept = kept[np.argsort(events.row[last[kept]], kind="stable")]
    old = batch.old.take(events.row[first[kept]])
    without_old = replace(batch, old=Rows(len(batch)))
    last_changes = without_old.take(events.row[last[kept]])
    return replace(last_changes, ops=ops[kept], old=old)


def complete(batch: Batch, key: Sequence[str], names: Sequence[str], fetch: Fetch | None = None) -> Batch:
    """Returns the same changes, with missing cells filled from earlier changes to the row, or else from `fetch`."""
    if not key or not (batch.new.lacks(names) & batch.has_new).any():
        return batch
    return _fill_missing(batch, KeyEvents.of(batch, key), key, names, fetch, moved_only=False)


def _fill_missing(
    batch: Batch, events: KeyEvents, key: Sequence[str], names: Sequence[str], fetch: Fetch | None, moved_only: bool
) -> Batch:
    """Fills the missing cells of new rows. With `moved_only`, `fetch` is asked only for rows whose key has changed."""
    gaps: dict[str, Mask] = {}
    for name in names:
        gap = batch.new.lacks([name]) & batch.has_new
        if gap.any():
            gaps[name] = gap
    if not gaps:
        return batch

    # Each change points at the change that wrote the row which it replaces, or else at itself.
    itself = np.arange(len(batch))
    previous = itself.copy()
    replacing = np.flatnonzero(events.is_old & events.follows_new())
    previous[events.row[replacing]] = events.row[replacing - 1]

    # A missing cell comes from the nearest earlier change that has it.
    cells = {}
    remaining = {}
    for name, gap in gaps.items():
        donor = _chain_ends(np.where(gap, previous, itself))
        cells[name] = batch.new.column(name).take(donor)
        remaining[name] = gap[donor]
    new = batch.new.with_cells(cells, remaining)

    # What no change has is in the stored row, under the key that the row had before the batch.
    stored_keys = batch.old.select(key).take(_chain_ends(previous))
    wanted = np.logical_or.reduce(list(remaining.values()))
    if moved_only:
        wanted &= stored_keys.differs(new, key)
    if fetch and wanted.any():
        needed = [name for name, gap in remaining.items() if (gap & wanted).any()]
        # The empty row at the end stands in for the rows that were not fetched.
        found = Rows.concat([fetch(stored_keys.take(wanted), needed), Rows(1)])
        places = np.where(wanted, np.cumsum(wanted) - 1, len(found) - 1)
        new = new.filled_from(found.take(places), needed)
    return replace(batch, new=new)


def _chain_ends(pointers: Indices) -> Indices:
    """Finds where each chain of pointers ends. Each round doubles the distance that a pointer spans."""
    while True:
        further = pointers[pointers]
        if np.array_equal(further, pointers):
            return pointers
        pointers = further


def _fold_multiset(batch: Batch, names: Sequence[str]) -> Batch:
    """Counts the copies that each distinct row gains or loses, and returns that many inserts or deletes."""
    removed = np.flatnonzero(batch.has_old)
    added = np.flatnonzero(batch.has_new)
    old_values = batch.old.encode(names).take(removed)
    new_values = batch.new.encode(names).take(added)
    value = codes(pa.concat_arrays([old_values, new_values]))
    row = np.concatenate([removed, added])
    sign = np.repeat([-1, 1], [len(removed), len(added)])
    balance = np.bincount(value, sign).astype(np.int64)
    parts = []
    for op, direction in ((Op.DELETE, -1), (Op.INSERT, 1)):
        example = np.zeros(len(balance), np.int64)
        example[value[sign == direction]] = row[sign == direction]
        copies = np.maximum(balance * direction, 0)
        part = batch.take(np.repeat(example, copies))
        parts.append(replace(part, ops=np.full(len(part), op, np.uint8)))
    return Batch.concat(parts)
