"""A cycle's tables share their round trips, and each still gets its own counts, errors and settings."""

from collections import Counter
from dataclasses import replace

import psycopg
import pytest

from tailrace.conformance.target_suite.rig import Rig, batch_of, delete, insert, update
from tailrace.model.batch import Rows
from tailrace.model.destination import Evolution, Mode
from tailrace.model.errors import BadRow, Fenced, Locked, TableError, Transient
from tailrace.model.target import Care
from tailrace.model.together import Join, TableFailed, Write
from tests.targets.drivers import PostgresDriver
from tests.targets.mysql_driver import MySQLDriver

ROWS = [insert(id=str(n), body="old", n="0") for n in (1, 2, 3)]


@pytest.fixture(params=["postgres", "mariadb"])
def rig(request, proxy_to, cleanup):
    is_postgres = request.param == "postgres"
    database = request.getfixturevalue("target" if is_postgres else "mariadb_target")
    driver = (PostgresDriver if is_postgres else MySQLDriver)(database)
    proxy = proxy_to(database)
    driver.url = database.url_with(port=proxy.port)
    rig = Rig(driver, cleanup)
    rig.proxy = proxy
    yield rig
    cleanup.close()


def write_all(rig, changes):
    """Writes each table's changes in one cycle. Returns what became of them, and the round trips that it took."""
    before = rig.proxy.round_trips
    first_seq = 100 * (rig.checkpoint.cycle_id + 1)
    cycle = rig.begin()
    try:
        written = cycle.write_all([Write(t, batch_of(some, t.names), Care(first_seq)) for t, some in changes])
        rig.commit(cycle)
    except BaseException:
        cycle.abort()
        raise
    return written, rig.proxy.round_trips - before


def changes_for(table):
    if table.key:
        # The first update leaves a value out, and the second finds no row.
        return [update("1", n="1"), update("7", body="lost", n="7"), delete("2"), insert(id="4", body="new", n="4")]
    return [replace(delete("2"), old=ROWS[1].new), insert(id="4", body="new", n="4")]


@pytest.mark.heavy
def test_round_trips_do_not_follow_the_number_of_tables(rig):
    kinds = [(mode, keyed) for mode in Mode for keyed in (True, False)]
    copies = [
        [rig.create(rig.table(f"t{copy}_{number}", *kind)) for number, kind in enumerate(kinds)] for copy in range(4)
    ]
    alone, few, *many = copies
    write_all(rig, [(table, ROWS) for tables in copies for table in tables])
    expected = [rig.apply(table, *changes_for(table)) for table in alone]

    written, trips_for_few = write_all(rig, [(table, changes_for(table)) for table in few])
    assert written == expected
    written, trips_for_many = write_all(rig, [(table, changes_for(table)) for tables in many for table in tables])
    assert written == 2 * expected
    assert trips_for_many <= trips_for_few + 2 <= 14
    assert expected[kinds.index((Mode.MIRROR, True))].unmatched == 1
    for tables in zip(*copies, strict=True):
        first, *others = (rig.stored(table, "id", "body", "n") for table in tables)
        assert first and others == [first] * 3


def test_a_small_cycle_takes_two_round_trips_and_its_commit(rig):
    table = rig.create(rig.table())
    write_all(rig, [(table, ROWS)])
    before = rig.proxy.round_trips
    cycle = rig.begin()
    rig.write(cycle, table, [update("1", body="new", n="1"), delete("2"), insert(id="4", body="new", n="4")])
    assert rig.proxy.round_trips - before == 2
    rig.commit(cycle)
    assert rig.stored(table, "id", "n") == Counter([("1", "1"), ("3", "0"), ("4", "4")])


def test_an_error_is_its_own_tables_whoever_sends_the_queue(rig):
    first, second, third = (rig.create(rig.table(name)) for name in ("first", "second", "third"))
    write_all(rig, [(table, ROWS) for table in (first, second, third)])
    fine = [update("1", body="new", n="1")]
    with pytest.raises(TableFailed) as failure:
        write_all(rig, [(first, fine), (second, [ROWS[0]]), (third, fine)])
    assert failure.value.table == second.name
    assert isinstance(failure.value.error, BadRow) and failure.value.error.message.startswith(str(second.name))

    write_all(rig, [(table, [delete("3")]) for table in (first, second, third)])
    rig.driver.sql(f"DROP TABLE {rig.driver.sql_name(third.name)}")
    with pytest.raises(TableFailed) as failure:
        write_all(rig, [(first, fine), (second, fine), (third, fine)])
    assert failure.value.table == third.name and isinstance(failure.value.error, TableError)
    assert rig.stored(first, "body") == Counter([("old",), ("old",)])

    Rig(rig.driver, rig.stack)
    with pytest.raises(Fenced):
        write_all(rig, [(first, fine), (second, fine)])
    assert rig.stored(first, "body") == Counter([("old",), ("old",)])


