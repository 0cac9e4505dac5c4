"""What the server reads to apply a change does not grow with the table, or with a key's past."""

from collections import Counter
from dataclasses import replace

import pytest

from tailrace.conformance.target_suite.rig import COLUMNS, Change, Rig, insert, update
from tailrace.model.batch import Op
from tailrace.model.checkpoint import Phase, TableState
from tailrace.model.destination import Evolution, Mode
from tailrace.model.schema import Column, Kind, Type
from tests.targets.mysql_driver import MySQLDriver

ROWS = 4000
FEW = ROWS / 10
"""MySQL also counts the few hundred rows that it reads in its own catalog."""
NAMES = ("id", "body", "n")


@pytest.fixture(params=["postgres", "mariadb", pytest.param("mysql", marks=pytest.mark.heavy)])
def rig(request, cleanup):
    if request.param == "postgres":
        yield request.getfixturevalue("postgres")
        return
    with request.getfixturevalue("mysql_target_servers")(request.param).create_database() as database:
        yield Rig(MySQLDriver(database), cleanup)
        cleanup.close()


def rows_read_so_far(rig, cycle):
    session = cycle._session
    if rig.target.dialect.title == "PostgreSQL":
        query = "SELECT sum(seq_tup_read + coalesce(idx_tup_fetch, 0)) FROM pg_stat_xact_user_tables"
        return int(session.query(f"{query} WHERE relname = 'items'")[0][0])
    return sum(int(count) for _, count in session.query(r"SHOW SESSION STATUS LIKE 'Handler\_read%'"))


def rows_read(rig, table, *batches):
    """Applies the batches in one cycle."""
    cycle = rig.begin()
    before = rows_read_so_far(rig, cycle)
    for changes in batches:
        assert rig.write(cycle, table, changes).unmatched == 0
    read = rows_read_so_far(rig, cycle) - before
    rig.commit(cycle)
    return read


def row(number, n=None):
    """No one column tells the rows apart, and each has NULLs."""
    return (str(number % 63) if number % 63 else None, f"row {number // 63}" if number >= 63 else None, n)


def rewrite(old, new):
    return Change(Op.UPDATE, dict(zip(NAMES, old, strict=True)), dict(zip(NAMES, new, strict=True)))


def keyless(rig, mode=Mode.MIRROR, rows=None):
    columns = tuple(replace(column, nullable=True) for column in COLUMNS)
    table = replace(rig.table(mode=mode, keyed=False), columns=columns)
    rig.load(Evolution(None, table), rows or [row(number) for number in range(ROWS)])
    return table


def drop_indexes(rig, table):
    dialect = rig.target.dialect
    with dialect.session() as session:
        (stored,) = session.describe([table.name])
        session.query(*(dialect.drop_key(table.name, index) for index in stored.indexes))


def restarted(rig, table):
    owning = replace(rig.checkpoint, tables={"items": TableState(Phase.STREAMING, destination=table)})
    rig.begin().commit(owning, ["items"], None, ())
    return Rig(rig.driver, rig.stack)


@pytest.mark.parametrize(
    "mode", [Mode.MIRROR, *(pytest.param(mode, marks=pytest.mark.heavy) for mode in (Mode.HISTORY, Mode.SOFT_DELETE))]
)
def test_a_keyless_table_is_searched_and_not_scanned(rig, mode):
    table = keyless(rig, mode)
    assert rows_read(rig, table, [rewrite(row(0), row(0, "1"))]) < FEW
    assert rows_read(rig, table, [rewrite(row(0, "1"), row(0))]) < FEW
    changes = [rewrite(row(number), row(number, "2")) for number in range(ROWS)]
    batches = [changes[start : start + 100] for start in range(0, ROWS, 100)]
    assert rows_read(rig, table, *batches) < 15 * ROWS
    assert rig.viewed(table) == Counter(row(number, "2") for number in range(ROWS))


def test_rows_that_differ_only_late_in_a_long_text_do_not_each_read_the_others(rig):
    rows = [("1", f"{'x' * 100}{number}", None) for number in range(1000)]
    table = keyless(rig, rows=rows)
    assert rows_read(rig, table, [rewrite(old, (*old[:2], "1")) for old in rows]) < 15 * len(rows)
    assert rig.stored(table, "n") == Counter({("1",): len(rows)})


def test_a_keyless_table_of_an_earlier_release_gets_its_index_on_opening(rig):
    table = keyless(rig)
    drop_indexes(rig, table)
    rig = restarted(rig, table)
    assert rows_read(rig, table, [rewrite(row(70), row(70, "1"))]) < FEW


def test_the_index_of_values_follows_the_tables_columns(rig):
    table = keyless(rig)
    document = replace(table.columns[2], type=Type(Kind.JSON))
    retyped = replace(table, columns=(*table.columns[:2], document, Column("extra", Type(Kind.INT, 32))))
    rig.target.evolve(Evolution(table, retyped))
    narrowed = replace(retyped, columns=retyped.columns[:3])
    rig.target.evolve(Evolution(retyped, narrowed, keep=True))
    assert rows_read(rig, narrowed, [rewrite(row(70), row(70, "1"))]) < FEW
    with rig.target.dialect.session() as session:
        assert len(session.describe([table.name])[0].indexes) == 1


@pytest.mark.parametrize("mode", [Mode.HISTORY, Mode.CHANGES])
def test_an_update_does_not_read_its_keys_past(rig, mode):
    table = rig.create(rig.table(mode=mode))
    keys = [str(number) for number in range(8)]
    rig.apply(table, *(insert(id=key, body="long", n="0") for key in keys))
    rig.apply(table, *(update(key, body="long", n=str(n)) for n in range(ROWS // 8) for key in keys))
    if mode is Mode.CHANGES:
        drop_indexes(rig, table)
        rig = restarted(rig, table)
    if rig.target.dialect.title != "PostgreSQL":
        # For some seconds InnoDB may still believe that there are eight rows, which are not worth an index.
        with rig.target.dialect.session() as session:
            session.query("ANALYZE TABLE items")
    assert rows_read(rig, table, [update("1", n="-1")]) < FEW
    assert rows_read(rig, table, [update(key, n="-2") for key in keys]) < FEW
    assert rig.viewed(table) == Counter((key, "long", "-2") for key in keys)
