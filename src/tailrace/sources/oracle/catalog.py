"""Oracle's tables as the data dictionary shows them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from tailrace.drivers.dbapi import Record, Session
from tailrace.drivers.oracle import XML, logical_type
from tailrace.model.schema import Column, Table, TableName
from tailrace.sources.shared.columns import signature_of

_OWNERS = "SELECT USERNAME FROM ALL_USERS WHERE ORACLE_MAINTAINED = 'N' AND UPPER(USERNAME) <> 'TAILRACE'"
_TABLES = """
SELECT t.OWNER, t.TABLE_NAME, o.OBJECT_ID, o.DATA_OBJECT_ID, t.NUM_ROWS, t.LOGGING
FROM ALL_TABLES t JOIN ALL_OBJECTS o ON o.OWNER = t.OWNER AND o.OBJECT_NAME = t.TABLE_NAME AND o.OBJECT_TYPE = 'TABLE'
WHERE t.TEMPORARY = 'N' AND t.SECONDARY = 'N' AND t.NESTED = 'NO' AND t.IOT_NAME IS NULL AND {}
"""
_COLUMNS = """
SELECT t.OWNER, t.TABLE_NAME, t.COLUMN_NAME, t.DATA_TYPE, t.CHAR_LENGTH, t.DATA_LENGTH, t.DATA_PRECISION, t.DATA_SCALE,
       t.NULLABLE, t.VIRTUAL_COLUMN, t.INTERNAL_COLUMN_ID
FROM ALL_TAB_COLS t WHERE t.USER_GENERATED = 'YES' AND {} ORDER BY t.INTERNAL_COLUMN_ID
"""
# To add a nullable column with a default, Oracle leaves the rows alone, and first adds a hidden column of flags.
_DEFAULTED = """
SELECT t.OWNER, t.TABLE_NAME, c.COLUMN_NAME
FROM ALL_TAB_COLS t JOIN ALL_TAB_COLS c ON c.OWNER = t.OWNER AND c.TABLE_NAME = t.TABLE_NAME
WHERE t.USER_GENERATED = 'NO' AND t.VIRTUAL_COLUMN = 'NO' AND t.DATA_TYPE = 'RAW' AND t.DATA_LENGTH = 126
  AND c.INTERNAL_COLUMN_ID > t.INTERNAL_COLUMN_ID AND c.DEFAULT_LENGTH > 0 AND {}
"""
_KEYS = """
SELECT t.OWNER, t.TABLE_NAME, c.COLUMN_NAME, t.DEFERRABLE
FROM ALL_CONSTRAINTS t JOIN ALL_CONS_COLUMNS c ON c.OWNER = t.OWNER AND c.CONSTRAINT_NAME = t.CONSTRAINT_NAME
WHERE t.CONSTRAINT_TYPE = 'P' AND t.STATUS = 'ENABLED' AND t.VALIDATED = 'VALIDATED' AND {} ORDER BY c.POSITION
"""
_LOGGED = "SELECT t.OWNER, t.TABLE_NAME FROM ALL_LOG_GROUPS t WHERE t.LOG_GROUP_TYPE = 'ALL COLUMN LOGGING' AND {}"
_LOBS = ("CLOB", "NCLOB", "BLOB", XML)
_READABLE = (
    "NUMBER",
    "FLOAT",
    "BINARY_",
    "DATE",
    "TIMESTAMP",
    "INTERVAL",
    "CHAR",
    "VARCHAR2",
    "NCHAR",
    "NVARCHAR2",
    "RAW",
)
_LONGEST_INLINE = 4000


@dataclass(frozen=True)
class Described:
    table: Table
    logged: bool
    """It has supplemental logging of all columns."""
    unlogged: dict[str, str]
    """Why each of these columns cannot be mined."""
    nologging: bool


def defaulted_columns(session: Session) -> dict[TableName, set[str]]:
    """The redo may have NULL for these nullable columns, in rows that are older and so show the default."""
    found = defaultdict(set)
    for owner, name, column in session.rows(_DEFAULTED.format(f"t.OWNER IN ({_OWNERS})")):
        found[TableName(owner, name)].add(column)
    return found


def read_catalog(session: Session, only: TableName | None = None) -> list[Described]:
    where = "t.OWNER = :owner AND t.TABLE_NAME = :name" if only else f"t.OWNER IN ({_OWNERS})"

    def grouped(query: str) -> dict[TableName, list[Record]]:
        found: dict[TableName, list[Record]] = defaultdict(list)
        values = {"owner": only.schema, "name": only.name} if only else ()
        for owner, name, *facts in session.rows(query.format(where), values):
            found[TableName(owner, name)].append(facts)
        return found

    everywhere = session.value("SELECT SUPPLEMENTAL_LOG_DATA_ALL FROM V$DATABASE") == "YES"
    tables = grouped(_TABLES)
    columns = grouped(_COLUMNS)
    keys = grouped(_KEYS)
    logged = grouped(_LOGGED)
    return [
        _describe(name, facts[0], columns[name], keys[name], everywhere or name in logged)
        for name, facts in sorted(tables.items())
        if columns[name]
    ]


def _describe(
    name: TableName, facts: Record, described: Sequence[Record], keyed: Sequence[Record], logged: bool
) -> Described:
    object_id, segment, rows, logging = facts
    columns = []
    unlogged = {}
    for column, type_name, characters, size, precision, scale, nullable, virtual, number in described:
        sizes = (None if value is None else int(value) for value in (characters or size, precision, scale))
        # A string of more than 4,000 bytes is stored, and logged, as a LOB.
        large = type_name in _LOBS or size > _LONGEST_INLINE
        columns.append(Column(column, logical_type(type_name, *sizes), nullable == "Y", int(number), large))
        if virtual == "YES" and type_name.startswith(_READABLE):
            unlogged[column] = "is virtual, so the redo does not hold it"
        elif not type_name.startswith(_READABLE + _LOBS):
            unlogged[column] = f"has type {type_name}, which Tailrace cannot mine"
    primary_key = tuple(column for column, _ in keyed)
    deferrable = any(mode == "DEFERRABLE" for _, mode in keyed)
    table = Table(
        str(object_id),
        name,
        tuple(columns),
        () if deferrable else primary_key,
        primary_key,
        whole_before=logged and not any(column.may_be_missing for column in columns),
        signature=signature_of(columns),
        # A partition exchange shows in the redo of only one of its two tables, but gives the other a new segment.
        fingerprint={"segment": str(segment), "logged": logged},
        estimated_rows=None if rows is None else int(rows),
        renumbers=True,
    )
    return Described(table, logged, unlogged, logging == "NO")
