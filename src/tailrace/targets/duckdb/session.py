"""One connection to a DuckDB target."""

import os
import re
import string
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa

from tailrace.formats import typed
from tailrace.model.batch import Rows, as_mask
from tailrace.model.destination import Destination
from tailrace.model.errors import Problem
from tailrace.model.schema import Column, Kind, TableName, Type
from tailrace.targets.duckdb.attachment import ALIAS, errors
from tailrace.targets.sql.dialect import Index, Outputs, Session, SqlSnapshot, Stored, StoredColumn
from tailrace.targets.sql.fitting import may_take
from tailrace.targets.sql.stage import Stage

STAGE = "tailrace_stage"

_CACHED_APPEND_BYTES = 32 << 20
"""A transaction that appends more would fill the memory with rows that it is unlikely to read again."""
_HERE = f"database_name = '{ALIAS}'"
_LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)


def normalise_name(name: str) -> str:
    return name.translate(_LOWER)


def qualified(name: TableName) -> str:
    return f"{ALIAS}.{typed.quote(name.schema)}.{typed.quote(name.name)}"


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def parse(text: str, column: StoredColumn) -> str:
    value = typed.parse(text, column.declared)
    if value == text:
        return text
    message = literal(f"{column.declared} cannot hold a value of column {typed.quote(column.name)}")
    return f"coalesce({value}, CASE WHEN {text} IS NOT NULL THEN error({message}) END)"


def _column(
    name: str, declared: str, nullable: bool, default: str | None, generated: bool, collated: bool
) -> StoredColumn:
    type_ = typed.logical_type(declared)
    loose = type_.kind in (Kind.FLOAT, Kind.INTERVAL) or (collated and declared == "VARCHAR")
    return StoredColumn(name, declared, type_, nullable, default, generated, loose=loose, opaque=_is_opaque(declared))


def _is_opaque(declared: str) -> bool:
    """Such a type has no kind of its own, and only counts as text or as JSON."""
    item = re.sub(r"\[\d*\]$", "", declared)
    is_plain = item in ("VARCHAR", "JSON") or item.startswith("ENUM(")
    return not is_plain and typed.logical_type(item).kind in (Kind.TEXT, Kind.JSON, Kind.ARRAY)


class _Loan:
    """DuckDB keeps whatever was registered until the transaction ends, so it gets only a way to the rows."""

    def __init__(self, table: pa.Table) -> None:
        self.table = table

    def __arrow_c_schema__(self) -> object:
        return self.table.schema.__arrow_c_schema__()

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self.table.__arrow_c_stream__(requested_schema)


