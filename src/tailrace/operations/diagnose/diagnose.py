"""Names the layer that holds a task back, with the figures behind the verdict."""

from concurrent.futures import wait
from contextlib import ExitStack, closing
from statistics import median

from tailrace.engine.apply.row_writer import WRITING
from tailrace.model.errors import TailraceError
from tailrace.model.secrets import redact
from tailrace.model.settings import TaskSettings
from tailrace.model.source import LogHealth
from tailrace.operations.diagnose.observation import PATIENCE_SECONDS, Observation, SourceSamples, watch_source
from tailrace.operations.diagnose.report import Diagnosis, Layer, LayerFigures
from tailrace.operations.diagnose.verdicts import (
    LATE_SECONDS,
    Verdict,
    calm,
    known_lag,
    of_error,
    of_failure,
    of_override,
    of_reading,
    of_target,
    of_trouble,
)
from tailrace.operations.running_task import RunningTask
from tailrace.operations.status.report import Status
from tailrace.task_connectors import create_source, create_target


def _report(status: Status, verdict: Verdict, target: str | None, source: SourceSamples) -> Diagnosis:
    health = source.health[-1] if source.health else LogHealth()
    layer, evidence, next_step = verdict
    return Diagnosis(
        status.name,
        layer,
        redact(evidence),
        redact(next_step),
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
    samples = SourceSamples()
    blamed = None
    with ExitStack() as stack:
        positions = []
        for name in settings.targets:
            try:
                target = stack.enter_context(closing(create_target(settings, name)))
                positions.append(target.peek().oldest_position)
            except TailraceError as error:
                verdict = of_error(error, Layer.TARGET)
                blamed = name
        source = stack.enter_context(closing(create_source(settings)))
        if known := list(filter(None, positions)):
            oldest = min(known)
            samples, watching = watch_source(source, lambda: oldest, lambda: oldest, probe=False)
            wait([watching], PATIENCE_SECONDS)
            if failure := of_failure(watching, Layer.SOURCE, "The source", bool(samples.health)):
                verdict = failure
                blamed = None
            elif reader := source.reader():
                verdict = None, f"The task is running elsewhere: {reader}.", "Run this command on that machine."
    return _report(status, verdict, blamed, samples)


def _diagnose_starting(task: RunningTask) -> Diagnosis:
    status = task.status()
    waits = status.error or "It is starting; its log says what it waits for."
    verdict: Verdict = (Layer.SOURCE, waits, "Mend that; nothing is lost.")
    if troubles := task.runtime.troubles:
        verdict = of_trouble(troubles[0])
    return _report(status, verdict, None, SourceSamples())


def _judge(seen: Observation, slowest: list[str]) -> tuple[Verdict, str | None]:
    """Also returns the target that the verdict is about, if it is about one."""
    for name in slowest:
        if verdict := of_target(seen, name):
            return verdict, name
    return of_reading(seen) or of_override(seen, None) or calm(seen), None


def diagnose(task: RunningTask) -> Diagnosis:
    if not task.capture:
        return _diagnose_starting(task)
    seen = Observation(task)
    slowest = sorted(seen.appliers, key=lambda name: -known_lag(seen.after.targets[name]))
    verdict, blamed = _judge(seen, slowest)
    report = _report(seen.after, verdict, blamed, seen.source)
    before = seen.before.lag_seconds
    report.lag_seconds = seen.after.lag_seconds
    if report.layer is None and report.lag_seconds is not None and report.lag_seconds < LATE_SECONDS:
        report.catch_up_seconds = 0
    elif before and report.lag_seconds and before > report.lag_seconds:
        report.catch_up_seconds = report.lag_seconds * seen.seconds / (before - report.lag_seconds)
    name = blamed or slowest[0]
    trips = [median(found) for found in (seen.source.round_trips, seen.targets[name][0].round_trips) if found]
    position = seen.appliers[name].status.position
    report.layers |= {
        Layer.CAPTURE: LayerFigures(seen.capture_busy),
        Layer.NETWORK: LayerFigures(round_trip_seconds=max(trips, default=None)),
        Layer.ENGINE: LayerFigures(sum(seen.shaping(name).values()), seen.after.spool_bytes),
        Layer.TARGET: LayerFigures(
            seen.shares[name].get(WRITING, 0), seen.context.spool.bytes_after(position.mark if position else "")
        ),
    }
    return report
