"""The reusable part of a source that is asked for the rows changed since a cursor: Salesforce, and any SQL database.

A round asks every table once. Its mark is a time just before it began, and its `resume` holds each table's cursor.
Rows are whole and the latest wins, so reading one twice, or over a later load, is harmless.
"""

import json
import threading
import time
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tailrace.model.batch import Batch, Chunk, Op, Rows
from tailrace.model.errors import Gap, Problem, Stale, TableError
from tailrace.model.position import Position
from tailrace.model.schema import Table
from tailrace.model.scope import Doubt, Scope
from tailrace.model.source import Need, Part, Snapshot, Source, Stream
from tailrace.sources.shared.stale_rows import UNREADABLE, flagged, in_doubt

FORMAT_VERSION = 1
_IDLE_SECONDS = 0.2
_MOST_REMEMBERED = 200_000
"""Keys of one table. The rows of any more may be sent twice."""

Cursor = Any
"""A JSON value."""
Found = tuple[Op, Rows]
"""Rows as they now are, under UPDATE, or the keys of those that are gone, under DELETE."""


@dataclass(frozen=True)
class Polled:
    table: Table
    columns: tuple[str, ...]
    start: Cursor
    """From before any load of it by this process."""


class Hints:
    """News of changes between rounds, for a source that has any."""

    bookmark: Cursor = None
    """Covers all that `take` has given."""

    def waiting(self) -> bool:
        return False

    def take(self, wanted: dict[str, Polled]) -> Iterator[tuple[Polled, Op, Rows]]:
        """Under STALE come the keys that are in doubt, or one row without cells for the whole table."""
        return iter(())

    def close(self) -> None:
        """Nothing is held."""


