"""The reusable part of a source whose server copies its log into change tables: SQL Server and Db2.

A mark is a commit's log sequence number (LSN) in hex. A subclass supplies the SQL, in the methods of `ChangeTables`.
"""

import threading
import time
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime

from tailrace.drivers.dbapi import clock_offset
from tailrace.drivers.timing import round_trip_seconds
from tailrace.model.errors import Gap, Problem, TableError, TailraceError, Transient, UsageError
from tailrace.model.position import Position
from tailrace.model.schema import Alteration, Table
from tailrace.model.scope import Doubt
from tailrace.model.source import LogHealth, Need, Snapshot, Source, Stream
from tailrace.sources.shared.change_tables.contract import NOT_BEGUN, ChangeTables, Tracked
from tailrace.sources.shared.change_tables.snapshot import RewoundSnapshot, is_worth_ranges
from tailrace.sources.shared.change_tables.stream import ChangeTableStream, require_reach

PATIENCE_SECONDS = 90
"""How long capture may stand still short of the present, besides its own pauses. Azure SQL runs it every 20 s."""
STALLED_SECONDS = 120


class ChangeTableSource(ChangeTables, Source):
    def __init__(self) -> None:
        self._catalog: dict[str, Tracked] = {}
        self._wanted: dict[str, frozenset[str]] | None = None
        self._lock = threading.Lock()
        self.joining: set[str] = set()

    @abstractmethod
    def read_catalog(self) -> list[Tracked]: ...

    @abstractmethod
    def mend(self, needs: Sequence[Need], alter: bool) -> list[Problem]:
        """Does what `prepare` may, and returns what is left."""

    @abstractmethod
    def remove(self) -> list[str]:
        """Does what `drop` must."""

    @abstractmethod
    def stall(self) -> Problem | None:
        """A warning, if capture has stopped."""

    @abstractmethod
    def retention(self) -> float | None:
        """Seconds for which changes are kept."""

    @abstractmethod
    def last_commit(self, local: datetime) -> bytes | None:
        """The last at or before this time of the server's clock."""

    def capture_pause(self) -> float:
        """Seconds that capture is set to rest between its runs, if that is known."""
        return 0

    def catalog(self) -> dict[str, Tracked]:
        with self._lock:
            self._catalog = {tracked.table.id: tracked for tracked in self.read_catalog()}
            return self._catalog

    def wanted(self) -> list[tuple[Tracked, frozenset[str]]]:
        catalog = self._catalog
        wanted = self._wanted
        if wanted is None:
            floors = self.floors()
            begun = (tracked for tracked in catalog.values() if any(c.name in floors for c in tracked.captures))
            return [(tracked, frozenset(tracked.table.layout)) for tracked in begun]
        return [(catalog[table], columns) for table, columns in wanted.items() if table in catalog]

    def tables(self) -> list[Table]:
        return [tracked.table for tracked in self.catalog().values()]

    def prepare(self, needs: Sequence[Need], alter: bool) -> list[Problem]:
        problems = self.mend(needs, alter)
        blocked = {problem.table for problem in problems if not problem.warning}
        if None not in blocked:
            self.catalog()
            ready = (need for need in needs if str(need.table.name) not in blocked)
            wanted = {need.table.id: frozenset((*need.columns, *need.table.key)) for need in ready}
            if self._wanted is not None:
                self.joining |= wanted.keys() - self._wanted.keys()
            self._wanted = wanted
        return problems

    def harmless(self, old: Table, new: Table) -> Alteration | None:
        if replace(old, storage_version=new.storage_version) != new:
            return None
        # A table that was stored without a version has nothing to be compared with.
        if old.storage_version in ("", new.storage_version):
            return Alteration()
        return Alteration(doubts=(Doubt("a partition, a bulk load or a restore may have changed its rows"),))

    def start_afresh(self) -> None:
        self.joining.clear()

    def head(self) -> Position:
        """Capture runs behind the commits, so this waits for it, for as long as it comes nearer."""
        passed = self.watch_capture()
        reached = None
        moved_at = time.monotonic()
        rest = None
        pause = 0.01
        while True:
            has_passed = passed()
            top = self.captured()
            if not has_passed and top != reached:
                reached = top
                moved_at = time.monotonic()
            if has_passed and top:
                floors = self.floors()
                names = [tracked.captures[-1].name for tracked, _ in self.wanted() if tracked.captures]
                if all(name in floors and floors[name] <= top for name in names):
                    return Position(top.hex())
                self.catalog()
            overdue = time.monotonic() - moved_at - PATIENCE_SECONDS
            if overdue > 0:
                rest = self.capture_pause() if rest is None else rest
                # On a quiet server it takes two runs to be sure.
                if overdue > 2 * rest:
                    problem = self.stall() or Problem("Capture on the source is behind the log.", "Let it catch up.")
                    raise Transient(problem.message, problem.fix)
            pause = min(1.5 * pause, 1)
            self.server.pause(pause)

    def snapshot(self) -> Snapshot:
        return RewoundSnapshot(self)

    def loads_in_spans(self, table: Table) -> bool:
        return is_worth_ranges(table)

    def changes(self, after: Position) -> Stream:
        self.catalog()
        if not self.captured() or (self._wanted is None and not self.floors()):
            raise Gap("The source no longer captures any table for this task.")
        return ChangeTableStream(self, after)

    def locate(self, start: str | datetime, tables: Sequence[Table], applied: datetime | None) -> Position:
        fix = "Give a position that `tailrace status` has shown or a later time, or run without --from."
        top = bytes.fromhex(self.head().mark)
        if isinstance(start, datetime):
            lsn = self.last_commit(start.astimezone(UTC).replace(tzinfo=None) + clock_offset(self.now()))
        else:
            try:
                lsn = bytes.fromhex(start.lower().removeprefix("0x").replace(":", ""))
            except ValueError:
                lsn = b""
            if len(lsn) != len(top):
                raise UsageError(f"{start} is not an LSN of {2 * len(top)} hex digits.", fix)
        if not lsn or lsn > top:
            raise TailraceError(f"The source's change tables do not hold {start}.", fix)
        catalog = self.catalog()
        floors = self.floors()
        for table in tables:
            captures = catalog[table.id].captures if table.id in catalog else ()
            if not captures or floors.get(captures[-1].name, NOT_BEGUN) > lsn:
                raise TailraceError(f"The source's change tables lack changes of {table.name} since {start}.", fix)
        return Position(lsn.hex())

    def health(self, captured: Position) -> LogHealth:
        after = bytes.fromhex(captured.mark)
        top = self.captured()
        headroom = None
        with suppress(TableError):
            headroom = self.retention()
            if headroom and top and (unread := self.commits(after, top, 1)):
                _, committed_at = unread[0]
                headroom = max(headroom - (self.now() - committed_at).total_seconds(), 0)
        try:
            require_reach(after, top, self.floors())
        except Gap:
            headroom = 0
        facts = {"captured through": top.hex()} if top else {}
        return LogHealth(headroom_seconds=headroom, obstacle=self.stall(), facts=facts)

    def round_trip(self) -> float:
        return round_trip_seconds(self.now)

    def drop(self) -> list[str]:
        self._wanted = {}
        return self.remove()

    def close(self) -> None:
        self.server.close()
