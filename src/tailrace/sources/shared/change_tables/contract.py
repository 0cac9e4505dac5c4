"""What the stream and the snapshot need from a server with change tables, and how its rows become changes."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from enum import IntEnum
from typing import Any

import numpy as np
import pyarrow as pa

from tailrace.drivers import spelling
from tailrace.drivers.dbapi import DbapiServer, Record
from tailrace.model.batch import Batch, Mask, Op, Rows, as_mask
from tailrace.model.errors import TailraceError
from tailrace.model.position import Position
from tailrace.model.schema import Column, Table, Type
from tailrace.sources.shared.scopes import plain_constant
from tailrace.sources.shared.stale_rows import SHARED_KEY, UNREADABLE, flagged, in_doubt, spell_apart

# A record of a change table has the columns asked for, and then these four.
MASK = -4
LINK = -3
IMAGE = -2
LSN = -1

NOT_BEGUN = b"\xff" * 17
"""This stands for the floor of a capture that has none. It is later than any LSN."""
_FALSE_NULL = "the log has NULL in a column that allows none"


class Image(IntEnum):
    """Numbered as SQL Server numbers them."""

    UNKNOWABLE = 0
    DELETED = 1
    INSERTED = 2
    BEFORE = 3
    AFTER = 4
    SHARED_KEY = 5
    """No change, but a row whose key is in doubt."""


_OPS = np.array([Op.STALE, Op.DELETE, Op.INSERT, Op.STALE, Op.STALE, Op.DELETE], np.uint8)
"""By image, for a record that is not one of a pair. Half of an update tells nothing for certain."""


@dataclass(frozen=True)
class Capture:
    """One change table."""

    name: str
    relation: str
    """Its quoted name."""
    signature: str
    columns: tuple[Column, ...]
    """Those of the table's present columns that it logs."""
    ordinals: dict[str, int] = field(default_factory=dict)
    before_prefix: str = ""
    formulas: dict[str, str] = field(default_factory=dict)
    """This has the SQL that gives each of these columns, which it does not hold, from those that it does."""


@dataclass(frozen=True)
class Tracked:
    table: Table
    captures: tuple[Capture, ...] = ()
    """The last is the one in use. One before it is read until that begins."""
    unlogged: dict[str, str] = field(default_factory=dict)
    """Why each of these columns cannot be captured."""
    inputs: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """This names the columns from which each of these is computed."""


def storage_version(records: Sequence[Record]) -> str:
    """Digests what the catalog says of where a table's rows are stored. With nothing said, it is empty."""
    facts = " ".join(str(fact) for record in records for fact in record)
    return hashlib.sha256(facts.encode()).hexdigest()[:16] if records else ""


