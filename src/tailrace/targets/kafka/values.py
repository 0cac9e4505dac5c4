"""Canonical text to the values that Debezium sends for each type. NULL comes back for one that has no such value."""

import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tailrace.model.batch import as_mask
from tailrace.targets.kafka.connect import BYTES, contents, from_octets, literal, offsets_of, ragged

_CLOCK = r"(?P<hours>\d{2,10}):(?P<minutes>\d\d):(?P<seconds>\d\d)(?:\.(?P<fraction>\d{1,9}))?"
_ZONE = r"(?P<sign>[-+])(?P<zone_hours>\d\d)(?::(?P<zone_minutes>\d\d))?(?::(?P<zone_seconds>\d\d))?"
_SPAN = (
    r"(?:\+?(?P<years>-?\d{1,10}) years? ?)?(?:\+?(?P<months>-?\d{1,10}) mons? ?)?(?:\+?(?P<days>-?\d{1,10}) days? ?)?"
)
_DAY = 86_400
_DAYS_PER_MONTH = 365.25 / 12
_LARGEST = np.iinfo(np.int64).max
# The JDBC driver's stand-ins for infinite timestamps, which Debezium passes on.
_END_OF_TIME = 9223372036825200000
_START_OF_TIME = -9223372036832400000
_NAMED_MOMENTS = {"infinity": "infinity", "-infinity": "-infinity", "epoch": "1970-01-01T00:00:00Z"}


class _Parts:
    """The named groups of a pattern, for each text."""

    def __init__(self, texts: pa.Array, pattern: str) -> None:
        self._groups = pc.extract_regex(texts, f"^{pattern}$")
        self.unmatched = as_mask(self._groups.is_null())

    def text(self, name: str) -> pa.Array:
        return pc.struct_field(self._groups, name)

    def number(self, name: str, digits: int = 0) -> NDArray[np.int64]:
        """Zero if absent. With `digits`, it is a fraction in so many places."""
        text = pc.utf8_rpad(self.text(name), max(digits, 1), "0")
        numbers: NDArray[np.int64] = text.cast(pa.int64()).fill_null(0).to_numpy()
        return numbers

    def seconds(self, prefix: str = "") -> NDArray[np.int64]:
        minutes = self.number(f"{prefix}hours") * 60 + self.number(f"{prefix}minutes")
        return minutes * 60 + self.number(f"{prefix}seconds")

    def signs(self) -> NDArray[np.int64]:
        return np.where(as_mask(pc.equal(self.text("sign"), "-")), -1, 1)


def _concat(*parts: pa.Array | str) -> pa.Array:
    return pc.binary_join_element_wise(*parts, "")


def _patched(values: pa.Array, which: pa.Array, texts: pa.Array, convert: Callable[[str], object]) -> pa.Array:
    """Converts a few rare texts one at a time."""
    if not (mask := as_mask(which)).any():
        return values
    return pc.replace_with_mask(values, mask, pa.array(map(convert, texts.filter(mask).to_pylist()), values.type))


def each_item(convert: Callable[[pa.Array], pa.Array], lists: pa.Array) -> pa.Array:
    items = lists.flatten()
    converted = convert(items)
    counts = pc.list_value_length(lists).fill_null(0).to_numpy()
    unfit = as_mask(lists.is_null())
    unfit[np.repeat(np.arange(len(lists)), counts)[as_mask(pc.and_(items.is_valid(), converted.is_null()))]] = True
    return pa.LargeListArray.from_arrays(offsets_of(counts), converted, mask=pa.array(unfit))


