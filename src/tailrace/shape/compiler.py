"""Turns a table's entry in the task file into a shape. DuckDB is imported only if the entry has an expression."""

import hashlib
import json
from dataclasses import replace
from typing import TYPE_CHECKING

from tailrace.model.destination import Destination, Mode
from tailrace.model.errors import TableError
from tailrace.model.names import match_column
from tailrace.model.partitioning import parse_terms
from tailrace.model.schema import Column, Kind, Table, TableName
from tailrace.model.settings import Latest
from tailrace.model.source import Need
from tailrace.shape.lookup import Lookup
from tailrace.shape.outputs import Outputs
from tailrace.shape.recipe import Recipe, destination_name
from tailrace.shape.shape import Shape

if TYPE_CHECKING:
    from tailrace.shape.aggregate import Aggregate
    from tailrace.shape.expressions import Expression


def compile_shape(recipe: Recipe, table: Table, catalog: dict[TableName, Table]) -> Shape:
    """Raises `TableError`, which names the key at fault."""
    return _Compiler(recipe, table, catalog).shape()


class _Compiler:
    def __init__(self, recipe: Recipe, table: Table, catalog: dict[TableName, Table]) -> None:
        self._recipe = recipe
        self._entry = recipe.entry
        self._table = table
        self._outputs = Outputs(recipe, table, catalog)

    def shape(self) -> Shape:
        self._require_fit_for_two_way()
        where = self._filter()
        self._outputs.map_columns()
        self._outputs.apply_protection()
        aggregate = self._outputs.aggregate()
        outputs = {column.name: column for column in aggregate.columns} if aggregate else self._outputs.columns
        names = self._target_names(outputs)
        key, primary_key = self._keys(names, aggregate)
        rekeyed = self._is_rekeyed(key)
        critical = self._critical(names, key, aggregate, rekeyed)
        destination = self._destination(
            [replace(column, name=names[name]) for name, column in outputs.items()],
            tuple(names[name] for name in key),
            tuple(names[name] for name in primary_key),
        )
        keyed_by = set() if aggregate else self._outputs.source_inputs(key)
        return Shape(
            need=self._need(where, key, keyed_by, critical, rekeyed),
            destination=destination,
            fingerprint=self._fingerprint(destination, where, list(map(_as_a_whole, self._outputs.lookups))),
            own_fingerprint=self._fingerprint(destination, where, list(map(_as_read, self._outputs.lookups))),
            compared=self._always_current(names, key, keyed_by, critical),
            names=names,
            key=key,
            where=where,
            computed=self._outputs.computed,
            critical=(*critical, *sorted(keyed_by)) if critical else (),
            lookups=self._outputs.lookups,
            aggregate=aggregate,
            converted=tuple(self._outputs.converted - set(self._outputs.masks)),
            rekeyed=rekeyed,
            withheld=self._outputs.withheld(),
            masks=self._outputs.masks,
            exposed=frozenset(self._outputs.exposed()),
        )

    def _target_names(self, outputs: dict[str, Column]) -> dict[str, str]:
        """Maps each output to its name on the target."""
        names = {name: name for name in outputs}
        for old, new in self._entry.rename.items():
            name = match_column(old, [*outputs, *self._outputs.dropped], self._outputs.at("rename"))
            if name in outputs:
                names[name] = new
        return names

    def _is_rekeyed(self, key: tuple[str, ...]) -> bool:
        """Says whether the user gave a key that does not contain the source's own key unchanged."""
        if not self._entry.key:
            return False
        uncomputed = set(key) - set(self._outputs.computed)
        return not (self._table.key and set(self._table.key) <= uncomputed)

    def _critical(
        self, names: dict[str, str], key: tuple[str, ...], aggregate: "Aggregate | None", rekeyed: bool
    ) -> list[str]:
        where = self._outputs.at("critical")
        critical = [match_column(name, self._table.layout, where) for name in self._entry.critical]
        if critical and (aggregate or not key):
            raise TableError(f"{where}: it needs a key, and cannot go with `aggregate`.")
        if rekeyed and not set(critical) <= set(names):
            raise TableError(f"{where}: with a `key` of your own, a critical column cannot be excluded.")
        return critical

    def _always_current(
        self, names: dict[str, str], key: tuple[str, ...], keyed_by: set[str], critical: list[str]
    ) -> tuple[str, ...]:
        """Returns the target's columns that never lag. An update is sent only if a critical or key column changed."""
        if not critical:
            return tuple(names.values())
        watched = {*critical, *keyed_by}
        current = (name for name in names if name in key or self._outputs.source_inputs([name]) <= watched)
        return tuple(names[name] for name in current)

    def _need(
        self, where: "Expression | None", key: tuple[str, ...], keyed_by: set[str], critical: list[str], rekeyed: bool
    ) -> Need:
        """Works out what the source must supply. `keyed_by` holds the source's columns behind the target's key."""
        table = self._table
        filtered_by = self._outputs.source_columns(where.names if where else ())
        read = self._outputs.source_inputs(set(self._outputs.columns) - self._outputs.blanked())
        read.update(filtered_by, critical)
        for lookup in self._outputs.lookups:
            read |= self._outputs.source_columns(column.name for column in lookup.columns)
        keeps_source_key = bool(key) and not rekeyed and keyed_by <= set(table.key)
        whole_before = self._why_whole_before(filtered_by, critical, keeps_source_key, read)
        if not whole_before:
            read.update(table.key)
        columns = tuple(name for name in table.layout if name in read)
        # No source can read rows of no columns, which is what a keyless table of nullified ones would ask for.
        columns = columns or table.layout[:1]
        has_plain_key = self._entry.key and set(key) <= set(table.layout) - set(self._outputs.computed)
        return Need(
            table=table,
            columns=columns,
            whole_before=whole_before,
            prefers_whole=self._why_whole_before_helps(columns),
            key=key if has_plain_key else (),
            unseen=self._outputs.unseen(),
        )

    def _why_whole_before(
        self, filtered_by: set[str], critical: list[str], keeps_source_key: bool, read: set[str]
    ) -> str:
        """Returns the first reason why the log must carry whole before images, or nothing if it need not."""
        recipe = self._recipe
        if not filtered_by <= set(self._table.key):
            return "its filter reads columns outside its key"
        if critical:
            return "it has critical columns"
        if self._entry.aggregate:
            return "it is aggregated"
        if not keeps_source_key:
            return "its key on the target is not its key in the log"
        if recipe.target.on_conflict:
            return "it is replicated both ways"
        reads_large = any(column.may_be_missing and column.name in read for column in self._table.columns)
        if recipe.quarantines and recipe.mode is Mode.CHANGES and reads_large:
            return "a large value that the log leaves out could be taken from before a quarantined change"
        if recipe.target.net:
            return "its target has `net: true`"
        return ""

    def _require_fit_for_two_way(self) -> None:
        rule = self._recipe.target.on_conflict
        where = self._outputs.at("on_conflict")
        if not rule:
            return
        shaping = sorted(self._entry.model_dump(exclude={"name", "as_", "partition_by"}, exclude_defaults=True))
        if shaping:
            raise TableError(f"{where}: a table that is replicated both ways cannot have `{shaping[0]}`.")
        protected = self._recipe.withheld(self._table)
        if protected:
            raise TableError(
                f"{where}: `protect` covers {min(protected)}, and a table that is replicated both ways must be whole.",
                "Leave the table out of the task, or replicate it one way.",
            )
        if not self._table.key:
            raise TableError(f"{where}: a table that is replicated both ways needs a primary key.")
        if isinstance(rule, Latest):
            match_column(rule.latest, self._table.layout, where)

    def _filter(self) -> "Expression | None":
        where = self._outputs.expression(self._entry.where, "where") if self._entry.where else None
        if where and where.type.kind is not Kind.BOOL:
            raise TableError(f"{self._outputs.at('where')}: it gives {where.type_name}, not true or false.")
        return where

    def _keys(self, names: dict[str, str], aggregate: "Aggregate | None") -> tuple[tuple[str, ...], tuple[str, ...]]:
        """Returns the key by which changes find their row, and the primary key."""
        table = self._table
        if aggregate:
            by = tuple(column.name for column in aggregate.by)
            # NULL is a group like any other, and no database takes it in a key.
            if any(column.nullable for column in aggregate.by):
                return (), by
            return by, by
        self._require_usable_key()
        if self._entry.key:
            # The user may call a column by its name before or after `rename`.
            outputs = {name: name for name in names} | {new: name for name, new in names.items()}
            found = [outputs[match_column(text, outputs, self._outputs.at("key"))] for text in self._entry.key]
            key = tuple(dict.fromkeys(found))
            return key, key
        if lost := [name for name in table.key if name not in names]:
            setting = "exclude" if self._entry.exclude or not self._entry.include else "include"
            raise TableError(f"{self._outputs.at(setting)}: {lost[0]} is part of the key.", "Give another with `key`.")
        if set(table.primary_key) <= set(names) - self._outputs.blanked():
            return table.key, table.primary_key
        return table.key, ()

    def _require_usable_key(self) -> None:
        old_names = {new.casefold(): old.casefold() for old, new in self._entry.rename.items()}
        key = {old_names.get(text.casefold(), text.casefold()) for text in self._entry.key}
        for name in sorted(self._outputs.blanked()):
            if name.casefold() in key or (not key and name in self._table.key):
                fix = "Use `mask: hash` for it, or give another key with `key`."
                raise TableError(f"{self._outputs.at('protect')}: {name} is part of the key.", fix)

    def _why_whole_before_helps(self, columns: tuple[str, ...]) -> str:
        large = {column.name for column in self._table.columns if column.may_be_missing and column.name in columns}
        if large and not self._recipe.fills_missing:
            return f"the log leaves an unchanged large value of {min(large)} out, and this target cannot look it up"
        for name in self._outputs.computed:
            inputs = self._outputs.source_inputs([name]) - set(self._table.key)
            if len(inputs) > 1 and inputs & large:
                return f"if the log leaves an unchanged large value out, the row is read again to derive {name}"
        return ""

    def _destination(self, columns: list[Column], key: tuple[str, ...], primary_key: tuple[str, ...]) -> Destination:
        target = self._recipe.target
        destination = Destination(
            destination_name(self._table.name, self._entry, target),
            tuple(columns),
            key,
            primary_key,
            self._recipe.mode,
            target.cycle_column,
            target.origin_column,
            tuple(target.convert),
        )
        names = [column.name for column in destination.all_columns]
        self._outputs.refuse_duplicate_names(names)
        terms = []
        for term in parse_terms(self._entry.partition_by):
            column = match_column(term.column, names, self._outputs.at("partition_by"))
            terms.append(replace(term, column=column))
        return replace(destination, partition_by=tuple(terms))

    def _fingerprint(self, destination: Destination, where: "Expression | None", looked_up: list[object]) -> str:
        """Targets store this. What goes into it must not change between releases, or every table would be mended."""
        expressions = list(self._outputs.computed.values())
        if where:
            expressions.append(where)
        inputs: set[tuple[str, str]] = set()
        for expression in expressions:
            inputs.update((column.name, str(column.type)) for column in expression.inputs)
        facts = [
            self._entry.model_dump(mode="json", by_alias=True, exclude={"name", "partition_by"}, exclude_defaults=True),
            [destination.name, destination.mode, destination.cycle_column, destination.origin_column],
            sorted(destination.convert),
            sorted(inputs),
            looked_up,
        ]
        protected = {name: mask.fingerprint for name, mask in self._outputs.masks.items()}
        protected |= dict.fromkeys(self._outputs.dropped, "drop")
        return f"{_digest(facts)}-{_digest(protected)}" if protected else _digest(facts)


def _as_a_whole(lookup: Lookup) -> object:
    return lookup.table.id, lookup.table.signature, lookup.table.fingerprint


def _as_read(lookup: Lookup) -> object:
    types = {column.name: str(column.type) for column in lookup.table.columns if column.name in lookup.reads}
    return lookup.table.name, lookup.table.key, types


def _digest(facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:16]
