"""Spark reads the Delta and Iceberg tables that a task keeps, and finds the source's values in them."""

import uuid
from itertools import pairwise, product

import pytest

import tailrace
from tailrace.targets.lake.tables import compaction, delta
from tests.harness.live import live
from tests.peers import spark_tables
from tests.peers.spark_tables import EDGES, described, literal, source_rows, spark_rows, spark_types
from tests.servers.spark import Spark

pytestmark = [pytest.mark.peers, pytest.mark.timeout(1800)]

MODE_COLUMNS = {
    "mirror": {},
    "soft_delete": {"_deleted": "boolean"},
    "history": {"_valid_from": "timestamp", "_valid_to": "timestamp"},
    "changes": {
        "_op": "string",
        "_position": "string",
        "_seq": "bigint",
        "_committed_at": "timestamp",
        "_cycle_id": "bigint",
    },
}


@pytest.fixture(scope="module")
def spark():
    settings = {
        # A zone other than UTC shows a timestamp that was stored as the wrong kind.
        "spark.sql.session.timeZone": "America/New_York",
        # With Java's old dates, Spark's own filters miss the ten days that October 1582 skipped.
        "spark.sql.datetime.java8API.enabled": "true",
        # Compiling a query takes longer than reading these few rows.
        "spark.sql.codegen.wholeStage": "false",
    }
    with Spark(settings) as session:
        yield session


@pytest.fixture
def lakes(spark, tmp_path):
    return Lakes(spark, tmp_path / "lakes")


class Lakes:
    """Each target has a folder, and its name begins with its format."""

    def __init__(self, spark, folder):
        self._folder = folder
        self._catalog = f"lakes_{uuid.uuid4().hex}"
        spark.add_catalog(self._catalog, type="hadoop", warehouse=f"file://{folder}")

    def spec(self, target, **keys):
        return {"url": f"file://{self._folder}/{target}", "format": target.partition("_")[0], **keys}

    def table(self, target, name):
        if target.startswith("delta"):
            return f"delta.`{self._folder}/{target}/public/{name}`"
        return f"{self._catalog}.{target}.public.`{name}`"


class Story:
    """Changes the source's table, and works out from its rows after each transaction what each mode should hold."""

    def __init__(self, source):
        self._source = source
        self.rows = source_rows(source, "items")
        self.log = [("load", row) for row in self.rows.values()]
        self.dropped = {}

    def change(self, statement):
        self._source.sql(statement)
        before = self.rows
        self.rows = source_rows(self._source, "items")
        for id_ in sorted(before.keys() | self.rows.keys()):
            old = before.get(id_)
            new = self.rows.get(id_)
            if new is None:
                self.log.append(("delete", old))
            elif old is None:
                self.log.append(("insert", new))
            elif old != new:
                self.log += [("update_before", old), ("update", new)]

    def alter(self, action, past=dict):
        """`past` returns an earlier row as it should read afterwards."""
        types = spark_types(self._source, "items")
        self._source.sql(f"ALTER TABLE items {action}")
        if action.startswith("DROP"):
            name = action.split()[-1]
            self.dropped[name] = types[name]
        self.rows = source_rows(self._source, "items")
        self.log = [(op, past(row)) for op, row in self.log]

    def types(self, mode):
        kept = {} if mode == "mirror" else self.dropped
        return spark_types(self._source, "items") | kept | MODE_COLUMNS[mode]

    def expected(self, mode):
        """Returns the rows of each id in their order, each with the mode's mark."""
        by_id = {}
        for op, row in self.log:
            earlier = by_id.setdefault(row["id"], [])
            if mode == "changes":
                earlier.append((op, row))
            elif op in ("delete", "update_before"):
                earlier.append(("gone", earlier.pop()[1]))
            elif mode == "history":
                earlier.append(("live", row))
            elif earlier:
                # The row keeps its cell in a column that the source has dropped.
                earlier.append(("live", earlier.pop()[1] | row))
            else:
                earlier.append(("live", row))
        if mode == "mirror":
            return {id_: [("live", row)] for id_, row in self.rows.items()}
        return by_id


def found(rows, mode):
    """Returns Spark's rows in the form of `Story.expected`."""
    by_id = {}
    for row in sorted(rows, key=lambda row: row.get("_seq") or row.get("_valid_from") or 0):
        is_gone = row.get("_deleted") or row.get("_tailrace_deleted") or row.get("_valid_to")
        mark = row.get("_op", "gone" if is_gone else "live")
        earlier = by_id.setdefault(row["id"], [])
        # When the source rewrites a table for a new type, its rows are sent again, as updates with no old row.
        if mark != "update" or earlier[-1][0] == "update_before":
            earlier.append((mark, row))
    if mode == "history":
        for versions in by_id.values():
            assert all(old["_valid_to"] <= new["_valid_from"] for (_, old), (_, new) in pairwise(versions))
    return by_id


