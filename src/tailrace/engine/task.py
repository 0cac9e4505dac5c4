"""A running task. Its supervisor thread starts the others, and keeps the plan current."""

import logging
import os
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing
from typing import Self, TypeVar

from tailrace.engine.apply.applier import Applier
from tailrace.engine.apply.session import StartOverride
from tailrace.engine.capture.capture import Capture
from tailrace.engine.capture.spool import Spool
from tailrace.engine.context import Context
from tailrace.engine.local_files import Busy, Home
from tailrace.engine.plan.task_file_watcher import TaskFileWatcher
from tailrace.engine.runtime import Retry, Runtime, quick_thread_switches
from tailrace.engine.startup import RunOptions, Startup
from tailrace.engine.tuning.throttle import Throttle
from tailrace.model.checkpoint import Counts
from tailrace.model.errors import TailraceError, Transient, UsageError
from tailrace.model.names import match_tables, suggest
from tailrace.model.settings import TaskSettings
from tailrace.task_connectors import create_source, create_target

log = logging.getLogger(__name__)

Answer = TypeVar("Answer")

_TICK_SECONDS = 0.4
_GRACE_SECONDS = 0.5
"""How long threads get to stop by themselves, before their connections are closed under them."""
_STOP_SECONDS = 3.5
_UNDO_SECONDS = 1.5


def retry_seconds() -> float:
    try:
        return float(os.environ.get("TAILRACE_RETRY_SECONDS", 30))
    except ValueError:
        raise UsageError("TAILRACE_RETRY_SECONDS must be a number.") from None


