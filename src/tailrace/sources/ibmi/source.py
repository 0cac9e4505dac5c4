"""Db2 for i as a source: journals read through SQL, with nothing installed on the system."""

import threading
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timedelta

from tailrace.drivers.stores import database_store
from tailrace.model.connector import Endpoint
from tailrace.model.errors import Problem, Stale, TableError, Transient, UsageError
from tailrace.model.position import Position
from tailrace.model.schema import Table
from tailrace.model.source import LogHealth, Need, Snapshot, Source, Stream
from tailrace.model.store import Store
from tailrace.sources.ibmi import IbmiOptions, members, readiness
from tailrace.sources.ibmi.batches import Captured
from tailrace.sources.ibmi.catalog import RRN, File, Name, is_listed, is_meant, read_files
from tailrace.sources.ibmi.clock import Clock
from tailrace.sources.ibmi.health import journal_health
from tailrace.sources.ibmi.journal import Journal, Point
from tailrace.sources.ibmi.positions import NOWHERE, points_of, position_of
from tailrace.sources.ibmi.session import Refused, Session, library_of
from tailrace.sources.ibmi.snapshot import JournalSnapshot
from tailrace.sources.ibmi.start import locate
from tailrace.sources.ibmi.stream import Interest, JournalStream
from tailrace.sources.shared.scopes import is_keyed_by_numbers

_SETTLING = timedelta(seconds=5)


