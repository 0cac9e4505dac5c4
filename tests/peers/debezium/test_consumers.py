"""Flink, and Kafka Connect's converters with Debezium's unwrap transform, rebuild tables from Tailrace's topics."""

import base64
import datetime
from collections import Counter
from decimal import Decimal

import pytest

import tailrace
from tests.harness.live import live
from tests.servers import flink, kafka_connect

pytestmark = [pytest.mark.peers, pytest.mark.timeout(900)]

EPOCH = datetime.datetime(1970, 1, 1)
POSTGRES = """
    CREATE TABLE orders (id bigint PRIMARY KEY, n int, name text, amount numeric(12,2), due date, made timestamp,
                         paid boolean, body text, image bytea);
    CREATE TABLE keyless (id int, name text);
    ALTER TABLE orders REPLICA IDENTITY FULL, ALTER body SET STORAGE EXTERNAL, ALTER image SET STORAGE EXTERNAL;
    ALTER TABLE keyless REPLICA IDENTITY FULL;
"""
MYSQL = """
    CREATE TABLE orders (id bigint unsigned PRIMARY KEY, n year, name text, amount decimal(12,2), due date,
                         made datetime(6), paid bit(1), body longtext, image longblob);
    CREATE TABLE keyless (id int, name text);
"""
CHANGES = """
    UPDATE orders SET name = NULL, amount = amount * -2 WHERE id % 3 = 0;
    UPDATE orders SET n = 2000 WHERE id IN (5, 25);
    UPDATE orders SET id = id + 100 WHERE id IN (1, 2, 5, 21);
    UPDATE orders SET id = 1 WHERE id = 102;
    DELETE FROM orders WHERE id IN (3, 4, 22, 121);
    UPDATE keyless SET name = 'changed' WHERE id = 1;
    DELETE FROM keyless WHERE id = 21;
"""
COLUMNS = {
    "orders": "id BIGINT, n INT, name STRING, amount DECIMAL(12,2), due INT, made BIGINT, paid BOOLEAN, body STRING, "
    "image BYTES",
    "keyless": "id INT, name STRING",
}


def insert(database, first):
    with database.connect() as connection, connection.cursor() as cursor:
        for id_ in range(first, first + 10):
            size = 100_000 if id_ % 5 == 0 else id_
            made = EPOCH + datetime.timedelta(days=999 * (id_ - 5), microseconds=id_)
            values = [id_, 1990 + id_, f'"über"\n長 🙂 {id_}', Decimal(id_ * 37 - 99) / 100, made.date(), made]
            values += [id_ % 2 == 0, "ab" * size, b"\xff\0" * size]
            cursor.execute(f"INSERT INTO orders VALUES ({', '.join(['%s'] * len(values))})", values)
        cursor.execute(f"INSERT INTO keyless VALUES ({first}, 'twin'), ({first}, 'twin'), ({first + 1}, NULL)")


def as_sent(value):
    if isinstance(value, datetime.datetime):
        return (value - EPOCH) // datetime.timedelta(microseconds=1)
    if isinstance(value, datetime.date):
        return (value - EPOCH.date()).days
    return base64.b64encode(value).decode() if isinstance(value, bytes) else value


def rows_of(database, table):
    columns = "id, n, name, amount, due, made, paid = TRUE, body, image" if table == "orders" else "*"
    return Counter(tuple(map(as_sent, row)) for row in database.sql(f"SELECT {columns} FROM {table}"))


def assert_equal(rebuilt, original, where):
    """pytest would take minutes to show a difference among such large values."""
    wrong = rebuilt.items() ^ original.items()
    shown = [([str(cell)[:30] for cell in row], count, row in original) for row, count in wrong]
    assert original
    assert not shown, f"{where}: {shown}"


def replicate(make_task, name, database, targets, change_unlogged):
    """A load, then changes, then a mend of rows that the log does not explain, then one more change to such a row."""
    insert(database, 1)
    task = make_task(database, None, name=name, targets=targets)
    with live(task) as running:
        insert(database, 21)
        database.script(CHANGES)
        running.sync()
        database.script(change_unlogged)
        tailrace.reload(task.path, "orders", where="id < 10")
        database.sql("UPDATE orders SET name = 'last' WHERE id = 7")
        running.sync()
        for target in targets:
            assert set(running.states(target).values()) == {"streaming"}


