"""Real Debezium and Tailrace read the same changes in MySQL, and their messages are compared in every format."""

import json
from datetime import datetime
from functools import partial

import pytest
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer
from confluent_kafka.serialization import MessageField, SerializationContext

import tailrace
from tests.servers.kafka_debezium import Debezium
from tests.servers.kafka_registry import RegistrySimulator
from tests.targets.kafka import comparison

pytestmark = [pytest.mark.peers, pytest.mark.timeout(900)]

VALUES = {
    "boolean": ["TRUE", "FALSE", "2"],
    "tinyint": ["-128", "127"],
    "tinyint unsigned": ["255"],
    "smallint": ["-32768", "64"],
    "smallint unsigned": ["65535"],
    "mediumint": ["-8388608"],
    "mediumint unsigned": ["16777215"],
    "int": ["-2147483648", "2147483647"],
    "int unsigned": ["4294967295"],
    "int(5) unsigned zerofill": ["42"],
    "bigint": ["-9223372036854775808", "9223372036854775807"],
    "bigint unsigned": ["0", "9223372036854775807"],
    "float": ["1.5", "3.14", "-1e20", "7"],
    "float(7,3)": ["1234.5", "12.3"],
    "double": ["0.30000000000000004", "1e-300", "12345678901234", "0"],
    "double(10,2)": ["12.34"],
    "decimal(12,2)": ["1234.5", "-0.01", "0", "1.28", "-1.29"],
    "decimal": ["9999999999"],
    "decimal(20,0)": ["18446744073709551615"],
    "decimal(65,30)": ["12345678901234567890123456789012345.123456789012345678901234567890", "-1"],
    "bit(1)": ["1", "0"],
    "bit(8)": ["255", "0"],
    "bit(10)": ["515", "1", "0"],
    "bit(63)": ["9223372036854775807", "256"],
    "bit(64)": ["18446744073709551615", "1"],
    "char(5)": ["'ab'", "''"],
    "varchar(20)": ["''", r"""'a"b\\c/'""", r"'line\nfeed\ttab'", "'über 長 🙂'", "'trailing '"],
    "varchar(10) character set latin1": ["'café €'"],
    "tinytext": ["'a'"],
    "text": ["'text'"],
    "longtext": ["repeat('large', 2000)"],
    "binary(4)": ["x'01'", "x'00ff00ff'", "x''"],
    "varbinary(9)": ["x''", "x'fbff00'"],
    "blob": ["x'0102030405'"],
    "longblob": ["repeat(x'ff00', 3000)"],
    "enum('sad','so so','it''s','a,b')": ["'sad'", "'so so'", "'it''s'"],
    "set('a','b','c d')": ["''", "'a,c d'"],
    "json": ["'[]'", "'\"é\"'", "'null'", "'1.5'", """'{"b": [1, true], "a": "x"}'"""],
    "date": ["'2024-02-29'", "'1969-12-31'", "'1000-01-01'", "'9999-12-31'"],
    "time": ["'00:00:00'", "'23:59:59'", "'838:59:59'", "'-838:59:59'"],
    "time(3)": ["'01:02:03.456'", "'-01:00:00.5'"],
    "time(6)": ["'23:59:59.999999'"],
    "datetime": ["'2024-01-02 03:04:05'", "'1000-01-01'", "'9999-12-31 23:59:59'"],
    "datetime(3)": ["'2024-01-02 03:04:05.678'", "'1969-12-31 23:59:59.5'"],
    "datetime(6)": ["'2024-01-02 03:04:05.678901'", "'1969-12-31 23:59:59.5'"],
    "timestamp": ["'2024-01-02 03:04:05'", "'2038-01-18'"],
    "timestamp(3)": ["'2024-01-02 03:04:05.5'", "'2024-01-02'"],
    "timestamp(6)": ["'2024-01-02 03:04:05.000001'", "'2024-01-02 03:04:05.12'"],
    "year": ["2024", "1901", "2155"],
    "geometry": ["ST_GeomFromText('LINESTRING(0 0, 1 2)')", "ST_GeomFromText('POINT(1 2)', 3857)"],
    "point": ["ST_GeomFromText('POINT(1.5 -2)')", "ST_GeomFromText('POINT(48.1 11.5)', 4326)"],
    "polygon": ["ST_GeomFromText('POLYGON((0 0, 1 0, 1 1, 0 0))')"],
    "geometrycollection": ["ST_GeomFromText('GEOMETRYCOLLECTION(POINT(1 1))')"],
}
COLUMNS = {f"c{index}_{''.join(filter(str.isalnum, type_))[:16]}": type_ for index, type_ in enumerate(VALUES)}
ROWS = max(map(len, VALUES.values())) + 1
KEY = ["varchar(20)", "bigint unsigned", "decimal(12,2)", "decimal", "date", "datetime(6)", "timestamp", "year"]
KEY += ["binary(4)", "time", "boolean"]
TABLES = ("plain", "required", "keyed", "keyless")


