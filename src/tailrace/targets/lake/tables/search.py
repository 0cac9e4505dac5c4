"""Finds a scope's rows in a Delta or Iceberg table, and the files whose statistics rule them out."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tailrace.model.batch import Mask, Rows, as_mask
from tailrace.model.destination import Destination
from tailrace.model.schema import ORDERED_KINDS, Kind
from tailrace.model.scope import Scope
from tailrace.targets.lake.journal import StoredColumn
from tailrace.targets.lake.tables.snapshot import Bounds
from tailrace.targets.lake.values import as_comparable, parse, spell

_EQUATABLE = ORDERED_KINDS | {Kind.TEXT, Kind.BINARY, Kind.BOOL}


@dataclass(frozen=True)
class _TypedRange:
    """An open end is a null scalar."""

    column: StoredColumn
    low: pa.Scalar
    high: pa.Scalar
    includes_high: bool

    def holds(self, values: pa.Array) -> Mask:
        below = pc.less_equal if self.includes_high else pc.less
        found = as_mask(values.is_valid())
        if self.low.is_valid:
            found = found & as_mask(pc.greater_equal(values, self.low))
        if self.high.is_valid:
            found = found & as_mask(below(values, self.high))
        return found

    def may_meet(self, bounds: Bounds) -> bool:
        least, greatest = bounds
        if self.low.is_valid and self.low.as_py() > greatest:
            return False
        if not self.high.is_valid:
            return True
        high = self.high.as_py()
        return bool(least <= high if self.includes_high else least < high)


@dataclass(frozen=True)
class Search:
    ranges: tuple[_TypedRange, ...]
    columns: tuple[StoredColumn, ...]
    """Those of the scope's values."""
    values: pa.Table | None

    @staticmethod
    def of(table: Destination, stored: Mapping[str, StoredColumn], scope: Scope) -> "Search | None":
        """Returns None if a column is stored so that it does not compare as its kind asks, as a number in text."""
        sources = {column.name: column.type for column in table.columns}
        for name in scope.columns:
            kinds = (sources[name].kind, stored[name].type.kind)
            is_alike = kinds[0] is kinds[1] or kinds == (Kind.UUID, Kind.TEXT)
            if not is_alike or kinds[1] not in _EQUATABLE or sources[name].ignores_case:
                return None
        ranges = []
        for bounds in scope.ranges:
            texts = pa.array([bounds.low, bounds.high], pa.string())
            ends = as_comparable(parse(texts, stored[bounds.column].type))
            if ends.null_count != texts.null_count:
                return None
            ranges.append(_TypedRange(stored[bounds.column], ends[0], ends[1], bounds.includes_high))
        if scope.values is None:
            return Search(tuple(ranges), (), None)
        columns = tuple(stored[name] for name in scope.values.columns)
        values = Rows.from_tuples(scope.values.columns, scope.values.rows)
        return Search(tuple(ranges), columns, _fitting(values, columns))

    def may_be_in(self, bounds_of: Callable[[StoredColumn], Bounds | None]) -> bool:
        """Says whether a file with these bounds can have one of the rows."""
        for wanted in self.ranges:
            if (bounds := bounds_of(wanted.column)) and not wanted.may_meet(bounds):
                return False
        if self.values is None:
            return True
        possible = np.ones(self.values.num_rows, np.bool_)
        for column in self.columns:
            if bounds := bounds_of(column):
                values = as_comparable(self.values[column.name].combine_chunks())
                low = pa.scalar(bounds[0], values.type)
                high = pa.scalar(bounds[1], values.type)
                # Bounds say nothing about NULL.
                possible &= _TypedRange(column, low, high, True).holds(values) | as_mask(values.is_null())
        return bool(possible.any())

    def filter(self, rows: pa.Table) -> pa.Table:
        for wanted in self.ranges:
            rows = rows.filter(wanted.holds(as_comparable(rows[wanted.column.name].combine_chunks())))
        if self.values is None:
            return rows
        # Each column is tried by itself first, so that only a few rows have to be spelled.
        for column in self.columns:
            rows = rows.filter(pc.is_in(rows[column.name], self.values[column.name].combine_chunks()))
        if len(self.columns) == 1 or not rows.num_rows:
            return rows
        return rows.filter(pc.is_in(self._encoded(rows), self._encoded(self.values)))

    def _encoded(self, rows: pa.Table) -> pa.Array:
        cells = {column.name: spell(rows[column.name].combine_chunks(), column.type) for column in self.columns}
        return Rows(rows.num_rows, cells).encode(list(cells))


EVERY_ROW = Search((), (), None)


def _fitting(texts: Rows, columns: tuple[StoredColumn, ...]) -> pa.Table:
    """No row has a value that its column cannot hold."""
    values = {column.name: parse(texts.column(column.name), column.type) for column in columns}
    fits = np.ones(len(texts), np.bool_)
    for name, parsed in values.items():
        fits &= as_mask(parsed.is_valid()) | as_mask(texts.column(name).is_null())
    return pa.table(values).filter(fits)
