"""Makes and drops items on the target, and keeps a note of each that it has made.

Only what has a note is ever dropped for being absent from the source, so the user's own objects are safe.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

from tailrace.drivers.postgres.arrays import run
from tailrace.drivers.postgres.connection import Connection, Server, quote
from tailrace.migration.postgres import notes
from tailrace.migration.postgres.catalog import Catalog, Rule, read_catalog
from tailrace.migration.postgres.items import Blueprint, Item
from tailrace.migration.postgres.rules import LOCK_TIMEOUT, rule_removal, rule_renaming, steps_beside_writes
from tailrace.migration.postgres.types import type_alterations
from tailrace.model.checkpoint import from_json, to_json
from tailrace.model.errors import TableError, TailraceError, Transient
from tailrace.model.schema import TableName

_NOTE = "object "
_HOLD_DATA = {"TABLE", "SCHEMA", "EXTENSION", "TYPE", "DOMAIN", "SEQUENCE"}
"""These are never dropped only to be made again."""


class Restorer:
    """It serves one phase, on one connection."""

    def __init__(self, server: Server, connection: Connection, task: str, blueprint: Blueprint) -> None:
        self.server = server
        self.connection = connection
        self.task = task
        self.blueprint = blueprint
        self._catalog: Catalog | None = None
        self._labels: set[str] = set()
        with server.errors():
            notes.provide_table(connection)
            stored = notes.read(connection, task, _NOTE)
        self.made = {label: from_json(Item, text) for label, text in stored.items()}

    @property
    def catalog(self) -> Catalog:
        """This is the target's, as of the last `look_again`."""
        if self._catalog is None:
            with self.server.errors():
                self._catalog = read_catalog(self.connection)
            self._labels = set(self._catalog.labels.values())
        return self._catalog

    def look_again(self) -> None:
        self._catalog = None

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """If it fails, what is known here of the target is rolled back with it."""
        made = dict(self.made)
        catalog = self._catalog
        labels = set(self._labels)
        try:
            with self.server.errors(), self.connection.transaction():
                yield
        except TailraceError:
            self.made = made
            self._catalog = catalog
            self._labels = labels
            raise

    def execute(self, *statements: str) -> None:
        with self.server.errors(), self.connection.transaction():
            for statement in statements:
                run(self.connection, statement)

    def exists(self, label: str) -> bool:
        return bool(self.catalog) and label in self._labels

    def has_rows(self, table: TableName) -> bool:
        with self.server.errors():
            return bool(run(self.connection, f"SELECT FROM {quote(*table)} LIMIT 1").rowcount)

    def is_current(self, item: Item) -> bool:
        made = self.made.get(item.label)
        if made is None or made.statements != item.statements or not self.exists(item.label):
            return False
        if item.rule is None:
            return item.address is not None
        present = self.catalog.rules.get(item.label)
        if present is None or present.valid != item.rule.valid:
            return False
        # The source may have made it again, for a new column that has taken the name of the old one.
        return made.address == item.address or present.definition == item.rule.definition

    def make(self, item: Item, beside_stream: bool = False) -> None:
        """Brings the item into being, or up to date."""
        if self.is_current(item):
            # An object that the source has made again, just as it was, has a new address.
            if self.made[item.label] != item:
                self._note(item)
        elif item.rule:
            self._make_rule(item, item.rule, beside_stream)
        elif item.address and self.exists(item.label):
            self._update(item)
        else:
            self.run_for(item, item.statements)
            if item.kind == "DOMAIN":
                self._note_checks(item)

    def _note_checks(self, domain: Item) -> None:
        """They have come with it."""
        for item in self.blueprint.items.values():
            if item.rule and item.rule.kind == "d" and item.rule.valid and domain.label in item.needs:
                self._note(item)
                self._labels.add(item.label)

    def run_for(self, item: Item, statements: Sequence[str]) -> None:
        """Runs the statements, and notes the item as made, in one transaction."""
        with self.server.errors(), self.connection.transaction():
            if item.runs_user_code:
                self.execute("SET LOCAL search_path TO DEFAULT")
            self.execute(*statements)
            self._note(item)
        self._labels.add(item.label)

    def _note(self, item: Item) -> None:
        with self.server.errors():
            notes.write(self.connection, self.task, _NOTE + item.label, to_json(item))
        self.made[item.label] = item

    def _update(self, item: Item) -> None:
        text = item.statements[0]
        if item.kind == "TABLE":
            # Its columns are followed by the engine, and the rest at cutover.
            return
        if item.type and item.label in self.catalog.types:
            self.run_for(item, type_alterations(item.type, self.catalog.types[item.label]))
        elif sequence := re.match(r"CREATE (?:UNLOGGED )?(SEQUENCE .*)\n((?s:.*))", text):
            options = sequence[2] if " AS " in sequence[2] else f"AS bigint {sequence[2]}"
            options = options.removesuffix(";") + ("" if " CYCLE" in options else " NO CYCLE")
            self.run_for(item, [f"ALTER {sequence[1]} {options} RESTART"])
        elif item.kind in _HOLD_DATA - {"SEQUENCE"}:
            self._note(item)
        elif not self._replace_in_place(item):
            with self.transaction():
                self._drop_dependants(item.label)
                self.run_for(item, [item.removal, *item.statements])
            self.look_again()

    def _replace_in_place(self, item: Item) -> bool:
        if item.kind not in ("FUNCTION", "PROCEDURE", "AGGREGATE"):
            return False
        try:
            self.run_for(item, [item.statements[0].replace("CREATE ", "CREATE OR REPLACE ", 1)])
        except TableError:
            # Its result or the names of its parameters have changed.
            return False
        return True

    # Indexes and constraints.

    def _make_rule(self, item: Item, rule: Rule, beside_stream: bool) -> None:
        present = self.catalog.rules.get(item.label) or self._twin(rule)
        if present and self._is_alike(present, rule):
            renaming = [] if present.name == rule.name else [rule_renaming(present, rule.name)]
            self.run_for(item, [*renaming, *item.statements[1:]])
            self.catalog.rules.pop(self.catalog.labels[present.address])
            return
        if present:
            with self.transaction():
                self._drop_dependants(item.label)
                self.execute(rule_removal(present))
            self.look_again()
        elif rule.kind == "d":
            # It may have come with its domain, since the catalog was read.
            self.execute(rule_removal(rule))
        has_index = self._has_index_for(rule)
        steps = steps_beside_writes(item, rule, has_index) if beside_stream or has_index else None
        if steps is None:
            self.run_for(item, item.statements)
            return
        # The note comes first, so that a half-built one is found if the source drops it meanwhile.
        self._note(item)
        try:
            with self.server.errors():
                for step in steps:
                    run(self.connection, step)
        except TailraceError as error:
            # An invalid index still refuses rows. After a passing error, the next try finds it.
            if not isinstance(error, Transient):
                self.execute(f"SET lock_timeout = '{LOCK_TIMEOUT}'")
                self._drop_half_built(rule)
            raise
        self._labels.add(item.label)

    def _has_index_for(self, rule: Rule) -> bool:
        """An earlier try may have built a constraint's index, or part of it, and not added the constraint."""
        if rule.kind not in ("p", "u"):
            return False
        for present in self.catalog.rules.values():
            if present.kind == "i" and (present.table, present.name) == (rule.table, rule.name):
                if present.valid and present.index == rule.index:
                    return True
                self.execute(rule_removal(present))
        return False

    def _drop_half_built(self, rule: Rule) -> None:
        self.look_again()
        for present in self.catalog.rules.values():
            if (present.table, present.name) == (rule.table, rule.name):
                self.execute(rule_removal(present))
        self.look_again()

    def _is_alike(self, present: Rule, rule: Rule) -> bool:
        same_definition = present.definition == rule.definition and present.kind == rule.kind
        return (same_definition and present.valid == rule.valid) or (present.inherited and present.kind == "c")

    def _twin(self, rule: Rule) -> Rule | None:
        """Finds the rule under another name: an earlier one, the engine's, or one that the server chose."""
        for label, present in self.catalog.rules.items():
            if present.table == rule.table and label not in self.blueprint.items:
                is_the_key = present.kind == rule.kind == "p"
                if is_the_key or (present.definition, present.valid) == (rule.definition, rule.valid):
                    return present
        return None

    # Dropping.

    def obsolete(self) -> list[Item]:
        """Lists what was made here, and is no longer in the blueprint."""
        return [item for label, item in self.made.items() if label not in self.blueprint.items]

    def drop(self, item: Item) -> None:
        """Whatever was made here and needs it goes too, to be made again by a later phase."""
        with self.transaction():
            if item.removal:
                self._drop_dependants(item.label)
            if item.address is None:
                # Its subject may be gone already.
                with suppress(TableError):
                    self.execute(*filter(None, [item.removal]))
            elif item.removal and self.exists(item.label):
                self._remove(item)
            self.forget(item.label)

    def _remove(self, item: Item) -> None:
        present = self.catalog.rules.get(item.label)
        # A partition's piece of its parent's index goes with that.
        if present and present.inherited:
            return
        try:
            self.execute(item.removal)
        except TableError as error:
            if "does not exist" not in error.message:
                raise

    def forget(self, label: str) -> None:
        with self.server.errors():
            notes.remove(self.connection, self.task, _NOTE + label)
        self.made.pop(label, None)
        self._labels.discard(label)

    def _drop_dependants(self, label: str) -> None:
        for item in [item for item in self.made.values() if label in item.needs and item.kind not in _HOLD_DATA]:
            is_a_key = item.rule is not None and item.rule.kind == "p"
            if item.label in self.made and item.address and not is_a_key:
                self.made[item.label] = _without_need(item, label)
                self.drop(item)


def _without_need(item: Item, label: str) -> Item:
    """Two views can need each other, and must not be dropped in a circle."""
    return replace(item, needs=tuple(need for need in item.needs if need != label))


def attempt(work: Callable[[], object]) -> TailraceError | None:
    """Returns the error of a statement that the server has refused. One that may pass is raised."""
    try:
        work()
    except Transient:
        raise
    except TailraceError as error:
        return error
    return None