def cells(by_id, names):
    """Returns a set, so that a failure shows just the cells that differ."""
    numbered = ((id_, *version) for id_, versions in by_id.items() for version in enumerate(versions))
    return {(id_, place, mark, name, row.get(name)) for id_, place, (mark, row) in numbered for name in names}


def renamed(row):
    return {"the words" if name == "words" else name: cell for name, cell in row.items()}


def widened(row):
    return row | {"price": row["price"] and row["price"] + "00"}


@pytest.mark.parametrize("half", [pytest.param(0, marks=pytest.mark.ci), 1])
def test_every_mode_after_new_schemas_and_compaction(spark, lakes, source, make_task, monkeypatch, half):
    """Each half partitions every other table, so that the two together have each mode with partitions and without."""
    monkeypatch.setattr(compaction, "_COMPACT_AT", 1000)
    monkeypatch.setattr(delta, "_CHECKPOINT_INTERVAL", 4)
    spark_tables.create(source, "items")
    story = Story(source)
    targets = {}
    for turn, lake in enumerate(["delta", "iceberg", "iceberg_copying"]):
        for number, mode in enumerate(MODE_COLUMNS):
            table = {"name": "items", "partition_by": ["flag"]} if (half + turn + number) % 2 else "items"
            targets[f"{lake}_{mode}"] = lakes.spec(f"{lake}_{mode}", mode=mode, tables=[table])
    # A table of changes only grows, so it never takes rows out in either way.
    del targets["iceberg_copying_changes"]

    def change(*statements):
        for statement in statements:
            story.change(statement)
            task.sync()

    def assert_equal(stage):
        assert {state for target in targets for state in task.states(target).values()} == {"streaming"}
        differing = {}
        for target, spec in targets.items():
            mode = spec["mode"]
            table = lakes.table(target, "items")
            types = story.types(mode)
            if target.startswith("iceberg") and mode == "soft_delete":
                types["_tailrace_deleted"] = types.pop("_deleted")
            assert described(spark, table) == types, f"{target} after {stage}"
            names = [name for name in types if not name.startswith("_")]
            theirs = cells(found(spark_rows(spark, table, types), mode), names)
            if difference := theirs ^ cells(story.expected(mode), names):
                differing[target] = difference
        assert not differing, f"After {stage}: {differing}"

    def count(target, part, where="true"):
        return spark.sql(f"SELECT count(*) FROM {lakes.table(target, 'items')}.{part} WHERE {where}")[0][0]

    copied = ", ".join(f'"{name}"' for name in EDGES)
    with live(make_task(source, targets=targets)) as task:
        for target in targets:
            if "copying" in target:
                table = lakes.table(target, "items")
                spark.sql(f"ALTER TABLE {table} SET TBLPROPERTIES ('write.merge.mode' = 'copy-on-write')")
        change(f"INSERT INTO items SELECT id + 10, {copied} FROM items", "DELETE FROM items WHERE id IN (0, 7, 11)")
        story.alter("ALTER medium TYPE int8, ALTER price TYPE numeric(20, 4)", widened)
        change("UPDATE items SET flag = NOT flag, medium = 5000000000 + id WHERE id % 3 = 0")
        story.alter("ADD added date")
        story.alter('RENAME words TO "the words"', renamed)
        story.alter("DROP amount")
        change("UPDATE items SET added = '2030-01-02' WHERE id < 5", "DELETE FROM items WHERE id IN (2, 15)")
        assert_equal("schema changes")
        for target, spec in targets.items():
            if target.startswith("iceberg"):
                merges = "copying" not in target and spec["mode"] != "changes"
                assert bool(count(target, "delete_files")) == merges, target

        monkeypatch.setattr(compaction, "_COMPACT_AT", 2)
        change("INSERT INTO items (id, flag) VALUES (7, true)", "UPDATE items SET small = 5 WHERE id IN (4, 7, 13)")
        assert_equal("compaction")
        for target in targets:
            if target.startswith("iceberg"):
                assert count(target, "snapshots", "operation = 'replace'"), target
            else:
                assert "OPTIMIZE" in str(spark.sql(f"DESCRIBE HISTORY {lakes.table(target, 'items')}")), target


def assert_found_by_value(spark, source, table, name):
    """Spark passes over files by their statistics and partitions, so a wrong one hides a row from these queries."""
    types = spark_types(source, name)
    rows = source_rows(source, name)
    assert {row["id"]: row for row in spark_rows(spark, table, types)} == rows, table
    queries = []
    for id_, row in rows.items():
        tests = [f"`{n}` IS NULL" if c is None else f"`{n}` = {literal(c, types[n])}" for n, c in row.items()]
        queries.append(f"SELECT {id_} FROM {table} WHERE {' AND '.join(tests)}")
    assert sorted(spark.sql(" UNION ALL ".join(queries))) == [(id_,) for id_ in sorted(rows)], table


