"""Gathers a long reply into one buffer, on a connection that the driver has opened."""

import ssl
import struct
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pymysql
from numpy.typing import NDArray

from tailrace.drivers.mysql.connection import Connection
from tailrace.model.batch import Mask

Offsets = NDArray[np.int64]

_FULL = 0xFFFFFF  # A packet of this length goes on in the next.
_READ_BYTES = 1 << 18
_PADDING = bytes(64)  # Lets a read at a fixed distance from the last value stay inside the buffer.
_header = struct.Struct("<I").unpack_from


class Buffer:
    """Numbers at any byte offset, as arrays to gather from."""

    def __init__(self, data: bytearray) -> None:
        data += _PADDING
        self.data = data
        self.byte: NDArray[np.uint8] = np.frombuffer(data, np.uint8)
        self._little: Offsets = np.ndarray(len(data) - 7, "<i8", data, strides=(1,))
        self._big: NDArray[np.uint64] = np.ndarray(len(data) - 7, ">u8", data, strides=(1,))

    def little(self, at: Offsets, size: int) -> Offsets:
        """Unsigned, unless it has eight bytes."""
        if size == 1:
            return self.byte[at].astype(np.int64)
        return self._little[at] if size == 8 else self._little[at] & ((1 << 8 * size) - 1)

    def big(self, at: Offsets, size: int) -> Offsets:
        return (self._big[at] >> np.uint64(64 - 8 * size)).view(np.int64)

    def records(self, at: Offsets, fields: np.dtype[np.void]) -> NDArray[np.void]:
        return self._runs(fields.itemsize)[at].view(fields)

    def overwrite(self, at: Offsets, content: bytes) -> None:
        self._runs(len(content))[at] = np.void(content)

    def _runs(self, size: int) -> NDArray[np.void]:
        return np.ndarray(len(self.data) - size + 1, f"V{size}", self.data, strides=(1,))

    def spans(self, starts: Offsets, ends: Offsets, valid: Mask | None = None) -> pa.Array:
        """A copy of these ranges, which must be at least one and in rising order, as binary values."""
        picks = pa.array(np.arange(0, 2 * len(starts), 2), mask=None if valid is None else ~valid)
        values = self._with_gaps(starts, ends).take(picks)
        return values if values.type == pa.binary() else values.cast(pa.binary())

    def pieces(self, starts: Offsets, ends: Offsets) -> list[bytes]:
        """The same as Python's objects, which Arrow makes quicker than a loop of slices does."""
        pieces: list[bytes] = self._with_gaps(starts, ends).to_numpy(zero_copy_only=False)[::2].tolist()
        return pieces

    def _with_gaps(self, starts: Offsets, ends: Offsets) -> pa.Array:
        """Starts and ends, interleaved, make an array over the buffer in which every second entry is a value."""
        is_large = len(self.data) >= 1 << 30
        bounds = np.empty(2 * len(starts), np.int64 if is_large else np.int32)
        bounds[0::2] = starts
        bounds[1::2] = ends
        buffers = [None, pa.py_buffer(bounds), pa.py_buffer(self.data)]
        return pa.Array.from_buffers(pa.large_binary() if is_large else pa.binary(), len(bounds) - 1, buffers)


class Packets:
    """Sends a command and reads its reply. The connection is good again only once all of that has been read."""

    def __init__(self, connection: Connection, command: int, payload: bytes) -> None:
        connection.send(command, payload)
        self._socket = connection._sock
        self._data = bytearray()
        self._ends = [0]
        self.finished = False
        """The last packet is an end-of-file mark."""

    def __len__(self) -> int:
        return len(self._ends) - 1

    @property
    def size(self) -> int:
        """Of the whole packets."""
        return self._ends[-1]

    def receive(self, timeout: float | None) -> bool:
        """Whether any bytes came. Raises the server's error, if that is what came."""
        try:
            received = self._read_arrived(timeout)
        except TimeoutError:
            return False
        except OSError as error:
            raise pymysql.OperationalError(2013, f"the connection was lost ({error})") from error
        if not received:
            raise pymysql.OperationalError(2013, "the connection was lost")
        data, ends = self._data, self._ends
        data += received
        at, size, note = ends[-1], len(data), ends.append
        while at + 4 <= size:
            length = _header(data, at)[0] & _FULL
            if length == _FULL:
                length, size = self._join(at), len(data)
            at += 4 + length
            if at > size:
                break
            note(at)
        if len(ends) > 1:
            first, length = data[ends[-2] + 4], ends[-1] - ends[-2] - 4
            if first == 0xFF:
                pymysql.err.raise_mysql_exception(bytes(data[ends[-2] + 4 : ends[-1]]))
            self.finished = first == 0xFE and length < 9
        return True

    def _read_arrived(self, timeout: float | None) -> bytes:
        """Under TLS a read gives only one record, so a backlog of small transactions would look like a trickle."""
        self._socket.settimeout(timeout)
        pieces: list[bytes] = [self._socket.recv(_READ_BYTES)]
        if isinstance(self._socket, ssl.SSLSocket):
            size = len(pieces[0])
            self._socket.setblocking(False)
            # Either nothing more has come, or the next read meets the same failure once these bytes have been seen.
            with suppress(OSError):
                while pieces[-1] and size < _READ_BYTES:
                    pieces.append(self._socket.recv(_READ_BYTES))
                    size += len(pieces[-1])
            self._socket.settimeout(timeout)
        return b"".join(pieces)

    def _join(self, start: int) -> int:
        """Makes one packet of a series, and gives its length; or, until all have come, more than there is."""
        data, headers = self._data, [start]
        while headers[-1] + 4 <= len(data):
            length = _header(data, headers[-1])[0] & _FULL
            if length == _FULL:
                headers.append(headers[-1] + 4 + _FULL)
            elif headers[-1] + 4 + length > len(data):
                break
            else:
                for header in reversed(headers[1:]):
                    del data[header : header + 4]
                return int(_FULL * (len(headers) - 1) + length)
        return len(data)

    def take(self) -> tuple[bytearray, Offsets, Offsets]:
        """Hands over the whole packets: a buffer, and where each payload starts and ends."""
        data, bounds = self._data, np.array(self._ends, np.int64)
        self._data, self._ends = data[self._ends[-1] :], [0]
        del data[bounds[-1] :]
        return data, bounds[:-1] + 4, bounds[1:]
