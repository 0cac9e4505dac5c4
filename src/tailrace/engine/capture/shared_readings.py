"""Lets the targets that mend the same rows at the same time share one reading of the source.

A step notes the stream's changes only from its own start. So a reading is opened after every step that uses it has
begun, and no step joins it later.
"""

import threading
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from tailrace.engine.capture.spill import SpillFiles
from tailrace.model.batch import Rows
from tailrace.model.digests import Buckets, Digest, Hasher
from tailrace.model.position import Position
from tailrace.model.schema import Table
from tailrace.model.scope import Scope
from tailrace.model.source import Part, Snapshot

Answer = TypeVar("Answer")
Opener = Callable[[Position, Callable[[], bool]], Snapshot]
"""Opens a reading that has everything through a position, for as long as the function says that it is wanted."""

_WAIT_SECONDS = 2.0
_POLL_SECONDS = 0.05
_UNSOCIABLE_SECONDS = 60
"""After a first step has waited in vain, none waits for this long: probably only one target is being mended."""
_KEPT_BYTES = 1 << 30
"""A reading keeps this much on disk for the other steps. Each of them reads the rest for itself."""


@dataclass(frozen=True)
class Visit:
    """What one step wants of a reading."""

    subject: Hashable
    """Steps with equal subjects mend the same rows of the same table."""
    start: str | None
    """Where the step before it ended."""
    targets: int
    """How many targets have the table."""
    after: Position
    is_wanted: Callable[[], bool]


@dataclass
class _Meeting:
    visits: list[Visit] = field(default_factory=list)
    reading: "Future[_Reading]" = field(default_factory=Future)

    def is_wanted(self) -> bool:
        return any(visit.is_wanted() for visit in self.visits)


class SharedReadings:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._gathering: dict[Hashable, _Meeting] = {}
        self._going_on: dict[Hashable, list[str]] = {}
        """By subject, where each step of its last shared reading ended. Those steps' successors wait for each other."""
        self._unsociable_until = 0.0

    def open(self, visit: Visit, opener: Opener, spill: SpillFiles) -> Snapshot:
        """Waits a moment for the other targets' steps. The first step to come opens the reading for all."""
        place = (visit.subject, visit.start)
        with self._changed:
            meeting = self._gathering.setdefault(place, _Meeting())
            meeting.visits.append(visit)
            self._changed.notify_all()
            is_first = len(meeting.visits) == 1
            if is_first:
                self._wait_for_others(meeting)
                del self._gathering[place]
        if len(meeting.visits) == 1:
            return opener(visit.after, visit.is_wanted)
        if is_first:
            try:
                snapshot = opener(max(each.after for each in meeting.visits), meeting.is_wanted)
                meeting.reading.set_result(_Reading(snapshot, len(meeting.visits), spill))
            except BaseException as error:
                meeting.reading.set_exception(error)
        return _Share(meeting.reading.result(), partial(self._note_end, visit.subject))

    def _wait_for_others(self, meeting: _Meeting) -> None:
        first = meeting.visits[0]
        if first.start is not None:
            expected = self._going_on.get(first.subject, []).count(first.start)
        else:
            expected = first.targets if time.monotonic() >= self._unsociable_until else 1
        deadline = time.monotonic() + _WAIT_SECONDS
        while len(meeting.visits) < expected and meeting.is_wanted() and time.monotonic() < deadline:
            self._changed.wait(_POLL_SECONDS)
        if first.start is None and len(meeting.visits) == 1 < expected:
            self._unsociable_until = time.monotonic() + _UNSOCIABLE_SECONDS
        self._going_on.pop(first.subject, None)

    def _note_end(self, subject: Hashable, value: str) -> None:
        with self._changed:
            self._going_on.setdefault(subject, []).append(value)


class _Reading:
    """Puts each question to the source once, and one at a time."""

    def __init__(self, snapshot: Snapshot, users: int, spill: SpillFiles) -> None:
        self.snapshot = snapshot
        self._users = users
        self._users_lock = threading.Lock()
        self._spill = spill
        self._kept_bytes = 0
        self._answers: dict[Hashable, Any] = {}
        self._asking = threading.Lock()

    def once(self, question: Hashable, ask: Callable[[], Answer]) -> Answer:
        with self._asking:
            if question not in self._answers:
                self._answers[question] = ask()
            answer: Answer = self._answers[question]
            return answer

    def rows(self, question: Hashable, part: Part) -> Iterator[Rows]:
        kept = self.once(question, partial(self._keep, part))
        if kept is None:
            yield from part()
            return
        for read_piece in kept:
            yield read_piece()

    def _keep(self, part: Part) -> list[Callable[[], Rows]] | None:
        if self._kept_bytes > _KEPT_BYTES:
            return None
        kept = []
        for rows in part():
            self._kept_bytes += rows.nbytes
            if self._kept_bytes > _KEPT_BYTES:
                return None
            kept.append(self._spill.put(rows))
        return kept

    def leave(self) -> None:
        with self._users_lock:
            self._users -= 1
            is_last = not self._users
        if is_last:
            self.snapshot.close()


class _Share(Snapshot):
    """One step's use of a reading."""

    def __init__(self, reading: _Reading, note_end: Callable[[str], None]) -> None:
        self._reading = reading
        self._snapshot = reading.snapshot
        self._note_end = note_end
        self.position = self._snapshot.position
        self.time = self._snapshot.time
        self.narrows = self._snapshot.narrows

    def _shared(self, question: Hashable, parts: Sequence[Part]) -> list[Part]:
        return [partial(self._reading.rows, (question, number), part) for number, part in enumerate(parts)]

    def parts(self, table: Table, columns: Sequence[str]) -> Sequence[Part]:
        question = ("parts", table.id, tuple(columns))
        return self._shared(question, self._reading.once(question, partial(self._snapshot.parts, table, columns)))

    def parts_in(self, table: Table, columns: Sequence[str], scope: Scope) -> Sequence[Part] | None:
        question = ("parts_in", table.id, tuple(columns), scope)
        parts = self._reading.once(question, partial(self._snapshot.parts_in, table, columns, scope))
        return None if parts is None else self._shared(question, parts)

    def cut(self, table: Table, scope: Scope, column: str, rows: int) -> str | None:
        """The first step to ask decides how many rows they all take."""
        question = ("cut", table.id, scope, column)
        value = self._reading.once(question, partial(self._snapshot.cut, table, scope, column, rows))
        if value is not None:
            self._note_end(value)
        return value

    def hasher(self, table: Table, columns: Sequence[str], hashed: Sequence[str], scope: Scope) -> Hasher | None:
        question = ("hasher", table.id, tuple(columns), tuple(hashed), scope)
        hasher = self._reading.once(question, partial(self._snapshot.hasher, table, columns, hashed, scope))
        return hasher and _SharedHasher(hasher, self._reading, question)

    def close(self) -> None:
        self._reading.leave()


class _SharedHasher(Hasher):
    def __init__(self, hasher: Hasher, reading: _Reading, question: Hashable) -> None:
        self.integers = hasher.integers
        self._hasher = hasher
        self._reading = reading
        self._question = question

    def own_hash(self) -> str | None:
        return self._reading.once((self._question, "own hash"), self._hasher.own_hash)

    def digests(self, within: Buckets, count: int) -> dict[int, Digest | None]:
        return self._reading.once((self._question, within, count), partial(self._hasher.digests, within, count))

    def rows(self, within: Buckets) -> Iterator[Rows]:
        return self._reading.rows((self._question, within), partial(self._hasher.rows, within))
