"""What keeps one of Db2's tables from being captured, and the statements that mend it."""

from tailrace.drivers.db2 import literal, quote
from tailrace.drivers.dbapi import DbapiServer
from tailrace.model.errors import Problem, TableError
from tailrace.model.schema import TableName
from tailrace.model.source import Need
from tailrace.sources.db2.catalog import ALL_ROWS
from tailrace.sources.shared.change_tables.contract import Tracked


def access_problem(need: Need, controls: set[tuple[TableName, str]]) -> Problem | None:
    table = need.table
    name = str(table.name)
    if (table.name, ALL_ROWS) in controls:
        message = f"{name} has row permissions, which may hide rows from a load and do not apply to its log."
        return Problem(message, "List it under `exclude`.", table=name)
    for column in (*table.key, *need.columns):
        if (table.name, column) in controls:
            message = f"Column {column} of {name} has a mask, which may change what a load sees."
            return Problem(message, "List the column under the table's `exclude`.", table=name)
    return None


def table_problem(server: DbapiServer, register: str, need: Need, tracked: Tracked) -> Problem | None:
    """`register` is the quoted name of IBMSNAP_REGISTER."""
    table = tracked.table
    name = str(tracked.table.name)
    if unlogged := [column for column in need.columns if column in tracked.unlogged]:
        message = f"Column {unlogged[0]} of {name} {tracked.unlogged[unlogged[0]]}."
        return Problem(message, "List the column under the table's `exclude`.", table=name)
    if not tracked.captures:
        registering = f"CREATE REGISTRATION ({quote(*table.name)}) DIFFERENTIAL REFRESH COLS ALL IMAGE BOTH PREFIX X"
        fix = f"Have a DBA run `{registering};` in asnclp, and then `asnccmd reinit`. It needs:"
        statement = f"ALTER TABLE {quote(*table.name)} DATA CAPTURE CHANGES;"
        return Problem(f"{name} is not registered with the capture program.", fix, (statement,), name)
    capture = tracked.captures[-1]
    logged = {column.name for column in capture.columns}
    if absent := [column for column in (*table.key, *need.columns) if column not in logged]:
        message = f"{capture.relation} lacks the new or the old value of column {absent[0]} of {name}."
        return Problem(message, "Register the table again in asnclp with COLS ALL IMAGE BOTH.", table=name)
    for relation in (quote(*table.name), capture.relation):
        try:
            server.rows(f"SELECT 1 FROM {relation} WHERE 1 = 0")
        except TableError as error:
            user = server.value("SELECT USER FROM SYSIBM.SYSDUMMY1").strip()
            grant = f"GRANT SELECT ON {relation} TO {quote(user)};"
            return Problem(f"{relation} cannot be read. {error.message}", "Have a DBA run:", (grant,), name)
    where = f"SOURCE_OWNER = {literal(table.name.schema)} AND SOURCE_TABLE = {literal(table.name.name)}"
    for (reason,) in server.rows(f"SELECT STATE_INFO FROM {register} WHERE {where} AND STATE = 'S'"):
        statement = f"UPDATE {register} SET STATE = 'I' WHERE {where};"
        message = f"The capture program has stopped capturing {name} ({(reason or '').strip()})."
        return Problem(message, "Mend what its log reports, then have a DBA run:", (statement,), name)
    return None
