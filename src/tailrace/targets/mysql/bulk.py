"""Sends rows to MariaDB as the parameters of one prepared statement, which spares it parsing them.

Unlike LOAD DATA LOCAL, which is also slower, this is as strict as any INSERT and lets the server ask for no file.
"""

import binascii
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pymysql
from pymysql.constants import COMMAND, FIELD_TYPE

from tailrace.drivers.mysql.connection import Connection
from tailrace.drivers.mysql.text import bounds_of, contents
from tailrace.model.batch import Indices, as_mask
from tailrace.model.errors import BadRow
from tailrace.model.schema import Kind
from tailrace.targets.mysql.alike import AlikeColumns
from tailrace.targets.mysql.inserts import acceptable
from tailrace.targets.mysql.sending import Outcomes, exchange, pieces
from tailrace.targets.relational.catalog import StoredColumn

_BULK_EXECUTE = 0xFA
_WITH_TYPES = b"\x80\0"
_UNSIGNED = 0x80
# A cell's lead is 1 if it is NULL. Otherwise it is 0 and, unless the value is a number, the value's length.
_LONG = 251
"""From this length on, the length takes more than a byte."""
_LEADS = pa.array([*(bytes([0, length]) for length in range(_LONG)), b"\0", b"\1", b""], pa.binary())
_NUMBER = _LONG
_NULL = _LONG + 1
_NOTHING = _LONG + 2
_NUMBERS = {
    bytes([FIELD_TYPE.LONGLONG, 0]): pa.int64(),
    bytes([FIELD_TYPE.LONGLONG, _UNSIGNED]): pa.uint64(),
    bytes([FIELD_TYPE.DOUBLE, 0]): pa.float64(),
}
_FIELDS = {Kind.INT: FIELD_TYPE.LONGLONG, Kind.FLOAT: FIELD_TYPE.DOUBLE, Kind.BINARY: FIELD_TYPE.BLOB}


def insert(
    connection: Connection, head: str, columns: Sequence[StoredColumn], arrays: Sequence[pa.Array], limit: int
) -> Outcomes:
    """See `inserts.insert`."""
    with _prepared(connection, f"{head}({', '.join('?' * len(columns))})") as statement:
        prefix = b"".join([statement, _WITH_TYPES, *map(_parameter_type, columns)])
        requests = (prefix + piece for piece in pieces(arrays, Encoder(columns).encode, len(prefix), limit))
        yield from exchange(connection, _BULK_EXECUTE, requests)


@contextmanager
def _prepared(connection: Connection, text: str) -> Iterator[bytes]:
    """Gives the statement's id."""
    connection.send(COMMAND.COM_STMT_PREPARE, text.encode())
    receive: Callable[[], Any] = connection._read_packet
    statement = receive().get_all_data()[1:5]
    while not receive().is_eof_packet():  # A description of each parameter.
        pass
    try:
        yield statement
    finally:
        with suppress(pymysql.Error):
            connection.send(COMMAND.COM_STMT_CLOSE, statement)


def _parameter_type(column: StoredColumn) -> bytes:
    if column.declared.startswith("bit"):
        return bytes([FIELD_TYPE.LONGLONG, _UNSIGNED])
    return bytes([_FIELDS.get(column.type.kind, FIELD_TYPE.VAR_STRING), 0])


class Encoder:
    def __init__(self, columns: Sequence[StoredColumn]) -> None:
        self._alike = AlikeColumns(columns)
        self._is_number = [_parameter_type(column) in _NUMBERS for column in columns]

    def encode(self, arrays: Sequence[pa.Array]) -> pa.Array:
        """Returns the bytes of each row. All leads and values go in one stock, from which they are picked in order."""
        count = len(arrays[0])
        stock = [_LEADS]
        picks = np.empty((len(arrays), 2, count), np.int32)
        for places, values in self._alike.converted(arrays, _as_bytes):
            is_number = self._is_number[places[0]]
            leads = np.full(len(values), _NUMBER, np.int32) if is_number else _length_leads(values, stock)
            bodies = _add_to_stock(values, stock)
            if values.null_count:
                is_null = as_mask(values.is_null())
                leads[is_null] = _NULL
                bodies[is_null] = _NOTHING
            picks[places, 0] = leads.reshape(len(places), count)
            picks[places, 1] = bodies.reshape(len(places), count)
        by_row = picks.reshape(-1, count).T.ravel()
        parts = pa.concat_arrays(stock).take(by_row)
        rows = bounds_of(parts)[:: 2 * len(arrays)].copy()
        return pa.Array.from_buffers(pa.binary(), count, [None, pa.py_buffer(rows), parts.buffers()[2]])


def _as_bytes(values: pa.Array, column: StoredColumn) -> pa.Array:
    values = acceptable(values, column)
    if (type_ := _NUMBERS.get(_parameter_type(column))) is not None:
        try:
            numbers = values.cast(type_)
        except pa.ArrowInvalid as error:
            raise BadRow(f"column {column.name}: {column.declared} cannot hold the value") from error
        validity, data = numbers.buffers()
        return _binary(np.frombuffer(data, np.uint64, len(numbers)).astype("<u8", copy=False), validity)
    return _from_hex(values) if column.type.kind is Kind.BINARY else values.view(pa.binary())


def _add_to_stock(values: pa.Array, stock: list[pa.Array]) -> Indices:
    """Returns where each value is in the whole stock."""
    first = sum(map(len, stock))
    # No NULL is ever picked, and picking is quicker where there is none.
    stock.append(pa.Array.from_buffers(pa.binary(), len(values), [None, *values.buffers()[1:]]))
    return np.arange(first, first + len(values), dtype=np.int32)


def _length_leads(values: pa.Array, stock: list[pa.Array]) -> Indices:
    """Returns where each value's lead is in the stock, to which those of long values are added."""
    leads = np.diff(bounds_of(values))
    long = np.flatnonzero(leads >= _LONG)
    if len(long):
        records = np.zeros(len(long), [("lead", "u1"), ("form", "u1"), ("length", "<u8")])
        records["form"] = 0xFE
        records["length"] = leads[long]
        leads[long] = _add_to_stock(_binary(records), stock)
    return leads


def _binary(records: np.ndarray, validity: pa.Buffer | None = None) -> pa.Array:
    offsets = np.arange(0, records.nbytes + 1, records.itemsize, dtype=np.int32)
    buffers = [validity, pa.py_buffer(offsets), pa.py_buffer(records.view(np.uint8))]
    return pa.Array.from_buffers(pa.binary(), len(records), buffers)


def _from_hex(digits: pa.Array) -> pa.Array:
    """NULLs must be empty, as they are after a kernel has built the array."""
    validity = digits.buffers()[0]
    bounds = bounds_of(digits) // 2
    data = binascii.unhexlify(contents(digits).data)
    return pa.Array.from_buffers(pa.binary(), len(digits), [validity, pa.py_buffer(bounds), pa.py_buffer(data)])
