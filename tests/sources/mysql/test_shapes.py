"""Lookups and aggregates through what MySQL logs as DDL, or does not log at all."""

import logging

import pytest

from tests.harness.live import live
from tests.shape.test_lookups import catch_up, rows_read

TABLES = """
    CREATE TABLE parent (id int PRIMARY KEY, name varchar(20));
    CREATE TABLE child (id int PRIMARY KEY, parent int NOT NULL, n int,
                        FOREIGN KEY (parent) REFERENCES parent (id) ON DELETE CASCADE ON UPDATE CASCADE);
    INSERT INTO parent VALUES (1, 'a'), (2, 'b'), (3, 'c');
    INSERT INTO child VALUES (10, 1, 1), (11, 1, 2), (20, 2, 4), (30, 3, 8);
"""


@pytest.mark.heavy
def test_a_cascade_recounts_its_groups(database, target, make_task, caplog, engine):
    caplog.set_level(logging.INFO)
    database.script(TABLES)
    totals = {"name": "child", "aggregate": {"by": ["parent"], "columns": {"total": "sum(n)"}}}
    with live(make_task(database, target, tables=[totals])) as running:
        rows_read(caplog)
        database.script("UPDATE parent SET id = 4 WHERE id = 1; DELETE FROM parent WHERE id = 2")
        running.sync()
        # MySQL 9 logs the children's own changes.
        assert rows_read(caplog) == (0 if engine == "mysql9" else 2)
        database.sql("INSERT INTO child VALUES (40, 4, 16)")
        running.sync()
    assert target.sql(f"SELECT parent, total FROM {database.name}.child ORDER BY 1") == [(3, 8), (4, 19)]


@pytest.mark.heavy
@pytest.mark.parametrize("ddl", ["ADD city varchar(20) FIRST", "ADD INDEX (name)"])
def test_ddl_on_a_reference_during_a_stop_raises_no_doubt(database, target, make_task, caplog, ddl):
    caplog.set_level(logging.INFO)
    database.script(TABLES)
    child = {"name": "child", "lookup": [{"table": "parent", "match": {"parent": "id"}, "take": {"name": "name"}}]}
    task = make_task(database, {"url": target.url, "mode": "changes"}, tables=[child])
    catch_up(task)
    caplog.clear()
    database.script(f"""
        UPDATE child SET n = 0 WHERE id = 10;
        UPDATE parent SET name = 'x' WHERE id = 1;
        UPDATE child SET n = 1 WHERE id = 10;
        ALTER TABLE parent {ddl};
        UPDATE parent SET name = 'y' WHERE id = 1;
        UPDATE child SET n = 2 WHERE id = 10""")
    catch_up(task)
    assert "doubt" not in caplog.text
    updates = target.sql(f"SELECT n, name FROM {database.name}.child WHERE _op = 'update' ORDER BY _seq")
    assert updates == [(0, "a"), (1, "x"), (2, "y")]
