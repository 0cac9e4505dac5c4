"""Canonical text to JSON text, a column at a time."""

import json
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tailrace.model.batch import Rows, constant
from tailrace.model.schema import Column, Kind, Type

_NUMBER = r"^-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?$"
_BACKSLASH = ord("\\")
_QUOTE = ord('"')


def joined(texts: pa.Array) -> pa.Buffer:
    """The bytes of all the values of a string array, end to end, without a copy."""
    _, offsets, data = texts.buffers()
    if not len(texts) or data is None:
        return pa.py_buffer(b"")
    bounds = np.frombuffer(offsets, np.int32, len(texts) + 1, 4 * texts.offset)
    return data.slice(int(bounds[0]), int(bounds[-1] - bounds[0]))


def json_strings(texts: pa.Array) -> pa.Array:
    """Each text as a JSON string, with its quotes. NULL stays NULL."""
    data = np.frombuffer(joined(texts), np.uint8)
    special = np.unique(data[(data < 0x20) | (data == _QUOTE) | (data == _BACKSLASH)])
    # The backslash, which is the highest, must be escaped before the others add more of it.
    for character in map(chr, special[::-1]):
        texts = pc.replace_substring(texts, character, json.dumps(character)[1:-1])
    return pc.binary_join_element_wise('"', texts, '"', "")


def json_values(texts: pa.Array, type_: Type) -> pa.Array:
    """Booleans and numbers (with every digit) as such; all else, NaN included, as strings. NULL stays NULL."""
    if type_.kind is Kind.BOOL:
        spelled = pa.array(["true", "false"]).take(pc.index_in(texts, pa.array(["t", "f"])))
        return spelled if spelled.null_count == texts.null_count else pc.coalesce(spelled, json_strings(texts))
    if type_.kind in (Kind.INT, Kind.DECIMAL, Kind.FLOAT):
        plain = pc.match_substring_regex(texts, _NUMBER)
        return pc.if_else(plain, texts, json_strings(texts)) if plain.false_count else texts
    return json_strings(texts)


def json_objects(members: Mapping[str, pa.Array], length: int, end: str = "") -> pa.Array:
    """One object per row, followed by `end`, from columns that hold JSON text. NULL becomes null."""
    if not members:
        return constant("{}" + end, length)
    pieces: list[str | pa.Array] = []
    for name, values in members.items():
        pieces += [("," if pieces else "{") + json.dumps(name, ensure_ascii=False) + ":", values]
    return pc.binary_join_element_wise(*pieces, "}" + end, "", null_handling="replace", null_replacement="null")


def json_lines(rows: Rows, columns: Sequence[Column]) -> pa.Buffer:
    """UTF-8, one object to a line. The result must be smaller than 2 GB."""
    members = {column.name: json_values(rows.column(column.name), column.type) for column in columns}
    return joined(json_objects(members, len(rows), "\n"))
