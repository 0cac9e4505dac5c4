"""Keys and envelopes without a broker, read back by other people's JSON and Avro libraries."""

import base64
import io
import json
import random
from decimal import Context, Decimal

import fastavro
import pytest

from tailrace.conformance.target_suite.rig import Change, batch_of, insert, update
from tailrace.drivers.mysql.types import describe
from tailrace.model.batch import Op
from tailrace.model.destination import Destination
from tailrace.model.errors import TableError
from tailrace.model.schema import BIGINT, BOOL, TEXT, TIMESTAMPTZ, Column, Kind, TableName, Type
from tailrace.targets.kafka import KafkaOptions
from tailrace.targets.kafka.avro_encoding import avro_schema
from tailrace.targets.kafka.envelope import Envelopes, Stamp
from tests.harness.outside_data import OUTSIDE_DATA, needs_outside_data

SAMPLES = OUTSIDE_DATA / "events/debezium"
JSON, AVRO = KafkaOptions(), KafkaOptions(format="avro", schema_registry="http://unused")
EXACT = Context(prec=10_000)


def envelopes(types, options=JSON):
    columns = (Column("id", BIGINT, False), *(Column(name, type_) for name, type_ in types.items()))
    return Envelopes(Destination(TableName("s", "t"), columns, ("id",)), "topic", options)


def encode(types, changes, options=JSON):
    """Each message's envelope as a library reads it, and the faults."""
    made = envelopes(types, options)
    messages = made.messages(batch_of(changes, made.table.names), Stamp("task", "x:y", 1, 1), (b"", b""), (b"", b""))
    if options is not AVRO:
        return [value and json.loads(value) for value in messages.values.to_pylist()], messages.faults
    schema = fastavro.parse_schema(json.loads(avro_schema(made.value_schema)))
    return [fastavro.schemaless_reader(io.BytesIO(v), schema) for v in messages.values.to_pylist()], messages.faults


def octets(value):
    return base64.b64decode(value, validate=True) if isinstance(value, str) else value


def number(value, scale=0):
    if isinstance(value, dict):
        return number(value["value"], value["scale"])
    if isinstance(value, Decimal):
        return value
    unscaled = int.from_bytes(octets(value), signed=True)
    assert len(octets(value)) == (unscaled if unscaled >= 0 else ~unscaled).bit_length() // 8 + 1
    return Decimal(unscaled).scaleb(-scale, EXACT)


def integer(chance, bits):
    return chance.choice([1, -1]) * (1 << chance.randrange(bits)) + chance.choice([-1, 0, 1, chance.randrange(99)])


KINDS = {
    # The type, a random value, its canonical text, and how a consumer decodes it.
    "int": (BIGINT, lambda c: integer(c, 63), str, int),
    "bool": (BOOL, lambda c: c.random() < 0.5, lambda v: "ft"[v], bool),
    "float": (Type(Kind.FLOAT, 64), lambda c: c.uniform(-1, 1) * 10.0 ** c.randint(-30, 30), repr, float),
    "text": (TEXT, lambda c: "".join(c.choices('a"\\/\0\n\x1f\x7fé長🙂', k=c.choice([0, 1, 3, 70]))), str, str),
    "bytes": (Type(Kind.BINARY), lambda c: c.randbytes(c.randrange(8)), lambda v: rf"\x{v.hex()}", octets),
    "fixed": (
        Type(Kind.DECIMAL, 60, 3),
        lambda c: Decimal(integer(c, 170)).scaleb(-3, EXACT),
        "{:f}".format,
        lambda v: number(v, 3),
    ),
    "free": (
        Type(Kind.DECIMAL),
        lambda c: Decimal(integer(c, 170)).scaleb(-c.randrange(60), EXACT),
        "{:f}".format,
        number,
    ),
    "list": (
        Type(Kind.ARRAY, element=BIGINT),
        lambda c: c.choices([None, -1, 300], k=c.choice([0, 1, 70])),
        lambda v: "{" + ",".join("NULL" if item is None else str(item) for item in v) + "}",
        list,
    ),
}


@pytest.mark.parametrize("options", [JSON, AVRO], ids=["json", "avro"])
@pytest.mark.parametrize("count", [1, 400])
def test_random_values_come_back_exactly(options, count):
    chance = random.Random(count)
    rows = [{n: kind[1](chance) if chance.random() < 0.85 else None for n, kind in KINDS.items()} for _ in range(count)]
    changes = [insert(id="1", **{n: None if v is None else KINDS[n][2](v) for n, v in row.items()}) for row in rows]
    values, faults = encode({name: kind[0] for name, kind in KINDS.items()}, changes, options)
    read = [{n: None if (v := value["after"][n]) is None else KINDS[n][3](v) for n in KINDS} for value in values]
    assert (read, faults) == (rows, [])


@pytest.mark.parametrize("options", [JSON, AVRO], ids=["json", "avro"])
def test_values_that_debeziums_types_cannot_hold_are_faults(options):
    unfit = [
        (Type(Kind.DECIMAL), "NaN"),
        (Type(Kind.DECIMAL, 10, 2), "1.505"),
        (Type(Kind.INT, 16), "32768"),
        (BIGINT, "1.5"),
        (Type(Kind.DATE), "infinity"),
        (Type(Kind.TIME, 3), "00:00:00.0001"),
        (Type(Kind.TIMESTAMP, 3), "2020-01-01 00:00:00.0001"),
        (TIMESTAMPTZ, "soon"),
        (Type(Kind.INTERVAL), "178000000 years"),
        (Type(Kind.ARRAY, element=BIGINT), "{{1},{2}}"),
        (Type(Kind.ARRAY, element=Type(Kind.DECIMAL)), "{1,NaN}"),
    ]
    types, row = ({f"c{index}": pair[side] for index, pair in enumerate(unfit)} for side in (0, 1))
    mended = {"id": "1", **dict.fromkeys(row)}
    changes = [insert(id="1", **row), Change(Op.UPDATE, {"id": "1", **row}, mended)]
    _, faults = encode(types, changes, options)
    assert {fault.column: fault.changes.tolist() for fault in faults} == {name: [0] for name in row}


