"""Spark changes and compacts a table between a task's cycles, in the middle of one, and while they go on."""

import random
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from tailrace.conformance.target_suite.rig import Rig, delete, update
from tailrace.model.destination import Evolution
from tailrace.model.partitioning import parse_terms
from tailrace.model.purge import Erasure, Purge
from tailrace.model.schema import TIMESTAMPTZ, Column
from tailrace.targets.lake.tables import compaction
from tests.harness.live import live
from tests.servers.spark import Spark
from tests.targets.lake.readers import Lake, local_store

pytestmark = [pytest.mark.peers, pytest.mark.timeout(1800)]

REWRITE = "CALL lake.system.rewrite_{}(table => 'shop.items', options => map('rewrite-all', 'true'))"


@pytest.fixture(scope="module")
def spark():
    with Spark() as session:
        yield session


def test_each_sees_the_others_deletes(spark, tmp_path, cleanup, monkeypatch):
    monkeypatch.setattr(compaction, "_COMPACT_AT", 3)
    monkeypatch.setattr(compaction, "_AT_ONCE_BYTES", 0)
    monkeypatch.setattr(compaction, "_DELETED_ROWS", 5)
    chance = random.Random(1)
    lake = Lake(local_store(tmp_path), "iceberg")
    spark.add_catalog("lake", type="hadoop", warehouse=lake.store.url)
    rig = Rig(lake, cleanup)
    table = rig.table()
    columns = (*table.columns[:2], Column("at", TIMESTAMPTZ, id=3))
    table = replace(table, columns=columns, partition_by=parse_terms(["day(at)", "bucket(2, id)"]))

    def row(id_):
        return str(id_), f"body {chance.random()}", f"2030-01-0{chance.randint(1, 3)} 01:00:00+00"

    def run_cycles(count):
        for _ in range(count):
            changes = []
            for id_ in chance.sample(sorted(rows), 8):
                if chance.random() < 0.2:
                    del rows[id_]
                    changes.append(delete(str(id_)))
                else:
                    rows[id_] = row(id_)
                    changes.append(update(str(id_), body=rows[id_][1], at=rows[id_][2]))
            assert rig.apply(table, *changes).unmatched == 0
        assert_equal()

    def assert_equal():
        query = "SELECT string(id), body, string(at) || '+00' FROM lake.shop.items"
        assert Counter(spark.sql(query)) == rig.viewed(table) == Counter(rows.values())
        second_day = [cells for cells in rows.values() if cells[2].startswith("2030-01-02")]
        assert Counter(spark.sql(f"{query} WHERE at >= '2030-01-02' AND at < '2030-01-03'")) == Counter(second_day)

    rows = {id_: row(id_) for id_ in range(200)}
    rig.load(Evolution(None, table), list(rows.values()))
    run_cycles(6)

    spark.sql("DELETE FROM lake.shop.items WHERE id % 17 = 0")
    spark.sql("UPDATE lake.shop.items SET body = 'spark' WHERE id % 13 = 0")
    rows = {id_: cells for id_, cells in rows.items() if id_ % 17}
    rows |= {id_: (cells[0], "spark", cells[2]) for id_, cells in rows.items() if id_ % 13 == 0}
    run_cycles(4)
    spark.sql(REWRITE.format("position_delete_files"))
    run_cycles(2)

    deliver = rig.target.deliver

    def after_a_compaction(entry):
        rig.target.deliver = deliver
        ((rewritten, *_),) = spark.sql(REWRITE.format("data_files"))
        assert rewritten
        return deliver(entry)

    rig.target.deliver = after_a_compaction
    run_cycles(3)

    by_month = replace(table, partition_by=parse_terms(["month(at)"]))
    rig.target.evolve(Evolution(table, by_month))
    table = by_month
    spark.sql("CALL lake.system.rewrite_manifests('shop.items')")
    run_cycles(4)
    rig.target.purge(Purge(table, (Erasure("body", frozenset({"body"}), 99),)))
    assert_equal()
    assert spark.sql("SELECT count(*) FROM lake.shop.items.all_delete_files") == [(0,)]


class DeltaItems:
    def __init__(self, spark, lake):
        self._spark = spark
        self.name = f"delta.`{lake.store.root}/public/items`"

    def compact(self):
        self._spark.sql(f"OPTIMIZE {self.name}")

    def was_overtaken(self):
        """Tells whether a compaction has committed after a cycle that came later than its reading."""
        history = self._spark.sql(f"DESCRIBE HISTORY {self.name}")
        versions = [(row[0], row[9]) for row in history if row[4] == "OPTIMIZE" and row[9] is not None]
        return any(version > read + 1 for version, read in versions)


class IcebergItems:
    def __init__(self, spark, lake):
        self._spark = spark
        self.name = "busy.public.items"
        spark.add_catalog("busy", type="hadoop", warehouse=lake.store.url)

    def compact(self):
        self._spark.sql(f"CALL busy.system.rewrite_data_files('{self.name}', options => map('rewrite-all', 'true'))")

    def was_overtaken(self):
        """A file that Spark compacts keeps the sequence number of the snapshot that it read."""
        query = f"SELECT 1 FROM {self.name}.entries WHERE file_sequence_number > sequence_number + 1"
        return bool(self._spark.sql(query))


@pytest.mark.parametrize("format_", ["delta", "iceberg"])
def test_spark_compacts_while_cycles_go_on(spark, source, make_task, tmp_path, monkeypatch, format_):
    monkeypatch.setattr(compaction, "_COMPACT_AT", 1000)
    source.sql("CREATE TABLE items (id serial PRIMARY KEY, n int NOT NULL DEFAULT 0, region int NOT NULL)")
    insert = "INSERT INTO items (region) VALUES (0), (1)"
    source.sql("INSERT INTO items (region) SELECT n % 2 FROM generate_series(1, 2000) n")
    lake = Lake(local_store(tmp_path / "lake"), format_)
    items = {"delta": DeltaItems, "iceberg": IcebergItems}[format_](spark, lake)

    def cycle(statement):
        source.sql(statement)
        task.sync()

    def race(statements):
        """Spark may lose to a cycle, but neither side may lose a row."""
        compacting = pool.submit(items.compact)
        for statement in statements:
            if not compacting.done():
                cycle(statement)
        error = compacting.exception()
        assert error is None or re.search("DELTA_CONCURRENT|ValidationException|CommitFailedException", str(error))
        cycle("UPDATE items SET n = n + 1 WHERE id % 97 = 0")
        cycle(insert)
        query = "SELECT id, n, region FROM {} ORDER BY id"
        assert spark.sql(query.format(items.name)) == source.sql(query.format("items"))

    spec = make_task(source, lake.spec(), tables=[{"name": "items", "partition_by": ["region"]}])
    with live(spec) as task, ThreadPoolExecutor(1) as pool:
        race(f"UPDATE items SET n = n + 1, region = 1 - region WHERE id % 30 = {n}" for n in range(30))
        race(f"DELETE FROM items WHERE id % 300 = {n}" for n in range(30))
        # New rows are in no compaction's way, so with these both sides get to commit.
        for _ in range(5):
            race([insert] * 60)
            if items.was_overtaken():
                break
        assert items.was_overtaken()
