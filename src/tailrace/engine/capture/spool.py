"""The queue between capture and apply. It is disposable: the source keeps its log until every target has committed."""

import math
import os
import threading
import time
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tailrace.engine.capture.spill import SpillFiles
from tailrace.model.batch import Batch
from tailrace.model.errors import Transient
from tailrace.model.position import Position

_MEMORY_BYTES = 64 << 20
_BYTES_PER_ARRAY = 400
_LOOK_SECONDS = 0.005


@dataclass(frozen=True, slots=True)
class Segment:
    """One read of the log."""

    batches: Callable[[], Sequence[Batch]]
    tables: Mapping[str, int]
    """This maps each table's id to the commit time of its first change here."""
    omitted: Mapping[str, frozenset[str]]
    """This maps each table's id to the columns that capture left out."""
    nbytes: int
    in_memory: bool


@dataclass(frozen=True, slots=True)
class Entry:
    """An entry holds whole transactions, through `position`."""

    segments: tuple[Segment, ...]
    position: Position
    arrived: float

    @property
    def nbytes(self) -> int:
        return sum(segment.nbytes for segment in self.segments)

    @property
    def tables(self) -> set[str]:
        return {table for segment in self.segments for table in segment.tables}

    def due(self, window: float) -> float:
        """Returns the time at which a target with this window should take the entry."""
        if not window:
            return self.arrived
        return (self.arrived // window + 1) * window


def _mark(entry: Entry) -> str:
    return entry.position.mark


class Spool:
    """Capture appends entries, and each target reads them at its own pace. An entry goes once nobody needs it."""

    def __init__(self, folder: Path, start: Position, max_bytes: int) -> None:
        self.position = start
        """Everything through here has been captured."""
        self.max_bytes = max_bytes
        self.nbytes = 0
        self.released = ""
        self.rewinds = 0
        self.listeners: dict[object, Callable[[], None]] = {}
        self._start = start.mark
        self._entries: list[Entry] = []
        self._by_table: dict[str, list[Entry]] = {}
        self._unfinished: list[Segment] = []
        self._memory_left = int(os.environ.get("TAILRACE_SPOOL_MEMORY", _MEMORY_BYTES))
        self._spill_files = SpillFiles(folder)
        self._targets: dict[object, Position | None] = {}
        self._loads: dict[object, str] = {}
        self._lock = threading.Condition()

    @property
    def full(self) -> bool:
        """The oldest transaction may exceed the cap, or it could never be applied."""
        return self.nbytes >= self.max_bytes and bool(self._entries)

    @property
    def half_full(self) -> bool:
        return self.nbytes > self.max_bytes / 2

    def restart(self) -> tuple[Position, int]:
        """Returns where a new stream must start, and the count of rewinds that it must pass to `append`."""
        with self._lock:
            self._free(self._unfinished)
            self._unfinished = []
            return self.position, self.rewinds

    def skip_to(self, committed: Position) -> bool:
        """Moves on to where every target already is. Returns whether that is any further."""
        with self._lock:
            further = committed > self.position
            if further:
                self.position = committed
                self._start = committed.mark
            return further

    def append(
        self, batches: Sequence[Batch], omitted: Mapping[str, frozenset[str]], position: Position | None, rewinds: int
    ) -> None:
        """Adds one read of the log. A `position` says that the read ends between transactions, and completes an entry.

        A read from a stream that was opened before the last rewind is dropped.
        """
        segment = self._make_segment(batches, omitted) if batches else None
        with self._lock:
            if rewinds != self.rewinds:
                return
            if segment:
                self._unfinished.append(segment)
                self.nbytes += segment.nbytes
                if segment.in_memory:
                    self._memory_left -= segment.nbytes
            if position is None or position < self.position:
                return
            if position == self.position and not self._unfinished:
                return
            if self._unfinished:
                entry = Entry(tuple(self._unfinished), position, time.time())
                self._entries.append(entry)
                for table in entry.tables:
                    self._by_table.setdefault(table, []).append(entry)
                self._unfinished = []
            self.position = position
        for listener in list(self.listeners.values()):
            listener()

    def _make_segment(self, batches: Sequence[Batch], omitted: Mapping[str, frozenset[str]]) -> Segment:
        size = 0
        for batch in batches:
            # Besides its columns, a batch has four arrays of its own.
            arrays = 4 + len(batch.new.cells) + len(batch.old.cells)
            size += batch.nbytes + _BYTES_PER_ARRAY * arrays
        in_memory = size <= self._memory_left
        tables = {batch.table: int(batch.times[0]) for batch in reversed(batches)}
        get = (lambda: batches) if in_memory else self._spill_files.put(batches)
        return Segment(get, tables, omitted, size, in_memory)

    def _free(self, segments: Sequence[Segment]) -> None:
        self.nbytes -= sum(segment.nbytes for segment in segments)
        self._memory_left += sum(segment.nbytes for segment in segments if segment.in_memory)

    def _index_after(self, mark: str) -> int:
        return bisect_right(self._entries, mark, key=_mark)

    def first_after(self, mark: str) -> Entry | None:
        with self._lock:
            index = self._index_after(mark)
            return self._entries[index] if index < len(self._entries) else None

    def first_change(self, table: str, after: str) -> tuple[float, Entry] | None:
        """Returns the commit time, in seconds, of the table's first change after this mark, and its entry."""
        with self._lock:
            entries = self._by_table.get(table, [])
            index = bisect_right(entries, after, key=_mark)
            if index == len(entries):
                return None
            entry = entries[index]
        micros = next(segment.tables[table] for segment in entry.segments if table in segment.tables)
        return micros / 1e6, entry

    def is_oldest(self, mark: str) -> bool:
        """Says whether a target at this mark needs all that the spool holds."""
        with self._lock:
            return self._index_after(mark) == 0

    def reaches_back_to(self, mark: str) -> bool:
        return mark >= self._start

    def bytes_after(self, mark: str) -> int:
        with self._lock:
            return sum(entry.nbytes for entry in self._entries[self._index_after(mark) :])

    def reach(self, after: Position, max_bytes: float, limit: str | None) -> Position:
        """Returns where a cycle that starts at `after` should end: after about `max_bytes`, and not past `limit`."""
        with self._lock:
            end = max(self.position, after)
            size = 0
            for index in range(self._index_after(after.mark), len(self._entries) - 1):
                size += self._entries[index].nbytes
                if size >= max_bytes:
                    end = self._entries[index].position
                    break
        if limit is None or end.mark <= limit:
            return end
        return Position(max(limit, after.mark), after.resume)

    def segments(self, after: str, through: str) -> list[Segment]:
        """Returns the segments that hold changes in this range. The first and the last may hold others too."""
        with self._lock:
            if after < self._start or through > self.position.mark:
                raise Transient("The spool is being filled again for a target that was further behind.")
            entries = self._entries[self._index_after(after) : self._index_after(through) + 1]
        if len(entries) > 1 and entries[-2].position.mark == through:
            entries.pop()
        return [segment for entry in entries for segment in entry.segments]

    def enter(self, target: object, position: Position | None) -> Position:
        """Registers a target, and returns where it can go on from: `position`, unless that log has been released.

        If the spool no longer reaches back that far, it is emptied and capture is rewound.
        """
        with self._lock:
            if position is None or position.mark < self.released:
                position = self.position
            elif position.mark < self._start:
                self._free([segment for entry in self._entries for segment in entry.segments])
                self._entries = []
                self._start = position.mark
                self.position = position
                self._by_table = {}
                self.rewinds += 1
            self.advance(target, position)
            return position

    def advance(self, target: object, position: Position | None) -> None:
        """Records a target's position. None means that it is not known yet, so everything is kept for the target."""
        with self._lock:
            self._targets[target] = position
            self._trim()
            self._lock.notify_all()

    def pin(self, owner: object, position: Position | None = None) -> Position:
        """Keeps the log from this position or from now, on the source too, until the owner pins again or leaves."""
        with self._lock:
            position = position or self.position
            self.advance(owner, position)
            return position

    def wait_until_taken(self, seconds: float) -> None:
        """Waits until some target has committed every change."""

        def is_taken() -> bool:
            return any(position and not self.first_after(position.mark) for position in self._targets.values())

        with self._lock:
            self._lock.wait_for(is_taken, seconds)

    def wait_until_captured(self, mark: str, require_wanted: Callable[[], None], deadline: float = math.inf) -> bool:
        """Returns false if the spool fills up first, or the monotonic clock passes the deadline."""
        while self.position.mark < mark:
            require_wanted()
            if self.full or time.monotonic() > deadline:
                return False
            time.sleep(_LOOK_SECONDS)
        return True

    def leave(self, target: object) -> None:
        with self._lock:
            self._targets.pop(target, None)
            self.listeners.pop(target, None)
            self._trim()

    def hold(self, load: object, mark: str | None) -> None:
        """Keeps the changes after `mark`, which a load needs in order to catch up. A mark of None lets them go."""
        with self._lock:
            if mark is None:
                self._loads.pop(load, None)
            else:
                self._loads[load] = mark
            self._trim()

    def _trim(self) -> None:
        """Drops the entries that no target and no load still needs."""
        marks = [position.mark if position else "" for position in self._targets.values()]
        marks.extend(self._loads.values())
        count = self._index_after(min(marks, default=""))
        if not count:
            return
        tables: set[str] = set()
        for entry in self._entries[:count]:
            tables.update(entry.tables)
        self._free([segment for entry in self._entries[:count] for segment in entry.segments])
        self._start = self._entries[count - 1].position.mark
        for table in tables:
            entries = self._by_table[table]
            del entries[: bisect_right(entries, self._start, key=_mark)]
        del self._entries[:count]

    def release(self) -> Position | None:
        """Returns how far every target has committed, and notes that the source may discard its log up to there."""
        with self._lock:
            known = [position for position in self._targets.values() if position]
            if not known or len(known) < len(self._targets):
                return None
            self.released = max(self.released, min(known).mark)
            return min(known)
