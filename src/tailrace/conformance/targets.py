"""The obligations of a target, as tests. Subclass `TargetConformance` and give it a `driver` fixture:

class TestMine(TargetConformance):
    @pytest.fixture
    def driver(self, database):
        return MyDriver(database)

Tests of what a target says that it lacks (a mode, a view, a loader, SQL) are skipped, with the reason.
"""

from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from datetime import UTC, datetime

import pytest

from tailrace.conformance.target_suite.children import ChildConformance
from tailrace.conformance.target_suite.driver import TargetDriver
from tailrace.conformance.target_suite.loads import LoadConformance
from tailrace.conformance.target_suite.purge import PurgeConformance
from tailrace.conformance.target_suite.recovery import RecoveryConformance
from tailrace.conformance.target_suite.rig import COLUMNS, Rig, counted, insert
from tailrace.conformance.target_suite.rows import RowConformance
from tailrace.conformance.target_suite.views import ViewConformance
from tailrace.model.batch import Rows
from tailrace.model.checkpoint import FORMAT_VERSION, Checkpoint, Phase, StepResult, TableState
from tailrace.model.destination import Destination, Evolution, Mode
from tailrace.model.errors import Fenced, TailraceError, Transient
from tailrace.model.position import Position
from tailrace.model.schema import BOOL, TIMESTAMPTZ, Column, Kind, TableName, Type
from tailrace.model.target import Occupancy

__all__ = ["Rig", "TargetConformance", "TargetDriver"]

_ROW = insert(id="1", body="one", n=None)
_SAMPLES = [
    (BOOL, "t"),
    (Type(Kind.INT, 64), "-9223372036854775808"),
    (Type(Kind.DECIMAL, 20, 4), "-1234567890123456.5000"),
    (Type(Kind.FLOAT, 64), "0.30000000000000004"),
    (Type(Kind.BINARY), r"\x00ff5c"),
    (Type(Kind.DATE), "1999-12-31"),
    (Type(Kind.TIMESTAMP, 6), "1969-12-31 23:59:59.999999"),
    (TIMESTAMPTZ, "2030-01-02 03:04:05.5+00"),
    (Type(Kind.UUID), "123e4567-e89b-12d3-a456-426614174000"),
]


