"""While a backlog is read by SQL, a stream stays open, unread. It keeps the slot ours, and releases the log."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from tailrace.model.errors import TailraceError
from tailrace.model.position import Position
from tailrace.sources.postgres.stream import PostgresStream


class IdleStream:
    def __init__(self, stream: PostgresStream, reopen: Callable[[Position], PostgresStream]) -> None:
        self._reopen = reopen
        self._mover = ThreadPoolExecutor(1, "slot")
        self._opened: Future[PostgresStream] = Future()
        self._opened.set_result(stream)

    @property
    def is_moving(self) -> bool:
        return not self._opened.done()

    @property
    def stream(self) -> PostgresStream:
        """This waits for a move to end, and raises the error that it met."""
        return self._opened.result()

    def move_to(self, after: Position) -> None:
        """Opens the stream again from there, in the background."""
        self.stream.close()
        self._opened = self._mover.submit(self._reopen, after)

    def close(self) -> None:
        self._mover.shutdown()
        with suppress(TailraceError):
            self.stream.close()
