"""Behind PgBouncer, an end works or is refused by name, and the pool's other clients notice nothing of ours."""

from contextlib import ExitStack

import psycopg
import pytest

import tailrace
from tailrace.fleet.catalog_database import opened
from tailrace.model.errors import TailraceError, Transient
from tests.harness.bank import Bank
from tests.harness.compare import assert_equal
from tests.harness.crash import SEED, CrashDrill
from tests.harness.live import live
from tests.harness.shop import SHOP
from tests.harness.waiting import wait_until
from tests.servers.pgbouncer import PgBouncer

pytestmark = pytest.mark.peers

SHARING = [("transaction", 0), ("transaction", 1), ("statement", 0)]
LEFT_IN_SESSION = """
    SELECT name FROM pg_settings WHERE source = 'session' AND name NOT IN ('client_encoding', 'application_name')
    UNION ALL SELECT statement FROM pg_prepared_statements
    UNION ALL SELECT relname FROM pg_class WHERE relnamespace = pg_my_temp_schema()
    UNION ALL SELECT 'a lock' FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()
"""
OBJECTS = "SELECT count(*) FROM pg_class WHERE oid >= 16384"


@pytest.fixture
def pooled(cleanup):
    """Returns a database's URL behind a PgBouncer of its own, whose pool already has sessions."""

    def start(database, mode, **settings):
        url = cleanup.enter_context(PgBouncer(database.server, mode, **settings)).url(database)
        with ExitStack() as stack:
            clients = [stack.enter_context(psycopg.connect(url, autocommit=True)).pgconn for _ in range(2)]
            for client in clients:
                client.send_query(b"SELECT pg_sleep(0.1)")
            for client in clients:
                while client.get_result():
                    pass
        return url

    return start


@pytest.fixture(autouse=True)
def brief_quiet(monkeypatch):
    monkeypatch.setattr("tailrace.operations.cutover.QUIET_SECONDS", 0)


def left_in_pool(url, mode):
    """What the pool's next clients would find in their sessions."""
    found = []
    with ExitStack() as stack:
        for _ in range(12):
            # An open transaction keeps its session, so that the next client gets another.
            client = stack.enter_context(psycopg.connect(url, autocommit=mode == "statement"))
            found += client.execute(LEFT_IN_SESSION).fetchall()
    return found


def generic(url):
    return url.replace("postgresql:", "sql+postgresql+psycopg:")


def assert_refused(task, words):
    for command in (lambda path: tailrace.run(path, until_caught_up=True), tailrace.verify, tailrace.cutover):
        if command is tailrace.cutover and task.spec["target"].startswith("sql+"):
            continue
        with pytest.raises(TailraceError, match=words) as refusal:
            command(task.path)
        assert not isinstance(refusal.value, Transient)
    report = tailrace.check(task.path)
    assert not report["ready"]
    assert "pool" in str(report)


@pytest.mark.parametrize("spelling", [str, generic], ids=["native", "generic"])
@pytest.mark.parametrize(("mode", "in_turn"), SHARING)
def test_a_target_whose_sessions_are_shared_is_refused(source, target, make_task, pooled, mode, in_turn, spelling):
    source.script(SHOP)
    url = pooled(target, mode, server_round_robin=in_turn)
    assert_refused(make_task(source, spelling(url)), "PgBouncer|statement pooling")
    assert left_in_pool(url, mode) == []
    assert target.value(OBJECTS) == 0
    assert not source.slots()
    assert not source.publications()


@pytest.mark.parametrize(
    ("mode", "ignored"), [("session", ""), ("session", "replication"), ("transaction", ""), ("statement", "")]
)
def test_a_source_is_refused(source, target, make_task, pooled, mode, ignored):
    source.script(SHOP)
    url = pooled(source, mode, ignore_startup_parameters=ignored)
    assert_refused(make_task(url, target), "source is behind a pooler.*PgBouncer")
    assert left_in_pool(url, mode) == []
    assert target.value(OBJECTS) == 0
    assert not source.publications()


def test_a_start_up_option_that_the_pooler_refuses_is_not_tried_again(source, target, make_task, pooled):
    task = make_task(source, pooled(target, "session") + "?options=-cwork_mem%3D1MB")
    with pytest.raises(TailraceError, match="unsupported startup parameter") as refusal:
        tailrace.run(task.path, until_caught_up=True)
    assert not isinstance(refusal.value, Transient)


