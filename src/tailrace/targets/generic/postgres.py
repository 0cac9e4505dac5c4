"""What the generic target knows of PostgreSQL."""

from functools import partial
from typing import Any

import sqlalchemy as sa

from tailrace.drivers.postgres import pooler
from tailrace.model.schema import Kind, TableName, Type
from tailrace.targets.generic.known import KnownDialect
from tailrace.targets.generic.session import GenericSession
from tailrace.targets.relational.catalog import StoredColumn
from tailrace.targets.sql.dialect import Session
from tailrace.targets.sql.grammar import Grammar

_BEFORE_ROW = 3
"""These bits of `tgtype` mark a trigger that runs before each row, and so can skip it."""


class PostgreSQL(KnownDialect):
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
        # Whoever enables one ALWAYS wants it to act on our rows, but it must not be able to take a row's place.
        triggers = f"""SELECT 1 FROM pg_trigger WHERE tgrelid = ANY (ARRAY({family}))
                       AND (tgenabled = 'O' OR tgenabled = 'A' AND tgtype & {_BEFORE_ROW} = {_BEFORE_ROW})"""
        rules = f"""SELECT 1 FROM pg_rewrite WHERE ev_class = {table}::regclass
                    AND (ev_enabled = 'O' OR ev_enabled = 'A' AND is_instead)"""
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
