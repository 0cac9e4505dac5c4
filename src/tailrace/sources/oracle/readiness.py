"""What keeps an Oracle database or one of its tables from being mined, and the statements that mend it."""

from collections.abc import Iterator

from tailrace.drivers.dbapi import Session
from tailrace.drivers.oracle import XML, quote
from tailrace.model.errors import Problem, TableError
from tailrace.model.schema import Kind, TableName
from tailrace.model.source import Need
from tailrace.sources.oracle.catalog import Described

_OLDEST_VERSION = 19
_LONGEST_NAME = 30
_DBA = "Have a DBA run:"
_NOT_ARCHIVED = "The source does not archive its redo logs."
_NOT_SUPPLEMENTED = "The source has no minimal supplemental logging."
_NESTED = "SELECT PARENT_TABLE_COLUMN FROM ALL_NESTED_TABLES WHERE OWNER = :owner AND PARENT_TABLE_NAME = :name"
_REDACTED = """
SELECT COLUMN_NAME FROM REDACTION_COLUMNS
WHERE OBJECT_OWNER = :owner AND OBJECT_NAME = :name AND FUNCTION_TYPE <> 'NO REDACTION'
  AND NOT EXISTS (SELECT 1 FROM SESSION_PRIVS WHERE PRIVILEGE = 'EXEMPT REDACTION POLICY')
"""
# ALL_TABLES says nothing of a partitioned table's logging.
_NOLOGGING_PARTS = """
SELECT 1 FROM ALL_PART_TABLES WHERE OWNER = :owner AND TABLE_NAME = :name AND DEF_LOGGING = 'NO'
UNION ALL SELECT 1 FROM ALL_TAB_PARTITIONS WHERE TABLE_OWNER = :owner AND TABLE_NAME = :name AND LOGGING = 'NO'
UNION ALL SELECT 1 FROM ALL_TAB_SUBPARTITIONS WHERE TABLE_OWNER = :owner AND TABLE_NAME = :name AND LOGGING = 'NO'
"""
_PLAIN_XML = """
SELECT COLUMN_NAME FROM ALL_XML_TAB_COLS
WHERE OWNER = :owner AND TABLE_NAME = :name AND STORAGE_TYPE IN ('BINARY', 'CLOB')
"""
_RDS_RETENTION = "SELECT VALUE FROM RDSADMIN.RDS_CONFIGURATION WHERE NAME = 'archivelog retention hours'"


def grants(user: str) -> tuple[str, ...]:
    rights = "CREATE SESSION, LOGMINING, SELECT ANY TRANSACTION, SELECT_CATALOG_ROLE, EXECUTE_CATALOG_ROLE"
    if user.upper().startswith("C##"):
        return (f"GRANT {rights}, SET CONTAINER TO {quote(user)} CONTAINER=ALL;",)
    return (f"GRANT {rights} TO {quote(user)};",)


def server_problems(session: Session) -> Iterator[Problem]:
    """`session` is one that mines: in the root of a container database."""
    version = session.connection.version
    if int(version.partition(".")[0]) < _OLDEST_VERSION:
        yield Problem(f"The source is Oracle {version}.", f"Tailrace needs {_OLDEST_VERSION}c or later.")
    ((mode, minimal, role),) = session.rows("SELECT LOG_MODE, SUPPLEMENTAL_LOG_DATA_MIN, DATABASE_ROLE FROM V$DATABASE")
    if role != "PRIMARY":
        yield Problem(f"The source is a {role.lower()} database.", "Point its URL at the primary.")
    if session.rows("SELECT 1 FROM ALL_USERS WHERE USERNAME = 'RDSADMIN'"):
        yield from _rds_problems(session, mode == "ARCHIVELOG", minimal != "NO")
    else:
        yield from _logging_problems(mode == "ARCHIVELOG", minimal != "NO")
    if not session.value("SELECT COUNT(*) FROM SESSION_PRIVS WHERE PRIVILEGE = 'LOGMINING'"):
        yield Problem("This user may not use LogMiner.", _DBA, grants(session.value("SELECT USER FROM DUAL")))


def _logging_problems(is_archived: bool, is_supplemented: bool) -> Iterator[Problem]:
    if not is_archived:
        steps = ("SHUTDOWN IMMEDIATE;", "STARTUP MOUNT;", "ALTER DATABASE ARCHIVELOG;", "ALTER DATABASE OPEN;")
        yield Problem(_NOT_ARCHIVED, "Have a DBA run this, which restarts it:", steps)
    if not is_supplemented:
        statement = "ALTER DATABASE ADD SUPPLEMENTAL LOG DATA;"
        yield Problem(_NOT_SUPPLEMENTED, "Have a DBA run this in the root:", (statement,))


def _rds_problems(session: Session, is_archived: bool, is_supplemented: bool) -> Iterator[Problem]:
    """Amazon RDS allows no ALTER DATABASE, and by default deletes each archived log within minutes."""
    master = "Have the master user run:"
    if not is_archived:
        yield Problem(_NOT_ARCHIVED, "Turn on the instance's automated backups.")
    if not is_supplemented:
        yield Problem(_NOT_SUPPLEMENTED, master, ("EXEC rdsadmin.rdsadmin_util.alter_supplemental_logging('ADD');",))
    keeping = ("EXEC rdsadmin.rdsadmin_util.set_configuration('archivelog retention hours', '24');", "COMMIT;")
    try:
        hours = session.value(_RDS_RETENTION)
    except TableError:
        message = "This user cannot see for how long Amazon RDS keeps archived logs. By default it keeps none."
        yield Problem(message, f"Unless that has been set: {master.lower()}", keeping, warning=True)
        return
    if not int(hours or 0):
        message = "Amazon RDS keeps no archived logs for this instance, so even a short stop would leave a gap."
        yield Problem(message, master, keeping, warning=True)


