"""What a cycle costs: its statements, and its reads of the user's tables. No test here is timed."""

import re
import threading
from collections import Counter
from dataclasses import replace

import pytest

from tailrace.conformance.target_suite.model import Model
from tailrace.conformance.target_suite.rig import COLUMNS, batch_of, delete, insert, spelled, update
from tailrace.model.destination import DELETED, VALID_FROM, VALID_TO, Evolution, Mode
from tailrace.model.errors import TableError, Transient
from tailrace.model.read_ahead import Upcoming
from tailrace.model.schema import TEXT, Column
from tailrace.model.target import Care
from tailrace.targets.warehouse.cycle import WarehouseCycle
from tests.harness.live import live
from tests.harness.waiting import wait_until

USUAL = Care(overwrite=True)
"""The engine gives this for a table that has the source's own key."""
MARKS = {Mode.MIRROR: (), Mode.SOFT_DELETE: (DELETED,), Mode.HISTORY: (VALID_FROM, VALID_TO)}


def on(*vendors):
    return pytest.mark.parametrize("vendor", vendors)


def row(id_, body="new"):
    return insert(id=str(id_), body=body, n=None)


def naming(engine, name):
    return [statement for statement in engine.log if re.search(rf"(?i)\.[\"`\[]{name}[\"`\]]", statement)]


def reads(engine, name):
    """The queries for the table's rows."""
    return [query for query in naming(engine, name) if query.startswith("SELECT") and "WHERE 1 = 0" not in query]


def catalog_queries(engine):
    return [query for query in engine.log if re.search("(?i)information_schema|svv_columns", query)]


def run_cycle(rig, writes, care=USUAL):
    """Makes the writes as the engine does. Each is a table and its changes."""
    cycle = rig.begin()
    batches = [batch_of(changes, table.names) for table, changes in writes]
    cycle.read_ahead([Upcoming(t, lambda b=batch: b, care) for (t, _), batch in zip(writes, batches, strict=True)])
    written = [rig.write(cycle, table, changes, care) for table, changes in writes]
    rig.commit(cycle)
    return written


@pytest.mark.parametrize("mode", list(MARKS))
def test_random_changes_match_the_model_whether_or_not_rows_are_read(rig, mode):
    table = rig.create(replace(rig.table(mode=mode), cycle_column="_cycle", origin_column="_origin"))
    model = Model(7, keyed=True, missing=True)
    for _ in range(8):
        writes = [(table, [model.step() for _ in range(model.chance.randint(1, 3))]) for _ in range(3)]
        written = run_cycle(rig, writes, replace(USUAL, isolate=model.chance.random() < 0.2))
        assert not any(each.unmatched or each.rejected for each in written)
        assert rig.stored(table, *table.names, *MARKS[mode]) == model.expected(mode)


def test_whole_rows_are_merged_within_their_bounds_with_no_read_and_no_ddl(engine, rig, vendor):
    table = rig.create(rig.table())
    run_cycle(rig, [(table, [row(n, "old") for n in range(1, 6)])])
    engine.log.clear()
    # The third row is in the way of an insert, and the ninth is not there to update.
    changes = [update("2", body="new", n=None), row(3), delete("4"), update("9", body="new", n=None)]
    (written,) = run_cycle(rig, [(table, changes)])
    assert written.rows == 4
    assert not reads(engine, "items")
    assert not catalog_queries(engine)
    assert not [statement for statement in engine.log if statement.startswith(("CREATE", "DROP"))]
    searches = [statement for statement in naming(engine, "items") if statement.startswith(("MERGE", "DELETE"))]
    assert ["BETWEEN 2 AND 9" in statement for statement in searches] == ([] if vendor == "doris" else [True])
    assert rig.stored(table, "id", "body") == Counter(
        [("1", "old"), ("2", "new"), ("3", "new"), ("5", "old"), ("9", "new")]
    )
    if vendor != "doris":
        assert [name.lower() for name in engine.clustering[tuple(rig.driver.reader.place(table.name))]] == ["id"]


@on("snowflake", "bigquery", "redshift", "synapse")
def test_rows_are_ended_without_being_read(engine, rig):
    history = rig.create(replace(rig.table("history", Mode.HISTORY), cycle_column="_cycle"))
    marked = rig.create(replace(rig.table("marked", Mode.SOFT_DELETE), cycle_column="_cycle"))
    keyless = rig.create(rig.table("keyless", keyed=False))
    run_cycle(rig, [(table, [row(1, "old"), row(2, "old")]) for table in (history, marked, keyless)])
    changes = [replace(delete("1"), second=5), replace(row(2), second=6)]
    run_cycle(rig, [(history, changes), (marked, changes), (keyless, changes[1:])])
    assert not reads(engine, "(history|marked|keyless)")
    versions = [("1", "old", spelled(5), "2"), ("2", "old", spelled(6), "2"), ("2", "new", None, "2")]
    assert rig.stored(history, "id", "body", VALID_TO, "_cycle") == Counter(versions)
    assert rig.stored(marked, "id", "body", DELETED, "_cycle") == Counter(
        [("1", "old", "t", "2"), ("2", "new", "f", "2")]
    )
    assert rig.stored(keyless).total() == 3


def test_writes_that_lack_cells_share_one_bounded_read(engine, rig):
    table = rig.create(rig.table())
    run_cycle(rig, [(table, [row(n, "long") for n in range(1, 7)])])
    run_cycle(rig, [(table, [update(str(n), n="1")]) for n in range(2, 6)])
    (query,) = reads(engine, "items")
    assert "BETWEEN 2 AND 5" in query
    assert rig.stored(table, "body", "n") == Counter({("long", "1"): 4, ("long", None): 2})


