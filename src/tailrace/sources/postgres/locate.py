"""Finds the position that the user means by `run --from`."""

import re
from collections.abc import Sequence
from contextlib import closing
from datetime import datetime

import numpy as np

from tailrace.model.errors import TailraceError, UsageError
from tailrace.model.position import Position
from tailrace.model.schema import Table
from tailrace.model.source import Source
from tailrace.sources.postgres.pgoutput import lsn_of, mark
from tailrace.sources.postgres.task_slot import TaskSlot

_NO_LOG = "PostgreSQL keeps a log only for a task that has run before. Use `--from now`, or run without --from."


def locate(
    source: Source, slot: TaskSlot, start: str | datetime, tables: Sequence[Table], applied: datetime | None
) -> Position:
    state = slot.state()
    if state is None or state.is_lost:
        raise TailraceError(f"The source has no slot {slot.name}, so its log cannot be read from {start}.", _NO_LOG)
    for table in tables:
        if not table.fingerprint["publication"]:
            raise TailraceError(f"The source's log holds no changes of {table.name} yet.", _NO_LOG)
    oldest = Position(mark(state.released))
    if isinstance(start, datetime):
        return _first_since(source, start, oldest, complete=applied is not None and applied < start)
    if not re.fullmatch(r"[0-9A-Fa-f]{1,8}/[0-9A-Fa-f]{1,8}", start):
        raise UsageError(f"{start} is neither a position nor a time.", "Write 0/16B3748 or 2030-01-31T12:00:00Z.")
    if not state.released <= lsn_of(start) <= state.log_end:
        raise TailraceError(f"The source's log for this task runs from {oldest} to {mark(state.log_end)}.", _NO_LOG)
    return Position(mark(lsn_of(start)))


def _first_since(source: Source, start: datetime, oldest: Position, complete: bool) -> Position:
    """`complete` says that no transaction from `start` on has been released."""
    head = source.head()
    micros = round(start.timestamp() * 1e6)
    late_marks: list[str] = []
    reached = oldest
    with closing(source.changes(oldest)) as stream:
        while not late_marks and reached < head:
            chunk = stream.read(0.05)
            stream.release(None)
            reached = chunk.position or reached
            for batch in chunk.batches:
                is_late = batch.times >= micros
                if not is_late.all():
                    complete = True
                if is_late.any():
                    late_marks.append(batch.marks[int(np.argmax(is_late))].as_py())
    if not complete:
        fix = f"Give a later time, or the position {oldest}."
        raise TailraceError(f"The source's log for this task may not reach back to {start.isoformat()}.", fix)
    return Position(mark(lsn_of(min(late_marks)) - 1)) if late_marks else head
