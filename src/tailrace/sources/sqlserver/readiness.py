"""What keeps SQL Server or one of its tables from being captured, and the calls that mend it."""

import hashlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence

from tailrace.drivers.dbapi import Session
from tailrace.drivers.sqlserver import literal, quote
from tailrace.model.errors import Problem, TableError
from tailrace.model.source import Need
from tailrace.sources.shared.change_tables.contract import Tracked
from tailrace.sources.shared.change_tables.source import STALLED_SECONDS
from tailrace.sources.sqlserver.catalog import AZURE_DATABASE, WITHOUT_OLD_VALUE, is_enabled, recovery_fork

_EXPRESS = 4
OURS = "tailrace_"

_TOO_SMALL = ("Basic", "S0", "S1", "S2")
_RUN = "Have a member of db_owner run this, or set `prepare: auto`:"
_SERVER = """
SELECT CONVERT(int, SERVERPROPERTY('EngineEdition')),
       CONVERT(nvarchar(128), DATABASEPROPERTYEX(DB_NAME(), 'ServiceObjective')),
       CONVERT(nvarchar(128), DATABASEPROPERTYEX(DB_NAME(), 'Updateability')), DB_NAME(), DB_ID('rdsadmin')
"""
_MASKED = "SELECT object_id, name FROM sys.columns WHERE is_masked = 1"
_FOREIGN = """
SELECT object_id, name FROM sys.columns
WHERE TYPE_NAME(system_type_id) IN ('char', 'varchar', 'text')
  AND CONVERT(int, COLLATIONPROPERTY(collation_name, 'CodePage')) <> CONVERT(int,
      COLLATIONPROPERTY(CONVERT(nvarchar(128), DATABASEPROPERTYEX(DB_NAME(), 'Collation')), 'CodePage'))
"""
_NEEDED = {
    "VIEW DATABASE STATE": "This user cannot see how far the capture job has come.",
    "VIEW DEFINITION": "This user cannot see whether row-level security hides rows from it.",
}
_FILTERED = """
SELECT p.target_object_id FROM sys.security_predicates p JOIN sys.security_policies s ON s.object_id = p.object_id
WHERE s.is_enabled = 1 AND p.predicate_type = 0
"""


def prefix(task: str) -> str:
    """Starts the name of each capture instance that this task makes."""
    return f"{OURS}{re.sub('[^A-Za-z0-9]', '_', task)[:30]}_{hashlib.sha256(task.encode()).hexdigest()[:6]}_"


def disabling(tracked: Tracked, instance: str) -> str:
    schema, name = map(literal, tracked.table.name)
    arguments = f"@source_schema = {schema}, @source_name = {name}, @capture_instance = {literal(instance)}"
    return f"EXEC sys.sp_cdc_disable_table {arguments};"


def _may(session: Session, permission: str) -> bool:
    return bool(session.value(f"SELECT HAS_PERMS_BY_NAME(QUOTENAME(DB_NAME()), 'DATABASE', '{permission}')"))


def _grant(session: Session, permission: str) -> tuple[str]:
    return (f"GRANT {permission} TO {quote(session.value('SELECT USER_NAME()'))};",)


def _columns(session: Session, query: str) -> set[tuple[str, str]]:
    return {(str(table), column) for table, column in session.rows(query)}


def server_problems(session: Session) -> Iterator[Problem]:
    ((edition, tier, updateability, database, on_rds),) = session.rows(_SERVER)
    if edition == _EXPRESS:
        yield Problem("SQL Server Express has no change data capture.", "Set `method: change_tracking`.")
    elif edition == AZURE_DATABASE and tier in _TOO_SMALL:
        message = f"This Azure SQL database is in service tier {tier}, which has no change data capture."
        yield Problem(message, "Set `method: change_tracking`, or scale it to S3 or above, or to any vCore tier.")
    elif updateability == "READ_ONLY":
        message = "The source is read-only, as an Always On secondary is, so no load from it can be made exact."
        fix = "Point its URL at the primary, without ApplicationIntent=ReadOnly, and name this host as `secondary`."
        yield Problem(message, fix)
    elif not is_enabled(session):
        fix = _RUN if edition == AZURE_DATABASE else _RUN.replace("db_owner", "sysadmin")
        enabling = "EXEC sys.sp_cdc_enable_db;"
        if on_rds:
            fix = "Have the master user run this, or set `prepare: auto`:"
            enabling = f"EXEC msdb.dbo.rds_cdc_enable_db {literal(database)};"
        yield Problem("Change data capture is off in this database.", fix, (enabling,), automatic=True)
    yield from lacking(session, *_NEEDED)
    yield from hidden_restores(session)


