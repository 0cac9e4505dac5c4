"""Streams from an Always On secondary. The catalog, positions and loads still come from the primary.

A secondary is the primary as it was a moment ago, change tables included, so it can only make the stream late.
"""

import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from datetime import datetime

from tailrace.drivers.sqlserver import Server
from tailrace.model.connector import Endpoint
from tailrace.model.errors import Problem, TableError, TailraceError, Transient
from tailrace.model.position import Position
from tailrace.model.source import Need, Stream
from tailrace.sources.shared.change_tables.contract import Tracked
from tailrace.sources.shared.change_tables.stream import ChangeTableStream
from tailrace.sources.sqlserver.source import SqlServerSource

PATIENCE_SECONDS = 30
_BEHIND = "The source's secondary is behind the task's position."
_BEHIND_FIX = "See that its availability database is synchronizing, or remove `secondary`."


class SourceWithSecondary(SqlServerSource):
    def check(self, needs: Sequence[Need]) -> list[Problem]:
        """A secondary that is down does not keep tables from being prepared. The stream reports it, and tries again."""
        problems = super().check(needs)
        with closing(_Secondary(self._endpoint, self)) as secondary:
            try:
                secondary.require_same_database()
            except TailraceError as error:
                problems.append(Problem(error.message, error.fix, warning=isinstance(error, Transient)))
        return problems

    def changes(self, after: Position) -> Stream:
        # Only the primary can tell a log that is lost from one that has yet to arrive.
        super().changes(after).close()
        with ExitStack() as failing:
            secondary = failing.enter_context(closing(_Secondary(self._endpoint, self)))
            secondary.require_same_database()
            secondary.wait_for(bytes.fromhex(after.mark))
            stream = _SecondaryStream(secondary, after)
            failing.pop_all()
        return stream


class _Secondary(SqlServerSource):
    """One stream uses it, and so it has one connection at a time."""

    def __init__(self, endpoint: Endpoint, primary: SqlServerSource) -> None:
        super().__init__(endpoint)
        self._primary = primary
        self._reached = b""
        self.joining = primary.joining
        server = Server(endpoint.url, "source's secondary")
        self.server = server
        host, _, port = endpoint.options.secondary.partition(":")
        server.address.host = host
        if port:
            server.address.port = int(port)
        # If the driver connected again by itself, a listener could lead it to a replica that is further behind.
        server.address.options |= {"applicationintent": "ReadOnly", "connectretrycount": "0"}

    def require_same_database(self) -> None:
        if self.identity() != self._primary.identity():
            message = "`secondary` leads to another database than the source's URL."
            raise TailraceError(message, "Name a replica in the same availability group.")

    def wait_for(self, lsn: bytes) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not self._has_reached(lsn):
            if time.monotonic() > deadline:
                raise Transient(_BEHIND, _BEHIND_FIX)
            self._primary.server.pause(0.1)

    def _has_reached(self, lsn: bytes) -> bool:
        try:
            return (self.captured() or b"") >= lsn
        except TableError:
            # CDC has only just been turned on, and its tables have yet to arrive.
            return False

    def captured(self) -> bytes | None:
        """A secondary's row of sys.databases is its own, so it is not asked whether CDC is on."""
        top: bytes | None = self.server.value("SELECT MAX(start_lsn) FROM cdc.lsn_time_mapping")
        if (top or b"") < self._reached:
            raise Transient(_BEHIND, _BEHIND_FIX)
        self._reached = top or b""
        return top

    def wanted(self) -> list[tuple[Tracked, frozenset[str]]]:
        return self._primary.wanted()

    def now(self) -> datetime:
        """Commits are dated in the primary's time zone."""
        return self._primary.now()

    def released(self, lsn: bytes) -> None:
        self._primary.released(lsn)


class _SecondaryStream(ChangeTableStream):
    def close(self) -> None:
        super().close()
        self._log.server.close()
