"""Says what keeps a task from writing a MySQL or MariaDB target."""

import re
from collections.abc import Sequence

from tailrace.drivers.mysql.connection import error_code, literal, quote
from tailrace.model.destination import Destination
from tailrace.model.errors import Problem, TailraceError
from tailrace.model.schema import TableName
from tailrace.targets.mysql.catalog import MySQLCatalog, Query
from tailrace.targets.relational.catalog import Stored

_PRIVILEGES = "SELECT, INSERT, UPDATE, DELETE, CREATE, DROP, ALTER, INDEX, CREATE TEMPORARY TABLES, TRIGGER"
_DENIED = (1044, 1142, 1143)
_TRIGGER_GRANT = re.compile(
    r"(?P<verb>GRANT|REVOKE) [A-Z_, ]*\b(TRIGGER|ALL PRIVILEGES)\b[A-Z_, ]* ON (?P<database>\*|`.+`)\.\* (TO|FROM) "
)

TRIGGERS_FIX = "Drop them until the cutover: what they would do has been done on the source."


class Readiness:
    def __init__(self, query: Query, catalog: MySQLCatalog, engine: str, database: str) -> None:
        self._query = query
        self._catalog = catalog
        self._engine = engine
        self._database = database

    def problems(self, tables: Sequence[tuple[Destination, Stored | None]]) -> list[Problem]:
        settings = "SELECT current_user(), @@read_only, @@innodb_flush_log_at_trx_commit, @@log_bin, @@binlog_format"
        ((account, read_only, flush, logs, log_format),) = self._query(settings)
        if read_only not in (0, "OFF"):
            return [Problem("The target is read-only.", "Point its URL at the primary.")]
        if logs and log_format == "STATEMENT":
            message = "The target logs statements, which InnoDB does not allow under READ COMMITTED."
            return [Problem(message, "Have the DBA run:", ("SET GLOBAL binlog_format = ROW;",))]
        # The server checks privileges on preparing a statement, which changes nothing.
        trials = (
            "CREATE TEMPORARY TABLE tailrace_trial (n int)",
            "ALTER TABLE tailrace_trial RENAME TO tailrace_trial_2",
            "CREATE TABLE tailrace_trial (n int)",
            "INSERT INTO tailrace_trial SELECT n FROM tailrace_trial",
            "UPDATE tailrace_trial SET n = 1",
            "DELETE FROM tailrace_trial",
        )
        if any(map(self._denied, trials)):
            return [Problem(f"The target's user {account} lacks privileges.", "Have the DBA run:", (self._grant(),))]
        if blindness := self.blindness():
            return [blindness]
        found = []
        engines = self._catalog.storage_engines([table.name for table, _ in tables])
        for table, stored in tables:
            where = str(table.name)
            relation = quote(table.name.name)
            for engine in engines[table.name]:
                if engine is None:
                    message = f"{where} on the target is not a table."
                    found.append(Problem(message, "Choose another name with `as`.", (), where))
                elif engine.lower() not in ("innodb", "rocksdb"):
                    message = f"{where} on the target uses {engine}, which has no transactions."
                    found.append(Problem(message, "Convert it:", (f"ALTER TABLE {relation} ENGINE = InnoDB;",), where))
            if stored and stored.triggers:
                found.append(Problem(triggers_message(table.name), TRIGGERS_FIX, (), where))
        if flush not in (1, 3):
            message = "A power cut can take back the target's last commits, and the source may no longer have them."
            statement = "SET GLOBAL innodb_flush_log_at_trx_commit = 1;"
            found.append(Problem(message, "Have the DBA run:", (statement,), warning=True))
        return found

    def _grant(self) -> str:
        ((account,),) = self._query("SELECT CURRENT_USER()")
        user = "@".join(map(quote, account.rsplit("@", 1)))
        return f"GRANT {_PRIVILEGES} ON {quote(self._database)}.* TO {user};"

    def blindness(self) -> Problem | None:
        """MySQL, unlike MariaDB, lists triggers only for those who may create them."""
        if self._engine == "mariadb":
            return None
        verbs = set()
        # No statement that needs the privilege can be prepared, and only SHOW GRANTS includes those of roles.
        for (line,) in self._query("SHOW GRANTS"):
            found = _TRIGGER_GRANT.match(line)
            if found and self._is_our_database(found["database"]):
                verbs.add(found["verb"])
        if verbs == {"GRANT"}:
            return None
        message = "The target's user lacks the TRIGGER privilege, so it cannot see which tables have triggers."
        return Problem(message, "Have the DBA run:", (self._grant(),))

    def _is_our_database(self, granted: str) -> bool:
        """A grant names every database, or those that match a quoted pattern."""
        if granted == "*":
            return True
        pattern = granted[1:-1].replace("``", "`")
        return self._query(f"SELECT {literal(self._database)} LIKE {literal(pattern)}") == [(1,)]

    def _denied(self, statement: str) -> bool:
        try:
            self._query(f"PREPARE tailrace_trial FROM {literal(statement)}")
        except TailraceError as error:
            if error_code(error) not in (*_DENIED, 1146, 1295):
                raise
            return error_code(error) in _DENIED
        return False


def triggers_message(name: TableName) -> str:
    return f"{name} has triggers on the target, which this engine cannot silence."
