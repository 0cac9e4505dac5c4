from contextlib import contextmanager

import pytest

from tailrace.conformance.sources import Capability, SourceConformance, SourceDriver, Writer
from tailrace.model.connector import Endpoint, Options
from tailrace.sources.mysql import CONNECTOR

SAMPLES = [
    ("int(5) zerofill", "1", "1"),
    ("bigint unsigned", "18446744073709551615", "18446744073709551615"),
    ("decimal(12,10) zerofill", "0.0000000001", "0.0000000001"),
    ("float(7,2)", "-1.1", "-1.1"),
    ("float", "1e6", "1e+06"),
    ("double", "0.00001", "1e-05"),
    ("bit(9)", "b'100000001'", "257"),
    ("year", "2030", "2030"),
    ("text", "'\ufeff\"a\",\\r\\n\\0'", '\ufeff"a",\r\n\0'),
    ("text", "''", ""),
    ("char(3)", "'a '", "a"),
    ("char(100)", "'é'", "é"),
    ("binary(3)", "0x00FF", r"\x00ff00"),
    ("point", "point(1, 2)", r"\x000000000101000000000000000000f03f0000000000000040"),
    ("varchar(3) CHARACTER SET latin1", "'€'", "€"),
    ("enum('a', '🙂')", "'🙂'", "🙂"),
    ("set('a', 'b', 'c')", "'c,a'", "a,c"),
    ("date", "'0001-01-02'", "0001-01-02"),
    ("time(3)", "'-100:00:00.5'", "-100:00:00.5"),
    ("datetime(6)", "'2030-01-02 03:04:00'", "2030-01-02 03:04:00"),
    ("timestamp(2) NULL", "'2030-01-02 04:04:05.5'", "2030-01-02 03:04:05.5+00"),
    ("json", """'{"a": [1, null]}'""", '{"a": [1, null]}'),
]


class MySQLWriter(Writer):
    def __init__(self, connection):
        self._execute = connection.cursor().execute
        self._execute_many = connection.cursor().executemany

    def insert(self, table, rows):
        self._execute_many(f"INSERT INTO {table} VALUES (%s, %s)", rows)

    def update(self, table, id_, to):
        self._execute(f"UPDATE {table} SET id = %s, body = %s WHERE id = {id_}", to)

    def delete(self, table, id_):
        self._execute(f"DELETE FROM {table} WHERE id = {id_}")

    def truncate(self, table):
        self._execute(f"TRUNCATE {table}")


class MySQLDriver(SourceDriver):
    lacks = frozenset({Capability.FOOTPRINT})
    tick = 1.0

    def __init__(self, database):
        self.database = database

    def open(self, task):
        return CONNECTOR.create(Endpoint(self.database.url + "?ssl_mode=disabled", Options(), task))

    def create(self, table, keyed=True):
        self.database.sql(f"CREATE TABLE {table} (id int {'PRIMARY KEY' if keyed else ''}, body mediumtext)")

    @contextmanager
    def begin(self):
        with self.database.connect(autocommit=False) as connection:
            yield MySQLWriter(connection)
            connection.commit()

    def create_samples(self, table):
        columns = "".join(f"c{index} {sample[0]}, " for index, sample in enumerate(SAMPLES))
        self.database.sql(f"CREATE TABLE {table} ({columns} PRIMARY KEY (c0))")

    def insert_samples(self, table):
        values = ", ".join(sample[1] for sample in SAMPLES)
        self.database.script(
            f"SET time_zone = '+01:00'; INSERT INTO {table} VALUES ({values}); INSERT INTO {table} (c0) VALUES (2)"
        )
        return [tuple(sample[2] for sample in SAMPLES), ("2", *[None] * (len(SAMPLES) - 1))]

    def footprint(self):
        return self.database.sql("SHOW TABLES"), self.database.sql("SHOW TRIGGERS")

    def drop_column(self, table, column):
        self.database.sql(f"ALTER TABLE {table} DROP COLUMN {column}")

    def lose_log(self):
        self.database.server.purge_log()


class TestMySQL(SourceConformance):
    @pytest.fixture
    def driver(self, database):
        return MySQLDriver(database)
