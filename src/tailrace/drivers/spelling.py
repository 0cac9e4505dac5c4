"""Canonical text of the Python values that DB-API drivers return, a column at a time."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime, time, timedelta
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tailrace.model.batch import Rows
from tailrace.model.errors import TableError
from tailrace.model.schema import Column, Kind, Type

Speller = Callable[[Sequence[Any], Type], pa.Array]

_CLOCKED = (Kind.TIME, Kind.TIMETZ, Kind.TIMESTAMP, Kind.TIMESTAMPTZ)
_NOT_FINITE = {"inf": "Infinity", "-inf": "-Infinity", "nan": "NaN"}


def spell(values: Sequence[Any], type_: Type) -> pa.Array:
    """A date or time may also be given as ISO text, which keeps digits that Python's types cannot."""
    texts = _at_once(values, type_)
    if texts is None:
        texts = pa.array([None if value is None else _text(value, type_) for value in values], pa.string())
    if type_.kind in _CLOCKED:
        texts = pc.replace_substring_regex(texts, r"(?:(\.\d*[1-9])0*|\.0*)( ?[-+]\d\d(?::\d\d)*| BC)?$", r"\1\2")
        if type_.kind in (Kind.TIMETZ, Kind.TIMESTAMPTZ):
            texts = pc.replace_substring_regex(texts, r" ?([-+]\d\d):00$", r"\1")
    return texts


def spell_records(columns: Sequence[Column], records: Sequence[Sequence[Any]], speller: Speller = spell) -> Rows:
    """Each record starts with the values of these columns."""
    cells = {}
    for column, values in zip(columns, zip(*records, strict=True) if records else [()] * len(columns), strict=False):
        try:
            cells[column.name] = speller(values, column.type)
        except (ArithmeticError, ValueError, TypeError) as error:
            what = "text that is not valid Unicode" if isinstance(error, UnicodeError) else f"no valid {column.type}"
            fix = "Correct the value, or list the column under `exclude`."
            raise TableError(f"Column {column.name} holds {what} in some row.", fix) from None
    return Rows(len(records), cells)


def _at_once(values: Sequence[Any], type_: Type) -> pa.Array | None:
    """The common cases, in which Arrow's own text is the canonical one."""
    found = set(map(type, values)) - {type(None)}
    if found <= {str} and type_.kind in (Kind.TEXT, Kind.JSON, Kind.DATE, *_CLOCKED):
        return pa.array(values, pa.string())
    if found == {str} and type_.kind in (Kind.INT, Kind.DECIMAL):
        texts = pa.array(values, pa.string())
        decimals = rf"\.\d{{{type_.scale}}}" if type_.scale else ""
        canonical = pc.match_substring_regex(texts, rf"^(0|-?[1-9]\d*){decimals}$")
        return texts if pc.all(canonical).as_py() else None
    if found == {int} and type_.kind is Kind.INT:
        with suppress(OverflowError):
            return pa.array(values, pa.int64()).cast(pa.string())
    if found == {datetime} and type_.kind is Kind.TIMESTAMP:
        return pa.array(values, pa.timestamp("us")).cast(pa.string())
    return None


def _text(value: Any, type_: Type) -> str:
    match type_.kind:
        case Kind.BOOL if value in (0, 1):
            return "t" if value else "f"
        case Kind.INT | Kind.DECIMAL if not isinstance(value, bytes):
            return _decimal(int(value) if isinstance(value, bool) else value, type_.scale)
        case Kind.FLOAT:
            number = float(value)
            # Only if nothing is lost: some drivers call a double a float.
            with np.errstate(over="ignore"):
                single = type_.precision == 32 and float(np.float32(number)) == number
            text = repr(float(str(np.float32(number))) if single else number)
            return _NOT_FINITE.get(text) or text.removesuffix(".0")
        case Kind.UUID:
            return str(value).lower()
    match value:
        case bytes() | bytearray() | memoryview():
            return r"\x" + value.hex()
        case datetime() if type_.kind is Kind.TIMESTAMPTZ:
            return (value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC)).isoformat(" ")
        case time():
            return value.isoformat()
        case timedelta() if type_.kind is Kind.TIME:  # MySQL's, which may be negative or more than a day.
            return interval(0, 0, value // timedelta(microseconds=1) * 1000)
        case timedelta():
            return interval(0, value.days, value.seconds * 10**9 + value.microseconds * 1000)
        case dict() | list():
            return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


def _decimal(value: Any, scale: int | None) -> str:
    """With as many decimals as the scale, and more if the value has more."""
    number = Decimal(str(value))
    if not number.is_finite():
        return str(number)
    whole, _, fraction = format(number if number else abs(number), "f").partition(".")
    fraction = fraction.rstrip("0").ljust(scale or 0, "0")
    return f"{whole}.{fraction}" if fraction else whole


def interval(months: int, days: int, nanoseconds: int) -> str:
    sign = -1 if months < 0 else 1
    counts = ((sign * (abs(months) // 12), "year"), (sign * (abs(months) % 12), "mon"), (days, "day"))
    parts = [f"{count} {unit}{'' if count == 1 else 's'}" for count, unit in counts if count]
    if nanoseconds or not parts:
        seconds, fraction = divmod(abs(nanoseconds), 10**9)
        lead = ""
        if nanoseconds < 0:
            lead = "-"
        elif parts and parts[-1].startswith("-"):
            lead = "+"
        clock = f"{lead}{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"
        parts.append(clock + f".{fraction:09}".rstrip(".0"))
    return " ".join(parts)
