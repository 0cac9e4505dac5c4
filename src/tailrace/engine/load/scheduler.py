"""Starts the loads that one target's tables are due for, and says when they can join."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from tailrace.engine.context import Context
from tailrace.engine.load.group import LoadGroup
from tailrace.engine.load.load_folders import LocalLoadFolder, remove_loads_of_other_targets
from tailrace.engine.load.order import FinishedLoad, StartAgain
from tailrace.engine.load.planning import plan_loads
from tailrace.engine.load.resumption import Resumption, same_rows
from tailrace.engine.load.table_load import TableLoad
from tailrace.engine.runtime import Retry
from tailrace.engine.tables.evolving import finish_evolutions
from tailrace.engine.tables.locks import LOCK_PAUSE_SECONDS, lock_trouble
from tailrace.engine.tables.table_states import TableStates
from tailrace.engine.tuning.parallelism import LoadParallelism
from tailrace.model.checkpoint import Counts
from tailrace.model.destination import Evolution
from tailrace.model.errors import Side, Stale, TableError, Transient
from tailrace.shape.shape import Shape

log = logging.getLogger(__name__)

_MAX_SNAPSHOTS = 4
_JOIN_SECONDS = 2
"""How long a finished load waits for the others of its snapshot."""
_MOST_JOINS = 250
"""A cycle holds several of the target's locks for each table that joins."""
_DEBOUNCE_SECONDS = 1
_NAMED_IN_LOG = 5


@dataclass(frozen=True)
class LoadProgress:
    rows_read: int
    estimated_rows: int | None


@dataclass(eq=False)
class _Running:
    """The scheduler's own record of a load."""

    load: TableLoad
    group: LoadGroup
    shape: Shape
    """The plan's latest, which gives the same rows as the one that the load began with."""
    evolution: Evolution
    """What is left to do of the load's evolution."""
    started_at: float

    @property
    def error(self) -> BaseException | None:
        return self.load.result.exception() if self.load.result.done() else None

    @property
    def finished(self) -> FinishedLoad | None:
        return self.load.result.result() if self.load.result.done() and not self.error else self.load.offered


