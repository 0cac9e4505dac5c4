"""Another program writes its own commit over ours, as Spark can where the storage does not stop it."""

import shutil
from contextlib import closing
from dataclasses import replace

import pytest

from tailrace.conformance.target_suite.rig import insert
from tailrace.model.checkpoint import Phase, TableState
from tailrace.model.schema import TableName
from tailrace.targets.lake.folder import table_path
from tests.harness.live import live


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("lake", "mode", "next_statement"),
    [
        ("local-delta", "mirror", "INSERT INTO items VALUES (3)"),
        ("local-iceberg", "soft_delete", "ALTER TABLE items ADD note text; INSERT INTO items VALUES (3)"),
    ],
    indirect=["lake"],
)
def test_a_table_that_has_lost_a_commit_is_loaded_again(
    lake, mode, next_statement, source, make_task, tmp_path, caplog
):
    source.sql("CREATE TABLE items (id int PRIMARY KEY); INSERT INTO items VALUES (1)")
    folder = f"{lake.store.root}/public/items"
    with live(make_task(source, lake.spec(mode=mode))) as task:
        shutil.copytree(folder, tmp_path / "before")
        source.sql("INSERT INTO items VALUES (2)")
        task.sync()
        shutil.rmtree(folder)
        shutil.copytree(tmp_path / "before", folder)

        source.sql(next_statement)
        task.sync()
        source.sql("INSERT INTO items VALUES (4)")
        task.sync()

    assert sorted(lake.table(TableName("public", "items"))["id"].to_pylist()) == [1, 2, 3, 4]
    assert caplog.text.count("public.items lacks the changes") == 1


@pytest.mark.parametrize("lake", ["local-delta", "local-iceberg"], indirect=True)
def test_opening_finds_a_commit_that_was_lost_before_the_restart(rig, lake, tmp_path_factory):
    def reopened():
        (state,) = rig.target.open("next", again=False).tables.values()
        return state.phase

    table = rig.create(rig.table())
    rig.apply(table, insert(id="1", body=None, n=None))
    folder = f"{lake.store.root}/{table_path(table.name)}"
    before = tmp_path_factory.mktemp("undone") / "before"
    shutil.copytree(folder, before)
    rig.apply(table, insert(id="2", body=None, n=None))
    states = {"items": TableState(Phase.STREAMING, destination=table)}
    rig.begin().commit(replace(rig.checkpoint, tables=states), states, None, ())
    assert reopened() is Phase.STREAMING
    shutil.rmtree(folder)
    shutil.copytree(before, folder)

    rig.target = rig.stack.enter_context(closing(rig.driver.open(rig.target.task)))
    assert reopened() is Phase.LOADING
    assert reopened() is Phase.LOADING
