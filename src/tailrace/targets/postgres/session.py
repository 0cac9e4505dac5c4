"""One connection to a PostgreSQL target."""

import hashlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

import psycopg
import pyarrow as pa
from psycopg.pq import PipelineStatus, TransactionStatus
from psycopg.pq.abc import PGresult

from tailrace.drivers.postgres.arrays import ArrayParameter, array_parameters, texts
from tailrace.drivers.postgres.connection import Connection, Server, literal, quote
from tailrace.drivers.postgres.copy import copy_in, copy_in_packed
from tailrace.drivers.postgres.pipeline import Statement, run_together, tuples
from tailrace.model.batch import Packed, Rows
from tailrace.model.destination import Destination
from tailrace.model.errors import Problem, TableError, TailraceError, Transient
from tailrace.model.schema import Column, TableName, Type
from tailrace.targets.postgres import geometry, privileges
from tailrace.targets.postgres.catalog import PostgresCatalog
from tailrace.targets.postgres.compression import END_LZ4, start_lz4
from tailrace.targets.postgres.local_types import local_type
from tailrace.targets.postgres.looks import PREPARE_LOOKS, Look, looks_query
from tailrace.targets.postgres.staging import staged
from tailrace.targets.postgres.types import definitions, has_schema, provide_schema, provide_type
from tailrace.targets.postgres.unfit import money_problems, unfit
from tailrace.targets.relational.checks import refuse
from tailrace.targets.sql.dialect import Outputs, Stored, StoredColumn, require_written
from tailrace.targets.sql.lock_holder import lock_problem
from tailrace.targets.sql.pending import Pending, Value
from tailrace.targets.sql.queueing import QueueingSession, Tuples
from tailrace.targets.sql.stage import Stage
from tailrace.targets.sql.value_index import value_indexes

_COPY_BYTES = 256 << 10
"""A COPY takes round trips of its own, which fewer bytes than this do not repay."""
_MANY_SEARCHES = 100
_PREPARING = ("DEALLOCATE ALL", PREPARE_LOOKS)
"""A pooler, or the user's SQL, may have left the statement or removed it."""


def lock_number(name: str) -> int:
    return int.from_bytes(hashlib.sha256(f"tailrace {name}".encode()).digest()[:7])


def begin_statements(writer_lock: int) -> tuple[str, ...]:
    """Nothing waits for this lock. It marks the transactions that a new owner has to end."""
    return "BEGIN", "SET CONSTRAINTS ALL DEFERRED", f"SELECT pg_advisory_xact_lock_shared({writer_lock})"


