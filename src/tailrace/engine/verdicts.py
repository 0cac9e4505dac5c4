"""Judges from an observation which layer holds a task back."""

import re
import time
from collections.abc import Sequence
from concurrent.futures import Future

from tailrace.engine.diagnosis import Layer
from tailrace.engine.observation import PATIENCE_SECONDS, Observation
from tailrace.engine.writer import WRITING
from tailrace.model.errors import Problem, TailraceError

Verdict = tuple[Layer | None, str, str]
"""With its evidence and the next step."""

_SLOW_LINK_SECONDS = 0.05
LATE_SECONDS = 1.0
_UNREACHABLE = re.compile(r"(?i)timed? ?out|unreachable|no route|resolve|translate host|has not answered|reset by")
_LINK_FIX = "Run the task nearer to it, or look for a saturated link, proxy or VPN."


def _mostly(flags: Sequence[object]) -> bool:
    return 2 * sum(map(bool, flags)) > len(flags)


def _round_trip(seconds: Sequence[float]) -> float:
    """The quickest, since a busy machine slows single requests too."""
    return min(seconds, default=0)


def of_error(text: str, layer: Layer) -> Verdict:
    evidence, _, fix = text.partition("\n")
    return Layer.NETWORK if _UNREACHABLE.search(evidence) else layer, evidence, fix or "Mend that; nothing is lost."


def _of_problem(problem: Problem, layer: Layer) -> Verdict:
    return layer, problem.message, " ".join([problem.fix, *problem.statements]).strip()


def of_failure(future: "Future[None]", layer: Layer, what: str, answered: bool) -> Verdict | None:
    if not future.done():
        return None if answered else (Layer.NETWORK, f"{what} has not answered for {PATIENCE_SECONDS} s.", _LINK_FIX)
    if isinstance(error := future.exception(), TailraceError):
        return of_error(str(error), layer)
    future.result()
    return None


def of_override(seen: Observation, name: str | None) -> Verdict | None:
    for choice in seen.after.tuning:
        if choice.slows and name in (choice.target, None) and (name or choice.name.startswith("load_")):
            evidence = f"`tuning.{choice.name}` holds the task back: it is {choice.value}, {choice.reason}."
            return Layer.ENGINE, evidence, "Remove it from the task file, unless that is what you want."
    return None


def of_target(seen: Observation, name: str) -> Verdict | None:
    applier, (samples, watch), spool = seen.appliers[name], seen.targets[name], seen.context.spool
    if _mostly(samples.obstacles):
        return _of_problem(next(filter(None, reversed(samples.obstacles))), Layer.TARGET)
    if trouble := seen.task.runtime.troubles.get(f"Target {name}"):
        return of_error(trouble, Layer.TARGET)
    if failure := of_failure(watch, Layer.TARGET, f"Target {name}", bool(samples.obstacles)):
        return failure
    waiting = spool.first_after(applier.position.mark) if applier.position else None
    late = waiting and time.time() - waiting.arrived > LATE_SECONDS
    shaping, writing = seen.shaping(name), seen.shares[name].get(WRITING, 0)
    if late and applier.session and applier.session.steps.blocking:
        fix = "Make the step quicker, or give it `wait: false`. `tailrace cycles TASK` shows it."
        return Layer.TARGET, f"The next cycle of {name} waits for an `after_cycle` step.", fix
    behind = late or (seen.after.targets[name].lag_seconds or 0) > LATE_SECONDS
    if not behind or writing + sum(shaping.values()) < (0.5 if late else 0.9):
        return None
    if override := of_override(seen, name):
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


def of_reading(seen: Observation) -> Verdict | None:
    samples, health = seen.source, seen.source.health
    if trouble := seen.task.runtime.troubles.get("Source"):
        return of_error(trouble, Layer.SOURCE)
    if failure := of_failure(seen.source_watch, Layer.SOURCE, "The source", bool(health)):
        return failure
    obstacle = _of_problem(health[-1].obstacle, Layer.SOURCE) if health[-1].obstacle else None
    trip = _round_trip(samples.round_trips)
    slow_link = Layer.NETWORK, f"A round trip to the source takes {trip * 1e3:.0f} ms.", _LINK_FIX
    if seen.context.spool.position.mark >= samples.head or seen.context.spool.full:
        return obstacle or (slow_link if trip > 4 * _SLOW_LINK_SECONDS else None)
    if _mostly([sample.reader_stalled for sample in health]) and health[-1].reader_stalled:
        return _of_problem(health[-1].reader_stalled, Layer.CAPTURE)
    if seen.capture_busy > 0.6:
        fix = "Give the machine a faster core, or split the tables among several tasks."
        return Layer.CAPTURE, f"Decoding the log takes {seen.capture_busy:.0%} of the time.", fix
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


def calm(seen: Observation) -> Verdict:
    if suspended := seen.after.suspended:
        target, name, table = suspended[0]
        return None, f"The task keeps up, but {name} is suspended on {target}.", table.reason
    loading = sum(t.state == "loading" for target in seen.after.targets.values() for t in target.tables.values())
    return None, f"The task keeps up{f', and is loading {loading} of its tables' * bool(loading)}.", ""
