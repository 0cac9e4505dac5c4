"""Keeps one task as the catalog wants it. Each has its own thread, so a task that hangs holds up no other."""

import hashlib
import logging
import random
import threading
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tailrace.fleet.catalog import Catalog, Entry
from tailrace.fleet.policy import Policy
from tailrace.fleet.runners.process import Process, Sighting
from tailrace.model.errors import TailraceError
from tailrace.model.row_values import failure_message
from tailrace.operations.status.report import State, worst_lag

log = logging.getLogger(__name__)

_LOOK_SECONDS = 2.0
_STARTING_SECONDS = 0.25
_IDLE_SECONDS = 30.0
_LONGEST_DELAY = 300
_HEALTHY_SECONDS = 60
_SAMPLES = 900


class Sample(NamedTuple):
    time: float
    lag_seconds: float | None
    rows_per_second: float


@dataclass(frozen=True)
class Condition:
    state: State = State.STOPPED
    error: str = ""
    status: dict[str, Any] | None = None
    """The engine's own, or the last that it gave."""
    node: str = ""
    alive: bool = False

    @property
    def targets(self) -> dict[str, Any]:
        return dict(self.status["targets"]) if self.status else {}

    @property
    def tables(self) -> list[dict[str, Any]]:
        return [table for target in self.targets.values() for table in target["tables"].values()]

    @property
    def lag_seconds(self) -> float | None:
        return worst_lag(target["lag_seconds"] for target in self.targets.values())

    @property
    def concerns(self) -> list[str]:
        """What needs a person, whatever the task's state. A status that an earlier release stored lacks some keys."""
        tables = self.tables
        targets = self.targets.values()
        numbers = {
            "Suspended tables": sum(table["state"] == "suspended" for table in tables),
            "Cycles with a failed step": sum(len(target.get("failed_cycles", ())) for target in targets),
            "Quarantined rows": sum(table.get("unmended", 0) for table in tables),
            "Tables found to differ": sum(bool(table.get("difference")) for table in tables),
            "Tables to purge": sum(len(target.get("unpurged", ())) for target in targets),
        }
        return [f"{what}: {number:,}" for what, number in numbers.items() if number]


def _without_lags(status: dict[str, Any] | None) -> dict[str, Any] | None:
    """The last status of a task that no longer answers. What it said of its lag has stopped being true."""
    if not status:
        return status
    targets = {}
    for name, target in status["targets"].items():
        tables = {label: table | {"lag_seconds": None} for label, table in target["tables"].items()}
        targets[name] = target | {"lag_seconds": None, "tables": tables}
    return status | {"targets": targets}


