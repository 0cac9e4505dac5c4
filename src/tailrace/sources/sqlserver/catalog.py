"""SQL Server's tables, and the capture instances of each."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tailrace.drivers.dbapi import DbapiServer, Record, Session
from tailrace.drivers.sqlserver import logical_type, quote
from tailrace.model.schema import Column, Table, TableName
from tailrace.sources.shared.change_tables.contract import Capture, Tracked, storage_version
from tailrace.sources.sqlserver import computed

WITHOUT_OLD_VALUE = ("text", "ntext", "image")
AZURE_DATABASE = 5
"""This is the `EngineEdition` of Azure SQL Database."""

_TABLES = """
SELECT t.object_id, s.name, t.name,
       (SELECT SUM(p.rows) FROM sys.partitions p WHERE p.object_id = t.object_id AND p.index_id < 2)
FROM sys.tables t JOIN sys.schemas s ON s.schema_id = t.schema_id
WHERE t.is_ms_shipped = 0 AND s.name NOT IN ('cdc', 'tailrace') AND t.name <> 'sysdiagrams'
"""
# An alias type is named by its system type. CLR types all share number 240.
_COLUMNS = """
SELECT c.object_id, c.column_id, c.name,
       TYPE_NAME(CASE WHEN c.system_type_id = 240 THEN c.user_type_id ELSE c.system_type_id END),
       c.max_length, c.precision, c.scale, c.is_nullable, c.is_computed, c.is_column_set,
       CASE WHEN c.collation_name <> CONVERT(nvarchar(128), DATABASEPROPERTYEX(DB_NAME(), 'Collation'))
            THEN 1 ELSE 0 END
FROM sys.columns c JOIN sys.tables t ON t.object_id = c.object_id
WHERE t.is_ms_shipped = 0 ORDER BY c.object_id, c.column_id
"""
_KEYS = """
SELECT i.object_id, i.index_id, i.is_primary_key, k.column_id
FROM sys.indexes i JOIN sys.index_columns k ON k.object_id = i.object_id AND k.index_id = i.index_id
WHERE i.is_unique = 1 AND i.has_filter = 0 AND i.is_disabled = 0 AND k.key_ordinal > 0
ORDER BY i.object_id, i.is_primary_key DESC, i.index_id, k.key_ordinal
"""
_INSTANCES = """
SELECT i.source_object_id, i.capture_instance, i.create_date, c.column_id, c.column_name, c.column_ordinal
FROM cdc.change_tables i JOIN cdc.captured_columns c ON c.object_id = i.object_id
ORDER BY i.create_date, i.capture_instance
"""
_SWITCHES = """
SELECT source_object_id, MAX(ddl_lsn) FROM cdc.ddl_history
WHERE UPPER(ddl_command) LIKE '%SWITCH%' GROUP BY source_object_id
"""
# A switch hands a partition's pages to another table, and cdc.ddl_history need not list it. The pages keep their
# allocation unit. Only the date shows a partition that was switched out, changed there, and switched back in.
_STORAGE = """
SELECT t.object_id, t.modify_date, p.partition_id, a.allocation_unit_id
FROM sys.tables t JOIN sys.partitions p ON p.object_id = t.object_id AND p.index_id < 2
LEFT JOIN sys.allocation_units a ON a.container_id = p.hobt_id AND a.type = 1
WHERE t.object_id IN (SELECT source_object_id FROM cdc.change_tables)
ORDER BY t.object_id, p.partition_id, a.allocation_unit_id
"""


def is_enabled(session: Session) -> bool:
    return bool(session.value("SELECT is_cdc_enabled FROM sys.databases WHERE name = DB_NAME()"))


def is_azure_database(session: Session) -> bool:
    return bool(session.value("SELECT CONVERT(int, SERVERPROPERTY('EngineEdition'))") == AZURE_DATABASE)


def recovery_fork(session: Session) -> list[Record]:
    """A restore that loses commits starts another fork, on which their LSNs and versions are used again."""
    if is_azure_database(session):
        # It lacks the view, and restores only into a new database. That has its own date, even under the old name.
        return session.rows("SELECT create_date FROM sys.databases WHERE name = DB_NAME()")
    return session.rows("SELECT recovery_fork_guid FROM sys.database_recovery_status WHERE database_id = DB_ID()")


def identity(server: DbapiServer) -> str:
    ((name, guid),) = server.rows("SELECT name, service_broker_guid FROM sys.databases WHERE name = DB_NAME()")
    return f"sqlserver:{str(guid).lower()}/{name}"


def read_catalog(session: Session, with_captures: bool = True) -> list[Tracked]:
    enabled = with_captures and is_enabled(session)
    tables = session.rows(_TABLES)
    columns = _by_table(session.rows(_COLUMNS))
    keys = _by_table(session.rows(_KEYS))
    instances = _by_table(session.rows(_INSTANCES) if enabled else [])
    switches = {id_: lsn.hex() for id_, lsn in session.rows(_SWITCHES)} if enabled else {}
    storage = _by_table(session.rows(_STORAGE) if enabled else [])
    fork = recovery_fork(session)
    persisted = _by_table(session.rows(computed.PERSISTED))
    found = []
    for id_, schema, name, rows in tables:
        if not columns[id_]:
            continue
        table_name = TableName(schema, name)
        tracked = _tracked(id_, table_name, rows, columns[id_], keys[id_], instances[id_], switches.get(id_))
        tracked = _with_formulas(tracked, columns[id_], persisted[id_])
        version = storage_version([*storage[id_], *fork])
        found.append(replace(tracked, table=replace(tracked.table, storage_version=version)))
    return found


def _with_formulas(tracked: Tracked, described: Sequence[Record], persisted: Sequence[Record]) -> Tracked:
    columns = {column.name: column for column in tracked.table.columns}
    unfit = {name for _, name, *_, has_own_collation in described if has_own_collation} | tracked.unlogged.keys()
    formulas = {}
    for name, definition in persisted:
        if name in columns and (formula := computed.formula_of(columns[name], definition, columns, unfit)):
            formulas[name] = formula
    unlogged = {name: reason for name, reason in tracked.unlogged.items() if name not in formulas}
    captures = tuple(_computing(capture, formulas) for capture in tracked.captures)
    return Tracked(tracked.table, captures, unlogged, {name: formula.inputs for name, formula in formulas.items()})


def _computing(capture: Capture, formulas: Mapping[str, computed.Formula]) -> Capture:
    """A capture instance that lacks a formula's input lacks its result too."""
    lost = {name for name, formula in formulas.items() if not set(formula.inputs) <= capture.ordinals.keys()}
    return replace(
        capture,
        columns=tuple(column for column in capture.columns if column.name not in lost),
        ordinals={name: ordinal for name, ordinal in capture.ordinals.items() if name not in lost},
        formulas={name: formula.sql for name, formula in formulas.items()},
    )


