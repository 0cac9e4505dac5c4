"""Reads tables through open transactions. A snapshot and a mend's reading differ in how they begin them."""

import queue
from abc import abstractmethod
from collections.abc import Collection, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from itertools import pairwise

import pymysql

from tailrace.drivers.mysql.conditions import constant, scope_condition, sorts_as_compared
from tailrace.drivers.mysql.connection import Connection, Server, error_code, quote
from tailrace.drivers.mysql.hashing import MySQLHashing
from tailrace.drivers.mysql.rows import RowReader
from tailrace.drivers.mysql.types import among, family, is_integer, read_columns
from tailrace.formats.digests import SUMS, SqlHasher
from tailrace.model.batch import Rows
from tailrace.model.digests import Hasher
from tailrace.model.errors import Stale, TableError, TailraceError, Transient
from tailrace.model.schema import Kind, Table, TableName
from tailrace.model.scope import Scope
from tailrace.model.source import Need, Part
from tailrace.model.together import ReadingTogether
from tailrace.sources.mysql.binlog import Binlog
from tailrace.sources.mysql.locks import impatient_select
from tailrace.sources.mysql.place import Place

_ROWS_PER_PART = 200_000
_HELD_AT_ONCE = 10
"""Each small table takes a round trip, during which none of these can be altered."""
_COMPARED_AT_ONCE = 500
_MAX_PARTS = 1000
SETTLE_SECONDS = 0.1
NOT_YET_VISIBLE = "Waiting for a commit that is in the source's binlog to become visible."
BEGIN = "START TRANSACTION WITH CONSISTENT SNAPSHOT, READ ONLY"
_SIZES = "SELECT table_name, data_length FROM information_schema.tables WHERE table_schema = %s AND {}"
_ALTERED = (1054, 1146, 1412)


def snapshot_end(connection: Connection) -> tuple[str, int]:
    """The file and offset in MariaDB's binlog at which the connection's snapshot lies."""
    status = {name.lower(): value for name, value in connection.run("SHOW STATUS LIKE 'binlog_snapshot_%'")}
    return status["binlog_snapshot_file"], int(status["binlog_snapshot_position"])


def _touching(connection: Connection, tables: Sequence[Table]) -> str:
    touches = [f"SELECT 1 FROM {quote(*table.name)} LIMIT 1" for table in tables]
    if len(touches) == 1:
        return touches[0]
    # The application would queue for some of the tables while we wait for another.
    return f"{impatient_select(connection)} {', '.join(f'({touch})' for touch in touches)}"


def _require_unaltered(connection: Connection, tables: Sequence[Table]) -> None:
    for schema in {table.name.schema for table in tables}:
        expected = {table.name.name: table.columns for table in tables if table.name.schema == schema}
        found = read_columns(connection, schema, list(expected))
        for name, columns in expected.items():
            if [(c.name, c.type) for c in found.get(name, [])] != [(c.name, c.type) for c in columns]:
                raise Stale("it was altered while it was being read")


