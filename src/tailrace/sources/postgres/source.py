"""PostgreSQL as a source: a slot and a publication per task."""

import hashlib
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from datetime import datetime
from functools import cached_property

from tailrace.drivers.pool import Pool
from tailrace.drivers.postgres.connection import Connection, Server
from tailrace.drivers.stores import database_store
from tailrace.drivers.timing import round_trip_seconds
from tailrace.model.connector import Endpoint
from tailrace.model.errors import Problem, TailraceError
from tailrace.model.position import Position
from tailrace.model.schema import Alteration, Table
from tailrace.model.source import Choose, LogHealth, Need, Snapshot, Source, Stream
from tailrace.model.store import Store
from tailrace.model.two_way import MESSAGES
from tailrace.sources.postgres.backlog import BacklogStream
from tailrace.sources.postgres.backlog_steps import is_backlog
from tailrace.sources.postgres.catalog import Catalog
from tailrace.sources.postgres.failover import failover_problems, require_promoted, wait_for_standbys
from tailrace.sources.postgres.fast_forward import fast_forward
from tailrace.sources.postgres.finishing import Finisher
from tailrace.sources.postgres.harmless import harmless
from tailrace.sources.postgres.health import health
from tailrace.sources.postgres.locate import locate
from tailrace.sources.postgres.pgoutput import lsn_of, mark
from tailrace.sources.postgres.publication import Publication
from tailrace.sources.postgres.readiness import server_problems, table_problems
from tailrace.sources.postgres.slots import SpareSlot
from tailrace.sources.postgres.snapshot import PostgresSnapshot, is_compared_as_text
from tailrace.sources.postgres.standby import is_standby, replayed, wait_for_earlier_transactions
from tailrace.sources.postgres.stream import PostgresStream
from tailrace.sources.postgres.task_slot import TaskSlot
from tailrace.sources.postgres.timeline import History, primary_timeline
from tailrace.sources.postgres.visibility import Visibility, wait_for_unpublished_writes


