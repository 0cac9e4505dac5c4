"""Another program writes its own commit over ours, as Spark can where the storage does not stop it."""

import shutil

import pytest

from tailrace.model.schema import TableName
from tests.harness.live import live

pytestmark = pytest.mark.heavy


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
