"""What the generic target knows of MySQL and MariaDB."""

import re
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import mysql

from tailrace.model.errors import Problem
from tailrace.model.schema import TableName, Type
from tailrace.targets.generic.known import KnownDialect
from tailrace.targets.mysql.grammar import MySQLGrammar, cast, exact_collation
from tailrace.targets.relational.catalog import Stored, StoredColumn
from tailrace.targets.sql.dialect import Session
from tailrace.targets.sql.grammar import Grammar


class MySQL(MySQLGrammar, KnownDialect):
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
