"""Judges whether the condition of an alert holds for a running task."""

import math
import time
from contextlib import suppress

from tailrace.engine.context import Context
from tailrace.engine.task import Task
from tailrace.model.errors import TailraceError
from tailrace.model.settings import Alert
from tailrace.operations.status.headroom import Headroom, needed_from
from tailrace.operations.status.report import State, Status

_HEALTH_SECONDS = 5
_MOST_NAMED = 20


class Conditions:
    def __init__(self, task: Task) -> None:
        self._task = task
        self._headroom = Headroom()
        self._headroom_seconds = math.inf
        self._health_at = -math.inf
        self._unknown_since: dict[tuple[str, str], float] = {}
        """By target and table, since when its lag has not been known."""

    def observe(self, status: Status) -> None:
        """Comes before the findings on each new status."""
        now = time.monotonic()
        self._unknown_since = {key: self._unknown_since.get(key, now) for key in _unknown_lags(status)}

    def finding(self, context: Context, status: Status, alert: Alert) -> str | None:
        """Why the condition holds; empty if it does not; None if that cannot be told now."""
        match alert.condition:
            case "stopped":
                return "" if status.state in (State.LOADING, State.STREAMING) else None
            case "suspended":
                suspended = status.suspended[:_MOST_NAMED]
                return "\n".join(f"{name} on {target}: {table.reason}" for target, name, table in suspended)
            case "differs":
                return _of_tables(status, _differences(status))
            case "quarantined":
                return _of_tables(status, _unmended(status))
            case "trigger_failed":
                return "\n".join(target.step_error for target in status.targets.values() if target.step_error)
            case "log_headroom":
                left = self._log_headroom(context)
                return f"The source keeps the task's log for about {left:,.0f} s more." if left < alert.seconds else ""
        return self._lag(context, status, alert.seconds)

    def _lag(self, context: Context, status: Status, limit: float) -> str | None:
        late = self._late(status, limit)[:_MOST_NAMED]
        if context.spool.half_full:
            late.append("The spool is over half full. Once it is full, every target waits for the slowest.")
        if late:
            return " ".join([*late, status.error]).strip()
        return None if status.lag_seconds is None else ""

    def _late(self, status: Status, limit: float) -> list[str]:
        """A lag that has not been known for longer than the limit may well be over it."""
        late = []
        for name, target in status.targets.items():
            for label, table in target.tables.items():
                if table.lag_seconds is not None and table.lag_seconds > limit:
                    late.append(f"{label} on {name} is {table.lag_seconds:,.0f} s behind.")
        for (name, label), since in self._unknown_since.items():
            if (seconds := time.monotonic() - since) > limit:
                what = f"{label} on {name}" if label else name
                late.append(f"The lag of {what} has not been known for {seconds:,.0f} s.")
        return late

    def _log_headroom(self, context: Context) -> float:
        if time.monotonic() - self._health_at > _HEALTH_SECONDS and not context.runtime.stopping.is_set():
            self._health_at = time.monotonic()
            with suppress(TailraceError):
                health = context.source.health(needed_from(context.spool, self._task.appliers))
                seconds = self._headroom.seconds(health)
                self._headroom_seconds = math.inf if seconds is None else seconds
        return self._headroom_seconds


def _unknown_lags(status: Status) -> list[tuple[str, str]]:
    """Each is a target and a table. The table is empty for a target whose tables are not known either."""
    unknown = []
    for name, target in status.targets.items():
        if target.lag_seconds is None:
            labels = [label for label, table in target.tables.items() if table.lag_seconds is None]
            unknown += [(name, label) for label in labels or [""]]
    return unknown


def _differences(status: Status) -> list[str]:
    found = []
    for name, target in status.targets.items():
        for label, table in target.tables.items():
            if table.difference:
                found.append(f"{label} on {name}: {table.difference}.")
    return found


def _unmended(status: Status) -> list[str]:
    return [f"{name} on {target} lacks {table.unmended:,} quarantined rows." for target, name, table in status.unmended]


def _of_tables(status: Status, lines: list[str]) -> str | None:
    """To find nothing proves nothing while a target's tables are not known."""
    is_known = all(target.tables for target in status.targets.values())
    return "\n".join(lines[:_MOST_NAMED]) if lines or is_known else None
