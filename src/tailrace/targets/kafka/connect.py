"""Kafka Connect's data model, in which Debezium describes its messages, and what an encoding of it must do."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tailrace.model.batch import Mask

BYTES = pa.large_binary()
DECIMAL = "org.apache.kafka.connect.data.Decimal"


@dataclass(frozen=True)
class Schema:
    type: str
    name: str = ""
    version: int | None = None
    optional: bool = False
    parameters: tuple[tuple[str, str], ...] = ()
    fields: tuple[tuple[str, "Schema"], ...] = ()
    items: "Schema | None" = None
    doc: str = ""


@dataclass(frozen=True)
class Encoded:
    """Values that `Encoding.encode` has already given."""

    values: pa.Array


Value: TypeAlias = "pa.Array | pa.Scalar | Encoded | Mapping[str, Value]"
"""A column, one value for every row, or a struct's fields by name."""


class Encoding(ABC):
    """Turns a column of values into a column of bytes. It has no state."""

    def encode(self, schema: Schema, value: Value) -> pa.Array | pa.Scalar:
        """NULL stays NULL."""
        if isinstance(value, Encoded):
            return value.values
        if isinstance(value, Mapping):
            return self._struct(schema, [self._member(inner, value[name]) for name, inner in schema.fields])
        if isinstance(value, pa.Scalar):
            return _constant(type(self), schema, value.as_py())
        if value.null_count == len(value):
            return pa.nulls(len(value), BYTES)
        if schema.fields:
            encoded = self.encode(schema, {name: value.field(name) for name, _ in schema.fields})
        elif schema.items:
            counts = pc.list_value_length(value).fill_null(0).to_numpy()
            items = self._member(schema.items, value.flatten())
            encoded = self._array(pa.LargeListArray.from_arrays(offsets_of(counts), items), counts)
        else:
            encoded = self._primitive(schema.type, value)
        return pc.if_else(value.is_valid(), encoded, None) if value.null_count != encoded.null_count else encoded

    def _member(self, schema: Schema, value: Value) -> pa.Array | pa.Scalar:
        encoded = self.encode(schema, value)
        return self._optional(encoded) if schema.optional else encoded

    @abstractmethod
    def _optional(self, encoded: pa.Array | pa.Scalar) -> pa.Array | pa.Scalar: ...

    @abstractmethod
    def _struct(self, schema: Schema, members: Sequence[pa.Array | pa.Scalar]) -> pa.Array | pa.Scalar: ...

    @abstractmethod
    def _array(self, items: pa.Array, counts: NDArray[np.int64]) -> pa.Array: ...

    @abstractmethod
    def _primitive(self, type_: str, values: pa.Array) -> pa.Array:
        """What it gives for NULL does not matter."""


@lru_cache(4096)
def _constant(encoding: type[Encoding], schema: Schema, value: str | int | None) -> pa.Scalar:
    """Most recur in every batch, and a small batch has more of them than it has columns."""
    return encoding().encode(schema, pa.array([value]))[0]


def literal(value: bytes) -> pa.Scalar:
    return pa.scalar(value, BYTES)


def joined(parts: Iterable[pa.Array | pa.Scalar | bytes]) -> pa.Array | pa.Scalar:
    """Row by row. Neighbouring constants are joined first, once."""
    merged: list[pa.Array | pa.Scalar | bytes] = []
    for part in parts:
        part = part.as_py() if isinstance(part, pa.Scalar) and part.is_valid else part
        if isinstance(part, bytes) and merged and isinstance(merged[-1], bytes):
            merged[-1] += part
        else:
            merged.append(part)
    columns = [literal(part) if isinstance(part, bytes) else part.cast(BYTES) for part in merged]
    return pc.binary_join_element_wise(*columns, literal(b""))


def offsets_of(lengths: NDArray[np.int64]) -> NDArray[np.int64]:
    return np.concatenate([np.zeros(1, np.int64), np.cumsum(lengths, dtype=np.int64)])


def from_octets(octets: NDArray[np.uint8], lengths: NDArray[np.int64]) -> pa.Array:
    return pa.Array.from_buffers(BYTES, len(lengths), [None, pa.py_buffer(offsets_of(lengths)), pa.py_buffer(octets)])


def ragged(octets: NDArray[np.uint8], kept: Mask) -> pa.Array:
    """One value for each row of a matrix, made of the bytes that are kept."""
    return from_octets(octets[kept], kept.sum(axis=1))


def contents(values: pa.Array) -> memoryview:
    """The bytes of all values, end to end."""
    _, offsets, octets = values.buffers()
    ends = np.frombuffer(offsets, np.int64, len(values) + 1, 8 * values.offset)
    return memoryview(octets or b"")[ends[0] : ends[-1]]
