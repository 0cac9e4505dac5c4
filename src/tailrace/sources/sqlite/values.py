"""Spells SQLite's values. Any column can hold any value, so one that does not fit its type keeps its own text."""

import marshal
import re
from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal
from typing import Any

import pyarrow as pa

from tailrace.model.batch import Rows
from tailrace.model.errors import TableError
from tailrace.model.schema import Column, Kind, Type
from tailrace.model.source import CHUNK_BYTES

Value = int | float | str | bytes
Record = tuple[Any, ...]

# Text that a target would not reject, but read as some value of the column's type.
_NUMBER = re.compile(r"(?i)\s*[-+]*(?:nan(?:\(\w*\))?|inf|infinity|0[xob][\w.+-]*|[\d_.]+(?:e[-+]?[\d_]*)?)\s*")
_TRUTH = re.compile(r"(?i)\s*(?:t|tr|tru|true|f|fa|fal|fals|false|y|ye|yes|n|no|on|of|off)\s*")

_STORAGE_CLASSES = {int: "an integer", float: "a real number", str: "a text", bytes: "a blob"}


class _Misleading(Exception):
    """A target would store another value in this one's place, with no error."""


def gather(records: Iterable[Record]) -> list[Record]:
    """About a chunk's worth."""
    taken = []
    size = 0
    for record in records:
        taken.append(record)
        size += len(marshal.dumps(record)) + 16 * len(record)
        if size >= CHUNK_BYTES:
            break
    return taken


def spell(table: str, columns: Sequence[Column], values: Iterable[Sequence[Value | None]], length: int) -> Rows:
    """`values` has those of each column."""
    cells = {}
    for column, stored in zip(columns, values, strict=False):
        speller = _speller(column.type)
        name = f"{table}.{column.name}"
        try:
            cells[column.name] = pa.array([None if v is None else speller(v) for v in stored], pa.string())
        except UnicodeError:
            fix = "Correct the value, or list the column under `exclude`; then reload the table."
            raise TableError(f"{name} holds text that is not UTF-8.", fix) from None
        except _Misleading as error:
            message = (
                f"{name} is {column.type} but holds {_STORAGE_CLASSES[type(error.args[0])]} that a target would alter."
            )
            fix = f"Correct the value, or set `as_text: [{name}]` on the source; then reload the table."
            raise TableError(message, fix) from None
    return Rows(length, cells)


def _speller(type_: Type) -> Callable[[Value], str]:
    if type_.kind in (Kind.INT, Kind.DECIMAL):
        return lambda value: _decimal(value, type_.scale)
    return {Kind.FLOAT: _number, Kind.BOOL: _truth, Kind.BINARY: _binary}.get(type_.kind, _text)


def _text(value: Value) -> str:
    if isinstance(value, bytes):
        return f"\\x{value.hex()}"
    if isinstance(value, float):
        return repr(value).removesuffix(".0").replace("inf", "Infinity")
    return str(value)


def _number(value: Value) -> str:
    if isinstance(value, str) and _NUMBER.fullmatch(value):
        raise _Misleading(value)
    return _text(value)


def _decimal(value: Value, scale: int | None) -> str:
    """Never with an exponent, which would hide a fraction from a target's check."""
    if isinstance(value, str | bytes) or (isinstance(value, int) and not scale):
        return _number(value)
    whole, _, fraction = f"{Decimal(_text(value)):f}".partition(".")
    if scale is not None and whole[-1].isdigit():
        if len(fraction) > scale:
            raise _Misleading(value)
        fraction = fraction.ljust(scale, "0")
    return f"{whole}.{fraction}" if fraction else whole


def _truth(value: Value) -> str:
    if isinstance(value, str) and _TRUTH.fullmatch(value):
        raise _Misleading(value)
    if value in (0, 1):
        return "t" if value else "f"
    return _number(value)


def _binary(value: Value) -> str:
    if isinstance(value, str) and "\\" in value:
        raise _Misleading(value)
    return _text(value)
