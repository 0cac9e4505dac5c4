"""A load goes on where it stopped, under writes, and no reader sees its table before it is whole."""

import base64
import hmac
import os
import shutil
import signal
import subprocess
import sys
import threading

import pytest

import tailrace
from tailrace.drivers.postgres.connection import Server
from tailrace.engine.load import span_load, spans
from tailrace.model.errors import Transient
from tailrace.model.schema import TableName
from tests.engine.load.loading import ROWS, Application, reading_of_rows, stop_halfway
from tests.harness.background import repeating
from tests.harness.compare import table_names
from tests.harness.live import live
from tests.targets.lake.readers import Lake, local_store

COLUMNS = ["id", "n", "body"]
RUN_IN_SMALL_SPANS = """
import sys, threading, tailrace
from tailrace.engine.load import resumption, spans
spans._MOST_SCALE = {scale}
spans._SPAN_SECONDS = 1000
follow, failpoint, stored = resumption.Resumption.follow, spans.failpoint, threading.Event()

def following(self, load, table):
    state = load.state
    follow(self, load, table)
    if state and state.token and not stored.is_set():
        print("went on from", load.order.resumes and state.rows_read, flush=True)
        stored.set()

# Such small spans would otherwise all be copied before the task has stored that there is a load.
resumption.Resumption.follow = following
spans.failpoint = lambda name: (stored.wait(60), failpoint(name))
tailrace.run(sys.argv[1], until_caught_up=True)
"""


class Copy:
    """The table on a target, as another program reads it."""

    def __init__(self, kind, request, tmp_path):
        self.lake = Lake(local_store(tmp_path / "lake"), kind) if kind in ("iceberg", "delta") else None
        self.folder = tmp_path / "lake"
        if self.lake:
            self.spec = self.lake.spec()
        elif kind == "mariadb":
            self.database = request.getfixturevalue("mariadb").create_database()
        else:
            self.database = request.getfixturevalue({"postgres": "target", "duckdb": "duckdb_target"}[kind])
        if not self.lake:
            self.spec = {"url": self.database.url}

    def rows(self, schema):
        """None while there is no such table."""
        if self.lake:
            if not (self.folder / schema / "t").exists():
                return None
            found = self.lake.table(TableName(schema, "t")).select(COLUMNS).to_pylist()
            return sorted((row["id"], str(row["n"]), row["body"]) for row in found)
        with self.database.reading() as reader:
            name = next((name for name in reader.tables if name[1] == "t"), None)
            return name and sorted(map(tuple, reader.rows(name, COLUMNS)))

    def leftovers(self):
        if self.lake:
            return list(self.folder.rglob("loads/*"))
        return [name for name in table_names(self.database) if "tailrace_load" in name]


@pytest.fixture
def setting(request, tmp_path, make_task, monkeypatch):
    def make(origin, kind, **keys):
        is_postgres = origin == "postgres"
        source = request.getfixturevalue("source" if is_postgres else "mariadb")
        source = source if is_postgres else source.create_database()
        application = Application(source, is_postgres)
        monkeypatch.setattr(spans, "_MOST_SCALE", application.scale)
        monkeypatch.setattr(spans, "_SPAN_SECONDS", 1000)
        copy = Copy(kind, request, tmp_path)
        task = make_task(source, copy.spec | keys.pop("target", {}), **keys)
        return application, copy, task, "public" if is_postgres else source.name

    return make


def pair(origin, kind, mark):
    return pytest.param(origin, kind, marks=getattr(pytest.mark, mark))


