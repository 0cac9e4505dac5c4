"""Builds a plan from the task file and the source's tables."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from tailrace.engine.plan.descent import Renames, is_online_copy
from tailrace.engine.plan.entries import choose_for_targets
from tailrace.engine.plan.own_tables import find_copies, own_source, without_copies
from tailrace.engine.plan.plan import Plan, Planned
from tailrace.engine.plan.protection import Lineages, carried_rules, holds, protects, remembered, survey, trace
from tailrace.engine.plan.renames import logged_renames, stored_readings
from tailrace.engine.plan.rings import Loops
from tailrace.engine.plan.selection import Selection
from tailrace.model.checkpoint import Checkpoint, TableState
from tailrace.model.errors import Problem, TableError, UsageError
from tailrace.model.schema import Table, TableName
from tailrace.model.settings import TableSettings, TaskSettings
from tailrace.model.source import Source
from tailrace.model.target import Target
from tailrace.shape.compiler import compile_shape
from tailrace.shape.recipe import Recipe, destination_name


def build_first_plan(
    settings: TaskSettings, source: Source, targets: Mapping[str, Target], checkpoints: Mapping[str, Checkpoint]
) -> Plan:
    """Builds the plan that a task starts with.

    It also asks the source and the targets who they are, which later plans rely on. A target that has no checkpoint is
    taken to be down.
    """
    states = (state for checkpoint in checkpoints.values() for state in checkpoint.tables.values())
    source.recall([state.source for state in states if state.source])
    tables = source.tables()
    loops = Loops(source.store())
    loops.survey(targets.values(), down=[target for name, target in targets.items() if name not in checkpoints])
    stored = Plan(
        settings, _last_seen(tables, checkpoints), {}, {}, loops=loops, lineages=remembered(checkpoints.values())
    )
    readings = stored_readings(checkpoints.values(), stored.lineages)
    return build_plan(settings, tables, targets, stored, logged_renames(source, stored.lineages, readings, tables))


def _last_seen(tables: Sequence[Table], checkpoints: Mapping[str, Checkpoint]) -> dict[TableName, Table]:
    """Returns the source's tables as the targets last knew them.

    On a first run, every table is taken to have been there before.
    """
    states: list[tuple[str, TableState]] = []
    for checkpoint in checkpoints.values():
        states.extend(checkpoint.tables.items())
    catalog = {table.name: table for table in tables}
    if not states:
        return {name: table for name, table in catalog.items() if not is_online_copy(name, catalog)}
    unloaded = {label for label, state in states if not state.source}
    seen = {name: table for name, table in catalog.items() if str(name) in unloaded}
    return seen | {state.source.name: state.source for _, state in states if state.source}


def build_plan(
    settings: TaskSettings,
    tables: Sequence[Table],
    targets: Mapping[str, Target],
    last: Plan | None,
    renames: Renames | None = None,
) -> Plan:
    """Builds a plan that the source has yet to check.

    Shapes of the `last` plan are used again where nothing changed.
    """
    catalog = {table.name: table for table in tables}
    loops = last.loops if last else Loops()
    loops.survey(targets.values())
    messages = last.messages if last else None
    choices, unmatched = choose_for_targets(settings, catalog)
    plan = Plan(settings, catalog, {}, unmatched, messages=messages, loops=loops, loops_version=loops.version)
    copies: set[TableName] = set()
    for name, target_settings in settings.targets.items():
        target = targets[name]
        _require_support(name, plan, target)
        chosen = choices[name]
        copying = [(table, destination_name(table, entry, target_settings)) for table, entry in chosen.values()]
        copies |= find_copies(loops, target, copying, catalog)
    # A lookup that names no schema would otherwise match the looked-up table's copy too.
    originals = {name: table for name, table in catalog.items() if name not in copies}
    plan.lineages.update(_trace_lineages(settings, originals, last, renames or {}))
    rules = tuple(settings.protect)
    carried = carried_rules(plan.lineages, catalog, rules)
    quarantines = settings.on_bad_row == "quarantine"
    for name, target_settings in settings.targets.items():
        target = targets[name]
        mode = target_settings.mode or target.modes[0]
        before = last.targets.get(name, {}) if last else {}
        plan.targets[name] = {}
        for label, (table, entry) in without_copies(choices[name], copies).items():
            recipe = Recipe(entry, target_settings, mode, target.fills_missing, quarantines, rules, carried)
            plan.targets[name][label] = _plan_table(catalog[table], recipe, originals, before.get(label))
        _hold_back_exposed(plan.targets[name], plan.lineages)
    read = set()
    for planned in plan.planned:
        read.add(planned.table.name)
        if planned.shape:
            read.update(need.table.name for need in planned.shape.needs)
    for name in settings.targets:
        _refuse_loops(plan, name, targets[name], read)
        _refuse_collisions(plan.targets[name])
    return plan


def _trace_lineages(
    settings: TaskSettings, catalog: dict[TableName, Table], last: Plan | None, renames: Renames
) -> Lineages:
    before = last.lineages if last else {}
    if not before and not protects(settings):
        return {}
    if not before:
        before = survey(*_watched_tables(settings, last.catalog if last else catalog), settings)
    return trace(before, *_watched_tables(settings, catalog), settings, renames)


def _watched_tables(
    settings: TaskSettings, catalog: dict[TableName, Table]
) -> tuple[dict[TableName, Table], dict[TableName, list[TableSettings]]]:
    """Returns the tables that a running task watches, and the entries that each has on all targets."""
    watched = Selection(settings).choose(catalog)
    entries = defaultdict(list)
    choices, _ = choose_for_targets(settings, catalog)
    for chosen in choices.values():
        for table, entry in chosen.values():
            entries[table].append(entry)
    return {name: table for name, table in catalog.items() if name in watched}, entries


def _hold_back_exposed(tables: dict[str, Planned], lineages: Lineages) -> None:
    """Blocks each table that would send protected values under another name."""
    for label, planned in tables.items():
        if planned.shape and (problems := holds(planned.shape, planned.recipe, lineages)):
            tables[label] = replace(planned, shape=None, problems=problems)


def _refuse_loops(plan: Plan, name: str, target: Target, read: Collection[TableName]) -> None:
    """Blocks each table whose changes would come back to the source, directly or through other tasks.

    `read` holds the source tables of all targets, and the tables that they look up.
    """
    tables = plan.targets[name]
    two_way = bool(plan.settings.targets[name].on_conflict)
    destinations = {label: planned.shape.destination.name for label, planned in tables.items() if planned.shape}
    clashes = plan.loops.clashes(target, set(destinations.values()), read)
    for label, destination in destinations.items():
        planned = tables[label]
        if destination in clashes:
            problem = own_source(planned.table.name, name, clashes[destination][0])
            tables[label] = replace(planned, shape=None, problems=(problem,))
        else:
            trails, ring = plan.loops.trace(target, planned.table.name, destination, plan.settings.name, two_way)
            tables[label] = replace(planned, trails=trails, problems=(ring,) if ring else planned.problems)


def _require_support(name: str, plan: Plan, target: Target) -> None:
    wanted = plan.settings.targets[name]
    if wanted.on_conflict and not (target.two_way and plan.same_engine(name)):
        raise UsageError("`on_conflict` is for two-way replication between two PostgreSQL or two MySQL databases.")
    if wanted.on_conflict and (wanted.mode not in (None, "mirror") or wanted.origin_column or wanted.cycle_column):
        raise UsageError(f"Target {name} has `on_conflict`, so it must be a mirror with no added columns.")
    if wanted.mode and wanted.mode not in target.modes:
        raise UsageError(f"Target {name} has no {wanted.mode} mode.", f"Its modes are: {', '.join(target.modes)}.")
    if wanted.origin_column and not target.shares_tables:
        raise UsageError(
            f"Target {name} does not support `origin_column`.", "Give each task its own tables, with `schema` or `as`."
        )
    if any(step.sql for step in wanted.after_cycle) and not target.runs_sql:
        raise UsageError(f"Target {name} cannot run SQL.", "Use a command, webhook or python step.")
    if wanted.net and (wanted.mode or target.modes[0]) != "changes":
        raise UsageError(f"Target {name} has `net: true`, which is for `mode: changes` only.")


def _plan_table(table: Table, recipe: Recipe, catalog: dict[TableName, Table], last: Planned | None) -> Planned:
    if last and last.shape and not last.shape.lookups and (last.table, last.recipe.key) == (table, recipe.key):
        return Planned(table, recipe, last.shape)
    try:
        return Planned(table, recipe, compile_shape(recipe, table, catalog))
    except TableError as error:
        return Planned(table, recipe, None, (Problem(error.message, error.fix, table=str(table.name)),))


def _refuse_collisions(tables: dict[str, Planned]) -> None:
    """Blocks each table whose destination an earlier table already has."""
    writers = defaultdict(list)
    for label, planned in tables.items():
        if planned.shape:
            writers[planned.shape.destination.name].append(label)
    for destination, (first, *others) in writers.items():
        for label in others:
            message = f"{first} and {label} would both be written to {destination}."
            problem = Problem(message, "Give one another name with `as`.", table=str(tables[label].table.name))
            tables[label] = replace(tables[label], shape=None, problems=(problem,))