def test_small_loads_share_round_trips_and_leave_out_one_that_needs_care(rig):
    modes = [*Mode, *Mode]
    tables = [rig.table(f"t{number}", mode) for number, mode in enumerate(modes)]
    repeating = rig.table("repeating", Mode.HISTORY)
    keyless_row = rig.table("null_key")
    rows = Rows.from_tuples(tables[0].names, [("1", "it's", "1"), ("2", None, None)])
    loads = [(Evolution(None, table), rows) for table in tables]
    loads.append((Evolution(None, repeating), Rows.concat([rows, rows])))
    loads.append((Evolution(None, keyless_row), Rows.from_tuples(tables[0].names, [(None, "", "1")])))
    before = rig.proxy.round_trips
    *loaders, for_repeating, for_keyless_row = rig.target.load_together(loads)
    assert for_repeating is None and for_keyless_row is None
    for loader in loaders:
        loader.number_changes("00000001", 1)
    cycle = rig.begin()
    cycle.join_all([Join(loader, 0) for loader in loaders])
    rig.commit(cycle)
    assert rig.proxy.round_trips - before < 50
    for table in tables:
        assert rig.stored(table, "id", "body") == Counter([("1", "it's"), ("2", None)])
    assert "tailrace_load" not in str(rig.driver.footprint())


def test_postgres_does_not_round_an_insert_into_a_column_that_was_just_altered(postgres, target):
    target.sql("CREATE TABLE shop.items (id bigint PRIMARY KEY, body text, n numeric)")
    table = postgres.table()
    postgres.apply(table, ROWS[0])
    target.sql("ALTER TABLE shop.items ALTER n TYPE int")
    with pytest.raises(BadRow):
        postgres.apply(table, insert(id="2", body="", n="1.5"))


def test_a_refused_delete_from_a_keyless_table_loses_no_copy(rig):
    table = rig.create(rig.table(mode=Mode.SOFT_DELETE, keyed=False))
    rig.apply(table, ROWS[0], ROWS[0], ROWS[1])
    rig.driver.sql(f"ALTER TABLE {rig.driver.sql_name(table.name)} ADD CHECK (id <> 1 OR NOT _deleted)")
    deletes = [replace(delete(""), old=row.new) for row in ROWS[:2]]
    written = rig.apply(table, *deletes, care=Care(isolate=True))
    assert [rejection.row["id"] for rejection in written.rejected] == ["1"]
    assert rig.stored(table, "id", "_deleted") == Counter([("1", "f"), ("1", "f"), ("2", "t")])


def test_a_lost_fence_is_not_blamed_on_a_sql_step(rig):
    Rig(rig.driver, rig.stack)
    with pytest.raises(Fenced):
        rig.begin().execute("SELECT 1", {})


def test_a_bad_row_does_not_hide_that_the_transaction_is_lost(rig):
    def refuse(rows):
        raise BadRow("it was rounded")

    is_postgres = isinstance(rig.driver, PostgresDriver)
    with pytest.raises(Transient), rig.target.dialect.session() as session:
        session.send_check(refuse, "SELECT 1")
        session.send_query("SELECT pg_terminate_backend(pg_backend_pid())" if is_postgres else "KILL CONNECTION_ID()")
        session.flush()


def test_a_lock_on_the_control_table_is_not_blamed_on_a_table(postgres, target):
    table = postgres.create(postgres.table())
    with postgres.target.dialect.session() as session:
        session.query("SET lock_timeout = '50ms'")
    with psycopg.connect(target.url) as holder:
        holder.execute("LOCK TABLE tailrace.tailrace_status")
        with pytest.raises(Transient, match="control tables") as failure:
            postgres.apply(table, ROWS[0])
    assert not isinstance(failure.value, Locked)
