"""Follows one or more journals, and delivers their transactions in the order of their commits."""

import logging
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from tailrace.model.batch import Chunk, Op
from tailrace.model.position import Position
from tailrace.model.source import CHUNK_BYTES, Stream
from tailrace.sources.ibmi import meaning
from tailrace.sources.ibmi.batches import Captured, Gatherer
from tailrace.sources.ibmi.catalog import Name
from tailrace.sources.ibmi.clock import Clock
from tailrace.sources.ibmi.cursor import ENTRY_OVERHEAD, Cursor
from tailrace.sources.ibmi.journal import Entry, Journal, Point, Wanted
from tailrace.sources.ibmi.meaning import Change
from tailrace.sources.ibmi.positions import just_after, points_of, position_of
from tailrace.sources.ibmi.session import Session

log = logging.getLogger(__name__)

_PAIR_REACH = 1000


@dataclass
class Interest:
    """What the source and its stream share."""

    captured: dict[str, Captured] = field(default_factory=dict)
    """By `File.object`. Replaced, never changed."""
    joined: dict[Name, Point] = field(default_factory=dict)
    """Each journal in use, and a point in it from before its files were wanted."""
    latest: str = ""
    """The highest mark made for a stale table."""
    hurry: bool = False
    """Someone waits for a position, so the next poll is due."""


