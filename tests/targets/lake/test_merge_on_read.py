"""Iceberg tables that list their deleted rows in delete files."""

import random
import threading
from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyiceberg.manifest import DataFileContent

from tailrace.conformance.target_suite.model import Model
from tailrace.conformance.target_suite.rig import Rig, delete, insert, update
from tailrace.model.batch import Rows
from tailrace.model.checkpoint import Phase, TableState
from tailrace.model.destination import Evolution, Mode
from tailrace.model.errors import Transient
from tailrace.model.partitioning import PartitionTerm
from tailrace.model.purge import Erasure, Purge
from tailrace.model.schema import TEXT, Column, TableName
from tailrace.targets.lake import staging
from tailrace.targets.lake.tables import compaction, key_index, rewrites, snapshot
from tailrace.targets.lake.tables.iceberg import commits
from tests.targets.lake import other_engine
from tests.targets.lake.test_compaction import MARKS
from tests.targets.lake.test_recovery import fail, interrupt

heavy = pytest.mark.heavy
pytestmark = pytest.mark.parametrize("lake", ["local-iceberg-sql"], indirect=True)


@pytest.fixture
def table(rig, monkeypatch):
    """A mirror with the ids from 0 to 29, in three files."""
    table = rig.table()
    with monkeypatch.context() as patch:
        patch.setattr(staging, "FILE_BYTES", 1)
        loader = rig.loader(Evolution(None, table))
        for start in (0, 10, 20):
            rows = [(str(id_), f"body {id_}.", None) for id_ in range(start, start + 10)]
            loader.write(Rows.from_tuples(table.names, rows), False)
    rig.checkpoint = replace(rig.checkpoint, tables={"items": TableState(Phase.STREAMING, destination=table)})
    rig.join(loader)
    return table


def missing(lake, table):
    """Returns the ids that a reader does not find. It must find no id twice."""
    ids = lake.iceberg_table(table.name).scan().to_arrow()["id"].to_pylist()
    assert len(ids) == len(set(ids))
    return set(range(30)) - set(ids)


def counts(rig, table):
    current = rig.target.snapshot(table.name)
    return len(current.files()), len(current.delete_files())


def test_scattered_keys_cost_one_delete_file_and_are_read_only_once(rig, lake, table, monkeypatch):
    loaded = set(rig.target.snapshot(table.name).files())
    rig.apply(table, update("1", body="new", n=None), delete("11"), delete("21"))
    assert counts(rig, table) == (4, 1)
    opened = []
    parquet_file = snapshot.parquet_file
    monkeypatch.setattr(snapshot, "parquet_file", lambda *where: opened.append(where[1]) or parquet_file(*where))
    written = rig.apply(table, update("1", body="newer", n=None), delete("11"), delete("12"), delete("22"))
    assert written.unmatched == 1
    assert not loaded & set(opened)
    assert missing(lake, table) == {11, 12, 21, 22}
    assert rig.viewed(table) == rig.stored(table)
    summary = lake.iceberg_table(table.name).current_snapshot().summary
    assert (summary.operation.value, summary["total-position-deletes"]) == ("overwrite", "6")


def test_the_index_gives_every_key_with_a_hash_and_does_without_a_disk(lake, monkeypatch):
    keys = pa.array([4, 5 + (1 << 32), 7, None])
    sought = key_index.hashes(pa.array([4]))
    for has_room in (True, False):
        if not has_room:
            monkeypatch.setattr("tempfile.tempdir", "/no/such/folder")
        index = key_index.KeyIndex()
        reads = []
        for _ in range(2):
            places, found = index.candidates(
                TableName("a", "b"), "file", (), sought, lambda reads=reads: reads.append(1) or keys
            )
            assert (places.tolist(), found.to_pylist()) == ([0, 1], [4, 5 + (1 << 32)])
        assert len(reads) == (1 if has_room else 2)
        index.clear()


def test_a_table_follows_its_own_write_modes(rig, lake, table):
    rig.apply(table, delete("1"))
    other_engine.set_properties(lake, table, {"write.delete.mode": "copy-on-write"})
    rig.apply(table, delete("2"))
    assert counts(rig, table) == (3, 0)
    with lake.iceberg_table(table.name).transaction() as transaction:
        transaction.remove_properties("write.delete.mode", "write.update.mode", "write.merge.mode")
    rig.apply(table, delete("3"))
    assert counts(rig, table) == (3, 0)
    other_engine.set_properties(lake, table, {"write.merge.mode": "merge-on-read", "write.delete.granularity": "file"})
    rig.apply(table, delete("4"), delete("14"))
    assert counts(rig, table) == (3, 2)
    assert missing(lake, table) == {1, 2, 3, 4, 14}


