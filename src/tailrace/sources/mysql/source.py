"""MySQL and MariaDB as a source. A task makes nothing on the server."""

import hashlib
import secrets
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime
from functools import cache

from tailrace.drivers.mysql.connection import Server
from tailrace.drivers.mysql.rows import RowReader
from tailrace.drivers.pool import Pool
from tailrace.drivers.stores import database_store
from tailrace.model.connector import Endpoint
from tailrace.model.errors import Gap, Problem
from tailrace.model.position import Position
from tailrace.model.schema import Alteration, Table, TableName
from tailrace.model.source import Choose, LogHealth, Need, Snapshot, Source, Stream
from tailrace.model.store import Store
from tailrace.model.two_way import MESSAGES
from tailrace.sources.mysql.binlog import Binlog
from tailrace.sources.mysql.cascades import reached
from tailrace.sources.mysql.catalog import Catalog, read_catalog
from tailrace.sources.mysql.databases import Databases
from tailrace.sources.mysql.ddl.history import DdlHistory
from tailrace.sources.mysql.ddl.replay import Replay
from tailrace.sources.mysql.ddl.statements import StatementReader
from tailrace.sources.mysql.harmless import harmless
from tailrace.sources.mysql.health import health
from tailrace.sources.mysql.locate import locate
from tailrace.sources.mysql.locks import TableLocks
from tailrace.sources.mysql.place import Place
from tailrace.sources.mysql.readiness import server_problems, table_problems
from tailrace.sources.mysql.reading import MySQLReading
from tailrace.sources.mysql.snapshot import MySQLSnapshot
from tailrace.sources.mysql.stream import MySQLStream

_LOAD_CONNECTIONS = 4
_CATALOG_TRIES = 5
_CATALOG_PAUSE_SECONDS = 0.02


