"""A load into a log of changes resumes too, and each key gets one loaded row and then each of its changes."""

import json
import shutil
import uuid

import pytest

import tailrace
from tailrace.engine.load import instalments, spans
from tailrace.model.errors import Transient
from tailrace.operations import commands
from tailrace.operations.quarantine import Page
from tailrace.targets.kafka import cycle
from tailrace.targets.lake.plain_files import PlainTarget
from tailrace.taskfile import read_task
from tests.engine.load.loading import ROWS, Application, reading_of_rows, stop_halfway
from tests.harness.background import repeating
from tests.targets.kafka.conftest import kafka  # noqa: F401

OPS = {"r": "load", "c": "insert", "u": "update", "d": "delete", "t": "truncate"}


class Files:
    def __init__(self, folder):
        self.folder = folder
        self.spec = {"url": f"file://{folder}", "format": "json", "window": "0s"}

    def changes(self):
        lines = (line for file in sorted(self.folder.glob("*/t/*.jsonl")) for line in file.read_text().splitlines())
        changes = []
        for row in map(json.loads, lines):
            before = changes.pop()[1] if row["_op"] == "update" else row
            is_moved = before["id"] != row["id"]
            changes += [("delete", before), ("insert", row)] if is_moved else [(row["_op"], row)]
        return changes


class Topic:
    def __init__(self, server):
        self.server = server
        self.name = f"t{uuid.uuid4().hex}"
        self.spec = {"url": server.url, "topic": self.name}

    def changes(self):
        values = [json.loads(message.value()) for message in self.server.read(self.name) if message.value()]
        values.sort(key=lambda value: value["source"]["seq"])
        return [(OPS[value["op"]], value["after"] or value["before"]) for value in values]


def replayed(changes):
    """Every change must follow from those before it. An update counts `n` up, so a lost or doubled one shows."""
    rows = {}
    for op, row in changes:
        if op == "truncate":
            rows = {}
        elif op == "delete":
            assert rows.pop(row["id"]) == (row["id"], str(row["n"]), row["body"])
        else:
            assert (row["id"] in rows) == (op == "update"), (op, row)
            assert op != "update" or int(rows[row["id"]][1]) + 1 == row["n"]
            rows[row["id"]] = (row["id"], str(row["n"]), row["body"])
    return sorted(rows.values())


@pytest.fixture
def setting(request, tmp_path, make_task, monkeypatch):
    def make(origin, way):
        """Files stand in for Kafka where the test is of instalments, since they need no Java."""
        is_postgres = origin == "postgres"
        source = request.getfixturevalue("source" if is_postgres else "mariadb")
        source = source if is_postgres else source.create_database()
        application = Application(source, is_postgres)
        if is_postgres:
            source.sql("ALTER TABLE t REPLICA IDENTITY FULL")
        monkeypatch.setattr(spans, "_MOST_SCALE", 2 * application.scale)
        monkeypatch.setattr(instalments, "_FIRST_ROWS", 250)
        monkeypatch.setattr(instalments, "_MOST_ROWS", 250)
        monkeypatch.setattr(instalments, "_SECONDS", 1000)
        monkeypatch.setattr(PlainTarget, "takes_instalments", way == "instalments")
        if way == "staged locally":
            monkeypatch.setattr(PlainTarget, "load_folder", lambda _: None)
        log = Topic(request.getfixturevalue("kafka")) if way == "kafka" else Files(tmp_path / "lake")
        name = f"t{uuid.uuid4().hex[:10]}"
        return application, log, make_task(source, log.spec, name=name, tables=["t"], tuning={"load_threads": 1})

    return make


