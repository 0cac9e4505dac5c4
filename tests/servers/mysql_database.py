"""One database of a MariaDB or MySQL test server."""

import re
from contextlib import contextmanager
from urllib.parse import quote

import numpy as np
import pymysql
from pymysql.constants import CLIENT
from pymysql.converters import encoders

from tests.servers.process import LOOPBACK

COLUMNS = """
    SELECT table_name, column_name, data_type FROM information_schema.columns
    WHERE table_schema = database() AND table_name NOT LIKE 'tailrace\\_%' AND table_name IN (
        SELECT table_name FROM information_schema.tables
        WHERE table_schema = database() AND table_type IN ('BASE TABLE', 'SYSTEM VERSIONED'))
    ORDER BY ordinal_position
"""
BINARY = re.compile("binary|blob|geom|point|linestring|polygon|vector")
NUMBERS = ("tinyint", "smallint", "mediumint", "int", "bigint", "decimal", "bit", "year")


class MySQLDatabase:
    # What a reader meets when the server is down, or a table changes under it.
    transient_errors = (pymysql.OperationalError, pymysql.ProgrammingError)

    def __init__(self, server, name):
        self.server = server
        self.name = name
        self.schema = name
        """What `reading` calls its tables' schema. On a target, set it to the source's, such as "public"."""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.server.start()  # A failed test may have left it down, or a transaction open.
        with self.server.admin.connect() as connection, connection.cursor() as cursor:
            cursor.execute("SELECT id FROM information_schema.processlist WHERE db = %s", [self.name])
            for (process,) in cursor.fetchall():
                try:
                    cursor.execute(f"KILL {process}")
                except pymysql.OperationalError as error:
                    assert error.args[0] == 1094, error  # It has ended by itself.
            cursor.execute("SET SESSION foreign_key_checks = 0, lock_wait_timeout = 30")
            cursor.execute(f"DROP DATABASE {_quote(self.name)}")

    @property
    def url(self):
        return self.url_with()

    def url_with(self, *, user="root", password=None, port=None):
        login = f"{user}:{quote(password, safe='')}" if password else user
        return f"{self.server.engine}://{login}@{LOOPBACK}:{port or self.server.port}/{quote(self.name)}"

    def connect(self, *, autocommit=True, **options):
        place = {"host": LOOPBACK, "port": self.server.port, "database": self.name, "user": "root"}
        return pymysql.connect(**place, charset="utf8mb4", autocommit=autocommit, ssl_disabled=True, **options)

    def sql(self, statement, parameters=None):
        """Runs one statement on a connection of its own, and returns the rows, if any."""
        with self.connect() as connection, connection.cursor() as cursor:
            cursor.execute(statement, parameters)
            return list(cursor.fetchall())

    def value(self, statement, parameters=None):
        ((value,),) = self.sql(statement, parameters)
        return value

    def script(self, text):
        """Feeds `text` whole to one connection."""
        with self.connect(client_flag=CLIENT.MULTI_STATEMENTS) as connection, connection.cursor() as cursor:
            cursor.execute(text.strip())
            while cursor.nextset():
                pass

    @contextmanager
    def reading(self):
        with self.connect(conv=encoders, init_command="SET time_zone = '+00:00'") as connection:
            yield MySQLReader(connection, self.schema)


class MySQLReader:
    """The server's own answers, respelled value by value. BOOLEAN is TINYINT to the server, and reads as a number."""

    def __init__(self, connection, schema):
        self._connection = connection
        self._types = {}
        for table, column, kind in self._texts(COLUMNS):
            self._types.setdefault((schema, table), {})[column] = kind.decode() if isinstance(kind, bytes) else kind
        self.tables = {table: list(types) for table, types in self._types.items()}

    def _texts(self, statement):
        with self._connection.cursor() as cursor:
            cursor.execute(statement)
            return list(cursor.fetchall())

    def query(self, statement):
        plain = self._connection.decoders
        self._connection.decoders = pymysql.converters.decoders
        try:
            return self._texts(statement)
        finally:
            self._connection.decoders = plain

    def rows(self, table, columns):
        kinds = [self._types[table][column] for column in columns]
        values = ", ".join(_selected(_quote(column), kind) for column, kind in zip(columns, kinds, strict=True))
        for row in self._texts(f"SELECT {values} FROM {_quote(table[1])}"):
            yield tuple(map(_respell, row, kinds))


def _quote(name):
    return "`" + name.replace("`", "``") + "`"


def _selected(name, kind):
    if kind == "vector":
        return f"CAST({name} AS BINARY)"  # The driver would take it for text.
    return f"{name} * 1e0" if kind in ("float", "double") else f"{name} + 0" if kind in NUMBERS else name


def _respell(value, kind):
    if value is None:
        return None
    if BINARY.search(kind):
        return "\\x" + value.hex()
    if kind in ("float", "double"):
        number = np.float32(float(value)) if kind == "float" else np.float64(value)
        scientific = np.format_float_scientific(number, trim="-")
        plain = -4 <= int(scientific.partition("e")[2]) < (6 if kind == "float" else 15)
        return np.format_float_positional(number, trim="-") if plain else scientific
    if kind in ("time", "datetime", "timestamp"):
        return (value.rstrip("0").rstrip(".") if "." in value else value) + ("+00" if kind == "timestamp" else "")
    return value
