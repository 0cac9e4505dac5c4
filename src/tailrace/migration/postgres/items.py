"""A schema as things that can be made one at a time, and when each is made."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

from tailrace.migration.contract import Left
from tailrace.migration.postgres.catalog import Relation, Rule, TypeFacts
from tailrace.migration.postgres.dump import Address
from tailrace.model.schema import TableName


class Stage(IntEnum):
    """An item is also made earlier if another needs it."""

    BEFORE_LOAD = 0
    AFTER_LOAD = 1
    CUTOVER = 2
    LAST = 3
    """These could get in the way of the others, as grants, row-level security and event triggers do."""


@dataclass(frozen=True)
class Item:
    label: str
    kind: str
    """This is pg_dump's word for it."""
    stage: Stage
    statements: tuple[str, ...]
    removal: str = ""
    address: Address | None = None
    """This is the source's. An item without one, such as a comment or a grant, is harmless to make again."""
    needs: tuple[str, ...] = ()
    owning: str = ""
    table: TableName | None = None
    """A table, an index or a constraint belongs to this replicated table."""
    rule: Rule | None = None
    type: TypeFacts | None = None
    runs_user_code: bool = False


@dataclass(frozen=True)
class Blueprint:
    """What the target's schema should be. It holds no definition of anything that the task holds back."""

    items: dict[str, Item]
    """They are kept by label, each after those that it needs."""
    relations: tuple[Relation, ...]
    """These have only the columns that are copied as they are."""
    source_tables: frozenset[str]
    """These are the labels of all of the source's tables, copied or not."""
    left: tuple[Left, ...]
    holds_back: bool
    """Some table or column does not reach the target as it is."""

    @cached_property
    def tables(self) -> dict[TableName, Item]:
        """These are the tables that are no partitions."""
        roots = [relation for relation in self.relations if relation.kind in ("r", "p") and not relation.bound]
        return {relation.name: self.items[relation.label] for relation in roots}

    @cached_property
    def addresses(self) -> set[Address | None]:
        return {item.address for item in self.items.values()}

    def spares(self, made: Item) -> bool:
        """A table that has only left the task keeps its copy, with the sequences, indexes and checks that it has."""
        if made.type and any(left.what == made.label for left in self.left):
            # The copy of a table or column that has left the task may still be of this type.
            return True
        is_part = made.kind in ("TABLE", "SEQUENCE") or (made.rule is not None and made.rule.kind != "f")
        tables = (made.label, *made.needs) if is_part else ()
        return any(label in self.source_tables and label not in self.items for label in tables)

    def with_needs(self, chosen: Iterable[Item]) -> list[Item]:
        labels = set()
        waiting = [item.label for item in chosen]
        while waiting:
            label = waiting.pop()
            if label in self.items and label not in labels:
                labels.add(label)
                waiting += self.items[label].needs
        return [item for label, item in self.items.items() if label in labels]
