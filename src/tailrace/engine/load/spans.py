"""Copies a table's spans, several at once, each in one commit with its note."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager

from tailrace.engine.load.ledger import Ledger, Note
from tailrace.engine.load.order import LoadOrder, LoadResources, StartAgain
from tailrace.engine.load.pace import Pace
from tailrace.engine.load.readings import READING_SECONDS, Reading
from tailrace.engine.tables.bad_rows import refuse_bad_rows
from tailrace.model.batch import Rows
from tailrace.model.checkpoint import Counts
from tailrace.model.errors import BadRow, Side, Stopped, arising_at
from tailrace.model.failpoints import failpoint
from tailrace.model.resumable import LoadPart
from tailrace.model.source import SPAN_BYTES, Snapshot, Span
from tailrace.shape.shape import Memory, Outcome

_SPAN_SECONDS = 2
"""A crash repeats the spans in progress, so each is sized to take about this long."""
_LEAST_SCALE = 1 / 2048
_MOST_SCALE = 8
_SPANS_PER_SCALE = 16
_LOOK_SECONDS = 0.25
_LEAST_LIFETIME = 1
_LIFETIME_PER_COST = 20
"""A cheap reading serves for a second, or for so many times as long as it took to get."""


def write_shaped(part: LoadPart, pieces: Iterator[Rows], order: LoadOrder, isolate: bool, may_repeat: bool) -> Outcome:
    """Writes the source's rows as the target should have them."""
    outcomes: list[Outcome] = []
    total = Outcome(Counts())
    for rows in order.shape.rows(pieces, Memory(), outcomes):
        outcome = outcomes.pop()
        total.counts.add(outcome.counts)
        total.rejected += outcome.rejected
        if len(rows):
            total.rejected += part.write(rows, isolate, may_repeat).rejected
            failpoint("load.rows")
        if total.rejected and not order.quarantines:
            break
    return total


