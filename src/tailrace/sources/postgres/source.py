"""PostgreSQL as a source: a slot and a publication per task."""

import hashlib
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from datetime import datetime
from functools import cached_property, partial

import numpy as np

from tailrace.drivers.pool import Pool
from tailrace.drivers.postgres.connection import Connection, Server, quote, sqlstate
from tailrace.drivers.stores import database_store
from tailrace.drivers.timing import round_trip_seconds
from tailrace.model.batch import Batch, Indices, Op
from tailrace.model.connector import Endpoint
from tailrace.model.errors import Gap, Problem, Stale, TableError, TailraceError, Transient, UsageError
from tailrace.model.position import Position
from tailrace.model.schema import Alteration, Table
from tailrace.model.source import Choose, LogHealth, Need, Snapshot, Source, Stream
from tailrace.model.store import Store
from tailrace.model.two_way import MESSAGES
from tailrace.sources.postgres.backlog import BacklogStream
from tailrace.sources.postgres.backlog_steps import is_backlog
from tailrace.sources.postgres.catalog import Catalog
from tailrace.sources.postgres.column_lists import breaks_updates, column_list
from tailrace.sources.postgres.encoding import converted, legacy_encoding
from tailrace.sources.postgres.failover import failover_problems, require_promoted, wait_for_standbys
from tailrace.sources.postgres.fast_forward import fast_forward
from tailrace.sources.postgres.generated import add_generated
from tailrace.sources.postgres.harmless import harmless
from tailrace.sources.postgres.health import health
from tailrace.sources.postgres.locks import LOCK_NOT_AVAILABLE, TIMED_OUT, impatient, lock_table
from tailrace.sources.postgres.new_partitions import drop_trigger, tables_at_risk, trigger_statements
from tailrace.sources.postgres.pgoutput import lsn_of, mark
from tailrace.sources.postgres.publishing import publish_together
from tailrace.sources.postgres.readiness import lacks_identity, publication_options, server_problems, table_problems
from tailrace.sources.postgres.slots import SpareSlot
from tailrace.sources.postgres.snapshot import PostgresSnapshot, is_compared_as_text
from tailrace.sources.postgres.standby import is_standby, log_end, replayed, wait_for_earlier_transactions
from tailrace.sources.postgres.stream import PostgresStream
from tailrace.sources.postgres.timeline import History, primary_timeline
from tailrace.sources.postgres.visibility import Visibility, wait_for_unpublished_writes
from tailrace.sources.postgres.young_partitions import YoungPartitions
from tailrace.sources.shared.stale_rows import in_doubt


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
        self._young_partitions = YoungPartitions(self._connected)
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
    def _legacy_encoding(self) -> str | None:
        with self._connected() as connection:
            return legacy_encoding(connection)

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
        problems = []
        tables = {str(need.table.name): need.table for need in needs}
        for problem in self._unreadiness(needs):
            if not (alter and problem.automatic and problem.table):
                problems.append(problem)
                continue
            lock = partial(lock_table, table=tables[problem.table], mode="ACCESS EXCLUSIVE")
            if failure := self._alter(problem.table, problem.statements, lock):
                problems.append(failure)
        blocked = {problem.table for problem in problems if not problem.warning}
        if None in blocked:
            return problems
        ready = {need.table.id: need.table for need in needs if str(need.table.name) not in blocked}
        with self._connected() as connection:
            if is_standby(connection):
                return problems
            query = """SELECT prrelid::text, prrelid::regclass::text, pg_has_role(pubowner, 'USAGE')
                       FROM pg_publication p LEFT JOIN pg_publication_rel ON prpubid = p.oid WHERE pubname = %s"""
            entries = connection.execute(query, [self._name]).fetchall()
            if not entries:
                connection.execute(f"CREATE PUBLICATION {self._name} WITH ({publication_options(connection)})")
            # Only a superuser gets here with such a table. For others, `check` has refused it.
            if tables_at_risk(connection, self._name, list(ready)):
                connection.execute(" ".join(trigger_statements(self._name)))
        # A DBA's column list would be lost, and the table published whole once its problem is mended.
        listed = {need.table.id for need in needs if column_list(need.table) and not breaks_updates(need.table)}
        for oid, name, ours in entries:
            if oid and ours and oid not in ready and oid not in listed:
                failure = self._alter(name, [f"ALTER PUBLICATION {self._name} DROP TABLE ONLY {name}"])
                problems += [replace(failure, warning=True)] if failure else []
        published = {oid for oid, *_ in entries}
        unpublished = [table for table in ready.values() if table.id not in published]
        with self._connected() as connection:
            left = publish_together(connection, self._name, unpublished)
        for table in left:
            if failure := self._publish(table):
                problems.append(failure)
        return problems

    def _publish(self, table: Table) -> Problem | None:
        def lock(connection: Connection) -> None:
            # Without the lock, a writer that is already open could go on unpublished.
            lock_table(connection, table, "SHARE ROW EXCLUSIVE")
            if lacks_identity(connection, [table]):
                raise Stale("it has lost its replica identity since it was checked")

        statement = f"ALTER PUBLICATION {self._name} ADD TABLE ONLY {quote(*table.name)}"
        try:
            return self._alter(str(table.name), [statement], lock)
        except Stale:
            return Problem(f"{table.name} changed as it was being published.", table=str(table.name), waiting=True)

    def _alter(
        self, table: str, statements: Sequence[str], lock: Callable[[Connection], None] | None = None
    ) -> Problem | None:
        try:
            with self._connected() as connection, impatient(connection):
                if lock:
                    lock(connection)
                connection.execute("; ".join(statements))
        except (Transient, TableError) as error:
            if sqlstate(error) in (LOCK_NOT_AVAILABLE, TIMED_OUT, "40P01", "42P01"):
                return Problem(f"Waiting for a lock on {table}{self._holders(table)}.", table=table, waiting=True)
            if isinstance(error, Transient):
                raise
            return Problem(f"Cannot prepare {table}. {error.message}", "Its owner can run:", tuple(statements), table)
        return None

    def _holders(self, name: str | None) -> str:
        oids = [oid for t in self._catalog.known.values() if str(t.name) == name for oid in (t.id, *t.parts)]
        with self._connected() as connection:
            query = (
                "SELECT string_agg(DISTINCT pid::text, ', ') FROM pg_locks WHERE granted AND relation = ANY (%s::oid[])"
            )
            pids = connection.execute(query, [oids]).fetchall()[0][0]
        return f", held by an open transaction on the source (process {pids})" if pids else ""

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
        with self._connected() as connection:
            if is_standby(connection):
                # A standby's stream gives only what has been replayed, and so is visible.
                wait_for_earlier_transactions(connection, self._name, lambda: wanted() and not closed.is_set())
            else:
                wait_for_unpublished_writes(connection, self._name, lambda: wanted() and not closed.is_set())
                self._visibility.wait(connection, lambda: wanted() and not closed.is_set())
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

    def _slot(self) -> tuple[int, bool, int | None, int] | None:
        """How far it is released, whether it is lost, who reads it, and where the server's log ends."""
        query = f"""SELECT (confirmed_flush_lsn - '0/0')::bigint, restart_lsn IS NULL OR wal_status = 'lost',
                           active_pid, {log_end("pg_current_wal_insert_lsn()")}
                    FROM pg_replication_slots WHERE slot_name = %s AND NOT temporary"""
        name = self._name
        with self._connected() as connection:
            require_promoted(connection, name)
            return connection.execute(query, [name]).fetchone()

    @property
    def keeps_position(self) -> bool:
        return True

    def kept_position(self) -> Position | None:
        slot = self._slot()
        if slot is None:
            return None
        released, lost, _, _ = slot
        if lost:
            raise Gap(f"There is a gap in the source's log: slot {self._name} was invalidated.")
        return Position(mark(released))

    def reader(self) -> str | None:
        slot = self._slot()
        return f"slot {self._name} is in use by process {slot[2]} on the source" if slot and slot[2] else None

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
        stream, name = self._open(after), self._name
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
        self._require_log(after)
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
            self._require_log(after)
            self._lasting(stream.position)
        except BaseException:
            stream.close()
            raise
        return stream

    def _require_log(self, after: Position) -> None:
        slot, gap = self._slot(), f"There is a gap in the source's log after position {after}"
        if slot is None:
            cause = ", or had not been copied to the standby that took over" if self.has_failed_over(after) else ""
            raise Gap(f"{gap}: slot {self._name} no longer exists{cause}.")
        released, lost, _, end = slot
        if lost:
            raise Gap(f"{gap}: slot {self._name} was invalidated, probably by max_slot_wal_keep_size.")
        if released > lsn_of(after.mark):
            raise Gap(f"{gap}: slot {self._name} starts at {mark(released)}. It was made again, or read by another.")
        if end < lsn_of(after.mark):
            with self._connected() as connection:
                if is_standby(connection):
                    raise Transient(f"The source is a standby that has yet to replay its log up to position {after}.")
            raise Gap(
                f"{gap}: the log ends at {mark(end)}, so the server was restored or failed over to an earlier state."
            )

    def _finish(self, batch: Batch, first_xid: int, xids: Indices) -> Batch:
        self._visibility.note_delivered(xids)
        table = self._catalog.known.get(batch.table)
        if table and not batch.parts <= table.parts:
            self._read_tables({table.name}.intersection)
            table = self._catalog.known.get(batch.table)
        if encoding := self._legacy_encoding:
            with self._connected() as connection:
                batch = converted(connection, encoding, batch, table.key if table else ())
        if not table:
            return batch
        batch = self._catalog.with_amounts(self._with_generated(batch, xids, table))
        if not batch.doubts:
            batch = in_doubt(batch, table.key, {})
        return self._young_partitions.checked(batch, first_xid, table) if table.parts else batch

    def _with_generated(self, batch: Batch, xids: Indices, table: Table) -> Batch:
        if not table.fingerprint["computed"] or table.signature != batch.signature:
            return batch
        try:
            with self._connected() as connection:
                return add_generated(connection, table, batch, xids)
        except TableError:
            return replace(batch, ops=np.full(len(batch), Op.STALE, np.uint8), doubts=())

    def locate(self, start: str | datetime, tables: Sequence[Table], applied: datetime | None) -> Position:
        slot = self._slot()
        fix = "PostgreSQL keeps a log only for a task that has run before. Use `--from now`, or run without --from."
        if slot is None or slot[1]:
            raise TailraceError(f"The source has no slot {self._name}, so its log cannot be read from {start}.", fix)
        for table in tables:
            if not table.fingerprint["publication"]:
                raise TailraceError(f"The source's log holds no changes of {table.name} yet.", fix)
        oldest = Position(mark(slot[0]))
        if isinstance(start, datetime):
            return self._first_since(start, oldest, complete=applied is not None and applied < start)
        if not re.fullmatch(r"[0-9A-Fa-f]{1,8}/[0-9A-Fa-f]{1,8}", start):
            raise UsageError(f"{start} is neither a position nor a time.", "Write 0/16B3748 or 2030-01-31T12:00:00Z.")
        if not slot[0] <= lsn_of(start) <= slot[3]:
            raise TailraceError(f"The source's log for this task runs from {oldest} to {mark(slot[3])}.", fix)
        return Position(mark(lsn_of(start)))

    def _first_since(self, start: datetime, oldest: Position, complete: bool) -> Position:
        """`complete` says that no transaction from `start` on has been released."""
        head, micros = self.head(), round(start.timestamp() * 1e6)
        with closing(self.changes(oldest)) as stream:
            found, reached = None, oldest
            while found is None and reached < head:
                chunk = stream.read(0.05)
                stream.release(None)
                reached = chunk.position or reached
                complete |= any((batch.times < micros).any() for batch in chunk.batches)
                marks = [
                    b.marks[int(np.argmax(late))].as_py() for b in chunk.batches if (late := b.times >= micros).any()
                ]
                found = min(marks, default=None)
        if not complete:
            fix = f"Give a later time, or the position {oldest}."
            raise TailraceError(f"The source's log for this task may not reach back to {start.isoformat()}.", fix)
        return Position(mark(lsn_of(found) - 1)) if found else head

    def _drop_slot(self) -> bool:
        if reader := self.lasting_reader():
            raise TailraceError(f"The task is running elsewhere: {reader}.", "Stop it first.")
        with self._connected() as connection:
            query = "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE slot_name = %s"
            return connection.execute(query, [self._name]).rowcount > 0

    def drop(self) -> list[str]:
        dropped = [f"slot {self._name}"] if self._drop_slot() else []
        with self._connected() as connection:
            query = "SELECT pg_has_role(pubowner, 'USAGE') FROM pg_publication WHERE pubname = %s"
            for (ours,) in connection.execute(query, [self._name]).fetchall():
                if not ours:
                    # The event trigger has to stay for as long as the tables are published.
                    statements = f"DROP PUBLICATION {self._name}; DROP SCHEMA IF EXISTS {self._name} CASCADE;"
                    return [*dropped, f"not the publication, whose owner can run: {statements}"]
                connection.execute(f"DROP PUBLICATION {self._name}")
                dropped.append(f"publication {self._name}")
            return [*dropped, *drop_trigger(connection, self._name)]

    def close(self) -> None:
        # This ends the waits that are under way. Later calls may use the source again.
        self._closed.set()
        self._closed = threading.Event()
        self._server.interrupt()
        self._pool.close()
