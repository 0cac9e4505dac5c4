"""A child table's rows at any point of a cycle: what the target has stored, and the changes not yet written."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tailrace.model.batch import Batch, Op, Rows
from tailrace.model.destination import Destination
from tailrace.model.foreign_keys import Collation
from tailrace.model.search import Reference, Value

MAX_CHILDREN = 500_000
"""The most rows of one table that are read from the target for the cascades of one write."""

Find = Callable[[Reference, Rows, int], Rows | None]
"""`Cycle.find`, for one table."""


class Moment(NamedTuple):
    """Where a change stands in the log."""

    mark: str
    order: int
    time: int


class Row(NamedTuple):
    place: int
    """Where its other cells are, among all the rows that were logged or found."""
    cells: dict[str, str | None]
    """Its key, and the columns that foreign keys join."""

    def value(self, names: Iterable[str]) -> Value:
        return tuple([self.cells[name] for name in names])


class _Derived(NamedTuple):
    follows: int
    """How many logged changes come before it."""
    moment: Moment
    old: Row
    new: Row | None


class _Index:
    """Rows by their keys, under the folded value that they refer to."""

    def __init__(self, reference: Reference) -> None:
        self._reference = reference
        self.by_value: defaultdict[Value, dict[Value, Row]] = defaultdict(dict)
        self.obscure: dict[Value, Row] = {}

    def add(self, key: Value, row: Row) -> None:
        value = row.value(self._reference.names)
        self.by_value[self._reference.fold(value)][key] = row
        if self._reference.is_obscure(value):
            self.obscure[key] = row

    def remove(self, key: Value, row: Row) -> None:
        del self.by_value[self._reference.fold(row.value(self._reference.names))][key]
        self.obscure.pop(key, None)


class ChildRows:
    """Stored rows are asked for in bulk: a replay notes the values that it lacked, and is repeated after `search`.

    Everything is in the destination's columns. `earlier` has changes from before all of `logged`.
    """

    def __init__(
        self,
        table: Destination,
        references: Collection[Reference],
        joined: Collection[str],
        earlier: Batch,
        logged: Batch,
    ) -> None:
        key = tuple(column for column in table.columns if column.name in table.key)
        self._key = Reference(key, (Collation(),) * len(key))
        self._watched = list(dict.fromkeys([*table.key, *joined]))
        self._logged = logged
        self._first_logged = len(earlier)
        changes = Batch.concat([earlier, logged])
        new = changes.new.filled_from(changes.old, table.key)
        self.is_legible = not (new.lacks(self._watched) & changes.has_new).any()
        """The log gave every value that is needed to follow the rows."""
        self._parts: list[Rows] = []
        self._ops = changes.ops.tolist()
        self._marks = changes.marks.to_pylist()
        self._order = changes.known_order.tolist()
        self._old_keys = [self._key.fold(key) for key in changes.old.to_tuples(self._key.names)]
        self._new_rows = self._kept(new)
        self._stored = {reference: _Index(reference) for reference in references}
        self._searched: dict[Reference, set[Value]] = {reference: set() for reference in references}
        self._lacking: defaultdict[Reference, dict[Value, Value]] = defaultdict(dict)
        self._unsearchable: set[Reference] = set()
        self._rows_left = MAX_CHILDREN
        self.rewind()

    def rewind(self) -> None:
        self._applied = 0
        self._derived: list[_Derived] = []
        self._forget_changes(truncated=False)

    def _forget_changes(self, truncated: bool) -> None:
        self._truncated = truncated
        self._superseded: set[Value] = set()
        self._written: dict[Value, Row] = {}
        self._indexes = {reference: _Index(reference) for reference in self._stored}

    def advance(self, moment: Moment) -> None:
        """Applies the logged changes up to this one. In a table that refers to itself, that includes the parent's."""
        for index in range(self._applied, len(self._ops)):
            if index >= self._first_logged and (self._marks[index], self._order[index]) > moment[:2]:
                return
            op = self._ops[index]
            if op == Op.TRUNCATE:
                self._forget_changes(truncated=True)
            if op in (Op.UPDATE, Op.DELETE):
                self._remove(self._old_keys[index])
            if op <= Op.UPDATE:
                self._add(self._new_rows[index])
            self._applied = index + 1

    def referring(self, reference: Reference, value: Value) -> list[Row] | None:
        """The rows that certainly refer to this value now. None if the target cannot say."""
        folded = reference.fold(value)
        if folded not in self._searched[reference]:
            if reference in self._unsearchable:
                return None
            self._lacking[reference][folded] = value
        stored = self._stored[reference].by_value.get(folded, {})
        return [*self._still_stored(stored), *self._indexes[reference].by_value.get(folded, {}).values()]

    def obscure(self, reference: Reference) -> list[Row]:
        """The rows of which only the source knows what they refer to."""
        return [*self._still_stored(self._stored[reference].obscure), *self._indexes[reference].obscure.values()]

    def derive(self, moment: Moment, old: Row, new: Row | None) -> None:
        """Deletes or updates a present row."""
        self._remove(self._key_of(old))
        if new:
            self._add(new)
        self._derived.append(_Derived(self._applied - self._first_logged, moment, old, new))

    def search(self, find: Find) -> bool:
        """Asks the target for what the last replay lacked. Returns whether it lacked anything."""
        lacking = self._lacking
        self._lacking = defaultdict(dict)
        for reference, values in lacking.items():
            found = find(reference, Rows.from_tuples(reference.names, list(values.values())), self._rows_left)
            if found is None or len(found) > self._rows_left:
                self._unsearchable.add(reference)
                continue
            self._rows_left -= len(found)
            self._searched[reference].update(values)
            for row in self._kept(found):
                self._stored[reference].add(self._key_of(row), row)
        return bool(lacking)

    def changes(self) -> Batch:
        """The logged changes, with the derived ones in their places."""
        derived = self._derived
        if not derived:
            return self._logged
        known = Rows.concat(self._parts)

        def images(rows: Sequence[Row]) -> Rows:
            cells = {name: pa.array([row.cells[name] for row in rows], pa.string()) for name in self._watched}
            return known.take(np.array([row.place for row in rows])).with_cells(cells)

        added = replace(
            self._logged,
            ops=np.array([Op.UPDATE if change.new else Op.DELETE for change in derived], np.uint8),
            new=images([change.new or change.old for change in derived]),
            old=images([change.old for change in derived]),
            marks=pa.array([change.moment.mark for change in derived], pa.string()),
            times=np.array([change.moment.time for change in derived], np.int64),
            order=None,
        )
        places = np.concatenate([[change.follows for change in derived], np.arange(len(self._logged))])
        return Batch.concat([added, self._logged]).take(np.argsort(places, kind="stable"))

    def _kept(self, rows: Rows) -> list[Row]:
        start = sum(map(len, self._parts))
        self._parts.append(rows)
        values = enumerate(rows.to_tuples(self._watched), start)
        return [Row(place, dict(zip(self._watched, value, strict=True))) for place, value in values]

    def _key_of(self, row: Row) -> Value:
        return self._key.fold(row.value(self._key.names))

    def _still_stored(self, rows: dict[Value, Row]) -> list[Row]:
        return [] if self._truncated else [row for key, row in rows.items() if key not in self._superseded]

    def _remove(self, key: Value) -> None:
        self._superseded.add(key)
        if row := self._written.pop(key, None):
            for index in self._indexes.values():
                index.remove(key, row)

    def _add(self, row: Row) -> None:
        key = self._key_of(row)
        self._remove(key)
        self._written[key] = row
        for index in self._indexes.values():
            index.add(key, row)
