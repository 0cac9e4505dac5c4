"""Watches a task for a moment, and names the layer that holds it back."""

import re
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from statistics import median
from threading import Thread

from tailrace.engine.applier import Applier
from tailrace.engine.diagnosis import Diagnosis, Layer, LayerFigures
from tailrace.engine.headroom import Headroom
from tailrace.engine.status import Status
from tailrace.engine.task import Task
from tailrace.engine.writer import SHAPING, WRITING
from tailrace.model.errors import Problem, TailraceError
from tailrace.model.position import Position
from tailrace.model.secrets import redact
from tailrace.model.settings import TaskSettings
from tailrace.model.source import LogHealth, Source
from tailrace.model.target import Target
from tailrace.model.taskfile import create_source, create_target

Verdict = tuple[Layer | None, str, str]
"""With its evidence and the next step."""

_WATCH_SECONDS = 2.0
_PATIENCE_SECONDS = 8
_SLOW_LINK_SECONDS = 0.05
_LATE_SECONDS = 1.0
_UNREACHABLE = re.compile(r"(?i)timed? ?out|unreachable|no route|resolve|translate host|has not answered|reset by")
_LINK_FIX = "Run the task nearer to it, or look for a saturated link, proxy or VPN."


@dataclass
class _SourceSamples:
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


def _watch_source(
    source: Source, position: Callable[[], Position], probe: bool
) -> tuple[_SourceSamples, "Future[None]"]:
    samples, headroom = _SourceSamples(), Headroom()

    def sample() -> None:
        samples.head = samples.head or (source.head().mark if probe else "")
        samples.health.append(source.health(position()))
        samples.headroom = headroom.seconds(samples.health[-1])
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


def _mostly(flags: Sequence[object]) -> bool:
    return 2 * sum(map(bool, flags)) > len(flags)


def _round_trip(seconds: Sequence[float]) -> float:
    """The quickest, since a busy machine slows single requests too."""
    return min(seconds, default=0)


def _of_error(text: str, layer: Layer) -> Verdict:
    evidence, _, fix = text.partition("\n")
    return Layer.NETWORK if _UNREACHABLE.search(evidence) else layer, evidence, fix or "Mend that; nothing is lost."


def _of_problem(problem: Problem, layer: Layer) -> Verdict:
    return layer, problem.message, " ".join([problem.fix, *problem.statements]).strip()


def _of_failure(future: "Future[None]", layer: Layer, what: str, answered: bool) -> Verdict | None:
    if not future.done():
        return None if answered else (Layer.NETWORK, f"{what} has not answered for {_PATIENCE_SECONDS} s.", _LINK_FIX)
    if isinstance(error := future.exception(), TailraceError):
        return _of_error(str(error), layer)
    future.result()
    return None


def _report(status: Status, verdict: Verdict, target: str | None, source: _SourceSamples) -> Diagnosis:
    health = source.health[-1] if source.health else LogHealth()
    return Diagnosis(
        status.name,
        verdict[0],
        redact(verdict[1]),
        redact(verdict[2]),
        target,
        log_headroom_seconds=source.headroom,
        log_headroom_bytes=health.headroom_bytes,
        layers={layer: LayerFigures() for layer in Layer} | {Layer.SOURCE: LayerFigures(None, health.unread_bytes)},
        facts={name: redact(value) for name, value in health.facts.items()},
    )


def diagnose_stopped(settings: TaskSettings, status: Status) -> Diagnosis:
    """Of a task that is not running on this machine."""
    evidence = (
        f"The task failed: {status.error}" if status.error else "The task is not running, so nothing reads the log."
    )
    verdict: Verdict = (Layer.CAPTURE, evidence, "Start it with `tailrace run TASK`.")
    samples, blamed = _SourceSamples(), None
    with ExitStack() as stack:
        positions = []
        for name in settings.targets:
            try:
                positions.append(stack.enter_context(closing(create_target(settings, name))).peek().position)
            except TailraceError as error:
                verdict, blamed = _of_error(str(error), Layer.TARGET), name
        source = stack.enter_context(closing(create_source(settings)))
        if known := list(filter(None, positions)):
            samples, watching = _watch_source(source, lambda: min(known), probe=False)
            wait([watching], _PATIENCE_SECONDS)
            if failure := _of_failure(watching, Layer.SOURCE, "The source", bool(samples.health)):
                verdict, blamed = failure, None
            elif reader := source.reader():
                verdict = None, f"The task is running elsewhere: {reader}.", "Run this command on that machine."
    return _report(status, verdict, blamed, samples)


