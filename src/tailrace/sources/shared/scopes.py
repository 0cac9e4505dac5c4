"""Finds a scope's rows with only such SQL as every vendor reads alike. What that cannot say is filtered afterwards."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from tailrace.drivers.dbapi import literal
from tailrace.formats.conditions import Reference, sql_condition
from tailrace.formats.scope_filter import is_in_scope
from tailrace.model.batch import Rows
from tailrace.model.schema import ORDERED_KINDS, Column, Kind, Table
from tailrace.model.scope import Scope, rows_with

NUMBERS = (Kind.INT, Kind.DECIMAL)
_NUMBER = re.compile(r"-?\d{1,31}(\.\d{1,30})?")
_PLAIN_TEXT = re.compile(r"[ -~]{1,4000}")
"""Any other character could be lost between the statement's character set and the column's."""

Constant = Callable[[Column, str], str | None]
"""Gives the SQL for a value of a column, or None if it has none that is certain to match."""
Select = Callable[[Table, Sequence[str], str], Iterator[Rows]]
"""Reads these columns of a table, with these clauses after its name."""


def plain_constant(column: Column, text: str) -> str | None:
    """For numbers, and for text that is no large object."""
    if column.type.kind in NUMBERS:
        return text if _NUMBER.fullmatch(text) else None
    is_short_text = column.type.kind is Kind.TEXT and column.type.precision and not column.may_be_missing
    return ascii_literal(text) if is_short_text else None


def is_keyed_by_numbers(table: Table) -> bool:
    """Only numbers can be put in a statement with certainty, so only such a table can be loaded in ranges."""
    return all(column.type.kind in NUMBERS for column in table.columns if column.name in table.key)


def ascii_literal(text: str) -> str | None:
    return literal(text) if _PLAIN_TEXT.fullmatch(text) else None


@dataclass(frozen=True)
class Search:
    table: Table
    scope: Scope
    condition: str
    """It holds for every row of the scope, and perhaps for others."""
    rest: Scope
    """The conditions that it leaves out."""

    @staticmethod
    def of(table: Table, scope: Scope, reference: Reference, constant: Constant) -> "Search":
        columns = {column.name: column for column in table.columns}

        def can_say(name: str, texts: Sequence[str | None]) -> bool:
            given = [text for text in texts if text is not None]
            return bool(given) and all(constant(columns[name], text) is not None for text in given)

        of_numbers = [bounds for bounds in scope.ranges if columns[bounds.column].type.kind in NUMBERS]
        ranges = tuple(bounds for bounds in of_numbers if can_say(bounds.column, [bounds.low, bounds.high]))
        said = Scope(ranges)
        rest = Scope(tuple(bounds for bounds in scope.ranges if bounds not in ranges))
        if values := scope.values:
            places = [at for at, name in enumerate(values.columns) if can_say(name, [row[at] for row in values.rows])]
            if places:
                rows = ([row[at] for at in places] for row in values.rows)
                said = replace(said, values=rows_with([values.columns[at] for at in places], rows).values)
            if len(places) < len(values.columns):
                rest = replace(rest, values=values)
        condition = sql_condition(said, reference, lambda name, text: constant(columns[name], text) or "NULL")
        return Search(table, scope, condition, rest)

    @property
    def is_possible(self) -> bool:
        """Only the server knows the order of text, so rows that it has not chosen could not be given to a range."""
        kinds = {column.name: column.type.kind for column in self.table.columns}
        return all(kinds[bounds.column] in ORDERED_KINDS for bounds in self.scope.ranges)

    def columns(self, wanted: Sequence[str]) -> list[str]:
        """Those that have to be read."""
        return list(dict.fromkeys([*wanted, *sorted(self.scope.columns)]))

    def among_selected(self, rows: Rows) -> Rows:
        """The scope's rows, of some that meet `condition`."""
        return rows.take(is_in_scope(rows, self.rest, self.table.columns))

    def read(self, select: Select, columns: Sequence[str]) -> Iterator[Rows]:
        """Yields these columns of the scope's rows."""
        for rows in select(self.table, self.columns(columns), f" WHERE {self.condition}"):
            yield self.among_selected(rows).select(columns)

    def among_any(self, rows: Rows) -> Rows:
        return rows.take(is_in_scope(rows, self.scope, self.table.columns))


def skipping(rows: int) -> str:
    """The clause for the one row after so many."""
    return f"OFFSET {rows} ROWS FETCH FIRST 1 ROWS ONLY"


def cut_by_number(column: str, rows: int, nth: Callable[[str, int], str | None]) -> str | None:
    """Does the work of `Snapshot.cut`, for the column that this SQL names.

    `nth` gives the value after so many others, among the scope's rows that also meet a condition.
    """
    known = f"{column} IS NOT NULL"
    far_enough = nth(known, rows)
    if far_enough is None or not _NUMBER.fullmatch(far_enough):
        return None
    if far_enough != nth(known, 0):
        return far_enough
    following = nth(f"{column} > {far_enough}", 0)
    return following if following and _NUMBER.fullmatch(following) else None
