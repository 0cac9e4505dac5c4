"""Gathers a file's changes, and decodes them a column at a time."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow as pa

from tailrace.model.batch import Batch, Mask, Op, Rows
from tailrace.sources.ibmi.catalog import MEMBER, RRN, File
from tailrace.sources.ibmi.fields import Decoder, Field
from tailrace.sources.ibmi.journal import Entry
from tailrace.sources.ibmi.meaning import Change
from tailrace.sources.shared.stale_rows import SHARED_KEY, UNREADABLE, flagged, in_doubt

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Captured:
    """A file, and how it is read."""

    file: File
    columns: tuple[str, ...]
    replaced: Counter[str] = field(compare=False)

    @cached_property
    def fields(self) -> list[Field]:
        wanted = {*self.columns, *self.file.table.key}
        return [found for found in self.file.fields if found.name in wanted and found.readable]

    def decoder(self, numbered: Sequence[int]) -> Decoder:
        return Decoder(str(self.file.name), self.replaced, numbered)

    def images(self, decoder: Decoder, entries: Sequence[Entry | None]) -> dict[str, pa.Array]:
        length = self.file.length
        # Large objects may follow the record.
        exact = all(found.readable for found in self.file.fields)
        odd = [bool(e and (e.minimized or e.length < length or (exact and e.length > length))) for e in entries]
        decoder.refuse(np.array(odd, np.bool_), "its journal entry is minimized, lacks its image or has another layout")
        data = [e.data if e else b"" for e in entries]
        nulls = [e.nulls if e else "" for e in entries]
        return decoder.images(self.fields, data, nulls)


class Gatherer:
    def __init__(self, captured: Captured) -> None:
        self.captured = captured
        self._waiting: list[tuple[Change, str, int]] = []
        self._moved: dict[bytes, int] = {}
        """The record that each key was moved to, in the transaction `_moved_in`."""
        self._moved_in = ""
        self._warned = False

    def add(self, change: Change, mark: str, time: int) -> None:
        self._waiting.append((change, mark, time))

    def flush(self) -> list[Batch]:
        if not self._waiting:
            return []
        changes, marks, times = zip(*self._waiting, strict=True)
        self._waiting = []
        captured = self.captured
        table = self.captured.file.table
        ops = np.array([change.op for change in changes], np.uint8)
        numbers = [change.entry.rrn for change in changes]
        decoder = captured.decoder(numbers)
        members = {}
        if captured.file.by_member:
            members[MEMBER] = pa.array([change.entry.member for change in changes], pa.string())
            # Only one member was cleared, and the others keep their rows.
            ops[ops == Op.TRUNCATE] = Op.STALE
        new = Rows(len(ops), captured.images(decoder, [change.new for change in changes]) | members)
        reasons: dict[int, str] = {}
        if captured.file.both:
            befores = [change.old for change in changes]
            lacking = (ops == Op.UPDATE) & np.array([before is None for before in befores])
            decoder.refuse(lacking, "its update has no before image")
            old = Rows(len(ops), captured.images(decoder, befores) | members if any(befores) else {})
            if table.key and (ops == Op.UPDATE).any():
                reasons = flagged(self._collisions(ops, old, new, marks, numbers), SHARED_KEY)
            # What cannot be told by its key puts the whole table in doubt.
            ops[decoder.bad_in(table.key)] = Op.STALE
        else:
            old = Rows(len(ops), {RRN: pa.array(numbers, pa.int64()).cast(pa.string())} | members)
            new = new.with_cells(old.cells)
        if decoder.reason and not self._warned:
            log.warning("%s. The record will be read again.", decoder.reason)
        self._warned = bool(decoder.reason)
        reasons |= flagged(decoder.bad, UNREADABLE)
        stamps = np.array(times, np.int64)
        batch = Batch(table.id, ops, new, old, pa.array(marks, pa.string()), stamps, table.layout, table.signature)
        return [in_doubt(batch, table.key, reasons)]

    def _collisions(self, ops: np.ndarray, old: Rows, new: Rows, marks: Sequence[str], numbers: Sequence[int]) -> Mask:
        """Db2 checks keys at the end of a statement, so in `SET id = id + 1` two rows share one for a while."""
        key = self.captured.file.table.key
        found = np.zeros(len(ops), np.bool_)
        moves = np.flatnonzero((ops == Op.UPDATE) & old.differs(new, key))
        old_keys = old.encode(key).take(moves).to_pylist()
        new_keys = new.encode(key).take(moves).to_pylist()
        for row, was, now in zip(moves.tolist(), old_keys, new_keys, strict=True):
            if marks[row] != self._moved_in:
                self._moved = {}
                self._moved_in = marks[row]
            found[row] = self._moved.pop(was, numbers[row]) != numbers[row]
            self._moved[now] = numbers[row]
        return found
