"""The stream and the snapshot of a source of copies."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pyarrow as pa
from filelock import Timeout

from tailrace.drivers.interrupts import Interrupter
from tailrace.model.batch import Batch, Chunk, Op, Rows, constant
from tailrace.model.errors import Stale, Transient
from tailrace.model.position import Position
from tailrace.model.schema import Table
from tailrace.model.source import Part, Snapshot, Stream
from tailrace.sources.shared.copy_diff import compare
from tailrace.sources.shared.copy_diff.log import Copy, Entry, Index, Log, pinned, time_of

_IDLE_SECONDS = 0.05


class Look(threading.Thread):
    """A look for new copies, which can take far longer than a read may."""

    def __init__(self, refresh: Callable[[], object]) -> None:
        super().__init__(name="copies", daemon=True)
        self._refresh = refresh
        self.failure: Exception | None = None

    def run(self) -> None:
        try:
            self._refresh()
        except Exception as error:
            self.failure = error


class CopyStream(Stream):
    def __init__(
        self, log: Log, after: Position, begin_look: Callable[[], Look], interrupter: Interrupter, poll: float
    ) -> None:
        self._log = log
        self._position = after
        self._poll = poll
        self._begin_look = begin_look
        self._interrupter = interrupter
        self._chunks: Iterator[Chunk] = iter(())
        self._looking: Look | None = None
        self._due_at = time.monotonic() + poll
        self._released: Position | None = None

    def read(self, linger: float) -> Chunk:
        if chunk := next(self._chunks, None):
            return chunk
        index = self._log.read()
        if (at := index.find(self._position)) is None:
            raise Transient(f"The task's copies in {self._log.folder} were removed. Taking new ones.")
        if at + 1 < len(index.entries):
            self._position = index.entries[at + 1].position
            self._chunks = self._replay(index.entries[at + 1])
            return next(self._chunks)
        self._look()
        time.sleep(_IDLE_SECONDS)
        return Chunk(position=self._position)

    def _look(self) -> None:
        if self._looking and not self._looking.is_alive():
            failure = self._looking.failure
            self._looking = None
            self._due_at = time.monotonic() + self._poll
            if failure:
                raise failure
        elif not self._looking and time.monotonic() >= self._due_at:
            self._looking = self._begin_look()

    def _replay(self, entry: Entry) -> Iterator[Chunk]:
        mark = entry.position.mark
        moment = time_of(entry.position)
        for table, changes in entry.changes.items():
            number = 0
            stale = not changes.file
            while not stale:
                try:
                    piece = compare.read_piece(self._log.folder / changes.file, number)
                except (OSError, pa.ArrowInvalid):
                    piece = None
                    stale = True
                if piece is None:
                    break
                ops, old, new = compare.split_changes(piece, changes.columns)
                marks = constant(mark, len(ops))
                times = np.full(len(ops), moment, np.int64)
                batch = Batch(table, ops.astype(np.uint8), new, old, marks, times, changes.layout, changes.signature)
                yield Chunk([batch])
                number += 1
            if stale:
                yield Chunk([replace(Batch.of(table, Op.STALE, Rows(1), mark, moment), layout=changes.layout)])
        yield Chunk(position=entry.position)

    def release(self, position: Position | None) -> None:
        if position and position != self._released:
            # While a copy is being taken, the next call will do.
            with suppress(Timeout, OSError), self._log.editing(timeout=0) as index:
                del index.entries[: index.find(position) or 0]
                self._released = position

    def close(self) -> None:
        self._chunks = iter(())
        if self._looking:
            self._interrupter.end(self._looking)


class CopySnapshot(Snapshot):
    def __init__(self, log: Log, index: Index, form: Callable[[Table, Sequence[str]], str]) -> None:
        self.position = index.head
        self._log = log
        self._form = form
        self._copies = {table: copy for table, copy in index.copies.items() if table not in index.refused}
        pinned[self] = {copy.file for copy in self._copies.values()}

    def parts(self, table: Table, columns: Sequence[str]) -> Sequence[Part]:
        def part() -> Iterator[Rows]:
            copy = self._copies.get(table.id, Copy(0))
            if not copy.file or copy.form != self._form(table, copy.columns) or set(columns) - set(copy.columns):
                raise Stale(f"There is no copy of {table.name} with its present columns yet.")
            try:
                for rows in compare.read_copy(self._log.folder / copy.file, copy.columns):
                    yield rows.select(columns).take(np.arange(len(rows)))
            except (OSError, pa.ArrowInvalid) as error:
                (self._log.folder / copy.file).unlink(missing_ok=True)
                raise Stale(f"The copy of {table.name} in {self._log.folder} is gone or damaged.") from error

        return [part]

    def close(self) -> None:
        pinned.pop(self, None)