@pytest.mark.parametrize(
    ("origin", "kind"),
    [
        pair("postgres", "postgres", "soak"),
        pair("postgres", "iceberg", "soak"),
        pair("postgres", "mariadb", "soak"),
        pair("mariadb", "duckdb", "soak"),
        pair("postgres", "duckdb", "heavy"),
        pair("postgres", "delta", "soak"),
        pair("mariadb", "mariadb", "soak"),
    ],
)
def test_a_load_under_many_readings_and_writes_joins_equal(setting, monkeypatch, origin, kind):
    application, copy, task, schema = setting(origin, kind)
    monkeypatch.setattr(span_load, "_NOTE_SECONDS", 0.5)
    monkeypatch.setattr(span_load, "_KEYS_PER_NOTE", 50)
    monkeypatch.setattr(span_load, "_KEYS_PER_ROUND", 100)
    monkeypatch.setattr(spans, "READING_SECONDS", 0)
    monkeypatch.setattr(spans, "_MOST_SCALE", 4 * application.scale)
    places = []
    monkeypatch.setattr(span_load, "failpoint", places.append)
    with repeating(application.write, 0.02):
        tailrace.run(task.path, until_caught_up=True)
        assert len(copy.rows(schema)) == ROWS
    assert "load.round" in places
    with live(task) as running:
        assert copy.rows(schema) == application.rows()
        assert not running.tables()[f"{schema}.t"].counts.unmatched
    assert not copy.leftovers()


@pytest.mark.heavy
def test_a_load_from_postgresql_renews_its_snapshot_without_signing_in_again(setting, monkeypatch):
    application, copy, task, schema = setting("postgres", "postgres", tables=["t"], tuning={"load_threads": 2})
    monkeypatch.setattr(spans, "_LEAST_LIFETIME", 0)
    monkeypatch.setattr(spans, "_LIFETIME_PER_COST", 0)
    logins = []
    logins_by_reading = []
    renewals = 20
    has_renewed = threading.Event()
    first_span = threading.Lock()
    connect = Server.connect

    def counted(server, *arguments, **keys):
        logins.append(server.role)
        return connect(server, *arguments, **keys)

    def note_reading(place):
        logins_by_reading.append(logins.count("source"))
        if len(logins_by_reading) > renewals:
            has_renewed.set()

    def hold_first_span(place):
        # Connections close once nothing is being read, and such small spans could all end between two snapshots.
        if first_span.acquire(blocking=False):
            assert has_renewed.wait(60)

    monkeypatch.setattr(Server, "connect", counted)
    monkeypatch.setattr("tailrace.engine.load.readings.failpoint", note_reading)
    monkeypatch.setattr(spans, "failpoint", hold_first_span)
    tailrace.run(task.path, until_caught_up=True)
    assert copy.rows(schema) == application.rows()
    assert logins_by_reading[renewals] - logins_by_reading[0] < renewals / 2


@pytest.mark.parametrize(
    ("origin", "kind"),
    [
        pair(origin, kind, "heavy" if origin == kind else "soak")
        for origin in ("postgres", "mariadb")
        for kind in ("postgres", "duckdb", "iceberg")
    ],
)
def test_a_load_that_is_killed_at_every_tenth_ends_equal(setting, tailrace_home, origin, kind):
    application, copy, task, schema = setting(origin, kind, tables=["t"], tuning={"load_threads": 2})
    program = RUN_IN_SMALL_SPANS.format(scale=application.scale * 2 / 3)
    said = []

    def killed_at(failpoint):
        environment = os.environ | {"TAILRACE_FAILPOINT": failpoint}
        command = [sys.executable, "-c", program, task.path]
        done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, timeout=300, check=False)
        said.append(done.stdout)
        assert done.returncode in (0, -signal.SIGKILL)
        # The next run is as if on another machine.
        shutil.rmtree(tailrace_home, ignore_errors=True)
        return done.returncode != 0

    with repeating(application.write, 0.02):
        for failpoint in [*["load.span:2"] * 8, "load.rows:2", "load.round", "load.finished", "cycle.written"]:
            assert killed_at(failpoint)
            assert copy.rows(schema) is None
        rows_copied = [int(text.split()[-1]) for text in said[1:8]]
        assert rows_copied == sorted(rows_copied) and rows_copied[0] < rows_copied[-1]
        assert not killed_at("")
        assert len(copy.rows(schema)) == ROWS
    tailrace.run(task.path, until_caught_up=True)
    assert copy.rows(schema) == application.rows()
    assert not copy.leftovers()


@pytest.mark.heavy
@pytest.mark.parametrize("kind", ["postgres", "iceberg"])
def test_a_stopped_load_reads_only_the_rest_and_what_changed(setting, monkeypatch, kind):
    application, copy, task, schema = setting("postgres", kind, tuning={"load_threads": 1})
    stop_halfway(task, monkeypatch)
    assert copy.rows(schema) is None
    for _ in range(50):
        application.write()
    with reading_of_rows(monkeypatch) as counts, live(task) as running:
        assert running.tables()["public.t"].counts.written == ROWS
    assert sum(counts) < 0.7 * ROWS
    assert copy.rows(schema) == application.rows()
    assert not copy.leftovers()


