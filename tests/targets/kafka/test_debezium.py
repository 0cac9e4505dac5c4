"""Real Debezium and Tailrace read the same changes, and their messages are compared in every format."""

import json
from contextlib import ExitStack
from functools import partial

import pytest
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer
from confluent_kafka.serialization import MessageField, SerializationContext

import tailrace
from tests.servers.kafka_debezium import Debezium
from tests.targets.kafka.comparison import (
    assert_same,
    assert_same_column_schemas,
    assert_same_keys_with_schemas,
    messages_of_both,
    task_in_every_format,
)

pytestmark = [pytest.mark.soak, pytest.mark.timeout(900)]

VALUES = {
    "boolean": ["true", "false"],
    "smallint": ["-32768", "0", "63", "64"],
    "integer": ["2147483647", "-1", "-65"],
    "bigint": ["-9223372036854775808", "9223372036854775807", "1"],
    "oid": ["4294967295"],
    "real": ["1.5", "3.14", "-1e20", "NaN", "Infinity", "7"],
    "float8": ["0.30000000000000004", "1e-300", "-Infinity", "12345678901234", "0"],
    "numeric(12,2)": ["1234.5", "-0.01", "0", "1.27", "1.28", "-1.28", "-1.29", "-9999999999.99"],
    "numeric(5)": ["99999", "-256"],
    "numeric(50,10)": ["1234567890123456789012345678901234567890.0123456789", "-1", "-9e39"],
    "numeric": ["1.500", "100", "0.000", "-0.000000000000000000000000000000000000000000001", "1e60"],
    "money": ["1234.56", "-0.05"],
    "text": ["", 'a"b\\c/', "line\nfeed\ttab\r\b\f", "\x01\x1f\x7f", "über 長 🙂", "\u2028"],
    "varchar(10)": ["abc"],
    "char(5)": ["ab"],
    "bytea": [r"\x", r"\x00", r"\xfffe", r"\xfbff00", r"\x0102030405"],
    "date": ["2024-02-29", "1969-12-31", "0001-01-01", "9999-12-31"],
    "time": ["00:00:00", "23:59:59.999999", "12:00:00.5", "24:00:00"],
    "time(3)": ["01:02:03.456"],
    "time(0)": ["01:02:03"],
    "timetz": ["13:51:30+02", "00:30:00.25+05:30", "23:00:00.000001-08"],
    "timestamp": ["2024-01-02 03:04:05.678901", "1969-12-31 23:59:59.5", "9999-12-31", "infinity", "-infinity"],
    "timestamp(3)": ["2024-01-02 03:04:05.678", "1960-01-01 00:00:00.001", "infinity"],
    "timestamptz": ["2024-01-02 03:04:05.5+02", "2024-01-01", "infinity", "-infinity", "12345-01-01", "0044-03-15 BC"],
    "timestamptz(3)": ["2024-01-02 03:04:05.5+00"],
    "timestamptz(0)": ["2024-01-02 03:04:05+00"],
    "interval": ["1 year 2 mons 3 days 04:05:06.789", "-1 day +2 hours", "-00:00:01.5", "0", "100 hours"],
    "uuid": ["123e4567-e89b-12d3-a456-426614174000"],
    "json": ['{"a":  [1, "é"]}', "null"],
    "jsonb": ['{"b":1,"a":"x\\ny"}'],
    "xml": ['<a b="c">d</a>'],
    "mood": ["sad", "so so"],
    "inet": ["192.0.2.1", "2001:db8::/32"],
    "cidr": ["192.0.2.0/24"],
    "macaddr": ["08:00:2b:01:02:03"],
    "int4range": ["[1,5)"],
    "bit(1)": ["1", "0"],
    "bit(10)": ["1000000011", "0000000001", "0000000000"],
    "varbit": ["101"],
    "integer[]": ["{1,NULL,-3}", "{}"],
    "bigint[]": ["{9223372036854775807}"],
    "float8[]": ["{1.5,2}"],
    "boolean[]": ["{t,f}"],
    "text[]": ['{a,"b,c","",NULL,"NULL","q\\"\\\\"}'],
    "numeric(6,2)[]": ["{1.5,-2}"],
    "numeric[]": ["{1.5,-2}"],
    "date[]": ["{2024-01-01}"],
    "timestamp[]": ['{"2024-01-01 01:02:03.5"}'],
    "timestamptz[]": ['{"2024-01-01 01:02:03.123456+00"}'],
    "uuid[]": ["{123e4567-e89b-12d3-a456-426614174000}"],
}
COLUMNS = {f"c{index}_{''.join(filter(str.isalnum, type_))}": type_ for index, type_ in enumerate(VALUES)}
ROWS = max(map(len, VALUES.values())) + 1
KEY = ["text", "bigint", "numeric(12,2)", "numeric", "date", "timestamp", "timestamptz", "uuid", "bytea", "boolean"]
TABLES = ("plain", "whole", "required", "keyed", "keyless", "toasted")


