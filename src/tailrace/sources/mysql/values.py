"""Canonical text of one column's values, from where each lies in a buffer."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tailrace.drivers.mysql.buffer import Buffer, Offsets
from tailrace.drivers.mysql.text import Charsets, bounds_of, floats, hexadecimal, in_utc, without_trailing_zeros
from tailrace.sources.mysql.binary_json import json_text
from tailrace.sources.mysql.events import inflated
from tailrace.sources.mysql.layout import INTEGERS, Field, Stored, digit_groups

Part = bytes | tuple[Offsets, int]
"""Fixed text, or numbers and how many digits each gets."""

_MINUS = ord("-")
_MANY = 2000
"""With fewer integers than this, it does not pay to look at their range."""
_TIMESTAMP_DAYS = 2**32 // 86400 + 1


def spell(buffer: Buffer, field: Field, at: Offsets, ends: Offsets, charsets: Charsets) -> pa.Array:
    """None of the values is NULL."""
    stored = field.stored
    size = field.size
    if stored in INTEGERS:
        numbers = buffer.little(at, size)
        unused = 64 - 8 * size
        return _integers(numbers.view(np.uint64) if field.unsigned else numbers << unused >> unused)
    match stored:
        case Stored.DECIMAL:
            return _decimals(buffer, field, at)
        case Stored.DOUBLE:
            return floats(pa.array(buffer.little(at, 8).view(np.float64)))
        case Stored.FLOAT:
            return floats(pa.array(buffer.little(at, 4).astype(np.uint32).view(np.float32)))
        case Stored.BIT:
            return pa.array(buffer.big(at, size).view(np.uint64)).cast(pa.string())
        case Stored.YEAR:
            years = buffer.little(at, 1)
            return pa.array(years + 1900 * (years > 0)).cast(pa.string())
        case Stored.DATE:
            return _text(_lay(_packed_date(buffer.little(at, 3))))
        case Stored.DATETIME | Stored.TIMESTAMP:
            return _moments(buffer, field, at)
        case Stored.TIME:
            return _times(buffer, field, at)
        case Stored.ENUM | Stored.SET:
            return _labels(field, buffer.little(at, size), charsets)
    values = buffer.spans(at, ends)
    if stored is Stored.JSON:
        return pa.array(map(json_text, values.to_pylist()), pa.string())
    if stored in (Stored.COMPRESSED_BLOB, Stored.COMPRESSED_VARCHAR):
        values = pa.array((inflated(v) if v and v[0] else v[1:] for v in values.to_pylist()), pa.binary())
    if field.charset != "binary":
        text = charsets.decode(values, field.charset)
        return pc.ascii_rtrim(text, " ") if stored is Stored.CHAR else text
    digits = hexadecimal(values)
    # The log leaves out the zero bytes that fill a BINARY column.
    return pc.ascii_rpad(digits, 2 + 2 * field.precision, "0") if field.precision else digits


def _integers(numbers: NDArray[np.int64 | np.uint64]) -> pa.Array:
    if len(numbers) >= _MANY:
        lowest = numbers.min()
        span = int(numbers.max()) - int(lowest) + 1
        if span <= len(numbers) // 4:
            # Copying a text is several times quicker than spelling it, so each number in the range is spelled once.
            texts = pa.array(lowest + np.arange(span, dtype=numbers.dtype)).cast(pa.string())
            return texts.take(numbers - lowest)
    return pa.array(numbers).cast(pa.string())


def _divide(numbers: Offsets, divisor: int) -> tuple[Offsets, Offsets]:
    """NumPy's own `divmod` and `%` take twice as long."""
    quotients = numbers // divisor
    return quotients, numbers - quotients * divisor


@cache
def _digits(width: int) -> NDArray[np.unsignedinteger]:
    """The characters of every number that has 1, 2 or 4 digits, as one item each."""
    digits = np.arange(10**width)[:, None] // 10 ** np.arange(width)[::-1] % 10
    characters: NDArray[np.uint8] = (digits + ord("0")).astype(np.uint8)
    return characters.view(f"u{width}").ravel()


def _lay(parts: Sequence[Part]) -> NDArray[np.uint8]:
    """A row of characters for each value."""
    count = next(len(part[0]) for part in parts if isinstance(part, tuple))
    pattern = b"".join(part if isinstance(part, bytes) else bytes(part[1]) for part in parts)
    text = bytearray(pattern) * count
    start = 0
    for part in parts:
        if isinstance(part, bytes):
            start += len(part)
            continue
        numbers, width = part
        left = width
        while left:
            step = 4 if left >= 4 else min(left, 2)
            left -= step
            numbers, last = _divide(numbers, 10**step) if left else (numbers, numbers)
            digits = _digits(step)
            np.ndarray(count, digits.dtype, text, start + left, (len(pattern),))[:] = digits.take(last)
        start += width
    return np.frombuffer(text, np.uint8).reshape(count, len(pattern))


