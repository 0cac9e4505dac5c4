"""One connection to a MySQL or MariaDB target."""

import hashlib
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pymysql.constants import CLIENT, SERVER_STATUS

from tailrace.drivers.mysql.connection import Server, error_code, literal, quote
from tailrace.drivers.mysql.rows import RowReader, selection
from tailrace.model.batch import Rows
from tailrace.model.destination import Destination
from tailrace.model.errors import BadRow, Problem, TableError, TailraceError, Transient
from tailrace.model.row_values import without_values
from tailrace.model.schema import Column, Kind, TableName, Type
from tailrace.targets.mysql import bulk, documents, inserts
from tailrace.targets.mysql.catalog import MySQLCatalog
from tailrace.targets.mysql.exchange import Reply, Statement, run_together
from tailrace.targets.mysql.readiness import TRIGGERS_FIX, Readiness, triggers_message
from tailrace.targets.mysql.types import Types, is_native, plain
from tailrace.targets.sql.dialect import Outputs, Stored, StoredColumn
from tailrace.targets.sql.fitting import REPEATED_KEY, repeats_keys
from tailrace.targets.sql.pending import Pending, Value, known
from tailrace.targets.sql.queueing import QueueingSession, Tuples
from tailrace.targets.sql.stage import Stage
from tailrace.targets.sql.value_limits import misfits, reasons, refused

STAGE = "tailrace_stage"
PARAMETER = "\0"
_SMALLEST_PACKET = 1024
_QUEUED_BYTES = 64 << 10
"""More rows than this go by the bulk path, whose round trips they repay."""
SETTINGS = {
    # This mode is strict, yet takes the zero and invalid dates that a MySQL source can hold.
    "sql_mode": "'STRICT_ALL_TABLES,ALLOW_INVALID_DATES,NO_AUTO_VALUE_ON_ZERO,NO_ENGINE_SUBSTITUTION'",
    "foreign_key_checks": "0",
    "unique_checks": "1",
    "sql_notes": "1",
    "time_zone": "'+00:00'",
    "max_sort_length": "3072",
    # Whoever queues behind DDL that waits for a reader is held up as long.
    "lock_wait_timeout": "2",
}
_CHANGED_VALUE = (1264, 1265, 1292, 1300, 1366, 1406)
# These pad, trim, round or reinterpret a value with no warning.
_FICKLE = re.compile(
    r"(char|binary|enum|set|year|time|inet4|inet6)\b|(float|double)\(|.* CHARACTER SET (?!utf|ucs2|latin1|ascii)"
)
_FOREIGN_KEYS = """
SELECT 1 FROM information_schema.key_column_usage WHERE referenced_table_name IS NOT NULL
AND ((table_schema, table_name) = ({0}) OR (referenced_table_schema, referenced_table_name) = ({0})) LIMIT 1"""


def lock_name(*parts: str) -> str:
    """Such locks are the whole server's, and their names hold 64 characters."""
    return f"tailrace {hashlib.sha256(repr(parts).encode()).hexdigest()[:24]} "


def begin_statements(writer_lock: str) -> tuple[str, ...]:
    """Nothing waits for this lock. It marks the connections that a new owner has to end."""
    return "BEGIN", f"DO GET_LOCK(CONCAT('{writer_lock}', CONNECTION_ID()), 0)"


def writers(writer_lock: str) -> str:
    """Returns a query for the connections on which the task has a transaction open."""
    return f"SELECT id FROM information_schema.processlist WHERE IS_USED_LOCK(CONCAT('{writer_lock}', id)) = id"


