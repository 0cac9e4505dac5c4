"""What the threads of one table's load share: whether to go on, how fast, and how far they have come."""

import threading
from collections.abc import Callable, Iterator, Sequence

from tailrace.engine.load.order import LoadResources
from tailrace.engine.tuning.metered import Piece
from tailrace.model.batch import Packed, Rows
from tailrace.model.errors import Side, Stopped, arising_at


class Pace:
    def __init__(self, resources: LoadResources, cancelled: threading.Event, rows_read: int) -> None:
        self.rows_read = rows_read
        self.has_read = False
        self.failed = threading.Event()
        """One thread has failed, so the others stop."""
        self._resources = resources
        self._cancelled = cancelled
        self._lock = threading.Lock()

    def require_wanted(self) -> None:
        if self._cancelled.is_set() or self.failed.is_set():
            raise Stopped

    def note(self, rows: Rows | Packed) -> None:
        """Counts a piece that was read. It may wait or raise."""
        self.require_wanted()
        with self._lock:
            self.rows_read += len(rows)
            self.has_read = True
        self._resources.parallelism.copied(rows.nbytes)
        self._resources.context.throttle.spend(rows.nbytes, self.require_wanted)

    def read(self, parts: Sequence[Callable[[], Iterator[Piece]]]) -> Iterator[Piece]:
        with arising_at(Side.SOURCE):
            for part in parts:
                for piece in filter(len, part()):
                    self.note(piece)
                    yield piece
