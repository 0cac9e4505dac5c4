"""Gives a history's rows a version for each change of what they look up, at that change's own mark and time."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from tailrace.model import search
from tailrace.model.batch import Batch, Op, Rows
from tailrace.model.destination import Mode
from tailrace.model.foreign_keys import Collation
from tailrace.model.key_events import KeyEvents
from tailrace.model.position import LAST_MARK
from tailrace.model.row_sets import is_among
from tailrace.shape.lookup import Lookup
from tailrace.shape.reference import Cells, Move, Row, cells_of, known_cells
from tailrace.shape.shape import Shape

MAX_ROWS = 200_000
"""One write derives versions for at most so many rows, and makes at most so many. Beyond that, a mend does it."""

Find = Callable[[search.Reference, Rows, int], Rows | None]
"""`Cycle.find`, for one table."""


def can_derive(shape: Shape, lookup: Lookup) -> bool:
    """Only a history shows when a row changed, so only there is it worth searching the target within a cycle."""
    is_unmasked = not shape.masks.keys() & lookup.take.keys()
    return shape.destination.mode is Mode.HISTORY and not shape.rekeyed and is_unmasked and shape.only_copies(lookup)


@dataclass(frozen=True)
class _Moves:
    """One lookup's moves, in the target's columns."""

    matched: list[str]
    taken: list[str]
    by_values: Mapping[Cells, Sequence[Move]]

    @staticmethod
    def of(shape: Shape, lookup: Lookup, moves: Sequence[Move]) -> "_Moves":
        by_values = defaultdict(list)
        for move in moves:
            by_values[move.matched].append(move)
        matched = [shape.names[name] for name in lookup.match]
        return _Moves(matched, [shape.names[name] for name in lookup.take], by_values)

    @property
    def values(self) -> Rows:
        return Rows.from_tuples(self.matched, list(self.by_values))


@dataclass(frozen=True)
class _Version:
    place: int
    """The index of the row that it is made from."""
    move: Move
    taken: Row


def with_derived(shape: Shape, logged: Batch, moves: Mapping[int, Sequence[Move]], find: Find) -> Batch | None:
    """Puts the updates that these moves cause among the table's own shaped changes. None leaves them to a mend.

    `moves` is by the lookup's index. The target must have every earlier change, and none of these.
    """
    table = shape.destination
    lookups = [_Moves.of(shape, shape.lookups[index], found) for index, found in moves.items()]
    matched = [name for lookup in lookups for name in lookup.matched]
    stored = _stored_rows(shape, lookups, find)
    if stored is None or (logged.new.lacks([*matched, *table.key]) & logged.has_new).any():
        return None
    changes = Batch.concat([Batch.of(logged.table, Op.INSERT, stored, "", 0), replace(logged, order=None)])
    is_moved = np.logical_or.reduce([is_among(changes.new, [each.values], each.matched) for each in lookups])
    places = np.flatnonzero(is_moved & changes.has_new)
    if not len(places):
        return logged

    taken = [name for lookup in lookups for name in lookup.taken]
    marks = [*changes.marks.to_pylist(), LAST_MARK]
    ends = _ends(changes, table.key)
    versions: list[_Version] = []
    for place, row in zip(places.tolist(), known_cells(changes.new.take(places), [*matched, *taken]), strict=True):
        versions += _versions(place, row, marks[place], marks[ends[place]], lookups)
        if len(versions) > MAX_ROWS:
            return None
    if not versions:
        return logged

    rows = changes.new.take(np.array([version.place for version in versions]))
    cells = Rows.from_tuples(taken, [cells_of(version.taken, taken) for version in versions]).cells
    derived = replace(
        Batch.of(logged.table, Op.UPDATE, rows.with_cells(cells), "", 0),
        old=rows.select(table.key),
        marks=pa.array([version.move.mark for version in versions], pa.string()),
        times=np.array([version.move.time for version in versions], np.int64),
        layout=table.names,
    )
    both = Batch.concat([derived, replace(logged, order=None)])
    return both.take(np.argsort(both.marks.to_pylist(), kind="stable"))


def _stored_rows(shape: Shape, lookups: Sequence[_Moves], find: Find) -> Rows | None:
    table = shape.destination
    columns = {column.name: column for column in table.columns}
    pieces: list[Rows] = []
    for lookup in lookups:
        searched = tuple(columns[name] for name in lookup.matched)
        found = find(search.Reference(searched, (Collation(),) * len(searched)), lookup.values, MAX_ROWS)
        if found is None or len(found) > MAX_ROWS:
            return None
        # A row that the target spells in another way, as with a padded number, would be passed over below.
        if not is_among(found, [lookup.values], lookup.matched).all():
            return None
        pieces.append(found.take(~is_among(found, pieces, table.key)))
    return Rows.concat(pieces)


def _ends(changes: Batch, key: Sequence[str]) -> list[int]:
    """For each change, the index of the one that replaces or removes its row, or else the batch's length."""
    count = len(changes)
    truncates = np.append(np.flatnonzero(changes.is_op(Op.TRUNCATE)), count)
    ends = truncates[np.searchsorted(truncates, np.arange(count))]
    events = KeyEvents.of(changes, key)
    followers = np.flatnonzero(events.follows_new())
    written = events.row[followers - 1]
    ends[written] = np.minimum(ends[written], events.row[followers])
    found: list[int] = ends.tolist()
    return found


def _versions(place: int, row: Row, start: str, end: str, lookups: Sequence[_Moves]) -> Iterator[_Version]:
    """A change has the values of its own transaction already, so only the moves between two changes count."""
    by_mark = defaultdict(list)
    for lookup in lookups:
        for move in lookup.by_values.get(cells_of(row, lookup.matched), ()):
            if start < move.mark < end:
                by_mark[move.mark].append((lookup, move))
    for mark in sorted(by_mark):
        before = row
        for lookup, move in by_mark[mark]:
            row = row | dict(zip(lookup.taken, move.after, strict=True))
        if row != before:
            yield _Version(place, move, row)