class Spans:
    """The load's own thread calls its methods."""

    def __init__(self, order: LoadOrder, resources: LoadResources, ledger: Ledger, pace: Pace) -> None:
        self._order = order
        self._resources = resources
        self._ledger = ledger
        self._pace = pace
        self._gaps, self._next_number, self._rest = ledger.left_to_copy()
        self._running: dict[Future[float], float] = {}
        """The spans in progress, each with its scale."""
        loader = ledger.loader
        self._seconds = max(_SPAN_SECONDS, loader.part_seconds)
        self._scale: float = min(1, _MOST_SCALE) * loader.part_scale
        if rate := resources.context.watcher.tuning().load_rate:
            self._scale = min(rate * self._seconds / resources.parallelism.threads / SPAN_BYTES, self._scale)
        # Under a low rate, even the loader's least span could hold its reading for too long.
        self._least_scale = max(min(loader.least_part_scale, self._scale), _LEAST_SCALE)

    @property
    def are_copied(self) -> bool:
        return self._have_all_begun and not self._running

    @property
    def _have_all_begun(self) -> bool:
        return not self._gaps and self._rest is None

    @property
    def _may_mix_readings(self) -> bool:
        """A row that has moved between two readings can be in two spans."""
        return not (self._ledger.storage and self._ledger.loader.refuses_repeats)

    @contextmanager
    def stopping_on_failure(self) -> Iterator[None]:
        """Lets an error through only once the spans in progress have ended."""
        try:
            yield
        except BaseException as error:
            self._pace.failed.set()
            errors = [error, *(found for future in self._running if (found := future.exception()))]
            # The other threads stopped only because one had failed.
            cause = next((found for found in errors if not isinstance(found, Stopped)), error)
            raise cause from cause.__cause__

    def copy(self, reading: Reading, may_repeat: bool, meanwhile: Callable[[], None]) -> None:
        """Returns once all are copied, or the next needs a newer reading. Calls `meanwhile` several times a second."""
        if self._ledger.loader.is_kept and not self._have_all_begun:
            self._require_same_storage(reading.snapshot)
        is_young = True
        while not self.are_copied:
            self._pace.require_wanted()
            # One span more than there are threads waits for its turn, which shows that another thread has work.
            has_room = not self._have_all_begun and len(self._running) <= self._resources.parallelism.threads
            if has_room and is_young:
                self._begin_next(reading, may_repeat)
            elif has_room and (self._may_mix_readings or not self._running):
                return
            else:
                for done in wait(self._running, _LOOK_SECONDS, FIRST_COMPLETED).done:
                    seconds = done.result()
                    self._resize(self._running.pop(done), seconds)
                meanwhile()
            is_young = reading.age < self._lifetime(reading)

    def _lifetime(self, reading: Reading) -> float:
        """No span begins under an older reading."""
        if not reading.snapshot.is_cheap or not self._may_mix_readings:
            return READING_SECONDS
        seconds = max(_LIFETIME_PER_COST * reading.cost_seconds, _LEAST_LIFETIME)
        # Each open reading takes a connection, and they pile up while the spans of several tables wait their turn.
        others = self._resources.readings.open_count - 1
        return min(seconds * max(others, 1), READING_SECONDS)

    def _begin_next(self, reading: Reading, may_repeat: bool) -> None:
        number, span = self._next(reading.snapshot)
        self._resources.readings.borrow_again(reading)
        future = self._resources.pool.submit(self._copy_span, reading, number, span, may_repeat)
        self._running[future] = self._scale

    def _resize(self, scale: float, seconds: float) -> None:
        growth = min(self._seconds / max(seconds, 0.001), 2)
        # Spans grow with the table, so that the last one does not leave the other threads idle for much of the load.
        most = min(max(self._next_number / _SPANS_PER_SCALE, 1), _MOST_SCALE) * self._ledger.loader.part_scale
        self._scale = min(max(scale * growth, self._least_scale), most)

    def _next(self, snapshot: Snapshot) -> tuple[int, Span]:
        if self._gaps:
            return self._gaps.popitem()
        assert self._rest
        with arising_at(Side.SOURCE):
            end = snapshot.span_end(self._order.shape.table, self._rest.start, self._scale)
        if end is not None and not self._ledger.loader.is_kept:
            # This is the first span of several. A table that has only one needs no notes.
            self._ledger.loader.keep()
            self._require_same_storage(snapshot)
        span = Span(self._rest.start, end)
        self._rest = None if end is None else Span(end)
        self._next_number += 1
        return self._next_number - 1, span

    def _require_same_storage(self, snapshot: Snapshot) -> None:
        with arising_at(Side.SOURCE):
            present = snapshot.storage(self._order.shape.table)
        known = self._ledger.storage
        has_begun = self._next_number > 0
        if not known.items() <= present.items() or (has_begun and present and not known):
            raise StartAgain("it was rewritten during its load")
        if added := {name: value for name, value in present.items() if name not in known}:
            self._ledger.add(Note(storage=added))

    def _copy_span(self, reading: Reading, number: int, span: Span, may_repeat: bool) -> float:
        """Returns the seconds that it took."""
        try:
            with self._resources.parallelism.turn(self._resources):
                started_at = time.monotonic()
                try:
                    outcome = self._try_span(reading.snapshot, number, span, may_repeat, isolate=False)
                except BadRow:
                    outcome = self._try_span(reading.snapshot, number, span, may_repeat, isolate=True)
                refuse_bad_rows(outcome.rejected, self._order.quarantines)
                failpoint("load.span")
                return time.monotonic() - started_at
        except BaseException:
            self._pace.failed.set()
            raise
        finally:
            self._resources.readings.give_back(reading)

    def _try_span(self, snapshot: Snapshot, number: int, span: Span, may_repeat: bool, isolate: bool) -> Outcome:
        self._pace.require_wanted()
        shape = self._order.shape
        loader = self._ledger.loader
        packed = None
        with arising_at(Side.SOURCE):
            # Only rows in text can be told apart.
            if loader.packing and shape.unchanged and not isolate:
                packed = snapshot.packed_span_parts(shape.table, shape.unchanged, loader.packing, span)
            parts = [] if packed else snapshot.span_parts(shape.table, shape.need.columns, span)
        with loader.part() as part:
            if packed:
                outcome = Outcome(Counts())
                for rows in self._pace.read(packed):
                    part.write_packed(rows)
                    outcome.counts.read += len(rows)
                    failpoint("load.rows")
            else:
                outcome = write_shaped(part, self._pace.read(parts), self._order, isolate, may_repeat)
            if self._order.quarantines or not outcome.rejected:
                counts = outcome.counts
                note = Note(span, number, filtered=counts.filtered, read=counts.read, rejected=tuple(outcome.rejected))
                self._ledger.commit(part, note)
        return outcome