@pytest.mark.heavy
@pytest.mark.parametrize(
    "event",
    [
        "DELETE FROM t WHERE id < 'c'; VACUUM FULL t",
        "TRUNCATE t; INSERT INTO t VALUES ('a', 1, 'b')",
        "ALTER TABLE t ALTER n TYPE int USING n + 7",
    ],
)
def test_a_load_starts_again_if_its_rows_were_moved_or_rewritten(setting, monkeypatch, event):
    application, copy, task, schema = setting("postgres", "postgres")
    stop_halfway(task, monkeypatch)
    for statement in event.split(";"):
        application.source.sql(statement)
    tailrace.run(task.path, until_caught_up=True)
    assert copy.rows(schema) == application.rows()
    assert not copy.leftovers()


@pytest.mark.soak
def test_a_load_starts_again_after_its_source_has_failed_over(setting, monkeypatch, caplog):
    application, copy, task, schema = setting("postgres", "postgres")
    stop_halfway(task, monkeypatch)
    monkeypatch.setattr("tailrace.sources.postgres.source.PostgresSource.has_failed_over", lambda *_: True)
    caplog.set_level("INFO")
    tailrace.run(task.path, until_caught_up=True)
    assert "starts again: the source has failed over" in caplog.text
    assert copy.rows(schema) == application.rows()
    assert not copy.leftovers()


@pytest.mark.heavy
def test_the_rows_of_a_load_go_when_its_table_leaves_the_task(setting, monkeypatch):
    application, copy, task, schema = setting("postgres", "postgres")
    stop_halfway(task, monkeypatch)
    assert copy.leftovers()
    application.source.sql("CREATE TABLE other (id int PRIMARY KEY)")
    task.edit(tables=["other"])
    tailrace.run(task.path, until_caught_up=True)
    assert copy.rows(schema) is None
    assert not copy.leftovers()


@pytest.mark.heavy
def test_a_history_resumes_after_a_lost_link_with_one_version_of_each_row(setting, monkeypatch):
    application, copy, task, schema = setting(
        "postgres", "postgres", target={"mode": "history"}, tuning={"load_threads": 1}
    )
    failures = [Transient("The link is cut.")]

    def cut(count):
        if count > ROWS / 2 and failures:
            failure = failures.pop()
            for _ in range(50):
                application.write()
            raise failure

    with reading_of_rows(monkeypatch, cut) as counts:
        tailrace.run(task.path, until_caught_up=True)
    assert ROWS < sum(counts) < 1.4 * ROWS
    assert copy.rows(schema) == application.rows()


@pytest.mark.parametrize(
    ("origin", "kind"),
    [pair("postgres", "postgres", "heavy"), pair("postgres", "duckdb", "soak"), pair("postgres", "mariadb", "soak")],
)
def test_a_table_of_changes_resumes_with_one_load_of_each_row(setting, monkeypatch, origin, kind):
    application, copy, task, schema = setting(origin, kind, target={"mode": "changes"}, tuning={"load_threads": 1})
    stop_halfway(task, monkeypatch)
    for _ in range(20):
        application.write()
    with reading_of_rows(monkeypatch) as counts:
        tailrace.run(task.path, until_caught_up=True)
    assert sum(counts) < 0.7 * ROWS
    assert copy.rows(schema) == application.rows()
    application.source.sql("INSERT INTO t VALUES ('later', 0, '')")
    tailrace.run(task.path, until_caught_up=True)
    query = "SELECT _op, count(DISTINCT _seq), min(_seq), max(_seq), min(_position) FROM {} GROUP BY 1 ORDER BY 3"
    loaded, inserted = copy.database.sql(query.format("t" if kind == "mariadb" else "public.t"))
    assert (*loaded[:2], *inserted[:2]) == ("load", ROWS, "insert", 1)
    assert loaded[3] < inserted[2] and loaded[4] < inserted[4]


