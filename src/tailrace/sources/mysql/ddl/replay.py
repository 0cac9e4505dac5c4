"""Plays a stretch of the binlog's DDL over an older reading of one table, to explain a newer one."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

from tailrace.model.foreign_keys import declared_keys
from tailrace.model.schema import Alteration, Table, TableName
from tailrace.model.scope import Doubt, Scope
from tailrace.sources.mysql.ddl.clauses import AddCascade, ChangePartitions, DropConstraint, Repartition
from tailrace.sources.mysql.ddl.columns import ColumnTracker
from tailrace.sources.mysql.ddl.history import Stretch
from tailrace.sources.mysql.ddl.partitions import Partitioning
from tailrace.sources.mysql.ddl.statements import Altered, Created, Dropped, Effect, Renamed
from tailrace.sources.mysql.place import mark

Reach = Callable[[Collection[TableName]], Collection[TableName]]
"""Gives these tables, and all that a change to them can cascade to."""


class Replay:
    """It raises no doubt about a table that was dropped or swapped, as the stream does that where it happens."""

    def __init__(self, old: Table, new: Table, stretch: Stretch, ignores_case: bool, reach: Reach) -> None:
        self._old = old
        self._new = new
        self._stretch = stretch
        self._ignores_case = ignores_case
        self._reach = reach
        self._columns = ColumnTracker(old)
        facts = old.fingerprint.get("partitioning")
        self._partitioning = Partitioning(facts) if facts else None
        self._doubts: list[Doubt] = []
        self._parents = {key.partition(" in ")[2].rpartition(" (")[0] for key in declared_keys(old)}
        self._lost_parents: set[str] = set()

    def alteration(self) -> Alteration:
        earlier = list(self._stretch.earlier)
        for number, effect in self._stretch.effects:
            match effect:
                case Altered(table) if self._is_same(table, self._old.name):
                    self._columns.end_stretch(mark(number - 1))
                    self._alter(effect)
                case Dropped(table) | Renamed(table) if self._is_same(table, self._old.name):
                    self._columns.end_stretch(mark(number - 1))
                    self._partitioning = None
                case Renamed(table, new_name) if self._is_same(new_name, self._old.name):
                    # An online schema change alters a shadow of the table, and renames that into its place.
                    for altered in self._alterations_of(table, earlier):
                        self._columns.alter(altered.clauses, altered.strict)
            earlier.append(effect)
        found = self._columns.alteration(self._new)
        doubts = [*self._renamed_doubts(found), *self._unlogged_doubts()]
        return replace(found, doubts=tuple(doubts))

    def _folded(self, name: object) -> str:
        return str(name).lower() if self._ignores_case else str(name)

    def _is_same(self, one: TableName, other: TableName) -> bool:
        return self._folded(one) == self._folded(other)

    def _alterations_of(self, table: TableName, effects: Sequence[Effect]) -> list[Altered]:
        """Since it got that name."""
        found: list[Altered] = []
        for effect in effects:
            match effect:
                case Altered(name) if self._is_same(name, table):
                    found.append(effect)
                case Created(name) | Renamed(_, name) if self._is_same(name, table):
                    found.clear()
        return found

    def _alter(self, effect: Altered) -> None:
        # Outside InnoDB, a strict mode may still let a value be cut.
        self._columns.alter(effect.clauses, effect.strict and not (self._old.inexact or self._new.inexact))
        if DropConstraint() in effect.clauses:
            self._lost_parents |= self._parents
        for clause in effect.clauses:
            if isinstance(clause, AddCascade):
                self._parents.add(str(clause.parent))
            elif isinstance(clause, Repartition):
                self._partitioning = None
            elif isinstance(clause, ChangePartitions):
                self._change_partitions(clause)

    def _change_partitions(self, clause: ChangePartitions) -> None:
        partitioning = self._partitioning
        if partitioning and not clause.replaced:
            partitioning.replace((), clause.added)
        losing = [name for name in clause.replaced if partitioning and partitioning.loses_rows(name, clause.added)]
        for name in clause.emptied or losing:
            is_dropped = name in clause.replaced and not clause.added
            for scope in self._scopes_of(name):
                vague = ", and no range holds its rows" if scope.is_whole_table else ""
                reason = f"partition {name} was {clause.verb}{vague}"
                self._doubts.append(Doubt(reason, scope, partition_dropped=is_dropped))
            if partitioning and partitioning.takes_impossible_dates(name):
                reason = f"partition {name} was {clause.verb}, and no range holds the impossible dates that it takes"
                # A row that came in with an exchange concerns every target, if only as a bad row.
                only_left = is_dropped or clause.verb == "truncated"
                self._doubts.append(Doubt(reason, partition_dropped=is_dropped, of_impossible_dates=only_left))
        if partitioning and clause.replaced:
            partitioning.replace(clause.replaced, clause.added)
        elif clause.replaced and clause.added and self._is_listed:
            self._doubts.append(Doubt("LIST partitions were reorganized, which may delete rows"))

    @property
    def _is_listed(self) -> bool:
        return any(
            table.fingerprint.get("partitioning", {}).get("method") == "LIST" for table in (self._old, self._new)
        )

    def _scopes_of(self, partition: str) -> list[Scope]:
        if self._partitioning:
            for column in self._old.columns:
                if column.name.lower() == self._partitioning.column.lower():
                    return self._partitioning.scopes(partition, column)
        return [Scope()]

    def _renamed_doubts(self, found: Alteration) -> Iterator[Doubt]:
        for doubt in self._doubts:
            yield replace(doubt, scope=doubt.scope.as_far_as(found.became or {}))

    def _unlogged_doubts(self) -> Iterator[Doubt]:
        was = self._old.fingerprint
        now = self._new.fingerprint
        if now.get("absence", was.get("absence")) != was.get("absence"):
            yield Doubt("its changes were passed over while the task did not want it")
        # A reading that an earlier release stored has this in place of the engine.
        if "SYSTEM VERSIONED" in (was["engine"], now["engine"]) and was["engine"] != now["engine"]:
            yield Doubt("its system versioning changed")
        for parent in sorted(self._parents_judged_without_their_key()):
            yield Doubt(f"a change in {parent} may have cascaded by a foreign key that is gone or has changed since")

    def _parents_judged_without_their_key(self) -> set[str]:
        """The stream finds cascades by the catalog, which is ahead of it when it lags."""
        gone = {key.rpartition(" (")[0] for key in declared_keys(self._old)}
        gone -= {key.rpartition(" (")[0] for key in declared_keys(self._new)}
        lost = self._lost_parents | {key.partition(" in ")[2] for key in gone}
        # The stream does not even look at a table of another database, unless it knows it for a parent.
        unseen = {parent for parent in lost if not self._folded(parent).startswith(self._own_prefix())}
        if not lost or not self._stretch.judged_late:
            return unseen
        cut_off = [
            effect.table
            for _, effect in self._stretch.effects
            if isinstance(effect, Altered) and DropConstraint() in effect.clauses
            if not self._is_same(effect.table, self._old.name)
        ]
        changed = set(map(self._folded, self._reach([*self._stretch.judged_late, *cut_off])))
        return unseen | {parent for parent in lost if self._folded(parent) in changed}

    def _own_prefix(self) -> str:
        return self._folded(TableName(self._old.name.schema, ""))
