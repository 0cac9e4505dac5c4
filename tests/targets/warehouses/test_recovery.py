"""Lost replies, crashes and stale writers, at every statement that could matter."""

import itertools
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace

import pytest

from tailrace.conformance.target_rig import COLUMNS, Change, Rig, delete, insert, spelled, update
from tailrace.model.batch import Op, Rows
from tailrace.model.destination import Evolution, Mode
from tailrace.model.errors import Fenced, TailraceError, Transient
from tailrace.model.schema import TEXT, Column, Kind, Type
from tests.targets.warehouses.engine import Lost, Refused

ONE, TWO = insert(id="1", body="one", n="1"), insert(id="2", body="two", n="2")
journalled = pytest.mark.parametrize("vendor", ["doris", "databricks"])


def publishes(statement):
    """Whether it changes anything but a stage."""
    staging = not statement.startswith("UPDATE") and "tailrace_stage_" in " ".join(statement.lower().split()[:6])
    return not staging and not statement.startswith(("SELECT", "SHOW", "SET", "PUT", "REMOVE", "ROLLBACK"))


@contextmanager
def outage(engine, number, side):
    """From the given side of the statement with this number, nothing gets through. Yields whether it came to that."""
    seen, begun = itertools.count(), []

    def trip(statement):
        if begun or (publishes(statement) and next(seen) == number):
            begun.append(statement)
            raise Lost

    def stay_down(statement):
        if begun:
            raise Lost

    engine.before, engine.after = (trip, stay_down) if side == "before" else (stay_down, trip)
    try:
        with suppress(Transient):
            yield begun
    finally:
        engine.before = engine.after = lambda statement: None


@pytest.mark.parametrize("side", ["before", "after"])
def test_a_cycle_cut_at_any_statement_arrives_once(engine, driver, side):
    """Each mode is harmed by another kind of replay: a moved key, an ended version, an appended row."""
    with ExitStack() as stack:
        rig = Rig(driver, stack)
        mirror, history, log = (rig.create(rig.table(m.value, m)) for m in (Mode.MIRROR, Mode.HISTORY, Mode.CHANGES))

        def cycle(rig, step):
            moved = Change(Op.UPDATE, {"id": str(step)}, {"id": str(step + 1), "n": str(step)}, second=step + 1)
            cycle = rig.begin()
            try:
                for table in (mirror, history, log):
                    rig.write(cycle, table, [moved if step else ONE])
                rig.commit(cycle)
            except Transient:
                cycle.abort()
                raise

        cycle(rig, 0)
        for step in itertools.count(1):
            with outage(engine, step - 1, side) as begun:
                cycle(rig, step)
            rig = Rig(driver, stack)
            arrived = rig.checkpoint.cycle_id == step + 1
            assert rig.stored(mirror, "id") == Counter([(str(step + arrived),)])
            if not arrived:
                cycle(rig, step)
            assert rig.stored(mirror) == Counter([(str(step + 1), "one", str(step))])
            assert rig.stored(history, "id", "body") == Counter((str(n + 1), "one") for n in range(step + 1))
            assert rig.stored(log, "_op") == Counter({("insert",): 1, ("update_before",): step, ("update",): step})
            assert [record.id for record in rig.target.cycles(99)] == list(range(step + 1, 0, -1))
            assert not [name for _, name in engine.tables if "stage" in name.lower()]
            if not begun:
                break
        assert step > 5


@journalled
def test_a_load_and_a_truncate_are_finished_after_a_crash(engine, rig):
    table = rig.create(rig.table(mode=Mode.HISTORY, keyed=False))
    rig.apply(table, ONE)
    loader = rig.loader(Evolution(table, table))
    loader.write(Rows.from_tuples(table.names, [("7", None, None)] * 2), isolate=False)
    loader.finish()
    cycle = rig.begin()
    cycle.join(loader, 5_000_000)
    rig.write(cycle, table, [Change(Op.TRUNCATE, second=6), replace(TWO, second=7)])
    with outage(engine, 3, "after") as begun:
        rig.commit(cycle)
    cycle.abort()
    loader.discard()
    assert "items" in begun[0]
    assert Rig(rig.driver, rig.stack).checkpoint.cycle_id == 2
    assert rig.stored(table, "id", "_valid_to") == Counter([("1", spelled(5)), *[("7", spelled(6))] * 2, ("2", None)])


@journalled
def test_a_writer_frozen_while_publishing_overwrites_nothing(engine, rig):
    table = rig.create(rig.table())

    def overtake(statement):
        if publishes(statement) and "`items`" in statement:
            engine.before = lambda statement: None
            second = Rig(rig.driver, rig.stack)
            assert rig.stored(table, "body") == Counter([("one",)])
            second.apply(table, update("1", body="newer", n=None))

    engine.before = overtake
    with pytest.raises(Fenced):
        rig.apply(table, ONE)
    assert (rig.stored(table, "body"), rig.peek().cycle_id) == (Counter([("newer",)]), 2)


@journalled
def test_a_cycle_that_cannot_be_published_waits_and_is_not_lost(engine, rig):
    table = rig.create(rig.table())

    def refuse(statement):
        if publishes(statement) and "`items`" in statement:
            raise Refused("permission denied")

    engine.before = refuse
    for attempt in (lambda: rig.apply(table, ONE), lambda: Rig(rig.driver, rig.stack)):
        with pytest.raises(TailraceError, match=r"(?s)cannot be published to shop\.items.*permission denied"):
            attempt()
    assert rig.peek().position is None
    engine.before = lambda statement: None
    assert Rig(rig.driver, rig.stack).checkpoint.cycle_id == 1
    assert rig.stored(table) == Counter([("1", "one", "1")])


def test_an_alteration_cut_at_any_statement_is_finished(engine, rig):
    columns = (COLUMNS[0], COLUMNS[1], Column("n", Type(Kind.DECIMAL, 5, 1), id=3), Column("gone", TEXT, id=4))
    wider = Column("n", Type(Kind.DECIMAL, 9, 2), id=3)
    altered = (COLUMNS[0], replace(COLUMNS[1], name="text"), wider, Column("plan", TEXT, id=5))
    for number in itertools.count():
        old = rig.create(replace(rig.table(f"items_{number}"), columns=columns))
        rig.apply(old, insert(id="1", body="one", n="1.5", gone="g"))
        evolution = Evolution(old, replace(old, columns=altered), {"plan": "it's"})
        with outage(engine, number, "after") as begun:
            rig.target.evolve(evolution)
        rig.target.evolve(evolution)
        assert rig.stored(evolution.new) == Counter([("1", "one", "1.50", "it's")])
        assert len(rig.driver.reader.listing(old.name)) == 4
        assert not [name for _, name in engine.tables if "rebuild" in name.lower()]
        if not begun:
            break
    assert number > 5


@pytest.mark.parametrize("vendor", ["snowflake"])
def test_a_view_undoes_later_cycles_or_says_that_it_cannot(rig):
    table = rig.create(rig.table())
    rig.apply(table, ONE, TWO)
    view = rig.target.view()
    rig.apply(table, update("1", id="3"), delete("2"))
    rig.apply(table, TWO, update("3", n="9"))
    assert sorted(
        row["id"] + row["n"] for rows in view.rows(table) for row in rows.to_arrow(table.names).to_pylist()
    ) == ["11", "22"]
    rig.apply(table, Change(Op.TRUNCATE))
    with pytest.raises(Transient, match="while it was read"):
        list(view.rows(table))
