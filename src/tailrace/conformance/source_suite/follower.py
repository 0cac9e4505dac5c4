"""Reads a source row by row as the engine would, and holds every chunk to the contract."""

import re
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from tailrace.model.batch import Batch, Chunk, Op, Rows
from tailrace.model.errors import Transient
from tailrace.model.position import Position
from tailrace.model.schema import Table
from tailrace.model.source import Need, Snapshot, Source

Row = tuple[str | None, ...]
Image = dict[str, str | None]
"""Without its missing cells."""

PATIENCE = 60

Answer = TypeVar("Answer")


class Change(NamedTuple):
    table: str
    op: Op
    old: Image
    new: Image
    mark: str
    time: int


def within(seconds: float, call: Callable[[], Answer]) -> Answer:
    """A call that waits by design is slow every time. A busy machine is given three tries."""
    for _ in range(3):
        began = time.monotonic()
        answer = call()
        if time.monotonic() - began < seconds:
            return answer
    raise AssertionError(f"each of three calls took over {seconds} s")


def suite_name(table: Table) -> str:
    """Returns what the suite calls a table. On a server of the user's, its name has the run's prefix too."""
    return re.sub(r"^trc_[0-9a-f]{6}_", "", table.name.name.lower())


def table_named(source: Source, name: str) -> Table:
    (table,) = (table for table in source.tables() if suite_name(table) == name)
    return table


def needs(source: Source, *names: str, whole_before: str = "") -> list[Need]:
    return [Need(table, table.layout, whole_before) for table in (table_named(source, name) for name in names)]


def publish(source: Source, *names: str, whole_before: str = "") -> list[Table]:
    """Prepares exactly these tables, and returns them as they then are."""
    problems = source.prepare(needs(source, *names, whole_before=whole_before), alter=True)
    assert not [problem for problem in problems if not problem.warning]
    return [table_named(source, name) for name in names]


def tuples(rows: Rows, names: Sequence[str]) -> list[Row]:
    return list(zip(*(rows.column(name).to_pylist() for name in names), strict=True))


def load(snapshot: Snapshot, table: Table) -> Counter[Row]:
    parts = snapshot.parts(table, table.layout)
    return Counter(row for part in parts for rows in part() for row in tuples(rows, table.layout))


def images(rows: Rows, names: Sequence[str]) -> list[Image]:
    columns = [(name, rows.column(name).to_pylist(), rows.lacks([name])) for name in names]
    return [{name: values[i] for name, values, gaps in columns if not gaps[i]} for i in range(len(rows))]


def unpack(batch: Batch) -> Iterator[Change]:
    assert len(batch) == len(batch.new) == len(batch.old) == len(batch.marks) == len(batch.times) > 0
    old = images(batch.old, batch.layout)
    new = images(batch.new, batch.layout)
    marks = batch.marks.to_pylist()
    for i, op in enumerate(map(Op, batch.ops.tolist())):
        before = old[i] if op in (Op.UPDATE, Op.DELETE) else {}
        after = new[i] if op <= Op.UPDATE else {}
        yield Change(batch.table, op, before, after, marks[i], int(batch.times[i]))


def replay(table: Table, rows: Counter[Row], changes: Iterable[Change]) -> Counter[Row]:
    """The rows after these changes, each of which must find what it expects unless the table is inexact."""
    identity = table.key or table.layout
    stored: dict[Row, list[Image]] = {}
    for image in (dict(zip(table.layout, row, strict=True)) for row in rows.elements()):
        stored.setdefault(tuple(image[name] for name in identity), []).append(image)
    for change in (change for change in changes if change.table == table.id):
        assert change.op is not Op.STALE
        image = {}
        if change.op is Op.TRUNCATE:
            stored.clear()
        if change.op in (Op.UPDATE, Op.DELETE):
            found = stored.get(tuple(change.old[name] for name in identity))
            assert found or table.inexact, f"{change} finds no row"
            image = found.pop() if found else {}
            assert not table.whole_before or table.inexact or change.old == image
        if change.op <= Op.UPDATE:
            image = image | change.new
            place = stored.setdefault(tuple(image[name] for name in identity), [])
            assert not (table.key and place) or table.inexact, f"{change} finds its key taken"
            place[:] = [image] if table.key else [*place, image]
    return Counter(tuple(image[name] for name in table.layout) for place in stored.values() for image in place)


class Follower:
    def __init__(self, source: Source, after: Position, shared_marks: bool = True) -> None:
        """`shared_marks` says that the changes of a transaction have one mark."""
        self._source = source
        self._after = after
        self._shared_marks = shared_marks
        self._latest: dict[str, str] = {}
        self._unfinished: set[str] = set()
        self.position = after
        self.chunks: list[Chunk] = []
        self.changes: list[Change] = []
        deadline = time.monotonic() + PATIENCE
        while True:
            try:
                self.stream = source.changes(after)
                return
            except Transient:  # The last reader may hold the log a moment longer.
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.05)

    def read(self) -> Chunk:
        chunk = self.stream.read(0.01)
        self.stream.release(None)
        for change in (change for batch in chunk.batches for change in unpack(batch)):
            assert change.mark.isascii() and change.mark.split() == [change.mark]
            if change.mark > self._after.mark:
                assert change.mark > self.position.mark, "a change came after a position that covers it"
                assert change.mark >= self._latest.get(change.table, ""), "changes are out of commit order"
                self._latest[change.table] = change.mark
                self._unfinished.add(change.mark)
                self.changes.append(change)
        if chunk.position and chunk.position >= self._after:
            assert chunk.position >= self.position, "the position went back"
            assert max(self._unfinished, default="") <= chunk.position.mark, "a chunk runs past its position"
            self.position = chunk.position
            self._unfinished = set()
        assert len(self._unfinished) <= 1 or not self._shared_marks, "a chunk holds a commit, but has no position"
        self.chunks.append(chunk)
        return chunk

    def catch_up(self, position: Position | None = None) -> list[Change]:
        """The changes read on the way to `position`, by default the head."""
        goal = position or self._source.head()
        known = len(self.changes)
        deadline = time.monotonic() + PATIENCE
        while self.position < goal:
            assert time.monotonic() < deadline, f"the stream stays at {self.position}, short of {goal}"
            self.read()
        return self.changes[known:]

    def close(self) -> None:
        self.stream.close()