def hidden_restores(session: Session) -> Iterator[Problem]:
    """The server gives a login without the permission no row, rather than an error."""
    if not recovery_fork(session):
        message = "This login cannot see whether the database has been restored, which would leave wrong rows."
        grant = f"EXEC master.sys.sp_executesql {literal(f'GRANT VIEW ANY DATABASE TO {_login(session)}')};"
        yield Problem(message, "Have a DBA run this, and lift any DENY of it to the login's roles:", (grant,))


def _login(session: Session) -> str:
    return quote(session.value("SELECT SUSER_SNAME()"))


def lacking(session: Session, *permissions: str) -> Iterator[Problem]:
    for permission in permissions:
        if not _may(session, permission):
            yield Problem(_NEEDED[permission], "Have a DBA run:", _grant(session, permission))


def stall(session: Session, capture_pause: Callable[[], float]) -> Problem | None:
    if not is_enabled(session) or not session.value("SELECT COUNT(*) FROM cdc.change_tables"):
        return None
    # A scan that is under way has no end, and a capture instance that was just made has had no scan.
    now, made = session.rows("SELECT GETDATE(), MIN(create_date) FROM cdc.change_tables")[0]
    scans = session.rows("SELECT end_time FROM sys.dm_cdc_log_scan_sessions WHERE session_id > 0")
    idle = (now - max([made, *(end or now for (end,) in scans)])).total_seconds()
    if idle < STALLED_SECONDS or idle < STALLED_SECONDS + capture_pause():
        return None
    error = session.value("SELECT TOP 1 error_message FROM sys.dm_cdc_errors ORDER BY entry_time DESC")
    message = "The source's capture job is not running, so no changes arrive."
    fix = "Start SQL Server Agent, then run EXEC sys.sp_cdc_start_job. On Azure SQL, resume the database."
    return Problem(f"{message} Its last error: {error}" if error else message, fix, warning=True)


