"""Changes that arrive while their table is in doubt, or while a step reads it."""

from dataclasses import replace
from functools import partial

import pytest

import tailrace
from tailrace.engine.mend import scheduler
from tailrace.engine.tables.evolving import change_key
from tailrace.engine.tables.table_states import TableStates
from tailrace.operations import commands
from tailrace.taskfile import read_task
from tests.harness.compare import assert_equal
from tests.harness.live import live
from tests.harness.waiting import wait_until

pytestmark = pytest.mark.heavy

TABLE = """
    CREATE TABLE t (id int {key}, n int, seen int);
    ALTER TABLE t REPLICA IDENTITY FULL;
    INSERT INTO t SELECT g, 0, 0 FROM generate_series(1, 4) g;
"""


@pytest.fixture
def after_readings(source, monkeypatch):
    """Each script runs after one step's reading, and its changes arrive before that step's result."""
    run_step = scheduler.run_step
    scripts = []

    def run(order, context, target, is_wanted):
        result = run_step(order, context, target, is_wanted)
        if scripts:
            source.script(scripts.pop(0))
            head = context.source.head()
            wait_until(lambda: target.peek().position >= head, "the later changes to arrive")
        return result

    monkeypatch.setattr(scheduler, "run_step", run)
    return scripts


def reload_until_mended(task, running):
    commands.reload(read_task(task.path), ["t"])
    running.sync()


@pytest.mark.parametrize("own_key", [False, True], ids=["primary key", "the user's key"])
def test_changes_that_cancel_out_leave_no_row_wrong(source, target, make_task, after_readings, own_key):
    source.script(TABLE.format(key="" if own_key else "PRIMARY KEY"))
    task = make_task(source, target, tables=[{"name": "t", "key": ["id"]} if own_key else "t"])
    with live(task) as running:
        target.script("UPDATE t SET n = 5 WHERE id < 3; INSERT INTO t VALUES (8, 5, 5), (9, 5, 5)")
        after_readings.append("""
            BEGIN;
            UPDATE t SET n = n WHERE id = 1;
            UPDATE t SET n = 1 WHERE id = 2; UPDATE t SET n = 0 WHERE id = 2;
            INSERT INTO t VALUES (8, 0, 0); DELETE FROM t WHERE id = 8;
            UPDATE t SET id = 9 WHERE id = 4; UPDATE t SET id = 10 WHERE id = 9;
            COMMIT;
        """)
        reload_until_mended(task, running)
    assert_equal(source, target, ["public.t"])


def test_changes_that_net_leaves_out_leave_no_row_wrong(source, target, make_task, after_readings):
    source.script(TABLE.format(key="PRIMARY KEY"))
    netting = {"url": target.url, "mode": "changes", "net": True}
    task = make_task(source, netting, tables=[{"name": "t", "exclude": ["seen"]}])
    with live(task) as running:
        target.sql("UPDATE t SET n = 5 WHERE id < 3")
        after_readings.append("""
            BEGIN;
            UPDATE t SET seen = 1 WHERE id IN (1, 3);
            UPDATE t SET n = 1 WHERE id IN (2, 4); UPDATE t SET n = 0 WHERE id IN (2, 4);
            COMMIT;
        """)
        reload_until_mended(task, running)
    assert target.sql("SELECT id, n FROM t WHERE _op = 'update' ORDER BY id") == [(1, 0), (2, 0)]


def test_keyless_rows_are_counted_again_though_a_column_is_renamed(source, target, make_task, after_readings):
    source.script(TABLE.format(key=""))
    task = make_task(source, target, tables=["t"])
    with live(task) as running:
        target.sql("INSERT INTO t VALUES (1, 0, 0)")
        after_readings.append("INSERT INTO t VALUES (1, 0, 0)")
        after_readings.append("ALTER TABLE t RENAME n TO m; INSERT INTO t VALUES (7, 0, 0)")
        reload_until_mended(task, running)
    assert_equal(source, target, ["public.t"])


PARTITIONED = """
    CREATE TABLE t (day int, id int, n int) PARTITION BY RANGE (day);
    CREATE TABLE t1 PARTITION OF t FOR VALUES FROM (1) TO (2);
    CREATE TABLE t2 PARTITION OF t FOR VALUES FROM (2) TO (3);
    ALTER TABLE t REPLICA IDENTITY FULL;
    ALTER TABLE t1 REPLICA IDENTITY FULL;
    ALTER TABLE t2 REPLICA IDENTITY FULL;
    INSERT INTO t VALUES (1, 1, 0), (1, 2, 0), (2, 3, 0);
"""


