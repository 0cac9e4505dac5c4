"""`partition_by`, and Delta tables that their users partitioned."""

from collections import Counter
from dataclasses import replace
from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pytest

import tailrace
from tailrace.conformance.target_suite.rig import delete, insert, update
from tailrace.model.destination import Evolution
from tailrace.model.errors import TableError
from tailrace.model.partitioning import PartitionTerm, parse_terms
from tailrace.model.schema import BIGINT, BOOL, TEXT, TIMESTAMPTZ, Column, Kind, TableName, Type
from tailrace.targets.lake.tables.target import TableTarget

both = pytest.mark.parametrize("lake", ["local-delta", "local-iceberg-rest"], indirect=True)
delta = pytest.mark.parametrize("lake", ["local-delta"], indirect=True)


def partitioned(table, *texts):
    return replace(table, partition_by=parse_terms(list(texts)))


def partitions(lake, name):
    """Returns the partition of each file, as the format's own library reads it."""
    if lake.format == "delta":
        found = pa.table(lake.delta_table(name).get_add_actions())["partition"].to_pylist()
        return {tuple(values.values()) for values in found}
    files = lake.iceberg_table(name).inspect.data_files().to_pylist()
    return {tuple(value for value in file["partition"].values() if value is not None) for file in files}


def test_terms_are_read_as_people_write_them():
    terms = parse_terms(["Days( paid_at )", "bucket(16", "id)", "truncate(4, code)", "total (net)"])
    assert list(map(str, terms)) == ["day(paid_at)", "bucket(16, id)", "truncate(4, code)", "total (net)"]
    assert terms[-1] == PartitionTerm("total (net)")


@pytest.mark.heavy
@both
def test_a_task_partitions_a_table_and_changes_that_without_a_load(source, lake, monkeypatch):
    source.script("""
        CREATE TABLE payments (id int PRIMARY KEY, paid_at timestamptz, region text);
        INSERT INTO payments VALUES (1, '2030-01-01 23:30-02', 'EU'), (2, '1969-12-31 23:59:59.5+00', 'a/b=c %')""")
    name = TableName("public", "payments")

    def run(*terms):
        tables = [{"name": "public.payments", "partition_by": list(terms)}]
        task = {"name": "shop", "source": source.url, "target": lake.spec(), "tables": tables}
        tailrace.run(task, until_caught_up=True, strict=True)
        rows = lake.table(name).select(["id", "paid_at", "region"]).sort_by("id").to_pylist()
        assert [tuple(row.values()) for row in rows] == source.sql("SELECT * FROM payments ORDER BY id")

    run("day(paid_at)")
    assert partitions(lake, name) == {(date(2030, 1, 2),), (date(1969, 12, 31),)}
    source.script("UPDATE payments SET paid_at = '2031-05-06 12:00+00' WHERE id = 1")
    run("day(paid_at)")
    assert (date(2031, 5, 6),) in partitions(lake, name)
    source.script("INSERT INTO payments VALUES (3, NULL, 'US'); DELETE FROM payments WHERE id = 1")
    monkeypatch.setattr(TableTarget, "_draft_of_load", lambda *_: pytest.fail("The table is loaded again."))
    run("region")
    assert ("US",) in partitions(lake, name)


@both
def test_every_kind_of_value_comes_back_from_its_partition(rig, lake):
    values = {
        Column("text", TEXT): "a/b=c 長",
        Column("flag", BOOL): "t",
        Column("number", BIGINT): "-5",
        Column("amount", Type(Kind.DECIMAL, 12, 8)): "0.00000001",
        Column("day", Type(Kind.DATE)): "0987-01-02",
        Column("local", Type(Kind.TIMESTAMP, 6)): "2030-01-02 03:04:05.000006",
        Column("moment", TIMESTAMPTZ): "1969-12-31 23:59:59.5+00",
    }
    cells = {column.name: value for column, value in values.items()}
    table = replace(rig.table(), columns=(Column("id", BIGINT), *values))
    table = rig.create(partitioned(table, *cells))
    rig.apply(table, insert(id="1", **cells), insert(id="2", **dict.fromkeys(cells)), insert(id="3", **cells))
    rig.apply(table, delete("3"))
    assert rig.stored(table) == rig.viewed(table) == Counter([("1", *cells.values()), ("2", *[None] * len(cells))])
    moment = datetime(1969, 12, 31, 23, 59, 59, 500000, UTC)
    assert any({Decimal("0.00000001"), moment} <= set(partition) for partition in partitions(lake, table.name))


@delta
def test_delta_gets_a_column_for_each_unit_of_time(rig, lake):
    table = replace(rig.table(), columns=(Column("id", BIGINT, id=1), Column("at", TIMESTAMPTZ, id=2)))
    table = rig.create(partitioned(table, "year(at)", "month(at)", "hour(at)"))
    rig.apply(table, insert(id="1", at="1969-12-31 23:59:59.5+00"), insert(id="2", at="0044-03-15 00:00:00+00 BC"))
    assert partitions(lake, table.name) == {(1969, "1969-12", "1969-12-31-23"), (None, None, None)}
    renamed = replace(table, columns=(table.columns[0], replace(table.columns[1], name="t")), partition_by=())
    rig.target.evolve(Evolution(table, renamed))
    assert lake.table(table.name).column_names == ["id", "t", "t_year", "t_month", "t_hour"]
    assert rig.viewed(renamed).total() == 2