class _Observation:
    def __init__(self, task: Task) -> None:
        self.task, self.context, self.appliers = task, task.context, dict(task.appliers)
        spool, capture, started = self.context.spool, task.capture, time.monotonic()
        assert capture
        self.before, cpu = task.status(), capture.cpu_seconds
        meters = {name: applier.meter.read() for name, applier in self.appliers.items()}
        self.source, self.source_watch = _watch_source(self.context.source, lambda: spool.position, probe=True)
        self.targets = {name: self._watch(applier) for name, applier in self.appliers.items()}
        wait([self.source_watch, *(future for _, future in self.targets.values())], _PATIENCE_SECONDS)
        time.sleep(max(started + _WATCH_SECONDS - time.monotonic(), 0))
        self.after, self.seconds = task.status(), time.monotonic() - started
        self.capture_busy = min((capture.cpu_seconds - cpu) / self.seconds, 1)
        self.shares = {
            name: {what: (spent - meters[name].get(what, 0)) / self.seconds for what, spent in a.meter.read().items()}
            for name, a in self.appliers.items()
        }

    @staticmethod
    def _watch(applier: Applier) -> tuple[_TargetSamples, "Future[None]"]:
        return _watch_target(applier.target, lambda: applier.meter.activity == WRITING)

    def shaping(self, name: str) -> dict[str, float]:
        shares = self.shares[name].items()
        return {what.removeprefix(SHAPING): share for what, share in shares if what.startswith(SHAPING)}

    def of_override(self, name: str | None) -> Verdict | None:
        for choice in self.after.tuning:
            if choice.slows and name in (choice.target, None) and (name or choice.name.startswith("load_")):
                evidence = f"`tuning.{choice.name}` holds the task back: it is {choice.value}, {choice.reason}."
                return Layer.ENGINE, evidence, "Remove it from the task file, unless that is what you want."
        return None

    def of_target(self, name: str) -> Verdict | None:
        applier, (samples, watch), spool = self.appliers[name], self.targets[name], self.context.spool
        if _mostly(samples.obstacles):
            return _of_problem(next(filter(None, reversed(samples.obstacles))), Layer.TARGET)
        if trouble := self.task.runtime.troubles.get(f"Target {name}"):
            return _of_error(trouble, Layer.TARGET)
        if failure := _of_failure(watch, Layer.TARGET, f"Target {name}", bool(samples.obstacles)):
            return failure
        waiting = spool.first_after(applier.position.mark) if applier.position else None
        late = waiting and time.time() - waiting.arrived > _LATE_SECONDS
        shaping, writing = self.shaping(name), self.shares[name].get(WRITING, 0)
        if late and applier.session and applier.session.steps.blocking:
            fix = "Make the step quicker, or give it `wait: false`. `tailrace cycles TASK` shows it."
            return Layer.TARGET, f"The next cycle of {name} waits for an `after_cycle` step.", fix
        behind = late or (self.after.targets[name].lag_seconds or 0) > _LATE_SECONDS
        if not behind or writing + sum(shaping.values()) < (0.5 if late else 0.9):
            return None
        if override := self.of_override(name):
            return override
        if sum(shaping.values()) > writing:
            table = max(shaping, key=lambda table: shaping[table])
            fix = "Simplify that table's expressions, or leave them to the target."
            return Layer.ENGINE, f"Shaping {table} for {name} takes {shaping[table]:.0%} of the time.", fix
        if _mostly(samples.starved):
            return Layer.NETWORK, f"Target {name} mostly waits for our rows to arrive.", _LINK_FIX
        if (trip := _round_trip(samples.round_trips)) > _SLOW_LINK_SECONDS:
            return Layer.NETWORK, f"A round trip to target {name} takes {trip * 1e3:.0f} ms.", _LINK_FIX
        fix = "Look at its disks, its indexes and triggers, and any `after_cycle` SQL."
        return Layer.TARGET, f"Writing to {name} takes {writing:.0%} of the time, and changes queue for it.", fix

    def of_reading(self) -> Verdict | None:
        samples, health = self.source, self.source.health
        if trouble := self.task.runtime.troubles.get("Source"):
            return _of_error(trouble, Layer.SOURCE)
        if failure := _of_failure(self.source_watch, Layer.SOURCE, "The source", bool(health)):
            return failure
        obstacle = _of_problem(health[-1].obstacle, Layer.SOURCE) if health[-1].obstacle else None
        trip = _round_trip(samples.round_trips)
        slow_link = Layer.NETWORK, f"A round trip to the source takes {trip * 1e3:.0f} ms.", _LINK_FIX
        if self.context.spool.position.mark >= samples.head or self.context.spool.full:
            return obstacle or (slow_link if trip > 4 * _SLOW_LINK_SECONDS else None)
        if _mostly([sample.reader_stalled for sample in health]) and health[-1].reader_stalled:
            return _of_problem(health[-1].reader_stalled, Layer.CAPTURE)
        if self.capture_busy > 0.6:
            fix = "Give the machine a faster core, or split the tables among several tasks."
            return Layer.CAPTURE, f"Decoding the log takes {self.capture_busy:.0%} of the time.", fix
        if _mostly([sample.sender_waits for sample in health]):
            return (
                Layer.NETWORK,
                "The source has changes ready that are slow to arrive, while capture idles.",
                _LINK_FIX,
            )
        if trip > _SLOW_LINK_SECONDS:
            return slow_link
        fix = "Look at the source's processor and disks, and for a very large transaction."
        return obstacle or (Layer.SOURCE, "The source hands its log over more slowly than we could take it.", fix)

    def calm(self) -> Verdict:
        if suspended := self.after.suspended:
            target, name, table = suspended[0]
            return None, f"The task keeps up, but {name} is suspended on {target}.", table.reason
        loading = sum(t.state == "loading" for target in self.after.targets.values() for t in target.tables.values())
        return None, f"The task keeps up{f', and is loading {loading} of its tables' * bool(loading)}.", ""


