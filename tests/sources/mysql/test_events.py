"""Events are cut out of packets, and their checksums checked, all at once."""

import random
import struct
import zlib

import numpy as np
import pytest

from tailrace.drivers.mysql.buffer import Buffer
from tailrace.model.errors import Gap
from tailrace.sources.mysql import events
from tailrace.sources.mysql.events import EventSplitter, Type


def random_events(count):
    chance = random.Random(count)
    return [
        (chance.getrandbits(32), 23, chance.getrandbits(32), 7, 1000 + n, n, chance.randbytes(chance.randrange(9)))
        for n in range(count)
    ]


def encoded(event, checksummed=True):
    content = struct.pack("<IBIIIH", *event[:6]) + event[6]
    return content + struct.pack("<I", zlib.crc32(content)) if checksummed else content


def split(splitter, contents):
    packets = [struct.pack("<IB", len(content) + 1, 0) + content for content in contents]
    ends = np.cumsum([len(packet) for packet in packets])
    starts = ends - [len(content) for content in contents]
    return splitter.split(Buffer(bytearray().join(packets)), starts, ends)


@pytest.mark.parametrize("count", [1, 2, 300])
def test_sound_events_take_one_checksum(count, monkeypatch):
    sent = random_events(count)
    contents = list(map(encoded, sent))
    calls = []
    crc32 = zlib.crc32
    monkeypatch.setattr(events.zlib, "crc32", lambda data: calls.append(data) or crc32(data))
    assert list(split(EventSplitter(checksummed=True), contents)) == sent
    assert len(calls) == 1


def test_a_flipped_bit_in_any_byte_stops_at_its_event():
    sent = random_events(4)
    for index, event in enumerate(sent):
        for place in range(len(encoded(event))):
            contents = [bytearray(encoded(each)) for each in sent]
            contents[index][place] ^= 1 << place % 8
            found = split(EventSplitter(checksummed=True), contents)
            assert [next(found) for _ in range(index)] == sent[:index]
            with pytest.raises(Gap, match="checksum"):
                next(found)


def test_each_file_says_whether_its_events_have_checksums():
    first, second, third, fourth = random_events(4)
    without = (0, Type.FORMAT, 1, 0, 0, 0, b"\0" + bytes(4))
    with_checksums = (0, Type.FORMAT, 1, 0, 0, 0, b"\1" + bytes(4))
    splitter = EventSplitter(checksummed=True)
    contents = [encoded(first), encoded(without, False), encoded(second, False)]
    assert list(split(splitter, contents)) == [first, without, second]
    contents = [encoded(third, False), encoded(with_checksums, False), encoded(fourth)]
    assert list(split(splitter, contents)) == [third, with_checksums, fourth]
