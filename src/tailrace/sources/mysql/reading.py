"""The rows for a step of a mend. It locks no table, and waits only for commits that are already in the binlog."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace

from tailrace.drivers.mysql.connection import Connection, Server
from tailrace.drivers.mysql.rows import RowReader
from tailrace.model.batch import Rows
from tailrace.model.errors import Stopped, Transient
from tailrace.model.position import Position
from tailrace.model.schema import Table
from tailrace.sources.mysql.binlog import Binlog
from tailrace.sources.mysql.gtids import read_gtids
from tailrace.sources.mysql.place import Place, number_in_file
from tailrace.sources.mysql.read_view import BEGIN, NOT_YET_VISIBLE, SETTLE_SECONDS, ReadView, snapshot_end

_VISIBLE_SECONDS = 10


class MySQLReading(ReadView):
    """MySQL must have GTIDs, as nothing else tells whether a logged commit shows yet."""

    def __init__(
        self, server: Server, reader: RowReader, after: Position, wanted: Callable[[], bool], connections: int
    ) -> None:
        self._after = after
        self._wanted = wanted
        super().__init__(server, reader, connections)

    def _begin(self, control: Connection, binlog: Binlog) -> Place:
        begin = self._begin_on_mariadb if control.engine == "mariadb" else self._begin_on_mysql
        deadline = time.monotonic() + _VISIBLE_SECONDS
        while not begin(binlog):
            if not self._wanted():
                raise Stopped
            if time.monotonic() > deadline:
                raise Transient(NOT_YET_VISIBLE)
            time.sleep(0.01)
        # These begin later than the first, so they have all that it has.
        for connection in self._connections[1:]:
            connection.run(BEGIN)
        self._note_time(control)
        return _past_all_visible(binlog)

    def _begin_on_mariadb(self, binlog: Binlog) -> bool:
        connection = self._connections[0]
        if binlog.connection.run("XA RECOVER"):
            # An XA COMMIT counts as a part of the snapshot a moment before its rows show.
            time.sleep(SETTLE_SECONDS)
        file, offset, *_ = binlog.status()
        connection.run(BEGIN)
        end = snapshot_end(connection)
        if number_in_file(*end) >= number_in_file(file, offset):
            return True
        # This reads the file from its start, so it is asked only when some commit is still on its way.
        ((gtids,),) = binlog.connection.run("SELECT BINLOG_GTID_POS(%s, %s)", end)
        return gtids is not None and self._has_all_delivered("mariadb", gtids)

    def _begin_on_mysql(self, binlog: Binlog) -> bool:
        """A transaction counts as committed only after it shows."""
        connection = self._connections[0]
        committed = binlog.committed() or ""
        connection.run(BEGIN)
        return self._has_all_delivered("mysql", committed)

    def _has_all_delivered(self, engine: str, visible: str) -> bool:
        gtids = read_gtids(engine, visible)
        resumed = Place.of(self._after).gtids if self._after.resume else None
        return gtids.count >= int(self._after.mark or 0) and gtids.covers(resumed or "")

    def _read(self, table: Table, names: Sequence[str], condition: str) -> Iterator[Rows]:
        yield from super()._read(table, names, condition)
        if table.inexact:
            # A table without transactions shows whatever was written up to the moment at which it was read.
            with closing(self._server.connect()) as control, self._server.errors():
                self.position = _past_all_visible(Binlog(self._server, control)).position()


def _past_all_visible(binlog: Binlog) -> Place:
    """On MySQL, a transaction shows a moment before it counts as committed."""
    committing = binlog.committing()
    head = binlog.head()
    if not committing:
        return head
    return replace(head, gtids=str(read_gtids(binlog.engine, f"{head.gtids},{committing}")))
