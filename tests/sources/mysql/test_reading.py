"""What a step of a mend reads."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

import tailrace
from tailrace.conformance.source_suite.follower import table_named
from tailrace.drivers.mysql.connection import Connection
from tailrace.model.errors import Transient
from tailrace.model.scope import Range, Scope, rows_with
from tailrace.sources.mysql import reading
from tests.harness.waiting import wait_until
from tests.servers.mysql import MariaDBServer

KEYS = {
    "bigint unsigned": "1, 18446744073709551613, 18446744073709551614, 18446744073709551615",
    "decimal(30, 10)": "-1.5, 0, 10000000000000000.0000000001, 10000000000000000.0000000002",
    "varchar(9) CHARACTER SET latin1 COLLATE latin1_swedish_ci": r"'a', 'B''%', 'é\\', 'Ö'",
    "varchar(9) CHARACTER SET utf8mb4 COLLATE utf8mb4_bin": "'a', 'A', '😀', '😁'",
    "varchar(9) CHARACTER SET cp932": "'a', X'ED40', X'8790', X'82A0'",
    "varbinary(4)": "X'', X'00', X'5C27', X'FF'",
    "enum('z', '1', 'a', 'm')": "'z', '1', 'a', 'm'",
    "timestamp(3)": "'2030-01-01', '2030-01-01 00:00:00.001', '2031-01-01', '2032-01-01'",
}


def read(taken, table, scope):
    pieces = [rows for part in taken.parts_in(table, ["k"], scope) for rows in part()]
    return Counter(value for rows in pieces for value in rows.column("k").to_pylist())


def test_ranges_cover_each_row_once_and_keys_are_found_by_their_text(database, open_source):
    for number, (type_, values) in enumerate(KEYS.items()):
        database.sql(f"CREATE TABLE t{number} (k {type_}, n int, PRIMARY KEY (k, n))")
        rows = ", ".join(f"({value}, {n})" for value in values.split(", ") for n in range(3))
        database.sql(f"INSERT INTO t{number} VALUES {rows}")
    source = open_source(database.url)
    with closing(source.reading(source.head(), lambda: True)) as taken:
        for number, type_ in enumerate(KEYS):
            table = table_named(source, f"t{number}")
            whole = read(taken, table, Scope())
            assert list(whole.values()) == [3] * 4, type_
            for key in whole:
                assert read(taken, table, rows_with(["k"], [[key]])) == {key: 3}, type_
            steps = []
            low = None
            while (high := taken.cut(table, Scope((Range("k", low),)), "k", 2)) is not None:
                steps.append(read(taken, table, Scope((Range("k", low, high),))))
                low = high
            steps.append(read(taken, table, Scope((Range("k", low),))))
            assert sum(steps, Counter()) == whole, type_
            assert len(steps) == (1 if "enum" in type_ or "cp932" in type_ else 4), type_


def test_a_reading_passes_an_open_transaction_and_is_not_dated_after_the_next_commit(database, open_source):
    database.script("CREATE TABLE t (k int PRIMARY KEY); INSERT INTO t VALUES (1)")
    source = open_source(database.url)
    with database.connect(autocommit=False) as batch_job:
        batch_job.query("INSERT INTO t VALUES (2)")
        with closing(source.reading(source.head(), lambda: True)) as taken:
            batch_job.rollback()
            database.sql("INSERT INTO t VALUES (3)")
            assert read(taken, table_named(source, "t"), Scope()) == {"1": 1}
    with closing(source.changes(taken.position)) as stream:
        (batch,) = wait_until(lambda: stream.read(0.01).batches, "the next commit")
    assert 0 <= batch.times[0] - taken.time < 60 * 10**6


@pytest.mark.heavy
def test_a_reading_waits_only_for_commits_that_the_stream_has_delivered(cleanup, open_source, monkeypatch):
    monkeypatch.setattr(reading, "_VISIBLE_SECONDS", 0.3)
    server = cleanup.enter_context(MariaDBServer(settings={"rpl-semi-sync-master-wait-point": "AFTER_SYNC"}))
    database = server.create_database()
    database.sql("CREATE TABLE t (k int PRIMARY KEY)")
    source = open_source(database.url)
    before = source.head()
    database.sql("SET GLOBAL rpl_semi_sync_master_timeout = 200000, GLOBAL rpl_semi_sync_master_enabled = ON")
    with ThreadPoolExecutor(1) as pool:
        try:
            pool.submit(database.sql, "INSERT INTO t VALUES (1)")
            wait_until(lambda: source.head() > before, "the commit to be logged")
            source.reading(before, lambda: True).close()
            with pytest.raises(Transient, match="visible"):
                source.reading(source.head(), lambda: True)
        finally:
            database.sql("SET GLOBAL rpl_semi_sync_master_enabled = OFF")
    with closing(source.reading(source.head(), lambda: True)) as taken:
        assert read(taken, table_named(source, "t"), Scope()) == {"1": 1}


@pytest.mark.heavy
@pytest.mark.parametrize("engine", ["mysql"])
def test_without_gtids_a_verification_locks_only_the_table_that_it_reads(
    database, duckdb_target, turn_gtids_off, monkeypatch
):
    def run(connection, statement, parameters=None):
        statements.append(statement)
        return original(connection, statement, parameters)

    turn_gtids_off()
    tables = 6
    for number in range(tables):
        database.script(f"CREATE TABLE t{number} (id int PRIMARY KEY); INSERT INTO t{number} VALUES (1)")
    task = {"name": "shop", "source": database.url, "target": duckdb_target.url}
    tailrace.run(task, until_caught_up=True)
    statements = []
    original = Connection.run
    monkeypatch.setattr(Connection, "run", run)
    assert tailrace.verify(task)["equal"]
    assert tables <= sum(statement.startswith("LOCK TABLES") for statement in statements) < 2 * tables
    connections = sum("SESSION sql_safe_updates" in statement for statement in statements)
    assert connections <= 3 * tables + 25
