"""A stream that reads its backlog by SQL, and then hands over to a WAL sender.

A sender starts from the slot's restart point, which lags behind by the whole backlog until the slot is fast-forwarded.
So reading by SQL goes on until the targets have committed the backlog and that has been done.
"""

import logging
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from queue import Empty, Full, Queue

import psycopg

from tailrace.drivers.postgres.connection import Server
from tailrace.drivers.postgres.copy import ROW_HEADER
from tailrace.model.batch import Chunk
from tailrace.model.errors import TailraceError, Transient
from tailrace.model.position import Position
from tailrace.model.source import Stream
from tailrace.sources.postgres.backlog_steps import Messages, StepEnd, read_steps
from tailrace.sources.postgres.encoding import ask_for_own_bytes
from tailrace.sources.postgres.idle_stream import IdleStream
from tailrace.sources.postgres.inbox import Finish, Inbox
from tailrace.sources.postgres.pgoutput import lsn_of
from tailrace.sources.postgres.stream import PostgresStream

log = logging.getLogger(__name__)

_ROUND_BYTES = 512 << 20
"""The slot is fast-forwarded whenever so much has been released, because only then can the server remove that log."""
_PIECES_AHEAD = 12
_WAIT_SECONDS = 0.1
_PATIENCE_SECONDS = 4
"""Having caught up, it waits no longer than this for the targets to commit."""
_STALL_SECONDS = 60
"""An open statement holds back VACUUM on the source, so it does not wait longer for a full spool."""


class BacklogStream(Stream):
    """`reopen` fast-forwards the slot, makes sure that it has not moved past that position, and gives a new stream."""

    def __init__(
        self,
        server: Server,
        slot: str,
        stream: PostgresStream,
        reopen: Callable[[Position], PostgresStream],
        finish: Finish,
        first_step: int,
    ) -> None:
        self.reading = True
        """It has yet to hand over."""
        self._server = server
        self._idle = IdleStream(stream, reopen)
        self._is_between_steps = True
        self._backlog_end: Position | None = None
        self._caught_up_at = 0.0
        self._taken_at: float | None = None
        self._queue: Queue[Messages | StepEnd | Exception | None] = Queue(_PIECES_AHEAD)
        self._ending = threading.Event()
        self._connection = server.connect()
        with ExitStack() as on_failure, server.errors():
            on_failure.callback(self._connection.close)
            read_name = ask_for_own_bytes(self._connection, server)
            on_failure.pop_all()
        self._inbox = Inbox(ROW_HEADER, read_name, stream.position, stream.position.resume, finish)
        steps = read_steps(self._connection, slot, stream.sender, self._inbox.received, first_step, self._ending)
        self._reader = threading.Thread(target=self._read_ahead, args=[steps], name="backlog", daemon=True)

    def _read_ahead(self, steps: Iterator[Messages | StepEnd]) -> None:
        """The server decodes a step while we decode the last."""
        try:
            with self._server.errors():
                for item in steps:
                    self._put(item)
                    if self._ending.is_set():
                        return
            self._put(None)
        except Exception as error:
            self._put(error)

    def _put(self, item: Messages | StepEnd | Exception | None) -> None:
        while not self._ending.is_set():
            with suppress(Full):
                return self._queue.put(item, timeout=_WAIT_SECONDS)

    def read(self, linger: float) -> Chunk:
        if self.reading and self._is_between_steps and self._is_time_to_hand_over():
            self._hand_over(None)
        if not self.reading:
            return self._idle.stream.read(linger)
        if self._taken_at is None:
            self._taken_at = time.monotonic()
            self._reader.start()
        try:
            item = self._queue.get(timeout=_WAIT_SECONDS)
        except Empty:
            return Chunk()
        self._taken_at = time.monotonic()
        if isinstance(item, Messages):
            return self._decode(item)
        if isinstance(item, StepEnd):
            return self._end_step(item)
        self._hand_over(item)
        return Chunk()

    def _decode(self, messages: Messages) -> Chunk:
        inbox = self._inbox
        self._is_between_steps = False
        held = len(inbox.buffer)
        inbox.buffer += messages.data
        inbox.ends += (end + held for end in messages.ends) if held else messages.ends
        return inbox.take()

    def _end_step(self, end: StepEnd) -> Chunk:
        inbox = self._inbox
        self._is_between_steps = True
        inbox.received = max(inbox.received, end.reached)
        if end.has_caught_up and not self._backlog_end:
            self._backlog_end = inbox.position
            self._caught_up_at = time.monotonic()
        return Chunk(position=inbox.position)

    def _is_time_to_hand_over(self) -> bool:
        if not self._backlog_end or self._idle.is_moving:
            return False
        is_forwarded = self._idle.stream.position >= self._backlog_end
        return is_forwarded or time.monotonic() - self._caught_up_at > _PATIENCE_SECONDS

    def _hand_over(self, error: Exception | None) -> None:
        """In the middle of a step, the stream would send again the part of a transaction that has been read."""
        if isinstance(error, TailraceError) and self._is_between_steps:
            # Whatever is wrong with the log itself, the stream will meet and report.
            log.info("The backlog cannot be read by SQL, so it is streamed. %s", error)
        elif error:
            raise error
        self._end_reading()
        if self._inbox.position > self._idle.stream.position:
            self._idle.move_to(self._inbox.position)

    def _end_reading(self) -> None:
        self.reading = False
        self._ending.set()
        if self._reader.is_alive():
            with suppress(psycopg.Error):
                self._connection.cancel_safe(timeout=1)
            with suppress(psycopg.Error, OSError), socket.socket(fileno=os.dup(self._connection.fileno())) as link:
                link.shutdown(socket.SHUT_RDWR)
            self._reader.join()
        self._connection.close()

    def release(self, position: Position | None) -> None:
        if not self._idle.is_moving:
            self._idle.stream.release(position)
            if self.reading and position and self._is_worth_forwarding(position):
                self._idle.move_to(position)
        if self.reading and self._taken_at and time.monotonic() - self._taken_at > _STALL_SECONDS:
            self._hand_over(Transient(f"Reading the backlog has stood still for {_STALL_SECONDS} s."))

    def _is_worth_forwarding(self, released: Position) -> bool:
        forwarded = self._idle.stream.position
        if self._backlog_end and forwarded < self._backlog_end <= released:
            return True
        return lsn_of(released.mark) - lsn_of(forwarded.mark) > _ROUND_BYTES

    def close(self) -> None:
        self._end_reading()
        self._idle.close()
