"""Gathers a running task's status, and keeps the latest on disk."""

import os
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace

from tailrace.engine.apply.status import ApplierStatus
from tailrace.engine.capture.capture import CaptureStatus
from tailrace.engine.context import Context
from tailrace.engine.local_files import Home
from tailrace.engine.plan.plan import Planned
from tailrace.engine.runtime import Runtime
from tailrace.model.checkpoint import Counts, Phase, from_json, to_json
from tailrace.model.row_values import failure_message
from tailrace.model.secrets import redact
from tailrace.model.settings import TaskSettings
from tailrace.operations.status.lag import table_lags, unread_age
from tailrace.operations.status.report import State, Status, TargetStatus

_SAVE_SECONDS = 5


def saved_status(home: Home) -> Status | None:
    with suppress(OSError, ValueError):
        return from_json(Status, home.status.read_bytes())
    return None


class Reporter:
    def __init__(self, home: Home, runtime: Runtime) -> None:
        self._home = home
        self._runtime = runtime
        self._targets: dict[str, TargetStatus] = {}
        self._earlier: dict[str, dict[str, Counts]] = {}
        self._saved_at = 0.0

    def recall(self) -> None:
        """Counts go on from the last run's."""
        self._targets = saved.targets if (saved := saved_status(self._home)) else {}
        self._earlier = {name: target.counts for name, target in self._targets.items()}

    def counts(self, target: str) -> dict[str, Counts]:
        return self._targets.get(target, TargetStatus()).counts

    def status(
        self,
        settings: TaskSettings,
        context: Context | None,
        capture: CaptureStatus | None,
        appliers: Mapping[str, ApplierStatus],
        notice: str,
    ) -> Status:
        troubles = self._runtime.troubles
        error = str(troubles[0]) if troubles else notice
        status = Status(settings.name, State.STARTING, settings.tags, error, os.getpid())
        unread = unread_age(capture, context.spool.full) if capture and context else None
        for name in settings.targets:
            applier = appliers.get(name) or ApplierStatus()
            if applier.connected:
                planned = context.watcher.plan.targets.get(name, {}) if context else {}
                self._targets[name] = _of_applier(applier, planned)
            lags = table_lags(name, applier, context, unread) if context else {}
            target = self._targets.get(name, TargetStatus()).with_lags(lags)
            for label, table in target.tables.items():
                table.run_counts = _since(self._earlier.get(name, {}).get(label, Counts()), table.counts)
            target.error = next((str(trouble) for trouble in troubles if trouble.target == name), "")
            if applier.connected and not target.tables:
                target.lag_seconds = unread
            status.targets[name] = target
        if context:
            status.position = context.spool.position.mark
            status.spool_bytes = context.spool.nbytes
            status.tuning = [choice for applier in appliers.values() for choice in applier.choices]
            status.tuning.append(context.throttle.choice())
        tables = [table for target in status.targets.values() for table in target.tables.values()]
        if troubles:
            status.state = State.RETRYING
        elif capture and capture.connected and all(applier.connected for applier in appliers.values()):
            status.state = State.LOADING if any(table.state is Phase.LOADING for table in tables) else State.STREAMING
        return status

    def save_if_due(self, status: Callable[[], Status]) -> None:
        if time.monotonic() - self._saved_at > _SAVE_SECONDS:
            self.save(status())

    def save(self, status: Status, final: bool = False) -> None:
        if final:
            failure = self._runtime.failure
            state = State.FAILED if failure else State.STOPPED
            error = redact(failure_message(failure)) if failure else ""
            targets = {name: target.with_lags({}) for name, target in status.targets.items()}
            status = replace(status, state=state, error=error, targets=targets)
        # Nothing depends on this file, so a full disk is reported by whatever really needs the space.
        with suppress(OSError):
            self._home.write(self._home.status, to_json(status))
        self._saved_at = time.monotonic()


def _since(earlier: Counts, now: Counts) -> Counts:
    return Counts(**{name: max(count - getattr(earlier, name), 0) for name, count in vars(now).items()})


def _of_applier(applier: ApplierStatus, planned: Mapping[str, Planned]) -> TargetStatus:
    status = TargetStatus.of(applier.checkpoint, dict(applier.totals))
    status.step_error = applier.step_failure
    status.failed_cycles = list(applier.failed_cycles)
    for name, progress in applier.loads.items():
        if table := status.tables.get(name):
            table.loaded_rows = progress.rows_read
            table.estimated_rows = progress.estimated_rows
    for name, table in status.tables.items():
        if name in planned and (shape := planned[name].shape):
            table.withheld = dict(shape.withheld)
    return status
