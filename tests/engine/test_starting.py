"""`run --from`, `--schema-only` and `--standby`."""

from contextlib import closing

import pytest

import tailrace
from tailrace.operations import commands
from tailrace.targets.sql.target import SqlTarget
from tailrace.task_connectors import create_target
from tailrace.taskfile import read_task
from tests.harness.compare import assert_equal, wait_equal


@pytest.mark.heavy
def test_schema_only_then_from_now(task, source, target):
    task.run("run", "--schema-only").expect(0, "public.items")
    assert (target.sql("SELECT * FROM items"), source.slots(), source.publications()) == ([], {}, [])
    task.run("run", "--from", "2020-01-01T00:00:00Z").expect(1, "no slot", "--from now")
    target.sql("INSERT INTO items VALUES (1, 'restored from a backup')")
    for key in (6, 7):  # The second time, the flag was merely left on the command line.
        task.run("run", "--from", "now", "--until-caught-up").expect(0)
        source.sql(f"INSERT INTO items VALUES ({key}, 'new')")
    tailrace.run(task.path, until_caught_up=True)
    assert target.sql("SELECT id FROM items ORDER BY id") == [(1,), (6,), (7,)]
    commands.reload(read_task(task.path), [])
    source.sql("DELETE FROM items WHERE id = 1")
    task.run("run", "--from", "now", "--until-caught-up").expect(0)
    assert_equal(source, target)


def test_from_a_time_and_from_a_position(task, source, target):
    tailrace.run(task.path, until_caught_up=True)
    starts = {10: "SELECT to_json(clock_timestamp()) #>> '{}'", 20: "SELECT pg_current_wal_lsn()::text"}
    for key, query in starts.items():
        source.sql(f"INSERT INTO items VALUES ({key}, 'skipped')")
        start = source.value(query)
        source.sql(f"INSERT INTO items VALUES ({key + 1}, 'applied')")
        task.run("run", "--from", start, "--until-caught-up").expect(0)
    assert target.sql("SELECT id FROM items WHERE id > 5 ORDER BY id") == [(11,), (21,)]
    task.run("run", "--from", "0/1", "--until-caught-up").expect(1, "runs from")


def test_standby_takes_over_and_stops_cleanly(task, source, target):
    first = task.start()
    wait_equal(first, source, target)
    spare = task.start("--standby")
    spare.wait_until(lambda: "take over" in spare.log, "the standby to wait")
    first.kill()
    source.sql("DELETE FROM items WHERE id = 1")
    wait_equal(spare, source, target)
    spare.stop()
    assert_equal(source, target)


def test_name_known_from_another_source_is_refused(task, source, target):
    tailrace.run(task.path, until_caught_up=True)
    with source.server.create_database() as other:
        other.sql("CREATE TABLE other (id int PRIMARY KEY)")
        task.edit(source=other.url)
        task.try_catch_up().expect(1, "another source", "name")
        assert other.slots() == {}


def test_takeover_from_a_copy_that_went_on_after_our_first_look(task, source, target, monkeypatch):
    tailrace.run(task.path, until_caught_up=True)
    with closing(create_target(read_task(task.path), "default")) as opened:
        earlier = opened.peek()
    source.sql("DELETE FROM items WHERE id = 1")
    tailrace.run(task.path, until_caught_up=True)
    source.sql("DELETE FROM items WHERE id = 2")
    monkeypatch.setattr(SqlTarget, "peek", lambda _: earlier)
    tailrace.run(task.path, until_caught_up=True)
    assert_equal(source, target)
