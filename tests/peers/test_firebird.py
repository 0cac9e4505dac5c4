"""The generic connectors on an engine that shares nothing with those they were written on."""

import signal
from contextlib import closing
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path

import pytest

import tailrace
from tailrace.conformance.live.sources.sql import Driver
from tailrace.conformance.live.subject import Subject
from tailrace.conformance.sources import SourceConformance
from tailrace.drivers.alchemy.connection import Server
from tailrace.model.errors import TailraceError, Transient
from tests.harness.capabilities import Ability, PinnedTarget, lacks
from tests.harness.live import live
from tests.servers.firebird import PASSWORD, FirebirdServer, driver_folder
from tests.targets.lost_replies import CuttingDriver

pytestmark = pytest.mark.peers


@pytest.fixture(scope="module")
def server():
    with FirebirdServer() as server:
        yield server


@pytest.fixture
def firebird(server):
    return server.create_database()


@lacks(Ability.EVICTION, Ability.LOADER, Ability.RESUMING)
class TestTarget(PinnedTarget):
    @pytest.fixture
    def driver(self, firebird):
        with closing(CuttingDriver(firebird.url)) as driver:
            yield driver


class Comparing(Driver):
    def open(self, task):
        return self.create_source(task)


@lacks(*Driver.lacks)
class TestSource(SourceConformance):
    @pytest.fixture
    def driver(self, firebird):
        with closing(Comparing(Subject.of("source", firebird.url))) as driver:
            yield driver


def test_a_connection_that_is_given_up_lets_go_of_its_tables(firebird):
    with closing(Server(firebird.url, "source", Path())) as server, server.connect() as connection:
        drivers_own = connection.connection.driver_connection
        connection.invalidate()
        assert drivers_own.is_closed()


# A type of Firebird's, a constant, and its text in PostgreSQL.
FROM_FIREBIRD = [
    ("smallint", "-32768", "-32768"),
    ("bigint", "9223372036854775807", "9223372036854775807"),
    ("numeric(18, 4)", "-12345678901234.5678", "-12345678901234.5678"),
    ("numeric(4, 2)", "327.67", "327.67"),
    ("decimal(10, 0)", "123456789012345", "123456789012345"),
    ("float", "0.5", "0.5"),
    ("double precision", "1e0 / 3", "0.3333333333333333"),
    ("boolean", "true", "true"),
    ("char(3)", "'é'", "é  "),
    ("varchar(3)", "'🙂 '", "🙂 "),
    ("varchar(3) CHARACTER SET win1252", "'€'", "€"),
    ("varchar(3) CHARACTER SET octets", "x'00ff20'", r"\x00ff20"),
    ("char(3) CHARACTER SET octets", "x'ff'", r"\xff0000"),
    ("blob SUB_TYPE text", "lpad(CAST('' AS blob SUB_TYPE text), 70000, 'é')", "é" * 70000),
    ("blob SUB_TYPE text CHARACTER SET win1252", "'€'", "€"),
    ("blob", "x'00ff'", r"\x00ff"),
    ("date", "'0001-01-01'", "0001-01-01"),
    ("time", "'23:59:59.9999'", "23:59:59.9999"),
    ("timestamp", "'9999-12-31 03:04:05.1234'", "9999-12-31 03:04:05.1234"),
]
# A type of PostgreSQL's, a text, and what Firebird's driver then returns.
TO_FIREBIRD = [
    ("bigint", "-9223372036854775808", -(2**63)),
    ("numeric(18, 4)", "-12345678901234.5678", Decimal("-12345678901234.5678")),
    ("numeric(30, 3)", "-123456789012345678901234567.500", "-123456789012345678901234567.500"),
    ("numeric", "NaN", "NaN"),
    ("real", "0.1", 0.1),
    ("float8", "0.30000000000000004", 0.30000000000000004),
    ("bool", "t", 1),
    ("varchar(3)", "🙂é ", "🙂é "),
    ("text", "é" * 70000, "é" * 70000),
    ("text", "", ""),
    ("bytea", r"\x00ff", b"\0\xff"),
    ("date", "0001-01-01", date(1, 1, 1)),
    ("time", "23:59:59.999999", "23:59:59.999999"),
    ("timestamp(3)", "2030-01-02 03:04:05.123", datetime(2030, 1, 2, 3, 4, 5, 123000)),
    ("timestamptz(0)", "2030-01-02 04:04:05+01", datetime(2030, 1, 2, 3, 4, 5)),
    ("timestamptz", "2030-01-02 04:04:05.123456+01", "2030-01-02 03:04:05.123456+00"),
    ("interval", "1 mon 2 days", "1 mon 2 days"),
    ("uuid", "6f9619ff-8b86-d011-b42d-00c04fc964ff", "6f9619ff-8b86-d011-b42d-00c04fc964ff"),
    ("jsonb", '{"a": 1.10}', '{"a": 1.10}'),
    ("int[]", "{1,NULL}", "{1,NULL}"),
]


def definitions(samples):
    return ", ".join(f"c{number} {type_}" for number, (type_, _, _) in enumerate(samples))


def kill_at(task, failpoint):
    result = task.start(env={"TAILRACE_FAILPOINT": f"{failpoint}:1", "PYTHONPATH": str(driver_folder())}).wait(120)
    assert result.status == -signal.SIGKILL, result.output


