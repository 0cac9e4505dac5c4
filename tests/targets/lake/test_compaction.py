"""Another program compacts and vacuums a table between the journal's commit and the table's."""

import itertools
from collections import Counter
from contextlib import closing, suppress
from dataclasses import replace

import pytest

from tailrace.conformance.target_suite.model import Model
from tailrace.conformance.target_suite.rig import Rig, insert, update
from tailrace.model.checkpoint import Phase, TableState
from tailrace.model.destination import Evolution, Mode
from tailrace.model.errors import Transient
from tests.targets.lake import other_engine
from tests.targets.lake.test_recovery import fail, interrupt

lakes = pytest.mark.parametrize(
    "lake", ["local-delta", pytest.param("local-iceberg-sql", marks=pytest.mark.heavy)], indirect=True
)
MARKS = {Mode.HISTORY: ("_valid_from", "_valid_to"), Mode.SOFT_DELETE: ("_deleted",), Mode.CHANGES: ("_op",)}


def compact(lake, table, root, vacuum):
    if lake.format == "delta":
        delta = lake.delta_table(table.name)
        assert delta.optimize.compact()["numFilesRemoved"] > 1
        if vacuum:
            delta.vacuum(retention_hours=0, enforce_retention_duration=False, dry_run=False, full=True)
        return
    other_engine.compact(lake, table)
    locations = lake.iceberg_table(table.name).inspect.files()["file_path"].to_pylist()
    listed = {location.rpartition("/")[2] for location in locations}
    for path in (root / "lake/shop/items").rglob("*.parquet"):
        if vacuum and path.name not in listed:
            path.unlink()


@lakes
@pytest.mark.parametrize(("crash", "vacuum"), [(False, False), (True, True)], ids=["running", "crashed and vacuumed"])
@pytest.mark.parametrize(
    ("mode", "keyed"), [(Mode.HISTORY, True), (Mode.HISTORY, False), (Mode.SOFT_DELETE, True), (Mode.CHANGES, True)]
)
def test_the_cycle_is_not_lost(rig, lake, cleanup, tmp_path, mode, keyed, crash, vacuum):
    table = rig.create(rig.table(mode=mode, keyed=keyed))
    rig.checkpoint = replace(rig.checkpoint, tables={"items": TableState(Phase.STREAMING, destination=table)})
    model = Model(3, keyed, missing=False)
    for _ in range(3):
        rig.apply(table, *(model.step() for _ in range(8)))
    changes = [model.step() for _ in range(12)]
    deliver = rig.target.deliver

    def meddled(entry):
        rig.target.deliver = deliver
        compact(lake, table, tmp_path, vacuum)
        return fail() if crash else deliver(entry)

    rig.target.deliver = meddled
    if crash:
        with pytest.raises(Transient):
            rig.apply(table, *changes)
    else:
        rig.apply(table, *changes)
    assert Rig(lake, cleanup).checkpoint.tables["items"].phase is Phase.STREAMING
    expected = Counter(model.log) if mode is Mode.CHANGES else model.expected(mode)
    assert rig.stored(table, *table.names, *MARKS[mode]) == expected
    assert not [path for path in lake.store.listing("_tailrace") if "/staging/" in path]


@pytest.mark.parametrize("lake", ["local-delta"], indirect=True)
def test_an_alteration_is_made_again_without_a_load(rig, lake, cleanup, tmp_path):
    table = rig.create(rig.table(mode=Mode.HISTORY))
    rig.checkpoint = replace(rig.checkpoint, tables={"items": TableState(Phase.STREAMING, destination=table)})
    for id_ in "12":
        rig.apply(table, insert(id=id_, body="x", n="5"))
    renamed = replace(table, columns=(*table.columns[:2], replace(table.columns[2], name="count")))
    rig.target.deliver = lambda entry: fail()
    with pytest.raises(Transient):
        rig.target.evolve(Evolution(table, renamed))
    compact(lake, table, tmp_path, vacuum=False)
    rig = Rig(lake, cleanup)
    assert rig.checkpoint.tables["items"].phase is Phase.STREAMING
    rig.target.evolve(Evolution(table, renamed))
    assert rig.stored(renamed, "id", "count") == Counter([("1", "5"), ("2", "5")])


@pytest.mark.heavy
@pytest.mark.parametrize("lake", ["local-delta", pytest.param("minio-delta", marks=pytest.mark.soak)], indirect=True)
def test_a_history_cut_at_any_write_of_its_recovery_gets_the_cycle_once(rig, lake, cleanup, tmp_path):
    for nth in itertools.count():
        table = rig.create(rig.table(f"items_{nth}", Mode.HISTORY))
        for id_ in "12":
            rig.apply(table, insert(id=id_, body="old", n=None), insert(id=id_ * 2, body="idle", n=None))
        rig.target.deliver = lambda entry: fail()
        with pytest.raises(Transient):
            rig.apply(table, update("1", body="new", n=None))
        compact(lake, table, tmp_path, vacuum=True)
        with closing(lake.open(rig.task)) as cut, suppress(Transient):
            happened = interrupt(cut.folder, nth, after=fail)
            cut.open("cut short", again=False)
        rig = Rig(lake, cleanup)
        assert rig.stored(table, "body") == Counter({("old",): 2, ("idle",): 2, ("new",): 1})
        assert rig.viewed(table).total() == 4
        if not happened:
            break
    assert nth >= 6
