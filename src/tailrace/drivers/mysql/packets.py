"""Gathers a long reply into one buffer, on a connection that the driver has opened."""

import ssl
import struct
from contextlib import suppress

import numpy as np
import pymysql

from tailrace.drivers.mysql.buffer import Offsets
from tailrace.drivers.mysql.connection import Connection

_FULL = 0xFFFFFF  # A packet of this length goes on in the next.
_READ_BYTES = 1 << 18
_header = struct.Struct("<I").unpack_from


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
        data = self._data
        ends = self._ends
        data += received
        at = ends[-1]
        size = len(data)
        note = ends.append
        while at + 4 <= size:
            length = _header(data, at)[0] & _FULL
            if length == _FULL:
                length = self._join(at)
                size = len(data)
            at += 4 + length
            if at > size:
                break
            note(at)
        if len(ends) > 1:
            first = data[ends[-2] + 4]
            length = ends[-1] - ends[-2] - 4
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
        data = self._data
        headers = [start]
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
        data = self._data
        bounds = np.array(self._ends, np.int64)
        self._data = data[self._ends[-1] :]
        self._ends = [0]
        del data[bounds[-1] :]
        return data, bounds[:-1] + 4, bounds[1:]