@delta
def test_a_delta_table_that_its_user_partitioned_keeps_its_partitions(rig, lake, tmp_path):
    from deltalake import write_deltalake

    rows = pa.table({"id": [1, 2, 3, 4], "body": ["e u", "e u", "us", None], "n": [5, 6, 7, 8]})
    write_deltalake(tmp_path / "lake/shop/items", rows, partition_by="body")
    table = rig.table()
    assert rig.target.check([table]) == []
    rig.apply(table, update("1", body="us", n="0"), update("3", n="9"))
    expected = Counter([("1", "us", "0"), ("2", "e u", "6"), ("3", "us", "9"), ("4", None, "8")])
    assert rig.stored(table) == rig.viewed(table) == expected
    with pytest.raises(TableError, match="empty text"):
        rig.apply(table, insert(id="5", body="", n=None))
    with pytest.raises(TableError, match="partitioned by body"):
        rig.target.evolve(Evolution(table, replace(table, columns=(table.columns[0], table.columns[2]))))
    rig.load(Evolution(table, table), [("7", "asia", None)])
    assert partitions(lake, table.name) == {("asia",)}


@pytest.mark.parametrize("lake", ["local-iceberg"], indirect=True)
def test_iceberg_deletes_from_the_files_of_an_earlier_partitioning(rig, lake):
    first = rig.create(partitioned(rig.table(), "bucket(2, id)", "truncate(1, body)"))
    rig.apply(first, *(insert(id=str(id_), body=f"b{id_}", n=str(id_ % 2)) for id_ in range(6)))
    second = partitioned(first, "n")
    rig.target.evolve(Evolution(first, second))
    rig.apply(second, delete("0"), delete("3"), update("4", body="new", n="7"))
    rig.target.evolve(Evolution(second, first))
    theirs = lake.iceberg_table(first.name)
    assert [field.name for field in theirs.spec().fields] == ["id_bucket", "body_truncate"]
    assert theirs.scan("id = 4").to_arrow()["body"].to_pylist() == ["new"]
    assert rig.stored(first, "id") == Counter([("1",), ("2",), ("4",), ("5",)])


@delta
def test_check_names_a_term_that_cannot_be_had(rig):
    tables = [partitioned(rig.table(), term) for term in ("day(body)", "bucket(4, id)")]
    by_text, by_bucket = rig.target.check(tables)
    assert "stored as text" in by_text.message
    assert "`derive`" in by_bucket.fix


@pytest.mark.parametrize("lake", ["local-iceberg"], indirect=True)
def test_iceberg_keeps_apart_the_deletes_of_partitions_that_print_alike(rig, lake):
    table = rig.create(partitioned(rig.table(), "body"))
    rig.apply(table, *(insert(id=str(id_), body=body, n=None) for id_, body in enumerate([None, "None"] * 2)))
    rig.apply(table, delete("0"), delete("1"))
    theirs = lake.iceberg_table(table.name)
    assert theirs.scan("body IS NULL").to_arrow()["id"].to_pylist() == [2]
    assert theirs.scan("body = 'None'").to_arrow()["id"].to_pylist() == [3]


@pytest.mark.parametrize("lake", ["local-iceberg"], indirect=True)
@pytest.mark.parametrize(
    ("unit", "expected"),
    [
        ("year", {10060: "12030-02-01 00:00:00+00", -2013: "0044-03-15 00:00:00+00 BC"}),
        ("month", {120721: "12030-02-01 00:00:00+00", -24154: "0044-03-15 00:00:00+00 BC"}),
        ("day", {-31: "1969-12-01 23:59:59.5+00", -30: "1969-12-02 12:00:00+00"}),
        ("hour", {-1: "1969-12-31 23:59:59.5+00", 0: "1970-01-01 00:59:59+00"}),
    ],
)
def test_iceberg_partitions_times_that_are_far_away_or_before_1970(rig, lake, unit, expected):
    table = replace(rig.table(), columns=(Column("id", BIGINT, id=1), Column("at", TIMESTAMPTZ, id=2)))
    table = rig.create(partitioned(table, f"{unit}(at)"))
    rig.apply(table, *(insert(id=str(id_), at=at) for id_, at in enumerate([*expected.values(), None])))
    entries = rig.target.snapshot(table.name).contents.entries.values()
    assert {entry.data_file.partition[0] for entry in entries} == {*expected, None}


@pytest.mark.parametrize("lake", ["local-iceberg"], indirect=True)
def test_iceberg_refuses_a_partition_beyond_its_type_before_the_commit(rig, lake):
    table = replace(rig.table(), columns=(Column("id", BIGINT, id=1), Column("n", Type(Kind.DECIMAL, 3, 1), id=2)))
    table = rig.create(partitioned(table, "truncate(10, n)"))
    with pytest.raises(TableError, match="does not fit"):
        rig.apply(table, insert(id="1", n="-99.9"))
    rig.apply(table, insert(id="1", n="-99.0"))
    assert rig.stored(table) == Counter([("1", "-99.0")])


@pytest.mark.parametrize("lake", ["local-iceberg"], indirect=True)
def test_iceberg_gives_no_column_the_name_of_anothers_partitions(rig, lake):
    table = rig.create(partitioned(rig.table(), "n", "truncate(1, body)"))
    id_, body, n = table.columns
    renamed = replace(table, columns=(id_, body, replace(n, name="earlier")), partition_by=())
    rig.target.evolve(Evolution(table, renamed))
    for name in ("n", "body_truncate"):
        with pytest.raises(TableError, match=f"partitions named {name},"):
            rig.target.evolve(
                Evolution(renamed, replace(renamed, columns=(*renamed.columns, Column(name, TEXT, id=9))))
            )