class MySQLSource(Source):
    logs_ddl = True

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._server = Server(endpoint.url, "source")
        self._databases = Databases(self._server.database, endpoint.tables)
        self._reader = RowReader(self._server)
        self._lock = "tailrace_" + hashlib.sha256(f"{endpoint.task}\0{self._server.database}".encode()).hexdigest()[:24]
        self._table_locks = TableLocks(self._server)
        self._pool = Pool(self._server.connect)
        self._history = DdlHistory(self._server, StatementReader(cache(self._collations), self._reader.charsets))
        self._wanted: frozenset[TableName] | None = None
        self._absences: dict[TableName, str] = {}
        self._sizes: dict[str, int] = {}

    @contextmanager
    def _binlog(self) -> Iterator[Binlog]:
        with self._pool.lend() as connection, self._server.errors():
            yield Binlog(self._server, connection)

    def _collations(self) -> dict[int, str]:
        with self._binlog() as binlog:
            return binlog.collations()

    def store(self) -> Store:
        return database_store(self._endpoint, self._rows)

    def _rows(self, query: str) -> list[tuple[object, ...]]:
        with self._binlog() as binlog:
            return binlog.connection.run(query)

    def identity(self) -> str:
        """Servers that replicate each other share no name, so `changes` tells another server by its log."""
        with self._binlog() as binlog:
            return f"{binlog.engine}:{self._server.database}"

    def recognises(self, position: Position) -> bool:
        try:
            with self._binlog() as binlog:
                binlog.try_reading(Place.of(position))
        except Gap:
            return False
        return True

    def _catalog(self, choose: Choose | None = None) -> Catalog:
        """A table can drop out of one reading while it is altered or swapped, and must not be taken for gone."""
        for attempt in range(_CATALOG_TRIES):
            time.sleep(attempt * _CATALOG_PAUSE_SECONDS)
            with self._binlog() as binlog:
                catalog = read_catalog(binlog.connection, self._databases, choose)
            missing = (self._wanted or frozenset()) - catalog.tables.keys()
            if not catalog.is_torn and not missing:
                break
        return catalog

    def tables(self) -> list[Table]:
        return self._user_tables(self._catalog())

    def chosen_tables(self, choose: Choose) -> list[Table]:
        return self._user_tables(self._catalog(choose))

    def _user_tables(self, catalog: Catalog) -> list[Table]:
        absences = self._absences
        return [
            replace(table, fingerprint=table.fingerprint | {"absence": absences[name]}) if name in absences else table
            for name, table in catalog.tables.items()
            if name.name != MESSAGES.name.name
        ]

    def messages(self) -> Table | None:
        return self._catalog().tables.get(TableName(self._server.database, MESSAGES.name.name))

    def harmless(self, old: Table, new: Table) -> Alteration | None:
        return harmless(old, new)

    def alteration(self, old: Table, new: Table, after: Position, through: Position) -> Alteration | None:
        with self._binlog() as binlog:
            server_id = binlog.server_id
            ((ignores_case,),) = binlog.connection.run("SELECT @@global.lower_case_table_names")
        try:
            stretch = self._history.between(after, through, server_id)
        except Gap:
            return None
        return Replay(old, new, stretch, bool(ignores_case), self._reached).alteration()

    def _reached(self, tables: Collection[TableName]) -> list[TableName]:
        keys = self._catalog().cascades
        return reached({key.parent: [each for each in keys if each.parent == key.parent] for key in keys}, tables)

    def check(self, needs: Sequence[Need]) -> list[Problem]:
        with self._binlog() as binlog:
            schemas = [self._databases.home, *(need.table.name.schema for need in needs)]
            databases = list(dict.fromkeys(filter(None, schemas)))
            problems = list(server_problems(self._server, binlog.connection, databases))
            return [*problems, *table_problems(binlog.connection, needs)]

    def prepare(self, needs: Sequence[Need], alter: bool) -> list[Problem]:
        problems = self.check(needs)
        blocked = {problem.table for problem in problems if not problem.warning}
        wanted = frozenset(need.table.name for need in needs if str(need.table.name) not in blocked)
        # The stream now passes over these. If one comes back, a target that never saw it go must see a difference.
        self._absences = self._absences | dict.fromkeys((self._wanted or wanted) - wanted, secrets.token_hex(8))
        self._wanted = wanted
        return problems

    def head(self) -> Position:
        with self._binlog() as binlog:
            return binlog.head().position()

    def snapshot(self) -> Snapshot:
        tables = self._catalog().tables.keys() if self._wanted is None else self._wanted
        return MySQLSnapshot(self._server, self._reader, self._table_locks, tables)

    def reading(self, after: Position, wanted: Callable[[], bool]) -> Snapshot:
        return self._reading(after, wanted, connections=1)

    def reading_of(self, table: Table, after: Position, wanted: Callable[[], bool]) -> Snapshot:
        if self._has_gtids():
            return MySQLReading(self._server, self._reader, after, wanted, connections=1)
        return MySQLSnapshot(self._server, self._reader, self._table_locks, [table.name], connections=1)

    def loads_in_spans(self, table: Table) -> bool:
        return True

    def reading_for_load(self, after: Position, wanted: Callable[[], bool]) -> Snapshot:
        return self._reading(after, wanted, _LOAD_CONNECTIONS)

    def _reading(self, after: Position, wanted: Callable[[], bool], connections: int) -> Snapshot:
        if self._has_gtids():
            return MySQLReading(self._server, self._reader, after, wanted, connections)
        return self.snapshot()

    def _has_gtids(self) -> bool:
        """Without them, only a lock proves that a logged commit shows."""
        with self._binlog() as binlog:
            return binlog.committed() is not None

    def glance(self) -> Snapshot:
        return MySQLSnapshot(self._server, self._reader, self._table_locks, None, connections=1)

    def changes(self, after: Position) -> Stream:
        return MySQLStream(
            self._server,
            self._databases,
            self._lock,
            after,
            self._reader.charsets,
            self._history,
            self._catalog,
            lambda: self._wanted,
        )

    def reader(self) -> str | None:
        with self._binlog() as binlog:
            ((holder,),) = binlog.connection.run("SELECT IS_USED_LOCK(%s)", [self._lock])
        return f"its binlog is being read by connection {holder} on the source" if holder else None

    def health(self, captured: Position) -> LogHealth:
        with self._binlog() as binlog:
            return health(binlog, Place.of(captured) if captured.resume else None, self._lock, self._sizes)

    def locate(self, start: str | datetime, tables: Sequence[Table], applied: datetime | None) -> Position:
        with self._binlog() as binlog:
            return locate(self._server, binlog, start).position()

    def drop(self) -> list[str]:
        return []

    def close(self) -> None:
        self._pool.close()
        self._server.interrupt()