@pytest.mark.parametrize("mode", ["mirror", "history"])
def test_a_refilled_partition_under_the_users_key(source, target, make_task, mode):
    source.script(PARTITIONED)
    task = make_task(source, {"url": target.url, "mode": mode}, tables=[{"name": "t", "key": ["id"]}])
    tailrace.run(task.path, until_caught_up=True)
    source.script("TRUNCATE t1; INSERT INTO t VALUES (1, 1, 7)")
    tailrace.run(task.path, until_caught_up=True)
    present = "WHERE _valid_to IS NULL" if mode == "history" else ""
    assert target.sql(f"SELECT id, n FROM t {present} ORDER BY id") == [(1, 7), (3, 0)]


def test_a_refill_does_not_hide_that_the_users_key_is_not_unique(source, target, make_task):
    source.script(PARTITIONED)
    task = make_task(source, target, tables=[{"name": "t", "key": ["id"]}])
    tailrace.run(task.path, until_caught_up=True)
    source.script("TRUNCATE t1; INSERT INTO t VALUES (1, 3, 7)")
    with live(task) as running:
        assert running.sync().states() == {"public.t": "suspended"}


def test_an_attached_rows_update_without_its_large_value_in_changes_mode(source, target, make_task):
    source.script("""
        CREATE TABLE t (id int PRIMARY KEY, n int, body text) PARTITION BY RANGE (id);
        CREATE TABLE t1 PARTITION OF t FOR VALUES FROM (1) TO (2);
        CREATE TABLE spare (id int PRIMARY KEY, n int, body text);
        ALTER TABLE spare ALTER body SET STORAGE EXTERNAL;
        INSERT INTO spare VALUES (2, 0, repeat('x', 5000));
    """)
    task = make_task(source, {"url": target.url, "mode": "changes"}, tables=["t"])
    tailrace.run(task.path, until_caught_up=True)
    source.script("ALTER TABLE t ATTACH PARTITION spare FOR VALUES FROM (2) TO (3); UPDATE t SET n = 1")
    tailrace.run(task.path, until_caught_up=True)
    assert target.sql("SELECT id, n, length(body) FROM t") == [(2, 1, 5000)]


def test_a_mend_starts_afresh_when_another_column_leads_the_key(source, target, make_task, after_readings, monkeypatch):
    monkeypatch.setattr(scheduler, "_Progress", partial(scheduler._Progress, rows=2))
    for name in ("_FEWEST_ROWS", "_MOST_ROWS"):
        monkeypatch.setattr(scheduler, name, 2)
    source.script(TABLE.format(key="") + "ALTER TABLE t ADD PRIMARY KEY (id, n)")
    task = make_task(source, target, tables=["t"])
    with live(task) as running:
        target.sql("UPDATE t SET seen = 5")
        after_readings.append("SELECT")
        after_readings.append("ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (n, id)")
        reload_until_mended(task, running)
    assert_equal(source, target, ["public.t"])


@pytest.mark.parametrize("own_key", [False, True], ids=["net", "the user's key"])
def test_a_change_that_hides_a_stale_row_and_is_undone(source, target, make_task, monkeypatch, own_key):
    source.script(TABLE.format(key="" if own_key else "PRIMARY KEY"))
    settings = {"url": target.url, "window": "1h"} | ({} if own_key else {"mode": "changes", "net": True})
    task = make_task(source, settings, tables=[{"name": "t", "key": ["id"]} if own_key else "t"])
    run_step = scheduler.run_step
    steps = []

    def run(order, context, target, is_wanted):
        steps.append(order)
        if len(steps) > 1:
            return run_step(order, context, target, is_wanted)
        source.sql("UPDATE t SET n = 5 WHERE id = 1")
        result = run_step(order, context, target, is_wanted)
        source.sql("UPDATE t SET n = 0 WHERE id = 1")
        # The result then waits for a cycle that has both changes.
        return replace(result, through=context.source.head().mark)

    with live(task) as running:
        target.sql("UPDATE t SET n = 5 WHERE id = 1")
        monkeypatch.setattr(scheduler, "run_step", run)
        commands.reload(read_task(task.path), ["t"])
        running.sync()
    latest = "" if own_key else "ORDER BY _seq DESC LIMIT 1"
    assert target.sql(f"SELECT n FROM t WHERE id = 1 {latest}") == [(0,)]


def test_no_step_starts_while_the_target_has_the_old_key(source, target, make_task, monkeypatch):
    source.script(TABLE.format(key="PRIMARY KEY"))
    task = make_task(source, target, tables=["t"])
    due_for_new_key = TableStates.due_for_new_key
    start = scheduler.MendScheduler._start
    started = []

    def start_before_the_new_key(mends, route, position):
        start(mends, route, position)
        if route.name in mends._steps:
            started.append(route.destination.key)
        for name in due_for_new_key(mends._states):
            change_key(mends._states, name)

    with live(task) as running:
        monkeypatch.setattr(TableStates, "due_for_new_key", lambda states: [])
        monkeypatch.setattr(scheduler.MendScheduler, "_start", start_before_the_new_key)
        source.sql("ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (id, n)")
        running.sync()
    assert set(started) == {("id", "n")}