def test_values_beyond_the_comparison_with_debezium():
    cases = [
        (Type(Kind.DATE), "0044-03-15 BC", -735160),
        (Type(Kind.TIME, 7), "00:00:01.0000001", 1_000_000_100),
        (Type(Kind.TIMESTAMP, 9), "1970-01-01 00:00:00.000000001", 1),
        (TIMESTAMPTZ, "0001-01-01 00:00:00+00 BC", "0000-01-01T00:00:00.000000Z"),
        (Type(Kind.DECIMAL, 3, -2), "12300", base64.b64encode((12300).to_bytes(2)).decode()),
    ]
    types, row, expected = ({f"c{index}": case[side] for index, case in enumerate(cases)} for side in range(3))
    assert encode(types, [insert(id="1", **row)])[0][0]["after"] == {"id": 1, **expected}
    huge = "9" * 5000
    assert number(encode({"v": Type(Kind.DECIMAL)}, [insert(id="1", v=huge)])[0][0]["after"]["v"]) == Decimal(huge)
    (value,), _ = encode({"v": Type(Kind.DECIMAL)}, [insert(id="1", v="NaN")], KafkaOptions(decimals="string"))
    assert value["after"]["v"] == "NaN"


def test_a_value_that_the_log_left_out_is_a_placeholder_or_a_fault_and_never_null():
    (value,), (fault,) = encode({"body": TEXT, "amount": Type(Kind.DECIMAL)}, [update("1")])
    assert (value["after"]["body"], fault.column) == ("__debezium_unavailable_value", "amount")


def test_a_key_that_the_log_left_out_is_unchanged():
    (value,), faults = encode({"body": TEXT}, [Change(Op.UPDATE, {"id": "1"}, {"body": "new"})])
    assert (value["op"], value["after"], faults) == ("u", {"id": 1, "body": "new"}, [])


def test_columns_that_avro_would_merge_are_refused():
    with pytest.raises(TableError, match="a b and a-b"):
        avro_schema(envelopes({"a b": TEXT, "a-b": TEXT}, AVRO).value_schema)


@needs_outside_data
def test_published_messages_from_mysql_are_reproduced():
    published = [json.loads(line) for line in (SAMPLES / "mysql-products.jsonl").read_text().splitlines()]
    ops = {"c": Op.INSERT, "u": Op.UPDATE, "d": Op.DELETE}

    def image(row):
        return row and {name: None if value is None else str(value) for name, value in row.items()}

    changes = [Change(ops[message["op"]], image(message["before"]), image(message["after"])) for message in published]
    ours, _ = encode({"name": TEXT, "description": TEXT, "weight": Type(Kind.FLOAT, 64)}, changes)
    assert [[message[part] for part in ("op", "before", "after")] for message in ours] == [
        [message[part] for part in ("op", "before", "after")] for message in published
    ]


@pytest.mark.parametrize("options", [JSON, AVRO], ids=["json", "avro"])
def test_mysqls_own_types_take_debeziums_forms(options):
    wkb = "0101000000000000000000f83f00000000000000c0"
    cases = {
        "bigint unsigned": (str(2**63 - 1), 2**63 - 1),
        "bit(1)": ("1", True),
        "bit(10)": ("1", b"\1\0"),
        "bit(64)": (str(2**64 - 1), b"\xff" * 8),
        "time(3)": ("-838:00:00.5", -3_016_800_500_000),
        "year": ("2155", 2155),
        "geometry": (rf"\x00000000{wkb}", {"wkb": bytes.fromhex(wkb), "srid": None}),
        "point": (rf"\xe6100000{wkb}", {"x": 1.5, "y": -2.0, "wkb": bytes.fromhex(wkb), "srid": 4326}),
    }
    types = {f"c{index}": describe("mysql", declared) for index, declared in enumerate(cases)}
    texts = dict(zip(types, (text for text, _ in cases.values()), strict=True))
    expected = {"id": 1} | dict(zip(types, (value for _, value in cases.values()), strict=True))
    if options is JSON:
        expected = json.loads(json.dumps(expected, default=lambda value: base64.b64encode(value).decode()))
    nulls = dict.fromkeys(types)
    changes = [insert(id="0", **nulls), insert(id="1", **texts), insert(id="2", **nulls | {"c0": str(2**63)})]
    values, faults = encode(types, changes, options)
    assert [value["after"] for value in values[:2]] == [{"id": 0, **nulls}, expected]
    assert [(fault.column, fault.changes.tolist()) for fault in faults] == [("c0", [2])]
    assert "decimal(20,0)" in faults[0].reason


def test_a_mend_sends_rows_as_an_incremental_snapshot_does():
    made = envelopes({"n": BIGINT})
    batch = batch_of([Change(Op.UPDATE, {"id": "1"}, {"id": "1", "n": "2"})], made.table.names)
    messages = made.messages(batch, Stamp("task", "x:y", 1, 1, mending=True), (b"", b""), (b"", b""))
    (value,) = map(json.loads, messages.values.to_pylist())
    assert (value["op"], value["source"]["snapshot"]) == ("r", "incremental")
    assert (value["before"], value["after"]) == (None, {"id": 1, "n": 2})
