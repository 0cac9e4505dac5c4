"""A Delta or Iceberg table as of one commit: its columns and its Parquet files."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tailrace.model.batch import Indices
from tailrace.model.checkpoint import FORMAT_VERSION, require_readable
from tailrace.model.errors import TableError
from tailrace.model.schema import Kind, TableName, Type
from tailrace.targets.lake.folder import Folder
from tailrace.targets.lake.journal import Edit, Move, Purpose, StoredColumn
from tailrace.targets.lake.tables.partitioning import Partitioning
from tailrace.targets.lake.values import arrow_type

FOREIGN = Type(Kind.ARRAY)
"""This stands for any type that only another program would have put in a table."""
_VERSION = "tailrace.format_version"
VERSION_PROPERTY = {_VERSION: str(FORMAT_VERSION)}
"""Every table has it. It covers what Tailrace adds to the table's own format."""
_FIELD_ID = b"PARQUET:field_id"
_BATCH_BYTES = 8 << 20
_BATCH_ROWS = 65536
_ORDERED = (Kind.INT, Kind.DECIMAL, Kind.TEXT, Kind.DATE, Kind.TIMESTAMP, Kind.TIMESTAMPTZ)

Bounds = tuple[Any, Any]


class Places(Protocol):
    """Some of a file's row numbers, which come in ascending order."""

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[int]: ...

    def __contains__(self, place: int, /) -> bool: ...


@dataclass(frozen=True)
class DataFile:
    path: str
    size: int
    rows: int
    partition: str = ""

    def move_to(self, data_folder: str) -> Move:
        """Returns what publishes a staged file."""
        name = self.path.rpartition("/")[2]
        return Move(self.path, f"{data_folder}/{name}.parquet", self.rows)


class Snapshot(ABC):
    folder: Folder
    name: TableName
    columns: tuple[StoredColumn, ...]
    partitioning: Partitioning
    data_folder: str
    """New files go there."""
    last_id = 0
    pinned: Collection[int] = ()
    """The ids of the columns by which the table is partitioned or sorted."""
    partition_fields: Collection[tuple[str, int]] = ()
    """The name of each partition field that the table has ever had, with the id of its column."""
    merges_on_read = False
    """A cycle lists the rows that it takes out in delete files, and does not write their data files again."""
    shares_delete_files = False
    """One delete file may name several data files."""

    @abstractmethod
    def files(self) -> Mapping[str, DataFile]:
        """Returns the data files by path. Raises `TableError` if the table has files that cannot be read."""

    @abstractmethod
    def applied(self, writer: str) -> int:
        """Returns the number of the writer's last journal entry that reached this table."""

    @abstractmethod
    def constants(self, path: str) -> Mapping[str, Any]:
        """Returns the cells that a file's partition fixes, by column. Other programs leave them out of the file."""

    def rows(self, path: str, columns: Sequence[StoredColumn]) -> Iterator[pa.Table]:
        """Reads those rows of a data file that are in the table."""
        for rows, _ in self.placed_rows(path, columns):
            yield rows

    def placed_rows(self, path: str, columns: Sequence[StoredColumn]) -> Iterator[tuple[pa.Table, Indices]]:
        """Also gives the place of each row in the file."""
        stored = read_file(self.folder, path, columns, self.constants(path))
        return rows_without(stored, as_places(self.deleted(path)))

    # Only a format with delete files has more to say to the rest.

    def deleted(self, path: str) -> Places:
        """Returns the file's rows that are no longer in the table."""
        return ()

    def delete_files(self) -> Mapping[str, DataFile]:
        return {}

    def overdue_files(self) -> set[str]:
        """Returns the data files that may have held a deleted row for as long as the table allows."""
        return set()

    def overlap(self, delete_files: Sequence[str]) -> int:
        """Returns how many of these apply to one data file, at most."""
        raise NotImplementedError

    def delete_rows(self, places: Mapping[str, Indices]) -> Iterator[pa.Table]:
        """Yields the content of delete files that take these rows out of these data files."""
        if any(map(len, places.values())):
            raise NotImplementedError
        return iter(())

    def merged_deletes(self, delete_files: Sequence[str]) -> Iterator[pa.Table]:
        """Yields the content of fewer delete files that do the same as these."""
        raise NotImplementedError

    def read_delete_file(self, path: str) -> Mapping[str, Indices]:
        """Returns the rows that it names in each data file, whether or not the table has those."""
        raise NotImplementedError


def as_places(deleted: Places) -> Indices:
    return np.fromiter(deleted, np.int64, len(deleted))


def rows_without(stored: Iterable[pa.Table], gone: Indices) -> Iterator[tuple[pa.Table, Indices]]:
    """Yields a file's other rows, with their places. `gone` must be in ascending order."""
    start = 0
    for rows in stored:
        first, last = np.searchsorted(gone, [start, start + rows.num_rows])
        kept = np.ones(rows.num_rows, np.bool_)
        kept[gone[first:last] - start] = False
        yield (rows if first == last else rows.filter(kept)), start + np.flatnonzero(kept)
        start += rows.num_rows