class JournalStream(Stream):
    def __init__(self, session: Session, after: Position, interest: Interest, clock: Clock, poll: float) -> None:
        self._session = session
        self._interest = interest
        self._clock = clock
        self._poll = poll
        self._after = after.mark
        self._mark, points = points_of(after)
        self._captured: dict[str, Captured] | None = None
        self._gatherers: dict[str, Gatherer] = {}
        self._size = 0
        self._deadline = 0.0
        try:
            clock.now(session)
            self._cursors = {
                name: Cursor(Journal(session, name), points[name]) for name in points if name in interest.joined
            }
            for cursor in self._cursors.values():
                list(cursor.journal.chain(cursor.receiver))
        except BaseException:
            session.close()
            raise
        self._unknown = interest.joined.keys() - points.keys()
        self._chunks = self._follow()

    def read(self, linger: float) -> Chunk:
        self._deadline = time.monotonic() + linger
        return next(self._chunks)

    def release(self, position: Position | None) -> None:
        """Receivers are the operator's to delete."""

    def close(self) -> None:
        self._session.close()

    def _flush(self, whole: bool) -> Chunk:
        batches = [batch for gatherer in self._gatherers.values() for batch in gatherer.flush()]
        self._size = 0
        points = {name: cursor.point for name, cursor in self._cursors.items()}
        return Chunk(batches, position_of(self._mark, points) if whole else None)

    def _follow(self) -> Iterator[Chunk]:
        while True:
            if self._captured is not self._interest.captured:
                yield self._flush(True)
                self._adopt()
            moved = self._fill()
            while self._captured is self._interest.captured and (cursor := self._next()):
                moved = True
                yield from self._take(cursor)
                if self._size >= CHUNK_BYTES // 2:
                    yield self._flush(True)
            if not moved:
                self._pass_idle_journals()
                time.sleep(0 if self._size else min(self._poll, 0.05))
            if not moved or time.monotonic() >= self._deadline:
                yield self._flush(True)

    def _adopt(self) -> None:
        captured = self._interest.captured
        joined = dict(self._interest.joined)
        kept = {name: old for name, old in self._gatherers.items() if old.captured == captured.get(name)}
        self._captured = captured
        self._gatherers = {name: kept.get(name) or Gatherer(captured[name]) for name in captured}
        cursors = self._cursors
        self._cursors = {}
        for name, point in joined.items():
            cursor = cursors.get(name) or Cursor(Journal(self._session, name), point)
            self._cursors[name] = cursor
            cursor.want(Wanted([found.file for found in captured.values() if found.file.journal == name]))
            if name in self._unknown and self._mark >= self._after:
                # The position says nothing of this journal, so a target that has its files may lack changes.
                self._outdate(cursor, [file.object for file in cursor.wanted.files])
        self._unknown = set()

    def _fill(self) -> bool:
        """Fetches for the journals that have nothing queued. Returns whether any had more."""
        hurry = self._interest.hurry
        self._interest.hurry = False
        moved = False
        for cursor in self._cursors.values():
            if not cursor.queue and (hurry or time.monotonic() >= cursor.due_at):
                settled = self._clock.settled(self._session)
                if cursor.fetch():
                    cursor.complete = settled
                    cursor.due_at = time.monotonic() + self._poll
                else:
                    moved = True
                    cursor.due_at = 0
        return moved

    def _next(self) -> Cursor | None:
        """The journal whose entry comes next, once no other can still get an earlier one."""
        queued = [cursor for cursor in self._cursors.values() if cursor.queue]
        if len(self._cursors) == 1 or not queued:
            return queued[0] if queued else None
        first = min(queued, key=lambda c: c.journal.mark(max(c.clock, c.queue[0].time), c.queue[0].sequence))
        clock = max(first.clock, first.queue[0].time)
        for cursor in self._cursors.values():
            if not cursor.queue and cursor.complete < clock and cursor.clock <= clock:
                return None
        return first

    def _pass_idle_journals(self) -> None:
        """A journal that has just joined may stand later than the position, with no entry to move it there."""
        for cursor in self._cursors.values():
            others = (other for other in self._cursors.values() if other is not cursor)
            if all(
                max(other.clock, other.queue[0].time if other.queue else other.complete) > cursor.clock
                for other in others
            ):
                self._mark = max(self._mark, cursor.journal.mark(cursor.clock, cursor.sequence))

    def _take(self, cursor: Cursor) -> Iterator[Chunk]:
        # Only if it is a commit can it need a chunk to itself, and what came before must first get its position.
        ahead = cursor.queue[0]
        commits = ahead.code == "C" and ahead.type in ("CM", "CN")
        if commits and self._size:
            held = cursor.open.get(ahead.cycle)
            if held is None or self._size + len(held) * (cursor.wanted.width + ENTRY_OVERHEAD) >= CHUNK_BYTES // 2:
                yield self._flush(True)
        entry = cursor.take()
        committed: Iterable[Entry] | None = None
        mark = cursor.journal.mark(cursor.clock, entry.sequence)
        if commits and entry.cycle:
            committed = cursor.close(entry.cycle)
            if committed is None:
                committed = meaning.transaction(cursor.journal, entry.cycle, cursor.point, cursor.wanted)
            if entry.type == "CN":
                committed = meaning.abandoned(committed, entry)
        elif entry.code == "C":
            self._control(cursor, entry)
        elif entry.object in self._gatherers and meaning.matters(entry):
            if entry.cycle:
                cursor.hold(entry)
            else:
                self._recall_before_image(cursor, entry)
                committed = [entry]
        if committed and mark <= self._mark:
            log.warning(
                "Entry %s of %s is stamped before what has been delivered.", entry.sequence, cursor.journal.name
            )
            self._outdate(cursor, {found.object for found in committed})
        elif committed and mark > self._after:
            yield from self._deliver(committed, {} if entry.cycle else cursor.before, mark, entry, cursor)
        self._mark = max(self._mark, mark)

    def _control(self, cursor: Cursor, entry: Entry) -> None:
        if entry.type == "SC":
            cursor.open[entry.cycle or entry.sequence] = []
        elif entry.type == "RB":
            cursor.close(entry.cycle)
        elif entry.type == "SU" and (held := cursor.open.get(entry.cycle)):
            savepoint = meaning.savepoint_of(entry)
            while held and held[-1].sequence > savepoint:
                cursor.held -= len(held.pop().data) + ENTRY_OVERHEAD

    def _recall_before_image(self, cursor: Cursor, entry: Entry) -> None:
        """The task may have last stopped between the two images of an update."""
        place = entry.place
        if entry.type == "UP" and place not in cursor.before and self._gatherers[entry.object].captured.file.both:
            where = f"JOURNAL_CODE = 'R' AND COUNT_OR_RRN = {entry.rrn}"
            found = cursor.journal.entries(
                cursor.receiver, entry.sequence - _PAIR_REACH, entry.sequence, cursor.wanted, where
            )
            earlier = [other for other in found[:-1] if other.place == place]
            if earlier and earlier[-1].type == "UB":
                cursor.before[place] = earlier[-1]

    def _deliver(
        self,
        entries: Iterable[Entry],
        before: dict[tuple[str, str, int], Entry],
        mark: str,
        last: Entry,
        cursor: Cursor,
    ) -> Iterator[Chunk]:
        moment = self._clock.microseconds(last.time, cursor.clock)
        for change in meaning.changes(entries, before):
            gatherer = self._gatherers[change.entry.object]
            if change.op is Op.STALE:
                if meaning.renumbers(change.entry) and gatherer.captured.file.both:
                    continue
                found = change.entry
                log.info(
                    "%s has journal entry %s %s, so it is stale.", gatherer.captured.file.name, found.code, found.type
                )
            if last.cycle and self._size >= CHUNK_BYTES:
                yield self._flush(False)
            gatherer.add(change, mark, moment)
            self._size += len(change.entry.data) * (2 if change.op is Op.UPDATE else 1) + ENTRY_OVERHEAD

    def _outdate(self, cursor: Cursor, objects: Iterable[str]) -> None:
        """For changes that cannot be given their place in the order. A mend finds them."""
        self._mark = just_after(max(self._mark, self._after))
        self._interest.latest = max(self._interest.latest, self._mark)
        for name in objects:
            change = Change(Op.STALE, None, None, Entry(cursor.sequence, cursor.clock, "", ""))
            self._gatherers[name].add(change, self._mark, self._clock.microseconds(cursor.clock, cursor.clock))
            self._size += ENTRY_OVERHEAD