def _text(text: NDArray[np.uint8]) -> pa.Array:
    offsets = np.arange(0, text.size + 1, text.shape[1], dtype=np.int32)
    return pa.Array.from_buffers(pa.string(), len(text), [None, pa.py_buffer(offsets), pa.py_buffer(text)])


def _signed(text: NDArray[np.uint8], first: Offsets, negative: NDArray[np.bool_]) -> pa.Array:
    """Each row from its `first` character on, with any minus sign before that."""
    first = first - negative
    text[np.flatnonzero(negative), first[negative]] = _MINUS
    rows = np.arange(0, text.size, text.shape[1])
    return Buffer(bytearray(text.data)).spans(rows + first, rows + text.shape[1]).view(pa.string())


def _decimals(buffer: Buffer, field: Field, at: Offsets) -> pa.Array:
    negative = buffer.byte[at] < 0x80
    whole = field.precision - field.scale
    flip = -negative.astype(np.int64)
    parts: list[Part] = [b"00"]  # Room for a sign, and for a zero before the point.
    offset = laid = 0
    for digits, size in digit_groups(field.precision, field.scale):
        if laid == whole:
            parts.append(b".")
        # The first bit of all is the sign. A negative number has every bit flipped.
        bits = 8 * size if offset else 8 * size - 1
        numbers = (buffer.big(at + offset, size) ^ flip) & ((1 << bits) - 1)
        parts.append((numbers, digits))
        offset = offset + size
        laid = laid + digits
    text = _lay(parts)
    zeros = text.shape[1] - np.diff(bounds_of(pc.ascii_ltrim(_text(text), "0")))
    return _signed(text, np.minimum(zeros, whole + 1), negative)


def _date(years: Offsets, months: Offsets, days: Offsets) -> list[Part]:
    return [(years, 4), b"-", (months, 2), b"-", (days, 2)]


def _packed_date(dates: Offsets) -> list[Part]:
    return _date(dates >> 9, dates >> 5 & 15, dates & 31)


@cache
def _calendar() -> Offsets:
    """Each day that a TIMESTAMP can fall on, packed as a DATE is."""
    days = np.arange(_TIMESTAMP_DAYS).astype("M8[D]")
    in_months = days.astype("M8[M]")
    years, months = _divide(in_months.view(np.int64), 12)
    dates: Offsets = (years + 1970) << 9 | (months + 1) << 5 | ((days - in_months).view(np.int64) + 1)
    return dates


def _after_hours(minutes: Offsets, seconds: Offsets, fractions: Offsets, size: int) -> list[Part]:
    """Each of a fraction's `size` bytes holds two digits."""
    fraction: list[Part] = [b".", (fractions, 2 * size)] if size else []
    return [b":", (minutes, 2), b":", (seconds, 2), *fraction]


def _moments(buffer: Buffer, field: Field, at: Offsets) -> pa.Array:
    size = (field.scale + 1) // 2
    whole = buffer.big(at, field.size - size)
    fractions = buffer.big(at + field.size - size, size) if size else whole
    if field.stored is Stored.DATETIME:
        years, months = _divide(whole >> 22 & 0x1FFFF, 13)
        date = _date(years, months, whole >> 17 & 31)
        clock = (whole >> 12 & 31, whole >> 6 & 63, whole & 63)
    else:
        minutes, seconds = _divide(whole, 60)
        hours, minutes = _divide(minutes, 60)
        days, hours = _divide(hours, 24)
        # The first instant of 1970 stands for the zero date.
        date = _packed_date(_calendar().take(days) * ((whole > 0) | (fractions > 0)))
        clock = hours, minutes, seconds
    text = _text(_lay([*date, b" ", (clock[0], 2), *_after_hours(*clock[1:], fractions, size)]))
    text = without_trailing_zeros(text) if size else text
    return text if field.stored is Stored.DATETIME else in_utc(text)


def _times(buffer: Buffer, field: Field, at: Offsets) -> pa.Array:
    size = field.size - 3
    signed = buffer.big(at, field.size) - (0x800000 << 8 * size)
    whole, fractions = np.divmod(np.abs(signed), 1 << 8 * size)
    hours = whole >> 12 & 1023
    text = _lay([b"0", (hours, 3), *_after_hours(whole >> 6 & 63, whole & 63, fractions, size)])
    times = _signed(text, 1 + (hours < 100), signed < 0)
    return without_trailing_zeros(times) if size else times


def _labels(field: Field, numbers: Offsets, charsets: Charsets) -> pa.Array:
    # Number 0 is the empty value that a lenient mode stores for an unknown label.
    charset = "utf8mb4" if field.charset == "binary" else field.charset
    labels = charsets.decode(pa.array([b"", *field.labels], pa.binary()), charset)
    if field.stored is Stored.ENUM:
        return labels.take(numbers)
    names = labels.to_pylist()[1:]
    distinct, which = np.unique(numbers, return_inverse=True)
    sets = (",".join(name for bit, name in enumerate(names) if bits >> bit & 1) for bits in distinct.tolist())
    return pa.array(sets, pa.string()).take(which)
