"""Changes to one table, as Arrow columns of canonical text."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tailrace.model.foreign_keys import ForeignKey, ForeignKeys
from tailrace.model.position import Position
from tailrace.model.scope import Doubt

Mask = NDArray[np.bool_]
Indices = NDArray[np.integer[Any]]


class Op(IntEnum):
    LOAD = 0
    INSERT = 1
    UPDATE = 2
    DELETE = 3
    TRUNCATE = 4
    STALE = 5
    """The table changed here in a way that the log cannot say. The engine mends it, and no target sees this."""
    ALTER = 6
    """The table's definition changed here. The engine asks `Source.alteration` about it, and no target sees this."""


def constant(value: str | None, length: int) -> pa.Array:
    return pa.repeat(pa.scalar(value, pa.string()), length)


def as_mask(flags: pa.Array) -> Mask:
    """Converts Arrow's booleans to NumPy's. NULL counts as false."""
    if flags.null_count:
        flags = flags.fill_null(False)
    mask: Mask = flags.to_numpy(zero_copy_only=False)
    return mask


@dataclass(frozen=True, slots=True)
class Rows:
    """Row images. A cell is a value, NULL, or missing: the log did not say.

    A missing cell is null in `cells` and true in `missing`. A column that is not in `cells` is missing throughout.
    """

    length: int
    cells: Mapping[str, pa.Array] = field(default_factory=dict)
    missing: Mapping[str, Mask] = field(default_factory=dict)

    def __len__(self) -> int:
        return self.length

    @staticmethod
    def from_arrow(table: pa.Table | pa.RecordBatch) -> "Rows":
        """Wraps columns that already hold canonical text."""
        cells = {}
        for name, column in zip(table.schema.names, table.columns, strict=True):
            if isinstance(column, pa.ChunkedArray):
                column = column.combine_chunks()
            cells[name] = column.cast(pa.string())
        return Rows(table.num_rows, cells)

    @staticmethod
    def from_bytes(content: bytes) -> "Rows":
        return Rows.from_arrow(pa.ipc.open_stream(content).read_all())

    @staticmethod
    def from_tuples(names: Sequence[str], rows: Sequence[Sequence[str | None]]) -> "Rows":
        cells = {}
        for index, name in enumerate(names):
            cells[name] = pa.array([row[index] for row in rows], pa.string())
        return Rows(len(rows), cells)

    @staticmethod
    def concat(parts: Sequence["Rows"]) -> "Rows":
        if len(parts) == 1:
            return parts[0]
        names = dict.fromkeys(name for part in parts for name in part.cells)
        cells = {}
        missing = {}
        for name in names:
            cells[name] = pa.concat_arrays([part.column(name) for part in parts])
            if any(name in part.missing or name not in part.cells for part in parts):
                missing[name] = np.concatenate([part.lacks([name]) for part in parts])
        return Rows(sum(map(len, parts)), cells, missing)

    @property
    def nbytes(self) -> int:
        return sum(column.get_total_buffer_size() for column in self.cells.values())

    def column(self, name: str) -> pa.Array:
        return self.cells[name] if name in self.cells else pa.nulls(self.length, pa.string())

    def lacks(self, names: Iterable[str]) -> Mask:
        """Flags the rows in which any of these columns is missing."""
        mask = np.zeros(self.length, np.bool_)
        for name in names:
            if name not in self.cells:
                return np.ones(self.length, np.bool_)
            if name in self.missing:
                mask |= self.missing[name]
        return mask

    def take(self, which: Indices | Mask) -> "Rows":
        if which.dtype == np.bool_:
            if which.all():
                return self
            which = np.flatnonzero(which)
        indices = pa.array(which)
        cells = {name: column.take(indices) for name, column in self.cells.items()}
        missing = {}
        for name, mask in self.missing.items():
            kept = mask[which]
            if kept.any():
                missing[name] = kept
        return Rows(len(which), cells, missing)

    def in_pieces(self, most: int) -> Iterator["Rows"]:
        for start in range(0, self.length, most):
            yield self.take(np.arange(start, min(start + most, self.length)))

    def select(self, names: Iterable[str]) -> "Rows":
        return self.rename({name: name for name in names})

    def rename(self, names: Mapping[str, str]) -> "Rows":
        """Keeps only the columns named."""
        cells = {new: self.cells[old] for old, new in names.items() if old in self.cells}
        missing = {new: self.missing[old] for old, new in names.items() if old in self.missing}
        return Rows(self.length, cells, missing)

    def with_cells(self, cells: Mapping[str, pa.Array], missing: Mapping[str, Mask] | None = None) -> "Rows":
        masks = {name: mask for name, mask in self.missing.items() if name not in cells}
        masks.update({name: mask for name, mask in (missing or {}).items() if mask.any()})
        return Rows(self.length, {**self.cells, **cells}, masks)

    def with_constants(self, values: Mapping[str, str | None]) -> "Rows":
        return self.with_cells({name: constant(value, self.length) for name, value in values.items()})

    def filled_from(self, other: "Rows", names: Iterable[str]) -> "Rows":
        """Takes the missing cells of these columns from the same rows of `other`."""
        cells = {}
        missing = {}
        for name in names:
            if name not in other.cells:
                continue
            gap = self.lacks([name])
            if gap.any():
                cells[name] = pc.if_else(gap, other.cells[name], self.column(name))
                missing[name] = gap & other.lacks([name])
        return self.with_cells(cells, missing)

    def encode(self, names: Sequence[str]) -> pa.Array:
        """Returns one binary value for each row, which equals another only where all these cells do.

        The bytes that separate cells and stand for NULL never occur in UTF-8.
        """
        columns = [self.column(name).view(pa.binary()) for name in names] or [pa.nulls(self.length, pa.binary())]
        if len(columns) == 1 and not columns[0].null_count:
            return columns[0]
        return pc.binary_join_element_wise(
            *columns, pa.scalar(b"\xff", pa.binary()), null_handling="replace", null_replacement=b"\xfe"
        )

    def differs(self, other: "Rows", names: Sequence[str]) -> Mask:
        """Compares by exact value, NULL included."""
        return as_mask(pc.not_equal(self.encode(names), other.encode(names)))

    def to_arrow(self, names: Sequence[str]) -> pa.Table:
        return pa.table([self.column(name) for name in names], names=list(names))

    def to_tuples(self, names: Iterable[str]) -> Iterator[tuple[str | None, ...]]:
        """A missing cell comes as None, just as NULL does."""
        return zip(*(self.column(name).to_pylist() for name in names), strict=True)

    def to_bytes(self) -> bytes:
        """Returns a compressed Arrow stream, for rows that have no missing cells."""
        table = self.to_arrow(list(self.cells))
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
            writer.write_table(table)
        return bytes(sink.getvalue())

    def row(self, index: int, names: Iterable[str]) -> dict[str, str | None]:
        return {name: self.column(name)[index].as_py() for name in names}


