"""Reads the log by SQL, a step at a time, from a temporary copy of the slot.

A WAL sender makes three system calls for every row, and this makes none.
"""

import secrets
import threading
from collections.abc import Iterator
from dataclasses import dataclass

from tailrace.drivers.postgres.connection import Connection, literal, quote
from tailrace.drivers.postgres.copy import copy_out_binary
from tailrace.model.position import Position
from tailrace.sources.postgres.pgoutput import mark

_LONGEST_STEP = 96 << 20
_REREAD_PER_MESSAGE = 1500
"""Each step reads again from the slot's restart point. A message saves about as much time as so many bytes of that."""
_MOST_REREAD = 1 << 30
_SPARE_SLOTS = 3
_LOOK_SECONDS = 0.02

# A copy of a failover slot would not wait for the standbys.
_WORTH_TRYING = """
SELECT FROM pg_replication_slots WHERE slot_name = %s
AND coalesce(current_setting('synchronized_standby_slots', true), '') = ''
AND pg_current_wal_flush_lsn() - %s::pg_lsn > %s AND %s::pg_lsn - restart_lsn < %s
AND current_setting('max_replication_slots')::int - (SELECT count(*) FROM pg_replication_slots) >= %s
"""
# The sender's process id shows that this is the server that the stream is on.
_COPY = """
SELECT pg_copy_logical_replication_slot(slot_name, %s, true) FROM pg_replication_slots
WHERE slot_name = %s AND active_pid = %s
"""
_SLOT = """
SELECT (restart_lsn - '0/0')::bigint, (confirmed_flush_lsn - '0/0')::bigint,
       (pg_current_wal_flush_lsn() - '0/0')::bigint
FROM pg_replication_slots WHERE slot_name = %s
"""


@dataclass(frozen=True)
class Messages:
    data: memoryview
    ends: list[int]


@dataclass(frozen=True)
class StepEnd:
    """A step ends between transactions."""

    reached: int
    has_caught_up: bool
    """It read all that the log had when it began."""


def is_backlog(connection: Connection, slot: str, after: Position, least: int) -> bool:
    values = [slot, after.mark, least, after.mark, _MOST_REREAD, _SPARE_SLOTS]
    return connection.execute(_WORTH_TRYING, values).rowcount > 0


def read_steps(
    connection: Connection, slot: str, sender: int, after: int, first_step: int, ending: threading.Event
) -> Iterator[Messages | StepEnd]:
    """Ends only if the stream would be as quick. Once it has caught up, it looks for more many times a second."""
    copy = f"tailrace_backlog_{secrets.token_hex(6)}"
    if not connection.execute(_COPY, [copy, slot, sender]).rowcount:
        return
    # The server holds a step's messages until it has them all.
    connection.execute(f"SET work_mem = '{4 * _LONGEST_STEP // 3 >> 10}kB'")
    options = f"'proto_version', '1', 'publication_names', {literal(quote(slot))}"
    _, first, end = connection.execute(_SLOT, [copy]).fetchall()[0]
    if first > after:
        return
    reached = first
    step = min(first_step, _LONGEST_STEP)
    messages = 0
    while not ending.is_set():
        catches_up = end - reached < 1.25 * step
        limit = mark(end if catches_up else reached + step)
        query = f"SELECT data FROM pg_logical_slot_get_binary_changes('{copy}', '{limit}', NULL, {options})"
        for data, ends in copy_out_binary(connection, query):
            if ends:
                messages += len(ends)
                yield Messages(data, ends)
        restart, reached, end = connection.execute(_SLOT, [copy]).fetchall()[0]
        yield StepEnd(reached, catches_up)
        # Short steps keep the target busy, and long ones read less again.
        step = min(max(3 * first_step // 2, (reached - restart) // 3), _LONGEST_STEP)
        saved = messages * _REREAD_PER_MESSAGE * step / max(reached - first, 1)
        if step + reached - restart >= min(saved, _MOST_REREAD):
            return
        # An empty step would still read again from the restart point.
        while catches_up and not ending.wait(_LOOK_SECONDS):
            *_, end = connection.execute(_SLOT, [copy]).fetchall()[0]
            if end > reached:
                break
