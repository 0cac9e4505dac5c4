"""Decoding fixed-width EBCDIC records on one core, beside a plain Python loop that does the same."""

import io
import json
import random
import time
from decimal import Decimal

import pyarrow as pa

from tailrace.formats.mainframe.copybook.tree import parse_copybook
from tailrace.formats.mainframe.layout import Layout
from tailrace.formats.mainframe.nested import as_json
from tailrace.formats.mainframe.options import RecordOptions
from tailrace.formats.mainframe.records import RecordReader

COPYBOOK = """
01 ACCOUNT.
   05 ID       PIC S9(9) COMP.
   05 NAME     PIC X(30).
   05 STREET   PIC X(40).
   05 CITY     PIC X(20).
   05 CURRENCY PIC X(3).
   05 OPENED   PIC 9(8).
   05 BRANCH   PIC 9(4).
   05 BALANCE  PIC S9(13)V99 COMP-3.
   05 RATE     PIC S9(1)V9(4) COMP-3.
"""
LENGTH = 120
SAMPLE = 10_000


def record(chance, id_):
    name = chance.choice(["Ana Muñoz", "John Smith", "Li Wei"])
    text = f"{name:30}{f'{chance.randrange(999)} Long Street':40}{'Madrid':20}EUR2024{id_ % 10_000:04}{id_ % 999:04}"
    packed = f"{chance.randrange(10**9):015}{chance.choice('CD')}{chance.randrange(10**5):05}C"
    return id_.to_bytes(4) + text.encode("cp037") + bytes.fromhex(packed)


def unpack(data, scale):
    digits = data.hex()
    return Decimal(int(digits[:-1]) * (-1 if digits[-1] == "d" else 1)).scaleb(-scale)


def by_row(data):
    for at in range(0, len(data), LENGTH):
        text = data[at + 4 : at + 109].decode("cp037")
        texts = text[:30].rstrip(), text[30:70].rstrip(), text[70:90].rstrip(), text[90:93]
        amounts = unpack(data[at + 109 : at + 117], 2), unpack(data[at + 117 : at + 120], 4)
        yield int.from_bytes(data[at : at + 4]), *texts, int(text[93:101]), int(text[101:]), *amounts


def run(bench):
    chance = random.Random(1)
    sample = b"".join(record(chance, id_) for id_ in range(SAMPLE))
    data = sample * max(bench.rows // SAMPLE, 1)
    layout = Layout(parse_copybook(COPYBOOK), RecordOptions())

    def columns():
        return (piece.records for piece in RecordReader(layout).read(io.BytesIO(data)))

    lines = as_json(layout.record, next(columns())[:SAMPLE]).to_pylist()
    assert [tuple(json.loads(line, parse_float=Decimal).values()) for line in lines] == list(by_row(sample))
    contenders = {
        "To Arrow columns": lambda: sum(map(len, columns())),
        "To JSON Lines": lambda: sum(len(as_json(layout.record, records, "\n")) for records in columns()),
        "Python, row by row, unchecked": lambda: sum(1 for _ in by_row(data)),
    }
    bench.callback(pa.set_cpu_count, pa.cpu_count())
    pa.set_cpu_count(1)
    for label, work in contenders.items():
        began = time.perf_counter()
        assert work() == len(data) // LENGTH
        seconds = time.perf_counter() - began
        bench.record(label, seconds=seconds, megabytes_per_second=len(data) / 1e6 / seconds)
