"""A table as the binlog describes it before each statement's rows."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import IntEnum

from tailrace.model.schema import TableName
from tailrace.sources.mysql.events import packed


class Stored(IntEnum):
    TINY = 1
    SHORT = 2
    LONG = 3
    FLOAT = 4
    DOUBLE = 5
    LONGLONG = 8
    INT24 = 9
    DATE = 10
    YEAR = 13
    VARCHAR = 15
    BIT = 16
    TIMESTAMP = 17
    DATETIME = 18
    TIME = 19
    COMPRESSED_BLOB = 140
    COMPRESSED_VARCHAR = 141
    VECTOR = 242
    JSON = 245
    DECIMAL = 246
    ENUM = 247
    SET = 248
    BLOB = 252
    CHAR = 254
    GEOMETRY = 255


INTEGERS = {Stored.TINY: 1, Stored.SHORT: 2, Stored.INT24: 3, Stored.LONG: 4, Stored.LONGLONG: 8}
_NUMERIC = {*INTEGERS, Stored.FLOAT, Stored.DOUBLE, Stored.DECIMAL, Stored.YEAR}
_STRINGS = {Stored.VARCHAR, Stored.BLOB, Stored.CHAR, Stored.COMPRESSED_BLOB, Stored.COMPRESSED_VARCHAR}
_WHOLE_SECONDS = {Stored.TIME: 3, Stored.TIMESTAMP: 4, Stored.DATETIME: 5}

# These number the optional parts that end a table map.
_SIGNS = 1
_CHARSET = 2
_CHARSETS = 3
_NAMES = 4
_SET_LABELS = 5
_ENUM_LABELS = 6
_LABEL_CHARSET = 10
_LABEL_CHARSETS = 11


@dataclass
class Field:
    stored: Stored
    size: int = 0
    """Of every value; or 0, and each has its length in the `prefix` bytes before it."""
    prefix: int = 0
    precision: int = 0
    """A decimal's digits, or a CHAR's bytes."""
    scale: int = 0
    nullable: bool = True
    unsigned: bool = False
    name: str = ""
    charset: str = "binary"
    labels: list[bytes] = field(default_factory=list)

    @property
    def spelling(self) -> str:
        """What the catalog can say as well. See `catalog.spelling`."""
        if self.stored in INTEGERS:
            return "unsigned" if self.unsigned else "signed"
        if self.stored in _STRINGS or self.stored in (Stored.GEOMETRY, Stored.VECTOR):
            return self.charset
        return self.stored.name.lower()


@dataclass(frozen=True, eq=False)
class Layout:
    table: TableName
    fields: tuple[Field, ...]
    """Empty if the log does not say enough to read the rows."""
    hides_foreign_keys: bool = False
    """The account may not see them, so only the log can tell of a cascade to this table."""
    is_myisam: bool = False
    parts: tuple["Layout", ...] = ()
    """If this is a MERGE table, the rows that are logged for it lie in one of these."""


def signature(columns: Iterable[tuple[str, str]]) -> str:
    return hashlib.sha256(repr(list(columns)).encode()).hexdigest()[:16]


def digit_groups(precision: int, scale: int) -> list[tuple[int, int]]:
    """A decimal is stored in groups of up to nine digits. For each, its digits and its bytes."""
    whole = precision - scale
    groups = [whole % 9, *[9] * (whole // 9 + scale // 9), scale % 9]
    return [(digits, (0, 1, 1, 2, 2, 3, 3, 4, 4, 4)[digits]) for digits in groups if digits]


def read_name(body: bytes) -> tuple[TableName, int]:
    """Of a table map without its id and flags."""
    table = body[0] + 2
    end = table + 1 + body[table]
    return TableName(body[1 : table - 1].decode(), body[table + 1 : end].decode()), end + 1


def read_fields(body: bytes, at: int, charsets: Mapping[int, str], engine: str) -> tuple[Field, ...]:
    count, at = packed(body, at)
    types = body[at : at + count]
    length, at = packed(body, at + count)
    if not set(types) <= set(Stored):
        return ()
    details = iter(body[at : at + length])
    fields = [_field(Stored(type_), details) for type_ in types]
    at += length
    bitmap_size = (count + 7) // 8
    nullable = int.from_bytes(body[at : at + bitmap_size], "little")
    extras = _optional_parts(body, at + bitmap_size)
    if _NAMES not in extras:
        return ()

    names, _ = _strings(extras[_NAMES], 0, count)
    for index, (each, name) in enumerate(zip(fields, names, strict=True)):
        each.name = name.decode()
        each.nullable = bool(nullable >> index & 1)
    numeric = [each for each in fields if each.stored in _NUMERIC]
    for index, each in enumerate(numeric):
        each.unsigned = bool(extras[_SIGNS][index // 8] & (0x80 >> index % 8))
    strings = _STRINGS | {Stored.GEOMETRY if engine == "mariadb" else Stored.VECTOR}
    for kinds, usual, listed in (
        (strings, _CHARSET, _CHARSETS),
        ({Stored.ENUM, Stored.SET}, _LABEL_CHARSET, _LABEL_CHARSETS),
    ):
        chosen = [each for each in fields if each.stored in kinds]
        collations = _collations(extras.get(usual), extras.get(listed), len(chosen))
        for each, collation in zip(chosen, collations, strict=True):
            each.charset = charsets[collation]
    for stored, extra in ((Stored.ENUM, _ENUM_LABELS), (Stored.SET, _SET_LABELS)):
        at = 0
        for each in (each for each in fields if each.stored is stored):
            count, at = packed(extras[extra], at)
            each.labels, at = _strings(extras[extra], at, count)
    return tuple(fields)


def _optional_parts(body: bytes, at: int) -> dict[int, bytes]:
    parts = {}
    while at < len(body):
        length, start = packed(body, at + 1)
        parts[body[at]] = body[start : start + length]
        at = start + length
    return parts


def _field(stored: Stored, details: Iterator[int]) -> Field:
    match stored:
        case Stored.FLOAT | Stored.DOUBLE:
            return Field(stored, next(details))
        case Stored.DATE | Stored.YEAR:
            return Field(stored, 3 if stored is Stored.DATE else 1)
        case Stored.TIME | Stored.TIMESTAMP | Stored.DATETIME:
            scale = next(details)
            return Field(stored, _WHOLE_SECONDS[stored] + (scale + 1) // 2, scale=scale)
        case Stored.DECIMAL:
            precision = next(details)
            scale = next(details)
            return Field(stored, sum(size for _, size in digit_groups(precision, scale)), 0, precision, scale)
        case Stored.BIT:
            odd_bits = next(details)
            whole_bytes = next(details)
            return Field(stored, whole_bytes + 1 if odd_bits else whole_bytes)
        case Stored.VARCHAR | Stored.COMPRESSED_VARCHAR:
            length = next(details) + (next(details) << 8)
            return Field(stored, prefix=2 if length > 255 else 1)
        case Stored.CHAR:
            real = next(details)
            length = next(details)
            if real in (Stored.ENUM, Stored.SET):
                return Field(Stored(real), length)
            length |= (~real & 0x30) << 4  # A long column borrows two bits of the type.
            return Field(stored, prefix=2 if length > 255 else 1, precision=length)
    return Field(stored, INTEGERS[stored]) if stored in INTEGERS else Field(stored, prefix=next(details))


def _strings(data: bytes, at: int, count: int) -> tuple[list[bytes], int]:
    found = []
    for _ in range(count):
        length, at = packed(data, at)
        found.append(data[at : at + length])
        at += length
    return found, at


def _collations(usual: bytes | None, listed: bytes | None, count: int) -> list[int]:
    """They come as one for each column, or as the commonest one and then the exceptions."""
    data = usual or listed or b""
    numbers = []
    at = 0
    while at < len(data):
        number, at = packed(data, at)
        numbers.append(number)
    if not usual:
        return numbers
    exceptions = dict(zip(numbers[1::2], numbers[2::2], strict=True))
    return [exceptions.get(index, numbers[0]) for index in range(count)]
