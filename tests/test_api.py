import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

import tailrace
from tests.harness.compare import assert_equal, differences
from tests.harness.waiting import wait_until

ITEMS = "CREATE TABLE items (id int PRIMARY KEY, note text); INSERT INTO items VALUES (1, 'one')"


def test_run_until_stopped(source, target):
    source.sql(ITEMS)
    task, stop = {"name": "api", "source": source.url, "target": target.url}, threading.Event()
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(tailrace.run, task, stop=stop)
        try:
            wait_until(lambda: not differences(source, target), "the load")
            source.sql("UPDATE items SET note = 'streamed'")
            assert tailrace.verify(task)["equal"] and tailrace.status(task)["state"] == "streaming"
        finally:
            stop.set()
    assert running.result()["state"] == "stopped"
    assert_equal(source, target)


def test_sqlite_needs_no_server(tmp_path, duckdb_target):
    task = {"source": f"sqlite:///{tmp_path}/shop.db", "target": duckdb_target.url}
    with closing(sqlite3.connect(tmp_path / "shop.db")) as shop:
        for script in (
            ITEMS,
            "REPLACE INTO items VALUES (1, 'new'), (2, NULL)",
            "ALTER TABLE items ADD n int DEFAULT 3",
        ):
            shop.executescript(script)
            tailrace.run(task, until_caught_up=True)
            assert duckdb_target.sql("FROM main.items ORDER BY id") == shop.execute("SELECT * FROM items").fetchall()
    duckdb_target.sql("DELETE FROM main.items")
    # The source has been idle, so its log has not moved since the load.
    assert tailrace.verify(task, repair=True)["tables"][0]["verdict"] == "repaired"


def test_reader_gives_arrow_and_resumes(source):
    source.sql(ITEMS)

    def read(reader):
        found = reader.changes(until_caught_up=True)
        return [(name, row["op"], row["after"]) for name, changes in found for row in changes.to_pylist()]

    with tailrace.Reader(source.url, name="audit") as reader:
        source.sql("UPDATE items SET note = 'two'")
        assert read(reader) == [("public.items", "update", {"id": "1", "note": "two"})]
    source.sql("DELETE FROM items")
    with tailrace.Reader(source.url, name="audit", tables=["items"]) as reader:
        assert read(reader) == [("public.items", "delete", None)]
        assert read(reader) == []
        reader.drop()
    assert (source.slots(), source.publications()) == ({}, [])


def test_errors_name_their_cause():
    with pytest.raises(tailrace.TailraceError, match="Did you mean `tables`"):
        tailrace.run({"source": "sqlite:///a.db", "target": "duckdb:///b.duckdb", "tabels": ["x"]})
    with pytest.raises(tailrace.TailraceError, match="holds a PosixPath"):
        tailrace.status({"source": {"url": "sqlite:///a.db", "as_text": Path("x")}, "target": "duckdb:///b.duckdb"})