class PostgresSource(Source):
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._task = endpoint.task
        self._server = Server(endpoint.url, "source", search_path="", synchronous_commit="local")
        self._pool = Pool(self._server.connect)
        self._readers = Pool(self._server.connect)
        """Snapshots share these, so that a load does not sign in again whenever it takes another."""
        self._catalog = Catalog()
        self._spare_slot = SpareSlot(self._server)
        self._visibility = Visibility(self._server)
        self._history = History(self._server)
        self._finish = Finisher(self._connected, self._catalog, self._read_tables, self._visibility).finish
        self._closed = threading.Event()
        self._backlog_bytes: int = endpoint.options.read_backlog_over
        self._backlog: BacklogStream | None = None
        self._sender: tuple[int, datetime] | None = None
        """The process that served our last stream, and when it started."""

    @contextmanager
    def _connected(self) -> Iterator[Connection]:
        with self._pool.lend() as connection, self._server.errors():
            yield connection

    @cached_property
    def _name(self) -> str:
        """Of the slot and the publication. Slots share one namespace across databases."""
        with self._connected() as connection:
            digest = hashlib.sha256(f"{self._task}\0{connection.info.dbname}".encode()).hexdigest()
        return f"tailrace_{re.sub('[^a-z0-9]', '_', self._task.lower())[:40]}_{digest[:8]}"

    @cached_property
    def _slot(self) -> TaskSlot:
        return TaskSlot(self._connected, self._name, self.has_failed_over)

    @cached_property
    def _publication(self) -> Publication:
        return Publication(self._connected, self._name, self._catalog)

    def store(self) -> Store:
        return database_store(self._endpoint, self._rows)

    def _rows(self, query: str) -> list[tuple[object, ...]]:
        with self._connected() as connection:
            return connection.execute(query).fetchall()

    def identity(self) -> str:
        with self._connected() as connection:
            query = "SELECT system_identifier, current_database() FROM pg_control_system()"
            return "postgresql:{}/{}".format(*connection.execute(query).fetchall()[0])

    def tables(self) -> list[Table]:
        return self.chosen_tables(list)

    def chosen_tables(self, choose: Choose) -> list[Table]:
        return [table for table in self._read_tables(choose) if table.name != MESSAGES.name]

    def messages(self) -> Table | None:
        return next(iter(self._read_tables(lambda names: {MESSAGES.name}.intersection(names))), None)

    def _read_tables(self, choose: Choose) -> list[Table]:
        name = self._name
        with self._connected() as connection:
            return self._catalog.read(connection, name, choose)

    def harmless(self, old: Table, new: Table) -> Alteration | None:
        return harmless(old, new)

    def check(self, needs: Sequence[Need]) -> list[Problem]:
        problems = self._unreadiness(needs)
        with self._connected() as connection:
            return [*problems, *failover_problems(connection, self._server, self._name)]

    def _unreadiness(self, needs: Sequence[Need]) -> list[Problem]:
        with self._connected() as connection:
            require_promoted(connection, self._name)
            return [*server_problems(connection, self._name), *table_problems(connection, self._name, needs)]

    def prepare(self, needs: Sequence[Need], alter: bool) -> list[Problem]:
        problems = self._unreadiness(needs)
        if alter:
            problems = self._publication.set_identities(needs, problems)
        blocked = {problem.table for problem in problems if not problem.warning}
        if None in blocked:
            return problems
        ready = {need.table.id: need.table for need in needs if str(need.table.name) not in blocked}
        return [*problems, *self._publication.update(needs, ready)]

    def start_afresh(self) -> None:
        self._drop_slot()
        closed = self._closed
        # Copied from a temporary slot, so that being killed while it waits leaves nothing behind.
        with self._spare_slot.made(lambda: not closed.is_set()) as slot, self._connected() as connection:
            connection.execute("SELECT pg_copy_logical_replication_slot(%s, %s, false)", [slot.name, self._name])

    def head(self) -> Position:
        with self._connected() as connection:
            if timeline := primary_timeline(connection):
                # A commit of our own flushes the log, so that the stream is sure to get this far.
                query = "SELECT (pg_logical_emit_message(true, 'tailrace', '') - '0/0')::bigint"
                lsn = connection.execute(query).fetchall()[0][0]
            else:
                lsn = replayed(connection)
                timeline = self._history.timeline()
        return self._lasting(Position(mark(lsn), timeline))

    def _lasting(self, position: Position) -> Position:
        """Every position passes through here before the engine gets it, but for the stream's own."""
        closed = self._closed
        with self._connected() as connection:
            wait_for_standbys(connection, position, lambda: not closed.is_set())
        return self._history.note(position)

    def require_history(self, position: Position) -> None:
        self._history.require(position)

    def has_failed_over(self, since: Position) -> bool:
        return since.resume not in ("", self._history.timeline())

    def snapshot(self) -> Snapshot:
        return self.snapshot_while(lambda: True)

    def snapshot_while(self, wanted: Callable[[], bool]) -> Snapshot:
        closed = self._closed
        with ExitStack() as on_failure:
            with self._spare_slot.made(lambda: wanted() and not closed.is_set()) as slot:
                snapshot = PostgresSnapshot(self._server, self._readers, slot, closed)
                on_failure.callback(snapshot.close)
            self._lasting(snapshot.position)
            on_failure.pop_all()
        return snapshot

    def reading(self, after: Position, wanted: Callable[[], bool]) -> Snapshot:
        closed = self._closed

        def goes_on() -> bool:
            return wanted() and not closed.is_set()

        with self._connected() as connection:
            if is_standby(connection):
                # A standby's stream gives only what has been replayed, and so is visible.
                wait_for_earlier_transactions(connection, self._name, goes_on)
            else:
                wait_for_unpublished_writes(connection, self._name, goes_on)
                self._visibility.wait(connection, goes_on)
        snapshot = PostgresSnapshot(self._server, self._readers, None, closed)
        try:
            # Whatever the snapshot sees was logged before this.
            snapshot.position = self.head()
        except BaseException:
            snapshot.close()
            raise
        return snapshot

    def loads_in_spans(self, table: Table) -> bool:
        return not any(is_compared_as_text(column.type) for column in table.columns if column.name in table.key)

    def glance(self) -> Snapshot:
        return PostgresSnapshot(self._server, self._readers, None, self._closed)

    @property
    def keeps_position(self) -> bool:
        return True

    def kept_position(self) -> Position | None:
        return self._slot.kept_position()

    def reader(self) -> str | None:
        return self._slot.reader()

    def health(self, captured: Position) -> LogHealth:
        name = self._name
        with self._connected() as connection:
            found = health(connection, name, lsn_of(captured.mark))
        if self._backlog and self._backlog.reading:
            return replace(found, sender_waits=False, facts=found.facts | {"reading": "the backlog, by SQL"})
        return found

    def round_trip(self) -> float:
        with self._connected() as connection:
            return round_trip_seconds(lambda: connection.execute("SELECT"))

    def changes(self, after: Position) -> Stream:
        self._end_last_sender()
        name = self._name
        stream = self._open(after)
        try:
            with self._connected() as connection:
                if is_standby(connection) or not is_backlog(connection, name, after, self._backlog_bytes):
                    return stream
            step = self._backlog_bytes // 2
            self._backlog = BacklogStream(self._server, name, stream, self._reopen, self._finish, step)
        except BaseException:
            stream.close()
            raise
        return self._backlog

    def _end_last_sender(self) -> None:
        """One that we left over a silent link does not know it, and keeps the slot for `wal_sender_timeout`."""
        if self._sender:
            query = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE pid = %s AND backend_start = %s"
            with self._connected() as connection:
                ended = connection.execute(query, self._sender).fetchone()
            if ended:
                self.lasting_reader()

    def _reopen(self, after: Position) -> PostgresStream:
        self.lasting_reader()
        return self._open(after)

    def _open(self, after: Position) -> PostgresStream:
        self._slot.require_log(after)
        name = self._name
        with self._connected() as connection:
            if not is_standby(connection):
                fast_forward(connection, name, self._backlog_bytes // 2)
        stream = PostgresStream(self._server, name, after, self._finish)
        try:
            with self._connected() as connection:
                query = "SELECT pid, backend_start FROM pg_stat_activity WHERE pid = %s"
                self._sender = connection.execute(query, [stream.sender]).fetchone()
            # The server would skip ahead in silence if another reader had moved the slot meanwhile.
            self._slot.require_log(after)
            self._lasting(stream.position)
        except BaseException:
            stream.close()
            raise
        return stream

    def locate(self, start: str | datetime, tables: Sequence[Table], applied: datetime | None) -> Position:
        return locate(self, self._slot, start, tables, applied)

    def _drop_slot(self) -> bool:
        if reader := self.lasting_reader():
            raise TailraceError(f"The task is running elsewhere: {reader}.", "Stop it first.")
        return self._slot.drop()

    def drop(self) -> list[str]:
        dropped = [f"slot {self._name}"] if self._drop_slot() else []
        return [*dropped, *self._publication.drop()]

    def close(self) -> None:
        # This ends the waits that are under way. Later calls may use the source again.
        self._closed.set()
        self._closed = threading.Event()
        self._server.interrupt()
        self._pool.close()
