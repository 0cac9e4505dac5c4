"""Converts the columns of one type together, since a call of Arrow costs as much as a thousand cells."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import pyarrow as pa

from tailrace.model.errors import BadRow
from tailrace.targets.relational.catalog import StoredColumn

Convert = Callable[[pa.Array, StoredColumn], pa.Array]


class AlikeColumns:
    def __init__(self, columns: Sequence[StoredColumn]) -> None:
        self._columns = columns
        groups = defaultdict(list)
        for place, column in enumerate(columns):
            groups[column.type, column.declared].append(place)
        self._groups = list(groups.values())

    def converted(self, arrays: Sequence[pa.Array], convert: Convert) -> Iterator[tuple[list[int], pa.Array]]:
        """Yields the places of each type's columns, and their converted values, one column after another."""
        for places in self._groups:
            try:
                values = convert(pa.concat_arrays([arrays[place] for place in places]), self._columns[places[0]])
            except BadRow:
                # Alone, the column that is at fault raises an error with its own name.
                for place in places:
                    convert(pa.concat_arrays([arrays[place]]), self._columns[place])
                raise
            yield places, values
