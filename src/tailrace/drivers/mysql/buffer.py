"""Reads numbers and ranges of bytes at many places of one buffer at once."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tailrace.model.batch import Mask

Offsets = NDArray[np.int64]

_PADDING = bytes(64)  # Lets a read at a fixed distance from the last value stay inside the buffer.


class Buffer:
    """Numbers at any byte offset, as arrays to gather from."""

    def __init__(self, data: bytearray) -> None:
        data += _PADDING
        self.data = data
        self.byte: NDArray[np.uint8] = np.frombuffer(data, np.uint8)
        self._little: Offsets = np.ndarray(len(data) - 7, "<i8", data, strides=(1,))
        self._big: NDArray[np.uint64] = np.ndarray(len(data) - 7, ">u8", data, strides=(1,))

    def little(self, at: Offsets, size: int) -> Offsets:
        """Unsigned, unless it has eight bytes."""
        if size == 1:
            return self.byte[at].astype(np.int64)
        return self._little[at] if size == 8 else self._little[at] & ((1 << 8 * size) - 1)

    def big(self, at: Offsets, size: int) -> Offsets:
        return (self._big[at] >> np.uint64(64 - 8 * size)).view(np.int64)

    def records(self, at: Offsets, fields: np.dtype[np.void]) -> NDArray[np.void]:
        return self._runs(fields.itemsize)[at].view(fields)

    def overwrite(self, at: Offsets, content: bytes) -> None:
        self._runs(len(content))[at] = np.void(content)

    def _runs(self, size: int) -> NDArray[np.void]:
        return np.ndarray(len(self.data) - size + 1, f"V{size}", self.data, strides=(1,))

    def spans(self, starts: Offsets, ends: Offsets, valid: Mask | None = None) -> pa.Array:
        """A copy of these ranges, which must be at least one and in rising order, as binary values."""
        picks = pa.array(np.arange(0, 2 * len(starts), 2), mask=None if valid is None else ~valid)
        values = self._with_gaps(starts, ends).take(picks)
        return values if values.type == pa.binary() else values.cast(pa.binary())

    def pieces(self, starts: Offsets, ends: Offsets) -> list[bytes]:
        """The same as Python's objects, which Arrow makes quicker than a loop of slices does."""
        pieces: list[bytes] = self._with_gaps(starts, ends).to_numpy(zero_copy_only=False)[::2].tolist()
        return pieces

    def _with_gaps(self, starts: Offsets, ends: Offsets) -> pa.Array:
        """Starts and ends, interleaved, make an array over the buffer in which every second entry is a value."""
        is_large = len(self.data) >= 1 << 30
        bounds = np.empty(2 * len(starts), np.int64 if is_large else np.int32)
        bounds[0::2] = starts
        bounds[1::2] = ends
        buffers = [None, pa.py_buffer(bounds), pa.py_buffer(self.data)]
        return pa.Array.from_buffers(pa.large_binary() if is_large else pa.binary(), len(bounds) - 1, buffers)
