"""One replication connection: gathers messages, and tells the server how far it may release its log."""

import struct
import time

from tailrace.drivers.postgres.connection import Connection, Server, literal, quote, sqlstate, wait_readable
from tailrace.drivers.postgres.copy import end_copy, read_waiting, start_copy
from tailrace.model.batch import Chunk
from tailrace.model.errors import Gap, TableError, TailraceError, Transient, Unreachable
from tailrace.model.position import Position
from tailrace.model.source import CHUNK_BYTES, Stream
from tailrace.sources.postgres.encoding import ask_for_own_bytes
from tailrace.sources.postgres.failover import mark_for_failover
from tailrace.sources.postgres.inbox import Finish, Inbox
from tailrace.sources.postgres.pgoutput import EPOCH, lsn_of
from tailrace.sources.postgres.standby import is_standby
from tailrace.sources.postgres.timeline import current_timeline, require_ancestor

_HEADER = 25  # 'w', two log positions and a time come before each message.
_IDLE_SECONDS = 0.1
_SILENCE_SECONDS = 120
_PAUSE_SECONDS = 0.02


class PostgresStream(Stream):
    def __init__(self, server: Server, slot: str, after: Position, finish: Finish) -> None:
        self._server = server
        self._heard = time.monotonic()
        self._witness: Connection | None = None
        """A standby can move to another timeline under an open stream, which would not say so."""
        self._connection = server.connect(replication=True)
        options = f"proto_version '1', publication_names {literal(quote(slot))}"
        try:
            with server.errors():
                self.sender = self._connection.info.backend_pid
                timeline = current_timeline(self._connection)
                require_ancestor(self._connection, timeline, after)
                mark_for_failover(self._connection, slot)
                if is_standby(self._connection):
                    self._witness = server.connect(replication=True)
                self._inbox = Inbox(_HEADER, ask_for_own_bytes(self._connection, server), after, timeline, finish)
                command = f"START_REPLICATION SLOT {quote(slot)} LOGICAL {after.mark} ({options})"
                self._pgconn = start_copy(self._connection, command)
        except BaseException:
            self.close()
            raise

    @property
    def position(self) -> Position:
        return self._inbox.position

    def read(self, linger: float) -> Chunk:
        try:
            with self._server.errors():
                if not self._gather(linger):
                    return Chunk()
                if self._witness and current_timeline(self._witness) != self.position.resume:
                    raise Transient("The source has moved to another timeline.")
        except TableError as error:
            if sqlstate(error) == "42704":
                raise Gap(
                    f"The log cannot be read past a time when the publication was gone. {error.message}"
                ) from error
            raise TailraceError(error.message, error.fix) from error
        return self._inbox.take()

    def _gather(self, linger: float) -> bool:
        pgconn = self._pgconn
        buffer = self._inbox.buffer
        start = len(buffer)
        # These are called for every message.
        take = pgconn.get_copy_data
        note = self._inbox.ends.append
        deadline = None
        while True:
            before = len(buffer)
            size, message = take(1)
            # Reading while libpq still has messages from the last chunk would let its buffer grow without end.
            if size == 0:
                read_waiting(pgconn)
                size, message = take(1)
            while size > 0:
                buffer += message
                note(end := len(buffer))
                if end >= CHUNK_BYTES:
                    break
                size, message = take(1)
            if size < 0:
                end_copy(pgconn)
                raise Transient("The source ended the stream; it is probably shutting down.")
            now = time.monotonic()
            if len(buffer) > start:
                self._heard = now
                deadline = deadline or now + linger
                if now >= deadline or len(buffer) >= CHUNK_BYTES:
                    return True
                if len(buffer) == before or not wait_readable(pgconn, 0):
                    # Once our window is full, the server's one write per message no longer costs a packet each.
                    time.sleep(min(_PAUSE_SECONDS, deadline - now))
                    if not wait_readable(pgconn, 0):
                        return True
            elif wait_readable(pgconn, _IDLE_SECONDS):
                self._heard = now
            elif now - self._heard > _SILENCE_SECONDS:
                raise Unreachable(f"The source has not answered for {_SILENCE_SECONDS} s.")
            else:
                return False

    def release(self, position: Position | None) -> None:
        with self._server.errors():
            if position:
                self._report(lsn_of(position.mark), False)
            # A source that shuts down waits until we confirm its whole log, unless our last word confirms nothing.
            self._report(0, time.monotonic() - self._heard > 1)

    def _report(self, flushed: int, ask_reply: bool) -> None:
        now = time.time_ns() // 1000 - EPOCH
        self._pgconn.put_copy_data(struct.pack(">cqqqq?", b"r", self._inbox.received, flushed, flushed, now, ask_reply))
        self._pgconn.flush()

    def close(self) -> None:
        self._connection.close()
        if self._witness:
            self._witness.close()
