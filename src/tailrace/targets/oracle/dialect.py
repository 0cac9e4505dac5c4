"""Oracle as a SQL target."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import oracledb
import pyarrow as pa
import pyarrow.compute as pc

from tailrace.drivers import oracle
from tailrace.model.batch import Mask, as_mask
from tailrace.model.connector import Endpoint
from tailrace.model.destination import Destination
from tailrace.model.errors import TableError
from tailrace.model.schema import Column, Kind, TableName, Type
from tailrace.targets.relational.catalog import Index, StoredColumn
from tailrace.targets.relational.naming import ALWAYS
from tailrace.targets.sql.bound_target import BoundTarget
from tailrace.targets.sql.dbapi.dialect import signature
from tailrace.targets.sql.dbapi.session import DbapiSession
from tailrace.targets.sql.dialect import Session
from tailrace.targets.sql.layout import compared
from tailrace.targets.sql.vendor import CatalogQueries, Numbers, VendorDialect

CATALOG = CatalogQueries(
    columns="""
        SELECT column_name, data_type, DECODE(data_type, 'RAW', data_length, char_length), data_precision, data_scale,
               nullable, virtual_column
        FROM user_tab_cols WHERE table_name = {name} AND hidden_column = 'NO' ORDER BY column_id""",
    indexes="""
        SELECT COALESCE(c.constraint_name, i.index_name),
               CASE WHEN i.uniqueness = 'UNIQUE' OR c.constraint_name IS NOT NULL THEN 1 ELSE 0 END,
               NVL2(c.constraint_name, 1, 0), k.column_name
        FROM user_indexes i JOIN user_ind_columns k ON k.index_name = i.index_name
        LEFT JOIN user_constraints c ON c.index_name = i.index_name AND c.constraint_type IN ('P', 'U')
        WHERE i.table_name = {name} ORDER BY i.index_name, k.column_position""",
    extras="""
        SELECT 'check' FROM user_constraints
        WHERE table_name = {name} AND constraint_type = 'C' AND search_condition_vc NOT LIKE '"%" IS NOT NULL'
        UNION SELECT 'active' FROM user_triggers WHERE table_name = {name} AND status = 'ENABLED'
        UNION SELECT 'active' FROM user_tab_identity_cols WHERE table_name = {name} AND generation_type = 'ALWAYS'
        UNION SELECT 'active' FROM user_constraints c JOIN user_constraints p ON p.constraint_name = c.r_constraint_name
              WHERE {name} IN (c.table_name, p.table_name) AND c.status = 'ENABLED'""",
    shadows="SELECT USER, table_name FROM user_tables WHERE table_name LIKE 'tailrace%'",
)
_SHORT_BYTES = 2000
_SHORT_CHARACTERS = 1000
# Bound as a LOB, each value would cost round trips of its own.
_LONG = {
    "CLOB": oracledb.DB_TYPE_LONG,
    "NCLOB": oracledb.DB_TYPE_LONG_NVARCHAR,
    "BLOB": oracledb.DB_TYPE_LONG_RAW,
    "JSON": oracledb.DB_TYPE_CLOB,
}
_NAME_IN_USE = 955
_NUMBERS = Numbers(
    {16: "NUMBER(5,0)", 32: "NUMBER(10,0)", 64: "NUMBER(19,0)"}, {32: "BINARY_FLOAT", 64: "BINARY_DOUBLE"}, "NUMBER", 38
)
_PLAIN = {Kind.BOOL: "NUMBER(1,0)", Kind.DATE: "DATE", Kind.BINARY: "BLOB"}
_SHORT_TEXT = (Kind.UUID, Kind.TIME, Kind.TIMETZ, Kind.INTERVAL, Kind.TIMESTAMP, Kind.TIMESTAMPTZ)


def create_target(endpoint: Endpoint) -> BoundTarget:
    return BoundTarget(endpoint, OracleDialect(oracle.Server(endpoint.url, "target")))


class OracleDialect(VendorDialect):
    title = "Oracle"
    catalog = CATALOG
    settings = (
        "ALTER SESSION SET DDL_LOCK_TIMEOUT = 5",
        "ALTER SESSION SET NLS_COMP = 'BINARY' NLS_SORT = 'BINARY'",
    )
    savepoint_statements = ("SAVEPOINT tailrace", "ROLLBACK TO SAVEPOINT tailrace")
    transactional_ddl = False
    has_schemas = False
    has_snapshots = True
    name_bytes = 128
    forbidden_in_names = '"'
    insert_rows = 1
    constant_characters = 900
    large_text = "TO_CLOB"
    number = "NUMBER(10,0)"
    key_characters = 1000
    large = "LOB$|^JSON"
    exact = r"NUMBER\(\d+,\d|BINARY_|DATE|TIMESTAMP|RAW|BLOB"
    ping = "SELECT 1 FROM dual"

    def __init__(self, server: oracle.Server) -> None:
        super().__init__(server)
        self._stages: set[str] = set()
        self._unicode: bool | None = None

    def start_snapshot(self, session: DbapiSession) -> None:
        session.query("SET TRANSACTION READ ONLY")

    def type_name(self, type_: Type) -> str:
        if number := _NUMBERS.holding(type_):
            return number
        size = type_.precision
        match type_.kind:
            case Kind.DECIMAL if type_.native and type_.native.engine == oracle.ENGINE:
                return "NUMBER"
            case Kind.TEXT if size and size <= _SHORT_CHARACTERS:
                return f"VARCHAR2({size} CHAR)"
            case Kind.BINARY if size and size <= _SHORT_BYTES:
                return f"RAW({size})"
            case Kind.TIMESTAMP | Kind.TIMESTAMPTZ if (size or 0) <= 9:
                zone = " WITH TIME ZONE" if type_.kind is Kind.TIMESTAMPTZ else ""
                return f"TIMESTAMP({6 if size is None else size}){zone}"
        return "VARCHAR2(100 CHAR)" if type_.kind in _SHORT_TEXT else _PLAIN.get(type_.kind, "CLOB")

    def column_type(self, table: Destination, column: Column) -> str:
        name = super().column_type(table, column)
        return name.removesuffix(" WITH TIME ZONE") if column.name in compared(table) else name  # No key may have one.

    def column(self, *facts: Any) -> StoredColumn:
        name, family, *sizes, nullable, virtual = facts
        type_ = oracle.logical_type(family, *(None if size is None else int(size) for size in sizes))
        declared = str(type_)
        if type_.kind is Kind.INT:
            type_ = replace(type_, kind=Kind.DECIMAL, precision=int(sizes[1]), scale=0)  # Its range is by digits.
        return StoredColumn(
            name, declared, type_, nullable == "Y", generated=virtual == "YES", loose="CHAR(" in declared[:6]
        )

    def holding(self, column: StoredColumn, source: Type) -> StoredColumn:
        day = (source.kind, column.declared) == (Kind.DATE, "DATE")
        if day or (source.kind, column.type.kind) == (Kind.BOOL, Kind.DECIMAL):
            return replace(column, type=replace(column.type, kind=source.kind))
        return super().holding(column, source)

    def is_exact(self, column: StoredColumn) -> bool:
        if not column.declared.startswith(("VARCHAR2", "CLOB")):
            return super().is_exact(column)
        if self._unicode is None:
            # Any other character set stores a question mark for what it lacks.
            query = "SELECT value FROM nls_database_parameters WHERE parameter = 'NLS_CHARACTERSET'"
            with self.session(write=False) as session:
                self._unicode = session.query(query) == [("AL32UTF8",)]
        return self._unicode

    def misfits(self, values: pa.Array, column: StoredColumn) -> Mask:
        """Oracle would store an empty value as NULL, and the ten days that its calendar skips as the next."""
        if column.type.kind in (Kind.DATE, Kind.TIMESTAMP, Kind.TIMESTAMPTZ):
            return as_mask(pc.match_substring_regex(values, "^1582-10-(0[5-9]|1[0-4])"))
        return as_mask(pc.equal(values, "\\x" if column.type.kind is Kind.BINARY else ""))

    def marker(self, number: int) -> str:
        return f":{number}"

    def parse(self, text: str, column: StoredColumn) -> str:
        match column.type.kind:
            case Kind.DATE:
                return f"TO_DATE({text}, 'YYYY-MM-DD')"
            case Kind.TIMESTAMP | Kind.TIMESTAMPTZ:
                return f"TO_TIMESTAMP({text}, 'YYYY-MM-DD HH24:MI:SS.FF9')"
            case Kind.FLOAT:
                return f"TO_{self.type_name(column.type)}({text})"
        return text

    def size_parameters(self, cursor: Any, columns: Sequence[StoredColumn], values: Sequence[Sequence[Any]]) -> None:
        def type_of(column: StoredColumn, some: Sequence[Any]) -> Any:
            if column.declared in _LONG and max(map(len, filter(None, some)), default=0) > _SHORT_CHARACTERS:
                return _LONG[column.declared]
            return oracledb.DB_TYPE_RAW if column.type.kind is Kind.BINARY else oracledb.DB_TYPE_VARCHAR

        cursor.setinputsizes(*map(type_of, columns, values))

    def spell(self, value: str, column: StoredColumn) -> str:
        if column.type.kind is Kind.DATE:
            return f"TO_CHAR({value}, 'YYYY-MM-DD')"
        return value if column.declared == "CLOB" else oracle.selected(value, column.type)

    def texts(self, values: Sequence[Any], column: StoredColumn) -> pa.Array:
        return oracle.spell(values, column.type)

    def short_text(self, column: str) -> str:
        return f"TO_CHAR({column})"  # A CLOB has no `=`.

    def identical(self, left: str, right: str, column: StoredColumn) -> str:
        return f"DBMS_LOB.COMPARE({left}, {right}) = 0" if column.declared.endswith("LOB") else f"{left} = {right}"

    def convert(self, value: str, column: StoredColumn, to: Type) -> str:
        name = self.type_name(to)
        if name.endswith("LOB"):
            return f"TO_{name}({value})"
        if column.declared == "CLOB":
            value = f"TO_CHAR({value})"
        return f"CAST({value} AS {name})"

    def make_stage(self, session: Session, parts: Sequence[str]) -> str:
        """A global temporary table is made once for all sessions, and on another one, as making it commits."""
        name = f"tailrace_stage_{signature(parts)}"
        if name not in self._stages:
            try:
                with self.session() as other:
                    other.query(f"CREATE GLOBAL TEMPORARY TABLE {name} ({', '.join(parts)}) ON COMMIT DELETE ROWS")
            except TableError as error:
                if oracle.error_number(error) != _NAME_IN_USE:
                    raise
            self._stages.add(name)
        session.query(f"DELETE FROM {name}")
        return name

    def literal(self, value: object) -> str:
        return f"HEXTORAW('{value.hex()}')" if isinstance(value, bytes) else super().literal(value)

    def merge(self, head: str, update: str, where: str) -> str:
        return f"{head} WHEN MATCHED THEN {update}{'' if where == ALWAYS else f' WHERE {where}'}"

    def drop_key(self, name: TableName, index: Index) -> str:
        return super().drop_key(name, index) + (" DROP INDEX" if index.constraint else "")

    def retypes(self, column: StoredColumn, to: StoredColumn) -> bool:
        return not (column.declared.endswith("LOB") or to.declared.endswith("LOB"))

    def retype_column(self, name: TableName, column: StoredColumn, to: StoredColumn, converted: str) -> list[str]:
        return [f"ALTER TABLE {self.table(name)} MODIFY ({self.quote(column.name)} {to.declared})"]

    def allow_null(self, name: TableName, column: StoredColumn) -> list[str]:
        return [f"ALTER TABLE {self.table(name)} MODIFY ({self.quote(column.name)} NULL)"]

    def drop_table(self, session: Session, name: TableName) -> list[str]:
        return [f"{statement} PURGE" for statement in super().drop_table(session, name)]
