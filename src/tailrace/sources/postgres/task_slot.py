"""The task's own slot: which part of the log it still holds."""

from collections.abc import Callable
from typing import NamedTuple

from tailrace.drivers.postgres.connection import Connected
from tailrace.model.errors import Gap, Transient
from tailrace.model.position import Position
from tailrace.sources.postgres.failover import require_promoted
from tailrace.sources.postgres.pgoutput import lsn_of, mark
from tailrace.sources.postgres.standby import is_standby, log_end

_STATE = f"""
SELECT (confirmed_flush_lsn - '0/0')::bigint, restart_lsn IS NULL OR wal_status = 'lost',
       active_pid, {log_end("pg_current_wal_insert_lsn()")}
FROM pg_replication_slots WHERE slot_name = %s AND NOT temporary
"""


class SlotState(NamedTuple):
    released: int
    is_lost: bool
    reader: int | None
    """The id of the process that has it open."""
    log_end: int


class TaskSlot:
    def __init__(self, connected: Connected, name: str, has_failed_over: Callable[[Position], bool]) -> None:
        self.name = name
        self._connected = connected
        self._has_failed_over = has_failed_over

    def state(self) -> SlotState | None:
        """Returns None if the slot does not exist."""
        with self._connected() as connection:
            require_promoted(connection, self.name)
            found = connection.execute(_STATE, [self.name]).fetchone()
        return SlotState(*found) if found else None

    def kept_position(self) -> Position | None:
        state = self.state()
        if state is None:
            return None
        if state.is_lost:
            raise Gap(f"There is a gap in the source's log: slot {self.name} was invalidated.")
        return Position(mark(state.released))

    def reader(self) -> str | None:
        state = self.state()
        if state and state.reader:
            return f"slot {self.name} is in use by process {state.reader} on the source"
        return None

    def require_log(self, after: Position) -> None:
        """Raises `Gap` unless the slot can give every change after this position."""
        state = self.state()
        gap = f"There is a gap in the source's log after position {after}"
        if state is None:
            cause = ", or had not been copied to the standby that took over" if self._has_failed_over(after) else ""
            raise Gap(f"{gap}: slot {self.name} no longer exists{cause}.")
        if state.is_lost:
            raise Gap(f"{gap}: slot {self.name} was invalidated, probably by max_slot_wal_keep_size.")
        if state.released > lsn_of(after.mark):
            start = mark(state.released)
            raise Gap(f"{gap}: slot {self.name} starts at {start}. It was made again, or read by another.")
        if state.log_end < lsn_of(after.mark):
            with self._connected() as connection:
                if is_standby(connection):
                    raise Transient(f"The source is a standby that has yet to replay its log up to position {after}.")
            end = mark(state.log_end)
            raise Gap(f"{gap}: the log ends at {end}, so the server was restored or failed over to an earlier state.")

    def drop(self) -> bool:
        """Says whether there was one."""
        query = "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE slot_name = %s"
        with self._connected() as connection:
            return connection.execute(query, [self.name]).rowcount > 0
