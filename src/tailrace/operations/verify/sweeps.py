"""Verifies each table again and again while the task runs, one at a time, if the task file has `verify`."""

import logging
import time
from collections.abc import Callable
from datetime import UTC, datetime

from tailrace.engine.apply.applier import Applier
from tailrace.model.checkpoint import Phase
from tailrace.model.errors import Stopped, TailraceError
from tailrace.model.settings import Sweeps
from tailrace.operations.running_task import RunningTask
from tailrace.operations.verify.keeping import keep
from tailrace.operations.verify.report import Verdict
from tailrace.operations.verify.table import Request, TableVerifier
from tailrace.operations.verify.verify import is_comparable

log = logging.getLogger(__name__)

_LOOK_SECONDS = 0.5
_RETRY_SECONDS = 600


class Sweeper:
    def __init__(self, task: RunningTask, on_finding: Callable[[], None]) -> None:
        self._task = task
        self._on_finding = on_finding
        self._not_before: dict[tuple[str, str], float] = {}
        """By target and table, so that one that cannot be verified keeps no other waiting."""

    def run(self) -> None:
        while True:
            settings = self._task.context.watcher.plan.settings.verify
            due = settings and self._most_overdue(settings)
            if settings and due:
                self._sweep(*due, settings)
            else:
                self._task.runtime.sleep(_LOOK_SECONDS)

    def _most_overdue(self, settings: Sweeps) -> tuple[Applier, str] | None:
        due = []
        for applier in self._task.appliers.values():
            status = applier.status
            for name, state in status.checkpoint.tables.items():
                checked_at = state.verified.checked_at or datetime.min.replace(tzinfo=UTC)
                is_due = (datetime.now(UTC) - checked_at).total_seconds() >= settings.every
                is_steady = status.connected and state.phase is Phase.STREAMING and not state.held_at
                may_try = self._not_before.get((applier.name, name), 0) <= time.monotonic()
                if is_due and is_steady and may_try and is_comparable(self._task, applier, name):
                    due.append((checked_at, applier, name))
        if not due:
            return None
        _, applier, name = min(due, key=lambda entry: entry[0])
        return applier, name

    def _sweep(self, applier: Applier, name: str, settings: Sweeps) -> None:
        request = Request(repair=settings.repair, scheduled=True)
        try:
            table = TableVerifier(self._task, applier, name, request).run()
            keep(self._task, applier, [table], request)
        except Stopped:
            raise
        except TailraceError as error:
            log.warning("%s could not be verified on %s. %s", name, applier.name, error)
        else:
            if table.verdict in (Verdict.DIFFERENT, Verdict.REPAIRED):
                outcome = "was repaired" if table.verdict is Verdict.REPAIRED else "differs"
                log.warning("%s %s on %s: %s.", name, outcome, applier.name, table.counts)
                self._on_finding()
            elif table.verdict is Verdict.EQUAL:
                log.info("%s is equal on %s: %s rows.", name, applier.name, f"{table.source_rows:,}")
            else:
                log.warning("%s could not be verified on %s. %s", name, applier.name, table.reason)
        self._not_before[applier.name, name] = time.monotonic() + min(settings.every, _RETRY_SECONDS)
