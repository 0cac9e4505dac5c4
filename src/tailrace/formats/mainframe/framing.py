"""Cuts a mainframe file into records: fixed, with RDWs, in blocks, spanned, as an IMS unload, or as lines."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from tailrace.formats.mainframe.blocks import Block, shown
from tailrace.formats.mainframe.copybook.picture import MAX_RECORD_BYTES
from tailrace.formats.mainframe.lines import read_lines, refuse_lines
from tailrace.formats.mainframe.options import RecordOptions
from tailrace.model.batch import Indices, Mask
from tailrace.model.errors import TableError

PIECE_BYTES = 2 << 20
_WHOLE = 0
_FIRST = 1
_LAST = 2
_IMS_NAME = slice(6, 14)
_RDW_FIX = (
    "Transfer the file in binary with its RDWs (FTP: `quote site rdw`), and check `recfm`. "
    "If the lengths leave out the RDW or are little-endian, set `rdw`."
)


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


@dataclass(frozen=True)
class Records:
    data: Block
    """Flat, with a record's length to spare at its end."""
    starts: Indices
    ends: Indices
    numbers: Indices
    """Each record's place in the file, from 1."""
    segments: Block | None = None
    """The names that an IMS unload gives them."""

    def __len__(self) -> int:
        return len(self.starts)

    def take(self, which: Indices | Mask) -> "Records":
        return Records(self.data, self.starts[which], self.ends[which], self.numbers[which])


class _Input:
    """The file without its header and trailer bytes."""

    def __init__(self, file: Readable, options: RecordOptions) -> None:
        self._file = file
        self._reserve = options.trailer_bytes
        self._buffer = b""
        self._at = 0
        self.offset = 0
        while self.offset < options.header_bytes:
            if not self.read(min(options.header_bytes - self.offset, PIECE_BYTES)):
                raise TableError("The file is shorter than its `header_bytes` and `trailer_bytes`.")

    def peek(self, size: int) -> bytes:
        data = self.read(size)
        self._at -= len(data)
        self.offset -= len(data)
        return data

    def read(self, size: int) -> bytes:
        """Fewer only at the end."""
        while len(self._buffer) - self._at < size + self._reserve and (more := self._file.read(max(size, 1 << 18))):
            self._buffer = self._buffer[self._at :] + more
            self._at = 0
        if len(self._buffer) - self._at < self._reserve:
            raise TableError("The file is shorter than its `trailer_bytes`.")
        data = self._buffer[self._at : min(self._at + size, len(self._buffer) - self._reserve)]
        self._at += len(data)
        self.offset += len(data)
        return data


def read_records(file: Readable, options: RecordOptions, size: int) -> Iterator[Records]:
    """`size` is that of the longest record that the copybook describes."""
    source = _Input(file, options)
    return _fixed(source, options, size) if options.recfm == "f" else _variable(source, options, size)


