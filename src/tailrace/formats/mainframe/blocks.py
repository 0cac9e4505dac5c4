"""A block holds one fixed-width field of many records: a row of bytes for each."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tailrace.model.batch import Indices, Mask

Block = NDArray[np.uint8]


class Decoded(NamedTuple):
    values: pa.Array
    """Canonical text. Where `invalid`, it means nothing."""
    invalid: Mask


def block_of(values: Sequence[bytes], width: int) -> Block:
    """Values are cut, or padded with zeros, to `width`."""
    width = max(width, 1)
    return np.array(values, f"S{width}").view(np.uint8).reshape(len(values), width)


def strings(data: bytes | Block, offsets: Indices) -> pa.Array:
    buffers = [None, pa.py_buffer(offsets.astype(np.int32, copy=False)), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.string(), len(offsets) - 1, buffers)


def slices(block: Block, starts: Indices | int = 0, ends: Indices | None = None) -> pa.Array:
    """A part of each row of ASCII or UTF-8 bytes."""
    count, width = block.shape
    rows = np.arange(count + 1, dtype=np.int32) * width
    data = np.ascontiguousarray(block).reshape(-1)
    if ends is None and isinstance(starts, int) and not starts:
        return strings(data, rows)
    # Every second string is wanted; those between are the gaps.
    offsets = np.empty(2 * count + 1, np.int32)
    offsets[0:-1:2] = rows[:-1] + starts
    offsets[1::2] = rows[1:] if ends is None else rows[:-1] + ends
    offsets[-1] = rows[-1]
    return strings(data, offsets).take(np.arange(0, 2 * count, 2, dtype=np.int32))


def nulled(values: pa.Array, mask: Mask) -> pa.Array:
    if not mask.any():
        return values
    return values.take(pa.array(np.arange(len(values)), mask=mask))


def shown(data: bytes | Block) -> str:
    """For a message. Only blanks, low values and high values are spelled out, since they are nobody's data."""
    if set(bytes(data)) not in ({0x00}, {0x20}, {0x40}, {0xFF}):
        return f"a value of {len(data):,} bytes"
    return bytes(data[:40]).hex(" ").upper() + (" ..." if len(data) > 40 else "")
