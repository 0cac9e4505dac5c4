"""The server is the oracle: a value sent in binary is stored as its text would have been, or is not sent so."""

import random
import struct
import uuid
from datetime import date, datetime, timedelta

import pyarrow as pa
import pytest

from tailrace.drivers.postgres.arrays import run
from tailrace.drivers.postgres.binary import BINARY_ROWS, encode_rows
from tailrace.drivers.postgres.connection import Server
from tailrace.drivers.postgres.copy import copy_in, copy_in_packed, packing_of
from tailrace.model.batch import Rows
from tailrace.model.errors import BadRow

WORDS = ["", "a", "über 長", '"a",\r\n\\.\n', "\\N", " x "]


def decimal(chance):
    whole, fraction = (str(chance.randrange(10 ** chance.randint(0, digits))) for digits in (9, 6))
    return chance.choice(["", "-"]) + whole + chance.choice(["", f".{fraction}", f".00{fraction}", ".0"])


def moment(chance):
    days, micros = chance.randrange(3_000_000), chance.choice([0, 500_000, chance.randrange(10**11)])
    return (datetime(1, 1, 3) + timedelta(days, microseconds=micros)).isoformat(" ")


def whole(bits):
    low, high = -(2 ** (bits - 1)), 2 ** (bits - 1) - 1
    return lambda chance: str(chance.choice([low, high, 0, chance.randint(low, high)]))


ORDINARY = {
    "smallint": whole(16),
    "integer": whole(32),
    "bigint": whole(64),
    "real": lambda chance: f"{chance.uniform(-9, 9):.12f}e{chance.randint(-30, 30)}",
    "double precision": lambda c: c.choice(
        ["0", "-0", repr(struct.unpack(">d", b"\x3f" + c.randbytes(7))[0]), "5e-324"]
    ),
    "numeric": decimal,
    "numeric(14,2)": decimal,
    "boolean": lambda chance: chance.choice("tf"),
    "date": lambda chance: date.fromordinal(chance.randint(1, 3_652_059)).isoformat(),
    "timestamp without time zone": moment,
    "timestamp(2) with time zone": lambda chance: moment(chance) + chance.choice(["+00", "-03:30"]),
    "uuid": lambda chance: str(uuid.UUID(int=chance.getrandbits(128))),
    "bytea": lambda chance: "\\x" + chance.randbytes(chance.randint(0, 5)).hex(),
    "jsonb": lambda chance: chance.choice(['{"b": 1, "a": [1.50]}', "null", '"é"']),
    "json": lambda chance: chance.choice(['{"b":1,  "b":2}', "0"]),
    **dict.fromkeys(["text", "character varying(20)", "character(12)"], lambda chance: chance.choice(WORDS)),
}
ODD = {
    "integer": ["0xFFFFFFFF", "2147483648", "", " 1", "+1", "1.0", "-", "1e3"],
    "real": ["1e39", "1e-46", "NaN", "-Infinity", "", "0.00000", "1e-40", "1f"],
    "double precision": ["1e400", "1e-400", "nan(1)", "+1", ".5", "5."],
    "numeric": ["NaN", "1e5", "-0.00", ".5", "5.", "", ".", "-", "9" * 18, "9" * 19, "9" * 60, "0." + "0" * 17 + "1"],
    "numeric(40,16)": [str(-(2**63)), str(2**63 - 1), "-.5", "+1.5", "007.10", "1 .5", "99." + "9" * 16],
    "boolean": ["true", "T", "", "x", "1"],
    "date": ["0000-01-01", "0044-03-15 BC", "infinity", "2030-02-30", "12030-01-01", ""],
    "timestamp without time zone": ["2030-01-01 10", "2030-01-01 24:00:00", "2030-01-01 10:00:00+02", "infinity"],
    "timestamp with time zone": ["2030-01-01 10:00:00", "2030-01-01 10:00:00.1234565+00", "0000-06-01 00:00:00+00"],
    "uuid": ["g" * 8 + "-0000" * 3 + "-" + "0" * 12, "0" * 36, "-" * 36, "A" * 32],
    "bytea": ["\\x0", "\\xzz", "\\xAf", "\\x0g", "\\x:0", "\\x@0", "\\x", "ab", "\\000", ""],
}


@pytest.fixture
def server(target):
    server = Server(target.url, "target")
    with server.connect() as server.connection:
        yield server


def plain(declared):
    return "".join(declared.replace(")", "(").split("(")[::2])


def stored(server, declared, write):
    """As text, or None if the server refuses."""
    connection = server.connection
    try:
        with server.errors(), connection.transaction(force_rollback=True):
            connection.execute(f"CREATE TABLE t (v {declared})")
            write(connection)
            return connection.execute("SELECT CAST(t AS text) FROM t ORDER BY ctid").fetchall()
    except BadRow:
        return None


