"""The sql+ source, on real PostgreSQL and MariaDB."""

import gc
import sqlite3
import threading
from contextlib import closing
from urllib.parse import urlsplit

import pytest

import tailrace
from tailrace.conformance.source_suite.follower import Follower, needs, publish
from tailrace.conformance.source_suite.threads import watching_threads
from tailrace.model.batch import Op
from tailrace.model.connector import Endpoint
from tailrace.model.errors import Stopped, TailraceError, UsageError
from tailrace.model.schema import Kind
from tailrace.sources.generic import CONNECTOR
from tailrace.sources.generic.database import Database
from tests.harness.compare import assert_equal
from tests.harness.waiting import wait_until

LOCKS = {
    "postgresql": ("LOCK items", "pg_stat_activity WHERE wait_event_type = 'Lock' AND datname = current_database()"),
    "mysql": ("LOCK TABLES items WRITE", "information_schema.processlist WHERE state LIKE 'Waiting for table%'"),
}


def open_source(url, **options):
    return closing(CONNECTOR.create(Endpoint(url, CONNECTOR.options(poll="50ms", **options), "shop")))


@pytest.mark.heavy
@pytest.mark.parametrize("dialect", LOCKS)
@pytest.mark.parametrize("closed", ["stream", "source"])
def test_closing_breaks_off_a_look_that_waits_on_the_database(any_sql, cleanup, dialect, closed):
    database, (lock, waiting) = any_sql(dialect), LOCKS[dialect]
    database.sql("CREATE TABLE items (id int PRIMARY KEY)")
    with watching_threads() as threads, open_source(database.generic_url) as source:
        publish(source, "items")
        follower = cleanup.enter_context(closing(Follower(source, source.head())))
        with closing(database.connect(autocommit=False)) as holder:
            holder.cursor().execute(lock)
            wait_until(lambda: follower.read() and database.sql(f"SELECT 1 FROM {waiting}"), "the look", interval=0)
            assert threads.alive()
            (follower if closed == "stream" else source).close()
            assert not threads.alive()
    with open_source(database.generic_url) as source:
        assert "refused" not in needs(source, "items")[0].table.fingerprint


@pytest.mark.heavy
@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("dialect", LOCKS)
def test_a_read_that_is_broken_off_prints_no_traceback(any_sql, monkeypatch, caplog, dialect):
    monkeypatch.setattr("tailrace.drivers.dbapi.CHUNK_BYTES", 1000)
    database = any_sql(dialect)
    numbers = {"postgresql": "generate_series(1, 20000) seq", "mysql": "seq_1_to_20000"}[dialect]
    database.sql(f"CREATE TABLE items AS SELECT seq AS id, repeat('x', 1000) AS body FROM {numbers}")
    with open_source(database.generic_url) as source:
        (table,) = source.catalog()
        left, cut = (source.read_copy(table, table.layout) for _ in range(2))
        assert next(left) and next(cut)
        source.close()
        left.close()
        with pytest.raises(Stopped):
            list(cut)
    gc.collect()
    assert not [record for record in caplog.records if record.exc_info]


@pytest.mark.heavy
def test_a_float_of_mysql_keeps_every_digit(any_sql):
    database = any_sql("mysql")
    database.sql("CREATE TABLE items (id int PRIMARY KEY, single float, scaled float(7, 2), wide double)")
    database.sql("INSERT INTO items VALUES (1, 1234567, 12.34, 0.10000000149011612), (2, 0.1, NULL, 0.1)")
    with open_source(database.generic_url) as source:
        (table,) = source.catalog()
        pieces = list(source.read_copy(table, table.layout))
    found = [tuple(rows.row(at, table.layout).values()) for rows in pieces for at in range(len(rows))]
    assert found == [("1", "1234567", "12.34", "0.10000000149011612"), ("2", "0.1", None, "0.1")]


