"""The sql+ source, on real PostgreSQL and MariaDB."""

import sqlite3
import threading
from contextlib import closing, contextmanager

import pytest

import tailrace
from tailrace.conformance.follower import Follower, needs, publish
from tailrace.conformance.source_threads import watching_threads
from tailrace.conformance.sources import Capability, SourceConformance, SourceDriver, Writer
from tailrace.model.connector import Endpoint
from tailrace.model.errors import TailraceError, UsageError
from tailrace.sources.generic import CONNECTOR
from tailrace.sources.generic.database import Database
from tests.harness.compare import assert_equal
from tests.harness.waiting import wait_until
from tests.servers.mysql import MariaDBServer
from tests.sources.vendors.narrowed import narrowed

SAMPLES = {
    "postgresql": [
        ("bigint", "-9223372036854775808"),
        ("numeric(30,3)", "123456789012345678901234567.500"),
        ("double precision", "0.30000000000000004"),
        ("boolean", "t"),
        ("text", "é'%s :a\n"),
        ("bytea", r"\x00ff"),
        ("timestamptz", "2030-01-02 03:04:50.1+00"),
        ("time", "03:04:00"),
        ("json", '{"a":  1.10}'),
        ("int[]", "{1,NULL}"),
        ("interval", "1 mon 2 days"),
        ("uuid", "6f9619ff-8b86-d011-b42d-00c04fc964ff"),
    ],
    "mysql": [
        ("bigint unsigned", "18446744073709551615"),
        ("decimal(30,3)", "123456789012345678901234567.500"),
        ("double", "0.30000000000000004"),
        ("text", "é'%s :a\n"),
        ("datetime(6)", "2030-01-02 03:04:50.1"),
        ("time", "03:04:00"),
        ("date", "2030-01-02"),
        ("enum('a','b')", "b"),
    ],
}


@pytest.fixture(scope="module")
def mariadb():
    with MariaDBServer() as server:
        yield server


@pytest.fixture(params=["postgresql", "mysql"])
def database(request, cleanup):
    if request.param == "postgresql":
        database, driver = request.getfixturevalue("source"), "postgresql+psycopg"
    else:
        database, driver = cleanup.enter_context(request.getfixturevalue("mariadb").create_database()), "mysql+pymysql"
    database.engine, database.generic_url = request.param, f"sql+{driver}://{database.url.partition('://')[2]}"
    return database


class SqlWriter(Writer):
    def __init__(self, cursor, touch):
        self.cursor, self.touch = cursor, touch

    def insert(self, table, rows):
        self.cursor.executemany(f"INSERT INTO {table} (id, body) VALUES (%s, %s)", rows)

    def update(self, table, id_, to):
        self.cursor.execute(f"UPDATE {table} SET id = %s, body = %s {self.touch} WHERE id = %s", [*to, id_])

    def delete(self, table, id_):
        self.cursor.execute(f"DELETE FROM {table} WHERE id = %s", [id_])

    def truncate(self, table):
        self.cursor.execute(f"DELETE FROM {table}")


class Comparing(SourceDriver):
    lacks = frozenset(
        {Capability.EVERY_CHANGE, Capability.FOOTPRINT, Capability.LOSE_LOG}
        | {Capability.LOCATE_POSITION, Capability.LOCATE_TIME, Capability.TRANSACTION_MARKS}
    )
    options, stamp, touch = {"max_deletes": "100%", "poll": "50ms"}, "", ""

    def __init__(self, database):
        self.database = database

    def open(self, task):
        return CONNECTOR.create(Endpoint(self.database.generic_url, CONNECTOR.options(**self.options), task))

    def create(self, table, keyed=True):
        self.database.sql(f"CREATE TABLE {table} (id int {'PRIMARY KEY' * keyed}, body text {self.stamp})")

    @contextmanager
    def begin(self):
        with closing(self.database.connect(autocommit=False)) as connection:
            yield SqlWriter(connection.cursor(), self.touch)
            connection.commit()

    def create_samples(self, table):
        columns = ", ".join(f"c{at} {type_}" for at, (type_, _) in enumerate(SAMPLES[self.database.engine]))
        self.database.sql(f"CREATE TABLE {table} ({columns} {self.stamp}, PRIMARY KEY (c0))")

    def insert_samples(self, table):
        texts = [text for _, text in SAMPLES[self.database.engine]]
        names = ", ".join(f"c{at}" for at in range(len(texts)))
        self.database.sql(f"INSERT INTO {table} ({names}) VALUES ({', '.join(['%s'] * len(texts))})", texts)
        self.database.sql(f"INSERT INTO {table} (c0) VALUES (2)")
        return [tuple(texts), ("2", *[None] * (len(texts) - 1))]

    def footprint(self):
        with self.database.reading() as reader:
            return dict(reader.tables)

    def drop_column(self, table, column):
        self.database.sql(f"ALTER TABLE {table} DROP COLUMN {column}")


class Polling(Comparing):
    lacks = frozenset(Capability) - {Capability.CONCURRENT_WRITERS}
    sees_deletes, repeats, options = False, True, {"cursor": "changed"}
    stamp, touch = ", changed timestamp(6) DEFAULT current_timestamp(6)", ", changed = current_timestamp(6)"

    def open(self, task):
        return narrowed(super().open(task), "changed")


