"""Reads the schema of a MySQL or MariaDB database, at either end of a task."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pymysql.cursors import DictCursor

from tailrace.drivers.mysql.connection import Connection, Server, error_code, quote
from tailrace.drivers.pool import Pool
from tailrace.migration.contract import Moved
from tailrace.migration.mysql.definitions import Definition, parse
from tailrace.migration.mysql.grants import Grants
from tailrace.model.errors import Problem, TableError, TailraceError, Transient

# They come in an order in which they can be made, but for views of views.
_PROGRAMS = (
    "SELECT 'sequence', table_name, '' FROM information_schema.tables "
    "WHERE table_schema = DATABASE() AND table_type = 'SEQUENCE' ORDER BY 2",
    "SELECT LOWER(routine_type), routine_name, '' FROM information_schema.routines "
    "WHERE routine_schema = DATABASE() ORDER BY 1, 2",
    "SELECT 'view', table_name, '' FROM information_schema.tables "
    "WHERE table_schema = DATABASE() AND table_type = 'VIEW' ORDER BY 2",
    "SELECT 'trigger', trigger_name, event_object_table FROM information_schema.triggers "
    "WHERE trigger_schema = DATABASE() ORDER BY event_object_table, action_order, 2",
    "SELECT 'event', event_name, '' FROM information_schema.events WHERE event_schema = DATABASE() ORDER BY 2",
)
_KEPT_SETTINGS = ("sql_mode", "time_zone", "collation_connection")
_NO_SUCH_TABLE = 1146
_DENIED = 1142


@dataclass(frozen=True)
class Program:
    """Anything in a database but a table: a sequence, routine, view, trigger or event."""

    kind: str
    name: str
    table: str = ""
    """A trigger has one."""

    @property
    def label(self) -> str:
        return f"{self.kind} {self.name}"


@dataclass(frozen=True)
class ProgramText:
    statement: str
    settings: dict[str, str]
    """It was made under these session variables, which it keeps."""


class Database:
    def __init__(self, url: str, role: str, **settings: str) -> None:
        self._server = Server(url, role, **(settings | {"lock_wait_timeout": "10"}))
        self._pool = Pool(self._server.connect)
        self.name = self._server.database

    @contextmanager
    def connected(self) -> Iterator[Connection]:
        """Whoever changes a setting has to close the connection."""
        with self._pool.lend() as connection, self._server.errors():
            yield connection

    def run(self, statement: str, parameters: Sequence[object] | None = None) -> list[tuple[Any, ...]]:
        with self.connected() as connection:
            return connection.run(statement, parameters)

    @cached_property
    def engine(self) -> str:
        with self.connected() as connection:
            return connection.engine

    @cached_property
    def version(self) -> tuple[int, ...]:
        with self.connected() as connection:
            return connection.version

    def grants(self) -> Grants:
        with self.connected() as connection:
            return Grants(connection, self.name)

    def table_names(self) -> set[str]:
        return {name for name, kind in self.run("SHOW FULL TABLES") if kind not in ("VIEW", "SEQUENCE")}

    def definition(self, table: str) -> Definition | None:
        """Returns None if there is no such table, or the account may not see all of it."""
        try:
            return parse(self.run(f"SHOW CREATE TABLE {quote(table)}")[0][1])
        except TableError as error:
            if error_code(error) not in (_NO_SUCH_TABLE, _DENIED):
                raise
            return None

    def own(self, tables: Sequence[Moved]) -> dict[str, Moved]:
        """Returns, by name, those that are in this database. A task may read others too."""
        return {moved.table.name.name: moved for moved in tables if self._is_own(moved)}

    def _is_own(self, moved: Moved) -> bool:
        # A server that ignores case shows the name in small letters.
        return moved.table.name.schema in (self.name, self.name.lower())

    def strangers(self, tables: Sequence[Moved]) -> list[Problem]:
        others = sorted({moved.table.name.schema for moved in tables if not self._is_own(moved)})
        if not others:
            return []
        message = f"`copy_schema` copies only the database in the source's URL, and the task reads {', '.join(others)}."
        return [Problem(message, "Make a task for each database, and name that database in its URL.")]

    def programs(self) -> list[Program]:
        return [Program(*row) for query in _PROGRAMS for row in self.run(query)]

    def text(self, program: Program) -> ProgramText:
        with self.connected() as connection, connection.cursor(DictCursor) as cursor:
            cursor.execute(f"SHOW CREATE {program.kind.upper()} {quote(program.name)}")
            found = cursor.fetchall()[0]
        statement = next(found[key] for key in found if key.startswith(("Create ", "SQL Original")))
        if statement is None:
            raise TailraceError(f"The {self._server.role}'s account may not read its definition.")
        settings = {name: value for name, value in found.items() if name in _KEPT_SETTINGS}
        return ProgramText(statement, settings)

    def blindness(self) -> Problem | None:
        """Says which programs the account would not learn of, or could not read."""
        grants = self.grants()
        lacking = grants.lacking("SHOW VIEW", "TRIGGER", "EVENT")
        statements = [grants.statement(lacking)] if lacking else []
        if not self._reads_routines(grants):
            privilege = "SELECT ON mysql.proc" if self.engine == "mariadb" else "SHOW_ROUTINE ON *.*"
            statements.append(f"GRANT {privilege} TO {grants.account};")
        if not statements:
            return None
        message = f"{grants.account} may not read all of the source's views, triggers, routines and events."
        return Problem(message, "`copy_schema` needs:", tuple(statements))

    def _reads_routines(self, grants: Grants) -> bool:
        if grants.has_everywhere("SELECT", "SHOW_ROUTINE"):
            return True
        try:
            if grants.lacking("EXECUTE"):
                self.run("SELECT 1 FROM mysql.proc LIMIT 0")
            # Now all routines are listed, but the bodies of other accounts' may still be hidden.
            for program in self.programs():
                if program.kind not in ("sequence", "view", "trigger", "event"):
                    self.text(program)
        except Transient:
            raise
        except TailraceError:
            return False
        return True

    def unreadable(self, tables: Sequence[Moved]) -> list[Problem]:
        """An account that was granted only some of a table's columns is not shown its definition."""
        problems = []
        for moved in tables:
            name = moved.table.name
            if moved.table.has_unseen_columns and not self.definition(name.name):
                account = self.grants().account
                statements = (f"GRANT REFERENCES ON {quote(*name)} TO {account};",)
                fix = "This shows `copy_schema` the table's definition, and none of its rows:"
                problems.append(
                    Problem(f"{account} may not read the definition of {name}.", fix, statements, str(name))
                )
        return problems

    def close(self) -> None:
        self._server.interrupt()
        self._pool.close()
