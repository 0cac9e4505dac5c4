"""Avro's binary encoding, and schemas as Confluent's converter derives them from Kafka Connect's."""

import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tailrace.model.errors import TableError
from tailrace.targets.kafka.connect import BYTES, DECIMAL, Encoding, Schema, joined, literal, ragged

_TYPES = {"int16": "int", "int32": "int", "int64": "long"}
_FLOATS = {"float": "<f4", "double": "<f8"}


class AvroEncoding(Encoding):
    def _optional(self, encoded: pa.Array | pa.Scalar) -> pa.Array | pa.Scalar:
        return pc.coalesce(joined([b"\2", encoded]), literal(b"\0"))

    def _struct(self, schema: Schema, members: Sequence[pa.Array | pa.Scalar]) -> pa.Array | pa.Scalar:
        return joined(members)

    def _array(self, items: pa.Array, counts: NDArray[np.int64]) -> pa.Array:
        return pc.if_else(
            counts > 0, joined([_longs(counts), pc.binary_join(items, literal(b"")), b"\0"]), literal(b"\0")
        )

    def _primitive(self, type_: str, values: pa.Array) -> pa.Array:
        if type_ in ("string", "bytes"):
            return joined([_longs(pc.binary_length(values).fill_null(0).to_numpy()), values])
        if type_ == "boolean":
            return pc.if_else(values, literal(b"\1"), literal(b"\0"))
        numbers = values.fill_null(0).to_numpy()
        if type_ in _FLOATS:
            octets = numbers.astype(_FLOATS[type_])
            fixed = pa.Array.from_buffers(pa.binary(octets.itemsize), len(octets), [None, pa.py_buffer(octets)])
            return fixed.cast(BYTES)
        return _longs(numbers)


def _longs(numbers: NDArray[np.int64]) -> pa.Array:
    """Zigzag, then seven bits to a byte, the top bit saying that more follow."""
    numbers = numbers.astype(np.int64)
    zigzag = ((numbers << 1) ^ (numbers >> 63)).view(np.uint64)
    rest = zigzag[:, None] >> np.arange(0, int(zigzag.max(initial=1)).bit_length(), 7, dtype=np.uint64)
    kept = rest > 0
    kept[:, 0] = True
    return ragged(np.where(rest > 0x7F, rest | 0x80, rest).astype(np.uint8), kept)


def avro_name(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_]|^(?=[0-9])|^$", "_", name)


def avro_schema(schema: Schema) -> str:
    """Spelled as Java's Avro library would. Confluent's converter finds a schema's version by that text."""
    return json.dumps(_describe(schema, set(), ""), separators=(",", ":"), ensure_ascii=False)


def first_spelling(text: str) -> str:
    """Respells a key's schema as release 0.1.0 did, which escaped every character outside ASCII."""
    return json.dumps(json.loads(text), separators=(",", ":"))


def _member(schema: Schema, defined: set[str], enclosing: str) -> Any:
    described = _describe(schema, defined, enclosing)
    return ["null", described] if schema.optional else described


def _describe(schema: Schema, defined: set[str], enclosing: str) -> Any:
    """A record's namespace goes without saying where it is the `enclosing` one."""
    facts: dict[str, Any] = {"type": _TYPES.get(schema.type, schema.type)}
    name = schema.name
    parameters = dict(schema.parameters)
    if schema.fields:
        name = ".".join(map(avro_name, name.split(".")))
        namespace, _, short = name.rpartition(".")
        if name in defined:
            return short if namespace == enclosing else name
        defined.add(name)
        facts = {"type": "record", "name": short}
        if namespace != enclosing:
            facts["namespace"] = namespace
        facts["fields"] = _fields(schema, defined, namespace)
    elif schema.items:
        facts["items"] = _member(schema.items, defined, enclosing)
    elif name == DECIMAL:
        scale = int(parameters["scale"])
        facts |= {"scale": scale, "precision": max(int(parameters.get("connect.decimal.precision", 64)), scale)}
    more = {
        "connect.doc": schema.doc,
        "connect.version": schema.version,
        "connect.parameters": parameters,
        "connect.name": name,
        "connect.type": schema.type == "int16" and schema.type,
        "logicalType": name == DECIMAL and "decimal",
    }
    facts |= {key: fact for key, fact in more.items() if fact}
    return facts if len(facts) > 1 else facts["type"]


def _fields(schema: Schema, defined: set[str], namespace: str) -> list[dict[str, Any]]:
    fields = []
    originals = dict[str, str]()
    for name, inner in schema.fields:
        if (twin := originals.setdefault(avro_name(name), name)) != name:
            raise TableError(f"Columns {twin} and {name} would both be {avro_name(name)} in Avro.", "Use `rename`.")
        default = {"default": None} if inner.optional else {}
        fields.append({"name": avro_name(name), "type": _member(inner, defined, namespace), **default})
    return fields
