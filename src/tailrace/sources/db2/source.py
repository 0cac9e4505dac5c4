"""Db2 LUW and z/OS as a source: the change-data tables that IBM's SQL Replication capture program fills."""

from collections.abc import Callable, Iterator, Sequence
from datetime import datetime

from tailrace.drivers.db2 import Server, quote, selected
from tailrace.drivers.dbapi import Record
from tailrace.drivers.stores import database_store
from tailrace.model.connector import Endpoint
from tailrace.model.errors import Problem, TableError, TailraceError
from tailrace.model.schema import Column, Table
from tailrace.model.source import Need
from tailrace.model.store import Store
from tailrace.sources.db2.catalog import access_controls, described, is_luw, read_catalog, require_register
from tailrace.sources.db2.images import Images
from tailrace.sources.db2.loads import history_problem
from tailrace.sources.db2.readiness import access_problem, table_problem
from tailrace.sources.db2.subscription import Subscription
from tailrace.sources.shared.change_tables.contract import Capture, Tracked
from tailrace.sources.shared.change_tables.source import STALLED_SECONDS, ChangeTableSource

_START = "Start it with asncap, or with its started task on z/OS."


class Db2Source(ChangeTableSource):
    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__()
        self._endpoint = endpoint
        self.server = Server(endpoint.url, "source")
        self._schema: str = endpoint.options.capture_schema
        self._subscription = Subscription(self.server, self._schema, endpoint.task)
        self._units = quote(self._schema, "IBMSNAP_UOW")

    def store(self) -> Store:
        return database_store(self._endpoint, self.server.rows)

    def identity(self) -> str:
        with self.server.session() as session:
            made = require_register(described(session), self._schema)[0][0]
            name = session.value("SELECT CURRENT_SERVER FROM SYSIBM.SYSDUMMY1")
        return f"db2:{name.strip()}/{self._schema}/{made:%Y%m%d%H%M%S%f}"

    def read_catalog(self) -> list[Tracked]:
        with self.server.session() as session:
            return read_catalog(session, self._schema)

    def check(self, needs: Sequence[Need]) -> list[Problem]:
        catalog = self.catalog()
        if not self.captured():
            general: Problem | None = Problem("The source's capture program has never run.", _START)
        else:
            general = self.stall()
        with self.server.session() as session:
            controls = access_controls(session)
            on_luw = is_luw(session)
        history = history_problem(self.server, on_luw)
        register = self._subscription.register
        found = [general, history]
        for need in needs:
            if tracked := catalog.get(need.table.id):
                found.append(access_problem(need, controls) or table_problem(self.server, register, need, tracked))
        return [problem for problem in found if problem]

    def mend(self, needs: Sequence[Need], alter: bool) -> list[Problem]:
        """The subscription is the task's own, as a publication is, so it needs no `alter`."""
        problems = self.check(needs)
        blocked = {problem.table for problem in problems if not problem.warning}
        if None not in blocked:
            ready = [need.table.name for need in needs if str(need.table.name) not in blocked]
            try:
                self._subscription.follow(ready, len(self.captured() or b""))
            except TableError as error:
                ours = (self._subscription.members, self._subscription.sets, self._subscription.signals)
                fix = f"Grant SELECT, INSERT, UPDATE and DELETE on {', '.join(ours)} to this user."
                raise TailraceError(error.message, fix) from error
        return problems

    def remove(self) -> list[str]:
        return [f"apply qualifier {self._subscription.qualifier}"] if self._subscription.remove() else []

    def released(self, lsn: bytes) -> None:
        self._subscription.release(lsn)

    def floors(self) -> dict[str, bytes]:
        return self._subscription.floors()

    def _progress(self) -> Record:
        query = f"SELECT SYNCHPOINT, SYNCHTIME FROM {self._subscription.register} WHERE GLOBAL_RECORD = 'Y'"
        return next(iter(self.server.rows(query)), (None, None))

    def captured(self) -> bytes | None:
        lsn: bytes | None = self._progress()[0]
        return lsn

    def watch_capture(self) -> Callable[[], bool]:
        """It has passed once it has read a signal of ours from the log. SYNCHTIME may stand still on an idle log."""
        token = self._subscription.signal()
        lsn = None

        def passed() -> bool:
            nonlocal lsn
            lsn = lsn or self._subscription.answer(token)
            return bool(lsn and lsn <= (self.captured() or b""))

        return passed

    def stall(self) -> Problem | None:
        reached = self._progress()[1]
        if not reached or (self.now() - reached).total_seconds() < STALLED_SECONDS:
            return None
        message = f"The source's capture program has read the log only up to {reached:%Y-%m-%d %H:%M:%S}."
        return Problem(message, f"If the log has more, it is behind or has stopped. {_START}", warning=True)

    def retention(self) -> float | None:
        minutes = self.server.value(f"SELECT RETENTION_LIMIT FROM {quote(self._schema, 'IBMSNAP_CAPPARMS')}")
        return 60.0 * minutes if minutes else None

    def now(self) -> datetime:
        now: datetime = self.server.value("SELECT CURRENT_TIMESTAMP FROM SYSIBM.SYSDUMMY1")
        return now

    def commits(self, after: bytes, through: bytes, limit: int) -> list[Record]:
        return self.server.rows(
            f"SELECT IBMSNAP_COMMITSEQ, IBMSNAP_LOGMARKER FROM {self._units} WHERE IBMSNAP_COMMITSEQ > ? "
            f"AND IBMSNAP_COMMITSEQ <= ? ORDER BY IBMSNAP_COMMITSEQ FETCH FIRST {limit} ROWS ONLY",
            [after, through],
        )

    def last_commit(self, local: datetime) -> bytes | None:
        query = f"SELECT MAX(IBMSNAP_COMMITSEQ) FROM {self._units} WHERE IBMSNAP_LOGMARKER <= ?"
        lsn: bytes | None = self.server.value(query, [local])
        return lsn

    def select(self, table: Table, columns: Sequence[Column]) -> str:
        return f"SELECT {', '.join(selected(quote(c.name), c.type) for c in columns)} FROM {quote(*table.name)}"

    def quoted(self, column: str) -> str:
        return quote(column)

    def records(
        self, table: Table, capture: Capture, columns: Sequence[Column], after: bytes, through: bytes
    ) -> Iterator[list[Record]]:
        prefixes = dict.fromkeys(["", capture.before_prefix])
        listed = [selected(quote(prefix + column.name), column.type) for prefix in prefixes for column in columns]
        pieces = self.server.pieces(
            f"SELECT {', '.join([*listed, 'IBMSNAP_OPERATION', 'IBMSNAP_COMMITSEQ'])} FROM {capture.relation} "
            "WHERE IBMSNAP_COMMITSEQ > ? AND IBMSNAP_COMMITSEQ <= ? ORDER BY IBMSNAP_COMMITSEQ, IBMSNAP_INTENTSEQ",
            [after, through],
        )
        images = Images(len(columns), [at for at, column in enumerate(columns) if column.name in table.key])
        return ([image for record in piece for image in images.of(record)] for piece in pieces)