def test_format_version_1_has_no_delete_files(rig, lake, tmp_path):
    table = rig.table()
    lake.catalog().create_namespace("shop")
    schema = pa.schema({"id": pa.int64(), "body": pa.string(), "n": pa.int64()})
    properties = {"format-version": "1", "write.merge.mode": "merge-on-read"}
    lake.catalog().create_table(tuple(table.name), schema, f"file://{tmp_path}/lake/shop/items", properties=properties)
    rig.apply(table, *(insert(id=id_, body=None, n=None) for id_ in "12"))
    rig.apply(table, delete("1"))
    assert counts(rig, table) == (1, 0)
    assert rig.stored(table, "id") == Counter([("2",)])


@heavy
@pytest.mark.parametrize("mode", ["merge-on-read", "copy-on-write"])
def test_rows_that_another_engine_deletes_stay_deleted(rig, lake, table, mode):
    other_engine.set_properties(lake, table, {"write.merge.mode": mode})
    other_engine.delete_ids(lake, table, {1, 11})
    assert rig.apply(table, delete("1"), delete("2")).unmatched == 1
    assert rig.viewed(table).total() == 27

    rig.write(cycle := rig.begin(), table, [delete("3")])
    other_engine.delete_ids(lake, table, {4})
    with pytest.raises(Transient):
        rig.commit(cycle)
    rig.apply(table, delete("3"), insert(id="11", body="back", n=None))

    wider = replace(table, columns=(*table.columns, Column("region", TEXT, id=4)))
    rig.target.evolve(Evolution(table, wider, added={"region": "EU"}))
    assert missing(lake, table) == {1, 2, 3, 4}
    assert counts(rig, table) == (1, 0)


@pytest.mark.parametrize(
    ("kind", "named"),
    [({"content": DataFileContent.EQUALITY_DELETES}, "equality deletes"), ({"file_format": "PUFFIN"}, "PUFFIN")],
)
def test_deletes_that_cannot_be_read_are_refused_by_name(rig, lake, table, kind, named):
    other_engine.delete_ids(lake, table, {1}, **kind)
    (problem,) = rig.target.check([table])
    assert named in problem.message


def test_a_purge_erases_deleted_rows(rig, lake, table, tmp_path):
    rig.apply(table, update("1", body="masked", n=None), delete("2"))
    other_engine.delete_ids(lake, table, {3})
    rig.target.purge(Purge(table, (Erasure("body", frozenset({"body"}), 9),)))
    assert missing(lake, table) == {2, 3}
    (file,) = (tmp_path / "lake/shop/items/data").iterdir()
    assert pq.read_table(file)["body"].to_pylist().count("masked") == 1
    assert not {"body 1.", "body 2.", "body 3."} & set(pq.read_table(file)["body"].to_pylist())
    theirs = lake.iceberg_table(table.name)
    (listed,) = theirs.current_snapshot().manifests(theirs.io)
    assert len(listed.fetch_manifest_entry(theirs.io, discard_deleted=False)) == 1
    assert len(list((tmp_path / "lake/shop/items/metadata").glob("*.avro"))) == 2


@heavy
def test_a_mirror_that_is_compacted_during_a_commit_needs_no_load(rig, lake, table, cleanup):
    rig.apply(table, delete("1"))
    rig.target.deliver = lambda entry: fail()
    with pytest.raises(Transient):
        rig.apply(table, update("2", body="new", n=None), delete("12"))
    other_engine.compact(lake, table)
    assert Rig(lake, cleanup).checkpoint.tables["items"].phase is Phase.STREAMING
    assert missing(lake, table) == {1, 12}
    assert rig.stored(table, "id", "body")["2", "new"] == 1