class MySQLSession(QueueingSession[Statement, Reply]):
    def __init__(self, server: Server, reader: RowReader, writer_lock: str, types: Types | None) -> None:
        super().__init__()
        self._server = server
        self._reader = reader
        self._writer_lock = writer_lock
        self.connection = server.connect(client_flag=CLIENT.FOUND_ROWS | CLIENT.MULTI_STATEMENTS)
        self._expected: list[TableName] = []
        self._has_triggers: dict[TableName, bool] = {}
        self._spoilt = False
        self._packet = _SMALLEST_PACKET
        try:
            engine = self.connection.engine
            if self.connection.version < ((10, 6) if engine == "mariadb" else (8, 0)):
                raise TailraceError("The target is too old.", "Use MySQL 8.0.17 or MariaDB 10.6, or a later one.")
            ((self._packet, ignores_case),) = self.query(
                "SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED",
                # MariaDB's hash joins, which a higher level allows, lose rows that are sought by IS NULL.
                *(["SET SESSION join_cache_level = 2"] if engine == "mariadb" else []),
                "SELECT @@max_allowed_packet, @@lower_case_table_names",
            )
            if types is None:
                collations = self.query("SELECT collation_name FROM information_schema.collations")
                types = Types(engine, self.connection.version, frozenset(name for (name,) in collations))
        except BaseException:
            self.close()
            raise
        self.types = types
        self._catalog = MySQLCatalog(self._ask, types, server.database, bool(ignores_case))
        self._readiness = Readiness(self._ask, self._catalog, types.engine, server.database)

    def alive(self) -> bool:
        return self.connection.alive()

    def reset(self) -> bool:
        self._queued.clear()
        self._expected.clear()
        self._has_triggers.clear()
        if not self._spoilt:
            with suppress(TailraceError):
                is_open = self.connection.server_status & SERVER_STATUS.SERVER_STATUS_IN_TRANS  # type: ignore[attr-defined]
                self.query(*(["ROLLBACK"] if is_open else []), "DO RELEASE_ALL_LOCKS()")
                return True
        return False

    def close(self) -> None:
        self.connection.close()

    def _exchange(self, statements: Sequence[Statement], replies: list[Reply]) -> None:
        with self._server.errors():
            run_together(self.connection, statements, self._packet, replies)

    def _statement(self, text: str, gives_bytes: bool = False) -> Statement:
        encoded = text.encode()
        # The server would hang up, which looks like a fault that passes.
        if (size := len(encoded)) >= self._packet - 1:
            message = f"A statement for the target, such as one that quarantines a large row, takes {size:,} bytes."
            raise TailraceError(message, f"Raise the target's max_allowed_packet from {self._packet:,}.")
        return Statement(encoded, gives_bytes)

    def _queue_text(self, statement: str, read: Callable[[Tuples], Value]) -> Pending[Value]:
        return self._queue(self._statement(statement), lambda reply: read(reply.rows))

    def _ask(self, query: str) -> Tuples:
        return self.send_query(query).result()

    def run(self, statement: str, stage: Stage | None = None) -> int:
        return self.send_run(statement, stage).result()

    def send_run(self, statement: str, stage: Stage | None = None) -> Pending[int]:
        if stage:
            self._stage(stage.columns, stage.arrays)
        return self._queue(self._statement(statement), lambda reply: reply.found)

    def _are_few(self, arrays: Sequence[pa.Array]) -> bool:
        # Quotes and escapes can make a statement several times as long as its values.
        return bool(sum(array.nbytes for array in arrays) < min(_QUEUED_BYTES, self._packet // 16))

    def _send_insert(
        self, relation: str, names: str, columns: Sequence[StoredColumn], arrays: Sequence[pa.Array]
    ) -> Pending[None]:
        if not len(arrays[0]) or not self._are_few(arrays) or any(map(inserts.error_values, arrays, columns)):
            self._insert(relation, names, columns, arrays)
            return known(None)
        constants = [
            inserts.constants(array, column).to_pylist() for array, column in zip(arrays, columns, strict=True)
        ]
        values = ",".join(f"({','.join(row)})" for row in zip(*constants, strict=True))
        inserted = self._queue(self._statement(f"INSERT INTO {relation} {names} VALUES {values}"), lambda reply: reply)
        count = len(arrays[0])

        def judge(listed: Tuples) -> None:
            reply = inserted.result()
            if reply.warnings:
                _judge_warnings(listed, reply.warnings, lenient=False)
            _require_stored(reply.found, count)

        return self._queue_text("SHOW WARNINGS", judge)

    def _insert(self, relation: str, names: str, columns: Sequence[StoredColumn], arrays: Sequence[pa.Array]) -> None:
        self.flush()
        # An ENUM's error value can only be written leniently, with exactly one warning each.
        blanks = sum(map(inserts.error_values, arrays, columns))
        rows = 0
        warnings = 0
        verb = "INSERT IGNORE" if blanks else "INSERT"
        head = f"{verb} INTO {relation} {names} VALUES "
        insert = bulk.insert if self.connection.executes_in_bulk else inserts.insert
        with self._server.errors(), closing(insert(self.connection, head, columns, arrays, self._packet)) as outcomes:
            for outcome in outcomes:
                rows += outcome.rows
                warnings += outcome.warnings
                if outcome.warnings and warnings > blanks:
                    _judge_warnings(self.connection.run("SHOW WARNINGS"), outcome.warnings, lenient=bool(blanks))
        _require_stored(rows, len(arrays[0]))

    def append(self, table: Stored, columns: Sequence[StoredColumn], arrays: Sequence[pa.Array]) -> None:
        self._insert(table.relation, _listed(columns), columns, arrays)

    def send_append(self, table: Stored, columns: Sequence[StoredColumn], arrays: Sequence[pa.Array]) -> Pending[None]:
        return self._send_insert(table.relation, _listed(columns), columns, arrays)

    def _stage(self, columns: Sequence[StoredColumn], arrays: Sequence[pa.Array]) -> None:
        """A temporary table, unlike any other, is made and dropped with no commit."""
        parts = ", ".join(f"c{index} {column.base or column.declared} NULL" for index, column in enumerate(columns))
        engine = "MyISAM" if self.types.engine == "mariadb" else "InnoDB"
        self.send_query(
            f"DROP TEMPORARY TABLE IF EXISTS {STAGE}", f"CREATE TEMPORARY TABLE {STAGE} ({parts}) ENGINE={engine}"
        )
        self._send_insert(STAGE, "", columns, arrays)

    def read(self, query: str, outputs: Outputs, stage: Stage | None = None) -> Rows:
        if stage:
            self._stage(stage.columns, stage.arrays)
        return Rows.concat([*self.scan(query, outputs)] or [Rows(0)])

    def send_read(self, query: str, outputs: Outputs, stage: Stage | None = None) -> Pending[Rows]:
        # The driver's own reading of rows is slow, so it serves only where a small stage suggests a small result.
        if not stage or not self._are_few(stage.arrays):
            return super().send_read(query, outputs, stage)
        self._stage(stage.columns, stage.arrays)
        columns = _selected(outputs)
        statement = self._statement(selection(columns, f"FROM ({query}) q"), gives_bytes=True)
        return self._queue(statement, lambda reply: _named(self._reader.from_bytes(reply.rows, columns), outputs))

    def scan(self, query: str, outputs: Outputs) -> Iterator[Rows]:
        """Until these rows are exhausted, the connection is good for nothing else."""
        self.flush()
        spoilt = self._spoilt
        self._spoilt = True
        for rows in self._reader.select(self.connection, _selected(outputs), f"FROM ({query}) q"):
            yield _named(rows, outputs)
        self._spoilt = spoilt

    def unfit(self, values: pa.Array, source: Type, column: StoredColumn, thorough: bool) -> dict[int, str]:
        native = is_native(source) and plain(str(source)) == column.declared
        if column.declared == "json" and (lossy := documents.rounded(values)).any():
            others = self.unfit(pc.if_else(lossy, pa.scalar(None, pa.string()), values), source, column, thorough)
            reason = "json would round a number in it; make the column longtext on the target"
            return others | dict.fromkeys(np.flatnonzero(lossy).tolist(), reason)
        if column.declared == "json" and (repeating := repeats_keys(values, source)).any():
            others = self.unfit(pc.if_else(repeating, pa.scalar(None, pa.string()), values), source, column, thorough)
            return others | dict.fromkeys(np.flatnonzero(repeating).tolist(), REPEATED_KEY)
        if values.null_count == len(values) or (native and not thorough):
            return {}
        wrong = np.zeros(len(values), np.bool_) if native else misfits(values, column.type)
        fickle = not native and _FICKLE.match(column.declared)
        if fickle or (thorough and column.declared != self.types.name(Type(Kind.TEXT))):
            query = f"SELECT c0 AS v0, c1 AS v1 FROM {STAGE}"
            expected = _itself if fickle else None
            wrong |= refused(self, query, values, wrong, column, expected)
        return reasons(values, wrong, column)

    def describe(self, names: Sequence[TableName]) -> list[Stored]:
        return self._catalog.describe(names, fully=True)

    def glance(self, name: TableName) -> Stored | None:
        return next(iter(self._catalog.describe([name], fully=False)), None)

    def glance_at(self, names: Sequence[TableName]) -> dict[TableName, Stored]:
        return {stored.name: stored for stored in self._catalog.describe(names, fully=False)}

    def tables_named(self, prefix: str) -> list[TableName]:
        pattern = literal(prefix.replace("_", r"\_") + "%")
        return [TableName("", name) for (name,) in self.query(f"SHOW TABLES LIKE {pattern}")]

    def provide(self, schema: str, columns: Sequence[Column]) -> None:
        """Every table goes in the URL's database, and no type needs making."""

    def problems(self, tables: Sequence[tuple[Destination, Stored | None]], control: Stored | None) -> list[Problem]:
        return self._readiness.problems(tables)

    def require_sight_of_triggers(self) -> None:
        if problem := self._readiness.blindness():
            raise TailraceError(problem.message, "\n".join([problem.fix, *problem.statements]))

    def execute(self, statement: str, values: Sequence[object]) -> None:
        self._spoilt = True  # The user's SQL may change any setting.
        self.query("SET SESSION sql_mode = DEFAULT, SESSION foreign_key_checks = 1")
        *parts, last = statement.split(PARAMETER)
        if len(parts) != len(values):
            raise TailraceError("It holds a NUL character.")
        with self.connection.cursor() as cursor:
            bound = "".join(part + cursor.mogrify("%s", [value]) for part, value in zip(parts, values, strict=True))
        self.query(bound + last)
        restored = ", ".join(f"SESSION {name} = {value}" for name, value in SETTINGS.items())
        self.query(f"SET NAMES utf8mb4, {restored}", f"USE {quote(self._server.database)}")
        if not self.connection.server_status & SERVER_STATUS.SERVER_STATUS_IN_TRANS:  # type: ignore[attr-defined]
            raise TailraceError("It committed the cycle's rows without their position: run `tailrace verify TASK`.")

    def expect(self, table: Stored) -> None:
        # This takes the write's metadata lock early, so that no trigger can appear between the look and the write.
        self.send_query(f"SELECT 1 FROM {table.relation} WHERE FALSE FOR UPDATE")
        self._expected.append(table.name)

    def prepare(self, table: Stored, searches: int, indexed: bool) -> None:
        if table.name not in self._has_triggers:
            if table.name not in self._expected:
                self.expect(table)
            noisy = self._catalog.with_triggers(self._expected)
            self._has_triggers |= {name: name in noisy for name in self._expected}
            self._expected = []
        if self._has_triggers.pop(table.name):
            raise TableError(triggers_message(table.name), TRIGGERS_FIX)

    def imitate(self, table: TableName, successor: TableName) -> bool:
        # A copy has no triggers or foreign keys, and other tables' keys would stay with the table that is set aside.
        keys = _FOREIGN_KEYS.format(f"{literal(self._server.database)}, {literal(table.name)}")
        if self.query(keys) or self._catalog.with_triggers([table]):
            return False
        self.query(f"CREATE TABLE {quote(successor.name)} LIKE {quote(table.name)}")
        return True

    def swap(self, table: TableName, successor: TableName, aside: str) -> None:
        name = quote(table.name)
        # The table may have been dropped by hand while the task was stopped.
        away = f"{name} TO {quote(aside)}, " if self.glance(table) else ""
        self.query(f"RENAME TABLE {away}{quote(successor.name)} TO {name}")

    def lock(self, name: str) -> None:
        """The lock is held until the session is given back, because DDL commits."""
        name = lock_name(self._server.database, name.rpartition(".")[2])
        if self.query(f"SELECT GET_LOCK('{name}', 30)") != [(1,)]:
            raise Transient("Another task is changing the same table on the target.")

    def evict(self) -> None:
        for (process,) in self.query(f"{writers(self._writer_lock)} AND id <> CONNECTION_ID()"):
            try:
                self.query(f"KILL {int(process)}")
            except TailraceError as error:
                if error_code(error) not in (1094, 1095):  # It has ended, or is another user's.
                    raise


def _listed(columns: Sequence[StoredColumn]) -> str:
    return f"({', '.join(quote(column.name) for column in columns)})"


def _judge_warnings(listed: Tuples, count: int, lenient: bool) -> None:
    """Even in strict mode, some values are rounded or cut with only a note. The server lists only the first few."""
    faults = [without_values(message) for _, code, message in listed if lenient or code in _CHANGED_VALUE]
    if faults or len(listed) < count:
        raise BadRow(faults[-1] if faults else "the target warned of it, and max_error_count hides why")


def _require_stored(stored: int, sent: int) -> None:
    if stored != sent:
        raise BadRow(f"the target stored {stored:,} of {sent:,} rows")


def _selected(outputs: Outputs) -> list[Column]:
    return [Column(f"v{index}", _as_read(column.type)) for index, column in enumerate(outputs.values())]


def _named(rows: Rows, outputs: Outputs) -> Rows:
    """Gives the rows of `_selected` their own names, and spells their booleans."""
    cells = dict(zip(outputs, rows.cells.values(), strict=True))
    for name, column in outputs.items():
        if column.type.kind is Kind.BOOL:
            with_true = pc.replace_substring_regex(cells[name], "^1$", "t")
            cells[name] = pc.replace_substring_regex(with_true, "^0$", "f")
    return Rows(len(rows), cells)


def _itself(values: pa.Array) -> pa.Array:
    return values


def _as_read(type_: Type) -> Type:
    """The reader knows a time of day as MySQL's TIME, which is an interval."""
    return replace(type_, kind=Kind.INTERVAL) if type_.kind is Kind.TIME else type_
