"""PostgreSQL is the oracle: what it spells must survive DuckDB's types unchanged, or be reported as unfit."""

import random
import struct
from decimal import Decimal

import pyarrow as pa
import pytest

from tailrace.drivers.postgres.arrays import select_text
from tailrace.drivers.postgres.connection import Server
from tailrace.formats import typed
from tailrace.model.batch import Rows
from tailrace.model.schema import Column, Kind, Type

COUNT = 300
PIECES = [
    "a",
    "NULL",
    "null",
    " ",
    "\t",
    "\n",
    "\r",
    "\v",
    "\f",
    ",",
    "{",
    "}",
    '"',
    "\\",
    "'",
    "é",
    "🙂",
    "\u00a0",
    "[1]",
]


def digits(chance, most):
    return str(chance.randrange(10 ** chance.randint(0, most)))


def sign(chance):
    return chance.choice(["", "-"])


def clock(chance):
    return f"{chance.randrange(24)}:{chance.randrange(60)}:{chance.randrange(60)}.{digits(chance, 6)}"


def day(chance, time=""):
    year, era = chance.choice([(4700, " BC"), (3, " BC"), (120, ""), (2100, ""), (290000, "")])
    text = f"{chance.randint(1, year):04}-{chance.randint(1, 12):02}-{chance.randint(1, 28):02}{time}{era}"
    return chance.choice([text] * 20 + ["infinity", "-infinity"])


def zone(chance):
    return f"{chance.choice('+-')}{chance.randrange(15):02}:{chance.choice(['00', '30', '00:07', '19:32'])}"


def real(chance, form):
    bits = struct.unpack(form, chance.randbytes(struct.calcsize(form)))[0]
    plain = f"{sign(chance)}{digits(chance, 6)}e{chance.randint(-8, 16)}"
    return chance.choice([repr(bits), plain] * 10 + ["NaN", "Infinity", "-Infinity", "-0"])


def interval(chance):
    units = [f"{sign(chance)}{digits(chance, most)} {unit}" for unit, most in [("months", 3), ("days", 2)]]
    units.append(f"{sign(chance)}{digits(chance, 4)}:00:{chance.randrange(60)}.{digits(chance, 6)}")
    return " ".join(unit for unit in units if chance.random() < 0.7) or "0"


MAKERS = {
    ("bool", "BOOLEAN"): lambda chance: chance.choice("tf"),
    ("int2", "SMALLINT"): lambda chance: str(chance.randint(-(2**15), 2**15 - 1)),
    ("int8", "BIGINT"): lambda chance: str(chance.choice([-(2**63), 2**63 - 1, 0, chance.randrange(2**63)])),
    ("numeric(38,9)", "DECIMAL(38,9)"): lambda chance: f"{sign(chance)}{digits(chance, 29)}.{digits(chance, 9)}",
    ("numeric(4,4)", "DECIMAL(4,4)"): lambda chance: f"{sign(chance)}0.{digits(chance, 4)}",
    ("numeric(20,0)", "DECIMAL(20,0)"): lambda chance: f"{sign(chance)}{digits(chance, 20)}",
    ("float4", "FLOAT"): lambda chance: real(chance, "f"),
    ("float8", "DOUBLE"): lambda chance: real(chance, "d"),
    ("text", "VARCHAR"): lambda chance: "".join(chance.choices(PIECES, k=chance.randrange(4))),
    ("bytea", "BLOB"): lambda chance: "\\x" + chance.randbytes(chance.randrange(5)).hex(),
    ("date", "DATE"): day,
    ("time", "TIME"): lambda chance: chance.choice([clock(chance)] * 20 + ["24:00"]),
    ("timetz", "TIME WITH TIME ZONE"): lambda chance: clock(chance) + zone(chance),
    ("timestamp", "TIMESTAMP"): lambda chance: day(chance, f" {clock(chance)}"),
    ("timestamptz", "TIMESTAMP WITH TIME ZONE"): lambda chance: day(chance, f" {clock(chance)}{zone(chance)}"),
    ("interval", "INTERVAL"): interval,
    ("uuid", "UUID"): lambda chance: chance.randbytes(16).hex(),
    ("json", "JSON"): lambda chance: chance.choice(['{"a": 1,  "a": 1.00}', "null", '"\\u00e9"', "[1e400]", " 1 "]),
}


