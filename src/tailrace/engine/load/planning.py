"""Works out what is to become of the tables that are due for a load: an order for one, a mend, or a suspension."""

from collections.abc import Mapping

from tailrace.engine.load.order import LoadOrder
from tailrace.engine.plan.preflight import destination_problems, owned, refusal
from tailrace.engine.tables.archive import KEPT_ROWS_FIX, would_lose_archived
from tailrace.engine.tables.evolutions import keeps_rows, plan_for_load
from tailrace.engine.tables.evolving import finish_evolutions
from tailrace.engine.tables.table_states import TableStates
from tailrace.model.destination import Evolution
from tailrace.model.errors import TableError
from tailrace.model.target import Occupancy
from tailrace.shape.shape import Shape


def plan_loads(states: TableStates, shapes: Mapping[str, Shape]) -> list[LoadOrder]:
    """Leaves out the tables that need no load, because their rows on the target can be mended."""
    ours = owned(states.tables)
    if any(shape.destination.name not in ours for shape in shapes.values()):
        _suspend_unfit(states, shapes)
    occupancy = states.checkpoints.target.occupancy([shape.destination for shape in shapes.values()])
    orders = []
    for name, shape in shapes.items():
        if name not in states.loading:
            continue
        state = states.state(name)
        try:
            evolution = plan_for_load(state, ours.get(shape.destination.name), shape, states.policy)
        except TableError as error:
            states.suspend(name, str(error))
            continue
        has_rows = occupancy.get(shape.destination.name, Occupancy()).has_rows
        if has_rows and _can_mend(states, name, evolution):
            states.take_over(name, shape, evolution)
            continue
        if evolution.first:
            states.make_room(name, evolution)
            continue
        if has_rows and would_lose_archived(state):
            states.suspend(name, f"A load would remove the rows kept from dropped partitions. {KEPT_ROWS_FIX}")
            continue
        replacing = has_rows or bool(state.since and evolution.old)
        merges = states.policy.applications_write
        orders.append(LoadOrder(name, shape, evolution, merges, replacing, states.policy.quarantines))
    finish_evolutions(states)
    return orders


def _can_mend(states: TableStates, name: str, evolution: Evolution) -> bool:
    may_keep = evolution.old is not None or states.policy.settings.on_existing == "repair"
    target = states.checkpoints.target
    can_keep = name not in states.unalterable and keeps_rows(evolution) and target.reads_back(evolution.new)
    return may_keep and can_keep and states.policy.mends


def _suspend_unfit(states: TableStates, shapes: Mapping[str, Shape]) -> None:
    wanted = [planned.shape.destination for planned in states.plan.targets[states.target].values() if planned.shape]
    problems = destination_problems(states.checkpoints.target, states.policy.settings, wanted, owned(states.tables))
    problems = [problem for problem in problems if not problem.warning]
    if general := [problem for problem in problems if problem.table is None]:
        raise refusal(general)
    for name, shape in shapes.items():
        if found := [problem for problem in problems if problem.table == str(shape.destination.name)]:
            states.suspend(name, "\n".join(map(str, found)), unready=True)
