"""What every real catalog and store is put through."""

from collections import Counter
from contextlib import ExitStack

import pytest
from pyiceberg.table import StaticTable

import tailrace
from tailrace.conformance.target_suite.rig import Rig
from tailrace.model.errors import Fenced
from tailrace.model.schema import TableName
from tailrace.targets.lake.journal import Journal
from tests.harness.live import live
from tests.targets.lake import test_recovery as recovery
from tests.targets.lake.readers import Lake

ORDERS = TableName("public", "Orders")
PAYMENTS = TableName("public", "payments")
NOTES = TableName("public", "notes")

_TABLES = """
    CREATE TABLE "Orders" (id int PRIMARY KEY, gone date, total numeric(10,2), at timestamptz, "Note" text, raw bytea);
    INSERT INTO "Orders" SELECT g, now(), g / 4.0, now(), 'ñ ' || g, '\\x00ff' FROM generate_series(1, 20) g;
    CREATE TABLE payments (id int PRIMARY KEY, paid_at timestamp, region text);
    INSERT INTO payments SELECT g, '2030-01-01'::date + g % 2, 'EU' FROM generate_series(1, 10) g;
    CREATE TABLE notes (body text);
    ALTER TABLE notes REPLICA IDENTITY FULL;
    INSERT INTO notes VALUES ('same'), ('same');
"""
_CHANGES = """
    UPDATE "Orders" SET id = 21, at = NULL WHERE id = 1;
    DELETE FROM "Orders" WHERE id = 2;
    UPDATE payments SET paid_at = '2030-01-03' WHERE id = 1;
"""
_SCHEMA_CHANGES = """
    ALTER TABLE "Orders" DROP gone, ADD region text DEFAULT 'EU', ALTER id TYPE bigint;
    ALTER TABLE "Orders" RENAME total TO amount;
    INSERT INTO "Orders" (id, amount) VALUES (5000000000, 1.25);
"""


class HiveLake(Lake):
    def __init__(self, store, metastore):
        super().__init__(store, "iceberg", catalog=metastore.properties())
        self.metastore = metastore

    def iceberg_table(self, table):
        record = self.metastore.table(table)
        return record and StaticTable.from_metadata(record.parameters["metadata_location"], self.store.iceberg)


def follow_a_whole_task(lake, source, make_task, monkeypatch):
    """For Delta and Iceberg. A table without a key would show a change that was applied twice."""

    def assert_equal():
        for table in (ORDERS, PAYMENTS, NOTES):
            with source.connect() as connection:
                cursor = connection.execute(f'SELECT * FROM "{table.name}"')
                names = [column.name for column in cursor.description]
                expected = Counter(cursor.fetchall())
            assert Counter(tuple(row.values()) for row in lake.table(table).select(names).to_pylist()) == expected

    source.script(_TABLES)
    tables = ["public.*", {"name": "public.payments", "partition_by": ["day(paid_at)"]}]
    task = make_task(source, lake.spec(), tables=tables)
    report = tailrace.check(task.path)
    assert report["ready"], report
    with live(task) as running:
        assert_equal()
        for script in (_CHANGES, _SCHEMA_CHANGES):
            source.script(script)
            running.sync()
            assert_equal()
    assert "gone" not in lake.table(ORDERS).column_names
    assert _partitions(lake) == 3

    source.script("INSERT INTO notes VALUES ('once')")
    with monkeypatch.context() as patch, pytest.raises(tailrace.TailraceError, match="crash"):
        _crash_once_the_table_has(patch, lake, NOTES, rows=3)
        tailrace.run(task.path, until_caught_up=True)
    tailrace.reload(task.path, "public.payments")
    with live(task) as running:
        assert_equal()
        with ExitStack() as stack:
            Rig(lake, stack, task="shop")
        source.script("INSERT INTO notes VALUES ('for the new owner')")
        with pytest.raises(Fenced):
            running.sync()
        assert lake.table(NOTES).num_rows == 3
        running.running.runtime.failure = None

    tailrace.run(task.path, until_caught_up=True)
    assert tailrace.verify(task.path)["equal"]
    tailrace.drop(task.path)
    assert not source.slots()
    assert_equal()


def _partitions(lake):
    if lake.format == "delta":
        return len(lake.delta_table(PAYMENTS).partitions())
    return lake.iceberg_table(PAYMENTS).inspect.partitions().num_rows


def _crash_once_the_table_has(patch, lake, table, rows):
    """The table has its commit, and the journal never learns so."""
    append = Journal.append

    def crashing(journal, checkpoint, work):
        if journal.last.work.edits and lake.table(table).num_rows == rows:
            raise tailrace.TailraceError("crash")
        return append(journal, checkpoint, work)

    patch.setattr(Journal, "append", crashing)


def cut_and_take_over_at_every_write(lake, cleanup):
    counting = recovery.Counting(lake, cleanup)
    counting.cycle(counting.rig)
    recovery.test_a_cycle_cut_at_any_write_happens_once_or_not_at_all(counting, "after")
    recovery.test_a_writer_that_sleeps_at_any_write_through_a_takeover_does_no_harm(counting)