def test_a_task_from_firebird(firebird, target, make_task):
    constants = ", ".join(constant for _, constant, _ in FROM_FIREBIRD)
    firebird.script(f"""
        CREATE TABLE every (id int PRIMARY KEY, {definitions(FROM_FIREBIRD)}, twice COMPUTED BY (id * 2));
        INSERT INTO every VALUES (1, {constants});
        INSERT INTO every (id) VALUES (2);
        CREATE TABLE "lower" ("id" int PRIMARY KEY, "Mixed Case" int);
        INSERT INTO "lower" VALUES (1, 2)""")
    task = make_task({"url": firebird.url, "poll": "0.1s", "max_deletes": "100%"}, target)
    tailrace.run(task.path, until_caught_up=True, strict=True)
    firebird.script(f"""INSERT INTO every VALUES (3, {constants}); DELETE FROM every WHERE id = 2;
                        UPDATE "lower" SET "Mixed Case" = 3""")
    kill_at(task, "cycle.written")
    assert tailrace.verify(task.path)["equal"]
    texts = ", ".join(f"c{number}::text" for number in range(len(FROM_FIREBIRD)))
    expected = tuple(text for _, _, text in FROM_FIREBIRD)
    assert target.sql(f"SELECT twice, {texts} FROM main.every ORDER BY id") == [(2, *expected), (6, *expected)]
    assert target.sql("SELECT * FROM main.lower") == [(1, 3)]


def test_a_cursor_on_firebird(firebird, target, make_task):
    firebird.script("""CREATE TABLE items (id int PRIMARY KEY, n int, "at" timestamp);
                       INSERT INTO items VALUES (1, 1, localtimestamp)""")
    with live(make_task({"url": firebird.url, "poll": "0.1s", "cursor": "at"}, target)) as running:
        firebird.sql('UPDATE items SET n = 2, "at" = localtimestamp')
        running.sync()
    assert target.sql("SELECT id, n FROM main.items") == [(1, 2)]


def test_a_task_into_firebird(source, firebird, make_task):
    def insert(number):
        source.sql(f"INSERT INTO every VALUES ({number}{', %s' * len(texts)})", texts)

    texts = [text for _, text, _ in TO_FIREBIRD]
    wide = ", ".join(f"column_number_{number} int" for number in range(300))
    source.script(f"""
        CREATE TABLE every (id int PRIMARY KEY, {definitions(TO_FIREBIRD)});
        INSERT INTO every (id) VALUES (2), (3);
        CREATE TABLE wide (id text PRIMARY KEY, {wide});
        CREATE TABLE keyless (short varchar(3), long text);
        ALTER TABLE keyless REPLICA IDENTITY FULL;
        INSERT INTO keyless VALUES ('a', 'b'), ('a', 'b'), ('a ', 'b'), ('a', 'b ')""")
    insert(1)
    task = make_task(source, firebird)
    tailrace.run(task.path, until_caught_up=True, strict=True)
    insert(4)
    source.script("""
        UPDATE every SET c0 = 5 WHERE id = 2; DELETE FROM every WHERE id = 3;
        DELETE FROM keyless WHERE ctid = '(0,1)' OR short = 'a '; INSERT INTO keyless VALUES ('c', NULL)""")
    kill_at(task, "cycle.written")
    kill_at(task, "cycle.committed")
    source.sql("ALTER TABLE every ADD plan varchar(5) DEFAULT 'free', ALTER c7 TYPE varchar(9)")
    assert tailrace.verify(task.path)["equal"]
    expected = (*(value for _, _, value in TO_FIREBIRD), "free")
    updated = (2, 5, *[None] * (len(texts) - 1), "free")
    assert firebird.sql('SELECT * FROM "every" ORDER BY 1') == [(1, *expected), updated, (4, *expected)]
    assert sorted(firebird.sql('SELECT * FROM "keyless"')) == [("a", "b"), ("a", "b "), ("c", None)]

    firebird.sql("""UPDATE "every" SET "c7" = '🙂é' WHERE "id" = 1""")
    assert not tailrace.verify(task.path)["equal"]
    tailrace.verify(task.path, repair=True)
    assert firebird.sql('SELECT * FROM "every" WHERE "id" = 1') == [(1, *expected)]


def test_a_table_of_the_users_is_never_given_a_value_that_it_would_change(source, firebird, make_task):
    source.script("""
        CREATE TABLE items (id int PRIMARY KEY, at timestamp, name text, ratio float8, clock time);
        INSERT INTO items VALUES (1, '2030-01-02 03:04:05.1234', '€', 0.5, '01:02:03.5'),
            (2, '2030-01-02 03:04:05.12345', NULL, NULL, NULL), (3, NULL, '表', NULL, NULL),
            (4, NULL, NULL, 0.30000000000000004, NULL), (5, NULL, NULL, NULL, '01:02:03.00001'),
            (6, NULL, 'too long a name', NULL, NULL)""")
    firebird.sql("""CREATE TABLE "items" ("id" int PRIMARY KEY, "at" timestamp,
                    "name" varchar(3) CHARACTER SET win1252, "ratio" float, "clock" time)""")
    task = make_task(source, firebird, on_bad_row="quarantine")
    tailrace.run(task.path, until_caught_up=True)
    assert firebird.sql('SELECT "id", "name" FROM "items"') == [(1, "€")]


def test_a_wrong_password_or_file_is_not_tried_again(firebird, target, make_task):
    for url, words in (
        (firebird.url.replace(PASSWORD, "wrong-horse"), "password"),
        (f"{firebird.url}x", "No such file"),
    ):
        with pytest.raises(TailraceError, match=words) as refusal:
            tailrace.run(make_task(url, target).path, until_caught_up=True)
        assert not isinstance(refusal.value, Transient)
