"""Tables and rows of any database, through SQLAlchemy's reflection and its dialects."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any

import sqlalchemy as sa

from tailrace.drivers.alchemy.connection import Server, abandon, cancel, logical_type
from tailrace.drivers.dbapi import fetch_pieces
from tailrace.drivers.interrupts import Interrupter
from tailrace.drivers.spelling import spell, spell_records
from tailrace.drivers.stores import database_store
from tailrace.model.batch import Rows
from tailrace.model.connector import Endpoint
from tailrace.model.errors import Problem, Stale, TableError
from tailrace.model.schema import Column, Kind, Table, TableName
from tailrace.model.source import Need
from tailrace.model.store import Store
from tailrace.sources.generic import mysql, spark
from tailrace.sources.generic.hive import HiveServer
from tailrace.sources.shared.columns import columns_named, signature_of

_DEFAULT_SCHEMA = "main"
_CURSOR_TYPES: dict[Kind, Any] = {Kind.INT: sa.BigInteger, Kind.DECIMAL: sa.BigInteger, Kind.DATE: sa.Date}
_SHOW_HIDDEN = sa.text("SELECT set_config(name, 'off', true) FROM pg_settings WHERE name = 'row_security'")
"""Makes reading a table fail if a policy would hide some of its rows."""


class Database:
    def __init__(self, endpoint: Endpoint, interrupter: Interrupter) -> None:
        self._endpoint = endpoint
        server_type = HiveServer if endpoint.url.lower().startswith("sql+hive") else Server
        self._server = server_type(endpoint.url, "source", endpoint.folder)
        self._interrupter = interrupter
        self._schemas: Sequence[str] = endpoint.options.schemas
        self._found_spark: bool | None = None

    @contextmanager
    def _connection(self) -> Iterator[sa.Connection]:
        self._interrupter.check()
        with self._server.errors(), self._server.connect() as connection:
            drivers_own = connection.connection.driver_connection
            try:
                with self._interrupter.cancelling(partial(cancel, drivers_own)):
                    if connection.dialect.name == "postgresql":
                        connection.execute(_SHOW_HIDDEN)
                    yield connection
                self._interrupter.check()
            except BaseException:
                # Its next user would meet the rest of a result, or a late cancellation.
                abandon(drivers_own)
                connection.invalidate()
                raise

    def store(self) -> Store:
        return database_store(self._endpoint, self._answer)

    def _answer(self, query: str) -> Sequence[Sequence[Any]]:
        with self._connection() as connection:
            return connection.exec_driver_sql(query).all()

    def identity(self) -> str:
        """No way to ask is common to all systems, so it is the address."""
        url = self._server.url
        return f"sql:{url.get_backend_name()}://{url.host or ''}:{url.port or ''}/{url.database or ''}"

    def tables(self, only: TableName | None = None) -> list[Table]:
        schemas = [only.schema] if only else self._schemas
        names = [only.name] if only else None
        with self._connection() as connection:
            describe = _spark_tables if self._is_spark(connection) else _reflected_tables
            found = [table for table in describe(connection, schemas, names) if not _is_ours(table.name)]
        return sorted(found, key=lambda table: table.name)

    def _is_spark(self, connection: sa.Connection) -> bool:
        if self._found_spark is None:
            self._found_spark = spark.is_spark(connection)
        return self._found_spark

    def _relation(self, table: Table) -> sa.TableClause:
        default = self._server.engine.dialect.default_schema_name or _DEFAULT_SCHEMA
        name = sa.quoted_name(table.name.name, table.fingerprint.get("quoted"))
        return sa.table(name, schema=None if table.name.schema == default else table.name.schema)

    def _selected(self, table: Table, column: Column) -> sa.ColumnElement[Any]:
        """With no type, so that SQLAlchemy converts nothing. Drivers parse JSON, arrays and intervals with loss."""
        plain: sa.ColumnClause[Any] = sa.column(column_name(table, column.name))
        if column.type == mysql.SINGLE:
            return mysql.as_double(plain)
        if column.type == mysql.MOMENT and mysql.is_mysql(self._server.engine.dialect):
            return mysql.in_utc(plain)
        textual = column.type.kind is Kind.JSON or (
            column.type.kind is Kind.TEXT and isinstance(self._server.engine.dialect, _postgresql())
        )
        return sa.cast(plain, sa.Text) if textual and column.name in table.fingerprint["parsed"] else plain

    def rows(self, table: Table, names: Sequence[str], where: sa.ColumnElement[bool] | None = None) -> Iterator[Rows]:
        """From one statement, which most systems answer from one state of the table."""
        if isinstance(self._server, HiveServer):
            # A session of Spark's remembers each table's files, and would not see new ones.
            self._server.engine.dispose()
        try:
            with self._connection() as connection:
                columns = mysql.with_singles_marked(connection, table.name, columns_named(table, names))
                # Named, so that it is not closed before `abandon`.
                result = self._select(connection, table, columns, where)
                for piece in fetch_pieces(result):
                    yield spell_records(columns, piece, spark.spell if self._is_spark(connection) else spell)
        except TableError as error:
            if [found.columns for found in self.tables(table.name)] != [table.columns]:
                raise Stale(f"{table.name} was altered while it was being read.") from error
            raise

    def _select(
        self, connection: sa.Connection, table: Table, columns: Sequence[Column], where: sa.ColumnElement[bool] | None
    ) -> sa.CursorResult[Any]:
        if self._is_spark(connection):
            # Only a cursor has a condition, and that needs a key, which Spark's tables lack.
            assert where is None
            return spark.select(connection, table.name, columns)
        query = sa.select(*(self._selected(table, column) for column in columns)).select_from(self._relation(table))
        streaming = connection.execution_options(stream_results=True)
        return streaming.execute(query if where is None else query.where(where))

    def greatest(self, table: Table, column: Column) -> tuple[Any, Any]:
        """The column's greatest value, and the time by the database's clock."""
        typed = _CURSOR_TYPES.get(column.type.kind, sa.DateTime)
        query = sa.select(sa.func.max(sa.column(column_name(table, column.name), typed)), sa.func.current_timestamp())
        with self._connection() as connection:
            greatest, now = connection.execute(query.select_from(self._relation(table))).one()
        return greatest, now

    def unreadable(self, needs: Sequence[Need]) -> list[Problem]:
        problems = []
        for need in needs:
            names = [column_name(need.table, name) for name in need.columns]
            query: Any = sa.select(*map(sa.column, names)).select_from(self._relation(need.table))
            try:
                with self._connection() as connection:
                    if self._is_spark(connection):
                        columns = [column for column in need.table.columns if column.name in need.columns]
                        spark.probe(connection, need.table.name, columns)
                    else:
                        connection.execute(query.where(sa.text("1 = 0"))).close()
            except TableError as error:
                name = str(need.table.name)
                fix = "Let this user select every row of it."
                problems.append(Problem(f"{name} cannot be read. {error.message}", fix, table=name))
        return problems

    def close(self) -> None:
        self._interrupter.interrupt()
        self._server.close()


def _postgresql() -> type[sa.Dialect]:
    """Greenplum, Redshift and others derive theirs from it."""
    from sqlalchemy.dialects.postgresql.base import PGDialect

    return PGDialect


def _is_ours(name: TableName) -> bool:
    return name.schema == "tailrace" or name.name.lower().startswith("tailrace_")


def _reflected_tables(connection: sa.Connection, schemas: Sequence[str], names: list[str] | None) -> Iterator[Table]:
    inspector = sa.inspect(connection)
    default = inspector.default_schema_name or _DEFAULT_SCHEMA
    has_moments = cache(lambda: mysql.is_mysql(connection.dialect) and mysql.shifts_its_clocks(connection))
    for schema in schemas or [default]:
        within = None if schema == default else schema
        keys = inspector.get_multi_pk_constraint(within, names)
        for place, described in inspector.get_multi_columns(within, names).items():
            key = keys[place]["constrained_columns"] if keys.get(place) else None
            columns = [_column(connection, facts, has_moments) for facts in described]
            parsed = [str(c["name"]) for c in described if not isinstance(c["type"], sa.String)]
            table = _table(TableName(schema, str(place[1])), columns, key or (), parsed)
            quoting = _quoting(place[1], [facts["name"] for facts in described])
            yield replace(table, fingerprint=table.fingerprint | quoting)


def _column(connection: sa.Connection, facts: Any, has_moments: Callable[[], bool]) -> Column:
    type_ = logical_type(facts["type"])
    if isinstance(facts["type"], sa.TIMESTAMP) and has_moments():
        type_ = mysql.MOMENT
    if connection.engine.url.get_backend_name() == "firebird" and type_.kind is Kind.DECIMAL and type_.precision:
        # Firebird does not enforce a precision. It takes whatever fits the integer in which it stores the digits.
        type_ = replace(type_, precision=10 if type_.precision < 10 else max(type_.precision, 18))
    return Column(str(facts["name"]), type_, bool(facts.get("nullable", True)))


def _quoting(table: str, columns: Sequence[str]) -> dict[str, Any]:
    """Where a system folds names to upper case, SQLAlchemy shows them in lower, and marks those that really are."""

    def is_marked(name: str) -> bool:
        return bool(getattr(name, "quote", False)) and name == name.lower()

    quoting: dict[str, Any] = {}
    if is_marked(table):
        quoting["quoted"] = True
    if marked := [str(name) for name in columns if is_marked(name)]:
        quoting["quoted_columns"] = marked
    return quoting


def column_name(table: Table, name: str) -> str:
    """Returns the name as SQLAlchemy has to be given it."""
    return sa.quoted_name(name, True) if name in table.fingerprint.get("quoted_columns", ()) else name


def _spark_tables(connection: sa.Connection, schemas: Sequence[str], names: list[str] | None) -> Iterator[Table]:
    for schema in schemas or [connection.engine.url.database or "default"]:
        for name in spark.table_names(connection, schema):
            if names is None or name in names:
                table = TableName(schema, name)
                yield _table(table, spark.columns(connection, table))


def _table(name: TableName, columns: Sequence[Column], key: Sequence[str] = (), parsed: Sequence[str] = ()) -> Table:
    signature = signature_of(columns)
    key = tuple(map(str, key))
    return Table(str(name), name, tuple(columns), key, key, signature=signature, fingerprint={"parsed": list(parsed)})
