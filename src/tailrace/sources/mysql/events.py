"""The binlog's events: their types, and how they are cut out of packets and checked."""

import struct
import zlib
from collections.abc import Iterator
from enum import IntEnum
from itertools import islice

import numpy as np
import pyarrow as pa

from tailrace.drivers.mysql.buffer import Buffer, Offsets
from tailrace.model.batch import Mask
from tailrace.model.errors import Gap, TailraceError

Event = tuple[int, int, int, int, int, int, bytes]
"""Time, type, server id, size, where it ends in its file, flags, and the body."""


class Type(IntEnum):
    QUERY = 2
    ROTATE = 4
    FORMAT = 15
    XID = 16
    LOAD_QUERY = 18
    TABLE_MAP = 19
    INCIDENT = 26
    GTID = 33
    ANONYMOUS_GTID = 34
    PREVIOUS_GTIDS = 35
    XA_PREPARE = 38
    PARTIAL_JSON_UPDATE = 39
    PAYLOAD = 40
    TAGGED_GTID = 42
    MARIADB_GTID = 162
    MARIADB_GTID_LIST = 163
    COMPRESSED_QUERY = 165


_HEADER = struct.Struct("<IBIIIH")
_HEADER_NAMES = ("time", "type", "server", "size", "end", "flags")
_HEADER_FIELDS = np.dtype({"names": _HEADER_NAMES, "formats": ["<u4", "u1", "<u4", "<u4", "<u4", "<u2"]})
_WHOLE_CRC = 0x2144DF1C  # Of any bytes followed by their own CRC-32.
_CRC_RESET = bytes.fromhex("0080fdfbab")
"""These take a running CRC-32 from that value back to its start, and are as many as lie between two events."""
_CRC_BYTES = 4
_ZSTD = 0
_UNCOMPRESSED = 255


def packed(data: bytes, at: int) -> tuple[int, int]:
    """A number of varying length, and where it ends."""
    if data[at] < 0xFB:
        return data[at], at + 1
    end = at + {0xFC: 3, 0xFD: 4, 0xFE: 9}[data[at]]
    return int.from_bytes(data[at + 1 : end], "little"), end


def inflated(data: bytes) -> bytes:
    """Of a MariaDB event or value: a byte that gives the method, the length, and zlib's stream."""
    return zlib.decompress(data[1 + (data[0] & 7) :], -15 if data[0] & 8 else 15)


class EventSplitter:
    """It follows whether events have checksums, which the first event of each file says."""

    def __init__(self, checksummed: bool) -> None:
        self._checksummed = checksummed

    def split(self, buffer: Buffer, starts: Offsets, ends: Offsets) -> Iterator[Event]:
        """A damaged event raises `Gap` only once those before it have been taken."""
        headers = buffer.records(starts, _HEADER_FIELDS)
        checksummed = self._have_checksums(buffer, headers["type"], ends)
        body_ends = ends - _CRC_BYTES * checksummed
        bodies = buffer.pieces(np.minimum(starts + _HEADER.size, body_ends), body_ends)
        columns = [headers[name].tolist() for name in _HEADER_NAMES]
        events: Iterator[Event] = zip(*columns, bodies, strict=True)
        damaged = _first_damaged(buffer, starts, ends, checksummed)
        if damaged is not None:
            events = _until_damage(islice(events, damaged), int(headers["end"][damaged]))
        if (headers["type"] == Type.PAYLOAD.value).any():
            events = _with_payloads_unpacked(events)
        return events

    def _have_checksums(self, buffer: Buffer, types: Offsets, ends: Offsets) -> Mask:
        checksummed = np.full(len(types), self._checksummed)
        for index in np.flatnonzero(types == Type.FORMAT.value):
            self._checksummed = buffer.data[ends[index] - _CRC_BYTES - 1] == 1
            checksummed[index] = False
            checksummed[index + 1 :] = self._checksummed
        return checksummed


def _first_damaged(buffer: Buffer, starts: Offsets, ends: Offsets, checksummed: Mask) -> int | None:
    """It overwrites the packets' headers, which lie between the events."""
    data = memoryview(buffer.data)
    if checksummed.all():
        # One pass checks every event, since a fault in any of them carries through to the end.
        buffer.overwrite(ends[:-1], _CRC_RESET)
        if zlib.crc32(data[starts[0] : ends[-1]]) == _WHOLE_CRC:
            return None
    for index in np.flatnonzero(checksummed).tolist():
        if zlib.crc32(data[starts[index] : ends[index]]) != _WHOLE_CRC:
            return int(index)
    return None


def _until_damage(sound: Iterator[Event], end: int) -> Iterator[Event]:
    yield from sound
    raise Gap(f"The source's binlog is damaged: the event that ends at {end} fails its checksum.")


def _with_payloads_unpacked(events: Iterator[Event]) -> Iterator[Event]:
    payload = Type.PAYLOAD.value
    for event in events:
        _, kind, _, _, offset, _, body = event
        if kind == payload:
            yield from _unpacked(body, offset)
        else:
            yield event


def _unpacked(body: bytes, offset: int) -> Iterator[Event]:
    """The events of one of MySQL's compressed transactions, a few in memory at a time."""
    fields = {}
    at = 0
    while body[at]:
        length, value = packed(body, at + 1)
        fields[body[at]] = packed(body, value)[0]
        at = value + length
    stream = pa.BufferReader(pa.py_buffer(body)[at + 1 :])
    if fields[2] == _ZSTD:
        stream = pa.CompressedInputStream(stream, "zstd")
    elif fields[2] != _UNCOMPRESSED:
        raise TailraceError(f"The source's binlog is compressed by unknown method {fields[2]}.", "Upgrade Tailrace.")
    while header := stream.read(19):
        seconds, kind, server, size, _, flags = _HEADER.unpack(header)
        yield seconds, kind, server, size, offset, flags, stream.read(size - 19)
