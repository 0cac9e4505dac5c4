"""Compares each table's state with a new plan, and chooses the transition that brings it into line."""

from tailrace.engine.plan.plan import Plan, Planned
from tailrace.engine.tables.alterations import follow
from tailrace.engine.tables.evolutions import describe_change, plan_evolution, with_pending_evolution
from tailrace.engine.tables.evolving import change_due_keys, finish_evolutions
from tailrace.engine.tables.looked_up import after_alteration
from tailrace.engine.tables.table_states import TableStates
from tailrace.model.checkpoint import Phase, TableState
from tailrace.model.errors import TableError
from tailrace.model.names import is_pattern, match_tables
from tailrace.model.scope import Doubt
from tailrace.model.source import Source
from tailrace.shape.compiler import compile_shape


def review(states: TableStates, plan: Plan, source: Source) -> None:
    finish_evolutions(states)
    states.take_plan(plan)
    for name in dict.fromkeys([*plan.targets[states.target], *states.tables]):
        planned = states.planned(name)
        if planned is None:
            _review_unplanned(states, name)
        # A table's stored alteration must be finished before another is worked out.
        elif name not in states.locked:
            try:
                _review_looked_up(states, name, planned, source)
                _review_planned(states, name, planned, source)
                _review_groups(states, name)
            except TableError as error:
                states.suspend(name, str(error))
            states.altered.discard(name)
    finish_evolutions(states)
    change_due_keys(states)


def _review_unplanned(states: TableStates, name: str) -> None:
    state = states.state(name)
    if state.phase is Phase.REMOVED:
        return
    table = state.source
    named = [text for text in states.plan.unmatched[states.target] if not is_pattern(text)]
    if table and table.name not in states.plan.catalog and any(match_tables(text, [table.name]) for text in named):
        states.suspend(name, "The source no longer has it. Make it again, or remove it from `tables`.", unready=True)
    else:
        states.remove(name)


def _review_planned(states: TableStates, name: str, planned: Planned, source: Source) -> None:
    if not planned.shape or not planned.shape.aggregate:
        states.note_partitions(name, planned.table)
    state = states.state(name)
    shape = planned.shape
    waits_for_user = state.phase is Phase.SUSPENDED and not state.unready
    if waits_for_user and (not shape or shape.fingerprint == state.shape):
        return
    if planned.problems or not shape:
        reason = "\n".join(map(str, planned.problems))
        if all(problem.waiting for problem in planned.problems):
            states.wait_to_load(name, reason)
        else:
            states.suspend(name, reason, unready=True)
    elif states.policy.on_schema_change == "suspend" and (change := describe_change(state.source, shape.table)):
        states.suspend(name, f"`on_schema_change` is suspend, and {change}.")
    elif state.phase is Phase.LOADING:
        states.keep_loading(name)
    elif state.phase is not Phase.STREAMING or not state.source or not state.destination:
        states.start_load(name, "")
    elif shape.fingerprint != state.shape or state.source != shape.table or name in states.altered:
        reshaped = shape.fingerprint != state.shape and not _only_columns_came_or_went(state, planned, states.plan)
        follow(states, name, planned, source, reshaped)
    elif shape.destination.partition_by != state.destination.partition_by:
        follow(states, name, planned, source, reshaped=False)
    else:
        # A column that was kept may have been excluded since.
        evolution = plan_evolution(state, state.destination, state.destination, states.policy)
        states.stream(name, with_pending_evolution(state, evolution), shape)


def _review_looked_up(states: TableStates, name: str, planned: Planned, source: Source) -> None:
    """A table that is looked up may be altered without that making the shape another."""
    state = states.state(name)
    shape = planned.shape
    head = states.plan.head
    position = state.held_at or states.checkpoints.draft.position
    if state.phase is not Phase.STREAMING or not state.looked_up or not shape or not head or not position:
        return
    known_versions = [table.storage_version for table in state.looked_up.tables]
    is_swapped = known_versions != [lookup.table.storage_version for lookup in shape.lookups]
    if (shape.fingerprint != state.shape or is_swapped) and shape.own_fingerprint == state.looked_up.shape:
        states.note_looked_up(name, shape, after_alteration(state.looked_up, shape, source, position, head))


def _review_groups(states: TableStates, name: str) -> None:
    """An aggregate that knows only some of its groups counts the others when they change."""
    route = states.routes.get(name)
    if not route or not route.memory.groups or route.memory.groups.complete:
        return
    if not states.checkpoints.target.reads_back(route.destination):
        states.start_load(name, "not all of its groups' counts were stored, and the target cannot be read back")
    elif not route.state.groups and not any(doubt.scope.is_whole_table for doubt in route.state.doubts):
        states.doubt(name, [Doubt("its groups' counts have not been stored yet")])


def _only_columns_came_or_went(state: TableState, planned: Planned, plan: Plan) -> bool:
    """A protected column that is added or dropped changes the fingerprint, though no other column is touched."""
    old = state.source
    shape = planned.shape
    if not old or not shape or old == shape.table or not planned.recipe.protect:
        return False
    names = {column.id: column.name for column in old.columns if column.id is not None}
    if any(names.get(column.id, column.name) != column.name for column in shape.table.columns if column.id is not None):
        return False
    try:
        former = compile_shape(planned.recipe, old, plan.catalog)
    except TableError:
        return False
    # What follows the dash is the part that `protect` adds.
    rest_is_alike = former.fingerprint.partition("-")[0] == shape.fingerprint.partition("-")[0]
    return former.fingerprint == state.shape and rest_is_alike
