"""Keeps the task's publication in step with the tables that it needs, without holding up their writers."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import psycopg

from tailrace.drivers.postgres.connection import Connected, Connection, quote, sqlstate
from tailrace.model.errors import Problem, Stale, TableError, Transient
from tailrace.model.schema import Table
from tailrace.model.source import Need
from tailrace.sources.postgres.catalog import Catalog
from tailrace.sources.postgres.column_lists import breaks_updates, column_list
from tailrace.sources.postgres.locks import LOCK_NOT_AVAILABLE, TIMED_OUT, impatient, lock_table
from tailrace.sources.postgres.new_partitions import drop_trigger, tables_at_risk, trigger_statements
from tailrace.sources.postgres.readiness import lacks_identity, publication_options
from tailrace.sources.postgres.standby import is_standby

_MOST_TABLES = 100
"""Their writers all wait for the few round trips that a group takes."""
_DEADLOCK = "40P01"
_NO_SUCH_TABLE = "42P01"
_ENTRIES = """
SELECT prrelid::text, prrelid::regclass::text, pg_has_role(pubowner, 'USAGE')
FROM pg_publication p LEFT JOIN pg_publication_rel ON prpubid = p.oid WHERE pubname = %s
"""
_HOLDERS = "SELECT string_agg(DISTINCT pid::text, ', ') FROM pg_locks WHERE granted AND relation = ANY (%s::oid[])"


class Publication:
    def __init__(self, connected: Connected, name: str, catalog: Catalog) -> None:
        self._connected = connected
        self._name = name
        self._catalog = catalog

    def set_identities(self, needs: Sequence[Need], problems: Sequence[Problem]) -> list[Problem]:
        """Runs the statements of the automatic problems, and returns the problems that are left."""
        tables = {str(need.table.name): need.table for need in needs}
        left = []
        for problem in problems:
            if not (problem.automatic and problem.table):
                left.append(problem)
                continue
            lock = partial(lock_table, table=tables[problem.table], mode="ACCESS EXCLUSIVE")
            if failure := self._alter(problem.table, problem.statements, lock):
                left.append(failure)
        return left

    def update(self, needs: Sequence[Need], ready: dict[str, Table]) -> list[Problem]:
        """Publishes the tables that are `ready`, which are given by id, and takes the others out."""
        with self._connected() as connection:
            if is_standby(connection):
                return []
            entries = connection.execute(_ENTRIES, [self._name]).fetchall()
            if not entries:
                connection.execute(f"CREATE PUBLICATION {self._name} WITH ({publication_options(connection)})")
            # Only a superuser gets here with such a table. For others, `check` has refused it.
            if tables_at_risk(connection, self._name, list(ready)):
                connection.execute(" ".join(trigger_statements(self._name)))

        problems = []
        # A DBA's column list would be lost, and the table published whole once its problem is mended.
        listed = {need.table.id for need in needs if column_list(need.table) and not breaks_updates(need.table)}
        for oid, name, ours in entries:
            if oid and ours and oid not in ready and oid not in listed:
                failure = self._alter(name, [f"ALTER PUBLICATION {self._name} DROP TABLE ONLY {name}"])
                if failure:
                    problems.append(replace(failure, warning=True))

        published = {oid for oid, *_ in entries}
        unpublished = [table for table in ready.values() if table.id not in published]
        with self._connected() as connection:
            left = _publish_together(connection, self._name, unpublished)
        for table in left:
            if failure := self._publish(table):
                problems.append(failure)
        return problems

    def drop(self) -> list[str]:
        """Says what was dropped, as `Source.drop` does."""
        dropped = []
        with self._connected() as connection:
            query = "SELECT pg_has_role(pubowner, 'USAGE') FROM pg_publication WHERE pubname = %s"
            for (ours,) in connection.execute(query, [self._name]).fetchall():
                if not ours:
                    # The event trigger has to stay for as long as the tables are published.
                    statements = f"DROP PUBLICATION {self._name}; DROP SCHEMA IF EXISTS {self._name} CASCADE;"
                    return [f"not the publication, whose owner can run: {statements}"]
                connection.execute(f"DROP PUBLICATION {self._name}")
                dropped.append(f"publication {self._name}")
            return [*dropped, *drop_trigger(connection, self._name)]

    def _publish(self, table: Table) -> Problem | None:
        def lock(connection: Connection) -> None:
            # Without the lock, a writer that is already open could go on unpublished.
            lock_table(connection, table, "SHARE ROW EXCLUSIVE")
            if lacks_identity(connection, [table]):
                raise Stale("it has lost its replica identity since it was checked")

        statement = f"ALTER PUBLICATION {self._name} ADD TABLE ONLY {quote(*table.name)}"
        try:
            return self._alter(str(table.name), [statement], lock)
        except Stale:
            return Problem(f"{table.name} changed as it was being published.", table=str(table.name), waiting=True)

    def _alter(
        self, table: str, statements: Sequence[str], lock: Callable[[Connection], None] | None = None
    ) -> Problem | None:
        try:
            with self._connected() as connection, impatient(connection):
                if lock:
                    lock(connection)
                connection.execute("; ".join(statements))
        except (Transient, TableError) as error:
            if sqlstate(error) in (LOCK_NOT_AVAILABLE, TIMED_OUT, _DEADLOCK, _NO_SUCH_TABLE):
                return Problem(f"Waiting for a lock on {table}{self._holders(table)}.", table=table, waiting=True)
            if isinstance(error, Transient):
                raise
            return Problem(f"Cannot prepare {table}. {error.message}", "Its owner can run:", tuple(statements), table)
        return None

    def _holders(self, name: str) -> str:
        named = [table for table in self._catalog.known.values() if str(table.name) == name]
        oids = [oid for table in named for oid in (table.id, *table.parts)]
        with self._connected() as connection:
            pids = connection.execute(_HOLDERS, [oids]).fetchall()[0][0]
        return f", held by an open transaction on the source (process {pids})" if pids else ""


def _publish_together(connection: Connection, publication: str, tables: Sequence[Table]) -> list[Table]:
    """Returns the tables that are left, each of which needs patience or an explanation of its own."""
    left = [table for table in tables if table.parts]
    plain = [table for table in tables if not table.parts]
    for start in range(0, len(plain), _MOST_TABLES):
        left += _publish_by_halves(connection, publication, plain[start : start + _MOST_TABLES])
    return left


def _publish_by_halves(connection: Connection, publication: str, tables: Sequence[Table]) -> list[Table]:
    if len(tables) == 1:
        return list(tables)
    if _publish_all(connection, publication, tables):
        return []
    half = len(tables) // 2
    left = _publish_by_halves(connection, publication, tables[:half])
    return left + _publish_by_halves(connection, publication, tables[half:])


def _publish_all(connection: Connection, publication: str, tables: Sequence[Table]) -> bool:
    listed = ", ".join(f"ONLY {quote(*table.name)}" for table in tables)
    try:
        with impatient(connection):
            # Without the lock, a writer that is already open could go on unpublished. Waiting for one table while
            # holding others could deadlock the application.
            connection.execute(f"LOCK TABLE {listed} IN SHARE ROW EXCLUSIVE MODE NOWAIT")
            if lacks_identity(connection, tables):
                return False
            connection.execute(f"ALTER PUBLICATION {publication} ADD TABLE {listed}")
    except psycopg.Error:
        if connection.broken:
            raise
        return False
    return True
