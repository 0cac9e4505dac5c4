"""The generic target on real engines, read back through their own drivers."""

import sqlite3
from contextlib import closing

import pytest

from tailrace.conformance.target_url import UrlDriver
from tailrace.conformance.targets import TargetConformance
from tailrace.model.schema import Kind
from tailrace.targets.generic import backends
from tests.targets.drivers import PostgresDriver
from tests.targets.mysql_driver import MySQLDriver, as_the_source_had_it


class SQLiteDriver(UrlDriver):
    def __init__(self, path):
        self.path = path
        super().__init__(f"sql+sqlite:///{path}")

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


class ReadBy(UrlDriver):
    def __init__(self, url, reader):
        self._independent = reader
        super().__init__(url)

    def read(self, table, columns):
        if not columns:
            return super().read(table, columns)
        rows = self._independent.read(table, columns)
        return rows and [tuple(map(as_the_source_had_it, row, columns)) for row in rows]


class TestSQLite(TargetConformance):
    @pytest.fixture
    def driver(self, tmp_path):
        with closing(SQLiteDriver(tmp_path / "shop.db")) as driver:
            yield driver


@pytest.mark.heavy
class TestPostgres(TargetConformance):
    @pytest.fixture(params=["known", "unknown"])
    def driver(self, request, target, monkeypatch):
        """As "unknown" it gets the standard SQL that an engine such as Teradata would."""
        if request.param == "unknown":
            monkeypatch.setattr(backends, "PostgreSQL", backends.GenericDialect)
        url = target.url.replace("postgresql:", "sql+postgresql+psycopg:")
        with closing(ReadBy(url, PostgresDriver(target))) as driver:
            yield driver


@pytest.mark.heavy
class TestMariaDB(TargetConformance):
    @pytest.fixture
    def driver(self, mariadb_target):
        url = mariadb_target.url.replace("mariadb:", "sql+mysql+pymysql:")
        with closing(ReadBy(url, MySQLDriver(mariadb_target))) as driver:
            yield driver
