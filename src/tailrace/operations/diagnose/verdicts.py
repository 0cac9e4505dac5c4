"""Judges from an observation which layer holds a task back."""

import errno
import socket
import time
from collections.abc import Sequence
from concurrent.futures import Future

from tailrace.engine.apply.row_writer import WRITING
from tailrace.engine.runtime import Trouble
from tailrace.model.checkpoint import Phase
from tailrace.model.errors import Problem, Side, TailraceError, Unreachable
from tailrace.operations.diagnose.observation import PATIENCE_SECONDS, Observation
from tailrace.operations.diagnose.report import Layer
from tailrace.operations.status.report import TargetStatus

Verdict = tuple[Layer | None, str, str]
"""With its evidence and the next step."""

_SLOW_LINK_SECONDS = 0.05
LATE_SECONDS = 1.0
_NOTICEABLE_SECONDS = 10
_BUSY_SHARE = 0.6
_LAYERS = {Side.SOURCE: Layer.SOURCE, Side.TARGET: Layer.TARGET}
_LINK_FIX = "Run the task nearer to it, or look for a saturated link, proxy or VPN."


def known_lag(target: TargetStatus) -> float:
    """The worst among those of its tables' lags that are known."""
    return max((table.lag_seconds or 0 for table in target.tables.values()), default=0)


def _mostly(flags: Sequence[object]) -> bool:
    return 2 * sum(map(bool, flags)) > len(flags)


def _round_trip(seconds: Sequence[float]) -> float:
    """The quickest, since a busy machine slows single requests too."""
    return min(seconds, default=0)


def _blames_network(error: BaseException | None) -> bool:
    """Goes by the error and its causes. A refused connection is an answer, so it is the server's fault."""
    while error:
        if isinstance(error, Unreachable | TimeoutError | ConnectionResetError | socket.gaierror):
            return True
        if isinstance(error, OSError) and error.errno in (errno.EHOSTUNREACH, errno.ENETUNREACH):
            return True
        error = error.__cause__ or error.__context__
    return False


def of_error(error: TailraceError, layer: Layer) -> Verdict:
    blamed = Layer.NETWORK if _blames_network(error) else layer
    return blamed, error.message, error.fix or "Mend that; nothing is lost."


def of_trouble(trouble: Trouble) -> Verdict:
    return of_error(trouble.error, _LAYERS[trouble.side])


def _trouble(seen: Observation, target: str | None) -> Trouble | None:
    return next((trouble for trouble in seen.task.runtime.troubles if trouble.target == target), None)


def _of_problem(problem: Problem, layer: Layer) -> Verdict:
    return layer, problem.message, " ".join([problem.fix, *problem.statements]).strip()


def of_failure(future: "Future[None]", layer: Layer, what: str, answered: bool) -> Verdict | None:
    if not future.done():
        return None if answered else (Layer.NETWORK, f"{what} has not answered for {PATIENCE_SECONDS} s.", _LINK_FIX)
    if isinstance(error := future.exception(), TailraceError):
        return of_error(error, layer)
    future.result()
    return None


def of_override(seen: Observation, name: str | None) -> Verdict | None:
    for choice in seen.after.tuning:
        if choice.slows and name in (choice.target, None) and (name or choice.name.startswith("load_")):
            evidence = f"`tuning.{choice.name}` holds the task back: it is {choice.value}, {choice.reason}."
            return Layer.ENGINE, evidence, "Remove it from the task file, unless that is what you want."
    return None


def of_target(seen: Observation, name: str) -> Verdict | None:
    applier = seen.appliers[name].status
    samples, watch = seen.targets[name]
    spool = seen.context.spool
    if _mostly(samples.obstacles):
        return _of_problem(next(filter(None, reversed(samples.obstacles))), Layer.TARGET)
    if trouble := _trouble(seen, name):
        return of_trouble(trouble)
    if failure := of_failure(watch, Layer.TARGET, f"Target {name}", bool(samples.obstacles)):
        return failure
    waiting = spool.first_after(applier.position.mark) if applier.position else None
    late = waiting and time.time() - waiting.due(applier.window) > LATE_SECONDS
    shaping = seen.shaping(name)
    writing = seen.shares[name].get(WRITING, 0)
    if late and applier.waits_for_step:
        fix = "Make the step quicker, or give it `wait: false`. `tailrace cycles TASK` shows it."
        return Layer.TARGET, f"The next cycle of {name} waits for an `after_cycle` step.", fix
    behind = late or known_lag(seen.after.targets[name]) > LATE_SECONDS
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
    samples = seen.source
    health = seen.source.health
    if trouble := _trouble(seen, None):
        return of_trouble(trouble)
    if failure := of_failure(seen.source_watch, Layer.SOURCE, "The source", bool(health)):
        return failure
    obstacle = _of_problem(health[-1].obstacle, Layer.SOURCE) if health[-1].obstacle else None
    trip = _round_trip(samples.round_trips)
    slow_link = Layer.NETWORK, f"A round trip to the source takes {trip * 1e3:.0f} ms.", _LINK_FIX
    silent = seen.task.capture and seen.task.capture.status.silent and not seen.context.spool.full
    if not silent and (seen.context.spool.position.mark >= samples.head or seen.context.spool.full):
        return obstacle or (slow_link if trip > 4 * _SLOW_LINK_SECONDS else None)
    if _mostly([sample.reader_stalled for sample in health]) and health[-1].reader_stalled:
        return _of_problem(health[-1].reader_stalled, Layer.CAPTURE)
    if silent and seen.capture_busy <= _BUSY_SHARE:
        fix = "Look for a very large transaction on the source, or a firewall that drops connections."
        return obstacle or (Layer.SOURCE, "The source answers, but its log's stream is silent.", fix)
    if seen.capture_busy > _BUSY_SHARE:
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
    """No layer stands out, which does not yet mean that every table is current."""
    status = seen.after
    if status.suspended:
        target, name, table = status.suspended[0]
        return None, f"{name} is suspended on {target}, and gets no changes.", table.reason
    loading = sum(table.state is Phase.LOADING for found in status.targets.values() for table in found.tables.values())
    if loading:
        return None, f"The task is loading {loading} of its tables, which are not current until then.", ""
    if status.lag_seconds is None:
        return None, "The lag is not known yet.", "Run this command again."
    if status.lag_seconds > _NOTICEABLE_SECONDS:
        fix = "Run this command again, and compare this machine's clock with the source's."
        return None, f"The task is {status.lag_seconds:,.0f} s behind, but no layer stands out.", fix
    if status.unmended:
        target, name, table = status.unmended[0]
        fix = "Mend their cause, then run `tailrace exceptions TASK --retry`."
        return None, f"{name} on {target} lacks quarantined rows: {table.unmended:,}.", fix
    if failure := next(filter(None, (found.step_error for found in status.targets.values())), ""):
        fix = "`tailrace cycles TASK --failed` lists the cycles to replay."
        return None, f"The rows are current, but not all their steps are done. {failure}", fix
    return None, "The task keeps up.", ""