def create_tables(mysql):
    key = {f"k{index}": type_ for index, type_ in enumerate(KEY)}
    key_columns = ", ".join(f"{name} {type_}" for name, type_ in key.items())
    mysql.script(f"""
        CREATE TABLE plain (id int PRIMARY KEY, {", ".join(f"{n} {t}" for n, t in COLUMNS.items())});
        CREATE TABLE required (id int PRIMARY KEY, {", ".join(f"{n} {t} NOT NULL" for n, t in COLUMNS.items())});
        CREATE TABLE keyed (id int, {key_columns}, note text, PRIMARY KEY ({", ".join(key)}, id));
        CREATE TABLE keyless (id int, note text);
        CREATE TABLE zz_end (id int PRIMARY KEY);
        ALTER TABLE plain ADD note text;
        ALTER TABLE required ADD note text;
    """)


def write_rows(mysql, first):
    statements = [f"INSERT INTO keyless VALUES ({first}, 'a'), ({first}, 'a')"]
    for table, types in (("plain", VALUES), ("required", VALUES), ("keyed", KEY)):
        for row in range(ROWS):
            choices = [VALUES[type_] for type_ in types]
            values = ["NULL" if table == "plain" and row >= len(each) else each[row % len(each)] for each in choices]
            statements.append(f"INSERT INTO {table} VALUES ({first + row}, {', '.join(values)}, NULL)")
    mysql.script(";".join(statements))


@pytest.fixture
def registry():
    with RegistrySimulator() as simulator:
        yield simulator


@pytest.fixture
def sent(kafka, mysql, registry):
    """Given a format and a table, what each of the two sent there."""
    create_tables(mysql)
    write_rows(mysql, 0)
    mysql.sql("INSERT INTO zz_end VALUES (1)")
    with Debezium(mysql, registry=registry.url, settings={"skipped.operations": "none"}) as debezium:
        debezium.wait_for(f"shop.{mysql.name}.zz_end", 1)
        task = comparison.task_in_every_format(kafka, mysql, registry)
        tailrace.run(task, until_caught_up=True)
        write_rows(mysql, 100)
        for table in TABLES:
            mysql.script(f"""
                UPDATE {table} SET note = 'changed' WHERE id < 100;
                UPDATE {table} SET id = id + 100 WHERE id IN (100, 101);
                DELETE FROM {table} WHERE id IN (0, 102, 103);
            """)
        mysql.script("TRUNCATE keyless; INSERT INTO zz_end VALUES (2)")
        tailrace.run(task, until_caught_up=True)
        debezium.wait_for(f"shop.{mysql.name}.zz_end", 2)
        yield partial(comparison.messages_of_both, kafka, debezium, mysql.name)


def respelled(decode, message):
    """Evens out the differences of spelling that the manual lists."""
    envelope = decode(message)
    for row in filter(None, (envelope["before"], envelope["after"])):
        for name, value in row.items():
            type_ = "" if value is None else COLUMNS.get(name, "")
            if type_ == "json":
                row[name] = [json.loads(value)]
            elif type_ == "float(7,3)":
                row[name] = round(value, 3)
            elif type_.startswith("timestamp(") and envelope["op"] == "r":
                row[name] = datetime.fromisoformat(value)
    return envelope


def test_keys_partitions_and_values_equal_debeziums(sent, mysql, registry, subtests):
    """Keys are compared byte for byte. Our Avro schemas follow Debezium's under the same subjects."""
    read = AvroDeserializer(SchemaRegistryClient({"url": registry.url}))
    for table in TABLES:
        context = SerializationContext(f"shop.{mysql.name}.{table}", MessageField.VALUE)
        with subtests.test(f"JSON of {table}"):
            comparison.assert_same(*sent("json", table), partial(respelled, json.loads))
        with subtests.test(f"Avro of {table}"):
            comparison.assert_same(*sent("avro", table), partial(respelled, partial(read, ctx=context)))
    with subtests.test("keys with their schemas"):
        comparison.assert_same_keys_with_schemas(*sent("json_schemas", "keyed"))
    with subtests.test("the schema of each type"):
        comparison.assert_same_column_schemas(*sent("json_schemas", "plain"))