class LoadScheduler:
    def __init__(
        self,
        states: TableStates,
        context: Context,
        parallelism: LoadParallelism,
        wake: Callable[[], None],
        applier: object,
    ) -> None:
        """The spool knows the target by `applier`."""
        self._states = states
        self._context = context
        self._parallelism = parallelism
        self._wake = wake
        self._target = states.checkpoints.target
        self._retry = Retry(context.runtime, f"Load into {states.target}", Side.TARGET, states.target)
        self._lock_retry = Retry(context.runtime, f"Load into {states.target}", Side.TARGET, states.target)
        self._local_folder = LocalLoadFolder(context.home, states.target)
        self._local_folder.keep_only(states.checkpoints.committed.load_tokens)
        remove_loads_of_other_targets(context.home, states.plan.targets)
        self._resumption = Resumption(states, context, applier, self._local_folder)
        self._running: dict[str, _Running] = {}
        self._not_before: dict[str, float] = {}
        self._postponed: set[str] = set()
        """Finished loads that could not get the lock to join."""

    def progress(self) -> dict[str, LoadProgress]:
        progress = {}
        for name in self._states.loading:
            if load := self._states.state(name).load:
                progress[name] = LoadProgress(load.rows_read, load.table.estimated_rows)
        for name, running in self._running.items():
            progress[name] = LoadProgress(running.load.rows_read, running.shape.table.estimated_rows)
        return progress

    def poll(self, position: str) -> None:
        """Calls off the loads that have failed or are no longer wanted, and starts those that are due."""
        retry_delay = None
        for name, running in list(self._running.items()):
            error = running.error
            if not self._is_still_wanted(name, running) or isinstance(error, StartAgain):
                self.start_again(name)
            else:
                self._resumption.follow(running.load, running.shape.table)
                if error or not self._keep_changes(name, running, position):
                    self._end(name, keep=self._resumption.outlasts(running.load, error))
            if isinstance(error, Transient):
                retry_delay = retry_delay or self._retry.failed(error)
                self._not_before[name] = time.monotonic() + retry_delay
            elif isinstance(error, Stale):
                if isinstance(error, StartAgain):
                    log.info("The load of %s into %s starts again: %s.", name, self._states.target, error.message)
                self._context.watcher.request()
                self._not_before[name] = time.monotonic() + _DEBOUNCE_SECONDS
            elif isinstance(error, TableError):
                self._states.refuse(name, error)
            elif error:
                raise error
        self._resumption.discard_abandoned()
        is_reading = any(running.load.has_read for running in self._running.values())
        if not retry_delay and (is_reading or not self._states.loading):
            self._retry.connected()
        if due := self._due():
            self._start(due, position)

    def ready(self) -> list[FinishedLoad]:
        """Finished loads whose tables the catalog has since shown to be unchanged."""
        now = time.monotonic()
        finished = {
            name: load
            for name, running in self._running.items()
            if (load := running.finished) and name not in self._states.locked and self._not_before.get(name, 0) <= now
        }
        if not finished:
            return []
        # A step after the cycle may read several tables, so then the loads of one snapshot join together.
        join_together = bool(self._states.policy.settings.after_cycle) and not self._context.spool.half_full
        overdue = not join_together and any(now - load.finished_at > _JOIN_SECONDS for load in finished.values())
        busy = self._busy_groups()
        due = [load for load in finished.values() if overdue or load.instalment or self._group(load) not in busy]
        reading = self._context.watcher.reading
        if reading.plan is not self._states.plan:
            return []
        confirmed = [load for load in due if load.finished_at < reading.read_at]
        if len(confirmed) < len(due) and not (overdue and confirmed):
            self._context.watcher.request()
            return []
        return confirmed if join_together else confirmed[:_MOST_JOINS]

    def _group(self, load: FinishedLoad) -> LoadGroup:
        return self._running[load.name].group

    def prepare_to_join(self, loads: list[FinishedLoad]) -> list[FinishedLoad]:
        """A load that comes as batches needs its table first. Returns those that can join now."""
        states = self._states
        unmade = [self._running[load.name] for load in loads if not load.loader]
        unmade = [running for running in unmade if running.evolution.old != running.evolution.new]
        for running in unmade:
            states.store_evolution(running.load.order.name, running.evolution)
            running.evolution = replace(running.evolution, old=running.evolution.new, became=None)
        if unmade:
            finish_evolutions(states)
        for load in loads:
            if load.instalment:
                self._resumption.keep_log_from(load.instalment.state.since)
        return [
            replace(load, shape=self._running[load.name].shape, evolution=self._running[load.name].evolution)
            for load in loads
            if load.name in states.loading and load.name not in states.locked
        ]

    def joined(self, load: FinishedLoad, counts: Counts) -> None:
        name = load.name
        running = self._running[name]
        self._retry.progressed()
        if state := self._states.state(name).load:
            # That was only an instalment. The table's state now keeps the log for the next.
            self._context.spool.leave(running.load)
            running.load.committed(state)
            return
        figures = f"{counts.read:,} rows read, {counts.written:,} written"
        if load.instalment:
            figures = f"{load.instalment.state.rows_read:,} rows read"
        log.info("Loaded %s into %s: %s.", name, self._states.target, figures)
        self._end(name)
        if running.shape.aggregate:
            # An aggregate that keeps falling into doubt is then loading at most half of the time.
            now = time.monotonic()
            self._not_before[name] = now + max(_DEBOUNCE_SECONDS, now - running.started_at)

    def postpone(self, name: str) -> None:
        """The load is finished, but joining it alters a table that another session has locked."""
        self._postponed.add(name)
        delay = self._lock_retry.failed(lock_trouble(name, self._states.target), LOCK_PAUSE_SECONDS)
        for waiting in self._postponed:
            self._not_before[waiting] = time.monotonic() + delay

    def start_again(self, name: str) -> None:
        """Calls off the table's load, if it has one. The next `poll` starts another if the table is still loading."""
        self._end(name)
        self._not_before.pop(name, None)

    def close(self) -> None:
        self._retry.connected()
        for name in list(self._running):
            self._end(name, keep=True)

    def _end(self, name: str, keep: bool = False) -> None:
        """With `keep`, the table's next load goes on from where this one has come."""
        if running := self._running.pop(name, None):
            self._resumption.ended(name, keep)
            running.load.cancel(keep)
            self._context.spool.hold(running, None)
        self._postponed.discard(name)
        if not self._postponed:
            self._lock_retry.progressed()

    def _busy_groups(self) -> set[LoadGroup]:
        return {running.group for running in self._running.values() if not running.load.result.done()}

    def _keep_changes(self, name: str, running: _Running, position: str) -> bool:
        """Has the spool keep what the load will join with. Returns false if the load must start again instead."""
        spool = self._context.spool
        mark = running.load.mark
        if not mark:
            # Its snapshot is still to come, and will need nothing from before it. The hold moves only under pressure,
            # because the snapshot may have been taken a moment ago.
            if spool.nbytes > spool.max_bytes / 4:
                spool.hold(running, position)
            return True
        spool.hold(running, mark)
        is_locked_out = name in self._postponed or name in self._states.locked
        if is_locked_out and spool.full and spool.is_oldest(min(mark, self._resumption.since(name) or mark)):
            return False
        return spool.reaches_back_to(mark)

    def _is_still_wanted(self, name: str, running: _Running) -> bool:
        planned = self._states.planned(name)
        if name not in self._states.loading or not planned or not planned.shape or planned.problems:
            return False
        old = running.shape
        new = planned.shape
        if old is not new:
            if old.fingerprint != new.fingerprint or not same_rows(self._context.source, old.table, new.table):
                return False
            running.shape = new
        return True

    def _due(self) -> dict[str, Shape]:
        idle = self._states.loading - self._running.keys() - set(self._states.locked)
        if idle and len(self._busy_groups()) >= _MAX_SNAPSHOTS:
            # A load that can resume keeps the log from being released, so it waits for no other.
            idle = {name for name in idle if self._states.state(name).load}
        idle -= self._resumption.awaiting_catalog()
        due = {}
        for name in sorted(idle):
            planned = self._states.planned(name)
            if planned and planned.shape and not planned.problems and self._not_before.get(name, 0) <= time.monotonic():
                due[name] = planned.shape
        return due

    def _start(self, shapes: dict[str, Shape], position: str) -> None:
        states = self._states
        loads = [TableLoad(self._resumption.resuming(order)) for order in plan_loads(states, shapes)]
        if not loads:
            return
        group = LoadGroup(loads, self._wake)
        for load in loads:
            running = _Running(load, group, load.order.shape, load.order.evolution, time.monotonic())
            self._running[load.order.name] = running
            self._context.spool.hold(running, position)
        names = (
            ", ".join(load.order.name for load in loads) if len(loads) <= _NAMED_IN_LOG else f"{len(loads):,} tables"
        )
        log.info("Loading %s into %s.", names, states.target)

        def run() -> None:
            group.run(self._context, self._target, self._parallelism, self._local_folder)
            self._wake()

        self._context.runtime.spawn(f"load {states.target}", run)
