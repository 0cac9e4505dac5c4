"""Iceberg reserves the name `_deleted`, so the mark of `soft_delete` has another there."""

from collections import Counter
from dataclasses import replace
from functools import partial

import pytest

from tailrace.conformance.target_suite.rig import Change, delete, insert
from tailrace.model.batch import Op
from tailrace.model.destination import Evolution, Mode
from tailrace.model.errors import TableError
from tailrace.model.partitioning import parse_terms
from tailrace.targets.lake.tables.iceberg import format as iceberg
from tailrace.targets.lake.tables.iceberg import schemas


@pytest.mark.parametrize("lake", ["local-iceberg"], indirect=True)
@pytest.mark.parametrize("name", ["_tailrace_deleted", "_deleted"])
def test_a_new_table_avoids_the_name_and_an_old_one_keeps_it(rig, lake, monkeypatch, name):
    table = replace(rig.table(mode=Mode.SOFT_DELETE), partition_by=parse_terms(["_deleted"]))
    with monkeypatch.context() as patch:
        if name == "_deleted":
            patch.setattr(iceberg, "iceberg_schema", lambda *given: schemas.iceberg_schema(*given, deleted_field=name))
        rig.create(table)
    rig.apply(table, insert(id="1", body=None, n=None), insert(id="2", body=None, n=None))
    narrower = replace(table, columns=table.columns[:2])
    rig.target.evolve(Evolution(table, narrower))
    rig.apply(narrower, delete("1"))

    assert lake.iceberg_table(table.name).schema().column_names == ["id", "body", name]
    assert rig.stored(narrower, "id", "_deleted") == Counter([("1", "t"), ("2", "f")])

    reloaded = replace(narrower, columns=(table.columns[0], replace(table.columns[2], name="added")))
    rig.target.evolve(Evolution(narrower, reloaded))
    rig.apply(reloaded, Change(Op.TRUNCATE), insert(id="3", added="3"))
    assert lake.iceberg_table(table.name).schema().column_names == ["id", "added", name]
    assert rig.stored(reloaded, "id", "_deleted") == Counter([("1", "t"), ("2", "t"), ("3", "f")])


@pytest.mark.parametrize("lake", ["local-iceberg"], indirect=True)
def test_a_load_that_replaces_an_old_table_keeps_the_name(rig, lake, monkeypatch):
    table = rig.table(mode=Mode.SOFT_DELETE)
    with monkeypatch.context() as patch:
        patch.setattr(iceberg, "iceberg_schema", partial(schemas.iceberg_schema, deleted_field="_deleted"))
        rig.create(table)
    narrower = replace(table, columns=table.columns[:2])
    rig.load(Evolution(table, narrower), [("1", "one")])

    assert lake.iceberg_table(table.name).schema().column_names == ["id", "body", "_deleted"]
    assert rig.stored(narrower, "id", "_deleted") == Counter([("1", "f")])


@pytest.mark.parametrize("lake", ["local-iceberg"], indirect=True)
def test_a_sources_column_with_the_name_of_the_mark_is_refused(rig):
    table = rig.table()
    table = replace(table, columns=(table.columns[0], replace(table.columns[1], name="_tailrace_deleted")))
    (problem,) = rig.target.check([table])
    assert "_tailrace_deleted" in problem.message
    with pytest.raises(TableError, match="marks deleted rows"):
        rig.create(table)
