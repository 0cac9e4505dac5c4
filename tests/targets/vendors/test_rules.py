"""What differs on these engines, on the simulator."""

from collections import Counter
from dataclasses import replace

import pytest

from tailrace.conformance.target_rig import COLUMNS, Rig, delete, insert
from tailrace.model.batch import Rows
from tailrace.model.checkpoint import Phase, TableState
from tailrace.model.destination import Evolution
from tailrace.model.errors import BadRow, TableError, Transient
from tailrace.model.schema import TEXT, Column, Kind, Type
from tailrace.model.target import Care
from tests.targets.vendors.simulator import Db2, Oracle, SqlServer

ONE = insert(id="1", body="one", n=None)


@pytest.fixture
def rig(driver, cleanup):
    yield Rig(driver, cleanup)
    cleanup.close()


def test_after_a_lost_reply_the_target_says_that_a_load_and_its_changes_are_in(rig):
    table = rig.table(keyed=False)
    loader = rig.loader(Evolution(None, table))
    loader.write(Rows.from_tuples(table.names, [("2", "two", None)]), isolate=False)
    loader.finish()
    cycle = rig.begin()
    cycle.join(loader, 0)
    rig.write(cycle, table, [ONE])
    rig.driver.simulator.loses_next_commit_reply = True
    with pytest.raises(Transient):
        rig.commit(cycle)
    cycle.abort()
    loader.discard()
    assert rig.target.open(rig.owner, again=True).cycle_id == 1
    assert rig.stored(table) == Counter([("1", "one", None), ("2", "two", None)])


def test_staging_commits_nothing_and_a_long_state_is_stored(rig):
    table, cycle = rig.create(rig.table()), rig.begin()
    rig.write(cycle, table, [ONE])
    rig.write(cycle, table, [delete("2")])
    cycle.abort()
    assert not rig.stored(table)
    long = replace(rig.checkpoint, tables={"items": TableState(Phase.SUSPENDED, "長'" * 20_000)})
    rig.begin().commit(long, ["items"], None, ())
    assert rig.peek() == long


@pytest.mark.parametrize(
    ("vendor", "type_", "good", "bad"),
    [
        (Oracle, TEXT, " ", ""),
        (SqlServer, Type(Kind.TEXT, 1), "🙂", "🙂 "),
        (SqlServer, Type(Kind.DATE), "2020-02-29", "2021-02-29"),
        (Db2, Type(Kind.TEXT, 1), "🙂", "🙂 "),
    ],
)
def test_what_the_engine_would_alter_is_a_bad_row(rig, type_, good, bad):
    table = rig.create(replace(rig.table(), columns=(COLUMNS[0], Column("v", type_))))
    with pytest.raises(BadRow, match="cannot hold"):
        rig.apply(table, insert(id="2", v=bad))
    assert len(rig.apply(table, insert(id="1", v=good), insert(id="2", v=bad), care=Care(isolate=True)).rejected) == 1
    assert rig.stored(table) == Counter([("1", good)])


@pytest.mark.parametrize("vendor", [SqlServer])
def test_an_error_that_ends_the_transaction_is_not_taken_for_one_bad_row(rig):
    with rig.target.dialect.session() as session, pytest.raises(TableError) as caught, session.savepoint():
        session.connection.rollback()
        raise BadRow("conversion failed")
    assert type(caught.value) is TableError
