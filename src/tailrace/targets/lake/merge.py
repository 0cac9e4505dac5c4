"""Applies one batch of changes to a table's draft, as a mirror or as a change log."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tailrace.model.batch import Batch, Indices, Mask, Op, Rows, as_mask
from tailrace.model.destination import Destination
from tailrace.model.errors import TableError
from tailrace.model.fold import complete, fold
from tailrace.model.target import Care, Written
from tailrace.targets.lake.draft import BoundsOf, Draft, Match, identities
from tailrace.targets.lake.values import Screen, spell, stamped


def _firsts(values: pa.Array) -> Indices:
    """For each value, the index of the first that equals it."""
    indices: Indices = pc.index_in(values, values).to_numpy()
    return indices


def _ranks(groups: Indices) -> Indices:
    """How many earlier entries belong to the same group."""
    order, ranks = np.argsort(groups, kind="stable"), np.empty(len(groups), np.int64)
    ranks[order] = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
    return ranks


class Merge:
    def __init__(self, draft: Draft, table: Destination, care: Care, cycle_id: int, bounds_of: BoundsOf) -> None:
        self._draft, self._table, self._care, self._cycle_id, self._bounds_of = draft, table, care, cycle_id, bounds_of
        self._screen = Screen(table, care.isolate)

    def log(self, batch: Batch) -> Written:
        table = self._table
        batch = complete(batch, table.key, table.names, self._fetch_latest)
        self._draft.pile.add(rows := self._screen.changes(batch, self._cycle_id, self._care.first_seq))
        return Written(rows.num_rows, self._screen.rejected)

    def mirror(self, batch: Batch) -> Written:
        table, written = self._table, Written(rejected=self._screen.rejected)
        if len(truncates := np.flatnonzero(batch.is_op(Op.TRUNCATE))):
            self._draft.clear()
            batch = batch.take(np.arange(truncates[-1] + 1, len(batch)))
        if len(batch):
            batch = fold(complete(batch, table.key, table.names, self._fetch), table.key, table.names)
        if len(batch):
            written.rows, written.unmatched = self._by_key(batch) if table.key else self._by_value(batch)
        return written

    def _find(self, rows: Rows, names: Sequence[str]) -> tuple[list[Match], Indices]:
        """The stored rows that equal one of `rows`, and for each of `rows` the first one that equals it."""
        wanted, unfit = self._screen.convert(rows, names)
        sound = np.flatnonzero(~np.logical_or.reduce([np.zeros(len(rows), np.bool_), *unfit.values()]))
        wanted, firsts = wanted.take(sound), np.arange(len(rows))
        firsts[sound] = sound[_firsts(identities(wanted))]
        matches = [Match(m.path, m.places, sound[m.wanted]) for m in self._draft.find(wanted, self._bounds_of)]
        return matches, firsts

    def _find_keys(self, rows: Rows) -> tuple[list[Match], Indices, Mask]:
        matches, firsts = self._find(rows, self._table.key)
        copies = np.bincount(np.concatenate([np.zeros(0, np.int64), *(m.wanted for m in matches)]), minlength=len(rows))
        if copies.max(initial=0) > 1:
            key = rows.row(int(copies.argmax()), self._table.key)
            fix = "Give the table a `key` that is unique, and let no other program add rows to it."
            raise TableError(f"{self._table.name} has several rows with the key {key}.", fix)
        return matches, firsts, copies[firsts] > 0

    def _fetch(self, keys: Rows, names: Sequence[str]) -> Rows:
        return self._cells(names, *self._find_keys(keys))

    def _fetch_latest(self, keys: Rows, names: Sequence[str]) -> Rows:
        """From each key's last change row, unless that ended the row."""
        matches, firsts = self._find(keys, self._table.key)
        marks = [self._draft.take(m.path, m.places, self._draft.select(["_seq", "_op"])) for m in matches]
        latest, found, chosen = np.full(len(keys), -1), np.zeros(len(keys), np.bool_), []
        numbers = [mark["_seq"].fill_null(0).to_numpy() for mark in marks]
        for match, seq in zip(matches, numbers, strict=True):
            np.maximum.at(latest, match.wanted, seq)
        for match, mark, seq in zip(matches, marks, numbers, strict=True):
            alive = as_mask(pc.is_in(mark["_op"].combine_chunks(), pa.array(["load", "insert", "update"])))
            last = alive & (seq == latest[match.wanted])
            found[match.wanted[last]] = True
            chosen += [Match(match.path, match.places[last], match.wanted[last])] if last.any() else []
        return self._cells(names, chosen, firsts, found[firsts])

    def _cells(self, names: Sequence[str], matches: Sequence[Match], firsts: Indices, found: Mask) -> Rows:
        values = self._draft.values(matches, names, len(firsts)).take(firsts)
        cells = {c.name: spell(values[c.name].combine_chunks(), c.type) for c in self._draft.select(names)}
        return Rows(len(firsts)).with_cells(cells, dict.fromkeys(names, ~found))

    def _by_key(self, batch: Batch) -> tuple[int, int]:
        table, draft, count = self._table, self._draft, len(batch)
        has_old = batch.has_old
        keys = {name: pc.if_else(has_old, batch.old.column(name), batch.new.column(name)) for name in table.key}
        matches, firsts, found = self._find_keys(Rows(count, keys))
        # A cell that is still missing belonged to a row that the table lacks.
        adds = batch.has_new & ~batch.new.lacks(table.names)
        if self._care.overwrite:
            removes = np.ones(count, np.bool_)
            adds &= _ranks(firsts[::-1])[::-1] == 0
        else:
            removes = np.zeros(count, np.bool_)
            removes[firsts[has_old]] = True
            repeated = np.zeros(count, np.bool_)
            repeated[adds] = _ranks(firsts[adds]) > 0
            repeated |= adds & found & ~removes[firsts]
            self._screen.reject(batch.new, repeated, None, "the table already has a row with this key")
            adds &= ~repeated
        rows, fit = self._screen.admit(stamped(table, batch.new.take(adds), self._cycle_id))
        # An update leaves alone the columns that the source does not have.
        if others := [column.name for column in draft.columns if column.name not in rows.column_names]:
            kept = draft.values(matches, others, count).take(pa.array(firsts[adds], mask=~has_old[adds]))
            rows = pa.table([*rows.columns, *kept.columns], names=[*rows.column_names, *others])
        for match in matches:
            draft.remove(match.path, match.places[removes[match.wanted]])
        draft.pile.add(rows.filter(fit))
        return int(fit.sum() + (found & batch.is_op(Op.DELETE)).sum()), int((has_old & ~found).sum())

    def _by_value(self, batch: Batch) -> tuple[int, int]:
        """Each delete removes one copy of its row."""
        old, removed = batch.old.take(batch.has_old), 0
        if len(old):
            matches, firsts = self._find(old, self._table.names)
            owed = np.bincount(firsts, minlength=len(old))
            for match in matches:
                chosen = _ranks(match.wanted) < owed[match.wanted]
                self._draft.remove(match.path, match.places[chosen])
                owed -= np.bincount(match.wanted[chosen], minlength=len(old))
            removed = len(old) - int(owed.sum())
        rows = self._screen.fitting(stamped(self._table, batch.new.take(batch.has_new), self._cycle_id))
        self._draft.pile.add(rows)
        return rows.num_rows + removed, len(old) - removed