def _lag(status: Status) -> float | None:
    return max((t.lag_seconds for t in status.targets.values() if t.lag_seconds is not None), default=None)


def diagnose(task: Task) -> Diagnosis:
    if not task.capture:
        status = task.status()
        waits = status.error or "It is starting; its log says what it waits for."
        layer = Layer.TARGET if "target" in waits.partition("\n")[0].lower() else Layer.SOURCE
        return _report(status, _of_error(waits, layer), None, _SourceSamples())
    seen = _Observation(task)
    slowest = sorted(seen.appliers, key=lambda name: -(seen.after.targets[name].lag_seconds or 0))
    blamed, verdict = next(((name, found) for name in slowest if (found := seen.of_target(name))), (None, None))
    report = _report(
        seen.after, verdict or seen.of_reading() or seen.of_override(None) or seen.calm(), blamed, seen.source
    )
    before, report.lag_seconds = _lag(seen.before), _lag(seen.after)
    if report.layer is None and (report.lag_seconds or 0) < _LATE_SECONDS:
        report.catch_up_seconds = 0
    elif before and report.lag_seconds and before > report.lag_seconds:
        report.catch_up_seconds = report.lag_seconds * seen.seconds / (before - report.lag_seconds)
    name = blamed or slowest[0]
    trips = [median(found) for found in (seen.source.round_trips, seen.targets[name][0].round_trips) if found]
    position = seen.appliers[name].position
    report.layers |= {
        Layer.CAPTURE: LayerFigures(seen.capture_busy),
        Layer.NETWORK: LayerFigures(round_trip_seconds=max(trips, default=None)),
        Layer.ENGINE: LayerFigures(sum(seen.shaping(name).values()), seen.after.spool_bytes),
        Layer.TARGET: LayerFigures(
            seen.shares[name].get(WRITING, 0), seen.context.spool.bytes_after(position.mark if position else "")
        ),
    }
    return report