def parsed(server, declared, values):
    def write(connection):
        with connection.cursor().copy("COPY t FROM STDIN") as copy:
            for value in values:
                copy.write_row([value])

    return stored(server, declared, write)


def test_ordinary_values_go_in_binary_and_are_stored_as_their_text_is(server):
    for declared, make in ORDINARY.items():
        chance = random.Random(declared)
        for nulls in (0, 0.3, 1):
            values = [None if chance.random() < nulls else make(chance) for _ in range(BINARY_ROWS + 3)]
            column, expected = pa.array(values, pa.string())[3:], parsed(server, declared, values[3:])
            data, type_ = encode_rows([column], [plain(declared)]), plain(declared)
            insert = f"INSERT INTO t SELECT CAST(unnest($1) AS {declared})"
            assert expected
            assert stored(server, declared, lambda on: copy_in_packed(on, "t", ["v"], [data])) == expected  # noqa: B023
            assert stored(server, declared, lambda on: run(on, insert, [column], [type_])) == expected  # noqa: B023


def test_columns_that_are_encoded_together_keep_their_own_values(server):
    chance = random.Random(0)
    kinds = [(declared, nulls) for declared in ORDINARY for nulls in (0, 0, 0.3, 0.3, 1)]
    chance.shuffle(kinds)
    rows = [
        [None if chance.random() < nulls else ORDINARY[declared](chance) for declared, nulls in kinds]
        for _ in range(40)
    ]
    names = ["v", *(f"v{index}" for index in range(1, len(kinds)))]
    declarations = ", ".join(f"{name} {declared}" for name, (declared, _) in zip(names, kinds, strict=True))
    columns = [values[3:] for values in Rows.from_tuples(names, rows).cells.values()]
    data = encode_rows(columns, [plain(declared) for declared, _ in kinds])

    def write_text(connection):
        with connection.cursor().copy("COPY t FROM STDIN") as copy:
            for row in rows[3:]:
                copy.write_row(row)

    expected = stored(server, declarations.removeprefix("v "), write_text)
    assert expected
    assert (
        stored(server, declarations.removeprefix("v "), lambda on: copy_in_packed(on, "t", names, [data])) == expected
    )


def test_an_odd_value_in_one_parameter_spoils_none_of_the_others(server):
    numbers = [str(number) for number in range(BINARY_ROWS)]
    for last in ("1.5", "NaN"):
        columns = [numbers, [*numbers[1:], last], numbers[::-1], [None, *numbers[1:]], []]
        selected = ", ".join(f"CAST(CAST(${index + 1} AS numeric[]) AS text[])" for index in range(len(columns)))
        arrays = [pa.array(values, pa.string()) for values in columns]
        found = run(server.connection, f"SELECT {selected}", arrays, ["numeric"] * len(columns)).fetchone()
        assert list(found) == columns


def test_a_null_that_takes_up_bytes_sends_none():
    _, offsets, letters = pa.array(["kept", "hidden"]).buffers()
    values = pa.Array.from_buffers(pa.string(), 2, [pa.py_buffer(b"\x01"), offsets, letters])
    assert bytes(encode_rows([values], ["text"])) == bytes(encode_rows([pa.array(["kept", None])], ["text"]))


@pytest.mark.parametrize("values", [["1.2.3", "4"], ["1.2.3", "4", "5"], ["1", "2.3.4"], [".-5"], ["-."], [".", "1"]])
def test_misplaced_points_are_left_to_the_server(values):
    with pytest.raises(ValueError):
        encode_rows([pa.array(values)], ["numeric"])


@pytest.mark.parametrize("declared", ODD)
def test_odd_values_are_stored_or_refused_as_their_text_is(server, declared):
    for value in ODD[declared]:
        rows = Rows.from_tuples(["v"], [[value]] * BINARY_ROWS)
        found = stored(server, declared, lambda connection: copy_in(connection, "t", rows))  # noqa: B023
        assert found == parsed(server, declared, [value] * BINARY_ROWS), value


def test_a_batch_turns_to_text_where_it_must_and_loses_no_row(server):
    values = [*map(str, range(20_000)), "NaN", *map(str, range(10_000))]
    rows = Rows.from_tuples(["v"], [[value] for value in values])
    assert stored(server, "numeric", lambda connection: copy_in(connection, "t", rows)) == [(f"({v})",) for v in values]


def test_only_types_that_every_server_reads_alike_pass_through():
    assert packing_of(["numeric(12,2)", "timestamp(3) with time zone[]", "character varying(5)"])
    assert not any(packing_of(["integer", odd]) for odd in ("interval", "regclass", "public.mood", "money", ""))
