"""Rows out of and into PostgreSQL by COPY."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence

import psycopg
import pyarrow as pa
from psycopg.pq import ExecStatus
from psycopg.pq.abc import PGconn, PGresult
from pyarrow import csv

from tailrace.drivers.postgres.arrays import run
from tailrace.drivers.postgres.binary import BINARY_ROWS, ENCODERS, encode_rows
from tailrace.drivers.postgres.connection import Connection, await_result, quote, wait_readable
from tailrace.model.batch import Packed, Rows
from tailrace.model.source import CHUNK_BYTES

ROW_HEADER = 6
"""In binary, a row starts with the number of its values and the length of the first."""

_HEADER = b"PGCOPY\n\xff\r\n\0" + bytes(8)
_TRAILER = b"\xff\xff"
_CSV_LEAD = b"-\n"
"""A first line to skip, or Arrow would take a value's leading U+FEFF for a byte order mark."""
_SLICE_ROWS = 8192
_SLICE_BYTES = 8 << 20
"""The server reads one slice while we prepare the next."""
_POURING_BYTES = 64 << 10
_PAUSE_SECONDS = 0.002
"""The server writes 8 kB at a time. Once an output pours, waking for each write would cost as much as its rows do."""
_READS_AT_ONCE = 8
_PORTABLE = {*ENCODERS, "time without time zone", "time with time zone", "inet", "cidr", "macaddr"}
"""Types whose binary form is the same on every server and in every version."""


def raise_if_failed(result: PGresult) -> None:
    if result.status == ExecStatus.FATAL_ERROR:
        if result.error_field(psycopg.pq.DiagnosticField.SQLSTATE):
            raise psycopg.errors.error_from_result(result)
        raise psycopg.OperationalError(result.get_error_message())


def end_copy(pgconn: PGconn) -> None:
    while (result := pgconn.get_result()) and result.status != ExecStatus.COPY_IN:
        raise_if_failed(result)


def _checked_result(pgconn: PGconn) -> PGresult | None:
    if result := await_result(pgconn):
        raise_if_failed(result)
    return result


def start_copy(connection: Connection, command: str) -> PGconn:
    """After an error, the connection is good only for closing."""
    pgconn = connection.pgconn
    pgconn.send_query(command.encode())
    _checked_result(pgconn)
    return pgconn


def read_waiting(pgconn: PGconn) -> None:
    """libpq reads only what fits its buffer of 16 kB, which it enlarges when it is asked again before that is taken."""
    for _ in range(_READS_AT_ONCE):
        pgconn.consume_input()
        if not wait_readable(pgconn, 0):
            return


def _gather(connection: Connection, query: str, form: str, lead: bytes) -> Iterator[tuple[bytearray, list[int]]]:
    pgconn = start_copy(connection, f"COPY ({query}) TO STDOUT (FORMAT {form})")
    return _pieces(pgconn, lead, end_copy)


def _pieces(pgconn: PGconn, lead: bytes, end: Callable[[PGconn], object]) -> Iterator[tuple[bytearray, list[int]]]:
    """Pieces of the output that each start with `lead`, and where the server's messages end in them."""
    take = pgconn.get_copy_data
    buffer = bytearray(lead)
    ends: list[int] = []
    size = 0
    while size >= 0:
        size, message = take(1)
        while size > 0:
            buffer += message
            ends.append(filled := len(buffer))
            if filled >= CHUNK_BYTES:
                break
            size, message = take(1)
        if size < 0:
            end(pgconn)
        if len(buffer) >= CHUNK_BYTES or (size < 0 and ends):
            yield buffer, ends
            buffer = bytearray(lead)
            ends = []
        if size == 0:
            if len(buffer) > _POURING_BYTES and not wait_readable(pgconn, 0):
                time.sleep(_PAUSE_SECONDS)
            wait_readable(pgconn, 1)
            read_waiting(pgconn)


def copy_out(connection: Connection, query: str, names: Sequence[str]) -> Iterator[Rows]:
    for buffer, _ in _gather(connection, query, "csv", _CSV_LEAD):
        yield _from_csv(buffer, names)


def copy_out_each(connection: Connection, queries: Sequence[tuple[str, Sequence[str]]]) -> Iterator[Iterator[Rows]]:
    """Is `copy_out` for each query and its names, all in one round trip. Each must be read to its end in turn."""
    pgconn = connection.pgconn
    pgconn.send_query(";\n".join(f"COPY ({query}) TO STDOUT (FORMAT csv)" for query, _ in queries).encode())
    for _, names in queries:
        _checked_result(pgconn)
        yield _csv_pieces(pgconn, names)
    _checked_result(pgconn)


