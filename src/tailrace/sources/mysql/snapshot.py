"""An exact snapshot without a global lock: a few connections that see the same rows."""

import time
from collections.abc import Collection
from dataclasses import replace

from tailrace.drivers.mysql.connection import Connection, Server
from tailrace.drivers.mysql.rows import RowReader
from tailrace.model.errors import Transient
from tailrace.model.schema import TableName
from tailrace.sources.mysql.binlog import Binlog
from tailrace.sources.mysql.gtids import read_gtids
from tailrace.sources.mysql.locks import TableLocks
from tailrace.sources.mysql.place import Place
from tailrace.sources.mysql.read_view import BEGIN, NOT_YET_VISIBLE, SETTLE_SECONDS, ReadView, snapshot_end

_CONNECTIONS = 3
_QUIET_SECONDS = 1
"""How long to look for a moment between commits before locking tables."""
_VISIBLE_SECONDS = 10


class MySQLSnapshot(ReadView):
    def __init__(
        self,
        server: Server,
        reader: RowReader,
        locks: TableLocks,
        tables: Collection[TableName] | None,
        connections: int = _CONNECTIONS,
    ) -> None:
        """`tables` are locked if there is no other way to a position. With None, the position means nothing."""
        self._locks = locks
        self._tables = tables
        super().__init__(server, reader, connections)

    def _begin(self, control: Connection, binlog: Binlog) -> Place:
        if self._tables is None:
            self._connections[0].run(BEGIN)
            return binlog.head()
        begin = self._at_log_position if control.engine == "mariadb" else self._between_commits
        return begin(control, binlog) or self._under_lock(control, binlog, self._tables)

    def _at_log_position(self, control: Connection, binlog: Binlog) -> Place | None:
        """MariaDB says where in the log each snapshot lies, but an XA COMMIT is logged before it shows."""
        logged = binlog.committed() or ""
        began = time.monotonic()
        while time.monotonic() < began + _VISIBLE_SECONDS:
            prepared = control.run("XA RECOVER")
            self._note_time(control)
            for connection in self._connections:
                connection.run(BEGIN)
            ends = [snapshot_end(connection) for connection in self._connections]
            settled = control.run("XA RECOVER") == prepared
            if prepared and settled:
                time.sleep(SETTLE_SECONDS)
                settled = control.run("XA RECOVER") == prepared
            if not settled and time.monotonic() > began + _QUIET_SECONDS:
                return None
            ((gtids,),) = control.run("SELECT BINLOG_GTID_POS(%s, %s)", ends[0])
            # The stream may already have read a commit that still waits, such as for a semi-synchronous replica.
            if settled and gtids is not None and read_gtids("mariadb", gtids).covers(logged):
                self._keep(ends.count(ends[0]))
                return binlog.place(*ends[0], gtids)
            time.sleep(0.01)
        raise Transient(NOT_YET_VISIBLE)

    def _between_commits(self, control: Connection, binlog: Binlog) -> Place | None:
        """A MySQL transaction owns its GTID from before it is logged until after it shows and counts as committed."""
        deadline = time.monotonic() + _QUIET_SECONDS
        while time.monotonic() < deadline:
            self._note_time(control)
            before = binlog.committed()
            if before is None:
                break
            alike = 0
            for connection in self._connections:
                connection.run(BEGIN)
                if binlog.committing() or binlog.committed() != before:
                    break
                alike += 1
            if alike:
                self._keep(alike)
                return replace(binlog.head(), gtids=before)
            time.sleep(0.002)
        return None

    def _under_lock(self, control: Connection, binlog: Binlog, tables: Collection[TableName]) -> Place:
        self._locked = tables
        with self._locks.held(control, tables):
            self._note_time(control)
            for connection in self._connections:
                connection.run(BEGIN)
            file, offset, *_ = binlog.status()
            gtids = binlog.committed()
        return binlog.place(file, offset, gtids)