class ReadView(ReadingTogether):
    """Connections that are each in a transaction, and hold a table only while they read it."""

    narrows = True

    def __init__(self, server: Server, reader: RowReader, connections: int) -> None:
        self._server = server
        self._reader = reader
        self._connections: list[Connection] = []
        self._idle: queue.LifoQueue[Connection] = queue.LifoQueue()
        self._locked: Collection[TableName] | None = None
        try:
            with server.errors():
                for _ in range(connections):
                    self._connections.append(connection := server.connect_holder())
                    connection.run("SET SESSION TRANSACTION ISOLATION LEVEL REPEATABLE READ")
                    # Otherwise a key such as 2030-02-31 could be stored but not asked for.
                    connection.run("SET SESSION sql_mode = CONCAT(@@sql_mode, ',ALLOW_INVALID_DATES')")
                    if connection.engine == "mariadb":
                        # Only then does a savepoint let go of a table that has been read. It takes BINLOG ADMIN.
                        with suppress(pymysql.OperationalError):
                            connection.run("SET SESSION sql_log_bin = 0")
                with closing(server.connect_holder()) as control:
                    self.position = self._begin(control, Binlog(server, control)).position()
                for connection in self._connections:
                    connection.run("SAVEPOINT unlocked")
                    self._idle.put(connection)
        except BaseException:
            self.close()
            raise

    @abstractmethod
    def _begin(self, control: Connection, binlog: Binlog) -> Place:
        """Begins a transaction on each connection that it keeps."""

    def _note_time(self, control: Connection) -> None:
        """MariaDB's binlog has whole seconds, so a finer time could lie after that of a later commit."""
        digits = 0 if control.engine == "mariadb" else 6
        ((seconds,),) = control.run(f"SELECT UNIX_TIMESTAMP(NOW({digits}))")
        self.time = int(seconds * 10**6)

    def _keep(self, count: int) -> None:
        while len(self._connections) > count:
            self._connections.pop().close()

    @contextmanager
    def _reading(self, *tables: Table) -> Iterator[Connection]:
        if self._locked is not None and any(table.name not in self._locked for table in tables):
            raise Stale("it is newer than the snapshot")
        connection = None
        while connection is None:
            if not self._connections:
                raise Transient("The snapshot's connections to the source were lost.")
            with suppress(queue.Empty):
                connection = self._idle.get(timeout=0.2)
        try:
            with self._server.errors():
                # From here until the savepoint is restored, the tables cannot be altered.
                connection.run(_touching(connection, tables))
                _require_unaltered(connection, tables)
                yield connection
        except (TableError, Transient) as error:
            if error_code(error) in _ALTERED:
                raise Stale("it was altered while it was being read") from error
            raise
        finally:
            try:
                with self._server.errors():
                    connection.run("ROLLBACK TO unlocked")
                self._idle.put(connection)
            except TailraceError:
                connection.close()
                self._connections = [other for other in self._connections if other is not connection]

    def parts(self, table: Table, columns: Sequence[str]) -> Sequence[Part]:
        count = min((table.estimated_rows or 0) // _ROWS_PER_PART, _MAX_PARTS)
        first = next((c for c in table.columns if (c.name,) == table.primary_key[:1]), None)
        conditions = ["TRUE"]
        if count > 1 and first and is_integer(first.type) and not table.inexact:
            key = quote(first.name)
            with self._reading(table) as connection:
                ((low, high),) = connection.run(f"SELECT min({key}), max({key}) FROM {quote(*table.name)}")
            if low is not None:
                cuts = sorted({low + (high + 1 - low) * part // count for part in range(count + 1)})
                conditions = [f"{key} BETWEEN {start} AND {end - 1}" for start, end in pairwise(cuts)]
        return [partial(self._read, table, columns, condition) for condition in conditions]

    def parts_in(self, table: Table, columns: Sequence[str], scope: Scope) -> Sequence[Part] | None:
        condition = scope_condition(scope, table.columns)
        return None if condition is None else [partial(self._read, table, columns, condition)]

    def sizes(self, tables: Sequence[Table]) -> dict[str, int]:
        sizes = {}
        with closing(self._server.connect()) as connection, self._server.errors():
            for schema in {table.name.schema for table in tables}:
                ids = {table.name.name: table.id for table in tables if table.name.schema == schema}
                for name, size in connection.run(_SIZES.format(among(ids)), [schema]):
                    if name in ids and size is not None:
                        sizes[ids[name]] = int(size)
        return sizes

    def read_each(self, needs: Sequence[Need]) -> Generator[Iterable[Rows], None, None]:
        for start in range(0, len(needs), _HELD_AT_ONCE):
            some = needs[start : start + _HELD_AT_ONCE]
            with self._reading(*(need.table for need in some)) as connection:
                for need in some:
                    with closing(self._select(connection, need.table, need.columns, "TRUE")) as pieces:
                        yield pieces

    def cut(self, table: Table, scope: Scope, column: str, rows: int) -> str | None:
        type_ = next(each.type for each in table.columns if each.name == column)
        within = scope_condition(scope, table.columns)
        if within is None or not sorts_as_compared(type_):
            return None
        key = quote(column)

        def lowest(condition: str, skipped: int = 0) -> str | None:
            query = f"{within} AND {condition} ORDER BY {key} LIMIT 1 OFFSET {skipped}"
            found = [
                value for piece in self._read(table, [column], query) for value in piece.column(column).to_pylist()
            ]
            return found[0] if found else None

        value = lowest("TRUE", rows)
        if value is None or lowest(f"{key} < {constant(type_, value)}") is not None:
            return value
        # All those rows begin their keys with the same value.
        return lowest(f"{key} > {constant(type_, value)}")

    def are_below(self, table: Table, values: Sequence[str], bound: str) -> Sequence[bool]:
        first = next(each for each in table.columns if each.name == table.key[0])
        if first.type.kind in (Kind.INT, Kind.DECIMAL):
            return super().are_below(table, values, bound)
        # The column itself, without any row, lends the values its type and its collation.
        typed = f"SELECT {quote(first.name)} AS v, 0 AS place FROM {quote(*table.name)} WHERE FALSE"
        compared = "CAST(v AS TIME(6))" if family(first.type) == "time" else "v"
        found: list[bool] = []
        with self._reading(table) as connection:
            for start in range(0, len(values), _COMPARED_AT_ONCE):
                some = enumerate(values[start : start + _COMPARED_AT_ONCE])
                listed = "".join(f" UNION ALL SELECT {constant(first.type, value)}, {place}" for place, value in some)
                query = f"SELECT {compared} < {constant(first.type, bound)} FROM ({typed}{listed}) u ORDER BY place"
                found += [bool(is_below) for (is_below,) in connection.run(query)]
        return found

    def hasher(self, table: Table, columns: Sequence[str], hashed: Sequence[str], scope: Scope) -> Hasher | None:
        within = scope_condition(scope, table.columns)
        # A table without transactions could change between two levels of digests.
        if within is None or table.inexact:
            return None

        def sums(query: str) -> list[Rows]:
            with self._reading(table) as connection:
                found = connection.run(query)
            return [Rows.from_tuples(SUMS, [[str(value) for value in row] for row in found])]

        def read(condition: str) -> Iterator[Rows]:
            return self._read(table, columns, f"{within} AND {condition}")

        types = {column.name: column.type for column in table.columns}
        values = {name: (quote(name), types[name]) for name in hashed}
        return SqlHasher(MySQLHashing(), values, f"FROM {quote(*table.name)} WHERE {within}", sums, read)

    def _read(self, table: Table, names: Sequence[str], condition: str) -> Iterator[Rows]:
        with self._reading(table) as connection:
            yield from self._select(connection, table, names, condition)

    def _select(
        self, connection: Connection, table: Table, names: Sequence[str], condition: str
    ) -> Generator[Rows, None, None]:
        columns = {column.name: column for column in table.columns}
        rest = f"FROM {quote(*table.name)} WHERE {condition}"
        yield from self._reader.select(connection, [columns[name] for name in names], rest)

    def close(self) -> None:
        self._keep(0)
