"""Db2's tables, and the change-data table that each is registered with."""

from collections import defaultdict
from collections.abc import Sequence

from tailrace.drivers.db2 import logical_type, quote
from tailrace.drivers.dbapi import Record, Session
from tailrace.model.errors import TailraceError
from tailrace.model.schema import Column, Table, TableName
from tailrace.sources.db2.loads import last_loads
from tailrace.sources.shared.change_tables.contract import Capture, Tracked, storage_version

REGISTER = "IBMSNAP_REGISTER"

_LUW = """
SELECT t.TABSCHEMA, t.TABNAME, t.CREATE_TIME, t.CARD, c.COLNAME, c.TYPENAME, c.LENGTH, c.SCALE, c.NULLS, c.KEYSEQ,
       CASE WHEN c.CODEPAGE = 0 THEN 1 ELSE 0 END
FROM SYSCAT.TABLES t JOIN SYSCAT.COLUMNS c ON c.TABSCHEMA = t.TABSCHEMA AND c.TABNAME = t.TABNAME
WHERE t.TYPE = 'T' AND t.TABSCHEMA NOT LIKE 'SYS%' ORDER BY t.TABSCHEMA, t.TABNAME, c.COLNO
"""
_ZOS = """
SELECT t.CREATOR, t.NAME, t.CREATEDTS, t.CARDF, c.NAME, c.COLTYPE, c.LENGTH, c.SCALE, c.NULLS, c.KEYSEQ,
       CASE WHEN c.FOREIGNKEY = 'B' THEN 1 ELSE 0 END
FROM SYSIBM.SYSTABLES t JOIN SYSIBM.SYSCOLUMNS c ON c.TBCREATOR = t.CREATOR AND c.TBNAME = t.NAME
WHERE t.TYPE = 'T' AND t.CREATOR NOT LIKE 'SYS%' AND c.HIDDEN <> 'P' ORDER BY t.CREATOR, t.NAME, c.COLNO
"""
# Each gives a table's active row access control, with a blank for the column, and its active masks.
_LUW_CONTROLS = """
SELECT TABSCHEMA, TABNAME, ' ' FROM SYSCAT.TABLES WHERE CONTROL IN ('R', 'B')
UNION ALL SELECT t.TABSCHEMA, t.TABNAME, c.COLNAME
FROM SYSCAT.TABLES t JOIN SYSCAT.CONTROLS c ON c.TABSCHEMA = t.TABSCHEMA AND c.TABNAME = t.TABNAME
WHERE t.CONTROL IN ('C', 'B') AND c.CONTROLTYPE = 'C' AND c.ENABLE = 'Y'
"""
_ZOS_CONTROLS = """
SELECT CREATOR, NAME, ' ' FROM SYSIBM.SYSTABLES WHERE CONTROL IN ('R', 'B')
UNION ALL SELECT t.CREATOR, t.NAME, c.COLNAME
FROM SYSIBM.SYSTABLES t JOIN SYSIBM.SYSCONTROLS c ON c.TBSCHEMA = t.CREATOR AND c.TBNAME = t.NAME
WHERE t.CONTROL IN ('C', 'B') AND c.CONTROL_TYPE = 'M' AND c.ENABLE = 'Y'
"""
# The capture program sees no row of a partition that is attached, detached, rotated or exchanged. Each of those alters
# the table. On LUW the rows of an attached one appear later, when SET INTEGRITY changes its status.
_LUW_STORAGE = """
SELECT t.TABSCHEMA, t.TABNAME, t.ALTER_TIME, p.DATAPARTITIONID, p.STATUS
FROM SYSCAT.TABLES t LEFT JOIN SYSCAT.DATAPARTITIONS p ON p.TABSCHEMA = t.TABSCHEMA AND p.TABNAME = t.TABNAME
WHERE t.TYPE = 'T' AND t.DATACAPTURE <> 'N' ORDER BY p.DATAPARTITIONID
"""
_ZOS_STORAGE = "SELECT CREATOR, NAME, ALTEREDTS FROM SYSIBM.SYSTABLES WHERE TYPE = 'T' AND DATACAPTURE = 'Y'"
ALL_ROWS = ""
_UNLOGGED = ("CLOB", "DBCLOB", "BLOB", "XML", "LONG", "ROWID")


def is_luw(session: Session) -> bool:
    return bool(session.connection.dbms_name.startswith("DB2/"))