@pytest.mark.parametrize(
    ("origin", "way"),
    [
        pytest.param("postgres", "staged", marks=pytest.mark.heavy),
        pytest.param("postgres", "staged locally", marks=pytest.mark.heavy),
        pytest.param("postgres", "kafka", marks=pytest.mark.heavy),
        pytest.param("mariadb", "instalments", marks=pytest.mark.heavy),
        pytest.param("mariadb", "staged", marks=pytest.mark.soak),
        pytest.param("postgres", "instalments", marks=pytest.mark.soak),
    ],
)
def test_a_stopped_load_reads_only_the_rest_under_writes(setting, tmp_path, tailrace_home, monkeypatch, origin, way):
    application, log, task = setting(origin, way)
    with repeating(application.write, 0.02):
        stop_halfway(task, monkeypatch)
        assert bool(log.changes()) == (way in ("kafka", "instalments"))
    for _ in range(50):
        application.write()
    if way != "staged locally":
        shutil.rmtree(tailrace_home)
    writes = iter(range(100))

    def write_a_little(_):
        for _ in zip(range(10), writes, strict=False):
            application.write()

    with reading_of_rows(monkeypatch, write_a_little) as counts:
        tailrace.run(task.path, until_caught_up=True)
    tailrace.run(task.path, until_caught_up=True)
    changes = log.changes()
    assert replayed(changes) == application.rows()
    assert "truncate" not in {op for op, _ in changes}
    assert sum(counts) < 0.9 * ROWS
    assert not [file for folder in (tmp_path, tailrace_home) for file in folder.rglob("loads/**/*") if file.is_file()]


@pytest.mark.heavy
def test_instalments_go_on_after_more_changes_than_one_of_them_takes(setting, monkeypatch):
    application, log, task = setting("postgres", "instalments")
    stop_halfway(task, monkeypatch)
    monkeypatch.setattr(instalments, "_BACKLOG_BYTES", 1000)
    for _ in range(3):
        application.source.sql("UPDATE t SET n = n + 1")
    tailrace.run(task.path, until_caught_up=True)
    changes = log.changes()
    assert replayed(changes) == application.rows()
    assert [op for op, _ in changes].count("load") == ROWS


@pytest.mark.heavy
def test_instalments_start_again_behind_a_truncate_when_the_table_changes(setting, monkeypatch):
    application, log, task = setting("postgres", "instalments")
    stop_halfway(task, monkeypatch)
    application.source.sql("ALTER TABLE t ALTER n TYPE int USING n + 7")
    tailrace.run(task.path, until_caught_up=True)
    changes = log.changes()
    assert replayed(changes) == application.rows()
    assert [op for op, _ in changes].count("truncate") == 1


@pytest.mark.heavy
def test_an_instalment_that_reached_kafka_in_part_starts_the_load_again(setting, monkeypatch):
    application, log, task = setting("postgres", "kafka")
    monkeypatch.setattr(instalments, "_FIRST_ROWS", 2000)
    monkeypatch.setattr(instalments, "_MOST_ROWS", 2000)
    monkeypatch.setattr(cycle, "SPLIT_AT", 0)
    monkeypatch.setattr(cycle, "SLICE_BYTES", 500_000)
    commit = cycle.KafkaCycle.commit
    cycles_with_rows = []

    def fail_the_second(self, checkpoint, changed, record, rejected):
        cycles_with_rows.extend([record] if record else [])
        if record and len(cycles_with_rows) == 2:
            raise Transient("The link is cut.")
        commit(self, checkpoint, changed, record, rejected)

    monkeypatch.setattr(cycle.KafkaCycle, "commit", fail_the_second)
    tailrace.run(task.path, until_caught_up=True)
    changes = log.changes()
    assert replayed(changes) == application.rows()
    assert [op for op, _ in changes].count("truncate") == 1


@pytest.mark.soak
def test_rows_that_earlier_instalments_quarantined_are_not_taken_for_mended(setting, make_task, monkeypatch):
    application, log, _ = setting("postgres", "instalments")
    source = application.source
    first, second = (key for (key,) in source.sql("SELECT id FROM t ORDER BY id LIMIT 2"))
    source.sql("UPDATE t SET body = '1'")
    source.sql(f"UPDATE t SET body = 'no number' WHERE id IN ('{first}', '{second}')")
    tables = [{"name": "t", "cast": {"body": "integer"}}]
    task = make_task(source, log.spec, name="quarantining", tables=tables, on_bad_row="quarantine")
    stop_halfway(task, monkeypatch)
    source.sql(f"UPDATE t SET body = '2' WHERE id = '{second}'")
    tailrace.run(task.path, until_caught_up=True)
    mended = {row.key["id"]: row.mended for row in commands.quarantined(read_task(task.path), Page(10)).rows}
    assert mended == {first: False, second: True}