@pytest.mark.parametrize("lake", ["delta", "iceberg"])
def test_no_statistic_hides_a_row(spark, lakes, source, make_task, lake):
    for name in ("together", "apart"):
        spark_tables.create(source, name)
    source.sql("CREATE TABLE floats AS SELECT id, single, double FROM together WHERE id > 3")
    source.sql("ALTER TABLE floats ADD PRIMARY KEY (id)")
    tables = ["together", "floats", {"name": "apart", "partition_by": ["id"]}]
    tailrace.run(make_task(source, lakes.spec(lake), tables=tables).path, until_caught_up=True, strict=True)

    for name in ("together", "apart", "floats"):
        assert_found_by_value(spark, source, lakes.table(lake, name), name)
    # As in PostgreSQL, NaN is greater than every number.
    for name, test in product(["single", "double"], ["> 1", "<> double('0.30000000000000004')"]):
        expected = source.sql(f"SELECT id FROM floats WHERE {name} {test.replace('double', 'float8')} ORDER BY id")
        assert spark.sql(f"SELECT id FROM {lakes.table(lake, 'floats')} WHERE {name} {test} ORDER BY id") == expected


CUTTABLE = ["medium", "big", "price", "amount", "huge", "words"]
TIMES = ["day", "local", "moment"]
PARTITIONINGS = {
    "values": ["flag", *CUTTABLE, *TIMES],
    "years": [f"year({name})" for name in TIMES],
    "months": [f"month({name})" for name in TIMES],
    "days": [f"day({name})" for name in TIMES],
    "hours": ["hour(local)", "hour(moment)"],
}
ICEBERG_PARTITIONINGS = {
    "buckets": [f"bucket(1000, {name})" for name in ["bytes", *CUTTABLE, *TIMES]],
    "cuts": [f"truncate(10, {name})" for name in CUTTABLE],
}


@pytest.mark.parametrize(
    ("lake", "kind"), [*product(["delta", "iceberg"], PARTITIONINGS), *product(["iceberg"], ICEBERG_PARTITIONINGS)]
)
def test_no_partition_hides_a_row(spark, lakes, source, make_task, lake, kind):
    spark_tables.create(source, "items", ["flag", "bytes", *CUTTABLE, *TIMES])
    if (lake, kind) == ("delta", "values"):
        # Delta's log cannot hold these as partitions, so they would suspend the table.
        source.sql("UPDATE items SET words = nullif(words, ''), day = NULL, local = NULL, moment = NULL WHERE id < 2")
    if kind == "cuts":
        # Rounded down, these would have more digits than their types, which suspends the table.
        source.sql("UPDATE items SET price = NULL, amount = NULL, huge = NULL WHERE id = 0")
    table = {"name": "items", "partition_by": (PARTITIONINGS | ICEBERG_PARTITIONINGS)[kind]}
    with live(make_task(source, lakes.spec(lake), tables=[table])) as task:
        source.sql("UPDATE items SET id = id + 10")
        assert task.sync().states() == {"public.items": "streaming"}

    assert_found_by_value(spark, source, lakes.table(lake, "items"), "items")


@pytest.mark.parametrize("lake", ["delta", "iceberg"])
def test_odd_names_and_changes_to_a_partitioned_table(spark, lakes, source, make_task, lake):
    name = '"Odd 長 50%"'
    source.sql(f'CREATE TABLE {name} (id int PRIMARY KEY, "a b,(c)=é" text, "x.y" int, "1st" date)')
    table = lakes.table(lake, "Odd 長 50~25")
    task = make_task(source, lakes.spec(lake))

    def run(*partition_by):
        task.edit(tables=[{"name": "Odd*", "partition_by": list(partition_by)}])
        tailrace.run(task.path, until_caught_up=True, strict=True)

    run("a b,(c)=é", "day(1st)")
    assert spark.sql(f"SELECT count(*) FROM {table}") == [(0,)]
    source.sql(f"INSERT INTO {name} VALUES (1, 'a', 1, '2030-01-01'), (2, 'a', 2, '2030-01-01'), (3, 'b', 3, NULL)")
    run("a b,(c)=é", "day(1st)")
    assert_found_by_value(spark, source, table, name)

    source.sql(f"INSERT INTO {name} VALUES (4, 'b', 4, '2030-01-02')")
    source.sql(f"DELETE FROM {name} WHERE id = 1")
    run("x.y")
    source.sql(f'ALTER TABLE {name} RENAME "a b,(c)=é" TO earlier')
    source.sql(f'ALTER TABLE {name} DROP "1st"')
    source.sql(f"UPDATE {name} SET earlier = 'c' WHERE id = 2")
    run("x.y")
    assert_found_by_value(spark, source, table, name)
