"""Keeps protection with the data: carries a rule over to a column's new name, or holds its table back."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from tailrace.engine.plan.descent import Descent, Renames, is_named_as_copy
from tailrace.model.checkpoint import Checkpoint
from tailrace.model.errors import Problem
from tailrace.model.lineage import Lineage, Origin, SeenColumn
from tailrace.model.names import is_pattern, match_tables
from tailrace.model.schema import Table, TableName
from tailrace.model.settings import Protection, TableSettings, TaskSettings
from tailrace.shape.masks import is_listed, rule_for, withheld_by_entry
from tailrace.shape.recipe import CarriedRule, Recipe
from tailrace.shape.shape import Shape

Lineages = dict[TableName, Lineage]
Entries = Mapping[TableName, Sequence[TableSettings]]
"""This maps each table to its entries on all targets."""


def protects(settings: TaskSettings) -> bool:
    """Says whether the task file holds any column or table back."""
    entries = list(settings.tables or ())
    for target in settings.targets.values():
        entries.extend(target.tables or ())
    return bool(settings.protect or settings.exclude) or any(entry.hides for entry in entries)


def remembered(checkpoints: Iterable[Checkpoint]) -> Lineages:
    """Returns the latest lineage that any target has stored for each table."""
    stored: list[Lineage] = []
    for checkpoint in checkpoints:
        stored.extend(state.lineage for state in checkpoint.tables.values() if state.lineage)
    stored.sort(key=lambda lineage: lineage.revision)
    return {lineage.name: lineage for lineage in stored}


def survey(catalog: Mapping[TableName, Table], entries: Entries, settings: TaskSettings) -> Lineages:
    """Returns the tables as the task file sees them now, with no regard to their past."""
    excluded = {name for text in settings.exclude for name in match_tables(text, catalog)}
    return {
        name: replace(_lineage_of(table, entries.get(name, ()), settings.protect), excluded=name in excluded)
        for name, table in catalog.items()
    }


def _lineage_of(table: Table, entries: Sequence[TableSettings], rules: Sequence[Protection]) -> Lineage:
    # Ids that a source makes from the names, or that it hands on to other columns, prove nothing.
    has_ids = table.id != str(table.name) and not table.renumbers and all(c.id is not None for c in table.columns)
    protected = {name for name in table.layout if rule_for(rules, table.name, name)}
    protected.update(name for entry in entries for name in withheld_by_entry(entry, table))
    included = [text for entry in entries for text in entry.include]
    return Lineage(
        name=table.name,
        columns=tuple(SeenColumn(c.name, str(c.type), c.id if has_ids else None) for c in table.columns),
        id=table.id if has_ids else "",
        parts=table.parts,
        unordered=table.unordered,
        protected=tuple(name for name in table.layout if name in protected),
        named=any(not is_pattern(entry.name) for entry in entries),
        included=tuple(name for name in table.layout if is_listed(name, included, table)),
    )


def trace(
    before: Lineages,
    catalog: Mapping[TableName, Table],
    entries: Entries,
    settings: TaskSettings,
    renames: Renames,
) -> Lineages:
    """Returns the lineages to remember from now on.

    A table that is gone is kept, since it may come back under any name.
    """
    rules = settings.protect
    now = survey(catalog, entries, settings)
    descent = Descent(before, now, renames)
    after = {name: replace(lineage, present=False) for name, lineage in before.items()}
    for name, lineage in now.items():
        own = entries.get(name, ())
        inherited = {}
        for column, found in descent.origins(lineage).items():
            origin = _with_ways_to_release(found, column, name, before.get(name))
            if own:
                decided = all(_is_decided(entry, catalog[name], column, origin, rules) for entry in own)
            else:
                decided = column in lineage.protected or (lineage.excluded and origin.whole_table)
            if not decided:
                inherited[column] = origin
        after[name] = replace(lineage, inherited=inherited)
    revision = 1 + max((lineage.revision for lineage in before.values()), default=0)
    revised = {}
    for name, lineage in after.items():
        if before.get(name) == lineage:
            revised[name] = before[name]
        else:
            revised[name] = replace(lineage, revision=revision)
    return revised


def _with_ways_to_release(origin: Origin, column: str, table: TableName, earlier: Lineage | None) -> Origin:
    """Records which edits of the task file would release a column that may hold protected values.

    What the file already said before the column came under suspicion cannot count as the user's decision about it.
    """
    asked = earlier.inherited.get(column) if earlier else None
    if asked and (asked.table, asked.column) == (origin.table, origin.column):
        return replace(asked, certain=origin.certain)
    return replace(
        origin,
        naming_releases=origin.table != table and not (earlier and earlier.named),
        including_releases=not (earlier and column in earlier.included),
        hiding_releases=not (earlier and column in earlier.protected and column != origin.column),
    )


def _is_decided(entry: TableSettings, table: Table, column: str, origin: Origin, rules: Sequence[Protection]) -> bool:
    """Says whether the task file decides what becomes of the column under its present name."""
    if rule_for(rules, table.name, column):
        return True
    if column in withheld_by_entry(entry, table) and (origin.hiding_releases or not (entry.derive or entry.aggregate)):
        return True
    if _former_rule(origin, rules):
        return False  # The rule of its former name is carried over, for as long as the file has it.
    if origin.including_releases and is_listed(column, entry.include, table):
        return True
    return origin.naming_releases and not is_pattern(entry.name)


def _former_rule(origin: Origin, rules: Sequence[Protection]) -> Protection | None:
    """Returns the rule that covered the column under its former name.

    An uncertain origin gives no rule, since a mask would spoil the values of a column that needs none.
    """
    return rule_for(rules, origin.table, origin.column) if origin.certain else None


def carried_rules(
    lineages: Lineages, catalog: Mapping[TableName, Table], rules: Sequence[Protection]
) -> tuple[CarriedRule, ...]:
    """Returns the rules that covered columns under their former names."""
    carried = []
    for lineage in lineages.values():
        if not lineage.inherited or not lineage.present:
            continue
        table = catalog[lineage.name]
        for column in table.columns:
            origin = lineage.inherited.get(column.name)
            # Without lasting ids, only a rename within the table is ever certain.
            if not origin or column.id is None or not (lineage.id or origin.table == lineage.name):
                continue
            rule = _former_rule(origin, rules)
            if rule:
                carried.append(CarriedRule(table.id, column.id, rule))
    return tuple(carried)


def holds(shape: Shape, recipe: Recipe, lineages: Lineages) -> tuple[Problem, ...]:
    """Returns the reasons, if any, why the table must not be sent in this shape."""
    if not lineages:
        return ()
    problems = []
    for name, column in sorted(shape.exposed):
        origin = lineages[name].inherited.get(column) if name in lineages else None
        if not origin:
            continue
        if name == shape.table.name and _is_decided(recipe.entry, shape.table, column, origin, recipe.protect):
            continue
        verb = "has" if origin.certain else "may have"
        if origin.whole_table:
            message = f"{shape.table.name} is held back: {name} {verb} the rows of {origin.table}, which is excluded."
            problems.append(Problem(message, _how_to_release_table(name, origin), table=str(shape.table.name)))
            continue
        message = (
            f"{shape.table.name} is held back: column {column} of {name} {verb} the values of "
            f"column {origin.column} of {origin.table}, which is protected."
        )
        problems.append(Problem(message, _how_to_release(name, column, origin), table=str(shape.table.name)))
    return tuple(dict.fromkeys(problems))


def _how_to_release_table(table: TableName, origin: Origin) -> str:
    keep = f"Add {table} to the task's `exclude`. If it may travel,"
    if origin.naming_releases:
        return f"{keep} name it under `tables`."
    if origin.including_releases:
        return f"{keep} list its columns under the table's `include`."
    return f"{keep} undo that once the task has followed the edit."


def _how_to_release(table: TableName, column: str, origin: Origin) -> str:
    if origin.naming_releases:
        return f"Name {table} under `tables`, with `exclude: [{column}]` unless that column may travel."
    keep = f"Keep {column} back with {'`exclude` or ' if origin.hiding_releases else ''}`protect`."
    if origin.including_releases:
        return f"{keep} If it may travel, list it under the table's `include`."
    return f"{keep} If it may travel, undo that once the table has been loaded."


def possible_swap(shape: Shape, lineages: Lineages) -> str:
    """Returns the reason, if any, why the table must not be loaded again until the user asks.

    Without ids, the catalog does not show a swap of two tables that have the same columns. The log shows only that
    something happened to each.
    """
    own = lineages.get(shape.table.name)
    if not own or own.id:
        return ""
    for twin in lineages.values():
        if twin is own or not twin.present or twin.columns != own.columns:
            continue
        for column, origin in twin.origins.items():
            if (own.name, column) not in shape.exposed or column in own.protected:
                continue
            held = f"{own.name} is held back: it may have been swapped with {twin.name}"
            if not origin.whole_table:
                fix = f"If it was, keep {column} back with `exclude` or `protect`."
                return f"{held}, whose column {column} is protected.\n{fix}"
            if not is_named_as_copy(twin.name.name, own.name.name):
                return f"{held}, which is excluded.\nIf it was, add {own.name} to the task's `exclude`."
    return ""


def unseen_rename(old: Table, became: Mapping[str, str], shape: Shape, recipe: Recipe) -> str:
    """Returns the reason, if any, why the table must wait for the user after these renames.

    Only the log shows that a protected column took the name and the place of another.
    """
    for column in recipe.withheld(old):
        name = became.get(column, column)
        if name != column and name in old.layout and (shape.table.name, name) in shape.exposed:
            return (
                f"{old.name} is held back: column {name} has the values of column {column}, which is protected.\n"
                f"Keep {name} back with `exclude` or `protect`."
            )
    return ""