@dataclass(frozen=True, slots=True)
class Packed:
    """Rows in their engine's own bulk format, on their way to a target of the same engine. See `Loader.packing`."""

    length: int
    data: memoryview

    def __len__(self) -> int:
        return self.length

    @property
    def nbytes(self) -> int:
        return self.data.nbytes


@dataclass(frozen=True, eq=False)
class Cascade:
    """Changes to a parent that made a foreign key act on rows of which the log says nothing."""

    key: ForeignKey
    changes: "Batch"
    """The parent's deletes and updates, with their `order`. They have the referenced values, by the child's names."""
    keys: ForeignKeys
    """All of the source's, through which the cascade may go on."""


@dataclass(frozen=True)
class Relation:
    """How a log that has no DDL described a table at the time of some changes."""

    name: str
    types: Mapping[str, str]
    """See `Table.logged_types`."""
    key: tuple[str, ...]
    """Old rows have only these columns. It is empty if they are whole."""
    repeated_at: float = field(default=0, compare=False)
    """By the monotonic clock, when the log last gave the description again, as it does after any DDL."""


@dataclass(frozen=True, slots=True)
class Batch:
    """Changes in commit order; every array has one entry per change.

    `new` counts for loads, inserts and updates. `old` counts for updates and deletes, and then always has the
    table's key, changed or not. Cells that do not count may hold anything.
    """

    table: str
    ops: NDArray[np.uint8]
    new: Rows
    old: Rows
    marks: pa.Array
    """Each change has the mark of its transaction.

    Where the log does not show transactions (SQLite), each change has its own. So cut only at a `Position`.
    """
    times: NDArray[np.int64]
    """Commit times are in microseconds since 1970 UTC."""
    layout: tuple[str, ...] = ()
    """The table had these columns when the changes were logged."""
    signature: str = ""
    parts: frozenset[str] = frozenset()
    """The log has newly named these partitions. See `Table`."""
    doubts: tuple[Doubt, ...] = ()
    """These say which rows the `STALE` changes of the same marks are about, and why. Without any, it is all rows."""
    order: NDArray[np.int64] | None = None
    """It rises through a transaction's changes to all tables, and is -1 where unknown. Only cascades need it."""
    cascades: tuple[Cascade, ...] = ()
    """These may have reached the table. In each of their transactions, a `STALE` change of order 0 stands for them."""
    relation: Relation | None = None

    def __len__(self) -> int:
        return len(self.ops)

    @staticmethod
    def of(table: str, op: Op, rows: Rows, mark: str, time: int) -> "Batch":
        """Makes a batch that does the same operation to every row, in one transaction."""
        count = len(rows)
        blank = Rows(count)
        return Batch(
            table=table,
            ops=np.full(count, op, np.uint8),
            new=blank if op is Op.DELETE else rows,
            old=rows if op in (Op.UPDATE, Op.DELETE) else blank,
            marks=constant(mark, count),
            times=np.full(count, time, np.int64),
            layout=tuple(rows.cells),
        )

    @staticmethod
    def concat(parts: Sequence["Batch"]) -> "Batch":
        """Joins batches that have the same layout."""
        if len(parts) == 1:
            return parts[0]
        order = None
        if any(part.order is not None for part in parts):
            order = np.concatenate([part.known_order for part in parts])
        return replace(
            parts[0],
            ops=np.concatenate([part.ops for part in parts]),
            new=Rows.concat([part.new for part in parts]),
            old=Rows.concat([part.old for part in parts]),
            marks=pa.concat_arrays([part.marks for part in parts]),
            times=np.concatenate([part.times for part in parts]),
            parts=frozenset().union(*(part.parts for part in parts)),
            doubts=tuple(doubt for part in parts for doubt in part.doubts),
            order=order,
            cascades=tuple(cascade for part in parts for cascade in part.cascades),
        )

    @property
    def nbytes(self) -> int:
        return self.new.nbytes + self.old.nbytes + 32 * len(self)

    @property
    def known_order(self) -> NDArray[np.int64]:
        return np.full(len(self), -1, np.int64) if self.order is None else self.order

    @property
    def has_new(self) -> Mask:
        return self.ops <= Op.UPDATE

    @property
    def has_old(self) -> Mask:
        return self.is_op(Op.UPDATE) | self.is_op(Op.DELETE)

    def is_op(self, op: Op) -> Mask:
        mask: Mask = self.ops == op.value
        return mask

    def take(self, which: Indices | Mask) -> "Batch":
        if which.dtype == np.bool_:
            if which.all():
                return self
            which = np.flatnonzero(which)
        new = self.new.take(which)
        old = self.old.take(which)
        marks = self.marks.take(which)
        order = None if self.order is None else self.order[which]
        return replace(self, ops=self.ops[which], new=new, old=old, marks=marks, times=self.times[which], order=order)

    def between(self, after: str, through: str) -> "Batch":
        """Returns the changes of transactions whose marks lie in (after, through]."""
        if self.marks[0].as_py() > after and self.marks[-1].as_py() <= through:
            return self
        low = pa.scalar(after, pa.string())
        high = pa.scalar(through, pa.string())
        return self.take(as_mask(pc.and_(pc.greater(self.marks, low), pc.less_equal(self.marks, high))))

    def to_arrow(self) -> pa.Table:
        """Returns columns `op`, `position`, `committed_at` and structs `before`, `after`, `missing`, `missing_before`.

        `missing` is about `after`, or about `before` where a delete has only that.
        """

        def image(rows: Rows, counts: Mask) -> pa.Array:
            columns = [rows.column(name) for name in self.layout]
            return pa.StructArray.from_arrays(columns, names=self.layout, mask=pa.array(~counts))

        gaps = []
        old_gaps = []
        for name in self.layout:
            old_gap = self.old.lacks([name]) & self.has_old
            old_gaps.append(old_gap)
            gaps.append(np.where(self.has_new, self.new.lacks([name]), old_gap))
        return pa.table(
            {
                "op": pa.array([op.name.lower() for op in Op]).take(self.ops),
                "position": self.marks,
                "committed_at": pa.array(self.times, pa.timestamp("us", "UTC")),
                "before": image(self.old, self.has_old),
                "after": image(self.new, self.has_new),
                "missing": pa.StructArray.from_arrays(gaps, names=self.layout),
                "missing_before": pa.StructArray.from_arrays(old_gaps, names=self.layout),
            }
        )


@dataclass(frozen=True)
class Chunk:
    """One read of the log."""

    batches: Sequence[Batch] = ()
    position: Position | None = None
    """This is set only if the chunk ends between two transactions. Everything through it has been delivered."""
