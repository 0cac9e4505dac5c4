"""What the generic target knows of SQLite, PostgreSQL and MySQL, which makes it quicker there."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import mysql

from tailrace.drivers.alchemy.connection import Server
from tailrace.drivers.postgres import pooler
from tailrace.model.connector import Endpoint
from tailrace.model.errors import Problem, UsageError
from tailrace.model.schema import Kind, TableName, Type
from tailrace.targets.generic.dialect import GenericDialect
from tailrace.targets.generic.firebird import Firebird
from tailrace.targets.generic.session import GenericSession
from tailrace.targets.mysql.grammar import MySQLGrammar, cast, exact_collation
from tailrace.targets.relational.catalog import Stored, StoredColumn
from tailrace.targets.relational.naming import both
from tailrace.targets.sql.bound_target import BoundTarget
from tailrace.targets.sql.dbapi.session import DbapiSession
from tailrace.targets.sql.dialect import Session
from tailrace.targets.sql.grammar import Grammar, listed


def create_target(endpoint: Endpoint) -> BoundTarget:
    url = f"sql+{endpoint.url}" if endpoint.url.lower().startswith("sqlite") else endpoint.url
    server = Server(url, "target", endpoint.folder)
    known = {"sqlite": SQLite, "postgresql": PostgreSQL, "mysql": MySQL, "mariadb": MySQL, "firebird": Firebird}
    dialect_class = known.get(server.url.get_backend_name(), GenericDialect)
    return BoundTarget(endpoint, dialect_class(endpoint, server))


class _Known(GenericDialect):
    renames_tables = True
    has_snapshots = True
    savepoints = True
    merges = False
    insert_rows = 500
    snapshot_statements: tuple[str, ...]

    def start_snapshot(self, session: DbapiSession) -> None:
        session.query(*self.snapshot_statements)


class SQLite(_Known):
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


class PostgreSQL(_Known):
    transactional_ddl = True
    not_null = True
    name_bytes = 63
    key_characters = None
    large = "(?!)"
    exact = (
        r"(BIGINT|SMALLINT|DOUBLE PRECISION|TEXT|BYTEA|DATE|TIMESTAMP WITH(OUT)? TIME ZONE|(NUMERIC|VARCHAR)\(.*\))$"
    )
    settings = ("SET TimeZone = 'UTC'", "SET DateStyle = ISO", "SET extra_float_digits = 3", "SET lock_timeout = '30s'")
    temporary = "TABLE IF EXISTS pg_temp."
    snapshot_statements = ("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY", "SELECT 1")
    _has_own_sessions = False

    def connect(self) -> GenericSession:
        if not self._has_own_sessions:
            with self.errors(), self.server.connect() as one, self.server.connect() as other:
                pooler.require_own_session("target", partial(_ask, one), partial(_ask, other))
            self._has_own_sessions = True
        return super().connect()

    def is_active(self, session: Session, name: TableName) -> bool:
        table = self.literal(self.table(name))
        family = f"SELECT {table}::regclass UNION SELECT relid FROM pg_partition_tree({table}::regclass)"
        triggers = f"SELECT 1 FROM pg_trigger WHERE tgrelid = ANY (ARRAY({family})) AND tgenabled = 'O'"
        rules = f"SELECT 1 FROM pg_rewrite WHERE ev_class = {table}::regclass AND ev_enabled = 'O'"
        return bool(session.query(f"{triggers} UNION ALL {rules}"))

    def alchemy_type(self, type_: Type) -> sa.types.TypeEngine[Any]:
        found = super().alchemy_type(type_)
        if isinstance(found, sa.DateTime):
            return sa.DateTime(timezone=type_.kind is Kind.TIMESTAMPTZ)
        return sa.LargeBinary() if type_.kind is Kind.BINARY else found

    def literal(self, value: object) -> str:
        return f"'\\x{value.hex()}'" if isinstance(value, bytes) else super().literal(value)

    def retype_column(self, name: TableName, column: StoredColumn, to: StoredColumn, converted: str) -> list[str]:
        return Grammar.retype_column(self, name, column, to, converted)


def _ask(connection: sa.Connection, query: str) -> object:
    with connection.begin():
        return connection.exec_driver_sql(query).scalar()


class MySQL(MySQLGrammar, _Known):
    has_schemas = False
    holds_nul = True
    not_null = True
    key_characters = 750
    exact = (
        r"((BIGINT|SMALLINT)(\(\d+\))?|DOUBLE|DATE|DATETIME\(6\)|LONGBLOB)$|DECIMAL|VARBINARY"
        r"|(LONGTEXT|VARCHAR).* COLLATE utf8mb4"
    )
    settings = (
        "SET NAMES utf8mb4, time_zone = '+00:00', sql_mode = 'STRICT_ALL_TABLES,NO_AUTO_VALUE_ON_ZERO'",
        "SET foreign_key_checks = 0, lock_wait_timeout = 5",
        "SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED",
    )
    temporary = "TEMPORARY TABLE IF EXISTS "
    snapshot_statements = (
        "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ",
        "START TRANSACTION WITH CONSISTENT SNAPSHOT",
    )

    @property
    def _collation(self) -> str:
        return exact_collation("mariadb" if getattr(self.server.engine.dialect, "is_mariadb", False) else "mysql")

    def is_active(self, session: Session, name: TableName) -> bool:
        where = f"event_object_schema = database() AND event_object_table = {self.literal(name.name)}"
        return bool(session.query(f"SELECT 1 FROM information_schema.triggers WHERE {where}"))

    def problems(self, session: Session, tables: Sequence[Stored]) -> list[Problem]:
        query = """SELECT t.table_name, t.engine FROM information_schema.tables t
                   JOIN information_schema.engines e ON e.engine = t.engine
                   WHERE t.table_schema = database() AND e.transactions <> 'YES'"""
        engines = dict(session.query(query))
        return [
            Problem(
                f"{name} on the target is a {engines[name.name]} table, which has no transactions.",
                "Convert it.",
                self.for_user([f"ALTER TABLE {self.table(name)} ENGINE=InnoDB"]),
                str(name),
            )
            for name in (table.name for table in tables)
            if name.name in engines
        ]

    def is_loose(self, declared: str) -> bool:
        return not declared.endswith(self._collation)

    def identical(self, left: str, right: str, column: StoredColumn) -> str:
        return f"CAST({left} AS BINARY) = CAST({right} AS BINARY)" if column.loose else f"{left} = {right}"

    def alchemy_type(self, type_: Type) -> sa.types.TypeEngine[Any]:
        text: dict[str, Any] = {"charset": "utf8mb4", "collation": self._collation}
        match found := super().alchemy_type(type_):
            case sa.DateTime():
                return mysql.DATETIME(fsp=6)
            case sa.LargeBinary():
                return mysql.LONGBLOB()
            case sa.Text():
                return mysql.LONGTEXT(**text)
            case sa.String():
                return mysql.VARCHAR(found.length, **text)
        return found

    def type_name(self, type_: Type) -> str:
        return re.sub("^NUMERIC", "DECIMAL", super().type_name(type_))

    def convert(self, value: str, column: StoredColumn, to: Type) -> str:
        return cast(value, self.type_name(to))

    def literal(self, value: object) -> str:
        """Our `sql_mode` has backslash escapes, whatever SQLAlchemy saw on connecting."""
        return Grammar.literal(self, value.replace("\\", "\\\\")) if isinstance(value, str) else super().literal(value)
