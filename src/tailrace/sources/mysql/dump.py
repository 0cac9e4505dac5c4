"""One connection on which the server sends its binlog."""

import secrets
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager

from pymysql.constants import COMMAND

from tailrace.drivers.mysql.buffer import Buffer
from tailrace.drivers.mysql.connection import Server, error_code, literal
from tailrace.drivers.mysql.packets import Packets
from tailrace.model.errors import Gap, TailraceError, Transient, Unreachable
from tailrace.sources.mysql.events import Event, EventSplitter
from tailrace.sources.mysql.gtids import MySQLGtids

_HEARTBEAT_NANOSECONDS = 200_000_000
_SILENCE_SECONDS = 120
_FEW_BYTES = 4096
_PAUSE_SECONDS = 0.002
_QUIET_SECONDS = 0.02
"""After such a silence the burst is over, and lingering would only hold back its end."""
_CANNOT_SEND = 1236
_DUMP_AFTER_GTIDS = 0x1E


class Dump:
    """Starts after `gtids` if they are given, else at the file and offset. It holds the user lock `label`."""

    def __init__(self, server: Server, file: str, offset: int, gtids: str | None = None, label: str = "") -> None:
        self._server = server
        self._start = gtids or f"{file}:{offset}"
        self._connection = connection = server.connect_holder() if label else server.connect()
        # The server drops another reader that has the same id.
        reader = 1 << 31 | secrets.randbits(31)
        try:
            with self._errors():
                ((checksum,),) = connection.run("SELECT @@global.binlog_checksum")
                self._events = EventSplitter(checksummed=checksum != "NONE")
                settings = {"mariadb_slave_capability": "4"}
                for role in ("master", "source"):
                    settings[f"{role}_binlog_checksum"] = literal(checksum)
                    settings[f"{role}_heartbeat_period"] = str(_HEARTBEAT_NANOSECONDS)
                command = COMMAND.COM_BINLOG_DUMP
                request = struct.pack("<IHI", offset, 0, reader) + file.encode()
                if gtids is not None and connection.engine == "mariadb":
                    settings["slave_connect_state"] = literal(gtids)
                    request = struct.pack("<IHI", 4, 0, reader)
                elif gtids is not None:
                    known = MySQLGtids(gtids).encoded()
                    command = _DUMP_AFTER_GTIDS
                    request = struct.pack("<HIIQI", 0, reader, 0, 4, len(known)) + known
                if label:
                    settings["locked"] = f"GET_LOCK({literal(label)}, 0)"
                connection.run("SET " + ", ".join(f"@{name} = {value}" for name, value in settings.items()))
                self._packets = Packets(connection, command, request)
                self._heard = time.monotonic()
                while not len(self._packets):  # A refusal comes first.
                    self._receive(1)
        except BaseException:
            self.close()
            raise

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            with self._server.errors():
                yield
        except TailraceError as error:
            if error_code(error) == _CANNOT_SEND:
                raise Gap(f"There is a gap in the source's binlog after {self._start}. {error.message}") from error
            raise

    def _receive(self, timeout: float) -> bool:
        if self._packets.receive(timeout):
            self._heard = time.monotonic()
            if self._packets.finished:
                raise Transient("The source ended the stream; it is probably shutting down.")
            return True
        if time.monotonic() - self._heard > _SILENCE_SECONDS:
            raise Unreachable(f"The source has not answered for {_SILENCE_SECONDS} s.")
        return False

    def gather(self, linger: float, size: int) -> Iterator[Event]:
        """What has come within `linger` seconds of the first bytes, or about `size` bytes. Returns within a second."""
        packets = self._packets
        with self._errors():
            if len(packets) or self._receive(0.6):
                deadline = time.monotonic() + linger
                while packets.size < size:
                    before = packets.size
                    left = deadline - time.monotonic()
                    patience = min(max(left, 0.0001), _QUIET_SECONDS)
                    if not self._receive(patience) or (left <= 0 and len(packets)) or left < -0.3:
                        break
                    if 0 < packets.size - before < _FEW_BYTES:
                        # Letting events pile up spares us a read for each.
                        time.sleep(min(_PAUSE_SECONDS, max(left, 0)))
        if not len(packets):
            return iter(())
        data, starts, ends = packets.take()
        # Each packet has a byte of status before its event.
        return self._events.split(Buffer(data), starts + 1, ends)

    def close(self) -> None:
        self._connection.close()