class TargetConformance(
    PurgeConformance, RowConformance, RecoveryConformance, ViewConformance, ChildConformance, LoadConformance
):
    @pytest.fixture
    def rig(self, driver: TargetDriver) -> Iterator[Rig]:
        with ExitStack() as stack:
            yield Rig(driver, stack)

    def test_reading_needs_no_open_and_creates_nothing(self, driver: TargetDriver) -> None:
        before = driver.footprint()
        with closing(driver.open("conformance")) as target:
            table = Destination(TableName(driver.schema, "items"), COLUMNS, ("id",), ("id",), target.modes[0])
            assert [problem for problem in target.check([table]) if not problem.warning] == []
            assert target.occupancy([table]).get(table.name, Occupancy()) == Occupancy()
            assert (target.peek(), target.cycles(5)) == (Checkpoint(), [])
            target.forget()
        assert driver.footprint() == before

    def test_checkpoint_comes_back_as_it_was_stored(self, rig: Rig) -> None:
        assert rig.checkpoint == Checkpoint()
        states = {
            "a": TableState(Phase.STREAMING, destination=rig.create(rig.table()), since="01"),
            'it\'s."長"': TableState(Phase.SUSPENDED, "a \\ reason\n\0"),
            "b": TableState(Phase.LOADING),
        }
        at = datetime(2030, 1, 2, 3, 4, 5, 678900, UTC)
        first = Checkpoint("it's", Position("05", "from '03'"), at, 0, 2**40, states)
        rig.begin().commit(first, states, None, ())
        found = rig.peek()
        assert (found, found.position and found.position.resume) == (first, "from '03'")
        second = replace(first, tables={"a": states["a"], "b": TableState(Phase.STREAMING)})
        rig.begin().commit(second, set(states) - {"a"}, None, ())
        assert Rig(rig.driver, rig.stack).checkpoint == second
        assert Rig(rig.driver, rig.stack, "other").checkpoint == Checkpoint()

    def test_a_newer_format_is_refused(self, rig: Rig) -> None:
        rig.begin().commit(Checkpoint(format_version=FORMAT_VERSION + 1), (), None, ())
        with pytest.raises(TailraceError, match="Upgrade"):
            Rig(rig.driver, rig.stack)

    def test_nothing_shows_before_the_commit_or_after_an_abort(self, rig: Rig) -> None:
        table = rig.create(rig.table())
        cycle = rig.begin()
        rig.write(cycle, table, [_ROW])
        assert not (rig.driver.atomic and rig.stored(table))
        cycle.abort()
        assert not (rig.driver.atomic and rig.stored(table))
        assert rig.peek().position is None
        rig.apply(table, _ROW)
        assert rig.stored(table) == Counter([("1", "one", None)])

    def test_a_second_open_fences_the_first(self, rig: Rig) -> None:
        table = rig.create(rig.table())
        second = Rig(rig.driver, rig.stack)
        with pytest.raises(Fenced):
            rig.apply(table, _ROW)
        with pytest.raises(Fenced):
            rig.create(rig.table("other"))
        with pytest.raises(Fenced):
            rig.target.open(rig.owner, again=True)
        second.apply(table, _ROW)
        assert second.target.open(second.owner, again=True) == second.checkpoint
        second.apply(table, insert(id="2", body=None, n=None))
        assert rig.stored(table, "id") == Counter([("1",), ("2",)])

    def test_an_owner_frozen_inside_a_cycle_holds_nobody_up_and_cannot_commit(self, rig: Rig) -> None:
        if not rig.driver.evicts:
            pytest.skip("This target waits for a frozen owner's transaction to end.")
        table = rig.create(rig.table())
        frozen = rig.begin()
        rig.write(frozen, table, [insert(id="1", body="stale", n=None)])
        Rig(rig.driver, rig.stack).apply(table, _ROW)
        # Its connection may have been ended, in which case it learns why on reconnecting.
        with pytest.raises((Fenced, Transient)):
            rig.commit(frozen)
        frozen.abort()
        with pytest.raises(Fenced):
            rig.target.open(rig.owner, again=True)
        assert rig.stored(table) == Counter([("1", "one", None)])

    def test_open_fences_a_load_and_removes_what_it_left(self, rig: Rig) -> None:
        table = rig.create(rig.table())
        before = rig.driver.footprint()
        loader = rig.loader(Evolution(table, table))
        rows = Rows.from_tuples(table.names, [("1", None, None)])
        loader.write(rows, isolate=False)
        Rig(rig.driver, rig.stack)
        with pytest.raises(Fenced):
            loader.write(rows, isolate=False)
        assert rig.driver.footprint() == before

    def test_tasks_may_open_at_the_same_moment(self, driver: TargetDriver) -> None:
        def start(task: str) -> Checkpoint:
            with ExitStack() as stack:
                rig = Rig(driver, stack, task)
                rig.apply(rig.create(rig.table(task)), _ROW)
                return rig.peek()

        def start_or_lose_a_deadlock(task: str) -> Checkpoint | None:
            with suppress(Transient):
                return start(task)
            return None

        with ThreadPoolExecutor(4) as pool:
            at_once = dict(zip("abcd", pool.map(start_or_lose_a_deadlock, "abcd"), strict=True))
        # The engine would try again too.
        assert [(checkpoint or start(task)).cycle_id for task, checkpoint in at_once.items()] == [1] * 4
        assert any(at_once.values())

    def test_cycles_are_recorded_and_replaced(self, rig: Rig) -> None:
        records = [replace(rig.record(id_), pending_step=0 if id_ > 1 else None) for id_ in (1, 2, 3)]
        done = StepResult("it's", False, datetime.now(UTC), 2, "a \\ detail")
        records.append(replace(records[2], pending_step=None, steps=(done,)))
        for record in records:
            rig.target.begin(record.id).commit(Checkpoint(cycle_id=record.id), (), record, ())
        assert rig.target.cycles(2) == [records[3], records[1]]
        assert rig.target.cycles(5, through=2) == [records[1], records[0]]
        assert rig.target.cycles(5, pending=True) == [records[1]]
        assert rig.target.failed_cycles(5) == [records[3]]
        assert rig.target.failed_cycles(5, through=2) == []
        replayed = replace(records[3], steps=(done, replace(done, ok=True)))
        rig.target.begin(4).commit(Checkpoint(cycle_id=3), (), replayed, ())
        assert rig.target.failed_cycles(5) == []

    def test_occupancy_names_the_owner_until_it_forgets(self, rig: Rig) -> None:
        table = rig.create(rig.table())
        rig.apply(table, _ROW)
        owning = replace(rig.checkpoint, tables={"items": TableState(Phase.STREAMING, destination=table)})
        rig.begin().commit(owning, ["items"], None, ())
        other = rig.stack.enter_context(closing(rig.driver.open("other")))
        assert rig.target.occupancy([table]) == {table.name: Occupancy(True)}
        assert other.occupancy([table]) == {table.name: Occupancy(True, rig.task)}
        with closing(rig.driver.open(rig.task)) as dropping:
            dropping.forget()
        assert other.occupancy([table]) == {table.name: Occupancy(True)}
        assert rig.peek() == Checkpoint(cycle_id=1, next_seq=owning.next_seq)
        assert [record.id for record in rig.target.cycles(5)] == [1]

    def test_typed_values_come_back_exactly(self, rig: Rig) -> None:
        columns = tuple(Column(f"v{index}", type_) for index, (type_, _) in enumerate(_SAMPLES))
        table = rig.create(replace(rig.table(keyed=False), columns=columns))
        rows = [tuple(value for _, value in _SAMPLES), (None,) * len(columns)]
        rig.apply(table, *(insert(**dict(zip(table.names, row, strict=True))) for row in rows))
        assert rig.stored(table) == Counter(rows)

    def test_a_view_stays_at_its_commit_and_respells_as_it_reads(self, rig: Rig) -> None:
        if not rig.target.comparable:
            pytest.skip("This target has no view.")
        table = rig.table(mode=Mode.MIRROR)
        table = rig.create(replace(table, columns=(table.columns[0], Column("v", Type(Kind.DECIMAL, 6, 3)))))
        rig.apply(table, insert(id="1", v="1.5"))
        with closing(rig.target.view()) as view, ThreadPoolExecutor(1) as pool:
            if rig.driver.snapshots:
                rig.apply(table, insert(id="2", v="2"))
            next(view.rows(table))
            source = view.respell(table, Rows.from_tuples(table.names, [("1", "1.5"), ("3", "1234567.5")]))
            read = counted(pool.submit(lambda: list(view.rows(table))).result(), table.names)
            assert read.total() == 1
            assert counted([source], table.names) == read + Counter([("3", "1234567.5")])

    def test_the_users_sql_is_part_of_the_cycle(self, rig: Rig) -> None:
        if not (rig.target.runs_sql and rig.target.sql_in_cycle):
            pytest.skip("This target runs no SQL inside a cycle.")
        table = rig.create(rig.table(mode=Mode.MIRROR))
        copy = rig.create(rig.table("silver", Mode.MIRROR))
        source = rig.driver.sql_name(table.name)
        into = rig.driver.sql_name(copy.name)
        values = rig.driver.sql_column("id"), rig.driver.sql_concat(":text", "' 100% :id'"), ":id"
        step = f"INSERT INTO {into} SELECT {', '.join(values)} FROM {source} /* :text; */ -- it's"
        parameters = {"text": "'); --", "id": 7}
        for commits in (False, True):
            cycle = rig.begin()
            rig.write(cycle, table, [_ROW])
            cycle.execute(step, parameters)
            if commits:
                rig.commit(cycle)
            else:
                with pytest.raises(TailraceError) as caught:
                    cycle.execute(f"SELECT nothing FROM {into}", {})
                assert type(caught.value) is TailraceError
                cycle.abort()
        assert rig.stored(copy) == Counter([("1", "'); -- 100% :id", "7")])
