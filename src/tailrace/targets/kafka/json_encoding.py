"""JSON as Kafka Connect's converter writes it. The bytes matter: those of a key choose its partition."""

import base64
import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tailrace.formats.json_lines import json_strings
from tailrace.model.batch import as_mask
from tailrace.targets.kafka.connect import BYTES, Encoding, Schema, contents, from_octets, joined, literal

_PADDING = pa.array([b"", b"\0", b"\0\0"], BYTES)


class JsonEncoding(Encoding):
    def _optional(self, encoded: pa.Array | pa.Scalar) -> pa.Array | pa.Scalar:
        return pc.coalesce(encoded, literal(b"null"))

    def _struct(self, schema: Schema, members: Sequence[pa.Array | pa.Scalar]) -> pa.Array | pa.Scalar:
        parts: list[pa.Array | pa.Scalar | bytes] = []
        for (name, _), member in zip(schema.fields, members, strict=True):
            parts += [f"{',' if parts else '{'}{_string(name)}:".encode(), member]
        return joined([*parts, b"}"])

    def _array(self, items: pa.Array, counts: NDArray[np.int64]) -> pa.Array:
        return joined([b"[", pc.binary_join(items, literal(b",")), b"]"])

    def _primitive(self, type_: str, values: pa.Array) -> pa.Array:
        if type_ == "string":
            return _strings(values)
        if type_ == "bytes":
            return joined([b'"', _base64(values), b'"'])
        text = values.cast(pa.large_string()).cast(BYTES)
        if type_ in ("float", "double"):
            text = pc.if_else(pc.match_substring_regex(text, "[.e]"), text, joined([text, b".0"]))
            unbounded = pc.if_else(pc.less(values, 0), literal(b'"-Infinity"'), literal(b'"Infinity"'))
            return pc.if_else(pc.is_finite(values), text, pc.if_else(pc.is_nan(values), literal(b'"NaN"'), unbounded))
        return text


def _string(text: str) -> str:
    def escape(match: re.Match[str]) -> str:
        units = match[0].encode("utf-16-be").hex(" ", 2).upper().split()
        return json.dumps(match[0])[1:-1] if match[0] in '"\\\b\f\n\r\t' else "".join(rf"\u{unit}" for unit in units)

    return '"' + re.sub(r'["\\\x00-\x1f\U00010000-\U0010ffff]', escape, text) + '"'


def _strings(texts: pa.Array) -> pa.Array:
    """Java's writer differs in two ways: its hex digits are capitals, and it escapes beyond the basic plane."""
    strings = json_strings(texts.cast(pa.string())).cast(BYTES)
    octets = np.frombuffer(contents(texts.cast(BYTES)), np.uint8)
    if not ((octets < 0x20) | (octets >= 0xF0)).any():
        return strings
    rare = as_mask(pc.match_substring_regex(texts, r"[\x0b\x0e-\x1f\x{10000}-\x{10ffff}]"))
    return pc.replace_with_mask(strings, rare, pa.array(map(_string, texts.filter(rare).to_pylist()), BYTES))


def _base64(values: pa.Array) -> pa.Array:
    """With every value padded to whole groups of three bytes, one call encodes them all."""
    values = values.cast(BYTES).fill_null(b"")
    lengths = pc.binary_length(values).to_numpy()
    padding = -lengths % 3
    octets = np.frombuffer(base64.b64encode(contents(joined([values, _PADDING.take(padding)]))), np.uint8).copy()
    sizes = (lengths + padding) // 3 * 4
    ends = np.cumsum(sizes)
    octets[ends[padding > 0] - 1] = octets[ends[padding > 1] - 2] = ord("=")
    return from_octets(octets, sizes)


def with_schema(schema: Schema) -> tuple[bytes, bytes]:
    """What goes before and after a payload."""
    text = json.dumps(_describe(schema), separators=(",", ":"), ensure_ascii=False)
    return f'{{"schema":{text},"payload":'.encode(), b"}"


def _describe(schema: Schema) -> dict[str, Any]:
    facts = {
        "type": schema.type,
        "items": schema.items and _describe(schema.items),
        "fields": [{**_describe(inner), "field": name} for name, inner in schema.fields] or None,
        "optional": schema.optional,
        "name": schema.name or None,
        "version": schema.version,
        "doc": schema.doc or None,
        "parameters": dict(schema.parameters) or None,
    }
    return {name: fact for name, fact in facts.items() if fact is not None}
