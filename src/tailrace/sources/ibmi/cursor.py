"""A stream's place in one journal: the entries that it has fetched, and those of the transactions still open."""

from collections import deque
from datetime import datetime

from tailrace.sources.ibmi.journal import Entry, Journal, Point, Wanted

HELD_BYTES = 32 << 20
"""Of open transactions, per journal. Beyond it a transaction is forgotten, and read again when it commits."""
ENTRY_OVERHEAD = 400
"""An entry counts as so many bytes besides its data."""


class Cursor:
    def __init__(self, journal: Journal, point: Point) -> None:
        self.journal = journal
        self.wanted = Wanted()
        self.receiver = journal.receiver(point.receiver, point.attached_at)
        self._delivered = self.receiver
        self.sequence = point.sequence
        self.clock = point.clock
        self.queue: deque[Entry] = deque()
        self.complete = datetime.min
        """All entries stamped up to here have been fetched."""
        self.due_at = 0.0
        self.open: dict[int, list[Entry]] = {}
        self.held = 0
        self.before: dict[tuple[str, str, int], Entry] = {}
        self._fetched = point.sequence
        self._last = point.sequence

    @property
    def point(self) -> Point:
        return Point(self._delivered.name, self._delivered.attached_at, self.sequence, self.clock)

    def want(self, wanted: Wanted) -> None:
        """What was fetched for other files is fetched again."""
        self.wanted = wanted
        self.receiver = self._delivered
        self._fetched = self.sequence
        self._last = self.sequence
        self.open = {}
        self.held = 0
        self.complete = datetime.min
        self.due_at = 0
        self.queue.clear()

    def fetch(self) -> bool:
        """Returns whether there was nothing left."""
        journal = self.journal
        if self._fetched >= self._last:
            # In this order: only a receiver that was detached before it was read has been read to its end.
            detached = journal.attached().name != self.receiver.name
            self._last = journal.last(self.receiver, self._fetched)
            if self._fetched >= self._last:
                if detached:
                    self.receiver = journal.after(self.receiver)
                    self._fetched = self.receiver.first - 1
                    self._last = self._fetched
                return not detached
        through = min(self._fetched + self.wanted.page, self._last)
        self.queue.extend(journal.entries(self.receiver, self._fetched, through, self.wanted))
        self._fetched = through
        return False

    def take(self) -> Entry:
        entry = self.queue.popleft()
        self._delivered = self.receiver
        self.sequence = entry.sequence
        self.clock = max(self.clock, entry.time)
        return entry

    def hold(self, entry: Entry) -> None:
        if (entries := self.open.get(entry.cycle)) is not None:
            entries.append(entry)
            self.held += len(entry.data) + ENTRY_OVERHEAD
            if self.held > HELD_BYTES:
                self.close(max(self.open, key=lambda cycle: len(self.open[cycle])))

    def close(self, cycle: int) -> list[Entry] | None:
        entries = self.open.pop(cycle, None)
        self.held -= sum(len(entry.data) + ENTRY_OVERHEAD for entry in entries or ())
        return entries