def table_problems(session: Session, need: Need, described: Described, forced: bool) -> Iterator[Problem]:
    table = described.table
    name = str(described.table.name)
    relation = quote(*described.table.name)
    large = [column.name for column in table.columns if column.may_be_missing and column.name in need.columns]
    whole = need.whole_before or ("" if table.key else "it has no key")
    if long := [text for text in (table.name.name, *table.layout) if len(text) > _LONGEST_NAME]:
        message = f"LogMiner cannot read {name}, as the name {long[0]} has more than {_LONGEST_NAME} characters."
        yield Problem(message, "Rename it, or list the table under `exclude`.", table=name)
    elif spoilers := _spoilers(session, described):
        message = f"LogMiner cannot read any column of {name}, because of the type of {spoilers[0]}."
        yield Problem(message, "List the table under `exclude`, or read it through a sql+ URL.", table=name)
    elif odd := [column for column in (*need.columns, *table.key) if column in described.unlogged]:
        message = f"Column {odd[0]} of {name} {described.unlogged[odd[0]]}."
        yield Problem(message, "List the column under the table's `exclude`.", table=name)
    elif shredded := _shredded_xml(session, need):
        message = (
            f"Column {shredded[0]} of {name} is XML that is stored as objects, whose changes the redo may not show."
        )
        yield Problem(message, "List the column under the table's `exclude`.", table=name)
    elif whole and large:
        message = f"{name} needs whole old rows ({whole}), and the redo never has the old value of {large[0]}."
        yield Problem(message, "List the column under the table's `exclude`.", table=name)
    elif not _readable(session, table.name):
        grant = f"GRANT SELECT, FLASHBACK ON {relation} TO {quote(session.value('SELECT USER FROM DUAL'))};"
        yield Problem(f"This user may not read {name} as of an SCN.", _DBA, (grant,), name)
    elif _filtered(session, described):
        message = f"A security policy may hide rows of {name} from a load."
        yield Problem(message, "Grant EXEMPT ACCESS POLICY to this user, or list it under `exclude`.", table=name)
    elif redacted := sorted({*need.columns, *table.key}.intersection(_about(session, _REDACTED, table.name))):
        message = f"Column {redacted[0]} of {name} is redacted, so a load might read its mask and not its values."
        fix = "Grant EXEMPT REDACTION POLICY to this user, or list the column under the table's `exclude`."
        yield Problem(message, fix, table=name)
    elif not described.logged:
        statement = f"ALTER TABLE {relation} ADD SUPPLEMENTAL LOG DATA (ALL) COLUMNS;"
        fix = "Have a DBA run this, or set `prepare: auto`:"
        yield Problem(f"{name} has no supplemental logging.", fix, (statement,), name, automatic=True)
    elif not forced and (described.nologging or _about(session, _NOLOGGING_PARTS, table.name)):
        message = f"{name} or a partition of it is NOLOGGING, so rows loaded by direct path would not arrive."
        yield Problem(message, _DBA, (f"ALTER TABLE {relation} LOGGING;",), name)
    elif need.prefers_whole and large:
        yield Problem(f"{name}: {need.prefers_whole}.", table=name, warning=True)


def _about(session: Session, query: str, table: TableName) -> list[str]:
    return [value for (value,) in session.rows(query, {"owner": table.schema, "name": table.name})]


def _shredded_xml(session: Session, need: Need) -> list[str]:
    table = need.table
    wanted = [column.name for column in table.columns if column.name in need.columns and str(column.type) == XML]
    plain = _about(session, _PLAIN_XML, table.name) if wanted else []
    return [column for column in wanted if column not in plain]


def _spoilers(session: Session, described: Described) -> list[str]:
    """The columns for whose sake LogMiner gives up on the whole row, whether or not a task wants them."""
    table = described.table
    native = [column.name for column in table.columns if column.type.kind in (Kind.JSON, Kind.BOOL)]
    return native + _about(session, _NESTED, table.name)


def _readable(session: Session, table: TableName) -> bool:
    owner, name = table
    try:
        session.rows(f"SELECT 1 FROM {quote(*table)} WHERE 1 = 0")
    except TableError:
        return False
    query = """SELECT 1 FROM SESSION_PRIVS WHERE PRIVILEGE = 'FLASHBACK ANY TABLE'
        UNION ALL SELECT 1 FROM ALL_TAB_PRIVS WHERE TABLE_SCHEMA = :owner AND TABLE_NAME = :name
                                                AND PRIVILEGE = 'FLASHBACK'
        UNION ALL SELECT 1 FROM DUAL WHERE USER = :owner"""
    return bool(session.rows(query, {"owner": owner, "name": name}))


def _filtered(session: Session, described: Described) -> bool:
    query = """SELECT 1 FROM ALL_POLICIES WHERE OBJECT_OWNER = :owner AND OBJECT_NAME = :name AND SEL = 'YES'
        AND ENABLE = 'YES' AND NOT EXISTS (SELECT 1 FROM SESSION_PRIVS WHERE PRIVILEGE = 'EXEMPT ACCESS POLICY')"""
    return bool(_about(session, query, described.table.name))