def test_a_migration_in_session_mode(source, target, make_task, pooled):
    source.script(SHOP)
    source.script("""
        CREATE TABLE lines (id serial PRIMARY KEY, item int REFERENCES items, at timestamptz, weight float8);
        INSERT INTO lines (item, at, weight) VALUES (1, now(), 0.1::float8 + 0.2);""")
    url = pooled(target, "session")
    task = make_task(source, {"url": url, "copy_schema": True})
    with live(task) as running:
        source.script("INSERT INTO lines (item) VALUES (2); UPDATE items SET note = 'new'; DELETE FROM orders")
        running.sync()
        assert left_in_pool(url, "session") == []
    target.sql("UPDATE items SET note = 'wrong' WHERE id = 3")
    assert not tailrace.verify(task.path)["equal"]
    tailrace.verify(task.path, repair=True)
    assert tailrace.cutover(task.path)["targets"]["default"]["sequences"] == {"public.lines_id_seq": 3}
    assert_equal(source, target)
    assert left_in_pool(url, "session") == []


def test_two_ways_in_session_mode(source, target, make_task, pooled):
    """Each task reads its source directly, and writes through the pool that the application uses."""
    for database in (source, target):
        database.script(f"{SHOP} ALTER TABLE items REPLICA IDENTITY FULL; DROP TABLE orders")
    urls = {database: pooled(database, "session") for database in (source, target)}
    there = make_task(source, {"url": urls[target], "on_conflict": "source_wins"}, name="there")
    back = make_task(target, {"url": urls[source], "on_conflict": "target_wins"}, name="back")

    def exchange():
        for task in (there, back, there, back):
            tailrace.run(task.path, until_caught_up=True, strict=True)

    exchange()
    for number, url in enumerate(urls.values()):
        with psycopg.connect(url) as application:
            application.execute("UPDATE items SET note = %s WHERE id IN (%s, 5)", [f"side {number}", number + 1])
    exchange()
    for database in urls:
        notes = database.sql("SELECT id, note FROM items WHERE note LIKE 'side%' ORDER BY id")
        assert notes == [(1, "side 0"), (2, "side 1"), (5, "side 0")]


def test_kills_of_the_task_and_of_the_pooler_in_session_mode(source, target, make_task, cleanup):
    bouncer = cleanup.enter_context(PgBouncer(target.server, "session"))
    task = make_task(source, bouncer.url(target))
    with CrashDrill(task, Bank(source, SEED), target) as drill:
        drill.kill_at("load.rows")
        drill.kill_at("cycle.written")
        running = drill.start_streaming()
        bouncer.crash()
        bouncer.start()
        drill.expect_progress(running)
        running.kill()
    assert left_in_pool(bouncer.url(target), "session") == []


def test_the_generic_connectors(source, target, make_task, pooled):
    """The source keeps nothing in its session, so transaction mode does for it."""
    source.script(SHOP)
    source_url = pooled(source, "transaction")
    target_url = pooled(target, "session")
    task = make_task({"url": generic(source_url), "poll": "0.1s"}, generic(target_url))
    with live(task) as running:
        for number in range(7):
            source.sql("UPDATE orders SET qty = %s", [number])
            running.sync()
        assert left_in_pool(source_url, "transaction") == []
    assert_equal(source, target)
    assert left_in_pool(target_url, "session") == []
    with pytest.raises(TailraceError, match="statement pooling") as refusal:
        tailrace.run(make_task(generic(pooled(source, "statement")), target, name="other").path, until_caught_up=True)
    assert not isinstance(refusal.value, Transient)


@pytest.mark.parametrize(("mode", "in_turn"), SHARING)
def test_a_catalog_whose_session_is_shared_is_refused(target, pooled, mode, in_turn):
    url = pooled(target, mode, server_round_robin=in_turn)
    with pytest.raises(TailraceError, match=r"catalog is behind a pooler.*PgBouncer"), opened(url):
        pass
    assert left_in_pool(url, mode) == []
    assert target.value(OBJECTS) == 0


def test_a_catalog_in_session_mode_admits_one_server(target, pooled, monkeypatch, tmp_path):
    url = pooled(target, "session")
    with opened(url) as catalog:
        assert catalog.entries() == []
        monkeypatch.setenv("TAILRACE_HOME", str(tmp_path / "other"))
        with pytest.raises(TailraceError, match="Another server is using this catalog"), opened(url):
            pass
    wait_until(lambda: not target.sql("SELECT FROM pg_locks WHERE locktype = 'advisory'"), "the lock to be freed")
    assert left_in_pool(url, "session") == []
