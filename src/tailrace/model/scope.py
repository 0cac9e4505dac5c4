"""Scopes, which name some of a table's rows, and doubts, which say that a target may have those rows wrong.

Both are stored with a target's position, so their fields are part of the stored format.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

MAX_VALUES = 5_000
"""The most rows of `Values` that a source or a target is asked for at once."""


@dataclass(frozen=True)
class Range:
    """The rows whose column lies between two values, in canonical text. None leaves that end open.

    NULL lies in no range. A doubt may have a range only over a column of `schema.ORDERED_KINDS`.
    """

    column: str
    low: str | None = None
    high: str | None = None
    includes_high: bool = False
    """`low` is always included."""


@dataclass(frozen=True)
class Values:
    """The rows that equal one of `rows` in `columns`, such as some keys or the children of some parents.

    Values are in canonical text, and None matches NULL.
    """

    columns: tuple[str, ...]
    rows: tuple[tuple[str | None, ...], ...]


@dataclass(frozen=True)
class Scope:
    """The rows that meet all of its conditions. With none, it is the whole table."""

    ranges: tuple[Range, ...] = ()
    values: Values | None = None
    where: str = ""
    """The user's own expression. Only the engine evaluates it: a connector never puts it in a statement."""

    @property
    def is_whole_table(self) -> bool:
        return not (self.ranges or self.values or self.where)

    @property
    def columns(self) -> set[str]:
        """Those that its ranges and values name."""
        names = {bounds.column for bounds in self.ranges}
        return names | set(self.values.columns) if self.values else names

    def within(self, bounds: Range) -> "Scope":
        return replace(self, ranges=(*self.ranges, bounds))

    def renamed(self, names: Mapping[str, str]) -> "Scope":
        """`names` must have each of `columns`."""
        ranges = tuple(replace(bounds, column=names[bounds.column]) for bounds in self.ranges)
        if not self.values:
            return replace(self, ranges=ranges)
        columns = tuple(names[name] for name in self.values.columns)
        return replace(self, ranges=ranges, values=replace(self.values, columns=columns))

    def as_far_as(self, names: Mapping[str, str]) -> "Scope":
        """Like `renamed`, but leaves out the conditions on columns that `names` lacks, and so may hold more rows."""
        ranges = tuple(bounds for bounds in self.ranges if bounds.column in names)
        values = self.values if self.values and set(self.values.columns) <= names.keys() else None
        return replace(self, ranges=ranges, values=values).renamed(names)


def rows_with(columns: Iterable[str], rows: Iterable[Iterable[str | None]]) -> Scope:
    """The scope of the rows that have one of these values."""
    distinct = dict.fromkeys(tuple(row) for row in rows)
    return Scope(values=Values(tuple(columns), tuple(distinct)))


@dataclass(frozen=True)
class Doubt:
    """Some rows may have changed in a way that the log does not show. A mend compares them, and writes what differs."""

    reason: str
    """A clause for the log and for `status`, such as "partition sales_2030 was dropped". It quotes no row."""
    scope: Scope = Scope()
    """In the source's column names."""
    mark: str = ""
    """What is doubted had happened by this mark, so the mend starts once the target has passed it."""
    may_remove: bool = True
    """Rows of the scope may be gone from the source. If not, a target that cannot be read is only sent the scope."""
    asked: bool = False
    """The user asked for it, which also passes over the bad rows that were logged before."""
    raised_at: datetime = field(default_factory=lambda: datetime.now(UTC))
    mended_below: str | None = None
    """How far the mend has come, as a value of the key's first column."""
    partition_dropped: bool = False
    """The rows left with a dropped or detached partition, so a target with `on_partition_drop: keep` keeps them."""
    of_impossible_dates: bool = False
    """Only rows with a date such as 2031-00-00 are doubted, so a target that cannot hold one needs no mend."""


@dataclass(frozen=True)
class Archived:
    """In this scope, the target keeps rows that the source no longer has."""

    scope: Scope
    column_ids: dict[str, int | None] = field(default_factory=dict)
    """Of the scope's columns, by which they are found after a rename."""


@dataclass(frozen=True)
class LogGap:
    """A stretch of the log whose changes to a table never reached the target. A mend brought only their result."""

    after: str
    through: str
    reason: str
