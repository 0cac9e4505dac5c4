"""IBM i's dates, times and timestamps, which records hold as EBCDIC text, as canonical text."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tailrace.formats.mainframe.blocks import Block, Decoded, slices
from tailrace.model.batch import Mask

DATE_FORMATS = {
    "ISO": "yyyy-mm-dd",
    "JIS": "yyyy-mm-dd",
    "USA": "mm/dd/yyyy",
    "EUR": "dd.mm.yyyy",
    "MDY": "mm/dd/yy",
    "DMY": "dd/mm/yy",
    "YMD": "yy/mm/dd",
    "JUL": "yy/ddd",
}
"""Any separator will do. A year of two digits lies between 1940 and 2039."""

_A = 0xC1
_P = 0xD7

Numbers = NDArray[np.int64]


def _numbers(block: Block, pattern: str, letters: str) -> tuple[list[Numbers], Mask]:
    """The number under each of the pattern's letters, and the rows where one has something other than digits."""
    numbers = []
    invalid = np.zeros(len(block), np.bool_)
    for letter in letters:
        number = np.zeros(len(block), np.int64)
        for place in (place for place, found in enumerate(pattern) if found == letter):
            digit = block[:, place] ^ 0xF0
            number = number * 10 + digit
            invalid = invalid | (digit > 9)
        numbers.append(number)
    return numbers, invalid


def _days(block: Block, pattern: str) -> tuple[Numbers, Mask]:
    """Since 1970."""
    (year, month, day), invalid = _numbers(block, pattern, "ymd")
    if pattern.count("y") == 2:
        year += np.where(year < 40, 2000, 1900)
    if "m" in pattern:
        months = month - 1
        span = 1
    else:
        # A Julian date counts its days from January, through twelve months.
        months = month
        span = 12
    first = _first_day(year, months)
    following = _first_day(year, months + span)
    invalid |= (year < 1) | (months < 0) | (months > 11) | (day < 1) | (day > following - first)
    return np.where(invalid, 0, first + day - 1), invalid


def _first_day(year: Numbers, months: Numbers) -> Numbers:
    """Returns the day, counted from 1970, that is so many whole months into the year."""
    return ((year - 1970) * 12 + months).astype("M8[M]").astype("M8[D]").view(np.int64)


def _spell_days(days: Numbers) -> pa.Array:
    return pa.array(days.astype(np.int32), pa.date32()).cast(pa.string())


def _clock(hour: Numbers, minute: Numbers, second: Numbers) -> Decoded:
    text = np.full((len(hour), 8), ord(":"), np.uint8)
    for place, number in ((0, hour), (3, minute), (6, second)):
        text[:, place] = number // 10 % 10 + 48
        text[:, place + 1] = number % 10 + 48
    return Decoded(slices(text), (minute > 59) | (second > 59) | (hour * 3600 + minute * 60 + second > 86400))


def dates(block: Block, format_: str) -> Decoded:
    days, invalid = _days(block, DATE_FORMATS[format_])
    return Decoded(_spell_days(days), invalid)


def times(block: Block, format_: str) -> Decoded:
    """24.00.00 stays, as the end of a day."""
    (hour, minute, second), invalid = _numbers(block, "hh:mm" if format_ == "USA" else "hh.mm.ss", "hms")
    if format_ == "USA":
        afternoon = block[:, 6] == _P
        invalid |= (hour > 12) | ~(afternoon | (block[:, 6] == _A))
        # 00:00 AM is the start of a day, and 12:00 AM its end.
        hour = np.where((hour == 12) & (minute == 0) & ~afternoon, 24, hour % 12 + 12 * afternoon)
    values, impossible = _clock(hour, minute, second)
    return Decoded(values, invalid | impossible)


def timestamps(block: Block) -> Decoded:
    """With all of up to twelve digits of a second. The end of a day becomes the start of the next."""
    days, invalid = _days(block, DATE_FORMATS["ISO"])
    (hour, minute, second), odd = _numbers(block[:, 11:], "hh.mm.ss", "hms")
    digits = block[:, 20:] ^ 0xF0
    ending = (hour == 24) & (minute == 0) & (second == 0)
    clock, impossible = _clock(np.where(ending, 0, hour), minute, second)
    invalid |= odd | impossible | (digits > 9).any(axis=1) | (ending & digits.any(axis=1))
    fraction = np.column_stack([np.full(len(block), ord("."), np.uint8), (digits & 15) + 48])
    fraction_text = pc.ascii_rtrim(pc.ascii_rtrim(slices(fraction), "0"), ".")
    return Decoded(pc.binary_join_element_wise(_spell_days(days + ending), " ", clock, fraction_text, ""), invalid)
