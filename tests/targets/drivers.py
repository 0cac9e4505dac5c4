"""The two SQL targets, as the conformance suite and the other tests here drive them."""

import os
import socket
from contextlib import contextmanager, suppress

from tailrace.conformance.targets import TargetDriver
from tailrace.drivers.postgres.pipeline import Statement
from tailrace.model.connector import Endpoint
from tailrace.model.schema import TEXT, Kind, Type
from tailrace.targets import duckdb, postgres
from tailrace.targets.duckdb.attachment import ALIAS, attachment
from tailrace.targets.duckdb.session import DuckDBSession
from tailrace.targets.postgres.session import PostgresSession
from tests.harness.duckdb_file import DuckDBReader
from tests.targets.outages import outage


class SqlDriver(TargetDriver):
    def open(self, task):
        return self.connector.create(Endpoint(self.url, self.connector.options(), task, "default"))

    def read(self, table, columns):
        with self.reading() as reader:
            return list(reader.rows(table, [column.name for column in columns])) if table in reader.tables else None


class PostgresDriver(SqlDriver):
    connector = postgres.CONNECTOR
    unfit = (TEXT, "ab", "a\0b")

    def __init__(self, database):
        self.database, self.url, self.reading, self.sql = database, database.url, database.reading, database.sql

    def footprint(self):
        return self.sql("SELECT relname FROM pg_class UNION SELECT nspname FROM pg_namespace ORDER BY 1")

    def outage(self, number, side):
        exchange = PostgresSession._exchange

        def hang_up(session):
            """The error is then the driver's own."""
            if not session._connection.closed:
                with socket.socket(fileno=os.dup(session._connection.fileno())) as link, suppress(OSError):
                    link.shutdown(socket.SHUT_RDWR)
            exchange(session, [Statement("SELECT 1")], [])

        return outage(PostgresSession, ("_exchange", "append", "append_packed"), number, side, hang_up)


class DuckDBDriver(SqlDriver):
    """One process must not open a file twice, so it reads through the target's own instance of DuckDB."""

    connector = duckdb.CONNECTOR
    unfit = (Type(Kind.DECIMAL, 10, 2), "1.50", "1.505")

    def __init__(self, path):
        self.path, self.url = path, f"duckdb:///{path}"
        self.file = attachment(path.resolve(), "1GB")

    @contextmanager
    def connect(self):
        with self.file.hold(write=True) as cursor:
            yield cursor.execute(f"USE {ALIAS}")

    @contextmanager
    def reading(self):
        with self.connect() as cursor:
            yield DuckDBReader(cursor)

    def sql(self, statement):
        with self.connect() as cursor:
            return cursor.execute(statement).fetchall()

    def footprint(self):
        return self.path.exists() and self.sql("SELECT schema_name, table_name FROM duckdb_tables() ORDER BY ALL")

    def outage(self, number, side):
        return outage(DuckDBSession, ("query", "run", "append"), number, side)