class IbmiSource(Source):
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._options: IbmiOptions = endpoint.options
        self._session = Session(endpoint.url)
        self._libraries = [library_of(endpoint.url), *self._options.libraries]
        self._clock = Clock(self._options.time_zone, self._options.poll)
        self._interest = Interest()
        self._prepared = False
        self._replaced = Counter[str]()
        self._journals: dict[Name, Journal] = {}
        self._cached: set[Name | None] = set()
        self._tails: dict[Name, Point] = {}
        self._open: dict[Name, tuple[Point, set[int]]] = {}
        self._lock = threading.RLock()

    def store(self) -> Store:
        return database_store(self._endpoint)

    def identity(self) -> str:
        """The database's name. A system that took its place is told apart by its receivers."""
        return f"ibmi:{self._session.query('SELECT CURRENT SERVER FROM SYSIBM.SYSDUMMY1')[0][0].strip()}"

    def _files(self) -> dict[str, File]:
        return {file.table.id: file for file in read_files(self._session, self._libraries, self._options)}

    def _journal(self, name: Name) -> Journal:
        return self._journals.setdefault(name, Journal(self._session, name))

    def _captured(self, file: File, columns: Sequence[str]) -> Captured:
        return Captured(file, tuple(columns), self._replaced)

    def tables(self) -> list[Table]:
        return [file.table for file in self._files().values()]

    def check(self, needs: Sequence[Need]) -> list[Problem]:
        return self._problems(needs, self._files())

    def _problems(self, needs: Sequence[Need], files: dict[str, File]) -> list[Problem]:
        usual = {file.system.library: file.journal for file in files.values() if file.journal}
        journals = {files[need.table.id].journal for need in needs if need.table.id in files} - {None}
        problems: list[Problem] = []
        for need in needs:
            file = files.get(need.table.id)
            if file is None:
                continue
            problems += readiness.journal_problems(need, file, usual.get(file.system.library), len(journals) == 1)
            problems += readiness.column_problems(need, file)
            try:
                members.require_told_apart(self._session, file)
            except TableError as error:
                problems.append(Problem(error.message, error.fix, table=str(file.name)))
        for text in self._options.members:
            if not any(is_listed(text, file.name) for file in files.values()):
                problems.append(Problem(f"`members`: no file matches {text}.", "Write FILE or LIBRARY.FILE."))
        for text in self._options.ccsids:
            if not any(is_meant(text, file.name, field) for file in files.values() for field in file.fields):
                problems.append(Problem(f"`ccsids`: no character column matches {text}.", "Write TABLE.COLUMN."))
        now = self._clock.now(self._session)
        zone = self._clock.zone
        if self._clock.offset not in (zone.utcoffset(now), zone.utcoffset(now.replace(fold=1))):
            hours = self._clock.offset / timedelta(hours=1)
            problems.append(Problem(f"The system is at UTC{hours:+g}, and {zone} is not.", "Correct `time_zone`."))
        if len(journals) > 1 and not self._options.time_zone:
            message = "The tables are in several journals, whose entries are put in order by their local time."
            fix = "Set `time_zone`, or tables are mended when summer time ends."
            problems.append(Problem(message, fix, warning=True))
        return list(dict.fromkeys(problems))

    def prepare(self, needs: Sequence[Need], alter: bool) -> list[Problem]:
        files = self._files()
        problems = self._problems(needs, files)
        if alter and (automatic := [problem for problem in problems if problem.automatic]):
            failures = [failure for problem in automatic if (failure := self._mend(problem))]
            failed = {failure.table for failure in failures}
            files = self._files()
            problems = failures + [problem for problem in self._problems(needs, files) if problem.table not in failed]
        blocked = {problem.table for problem in problems if not problem.warning}
        ready = [need for need in needs if need.table.id in files and not {None, str(need.table.name)} & blocked]
        self._want([self._captured(files[need.table.id], need.columns) for need in ready])
        self._prepared = True
        return problems

    def _mend(self, problem: Problem) -> Problem | None:
        try:
            for command in problem.statements:
                self._session.query("CALL QSYS2.QCMDEXC(?)", command)
        except Refused as error:
            return Problem(f"{problem.message} {error.message}", "Run:", problem.statements, problem.table)
        return None

    def _want(self, captured: Sequence[Captured], points: dict[Name, Point] | None = None) -> None:
        with self._lock:
            interest = self._interest
            known = points or self._interest.joined
            names = {found.file.journal for found in captured if found.file.journal}
            self._cached = {found.file.journal for found in captured if found.file.is_cached}
            interest.joined = {name: known.get(name) or self._tail(name) for name in sorted(names)}
            if (by_object := {found.file.object: found for found in captured}) != interest.captured:
                interest.captured = by_object

    def _tail(self, name: Name) -> Point:
        journal = self._journal(name)
        now = self._clock.now(self._session)
        tail = journal.tail(self._tails.get(name), now)
        if name in self._cached:
            journal.flush(tail)
            tail = journal.tail(tail, now)
        self._tails[name] = tail
        return tail

    def head(self) -> Position:
        with self._lock:
            points = {name: self._tail(name) for name in self._interest.joined}
            mark = max((self._journal(name).mark(p.clock, p.sequence) for name, p in points.items()), default=NOWHERE)
            if len(points) > 1:
                # The journals were asked one after another, so an earlier one may have got an earlier entry since.
                self._outwait(max(point.clock for point in points.values()))
                points = {name: self._journal(name).through(point, mark) for name, point in points.items()}
            self._interest.hurry = True
            return position_of(max(mark, self._interest.latest), points)

    def _outwait(self, clock: datetime) -> None:
        while (ahead := clock - self._clock.settled(self._session)) > timedelta():
            if ahead > _SETTLING or self._clock.repeats(clock):
                raise Transient(
                    f"Several journals cannot be put in order until the system's time is past {clock} for good."
                )
            time.sleep(ahead.total_seconds())

    def snapshot(self) -> Snapshot:
        with self._lock:
            earlier = {name: self._earlier_cycles(name) for name in self._interest.joined}
            position = self.head()
            self._open = {
                name: (point, self._journal(name).open_cycles(earlier[name][0], point, earlier[name][1]))
                for name, point in points_of(position)[1].items()
            }
            return JournalSnapshot(position, self._open, self._session, self._describe)

    def loads_in_spans(self, table: Table) -> bool:
        """Record numbers have no index, and a bad number that the task corrects cannot be found by its new value."""
        return is_keyed_by_numbers(table) and RRN not in table.key and self._options.bad_numbers == "fail"

    def _earlier_cycles(self, name: Name) -> tuple[Point, set[int]]:
        """A point whose open transactions are known."""
        journal = self._journal(name)
        if (known := self._open.get(name)) and known[0].receiver == journal.attached().name:
            return known
        return journal.quiet_point(), set()

    def _describe(self, session: Session, table: Table, columns: Sequence[str]) -> Captured:
        for file in read_files(session, self._libraries, self._options, table.name):
            if file.table == table:
                return self._captured(file, columns)
        raise Stale(f"{table.name} has been altered.")

    def changes(self, after: Position) -> Stream:
        if not self._prepared:
            points = points_of(after)[1]
            files = [file for file in self._files().values() if file.journal in points]
            self._want([self._captured(file, file.table.layout) for file in files], points)
        return JournalStream(self._session.another(), after, self._interest, self._clock, self._options.poll)

    def locate(self, start: str | datetime, tables: Sequence[Table], applied: datetime | None) -> Position:
        files = self._files()
        if unjournaled := [table for table in tables if not files[table.id].journal]:
            raise UsageError(f"{unjournaled[0].name} is not journaled.", "Run without --from.")
        journals = [self._journal(name) for name in {files[table.id].journal for table in tables} if name]
        now = self._clock.now(self._session)
        chosen = [files[table.id] for table in tables]
        return locate(start, journals, chosen, self._clock, now)

    def health(self, captured: Position) -> LogHealth:
        health = journal_health(self._session, self._clock, captured)
        replaced = {f"{column}: invalid numbers replaced": f"{count:,}" for column, count in self._replaced.items()}
        return replace(health, facts=health.facts | replaced)

    def drop(self) -> list[str]:
        """Journaling stays on, since backups and other readers may have come to rely on it."""
        return []

    def close(self) -> None:
        self._session.close()
