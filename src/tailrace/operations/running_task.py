"""A task together with what shows it to the outside: its status, its alerts, and the socket for commands."""

import threading
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial

from tailrace.drivers.scratch import remove_abandoned
from tailrace.engine.context import Context
from tailrace.engine.local_files import disk_error
from tailrace.engine.startup import RunOptions
from tailrace.engine.task import Task
from tailrace.model.checkpoint import Counts
from tailrace.model.errors import TailraceError
from tailrace.model.row_values import failure_message
from tailrace.model.settings import TaskSettings
from tailrace.operations import command_socket
from tailrace.operations.status.alerts import Alerts, require_sendable
from tailrace.operations.status.collect import Reporter
from tailrace.operations.status.conditions import Conditions
from tailrace.operations.status.report import Status, at_rest

_ALERT_CHECK_SECONDS = 1
_FAILURE_ALERT_SECONDS = 15
_STOP_ALERT_SECONDS = 1
_SETTINGS_SECONDS = 1

Answerer = Callable[["RunningTask", command_socket.Request], str]


class RunningTask(Task):
    """`answer` serves the commands that reach it."""

    def __init__(self, settings: TaskSettings, options: RunOptions, answer: Answerer) -> None:
        super().__init__(settings, options)
        self.verifying = threading.Lock()
        """Held by a `verify` command."""
        self.stepping = threading.Lock()
        """Held for each step of a verification, so that a command and a sweep take turns."""
        self.reading_cycles: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)
        """By target, held while a command reads its cycles."""
        self._answer = answer
        self._reporter = Reporter(self.home, self.runtime)
        self._alerts = Alerts(self.home)
        self._conditions = Conditions(self)

    def status(self) -> Status:
        capture = self.capture.status if self.capture else None
        appliers = {name: applier.status for name, applier in self.appliers.items()}
        return self._reporter.status(self.settings, self._context, capture, appliers, self.notice)

    def _check_settings(self, settings: TaskSettings) -> None:
        require_sendable(settings)

    def _earlier_counts(self, target: str) -> Mapping[str, Counts]:
        return self._reporter.counts(target)

    def _on_locked(self, held: ExitStack) -> None:
        try:
            if not self.options.resume_only:
                self.home.behind.touch()
            held.enter_context(command_socket.serving(self.home, lambda request: self._answer(self, request)))
        except OSError as error:
            raise TailraceError(*disk_error("the task's files", self.home.folder, error)) from error
        remove_abandoned()
        self._reporter.recall()
        self._reporter.save(self.status())

    def _on_started(self, context: Context) -> None:
        self.runtime.spawn("alerts", lambda: self._watch_alerts(context))
        if not self.options.bounded:
            self.runtime.spawn("verify", lambda: self._sweep(context))

    def _watch_alerts(self, context: Context) -> None:
        while True:
            self.runtime.sleep(_ALERT_CHECK_SECONDS)
            if context.watcher.plan.settings.alerts:
                self._check_alerts(context, self.status())

    def _check_alerts(self, context: Context, status: Status) -> None:
        self._conditions.observe(status)
        self._alerts.update(context.watcher.plan.settings, partial(self._conditions.finding, context, status))

    def _sweep(self, context: Context) -> None:
        while not context.watcher.plan.settings.verify:
            self.runtime.sleep(_SETTINGS_SECONDS)
        # Only a task that verifies pays for these imports.
        from tailrace.operations.verify.sweeps import Sweeper

        Sweeper(self, lambda: self._check_alerts(context, self.status())).run()

    def _on_tick(self) -> None:
        self._reporter.save_if_due(self.status)

    def _on_stopped(self) -> None:
        self._reporter.save(self.status(), final=True)
        if self.settings.alerts:
            patience = _FAILURE_ALERT_SECONDS if self.runtime.failure else _STOP_ALERT_SECONDS
            self.runtime.spawn("last alerts", self._send_last_alerts).join(patience)

    def _send_last_alerts(self) -> None:
        failure = self.runtime.failure
        # A run that was meant to end has not stopped, unless it failed.
        has_stopped = failure is not None or not self.options.bounded
        if has_stopped:
            reason = f"It failed. {failure_message(failure)}" if failure else "It was asked to stop."
            self._alerts.send_stopped(self.settings, reason)
        if self._context:
            status = self.status()
            self._check_alerts(self._context, at_rest(status) if has_stopped else status)
