"""Runs statements whose parameters are whole columns, sent as arrays, and reads results as columns."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import psycopg
import pyarrow as pa
from psycopg.pq.abc import PGresult

from tailrace.drivers.postgres.binary import encode_elements
from tailrace.drivers.postgres.connection import Connection
from tailrace.model.batch import Rows


def run(
    connection: Connection, statement: str, arrays: Sequence[pa.Array] = (), types: Sequence[str] = ()
) -> psycopg.RawCursor[tuple[Any, ...]]:
    """Runs a statement in which $1, $2 and so on are these columns as arrays, and % means nothing.

    Each is a text[], or an array of its entry in `types` where that is quicker. So the statement has to cast them.
    """
    parameters = array_parameters(arrays, types or ["text"] * len(arrays))
    return psycopg.RawCursor(connection).execute(statement, parameters or None)


def select_text(connection: Connection, query: str, arrays: Sequence[pa.Array], names: Sequence[str]) -> Rows:
    """A query's result as the server spells it, which a cast to text does not always give."""
    result = run(connection, query, arrays).pgresult
    assert result
    return texts(result, names)


def texts(result: PGresult, names: Sequence[str]) -> Rows:
    rows = range(result.ntuples)
    cells = {}
    for index, name in enumerate(names):
        cells[name] = pa.array([result.get_value(row, index) for row in rows], pa.string())
    return Rows(len(rows), cells)


@dataclass(frozen=True)
class ArrayParameter:
    oid: int
    data: bytes


def array_parameters(arrays: Sequence[pa.Array], types: Sequence[str]) -> list[ArrayParameter]:
    """Each is a text[], or an array of its entry in `types` where that is quicker."""
    parameters = []
    for values, (type_, elements) in zip(arrays, encode_elements(arrays, types), strict=True):
        known = psycopg.postgres.types[type_]
        header = struct.pack(">5i", 1, 1, known.oid, len(values), 1)
        parameters.append(ArrayParameter(known.array_oid, header + elements))
    return parameters


class _ArrayDumper(psycopg.adapt.Dumper):
    format = psycopg.pq.Format.BINARY

    def get_key(self, obj: ArrayParameter, format: psycopg.adapt.PyFormat) -> Any:
        return ArrayParameter, obj.oid

    def upgrade(self, obj: ArrayParameter, format: psycopg.adapt.PyFormat) -> "_ArrayDumper":
        dumper = _ArrayDumper(ArrayParameter)
        dumper.oid = obj.oid
        return dumper

    def dump(self, obj: ArrayParameter) -> bytes:
        return obj.data


psycopg.adapters.register_dumper(ArrayParameter, _ArrayDumper)
