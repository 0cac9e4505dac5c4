"""The part of the suite for targets that concerns rows: modes, bad rows, names, loads and shared tables."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from tailrace.conformance.target_suite.model import Model
from tailrace.conformance.target_suite.rig import COLUMNS, Change, Rig, delete, insert, spelled, update
from tailrace.model.batch import Op, Rows
from tailrace.model.destination import DELETED, VALID_FROM, VALID_TO, Conversion, Destination, Evolution, Mode
from tailrace.model.errors import BadRow, TableError
from tailrace.model.schema import BIGINT, TEXT, Column, Kind, TableName, Type
from tailrace.model.target import Care

_MARKS = {Mode.MIRROR: (), Mode.SOFT_DELETE: (DELETED,), Mode.HISTORY: (VALID_FROM, VALID_TO)}
_ONE = insert(id="1", body="one", n="1")
_TWO = insert(id="2", body="two", n="2")
_ISOLATE = Care(isolate=True)

stateful = pytest.mark.parametrize("mode", list(_MARKS))
keyed_or_not = pytest.mark.parametrize("keyed", [True, False], ids=["keyed", "keyless"])


def _live(rig: Rig, table: Destination) -> Counter[tuple[str | None, ...]]:
    """As an independent reader would work it out."""
    marks = _MARKS[table.mode][-1:]
    rows = rig.stored(table, *table.names, *marks).elements()
    return Counter(row[: len(table.names)] for row in rows if not marks or row[-1] in ("f", None))


def _with_unfit(rig: Rig, mode: Mode | None = None) -> tuple[Destination, str, str]:
    if rig.driver.unfit is None:
        pytest.skip("This target can hold every value.")
    type_, good, bad = rig.driver.unfit
    return replace(rig.table(mode=mode), columns=(COLUMNS[0], Column("v", type_))), good, bad


class RowConformance:
    @keyed_or_not
    @pytest.mark.parametrize("mode", list(Mode))
    def test_random_changes_in_any_cut_match_the_model(self, rig: Rig, mode: Mode, keyed: bool) -> None:
        for seed, longest in enumerate([3, 40]):
            table = rig.create(rig.table(f"random_{seed}", mode, keyed))
            model = Model(seed, keyed, rig.target.fills_missing, rig.driver.empty_text)
            for _ in range(5):
                cycle = rig.begin()
                for _ in range(model.chance.randint(1, 3)):
                    changes = [model.step() for _ in range(model.chance.randint(1, longest))]
                    written = rig.write(cycle, table, changes, Care(isolate=model.chance.random() < 0.2))
                    assert (written.rejected, written.unmatched) == ([], 0)
                rig.commit(cycle)
                if mode is Mode.CHANGES:
                    logged = sorted(
                        rig.stored(table, "_seq", *table.names, "_op").elements(), key=lambda r: int(r[0] or 0)
                    )
                    assert [row[1:] for row in logged] == model.log
                    assert len({row[0] for row in logged}) == len(logged)
                else:
                    assert rig.stored(table, *table.names, *_MARKS[mode]) == model.expected(mode)
            if rig.target.reads_back(table):
                assert rig.viewed(table) == Counter(model.live)

    @stateful
    def test_changes_that_find_no_row_are_counted(self, rig: Rig, mode: Mode) -> None:
        table = rig.create(rig.table(mode=mode))
        rig.apply(table, _ONE, _TWO)
        written = rig.apply(
            table, update("3", body="whole", n="3"), update("4", n="4"), delete("5"), update("1", n="9")
        )
        assert written.unmatched == 3
        assert _live(rig, table) == Counter([("1", "one", "9"), ("2", "two", "2"), ("3", "whole", "3")])

    @stateful
    def test_a_lost_row_does_not_inherit_the_cells_of_the_key_it_moves_to(self, rig: Rig, mode: Mode) -> None:
        table = rig.create(rig.table(mode=mode))
        rig.apply(table, _TWO)
        assert rig.apply(table, delete("2"), update("1", id="2", n="7")).unmatched == 1
        assert not _live(rig, table)

    @stateful
    def test_a_duplicate_insert_is_a_bad_row_unless_it_may_overwrite(self, rig: Rig, mode: Mode) -> None:
        table = rig.create(rig.table(mode=mode))
        rig.apply(table, _ONE)
        again = insert(id="1", body="again", n=None)
        with pytest.raises(BadRow):
            rig.apply(table, _TWO, again)
        (rejection,) = rig.apply(table, _TWO, again, care=_ISOLATE).rejected
        assert (rejection.table, rejection.key) == (str(table.name), {"id": "1"})
        assert _live(rig, table) == Counter([("1", "one", "1"), ("2", "two", "2")])
        assert not rig.apply(table, _ONE, again, care=Care(isolate=True, overwrite=True)).rejected
        assert _live(rig, table) == Counter([("1", "again", None), ("2", "two", "2")])

    @stateful
    def test_cycle_column_marks_every_row_written(self, rig: Rig, mode: Mode) -> None:
        table = rig.create(replace(rig.table(mode=mode), cycle_column="_cycle"))
        rig.apply(table, _ONE, _TWO, insert(id="3", body=None, n=None))
        rig.apply(table, update("1", body="new", n="1"), delete("2"))
        ended = {Mode.MIRROR: [], Mode.SOFT_DELETE: [("2", "2")], Mode.HISTORY: [("1", "2"), ("2", "2")]}[mode]
        assert rig.stored(table, "id", "_cycle") == Counter([("1", "2"), ("3", "1"), *ended])

    @pytest.mark.parametrize("mode", list(Mode))
    def test_bad_rows_are_refused_or_isolated(self, rig: Rig, mode: Mode) -> None:
        table, good, bad = _with_unfit(rig, mode)
        rig.apply(rig.create(table), insert(id="1", v=good))
        changes = [insert(id="2", v=good), insert(id="3", v=bad), update("1", v=bad), insert(id="4", v=None)]
        with pytest.raises(BadRow):
            rig.apply(table, *changes)
        assert rig.stored(table) == Counter([("1", good)])
        rejected = rig.apply(table, *changes, care=_ISOLATE).rejected
        assert sorted((r.key["id"], r.column, r.row["v"]) for r in rejected) == [("1", "v", bad), ("3", "v", bad)]
        assert all(rejection.reason for rejection in rejected)
        if mode is not Mode.CHANGES:
            assert _live(rig, table) == Counter([("2", good), ("4", None)])

    def test_unfit_values_become_null_only_on_request_and_never_in_a_key(self, rig: Rig) -> None:
        table, good, bad = _with_unfit(rig)
        columns = (replace(table.columns[1], name="id"), table.columns[1])
        table = rig.create(replace(table, columns=columns, convert=(Conversion.UNFIT_TO_NULL,)))
        rig.apply(table, insert(id=good, v=bad))
        assert [r.column for r in rig.apply(table, insert(id=bad, v=good), care=_ISOLATE).rejected] == ["id"]
        assert rig.stored(table) == Counter([(good, None)])

    def test_awkward_names_are_only_names(self, rig: Rig) -> None:
        names = ["select", 'a "b"', "it's; -- \\", "100%s {0} $1 ? :x", "長さ", "t", "s", "c0", "n", "image", "MiXed"]
        stem = 'Pick."List" %s $1 '
        if rig.driver.awkward_names:
            with pytest.raises(TableError, match="does not allow"):
                rig.create(Destination(TableName(rig.driver.schema, stem), tuple(Column(name, TEXT) for name in names)))
            stem = rig.driver.awkward_names[0]
            names = list(rig.driver.awkward_names[1])
        columns = tuple(Column(name, TEXT) for name in names)
        for key in (tuple(names[:2]), ()):
            name = TableName(rig.driver.schema, f"{stem}{len(key)}")
            table = rig.create(Destination(name, columns, key, key, rig.target.modes[0]))
            first = {name: name for name in names}
            second = {name: name.upper() for name in names}
            rig.apply(table, Change(Op.INSERT, None, first))
            rig.apply(table, Change(Op.UPDATE, first, second))
            rig.apply(table, Change(Op.UPDATE, second, {**second, "n": None}))
            assert tuple({**second, "n": None}.values()) in rig.stored(table)

    @keyed_or_not
    @stateful
    def test_tasks_that_share_a_table_keep_to_their_own_rows(self, rig: Rig, mode: Mode, keyed: bool) -> None:
        if not rig.target.shares_tables:
            pytest.skip("This target has no origin_column.")
        table = replace(rig.table(mode=mode, keyed=keyed), origin_column="_origin")
        other = Rig(rig.driver, rig.stack, "other")
        for each in (other, rig):
            each.apply(each.create(table), _ONE, _TWO)
        theirs = Counter([("1", "one", "1"), ("2", "two", "2")])
        rig.apply(table, Change(Op.DELETE, _ONE.new), Change(Op.UPDATE, _TWO.new, {"id": "2", "body": "b", "n": None}))
        assert (rig.viewed(table), other.viewed(table)) == (Counter([("2", "b", None)]), theirs)
        rig.apply(table, Change(Op.TRUNCATE))
        assert (rig.viewed(table), other.viewed(table)) == (Counter(), theirs)
        rig.load(Evolution(table, table), [("1", "loaded", None)])
        assert (rig.viewed(table), other.viewed(table)) == (Counter([("1", "loaded", None)]), theirs)
        assert rig.stored(table, "id", "_origin")["2", "other"] == 1

    @keyed_or_not
    @stateful
    def test_a_load_appears_whole_and_a_reload_replaces_it(self, rig: Rig, mode: Mode, keyed: bool) -> None:
        table = rig.table(mode=mode, keyed=keyed)
        loader = rig.loader(Evolution(None, table))
        rows = [(str(number), "loaded", None) for number in range(40)]
        with ThreadPoolExecutor(4) as pool:
            parts = (Rows.from_tuples(table.names, rows[start::8]) for start in range(8))
            assert sum(written.rows for written in pool.map(lambda part: loader.write(part, False), parts)) == 40
        assert rig.driver.read(table.name, table.columns) is None
        rig.join(loader, second=5)
        assert _live(rig, table) == Counter(rows)
        rig.apply(table, Change(Op.DELETE, dict(zip(table.names, rows[0], strict=True)), second=6))
        again = [rows[0], rows[1], ("2", "changed", "2"), ("50", None, None)]
        rig.load(Evolution(table, table), again, second=7)
        assert _live(rig, table) == Counter(again)
        if mode is Mode.HISTORY and keyed:
            versions = rig.stored(table, "id", VALID_FROM, VALID_TO)
            assert {("1", spelled(5), None), ("2", spelled(5), spelled(7)), ("2", spelled(7), None)} <= set(versions)

    def test_a_load_isolates_bad_rows(self, rig: Rig) -> None:
        table, good, bad = _with_unfit(rig)
        loader = rig.loader(Evolution(None, table))
        rows = Rows.from_tuples(table.names, [("1", bad), ("2", good)])
        with pytest.raises(BadRow):
            loader.write(rows, isolate=False)
        assert [(r.table, r.key) for r in loader.write(rows, isolate=True).rejected] == [(str(table.name), {"id": "1"})]
        rig.join(loader)
        assert rig.stored(table) == Counter([("2", good)])

    @stateful
    def test_a_reload_through_batches_replaces_the_rows(self, rig: Rig, mode: Mode) -> None:
        table = rig.create(rig.table(mode=mode))
        rig.apply(table, _ONE, _TWO)
        cycle = rig.begin()
        rig.write(cycle, table, [Change(Op.TRUNCATE, second=3)])
        rig.write(cycle, table, [replace(_TWO, op=Op.LOAD, second=3)])
        rig.commit(cycle)
        assert _live(rig, table) == Counter([("2", "two", "2")])

    @pytest.mark.parametrize("keep", [False, True], ids=["follow", "keep"])
    @pytest.mark.parametrize("mode", list(Mode))
    def test_evolving_twice_is_evolving_once(self, rig: Rig, mode: Mode, keep: bool) -> None:
        small = Type(Kind.INT, 32)
        columns = (
            Column("gone", TEXT, False, 9),
            Column("id", small, False, 1),
            COLUMNS[1],
            Column("n", small, False, 3),
        )
        old = rig.create(replace(rig.table(mode=mode), columns=columns))
        rig.apply(old, insert(gone="g", id="1", body="one", n="1"))
        added = (Column("plan", TEXT, False, 4), Column("note", BIGINT, id=5))
        new = replace(old, columns=(COLUMNS[0], replace(COLUMNS[1], name="text"), COLUMNS[2], *added))
        for _ in range(2):
            rig.target.evolve(Evolution(old, new, {"plan": "it's"}, keep))
        big = str(2**40)
        rig.apply(new, insert(id=big, text="two", n=None, plan="p", note=big))
        stored = rig.stored(new)
        assert (big, "two", None, "p", big) in stored
        if mode is not Mode.CHANGES:
            assert ("1", "one", "1", "it's", None) in stored
            with pytest.raises(BadRow):
                rig.apply(new, insert(id=big, text="again", n=None, plan="p", note=None))
        if keep:
            assert Counter(rig.driver.read(old.name, columns[:1])) == Counter([("g",), (None,)])

    def test_a_cycle_can_write_changes_with_and_without_a_kept_column(self, rig: Rig) -> None:
        old = rig.create(rig.table(mode=Mode.CHANGES))
        new = replace(old, columns=COLUMNS[:2])
        rig.target.evolve(Evolution(old, new, keep=True))
        cycle = rig.begin()
        rig.write(cycle, old, [insert(id="1", body="one", n="1")])
        rig.write(cycle, new, [insert(id="2", body="two")])
        rig.commit(cycle)
        assert rig.stored(old) == Counter([("1", "one", "1"), ("2", "two", None)])

    @pytest.mark.parametrize("mode", [Mode.SOFT_DELETE, Mode.HISTORY])
    def test_a_kept_column_can_be_set_aside_and_still_be_written(self, rig: Rig, mode: Mode) -> None:
        old = rig.create(rig.table(mode=mode))
        rig.apply(old, insert(id="1", body="one", n="1"))
        narrow = replace(old, columns=COLUMNS[:2])
        same = {name: name for name in narrow.names}
        new = replace(old, columns=(*narrow.columns, Column("n", TEXT, id=4)))
        steps = [
            Evolution(old, narrow, keep=True, became=same),
            Evolution(narrow, narrow, keep=True, became=same | {"n": "n__before_1"}),
            Evolution(narrow, new, keep=True, became=same),
        ]
        for step in steps:
            rig.target.evolve(step)
            rig.target.evolve(step)
        wide = replace(new, columns=(*new.columns, replace(COLUMNS[2], name="n__before_1")))
        cycle = rig.begin()
        rig.write(cycle, wide, [insert(id="2", body="two", n=None, n__before_1="2")])
        rig.write(cycle, new, [insert(id="3", body="three", n="x")])
        rig.commit(cycle)
        expected = [("1", "1", None), ("2", "2", None), ("3", None, "x")]
        assert rig.stored(wide, "id", "n__before_1", "n") == Counter(expected)

    def test_a_load_brings_a_new_key_and_new_types(self, rig: Rig) -> None:
        old = rig.create(rig.table(mode=Mode.MIRROR))
        rig.apply(old, _ONE)
        columns = (Column("id", TEXT, id=1), Column("body", BIGINT, id=2), Column("code", TEXT, False, 4))
        new = replace(old, columns=columns, key=("code",), primary_key=("code",))
        rig.load(Evolution(old, new), [("x", "5", "a"), ("x", "6", "b"), (None, None, "c")])
        rig.apply(new, Change(Op.DELETE, {"code": "a"}))
        assert rig.stored(new) == Counter([("x", "6", "b"), (None, None, "c")])
        with pytest.raises(BadRow):
            rig.apply(new, insert(id=None, body=None, code="b"))
