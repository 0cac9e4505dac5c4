"""Reads the same rows of one table from the source and from a target, both as the target spells them."""

from collections.abc import Iterator, Sequence
from functools import partial

import pyarrow.compute as pc

from tailrace.engine.mend.filters import rows_in_scope, rows_meeting, target_rows
from tailrace.engine.mend.meaning import faithful
from tailrace.model.batch import Rows
from tailrace.model.destination import Destination
from tailrace.model.row_sets import is_among
from tailrace.model.schema import ORDERED_KINDS
from tailrace.model.scope import MAX_VALUES, Scope, rows_with
from tailrace.model.source import Part, Snapshot
from tailrace.model.target import View
from tailrace.shape.conditions import compile_condition
from tailrace.shape.shape import SEARCHABLE_KINDS, Memory, Outcome, Shape


class Sides:
    """Scopes are in the source's column names, and keys in the target's. Without a view, only the source is read."""

    def __init__(self, shape: Shape, table: Destination, memory: Memory, snapshot: Snapshot, view: View | None) -> None:
        self.shape = shape
        self.table = table
        self.snapshot = snapshot
        self.view = view
        self.compared = table.names
        """Rows that differ only in other columns count as equal."""
        self.archived: Sequence[Scope] = ()
        """In these scopes of its own columns, the target may have rows that the source has dropped."""
        self.outcomes: list[Outcome] = []
        """What the shape made of each piece of the source that was read."""
        self._memory = memory
        self._identity = table.key or table.names

    def source(self, scope: Scope) -> list[Part]:
        source_table = self.shape.table
        columns = self.shape.need.columns
        condition = compile_condition(scope.where, self.shape) if scope.where else None
        narrowed = self.snapshot.parts_in(source_table, columns, scope) if scope.columns else None

        def read(part: Part) -> Iterator[Rows]:
            pieces = part()
            if scope.columns and narrowed is None:
                pieces = rows_in_scope(pieces, scope, source_table.columns)
            if condition:
                pieces = rows_meeting(pieces, condition, {name: name for name in columns})
            return self.shaped(pieces)

        parts = self.snapshot.parts(source_table, columns) if narrowed is None else narrowed
        return [partial(read, part) for part in parts]

    def shaped(self, pieces: Iterator[Rows]) -> Iterator[Rows]:
        """The source's rows as the target should have them."""
        return map(self.respelled, self.shape.rows(pieces, self._memory, self.outcomes))

    def respelled(self, rows: Rows) -> Rows:
        return faithful(self.table, rows, self.view.respell(self.table, rows)) if self.view else rows

    def target(self, scope: Scope) -> Iterator[Rows]:
        assert self.view
        pieces = target_rows(self.view, self.table, scope.renamed(self.shape.plain))
        if not scope.where:
            return pieces
        condition = compile_condition(scope.where, self.shape)
        return rows_meeting(pieces, condition, self.shape.plain)

    def source_with(self, keys: Rows) -> Iterator[Rows]:
        """Exactly the rows that have these keys."""
        for scope, some in self._searches(keys, self.snapshot.narrows):
            for part in self.source(scope):
                for rows in part():
                    yield rows.take(is_among(rows, [some], self._identity))

    def target_with(self, keys: Rows) -> Iterator[Rows]:
        """Exactly the rows that have these keys."""
        assert self.view
        # One search costs no more than reading everything, and a lake can pass over most of its files.
        for scope, some in self._searches(keys, self.view.narrows or len(keys) <= MAX_VALUES):
            for rows in self.target(scope):
                yield rows.take(is_among(rows, [some], self._identity))

    def _searches(self, keys: Rows, narrows: bool) -> Iterator[tuple[Scope, Rows]]:
        """Scopes that hold these keys, each with its share of them."""
        if not len(keys):
            return
        searched = self._searchable(keys)
        # A table without a key has no index to count on, so many searches would each read all of it.
        if not narrows or not searched or (not self.table.key and len(keys) > MAX_VALUES):
            yield Scope(), keys
            return
        for some in keys.in_pieces(MAX_VALUES):
            values = some.to_tuples(self.shape.plain[name] for name in searched)
            yield rows_with(searched, values), some

    def _searchable(self, keys: Rows) -> Sequence[str]:
        """The source's columns by which both sides can look for these keys."""
        plain = self.shape.plain
        columns = [column for column in self.shape.table.columns if plain.get(column.name) in self._identity]
        names = [column.name for column in columns if column.type.kind in SEARCHABLE_KINDS]
        if self.table.key or not names:
            return names
        # Types that the source passes on as text, such as XML or a point, may have no equality.
        ordered = [column.name for column in columns if column.type.kind in ORDERED_KINDS]
        # The column with the most distinct values finds the fewest other rows.
        ordered.sort(key=lambda name: pc.count_distinct(keys.column(plain[name])).as_py())
        return ordered[-1:]
