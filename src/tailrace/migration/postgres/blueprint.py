"""Turns a dump into the items that the target should have."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from tailrace.drivers.postgres.connection import quote
from tailrace.migration.contract import Left, Moved
from tailrace.migration.postgres.catalog import PG_CLASS, Catalog, Relation, Rule
from tailrace.migration.postgres.dump import NAME, Address, Entry, around_brackets, first_name, split
from tailrace.migration.postgres.items import Blueprint, Item, Stage
from tailrace.migration.postgres.rules import rule_creation, rule_removal
from tailrace.migration.postgres.withheld import PG_ATTRDEF, Part
from tailrace.model.schema import Column, TableName
from tailrace.targets.postgres.types import type_name

# The catalog gives these in a form that can also be applied to a table that already exists.
_FROM_THE_CATALOG = {"DEFAULT", "TABLE ATTACH", "CHECK CONSTRAINT"}
_LAST = {"ACL", "DEFAULT ACL", "ROW SECURITY", "EVENT TRIGGER", "COMMENT", "SECURITY LABEL"}
_DROPPED_AS = {"statistics object": "STATISTICS", "foreign-data wrapper": "FOREIGN DATA WRAPPER"}


class Drafter:
    def __init__(self, catalog: Catalog, copied: Mapping[TableName, Moved], withheld: Mapping[Part, str]) -> None:
        self._catalog = catalog
        self._copied = copied
        self._withheld = withheld
        self._by_oid = {relation.oid: relation for relation in catalog.relations.values()}
        self._items: dict[str, Item] = {}
        self._left: list[Left] = []
        self._labels: dict[int, str] = {}
        """These are the entries that have become items, by their ids."""
        self._passed_over: set[int] = set()

    def draft(self, entries: Sequence[Entry], checks_needs: Mapping[Address, Sequence[Address]]) -> Blueprint:
        """`checks_needs` has what each check constraint uses, which the dump says only of its table."""
        for entry in entries:
            label = self._catalog.labels.get(entry.address)
            if label and entry.kind != "ROW SECURITY":
                self._labels[entry.id] = label
        for entry in entries:
            self._add_entry(entry)
        for label, rule in self._catalog.rules.items():
            if rule.kind in ("c", "d") and not rule.inherited:
                self._add_check(label, rule, checks_needs.get(rule.address, ()))
        relations = [relation for relation in self._catalog.relations.values() if relation.label in self._items]
        kept = tuple(map(self._with_intact_columns, relations))
        tables = frozenset(relation.label for relation in self._catalog.relations.values())
        return Blueprint(self._items, kept, tables, (*self._tables_left(), *self._left), bool(self._withheld))

    def _cause(self, address: Address, column: int = 0) -> str | None:
        return self._withheld.get((*address, column))

    def _leave(self, what: str, cause: str) -> None:
        self._left.append(Left(what, f"it goes with {cause}, which the task does not copy as it is"))

    def _tables_left(self) -> Iterator[Left]:
        for relation in self._catalog.relations.values():
            if relation.kind in ("r", "p") and relation.root == relation.name and relation.name not in self._copied:
                yield Left(relation.label, "the task leaves it out, or gives it another name")

    def _add_entry(self, entry: Entry) -> None:
        label = self._labels.get(entry.id)
        if entry.kind in _FROM_THE_CATALOG:
            return
        if _is_not_the_applications(entry) or self._is_about_what_is_left(entry):
            self._passed_over.add(entry.id)
        elif label and (cause := self._cause(entry.address)):
            self._passed_over.add(entry.id)
            self._leave(label, cause)
            self._replace_primary_key(label)
        elif entry.kind == "USER MAPPING":
            self._left.append(Left(f"user mapping {entry.name}", "it may hold a password"))
        elif entry.kind in ("ACL", "DEFAULT ACL"):
            self._add_grants(entry)
        elif not label or _only_alters(entry):
            self._add_setting(entry)
        else:
            self._add_object(entry, label)

    def _is_about_what_is_left(self, entry: Entry) -> bool:
        """A comment or a grant goes without a word, as its subject is listed."""
        if entry.id in self._labels:
            return False
        if self._passed_over.intersection(entry.needs):
            return True
        for need in entry.needs:
            relation = self._relation(self._labels.get(need, ""))
            if relation and entry.name.startswith("COLUMN "):
                return any(entry.name.endswith(f".{name}") for name in self._hidden(relation))
            if relation and entry.name.startswith("CONSTRAINT "):
                name, _, _ = entry.name.removeprefix("CONSTRAINT ").rpartition(" ON ")
                rule = self._catalog.rules.get(f"table constraint {name} on {relation.quoted}")
                return bool(rule and self._cause(rule.address))
        return False

    def _relation(self, label: str) -> Relation | None:
        item = self._items.get(label)
        return self._by_oid.get(item.address[1]) if item and item.address and item.address[0] == PG_CLASS else None

    def _hidden(self, relation: Relation) -> list[str]:
        return [column.quoted for column in relation.columns if self._cause((PG_CLASS, relation.oid), column.number)]

    def _needs(self, entry: Entry) -> tuple[str, ...]:
        return tuple(self._labels[need] for need in entry.needs if need in self._labels)

    def _add(self, item: Item) -> None:
        if rule := item.rule:
            functions = any(need.startswith("function ") and need in self._items for need in item.needs)
            relation = self._catalog.relations.get(rule.table)
            if relation:
                item = replace(item, needs=tuple(dict.fromkeys([relation.label, *item.needs])))
            table = relation.root if relation and relation.root in self._copied else None
            item = replace(item, table=table, runs_user_code=functions, removal=rule_removal(rule))
            item = replace(item, stage=self._stage(item, rule))
        self._items[item.label] = item

    def _stage(self, item: Item, rule: Rule) -> Stage:
        if item.table is None or rule.deferrable:
            return Stage.CUTOVER
        key = self._copied[item.table].shape.destination.key
        is_key = rule.kind == "p" or (rule.is_unique and key and set(rule.columns) == set(key))
        if is_key:
            return Stage.BEFORE_LOAD
        is_partitioned = self._catalog.relations[rule.table].kind == "p"
        # The first two cannot be built beside writes. The others could refuse a row that the source holds.
        if rule.kind == "x" or (rule.kind == "f" and is_partitioned) or not rule.valid or item.runs_user_code:
            return Stage.CUTOVER
        if rule.kind == "f" and self._refers_to_filtered_table(rule):
            # The stream's rows are not checked, so only the cutover can tell whether each has its parent.
            return Stage.CUTOVER
        return Stage.AFTER_LOAD

    def _refers_to_filtered_table(self, foreign_key: Rule) -> bool:
        for name, moved in self._copied.items():
            if moved.shape.where and f"REFERENCES {self._catalog.relations[name].quoted}(" in foreign_key.definition:
                return True
        return False

    def _add_object(self, entry: Entry, label: str) -> None:
        item = Item(
            label=label,
            kind=entry.kind,
            stage=Stage.LAST if entry.kind in _LAST else Stage.CUTOVER,
            statements=(entry.text,),
            removal=_removal(label, entry),
            address=entry.address,
            needs=self._needs(entry),
            owning=entry.owning,
            rule=self._catalog.rules.get(label),
            type=self._catalog.types.get(label),
        )
        if item.rule:
            item = replace(item, statements=tuple(split(entry.text, ";")))
        elif entry.kind == "TABLE":
            relation = self._by_oid[entry.address[1]]
            statements = self._table_statements(entry, relation)
            parents = [
                self._catalog.relations[name].label for name in relation.parents if name in self._catalog.relations
            ]
            needs = (*item.needs, *parents)
            item = replace(item, stage=Stage.BEFORE_LOAD, statements=statements, table=relation.root, needs=needs)
        self._add(item)

    def _add_setting(self, entry: Entry) -> None:
        removal = ""
        if entry.kind == "ROW SECURITY":
            removal = entry.text.replace(" ENABLE ROW LEVEL SECURITY", " DISABLE ROW LEVEL SECURITY")
        elif subject := re.match(rf"COMMENT ON (?:{NAME}|[\s.])+? IS (?=E?')", entry.text):
            removal = f"{subject[0]}NULL"
        needs = self._needs(entry)
        label = f"{entry.kind.lower()} {entry.name}" + (f" of {needs[0]}" if needs else "")
        stage = Stage.LAST if entry.kind in _LAST else Stage.CUTOVER
        table = None
        if entry.kind == "INDEX ATTACH":
            # It is made together with the later of the two indexes.
            indexes = [self._items[need] for need in needs if need in self._items and self._items[need].rule]
            stage = max((index.stage for index in indexes), default=stage)
            table = indexes[0].table if indexes else None
        self._add(Item(label, entry.kind, stage, (entry.text,), removal, needs=needs, owning=entry.owning, table=table))

    def _add_grants(self, entry: Entry) -> None:
        """Each is an item of its own, so that a role that the target lacks costs no other role its grant."""
        for statement in split(entry.text, ";"):
            if "SESSION AUTHORIZATION" in statement:
                continue
            grant = re.fullmatch(rf"(.*?)GRANT (.*) TO ({NAME})( WITH GRANT OPTION)?", statement)
            removal = f"{grant[1]}REVOKE {grant[2]} FROM {grant[3]}" if grant else ""
            self._add(Item(statement, entry.kind, Stage.LAST, (statement,), removal, needs=self._needs(entry)))

    def _add_check(self, label: str, rule: Rule, uses: Sequence[Address]) -> None:
        relation = self._catalog.relations.get(rule.table)
        if rule.kind == "c" and not (relation and relation.label in self._items):
            return
        if cause := self._cause(rule.address):
            self._leave(label, cause)
            return
        needs = tuple(self._catalog.labels[address] for address in uses if address in self._catalog.labels)
        statement = rule_creation(rule)
        self._add(Item(label, "CHECK CONSTRAINT", Stage.CUTOVER, (statement,), "", rule.address, needs, rule=rule))

    def _replace_primary_key(self, label: str) -> None:
        """A key whose column is hashed or renamed still tells the rows apart."""
        rule = self._catalog.rules.get(label)
        if not rule or rule.kind != "p" or rule.table not in self._copied:
            return
        table = self._catalog.relations[rule.table].label
        key = self._copied[rule.table].shape.destination.primary_key
        if key and table in self._items and not rule.deferrable:
            self._left.pop()
            definition = f"PRIMARY KEY ({', '.join(map(quote, key))})"
            rule = replace(rule, definition=definition, index="", columns=key)
            statement = rule_creation(rule)
            self._add(Item(label, "CONSTRAINT", Stage.BEFORE_LOAD, (statement,), "", rule.address, (table,), rule=rule))

    def _table_statements(self, entry: Entry, relation: Relation) -> tuple[str, ...]:
        """The first statement makes the table, and the others are harmless to repeat."""
        creation, *settings = split(entry.text, ";")
        hidden = [f" ALTER COLUMN {name} " for name in self._hidden(relation)]
        settings = [setting for setting in settings if not any(mention in setting for mention in hidden)]
        # Defaults come from the catalog, which knows those that are held back.
        settings = [setting for setting in settings if " SET DEFAULT " not in setting]
        if relation.bound:
            # This form takes the columns that the parent has on the target, whatever the source's has by now.
            creation = f"CREATE TABLE {relation.quoted} PARTITION OF {quote(*relation.parents[0])} {relation.bound}"
            creation += f" PARTITION BY {relation.partition_key}" if relation.partition_key else ""
        elif pieces := around_brackets(creation):
            before, elements, after = pieces
            creation = f"{before}({', '.join(self._elements(relation, split(elements, ',')))}){after}"
        if entry.access_method != "heap" and relation.kind == "r":
            creation = f"SET LOCAL default_table_access_method = {entry.access_method}; {creation}"
        return (creation, *settings)

    def _elements(self, relation: Relation, elements: Sequence[str]) -> Iterator[str]:
        """Leaves out the checks, which would slow the load, and gives reshaped columns their new types."""
        shape = self._copied[relation.name].shape
        arriving = {column.name: column for column in shape.destination.columns}
        columns = {column.quoted: column for column in relation.columns}
        hidden = self._hidden(relation)
        for element in elements:
            column = columns.get(first_name(element))
            if column is None:
                not_null = re.fullmatch(rf"(?:CONSTRAINT {NAME} )?NOT NULL ({NAME}).*", element)
                if not_null and not_null[1] not in hidden:
                    yield element
            elif column.quoted in hidden:
                if (name := shape.names.get(column.name, "")) in arriving:
                    yield _plain(arriving[name])
            elif self._cause((PG_ATTRDEF, column.default_oid)):
                yield f"{column.quoted} {column.type}{column.collation}"
            else:
                yield element
        own = {shape.names.get(name) for name in shape.table.layout}
        yield from (_plain(column) for name, column in arriving.items() if name not in own)

    def _with_intact_columns(self, relation: Relation) -> Relation:
        if relation.kind == "m":
            return replace(relation, columns=())
        columns = []
        for column in relation.columns:
            cause = self._cause((PG_CLASS, relation.oid), column.number)
            default_cause = self._cause((PG_ATTRDEF, column.default_oid))
            what = f"{relation.quoted}.{column.quoted}"
            if default_cause and not relation.bound:
                self._leave(f"the {'expression' if column.generated else 'default'} of {what}", default_cause)
            if not cause:
                columns.append(replace(column, default=None, generated="") if default_cause else column)
            elif not relation.bound:
                self._left.append(Left(f"the definition of column {what}", "the task excludes, masks or reshapes it"))
        return replace(relation, columns=tuple(columns))


def _is_not_the_applications(entry: Entry) -> bool:
    """The trigger is the task's own, and an extension brings its comment with it."""
    is_our_trigger = entry.kind == "EVENT TRIGGER" and entry.name.startswith("tailrace_")
    return is_our_trigger or (entry.kind == "COMMENT" and entry.name.startswith("EXTENSION "))


def _only_alters(entry: Entry) -> bool:
    """One gives a query to a view that was made as a stand-in. The other switches a partition's trigger."""
    return entry.kind in ("RULE", "TRIGGER") and entry.text.startswith(("CREATE OR REPLACE VIEW", "ALTER TABLE"))


def _plain(column: Column) -> str:
    return f"{quote(column.name)} {type_name(column.type)}"


def _removal(label: str, entry: Entry) -> str:
    if label == "schema public":
        # It is in the dump only while its owner is unusual.
        return ""
    identity = re.match(rf"(ALTER TABLE .*? ALTER COLUMN {NAME}) ADD GENERATED ", entry.text)
    if entry.kind == "SEQUENCE" and identity:
        return f"{identity[1]} DROP IDENTITY IF EXISTS"
    for words, keyword in _DROPPED_AS.items():
        if label.startswith(words):
            return f"DROP {keyword}{label.removeprefix(words)}"
    return f"DROP {label}"