@on("bigquery")
def test_keys_that_were_looked_for_and_not_found_are_inserted_without_a_merge(engine, rig):
    rig.apply(rig.create(rig.table()), row(1))
    assert [statement.split()[0] for statement in naming(engine, "items")] == ["CREATE", "SELECT", "INSERT"]


@on("snowflake")
def test_a_key_whose_collation_ignores_case_is_never_merged_unread(rig):
    rig.driver.reader.run("CREATE SCHEMA shop", "CREATE TABLE shop.items (id VARCHAR COLLATE 'en-ci')")
    table = replace(rig.table(), columns=(Column("id", TEXT),))
    rig.apply(table, insert(id="a"), care=USUAL)
    with pytest.raises(TableError, match="binary collation"):
        rig.apply(table, insert(id="A"), care=USUAL)


@on("snowflake", "databricks")
def test_a_table_dropped_behind_the_tasks_back_is_named_and_stops_no_other(rig, vendor):
    table, other = rig.create(rig.table()), rig.create(rig.table("other"))
    run_cycle(rig, [(table, [row(1)])])
    rig.driver.reader.run(rig.driver.reader.drop_table(table.name))
    if vendor == "snowflake":
        with pytest.raises(Transient):
            rig.apply(table, row(2), care=USUAL)
    with pytest.raises(TableError, match=r"shop\.items"):
        rig.apply(table, row(2), care=USUAL)
    run_cycle(rig, [(other, [row(1)])])
    assert rig.stored(other).total() == 1


@on("bigquery", "snowflake", "databricks", "redshift", "synapse")
def test_a_clustered_column_can_be_renamed_and_then_dropped(engine, rig):
    old = rig.create(rig.table())
    rig.apply(old, insert(id="1", body="one", n="7"))
    renamed = replace(old, columns=(replace(COLUMNS[0], name="no"), *COLUMNS[1:]), key=("no",), primary_key=("no",))
    rekeyed = replace(old, columns=COLUMNS[1:], key=("n",), primary_key=("n",))
    for evolution in (Evolution(old, renamed), Evolution(renamed, rekeyed)):
        rig.target.evolve(evolution)
        clustering = engine.clustering[tuple(rig.driver.reader.place(old.name))]
        assert tuple(map(str.lower, clustering)) == evolution.new.key
    assert rig.stored(rekeyed) == Counter([("one", "7")])


STATEMENTS_FOR_A_TABLE = {"snowflake": 5, "bigquery": 4, "redshift": 6, "synapse": 6, "databricks": 7, "doris": 5}


def test_fifty_tables_take_a_few_statements_each_and_several_go_at_once(engine, rig, vendor):
    tables = [rig.create(rig.table(f"t{number}")) for number in range(50)]
    run_cycle(rig, [(table, [row(1)]) for table in tables])
    statements = []
    together = threading.Barrier(2, timeout=60)
    waiting = [together, together]

    def note(statement):
        if not statement.startswith("SET "):
            statements.append(statement)

    def upload(stage, file, real=rig.target.warehouse.upload):
        if waiting:
            waiting.pop().wait()
        real(stage, file)

    rig.target.warehouse.upload = upload
    engine.before = note
    engine.log.clear()
    run_cycle(rig, [(table, [update("1", body="newer", n=None)]) for table in tables])
    assert 50 * 3 < len(statements) <= 50 * STATEMENTS_FOR_A_TABLE[vendor] + 20
    assert not reads(engine, r"t\d+")
    assert not catalog_queries(engine)
    assert all(rig.stored(table, "body") == Counter([("newer",)]) for table in tables)


def commit_and_capture(task, source, statement):
    """So that each transaction is a segment of the spool, after each of which the engine may write."""
    context = task.running.context
    before = context.source.head().mark
    source.sql(statement)
    wait_until(lambda: context.spool.first_after(before) is not None, "the transaction to be captured")


@on("snowflake")
@pytest.mark.parametrize("rows", [3000, pytest.param(300_000, marks=pytest.mark.soak)])
def test_a_task_reads_a_table_at_most_once_in_a_cycle_of_many_writes(source, driver, make_task, monkeypatch, rows):
    """Inserts, updates every row whole, and then updates every row without its large value."""
    engine = driver.engine
    if rows < 100_000:
        monkeypatch.setattr("tailrace.engine.apply.gathering.write_bytes", lambda: 100_000)
    writes = []

    def write(cycle, table, batch, care, real=WarehouseCycle.write):
        writes.append(batch.nbytes)
        return real(cycle, table, batch, care)

    monkeypatch.setattr(WarehouseCycle, "write", write)
    source.sql("""
        CREATE TABLE items (id int PRIMARY KEY, n int, body text, large text);
        ALTER TABLE items ALTER large SET STORAGE EXTERNAL""")
    some = "WHERE id BETWEEN {} AND {}"
    reads_by_change = {
        "INSERT INTO items SELECT id, 0, repeat(md5(id::text), 32) FROM generate_series({}, {}) id": 0,
        f"UPDATE items SET n = 1, large = CASE WHEN id % 50 = 0 THEN repeat('x', 3000) END {some}": 0,
        f"UPDATE items SET n = 2 {some}": 1,
    }
    with live(make_task(source.url, engine.target | {"window": "1h"})) as task:
        for change, expected in reads_by_change.items():
            engine.log.clear()
            writes.clear()
            for first in range(1, rows, rows // 10):
                commit_and_capture(task, source, change.format(first, first + rows // 10 - 1))
            task.sync()
            assert len(writes) > 1
            assert [each.split()[0] for each in naming(engine, "items")] == ["SELECT"] * expected + ["MERGE"]
            assert len(engine.log) < 30
    totals = driver.reader.query("SELECT COUNT(*), COUNT(large), MIN(n) FROM public.items")
    assert totals == [(rows, rows // 50, 2)]
