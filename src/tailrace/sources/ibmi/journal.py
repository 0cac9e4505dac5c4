"""One journal: its chain of receivers, and its entries by sequence number.

A mark is an entry's *clock*, its journal and its sequence number. The clock is the latest local time of any entry
up to it in that journal, so it never goes back, whether numbering restarts or the system's clock is set back.
"""

import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property
from typing import NamedTuple
from urllib.parse import quote

from tailrace.drivers.dbapi import literal
from tailrace.model.errors import Gap, TailraceError, Transient
from tailrace.model.source import CHUNK_BYTES
from tailrace.sources.ibmi.catalog import File, Name
from tailrace.sources.ibmi.session import Refused, Row, Session

CLOCK_FORMAT = "%Y%m%dT%H%M%S.%f"
_READABLE = ("ATTACHED", "ONLINE", "SAVED")
_LOOK_BACK = timedelta(minutes=65)
"""Longer than the hour that repeats when summer time ends."""
_WIDEST = 24_000
"""A result row holds 32,766 bytes besides its LOBs, and the null indicators take 8,000 of them."""
_SPARSE_PAGE = 100_000


class Entry(NamedTuple):
    sequence: int
    time: datetime
    code: str
    type: str
    rrn: int = 0
    cycle: int = 0
    object: str = ""
    data: bytes = b""
    length: int = 0
    """Of the data before it was cut to what is needed."""
    nulls: str = ""
    ignored: bool = False
    minimized: bool = False
    member: str = ""

    @property
    def place(self) -> tuple[str, str, int]:
        """Each member of a file numbers its own records."""
        return self.object, self.member, self.rrn


@dataclass(frozen=True)
class Receiver:
    name: Name
    status: str
    first: int
    last: int
    attached_at: datetime
    detached_at: datetime | None
    previous: Name | None
    next: Name | None
    pending: bool


@dataclass(frozen=True)
class Point:
    """Just after an entry."""

    receiver: Name
    attached_at: datetime
    """Tells it from a later receiver of the same name."""
    sequence: int
    clock: datetime


