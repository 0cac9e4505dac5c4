"""A DuckDB file, opened as a user would while a task may be holding it."""

import re
import time
from contextlib import contextmanager
from decimal import Decimal

import duckdb

COLUMNS = """
    SELECT schema_name, table_name, column_name, data_type FROM duckdb_columns()
    WHERE table_oid IN (SELECT table_oid FROM duckdb_tables() WHERE NOT internal) AND schema_name <> 'tailrace'
    ORDER BY column_index
"""


class DuckDBFile:
    transient_errors = ()

    def __init__(self, path):
        self.path = path
        self.url = f"duckdb:///{path}"

    def connect(self, *, read_only=False, timeout=60):
        deadline = time.monotonic() + timeout
        while True:
            try:
                return duckdb.connect(self.path, read_only=read_only, config={"autoinstall_known_extensions": False})
            except (duckdb.IOException, duckdb.ResourceInUseException):
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.01)

    def sql(self, statement, parameters=None):
        with self.connect() as connection:
            return connection.execute(statement, parameters).fetchall()

    @contextmanager
    def reading(self):
        # Until the task has made the file, it reads as an empty database.
        with self.connect(read_only=True) if self.path.exists() else duckdb.connect(":memory:") as connection:
            connection.execute("SET TimeZone = 'UTC'")
            yield DuckDBReader(connection)


class DuckDBReader:
    """Respells booleans, floats, bytes and flat lists. Intervals and BC dates keep DuckDB's spelling."""

    def __init__(self, connection):
        self._connection = connection
        self._types = {}
        for schema, name, column, kind in self.query(COLUMNS):
            self._types.setdefault((schema, name), {})[column] = kind
        self.tables = {table: list(types) for table, types in self._types.items()}

    def query(self, statement):
        return self._connection.execute(statement).fetchall()

    def rows(self, table, columns):
        kinds = [self._types[table][column] for column in columns]
        texts = ", ".join(_as_text(_quote(column), kind) for column, kind in zip(columns, kinds, strict=True))
        cursor = self._connection.execute(f"SELECT {texts} FROM {'.'.join(map(_quote, table))}")
        while rows := cursor.fetchmany(10_000):
            yield from (tuple(map(_respell, row, kinds)) for row in rows)


def _quote(name):
    return '"' + name.replace('"', '""') + '"'


def _as_text(value, kind):
    if kind.endswith("[]"):
        return f"list_transform({value}, lambda item: {_as_text('item', kind[:-2])})"
    if kind == "BLOB":
        return f"'\\x' || lower(hex({value}))"
    return f"{value}::VARCHAR"


def _respell(text, kind):
    if text is None:
        return None
    if kind.endswith("[]"):
        return "{" + ",".join(_array_item(_respell(item, kind[:-2])) for item in text) + "}"
    if kind == "BOOLEAN":
        return text[0]
    if kind in ("DOUBLE", "FLOAT"):
        return _float(Decimal(text).normalize(), plain_digits=15 if kind == "DOUBLE" else 6)
    return text


def _array_item(text):
    if text is None:
        return "NULL"
    if text and text.upper() != "NULL" and not re.search(r'[{},"\\\s]', text, re.ASCII):
        return text
    return '"' + re.sub(r'(["\\])', r"\\\1", text) + '"'


def _float(number, plain_digits):
    if not number.is_finite():
        return str(number)
    exponent = number.adjusted()
    if -4 <= exponent < plain_digits:
        return f"{number:f}"
    return f"{number.scaleb(-exponent):f}e{exponent:+03d}"
