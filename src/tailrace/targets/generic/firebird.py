"""Firebird 3 and later, where it departs from the standard SQL that the generic target would send."""

import re
from collections.abc import Sequence
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from tailrace.drivers.alchemy.connection import Server
from tailrace.model.connector import Endpoint
from tailrace.model.errors import TailraceError, UsageError
from tailrace.model.schema import Kind, TableName, Type
from tailrace.targets.generic.dialect import GenericDialect
from tailrace.targets.generic.session import GenericSession
from tailrace.targets.relational.catalog import Key, Stored, StoredColumn
from tailrace.targets.relational.naming import ALWAYS
from tailrace.targets.sql.dbapi.dialect import signature
from tailrace.targets.sql.dbapi.session import DbapiSession
from tailrace.targets.sql.dialect import Session
from tailrace.targets.sql.stage import Stage

_NAME_BYTES = 31
_LOCK_SECONDS = 30
_DECIMAL_DIGITS = 18
_SECOND_DIGITS = 4
_LONGEST_VARCHAR = 255
"""A row holds 64 kB apart from its blobs, and each character of a VARCHAR takes four bytes of that."""
_LITERAL_CHARACTERS = 8000
_TEXT = "BLOB SUB_TYPE TEXT CHARACTER SET UTF8"
_CHANGED = "tailrace_changed_rows"


class FirebirdSession(GenericSession):
    def run(self, statement: str, stage: Stage | None = None) -> int:
        count = super().run(statement, stage)
        return int(self.connection.info[_CHANGED]) if statement.startswith("MERGE ") else count


