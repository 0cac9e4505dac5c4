"""Finds the JSON documents that MySQL's own JSON type would change, as it reads every fraction as a double."""

import json
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tailrace.model.batch import Mask, as_mask


def _fraction(text: str) -> None:
    if Decimal(repr(float(text))) != Decimal(text):
        raise ValueError(text)


def _whole(text: str) -> None:
    if not -(1 << 63) <= int(text) < 1 << 64:
        _fraction(text)


def rounded(documents: pa.Array) -> Mask:
    """Only a number of over 15 digits, or with a long exponent, can be."""
    found = as_mask(pc.match_substring_regex(documents, r"[\d.]{16}|\d[eE][-+]?\d{3}")).copy()
    for row in np.flatnonzero(found).tolist():
        try:
            json.loads(documents[row].as_py(), parse_float=_fraction, parse_int=_whole)
        except (ValueError, RecursionError):
            continue
        found[row] = False
    return found