class PollingSource(Source):
    reads_by_key = False
    """It has `read_in`."""

    def __init__(self, interval: float) -> None:
        self.interval = interval
        self.wanted: dict[str, Polled] | None = None
        self.joined: set[str] = set()
        """Tables that this process took on after its start, and so loads."""
        self.snapshots = 0
        self.asked = threading.Event()
        """Someone waits for a position that only a new round can reach."""
        self._lock = threading.Lock()
        self.began = time.time_ns() // 1000
        """Later than the marks of earlier processes, and earlier than those of this one."""
        self._latest = self.began
        self._promised = 0
        self._running: int | None = None

    @abstractmethod
    def cursor(self, table: Table) -> Cursor:
        """From which `poll` finds every change after now."""

    @abstractmethod
    def poll(self, table: Table, columns: Sequence[str], cursor: Cursor) -> Generator[Found | Doubt, None, Cursor]:
        """Returns the next cursor. `Stale` or `TableError` puts the whole table in doubt, and takes a new cursor."""

    @abstractmethod
    def read(self, table: Table, columns: Sequence[str]) -> Iterator[Rows]:
        """Every row."""

    def read_in(self, table: Table, columns: Sequence[str], scope: Scope) -> Part | None:
        """See `Snapshot.parts_in`."""
        return None

    def hints(self, bookmark: Cursor) -> Hints:
        return Hints()

    def check(self, needs: Sequence[Need]) -> list[Problem]:
        fix = "Leave that out of the task, or do it on the target in an `after_cycle` step."
        problems = []
        for need in needs:
            if need.whole_before:
                name = str(need.table.name)
                message = f"{name} needs whole old rows ({need.whole_before}), which polling cannot give."
                problems.append(Problem(message, fix, table=name))
        return problems

    def mend(self, needs: Sequence[Need]) -> list[Problem]:
        """Does what `prepare: auto` may, and returns the problems that are left."""
        return self.check(needs)

    def prepare(self, needs: Sequence[Need], alter: bool) -> list[Problem]:
        problems = self.mend(needs) if alter else self.check(needs)
        blocked = {problem.table for problem in problems if not problem.warning}
        known = self.wanted or {}
        wanted = {}
        for need in needs:
            table = need.table
            if None in blocked or str(table.name) in blocked:
                continue
            columns = tuple(name for name in table.layout if name in (*need.columns, *table.key))
            try:
                start = known[table.id].start if table.id in known else self.cursor(table)
                wanted[table.id] = Polled(table, columns, start)
            except TableError as error:
                problems.append(Problem(error.message, error.fix, table=str(table.name)))
        if self.wanted is not None:
            self.joined |= wanted.keys() - known.keys()
        self.wanted = wanted
        return problems

    def head(self) -> Position:
        """The mark of the next round, which starts at once."""
        with self._lock:
            return self._position(self._promise())

    def _promise(self) -> int:
        self._promised = self._tick()
        self.asked.set()
        return self._promised

    def _position(self, moment: int) -> Position:
        return position(moment, {table: each.start for table, each in (self.wanted or {}).items()}, None)

    def snapshot(self) -> Snapshot:
        """A round that is under way or promised may yet read what the load misses, so it must count as later."""
        with self._lock:
            self.snapshots += 1
            promised = self._promise()
            return _Load(self, self._position((self._running or promised) - 1))

    def changes(self, after: Position) -> Stream:
        with self._lock:
            self._latest = max(self._latest, int(after.mark))
            if self._promised <= int(after.mark):
                self._promised = 0
        return _Rounds(self, after)

    def begin_round(self, due: bool) -> tuple[int, bool]:
        """Its mark, and whether it must ask the tables."""
        with self._lock:
            due |= self.asked.is_set()
            self.asked.clear()
            self._running = self._promised or self._tick()
            self._promised = 0
            return self._running, due

    def end_round(self) -> None:
        self._running = None

    def _tick(self) -> int:
        # With room between two, for a mark just after one or just before.
        self._latest = max(time.time_ns() // 1000, self._latest + 3)
        return self._latest

    def drop(self) -> list[str]:
        return []


def _mark(moment: int) -> str:
    return f"{moment:017}"


def position(moment: int, cursors: dict[str, Cursor], bookmark: Cursor) -> Position:
    return Position(_mark(moment), json.dumps([FORMAT_VERSION, cursors, bookmark], separators=(",", ":")))


class _Load(Snapshot):
    def __init__(self, source: PollingSource, position: Position) -> None:
        self._source = source
        self.position = position
        self.narrows = source.reads_by_key

    def parts(self, table: Table, columns: Sequence[str]) -> Sequence[Part]:
        return [lambda: self._source.read(table, columns)]

    def parts_in(self, table: Table, columns: Sequence[str], scope: Scope) -> Sequence[Part] | None:
        part = self._source.read_in(table, columns, scope)
        return [part] if part else None

    def close(self) -> None:
        """Nothing is held."""


class _Rounds(Stream):
    def __init__(self, source: PollingSource, after: Position) -> None:
        try:
            version, self._cursors, bookmark = json.loads(after.resume)
        except ValueError:
            version = None
        if version != FORMAT_VERSION or not isinstance(self._cursors, dict):
            raise Gap(f"Position {after} was not made by polling this source.")
        self._source = source
        self._position = after
        known = [table for table in source.tables() if table.id in self._cursors] if source.wanted is None else []
        self._unprepared = {table.id: Polled(table, table.layout, self._cursors[table.id]) for table in known}
        self._sent: dict[str, _Sent] = defaultdict(_Sent)
        self._snapshots = source.snapshots
        self._hints = source.hints(bookmark)
        self._chunks = self._follow()

    @property
    def _wanted(self) -> dict[str, Polled]:
        return self._unprepared if self._source.wanted is None else self._source.wanted

    def read(self, linger: float) -> Chunk:
        return next(self._chunks)

    def _follow(self) -> Generator[Chunk, None, None]:
        source = self._source
        due_at = 0.0
        # Without its cursor, only a load by this process has a table right. Some target may be past this position.
        if lost := [table for table in self._wanted if table not in self._cursors and table not in source.joined]:
            moment = max(int(self._position.mark) + 1, source.began)
            yield Chunk([in_doubt(Batch.of(table, Op.STALE, Rows(1), _mark(moment), moment), (), {}) for table in lost])
        while True:
            due = time.monotonic() >= due_at
            if due or self._hints.waiting() or source.asked.wait(_IDLE_SECONDS):
                moment, due = source.begin_round(due)
                try:
                    yield from self._round(moment, due)
                finally:
                    source.end_round()
                if due:
                    due_at = time.monotonic() + source.interval
                self._cursors = {table: self._cursors.get(table, each.start) for table, each in self._wanted.items()}
                self._position = position(moment, self._cursors, self._hints.bookmark)
            yield Chunk(position=self._position)

    def _round(self, moment: int, due: bool) -> Iterator[Chunk]:
        wanted = self._wanted
        if self._snapshots != self._source.snapshots:
            # A load may have put anything in the place of a row that we have sent.
            self._snapshots = self._source.snapshots
            self._sent.clear()
        for polled, op, rows in self._hints.take(wanted):
            yield self._news(polled, op, rows, moment)
        if not due:
            return
        for polled in wanted.values():
            try:
                yield from self._poll(polled, moment)
            except (Stale, TableError):
                with suppress(TableError):
                    self._cursors[polled.table.id] = self._source.cursor(polled.table)
                yield self._news(polled, Op.STALE, Rows(1), moment)

    def _poll(self, polled: Polled, moment: int) -> Iterator[Chunk]:
        table = polled.table
        self._sent[table.id].age()
        pieces = self._source.poll(table, polled.columns, self._cursors.get(table.id, polled.start))
        try:
            while True:
                found = next(pieces)
                if isinstance(found, Doubt):
                    (stale,) = self._news(polled, Op.STALE, Rows(1), moment).batches
                    yield Chunk([replace(stale, doubts=(replace(found, mark=_mark(moment)),))])
                else:
                    yield self._news(polled, *found, moment)
        except StopIteration as end:
            self._cursors[table.id] = end.value
        finally:
            pieces.close()

    def _news(self, polled: Polled, op: Op, rows: Rows, moment: int) -> Chunk:
        table = polled.table
        if op is Op.STALE:
            self._sent.pop(table.id, None)
        else:
            rows = self._sent[table.id].unsent(polled, op, rows)
        batch = Batch.of(table.id, op, rows, _mark(moment), moment)
        if op is Op.STALE:
            batch = _with_doubts(batch, table)
        batch = replace(batch, old=batch.old.select(table.key), layout=table.layout, signature=table.signature)
        return Chunk([batch] if len(rows) else [])

    def release(self, position: Position | None) -> None:
        """The source keeps nothing for us."""

    def close(self) -> None:
        self._chunks.close()
        self._hints.close()


def _with_doubts(stale: Batch, table: Table) -> Batch:
    if not stale.new.cells:
        return in_doubt(stale, (), {})
    inserts = replace(stale, ops=np.full(len(stale), Op.INSERT, np.uint8))
    return in_doubt(inserts, table.key, flagged(inserts.has_new, UNREADABLE))


class _Sent:
    """A hash of what was last sent for each key of the last two polls, since the overlap finds rows again."""

    def __init__(self) -> None:
        self._earlier: dict[bytes, int] = {}
        self._latest: dict[bytes, int] = {}

    def age(self) -> None:
        self._earlier = self._latest
        self._latest = {}

    def unsent(self, polled: Polled, op: Op, rows: Rows) -> Rows:
        keys = rows.encode(polled.table.key).to_pylist()
        whole = rows.encode(polled.columns).to_pylist()
        fresh = np.ones(len(rows), np.bool_)
        for at, (key, row) in enumerate(zip(keys, whole, strict=True)):
            state = hash((op, row))
            fresh[at] = state != self._latest.pop(key, self._earlier.pop(key, None))
            if len(self._latest) < _MOST_REMEMBERED:
                self._latest[key] = state
        return rows.take(fresh)
