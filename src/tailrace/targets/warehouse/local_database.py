"""A private DuckDB, which judges and converts values by the types that a warehouse has for them."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import duckdb
import pyarrow as pa

from tailrace.drivers.scratch import scratch_folder
from tailrace.formats import typed
from tailrace.model.batch import Rows
from tailrace.model.destination import Destination, Mode
from tailrace.model.schema import TEXT, Type
from tailrace.targets.duckdb.attachment import errors
from tailrace.targets.duckdb.dialect import DuckDBSql
from tailrace.targets.duckdb.session import DuckDBSession, DuckDBSnapshot
from tailrace.targets.relational.catalog import Index, Stored, StoredColumn
from tailrace.targets.sql.bad_rows import RowChecker
from tailrace.targets.sql.table import SqlTable
from tailrace.targets.warehouse.types import Types

_MEMORY = "512MB"


class _Session(DuckDBSession):
    def __init__(self, cursor: duckdb.DuckDBPyConnection, folder: Path, types: Types) -> None:
        super().__init__(cursor, folder)
        self._types = types

    def unfit(self, values: pa.Array, source: Type, column: StoredColumn, thorough: bool) -> dict[int, str]:
        """The check is always thorough, because the warehouse would name no row, and might round or cut in silence."""
        faults = self._types.unfit(values, column.type)
        if column.declared != typed.type_name(TEXT):
            faults = super().unfit(values, source, column, True) | faults
        return faults

    def unfit_rows(self, columns: Sequence[tuple[pa.Array, StoredColumn]]) -> dict[int, str]:
        return self._types.oversized([(values, column.type) for values, column in columns])


def local_table(table: Destination, types: Sequence[Type], nullable: Sequence[bool], relation: str) -> Stored:
    """Describes a table with columns c0, c1 and so on, which stand for as many of the destination's as have types."""
    columns = {
        column.name: StoredColumn(f"c{place}", typed.type_name(type_), type_, may_be_null)
        for place, (column, type_, may_be_null) in enumerate(zip(table.all_columns, types, nullable, strict=False))
    }
    unique = table.key and table.mode in (Mode.MIRROR, Mode.SOFT_DELETE)
    return Stored(table.name, relation, columns, (Index("", table.key),) if unique else ())


def parsed(rows: Rows, names: Sequence[str], types: Sequence[Type], *more: str) -> pa.Table:
    """Parses canonical text into rows to stage, with an `op` of 1 before them and the values of `more` after."""
    values = [typed.parse(f"c{place}", typed.type_name(type_)) for place, type_ in enumerate(types)]
    texts = typed.numbered(map(rows.column, names))
    return typed.evaluate(f"SELECT 1, {', '.join([*values, *more])} FROM rows", rows=texts)


def spelled(rows: pa.Table, names: Sequence[str], types: Sequence[Type]) -> Rows:
    """Returns the first columns in canonical text, under these names."""
    values = ", ".join(typed.spell(f"c{place}", typed.type_name(types[place])) for place in range(len(names)))
    return Rows.from_arrow(typed.evaluate(f"SELECT {values} FROM rows", rows=rows).rename_columns(list(names)))


@dataclass(frozen=True)
class _Opened:
    connection: duckdb.DuckDBPyConnection
    folder: Path


class LocalDatabase(DuckDBSql):
    """A DuckDB in memory, which is opened on first use. It spills to a folder that only this user can read."""

    def __init__(self, types: Types) -> None:
        """Its sessions accept only the values that the warehouse's `types` can hold."""
        self._types = types
        self._opened: _Opened | None = None
        self._cleanup = ExitStack()
        self._lock = threading.Lock()

    def connect(self) -> _Session:
        """The caller must close the session's cursor."""
        with self._lock, errors():
            if self._opened is None:
                folder = self._cleanup.enter_context(scratch_folder())
                config = {**typed.OFFLINE, "memory_limit": _MEMORY, "temp_directory": str(folder)}
                connection = self._cleanup.enter_context(closing(duckdb.connect(config=config)))
                connection.execute("SET GLOBAL TimeZone = 'UTC'")
                self._opened = _Opened(connection, folder)
            return _Session(self._opened.connection.cursor(), self._opened.folder, self._types)

    @contextmanager
    def session(self, write: bool = True) -> Iterator[DuckDBSession]:
        session = self.connect()
        with closing(session.cursor):
            yield session

    @contextmanager
    def snapshot(self) -> Iterator[DuckDBSnapshot]:
        with self.session() as session, closing(DuckDBSnapshot(session)) as snapshot:
            yield snapshot

    def normalise_name(self, name: str) -> str:
        """The local columns are named by their place, so no two of the task's names can clash."""
        return name

    @contextmanager
    def screen(
        self, table: Destination, types: Sequence[Type], nullable: Sequence[bool], isolate: bool
    ) -> Iterator[RowChecker]:
        """Judges rows by what the warehouse's columns can hold, without a table to put them in."""
        described = SqlTable(self, table, local_table(table, types, nullable, ""), "")
        with self.session() as session:
            yield RowChecker(session, described, isolate)

    def close(self) -> None:
        with self._lock:
            self._cleanup.close()
            self._opened = None
