"""Starts a step for each table of one target that is in doubt, and says when what a step found can be written."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace

from tailrace.engine.context import Context
from tailrace.engine.mend.recount import run_recount
from tailrace.engine.mend.step import StepOrder, StepResult, run_step
from tailrace.engine.mend.touched import Touched
from tailrace.engine.mend.watches import Watches
from tailrace.engine.mend.work import MendWork
from tailrace.engine.runtime import Retry
from tailrace.engine.tables.doubts import next_doubt
from tailrace.engine.tables.route import Route
from tailrace.engine.tables.table_states import TableStates
from tailrace.model.checkpoint import Counts
from tailrace.model.errors import Side, Stale, Stopped, TableError, Transient
from tailrace.model.position import Position

log = logging.getLogger(__name__)

_MAX_STEPS = 4
_FIRST_ROWS = 20_000
_FEWEST_ROWS = 2_000
_MOST_ROWS = 2_000_000
_STEP_SECONDS = 2
_STALE_PAUSE_SECONDS = 0.5


@dataclass
class _Step:
    """The scheduler's own record of a step. The step's thread sees only `order`, `cancelled` and `result`."""

    order: StepOrder
    touched: Touched
    cancelled: threading.Event = field(default_factory=threading.Event)
    result: "Future[StepResult]" = field(default_factory=Future)
    started_at: float = field(default_factory=time.monotonic)
    batches_written: int = 0

    @property
    def finished(self) -> StepResult | None:
        return self.result.result() if self.result.done() and not self.result.exception() else None


@dataclass
class _Progress:
    """Of one table's mends, from step to step."""

    rows: int = _FIRST_ROWS
    long_turn: bool = False
    not_before: float = 0
    count_again: StepOrder | None = None
    """The last step's order, with `only` the rows that it could not count."""
    rows_read: int = 0
    rows_written: int = 0


