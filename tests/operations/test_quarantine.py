"""Quarantined rows: which of them are mended, and reading them again."""

import json
from dataclasses import replace

import pytest

import tailrace
from tailrace.engine.tables import unmended
from tailrace.model.checkpoint import Checkpoint, Phase, Quarantined, Rejection, TableState
from tailrace.model.destination import Destination
from tailrace.model.schema import TableName
from tailrace.operations import commands
from tailrace.operations.quarantine import Page, list_rows
from tailrace.taskfile import read_task
from tests.harness.live import live


def verdicts(report):
    found = {int((row.key or row.row)["id"]): row.mended for row in report.rows}
    assert len(found) == len(report.rows), "a row is listed twice"
    return found


def listed(task):
    return verdicts(commands.quarantined(read_task(task.path), Page(1000)))


def retried(task):
    return verdicts(commands.retry_quarantined(read_task(task.path), Page(1000)))


@pytest.fixture
def narrow(source, target, make_task):
    """The target's column holds the values of rows 1 to 3, and not those of rows 4 to 8."""
    source.sql("CREATE TABLE t (id int PRIMARY KEY, v text)")
    source.sql("INSERT INTO t SELECT n, repeat('x', n) FROM generate_series(1, 8) n")
    target.sql("CREATE TABLE t (id int PRIMARY KEY, v varchar(3))")
    return make_task(source, target, on_bad_row="quarantine")


@pytest.mark.heavy
def test_rows_are_mended_by_the_stream_and_by_a_retry(source, target, narrow, caplog):
    caplog.set_level("INFO")
    with live(narrow) as running:
        assert running.tables()["public.t"].unmended == 5
        source.sql("UPDATE t SET v = 'ok' WHERE id = 4; DELETE FROM t WHERE id = 5")
        source.sql("UPDATE t SET v = 'still long' WHERE id IN (1, 6); UPDATE t SET id = 9 WHERE id = 7")
        running.sync()
        expected = {1: False, 4: True, 5: True, 6: False, 7: True, 8: False, 9: False}
        assert listed(narrow) == expected
        assert retried(narrow) == expected
        assert running.tables()["public.t"].unmended == 4
    assert tailrace.status(narrow.path)["targets"]["default"]["tables"]["public.t"]["unmended"] == 4
    assert listed(narrow) == expected
    target.sql("ALTER TABLE t ALTER v TYPE text")
    assert retried(narrow) == dict.fromkeys(expected, True)
    assert "4 rows read, 4 written" in caplog.text
    assert target.sql("SELECT * FROM t ORDER BY id") == source.sql("SELECT * FROM t ORDER BY id")


@pytest.mark.heavy
@pytest.mark.parametrize(("mode", "identity"), [("mirror", "DEFAULT"), ("history", "FULL")])
def test_a_row_on_which_a_cast_fails_is_judged_by_its_last_change(source, target, make_task, mode, identity):
    source.sql(f"CREATE TABLE t (id int PRIMARY KEY, v text); ALTER TABLE t REPLICA IDENTITY {identity}")
    source.sql("INSERT INTO t VALUES (1, '1'), (2, '2'), (3, 'bad'), (4, 'bad')")
    tables = [{"name": "public.t", "cast": {"v": "int"}}]
    task = make_task(source, {"url": target.url, "mode": mode}, tables=tables, on_bad_row="quarantine")
    with live(task) as running:
        source.sql(
            """UPDATE t SET v = 'bad' WHERE id = 1; UPDATE t SET v = '5' WHERE id = 1;
               UPDATE t SET v = '5' WHERE id = 2; UPDATE t SET v = 'bad' WHERE id = 2;
               DELETE FROM t WHERE id = 3; INSERT INTO t VALUES (5, 'bad'); DELETE FROM t WHERE id = 5"""
        )
        running.sync()
        expected = {1: True, 2: False, 3: True, 4: False, 5: True}
        assert listed(task) == expected
        commands.reload(read_task(task.path), ["public.t"])
        assert listed(task) == expected
        source.sql("TRUNCATE t")
        assert running.sync().tables()["public.t"].unmended == 0


def test_rows_that_are_too_many_to_follow_are_still_retried_by_key(source, target, narrow, monkeypatch, caplog):
    caplog.set_level("INFO")
    monkeypatch.setattr(unmended, "MAX_FOLLOWED", 2)
    with live(narrow) as running:
        assert running.tables()["public.t"].unmended == 5
    target.sql("ALTER TABLE t ALTER v TYPE varchar(7)")
    assert retried(narrow) == {4: True, 5: True, 6: True, 7: True, 8: False}
    assert "5 rows read, 4 written" in caplog.text


@pytest.mark.heavy
def test_a_table_without_a_key_is_compared_whole(source, target, make_task):
    source.sql("CREATE TABLE t (id int, v text); ALTER TABLE t REPLICA IDENTITY FULL")
    source.sql("INSERT INTO t VALUES (1, 'a'), (2, 'bb'), (3, 'ccc')")
    target.sql("CREATE TABLE t (id int, v varchar(1))")
    task = make_task(source, target, on_bad_row="quarantine")
    tailrace.run(task.path, until_caught_up=True)
    target.sql("ALTER TABLE t ALTER v TYPE varchar(2)")
    assert retried(task) == {2: True, 3: False}
    assert tailrace.status(task.path)["targets"]["default"]["tables"]["public.t"]["unmended"] == 1


@pytest.mark.heavy
def test_the_command_pages_and_status_asks_for_attention(target, narrow):
    tailrace.run(narrow.path, until_caught_up=True)
    assert "needs attention: 5 quarantined" in narrow.run("status").expect(0).stdout
    assert "leaves out 3 of them. `--offset 2`" in narrow.run("exceptions", "--limit", "2").expect(0).stdout
    target.sql("ALTER TABLE t ALTER v TYPE text")
    report = json.loads(narrow.run("exceptions", "--retry", "--json", "--offset", "3").expect(0).stdout)
    assert [(row["key"], row["mended"]) for row in report["rows"]] == [({"id": "7"}, True), ({"id": "8"}, True)]


def test_a_row_that_an_earlier_release_recorded_is_not_called_mended():
    class Recorded:
        def exceptions(self, limit):
            return [Quarantined(1, Rejection("public.t", {"id": "1"}, "v", "too long", {}))]

    state = TableState(Phase.STREAMING, destination=Destination(TableName("public", "t"), (), ("id",)))
    checkpoint = replace(Checkpoint(), cycle_id=5, tables={"public.t": state})
    report = list_rows({"default": Recorded()}, {"default": checkpoint}, Page(10))
    assert verdicts(report) == {1: None}
    assert report.unmended == 1
