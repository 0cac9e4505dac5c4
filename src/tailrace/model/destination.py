"""A table as it should be on a target."""

from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property

from tailrace.model import changelog
from tailrace.model.partitioning import PartitionBy
from tailrace.model.schema import BIGINT, BOOL, TEXT, TIMESTAMPTZ, Column, TableName


class Mode(StrEnum):
    MIRROR = "mirror"
    SOFT_DELETE = "soft_delete"
    HISTORY = "history"
    CHANGES = "changes"

    @property
    def keeps_history(self) -> bool:
        """A load cannot bring back what such a table has missed."""
        return self in (Mode.HISTORY, Mode.CHANGES)


class Conversion(StrEnum):
    STRIP_NUL = "strip_nul"
    UNFIT_TO_NULL = "unfit_to_null"


DELETED = "_deleted"
VALID_FROM = "_valid_from"
VALID_TO = "_valid_to"

_MODE_COLUMNS = {
    Mode.MIRROR: (),
    Mode.SOFT_DELETE: (Column(DELETED, BOOL),),
    Mode.HISTORY: (Column(VALID_FROM, TIMESTAMPTZ), Column(VALID_TO, TIMESTAMPTZ)),
    Mode.CHANGES: changelog.COLUMNS,
}


@dataclass(frozen=True)
class Destination:
    name: TableName
    columns: tuple[Column, ...]
    """Batches carry these columns. See also `all_columns`."""
    key: tuple[str, ...] = ()
    """Changes find their row by it. Empty makes the table a multiset, whose rows match by exact value."""
    primary_key: tuple[str, ...] = ()
    """This is the source's. It differs from `key` if the log names rows by another index, or if it is deferrable."""
    mode: Mode = Mode.MIRROR
    cycle_column: str | None = None
    origin_column: str | None = None
    """This column holds the task's name and joins the key. The task touches no row with another value."""
    convert: tuple[Conversion, ...] = ()
    """These say what to do about values that the target cannot hold. They never apply to the key."""
    partition_by: PartitionBy = ()
    """Only Delta and Iceberg heed it. If it is empty, a table keeps the partitioning that it has."""

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(column.name for column in self.columns)

    @property
    def all_columns(self) -> tuple[Column, ...]:
        """Lists the columns together with those that the mode and the task add."""
        added = {column.name: column for column in _MODE_COLUMNS[self.mode]}
        if self.cycle_column:
            added[self.cycle_column] = Column(self.cycle_column, BIGINT)
        if self.origin_column:
            added[self.origin_column] = Column(self.origin_column, TEXT, nullable=False)
        # Only a mirror's rows are always whole rows of the present table.
        own = self.columns if self.mode is Mode.MIRROR else (replace(c, nullable=True) for c in self.columns)
        return (*own, *added.values())


@dataclass(frozen=True)
class Evolution:
    """An evolution leads from what the task last made of a table (None if nothing) to what it needs now."""

    old: Destination | None
    new: Destination
    added: dict[str, str | None] = field(default_factory=dict)
    """Existing rows get these values in new columns, and NULL in the new columns that are not listed."""
    keep: bool = False
    """Dropped columns stay in place, unless they are excluded."""
    two_way: bool = False
    """Applications write the table too, so a new column that it already has keeps its values."""
    excluded: tuple[str, ...] = ()
    """The task file holds these dropped columns back. Their values must go, whatever `keep` says."""
    became: dict[str, str] | None = None
    """This maps each column that lives on to its new name. It may also rename a column that was kept earlier."""
    first: "Evolution | None" = None
    """This renames the columns that are in the way. The engine has it carried out first, so a target ignores it."""

    @property
    def set_aside(self) -> dict[str, str]:
        return self.first.renames if self.first else {}

    @property
    def renames(self) -> dict[str, str]:
        """Maps the name of each stored column that is renamed to its new one."""
        names = (self.became or {}) | {old.name: new.name for old, new in self.pairs}
        return {old: new for old, new in names.items() if old != new}

    @property
    def pairs(self) -> list[tuple[Column, Column]]:
        """Pairs each old column with its new one.

        Without `became`, that is by id where the old name is gone and the new one is new, and else by name.
        """
        before = {column.name: column for column in self.old.all_columns} if self.old else {}
        if self.old and self.became is not None:
            origins = {name: name for name in before if name not in self.old.names}
            origins |= {new: old for old, new in self.became.items() if old in before}
            return [(before[origins[new.name]], new) for new in self.new.all_columns if new.name in origins]
        after = {column.name for column in self.new.all_columns}
        by_id = {column.id: column for column in before.values() if column.id is not None and column.name not in after}
        pairs = []
        for new in self.new.all_columns:
            if new.name in before:
                pairs.append((before[new.name], new))
            elif new.id in by_id:
                pairs.append((by_id[new.id], new))
        return pairs

    @property
    def dropped(self) -> list[Column]:
        if not self.old:
            return []
        kept = {old.name for old, _ in self.pairs}
        return [column for column in self.old.all_columns if column.name not in kept]

    @property
    def removed(self) -> list[Column]:
        """Lists the dropped columns that do not stay in place."""
        return [column for column in self.dropped if not self.keep or column.name in self.excluded]

    @property
    def retyped(self) -> list[tuple[Column, Column]]:
        return [(old, new) for old, new in self.pairs if str(old.type) != str(new.type)]

    @property
    def rekeyed(self) -> bool:
        """Says whether the table's rows are identified differently now. Renaming a key's column does not count."""
        if self.old is None:
            return False
        if self.old.mode != self.new.mode or self.old.origin_column != self.new.origin_column:
            return True
        renamed = {old.name: new.name for old, new in self.pairs}
        key = {renamed.get(name) for name in self.old.key}
        primary_key = {renamed.get(name) for name in self.old.primary_key}
        return key != set(self.new.key) or primary_key != set(self.new.primary_key)