class Task:
    """Runs while it is entered. `operations.running_task` adds reports and commands, through the hooks at the end.

    Only the supervisor assigns its attributes, and it replaces `appliers` whole.
    """

    def __init__(self, settings: TaskSettings, options: RunOptions) -> None:
        self.settings = settings
        self.options = options
        self.home = Home.of(settings)
        self.runtime = Runtime(retry_seconds() if options.bounded else None)
        self.appliers: Mapping[str, Applier] = {}
        self.capture: Capture | None = None
        self._source = create_source(settings)
        self._targets = {name: create_target(settings, name) for name in settings.targets}
        self._startup = Startup(settings, options, self._source, self._targets, self.runtime)
        self._task_file = TaskFileWatcher(settings, self._source, self._check_settings)
        self._check_settings(settings)
        self._context: Context | None = None
        self._refreshes: deque[Future[None]] = deque()
        self._held = ExitStack()
        self._has_lock = False

    def __enter__(self) -> Self:
        self._held.enter_context(quick_thread_switches())
        self.runtime.spawn("supervisor", self._supervise)
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        runtime = self.runtime
        deadline = time.monotonic() + _STOP_SECONDS
        runtime.stopping.set()
        if self._context:
            self._context.watcher.wake()
        for applier in self.appliers.values():
            applier.wake()
        runtime.join(time.monotonic() + _GRACE_SECONDS)
        runtime.spawn("closing the source", self._source.close)
        for target in self._targets.values():
            runtime.spawn("closing a target", target.close)
        runtime.join(deadline - _UNDO_SECONDS if self._startup.undoable else deadline)
        if self._startup.undoable and not any(applier.status.has_opened for applier in self.appliers.values()):
            runtime.spawn("undoing", self._undo_preparation)
        runtime.join(deadline)
        with self._held:
            if self._has_lock:
                self._on_stopped()

    # What commands call, from their own threads.

    @property
    def notice(self) -> str:
        """What the task waits for before it can start, or why the last edit to its file was refused."""
        return self._startup.waiting or self._task_file.error

    @property
    def context(self) -> Context:
        """Waits for the task to start."""
        self.wait(lambda: self._context)
        assert self._context
        return self._context

    def wait(self, condition: Callable[[], object]) -> None:
        """Gives up if the task does nothing but retry, since a command should not wait for ever."""
        healthy_at = time.monotonic()
        patience = retry_seconds()

        def holds() -> object:
            nonlocal healthy_at
            troubles = self.runtime.troubles
            obstacle = str(troubles[0]) if troubles else self._startup.waiting
            if not obstacle or self.options.bounded:
                healthy_at = time.monotonic()
            elif time.monotonic() - healthy_at > patience:
                raise TailraceError(f"The task has been waiting for {patience:g} s. {obstacle}")
            return condition()

        self.runtime.wait_for(holds)

    def result(self, applier: Applier, answer: "Future[Answer]") -> Answer:
        self.wait(lambda: answer.done() or applier.is_retired)
        if not answer.done():
            raise TailraceError(f"Target {applier.name} was changed meanwhile.", "Run the command again.")
        return answer.result()

    def refresh(self) -> None:
        """Returns once the plan reflects the task file and the source's catalog as they are now."""
        watcher = self.context.watcher
        answer: Future[None] = Future()
        self._refreshes.append(answer)
        watcher.wake()
        self.wait(answer.done)

    def catch_up(self, mark: str, chosen: Mapping[str, Sequence[str]] | None = None) -> None:
        """Waits until all through `mark` is on every target, or in the `chosen` tables, and its steps have run."""
        # A target may be past the mark of a server whose log is not the one that it has followed.
        self.wait(lambda: self.capture and self.capture.status.connected)
        answers = {
            applier: applier.catch_up(mark, None if chosen is None else set(chosen[name]))
            for name, applier in self.appliers.items()
            if chosen is None or chosen.get(name)
        }
        self.wait(lambda: all(answer.done() or applier.is_retired for applier, answer in answers.items()))

    def build_schemas(self) -> None:
        """Waits for the indexes and constraints that `copy_schema` builds after the load."""
        copying = [applier for name, applier in self.appliers.items() if self.settings.targets[name].copy_schema]
        answers = {applier: applier.build_schema() for applier in copying}
        for applier, answer in answers.items():
            self.result(applier, answer)

    def choose(self, texts: Sequence[str]) -> dict[str, list[str]]:
        """By target, the tables that the user means; all of them if none is named."""
        return _chosen_tables(self.context, texts)

    # The supervisor.

    def _supervise(self) -> None:
        self._take_lock()
        context = self._start()
        retry = Retry(self.runtime, "Source's catalog")
        while True:
            context.watcher.wait(_TICK_SECONDS)
            self.runtime.sleep()
            try:
                self._keep_plan_current(context, retry)
            except Transient as error:
                self.runtime.sleep(retry.failed(error))
            self._on_tick()

    def _take_lock(self) -> None:
        while not self._has_lock:
            try:
                self._held.enter_context(self.home.locked(0 if self.options.standby else 2))
                self._has_lock = True
            except Busy:
                if not self.options.standby:
                    raise
                self._startup.wait_for_local_copy()
        self._on_locked(self._held)

    def _start(self) -> Context:
        start = self._startup.run()
        spool = Spool(self.home.folder, start.position, self.settings.spool.max)
        watcher = start.watcher
        context = Context(
            runtime=self.runtime,
            home=self.home,
            source=self._source,
            identity=start.identity,
            spool=spool,
            watcher=watcher,
            throttle=Throttle(watcher.tuning),
            first_mark=start.mark,
            site=start.site,
        )
        capture = Capture(self._source, start.identity, spool, self.runtime, lambda: watcher.reading.wanted)
        self._align_appliers(context, start.override)
        self.runtime.spawn("capture", capture.run)
        self._context = context
        self.capture = capture
        self._on_started(context)
        log.info("Task %s has started, at position %s.", self.settings.name, start.position)
        return context

    def _keep_plan_current(self, context: Context, retry: Retry) -> None:
        watcher = context.watcher
        refreshes = len(self._refreshes)
        if self.settings is watcher.plan.settings:
            statuses = {name: applier.status for name, applier in self.appliers.items()}
            checkpoints = {name: status.checkpoint for name, status in statuses.items() if status.connected}
            if edited := self._task_file.poll(watcher.plan, self._targets, checkpoints, patient=not refreshes):
                self.settings, self._targets = edited
        if refreshes or watcher.is_due or self.settings is not watcher.plan.settings:
            watcher.review(self.settings, self._targets)
            retry.progressed()
            context.spool.max_bytes = self.settings.spool.max
            self._align_appliers(context, StartOverride())
            for applier in self.appliers.values():
                applier.wake()
        for _ in range(refreshes):
            self._refreshes.popleft().set_result(None)

    def _align_appliers(self, context: Context, override: StartOverride) -> None:
        """Gives each target an applier, and retires those whose target has left or changed."""
        kept = {name: old for name, old in self.appliers.items() if old.target is self._targets.get(name)}
        new = {
            name: Applier(name, target, context, override, self._earlier_counts(name))
            for name, target in self._targets.items()
            if name not in kept
        }
        for name, old in self.appliers.items():
            if name not in kept:
                log.info("Target %s is no longer written to as before.", name)
                old.retire()
        if not self.appliers and (self.options.reload or self.options.reload_all):
            for name, labels in _chosen_tables(context, self.options.reload).items():
                new[name].reload(labels, context.first_mark)
        self.appliers = kept | new
        for name, applier in new.items():
            self.runtime.spawn(f"target {name}", applier.run)

    def _undo_preparation(self) -> None:
        with closing(create_source(self.settings)) as source:
            source.drop()

    # Hooks.

    def _check_settings(self, settings: TaskSettings) -> None:
        """Raises if the task cannot run with these, whether at its start or after an edit."""

    def _earlier_counts(self, target: str) -> Mapping[str, Counts]:
        return {}

    def _on_locked(self, held: ExitStack) -> None:
        """This process is now the task's one copy on this machine. `held` is closed when the task has stopped."""

    def _on_started(self, context: Context) -> None:
        pass

    def _on_tick(self) -> None:
        pass

    def _on_stopped(self) -> None:
        pass


def _chosen_tables(context: Context, texts: Sequence[str]) -> dict[str, list[str]]:
    plan = context.watcher.plan
    known = {planned.table.name for planned in plan.planned}
    names = set() if texts else known
    # A report's label is taken too, since `sales as of` may be a table's name or a second entry for `sales`.
    labelled = {label: planned.table.name for tables in plan.targets.values() for label, planned in tables.items()}
    for text in texts:
        found = [labelled[text]] if text in labelled else match_tables(text, known)
        if not found:
            raise UsageError(f"The task has no table {text}.", suggest(text, known))
        names.update(found)
    return {
        target: [label for label, planned in tables.items() if planned.table.name in names]
        for target, tables in plan.targets.items()
    }
