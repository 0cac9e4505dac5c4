"""What keeps SQL Server or one of its tables from being read by Change Tracking, and the statements that mend it."""

from collections.abc import Iterator, Mapping, Sequence

from tailrace.drivers.dbapi import Session
from tailrace.drivers.sqlserver import quote
from tailrace.model.errors import Problem
from tailrace.model.source import Need
from tailrace.sources.shared.change_tables.contract import Tracked
from tailrace.sources.sqlserver import readiness

_DBA = "Have a DBA run:"
_DATABASE = """
SELECT d.snapshot_isolation_state, c.database_id, CONVERT(nvarchar(128), DATABASEPROPERTYEX(d.name, 'Updateability'))
FROM sys.databases d LEFT JOIN sys.change_tracking_databases c ON c.database_id = d.database_id WHERE d.name = DB_NAME()
"""
_RIGHTS = ("SELECT", "VIEW CHANGE TRACKING")
# Under such a key the server takes 'a' and 'A ' for one row, and reports only one of the two spellings.
_LOOSE_TYPES = ("char", "varchar", "nchar", "nvarchar", "varbinary")


def problems(session: Session, needs: Sequence[Need], catalog: Mapping[str, Tracked]) -> Iterator[Problem]:
    yield from _database_problems(session)
    tracked_ids = {str(id_) for (id_,) in session.rows("SELECT object_id FROM sys.change_tracking_tables")}
    hiding = readiness.Hiding(session)
    for need in needs:
        if need.table.id in catalog:
            tracked = catalog[need.table.id]
            if problem := hiding.problem(need) or _table_problem(session, need, tracked, need.table.id in tracked_ids):
                yield problem


def _database_problems(session: Session) -> Iterator[Problem]:
    """Neither setting is made by `prepare: auto`, since each bears on the whole database."""
    ((snapshots, tracked, updateability),) = session.rows(_DATABASE)
    if updateability == "READ_ONLY":
        message = "The source is read-only, as an Always On secondary is, so it cannot serve Change Tracking."
        yield Problem(message, "Point its URL at the primary, without ApplicationIntent=ReadOnly.")
    if tracked is None:
        statement = "ALTER DATABASE CURRENT SET CHANGE_TRACKING = ON (CHANGE_RETENTION = 3 DAYS, AUTO_CLEANUP = ON);"
        yield Problem("Change Tracking is off in this database.", _DBA, (statement,))
    if snapshots != 1:
        statement = "ALTER DATABASE CURRENT SET ALLOW_SNAPSHOT_ISOLATION ON;"
        yield Problem("Change Tracking can be read consistently only under snapshot isolation.", _DBA, (statement,))
    yield from readiness.lacking(session, "VIEW DEFINITION")
    yield from readiness.hidden_restores(session)


def _table_problem(session: Session, need: Need, tracked: Tracked, is_tracked: bool) -> Problem | None:
    table = tracked.table
    name = str(table.name)
    relation = quote(*table.name)
    instead = "Use `method: cdc`, or a sql+mssql URL, which compares copies."
    if not table.key:
        return Problem(f"{name} has no primary key, which Change Tracking needs.", instead, table=name)
    for column in table.columns:
        if column.name in table.key and str(column.type).startswith(_LOOSE_TYPES):
            message = f"Key column {column.name} of {name} is a {column.type}, which can change its spelling unnoticed."
            return Problem(message, instead, table=name)
    if unlogged := readiness.unlogged_column(need, tracked):
        return unlogged
    for right in _RIGHTS:
        if not session.value(f"SELECT HAS_PERMS_BY_NAME(?, 'OBJECT', '{right}')", [relation]):
            grant = f"GRANT {right} ON {relation} TO {quote(session.value('SELECT USER_NAME()'))};"
            return Problem(f"This user lacks {right} on {name}.", _DBA, (grant,), name)
    if not is_tracked:
        statement = f"ALTER TABLE {relation} ENABLE CHANGE_TRACKING;"
        fix = "Have a DBA run this, or set `prepare: auto`:"
        return Problem(f"Change Tracking is off for {name}.", fix, (statement,), name, automatic=True)
    return None
