"""Random values of every type: the stream and a load must both give the server's own answer."""

import json
import random
import struct
from collections import Counter

import pytest

from tailrace.conformance.source_suite.follower import load, replay, table_named
from tailrace.sources.mysql import images, values

CHARSETS = {
    "utf8mb4": "aé€表🙂\0'\\\n ",
    "utf8mb3": "aé€表 ",
    "latin1": "aé€œ\x81 ",
    "ascii": "az? ",
    "cp1251": "aёж ",
    "koi8r": "aёж ",
    "swe7": "aÅö ",
    "sjis": "a表ソｱ\\ ",
    "cp932": "a表①ｱ ",
    "ujis": "a表ｱ丂 ",
    "gbk": "a表丂 ",
    "big5": "a表功 ",
    "euckr": "a한글 ",
    "ucs2": "a表\u2000 ",
    "utf16": "a表🙂\u2020 ",
    "utf16le": "a表🙂\u2000 ",
    "utf32": "a表🙂 ",
}


def text(chance, letters, longest):
    value = "".join(chance.choices(letters, k=chance.choice([0, 1, longest, chance.randint(0, longest)])))
    return f"_utf8mb4 X'{value.encode().hex()}'"


def blob(chance, longest):
    return f"X'{bytes(chance.choices([0, 0, 32, 92, 251, 255], k=chance.randint(0, longest))).hex()}'"


def between(chance, low, high):
    return chance.choice([low, high, 0, max(low, -1), chance.randint(low, high), chance.randint(low, high)])


def decimal(chance, precision, scale):
    digits = "".join(chance.choices(chance.choice(["0123456789", "0001", "9"]), k=chance.randint(1, precision)))
    digits = digits.zfill(precision)
    return f"{chance.choice('+-')}0{digits[: precision - scale]}.{digits[precision - scale :]}"


def real(chance, code):
    while True:
        (value,) = struct.unpack(code, chance.randbytes(struct.calcsize(code)))
        value = chance.choice([value, round(chance.uniform(-9, 9), 2) * 10.0 ** chance.randint(-18, 18), 0.0, 1e15])
        if abs(value) < (3e38 if code == "f" else 1.7e308):
            return value


def fraction(chance):
    return chance.choice(["", ".5", ".000001", f".{chance.randrange(10**6):06d}"])


def clock(chance, hours):
    return (
        f"{chance.choice([0, chance.randrange(hours)])}:{chance.randrange(60)}:{chance.randrange(60)}{fraction(chance)}"
    )


def date(chance):
    return f"{between(chance, 0, 9998):04d}-{between(chance, 0, 12):02d}-{between(chance, 0, 31):02d}"


def document(chance, depth=0):
    """As SQL, so that it can hold what JSON text cannot."""
    if depth < 3 and chance.random() < 0.7 - depth / 5:
        members = [document(chance, depth + 1) for _ in range(chance.randrange(5))]
        if chance.random() < 0.5:
            return f"JSON_ARRAY({', '.join(members)})"
        return f"JSON_OBJECT({', '.join(text(chance, 'kéy', 3) + ', ' + member for member in members)})"
    bits = chance.choice([15, 16, 31, 32, 63])
    scalars = [
        chance.choice(["NULL", "TRUE", "FALSE", "18446744073709551615", "CAST(7 AS UNSIGNED)"]),
        str(between(chance, -(2**bits), 2**bits - 1)),
        f"{real(chance, 'd'):.17e}",
        f"CAST({decimal(chance, 30, 12)} AS decimal(30, 12))",
        text(chance, 'a"\\/\b\f\n\r\t\x01\x7f🙂', 200),
        f"REPEAT('w', {chance.choice([0, 1, 1, 1, 1, 70_000])})",
        f"CAST('2030-01-02 {clock(chance, 24)}' AS {chance.choice(['date', 'datetime(6)'])})",
        f"CAST('{chance.choice(['', '-'])}{clock(chance, 838)}' AS time(6))",
        blob(chance, 130),
    ]
    return chance.choice(scalars) if depth else f"JSON_EXTRACT(JSON_ARRAY({chance.choice(scalars)}), '$[0]')"


def inet6(chance):
    return "'" + ":".join(chance.choices(["0", "0", "0", "ffff", "1a"], k=8)) + "'"