class Hiding:
    """What would hide rows or values from this user, with no error."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._filtered = {str(id_) for (id_,) in session.rows(_FILTERED)}
        self._masked = set() if _may(session, "UNMASK") else _columns(session, _MASKED)

    def problem(self, need: Need) -> Problem | None:
        table = need.table
        name = str(table.name)
        if table.id in self._filtered:
            message = f"Row-level security may hide rows of {name} from a load."
            return Problem(message, "List it under `exclude`, or turn the policy off.", table=name)
        if hidden := [column for column in (*table.key, *need.columns) if (table.id, column) in self._masked]:
            message = f"Column {hidden[0]} of {name} is masked, so this user would read its mask and not its values."
            fix = "List the column under the table's `exclude`, or have a DBA run:"
            return Problem(message, fix, _grant(self._session, "UNMASK"), name)
        return None


def table_problems(
    session: Session, needs: Sequence[Need], catalog: Mapping[str, Tracked], task: str
) -> Iterator[Problem]:
    hiding = Hiding(session)
    foreign = _columns(session, _FOREIGN)
    for need in needs:
        if need.table.id not in catalog:
            continue
        tracked = catalog[need.table.id]
        name = str(need.table.name)
        read = (*tracked.table.key, *need.columns)
        if hidden := hiding.problem(need):
            yield hidden
        elif odd := [column for column in read if (need.table.id, column) in foreign]:
            message = f"Column {odd[0]} of {name} has another code page than the database, so CDC may damage its text."
            fix = "Change it to nvarchar or to the database's collation, or list it under the table's `exclude`."
            yield Problem(message, fix, table=name)
        elif refusal := unlogged_column(need, tracked) or _refusal(need, tracked):
            yield refusal
        elif uncaptured := _uncaptured(need, tracked, prefix(task)):
            yield uncaptured
        else:
            yield from _reading_problems(session, need, tracked, prefix(task))


def unlogged_column(need: Need, tracked: Tracked) -> Problem | None:
    name = str(tracked.table.name)
    fix = "List the column under the table's `exclude`; `derive` can compute it again."
    read = (*need.columns, *tracked.table.key)
    for column in need.columns:
        if column in tracked.unlogged:
            return Problem(f"Column {column} of {name} {tracked.unlogged[column]}.", fix, table=name)
        # Only a column that is read is checked for masks, code pages and false NULLs.
        if unread := [each for each in tracked.inputs.get(column, ()) if each not in read]:
            message = f"Column {column} of {name} is computed from {unread[0]}, which the task leaves out."
            return Problem(message, "Leave out both, or neither.", table=name)
    return None


def _refusal(need: Need, tracked: Tracked) -> Problem | None:
    table = tracked.table
    name = str(tracked.table.name)
    reason = need.whole_before or ("" if table.key else "it has no key")
    old_kinds = [c.name for c in table.columns if c.name in need.columns and str(c.type) in WITHOUT_OLD_VALUE]
    if reason and old_kinds:
        message = f"{name} needs whole old rows ({reason}), and SQL Server logs no old value of {old_kinds[0]}."
        return Problem(message, "Exclude the column, or change it to a (max) type.", table=name)
    return None


def _uncaptured(need: Need, tracked: Tracked, ours: str) -> Problem | None:
    table = tracked.table
    captures = tracked.captures
    name = str(tracked.table.name)
    absent = [c for c in (*table.key, *need.columns) if not captures or c not in captures[-1].ordinals]
    if not absent:
        return None
    taken = {capture.name for capture in captures}
    candidates = [f"{ours}{table.id}_{number}" for number in (1, 2, 3)]
    instance = next(candidate for candidate in candidates if candidate not in taken)
    schema, bare = map(literal, table.name)
    enabling = (
        f"EXEC sys.sp_cdc_enable_table @source_schema = {schema}, @source_name = {bare}, @role_name = NULL, "
        f"@capture_instance = {literal(instance)}, @supports_net_changes = 0;"
    )
    if not captures:
        return Problem(f"{name} is not captured.", _RUN, (enabling,), name, automatic=True)
    message = f"Column {absent[0]} of {name} is newer than its capture instance, so it needs a second one."
    if len(captures) == 1:
        return Problem(message, _RUN, (enabling,), name, automatic=True)
    statements = (disabling(tracked, captures[0].name), enabling)
    own = captures[0].name.startswith(ours)
    fix = _RUN if own else f"A table can have only two. If nothing else reads {captures[0].name}, have a DBA run:"
    return Problem(message, fix, statements, name, automatic=own)


def _reading_problems(session: Session, need: Need, tracked: Tracked, ours: str) -> Iterator[Problem]:
    capture = tracked.captures[-1]
    name = str(tracked.table.name)
    for relation in (quote(*tracked.table.name), capture.relation):
        try:
            session.rows(f"SELECT TOP 0 {', '.join(map(quote, need.columns))} FROM {relation}")
        except TableError as error:
            grant = f"GRANT SELECT ON {relation} TO {quote(session.value('SELECT USER_NAME()'))};"
            yield Problem(f"{relation} cannot be read. {error.message}", "Have a DBA run:", (grant,), name)
    if capture.name.startswith(OURS) and not capture.name.startswith(ours):
        message = f"{name} is read from {capture.name}, which another task made and its `drop` will remove."
        yield Problem(message, "A capture instance that a DBA makes is never removed.", table=name, warning=True)