def take_rows(stored: Iterable[pa.Table], places: Indices) -> pa.Table:
    """Returns these rows of a file. `places` must be in ascending order."""
    parts = []
    start = 0
    for rows in stored:
        end = start + rows.num_rows
        within = places[(places >= start) & (places < end)]
        parts.append(rows.take(within - start))
        start = end
    return pa.concat_tables(parts)


def allows(snapshot: Snapshot | None, edit: Edit) -> bool:
    """Tells whether the edit still means what it did, whatever other programs have done to the table since."""
    if edit.purpose is Purpose.REPLACE:
        return True
    if edit.purpose is Purpose.CREATE:
        return snapshot is None or not snapshot.files()
    if snapshot is None:
        return False
    for path in {*edit.removed, *edit.seen}:
        # Writing a file again would bring back the rows that another program has deleted from it since.
        if path not in snapshot.files() or len(snapshot.deleted(path)) != edit.seen.get(path, 0):
            return False
    if edit.removed_deletes and not snapshot.delete_files().keys() >= set(edit.removed_deletes):
        return False
    if edit.purpose is Purpose.ALTER:
        # An alteration that rewrites files must rewrite all of them.
        return not edit.removed or len(edit.removed) == len(snapshot.files())
    return set(edit.columns) <= set(snapshot.columns)


def require_known(properties: Mapping[str, str]) -> None:
    version = properties.get(_VERSION, "")
    if version.isdecimal():
        require_readable(int(version))


def arrow_schema(columns: Sequence[StoredColumn]) -> pa.Schema:
    fields = []
    for column in columns:
        metadata = None if column.id is None else {_FIELD_ID: str(column.id)}
        fields.append(pa.field(column.name, arrow_type(column.type), metadata=metadata))
    return pa.schema(fields)


class ParquetFile:
    """Finds columns by id where both sides have one, and otherwise by name. One that the file lacks is NULL."""

    def __init__(self, stream: Any) -> None:
        self._file = pq.ParquetFile(stream, coerce_int96_timestamp_unit="us")
        self._schema = self._file.schema_arrow
        self._by_id = {int(f.metadata[_FIELD_ID]): f.name for f in self._schema if _FIELD_ID in (f.metadata or {})}
        self.size = stream.size()
        self.rows = self._file.metadata.num_rows

    def _name(self, column: StoredColumn) -> str | None:
        if self._by_id and column.id is not None:
            return self._by_id.get(column.id)
        return column.name if column.name in self._schema.names else None

    def read(self, columns: Sequence[StoredColumn], constants: Mapping[str, Any] | None = None) -> Iterator[pa.Table]:
        """`constants` fill the columns that the file lacks."""
        names = [self._name(column) for column in columns]
        schema = arrow_schema(columns)
        # Some column must be read, even if only to count the rows.
        present = [name for name in names if name is not None] or self._schema.names[:1]
        footer = self._file.metadata
        stored = sum(footer.row_group(group).total_byte_size for group in range(footer.num_row_groups))
        length = _BATCH_BYTES * self.rows // max(stored, 1)
        length = max(min(length, _BATCH_ROWS), 1)
        for batch in self._file.iter_batches(length, columns=present, use_threads=False):
            values = []
            for name, field in zip(names, schema, strict=True):
                if name is None:
                    constant = (constants or {}).get(field.name)
                    values.append(pa.repeat(pa.scalar(constant, field.type), len(batch)))
                else:
                    values.append(batch.column(name).cast(field.type))
            yield pa.table(values, schema=schema)

    def _statistics(self, column: StoredColumn) -> list[Any]:
        name = self._name(column)
        footer = self._file.metadata
        if name is None or self._schema.field(name).type != arrow_type(column.type):
            return [None]
        index = next(i for i in range(footer.num_columns) if footer.schema.column(i).path == name)
        return [footer.row_group(group).column(index).statistics for group in range(footer.num_row_groups)]

    def nulls(self, column: StoredColumn) -> int | None:
        found = self._statistics(column)
        if not all(each and each.has_null_count for each in found):
            return None
        return sum(each.null_count for each in found)

    def bounds(self, column: StoredColumn) -> Bounds | None:
        """No value lies outside them. Text is given as bytes, and dates and timestamps as numbers."""
        found = self._statistics(column) if column.type.kind in _ORDERED else []
        if not found or not all(each and each.has_min_max and each.physical_type != "INT96" for each in found):
            return None
        values = [value for each in found for value in (each.min_raw, each.max_raw)]
        if column.type.kind is Kind.DECIMAL:
            unscaled = (int.from_bytes(value, signed=True) if isinstance(value, bytes) else value for value in values)
            values = [Decimal(f"{value}e-{column.type.scale}") for value in unscaled]
        return min(values), max(values)


@contextmanager
def parquet_file(folder: Folder, path: str) -> Iterator[ParquetFile]:
    with folder.reading(path) as stream:
        try:
            yield ParquetFile(stream)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            raise TableError(f"{folder.location(path)} cannot be read as part of its table: {error}") from error


def read_file(
    folder: Folder, path: str, columns: Sequence[StoredColumn], constants: Mapping[str, Any] | None = None
) -> Iterator[pa.Table]:
    """Reads every row that the file has. For a table's own data file, that includes rows that were deleted."""
    with parquet_file(folder, path) as file:
        yield from file.read(columns, constants)
