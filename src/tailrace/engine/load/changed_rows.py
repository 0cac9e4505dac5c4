"""What the log says about a table that is loading: which keys changed, and what became of their rows."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tailrace.engine.context import Context
from tailrace.engine.load.order import StartAgain
from tailrace.engine.tables.layouts import Mismatch, conform
from tailrace.engine.tables.stale import doubts_of
from tailrace.model.batch import Batch, Op, Rows
from tailrace.model.fold import complete, fold
from tailrace.model.position import Position
from tailrace.model.row_sets import distinct
from tailrace.model.scope import Doubt
from tailrace.model.source import Need


@dataclass(frozen=True)
class Changes:
    """Inserts, updates and deletes of one stretch of the log, in the source's columns and before any shape."""

    need: Need
    batches: Sequence[Batch]
    doubts: Sequence[Doubt]

    @staticmethod
    def concat(need: Need, parts: Sequence["Changes"]) -> "Changes":
        batches = [batch for part in parts for batch in part.batches]
        return Changes(need, batches, [doubt for part in parts for doubt in part.doubts])

    @property
    def keys(self) -> Rows:
        key = self.need.table.key
        pieces = [Rows.from_tuples(key, [])]
        for batch in self.batches:
            pieces.append(batch.old.select(key).take(batch.has_old))
            pieces.append(batch.new.select(key).take(batch.has_new))
        return distinct(Rows.concat(pieces), key)

    @property
    def last_time(self) -> int:
        return max((int(batch.times.max()) for batch in self.batches), default=0)

    def rows_after(self, read: Rows) -> Rows | None:
        """Returns the rows that `keys` have after the changes, given those that they had at any moment among them.

        It is None if the log left out a value, and it cannot be told which of the rows that were read has it.
        """
        key = self.need.table.key
        names = self.need.columns
        batch = Batch.concat(self.batches)

        def fetch(first_keys: Rows, wanted: Sequence[str]) -> Rows:
            # A value that no change to a row gave was the same throughout, so the reading has it.
            places = _places_by_first_key(batch, read, key)
            order = [places.get(value, len(read)) for value in first_keys.encode(key).to_pylist()]
            return Rows.concat([read.select(wanted), Rows(1)]).take(np.array(order))

        net = fold(complete(batch, key, names, fetch), key, names)
        rows = net.new.select(names).take(net.has_new)
        return None if rows.lacks(names).any() else rows


def _places_by_first_key(batch: Batch, read: Rows, key: Sequence[str]) -> dict[bytes, int]:
    """Maps the key that a row had before the changes to its place among those read, where its key may be a later one.

    A key that several rows have had in turn is left out.
    """
    first_keys: dict[bytes, bytes | None] = {}
    """By its present key, each row's first. A row that was inserted has none."""
    holders: dict[bytes, set[bytes | None]] = defaultdict(set)
    old_keys = batch.old.encode(key).to_pylist()
    new_keys = batch.new.encode(key).to_pylist()
    for has_old, has_new, old, new in zip(batch.has_old, batch.has_new, old_keys, new_keys, strict=True):
        first = None
        if has_old:
            first = first_keys.pop(old, old)
            holders[old].add(first)
        if has_new:
            first_keys[new] = first
            holders[new].add(first)
    places = {}
    for place, value in enumerate(read.encode(key).to_pylist()):
        if len(holders[value]) == 1 and (holder := next(iter(holders[value]))) is not None:
            places[holder] = place
    return places


def read_changes(context: Context, need: Need, after: Position, through: Position, began: str) -> Iterator[Changes]:
    """The spool must have reached `through`. What happened through the mark `began` is in every reading of the load."""
    table = need.table
    if not context.spool.reaches_back_to(after.mark):
        raise StartAgain("the log no longer has the changes made during its load")
    for segment in context.spool.segments(after.mark, through.mark):
        if table.id not in segment.tables:
            continue
        for batch in segment.batches():
            if batch.table != table.id:
                continue
            batch = batch.between(max(after.mark, began), through.mark)
            if batch.is_op(Op.TRUNCATE).any():
                raise StartAgain("it was truncated during its load")
            if batch.is_op(Op.ALTER).any():
                _require_unaltered(context, need, after, through)
            rows = batch.take(batch.ops < Op.TRUNCATE)
            batches = [_conformed(rows, need, segment.omitted[table.id])] if len(rows) else []
            yield Changes(need, batches, doubts_of(batch, table.name))


def _require_unaltered(context: Context, need: Need, after: Position, through: Position) -> None:
    table = need.table
    alteration = context.source.alteration(table, table, after, through)
    if not alteration or alteration.doubts or alteration.rewritten or alteration.added:
        raise StartAgain("it was altered during its load")
    if alteration.became not in (None, {name: name for name in table.layout}):
        raise StartAgain("it was altered during its load")


def _conformed(batch: Batch, need: Need, omitted: frozenset[str]) -> Batch:
    found = conform(batch, need, None, omitted)
    if found.doubt:
        raise Mismatch(found.doubt)
    key = need.table.key
    # The log leaves out a large key that an update did not change.
    new = found.batch.new.filled_from(found.batch.old, key)
    if (new.lacks(key) & found.batch.has_new).any():
        raise StartAgain("the log has a change without its key")
    return replace(found.batch, new=new)
