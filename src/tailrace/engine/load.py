"""Copies one table's rows from a snapshot, ready for a cycle to join: by the target's loader, or as batches."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from enum import Enum, auto
from functools import partial
from pathlib import Path

import numpy as np

from tailrace.engine.shelf import Shelf
from tailrace.model.batch import Batch, Op, Rows
from tailrace.model.checkpoint import Counts, Rejection
from tailrace.model.destination import Destination, Evolution
from tailrace.model.errors import BadRow, Stopped, TableError, TailraceError
from tailrace.model.failpoints import failpoint
from tailrace.model.schema import Table
from tailrace.model.source import Part, Snapshot
from tailrace.model.target import Loader, Target, View
from tailrace.shape.shape import Memory, Outcome, Shape

MAX_REJECTED = 100_000


def refuse_bad_rows(rejected: Sequence[Rejection], quarantine: bool) -> None:
    if rejected and not quarantine:
        fix = "Correct the row, or use `cast`, `exclude`, the target's `convert`, or `on_bad_row: quarantine`."
        raise BadRow(f"Bad row in {rejected[0]}", fix)
    if len(rejected) > MAX_REJECTED:
        raise BadRow(
            f"More than {MAX_REJECTED:,} bad rows at once are too many to quarantine. The first: {rejected[0]}"
        )


def comparable_parts(table: Destination, parts: Sequence[Part], view: View) -> list[Part]:
    """The source's rows as the target would give them back."""

    def respelled(part: Part) -> Iterator[Rows]:
        return (view.respell(table, rows) for rows in part())

    return [partial(respelled, part) for part in parts]


class Way(Enum):
    REPLACE = auto()
    DIFFERENCE = auto()
    """Compares with the target, and writes only what differs."""
    MERGE = auto()
    """For two-way: every row goes through the rule for conflicts, and none is removed."""


class Load:
    def __init__(
        self, name: str, shape: Shape, evolution: Evolution, way: Way, replacing: bool, quarantine: bool
    ) -> None:
        self.name, self.shape, self.evolution = name, shape, evolution
        self._way, self.replacing, self._quarantine = way, replacing, quarantine
        self.group: list[Load] = []
        self.mark, self.time = "", 0
        self.loader: Loader | None = None
        self.batches: list[Callable[[], Batch]] = []
        self.memory = Memory()
        self.outcomes: list[Outcome] = []
        self.isolate = False
        self.error: TailraceError | None = None
        self.started_at, self.finished_at = time.monotonic(), 0.0
        self.rows_read = 0
        self._cancelled = self._running = False
        self._lock = threading.Lock()

    @property
    def counts(self) -> Counts:
        total = Counts()
        for outcome in list(self.outcomes):
            total.add(outcome.counts)
        return total

    @property
    def rejected(self) -> list[Rejection]:
        return [rejection for outcome in self.outcomes for rejection in outcome.rejected]

    def run(self, snapshot: Snapshot, target: Target, pool: ThreadPoolExecutor, shelf: Shelf, folder: Path) -> None:
        with self._lock:
            if self._cancelled:
                return
            self._running = True
        try:
            parts, self.memory = self.shape.read(_Watched(snapshot, self._note), self.outcomes)
            if self._way is Way.DIFFERENCE:
                with closing(target.view()) as view:
                    self._mend(parts, view, shelf, folder)
            else:
                self._copy(parts, target, pool, shelf)
            refuse_bad_rows(self.rejected, self._quarantine)
            failpoint("load.finished")
        except TailraceError as error:
            self.error = error
        except Stopped:
            pass
        except BaseException as error:
            # The task stops once the others of its snapshot have ended. Until then this must not pass for finished.
            self.error = TailraceError(f"The load of {self.name} failed: {error!r}")
            raise
        finally:
            with self._lock:
                self._running = False
            if self._cancelled:
                self.discard()
            self.finished_at = time.monotonic()

    def _note(self, rows: Rows) -> None:
        if self._cancelled or self.error:
            raise Stopped
        self.rows_read += len(rows)

    def _batch(self, op: Op, rows: Rows) -> Batch:
        return Batch.of(self.shape.table.id, op, rows, self.mark, self.time)

    def _copy(self, parts: Sequence[Part], target: Target, pool: ThreadPoolExecutor, shelf: Shelf) -> None:
        self.loader = target.loader(self.evolution) if self._way is Way.REPLACE else None
        if not self.loader and self.replacing and self._way is Way.REPLACE:
            self.batches.append(partial(self._batch, Op.TRUNCATE, Rows(1)))

        def copy(part: Part) -> None:
            try:
                for rows in filter(len, part()):
                    if self.loader:
                        self._write(self.loader, rows)
                    else:
                        self.batches.append(shelf.put(self._batch(Op.LOAD, rows)))
                    failpoint("load.rows")
                    refuse_bad_rows(self.rejected, self._quarantine)
            except TailraceError as error:
                self.error = self.error or error
            except Stopped:
                pass

        list(pool.map(copy, parts))
        if self.error or self._cancelled:
            raise Stopped
        if self.loader:
            self.loader.finish()

    def _write(self, loader: Loader, rows: Rows) -> None:
        try:
            written = loader.write(rows, isolate=False)
        except BadRow:
            written = loader.write(rows, isolate=True)
        self.outcomes.append(Outcome(Counts(written=written.rows), written.rejected))

    def _mend(self, parts: Sequence[Part], view: View, shelf: Shelf, folder: Path) -> None:
        from tailrace.engine.compare import Comparison

        table = self.evolution.new
        source = comparable_parts(table, parts, view)
        comparison = Comparison(source, partial(view.rows, table), table.key, table.names, table.names)
        first_pass = len(self.outcomes)
        for found in comparison.differences(folder):
            if found.repeated.any():
                index = int(np.argmax(found.repeated))
                side, rows = ("source", found.source) if found.in_source[index] else ("target", found.target)
                raise TableError(f"The {side} has several rows with the key {rows.row(index, table.key)}.")
            ops = np.where(found.in_source, np.where(found.in_target, Op.UPDATE, Op.INSERT), Op.DELETE)
            batch = replace(self._batch(Op.UPDATE, found.source), ops=ops.astype(np.uint8), old=found.target)
            self.batches.append(shelf.put(batch))
        del self.outcomes[first_pass:]

    def discard(self) -> None:
        """Calls the load off, or cleans up after it has joined. A load that is running does so when it notices."""
        with self._lock:
            self._cancelled = True
            loader, self.batches = None if self._running else self.loader, []
            self.loader = None if loader else self.loader
        if loader:
            with suppress(TailraceError):
                loader.discard()


class _Watched(Snapshot):
    """Shows each piece that is read to `note`, which may raise."""

    def __init__(self, snapshot: Snapshot, note: Callable[[Rows], None]) -> None:
        self._snapshot, self._note, self.position = snapshot, note, snapshot.position

    def parts(self, table: Table, columns: Sequence[str]) -> Sequence[Part]:
        def watched(part: Part) -> Iterator[Rows]:
            for rows in part():
                self._note(rows)
                yield rows

        return [partial(watched, part) for part in self._snapshot.parts(table, columns)]

    def close(self) -> None:
        self._snapshot.close()
