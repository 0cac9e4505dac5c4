"""Tuples that are written a cell at a time come back the same when they are read a column at a time."""

import random
import struct

import numpy as np
import pytest

from tailrace.model.errors import TailraceError
from tailrace.sources.postgres import tuples
from tailrace.sources.postgres.tuples import Buffer, read_tuples

UNCHANGED = object()
CELLS = ["", "t", "n", "u", "über 長", "t" * 116, "x" * 300]


def spelled(row):
    parts = [b"N", struct.pack(">h", len(row))]
    for cell in row:
        if cell is None:
            parts.append(b"n")
        elif cell is UNCHANGED:
            parts.append(b"u")
        else:
            parts.append(struct.pack(">ci", b"t", len(cell.encode())) + cell.encode())
    return b"".join(parts)


def read(rows, names, wanted, present):
    messages = [spelled(row) if is_present else b"" for row, is_present in zip(rows, present, strict=True)]
    bounds = np.cumsum([0, *map(len, messages)])
    found, ends = read_tuples(Buffer(bytearray(b"".join(messages))), names, wanted, bounds[:-1], np.array(present))
    assert ends.tolist() == bounds[1:].tolist()
    return found


def test_random_tuples_come_back_across_blocks(monkeypatch):
    monkeypatch.setattr(tuples, "_BLOCK_MESSAGES", 7)
    for seed in range(150):
        chance = random.Random(seed)
        names = [f"c{index}" for index in range(chance.randint(0, 6))]
        wanted = chance.choice([names, chance.sample(names, len(names) // 2)])
        cells = CELLS + chance.choice([[], [None], [None, UNCHANGED] * 4])
        rows = [chance.choices(cells, k=len(names)) for _ in range(chance.randint(1, 30))]
        share = chance.choice([0, 0.1, 0.8, 1])
        present = [chance.random() < share for _ in rows]

        found = read(rows, names, wanted, present)

        assert len(found) == len(rows)
        assert set(found.cells) == set(wanted)
        for name in wanted:
            column = [row[names.index(name)] if is_there else None for row, is_there in zip(rows, present, strict=True)]
            found.cells[name].validate(full=True)
            assert found.cells[name].to_pylist() == [None if cell is UNCHANGED else cell for cell in column], seed
            assert found.lacks([name]).tolist() == [cell is UNCHANGED for cell in column], seed


def test_a_column_does_not_hold_the_bytes_of_the_others():
    found = read([["1", "x" * 100_000]], ["id", "body"], ["id", "body"], [True])
    assert found.select(["id"]).nbytes < 100


def test_a_cell_of_an_unknown_form_is_refused():
    buffer = Buffer(bytearray(b"N\0\x02nb"))
    with pytest.raises(TailraceError, match="column second in an unknown form"):
        read_tuples(buffer, ["first", "second"], ["first", "second"], np.array([0]), np.array([True]))