def _fixed(source: _Input, options: RecordOptions, size: int) -> Iterator[Records]:
    length = options.lrecl or size
    done = 0
    held = b""
    sample_size = max(8 * length, 1 << 16)
    sample = source.peek(sample_size)
    refuse_lines(sample, len(sample) < sample_size, options, length)
    while more := source.read(max(PIECE_BYTES // max(length, size), 1) * length):
        data = held + more
        count = max(len(data) // length - options.trailer_records, 0)
        places = np.arange(max(min(options.header_records - done, count), 0), count)
        if odd := len(data) % length:
            number = done + len(data) // length + 1
            raise TableError(
                f"The file ends {odd:,} bytes into record {number:,}, which should have {length:,}.",
                "It is cut short, was not transferred in binary, or needs another copybook, `recfm`, `lrecl`, "
                "`header_bytes` or `trailer_bytes`.",
            )
        if len(places):
            yield Records(
                np.frombuffer(data + bytes(size), np.uint8), places * length, (places + 1) * length, places + done + 1
            )
        done = done + count
        held = data[count * length :]
    _require_frame(done + len(held) // length, options)


def _require_frame(count: int, options: RecordOptions) -> None:
    if count < options.header_records + options.trailer_records:
        raise TableError(f"The file has {count} records, fewer than its `header_records` and `trailer_records`.")


def _is_blocked(start: bytes) -> bool:
    """Whether RDWs fill what would be the first block. Most transfers of a VB data set leave its BDWs out."""
    if start[:1] >= b"\x80":
        return True
    at = 4
    end = int.from_bytes(start[:2])
    while at + 4 <= min(end, len(start)):
        length = int.from_bytes(start[at : at + 2])
        part = start[at + 2]
        spare = start[at + 3]
        if length < 4 or part > 3 or spare:
            return False
        at += length
    return 4 < at <= end and (at == end or len(start) < end)


def _segments(source: _Input, options: RecordOptions) -> Iterator[tuple[int, bytes]]:
    """Each with its place in a spanned record."""
    little = options.rdw.startswith("little")
    own = 0 if options.rdw.endswith("exclusive") else 4
    blocked = options.recfm != "v" and (options.rdw != "ibm" or _is_blocked(source.peek(1 << 15)))
    block_end = 0
    while word := source.read(4):
        at = source.offset - len(word)
        if len(word) < 4:
            raise TableError(f"The file ends inside the length field at byte {at:,}.", "It is cut short. " + _RDW_FIX)
        if blocked and at >= block_end:
            length = int.from_bytes(word) & 0x7FFFFFFF if word[0] > 127 else int.from_bytes(word[:2])
            if length < 8 or (word[0] < 128 and any(word[2:])):
                raise TableError(f"Byte {at:,} should start a block, but {shown(word)} is no BDW.", _RDW_FIX)
            block_end = at + length
            continue
        if little:
            length = word[3] << 8 | word[2]
            part = _WHOLE
            spare = word[0] | word[1]
        else:
            length = word[0] << 8 | word[1]
            part = word[2]
            spare = word[3]
        length -= own
        if length < 0 or part > 3 or spare or (block_end and at + 4 + length > block_end):
            raise TableError(f"Byte {at:,} should start a record, but {shown(word)} is no RDW.", _RDW_FIX)
        if len(data := source.read(length)) < length:
            message = f"The file ends {len(data):,} bytes into the record at byte {at:,}, which should have {length:,}."
            raise TableError(message, "It may be cut short. " + _RDW_FIX)
        yield part, data
    if source.offset < block_end:
        raise TableError(f"The file ends at byte {source.offset:,}, inside a block.", "It is cut short.")


def _whole(source: _Input, options: RecordOptions) -> Iterator[bytes]:
    spanned: bytearray | None = None
    for part, data in _segments(source, options):
        if (spanned is None) != (part in (_WHOLE, _FIRST)):
            raise TableError(
                f"Before byte {source.offset:,}, the parts of a spanned record are out of order.", _RDW_FIX
            )
        if part == _WHOLE:
            yield data
            continue
        spanned = spanned or bytearray()
        spanned += data
        if len(spanned) > MAX_RECORD_BYTES:
            raise TableError(
                f"Before byte {source.offset:,}, a spanned record passes {MAX_RECORD_BYTES:,} bytes, the limit."
            )
        if part == _LAST:
            yield bytes(spanned)
            spanned = None
    if spanned is not None:
        raise TableError("The file ends inside a spanned record.", "It is cut short.")


def _unloaded(records: Iterator[bytes]) -> Iterator[bytes]:
    """An IMS unload's segments, each after its name. The header and the trailer have segment code 0."""
    controls = 0
    ended = False
    for number, record in enumerate(records, 1):
        ended = record[:1] == b"\0"
        controls += ended
        if not ended:
            prefix = int.from_bytes(record[2:4])
            length = int.from_bytes(record[4:6])
            if not controls or prefix < _IMS_NAME.stop or not 0 <= len(record) - prefix - length <= 1:
                message = f"Record {number:,} does not start as those of an HD unload do."
                raise TableError(message, "For another unload format, describe its prefix in the copybook.")
            yield record[_IMS_NAME] + record[prefix : prefix + length]
    if not ended or controls < 2:
        raise TableError("The unload lacks its trailer record.", "It is cut short.")


def _variable(source: _Input, options: RecordOptions, size: int) -> Iterator[Records]:
    named = options.recfm == "ims"
    records = read_lines(source.read, options, size) if options.recfm == "lines" else _whole(source, options)
    waiting: list[bytes] = []
    done = 0
    total = 0

    def piece() -> Iterator[Records]:
        nonlocal done
        count = max(len(waiting) - options.trailer_records, 0)
        skipped = max(min(options.header_records - done, count), 0)
        if kept := waiting[skipped:count]:
            lengths = np.fromiter(map(len, kept), np.int64, len(kept))
            ends = np.cumsum(lengths)
            data = np.frombuffer(b"".join([*kept, bytes(size)]), np.uint8)
            names = data[(ends - lengths)[:, None] + np.arange(8)] if named else None
            yield Records(data, ends - lengths + 8 * named, ends, np.arange(skipped, count) + done + 1, names)
        done += count
        del waiting[:count]

    for record in _unloaded(records) if named else records:
        waiting.append(record)
        # Counted at full size, since that is what decoding may make of it.
        total += max(len(record), size // 4, 16)
        if total >= PIECE_BYTES:
            yield from piece()
            total = 0
    _require_frame(done + len(waiting), options)
    yield from piece()