def _twos_complement(text: str) -> bytes:
    number = int(Decimal(text))  # int(text) refuses more than 4,300 digits.
    return number.to_bytes((number if number >= 0 else ~number).bit_length() // 8 + 1, "big", signed=True)


def _unscaled(integers: pa.Array) -> pa.Array:
    """Big-endian two's complement, as short as it can be."""
    long = pc.greater(pc.binary_length(integers), 38)
    numbers = pc.if_else(long, "0", integers).fill_null("0").cast(pa.decimal128(38, 0))
    octets = np.frombuffer(numbers.buffers()[1], np.uint8, 16 * len(numbers)).reshape(-1, 16)[:, ::-1]
    sign = (octets[:, :1] >> 7) * np.uint8(0xFF)
    # A leading byte can go if it only repeats the sign, and the next byte shows that sign too.
    kept = np.ones(octets.shape, np.bool_)
    kept[:, :-1] = np.logical_or.accumulate((octets[:, :-1] != sign) | (octets[:, 1:] ^ sign >= 0x80), axis=1)
    return _patched(pc.if_else(integers.is_valid(), ragged(octets, kept), None), long, integers, _twos_complement)


def _digits(texts: pa.Array) -> tuple[pa.Array, pa.Array]:
    """Those before the point, and those after it without trailing zeros."""
    parts = _Parts(texts, r"(?P<whole>-?\d+)(?:\.(?P<fraction>\d*))?")
    return parts.text("whole"), pc.utf8_rtrim(parts.text("fraction"), "0")


def decimals(scale: int, texts: pa.Array) -> pa.Array:
    whole, fraction = _digits(texts)
    fraction = pc.if_else(pc.greater(pc.binary_length(fraction), scale), None, fraction)
    return _unscaled(_concat(whole, pc.utf8_rpad(fraction, scale, "0")))


def variable_decimals(texts: pa.Array) -> pa.Array:
    whole, fraction = _digits(texts)
    members = [pc.binary_length(fraction), _unscaled(_concat(whole, fraction))]
    return pa.StructArray.from_arrays(members, ["scale", "value"], mask=whole.is_null())


def amounts(texts: pa.Array) -> pa.Array:
    """Of PostgreSQL's money, spelled -$1,234.50."""
    return pc.replace_substring_regex(texts, "[$,]", "")


def bits(texts: pa.Array) -> pa.Array:
    """Little-endian, without high bytes that are zero."""

    def packed(text: str) -> bytes:
        number = int(text or "0", 2)
        return number.to_bytes((number.bit_length() + 7) // 8, "little")

    return _patched(pa.nulls(len(texts), BYTES), pc.match_substring_regex(texts, "^[01]*$"), texts, packed)


def bits_of_numbers(length: int, texts: pa.Array) -> pa.Array:
    """Of MySQL's BIT, which travels as a number. Little-endian, in as many bytes as the column has."""
    numbers = texts.fill_null("0").cast(pa.uint64()).to_numpy().astype("<u8")
    size = (length + 7) // 8
    octets = numbers.view(np.uint8).reshape(-1, 8)[:, :size].flatten()
    return pc.if_else(texts.is_valid(), from_octets(octets, np.full(len(texts), size)), None)


def _unpacked(values: pa.Array, start: int, layout: str) -> NDArray[Any]:
    """The number at one place in each value, or zero where a value is NULL or too short."""
    size = np.dtype(layout).itemsize
    parts = pc.binary_slice(values.cast(BYTES), start, start + size)
    whole = pc.if_else(as_mask(pc.equal(pc.binary_length(parts), size)), parts, literal(bytes(size)))
    return np.frombuffer(contents(whole), layout)


def _wkb_and_srid(stored: pa.Array) -> list[pa.Array]:
    """MySQL stores four bytes of SRID before the WKB. An SRID of zero means that there is none."""
    srids = _unpacked(stored, 0, "<i4")
    return [pc.binary_replace_slice(stored, 0, 4, b""), pa.array(srids, mask=srids == 0)]


def geometries(stored: pa.Array) -> pa.Array:
    return pa.StructArray.from_arrays(_wkb_and_srid(stored), ["wkb", "srid"], mask=stored.is_null())


def points(stored: pa.Array) -> pa.Array:
    """After the SRID come a byte order, which is always little-endian, four bytes of type, and two doubles."""
    members = [pa.array(_unpacked(stored, 9, "<f8")), pa.array(_unpacked(stored, 17, "<f8")), *_wkb_and_srid(stored)]
    is_point = as_mask(pc.equal(pc.binary_length(stored), 25))
    return pa.StructArray.from_arrays(members, ["x", "y", "wkb", "srid"], mask=pa.array(~is_point))


def days(dates: pa.Array) -> pa.Array:
    numbers = dates.view(pa.int32())
    return pc.if_else(pc.equal(pc.abs(numbers), np.iinfo(np.int32).max), None, numbers)


def times(digits: int, texts: pa.Array) -> pa.Array:
    """Since midnight, in units of so many digits of a second."""
    parts = _Parts(texts, _CLOCK)
    unit = 10 ** (9 - digits)
    seconds = parts.seconds()
    nanos = parts.number("fraction", 9)
    unfit = parts.unmatched | (nanos % unit != 0) | (seconds > _DAY)
    return pa.array(seconds * 10**digits + nanos // unit, mask=unfit)


def timestamps(digits: int, moments: pa.Array) -> pa.Array:
    """Since 1970, in units of so many digits of a second."""
    numbers = moments.view(pa.int64()).fill_null(0).to_numpy()
    unit = 1000 if digits == 3 else 1
    infinite = np.abs(numbers) == _LARGEST
    counts = np.where(infinite, np.where(numbers > 0, _END_OF_TIME, _START_OF_TIME), numbers) // unit
    return pa.array(counts, mask=as_mask(moments.is_null()) | (~infinite & (numbers % unit != 0)))


def _fraction(digits: pa.Array, width: int) -> pa.Array:
    return pc.utf8_rtrim(_concat(".", pc.utf8_rpad(digits, width, "0")), ".")


def zoned_times(texts: pa.Array) -> pa.Array:
    parts = _Parts(texts, _CLOCK + _ZONE)
    seconds = (parts.seconds() - parts.signs() * parts.seconds("zone_")) % _DAY
    clock = pa.array(seconds.astype(np.int32), pa.time32("s")).cast(pa.string())
    return _concat(clock, _fraction(parts.text("fraction"), 0), "Z")


def zoned_timestamps(digits: int, texts: pa.Array) -> pa.Array:
    parts = _Parts(
        texts, r"(?P<day>\d{4,}-\d\d-\d\d) (?P<clock>\d\d:\d\d:\d\d)(?:\.(?P<fraction>\d+))?\+00(?P<era> BC)?"
    )
    day = _concat(parts.text("day"), parts.text("era"))
    day = _patched(day, pc.greater(pc.binary_length(day), 10), day, _far_day)
    spelled = _concat(day, "T", parts.text("clock"), _fraction(parts.text("fraction"), digits), "Z")
    named = pa.array(_NAMED_MOMENTS.values()).take(pc.index_in(texts, pa.array(_NAMED_MOMENTS.keys())))
    return pc.coalesce(spelled, named)


def _far_day(day: str) -> str:
    """ISO 8601 counts 1 BC as year 0, and signs a year of more than four digits."""
    year, rest = re.split("(?=-)", day.removesuffix(" BC"), maxsplit=1)
    number = 1 - int(year) if day.endswith("BC") else int(year)
    return f"{number:+05}{rest}" if number else f"0000{rest}"


def durations(texts: pa.Array) -> pa.Array:
    """Microseconds, with every month counted as an average one."""
    parts = _Parts(texts, f"{_SPAN}(?:(?P<sign>[-+])?{_CLOCK})?")
    months = parts.number("years") * 12 + parts.number("months")
    nanos = parts.number("fraction", 9)
    seconds = months * int(_DAYS_PER_MONTH * _DAY) + parts.number("days") * _DAY + parts.signs() * parts.seconds()
    unfit = parts.unmatched | (nanos % 1000 != 0) | (np.abs(seconds) >= _LARGEST // 10**6)
    return pa.array(seconds * 10**6 + parts.signs() * (nanos // 1000), mask=unfit)
