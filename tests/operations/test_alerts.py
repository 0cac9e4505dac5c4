import json

import pytest

import tailrace
from tailrace.model.source import LogHealth
from tailrace.operations import commands
from tailrace.operations.status import conditions
from tailrace.taskfile import read_task
from tests.harness.inbox import inbox
from tests.harness.live import live
from tests.harness.waiting import wait_until


@pytest.fixture
def alerted(source, target, make_task, cleanup):
    """A task with these alerts, and a function that waits for the next one and gives its title and text."""
    hook = cleanup.enter_context(inbox())

    def next_alert():
        wait_until(lambda: hook.posts, "an alert")
        sent = json.loads(hook.posts.pop(0)[1])
        return f"{sent['title']}. {sent['message']}"

    def make(*whens, **keys):
        alerts = [{"when": when, "notify": f"json://{hook.address}/"} for when in whens]
        return make_task(source, {"url": target.url, **keys}, alerts=alerts), next_alert

    yield make
    assert hook.posts == [], "An alert was sent twice, or for no reason"


def test_lag_fires_once_and_clears_once(alerted, source, target):
    task, next_alert = alerted("lag > 3s", "log_headroom < 6h")
    with live(task):
        with target.connect(autocommit=False) as holder:
            holder.execute("LOCK TABLE items")
            source.sql("DELETE FROM items")
            assert "lag > 3s is firing" in next_alert()
        assert "lag > 3s has cleared" in next_alert()


@pytest.mark.heavy
def test_log_headroom_goes_by_the_slowest_target(alerted, source, target, monkeypatch):
    task, next_alert = alerted("log_headroom < 6h")
    monkeypatch.setattr(conditions, "_HEALTH_SECONDS", 0)
    with live(task) as running:
        context = running.running.context
        with target.connect(autocommit=False) as holder:
            holder.execute("LOCK TABLE items")
            source.sql("DELETE FROM items")
            head = context.source.head()
            wait_until(lambda: context.spool.position >= head, "the change to be captured")

            def kept_by_age(position):
                return LogHealth(headroom_seconds=60 if position < head else 86400)

            monkeypatch.setattr(context.source, "health", kept_by_age)
            assert "is firing. The source keeps the task's log for about 60 s more" in next_alert()
            assert commands.diagnose(read_task(task.path)).log_headroom_seconds == 60
        running.sync()
        assert "has cleared" in next_alert()


def test_suspended_and_stopped_are_not_repeated_by_a_restart(alerted, source):
    task, next_alert = alerted("suspended", "stopped")
    task.edit(on_schema_change="suspend")
    tailrace.run(task.path, until_caught_up=True)
    source.sql("ALTER TABLE items DROP note")
    with live(task):
        assert "suspended is firing. public.items" in next_alert()
    assert "stopped is firing" in next_alert()
    with live(task):
        assert "stopped has cleared" in next_alert()
        commands.reload(read_task(task.path), ["items"])
        assert "suspended has cleared" in next_alert()
    assert "stopped is firing" in next_alert()


@pytest.mark.heavy
def test_quarantined_fires_until_the_row_is_mended(alerted, source):
    task, next_alert = alerted("quarantined")
    source.sql("CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES (1, 'bad')")
    task.edit(tables=[{"name": "t", "cast": {"v": "int"}}], on_bad_row="quarantine")
    with live(task):
        assert "quarantined is firing. public.t on default" in next_alert()
        source.sql("UPDATE t SET v = '1'")
        assert "quarantined has cleared" in next_alert()


@pytest.mark.heavy
def test_a_sweep_finds_and_repairs_a_difference(alerted, source, target):
    task, next_alert = alerted("differs")
    task.edit(verify={"every": "1s"}, tables=["items"])
    with live(task) as running:
        target.sql("UPDATE items SET note = 'wrong' WHERE id = 1")
        assert "differs is firing. public.items on default: 0 missing, 0 extra, 1 changed" in next_alert()
        assert target.value("SELECT note FROM items WHERE id = 1") == "wrong"
        task.edit(verify={"every": "1s", "repair": True})
        assert "differs has cleared" in next_alert()
        assert running.tables()["public.items"].verified_at
    assert target.sql("SELECT * FROM items ORDER BY id") == source.sql("SELECT * FROM items ORDER BY id")
    verdicts = target.sql("SELECT DISTINCT verdict, started_by FROM tailrace.tailrace_verifications ORDER BY 1")
    assert verdicts == [("different", "schedule"), ("equal", "schedule"), ("repaired", "schedule")]


def test_failed_step(alerted):
    task, next_alert = alerted("trigger_failed", after_cycle=[{"command": "exit 7", "retries": 0}])
    with pytest.raises(tailrace.TailraceError, match="exit status 7"):
        tailrace.run(task.path, until_caught_up=True)
    assert "exit status 7" in next_alert()


@pytest.mark.parametrize(
    ("alert", "words"),
    [
        ({"when": "lag > soon", "notify": "x"}, "such as 500ms"),
        ({"when": "stopped", "notify": "nowhere"}, "apprise URL"),
    ],
)
def test_mistakes(task, alert, words):
    task.edit(alerts=[alert])
    with pytest.raises(tailrace.TailraceError, match=words):
        tailrace.run(task.path)