@pytest.fixture(scope="module")
def as_postgres_spells(shared_postgres):
    with shared_postgres("target", None).create_database() as database, Server(database.url, "oracle").connect() as on:
        query = "SELECT CAST(unnest($1::text[]) AS {})"
        yield lambda values, name: select_text(on, query.format(name), [pa.array(values, pa.string())], ["v"])


def array_of(chance, make):
    items = [None if chance.random() < 0.1 else make(chance) for _ in range(chance.randrange(4))]
    quoted = ("NULL" if item is None else '"' + item.replace("\\", "\\\\").replace('"', '\\"') + '"' for item in items)
    return "{" + ",".join(quoted) + "}"


@pytest.mark.parametrize("suffix", ["", "[]"], ids=["plain", "array"])
@pytest.mark.parametrize(("theirs", "ours"), MAKERS)
def test_values_survive(as_postgres_spells, theirs, ours, suffix):
    chance, make = random.Random(theirs), MAKERS[theirs, ours]
    values = [None] + [array_of(chance, make) if suffix else make(chance) for _ in range(COUNT)]
    rows, types = as_postgres_spells(values, theirs + suffix), {"v": ours + suffix}
    back = typed.respell(rows, types, null_if_unfit=["v"]).column("v").to_pylist()
    if theirs.startswith("float"):
        # Where to use an exponent, and which of two shortest spellings, is a matter of taste.
        back = as_postgres_spells(back, theirs + suffix).column("v").to_pylist()
    assert [pair for pair in zip(rows.column("v").to_pylist(), back, strict=True) if pair[0] != pair[1]] == []
    assert typed.unfit_cells(rows, types) == {}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("DECIMAL(10,2)", "1.005"),
        ("DECIMAL(10,2)", "1e-5"),
        ("DECIMAL(10,2)", "NaN"),
        ("DECIMAL(4,2)", "100"),
        ("INTEGER", "1.5"),
        ("INTEGER", "15e-1"),
        ("INTEGER", "0x10"),
        ("INTEGER", "1_000"),
        ("INTEGER", ""),
        ("SMALLINT", "40000"),
        ("DOUBLE", "1e400"),
        ("FLOAT", "1e39"),
        ("DATE", "0000-00-00"),
        ("DATE", "2030-01-01 12:00:00"),
        ("TIME", "12:00:00+02"),
        ("TIMESTAMP", "2030-01-01 00:00:00.0000001"),
        ("TIMESTAMP", "2030-01-01 00:00:00+02"),
        ("TIMESTAMP", "294276-12-31 23:59:59"),
        ("INTERVAL", "infinity"),
        ("BLOB", "plain"),
        ("JSON", "{"),
        ("INTEGER[]", "{{1},{2}}"),
        ("INTEGER[]", "[0:1]={1,2}"),
        ("DECIMAL(4,1)[]", "{1.25}"),
    ],
)
def test_a_value_that_would_change_is_unfit_and_stays_as_it_is(name, text):
    rows = Rows.from_tuples(["v"], [(text,), (None,)])
    assert typed.unfit_cells(rows, {"v": name})["v"].tolist() == [True, False]
    assert typed.respell(rows, {"v": name}).column("v").to_pylist() == [text, None]


def test_typed_arrow_round_trip_and_its_unfit_values():
    columns = [Column("Amount", Type(Kind.DECIMAL, 6, 2)), Column("amount", Type(Kind.DATE))]
    rows = Rows.from_tuples(["Amount", "amount"], [("1.50", "infinity"), ("NaN", "0044-03-15 BC")])
    result = typed.to_arrow(rows, columns)
    assert result.table["Amount"].to_pylist() == [Decimal("1.50"), None]
    assert {name: mask.tolist() for name, mask in result.unfit.items()} == {
        "Amount": [False, True],
        "amount": [True, False],
    }
    back = typed.from_arrow(result.table, columns)
    assert [back.row(i, ["Amount", "amount"]) for i in (0, 1)] == [
        {"Amount": "1.50", "amount": None},
        {"Amount": None, "amount": "0044-03-15 BC"},
    ]