AUTUMN = """
    INSERT IGNORE INTO mysql.time_zone VALUES (9001, 'N');
    INSERT IGNORE INTO mysql.time_zone_name VALUES ('Autumn', 9001);
    INSERT IGNORE INTO mysql.time_zone_transition_type VALUES (9001, 0, 7200, 1, 'S'), (9001, 1, 3600, 0, 'W');
    INSERT IGNORE INTO mysql.time_zone_transition VALUES (9001, 0, 0), (9001, 1792890000, 1)
"""
"""A zone whose clocks go back at 2026-10-25 01:00 UTC."""


@pytest.mark.heavy
def test_a_timestamp_of_mysql_keeps_its_moment_in_the_repeated_hour(any_sql):
    database = any_sql("mysql")
    database.script(AUTUMN)
    database.sql("CREATE TABLE items (id int PRIMARY KEY, moment timestamp(6) NULL, local datetime)")
    database.script("""
        SET time_zone = '+00:00', sql_mode = '';
        INSERT INTO items VALUES (1, '2026-10-25 00:30:00.000001', '2026-10-25 02:30:00'),
            (2, '2026-10-25 01:30:00', NULL), (3, NULL, NULL), (4, 0, NULL)""")
    with open_source(f"{database.generic_url}?init_command=SET time_zone='Autumn'") as source:
        (table,) = source.catalog()
        pieces = list(source.read_copy(table, table.layout))
    assert [column.type.kind for column in table.columns[1:]] == [Kind.TIMESTAMPTZ, Kind.TIMESTAMP]
    assert [tuple(rows.row(at, table.layout).values()) for rows in pieces for at in range(len(rows))] == [
        ("1", "2026-10-25 00:30:00.000001+00", "2026-10-25 02:30:00"),
        ("2", "2026-10-25 01:30:00+00", None),
        ("3", None, None),
        ("4", "0000-00-00 00:00:00+00", None),
    ]
    with open_source(f"{database.generic_url}?init_command=SET time_zone='-05:00'") as source:
        (table,) = source.catalog()
        (rows,) = source.read_copy(table, ["moment"])
    assert rows.row(1, ["moment"]) == {"moment": "2026-10-24 20:30:00"}


def test_the_suite_notices_a_thread_that_is_left_running(cleanup, monkeypatch):
    cleanup.callback((free := threading.Event()).set)
    monkeypatch.setattr(Database, "identity", lambda _: threading.Thread(target=free.wait).start())
    leaky = CONNECTOR.create(Endpoint("sql+sqlite://", CONNECTOR.options(), "shop"))
    with pytest.raises(AssertionError, match="outlived"), watching_threads(), closing(leaky):
        leaky.identity()


def generic_url(source):
    return source.url.replace("postgresql://", "sql+postgresql+psycopg://")


def test_a_table_whose_policy_hides_rows_is_refused(source):
    role = urlsplit(source.url).path.strip("/") + "_reader"
    source.script(f"""CREATE ROLE {role}; CREATE TABLE items (id int PRIMARY KEY); INSERT INTO items VALUES (1);
        GRANT SELECT ON items TO {role}; ALTER TABLE items ENABLE ROW LEVEL SECURITY""")
    with open_source(f"{generic_url(source)}?options=-crole%3D{role}") as reader:
        (problem,) = reader.check(needs(reader, "items"))
    assert "row-level security" in problem.message and not problem.warning


def test_a_target_that_is_ahead_loads_a_table_whose_cursor_the_oldest_position_lacks(source):
    for table in ("items", "others"):
        source.sql(f"CREATE TABLE {table} (id int PRIMARY KEY, changed timestamp)")
    with open_source(generic_url(source), cursor="changed") as first:
        publish(first, "items")
        with closing(Follower(first, behind := first.head())) as follower:
            publish(first, "items", "others")
            follower.catch_up()
    with open_source(generic_url(source), cursor="changed") as second:
        publish(second, "items", "others")
        loaded = second.snapshot().position
        with closing(Follower(second, behind, shared_marks=False)) as again:
            (change,) = again.catch_up()
    assert (change.table, change.op) == ("public.others", Op.STALE)
    assert follower.position.mark < change.mark <= loaded.mark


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
