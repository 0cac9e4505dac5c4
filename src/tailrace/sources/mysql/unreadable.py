"""A logged value that is not valid text becomes a missing cell, and puts only its own row in doubt."""

import secrets
from collections.abc import Callable, Collection, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tailrace.drivers.mysql.buffer import Offsets
from tailrace.model.batch import Batch, Mask, Rows, as_mask, constant
from tailrace.model.errors import TableError
from tailrace.model.scope import Doubt, Scope, rows_with

_STAND_IN = secrets.token_hex(16)
"""It holds such a value's place until the rows are put together."""
_MAX_FAILURES = 200
"""After so many, the rest of the column is not searched for its valid values."""


def spell_readable(spell: Callable[[Offsets, Offsets], pa.Array], at: Offsets, ends: Offsets) -> pa.Array:
    """Of values of which `spell` has refused one. They are halved until it is found."""
    pieces = []
    failures = 0
    waiting = [(0, len(at))]
    while waiting:
        start, end = waiting.pop()
        try:
            pieces.append(spell(at[start:end], ends[start:end]))
        except (TableError, UnicodeDecodeError):
            failures += 1
            if end - start == 1 or failures > _MAX_FAILURES:
                pieces.append(constant(_STAND_IN, end - start))
            else:
                middle = (start + end) // 2
                waiting += [(middle, end), (start, middle)]
    return pa.concat_arrays(pieces)


def _is_unreadable(rows: Rows, name: str) -> Mask:
    return as_mask(pc.equal(rows.column(name), _STAND_IN))


def without_unreadable(rows: Rows, names: Collection[str]) -> Rows:
    masks = {name: _is_unreadable(rows, name) for name in names if name in rows.cells}
    cells = {name: pc.if_else(mask, None, rows.column(name)) for name, mask in masks.items()}
    return rows.with_cells(cells, {name: mask | rows.lacks([name]) for name, mask in masks.items()})


def doubts_of(batch: Batch, names: Collection[str], key: Sequence[str]) -> Iterator[tuple[int, Doubt]]:
    """For each transaction that wrote such a value, the index of a change that did, and the doubt about their keys."""
    keys = without_unreadable(batch.new, names).filled_from(without_unreadable(batch.old, names), key)
    for name in names:
        rows_by_mark: dict[str, list[int]] = {}
        for row in np.flatnonzero(_is_unreadable(batch.new, name) & batch.has_new).tolist():
            rows_by_mark.setdefault(batch.marks[row].as_py(), []).append(row)
        for rows in rows_by_mark.values():
            own = keys.take(np.array(rows))
            scope = Scope()
            if key and name not in key and not own.lacks(key).any():
                scope = rows_with(key, zip(*(own.column(part).to_pylist() for part in key), strict=True))
            yield rows[0], Doubt(f"column {name} has a value that is not valid text", scope)
