"""Lets a cycle span several Kafka transactions, and still send each change once.

Each early commit stores, for each table, how many messages have been sent since the checkpoint's position. After a
failure the same changes come again in the same order, however they are cut into cycles, and that many are left
out. A checksum proves that they are the same. A load has no such order, so if its cycle was cut short after an early
commit, it starts again behind a truncate. Nor has a mend, whose rows are not counted: its doubt is still stored after
a failure, so it starts again too.
"""

import zlib
from dataclasses import dataclass, replace

import pyarrow as pa

from tailrace.model.checkpoint import Phase, TableState
from tailrace.model.errors import TailraceError
from tailrace.targets.kafka.connect import contents


@dataclass(frozen=True)
class Tally:
    """A run of one table's messages."""

    count: int = 0
    checksum: int = 0

    def plus(self, signatures: pa.Array) -> "Tally":
        return Tally(self.count + len(signatures), zlib.crc32(contents(signatures), self.checksum))


@dataclass(frozen=True)
class Progress:
    """What a table's topic holds beyond the checkpoint's position."""

    sent: Tally = Tally()
    passed: Tally = Tally()
    """The part of `sent` that the position has since caught up with."""
    mark: str = ""
    """Of the last one sent."""
    since: str = ""
    """The table's own, which a load changes."""
    loading: bool = False


class Sending:
    """One table's messages in one cycle."""

    def __init__(self, table: str, stored: Progress, state: TableState | None) -> None:
        self._table = table
        self._stored = stored
        self._tally = stored.passed
        self._mark = stored.mark
        # A reload sends the whole table, which puts right whatever changes that have come out differently left wrong.
        doubts = state.doubts if state else ()
        self._awaits_reload = any(doubt.asked and doubt.scope.is_whole_table for doubt in doubts)

    @property
    def progress(self) -> Progress:
        """For an early commit."""
        if self._tally.count <= self._stored.sent.count:
            return self._stored
        return replace(self._stored, sent=self._tally, mark=self._mark)

    def already_sent(self, signatures: pa.Array, mark: str) -> int:
        """How many of the next messages to leave out. `mark` is that of the last."""
        sent = self._stored.sent
        count = min(max(sent.count - self._tally.count, 0), len(signatures))
        tally = self._tally.plus(signatures[:count])
        if count and tally.count == sent.count and tally != sent and not self._awaits_reload:
            raise self._diverged()
        self._tally = tally.plus(signatures[count:])
        self._mark = mark
        return count

    def remainder(self, state: TableState | None, position: str) -> Progress | None:
        """For the cycle's last commit: what is still beyond the position."""
        stored = self._stored
        streams = state and state.phase is Phase.STREAMING
        if self._tally.count >= stored.sent.count or (state and streams and state.since != stored.since):
            return None
        if streams and not stored.loading and position >= stored.mark:
            if self._awaits_reload:
                return None
            raise self._diverged()
        return replace(stored, passed=self._tally)

    def _diverged(self) -> TailraceError:
        return TailraceError(
            f"Part of a long cycle of {self._table} reached Kafka before a failure, and its changes have now come out "
            "differently, as they can with `net`. Going on could lose or repeat some.",
            "Copy that table again with `tailrace reload TASK TABLE`.",
        )