class ChangeTables(ABC):
    server: DbapiServer
    joining: set[str]
    """Tables that the running task has just taken on, so that it needs none of their earlier changes."""

    @abstractmethod
    def now(self) -> datetime:
        """By the server's clock, as all times here are."""

    @abstractmethod
    def captured(self) -> bytes | None:
        """The change tables have every commit through this LSN."""

    @abstractmethod
    def floors(self) -> dict[str, bytes]:
        """For each capture that has begun, the LSN after which it still holds every change."""

    @abstractmethod
    def commits(self, after: bytes, through: bytes, limit: int) -> list[Record]:
        """The LSN and time of the first so many, in order."""

    @abstractmethod
    def watch_capture(self) -> Callable[[], bool]:
        """A test of whether `captured` has passed everything committed before this call."""

    @abstractmethod
    def records(
        self, table: Table, capture: Capture, columns: Sequence[Column], after: bytes, through: bytes
    ) -> Iterator[list[Record]]:
        """In order. A delete and the insert after it are one update if they have the same `LINK`, other than None."""

    @abstractmethod
    def select(self, table: Table, columns: Sequence[Column]) -> str:
        """The query for a table's committed rows."""

    @abstractmethod
    def quoted(self, column: str) -> str: ...

    def constant(self, column: Column, text: str) -> str | None:
        """See `scopes.Constant`."""
        return plain_constant(column, text)

    @abstractmethod
    def catalog(self) -> dict[str, Tracked]: ...

    @abstractmethod
    def wanted(self) -> list[tuple[Tracked, frozenset[str]]]:
        """The tables to read, as last seen, with their columns."""

    @abstractmethod
    def head(self) -> Position: ...

    @abstractmethod
    def released(self, lsn: bytes) -> None:
        """Every target has committed through here."""

    def spell(self, values: Sequence[Any], type_: Type) -> pa.Array:
        """Canonical text of one column's values, as `select` and `records` give them."""
        return spelling.spell(values, type_)

    def rows_of(self, columns: Sequence[Column], records: Sequence[Record]) -> Rows:
        return spelling.spell_records(columns, records, self.spell)

    def complete(self, capture: Capture, batch: Batch, records: Sequence[Record]) -> Rows:
        """The old rows, with what the change table leaves out of them filled in or marked missing."""
        return batch.old

    def batches(
        self, table: Table, capture: Capture, names: Collection[str], after: bytes, through: bytes
    ) -> Iterator[Batch]:
        """Their times are left for the stream to fill in."""
        columns = [column for column in capture.columns if column.name in names]
        held: list[Record] = []
        for piece in self.records(table, capture, columns, after, through):
            records = held + piece
            held = [records.pop()] if records[-1][IMAGE] in (Image.DELETED, Image.BEFORE) else []
            if records:
                yield self._batch(table, capture, columns, records)
        if held:
            yield self._batch(table, capture, columns, held)

    def _batch(self, table: Table, capture: Capture, columns: Sequence[Column], records: Sequence[Record]) -> Batch:
        images = np.array([record[IMAGE] for record in records])
        if images.min() < 0 or images.max() > max(Image):
            raise TailraceError(f"{capture.relation} on the source has an operation that Tailrace does not know.")
        starts = np.append((images[:-1] == Image.BEFORE) & (images[1:] == Image.AFTER), False)
        for at in np.flatnonzero((images[:-1] == Image.DELETED) & (images[1:] == Image.INSERTED)).tolist():
            first = records[at]
            second = records[at + 1]
            starts[at] = first[LINK] is not None and (first[LSN], first[LINK]) == (second[LSN], second[LINK])
        kept = np.flatnonzero(~starts)
        paired = np.roll(starts, 1)[kept]
        ops = np.where(paired, Op.UPDATE, _OPS[images[kept]])
        changes = [records[at] for at in kept.tolist()]
        places = [at for at, column in enumerate(columns) if column.name in table.key]

        def spell_key(some: Sequence[Record]) -> Rows:
            return self.rows_of([columns[at] for at in places], [[record[at] for at in places] for record in some])

        # The mend that this asks for names the value and suspends the table, unless the value has gone by then.
        rows, unreadable = spell_apart(records, lambda some: self.rows_of(columns, some), spell_key)
        new = rows.take(kept)
        old = rows.take(kept - paired)
        reasons = flagged(unreadable[kept] | unreadable[kept - paired], UNREADABLE)
        reasons |= flagged(images[kept] == Image.SHARED_KEY, SHARED_KEY)
        marks = pa.array([record[LSN].hex() for record in changes], pa.string())
        layout = tuple(column.name for column in capture.columns)
        times = np.zeros(len(kept), np.int64)
        batch = Batch(table.id, ops.astype(np.uint8), new, old, marks, times, layout, capture.signature)
        batch = replace(batch, old=self.complete(capture, batch, changes))
        batch, unusable = _without_false_nulls(batch, table, columns)
        return in_doubt(batch, table.key, flagged(unusable, _FALSE_NULL) | reasons)


def _without_false_nulls(batch: Batch, table: Table, columns: Sequence[Column]) -> tuple[Batch, Mask]:
    """SQL Server logs NULL for a column that was added NOT NULL with a default, in rows older than the column.

    In an old row that becomes a missing value. The mask flags the changes that cannot do without it.
    """
    old = batch.old
    unusable = np.zeros(len(batch), np.bool_)
    for name in (column.name for column in columns if not column.nullable):
        unusable |= as_mask(batch.new.column(name).is_null()) & ~batch.is_op(Op.DELETE)
        is_unknown = as_mask(old.column(name).is_null())
        if is_unknown.any():
            old = old.with_cells({name: old.column(name)}, {name: is_unknown})
            if not table.key:
                unusable |= is_unknown
    return replace(batch, old=old), unusable