@pytest.fixture
def sources(kafka, apicurio, source, mysql, make_task):
    """Each has been sent to the topics FORMAT.NAME.TABLE."""
    formats = {
        "flink": {"decimals": "string"},
        "json": {"json_schemas": True},
        "avro": {"format": "avro", "schema_registry": apicurio.url},
    }
    rewrite = "ALTER TABLE orders ALTER n TYPE int USING CASE WHEN id < 10 THEN n + 1 ELSE n END"
    unlogged = "SET sql_log_bin = 0; UPDATE orders SET n = n + 1 WHERE id < 10"
    for name, database, tables, change in (("pg", source, POSTGRES, rewrite), ("my", mysql, MYSQL, unlogged)):
        database.script(tables)
        targets = {
            format_: {"url": kafka.url, "partitions": 3, "topic": f"{format_}.{name}.{{table}}", **keys}
            for format_, keys in formats.items()
        }
        replicate(make_task, name, database, targets, change)
    return {"pg": source, "my": mysql}


def flink_table(kafka, name, topic, columns):
    return f"""
        CREATE TABLE {name} ({columns}) WITH (
            'connector' = 'kafka', 'format' = 'debezium-json', 'topic' = '{topic}',
            'properties.bootstrap.servers' = '{kafka.brokers}', 'properties.isolation.level' = 'read_committed',
            'scan.startup.mode' = 'earliest-offset', 'scan.bounded.mode' = 'latest-offset')
    """


def require_flink_to_rebuild(kafka, sources, folder):
    statements = []
    for table, columns in COLUMNS.items():
        has_key = table == "orders"
        # A mend sends rows that Flink already has. Debezium's incremental snapshots need the same setting.
        statements.append(f"SET table.exec.source.cdc-events-duplicate={has_key}")
        key = ", PRIMARY KEY (id) NOT ENFORCED" if has_key else ""
        cells = ", ".join(column.split()[0] for column in columns.split(", "))
        queries = {}
        for name in sources:
            statements.append(flink_table(kafka, f"{name}_{table}", f"flink.{name}.{table}", columns + key))
            queries[f"{name}_{table}"] = f"SELECT JSON_ARRAY({cells} NULL ON NULL) FROM {name}_{table}"
        statements += flink.job(queries)
    rows = flink.final_rows(folder, statements)
    for name, database in sources.items():
        for table in COLUMNS:
            assert_equal(rows[f"{name}_{table}"], rows_of(database, table), f"{name}.{table}")


def require_connect_to_rebuild(kafka, apicurio, sources, folder):
    topics = {f"{format_}.{name}.orders": sources[name] for format_ in ("json", "avro") for name in sources}
    for topic, records in kafka_connect.unwrapped(folder, kafka, apicurio, topics).items():
        rows = {}
        for key, value in records:
            rows[key["id"]] = value and tuple(cell for name, cell in value.items() if not name.startswith("__"))
        assert_equal(Counter(filter(None, rows.values())), rows_of(topics[topic], "orders"), topic)
        kinds = {(value["__table"], value["__op"], value["__source_snapshot"]) for _, value in records if value}
        expected = {("r", "true"), ("c", "false"), ("u", "false"), ("r", "incremental")}
        assert kinds == {("orders", *kind) for kind in expected}, topic


def test_each_consumer_rebuilds_the_tables(kafka, apicurio, sources, tmp_path, subtests):
    with subtests.test("Kafka Connect"):
        require_connect_to_rebuild(kafka, apicurio, sources, tmp_path)
    with subtests.test("Flink"):
        require_flink_to_rebuild(kafka, sources, tmp_path)


def test_a_truncate_stops_flink_and_is_dropped_by_unwrap(kafka, apicurio, source, make_task, tmp_path):
    """Neither knows what to do with one, whoever sent it. The manual says so."""
    source.script("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)")
    targets = {
        "flink": {"url": kafka.url, "topic": "flink.emptied"},
        "json": {"url": kafka.url, "topic": "json.emptied", "json_schemas": True},
    }
    with live(make_task(source, None, name="emptied", targets=targets)) as running:
        source.script("TRUNCATE t; INSERT INTO t VALUES (2)")
        running.sync()
    records = kafka_connect.unwrapped(tmp_path, kafka, apicurio, ["json.emptied"])
    assert [key for key, _ in records["json.emptied"]] == [{"id": 1}, {"id": 2}]
    table = flink_table(kafka, "t", "flink.emptied", "id INT")
    with pytest.raises(flink.FlinkFailed, match='Unknown "op" value "t"'):
        flink.final_rows(tmp_path, [table, *flink.job({"t": "SELECT JSON_ARRAY(id) FROM t"})])