@heavy
def test_rows_that_are_deleted_during_a_compaction_stay_deleted(rig, lake, table, monkeypatch):
    monkeypatch.setattr(compaction, "_AT_ONCE_BYTES", 0)
    monkeypatch.setattr(compaction, "_DELETED_ROWS", 1)
    begun = threading.Event()
    released = threading.Event()
    write = rewrites.DataRewrite.write

    def held_up(rewrite):
        begun.set()
        assert released.wait(120)
        write(rewrite)

    monkeypatch.setattr(rewrites.DataRewrite, "write", held_up)
    rig.apply(table, *map(delete, ["1", "2", "11", "12"]))
    assert begun.wait(120)
    rig.apply(table, delete("3"), update("13", body="new", n=None), delete("23"))
    other_engine.delete_ids(lake, table, {9})
    released.set()
    rig.target.close()
    assert lake.iceberg_table(table.name).current_snapshot().summary.operation.value == "replace"
    assert missing(lake, table) == {1, 2, 3, 9, 11, 12, 23}
    assert sorted(file.rows for file in rig.target.snapshot(table.name).files().values()) == [1, 8, 8, 10]


@heavy
def test_delete_files_are_merged(rig, lake, table):
    gone = set(range(0, 27, 3))
    for id_ in gone:
        rig.apply(table, delete(str(id_)))
    assert counts(rig, table) == (3, 2)
    assert missing(lake, table) == gone


def _case(seed, mode, keyed, mark):
    return pytest.param(seed, mode, keyed, marks=mark)


@pytest.mark.parametrize(
    ("seed", "mode", "keyed"),
    [
        _case(1, Mode.MIRROR, True, heavy),
        _case(2, Mode.MIRROR, False, heavy),
        _case(3, Mode.HISTORY, True, heavy),
        _case(4, Mode.SOFT_DELETE, True, heavy),
        *(_case(seed, list(Mode)[seed % 3], seed % 5 > 0, pytest.mark.soak) for seed in range(5, 23)),
    ],
)
def test_random_changes_through_crashes_and_compactions(lake, monkeypatch, seed, mode, keyed):
    chance = random.Random(seed)
    monkeypatch.setattr(compaction, "_COMPACT_AT", 3)
    monkeypatch.setattr(compaction, "_DELETED_ROWS", 3)
    monkeypatch.setattr(compaction, "_AT_ONCE_BYTES", 0 if seed % 2 else 1 << 20)
    monkeypatch.setattr(commits, "_MERGE_AT", 4)
    # Keys then share their hashes, and only comparing them tells them apart.
    hashes = key_index.hashes
    for module in ("key_index", "pending_table"):
        monkeypatch.setattr(f"tailrace.targets.lake.tables.{module}.hashes", lambda keys: hashes(keys) % np.uint32(2))
    model = Model(seed, keyed, missing=True)
    with ExitStack() as stack:
        rig = Rig(lake, stack)
        table = rig.table(mode=mode, keyed=keyed)
        table = rig.create(replace(table, partition_by=(PartitionTerm("n"),) if seed % 4 < 2 else ()))
        rig.checkpoint = replace(rig.checkpoint, tables={"items": TableState(Phase.STREAMING, destination=table)})
        for number in range(1, 15):
            changes = [model.step() for _ in range(chance.randint(1, 8))]
            event = chance.choice(["nothing", "nothing", "crash", "crash and compaction", "compaction", "mode"])
            if event == "mode":
                written = chance.choice(["merge-on-read", "merge-on-read", "copy-on-write"])
                granularity = chance.choice(["file", "partition"])
                properties = {"write.merge.mode": written, "write.delete.granularity": granularity}
                other_engine.set_properties(lake, table, properties)
            if event.startswith("crash"):
                interrupt(rig.target.folder, chance.randrange(12), **{chance.choice(["before", "after"]): fail})
            with suppress(Transient):
                assert rig.apply(table, *changes).unmatched == 0
            # Written whole, a mirror keeps nothing to make its cycle again from, and would be loaded again.
            can_redo = mode is not Mode.MIRROR or rig.target.snapshot(table.name).merges_on_read
            if event == "compaction" or (event == "crash and compaction" and can_redo):
                other_engine.compact(lake, table)
            if event.startswith("crash"):
                tables = rig.checkpoint.tables
                rig = Rig(lake, stack)
                assert rig.checkpoint.tables in (tables, {})
                rig.checkpoint = replace(rig.checkpoint, tables=tables)
                if rig.checkpoint.cycle_id < number:
                    assert rig.apply(table, *changes).unmatched == 0
            assert rig.stored(table, *table.names, *MARKS.get(mode, ())) == model.expected(mode), (number, event)
            assert rig.viewed(table) == Counter(model.live)
        assert len(lake.iceberg_table(table.name).scan().to_arrow()) == model.expected(mode).total()
