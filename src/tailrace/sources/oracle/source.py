"""Oracle as a source: LogMiner over the online and archived redo logs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import cached_property

from tailrace.drivers.dbapi import clock_offset
from tailrace.drivers.oracle import XML, Server, error_number
from tailrace.drivers.stores import database_store
from tailrace.drivers.timing import round_trip_seconds
from tailrace.model.connector import Endpoint
from tailrace.model.errors import Gap, Problem, TableError, TailraceError, Transient, UsageError
from tailrace.model.position import Position
from tailrace.model.schema import Alteration, Table
from tailrace.model.source import LogHealth, Need, Snapshot, Source, Stream
from tailrace.model.store import Store
from tailrace.sources.oracle import readiness
from tailrace.sources.oracle.catalog import Described, defaulted_columns, read_catalog
from tailrace.sources.oracle.changes import Wanted, mark
from tailrace.sources.oracle.logs import logs_after, written
from tailrace.sources.oracle.miner import last_scn_before
from tailrace.sources.oracle.resume import Resume
from tailrace.sources.oracle.snapshot import OracleSnapshot
from tailrace.sources.oracle.stream import LONG_OPEN, OracleStream, present
from tailrace.sources.shared.scopes import is_keyed_by_numbers

_ROOT = "CDB$ROOT"
_BUSY = 54
_ALREADY_LOGGED = 32588
_OLDEST_OPEN = "SELECT START_DATE, SYSDATE, RAWTOHEX(XID) FROM GV$TRANSACTION ORDER BY START_DATE"


class OracleSource(Source):
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._server = Server(endpoint.url, "source")
        self._in_root = Server(endpoint.url, "source", _ROOT)
        self._wanted: dict[str, Wanted] | None = None

    @cached_property
    def _container(self) -> str:
        """The pluggable database that the URL's service leads to, if any."""
        try:
            query = "SELECT CDB, SYS_CONTEXT('USERENV', 'CON_NAME') FROM V$DATABASE"
            ((pluggable, name),) = self._server.rows(query)
        except TableError as error:
            fix = " ".join(["Have a DBA run:", *readiness.grants(self._server.value("SELECT USER FROM DUAL"))])
            raise TailraceError("This user may not read the source's V$ views.", fix) from error
        if name == _ROOT:
            raise TailraceError("The source's URL leads to CDB$ROOT.", "Name the pluggable database's service.")
        return str(name) if pluggable == "YES" else ""

    @property
    def _root(self) -> Server:
        """Where mining is done."""
        return self._in_root if self._container else self._server

    def store(self) -> Store:
        return database_store(self._endpoint, self._server.rows)

    def identity(self) -> str:
        """A failover to a standby resets the logs, and so makes another database."""
        container = self._container
        ((database, incarnation),) = self._server.rows("SELECT DBID, RESETLOGS_CHANGE# FROM V$DATABASE")
        return f"oracle:{database}/{incarnation}/{container}".rstrip("/")

    def _catalog(self) -> dict[str, Described]:
        # Looking this up gives the clearest error for a wrong service or missing rights.
        _ = self._container
        with self._server.session() as session:
            return {described.table.id: described for described in read_catalog(session)}

    def tables(self) -> list[Table]:
        return [described.table for described in self._catalog().values()]

    def check(self, needs: Sequence[Need]) -> list[Problem]:
        catalog = self._catalog()
        try:
            with self._root.session() as session:
                problems = list(readiness.server_problems(session))
        except TableError:
            user = self._server.value("SELECT USER FROM DUAL")
            fix = "Connect as a common user, whose name starts with C##, and have a DBA run:"
            message = (
                "This user may not mine the logs in CDB$ROOT. Tailrace does not mine inside a pluggable database, "
                "so it cannot read Autonomous Database or multitenant Amazon RDS."
            )
            problems = [Problem(message, fix, readiness.grants(user))]
        with self._server.session() as session:
            forced = session.value("SELECT FORCE_LOGGING FROM V$DATABASE") != "NO"
            for need in needs:
                if need.table.id in catalog:
                    problems += readiness.table_problems(session, need, catalog[need.table.id], forced)
        return problems

    def prepare(self, needs: Sequence[Need], alter: bool) -> list[Problem]:
        problems = self.check(needs)
        if any(problem.table is None and not problem.warning for problem in problems):
            return problems
        if alter and any(problem.automatic for problem in problems):
            failures = {problem.table: self._mend(problem) for problem in problems if problem.automatic}
            problems = [failures.get(problem.table) or problem for problem in self.check(needs)]
        blocked = {problem.table for problem in problems if not problem.warning}
        self._wanted = self._as_wanted([need for need in needs if str(need.table.name) not in blocked])
        return problems

    def _as_wanted(self, needs: Sequence[Need]) -> dict[str, Wanted]:
        with self._server.session() as session:
            defaulted = defaulted_columns(session)
        return {need.table.id: Wanted(need.table, need.columns, defaulted[need.table.name]) for need in needs}

    def harmless(self, old: Table, new: Table) -> Alteration | None:
        """A table may have been stored with XML columns that could only be excluded, and so were never missing."""
        columns = tuple(replace(c, may_be_missing=False) if str(c.type) == XML else c for c in new.columns)
        is_same = columns != new.columns and old == replace(new, columns=columns, whole_before=old.whole_before)
        return Alteration() if is_same else None

    def _mend(self, problem: Problem) -> Problem | None:
        """DDL does not queue for its lock, so it never holds up the application."""
        try:
            with self._server.session() as session:
                session.run("ALTER SESSION SET DDL_LOCK_TIMEOUT = 0")
                session.run(problem.statements[0].removesuffix(";"))
        except TailraceError as error:
            if error_number(error) == _BUSY:
                message = f"Waiting for open transactions on {problem.table} to end, to add its supplemental logging."
                return Problem(message, table=problem.table, waiting=True)
            if isinstance(error, Transient):
                raise
            if error_number(error) != _ALREADY_LOGGED:
                message = f"{problem.message} {error.message}"
                return replace(problem, message=message, fix="Have a DBA run:", automatic=False)
        return None

    def head(self) -> Position:
        with self._server.session() as session:
            return present(session)

    def snapshot(self) -> Snapshot:
        return OracleSnapshot(self._server)

    def loads_in_spans(self, table: Table) -> bool:
        return is_keyed_by_numbers(table)

    def changes(self, after: Position) -> Stream:
        logged: dict[str, Wanted] = {}
        if self._wanted is None:
            tables = [each.table for each in self._catalog().values() if each.logged]
            logged = self._as_wanted([Need(table, table.layout) for table in tables])

        def wanted() -> Mapping[str, Wanted]:
            return logged if self._wanted is None else self._wanted

        return OracleStream(self._server, self._root, self._container, wanted, after)

    def locate(self, start: str | datetime, tables: Sequence[Table], applied: datetime | None) -> Position:
        fix = "Give an SCN or a time that the archived logs still cover, or run without --from."
        if isinstance(start, str) and not (start.isascii() and start.isdigit() and len(start) <= 20):
            raise UsageError(f"{start} is not an SCN.", fix)
        for table in tables:
            if not table.fingerprint["logged"]:
                raise TailraceError(f"{table.name} has no supplemental logging, so the redo lacks its changes.", fix)
        with self._root.session() as session:
            try:
                if isinstance(start, datetime):
                    offset = clock_offset(session.value("SELECT SYSDATE FROM DUAL"))
                    scn = last_scn_before(session, start.astimezone(UTC).replace(tzinfo=None) + offset)
                else:
                    scn = int(start)
                if scn > int(session.value("SELECT CURRENT_SCN FROM V$DATABASE")):
                    raise TailraceError(f"The source has not reached SCN {scn}.", fix)
                logs_after(session, scn)
            except Gap as error:
                raise TailraceError(error.message, fix) from None
        return Position(mark(scn), str(Resume(scn, scn, is_guess=True)))

    def health(self, captured: Position) -> LogHealth:
        with self._root.session() as session:
            facts = {
                "redo written through SCN": str(written(session)),
                "redo needed from SCN": str(Resume.of(captured).scn),
            }
            try:
                facts["redo logs needed"] = str(len(logs_after(session, Resume.of(captured).scn)))
            except Gap as error:
                return LogHealth(headroom_seconds=0, obstacle=Problem(error.message, error.fix), facts=facts)
        if open_transactions := self._server.rows(_OLDEST_OPEN):
            began, now, xid = open_transactions[0]
            if now - began > LONG_OPEN:
                message = (
                    f"Transaction {xid} has been open since {began}. If it has changed one of the task's tables, "
                    "every log since then is mined again. A table that joins the task needs those logs in any case."
                )
                return LogHealth(obstacle=Problem(message, "Have it committed or rolled back."), facts=facts)
        return LogHealth(facts=facts)

    def round_trip(self) -> float:
        with self._server.session() as session:
            return round_trip_seconds(lambda: session.value("SELECT 1 FROM DUAL"))

    def drop(self) -> list[str]:
        """Supplemental logging belongs to the table, and other readers may rely on it."""
        return []

    def close(self) -> None:
        self._server.close()
        self._in_root.close()