class PostgresSession(QueueingSession[Statement, PGresult]):
    def __init__(self, server: Server, catalog: PostgresCatalog, writer_lock: int) -> None:
        super().__init__()
        self._server = server
        self._catalog = catalog
        self._writer_lock = writer_lock
        self._connection = server.connect()
        self._local: dict[str, str] = {}
        """The settings that this transaction has changed."""
        self._steering: dict[TableName | None, dict[str, str]] = {}
        """The planner's settings that each destination's statements need, since those of several are mixed."""
        self._expected: dict[TableName, Stored] = {}
        self._looks: dict[TableName, Look] = {}
        self._altered: set[TableName] = set()
        """These tables no longer have the columns that they were described with."""
        self._intercepted: set[TableName] = set()
        """See `Look.intercepts`."""
        self._ran_user_sql = False
        try:
            # The source's log is released on our commits, so they must be on disk.
            durable = """SELECT set_config('synchronous_commit', 'on', false)
                         WHERE current_setting('synchronous_commit') = 'off'"""
            own = "SELECT name, current_setting(name) FROM pg_settings WHERE source = 'session'"
            self._settings = self.query(*_PREPARING, durable, own)
        except BaseException:
            self.close()
            raise

    @property
    def connection(self) -> Connection:
        """It has run all that was queued."""
        self.flush()
        return self._connection

    def alive(self) -> bool:
        return self._connection.alive()

    def close(self) -> None:
        self._connection.close()

    def reset(self) -> bool:
        status = self._connection.info.transaction_status
        self._queued.clear()
        self._forget_transaction()
        if status in (TransactionStatus.ACTIVE, TransactionStatus.UNKNOWN):
            return False
        if self._connection.pgconn.pipeline_status != PipelineStatus.OFF:
            return False
        try:
            if status != TransactionStatus.IDLE:
                self.query("ROLLBACK")
            self._restore_settings()
        except TailraceError:
            return False
        return True

    def _forget_transaction(self) -> None:
        self._local.clear()
        self._steering.clear()
        self._expected.clear()
        self._looks.clear()
        self._altered.clear()
        self._intercepted.clear()

    def _restore_settings(self) -> None:
        """The user's SQL may have changed any setting."""
        if self._ran_user_sql:
            restored = ", ".join(f"set_config({literal(n)}, {literal(v)}, false)" for n, v in self._settings)
            self.query("RESET ROLE", "RESET ALL", f"SELECT {restored}", *_PREPARING)
            self._ran_user_sql = False
            self._local = {}

    def _set(self, **wanted: str) -> None:
        """Changes settings until the commit. DEFAULT is what the role and the database say."""
        for name, value in wanted.items():
            if self._local.get(name, "DEFAULT") != value:
                self._queue(Statement(f"SET LOCAL {name} TO {value}"), _count)
                self._local[name] = value

    def _exchange(self, statements: Sequence[Statement], replies: list[PGresult]) -> None:
        with self._server.errors():
            run_together(self._connection, statements, replies)
        if self._connection.info.transaction_status == TransactionStatus.IDLE:
            self._forget_transaction()

    def _queue_steered(self, statement: Statement, read: Callable[[PGresult], Value]) -> Pending[Value]:
        self._set(**self._steering.get(self.working_for, {}))
        return self._queue(statement, read)

    def _queue_text(self, statement: str, read: Callable[[Tuples], Value]) -> Pending[Value]:
        return self._queue_steered(Statement(statement), lambda result: read(tuples(self._connection, result)))

    def run(self, statement: str, stage: Stage | None = None) -> int:
        return self.send_run(statement, stage).result()

    def send_run(self, statement: str, stage: Stage | None = None) -> Pending[int]:
        parameters = _parameters(stage.columns, stage.arrays) if stage else []
        return self._queue_steered(Statement(statement, parameters), _count)

    def read(self, query: str, outputs: Outputs, stage: Stage | None = None) -> Rows:
        return self.send_read(query, outputs, stage).result()

    def send_read(self, query: str, outputs: Outputs, stage: Stage | None = None) -> Pending[Rows]:
        parameters = _parameters(stage.columns, stage.arrays) if stage else []
        return self._queue_steered(Statement(query, parameters), lambda result: texts(result, list(outputs)))

    def send_append(self, table: Stored, columns: Sequence[StoredColumn], arrays: Sequence[pa.Array]) -> Pending[None]:
        # COPY reads a value by the column's present type, where an INSERT might round it from the one that we know.
        needs_copy = table.name in self._altered
        # COPY passes over rules, and only an INSERT has its rows counted.
        needs_insert = table.name in self._intercepted
        if needs_copy and needs_insert:
            raise Transient(f"The columns of {table.name} have just been changed on the target.")
        is_large = sum(array.nbytes for array in arrays) >= _COPY_BYTES
        if needs_copy or (is_large and not needs_insert):
            return super().send_append(table, columns, arrays)
        names = ", ".join(quote(column.name) for column in columns)
        insert = f"INSERT INTO {quote(*table.name)} ({names}) OVERRIDING SYSTEM VALUE SELECT * FROM {staged(columns)} s"
        statement = Statement(insert, _parameters(columns, arrays))
        return self._queue_steered(statement, lambda result: require_written(table, _count(result), len(arrays[0])))

    def may_skip_rows(self, table: Stored) -> bool:
        return table.name in self._intercepted

    def append(self, table: Stored, columns: Sequence[StoredColumn], arrays: Sequence[pa.Array]) -> None:
        cells = {column.name: geometry.sendable(array, column) for column, array in zip(columns, arrays, strict=True)}
        lz4 = start_lz4(table.name, cells)
        if lz4:
            self._queue(Statement(lz4), _count)
        with self._server.errors():
            copy_in(self.connection, quote(*table.name), Rows(len(arrays[0]), cells))
        if lz4:
            self._queue(Statement(END_LZ4), _count)

    def append_packed(self, table: Stored, rows: Packed) -> None:
        with self._server.errors():
            copy_in_packed(self.connection, quote(*table.name), list(table.columns), [rows.data])

    def unfit(self, values: pa.Array, source: Type, column: StoredColumn, thorough: bool) -> dict[int, str]:
        return unfit(self, self._server, self._connection, values, source, column, thorough)

    def unmatchable(self, values: pa.Array, source: Type, column: StoredColumn) -> Collection[int]:
        # A value is tried even in a column of the source's own type, which may since have been widened there.
        return self.unfit(values, replace(source, native=None), column, thorough=True)

    def describe(self, names: Sequence[TableName]) -> list[Stored]:
        self._restore_settings()
        with self._server.errors():
            return self._catalog.describe(self.connection, names)

    def glance_at(self, names: Sequence[TableName]) -> dict[TableName, Stored]:
        found = {stored.name: stored for stored in self.describe(names)}
        return {name: found[name] for name in names if name in found}

    def tables_named(self, prefix: str) -> list[TableName]:
        query = "SELECT nspname, relname FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace WHERE relkind = 'r'"
        return [TableName(*row) for row in self.query(f"{query} AND starts_with(relname, {literal(prefix)})")]

    def provide(self, schema: str, columns: Sequence[Column]) -> None:
        with self._server.errors():
            types = [local_type(self.connection, column.type) for column in columns]
            needed = dict.fromkeys(definition for type_ in types for definition in definitions(type_))
            if needed or not has_schema(self.connection, schema):
                self.query(*begin_statements(self._writer_lock))
                self.lock("schemas and types")
                provide_schema(self.connection, schema)
                for definition in needed:
                    provide_type(self.connection, definition)
                self.query("COMMIT")

    def may_create(self, schema: str) -> bool:
        return bool(self.query(f"SELECT has_schema_privilege({literal(schema)}, 'CREATE')")[0][0])

    def problems(self, tables: Sequence[tuple[Destination, Stored | None]], control: Stored | None) -> list[Problem]:
        with self._server.errors():
            status = TableName("tailrace", "tailrace_status")
            found = privileges.problems(self.connection, tables, status, control is not None)
            return found + money_problems(self.connection, [table for table, _ in tables])

    def execute(self, statement: str, values: Sequence[object]) -> None:
        if not self._ran_user_sql:
            ours = {*self._local, "search_path", "row_security", "random_page_cost", "work_mem", "lock_timeout", "jit"}
            self._ran_user_sql = True
            self._steering.clear()
            self.query(*(f"SET LOCAL {name} TO DEFAULT" for name in ours))
        with self._server.errors():
            psycopg.RawCursor(self.connection).execute(statement, values or None)

    def expect(self, table: Stored) -> None:
        self._restore_settings()
        # The write would take this lock anyway. Taken first, it lets no trigger appear between the look and the write.
        self._queue(Statement(f"LOCK TABLE {table.relation} IN ROW EXCLUSIVE MODE"), _count)
        self._expected[table.name] = table

    def _look(self, table: Stored) -> Look:
        """Looks at all the expected tables, so that the others need not ask."""
        if table.name not in self._looks:
            if table.name not in self._expected:
                self.expect(table)
            expected = self._expected
            self._expected = {}
            found = self.send_query(looks_query(list(expected.values()))).result()
            self._looks |= {name: Look(*row) for name, row in zip(expected, found, strict=True)}
        return self._looks.pop(table.name)

    def prepare(self, table: Stored, searches: int, indexed: bool) -> None:
        look = self._look(table)
        if look.instead_rule:
            message = f"The rule {look.instead_rule} of {table.name} on the target would act instead of our writes."
            enable = f"ALTER TABLE {quote(*table.name)} ENABLE RULE {quote(look.instead_rule)};"
            raise TableError(message, f"Drop it, or have it act only on other programs' writes: {enable}")
        if look.intercepts:
            self._intercepted.add(table.name)
        if not look.agrees_with(table):
            self._altered.add(table.name)
        # Triggers are silenced only where there are some, since doing so also turns off checks of deferrable keys.
        if look.fires and self._local.get("session_replication_role") != "replica":
            with self._server.errors():
                refusals = privileges.silencing_problems(self.connection, [table.name])
            refuse(refusals)
            self._set(session_replication_role="replica")
        if searches:
            self._steering[self.working_for] = _steering(table, searches, indexed, look.misleads)

    def lock(self, name: str) -> None:
        # Whoever queues behind DDL that waits for a reader is held up as long. An autovacuum yields after 1 s.
        self.query("SET LOCAL lock_timeout = '2s'", f"SELECT pg_advisory_xact_lock({lock_number(name)})")

    @property
    def _writers(self) -> str:
        """Returns a query for the process ids of the task's open transactions."""
        high, low = divmod(self._writer_lock, 1 << 32)
        return f"""SELECT pid FROM pg_locks
                   WHERE locktype = 'advisory' AND (classid, objid, objsubid) = ({high}, {low}, 1)
                   AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"""

    def evict(self) -> None:
        self.query(f"""
            SELECT pg_terminate_backend(pid) FROM pg_stat_activity
            WHERE pid IN ({self._writers}) AND pid <> pg_backend_pid() AND pg_has_role(usesysid, 'USAGE')""")

    def waits_for_network(self) -> bool:
        query = f"SELECT 1 FROM pg_stat_activity WHERE pid IN ({self._writers}) AND wait_event = 'ClientRead'"
        return bool(self.query(query))

    def obstacle(self) -> Problem | None:
        for pid, user, program, state, query, seconds in self.query(f"""
            SELECT holder.pid, holder.usename, holder.application_name, holder.state, holder.query,
                   extract(epoch FROM now() - holder.xact_start)
            FROM ({self._writers}) ours, unnest(pg_blocking_pids(ours.pid)) blocker (pid)
            LEFT JOIN pg_stat_activity holder ON holder.pid = blocker.pid ORDER BY holder.xact_start LIMIT 1"""):
            if pid is None:
                fix = "Commit or roll back the one that `SELECT * FROM pg_prepared_xacts` shows."
                return Problem("Writes wait for a lock that a prepared transaction holds on the target.", fix)
            holder = f"process {pid} of user {user}" + (f" ({program})" if program else "")
            return lock_problem(holder, state, seconds, query, f"SELECT pg_terminate_backend({pid});")
        return None


def _steering(table: Stored, searches: int, indexed: bool, is_misleading: bool) -> dict[str, str]:
    """Returns the planner's settings for a write that looks for so many rows."""
    if not indexed and value_indexes(table):
        # The index is probed with an array, which a scan would search from its start for every row.
        return {"enable_nestloop": "off", "enable_seqscan": "off", "enable_mergejoin": "DEFAULT"}
    are_many = searches >= _MANY_SEARCHES
    # A nested loop is quadratic with no index to probe, or if a large table is thought to be empty.
    hashed = (are_many and is_misleading) if indexed else (are_many or not table.indexes)
    # Left to itself, the planner hashes a whole table for a batch that touches a twentieth of it.
    scans = "off" if are_many and indexed and not hashed else "DEFAULT"
    return {"enable_nestloop": "off" if hashed else "DEFAULT", "enable_seqscan": scans, "enable_mergejoin": scans}


def _count(result: PGresult) -> int:
    return result.command_tuples or 0


def _parameters(columns: Sequence[StoredColumn], arrays: Sequence[pa.Array]) -> list[ArrayParameter]:
    sendable = [geometry.sendable(array, column) for column, array in zip(columns, arrays, strict=True)]
    return array_parameters(sendable, [column.base for column in columns])
