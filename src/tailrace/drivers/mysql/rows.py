"""A query's rows as canonical text, read a column at a time."""

from collections.abc import Iterator, Sequence
from contextlib import closing

import numpy as np
import pyarrow as pa
import pymysql
from pymysql.constants import COMMAND

from tailrace.drivers.mysql.buffer import Buffer, Offsets
from tailrace.drivers.mysql.connection import Connection, Server, error_code, quote
from tailrace.drivers.mysql.packets import Packets
from tailrace.drivers.mysql.text import Charsets, floats, hexadecimal, in_utc, without_trailing_zeros
from tailrace.drivers.mysql.types import character_set, family
from tailrace.model.batch import Rows
from tailrace.model.errors import TableError, TailraceError
from tailrace.model.schema import Column, Kind, Type
from tailrace.model.source import CHUNK_BYTES

_NULL = 0xFB
_INTERRUPTED = 1317
_LENGTH_BYTES = np.zeros(256, np.int64)
_LENGTH_BYTES[0xFC:0xFF] = 2, 3, 8


class RowReader:
    def __init__(self, server: Server) -> None:
        self._server = server
        self.charsets = Charsets(server)

    def select(self, connection: Connection, columns: Sequence[Column], rest: str) -> Iterator[Rows]:
        """Runs SELECT columns, then `rest`, which starts with FROM. The columns' types are those of `describe`.

        Left unfinished, the query is stopped, and the connection's transaction goes on.
        """
        query = selection(columns, rest)
        with self._server.errors():
            packets = Packets(connection, COMMAND.COM_QUERY, query.encode())
            heading = len(columns) + 2  # A count, the columns and an end mark.
            finished = False
            while not finished:
                packets.receive(None)
                finished = packets.finished and len(packets) > heading
                if finished or (packets.size >= CHUNK_BYTES // 2 and len(packets) > heading):
                    data, starts, _ = packets.take()
                    starts = starts[heading : len(starts) - finished]
                    heading = 0
                    try:
                        if len(starts):
                            yield self._rows(Buffer(data), starts, columns)
                    except BaseException:
                        if not finished:
                            self._abandon(connection, packets)
                        raise

    def from_bytes(self, rows: Sequence[Sequence[bytes | None]], columns: Sequence[Column]) -> Rows:
        """Takes a few rows of a `selection` that the driver has read without decoding them."""
        cells = {}
        for index, column in enumerate(columns):
            cells[column.name] = self._spell_column(pa.array([row[index] for row in rows], pa.binary()), column)
        return Rows(len(rows), cells)

    def _abandon(self, connection: Connection, packets: Packets) -> None:
        try:
            with closing(self._server.connect()) as other:
                other.run(f"KILL QUERY {connection.thread_id()}")  # type: ignore[no-untyped-call]
            while not packets.finished:
                packets.receive(None)
                packets.take()
        except (TailraceError, pymysql.Error) as error:
            if error_code(error) != _INTERRUPTED:
                connection.close()

    def _rows(self, buffer: Buffer, at: Offsets, columns: Sequence[Column]) -> Rows:
        cells = {}
        for column in columns:
            first = buffer.byte[at]
            length = first.astype(np.int64)
            start = at + 1
            valid = None
            if first.max() >= _NULL:
                valid = first != _NULL
                extra = _LENGTH_BYTES[first]
                long = buffer.little(start, 4) & ((1 << 8 * np.minimum(extra, 4)) - 1)
                length = np.where(first >= _NULL, long, length)
                start = start + extra
            at = start + length
            cells[column.name] = self._spell_column(buffer.spans(start, at, valid), column)
        return Rows(len(at), cells)

    def _spell_column(self, values: pa.Array, column: Column) -> pa.Array:
        try:
            return self._spell(values, column.type)
        except TableError as error:
            raise TableError(f"Column {column.name}: {error.message}", error.fix) from error

    def _spell(self, values: pa.Array, type_: Type) -> pa.Array:
        text = values.view(pa.string())
        match type_.kind:
            case Kind.BINARY:
                return hexadecimal(values)
            case Kind.TEXT | Kind.JSON:
                return self.charsets.decode(values, stored_charset(type_) or "utf8mb4")
            case Kind.FLOAT:
                return floats(text.cast(pa.float64()).cast(pa.float32() if type_.precision == 32 else pa.float64()))
            case Kind.TIMESTAMP | Kind.TIMESTAMPTZ:
                text = without_trailing_zeros(text) if type_.precision else text
                return in_utc(text) if type_.kind is Kind.TIMESTAMPTZ else text
            case Kind.INTERVAL if str(type_).startswith("time("):
                return without_trailing_zeros(text)
        return text


def stored_charset(type_: Type) -> str | None:
    """Where values are read as they are stored, because the server would convert some to a question mark."""
    charset = character_set(type_) if family(type_) not in ("enum", "set") else None
    return None if charset is None or charset.startswith("utf8") or charset == "binary" else charset


def exact_number(value: str, type_: Type) -> str:
    """SQL for a number in a form whose text has all of its digits, and no padding."""
    if type_.kind is Kind.FLOAT:
        return f"{value} * 1e0"  # A FLOAT itself is printed with six digits only.
    if family(type_) in ("bit", "year") or "zerofill" in str(type_):
        return f"{value} + 0" if family(type_) == "decimal" else f"CAST({value} AS UNSIGNED)"
    return value


def selection(columns: Sequence[Column], rest: str) -> str:
    return f"SELECT {', '.join(map(_selected, columns))} {rest}"


def _selected(column: Column) -> str:
    name = quote(column.name)
    if column.type.kind in (Kind.INT, Kind.DECIMAL, Kind.FLOAT):
        return exact_number(name, column.type)
    return f"CAST({name} AS BINARY)" if stored_charset(column.type) else name
