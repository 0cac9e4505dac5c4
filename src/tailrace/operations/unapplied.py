"""Finds what a target lacks of the source's rows."""

import time
from collections import Counter
from contextlib import closing

import numpy as np

from tailrace.engine.runtime import Runtime
from tailrace.model.batch import Op
from tailrace.model.checkpoint import Checkpoint, Phase
from tailrace.model.errors import TailraceError
from tailrace.model.position import LAST_MARK, Position
from tailrace.model.secrets import redact
from tailrace.model.settings import TaskSettings
from tailrace.model.source import Source
from tailrace.model.target import Target
from tailrace.task_connectors import create_source

_READING_SECONDS = 10
_STOPPING_SECONDS = 3
_LINGER_SECONDS = 0.05


def incomplete_tables(checkpoint: Checkpoint) -> list[str]:
    """Describes each table that lacks rows although the target has passed them in the log."""
    found = []
    for name, state in sorted(checkpoint.tables.items()):
        reason = redact(state.reason.partition("\n")[0])
        if state.phase is Phase.REMOVED:
            continue
        if state.phase is not Phase.STREAMING:
            found.append(f"{name} is {state.phase}" + (f": {reason}" if reason else ""))
        elif state.held_at:
            found.append(f"{name} is behind the other tables: {reason}")
        elif state.doubts:
            found.append(f"{name} is in doubt: {redact(state.doubts[0].reason)}")
        elif state.quarantine and state.quarantine.count:
            found.append(f"{name} has {state.quarantine.count:,} quarantined rows, which `tailrace exceptions` lists")
        elif state.verified.difference:
            found.append(f"{name} differed when it was last verified: {state.verified.difference}")
    return found


def require_started(name: str, checkpoint: Checkpoint) -> None:
    if not checkpoint.tables:
        raise TailraceError(f"The task has written no table of target {name}.", "Start it with `tailrace run`.")


def require_complete(name: str, checkpoint: Checkpoint) -> None:
    require_started(name, checkpoint)
    if lacking := incomplete_tables(checkpoint):
        lines = [f"Target {name} does not have all of the source's rows, so there was no cutover.", *lacking]
        raise TailraceError(
            "\n  ".join(lines), "See `tailrace status TASK`, and run `cutover` again once that is mended."
        )


def never_applied(settings: TaskSettings, name: str, target: Target, identity: str) -> list[str]:
    """Describes all that the target would lack for good if the task's log were discarded now."""
    try:
        checkpoint = target.peek()
    except TailraceError as error:
        # The log must be dropped all the same, as it may be filling the source's disk.
        return [f"{name}: not known. {redact(error.message)}"]
    if checkpoint.source != identity:
        return []
    return [f"{name}: {line}" for line in (*_unread_changes(settings, checkpoint), *incomplete_tables(checkpoint))]


def _unread_changes(settings: TaskSettings, checkpoint: Checkpoint) -> list[str]:
    """The log may be very long, and a source without one has to be read whole, so the count is cut short."""
    if not checkpoint.position:
        return []
    runtime = Runtime()
    with closing(create_source(settings)) as source:
        count = _Count(source, checkpoint, checkpoint.position, runtime)
        runtime.spawn("counting", count.run).join(_READING_SECONDS)
        runtime.stopping.set()
    runtime.join(time.monotonic() + _STOPPING_SECONDS)
    changes = sorted(count.changes.items())
    found = [f"{number:,} change{'s' if number > 1 else ''} to {name}" for name, number in changes if number]
    if isinstance(runtime.failure, TailraceError):
        found.append(f"whatever came after position {count.reached}. {redact(runtime.failure.message)}")
    elif not count.is_whole:
        found.append(f"whatever came after position {count.reached}, which could not be counted in time")
    return found


class _Count:
    """Counts, by table, the changes in the source's log that a target has not had. It releases nothing."""

    def __init__(self, source: Source, checkpoint: Checkpoint, position: Position, runtime: Runtime) -> None:
        self._source = source
        self._start = position
        self._runtime = runtime
        self._labels = {}
        for name, state in checkpoint.tables.items():
            if state.source and state.phase is not Phase.REMOVED:
                self._labels[state.source.id] = name
        self.changes: Counter[str] = Counter()
        self.reached = position
        self.is_whole = False

    def run(self) -> None:
        # A stream can decode only the tables that its source has read.
        self._source.tables()
        head = self._source.head()
        with closing(self._source.changes(self._start)) as stream:
            while self.reached < head:
                chunk = stream.read(_LINGER_SECONDS)
                self._runtime.sleep()
                for batch in chunk.batches:
                    if len(batch) and batch.table in self._labels:
                        operations = batch.between(self._start.mark, LAST_MARK).ops
                        self.changes[self._labels[batch.table]] += int(np.count_nonzero(operations != Op.ALTER))
                self.reached = chunk.position or self.reached
        self.is_whole = True
