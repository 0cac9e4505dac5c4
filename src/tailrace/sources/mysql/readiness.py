"""What keeps a server or a table from being replicated."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

import pymysql

from tailrace.drivers.mysql.connection import Connection, Server, error_code, literal, quote
from tailrace.model.errors import Problem, TailraceError
from tailrace.model.schema import Kind, Table
from tailrace.model.source import Need
from tailrace.sources.mysql.binlog import Binlog
from tailrace.sources.mysql.locks import impatient_select

_OLDEST = {"mysql": (8, 0), "mariadb": (10, 6)}
_ENGINES = ("InnoDB", "MyISAM", "Aria", "MEMORY", "ROCKSDB")
_TABLES_PER_QUERY = 50
_DENIED = (1044, 1045, 1142, 1143, 1227)
_ALTERED = (1054, 1146, 1412)
_LOCK_TIMEOUT = 1205
_SHORT_RETENTION_SECONDS = 86400
_VARIABLES = (
    *("log_bin", "binlog_format", "binlog_row_metadata", "binlog_row_image", "binlog_row_value_options", "gtid_mode"),
    *("binlog_order_commits", "log_slave_updates", "log_replica_updates", "binlog_expire_logs_seconds"),
    *("binlog_expire_logs_auto_purge", "expire_logs_days", "read_only"),
)


def read_variables(connection: Connection) -> dict[str, str]:
    names = ", ".join(map(literal, _VARIABLES))
    return dict(connection.run(f"SHOW GLOBAL VARIABLES WHERE variable_name IN ({names})"))


def retention_seconds(variables: dict[str, str]) -> float | None:
    seconds = (
        float(variables.get("binlog_expire_logs_seconds", 0)) or float(variables.get("expire_logs_days", 0)) * 86400
    )
    return seconds if seconds and variables.get("binlog_expire_logs_auto_purge") != "OFF" else None


def _account(connection: Connection) -> str:
    user, _, host = connection.run("SELECT current_user()")[0][0].rpartition("@")
    return f"{quote(user)}@{quote(host)}"


def _setting(connection: Connection, message: str, name: str, value: str, **kind: object) -> Problem:
    lasting = connection.engine == "mysql"
    fix = "Run this; connections that are open keep the old value" + (":" if lasting else ". Put it in my.cnf too:")
    statement = f"SET {'PERSIST' if lasting else 'GLOBAL'} {name} = {value};"
    return Problem(message, fix, (statement,), **kind)  # type: ignore[arg-type]


def server_problems(server: Server, connection: Connection, databases: Sequence[str]) -> Iterator[Problem]:
    if connection.version < (oldest := _OLDEST[connection.engine]):
        needed = ".".join(map(str, oldest))
        yield Problem(f"The source is version {connection.server_version}.", f"Upgrade it to {needed} or later.")
        return
    variables = read_variables(connection)
    if variables["log_bin"] != "ON":
        yield Problem("The source keeps no binlog.", "Set log_bin and server_id in its option file, and restart it.")
    for name, value in (("binlog_format", "ROW"), ("binlog_row_metadata", "FULL")):
        if variables[name] != value:
            yield _setting(connection, f"The source's {name} is {variables[name]}, not {value}.", name, f"'{value}'")
    if variables.get("binlog_order_commits") == "OFF":
        message = "The source's binlog_order_commits is OFF, so a snapshot has no exact position."
        yield _setting(connection, message, "binlog_order_commits", "ON")
    costs = {
        "binlog_row_image": ("FULL", "an insert that leaves a column to its default"),
        "binlog_row_value_options": ("", "an update of a part of a JSON value"),
    }
    for name, (value, cause) in costs.items():
        if variables.get(name, value) != value:
            message = f"The source's {name} is {variables[name]}, so {cause} has its table mended."
            yield _setting(connection, message, name, f"'{value}'", warning=True)
    if variables.get("gtid_mode", "ON") != "ON":
        message = "The source's gtid_mode is not ON, so the task cannot follow a failover, and each load locks tables."
        yield Problem(message, "Turn GTIDs on before the task's first run.", warning=True)
    if (seconds := retention_seconds(variables)) and seconds < _SHORT_RETENTION_SECONDS:
        message = f"The source keeps its binlog for {seconds / 3600:g} h. A task that stops for longer must reload."
        yield _setting(connection, message, "binlog_expire_logs_seconds", "604800", warning=True)
    if variables["log_bin"] == "ON":
        yield from _log_problems(server, connection, databases)
    if variables.get("log_replica_updates", variables.get("log_slave_updates")) == "OFF":
        yield from _replica_problems(connection, variables["read_only"] != "OFF")


def _log_problems(server: Server, connection: Connection, databases: Sequence[str]) -> Iterator[Problem]:
    binlog = Binlog(server, connection)
    account = _account(connection)
    try:
        file, _, only, ignored, *_ = binlog.status()
        binlog.start_of(file)
    except (pymysql.Error, TailraceError) as error:
        if error_code(error) not in _DENIED:
            raise
        statement = f"GRANT REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO {account};"
        yield Problem(f"{account} may not read the binlog.", "Run:", (statement,))
        return
    for database in databases:
        is_logged = database in only.split(",") if only else database not in ignored.split(",")
        if not is_logged:
            fix = "Change binlog_do_db or binlog_ignore_db in its option file, and restart it."
            yield Problem(f"The source leaves database {database} out of its binlog.", fix)
    if connection.engine == "mysql":
        grants = "\n".join(grant for (grant,) in connection.run("SHOW GRANTS"))
        if not re.search("LOCK TABLES|ALL PRIVILEGES", grants):
            message = f"{account} may not lock tables, which a snapshot needs unless GTIDs are on and commits pause."
            statements = tuple(f"GRANT LOCK TABLES ON {quote(database)}.* TO {account};" for database in databases)
            yield Problem(message, "Run:", statements, warning=True)


def _replica_problems(connection: Connection, read_only: bool) -> Iterator[Problem]:
    """A user who may not see whether the server is a replica can still tell that a read-only one must be."""
    replica = read_only
    with suppress(pymysql.OperationalError, pymysql.ProgrammingError):
        status = "SHOW ALL SLAVES STATUS" if connection.engine == "mariadb" else "SHOW REPLICA STATUS"
        replica = bool(connection.run(status))
    if replica:
        name = "log_slave_updates" if connection.engine == "mariadb" else "log_replica_updates"
        fix = f"Set {name} in its option file and restart it, or read from the primary."
        yield Problem("The source is a replica that leaves what it replicates out of its own binlog.", fix)


def table_problems(connection: Connection, needs: Sequence[Need]) -> Iterator[Problem]:
    readable = _readable_together(connection, needs)
    for need in needs:
        table = need.table
        quoted = quote(*need.table.name)
        name = str(table.name)
        engine = table.fingerprint["engine"]
        yield from _grant_problems(connection, need, table.id in readable)
        if engine not in _ENGINES:
            message = f"{name} is a {engine} table, whose rows the binlog does not describe."
            yield Problem(message, "Leave it out with `exclude`.", table=name)
        elif table.inexact and not table.key:
            message = f"{name} has no key, and {engine} has no snapshots, so a load could double its rows."
            yield Problem(message, "Add a primary key, or run:", (f"ALTER TABLE {quoted} ENGINE = InnoDB;",), name)
        if any(c.name == table.fingerprint.get("period_end") and c.type.kind is Kind.DECIMAL for c in table.columns):
            message = f"{name} is versioned by transaction ids, so the binlog has its statements and not its rows."
            yield Problem(message, "Version it by timestamps, or leave it out with `exclude`.", table=name)
        if any("mariadb-5.3" in str(c.type) or "5.5 binary" in str(c.type) for c in table.columns):
            message = f"{name} stores times in an old format, which the binlog does not describe."
            yield Problem(message, "Rebuild it:", (f"ALTER TABLE {quoted} FORCE;",), name)
        reason = need.whole_before or ("" if table.key else "it has no key")
        if not table.whole_before and (reason or need.prefers_whole):
            message = f"The binlog lacks whole old rows of {name}, and {reason or need.prefers_whole}."
            yield _setting(connection, message, "binlog_row_image", "'FULL'", table=name, warning=not reason)


def _readable_together(connection: Connection, needs: Sequence[Need]) -> set[str]:
    """Returns the ids of those tables that one query for many has shown to be readable. The rest are asked singly."""
    readable: set[str] = set()
    for start in range(0, len(needs), _TABLES_PER_QUERY):
        some = needs[start : start + _TABLES_PER_QUERY]
        tries = (f"SELECT 1 FROM (SELECT {_tried(need)} FROM {quote(*need.table.name)} LIMIT 0) t" for need in some)
        try:
            connection.run(f"{impatient_select(connection)} 1 FROM ({' UNION ALL '.join(tries)}) tries")
        except pymysql.Error:
            if not connection.open:
                raise
        else:
            readable.update(need.table.id for need in some)
    return readable


def _is_short(need: Need) -> bool:
    return need.table.has_unseen_columns and not need.unseen


def _tried(need: Need) -> str:
    return "*" if _is_short(need) else ", ".join(map(quote, need.columns))


def _grant_problems(connection: Connection, need: Need, is_readable: bool) -> Iterator[Problem]:
    table = need.table
    name = str(table.name)
    quoted = quote(*table.name)
    is_short = _is_short(need)
    if not is_readable and not _may_select(connection, _tried(need), quoted):
        account = _account(connection)
        fix = "Leave its other columns out with `include` or `exclude`, or run:" if is_short else "Run:"
        yield Problem(f"{account} may not read all of {name}.", fix, (f"GRANT SELECT ON {quoted} TO {account};",), name)
    elif table.has_unseen_columns:
        account = _account(connection)
        fix = "This shows the table's definition, and none of its values:"
        statements = (f"GRANT REFERENCES ON {quoted} TO {account};",)
        if connection.engine == "mariadb":
            message = f"{account} cannot see the foreign keys of {name}, so any cascade puts all of it in doubt."
            yield Problem(message, fix, statements, name, warning=True)
        elif _has_unseen_index(connection, table):
            message = f"{name} has an index on a column that {account} cannot see, so a foreign key may cascade unseen."
            yield Problem(message, fix, statements, name)


def _has_unseen_index(connection: Connection, table: Table) -> bool:
    """MySQL hides a foreign key with its column, but shows the index that every foreign key has."""
    query = "SELECT column_name FROM information_schema.statistics WHERE table_schema = %s AND table_name = %s"
    return any(column and column not in table.layout for (column,) in connection.run(query, list(table.name)))


def _may_select(connection: Connection, columns: str, table: str) -> bool:
    """A table that is locked, or has just been altered, gets the benefit of the doubt: a load would find out."""
    try:
        connection.run(f"{impatient_select(connection)} {columns} FROM {table} LIMIT 0")
    except pymysql.Error as error:
        if error_code(error) in _DENIED:
            return False
        # No load would notice the columns that only * reaches, so that question has to be asked again.
        locked = error_code(error) == _LOCK_TIMEOUT and columns != "*"
        if not locked and error_code(error) not in _ALTERED:
            raise
    return True