class Firebird(GenericDialect):
    has_schemas = False
    has_snapshots = True
    savepoints = True
    holds_nul = True
    name_bytes = _NAME_BYTES
    exact = r"(BIGINT|SMALLINT|DATE|NUMERIC\(.*\)|BLOB SUB_TYPE BINARY)$|(VARCHAR|BLOB).* CHARACTER SET UTF8"
    session_class = FirebirdSession

    def __init__(self, endpoint: Endpoint, server: Server) -> None:
        super().__init__(endpoint, server)
        if server.engine.dialect.driver != "firebird-driver":
            raise UsageError("A Firebird target needs firebird-driver.", "Write sql+firebird+firebird:// in its URL.")
        self.title = "Firebird"
        self._stages: set[str] = set()
        sa.event.listen(server.engine, "after_cursor_execute", _count_merged_rows)

    def connect(self) -> GenericSession:
        from firebird.driver import Isolation, tpb

        session = super().connect()
        # By default a transaction would not see a takeover that came after its start, and would wait for ever.
        _transactions(session).default_tpb = tpb(Isolation.READ_COMMITTED_RECORD_VERSION, _LOCK_SECONDS)
        return session

    def start_snapshot(self, session: DbapiSession) -> None:
        from firebird.driver import Isolation, tpb

        session.connection.begin()
        with self.errors():
            _transactions(session).begin(tpb(Isolation.SNAPSHOT, _LOCK_SECONDS))

    def make_stage(self, session: Session, parts: Sequence[str]) -> str:
        """A global temporary table is made once for all sessions, and on another one, as it has to be committed."""
        name = TableName("", f"tailrace_stage_{signature(parts)}")
        if name.name not in self._stages:
            self._create_stage(name, parts)
            self._stages.add(name.name)
        session.query(f"DELETE FROM {self.table(name)}")
        return self.table(name)

    def _create_stage(self, name: TableName, parts: Sequence[str]) -> None:
        try:
            with self.session() as session:
                if session.glance(name) is None:
                    session.query(f"CREATE GLOBAL TEMPORARY TABLE {self.table(name)} ({', '.join(parts)})")
        except TailraceError:
            # Another task may have made it at the same moment.
            with self.session() as session:
                if session.glance(name) is None:
                    raise

    def is_active(self, session: Session, name: TableName) -> bool:
        table = f"rdb$relation_name = {self.literal(name.name)}"
        triggers = f"SELECT 1 FROM rdb$triggers WHERE {table} AND rdb$system_flag = 0 AND rdb$trigger_inactive = 0"
        references = f"SELECT 1 FROM rdb$relation_constraints WHERE {table} AND rdb$constraint_type = 'FOREIGN KEY'"
        # A trigger with this flag carries out the actions of a foreign key that refers to the table.
        actions = f"SELECT 1 FROM rdb$triggers WHERE {table} AND rdb$system_flag = 4"
        return bool(session.query(f"{triggers} UNION ALL {references} UNION ALL {actions}"))

    def type_name(self, type_: Type) -> str:
        """Whatever has more digits than Firebird keeps is stored as its canonical text."""
        size = type_.precision
        scale = type_.scale or 0
        match type_.kind:
            case Kind.DECIMAL if size and 0 <= scale <= size <= _DECIMAL_DIGITS:
                return f"NUMERIC({size}, {scale})"
            case Kind.DECIMAL if size and 0 <= scale <= size:
                return self.type_name(Type(Kind.TEXT, size + len("-0.")))
            case Kind.TIMESTAMP | Kind.TIMESTAMPTZ if size is not None and size <= _SECOND_DIGITS:
                return "TIMESTAMP"
            case Kind.UUID | Kind.TIME | Kind.TIMETZ | Kind.TIMESTAMP | Kind.TIMESTAMPTZ:
                return self.type_name(Type(Kind.TEXT, 40))
            case Kind.TEXT if size and size <= _LONGEST_VARCHAR:
                return f"VARCHAR({size}) CHARACTER SET UTF8"
            case Kind.BINARY if size and size <= _LONGEST_VARCHAR:
                return f"VARCHAR({size}) CHARACTER SET OCTETS"
        plain = {
            Kind.BOOL: "SMALLINT",
            Kind.INT: "BIGINT",
            Kind.FLOAT: "DOUBLE PRECISION",
            Kind.DATE: "DATE",
            Kind.BINARY: "BLOB SUB_TYPE BINARY",
        }
        return plain.get(type_.kind, _TEXT)

    def declared(self, type_: sa.types.TypeEngine[Any], dialect: sa.Dialect) -> str:
        """Leaves out what Firebird adds by itself, so that a column reads as `type_name` wrote it."""
        declared = super().declared(type_, dialect)
        declared = re.sub(r" SEGMENT SIZE \d+| COLLATE (UTF8|OCTETS)$| WITHOUT TIME ZONE", "", declared)
        return "BLOB SUB_TYPE BINARY" if declared == "BLOB" else declared

    def is_loose(self, declared: str) -> bool:
        """Under every collation, `=` pads the shorter text with spaces."""
        return True

    def identical(self, left: str, right: str, column: StoredColumn) -> str:
        if column.type.kind not in (Kind.TEXT, Kind.BINARY):
            return f"{left} = {right}"
        lengths = f"OCTET_LENGTH({left}) = OCTET_LENGTH({right})"
        if " COLLATE " not in column.declared:
            return f"({left} = {right} AND {lengths})"
        as_bytes = "CAST({} AS BLOB SUB_TYPE BINARY)".format
        return f"({as_bytes(left)} = {as_bytes(right)} AND {lengths})"

    def literal(self, value: object) -> str:
        if isinstance(value, datetime) and value.tzinfo:
            value = f"{value:%Y-%m-%d %H:%M:%S.%f}".rstrip("0").rstrip(".") + "+00"
        if isinstance(value, datetime):
            return f"TIMESTAMP '{value.isoformat(' ', 'microseconds')[:-2]}'"
        if not isinstance(value, str):
            return super().literal(value)
        if len(value) <= _LITERAL_CHARACTERS:
            return self.text(value)
        pieces = [value[start : start + _LITERAL_CHARACTERS] for start in range(0, len(value), _LITERAL_CHARACTERS)]
        return " || ".join([f"CAST('' AS {_TEXT})", *map(self.text, pieces)])

    def first(self, query: str, count: int) -> str:
        return f"{query} FETCH FIRST {count} ROWS ONLY"

    def delete(self, table: Stored, where: str, source: str = "", match: str = "") -> str:
        if not source:
            return super().delete(table, where)
        # EXISTS would read the whole stage for each row of the table.
        condition = "" if where == ALWAYS else f" AND {where}"
        return f"MERGE INTO {table.relation} t USING {source} ON ({match}) WHEN MATCHED{condition} THEN DELETE"

    def constraint(self, key: Key, label: str) -> str:
        return super().constraint(key, _shortened(label))

    def add_key(self, name: TableName, key: Key, label: str) -> str:
        return super().add_key(name, key, _shortened(label))

    def drop_column(self, name: TableName, column: StoredColumn) -> list[str]:
        return [f"ALTER TABLE {self.table(name)} DROP {self.quote(column.name)}"]

    def rename_column(self, name: TableName, column: StoredColumn, to: str) -> list[str]:
        return [f"ALTER TABLE {self.table(name)} ALTER COLUMN {self.quote(column.name)} TO {self.quote(to)}"]

    def retypes(self, column: StoredColumn, to: StoredColumn) -> bool:
        """Only a VARCHAR or a NUMERIC can be changed in place, and only made longer."""
        family = column.declared.partition("(")[0]
        is_alike = family in ("VARCHAR", "NUMERIC") and to.declared.startswith(family)
        return is_alike and to.type.scale == column.type.scale and to.type.holds(column.type)

    def retype_column(self, name: TableName, column: StoredColumn, to: StoredColumn, converted: str) -> list[str]:
        return [f"ALTER TABLE {self.table(name)} ALTER COLUMN {self.quote(column.name)} TYPE {to.declared}"]

    def forbid_null(self, name: TableName, column: StoredColumn) -> list[str]:
        return [f"ALTER TABLE {self.table(name)} ALTER COLUMN {self.quote(column.name)} SET NOT NULL"]


def _transactions(session: DbapiSession) -> Any:
    return session.connection.connection.dbapi_connection.main_transaction


def _count_merged_rows(connection: sa.Connection, cursor: Any, statement: str, *_: object) -> None:
    """The driver takes a MERGE for an INSERT, so its own count leaves out the rows that were updated or deleted."""
    if statement.startswith("MERGE "):
        from firebird.driver.types import ReqInfoCode, StmtInfoCode

        counts = cursor.statement.info.get_info(StmtInfoCode.RECORDS)
        connection.info[_CHANGED] = counts[ReqInfoCode.UPDATE_COUNT] + counts[ReqInfoCode.DELETE_COUNT]


def _shortened(label: str) -> str:
    """The end of an index's name has Tailrace's mark and the part that makes it unique."""
    return label.encode()[-_NAME_BYTES:].decode(errors="ignore")
