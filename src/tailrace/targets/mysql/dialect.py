"""MySQL and MariaDB as a SQL target."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from datetime import datetime

import pyarrow as pa

from tailrace.drivers.mysql.connection import Server, literal
from tailrace.drivers.mysql.hashing import MySQLHashing
from tailrace.drivers.mysql.rows import RowReader
from tailrace.drivers.pool import Pool
from tailrace.model.batch import Rows
from tailrace.model.checkpoint import Checkpoint
from tailrace.model.connector import Endpoint, scheme_of
from tailrace.model.destination import Destination
from tailrace.model.errors import BadRow, Problem
from tailrace.model.schema import Column, Kind, TableName, Type
from tailrace.model.search import BEYOND_ASCII
from tailrace.targets.mysql import inserts, types
from tailrace.targets.mysql.grammar import MySQLGrammar, cast
from tailrace.targets.mysql.obstacle import obstacle
from tailrace.targets.mysql.session import (
    PARAMETER,
    SETTINGS,
    STAGE,
    MySQLSession,
    begin_statements,
    lock_name,
    writers,
)
from tailrace.targets.mysql.value_index import LeadingValues
from tailrace.targets.sql.dialect import Dialect, Outputs, SqlSnapshot, Stored, StoredColumn
from tailrace.targets.sql.target import SqlTarget
from tailrace.targets.sql.two_way import TwoWayTarget
from tailrace.targets.sql.value_limits import misfits


class MySQLTarget(TwoWayTarget):
    # To drop the default afterwards would also have the other direction load the table again.
    copies_defaults = True

    def open(self, owner: str, again: bool) -> Checkpoint:
        with self.dialect.session() as session:
            assert isinstance(session, MySQLSession)
            session.require_sight_of_triggers()
        return super().open(owner, again)


def create_target(endpoint: Endpoint) -> SqlTarget:
    return MySQLTarget(endpoint, MySQLDialect(endpoint))


class MySQLDialect(MySQLGrammar, Dialect):
    queues = True
    ping = "SELECT 1"
    transactional_ddl = False
    has_schemas = False
    has_impossible_dates = True
    value_index = LeadingValues()
    hashing = MySQLHashing()
    indexes_references = True

    def __init__(self, endpoint: Endpoint) -> None:
        self.title = "MariaDB" if scheme_of(endpoint.url) == "mariadb" else "MySQL"
        self._server = Server(endpoint.url, "target", **SETTINGS)
        self._reader = RowReader(self._server)
        self._pool = Pool(self._connect)
        self._writer_lock = lock_name(self._server.database, endpoint.task, endpoint.name)
        self._known_types: types.Types | None = None
        self.begin = begin_statements(self._writer_lock)

    def _connect(self) -> MySQLSession:
        session = MySQLSession(self._server, self._reader, self._writer_lock, self._known_types)
        self._known_types = session.types
        return session

    @property
    def _types(self) -> types.Types:
        if self._known_types:
            return self._known_types
        with self.session() as session:
            return session.types

    def session(self, write: bool = True) -> AbstractContextManager[MySQLSession]:
        return self._pool.lend()

    @contextmanager
    def snapshot(self) -> Iterator[SqlSnapshot]:
        with closing(self._connect()) as session:
            level = "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ"
            session.query(level, "START TRANSACTION WITH CONSISTENT SNAPSHOT, READ ONLY")
            yield _Snapshot(self, session)

    def close(self) -> None:
        self._server.interrupt()
        self._pool.close()

    def obstacle(self) -> Problem | None:
        with self.session() as session:
            return obstacle(session, writers(self._writer_lock))

    def waits_for_network(self) -> bool:
        reading = "command = 'Sleep' OR state IN ('Reading from net', 'Receiving from client')"
        with self.session() as session:
            return bool(session.query(f"{writers(self._writer_lock)} AND ({reading})"))

    def type_name(self, type_: Type) -> str:
        return self._types.name(type_)

    def column_type(self, table: Destination, column: Column) -> str:
        return self._types.in_table(table, column)

    def holding(self, column: StoredColumn, source: Type) -> StoredColumn:
        return types.holding(column, source)

    def respells(self, column: StoredColumn) -> bool:
        return column.declared == "json"  # A number with an exponent may be spelled anew.

    def indexable(self, declared: str) -> bool:
        return not types.is_large(declared)

    def key_prefixes(self, table: Destination, names: Sequence[str]) -> dict[str, int]:
        return self._types.key_prefixes(table, names)

    def compares(self, column: StoredColumn) -> bool:
        return self.indexable(column.declared) or column.declared.partition(" ")[0].endswith(("text", "blob"))

    def beyond_ascii(self, value: str) -> str:
        return f"{value} REGEXP '{BEYOND_ASCII}'"

    def staged(self, columns: Sequence[StoredColumn]) -> str:
        return STAGE

    def image(self, values: Sequence[tuple[str, StoredColumn]]) -> str:
        parts = []
        for value, column in values:
            # A FLOAT itself is printed with six digits only.
            data = f"CAST({value}{' * 1e0' if column.type.kind is Kind.FLOAT else ''} AS BINARY)"
            part = f"SHA2({data}, 256)" if types.is_large(column.declared) else f"CONCAT(LENGTH({data}), ':', {data})"
            parts.append(f"COALESCE({part}, 'null')")
        # The server hashes a subquery's rows only if they are short.
        return f"UNHEX(SHA2(CONCAT({', '.join(parts)}), 256))" if len(parts) > 1 else parts[0]

    def convert(self, value: str, column: StoredColumn, to: Type) -> str:
        return cast(value, self.type_name(to))

    def constant(self, text: str, column: StoredColumn) -> str:
        values = pa.array([text], pa.string())
        if misfits(values, column.type).any():
            raise BadRow(f"{column.declared} cannot hold {text[:80]}")
        if types.is_large(column.declared) and column.type.kind is not Kind.BINARY:
            # MySQL wants an expression here, in which each engine garbles quotes in its own way.
            return f"(_utf8mb4 X'{text.encode().hex()}')" if self._types.engine == "mysql" else literal(text)
        if column.declared.startswith(("bit", "year")):
            return str(int(text))
        value = literal(text) if " CHARACTER SET " in column.declared else inserts.constants(values, column)[0].as_py()
        return f"({value})" if types.is_large(column.declared) else value

    def normalise_name(self, name: str) -> str:
        return name.lower()

    def literal(self, value: object) -> str:
        if isinstance(value, datetime):
            value = str(value.replace(tzinfo=None))
        return literal(value) if isinstance(value, str) else super().literal(value)

    def placeholder(self, number: int) -> str:
        return PARAMETER

    def among(self, pairs: Sequence[tuple[str, str]], source: str, condition: str = "") -> str:
        ours = ", ".join(left for left, _ in pairs)
        theirs = ", ".join(right for _, right in pairs)
        # Left to itself, MySQL may read the whole stage again for each of the table's rows.
        hint = "/*+ SUBQUERY(MATERIALIZATION) */"
        return f"({ours}) IN (SELECT {hint} {theirs} FROM {source}{condition and f' WHERE {condition}'})"

    def analyze(self, name: TableName) -> list[str]:
        return [f"ANALYZE TABLE {self.table(name)}"]


class _Snapshot(SqlSnapshot):
    """One table can be read at a time."""

    def __init__(self, dialect: MySQLDialect, session: MySQLSession) -> None:
        self._dialect = dialect
        self._session = session
        self._reading: Iterator[Rows] = iter(())

    def describe(self, name: TableName) -> Stored | None:
        # Ours may be in the middle of a read, for another thread.
        with self._dialect.session() as session:
            return session.glance(name)

    def scan(self, query: str, outputs: Outputs) -> Iterator[Rows]:
        # The connection takes no query until the rows of the last one have been read.
        for _ in self._reading:
            pass
        reading = self._session.scan(query, outputs)
        self._reading = reading
        for rows in reading:
            yield rows
            if self._reading is not reading:
                raise RuntimeError("A later read of this view has ended this one.")
