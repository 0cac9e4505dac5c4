"""Parsing Oracle's SQL_REDO on one core: inserts, updates and deletes of a ten-column table, beside sqlglot."""

import time

import sqlglot

from tailrace.drivers.oracle import logical_type
from tailrace.model.schema import Column, Table, TableName
from tailrace.sources.oracle.batches import batches
from tailrace.sources.oracle.changes import Decoder, Wanted
from tailrace.sources.oracle.redo import parse
from tailrace.sources.oracle.transactions import Code, Mined
from tests.simulators.sources.oracle import statement

COLUMNS = {"ID": "NUMBER", "CUSTOMER": "NUMBER", "QTY": "NUMBER", "AMOUNT": "NUMBER", "PLACED": "DATE"}
COLUMNS |= {"CHANGED": "TIMESTAMP", "STATUS": "VARCHAR2", "CITY": "VARCHAR2", "NOTE": "VARCHAR2", "COUPON": "VARCHAR2"}
PIECE = 5000


def mined(number):
    moment = f"2030-01-02 03:{number // 60 % 60:02}:{number % 60:02}"
    row = (
        number,
        number % 997,
        3,
        f"{number % 500}.25",
        moment,
        f"{moment}.123456",
        "open",
        "Leeds",
        f"it's no. {number}",
        None,
    )
    code = (Code.INSERT, Code.UPDATE, Code.UPDATE, Code.DELETE)[number % 4]
    old = None if code is Code.INSERT else row
    new = None if code is Code.DELETE else (*row[:6], "paid", *row[7:])
    return Mined("orders", code, "", statement("ORDERS", COLUMNS, old, new))


def run(bench):
    rows = [mined(number) for number in range(bench.scaled(200_000, at_least=PIECE))]
    types = {name: logical_type(kind, 80, 12, 2 if name == "AMOUNT" else 0) for name, kind in COLUMNS.items()}
    table = Table("orders", TableName("SHOP", "ORDERS"), tuple(map(Column, types, types.values())), ("ID",))
    wanted = {table.id: Wanted(table, table.layout)}

    def to_batch(piece):
        (batch,) = batches(wanted, Decoder(None, wanted, 1, 1).changes(piece, {}))
        assert len(batch) == len(piece) and batch.ops.max() <= 3

    contenders = {
        "Tailrace, parsing": (rows, lambda piece: [parse(row.sql) for row in piece]),
        "Tailrace, parsing into batches": (rows, to_batch),
        "sqlglot, parsing": (rows[:PIECE], lambda piece: [sqlglot.parse_one(row.sql, "oracle") for row in piece]),
    }
    for label, (some, work) in contenders.items():
        began = time.process_time()
        for at in range(0, len(some), PIECE):
            work(some[at : at + PIECE])
        seconds = time.process_time() - began
        size = sum(len(row.sql) for row in some)
        bench.record(label, statements_per_second=round(len(some) / seconds), MB_per_second=size / 1e6 / seconds)