def _csv_pieces(pgconn: PGconn, names: Sequence[str]) -> Iterator[Rows]:
    for buffer, _ in _pieces(pgconn, _CSV_LEAD, _checked_result):
        yield _from_csv(buffer, names)


def _from_csv(buffer: bytearray, names: Sequence[str]) -> Rows:
    table = csv.read_csv(
        pa.py_buffer(buffer),
        csv.ReadOptions(column_names=list(names), skip_rows=1, use_threads=False, block_size=len(buffer) + 1),
        csv.ParseOptions(newlines_in_values=True, ignore_empty_lines=False),
        csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()),
            null_values=[""],
            strings_can_be_null=True,
            quoted_strings_can_be_null=False,
            check_utf8=False,
        ),
    )
    return Rows.from_arrow(table)


def packing_of(types: Iterable[str]) -> str:
    """Of columns whose types are spelled as by format_type. Empty unless another server could read them."""
    names = list(types)
    plain = ("".join(name.replace(")", "(").split("(")[::2]).removesuffix("[]") for name in names)
    return f"PostgreSQL's binary COPY of {', '.join(names)}" if names and _PORTABLE.issuperset(plain) else ""


def copy_out_binary(connection: Connection, query: str) -> Iterator[tuple[memoryview, list[int]]]:
    """Pieces with where each of their rows ends. The header comes with the first row, and the trailer alone."""
    pieces = _gather(connection, query, "binary", b"")
    buffer, ends = next(pieces)
    data = memoryview(buffer)[len(_HEADER) :]
    row_ends = [end - len(_HEADER) for end in ends]
    for buffer, ends in pieces:
        yield data, row_ends
        data = memoryview(buffer)
        row_ends = ends
    yield data[: -len(_TRAILER)], row_ends[:-1]


def copy_out_packed(connection: Connection, query: str) -> Iterator[Packed]:
    return (Packed(len(ends), data) for data, ends in copy_out_binary(connection, query))


def copy_in_packed(connection: Connection, table: str, names: Sequence[str], pieces: Iterable[memoryview]) -> None:
    with connection.cursor().copy(f"COPY {table} ({_listed(names)}) FROM STDIN (FORMAT binary)") as copy:
        copy.write(_HEADER)
        for piece in pieces:
            copy.write(piece)
        copy.write(_TRAILER)


def copy_in(connection: Connection, table: str, rows: Rows) -> None:
    """Inside a transaction. Rows go in binary up to the first that cannot, and from there as text."""
    names = list(rows.cells)
    slices = rows.to_arrow(names).to_batches(min(len(rows) * _SLICE_BYTES // (rows.nbytes + 1) + 1, _SLICE_ROWS))
    if (len(rows) >= BINARY_ROWS or rows.nbytes >= _SLICE_BYTES // 8) and (
        types := _binary_types(connection, table, names)
    ):
        copy_in_packed(connection, table, names, _take_encodable(slices, types))
    if slices:
        with connection.cursor().copy(f"COPY {table} ({_listed(names)}) FROM STDIN (FORMAT csv)") as copy:
            for piece in slices:
                sink = pa.BufferOutputStream()
                csv.write_csv(piece, sink, csv.WriteOptions(include_header=False, batch_size=_SLICE_ROWS))
                copy.write(memoryview(sink.getvalue()).cast("B"))


def _take_encodable(slices: list[pa.RecordBatch], types: Sequence[str]) -> Iterator[memoryview]:
    while slices:
        try:
            data = encode_rows(slices[0].columns, types)
        except ValueError:
            return
        del slices[0]
        yield data


def _binary_types(connection: Connection, table: str, names: Sequence[str]) -> list[str] | None:
    """Binary values are not checked against their column's type, so it is read under a lock that outlasts the COPY."""
    columns = run(connection, f"SELECT {_listed(names)} FROM {table} LIMIT 0").description or ()
    query = """SELECT CASE typtype WHEN 'e' THEN 'text' ELSE format_type(oid, NULL) END
               FROM unnest(%s::oid[]) WITH ORDINALITY wanted (oid, place) JOIN pg_type USING (oid) ORDER BY place"""
    types = [name for (name,) in connection.execute(query, [[column.type_code for column in columns]])]
    return types if ENCODERS.keys() >= set(types) else None


def _listed(names: Iterable[str]) -> str:
    return ", ".join(map(quote, names))
