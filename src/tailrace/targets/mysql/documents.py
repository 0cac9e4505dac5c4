"""Keeps the numbers of JSON documents exact, though MySQL's JSON parser reads every fraction as a double."""

import json
import re
from collections.abc import Iterator
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tailrace.drivers.mysql.connection import literal
from tailrace.model.batch import Mask, as_mask

_MAX_DIGITS = 65
_MAX_SCALE = 30
_SUSPECT = r"[\d.]{16}|\d[eE][-+]?\d{3}|\.\d+0\b|0\.0000"


class _Number(str):
    """A number as the document spells it."""

    @property
    def is_decimal(self) -> bool:
        digits = re.fullmatch(r"-?(\d+)(?:\.(\d+))?", self)
        if not digits:
            return False
        fraction = digits[2] or ""
        return len(fraction) <= _MAX_SCALE and len(digits[1] + fraction) <= _MAX_DIGITS

    @property
    def survives(self) -> bool:
        """Says whether the parser keeps its value and, where it could be a decimal, its spelling too."""
        if self.lstrip("-").isdigit() and len(self) <= 20 and -(1 << 63) <= int(self) < 1 << 64:
            return True
        return repr(float(self)) == self if self.is_decimal else Decimal(repr(float(self))) == Decimal(self)


def _numbers(value: object, path: str) -> Iterator[tuple[str, _Number]]:
    if isinstance(value, _Number):
        yield path, value
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _numbers(item, f"{path}[{index}]")
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _numbers(item, f"{path}.{json.dumps(key, ensure_ascii=False)}")


def _at_risk(documents: pa.Array) -> Iterator[tuple[int, list[tuple[str, _Number]]]]:
    """By row, the numbers that the parser would change, each with its path. The server refuses what is no JSON."""
    for row in np.flatnonzero(as_mask(pc.match_substring_regex(documents, _SUSPECT))).tolist():
        try:
            document = json.loads(documents[row].as_py(), parse_float=_Number, parse_int=_Number)
            found = [(path, number) for path, number in _numbers(document, "$") if not number.survives]
        except (ValueError, RecursionError):
            continue
        if found:
            yield row, found


def rounded(documents: pa.Array) -> Mask:
    """Finds the documents with a number that neither a double nor a decimal can hold."""
    found = np.zeros(len(documents), np.bool_)
    for row, numbers in _at_risk(documents):
        found[row] = not all(number.is_decimal for _, number in numbers)
    return found


def with_decimals(documents: pa.Array, constants: pa.Array) -> pa.Array:
    """Returns the documents' SQL constants, with those numbers put back as decimals."""
    exact = {
        row: "".join(f", {literal(path)}, {number}" for path, number in numbers if number.is_decimal)
        for row, numbers in _at_risk(documents)
    }
    if not any(exact.values()):
        return constants
    spelled = enumerate(constants.to_pylist())
    return pa.array([f"JSON_SET({sql}{exact[row]})" if exact.get(row) else sql for row, sql in spelled], pa.string())