@dataclass(frozen=True)
class Wanted:
    """The files whose entries' data is fetched."""

    files: Sequence[File] = ()

    @cached_property
    def objects(self) -> list[str]:
        return [file.object for file in self.files] or ["-"]

    @cached_property
    def width(self) -> int:
        return max([128, *(file.length for file in self.files)])

    @property
    def page(self) -> int:
        return min(max(CHUNK_BYTES // 2 // self.width, 20), 10_000)


class Journal:
    def __init__(self, session: Session, name: Name) -> None:
        self._session = session
        self.name = name
        self._label = quote(str(name))
        self._receivers: dict[Name, Receiver] = {}

    def mark(self, clock: datetime, sequence: int) -> str:
        return f"{clock:{CLOCK_FORMAT}}-{self._label}-{sequence:020}"

    def receivers(self) -> dict[Name, Receiver]:
        """Lists them anew, which can take seconds."""
        statement = (
            "SELECT JOURNAL_RECEIVER_LIBRARY, JOURNAL_RECEIVER_NAME, PREVIOUS_JOURNAL_RECEIVER_LIBRARY,"
            " PREVIOUS_JOURNAL_RECEIVER, NEXT_JOURNAL_RECEIVER_LIBRARY, NEXT_JOURNAL_RECEIVER, STATUS,"
            " FIRST_SEQUENCE_NUMBER, LAST_SEQUENCE_NUMBER, ATTACH_TIMESTAMP, DETACH_TIMESTAMP, PENDING_TRANSACTIONS"
            " FROM QSYS2.JOURNAL_RECEIVER_INFO WHERE JOURNAL_LIBRARY = ? AND JOURNAL_NAME = ?"
        )
        found = {}
        for row in self._session.query(statement, *self.name):
            name = _name(row[0:2])
            status, first, last, attached_at, detached_at, pending = row[6:]
            if name and attached_at:
                found[name] = Receiver(
                    name=name,
                    status=status.strip(),
                    first=int(first or 1),
                    last=int(last or 0),
                    attached_at=attached_at,
                    detached_at=detached_at,
                    previous=_name(row[2:4]),
                    next=_name(row[4:6]),
                    pending=pending == "YES",
                )
        self._receivers = found
        return found

    def attached(self) -> Receiver:
        statement = (
            "SELECT ATTACHED_JOURNAL_RECEIVER_LIBRARY, ATTACHED_JOURNAL_RECEIVER_NAME"
            " FROM QSYS2.JOURNAL_INFO WHERE JOURNAL_LIBRARY = ? AND JOURNAL_NAME = ?"
        )
        if not (name := next(map(_name, self._session.query(statement, *self.name)), None)):
            raise Gap(f"The journal {self.name} is gone, or this user may no longer use it.")
        if name not in self._receivers and name not in self.receivers():
            raise Transient(f"The receivers of {self.name} are being changed.")
        return self._receivers[name]

    def receiver(self, name: Name, attached_at: datetime | None = None) -> Receiver:
        """Raises `Gap` only if a fresh list lacks it too."""
        for fresh in (False, True):
            found = (self.receivers() if fresh else self._receivers).get(name)
            if found and found.status in _READABLE and attached_at in (None, found.attached_at):
                return found
        state = f"is {found.status}" if found and found.status not in _READABLE else "has been deleted"
        fix = "Restore it with RSTOBJ, or run `tailrace reload TASK --all` to copy every table again."
        raise Gap(f"The receiver {name} of journal {self.name} {state}, and the task has not read all of it.", fix)

    def after(self, receiver: Receiver) -> Receiver:
        """Of one that is no longer attached."""
        name = self._receivers.get(receiver.name, receiver).next or self.receivers().get(receiver.name, receiver).next
        if name:
            return self.receiver(name)
        if self.receiver(receiver.name, receiver.attached_at).status == "ATTACHED":
            raise Transient(f"The receivers of {self.name} are being changed.")
        raise Gap(f"The chain of {self.name}'s receivers breaks after {receiver.name}.")

    def chain(self, start: Receiver) -> Iterator[Receiver]:
        """Through the one that is attached now."""
        attached = self.attached()
        seen = set()
        while start.name != attached.name:
            if start.name in seen:
                raise Gap(f"The chain of {self.name}'s receivers does not lead to {attached.name}.")
            seen.add(start.name)
            following = self.after(start)
            yield self.receiver(start.name, start.attached_at)
            start = following
        yield attached

    def kept(self) -> list[Receiver]:
        """The unbroken chain that ends at the attached receiver, oldest first."""
        attached = self.attached()
        listed = self.receivers()
        found = [listed.get(attached.name, attached)]
        while (before := found[0].previous and listed.get(found[0].previous)) and before.status in _READABLE:
            if before in found or before.next != found[0].name:
                break
            found.insert(0, before)
        return found

    def select(
        self, what: str, receiver: Receiver, bounds: dict[str, object], rest: str = "", *values: object
    ) -> list[Row]:
        """`values` are for the markers in `rest`."""
        arguments = {
            "JOURNAL_LIBRARY": self.name.library,
            "JOURNAL_NAME": self.name.name,
            "STARTING_RECEIVER_LIBRARY": receiver.name.library,
            "STARTING_RECEIVER_NAME": receiver.name.name,
            "ENDING_RECEIVER_LIBRARY": receiver.name.library,
            "ENDING_RECEIVER_NAME": receiver.name.name,
            **bounds,
        }
        # Numbers are written out, since they can pass the 64 bits that a parameter holds.
        call = ", ".join(f"{name} => {value if isinstance(value, int) else '?'}" for name, value in arguments.items())
        given = [value for value in arguments.values() if not isinstance(value, int)]
        try:
            statement = f"SELECT {what} FROM TABLE(QSYS2.DISPLAY_JOURNAL({call})) AS J {rest}"
            return self._session.query(statement, *given, *values)
        except Refused as error:
            if "CPF7062" in error.message:  # No entries.
                return []
            self.receivers()
            self.receiver(receiver.name, receiver.attached_at)
            raise

    def flush(self, since: Point) -> None:
        """Makes every entry so far readable. A journal that caches shows an entry only once it is on disk.

        Entries are written in order, so all are readable once one of our own is.
        """
        token = secrets.token_hex(8).upper()
        try:
            command = f"SNDJRNE JRN({self.name}) TYPE('TR') ENTDTA('{token}') FORCE(*YES)"
            self._session.query("CALL QSYS2.QCMDEXC(?)", command)
        except Refused as error:
            fix = f"Give this user *ADD on the journal, or run CHGJRN JRN({self.name}) JRNCACHE(*NO)."
            raise TailraceError(f"The cache of journal {self.name} cannot be flushed. {error.message}", fix) from error
        for receiver in self.chain(self.receiver(since.receiver, since.attached_at)):
            first = max(since.sequence if receiver.name == since.receiver else 0, receiver.first)
            bounds = {"STARTING_SEQUENCE": first, "JOURNAL_CODES": "U"}
            what = f"CAST(ENTRY_DATA AS VARBINARY({len(token)}))"
            for (data,) in self.select(what, receiver, bounds, "WHERE JOURNAL_ENTRY_TYPE = 'TR'"):
                if _bytes(data) == token.encode("cp037"):
                    return
        raise Transient(f"The journal {self.name} does not show the entry that was to flush its cache.")

    def last(self, receiver: Receiver, since: int) -> int:
        """The last sequence number that can be read. `since` is one that could, or is before the first."""
        rows = self.select("MAX(SEQUENCE_NUMBER)", receiver, {"STARTING_SEQUENCE": max(since, receiver.first)})
        return max([since, *(int(row[0] or 0) for row in rows)])

    def entries(self, receiver: Receiver, after: int, through: int, wanted: Wanted, where: str = "") -> list[Entry]:
        """Every entry in the range, or those of the wanted files and of commitment control that meet `where`."""
        # The names are written out, since Db2 for i may refuse markers in a select list.
        ours = f"(JOURNAL_CODE = 'C' OR SUBSTR(OBJECT, 1, 20) IN ({', '.join(map(literal, wanted.objects))}))"
        data = f"CAST(ENTRY_DATA AS {'VARBINARY' if wanted.width <= _WIDEST else 'BLOB'}({wanted.width}))"
        what = (
            "SEQUENCE_NUMBER, ENTRY_TIMESTAMP, JOURNAL_CODE, JOURNAL_ENTRY_TYPE, COUNT_OR_RRN, COMMIT_CYCLE, OBJECT,"
            f" {data if where else f'CASE WHEN {ours} THEN {data} END'}, LENGTH(ENTRY_DATA), NULL_VALUE_INDICATORS,"
            " IGNORE_ON_APPLY, MINIMIZED_ENTRY_DATA"
        )
        bounds: dict[str, object] = {"STARTING_SEQUENCE": max(after + 1, receiver.first), "ENDING_SEQUENCE": through}
        rows = self.select(what, receiver, bounds, where and f"WHERE {ours} AND {where}")
        return sorted(map(_entry, rows))

    def scan(
        self, start: Point, end: Point | None, wanted: Wanted, where: str, sparse: bool = False
    ) -> Iterator[tuple[Point, list[Entry]]]:
        """Pages of the entries after `start` and through `end`, or to the last. The points have no true clock."""
        after = start.sequence
        for nth, receiver in enumerate(self.chain(self.receiver(start.receiver, start.attached_at))):
            if nth:
                after = receiver.first - 1
            final = bool(end and receiver.name == end.receiver)
            last = end.sequence if end and final else self.last(receiver, after)
            while after < last:
                through = min(after + (_SPARSE_PAGE if sparse else wanted.page), last)
                entries = self.entries(receiver, after, through, wanted, where)
                yield Point(receiver.name, receiver.attached_at, through, start.clock), entries
                after = through
            if final:
                return

    def start_of(self, cycle: int, within: Point) -> Point:
        """Just before a transaction's first entry, whose number is its cycle. No reset can lie inside one."""
        receiver = self.receiver(within.receiver, within.attached_at)
        while receiver.first > cycle:
            if not receiver.previous:
                raise Gap(f"The start of commit cycle {cycle} is no longer in journal {self.name}.")
            receiver = self.receiver(receiver.previous)
        return Point(receiver.name, receiver.attached_at, cycle - 1, within.clock)

    def _reach(
        self, point: Point | None, receiver: Receiver, bounds: dict[str, object], rest: str = "", *values: object
    ) -> Point | None:
        for sequence, clock in self.select(
            "MAX(SEQUENCE_NUMBER), MAX(ENTRY_TIMESTAMP)", receiver, bounds, rest, *values
        ):
            if sequence is not None:
                return Point(
                    receiver.name, receiver.attached_at, int(sequence), max(clock, point.clock if point else clock)
                )
        return point

    def tail(self, known: Point | None, now: datetime) -> Point:
        """After the last entry. From an earlier point that takes only what has been written since."""
        if known:
            try:
                point: Point | None = known
                for receiver in self.chain(self.receiver(known.receiver, known.attached_at)):
                    start = known.sequence if receiver.name == known.receiver else 0
                    point = self._reach(point, receiver, {"STARTING_SEQUENCE": max(start, receiver.first)})
                return point or known
            except Gap:
                pass
        point = None
        kept = self.kept()
        for receiver in kept[:-1]:
            if receiver.detached_at and receiver.detached_at >= now - _LOOK_BACK:
                point = self._reach(point, receiver, {"STARTING_TIMESTAMP": now - _LOOK_BACK})
        point = self._reach(point, kept[-1], {"STARTING_TIMESTAMP": now - _LOOK_BACK})
        if not point or point.receiver != kept[-1].name:
            point = self._reach(point, kept[-1], {})
        return point or _before(kept[-1])

    def through(self, start: Point, mark: str) -> Point:
        """The last point, from `start` on, whose mark is at most `mark`."""
        for page, entries in self.scan(start, None, Wanted(), ""):
            for entry in entries:
                clock = max(start.clock, entry.time)
                if self.mark(clock, entry.sequence) > mark:
                    return start
                start = Point(page.receiver, page.attached_at, entry.sequence, clock)
        return start

    def before(self, moment: datetime) -> Point | None:
        """Some point before that local time, if the journal reaches back so far."""
        kept = self.kept()
        early = moment - _LOOK_BACK
        if kept[0].attached_at > moment:
            return None
        receiver = next((found for found in reversed(kept) if found.attached_at <= early), kept[0])
        return self._reach(None, receiver, {}, "WHERE ENTRY_TIMESTAMP < ?", early) or _before(receiver)

    def at(self, receiver: Receiver, sequence: int) -> Point:
        """Just before that entry."""
        return self._reach(None, receiver, {}, f"WHERE SEQUENCE_NUMBER < {sequence}") or _before(receiver)

    def open_cycles(self, start: Point, end: Point, known: set[int]) -> set[int]:
        """The transactions open at `end`, given those open at `start`."""
        cycles = set(known)
        balance = "SUM(CASE WHEN JOURNAL_ENTRY_TYPE = 'SC' THEN 1 ELSE -1 END)"
        rest = "WHERE JOURNAL_CODE = 'C' AND JOURNAL_ENTRY_TYPE IN ('SC', 'CM', 'RB', 'CN')"
        rest += f" GROUP BY COMMIT_CYCLE HAVING {balance} <> 0"
        for nth, receiver in enumerate(self.chain(self.receiver(start.receiver, start.attached_at))):
            first = receiver.first if nth else start.sequence + 1
            final = receiver.name == end.receiver
            last = end.sequence if final else self.last(receiver, first - 1)
            if first <= last:
                bounds = {"STARTING_SEQUENCE": first, "ENDING_SEQUENCE": last, "JOURNAL_CODES": "C"}
                for cycle, opened in self.select(f"COMMIT_CYCLE, {balance}", receiver, bounds, rest):
                    if opened > 0:
                        cycles.add(int(cycle))
                    else:
                        cycles.discard(int(cycle))
            if final:
                break
        return cycles

    def quiet_point(self) -> Point:
        """No transaction that is open now began before it."""
        kept = self.kept()
        return _before(next((receiver for receiver in kept if receiver.pending), kept[-1]))


def _before(receiver: Receiver) -> Point:
    return Point(receiver.name, receiver.attached_at, receiver.first - 1, receiver.attached_at - timedelta(seconds=1))


def _name(row: Row) -> Name | None:
    return Name(row[0].strip(), row[1].strip()) if row[0] and row[1] and row[1].strip() else None


def _bytes(data: str | bytes | None) -> bytes:
    return bytes.fromhex(data) if isinstance(data, str) else data or b""


def _entry(row: Row) -> Entry:
    sequence, time, code, type_, rrn, cycle, object_, data, length, nulls, ignored, minimized = row
    return Entry(
        int(sequence),
        time,
        code,
        type_,
        int(rrn or 0),
        int(cycle or 0),
        (object_ or "").ljust(20)[:20],
        _bytes(data),
        int(length or 0),
        nulls.decode("cp037") if isinstance(nulls, bytes) else nulls or "",
        ignored == "1",
        minimized == "1",
        (object_ or "")[20:30].rstrip(),
    )
