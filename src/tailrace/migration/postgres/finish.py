"""The cutover's part of a schema copy: whatever the target still lacks, or has in an outdated form."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from tailrace.drivers.postgres.connection import quote
from tailrace.migration.contract import Left
from tailrace.migration.postgres.catalog import Relation
from tailrace.migration.postgres.columns import column_placing, table_alterations
from tailrace.migration.postgres.items import Item, Stage
from tailrace.migration.postgres.partitions import follow_partitions, is_former
from tailrace.migration.postgres.restorer import Restorer, attempt
from tailrace.migration.postgres.rules import rule_creation, rule_removal
from tailrace.model.errors import BadRow, TailraceError
from tailrace.targets.sql.layout import INDEX_MARK

_MOST_ROUNDS = 6
_OPTIONAL = {"EXTENSION", "FOREIGN DATA WRAPPER", "EVENT TRIGGER", "SECURITY LABEL", "COMMENT", "ACL", "DEFAULT ACL"}
"""A managed server may not allow these. Whatever needs one of them fails in its own right."""


class Finisher:
    def __init__(self, restorer: Restorer) -> None:
        self._restorer = restorer
        self._blueprint = restorer.blueprint
        self._failures: dict[str, TailraceError] = {}
        self._done: set[str] = set()
        """These steps have succeeded."""
        self._has_made_rules = False

    def finish(self) -> list[Left]:
        # One step may need another in any order, as a new default needs its sequence, and an old sequence can go only
        # after its default. So there are rounds, for as long as they achieve something.
        for _ in range(_MOST_ROUNDS):
            done = len(self._done)
            self._round()
            if len(self._done) == done:
                break
        self._restorer.look_again()
        self._drop_our_own()
        self._refresh_views()
        self._make(item for item in self._blueprint.items.values() if item.stage is Stage.LAST and not _is_grant(item))
        return [*self._blueprint.left, *self._unlike(), *self._failed()]

    def _round(self) -> None:
        restorer = self._restorer
        # A step that has failed for a table's rows would only read them all again.
        self._failures = {what: error for what, error in self._failures.items() if isinstance(error, BadRow)}
        restorer.look_again()
        for root in {relation.root for relation in self._blueprint.relations if relation.partition_key}:
            self._try(f"the partitions of {root}", partial(follow_partitions, restorer, root))
        for item in restorer.obsolete():
            if item.label in restorer.made and not self._stays(item):
                self._try(f"the removal of {item.label}", partial(restorer.drop, item))
        self._alter_tables()
        restorer.look_again()
        self._make(item for item in self._blueprint.items.values() if item.stage is not Stage.LAST)
        self._has_made_rules = True

    def _stays(self, item: Item) -> bool:
        """A rule that the source has under another name is given the chance to be renamed."""
        blueprint = self._blueprint
        if item.rule and item.address in blueprint.addresses and not self._has_made_rules:
            return True
        return blueprint.spares(item)

    def _try(self, what: str, work: Callable[[], object]) -> None:
        if what in self._failures:
            return
        if error := attempt(work):
            self._failures[what] = error
        else:
            self._done.add(what)

    def _try_once(self, what: str, work: Callable[[], object]) -> None:
        if what not in self._done:
            self._try(what, work)

    def _make(self, items: Iterable[Item]) -> None:
        for item in items:
            self._try(item.label, partial(self._restorer.make, item))

    def _alter_tables(self) -> None:
        restorer = self._restorer
        restorer.look_again()
        for wanted in self._blueprint.relations:
            present = restorer.catalog.relations.get(wanted.name)
            if not present or wanted.kind == "m":
                continue
            if placing := column_placing(wanted, present):
                # This changes the facts, so the other alterations are left to the next round.
                self._try_once(f"the columns of {wanted.quoted}", partial(self._place_columns, placing))
            else:
                for what, statements in table_alterations(wanted, present):
                    self._try_once(what, partial(restorer.execute, *statements))
            item = self._blueprint.items[wanted.label]
            if restorer.made.get(item.label) != item:
                self._try(f"the storage of {wanted.quoted}", partial(restorer.run_for, item, item.statements[1:]))

    def _place_columns(self, statements: Sequence[str]) -> None:
        """The user's own indexes and constraints go with the columns, and no later step would make them again."""
        restorer = self._restorer
        before = restorer.catalog.rules
        with restorer.transaction():
            restorer.execute(*statements)
            restorer.look_again()
            for label, rule in before.items():
                is_copied = label in self._blueprint.items or label in restorer.made
                if not is_copied and not rule.inherited and label not in restorer.catalog.rules:
                    restorer.execute(rule_creation(rule))
            restorer.look_again()

    def _drop_our_own(self) -> None:
        """The engine's indexes and the former partitions served only the stream."""
        restorer = self._restorer
        for label, rule in restorer.catalog.rules.items():
            is_ours = INDEX_MARK in rule.name and label not in self._blueprint.items
            if is_ours and rule.kind != "p" and rule.table in self._blueprint.tables:
                self._try(f"the removal of {label}", partial(restorer.execute, rule_removal(rule)))
        for relation in restorer.catalog.relations.values():
            if relation.bound and is_former(relation.name) and not is_former(relation.parents[0]):
                self._try(f"the removal of {relation.label}", partial(self._drop_if_empty, relation))

    def _drop_if_empty(self, partition: Relation) -> None:
        """With `on_partition_drop: keep`, it has rows that are meant to stay."""
        restorer = self._restorer
        with restorer.transaction():
            if not restorer.has_rows(partition.name):
                detaching = f"ALTER TABLE {quote(*partition.parents[0])} DETACH PARTITION {partition.quoted}"
                restorer.execute(detaching, f"DROP TABLE {partition.quoted}")

    def _refresh_views(self) -> None:
        restorer = self._restorer
        populated = {r.label: r for r in self._blueprint.relations if r.kind == "m" and r.populated}
        for label in self._blueprint.items:
            if label in populated and label not in self._failures:
                # Its query may call functions that rely on the usual search path.
                statements = [
                    "SET LOCAL search_path TO DEFAULT",
                    f"REFRESH MATERIALIZED VIEW {populated[label].quoted}",
                ]
                self._try(f"the rows of {label}", partial(restorer.execute, *statements))

    def _unlike(self) -> Iterable[Left]:
        """Lists the differences that cannot be altered away."""
        catalog = self._restorer.catalog
        for label, item in self._blueprint.items.items():
            present = catalog.types.get(label)
            if item.type and present and present.attributes != item.type.attributes:
                yield Left(f"the attributes of {label}", "altering them could lose stored values", failed=True)
            if item.type and present and present.labels != item.type.labels:
                yield Left(f"the labels of {label}", "the target also has earlier ones, which PostgreSQL cannot remove")
        for wanted in self._blueprint.relations:
            found = catalog.relations.get(wanted.name)
            if found and bool(found.partition_key) != bool(wanted.partition_key):
                why = "the target's table was made otherwise; drop it there, and reload it"
                yield Left(f"the partitioning of {wanted.quoted}", why, failed=True)

    def _failed(self) -> Iterable[Left]:
        for what, error in self._failures.items():
            item = self._blueprint.items.get(what)
            is_optional = item is not None and item.kind in _OPTIONAL
            yield Left(what, error.message, failed=not is_optional)

    def give_access(self, more: Iterable[str]) -> list[Left]:
        """Owners and grants need the same roles on the target. What is refused is listed by its cause."""
        restorer = self._restorer
        items = self._blueprint.items.values()
        owning = [item.owning for item in items if item.owning and item.label in restorer.made]
        refused: dict[str, int] = defaultdict(int)
        # Grants come first, as a new owner needs its grant on the schema.
        for item in filter(_is_grant, items):
            if error := attempt(partial(restorer.make, item)):
                refused[error.message] += 1
        for statement in (*owning, *more):
            if error := attempt(partial(restorer.execute, statement)):
                refused[error.message] += 1
        return [Left(f"owners and grants ({count:,})", why) for why, count in refused.items()]


def _is_grant(item: Item) -> bool:
    return item.kind in ("ACL", "DEFAULT ACL")
