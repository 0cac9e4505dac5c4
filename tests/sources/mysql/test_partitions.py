"""Rows that leave or enter with a partition are in its scope, and few others are."""

import logging

import pytest

import tailrace
from tailrace.model.scope import Range, Scope, rows_with
from tailrace.sources.mysql.ddl import history

NULL = rows_with(["c"], [[None]])
WHOLE = Scope()


def between(low, high, includes_high=False):
    return Scope((Range("c", low, high, includes_high),))


def ranges(expression, *bounds):
    partitions = ", ".join(f"PARTITION p{n} VALUES LESS THAN ({bound})" for n, bound in enumerate(bounds))
    return f"RANGE {expression} ({partitions})"


LISTS = "(PARTITION p0 VALUES IN (2030, NULL), PARTITION p1 VALUES IN (2031, 2033))"
DAYS = ranges("(TO_DAYS(c))", "TO_DAYS('2030-01-01')", "TO_DAYS('2030-02-01')")
CASES = [
    ("int", ranges("(c)", -5, 20, 30), "DROP PARTITION p0", [between(None, "-5"), NULL]),
    (
        "int",
        ranges("(c)", 1, 2, 3, 4),
        "DROP PARTITION p1 | TRUNCATE PARTITION p2",
        [between("1", "2"), between("1", "3")],
    ),
    ("int", ranges("(c)", 1, 2, 3), "TRUNCATE PARTITION P1, p2", [between("1", "2"), between("2", "3")]),
    ("int", ranges("(c)", 1, 2), "TRUNCATE PARTITION ALL", [WHOLE]),
    ("int", ranges("(c DIV 10)", 1, 2), "DROP PARTITION p1", [WHOLE]),
    ("int", ranges("COLUMNS (c, id)", "1, 5", "2, 5"), "DROP PARTITION p1", [between("1", "2", True)]),
    (
        "int",
        ranges("(c)", 1, 9),
        """REORGANIZE PARTITION p1 INTO (PARTITION a VALUES LESS THAN (5), PARTITION b VALUES LESS THAN MAXVALUE)
           | TRUNCATE PARTITION b""",
        [between("5", None)],
    ),
    ("date", DAYS, "DROP PARTITION p1", [between("2030-01-01", "2030-02-01")]),
    (
        "datetime",
        DAYS,
        "ADD PARTITION (PARTITION p2 VALUES LESS THAN (TO_DAYS('2030-03-01'))) | DROP PARTITION p2",
        [between("2030-02-01 00:00:00", "2030-03-01 00:00:00")],
    ),
    ("date", ranges("(YEAR(c))", 2030, 2031), "DROP PARTITION p1", [between("2030-01-01", "2031-01-01")]),
    ("date", ranges("COLUMNS (c)", "'2030-01-01'", "MAXVALUE"), "DROP PARTITION p1", [between("2030-01-01", None)]),
    (
        "datetime",
        ranges("(TO_SECONDS(c))", "TO_SECONDS('2030-01-01 06:00:00')", "TO_SECONDS('2030-01-01 12:00:00')"),
        "DROP PARTITION p1",
        [between("2030-01-01 06:00:00", "2030-01-01 12:00:00")],
    ),
    (
        "timestamp NULL",
        ranges("(UNIX_TIMESTAMP(c))", 86400, 90000),
        "DROP PARTITION p1",
        [between("1970-01-02 00:00:00+00", "1970-01-02 01:00:00+00")],
    ),
    ("varchar(20)", ranges("COLUMNS (c)", "'2030-01-01'", "'5'"), "DROP PARTITION p1", [WHOLE]),
    ("int", f"LIST (c) {LISTS}", "DROP PARTITION p1", [rows_with(["c"], [["2031"], ["2033"]])]),
    (
        "int",
        f"LIST (c) {LISTS}",
        "REORGANIZE PARTITION p1 INTO (PARTITION a VALUES IN (2031), PARTITION b VALUES IN (2033))",
        [],
    ),
    ("date", f"LIST (YEAR(c)) {LISTS}", "TRUNCATE PARTITION p0", [between("2030-01-01", "2031-01-01"), NULL]),
    ("int", "HASH (c) PARTITIONS 2", "TRUNCATE PARTITION p0", [WHOLE]),
    ("int", ranges("(c)", 1, 2), "EXCHANGE PARTITION p1 WITH TABLE spare", [between("1", "2")]),
]


@pytest.mark.heavy
def test_scopes(database, open_source, monkeypatch):
    monkeypatch.setattr(history, "_PATIENCE_SECONDS", 0)
    source = open_source(database.url)
    database.sql("CREATE TABLE spare (id int, c int)")
    for number, (type_, partitioning, _, _) in enumerate(CASES):
        database.sql(f"CREATE TABLE t{number} (id int, c {type_}) PARTITION BY {partitioning}")
    old = {table.name.name: table for table in source.tables()}
    after = source.head()
    for number, (_, _, steps, _) in enumerate(CASES):
        for step in steps.split("|"):
            database.sql(f"ALTER TABLE t{number} {step}")
    through = source.head()
    new = {table.name.name: table for table in source.tables()}
    for number, (_, partitioning, steps, scopes) in enumerate(CASES):
        doubts = source.alteration(old[f"t{number}"], new[f"t{number}"], after, through).doubts
        assert [doubt.scope for doubt in doubts] == scopes, (partitioning, steps)
        assert all(doubt.reason.startswith("partition ") for doubt in doubts)


@pytest.mark.soak
@pytest.mark.parametrize("engine", ["mariadb"])
def test_impossible_dates_leave_with_the_partition_that_held_them(database, mysql_target):
    listed = "LIST (TO_DAYS(c)) (PARTITION p0 VALUES IN (NULL), PARTITION p1 VALUES IN (TO_DAYS('2030-01-05')))"
    for name, partitioning in (("ranged", DAYS), ("listed", listed)):
        database.script(f"""
            SET sql_mode = '';
            CREATE TABLE {name} (id int, c date, PRIMARY KEY (id, c)) PARTITION BY {partitioning};
            INSERT INTO {name} VALUES (1, '2031-00-00'), (2, '2030-01-05')
        """)
    task = {"name": "dates", "source": database.url, "target": mysql_target.url}
    tailrace.run(task, until_caught_up=True)
    assert len(mysql_target.sql("SELECT id FROM ranged UNION ALL SELECT id FROM listed")) == 4
    database.script("ALTER TABLE ranged DROP PARTITION p0; ALTER TABLE listed TRUNCATE PARTITION p0")
    tailrace.run(task, until_caught_up=True)
    assert list(mysql_target.sql("SELECT id FROM ranged UNION ALL SELECT id FROM listed")) == [(2,), (2,)]


@pytest.mark.soak
@pytest.mark.parametrize("engine", ["mariadb"])
def test_a_target_without_impossible_dates_mends_only_the_bounds(database, duckdb_target, caplog):
    database.script(f"""
        CREATE TABLE t (id int, c date, PRIMARY KEY (id, c)) PARTITION BY {DAYS};
        INSERT INTO t VALUES (1, '2029-01-01'), (2, '2030-01-05')
    """)
    task = {"name": "dates", "source": database.url, "target": duckdb_target.url}
    tailrace.run(task, until_caught_up=True)
    database.sql("ALTER TABLE t DROP PARTITION p0")
    caplog.set_level(logging.INFO)
    tailrace.run(task, until_caught_up=True)
    assert duckdb_target.sql(f"SELECT id FROM {database.name}.t") == [(2,)]
    assert "A part of" in caplog.text and "Every row" not in caplog.text
