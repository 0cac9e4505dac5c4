"""The transactions that a server has committed, in MySQL's and in MariaDB's terms.

`count` rises with each transaction and is the same on every server that has them, so marks are made from it.
"""

import re
import struct
from abc import ABC, abstractmethod
from bisect import bisect_right
from uuid import UUID

Gtid = tuple[str | int, int, int]
"""MySQL: the origin's UUID with any tag, 0, a number. MariaDB: a domain, a server id, a number."""

_TAGGED_FORMAT = 1


class Gtids(ABC):
    count: int

    @abstractmethod
    def count_with(self, gtid: Gtid) -> int:
        """What `count` would be after this transaction. No higher than now, if it is out of order."""

    @abstractmethod
    def add(self, gtid: Gtid) -> None: ...

    @abstractmethod
    def covers(self, other: str) -> bool: ...


class MariaDBGtids(Gtids):
    """The last transaction of each domain."""

    def __init__(self, text: str) -> None:
        self._last: dict[str | int, tuple[int, int]] = {}
        for part in filter(None, "".join(text.split()).split(",")):
            domain, server, number = map(int, part.split("-"))
            self._last[domain] = server, number
        self.count = sum(number for _, number in self._last.values())

    def __str__(self) -> str:
        return ",".join(f"{domain}-{server}-{number}" for domain, (server, number) in self._last.items())

    def count_with(self, gtid: Gtid) -> int:
        return self.count + gtid[2] - self._last.get(gtid[0], (0, 0))[1]

    def add(self, gtid: Gtid) -> None:
        self.count = self.count_with(gtid)
        self._last[gtid[0]] = gtid[1:]

    def covers(self, other: str) -> bool:
        return all(self._last.get(domain, (0, 0))[1] >= n for domain, (_, n) in MariaDBGtids(other)._last.items())

    @staticmethod
    def listed(body: bytes) -> str:
        """From the event at the start of a file."""
        count = int.from_bytes(body[:4], "little") & 0x0FFFFFFF
        return ",".join("{}-{}-{}".format(*gtid) for gtid in struct.iter_unpack("<IIQ", body[4 : 4 + 16 * count]))


class MySQLGtids(Gtids):
    """By origin, ranges of numbers: the first, and one past the last."""

    def __init__(self, text: str) -> None:
        self._ranges: dict[str | int, list[list[int]]] = {}
        for part in filter(None, re.sub(r"\s|#\d+", "", text.lower()).split(",")):
            uuid, *pieces = part.split(":")
            origin = uuid = str(UUID(uuid))
            for piece in pieces:
                if re.fullmatch(r"[a-z_]\w{0,31}", piece):
                    origin = f"{uuid}:{piece}"
                else:
                    first, _, last = piece.partition("-")
                    self._insert(origin, int(first), int(last or first) + 1)
        self.count = sum(end - first for ranges in self._ranges.values() for first, end in ranges)

    def __str__(self) -> str:
        return ",".join(
            ":".join([str(origin), *(f"{first}-{end - 1}" for first, end in ranges)])
            for origin, ranges in self._ranges.items()
        )

    def _insert(self, origin: str | int, first: int, end: int) -> None:
        merged: list[list[int]] = []
        for low, high in sorted([*self._ranges.get(origin, ()), [first, end]]):
            if merged and low <= merged[-1][1]:
                merged[-1][1] = max(merged[-1][1], high)
            else:
                merged.append([low, high])
        self._ranges[origin] = merged

    def _holds(self, origin: str | int, first: int, end: int) -> bool:
        ranges = self._ranges.get(origin, [])
        place = bisect_right(ranges, [first, 1 << 64])
        return place > 0 and ranges[place - 1][1] >= end

    def count_with(self, gtid: Gtid) -> int:
        return self.count + (not self._holds(gtid[0], gtid[2], gtid[2] + 1))

    def add(self, gtid: Gtid) -> None:
        origin, _, number = gtid
        ranges = self._ranges.get(origin)
        if ranges and ranges[-1][1] == number:
            ranges[-1][1] += 1
        else:
            self._insert(origin, number, number + 1)
        self.count += 1

    def covers(self, other: str) -> bool:
        return all(self._holds(o, *span) for o, ranges in MySQLGtids(other)._ranges.items() for span in ranges)

    def encoded(self) -> bytes:
        tagged = any(":" in str(origin) for origin in self._ranges)
        count = len(self._ranges)
        parts = [struct.pack("<Q", _TAGGED_FORMAT << 56 | count << 8 | _TAGGED_FORMAT if tagged else count)]
        for origin, ranges in sorted(self._ranges.items()):
            uuid, _, tag = str(origin).partition(":")
            parts.append(UUID(uuid).bytes)
            if tagged:
                parts.append(bytes([len(tag) * 2]) + tag.encode())
            parts.append(struct.pack("<Q", len(ranges)))
            parts += [struct.pack("<QQ", *span) for span in ranges]
        return b"".join(parts)

    @staticmethod
    def listed(body: bytes) -> str:
        """From the event at the start of a file."""
        tagged = body[7] == _TAGGED_FORMAT
        count = int.from_bytes(body[1:7] if tagged else body[:7], "little")
        at = 8
        parts = []
        for _ in range(count):
            origin = str(UUID(bytes=body[at : at + 16]))
            at += 16
            if tagged:
                length = body[at] // 2
                if tag := body[at + 1 : at + 1 + length].decode():
                    origin += f":{tag}"
                at += 1 + length
            size = 16 * int.from_bytes(body[at : at + 8], "little")
            at += 8
            parts += [f"{origin}:{low}-{end - 1}" for low, end in struct.iter_unpack("<QQ", body[at : at + size])]
            at += size
        return ",".join(parts)


def read_gtids(engine: str, text: str) -> Gtids:
    """Raises `ValueError` for text that is not in the engine's form."""
    return MariaDBGtids(text) if engine == "mariadb" else MySQLGtids(text)


def tagged_gtid(body: bytes) -> tuple[Gtid, int]:
    """The transaction and its commit time, from the event that MySQL 8.3 added: numbered fields of varying length."""
    at = 0

    def number() -> int:
        nonlocal at
        size = (body[at] ^ (body[at] + 1)).bit_length()
        at += size
        raw = int.from_bytes(body[at - size : at], "little")
        return raw >> min(size, 8)

    def field(wanted: int) -> None:
        if number() != wanted:
            raise ValueError("a tagged GTID has an unknown form")

    for _ in range(3):  # The format's version, the size, and the last field that a reader must know.
        number()
    field(0)
    number()
    field(1)
    uuid = UUID(bytes=bytes(number() for _ in range(16)))
    field(2)
    sequence = number() >> 1
    field(3)
    length = number()
    tag = body[at : at + length].decode()
    at += length
    for later in (4, 5):
        field(later)
        number()
    field(6)
    return (f"{uuid}:{tag}" if tag else str(uuid), 0, sequence), number()