@pytest.mark.heavy
def test_a_load_with_a_hashed_key_resumes_and_leaves_no_key_in_clear(setting, monkeypatch):
    protect = [{"columns": ["id"], "mask": "hash", "secret": "pepper"}, {"columns": ["body"], "mask": "nullify"}]
    application, copy, task, schema = setting("mariadb", "postgres", protect=protect, tuning={"load_threads": 1})
    first_keys = list(application.keys)
    with repeating(application.write, 0.01):
        stop_halfway(task, monkeypatch)
    for _ in range(50):
        application.write()
    stored = []

    def look_at_the_target(*_):
        for name in copy.leftovers():
            rows = copy.database.sql(f"SELECT * FROM {name}")
            stored.extend(str(cell) for row in rows for cell in row)
            attachments = (base64.b64decode(row[3]) for row in rows if name.endswith("n"))
            assert all(content.startswith(b"gAAAA") for content in attachments if content)

    monkeypatch.setattr(span_load, "failpoint", look_at_the_target)
    with reading_of_rows(monkeypatch) as counts:
        tailrace.run(task.path, until_caught_up=True)
    assert sum(counts) < 0.8 * ROWS
    text = " ".join(stored)
    assert "gAAAA" in text and not [key for key in (*first_keys, *application.keys) if key in text]
    hashed = ((hmac.new(b"pepper", key.encode(), "sha256").hexdigest(), n, None) for key, n, _ in application.rows())
    assert copy.rows(schema) == sorted(hashed)


@pytest.mark.heavy
def test_a_load_goes_on_past_a_new_partition_and_remembers_its_bad_rows(source, target, make_task, monkeypatch):
    source.script(f"""
        CREATE TABLE t (id int PRIMARY KEY, body text) PARTITION BY RANGE (id);
        CREATE TABLE t1 PARTITION OF t FOR VALUES FROM (0) TO (1000);
        CREATE TABLE t2 PARTITION OF t FOR VALUES FROM (1000) TO (5000);
        INSERT INTO t SELECT g, CASE WHEN g > 1 THEN md5(g::text) END FROM generate_series(1, {ROWS}) g
    """)
    target.sql("CREATE TABLE t (id int PRIMARY KEY, body text NOT NULL)")
    monkeypatch.setattr(spans, "_MOST_SCALE", 1 / 400)
    task = make_task(source, target, tables=["t"], on_bad_row="quarantine", tuning={"load_threads": 1})
    stop_halfway(task, monkeypatch)
    source.sql("CREATE TABLE t3 PARTITION OF t FOR VALUES FROM (5000) TO (9000)")
    source.sql("UPDATE t SET id = id + 5000 WHERE id % 100 = 0")
    with reading_of_rows(monkeypatch) as counts, live(task) as running:
        assert running.tables()["public.t"].counts.quarantined == 1
    assert sum(counts) < 0.8 * ROWS
    assert target.sql("SELECT * FROM t ORDER BY id") == source.sql("SELECT * FROM t WHERE id > 1 ORDER BY id")


@pytest.mark.heavy
def test_a_load_does_not_wait_for_an_unrelated_transaction(source, target, make_task):
    source.script("CREATE TABLE a (id int PRIMARY KEY); CREATE TABLE b (id int PRIMARY KEY); INSERT INTO b VALUES (1)")
    task = make_task(source, target, tables=["a"])
    with live(task) as running, source.connect(autocommit=False) as batch_job:
        batch_job.execute("INSERT INTO a VALUES (1)")
        task.edit(tables=["a", "b"])
        running.sync()
        assert target.sql("SELECT * FROM b") == [(1,)]


@pytest.mark.heavy
def test_a_load_lets_go_of_more_changes_than_the_spool_holds(setting, monkeypatch):
    application, copy, task, schema = setting("postgres", "postgres", spool={"max": "100KB"})

    def write_much(count):
        if count < ROWS:
            application.source.sql("UPDATE t SET n = n + 1, body = repeat(id, 100) WHERE id LIKE 'a0%'")

    with reading_of_rows(monkeypatch, write_much):
        tailrace.run(task.path, until_caught_up=True)
    tailrace.run(task.path, until_caught_up=True)
    assert copy.rows(schema) == application.rows()
