"""Reads the binlog for one task, and holds the lock that tells a standby so."""

import struct
import time
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, closing

import pyarrow as pa

from tailrace.drivers.mysql.connection import Connection, Server
from tailrace.drivers.mysql.text import Charsets
from tailrace.model.batch import Chunk
from tailrace.model.errors import TailraceError, Transient
from tailrace.model.position import Position
from tailrace.model.row_values import describe_error
from tailrace.model.schema import Column, TableName
from tailrace.model.source import CHUNK_BYTES, Stream
from tailrace.sources.mysql.binlog import Binlog
from tailrace.sources.mysql.catalog import Catalog
from tailrace.sources.mysql.databases import Databases
from tailrace.sources.mysql.ddl.history import DdlHistory
from tailrace.sources.mysql.decoder import Decoder
from tailrace.sources.mysql.dump import Dump
from tailrace.sources.mysql.events import Event
from tailrace.sources.mysql.merge_tables import read_merge_columns
from tailrace.sources.mysql.place import Place
from tailrace.sources.mysql.transactions import Transactions

_READ_BYTES = CHUNK_BYTES // 2  # As text, with old and new rows, it is about twice as much.
_CHECK_SECONDS = 5
_LOCK_SECONDS = 120
"""A reader that has been silent for so long loses the lock to a standby."""


def dump_lock(lock: str, holder: int) -> str:
    """The lock by which the connection that sends the log can be found, given the one that holds the task's."""
    return f"{lock}_{holder}"


class MySQLStream(Stream):
    def __init__(
        self,
        server: Server,
        databases: Databases,
        lock: str,
        after: Position,
        charsets: Charsets,
        history: DdlHistory,
        read_catalog: Callable[[], Catalog],
        wanted: Callable[[], Collection[TableName] | None],
    ) -> None:
        self._server = server
        self._lock = lock
        self._wanted = wanted
        start = Place.of(after)
        self._after = int(after.mark)
        self._history = history
        self._read_catalog = read_catalog
        self._catalog_at = 0
        self._events: Iterator[Event] | None = None
        self._checked_at = time.monotonic()
        with ExitStack() as stack, server.errors():
            self._control = control = stack.enter_context(closing(self._take_lock()))
            binlog = Binlog(server, control)
            binlog.require(start, thoroughly=True)
            decoder = Decoder(
                databases,
                control.engine,
                binlog.collations(),
                charsets,
                history.reader,
                self._catalog,
                self._merge_columns,
            )
            self._decoder = decoder
            self._transactions = Transactions(
                start, binlog.server_id, decoder.describe, decoder.notice, decoder.describe_merge
            )
            thread: int = control.thread_id()  # type: ignore[no-untyped-call]
            self._dump = Dump(server, start.file, start.offset, start.gtids, dump_lock(lock, thread))
            stack.pop_all()

    def _catalog(self) -> Catalog:
        catalog = self._read_catalog()
        with self._server.errors():
            self._catalog_at = Binlog(self._server, self._control).head_number()
        return catalog

    def _merge_columns(self, name: TableName) -> Sequence[Column] | None:
        with self._server.errors():
            return read_merge_columns(self._control, name)

    def _take_lock(self) -> Connection:
        with ExitStack() as stack:
            connection = stack.enter_context(closing(self._server.connect_holder()))
            connection.run(f"SET SESSION wait_timeout = {_LOCK_SECONDS}")
            if not connection.run("SELECT GET_LOCK(%s, 1)", [self._lock])[0][0]:
                raise Transient("Another copy of the task is reading the source's binlog.", "Stop that copy.")
            stack.pop_all()
        return connection

    def read(self, linger: float) -> Chunk:
        transactions = self._transactions
        try:
            events = self._events or self._dump.gather(linger, _READ_BYTES)
            self._events = events if transactions.follow(events, _READ_BYTES) else None
            ended, position = transactions.take(_READ_BYTES)
            fresh = [transaction for transaction in ended if transaction.number > self._after]
            self._history.note(self._after, fresh, position, self._catalog_at)
            return Chunk(self._decoder.batches(fresh, self._wanted()) if fresh else [], position)
        except (LookupError, ValueError, StopIteration, struct.error, zlib.error, pa.ArrowException, OSError) as error:
            cause = describe_error(error)
            message = f"The source's binlog cannot be understood at or shortly before {transactions.place} ({cause})."
            fix = "Upgrade Tailrace, or pass over it with `tailrace run TASK --from now` and `reload TASK --all`."
            raise TailraceError(message, fix) from error

    def release(self, position: Position | None) -> None:
        """The server keeps its log by age, so this only keeps the lock and looks for a reset."""
        if position:
            self._history.release(int(position.mark))
        silence = time.monotonic() - self._checked_at
        if silence >= _CHECK_SECONDS:
            with self._server.errors():
                if silence > _LOCK_SECONDS - _CHECK_SECONDS:
                    self._control.close()
                    self._control = self._take_lock()
                Binlog(self._server, self._control).require(self._transactions.place, thoroughly=False)
            self._checked_at = time.monotonic()

    def close(self) -> None:
        self._dump.close()
        self._control.close()
