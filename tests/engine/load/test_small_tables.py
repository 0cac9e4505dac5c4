"""Many small tables take few round trips, and one that is busy, locked or unfit takes none of the others with it."""

import pytest

import tailrace
from tailrace.engine.load.small_tables import SmallTables
from tailrace.sources.postgres.source import PostgresSource
from tests.harness.compare import assert_equal
from tests.harness.live import live
from tests.harness.waiting import wait_until

TABLES = 60


def each(script, count=TABLES):
    return "".join(script.format(number) for number in range(count))


@pytest.fixture
def grouped(monkeypatch):
    """The names of the tables that were loaded in a group."""
    names = set()
    load = SmallTables.load

    def noting(group):
        finished = load(group)
        names.update(name.rpartition(".")[2] for name in finished)
        return finished

    monkeypatch.setattr(SmallTables, "load", noting)
    return names


@pytest.mark.heavy
@pytest.mark.parametrize("engine", ["postgres", "mariadb"])
def test_round_trips_do_not_follow_the_number_of_tables(request, engine, proxy_to, make_task, cleanup, grouped):
    if engine == "postgres":
        source = request.getfixturevalue("source")
        target = request.getfixturevalue("target")
    else:
        server = request.getfixturevalue("mariadb")
        source = cleanup.enter_context(server.create_database())
        target = cleanup.enter_context(server.create_database())
    source.script(each("CREATE TABLE t{0} (id int PRIMARY KEY, n int); INSERT INTO t{0} VALUES (1, 0), (2, 0);"))
    to_source = proxy_to(source)
    to_target = proxy_to(target)
    task = make_task(source.url_with(port=to_source.port), target.url_with(port=to_target.port))

    def trips(command):
        before = (to_source.round_trips, to_target.round_trips)
        command()
        return to_source.round_trips - before[0], to_target.round_trips - before[1]

    def catch_up():
        tailrace.run(task.path, until_caught_up=True)

    on_source, on_target = trips(catch_up)
    assert len(grouped) >= TABLES
    # A task also asks questions as time passes, a MySQL source most of all, so the bounds allow for a slow machine.
    assert on_target < 6 * TABLES
    assert engine == "mariadb" or on_source < 8 * TABLES

    _, when_idle = trips(catch_up)
    changes = "UPDATE t{0} SET n = 1 WHERE id = 1; DELETE FROM t{0} WHERE id = 2; INSERT INTO t{0} VALUES (3, 3);"
    source.script(f"BEGIN; {each(changes)} COMMIT")
    _, when_behind = trips(catch_up)
    assert when_behind - when_idle < TABLES
    assert target.sql(f"SELECT * FROM t{TABLES - 1} ORDER BY id") == [(1, 1), (3, 3)]


@pytest.mark.heavy
def test_a_table_that_needs_care_is_loaded_by_itself(source, target, make_task, monkeypatch, grouped):
    source.script(each("CREATE TABLE t{0} (id int PRIMARY KEY, n text); INSERT INTO t{0} VALUES (1, 'a');", 10))
    source.script("""
        CREATE TABLE empty (id int PRIMARY KEY);
        CREATE TABLE keyless (n int); ALTER TABLE keyless REPLICA IDENTITY FULL; INSERT INTO keyless VALUES (1), (1);
        CREATE TABLE busy (n int); ALTER TABLE busy REPLICA IDENTITY FULL;
        CREATE TABLE large (id int PRIMARY KEY, n text);
        INSERT INTO large SELECT g, repeat('x', 1000) FROM generate_series(1, 1500) g;
        CREATE TABLE unfit (id int PRIMARY KEY, n text); INSERT INTO unfit VALUES (1, 'a'), (2, 'too long')""")
    target.script("CREATE TABLE unfit (id int PRIMARY KEY, n varchar(1)); CREATE TABLE t0 (id int PRIMARY KEY, n text)")
    reading = PostgresSource.reading

    def with_writes_around(self, after, wanted):
        """A table without a key would get twice, or lose, a row of which we cannot tell whether the reading has it."""
        source.sql("INSERT INTO busy VALUES (1)")
        snapshot = reading(self, after, wanted)
        source.sql("INSERT INTO busy VALUES (2)")
        snapshot.position = self.head()
        return snapshot

    monkeypatch.setattr(PostgresSource, "reading", with_writes_around)
    task = make_task(source, target, on_bad_row="quarantine")
    with live(task):
        pass
    assert grouped == {"items", "orders", "empty", "keyless", *(f"t{number}" for number in range(10))}
    assert_equal(source, target, [f"public.{name}" for name in [*grouped, "busy", "large"]])
    assert target.sql("SELECT * FROM unfit") == [(1, "a")]
    assert target.sql("SELECT row_key::jsonb ->> 'id' FROM tailrace.tailrace_exceptions") == [("2",)]


@pytest.mark.heavy
def test_an_open_writer_keeps_only_its_own_table_from_being_published(source, target, make_task):
    source.script(each("CREATE TABLE t{0} (id int PRIMARY KEY);", 5))
    task = make_task(source, target)
    with source.connect(autocommit=False) as writer:
        writer.execute("INSERT INTO t3 VALUES (1)")
        running = task.start()
        published = "SELECT tablename FROM pg_publication_tables WHERE tablename ^@ 't' ORDER BY 1"
        running.wait_until(lambda: source.sql(published) == [("t0",), ("t1",), ("t2",), ("t4",)], "the other tables")
    running.wait_until(lambda: target.sql("SELECT 1 FROM pg_tables WHERE tablename = 't3'"), "its load")
    wait_until(lambda: target.sql("SELECT * FROM t3") == [(1,)], "its row")
