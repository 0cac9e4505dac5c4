from contextlib import contextmanager

import pytest

from tailrace.conformance.sources import SourceConformance, SourceDriver, Writer
from tailrace.model.connector import Endpoint
from tailrace.sources.postgres import CONNECTOR

SAMPLES = [
    ("int", "1", "1"),
    ("bool", "yes", "t"),
    ("numeric(6,3)", "1.5", "1.500"),
    ("float8", "0.30000000000000004", "0.30000000000000004"),
    ("text", '\ufeff"a",\r\n\\.\n', '\ufeff"a",\r\n\\.\n'),
    ("text", "", ""),
    ("char(3)", "a", "a  "),
    ("bytea", r"\000\377", r"\x00ff"),
    ("date", "0044-03-15 BC", "0044-03-15 BC"),
    ("timestamptz", "2030-01-02 04:04:05.5+01", "2030-01-02 03:04:05.5+00"),
    ("interval", "P1Y2M-3DT4H", "1 year 2 mons -3 days +04:00:00"),
    ("text[]", '{"a", b c}', '{a,"b c"}'),
]


class PostgresWriter(Writer):
    def __init__(self, connection):
        self.cursor = connection.cursor()

    def insert(self, table, rows):
        self.cursor.executemany(f"INSERT INTO {table} VALUES (%s, %s)", rows)

    def update(self, table, id_, to):
        self.cursor.execute(f"UPDATE {table} SET id = %s, body = %s WHERE id = %s", [*to, id_])

    def delete(self, table, id_):
        self.cursor.execute(f"DELETE FROM {table} WHERE id = %s", [id_])

    def truncate(self, table):
        self.cursor.execute(f"TRUNCATE {table}")


class PostgresDriver(SourceDriver):
    def __init__(self, database):
        self.database = database
        for setting in ("DateStyle = German", "TimeZone = 'Asia/Tokyo'", "bytea_output = escape"):
            database.sql(f"ALTER DATABASE {database.name} SET {setting}")

    def open(self, task):
        return CONNECTOR.create(Endpoint(self.database.url, CONNECTOR.options(), task))

    def create(self, table, keyed=True):
        self.database.sql(f"CREATE TABLE {table} (id int {'PRIMARY KEY' if keyed else ''}, body text)")

    @contextmanager
    def begin(self):
        with self.database.connect(autocommit=False) as connection:
            yield PostgresWriter(connection)

    def create_samples(self, table):
        columns = ", ".join(f"c{i} {type_}" for i, (type_, _, _) in enumerate(SAMPLES))
        self.database.sql(f"CREATE TABLE {table} ({columns}, PRIMARY KEY (c0))")

    def insert_samples(self, table):
        _, written, canonical = zip(*SAMPLES, strict=True)
        nulls = ("2", *[None] * (len(SAMPLES) - 1))
        for row in (written, nulls):
            self.database.sql(f"INSERT INTO {table} VALUES ({', '.join(['%s'] * len(row))})", row)
        return [canonical, nulls]

    def footprint(self):
        relations = self.database.sql("SELECT oid, relreplident FROM pg_class ORDER BY oid")
        return relations, self.database.slots(), self.database.publications()

    def drop_column(self, table, column):
        self.database.sql(f"ALTER TABLE {table} DROP COLUMN {column}")

    def lose_log(self):
        self.database.drop_slots()


class TestPostgres(SourceConformance):
    @pytest.fixture
    def driver(self, source):
        return PostgresDriver(source)
