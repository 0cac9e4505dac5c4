"""Finds the row images in a table's events, and reads them a column at a time across all of them."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import chain, cycle
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tailrace.drivers.mysql.buffer import Buffer, Offsets
from tailrace.drivers.mysql.text import bounds_of
from tailrace.model.batch import Mask, Op, Rows
from tailrace.sources.mysql.layout import Field, Layout, Stored

Spell = Callable[[Buffer, Field, Offsets, Offsets], pa.Array]
"""Is given where values start and end. Those of a fixed size may come from several columns that are like the field."""

_FEW_EVENTS = 48
"""With fewer events than this to step through side by side, plain Python is faster than NumPy."""
_ENOUGH_VALUES = 16_000
"""Spelling so many at once takes far longer than the calls that set it going."""


@dataclass(slots=True, eq=False)
class RowEvent:
    layout: Layout
    op: int
    present: bytes
    """A bitmap of the columns that each image has. An update has two: for its old and its new images."""
    images: bytes
    cascades: bool
    """Foreign keys were in force, and the log omits what they did."""
    place: int
    """How many steps of its transaction came before."""


class Changes(NamedTuple):
    events: Offsets
    """For each change, the index of its event."""
    ops: np.ndarray[tuple[int], np.dtype[np.uint8]]
    new: Rows
    old: Rows


class _Shape:
    """Images that have the same columns. Each is a bitmap of NULLs, then the other values one after another."""

    def __init__(self, fields: Sequence[Field], present: bytes) -> None:
        bits = int.from_bytes(present, "little")
        self.fields = [field for index, field in enumerate(fields) if bits >> index & 1]
        self._bitmap = (len(self.fields) + 7) // 8
        self._plans: dict[bytes, tuple[list[tuple[int, int]], int]] = {}

    def end_of(self, data: bytearray, at: int) -> int:
        nulls = bytes(data[at : at + self._bitmap])
        steps, tail = self._plans.get(nulls) or self._plan(nulls)
        for skip, prefix in steps:
            at += skip
            at += prefix + (data[at] if prefix == 1 else int.from_bytes(data[at : at + prefix], "little"))
        return at + tail

    def _plan(self, nulls: bytes) -> tuple[list[tuple[int, int]], int]:
        steps = []
        skip = self._bitmap
        bits = int.from_bytes(nulls, "little")
        for index, field in enumerate(self.fields):
            if bits >> index & 1:
                continue
            if field.prefix:
                steps.append((skip, field.prefix))
            skip = 0 if field.prefix else skip + field.size
        self._plans[nulls] = steps, skip
        return steps, skip

    def walk(
        self,
        buffer: Buffer,
        starts: Offsets,
        visit: Callable[[Field, Offsets, Offsets, Mask | None], None] | None = None,
    ) -> Offsets:
        """Returns where each image ends. `visit` is shown each column's bounds, and which values are not NULL."""
        # Each image has been measured up to `at + skip`. Values that have one size in all of them only add to `skip`.
        at = starts
        skip = self._bitmap
        for index, field in enumerate(self.fields):
            bit = 1 << index % 8
            if bit == 1:
                nulls = buffer.byte[starts + index // 8]
                in_some = int(np.bitwise_or.reduce(nulls))
            valid = nulls & bit == 0 if in_some & bit else None
            if valid is None and not field.prefix:
                if visit:
                    visit(field, at + skip, at + (skip + field.size), None)
                skip += field.size
                continue
            start = at + skip if skip else at
            size = buffer.little(start, field.prefix) + field.prefix if field.prefix else field.size
            at = start + (size if valid is None else size * valid)
            skip = 0
            if visit:
                visit(field, start + field.prefix, at, valid)
        return at + skip


def read_changes(events: Sequence[RowEvent], names: Collection[str], spell: Spell) -> Changes:
    """Of events with one layout. Only the columns that are named are read."""
    fields = events[0].layout.fields
    width = (len(fields) + 7) // 8
    contents = [event.images for event in events]
    buffer = Buffer(bytearray().join(contents))
    bounds = np.cumsum(np.fromiter(chain([0], map(len, contents)), np.int64))
    forms = defaultdict(list)
    for index, event in enumerate(events):
        forms[event.present].append(index)
    # Bits past the last column may be set or not.
    used = (1 << len(fields)) - 1
    shapes: dict[bytes, _Shape] = {}
    turns: defaultdict[Any, list[Any]] = defaultdict(list)
    for form, indices in forms.items():
        halves = (int.from_bytes(form[at : at + width], "little") & used for at in range(0, len(form), width))
        bitmaps = dict.fromkeys(half.to_bytes(width, "little") for half in halves)
        turns[tuple(shapes.setdefault(bitmap, _Shape(fields, bitmap)) for bitmap in bitmaps)] += indices
    found = defaultdict(list)
    for turn, indices in turns.items():
        chosen = np.array(indices)
        for shape, starts in zip(turn, _find(buffer, turn, bounds[chosen], bounds[chosen + 1]), strict=True):
            found[shape].append(starts)
    starts_of = {shape: np.sort(np.concatenate(starts)) for shape, starts in found.items()}
    images = Rows.concat([_Speller(buffer, names, spell).read(shape, starts) for shape, starts in starts_of.items()])

    starts = np.concatenate(list(starts_of.values()))
    order = np.argsort(starts, kind="stable")
    owners = np.repeat(np.arange(len(events)), np.diff(np.searchsorted(starts[order], bounds)))
    ops = np.array([event.op for event in events], np.uint8)[owners]
    updating = ops == Op.UPDATE.value
    firsts = np.flatnonzero(~updating | (np.cumsum(updating) % 2 == 1))
    ops = ops[firsts]
    if ops.max() == Op.INSERT:
        return Changes(owners, ops, images if len(starts_of) == 1 else images.take(order), Rows(len(ops)))
    return Changes(owners[firsts], ops, images.take(order[firsts + updating[firsts]]), images.take(order[firsts]))


def _find(buffer: Buffer, turn: Sequence[_Shape], at: Offsets, ends: Offsets) -> list[Offsets]:
    """For each of the shapes that take turns in these events, where its images start.

    An image's start is known only once the one before has been measured, so all events advance together.
    """
    if not all(shape.fields for shape in turn):
        raise ValueError("a row has no columns")
    together: list[list[Offsets]] = [[] for _ in turn]
    while len(at) >= _FEW_EVENTS:
        for shape, starts in zip(turn, together, strict=True):
            starts.append(at)
            at = shape.walk(buffer, at)
        if (at > ends).any():
            raise ValueError("a row runs past its event")
        going = at < ends
        at = at[going]
        ends = ends[going]
    singly: list[list[int]] = [[] for _ in turn]
    for start, end in zip(at.tolist(), ends.tolist(), strict=True):
        for shape, alone in cycle(zip(turn, singly, strict=True)):
            if start >= end:
                break
            alone.append(start)
            start = shape.end_of(buffer.data, start)
        if start > end:
            raise ValueError("a row runs past its event")
    return [np.concatenate([*many, np.array(few, np.int64)]) for many, few in zip(together, singly, strict=True)]


class _Column(NamedTuple):
    """Where the values that are not NULL lie, and in which rows they are."""

    field: Field
    at: Offsets
    ends: Offsets
    valid: Mask | None


class _Speller:
    """Reads the images of one shape. Where they are few, columns of one kind are spelled together."""

    def __init__(self, buffer: Buffer, names: Collection[str], spell: Spell) -> None:
        self._buffer = buffer
        self._names = names
        self._spell = spell
        self._waiting: defaultdict[object, list[_Column]] = defaultdict(list)
        self._cells: dict[str, pa.Array] = {}

    def read(self, shape: _Shape, starts: Offsets) -> Rows:
        shape.walk(self._buffer, starts, self._visit)
        for columns in self._waiting.values():
            self._spell_together(columns)
        names = (field.name for field in shape.fields if field.name in self._cells)
        return Rows(len(starts), {name: self._cells[name] for name in names})

    def _visit(self, field: Field, at: Offsets, ends: Offsets, valid: Mask | None) -> None:
        if field.name not in self._names:
            return
        if valid is None:
            column = _Column(field, at, ends, None)
        elif valid.any():
            column = _Column(field, at[valid], ends[valid], valid)
        else:
            self._cells[field.name] = pa.nulls(len(at), pa.string())
            return
        if field.prefix or field.stored in (Stored.ENUM, Stored.SET):
            # Text has a character set or labels of its own, and one column's fault must not touch another.
            self._spell_together([column])
            return
        kind = field.stored, field.size, field.precision, field.scale, field.unsigned
        self._waiting[kind].append(column)
        if len(self._waiting[kind]) * len(at) >= _ENOUGH_VALUES:
            self._spell_together(self._waiting.pop(kind))

    def _spell_together(self, columns: Sequence[_Column]) -> None:
        field, at, ends, valid = columns[0]
        if len(columns) > 1:
            at = np.concatenate([column.at for column in columns])
            ends = np.concatenate([column.ends for column in columns])
        text = self._spell(self._buffer, field, at, ends)
        if len(columns) == 1 and valid is None:
            self._cells[field.name] = text
            return
        bounds = bounds_of(text)
        characters = text.buffers()[2] or pa.py_buffer(b"")
        for column in columns:
            count = len(column.at)
            self._cells[column.field.name] = _column_of(characters, bounds[: count + 1], column.valid)
            bounds = bounds[count:]


def _column_of(characters: pa.Buffer, bounds: NDArray[np.int32], valid: Mask | None) -> pa.Array:
    """Has the texts between these bounds, and NULL in the other rows. Its buffers hold nothing else."""
    own = characters.slice(bounds[0], bounds[-1] - bounds[0])
    bounds = bounds - bounds[0]
    validity = None
    if valid is not None:
        validity = pa.py_buffer(np.packbits(valid, bitorder="little"))
        bounds = bounds[np.append(0, np.cumsum(valid))]
    return pa.Array.from_buffers(pa.string(), len(bounds) - 1, [validity, pa.py_buffer(bounds), own])
