"""Follows each of a table's columns through ALTER TABLE: what it is called, and whether its values stay."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from tailrace.model.schema import Alteration, Column, Naming, Table
from tailrace.sources.mysql.ddl.clauses import (
    AddColumn,
    AddPrimaryKey,
    ChangeColumn,
    ChangeDefault,
    Clause,
    ConvertCharset,
    DropColumn,
)
from tailrace.sources.mysql.ddl.definitions import Definition, Storage, fill_of, keeps_values, storage_of
from tailrace.sources.mysql.ddl.tokens import tokens, unquoted
from tailrace.sources.mysql.disguised import DISGUISES


@dataclass(frozen=True)
class _Retyping:
    storage: Storage
    strict: bool
    stretch: int
    """How many stretches had ended by then."""


@dataclass(eq=False)
class _Tracked:
    name: str
    storage: Storage
    """As it was at first."""
    nullable: bool
    counts: bool
    old_name: str | None = None
    added_as: Definition | None = None
    retypings: list[_Retyping] = field(default_factory=list)
    keeps_default: bool = True
    rewritten: bool = False


class ColumnTracker:
    def __init__(self, old: Table) -> None:
        self._old = old
        counters = old.fingerprint.get("counters", ())
        self._columns = [
            _Tracked(column.name, storage_of(column.type), column.nullable, column.name in counters, column.name)
            for column in old.columns
        ]
        self._stretches: list[tuple[str, dict[str, _Tracked]]] = []
        self._may_fill_nulls = False

    def end_stretch(self, through: str) -> None:
        """The log has the present names through this mark."""
        if not self._stretches or self._stretches[-1][0] != through:
            self._stretches.append((through, {column.name: column for column in self._columns}))

    def alter(self, clauses: Sequence[Clause], strict: bool) -> None:
        """Every clause of one statement means a column by the name that it had before the statement."""
        before = {column.name.lower(): column for column in self._columns}
        for clause in clauses:
            match clause:
                case DropColumn(name):
                    self._columns = [column for column in self._columns if column is not before.get(name.lower())]
                case ChangeColumn(name) if name.lower() in before:
                    self._change(before[name.lower()], clause, strict)
                case ChangeDefault(name) if name.lower() in before:
                    before[name.lower()].keeps_default = False
                case ConvertCharset(charset):
                    self._convert(charset, strict)
                case AddPrimaryKey():
                    self._may_fill_nulls |= not strict
        for clause in clauses:
            # A name that is taken was added with IF NOT EXISTS.
            if isinstance(clause, AddColumn) and not self._find(clause.name):
                new = clause.definition
                self._columns.append(_Tracked(clause.name, new.storage, not new.required, new.counts, added_as=new))
        # MariaDB lets a statement change a column that it adds.
        changed = {clause.name.lower() for clause in clauses if isinstance(clause, ChangeColumn | ChangeDefault)}
        for added in filter(None, map(self._find, changed - before.keys())):
            added.rewritten = True

    def _find(self, name: str) -> _Tracked | None:
        return next((column for column in self._columns if column.name.lower() == name.lower()), None)

    def _change(self, column: _Tracked, clause: ChangeColumn, strict: bool) -> None:
        column.name = clause.new_name
        if (new := clause.definition) is None:
            return
        # A TIMESTAMP that refuses NULL takes the present time in its place, even in a strict mode.
        fills_nulls = column.nullable and new.required and (not strict or new.storage.family == "timestamp")
        numbers_rows = new.counts and not column.counts
        was_retyped = bool(column.retypings)
        column.rewritten |= fills_nulls or numbers_rows or (new.computed and was_retyped)
        column.retypings.append(_Retyping(new.storage, strict, len(self._stretches)))
        column.nullable = not new.required
        column.counts = new.counts
        column.keeps_default = False

    def _convert(self, charset: str, strict: bool) -> None:
        for column in self._columns:
            storage = column.retypings[-1].storage if column.retypings else column.storage
            if storage.family.endswith(("char", "text")) or storage.family in ("enum", "set"):
                column.retypings.append(_Retyping(replace(storage, charset=charset), strict, len(self._stretches)))

    def alteration(self, new: Table) -> Alteration:
        """Where the statements do not explain `new`, its columns are paired by name, and count as rewritten."""
        pairs = {tracked: column for column in new.columns if (tracked := self._find(column.name))}
        became = {tracked.old_name: column.name for tracked, column in pairs.items() if tracked.old_name}
        kept = {column.name for tracked, column in pairs.items() if self._keeps_values(tracked, column)}
        retyped = {column.name for tracked, column in pairs.items() if _is_retyped(tracked, column)}
        kept -= self._recomputed(new, became, retyped)
        added = {}
        for tracked, column in pairs.items():
            if tracked.added_as and column.name in kept:
                fills = new.fingerprint["fills"]
                is_in_catalog = tracked.keeps_default and column.name in fills
                if fill := [fills[column.name]] if is_in_catalog else fill_of(tracked.added_as, column.type):
                    added[column.name] = fill[0]
                else:
                    kept.remove(column.name)
        rewritten = tuple(name for name in new.layout if name not in kept)
        namings = tuple(self._naming(index, pairs, rewritten) for index in range(len(self._stretches)))
        return Alteration(added=added, became=became, rewritten=rewritten, namings=namings)

    def _keeps_values(self, tracked: _Tracked, column: Column) -> bool:
        if tracked.rewritten or (self._may_fill_nulls and tracked.nullable and not column.nullable):
            return False
        last = storage_of(column.type)
        if last.scale != tracked.storage.scale and tracked.old_name in (self._old.key or self._old.layout):
            # Rows are told apart by their text, in which 1.5 is not 1.50.
            return False
        if not tracked.retypings:
            return tracked.added_as is not None or tracked.storage == last
        # The catalog spells the last definition in full.
        steps = [*tracked.retypings[:-1], replace(tracked.retypings[-1], storage=last)]
        befores = [tracked.storage, *(step.storage for step in steps)]
        return all(keeps_values(old, step.storage, step.strict) for old, step in zip(befores, steps, strict=False))

    def _recomputed(self, new: Table, became: dict[str, str], retyped: set[str]) -> set[str]:
        """The generated columns whose expressions, or the types in them, have changed."""
        renamed = {old.lower(): name.lower() for old, name in became.items()}
        changed = {name.lower() for name in retyped}
        found = set()
        for old_name, name in became.items():
            before = _terms(self._old.fingerprint["computed"].get(old_name, ""))
            after = _terms(new.fingerprint["computed"].get(name, ""))
            expected = [f"`{renamed.get(unquoted(term), '')}`" if term[0] == "`" else term for term in before]
            if expected != after or changed.intersection(map(unquoted, after)) or (after and name in retyped):
                found.add(name)
        return found

    def _naming(self, index: int, pairs: dict[_Tracked, Column], rewritten: Sequence[str]) -> Naming:
        through, logged = self._stretches[index]
        columns = {}
        dropped = {}
        unconverted = []
        for name, tracked in logged.items():
            if tracked in pairs:
                columns[name] = pairs[tracked].name
                is_retyped_later = any(step.stretch > index for step in tracked.retypings)
                is_unexplained = tracked.old_name is not None and not tracked.retypings
                if columns[name] in rewritten and (is_retyped_later or is_unexplained):
                    unconverted.append(columns[name])
            elif tracked.old_name and _fits_old_column(tracked, index):
                dropped[name] = tracked.old_name
        return Naming(through, columns, dropped, tuple(unconverted))


def _fits_old_column(dropped: _Tracked, stretch: int) -> bool:
    """Whether that stretch's values are of the column's first kind. A UUID that the catalog lacks is read as bytes."""
    earlier = (step.storage for step in dropped.retypings if step.stretch <= stretch)
    is_alike = all(keeps_values(dropped.storage, storage, strict=True) for storage in earlier)
    return is_alike and dropped.storage.family not in DISGUISES


def _is_retyped(tracked: _Tracked, column: Column) -> bool:
    return bool(tracked.retypings) and tracked.storage != storage_of(column.type)


def _terms(expression: str) -> list[str]:
    """The catalog quotes each column's name with backticks."""
    return [term.lower() if term[0] == "`" else term for term in tokens(expression)]
