"""Lends the source's rows to the loads that start together, and lets go of them as soon as nobody reads."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import monotonic, time_ns

from tailrace.engine.context import Context
from tailrace.model.errors import Side, TailraceError, arising_at
from tailrace.model.failpoints import failpoint
from tailrace.model.position import Position
from tailrace.model.source import Snapshot

READING_SECONDS = 240
"""No more reading is begun under an older one, so that none lives to be ten minutes old."""
_SHARED_SECONDS = 5
"""Loads that ask within this time get the same reading."""


@dataclass(frozen=True, eq=False)
class Reading:
    """The source's rows, with every transaction through `after`, and none beyond `through`."""

    snapshot: Snapshot
    after: str
    time: int
    """When it was taken, in microseconds since 1970."""
    log_start: Position | None = None
    """The spool has the log from here, which is no later than `after`. An exact snapshot does not need that."""
    cost_seconds: float = 0
    """How long it took to get."""
    opened_at: float = field(default_factory=monotonic)

    @property
    def through(self) -> str:
        return self.snapshot.position.mark

    @property
    def age(self) -> float:
        return monotonic() - self.opened_at


class Readings:
    """It gives either exact snapshots, which may wait for open transactions, or readings that do not."""

    def __init__(self, context: Context, exact: bool, is_wanted: Callable[[], bool]) -> None:
        self._context = context
        self._exact = exact
        self._is_wanted = is_wanted
        self._shared: Reading | None = None
        self._borrowers: Counter[Reading] = Counter()
        self._returned_at = 0.0
        self._failure: TailraceError | None = None
        self._lock = threading.Lock()
        self._lending = threading.Lock()
        """Only this one is held while the source is asked, so that older readings can be given back meanwhile."""

    @contextmanager
    def lend(self, after: str = "", pin: object = None) -> Iterator[Reading]:
        """The reading has every transaction through `after`. The spool keeps the log from `log_start` for `pin`."""
        with self._lending:
            reading = self._borrow_shared(after, pin) or self._borrow_new(pin)
        try:
            yield reading
        finally:
            self.give_back(reading)

    @property
    def open_count(self) -> int:
        return len(self._borrowers)

    def borrow_again(self, reading: Reading) -> None:
        """Keeps a reading that is lent open, until `give_back`."""
        with self._lock:
            self._borrowers[reading] += 1

    def give_back(self, reading: Reading) -> None:
        with self._lock:
            self._borrowers[reading] -= 1
            self._returned_at = monotonic()
            self._close_if_unused(reading)

    def tidy(self) -> None:
        """Is called every second or so."""
        with self._lock:
            if self._shared and self._is_spent(self._shared):
                self._stop_sharing()

    def close(self) -> None:
        with self._lock:
            self._stop_sharing()

    def _borrow_shared(self, after: str, pin: object) -> Reading | None:
        with self._lock:
            if self._shared and (self._shared.after < after or self._is_spent(self._shared)):
                self._stop_sharing()
            if self._shared:
                self._add_borrower(self._shared, pin)
            return self._shared

    def _borrow_new(self, pin: object) -> Reading:
        reading = self._open()
        with self._lock:
            self._shared = reading
            self._add_borrower(reading, pin)
        return reading

    def _add_borrower(self, reading: Reading, pin: object) -> None:
        self._borrowers[reading] += 1
        if pin is not None:
            self._context.spool.pin(pin, reading.log_start)

    def _is_spent(self, reading: Reading) -> bool:
        if not self._exact:
            return reading.age > _SHARED_SECONDS
        # Another exact snapshot may have to wait, so this one serves for as long as it is in demand.
        is_idle = not self._borrowers[reading] and monotonic() - self._returned_at > _SHARED_SECONDS
        return is_idle or reading.age > READING_SECONDS

    def _stop_sharing(self) -> None:
        reading = self._shared
        self._shared = None
        self._context.spool.leave(self)
        if reading:
            self._close_if_unused(reading)

    def _close_if_unused(self, reading: Reading) -> None:
        if reading is not self._shared and not self._borrowers[reading]:
            del self._borrowers[reading]
            reading.snapshot.close()

    def _open(self) -> Reading:
        # A source that is down is asked once, and not once for every table.
        if self._failure:
            raise self._failure
        try:
            with arising_at(Side.SOURCE):
                reading = self._open_exact() if self._exact else self._open_inexact()
        except TailraceError as error:
            self._failure = error
            self._context.spool.leave(self)
            raise
        failpoint("load.snapshot")
        return reading

    def _open_exact(self) -> Reading:
        taken_at = time_ns() // 1000
        snapshot = self._context.source.snapshot_while(self._is_wanted)
        return Reading(snapshot, snapshot.position.mark, snapshot.time or taken_at)

    def _open_inexact(self) -> Reading:
        source = self._context.source
        log_start = self._context.spool.pin(self)
        taken_at = time_ns() // 1000
        began = monotonic()
        after = source.head()
        snapshot = source.reading_for_load(after, self._is_wanted)
        return Reading(snapshot, after.mark, snapshot.time or taken_at, log_start, monotonic() - began)
