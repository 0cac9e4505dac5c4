"""Keeps writers out of some tables for the moment that a snapshot takes to open.

One LOCK TABLES holds its first tables while it waits for the next. If the writer that it waits for then turns to one
of those, the server sees a deadlock and fails the writer. So tables are locked by separate connections, between which
the server sees no such ring, and our wait simply times out.
"""

import time
from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing, contextmanager

from tailrace.drivers.mysql.connection import Connection, Server, error_code, quote
from tailrace.drivers.mysql.types import among
from tailrace.model.errors import TailraceError, Transient
from tailrace.model.schema import TableName

_MAX_CONNECTIONS = 32
_LOCK_SECONDS = 1  # MySQL takes no less, and the application queues behind us meanwhile.
_DENIED = (1044, 1142)
_LOCK_TIMEOUT = 1205
_GONE = 1146
_WAITING = "Waiting for an open transaction on the source to end, so that a snapshot can be taken."
_LAST_WRITTEN = "SELECT table_name, update_time FROM information_schema.tables WHERE table_schema = %s AND {}"


def impatient_select(connection: Connection) -> str:
    """Starts a query that waits as little as it can for a table that is locked."""
    if connection.engine == "mariadb":
        return "SET STATEMENT lock_wait_timeout = 0 FOR SELECT"
    return f"SELECT /*+ SET_VAR(lock_wait_timeout = {_LOCK_SECONDS}) */"


class TableLocks:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._first: list[TableName] = []
        """Tables that were waited for in vain, the latest first. Their writers probably go on to the other tables."""

    @contextmanager
    def held(self, control: Connection, tables: Collection[TableName]) -> Iterator[None]:
        ordered = self._busiest_first(control, tables)
        groups = [[table] for table in ordered[: _MAX_CONNECTIONS - 1]]
        if quietest := ordered[_MAX_CONNECTIONS - 1 :]:
            groups.append(quietest)
        with ExitStack() as stack:
            connections = [stack.enter_context(closing(self._server.connect())) for _ in groups]
            for connection in connections:
                connection.run(f"SET SESSION lock_wait_timeout = {_LOCK_SECONDS}")
            deadline = time.monotonic() + _LOCK_SECONDS + len(groups) * _round_trip(control)
            for connection, group in zip(connections, groups, strict=True):
                if time.monotonic() > deadline:
                    raise Transient(_WAITING)
                self._lock(connection, group)
            yield
            for connection in connections:
                # This fails if the connection, and so its lock, was lost meanwhile.
                connection.run("UNLOCK TABLES")

    def _busiest_first(self, control: Connection, tables: Collection[TableName]) -> list[TableName]:
        if control.engine == "mysql":
            control.run("SET SESSION information_schema_stats_expiry = 0")
        written: dict[TableName, str] = {}
        for schema in {table.schema for table in tables}:
            query = _LAST_WRITTEN.format(among([table.name for table in tables if table.schema == schema]))
            written |= {TableName(schema, name): str(when or "") for name, when in control.run(query, [schema])}
        recent = sorted(sorted(tables), key=lambda table: written.get(table, ""), reverse=True)
        return [table for table in dict.fromkeys([*self._first, *recent]) if table in tables]

    def _lock(self, connection: Connection, tables: list[TableName]) -> None:
        statement = "LOCK TABLES " + ", ".join(f"{quote(*table)} READ" for table in tables)
        if len(tables) > 1 and connection.engine == "mariadb":
            statement += " NOWAIT"
        try:
            with self._server.errors():
                connection.run(statement)
        except TailraceError as error:
            if error_code(error) in _DENIED:
                message = f"Cannot lock the tables for the moment that a snapshot takes. {error}"
                fix = f"Run: GRANT LOCK TABLES ON {quote(tables[0].schema)}.* TO this user."
                raise TailraceError(message, fix) from error
            if error_code(error) == _LOCK_TIMEOUT and len(tables) == 1:
                self._first = list(dict.fromkeys([*tables, *self._first]))
            if error_code(error) in (_LOCK_TIMEOUT, _GONE):
                raise Transient(_WAITING) from error
            raise


def _round_trip(connection: Connection) -> float:
    started = time.monotonic()
    connection.run("DO 0")
    return time.monotonic() - started