class DuckDBSession(Session):
    def __init__(
        self, cursor: duckdb.DuckDBPyConnection, path: Path, drop_cache: Callable[[], None] = lambda: None
    ) -> None:
        self.cursor = cursor
        self._path = path
        self._drop_cache = drop_cache
        self._appended_bytes = 0

    @contextmanager
    def _staged(self, arrays: Sequence[pa.Array]) -> Iterator[None]:
        loan = _Loan(typed.numbered(arrays))
        try:
            with errors():
                if arrays:
                    self.cursor.register(STAGE, loan)
                yield
        finally:
            loan.table = loan.table.schema.empty_table()

    def query(self, *statements: str) -> list[tuple[Any, ...]]:
        with errors():
            results = [self.cursor.execute(statement).fetchall() for statement in statements]
        return results[-1]

    def run(self, statement: str, stage: Stage | None = None) -> int:
        return self._run(statement, stage.arrays if stage else [])

    def _run(self, statement: str, arrays: Sequence[pa.Array]) -> int:
        with self._staged(arrays):
            return int(self.cursor.execute(statement).fetchall()[0][0])

    def read(self, query: str, outputs: Outputs, stage: Stage | None = None) -> Rows:
        with self._staged(stage.arrays if stage else []):
            return Rows.from_arrow(self.cursor.sql(query).to_arrow_table().rename_columns(list(outputs)))

    def append(self, table: Stored, columns: Sequence[StoredColumn], arrays: Sequence[pa.Array]) -> None:
        names = ", ".join(typed.quote(column.name) for column in columns)
        values = ", ".join(parse(f"c{index}", column) for index, column in enumerate(columns))
        self._run(f"INSERT INTO {table.relation} ({names}) SELECT {values} FROM {STAGE}", arrays)
        self._appended_bytes += sum(array.get_total_buffer_size() for array in arrays)
        if self._appended_bytes >= _CACHED_APPEND_BYTES:
            self._appended_bytes = 0
            self._drop_cache()

    def unfit(self, values: pa.Array, source: Type, column: StoredColumn, thorough: bool) -> dict[int, str]:
        if column.opaque and not may_take(column, source):
            reason = f"{column.declared} is not known to hold {source} exactly"
            return dict.fromkeys(np.flatnonzero(as_mask(values.is_valid())).tolist(), reason)
        if not thorough or column.declared == "VARCHAR":
            return {}
        masks = typed.unfit_cells(Rows(len(values), {"": values}), {"": column.declared})
        mask = masks.get("", np.zeros(0, np.bool_))
        return dict.fromkeys(np.flatnonzero(mask).tolist(), f"{column.declared} cannot hold the value")

    def describe(self, names: Sequence[TableName]) -> list[Stored]:
        """DuckDB lists its whole catalog whatever is asked of it."""
        tables = self.query(f"SELECT table_oid, schema_name, table_name, sql FROM duckdb_tables() WHERE {_HERE}")
        collated = {oid for oid, *_, sql in tables if " COLLATE " in sql}
        columns: dict[int, dict[str, StoredColumn]] = defaultdict(dict)
        for oid, name, *facts in self.query(f"""
            SELECT table_oid, column_name, data_type, is_nullable, column_default, is_generated
            FROM duckdb_columns() WHERE {_HERE} ORDER BY column_index"""):
            columns[oid][normalise_name(name)] = _column(name, *facts, collated=oid in collated)  # type: ignore[misc]
        indexes = defaultdict(list)
        kinds = defaultdict(set)
        for oid, kind, name, parts in self.query(f"""
            SELECT table_oid, constraint_type, constraint_name, constraint_column_names
            FROM duckdb_constraints() WHERE {_HERE} AND constraint_type <> 'NOT NULL'"""):
            kinds[oid].add(kind)
            if kind in ("PRIMARY KEY", "UNIQUE"):
                indexes[oid].append(Index(name, tuple(map(normalise_name, parts))))
        for oid, name, unique, text in self.query(
            f"SELECT table_oid, index_name, is_unique, expressions FROM duckdb_indexes() WHERE {_HERE}"
        ):
            parts = tuple(normalise_name(part.strip("'\"")) for part in str(text).strip("[]").split(", "))
            indexes[oid].append(Index(name, parts if set(parts) <= set(columns[oid]) else (), unique, False))
        return [
            Stored(
                TableName(schema, name),
                qualified(TableName(schema, name)),
                columns[oid],
                tuple(indexes[oid]),
                "FOREIGN KEY" in kinds[oid],
                "CHECK" in kinds[oid],
            )
            for oid, schema, name, _ in tables
        ]

    def glance(self, name: TableName) -> Stored | None:
        # This runs on a connection of its own, because an error would end our transaction.
        with errors(), closing(self.cursor.cursor()) as cursor, suppress(duckdb.CatalogException):
            rows = cursor.execute(f"DESCRIBE {qualified(name)}").fetchall()
            columns = {
                normalise_name(row[0]): _column(row[0], row[1], row[2] == "YES", row[4], False, False) for row in rows
            }
            return Stored(name, qualified(name), columns)
        return None

    def tables_named(self, prefix: str) -> list[TableName]:
        query = f"SELECT schema_name, table_name FROM duckdb_tables() WHERE {_HERE}"
        return [TableName(*row) for row in self.query(f"{query} AND starts_with(table_name, {literal(prefix)})")]

    def provide(self, schema: str, columns: Sequence[Column]) -> None:
        self.query(f"CREATE SCHEMA IF NOT EXISTS {ALIAS}.{typed.quote(schema)}")

    def problems(self, tables: Sequence[tuple[Destination, Stored | None]], control: Stored | None) -> list[Problem]:
        if not os.access(self._path if self._path.exists() else self._path.parent, os.W_OK):
            return [Problem(f"Cannot write {self._path}.", "Check that its folder exists, and who may write there.")]
        fix = "Make the table again without them."
        return [
            Problem(f"{table.name} has foreign keys, which DuckDB cannot silence.", fix, table=str(table.name))
            for table, stored in tables
            if stored and stored.triggers
        ]

    def execute(self, statement: str, values: Sequence[object]) -> None:
        with errors():
            self.cursor.execute(f"USE {ALIAS}")
            self.cursor.execute(statement, values).fetchall()


class DuckDBSnapshot(SqlSnapshot):
    """One table can be read at a time."""

    def __init__(self, session: DuckDBSession) -> None:
        self._session = session
        self._reader: pa.RecordBatchReader | None = None
        # A transaction takes its snapshot of a file when it first touches it.
        session.query("BEGIN")
        self._tables = {TableName(*map(normalise_name, table.name)): table for table in session.describe(())}

    def describe(self, name: TableName) -> Stored | None:
        return self._tables.get(TableName(*map(normalise_name, name)))

    def scan(self, query: str, outputs: Outputs) -> Iterator[Rows]:
        self.close()
        with errors():
            reader = self._session.cursor.sql(query).to_arrow_reader(20_000)
            self._reader = reader
            for batch in reader:
                yield Rows.from_arrow(batch.rename_columns(list(outputs)))
                if self._reader is not reader:
                    raise RuntimeError("A later read of this view has ended this one.")

    def close(self) -> None:
        if self._reader:
            self._reader.close()
            self._reader = None
