"""One database of a PostgreSQL test server."""

import subprocess
import time
from contextlib import contextmanager
from urllib.parse import quote

import psycopg
from psycopg.sql import SQL, Identifier

from tests.servers.process import LOOPBACK

PINNED = (
    "-c DateStyle=ISO,YMD -c TimeZone=UTC -c IntervalStyle=postgres -c extra_float_digits=3 -c bytea_output=hex "
    "-c row_security=off"
)

# A partition is part of its root, not a table of its own.
TABLES = """
    SELECT n.nspname, c.relname, c.relkind = 'p',
           ARRAY(SELECT attname::text FROM pg_attribute
                 WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped ORDER BY attnum)
    FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE c.relkind IN ('r', 'p') AND NOT c.relispartition
      AND n.nspname !~ '^pg_' AND n.nspname NOT IN ('information_schema', 'tailrace')
"""


class PostgresDatabase:
    # What a reader meets when the server is down, or a table changes under it.
    transient_errors = (psycopg.OperationalError, psycopg.errors.UndefinedTable, psycopg.errors.UndefinedColumn)

    def __init__(self, server, name):
        self.server = server
        self.name = name

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.server.start()  # A failed test may have left it down.
        self.drop_slots()
        self.server.admin.sql(f"DROP DATABASE {self.name} WITH (FORCE)")

    @property
    def url(self):
        return self.url_with()

    def url_with(self, *, user="postgres", password=None, port=None):
        password = password or self.server.password
        login = f"{user}:{quote(password, safe='')}" if password else user
        return f"postgresql://{login}@{LOOPBACK}:{port or self.server.port}/{self.name}"

    def connect(self, *, autocommit=True, **options):
        return psycopg.connect(self.url, autocommit=autocommit, client_encoding="UTF8", **options)

    def sql(self, statement, parameters=None):
        """Runs one transaction on a connection of its own, and returns the rows, if any."""
        with self.connect() as connection:
            cursor = connection.execute(statement, parameters)
            return cursor.fetchall() if cursor.description else []

    def value(self, statement, parameters=None):
        ((value,),) = self.sql(statement, parameters)
        return value

    def script(self, text):
        """Feeds `text` whole to one psql."""
        command = [self.server.programs / "psql", "-Xq", "-v", "ON_ERROR_STOP=1", f"{self.url}?client_encoding=UTF8"]
        done = subprocess.run(command, input=text, capture_output=True, encoding="utf-8")
        assert done.returncode == 0, done.stderr

    def slots(self):
        """Slot names, each with the id of the process that reads it, or None."""
        query = "SELECT slot_name, active_pid FROM pg_replication_slots WHERE database = %s"
        return dict(self.server.admin.sql(query, [self.name]))

    def publications(self):
        return [name for (name,) in self.sql("SELECT pubname FROM pg_publication")]

    def drop_slots(self):
        deadline = time.monotonic() + 30
        while slots := self.slots():
            for slot, reader in slots.items():
                try:
                    self.server.admin.sql("SELECT pg_terminate_backend(%s)", [reader])
                    self.server.admin.sql("SELECT pg_drop_replication_slot(%s)", [slot])
                except (psycopg.errors.ObjectInUse, psycopg.errors.UndefinedObject):
                    if time.monotonic() > deadline:
                        raise
                    time.sleep(0.05)

    @contextmanager
    def reading(self):
        with self.connect(options=PINNED) as connection:
            yield PostgresReader(connection)


class PostgresReader:
    def __init__(self, connection):
        self._connection = connection
        catalog = self.query(TABLES)
        self.tables = {(schema, name): columns for schema, name, _, columns in catalog}
        self._partitioned = {(schema, name) for schema, name, partitioned, _ in catalog if partitioned}

    def query(self, statement):
        return self._connection.execute(statement).fetchall()

    def _select(self, template, table, columns):
        only = SQL("" if table in self._partitioned else "ONLY")
        return SQL(template).format(SQL(", ").join(map(Identifier, columns)), only, Identifier(*table))

    def digest(self, table, columns):
        template = """SELECT count(*), sum(hashtextextended(ROW({})::text COLLATE "C", 0)) FROM {} {}"""
        return self.query(self._select(template, table, columns))

    def rows(self, table, columns):
        statement = self._select("COPY (SELECT {} FROM {} {}) TO STDOUT", table, columns)
        with self._connection.cursor().copy(statement) as copy:
            yield from copy.rows()