def access_controls(session: Session) -> set[tuple[TableName, str]]:
    """Each masked column with its table, and `ALL_ROWS` with each table that has row permissions."""
    found = session.rows(_LUW_CONTROLS if is_luw(session) else _ZOS_CONTROLS)
    return {(TableName(schema.rstrip(), name.rstrip()), column.rstrip()) for schema, name, column in found}


def described(session: Session) -> dict[TableName, list[Record]]:
    """For each column: when its table was made, that table's rows, and then its own facts."""
    return _by_table(session.rows(_LUW if is_luw(session) else _ZOS))


def _by_table(records: Sequence[Record]) -> dict[TableName, list[Record]]:
    found: dict[TableName, list[Record]] = defaultdict(list)
    for schema, name, *facts in records:
        found[TableName(schema.rstrip(), name.rstrip())].append(facts)
    return dict(found)


def require_register(tables: dict[TableName, list[Record]], schema: str) -> list[Record]:
    if not (register := tables.get(TableName(schema, REGISTER))):
        fix = "Set up SQL Replication's capture program, or set `capture_schema`; see docs/sources/db2.md."
        raise TailraceError(f"The source has no table {schema}.{REGISTER}.", fix)
    return register


def read_catalog(session: Session, schema: str) -> list[Tracked]:
    tables = described(session)
    require_register(tables, schema)
    registered = {
        TableName(owner.rstrip(), name.rstrip()): (TableName(cd_owner.rstrip(), cd_name.rstrip()), prefix, split)
        for owner, name, cd_owner, cd_name, prefix, split in session.rows(
            "SELECT SOURCE_OWNER, SOURCE_TABLE, CD_OWNER, CD_TABLE, BEFORE_IMG_PREFIX, CHG_UPD_TO_DEL_INS "
            f"FROM {quote(schema, REGISTER)} "
            "WHERE SOURCE_VIEW_QUAL = 0 AND GLOBAL_RECORD = 'N' AND CD_TABLE IS NOT NULL"
        )
    }
    hidden = {change_table for change_table, _, _ in registered.values()}
    partitions = session.rows(_LUW_STORAGE if is_luw(session) else _ZOS_STORAGE)
    storage = _by_table([*partitions, *last_loads(session, is_luw(session))])
    found = []
    for name, facts in tables.items():
        if name in hidden or name.schema.lower() == "tailrace" or name.name.startswith("IBMSNAP_"):
            continue
        change_table, prefix, split = registered.get(name, (None, None, None))
        columns = _columns(facts)
        captures: tuple[Capture, ...] = ()
        if change_table and change_table in tables:
            prefix = "" if split == "Y" else (prefix or "").strip() or None
            captures = (_capture(name, columns, change_table, tables[change_table], prefix),)
        key = _key(facts)
        created, rows, *_ = facts[0]
        table = Table(
            str(name),
            name,
            columns,
            key,
            key,
            whole_before=True,
            signature=captures[0].signature if captures else "",
            fingerprint={"created": str(created)},
            estimated_rows=int(rows) if (rows or 0) > 0 else None,
            storage_version=storage_version(storage.get(name, ())),
        )
        large = [column.name for column in columns if str(column.type).startswith(_UNLOGGED)]
        found.append(
            Tracked(table, captures, dict.fromkeys(large, "has a type that the capture program does not copy"))
        )
    return found


def _key(facts: Sequence[Record]) -> tuple[str, ...]:
    places = {name: place for _, _, name, *_, place, _ in facts if place}
    return tuple(sorted(places, key=lambda name: places[name]))


def _columns(facts: Sequence[Record]) -> tuple[Column, ...]:
    return tuple(
        Column(name, logical_type(type_name, length, scale, bool(bits) and "CHAR" in type_name), nulls == "Y")
        for _, _, name, type_name, length, scale, nulls, _, bits in facts
    )


def _capture(
    name: TableName, columns: Sequence[Column], change_table: TableName, facts: Sequence[Record], prefix: str | None
) -> Capture:
    """A column counts only with its old value. `prefix` is empty if updates are split, and None if there is none."""
    held = {column.name: column.type for column in _columns(facts)}

    def logged(column: Column) -> bool:
        names = (column.name, f"{prefix}{column.name}")
        return prefix is not None and all(name in held and held[name].holds(column.type) for name in names)

    kept = tuple(filter(logged, columns))
    return Capture(str(name), quote(*change_table), f"{change_table} {facts[0][0]} {len(kept)}", kept, {}, prefix or "")
