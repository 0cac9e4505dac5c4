"""When the LOAD utility last wrote each table. The capture program sees none of its rows, but Db2's history does."""

from tailrace.drivers.db2 import quote
from tailrace.drivers.dbapi import DbapiServer, Record, Session
from tailrace.model.errors import Problem, TableError

_LUW_HISTORY = "SYSIBMADM.DB_HISTORY"
_ZOS_HISTORY = "SYSIBM.SYSCOPY"
_LUW = f"""
SELECT TABSCHEMA, TABNAME, MAX(END_TIME) FROM {_LUW_HISTORY}
WHERE OPERATION = 'L' AND TABSCHEMA IS NOT NULL AND TABNAME IS NOT NULL AND END_TIME IS NOT NULL
GROUP BY TABSCHEMA, TABNAME
"""
# P is a RECOVER to a point in time, and the other letters are the four kinds of LOAD.
_ZOS = f"""
SELECT t.CREATOR, t.NAME, MAX(c.TIMESTAMP)
FROM SYSIBM.SYSTABLES t JOIN {_ZOS_HISTORY} c ON c.DBNAME = t.DBNAME AND c.TSNAME = t.TSNAME
WHERE t.TYPE = 'T' AND t.DATACAPTURE = 'Y' AND c.ICTYPE IN ('P', 'R', 'S', 'Y', 'Z') GROUP BY t.CREATOR, t.NAME
"""


def last_loads(session: Session, is_luw: bool) -> list[Record]:
    """Each record has a schema, a table and a time. If this user cannot read them, `check` refuses the task."""
    try:
        return session.rows(_LUW if is_luw else _ZOS)
    except TableError:
        return []


def history_problem(server: DbapiServer, is_luw: bool) -> Problem | None:
    history = _LUW_HISTORY if is_luw else _ZOS_HISTORY
    try:
        server.rows(f"SELECT 1 FROM {history} WHERE 1 = 0")
    except TableError as error:
        user = server.value("SELECT USER FROM SYSIBM.SYSDUMMY1").strip()
        message = f"{history} cannot be read, so the rows of a LOAD would be missed. {error.message}"
        return Problem(message, "Have a DBA run:", (f"GRANT SELECT ON {history} TO {quote(user)};",))
    return None