def fill(source, table, first, columns=COLUMNS, nulls=True):
    for row in range(ROWS):
        values = [VALUES[type_] for type_ in columns.values()]
        values = [None if nulls and row >= len(each) else each[row % len(each)] for each in values]
        casts = ", ".join(f"%s::{type_}" for type_ in columns.values())
        source.sql(f"INSERT INTO {table} VALUES ({first + row}, {casts})", values)


def write_rows(source, first):
    for table in ("plain", "whole"):
        fill(source, table, first)
    fill(source, "required", first, nulls=False)
    fill(source, "keyed", first, dict(zip(KEY, KEY, strict=True)), nulls=False)
    source.sql(f"INSERT INTO keyless VALUES ({first}, 'a'), ({first}, 'a')")
    source.sql(f"INSERT INTO toasted SELECT {first}, 0, t, t::bytea FROM repeat('large', 1000) t")


def create_tables(source):
    columns = ", ".join(f"{name} {type_}" for name, type_ in COLUMNS.items())
    key = {f"k{index}": type_ for index, type_ in enumerate(KEY)}
    key_columns = ", ".join(f"{name} {type_}" for name, type_ in key.items())
    source.script(f"""
        CREATE TYPE mood AS ENUM ('sad', 'so so');
        CREATE TABLE plain (id int PRIMARY KEY, {columns});
        CREATE TABLE whole (id int PRIMARY KEY, {columns});
        CREATE TABLE required (id int PRIMARY KEY, {", ".join(f"{n} {t} NOT NULL" for n, t in COLUMNS.items())});
        CREATE TABLE keyed (id int, {key_columns}, note text, PRIMARY KEY ({", ".join(key)}, id));
        CREATE TABLE keyless (id int, word text);
        CREATE TABLE toasted (id int PRIMARY KEY, n int, body text, image bytea);
        CREATE TABLE zz_end (id int PRIMARY KEY);
        ALTER TABLE whole REPLICA IDENTITY FULL;
        ALTER TABLE keyless REPLICA IDENTITY FULL;
        ALTER TABLE toasted ALTER body SET STORAGE EXTERNAL, ALTER image SET STORAGE EXTERNAL;
    """)


@pytest.fixture
def sent(kafka, source, registry):
    """Given a format and a table, what each of the two sent there."""
    with ExitStack() as stack:
        create_tables(source)
        write_rows(source, 0)
        source.sql("INSERT INTO zz_end VALUES (1)")
        settings = {"skipped.operations": "none"}
        debezium = stack.enter_context(Debezium(source, registry=registry.url, settings=settings))
        debezium.wait_for("shop.public.zz_end", 1)
        task = task_in_every_format(kafka, source, registry)
        tailrace.run(task, until_caught_up=True)
        write_rows(source, 100)
        for table in TABLES[:-1]:
            source.script(f"""
                UPDATE {table} SET id = id WHERE id < 100;
                UPDATE {table} SET id = id + 100 WHERE id IN (100, 101);
                DELETE FROM {table} WHERE id IN (0, 102, 103);
            """)
        source.sql("UPDATE toasted SET n = 1; TRUNCATE keyless; INSERT INTO zz_end VALUES (2)")
        tailrace.run(task, until_caught_up=True)
        debezium.wait_for("shop.public.zz_end", 2)
        yield partial(messages_of_both, kafka, debezium, "public")


def test_keys_partitions_and_values_equal_debeziums(sent, registry, subtests):
    """Keys are compared byte for byte. Confluent's deserialiser reads the Avro of both."""
    read = AvroDeserializer(SchemaRegistryClient({"url": registry.url}))
    for table in TABLES:
        context = SerializationContext(f"shop.public.{table}", MessageField.VALUE)
        with subtests.test(f"JSON of {table}"):
            assert_same(*sent("json", table), json.loads)
        with subtests.test(f"Avro of {table}"):
            assert_same(*sent("avro", table), partial(read, ctx=context))
    with subtests.test("keys with their schemas"):
        assert_same_keys_with_schemas(*sent("json_schemas", "keyed"))
    with subtests.test("the schema of each type"):
        assert_same_column_schemas(*sent("json_schemas", "plain"))