class TestComparing(SourceConformance):
    @pytest.fixture
    def driver(self, database):
        return Comparing(database)


class TestCursor(SourceConformance):
    @pytest.fixture
    def driver(self, database):
        return Polling(database)


@pytest.mark.heavy
@pytest.mark.parametrize("closed", ["stream", "source"])
def test_closing_breaks_off_a_look_that_waits_on_the_database(database, cleanup, closed):
    driver = Comparing(database)
    driver.create("items")
    lock, waiting = {
        "postgresql": (
            "LOCK items",
            "pg_stat_activity WHERE wait_event_type = 'Lock' AND datname = current_database()",
        ),
        "mysql": ("LOCK TABLES items WRITE", "information_schema.processlist WHERE state LIKE 'Waiting for table%'"),
    }[database.engine]
    with watching_threads() as threads, closing(driver.open("shop")) as source:
        publish(source, "items")
        follower = cleanup.enter_context(closing(Follower(source, source.head())))
        with closing(database.connect(autocommit=False)) as holder:
            holder.cursor().execute(lock)
            wait_until(lambda: follower.read() and database.sql(f"SELECT 1 FROM {waiting}"), "the look", interval=0)
            assert threads.alive()
            (follower if closed == "stream" else source).close()
            assert not threads.alive()
    with closing(driver.open("shop")) as source:
        assert "refused" not in needs(source, "items")[0].table.fingerprint


def test_the_suite_notices_a_thread_that_is_left_running(cleanup, monkeypatch):
    cleanup.callback((free := threading.Event()).set)
    monkeypatch.setattr(Database, "identity", lambda _: threading.Thread(target=free.wait).start())
    leaky = CONNECTOR.create(Endpoint("sql+sqlite://", CONNECTOR.options(), "shop"))
    with pytest.raises(AssertionError, match="outlived"), watching_threads(), closing(leaky):
        leaky.identity()


def generic_url(source):
    return source.url.replace("postgresql://", "sql+postgresql+psycopg://")


def generic_task(source, target, **options):
    return {"name": "shop", "source": {"url": generic_url(source), **options}, "target": target.url}


def test_copies_see_deletes_and_awkward_names(source, duckdb_target):
    source.script("""CREATE TABLE "100% :odd" ("select" int PRIMARY KEY, "a ""b"" %s" text);
        INSERT INTO "100% :odd" SELECT g, g FROM generate_series(1, 50) g""")
    task = generic_task(source, duckdb_target)
    tailrace.run(task, until_caught_up=True)
    source.script("""DELETE FROM "100% :odd" WHERE "select" < 4; UPDATE "100% :odd" SET "a ""b"" %s" = NULL""")
    tailrace.run(task, until_caught_up=True)
    assert_equal(source, duckdb_target)


def test_a_cursor_survives_nulls_and_the_future_and_repair_finds_deletes(source, duckdb_target):
    source.script("""CREATE TABLE timed (id int PRIMARY KEY, changed timestamptz);
        CREATE TABLE counted (id int PRIMARY KEY, version bigint);
        INSERT INTO timed VALUES (1, '2999-01-01'), (2, now()); INSERT INTO counted VALUES (1, 5000)""")
    task = generic_task(source, duckdb_target, cursor=["changed", "VERSION"])
    tailrace.run(task, until_caught_up=True)
    source.script("""INSERT INTO timed VALUES (3, now() - interval '1 minute'), (4, NULL);
        INSERT INTO counted VALUES (2, 4500), (3, 5001); CREATE TABLE later AS TABLE timed;
        ALTER TABLE later ADD PRIMARY KEY (id)""")
    tailrace.run(task, until_caught_up=True)
    assert_equal(source, duckdb_target)
    source.sql("DELETE FROM timed WHERE id = 2")
    assert not tailrace.verify(task)["equal"]
    tailrace.verify(task, repair=True)
    assert_equal(source, duckdb_target)


@pytest.mark.parametrize(
    ("columns", "options", "words"),
    [
        ("id int, changed timestamp", {}, "no primary key"),
        ("id int PRIMARY KEY", {}, "no column changed"),
        ("id int PRIMARY KEY, changed text", {}, "not a time"),
        ("id int PRIMARY KEY, changed int", {"overlap": "5m"}, "a count"),
    ],
)
def test_a_table_that_a_cursor_cannot_follow_is_refused(tmp_path, duckdb_target, columns, options, words):
    with closing(sqlite3.connect(tmp_path / "shop.db")) as connection:
        connection.execute(f"CREATE TABLE items ({columns})")
    source = {"url": f"sql+sqlite:///{tmp_path}/shop.db", "cursor": "changed", **options}
    with pytest.raises(TailraceError, match=words):
        tailrace.run({"name": "shop", "source": source, "target": duckdb_target.url}, until_caught_up=True)


@pytest.mark.parametrize(("url", "words"), [("sql://x", "sql\\+ and then"), ("sql+nosuch://x/y", "no dialect nosuch")])
def test_a_wrong_url_is_named(url, words):
    with pytest.raises(UsageError, match=words):
        CONNECTOR.create(Endpoint(url, CONNECTOR.options(), "shop"))
