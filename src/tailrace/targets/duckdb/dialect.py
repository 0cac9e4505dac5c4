"""DuckDB as a SQL target."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress

import duckdb

from tailrace.formats import typed
from tailrace.model.connector import Endpoint
from tailrace.model.errors import BadRow, Problem
from tailrace.model.schema import Kind, TableName, Type
from tailrace.model.search import BEYOND_ASCII
from tailrace.targets.duckdb.attachment import ALIAS, attachment, errors
from tailrace.targets.duckdb.hashing import DuckDBHashing
from tailrace.targets.duckdb.session import (
    STAGE,
    DuckDBSession,
    DuckDBSnapshot,
    literal,
    normalise_name,
    parse,
    qualified,
)
from tailrace.targets.sql.dialect import Dialect, SqlSnapshot, StoredColumn
from tailrace.targets.sql.stage import parsed_relation
from tailrace.targets.sql.target import SqlTarget


def create_target(endpoint: Endpoint) -> SqlTarget:
    return SqlTarget(endpoint, DuckDBDialect(endpoint))


class DuckDBSql(Dialect):
    """DuckDB's types and statements, wherever the database is. A warehouse's local merge uses them too."""

    title = "DuckDB"
    row_id = ("rowid",)
    keeps_order = True
    replaces_unseen = True
    hashing = DuckDBHashing()
    savepoints = False
    alters_keys = False
    plain_indexes = False  # Its joins do not use them, and they forbid ALTER TABLE.

    def type_name(self, type_: Type) -> str:
        return typed.type_name(type_)

    def staged(self, columns: Sequence[StoredColumn]) -> str:
        return parsed_relation(STAGE, columns, parse)

    def spell(self, value: str, column: StoredColumn) -> str:
        return typed.spell(value, column.declared)

    def image(self, values: Sequence[tuple[str, StoredColumn]]) -> str:
        return f"CAST(to_json([{', '.join(f'CAST({value} AS VARCHAR)' for value, _ in values)}]) AS VARCHAR)"

    def convert(self, value: str, column: StoredColumn, to: Type) -> str:
        declared = typed.type_name(to)
        if declared != "VARCHAR" and to.holds(column.type):
            return f"CAST({value} AS {declared})"
        return parse(self.spell(value, column), StoredColumn(column.name, declared, to))

    def constant(self, text: str, column: StoredColumn) -> str:
        """In DuckDB's own spelling, as a default cannot hold all that `parse` may."""
        with errors():
            value = typed.parse(literal(text), column.declared)
            spelled = typed.evaluate(f"SELECT CAST({value} AS VARCHAR)")[0][0].as_py()
        if spelled is None:
            raise BadRow(f"{column.declared} cannot hold {text[:80]}")
        return f"CAST({literal(spelled)} AS {column.declared})"

    def comparand(self, text: str, column: StoredColumn) -> str:
        return typed.parse(literal(text), column.declared)

    def beyond_ascii(self, value: str) -> str:
        return f"regexp_matches({value}, '{BEYOND_ASCII}')"

    def indexable(self, declared: str) -> bool:
        return typed.logical_type(declared).kind not in (Kind.ARRAY, Kind.INTERVAL, Kind.TIMETZ)

    def normalise_name(self, name: str) -> str:
        return normalise_name(name)

    def table(self, name: TableName) -> str:
        return qualified(name)


class DuckDBDialect(DuckDBSql):
    """A DuckDB in the file that the target's URL names."""

    indexes_removed_rows = True

    def __init__(self, endpoint: Endpoint) -> None:
        self._file = attachment(endpoint.path().resolve(), getattr(endpoint.options, "memory_limit", "1GB"))
        self.creating = self._file.creating
        self._cursors: set[duckdb.DuckDBPyConnection] = set()
        self._closings = 0

    @contextmanager
    def session(self, write: bool = True) -> Iterator[DuckDBSession]:
        closings = self._closings
        try:
            with self._file.hold(write) as cursor:
                self._cursors.add(cursor)
                try:
                    yield DuckDBSession(cursor, self._file.path, self._file.drop_cache)
                finally:
                    self._cursors.discard(cursor)
        finally:
            if self._closings != closings:  # `close` could not release the file while this session had it.
                self._file.release()

    @contextmanager
    def snapshot(self) -> Iterator[SqlSnapshot]:
        with self.session(write=self._file.written) as session, closing(DuckDBSnapshot(session)) as snapshot:
            yield snapshot

    def idle(self) -> None:
        self._file.let_go()

    def obstacle(self) -> Problem | None:
        if holder := self._file.holder:
            return Problem(f"{self._file.path} is held by {holder}.", "Close the file there, or read a copy of it.")
        return None

    def for_user(self, statements: Sequence[str]) -> tuple[str, ...]:
        return super().for_user([statement.replace(f" {ALIAS}.", " ", 1) for statement in statements])

    def close(self) -> None:
        self._closings += 1
        for cursor in tuple(self._cursors):
            with suppress(duckdb.Error):
                cursor.interrupt()
        self._file.release()
