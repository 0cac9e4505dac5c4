"""Rows that are encoded many columns at once have the bytes that a cell at a time would give them."""

import random
import struct

import pyarrow as pa
import pytest

from tailrace.drivers.mysql.types import describe
from tailrace.model.errors import BadRow
from tailrace.targets.mysql.bulk import Encoder
from tailrace.targets.relational.catalog import StoredColumn


def with_length(data):
    return (bytes([len(data)]) if len(data) < 251 else struct.pack("<BQ", 0xFE, len(data))) + data


def length(chance):
    return chance.choice([0, 1, 125, 250, 251, 252, chance.randrange(600)])


# For each type, how to make a value, and how the protocol has it.
TYPES = {
    "bigint": (lambda c: str(c.randrange(-(2**63), 2**63)), lambda text: struct.pack("<q", int(text))),
    "bit(64)": (lambda c: str(c.getrandbits(64)), lambda text: struct.pack("<Q", int(text))),
    "double": (lambda c: repr(c.uniform(-9, 9)), lambda text: struct.pack("<d", float(text))),
    "text": (lambda c: c.choice("aé\0") * length(c), lambda text: with_length(text.encode())),
    "blob": (lambda c: "\\x" + c.randbytes(length(c)).hex(), lambda text: with_length(bytes.fromhex(text[2:]))),
    "timestamp": (lambda c: f"2020-01-01 00:00:0{c.randrange(10)}+00", lambda text: with_length(text[:-3].encode())),
}


def columns_of(types):
    return [StoredColumn(f"c{place}", type_, describe("mariadb", type_)) for place, type_ in enumerate(types)]


@pytest.mark.parametrize("seed", range(20))
def test_random_rows(seed):
    chance = random.Random(seed)
    types = chance.choices(list(TYPES), k=chance.randint(1, 20))
    nulls = [chance.choice([0, 0.3, 1]) for _ in types]
    rows = [
        [
            None if chance.random() < share else TYPES[type_][0](chance)
            for type_, share in zip(types, nulls, strict=True)
        ]
        for _ in range(chance.randint(4, 30))
    ]
    slices = [pa.array(cells, pa.string())[3:] for cells in zip(*rows, strict=True)]
    expected = [
        b"".join(
            b"\1" if text is None else b"\0" + TYPES[type_][1](text) for type_, text in zip(types, row, strict=True)
        )
        for row in rows[3:]
    ]
    assert Encoder(columns_of(types)).encode(slices).to_pylist() == expected


def test_a_bad_number_is_blamed_on_its_own_column():
    with pytest.raises(BadRow, match="column c1: bigint cannot hold"):
        Encoder(columns_of(["bigint"] * 3)).encode([pa.array([text]) for text in ("1", "x", "3")])
