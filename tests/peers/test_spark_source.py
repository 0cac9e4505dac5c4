"""Spark SQL, through its Thrift server, as the source of a PostgreSQL mirror."""

import pytest

import tailrace
from tailrace.model.errors import UsageError
from tests.harness.live import live
from tests.harness.waiting import wait_until
from tests.servers.proxy import Proxy
from tests.servers.spark import SparkThriftServer

pytestmark = [pytest.mark.peers, pytest.mark.timeout(1800)]

# Each column has its type in Spark, and in PostgreSQL. Each value is Spark's SQL, and then PostgreSQL's text.
KINDS = {
    "flag": ("boolean", "boolean", {"true": "t", "false": "f"}),
    "tiny": ("tinyint", "smallint", {"-128": "-128"}),
    "big": ("bigint", "bigint", {"-9223372036854775808": "-9223372036854775808"}),
    "single": ("float", "real", {"0.1": "0.1", "'NaN'": "NaN", "'3.4028235e38'": "3.4028235e+38"}),
    "double": ("double", "double precision", {"'-Infinity'": "-Infinity", "'4.9e-324'": "5e-324"}),
    "huge": (
        "decimal(38, 10)",
        "numeric(38,10)",
        {f"'{'9' * 28}.{'9' * 10}'": f"{'9' * 28}.{'9' * 10}", "0": "0.0000000000", "-1e-10": "-0.0000000001"},
    ),
    "words": ("string", "text", {"''": "", "'NULL'": "NULL", r"'長🙂\n\'%s :x'": "長🙂\n'%s :x"}),
    "bytes": ("binary", "bytea", {"X''": r"\x", "X'00ff'": r"\x00ff"}),
    "day": (
        "date",
        "date",
        {"'1582-10-10'": "1582-10-10", "'-0043-03-15'": "0044-03-15 BC", "'+12345-01-02'": "12345-01-02"},
    ),
    "local": (
        "timestamp_ntz",
        "timestamp without time zone",
        {"'2030-03-10 02:30:00.000001'": "2030-03-10 02:30:00.000001", "'0001-01-01'": "0001-01-01 00:00:00"},
    ),
    # On the server's own clock, these two are the same time of the same day.
    "moment": (
        "timestamp",
        "timestamp with time zone",
        {"'2030-11-03 05:30:00Z'": "2030-11-03 05:30:00+00", "'2030-11-03 06:30:00Z'": "2030-11-03 06:30:00+00"},
    ),
    "list": ("array<string>", "json", {"array('a\",\"b', NULL)": r'["a\",\"b",null]'}),
    "pair": (
        "struct<n: int, at: timestamp>",
        "json",
        {"struct(NULL, timestamp'2030-01-02 03:04:05.000006Z')": '{"n":null,"at":"2030-01-02 03:04:05.000006+00"}'},
    ),
    "lookup": ("map<string, int>", "json", {"map('a', 1)": '{"a":1}'}),
    "anything": ("variant", "json", {"parse_json('[1.5]')": "[1.5]"}),
    "span": (
        "interval day to second",
        "text",
        {"interval '1 02:03:04' day to second": "INTERVAL '1 02:03:04' DAY TO SECOND"},
    ),
    "odd `name`.%s :x": ("int", "integer", {"1": "1"}),
}


@pytest.fixture(scope="module")
def spark():
    with SparkThriftServer({"spark.sql.session.timeZone": "America/New_York"}) as server:
        yield server


def rows_of(target, *table):
    with target.reading() as reader:
        return sorted(reader.rows(table, reader.tables[table]), key=lambda row: int(row[0]))


def test_every_type_arrives_exactly(spark, target, make_task):
    selects = []
    expected = []
    for id_ in range(4):
        cells = []
        texts = []
        for name, (type_, _, values) in KINDS.items():
            value, text = dict(enumerate(values.items())).get(id_, ("NULL", None))
            cells.append(f"CAST({value} AS {type_}) AS `{name.replace('`', '``')}`")
            texts.append(text)
        selects.append(f"SELECT {id_} AS id, {', '.join(cells)}")
        expected.append((str(id_), *texts))
    spark.sql("CREATE DATABASE typed")
    spark.sql(f"CREATE TABLE typed.kinds USING parquet AS {' UNION ALL '.join(selects)}")

    task = make_task({"url": spark.url, "schemas": ["typed"]}, target)
    tailrace.run(task.path, until_caught_up=True, strict=True)

    assert rows_of(target, "typed", "kinds") == expected
    query = (
        "SELECT format_type(atttypid, NULL) FROM pg_attribute WHERE attrelid = 'typed.kinds'::regclass AND attnum > 1"
    )
    assert target.sql(f"{query} ORDER BY attnum") == [(type_.partition("(")[0],) for _, type_, _ in KINDS.values()]
    assert tailrace.verify(task.path)["equal"]


def test_a_running_task_sees_what_other_sessions_write(spark, target, make_task):
    spark.sql("CREATE TABLE items (id int, body string, region string) USING parquet PARTITIONED BY (region)")
    spark.sql("INSERT INTO items VALUES (1, 'one', 'north'), (2, 'two', 'north'), (3, 'three', 'south')")
    spark.sql("CREATE VIEW some_items AS SELECT * FROM items")
    task = make_task({"url": spark.url, "max_deletes": "100%", "poll": "1h"}, target)

    def is_equal():
        running.sync()
        return rows_of(target, "default", "items") == sorted(spark.sql(f"SELECT string(id), {columns} FROM items"))

    with live(task) as running:
        columns = "body, region"
        assert list(running.states()) == ["default.items"]
        spark.sql("INSERT INTO items VALUES (4, 'four', 'south'), (4, 'four', 'south')")
        spark.sql("INSERT OVERWRITE items PARTITION (region = 'north') VALUES (1, 'changed')")
        assert is_equal()
        spark.sql("ALTER TABLE items ADD COLUMN note string")
        spark.sql("INSERT INTO items (id, note, region) VALUES (5, 'new', 'east')")
        columns = "body, region, note"
        wait_until(is_equal, running.tables, timeout=300)

    assert tailrace.verify(task.path)["equal"]
    target.sql("""UPDATE "default".items SET body = 'tampered' WHERE id = 3""")
    assert not tailrace.verify(task.path)["equal"]


def test_failures_are_named(spark, target, make_task):
    def problems(url):
        return " ".join(problem["message"] for problem in tailrace.check(make_task(url, target).path)["problems"])

    absent = problems(spark.url.replace("/default", "/absent"))
    assert "SCHEMA_NOT_FOUND" in absent
    assert len(absent) < 500
    with Proxy(spark.port) as proxy:
        proxied = spark.url.replace(str(spark.port), str(proxy.port))
        proxy.cut_at(b"SHOW VIEWS")
        assert "The connection to the source was lost" in problems(proxied)
    assert "Cannot connect to the source" in problems(proxied)
    with pytest.raises(UsageError, match="LDAP"):
        problems(spark.url.replace("tester", "tester:secret"))