def generators(engine, version):
    found = {}
    for name, bits in {"tinyint": 8, "smallint": 16, "mediumint": 24, "int": 32, "bigint": 64}.items():
        found[name] = lambda c, half=2 ** (bits - 1): between(c, -half, half - 1)
        found[f"{name} unsigned"] = lambda c, bits=bits: between(c, 0, 2**bits - 1)
    for bits in (1, 8, 13, 64):
        found[f"bit({bits})"] = lambda c, bits=bits: between(c, 0, 2**bits - 1)
    for size in ((1, 0), (1, 1), (9, 0), (9, 9), (10, 2), (18, 9), (23, 7), (30, 30), (65, 0), (65, 30)):
        found[f"decimal{size}"] = lambda c, size=size: decimal(c, *size)
    for digits in range(7):
        found[f"time({digits})"] = lambda c: f"'{c.choice(['', '-'])}{clock(c, 838)}'"
        found[f"datetime({digits})"] = lambda c: f"'{date(c)} {clock(c, 23)}'"
        found[f"timestamp({digits}) NULL"] = lambda c: f"from_unixtime({between(c, 0, 2**31 - 2)}{fraction(c)})"
    for charset, letters in (CHARSETS | ({"gb18030": "a表🙂ß "} if engine == "mysql" else {})).items():
        for kind, longest in (("char(70)", 70), ("varchar(70)", 70), ("text", 130)):
            found[f"{kind} CHARACTER SET {charset}"] = lambda c, sizes=(letters, longest): text(c, *sizes)
        found[f"enum('x', '{letters[:2]}') CHARACTER SET {charset}"] = lambda c: c.randrange(3)
    for kind in ("binary(255)", "varbinary(300)", "tinyblob", "blob", "mediumblob", "longblob"):
        found[kind] = lambda c: blob(c, 255)
    found |= {
        "binary(5)": lambda c: blob(c, 5),
        "float": lambda c: f"{real(c, 'f'):.17e}",
        "double": lambda c: f"{real(c, 'd'):.17e}",
        "year": lambda c: c.choice([0, 1901, 2155]),
        "date": lambda c: f"'{date(c)}'",
        "geometry": lambda c: f"point({c.random()}, 2)",
        f"enum{tuple(f'e{n}' for n in range(300))}": lambda c: between(c, 0, 300),
        f"set{tuple(f's{n}' for n in range(64))}": lambda c: between(c, 0, 2**64 - 1),
        "set('a', 'b')": lambda c: c.randrange(4),
    }
    if engine == "mysql":
        found |= {"json": document, "json COMMENT 'again'": document}
        found |= {"vector(2)": lambda c: f"string_to_vector('{json.dumps([c.random(), 1])}')"} if version >= 9 else {}
    else:
        found |= {
            "uuid": lambda c: f"'{c.randbytes(6).hex()}{c.choice('14')}{c.randbytes(2).hex()[1:]}8{'0' * 15}'",
            "inet4": lambda c: f"'{c.randrange(256)}.0.{c.randrange(2)}.0'",
            "inet6": inet6,
            "text COMPRESSED": lambda c: text(c, "aé", 400),
            "varbinary(255) COMPRESSED": lambda c: blob(c, 255),
        }
    return found


@pytest.mark.parametrize("seed", [1, *(pytest.param(seed, marks=pytest.mark.soak) for seed in range(2, 12))])
def test_stream_and_load_give_what_the_server_says(database, follow, open_source, seed):
    chance = random.Random(seed)
    types = list(generators(database.server.engine, int(database.value("SELECT version()").split(".")[0])).items())
    chance.shuffle(types)
    tables = {f"t{number}": types[number::8] for number in range(8)}
    assert_read_as_the_server_says(database, follow, open_source, chance, tables)


def test_columns_that_are_spelled_together_keep_their_own_values(database, follow, open_source, monkeypatch):
    monkeypatch.setattr(images, "_ENOUGH_VALUES", 400)
    monkeypatch.setattr(values, "_MANY", 4)
    known = generators(database.server.engine, 8)
    kinds = ["int", "int unsigned", "decimal(9, 0)", "decimal(9, 9)", "double", "date", "time(3)", "timestamp(5) NULL"]
    columns = [(kind, known[kind]) for kind in kinds] * 4
    # These lie so close together that each number of their range is spelled once.
    columns += [
        ("tinyint", lambda c: c.randint(-3, 3)),
        ("bigint", lambda c: -(2**63) + c.randrange(5)),
        ("bigint unsigned", lambda c: 2**64 - 1 - c.randrange(5)),
        ("mediumint", lambda _: "NULL"),
        ("enum('a', 'b')", lambda c: c.randrange(3)),
        ("enum('c', 'd')", lambda c: c.randrange(3)),
    ]
    chance = random.Random(1)
    chance.shuffle(columns)
    assert_read_as_the_server_says(database, follow, open_source, chance, {"wide": columns})


def assert_read_as_the_server_says(database, follow, open_source, chance, tables):
    script = ["SET sql_mode = 'ALLOW_INVALID_DATES'"]
    for name, columns in tables.items():
        definitions = "".join(f", c{index} {type_}" for index, (type_, _) in enumerate(columns))
        database.sql(f"CREATE TABLE {name} (id int PRIMARY KEY{definitions})")

        def row(id_, columns=columns):
            return f"({id_}, {', '.join('NULL' if chance.random() < 0.1 else str(v(chance)) for _, v in columns)})"

        # Many events of a few rows are read side by side, and a few of many rows one after another.
        script += [
            f"INSERT INTO {name} VALUES {', '.join(row(3 * n + i) for i in range(1 + n % 3))}" for n in range(55)
        ]
        script += [f"UPDATE {name} SET id = id + 1000 WHERE id % 4 = 0", f"DELETE FROM {name} WHERE id % 7 = 0"]
    follower, source = follow(), open_source(database.url)
    database.script(";".join(script))
    changes, snapshot = follower.catch_up(), source.snapshot()
    signatures = {batch.table: batch.signature for chunk in follower.chunks for batch in chunk.batches}
    with database.reading() as reader:
        for name, columns in tables.items():
            table = table_named(source, name)
            expected = sorted(reader.rows(table.name, table.layout))
            assert signatures[table.id] == table.signature, columns
            for found in (load(snapshot, table), replay(table, Counter(), changes)):
                for ours, theirs in zip(sorted(found.elements()), expected, strict=True):
                    types = ["id", *(type_ for type_, _ in columns)]
                    assert not [cell for cell in zip(types, ours, theirs, strict=True) if cell[1] != cell[2]]
    snapshot.close()
