"""A backlog that is read by SQL gives just what the stream would."""

from contextlib import closing

import pytest

from tailrace.conformance.source_suite.follower import Follower, publish
from tailrace.model.batch import Op
from tailrace.model.connector import Endpoint
from tailrace.model.errors import Transient
from tailrace.model.position import Position
from tailrace.sources.postgres import CONNECTOR, backlog, backlog_steps
from tests.harness.waiting import wait_until

TABLES = """
    CREATE TABLE items (id int PRIMARY KEY, body text, twice int GENERATED ALWAYS AS (2 * id) STORED);
    CREATE TABLE parted (id int PRIMARY KEY) PARTITION BY HASH (id);
    CREATE TABLE part PARTITION OF parted FOR VALUES WITH (MODULUS 1, REMAINDER 0);
"""


@pytest.fixture
def behind(source, reader, cleanup, monkeypatch):
    """A source that reads in steps of a few transactions, some of which straddle the steps, and where it starts."""
    monkeypatch.setattr(backlog_steps, "_REREAD_PER_MESSAGE", 10**9)
    monkeypatch.setattr("tailrace.drivers.postgres.copy.CHUNK_BYTES", 5000)
    source.script(TABLES)
    publish(reader, "items", "parted")
    reader.start_afresh()
    start = reader.head()
    with source.connect(autocommit=False) as slow, source.connect() as quick:
        for number in range(40):
            slow.execute("INSERT INTO parted VALUES (%s)", [number])
            quick.execute(f"INSERT INTO items SELECT {number} * 1000 + g, md5(g::text) FROM generate_series(1, 400) g")
            quick.execute(f"UPDATE items SET id = -id WHERE id = {number} * 1000 + 1")
            if number % 7 == 0:
                slow.execute("TRUNCATE parted")
                slow.commit()
    eager = CONNECTOR.create(Endpoint(source.url, CONNECTOR.options(read_backlog_over="300kB"), "shop"))
    cleanup.enter_context(closing(eager)).tables()
    return eager, start


def by_table(follower):
    """How tables interleave depends on where reads end."""
    return sorted(follower.catch_up(), key=lambda change: change.table)


def follow(source, start):
    source.lasting_reader(60)
    with closing(Follower(source, start)) as follower:
        return by_table(follower)


def is_reading_by_sql(source, start):
    return "reading" in source.health(start).facts


def test_gives_what_the_stream_gives_then_hands_over_though_nothing_is_committed(source, reader, behind, monkeypatch):
    eager, start = behind
    expected = follow(reader, start)
    eager.lasting_reader(60)
    with closing(Follower(eager, start)) as follower:
        assert eager.health(start).facts["reading"] == "the backlog, by SQL"
        assert by_table(follower) == expected and len(expected) > 16_000
        for patience, key in ((1000, 2), (0, 3)):
            monkeypatch.setattr(backlog, "_PATIENCE_SECONDS", patience)
            source.sql(f"DELETE FROM items WHERE id = {key}")
            assert len(follower.catch_up()) == 1
            assert is_reading_by_sql(eager, start) == bool(patience)
        wait_until(lambda: len(source.slots()) == 1, "the copy of the slot to go")


@pytest.mark.heavy
@pytest.mark.parametrize("is_stopped", [False, True])
def test_the_slot_lets_go_of_a_backlog_as_soon_as_it_is_released(source, behind, monkeypatch, is_stopped):
    eager, start = behind
    monkeypatch.setattr(backlog, "_PATIENCE_SECONDS", 1000)
    backlog_end = source.value("SELECT pg_current_wal_lsn()::text")
    # A checkpoint logs a place from which decoding can restart.
    source.sql("CHECKPOINT")
    head = eager.head()
    rows = 0
    with closing(eager.changes(start)) as stream:
        reached = start
        while reached < head or not eager._backlog._backlog_end:
            chunk = stream.read(0)
            rows += sum(len(batch) for batch in chunk.batches)
            reached = chunk.position or reached
        stream.release(reached)
        while not is_stopped and is_reading_by_sql(eager, start):
            stream.read(0)
    query = """SELECT restart_lsn >= %s::pg_lsn FROM pg_replication_slots
               WHERE NOT temporary AND database = current_database()"""
    assert source.sql(query, [backlog_end]) == [(True,)] and rows > 16_000


@pytest.mark.heavy
@pytest.mark.parametrize("postgres_version", [None])
def test_a_long_backlog_is_released_in_rounds_and_nothing_is_lost(source, reader, behind, monkeypatch):
    eager, start = behind
    expected = len(follow(reader, start))
    monkeypatch.setattr(backlog, "_ROUND_BYTES", 500_000)
    reopened = []
    reopen = eager._reopen
    monkeypatch.setattr(eager, "_reopen", lambda after: reopened.append(after) or reopen(after))
    eager.lasting_reader(60)
    rows = 0
    with closing(eager.changes(start)) as stream:
        reached = start
        while is_reading_by_sql(eager, start):
            chunk = stream.read(0)
            rows += sum(int((batch.ops <= Op.TRUNCATE).sum()) for batch in chunk.batches)
            reached = chunk.position or reached
            stream.release(reached)
            wait_until(lambda: not stream._idle.is_moving, "the slot to be moved")
    assert rows == expected and len(reopened) > 2


def test_a_server_that_refuses_is_streamed(reader, behind, monkeypatch, caplog):
    eager, start = behind
    caplog.set_level("INFO")
    monkeypatch.setattr(backlog_steps, "_SLOT", "SELECT no_such_function(%s)")
    assert follow(eager, start) == follow(reader, start)
    assert "cannot be read by SQL" in caplog.text


def test_starts_from_a_position_that_the_slot_has_not_been_told_of(reader, behind):
    eager, start = behind
    changes = follow(reader, start)
    middle = Position(changes[len(changes) // 2].mark, start.resume)
    assert follow(eager, middle) == [change for change in changes if change.mark > middle.mark]


def test_an_error_in_the_middle_of_a_step_never_passes_for_its_end(behind, monkeypatch):
    eager, start = behind
    steps = backlog.read_steps

    def broken(*arguments):
        yield next(item for item in steps(*arguments) if isinstance(item, backlog_steps.Messages))
        raise Transient("cut")

    monkeypatch.setattr(backlog, "read_steps", broken)
    with pytest.raises(Transient, match="cut"):
        follow(eager, start)


def test_a_statement_that_nobody_reads_is_given_up(source, behind, monkeypatch):
    eager, start = behind
    with closing(eager.changes(start)) as stream:
        wait_until(lambda: stream.read(0).batches, "part of a step")
        assert len(source.slots()) == 2
        monkeypatch.setattr(backlog, "_STALL_SECONDS", 0)
        with pytest.raises(Transient, match="stood still"):
            stream.release(None)
    wait_until(lambda: len(source.slots()) == 1, "the copy of the slot to go")
