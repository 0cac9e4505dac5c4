"""Whole tasks from PostgreSQL."""

import pytest

from tests.harness.bank import Bank
from tests.harness.compare import wait_equal
from tests.harness.crash import SEED, CrashDrill
from tests.servers import mysql_database


class Unqualified:
    """The auditor names tables by the source's schema, which the target does not have."""

    def __init__(self, reader):
        self.tables, self.rows, self._query = reader.tables, reader.rows, reader.query

    def query(self, statement):
        return self._query(statement.replace("public.", ""))


@pytest.mark.heavy
def test_crash_drill(source, mariadb_target, make_task, monkeypatch):
    reader = mysql_database.MySQLReader
    monkeypatch.setattr(mysql_database, "MySQLReader", lambda *arguments: Unqualified(reader(*arguments)))
    mariadb_target.schema = "public"
    with CrashDrill(make_task(source, mariadb_target), Bank(source, SEED), mariadb_target) as drill:
        drill.kill_at_every_failpoint()
        drill.kill_at_random(times=2)


@pytest.mark.heavy
def test_live_addition_shaping_and_verify(source, mysql_target, make_task):
    mysql_target.schema = "public"
    source.script("""
        CREATE TABLE accounts (id text PRIMARY KEY, region text, open bool, at timestamptz, sum numeric, pin int);
        ALTER TABLE accounts REPLICA IDENTITY FULL;
        INSERT INTO accounts
        VALUES ('a', 'EU', true, '2030-01-02 03:04:05.5+02', 1.10, 1), ('A', 'US', false, NULL, 2, 2);
        CREATE TABLE later (id int PRIMARY KEY, data bytea, ratio real);
        INSERT INTO later VALUES (1, '\\x00ff', 3.4028235e38);
    """)
    shaped = {"name": "public.accounts", "where": "region = 'EU'", "exclude": ["pin"], "derive": {"up": "upper(id)"}}
    task = make_task(source, mysql_target, tables=[shaped])
    running = task.start()
    running.wait_until(lambda: mysql_target.sql("SHOW TABLES LIKE 'accounts'"), "the first table")
    task.edit(tables=[shaped, "public.later"])
    source.script("UPDATE accounts SET region = 'EU' WHERE id = 'A'; INSERT INTO later VALUES (2, '', 0.1)")
    wait_equal(running, source, mysql_target, ["public.later"])
    task.run("verify").expect(0)
    stored = mysql_target.sql("SELECT id, up, open, CAST(at AS CHAR), sum FROM accounts ORDER BY id")
    assert stored == [("A", "A", 0, None, "2"), ("a", "A", 1, "2030-01-02 01:04:05.500000", "1.10")]
    mysql_target.sql("UPDATE accounts SET region = 'eu' WHERE id = 'a'")
    task.run("verify").expect(3)
    task.run("verify", "--repair")
    running.wait_until(lambda: mysql_target.sql("SELECT DISTINCT region FROM accounts") == [("EU",)], "the repair")
    running.stop()
