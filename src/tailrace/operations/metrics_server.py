"""Serves the metrics of one running task, for `run --metrics`."""

import json
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tailrace.model.checkpoint import to_json
from tailrace.model.errors import TailraceError, UsageError
from tailrace.operations.metrics import TaskMetrics
from tailrace.operations.running_task import RunningTask
from tailrace.operations.status.headroom import Headroom, needed_from

_LOOPBACK = "127.0.0.1"
_ASK_SECONDS = 10
_OUTDATED_SECONDS = 3 * _ASK_SECONDS


@dataclass(frozen=True)
class _LogReading:
    at: float = -math.inf
    retained_bytes: int | None = None
    headroom_seconds: float | None = None


class _Collector(Collector):
    """A scrape asks no database, so it is answered just when one hangs."""

    def __init__(self, task: RunningTask) -> None:
        self._task = task
        self._log = _LogReading()
        self._headroom = Headroom()

    def collect(self) -> Iterator[Metric]:
        status = self._task.status()
        metrics = TaskMetrics()
        metrics.add_task(status.name, status.state, status.tags, status.spool_bytes)
        metrics.add_targets(status.name, json.loads(to_json(status))["targets"])
        yield from metrics.families()
        log = self._log if time.monotonic() - self._log.at < _OUTDATED_SECONDS else _LogReading()
        for name, meaning, value in (
            ("tailrace_log_retained_bytes", "The log that the source keeps for the task.", log.retained_bytes),
            ("tailrace_log_headroom_seconds", "How much longer it will keep that log.", log.headroom_seconds),
        ):
            family = GaugeMetricFamily(name, meaning, labels=["task"])
            if value is not None:
                family.add_metric([status.name], value)
            yield family

    def watch_log(self) -> None:
        task = self._task
        task.runtime.wait_for(lambda: task.capture and task.capture.status.connected)
        while True:
            with suppress(TailraceError):
                self._log = self._read_log()
            task.runtime.sleep(_ASK_SECONDS)

    def _read_log(self) -> _LogReading:
        context = self._task.context
        health = context.source.health(needed_from(context.spool, self._task.appliers))
        retained = health.unread_bytes if health.retained_bytes is None else health.retained_bytes
        return _LogReading(time.monotonic(), retained, self._headroom.seconds(health))


@contextmanager
def serving_metrics(task: RunningTask, port: int) -> Iterator[None]:
    """It is entered before the task, so that a port that is taken starts nothing."""
    collector = _Collector(task)
    registry = CollectorRegistry()
    registry.register(collector)
    try:
        server, _ = start_http_server(port, _LOOPBACK, registry)
    except OSError as error:
        message = f"Cannot serve metrics on {_LOOPBACK}:{port}: {error.strerror}."
        raise UsageError(message, "Give --metrics another port.") from error
    task.runtime.spawn("metrics", collector.watch_log)
    try:
        yield
    finally:
        server.shutdown()
        server.server_close()
