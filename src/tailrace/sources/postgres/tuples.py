"""Reads pgoutput's tuples into columns.

A tuple is a letter, a count and its cells. A cell is `n` for NULL, `u` for a large value that did not change, or `t`,
a length and a text. The matrices here have a row for each column, and a place in it for each message.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tailrace.model.batch import Indices, Mask, Rows
from tailrace.model.errors import TailraceError

Letters = NDArray[np.uint8]

_PADDING = bytes(32)  # Lets a read at a fixed distance from a short last message stay inside the buffer.
_TEXT, _NULL, _UNCHANGED = b"tnu"
_TUPLE_HEADER = 3
_TEXT_HEADER = 5
_BLOCK_MESSAGES = 4096
_BLOCK_CELLS = 400_000
"""Messages are read in blocks that stay in the processor's cache from their first column to their last."""


class Buffer:
    """Big-endian numbers at any byte offset, as arrays to gather from."""

    def __init__(self, data: bytearray) -> None:
        data += _PADDING
        self.data = data
        self.arrow = pa.py_buffer(data)
        self.byte: Letters = np.frombuffer(data, np.uint8)
        self.u32: Indices = np.ndarray(len(data) - 3, ">u4", data, strides=(1,))
        self.i64: NDArray[np.int64] = np.ndarray(len(data) - 7, ">i8", data, strides=(1,))


def read_tuples(
    buffer: Buffer, names: Sequence[str], wanted: Sequence[str], starts: Indices, present: Mask
) -> tuple[Rows, Indices]:
    """Reads a tuple at each start that is `present`, and gives NULLs for the others. Also returns where each ends."""
    wanted_names = set(wanted)
    places = [place for place, name in enumerate(names) if name in wanted_names]
    columns = slice(None) if len(places) == len(names) else places
    kinds = np.full((len(places), len(starts)), _NULL, np.uint8)
    pieces: list[list[pa.Array]] = [[] for _ in places]
    ends = starts.copy()
    block_size = min(_BLOCK_MESSAGES, _BLOCK_CELLS // (len(names) + 1))
    for first in range(0, len(starts), block_size):
        block = slice(first, first + block_size)
        here = present[block]
        which = slice(None) if here.all() else here
        found, offsets = _find_cells(buffer, len(names), starts[block][which] + _TUPLE_HEADER)
        ends[block][which] = offsets[-1]
        kinds[:, block][:, which] = found[columns]
        texts = _texts(buffer, offsets[:-1][columns], offsets[1:][columns], kinds[:, block] == _TEXT, here)
        for index, column_pieces in enumerate(pieces):
            column_pieces.append(texts.slice(index * len(here), len(here)))

    read = [names[place] for place in places]
    # Joining even a single piece copies it, so that a column which the task drops is not kept alive by the others.
    cells = dict(zip(read, map(pa.concat_arrays, pieces), strict=True))
    return Rows(len(starts), cells, _missing(read, kinds)), ends


def _find_cells(buffer: Buffer, count: int, starts: Indices) -> tuple[Letters, Indices]:
    """Returns the letter and the offset of each cell. A last row of offsets has the ends of the tuples."""
    offsets = np.empty((count + 1, len(starts)), np.intp)
    offsets[0] = starts
    lengths = buffer.u32[1:]
    for at, following in pairwise(offsets):
        sizes = lengths[at].astype(np.intp)
        sizes += _TEXT_HEADER
        sizes[buffer.byte.take(at) != _TEXT] = 1
        np.add(at, sizes, out=following)
    return buffer.byte.take(offsets[:-1]), offsets


def _texts(buffer: Buffer, starts: Indices, ends: Indices, is_text: Mask, present: Mask) -> pa.Array:
    """Copies out the cells of a block, column after column. Only the messages that are `present` have bounds."""
    # Starts and ends, interleaved, make an array over the buffer in which every second entry is a value.
    bounds = np.empty(2 * starts.size + 1, np.int32)
    bounds[0:-1:2] = starts.reshape(-1)
    bounds[0:-1:2] += _TEXT_HEADER
    bounds[1::2] = ends.reshape(-1)
    bounds[-1] = len(buffer.data)
    spans = pa.Array.from_buffers(pa.string(), 2 * starts.size, [None, pa.py_buffer(bounds), buffer.arrow])

    columns, count = starts.shape
    in_column = 2 * (present.cumsum(dtype=np.int32) - 1)
    entries = in_column + 2 * count * np.arange(columns, dtype=np.int32)[:, np.newaxis]
    validity = None if is_text.all() else pa.py_buffer(np.packbits(is_text, bitorder="little"))
    return spans.take(pa.Array.from_buffers(pa.int32(), entries.size, [validity, pa.py_buffer(entries.reshape(-1))]))


def _missing(names: Sequence[str], kinds: Letters) -> dict[str, Mask]:
    """Flags the values that did not change, in the columns that have any."""
    missing = {}
    is_other = (kinds != _TEXT) & (kinds != _NULL)
    for index in np.flatnonzero(is_other.any(axis=1)).tolist():
        unchanged = kinds[index] == _UNCHANGED
        if (is_other[index] != unchanged).any():
            raise TailraceError(f"The source sent column {names[index]} in an unknown form.", "Upgrade Tailrace.")
        missing[names[index]] = unchanged
    return missing
