"""PostgreSQL as a SQL target."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial

from tailrace.drivers.pool import Pool
from tailrace.drivers.postgres.connection import Server, literal
from tailrace.drivers.postgres.copy import copy_out, packing_of
from tailrace.drivers.postgres.hashing import PostgresHashing
from tailrace.model.batch import Rows
from tailrace.model.connector import Endpoint
from tailrace.model.errors import Problem
from tailrace.model.schema import Kind, TableName, Type
from tailrace.model.search import BEYOND_ASCII
from tailrace.targets.postgres import geometry
from tailrace.targets.postgres.catalog import PostgresCatalog
from tailrace.targets.postgres.local_types import local_type, may_move
from tailrace.targets.postgres.session import PostgresSession, begin_statements, lock_number
from tailrace.targets.postgres.staging import staged
from tailrace.targets.postgres.types import definitions, type_name
from tailrace.targets.postgres.value_index import HashedValues
from tailrace.targets.sql.dialect import Dialect, Outputs, SqlSnapshot, Stored, StoredColumn
from tailrace.targets.sql.target import SqlTarget
from tailrace.targets.sql.two_way import TwoWayTarget

_READ = "BEGIN ISOLATION LEVEL REPEATABLE READ, READ ONLY"
_NUMBERS = (Kind.INT, Kind.DECIMAL, Kind.FLOAT)
_COMPARABLE_TEXTS = ("text", "character varying", "bpchar", "name", "citext", "inet", "cidr", "macaddr")


def create_target(endpoint: Endpoint) -> SqlTarget:
    return TwoWayTarget(endpoint, PostgresDialect(endpoint))


class PostgresDialect(Dialect):
    title = "PostgreSQL"
    row_id = ("tableoid", "ctid")
    queues = True
    ping = "SELECT 1"
    keeps_order = True
    expression_indexes = True
    indexes_references = True
    hashing = PostgresHashing()
    name_bytes = 63
    value_index = HashedValues()
    inserting = "OVERRIDING SYSTEM VALUE"

    def __init__(self, endpoint: Endpoint) -> None:
        # The default cost of a page read is a spinning disk's, at which a modest batch scans the whole table.
        self.server = Server(endpoint.url, "target", search_path="", random_page_cost="1.1", work_mem="32MB")
        catalog = PostgresCatalog()
        writer_lock = lock_number(repr((endpoint.task, endpoint.name)))
        self._pool = Pool(partial(PostgresSession, self.server, catalog, writer_lock))
        self.begin = begin_statements(writer_lock)

    def session(self, write: bool = True) -> AbstractContextManager[PostgresSession]:
        return self._pool.lend()

    @contextmanager
    def snapshot(self) -> Iterator[SqlSnapshot]:
        with self.session() as holder:
            ((name,),) = holder.query(_READ, "SELECT pg_export_snapshot()")
            yield _Snapshot(self, name)

    def close(self) -> None:
        self._pool.close()
        self.server.interrupt()

    def obstacle(self) -> Problem | None:
        with self.session() as session:
            return session.obstacle()

    def waits_for_network(self) -> bool:
        with self.session() as session:
            return session.waits_for_network()

    def type_name(self, type_: Type) -> str:
        if may_move(type_):
            with self.session() as session, self.server.errors():
                type_ = local_type(session.connection, type_)
        return type_name(type_)

    def holding(self, column: StoredColumn, source: Type) -> StoredColumn:
        return geometry.holding(column, source)

    def spell(self, value: str, column: StoredColumn) -> str:
        return geometry.spell(value, column)

    def compares(self, column: StoredColumn) -> bool:
        """Every type that has no kind of its own is text to us, and some of them have no operators."""
        if geometry.holds_geometry(column):
            return False
        if column.type.kind is not Kind.TEXT or column.base.rpartition(".")[2] in _COMPARABLE_TEXTS:
            return True
        return [definition.form for definition in definitions(column.type)] == ["enum"]

    def beyond_ascii(self, value: str) -> str:
        return f"{value}::text COLLATE \"C\" ~ '{BEYOND_ASCII}'"

    def packing(self, table: Stored) -> str:
        return packing_of(column.declared for column in table.columns.values())

    def staged(self, columns: Sequence[StoredColumn]) -> str:
        return staged(columns)

    def opaque(self, value: str) -> str:
        return f"(SELECT {value})"

    def opaque_test(self, condition: str) -> str:
        return f"{condition} = (SELECT TRUE)"

    def image(self, values: Sequence[tuple[str, StoredColumn]]) -> str:
        # Only a stored character(n) is padded, and only the cast to text undoes that.
        cells = (f"CAST({value} AS text)" if column.base == "bpchar" else value for value, column in values)
        return f'(CAST(ROW({", ".join(cells)}) AS text) COLLATE "C")'

    def convert(self, value: str, column: StoredColumn, to: Type) -> str:
        kinds = {(type_.element or type_).kind for type_ in (column.type, to)}
        alike = bool(column.type.element) == bool(to.element) and (kinds <= set(_NUMBERS) or len(kinds) == 1)
        textual = all(name.startswith(("text", "character")) for name in (column.declared, type_name(to)))
        # Any two types meet in text, but going that way rewrites the table.
        direct = alike and (textual or kinds != {Kind.TEXT})
        return f"CAST({value if direct else f'CAST({value} AS text)'} AS {self.type_name(to)})"

    def analyze(self, name: TableName) -> list[str]:
        return [f"ANALYZE {self.table(name)}"]


class _Snapshot(SqlSnapshot):
    """Each read borrows a connection, so reads may overlap or be abandoned, and hold no lock afterwards."""

    def __init__(self, dialect: PostgresDialect, name: str) -> None:
        self._dialect = dialect
        self._start = (_READ, f"SET TRANSACTION SNAPSHOT {literal(name)}")

    def describe(self, name: TableName) -> Stored | None:
        with self._dialect.session() as session:
            session.query(*self._start)
            return session.glance(name)

    def scan(self, query: str, outputs: Outputs) -> Iterator[Rows]:
        with self._dialect.session() as session, self._dialect.server.errors():
            session.query(*self._start)
            yield from copy_out(session.connection, query, list(outputs))