def _by_table(records: Sequence[Record]) -> dict[int, list[Record]]:
    grouped = defaultdict(list)
    for record in records:
        grouped[record[0]].append(record[1:])
    return grouped


def _tracked(
    id_: int,
    name: TableName,
    rows: int | None,
    described: Sequence[Record],
    indexed: Sequence[Record],
    instances: Sequence[Record],
    switched: str | None,
) -> Tracked:
    columns = {}
    unlogged = {}
    whole = True
    for number, column, type_name, length, precision, scale, nullable, is_computed, is_set, _ in described:
        columns[number] = Column(column, logical_type(type_name, length, precision, scale), bool(nullable), number)
        whole &= type_name not in WITHOUT_OLD_VALUE
        if type_name == "sql_variant":
            unlogged[column] = "is a sql_variant, whose values have no one type"
        elif is_computed or is_set:
            unlogged[column] = "is computed, and is not a persisted expression of plain columns"
    indexes: dict[tuple[int, bool], list[Column]] = defaultdict(list)
    for index, primary, number in indexed:
        indexes[index, bool(primary)].append(columns[number])
    usable = {
        index: tuple(column.name for column in members)
        for index, members in indexes.items()
        if not any(column.nullable or column.name in unlogged for column in members)
    }
    key = next(iter(usable.values()), ())
    primary_key = next((names for (_, primary), names in usable.items() if primary), ())
    captures = _captures(columns, instances)
    signature = captures[-1].signature if captures else ""
    table = Table(
        str(id_),
        name,
        tuple(columns.values()),
        key,
        primary_key,
        whole_before=whole,
        signature=signature,
        fingerprint={"switched": switched},
        estimated_rows=rows,
    )
    return Tracked(table, captures, unlogged)


def _captures(columns: dict[int, Column], instances: Sequence[Record]) -> tuple[Capture, ...]:
    """The instance with the most of the table's columns is used, or the newer of equals."""
    logged: dict[tuple[str, str], dict[str, int]] = defaultdict(dict)
    for instance, created, number, name, ordinal in instances:
        ordinals = logged[instance, created.isoformat()]
        # A column that was dropped and added again has the same name, and is not captured.
        if number in columns and columns[number].name == name:
            ordinals[name] = ordinal
    captures = [
        Capture(
            instance,
            quote("cdc", f"{instance}_CT"),
            f"{instance} {created}",
            tuple(column for column in columns.values() if column.name in ordinals),
            ordinals,
        )
        for (instance, created), ordinals in logged.items()
    ]
    if len(captures) == 2 and len(captures[0].columns) > len(captures[1].columns):
        return (captures[0],)
    return tuple(captures)
