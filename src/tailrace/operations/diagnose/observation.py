"""Samples a task, its source and its targets for a moment, for `diagnose`."""

import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from threading import Thread

from tailrace.engine.apply.applier import Applier
from tailrace.engine.apply.row_writer import SHAPING, WRITING
from tailrace.model.errors import Problem
from tailrace.model.position import Position
from tailrace.model.source import LogHealth, Source
from tailrace.model.target import Target
from tailrace.operations.running_task import RunningTask
from tailrace.operations.status.headroom import Headroom, needed_from

_WATCH_SECONDS = 2.0
PATIENCE_SECONDS = 8


@dataclass
class SourceSamples:
    health: list[LogHealth] = field(default_factory=list)
    round_trips: list[float] = field(default_factory=list)
    headroom: float | None = None
    head: str = ""


@dataclass
class _TargetSamples:
    obstacles: list[Problem | None] = field(default_factory=list)
    round_trips: list[float] = field(default_factory=list)
    starved: list[bool] = field(default_factory=list)


def _watch(sample: Callable[[], object]) -> "Future[None]":
    """Samples in a thread of its own, as the very thing that is slow may not answer."""
    future: Future[None] = Future()

    def run() -> None:
        deadline = time.monotonic() + _WATCH_SECONDS
        try:
            while time.monotonic() < deadline:
                sample()
                time.sleep(0.2)
            future.set_result(None)
        except Exception as error:
            future.set_exception(error)

    Thread(target=run, name="diagnose", daemon=True).start()
    return future


def watch_source(
    source: Source, captured: Callable[[], Position], needed: Callable[[], Position], probe: bool
) -> tuple[SourceSamples, "Future[None]"]:
    """The log has been read through `captured`, and must be kept from `needed`. `probe` also asks where it ends."""
    samples = SourceSamples()
    headroom = Headroom()

    def sample() -> None:
        if probe and not samples.head:
            samples.head = source.head().mark
        health = source.health(captured())
        samples.health.append(health)
        is_kept_by_age = health.headroom_seconds is not None
        if is_kept_by_age and needed() < captured():
            health = source.health(needed())
        samples.headroom = headroom.seconds(health)
        if (seconds := source.round_trip()) is not None:
            samples.round_trips.append(seconds)

    return samples, _watch(sample)


def _watch_target(target: Target, writing: Callable[[], bool]) -> tuple[_TargetSamples, "Future[None]"]:
    samples = _TargetSamples()

    def sample() -> None:
        samples.obstacles.append(target.obstacle())
        samples.starved.append(writing() and target.waits_for_network())
        if (seconds := target.round_trip()) is not None:
            samples.round_trips.append(seconds)

    return samples, _watch(sample)


class Observation:
    def __init__(self, task: RunningTask) -> None:
        self.task = task
        self.context = task.context
        self.appliers = dict(task.appliers)
        spool = self.context.spool
        capture = task.capture
        started = time.monotonic()
        assert capture
        self.before = task.status()
        cpu_before = capture.status.cpu_seconds
        meters = {name: applier.meter.read() for name, applier in self.appliers.items()}
        self.source, self.source_watch = watch_source(
            self.context.source, lambda: spool.position, lambda: needed_from(spool, self.appliers), probe=True
        )
        self.targets = {name: self._watch(applier) for name, applier in self.appliers.items()}
        wait([self.source_watch, *(future for _, future in self.targets.values())], PATIENCE_SECONDS)
        time.sleep(max(started + _WATCH_SECONDS - time.monotonic(), 0))
        self.after = task.status()
        self.seconds = time.monotonic() - started
        self.capture_busy = min((capture.status.cpu_seconds - cpu_before) / self.seconds, 1)
        self.shares = {name: self._shares(applier, meters[name]) for name, applier in self.appliers.items()}
        """By target, the share of the time that each activity took."""

    def _shares(self, applier: Applier, before: Mapping[str, float]) -> dict[str, float]:
        return {what: (spent - before.get(what, 0)) / self.seconds for what, spent in applier.meter.read().items()}

    @staticmethod
    def _watch(applier: Applier) -> tuple[_TargetSamples, "Future[None]"]:
        return _watch_target(applier.target, lambda: applier.meter.activity == WRITING)

    def shaping(self, name: str) -> dict[str, float]:
        shares = self.shares[name].items()
        return {what.removeprefix(SHAPING): share for what, share in shares if what.startswith(SHAPING)}