class Keeper:
    def __init__(
        self, entry: Entry, status: dict[str, Any] | None, process: Process, catalog: Catalog, policy: Policy
    ) -> None:
        self.entry = entry
        self.process = process
        self.condition = Condition(State.STARTING if entry.wanted else State.STOPPED, status=_without_lags(status))
        self.samples: deque[Sample] = deque(maxlen=_SAMPLES)
        self.restarts = 0
        self._catalog = catalog
        self._policy = policy
        self._changed = threading.Condition()
        self._asked = 1
        """This counts the requests, and `_settled` those that have been tried."""
        self._settled = 0
        self._closing = False
        self._afresh = False
        """A request has come, so earlier failures no longer delay a start."""
        self._running = False
        self._stops_asked = 0
        self._stops_made = 0
        self._installed = 0
        """The revision in the task's file."""
        self._failures = 0
        self._rows = 0
        """So many had been read at the last sample."""
        self._started_at = 0.0
        self._retry_at = 0.0
        threading.Thread(target=self._keep, name=f"keeper {entry.name}", daemon=True).start()

    def want(self, entry: Entry, stop: bool) -> None:
        """Also gives a task that has failed another try. A `stop` ends commands on a stopped task too."""
        with self._changed:
            self.entry = entry
            self._afresh = True
            self._asked += 1
            self._stops_asked += stop
            self._changed.notify_all()

    def close(self) -> None:
        """Stops the task for good, whatever the catalog wants."""
        self._closing = True
        self.want(self.entry, stop=True)

    def remember(self, status: dict[str, Any] | None) -> None:
        """Replaces the last status of a task that is not running."""
        self._catalog.keep_status(self.entry.name, status)
        condition = self.condition
        if not condition.alive:
            self.condition = replace(condition, status=_without_lags(status))

    def settle(self, deadline: float) -> None:
        """Waits until what was asked has been tried."""
        with self._changed:
            asked = self._asked
            self._changed.wait_for(lambda: self._settled >= asked, deadline - time.monotonic())

    def _keep(self) -> None:
        while True:
            with self._changed:
                asked = self._asked
                closing = self._closing
                afresh = self._afresh
                self._afresh = False
                entry = replace(self.entry, wanted=False) if closing else self.entry
                stops = self._stops_asked
            if afresh:
                self._failures = 0
                self._retry_at = 0.0
            try:
                if stops > self._stops_made and not entry.wanted:
                    self.process.stop()
                self._stops_made = stops
                pause = self._step(entry)
            except Exception as error:
                message = failure_message(error)
                if message != self.condition.error:
                    log.warning("Task %s: %s", entry.name, message)
                self.condition = Condition(State.RETRYING, message, _without_lags(self.condition.status))
                pause = _LOOK_SECONDS
            with self._changed:
                self._settled = asked
                self._changed.notify_all()
                if closing and self.condition.state is State.STOPPED:
                    return
                if self._asked == asked:
                    self._changed.wait(pause)

    def _step(self, entry: Entry) -> float:
        """Returns the seconds until the next."""
        launch = hashlib.sha256(repr((entry.summary["launch_digest"], self._policy.grants)).encode()).hexdigest()
        seen = self.process.look()
        if seen.alive and (not entry.wanted or seen.launch not in ("", launch)):
            self.process.stop()
            seen = self.process.look()
            self._running = not entry.wanted
        if seen.alive:
            return self._watch(entry, seen)
        if self._running:
            self._ended(entry, seen)
        if not entry.wanted:
            self.condition = Condition(status=_without_lags(self.condition.status))
        elif time.monotonic() >= self._retry_at:
            self.process.install(entry.edition)
            self.process.start(launch)
            self._running = True
            self._installed = entry.revision
            self._started_at = time.monotonic()
            self.condition = Condition(State.STARTING, status=_without_lags(self.condition.status), alive=True)
            return _STARTING_SECONDS
        if self.condition.state is not State.RETRYING:
            self.process.rest()
        return min(self._retry_at - time.monotonic(), _IDLE_SECONDS) if entry.wanted else _IDLE_SECONDS

    def _watch(self, entry: Entry, seen: Sighting) -> float:
        if self._installed != entry.revision:
            self.process.install(entry.edition)
            self._installed = entry.revision
        self._running = True
        if seen.status:
            state = State(seen.status["state"])
            error = seen.status["error"]
            self.condition = Condition(state, error, seen.status, seen.node, alive=True)
            self._sample()
        elif seen.error:
            self.condition = Condition(
                State.RETRYING, seen.error, _without_lags(self.condition.status), seen.node, alive=True
            )
        new = self.condition.state in (State.STARTING, State.LOADING) and time.monotonic() - self._started_at < 5
        return _STARTING_SECONDS if new else _LOOK_SECONDS * random.uniform(0.9, 1.1)

    def _sample(self) -> None:
        now = time.time()
        since = self.samples[-1].time if self.samples else 0
        if now - since < _LOOK_SECONDS / 2 or self.condition.state is State.STARTING:
            return
        rows = sum(table["counts"]["read"] + (table["loaded_rows"] or 0) for table in self.condition.tables)
        rate = max(rows - self._rows, 0) / (now - since) if since else 0
        self.samples.append(Sample(round(now, 1), self.condition.lag_seconds, round(rate, 1)))
        self._rows = rows

    def _ended(self, entry: Entry, seen: Sighting) -> None:
        self._running = False
        status = _without_lags(seen.status or self.condition.status)
        with suppress(TailraceError):
            self._catalog.keep_status(entry.name, status)
        if not entry.wanted:
            self.condition = Condition(status=status)
        elif seen.final:
            log.error("Task %s has failed. %s", entry.name, seen.error)
            self.condition = Condition(State.FAILED, seen.error, status)
            self._retry_at = float("inf")
        else:
            self._failures = 1 if time.monotonic() - self._started_at > _HEALTHY_SECONDS else self._failures + 1
            delay = min(2 ** min(self._failures - 1, 20), _LONGEST_DELAY)
            error = f"{seen.error or 'Its process was stopped from outside.'} It starts again in {delay} s."
            log.warning("Task %s: %s", entry.name, error)
            self.condition = Condition(State.RETRYING, error, status)
            self._retry_at = time.monotonic() + delay
            self.restarts += 1
            if seen.silent:
                threading.Thread(target=self._notify, args=(entry, seen.error), daemon=True).start()

    def _notify(self, entry: Entry, reason: str) -> None:
        try:
            self.process.perform("notify_stopped", entry.edition, {"reason": reason}, 60)
        except TailraceError as error:
            log.warning("Task %s: its alerts could not be sent. %s", entry.name, error)