class MendScheduler:
    def __init__(self, states: TableStates, context: Context, wake: Callable[[], None]) -> None:
        self.watches = Watches(states)
        self._states = states
        self._context = context
        self._wake = wake
        self._target = states.checkpoints.target
        self._retry = Retry(context.runtime, f"Mend on {states.target}", Side.TARGET, states.target)
        self._steps: dict[str, _Step] = {}
        self._progress: dict[str, _Progress] = defaultdict(_Progress)

    @property
    def touched(self) -> dict[str, Touched]:
        """By table, what the stream has written since its step began."""
        return self.watches.touched | {name: step.touched for name, step in self._steps.items()}

    def awaited_marks(self) -> list[str]:
        """No window holds these back, since a mend waits for them."""
        marks = [doubt.mark for name in self._states.doubted for doubt in self._states.state(name).doubts]
        return marks + [result.through for step in self._steps.values() if (result := step.finished)]

    def poll(self, position: Position) -> None:
        """Calls off the steps that have failed or no longer fit their table, and starts those that are due."""
        for name, step in list(self._steps.items()):
            error = step.result.exception() if step.result.done() else None
            if not self._still_fits(step.order):
                self._end(name)
            elif error:
                self._end(name)
                self._recover(name, error)
        if not self._states.doubted:
            self._progress.clear()
            self._retry.connected()
            return
        idle = self._states.doubted - self._states.held - self._steps.keys()
        # The table whose last step is longest ago goes first, so that a long mend keeps no other waiting.
        for name in sorted(idle, key=lambda name: (self._progress[name].not_before, name)):
            if len(self._steps) < _MAX_STEPS and self._progress[name].not_before <= time.monotonic():
                self._start(self._states.routes[name], position)

    def ready(self, end: str) -> list[MendWork]:
        """The results that a cycle through this mark can write, since the catalog has shown their tables unchanged."""
        reading = self._context.watcher.reading
        works = []
        for name, step in self._steps.items():
            result = step.finished
            if not result or name in self._states.held or reading.plan is not self._states.plan:
                continue
            if result.batches and reading.read_at <= result.finished_at:
                self._context.watcher.request()
            elif result.through <= end and self._still_fits(step.order):
                count = len(result.batches)
                last = min(step.batches_written + 1, count) if result.in_pieces else count
                works.append(MendWork(step.order, result, step.batches_written, last))
        return works

    def committed(
        self, touched: Mapping[str, Touched], works: Sequence[MendWork], counts: Mapping[str, Counts]
    ) -> None:
        """`counts` has what the works wrote."""
        for name, found in touched.items():
            if name in self._steps:
                self._steps[name].touched = found
            else:
                self.watches.touched[name] = found
        for work in works:
            self._retry.progressed()
            self._progress[work.name].rows_written += counts[work.name].written
            self._steps[work.name].batches_written = work.end
            if work.is_last:
                self._finish(work)

    def close(self) -> None:
        self._retry.connected()
        for name in list(self._steps):
            self._end(name)

    def _start(self, route: Route, position: Position) -> None:
        if route.state.old_key:
            # The source's rows need no longer be unique under the key that the target still has.
            return
        progress = self._progress[route.name]
        doubt = next_doubt(route.state.doubts, position.mark, progress.long_turn)
        only = None
        # The rows are in the columns of that step, so after an alteration the doubt starts afresh.
        if progress.count_again and self._still_fits(progress.count_again):
            doubt = progress.count_again.doubt
            only = progress.count_again.only
        if doubt is None or route.name in self._states.without_references:
            return
        order = StepOrder(route, doubt, position, progress.rows, self._target.reads_back(route.destination), only)
        keeps_changes = order.sends_whole_table and not route.shape.aggregate
        step = _Step(order, Touched(route.destination, keeps_changes))
        read = run_recount if route.shape.aggregate else run_step
        self.watches.drop(route.name)
        self._steps[route.name] = step
        self._states.mending[route.name] = doubt

        def run() -> None:
            try:
                step.result.set_result(read(order, self._context, self._target, lambda: not step.cancelled.is_set()))
            except BaseException as error:
                step.result.set_exception(error)
            self._wake()

        self._context.runtime.spawn(f"mend {self._states.target}", run)

    def _still_fits(self, order: StepOrder) -> bool:
        old = order.route
        new = self._states.routes.get(old.name)
        if new is None or order.doubt not in new.state.doubts or new.destination != old.destination:
            return False
        same_table = new.shape.table.id == old.shape.table.id and new.shape.table.columns == old.shape.table.columns
        return same_table and new.shape.fingerprint == old.shape.fingerprint

    def _finish(self, work: MendWork) -> None:
        name = work.name
        step = self._steps[name]
        progress = self._progress[name]
        again = work.to_count_again(step.touched)
        progress.count_again = None if again is None else replace(work.order, only=again)
        progress.long_turn = bool(work.order.doubt.scope.values)
        progress.rows_read += work.result.rows_read
        if work.result.mended_below is not None:
            seconds = max(work.result.finished_at - step.started_at, _STEP_SECONDS / 4)
            progress.rows = min(max(int(progress.rows * _STEP_SECONDS / seconds), _FEWEST_ROWS), _MOST_ROWS)
        self._end(name)
        if work.order.route.shape.aggregate:
            # An aggregate that keeps falling into doubt is then being counted at most half of the time.
            progress.not_before += work.result.finished_at - step.started_at
        if work.leaves(step.touched) is None:
            figures = f"{progress.rows_read:,} rows read, {progress.rows_written:,} written"
            log.info("Mended %s on %s (%s): %s.", name, self._states.target, work.order.doubt.reason, figures)
            progress.rows_read = 0
            progress.rows_written = 0

    def _end(self, name: str) -> None:
        self._steps.pop(name).cancelled.set()
        del self._states.mending[name]
        self._progress[name].not_before = time.monotonic()

    def _recover(self, name: str, error: BaseException) -> None:
        if isinstance(error, Stopped):
            error = Transient(f"The mend of {name} was interrupted, and goes on.")
        if isinstance(error, Transient):
            self._progress[name].not_before += self._retry.failed(error)
        elif isinstance(error, Stale):
            self._context.watcher.request()
            self._progress[name].not_before += _STALE_PAUSE_SECONDS
        elif isinstance(error, TableError):
            self._states.refuse(name, error)
        else:
            raise error
