"""What the generic target knows of SQLite."""

import os
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from datetime import datetime
from pathlib import Path

import sqlalchemy as sa

from tailrace.drivers.alchemy.connection import Server
from tailrace.model.connector import Endpoint
from tailrace.model.errors import UsageError
from tailrace.model.schema import Kind, TableName, Type
from tailrace.targets.generic.known import KnownDialect
from tailrace.targets.generic.session import GenericSession
from tailrace.targets.relational.catalog import Stored, StoredColumn
from tailrace.targets.relational.naming import both
from tailrace.targets.sql.dbapi.session import DbapiSession
from tailrace.targets.sql.dialect import Session
from tailrace.targets.sql.grammar import listed


class SQLite(KnownDialect):
    """Whatever is not a number or bytes is stored as its canonical text, which no affinity then alters."""

    transactional_ddl = True
    resumes_loads = False
    holds_nul = True
    rebuilds = True
    has_schemas = False
    alters_keys = False
    alters_columns = False
    key_characters = None
    large = "(?!)"
    exact = "(BIGINT|INTEGER|DOUBLE|TEXT|BLOB|BOOLEAN)$"
    begin = ("BEGIN IMMEDIATE",)
    settings = (
        "PRAGMA busy_timeout = 30000",
        "PRAGMA foreign_keys = OFF",
        "PRAGMA synchronous = FULL",  # Some builds default to less, and the source's log is released on our commits.
        "PRAGMA legacy_alter_table = ON",  # Only so do views outlive a table that is made again.
    )
    temporary = "TABLE IF EXISTS temp."
    snapshot_statements = ("BEGIN", "SELECT count(*) FROM sqlite_master")

    def __init__(self, endpoint: Endpoint, server: Server) -> None:
        super().__init__(endpoint, server)
        if not server.url.database or server.url.database.endswith(":memory:"):
            raise UsageError("The URL of the target names no file.", "Write sqlite:///relative or sqlite:////absolute.")
        self.title = "SQLite"
        self._path = Path(server.url.database)
        self._logged = False
        self.objects = {kind: self.objects[kind] for kind in (Kind.BOOL, Kind.INT, Kind.FLOAT)}

    def connect(self) -> GenericSession:
        session = super().connect()
        session.connection.connection.dbapi_connection.isolation_level = None  # type: ignore[union-attr]
        return session

    @contextmanager
    def session(self, write: bool = True) -> Iterator[DbapiSession]:
        if not os.access(self._path.parent, os.W_OK):
            raise UsageError(f"Cannot write {self._path}.", "Check that its folder exists, and who may write there.")
        if not (write or self._path.exists()):
            with closing(GenericSession(self, sa.create_engine("sqlite://", poolclass=sa.NullPool).connect())) as empty:
                yield empty
            return
        with super().session() as session:
            if write and not self._logged:
                with self.creating:
                    session.query("PRAGMA journal_mode = WAL")  # Readers then wait for nobody.
                self._logged = True
            yield session

    def round_trip(self) -> None:
        return None

    def is_active(self, session: Session, name: TableName) -> bool:
        query = f"SELECT 1 FROM sqlite_master WHERE type = 'trigger' AND tbl_name = {self.literal(name.name)}"
        return bool(session.query(f"{query} COLLATE NOCASE"))

    def is_loose(self, declared: str) -> bool:
        """The catalog does not show a column's collation."""
        return True

    def identical(self, left: str, right: str, column: StoredColumn) -> str:
        return f"{left} = {right} COLLATE BINARY"

    def type_name(self, type_: Type) -> str:
        names = {Kind.BOOL: "BOOLEAN", Kind.INT: "BIGINT", Kind.FLOAT: "DOUBLE", Kind.BINARY: "BLOB"}
        return names.get(type_.kind, "TEXT")

    def literal(self, value: object) -> str:
        if isinstance(value, datetime):
            value = f"{value:%Y-%m-%d %H:%M:%S.%f}".rstrip("0").rstrip(".") + "+00"
        return super().literal(value)

    def update(self, table: Stored, values: Mapping[str, str], where: str, source: str = "", match: str = "") -> str:
        others = source and f" FROM {source}"
        return f"UPDATE {table.relation} AS t SET {listed(values)}{others} WHERE {both(match, where)}"

    def delete(self, table: Stored, where: str, source: str = "", match: str = "") -> str:
        if source:
            # EXISTS would read the whole table.
            primary = [index.columns for index in table.indexes if index.constraint and index.columns][:1]
            unique = primary[0] if primary and not any(table.columns[n].nullable for n in primary[0]) else ("_rowid_",)
            names = ", ".join(f"t.{self.quote(name)}" for name in unique)
            joined = f"{source} CROSS JOIN {table.relation} t ON {match}"
            where = f"({names}) IN (SELECT {names} FROM {joined} WHERE {where})"
        return f"DELETE FROM {table.relation} AS t WHERE {where}"
