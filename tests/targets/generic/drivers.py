"""Read what the generic target stored through each engine's own driver."""

import sqlite3
from contextlib import closing

from tailrace.model.schema import Kind
from tests.targets.lost_replies import CuttingDriver
from tests.targets.mysql_driver import as_the_source_had_it


class SQLiteDriver(CuttingDriver):
    def __init__(self, path):
        self.path = path
        super().__init__(f"sqlite:///{path}")

    def footprint(self):
        return super().footprint() if self.path.exists() else []

    def read(self, table, columns):
        def quote(name):
            return '"' + name.replace('"', '""') + '"'

        def spell(value, column):
            return value if value is None else rf"\x{value.hex()}" if column.type.kind is Kind.BINARY else str(value)

        with closing(sqlite3.connect(self.path, timeout=60)) as connection:
            if not connection.execute("SELECT 1 FROM sqlite_master WHERE name = ?", [table.name]).fetchall():
                return None
            names = ", ".join(f"t.{quote(column.name)}" for column in columns) or "1"
            rows = connection.execute(f"SELECT {names} FROM {quote(table.name)} t")
            return [tuple(map(as_the_source_had_it, map(spell, row, columns), columns)) for row in rows]


class ReadBy(CuttingDriver):
    def __init__(self, url, reader):
        self._independent = reader
        super().__init__(url)

    def read(self, table, columns):
        if not columns:
            return super().read(table, columns)
        rows = self._independent.read(table, columns)
        return rows and [tuple(map(as_the_source_had_it, row, columns)) for row in rows]
