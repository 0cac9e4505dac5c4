"""The one owner of each table's state on a target. Every transition is a method here, run by the target's applier.

                        stream (an alteration followed in place), doubt, hold
                                                  ┌─────┐
                                                  ▼     │
    (new) ──start_load──▶ LOADING ──commit or──▶ STREAMING ◀──adopt── (`run --from`)
                           ▲   ▲    take_over        │
                           │   └─────start_load──────┤
                start_load │                         │
                           ├────── SUSPENDED ◀───────┤ suspend
                           └────── REMOVED ◀─────────┘ remove

A table that is in doubt stays STREAMING while it is mended. It loads again only if its rows have to be replaced.
A loading table can be suspended or removed too. `review` decides which transition a new plan calls for.
"""

import logging
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tailrace.engine.plan.plan import Plan, Planned
from tailrace.engine.plan.policy import Policy
from tailrace.engine.tables.archive import after_reading, with_archived
from tailrace.engine.tables.checkpoints import Checkpoints
from tailrace.engine.tables.doubts import add_doubts
from tailrace.engine.tables.evolutions import (
    plan_evolution,
    with_destination,
    with_first_step_pending,
    with_pending_evolution,
)
from tailrace.engine.tables.memories import memory_for, with_groups, with_shape
from tailrace.engine.tables.pairing import renumbered
from tailrace.engine.tables.residues import noticed, purged
from tailrace.engine.tables.route import Route, readers_of
from tailrace.engine.tables.unmended import after_mends, all_doubted, brought_up_to_date
from tailrace.model.checkpoint import LoadState, LookedUp, Phase, TableState
from tailrace.model.destination import Evolution
from tailrace.model.errors import BadRow, TableError, TailraceError
from tailrace.model.foreign_keys import declared_keys
from tailrace.model.position import Position
from tailrace.model.quarantine import Quarantine
from tailrace.model.schema import Table, TableName
from tailrace.model.scope import Doubt, LogGap
from tailrace.model.verification import Verified
from tailrace.shape.reference import Reference
from tailrace.shape.shape import Memory, Shape

log = logging.getLogger(__name__)

_GAPS_KEPT = 100


@dataclass(frozen=True)
class CycleEffects:
    """What a cycle does to its tables if it commits. The mappings are by table name."""

    end: Position
    joining: Mapping[str, Route]
    """The tables whose loads it joins."""
    catching_up: Collection[str]
    """The held tables, if the cycle is only for them."""
    memories: Mapping[str, Memory]
    raised: Mapping[str, Sequence[Doubt]]
    mended: Mapping[str, tuple[Doubt, Doubt | None]]
    """A doubt that the cycle has worked on, and what is left of it."""
    instalments: Mapping[str, LoadState]
    """Of these joining tables it commits only an instalment, after which their loads stand here."""
    quarantines: Mapping[str, Quarantine]


class TableStates:
    """Others in the applier's thread read its attributes, and change only `mending` and `altered`."""

    def __init__(self, target: str, checkpoints: Checkpoints, plan: Plan) -> None:
        self.target = target
        self.checkpoints = checkpoints
        self.plan = plan
        self.policy = Policy.of(plan.settings, target, checkpoints.target)
        self.routes: dict[str, Route] = {}
        """Of the streaming tables."""
        self.loading: set[str] = set()
        self.doubted: set[str] = set()
        """Streaming tables that have doubts."""
        self.mending: dict[str, Doubt] = {}
        """The doubt that each table's step is at work on. The scheduler of mends keeps it."""
        self.held: set[str] = set()
        """Streaming tables that are behind the others, and that ordinary cycles pass over."""
        self.locked: list[str] = []
        """Tables whose alteration waits for a lock on the target, in the order in which to try them again."""
        self.without_references: set[str] = set()
        """Streaming tables that have yet to read the tables that they look up."""
        self.unalterable: set[str] = set()
        """Tables that the target could not alter in place, so that their next load replaces them."""
        self.altered: set[str] = set()
        """Streaming tables at whose DDL the log has arrived, and which the next review asks the source about."""
        self._with_old_key: set[str] = set()
        self._readers: Mapping[str, list[Route]] | None = None
        self._notice_residues()

    # What the states are.

    @property
    def tables(self) -> Mapping[str, TableState]:
        return self.checkpoints.tables

    def state(self, name: str) -> TableState:
        return self.tables.get(name) or TableState(Phase.REMOVED)

    def planned(self, name: str) -> Planned | None:
        return self.plan.targets[self.target].get(name)

    @property
    def in_step(self) -> dict[str, Route]:
        """The routes that ordinary cycles serve."""
        return {name: route for name, route in self.routes.items() if name not in self.held}

    @property
    def waiting(self) -> set[str]:
        """The held tables that cannot catch up yet."""
        return self.held & {*self.locked, *self.without_references}

    @property
    def readers(self) -> Mapping[str, list[Route]]:
        """By table id, the routes in step that need its changes."""
        if self._readers is None:
            self._readers = readers_of(self.in_step.values())
        return self._readers

    def due_for_new_key(self) -> Iterator[str]:
        """Yields the tables that have had every change that can be under their old key."""
        for name in sorted(self._with_old_key - set(self.locked)):
            state = self.state(name)
            position = state.held_at or self.checkpoints.draft.position
            if state.old_key and position and state.old_key.through <= position.mark:
                yield name

    # Transitions between cycles. They are stored with the next commit.

    def take_plan(self, plan: Plan) -> None:
        self.plan = plan
        self.policy = Policy.of(plan.settings, self.target, self.checkpoints.target)
        self._notice_residues()
        self.checkpoints.remember(plan.lineages.values())
        self.checkpoints.trace({name: planned.trails for name, planned in plan.targets[self.target].items()})

    def stream(self, name: str, state: TableState, shape: Shape) -> None:
        """The table goes on streaming, in this state and shape."""
        old = self.routes.get(name)
        known = self.state(name).source
        if known and self.plan.head and not declared_keys(shape.table) <= declared_keys(known):
            state = replace(state, keys_added_by=self.plan.head.mark)
        state = with_shape(state, shape)
        self._set(name, state, Route(name, state, shape, memory_for(state, shape, old)))

    def doubt(self, name: str, doubts: Sequence[Doubt]) -> None:
        """The table goes on streaming, and these rows of it will be mended."""
        route = self.routes[name]
        if doubts and not self.policy.mends:
            self.start_load(name, doubts[0].reason, doubts[0].asked)
        elif doubts:
            self._log_doubts(name, route.state, doubts)
            self._amend(name, self._doubting(route, route.state, doubts))

    def note_partitions(self, name: str, table: Table) -> None:
        """Comes before any other transition that a new reading of the table calls for."""
        state = self.state(name)
        position = state.held_at or self.checkpoints.draft.position
        if position and self.plan.head:
            noted = after_reading(name, state, table, self.plan.head.mark, position.mark, self.policy.keeps_partitions)
            if noted is not state:
                self._amend(name, noted)

    def take_over(self, name: str, shape: Shape, evolution: Evolution) -> None:
        """A loading table streams into the rows that the target already has, and all of them are in doubt."""
        before = self.state(name)
        position = self.checkpoints.draft.position
        assert position and self.plan.head
        state = _streaming_since(position.mark, shape, before.started_from, before)
        for other, disowned in self._disowned({evolution.new.name}, {name}).items():
            self._amend(other, disowned)
        self.stream(name, with_pending_evolution(state, evolution), shape)
        reason = before.reason if before.since and before.reason else "the target has rows that may be out of date"
        self.doubt(name, [Doubt(reason, mark=self.plan.head.mark, asked=True)])

    def take_new_key(self, name: str) -> None:
        """The table has had every change that was logged under its old key."""
        route = self.routes[name]
        state = replace(route.state, old_key=None)
        if route.state.old_key and route.state.old_key.needs_load:
            self.start_load(name, "its key changed to a column that its rows on the target lack")
            return
        staying = {column: column for column in route.shape.destination.names}
        evolution = plan_evolution(state, route.destination, route.shape.destination, self.policy, staying)
        self._amend(name, with_pending_evolution(state, evolution))

    def remember(self, name: str, memory: Memory) -> None:
        self._set_route(name, replace(self.routes[name], memory=memory))

    def remember_references(self, name: str, references: Sequence[Reference], doubts: Sequence[Doubt]) -> None:
        """The table has read the tables that it looks up."""
        self.remember(name, Memory(tuple(references), self.routes[name].memory.groups))
        state = self.state(name)
        if state.looked_up:
            self._amend(name, replace(state, looked_up=replace(state.looked_up, unread=False)))
        self.doubt(name, doubts)

    def forget_references(self, name: str) -> None:
        """The table waits where it stands, until it has read them again."""
        memory = self.routes[name].memory
        self.remember(name, Memory(groups=memory.groups, former=memory.references or memory.former))

    def note_looked_up(self, name: str, shape: Shape, looked_up: LookedUp) -> None:
        """Of the shape, only the tables that it looks up have changed."""
        self._amend(name, replace(self.state(name), shape=shape.fingerprint, looked_up=looked_up))
        if looked_up.unread and name in self.routes:
            self.forget_references(name)

    def note_verified(self, name: str, verified: Verified) -> None:
        if name in self.routes:
            self._amend(name, replace(self.state(name), verified=verified))

    def hold(self, name: str, reason: str) -> None:
        """Leaves a streaming table where it stands, while the others go on."""
        state = self.state(name)
        if state.phase is not Phase.STREAMING:
            return
        if state.reason != reason:
            log.warning("%s falls behind on %s: %s.", name, self.target, reason)
        self._amend(name, replace(state, reason=reason, held_at=state.held_at or self.checkpoints.draft.position))

    def start_load(self, name: str, reason: str, asked: bool = False) -> None:
        if self.policy.applications_write and self.state(name).since and not asked:
            need = f"It needs a load: {reason}" if reason else "It needs a load"
            fix = "Two-way tables are never reloaded unasked, since a load brings back rows that one side has deleted."
            self.suspend(name, f"{need}. {fix}")
        elif self._leave_stream(name, Phase.LOADING, reason) and reason:
            log.info("%s will be loaded into %s: %s.", name, self.target, reason)

    def replace_rows(self, name: str, reason: str) -> None:
        """The table is loaded, even though its rows could be mended."""
        self.unalterable.add(name)
        self.start_load(name, reason)

    def wait_to_load(self, name: str, reason: str) -> None:
        """The table is loaded once the source has been prepared for it."""
        self._leave_stream(name, Phase.LOADING, reason)

    def keep_loading(self, name: str) -> None:
        self._set_route(name, None)

    def note_load(self, name: str, load: LoadState | None) -> None:
        """Says from where a loading table's load can go on after a restart, if at all."""
        self._amend(name, replace(self.state(name), load=load))

    def reload(self, name: str, doubt: Doubt) -> None:
        """The user's word also resumes a suspended table, and accepts its present columns."""
        planned = self.planned(name)
        if not planned or planned.problems:
            return
        route = self.routes.get(name)
        # A recount sends only the groups that differ, and so would do nothing for a target that cannot be compared.
        if route and (not route.shape.aggregate or self.checkpoints.target.reads_back(route.destination)):
            self.doubt(name, [doubt])
        else:
            self.start_load(name, doubt.reason, asked=True)
            state = self.state(name)
            if state.source and state.destination and not state.evolution:
                state = replace(state, destination=renumbered(state.destination, state.source, planned.table))
            self._amend(name, replace(state, source=planned.table))

    def retry_quarantined(self, name: str, doubt: Doubt) -> None:
        """The doubt must cover every quarantined row of the table that is not mended."""
        route = self.routes[name]
        self._amend(name, self._with_quarantined_in_doubt(route, route.state))
        self.reload(name, doubt)

    def suspend(self, name: str, reason: str, unready: bool = False) -> None:
        """A table that is `unready` lacks something that `check` names, so it resumes by itself."""
        if not unready:
            reason += f"\nOnce that is mended, run `tailrace reload TASK {shlex.quote(name)}`."
        if self._leave_stream(name, Phase.SUSPENDED, reason, unready):
            log.error("%s is suspended on %s. %s", name, self.target, reason)

    def refuse(self, name: str, error: TableError) -> None:
        """Suspends a table, or stops the task where a bad row calls for that."""
        planned = self.planned(name)
        if isinstance(error, BadRow) and planned and self.policy.stops_at_bad_row(planned.recipe.mode):
            message = f"{name} cannot be written to {self.target}, so the task stops. {error.message}"
            fix = f"{error.fix} `tailrace reload TASK {name}` passes over it."
            raise TailraceError(message, fix.strip()) from error
        self.suspend(name, str(error))

    def remove(self, name: str) -> None:
        self._leave_stream(name, Phase.REMOVED, "")
        log.info("%s is no longer replicated to %s. Its copy stays as it is.", name, self.target)

    def adopt(self, argument: str, mark: str) -> None:
        """Starts every table at `mark` with no load. `argument` is that of `run --from`."""
        for name, planned in self.plan.targets[self.target].items():
            shape = planned.shape
            if not shape or planned.problems:
                continue
            before = self.state(name)
            present = before.destination
            if present and present.name != shape.destination.name:
                present = None
            state = _streaming_since(mark, shape, started_from=argument, before=before)
            evolution = plan_evolution(before, present, shape.destination, self.policy)
            self._set(name, with_pending_evolution(replace(state, kept=()), evolution), None)

    def forget_residues(self, name: str, evolution: Evolution | None = None, disown: bool = False) -> None:
        """The target has been purged of them. For a table that has left the task, that may have taken an evolution."""
        state = self.state(name)
        if evolution:
            state = with_destination(state, evolution)
        if disown:
            state = replace(state, destination=None, kept=())
        self._amend(name, purged(state))

    # Alterations of the target's tables. They are stored here, and `evolving` carries them out.

    def store_evolution(self, name: str, evolution: Evolution) -> None:
        """For a load that is about to join. There is no other way to bring its rows, so a failure suspends it."""
        self.unalterable.add(name)
        self._amend(name, with_pending_evolution(self.state(name), evolution))

    def make_room(self, name: str, evolution: Evolution) -> None:
        """For a table that is about to be loaded."""
        self._amend(name, with_first_step_pending(self.state(name), evolution))

    def note_evolution(self, name: str, left: Evolution | None) -> None:
        """The target has carried out the stored evolution, but for what is `left` of it."""
        self._amend(name, replace(self.state(name), evolution=left))

    def wait_for_lock(self, name: str) -> None:
        self.locked.append(name)
        self.hold(name, "it waits for a lock on the target, to be altered")

    def end_wait_for_lock(self, name: str) -> None:
        self.locked.remove(name)

    def abandon_evolution(self, name: str, error: TableError) -> None:
        """The target cannot carry it out."""
        pending = self.state(name).evolution
        assert pending
        evolution = pending.first or pending
        self._set(name, replace(self.state(name), evolution=None, destination=evolution.old), None)
        if name in self.unalterable or evolution.old is None:
            self.suspend(name, str(error))
        else:
            self.replace_rows(name, f"the target cannot alter it in place ({error.message.rstrip('.')})")

    # Transitions that hold only if a cycle commits.

    def joining_route(self, name: str, shape: Shape, evolution: Evolution, mark: str, memory: Memory) -> Route:
        """The route that a table will have once its load, which was read at `mark`, has joined."""
        before = self.state(name)
        state = _streaming_since(mark, shape, before.started_from, before)
        if before.load and before.load.sent_below is not None:
            # The rows that earlier instalments quarantined are not read again.
            state = replace(state, quarantine=before.quarantine)
        state = with_groups(with_shape(state, shape), shape, memory, self.checkpoints.target)
        return Route(name, with_destination(state, evolution), shape, memory)

    def after_cycle(self, effects: CycleEffects) -> dict[str, TableState]:
        """The states that the cycle has to commit."""
        end = effects.end
        states = {name: route.state for name, route in effects.joining.items()}
        routes = {name: self.routes[name] for name in effects.catching_up} or {**self.in_step, **effects.joining}
        for name, route in routes.items():
            state = route.state
            if state.transition and state.transition.through <= end.mark:
                state = replace(state, transition=None)
            if name in effects.memories and effects.memories[name].groups is not route.memory.groups:
                state = with_groups(state, route.shape, effects.memories[name], self.checkpoints.target)
            if name in effects.quarantines and effects.quarantines[name] != state.quarantine:
                state = replace(state, quarantine=effects.quarantines[name])
            if name in effects.raised:
                state = self._doubting(route, state, effects.raised[name])
            if name in effects.mended:
                state = _after_step(state, *effects.mended[name])
            if state is not route.state:
                states[name] = state
        for name in effects.catching_up:
            is_level = end == self.checkpoints.draft.position
            states[name] = _moved_on(states.get(name, routes[name].state), end, is_level)
        for name, load in effects.instalments.items():
            if load.sent_below is None:
                states[name] = _moved_on(states[name], load.since, is_level=load.since.mark == end.mark)
            else:
                doubts = add_doubts(load.doubts, effects.raised.get(name, ()), routes[name].shape, None)
                quarantine = states[name].quarantine
                states[name] = replace(self.state(name), load=replace(load, doubts=doubts), quarantine=quarantine)
        taken = {route.destination.name for route in effects.joining.values()}
        return states | self._disowned(taken, states)

    def committed(self, effects: CycleEffects, states: Mapping[str, TableState]) -> None:
        """Brings the routes into line with the states that `after_cycle` gave."""
        for name, route in effects.joining.items():
            self.unalterable.discard(name)
            self._set_route(name, route)
        for name, memory in effects.memories.items():
            if memory is not self.routes[name].memory:
                self.remember(name, memory)
        for name, doubts in effects.raised.items():
            self._log_doubts(name, self.routes[name].state, doubts)
        for name, state in states.items():
            if name in self.routes:
                self._set_route(name, None if state.load else replace(self.routes[name], state=state))

    def _doubting(self, route: Route, state: TableState, doubts: Sequence[Doubt]) -> TableState:
        if kept := [doubt for doubt in doubts if self._keeps(route.shape, doubt)]:
            state = with_archived(route.name, state, route.shape.table, [doubt.scope for doubt in kept])
            doubts = [doubt for doubt in doubts if doubt not in kept]
        if any(doubt.scope.is_whole_table for doubt in doubts):
            state = self._with_quarantined_in_doubt(route, state)
        return replace(state, doubts=add_doubts(state.doubts, doubts, route.shape, self.mending.get(route.name)))

    def _with_quarantined_in_doubt(self, route: Route, state: TableState) -> TableState:
        quarantine = brought_up_to_date(state.quarantine, route.shape, self.checkpoints.draft.cycle_id)
        return replace(state, quarantine=all_doubted(quarantine))

    def _keeps(self, shape: Shape, doubt: Doubt) -> bool:
        """An aggregate is of the rows that the source has."""
        return doubt.partition_dropped and self.policy.keeps_partitions and not shape.aggregate

    def _log_doubts(self, name: str, before: TableState, doubts: Sequence[Doubt]) -> None:
        known = {doubt.reason for doubt in before.doubts}
        for reason, doubt in {doubt.reason: doubt for doubt in doubts if doubt.reason not in known}.items():
            if self._keeps(self.routes[name].shape, doubt):
                log.info("%s keeps its rows on %s: %s.", name, self.target, reason)
                continue
            rows = "Every row" if doubt.scope.is_whole_table else "A part"
            log.info("%s of %s is in doubt on %s, and will be mended: %s.", rows, name, self.target, reason)

    def _disowned(self, taken: Collection[TableName], owners: Collection[str]) -> dict[str, TableState]:
        """A table that takes over another's destination, after a rename on the source, becomes its only owner."""
        if not taken:
            return {}
        return {
            name: replace(state, destination=None)
            for name, state in self.tables.items()
            if name not in owners and state.destination and state.destination.name in taken
        }

    # The only places that write.

    def _notice_residues(self) -> None:
        for name, state in noticed(self.tables, self.plan, self.target, self.checkpoints.draft.cycle_id).items():
            if state != self.tables.get(name):
                self._amend(name, state)

    def _leave_stream(self, name: str, phase: Phase, reason: str, unready: bool = False) -> bool:
        """Returns whether that is news."""
        state = self.state(name)
        planned = self.planned(name)
        shape = planned.shape.fingerprint if planned and planned.shape else state.shape
        left = replace(
            state,
            phase=phase,
            reason=reason,
            unready=unready,
            shape=shape,
            transition=None,
            held_at=None,
            groups=None,
            looked_up=None,
            load=None,
            quarantine=None,
        )
        position = state.held_at or self.checkpoints.draft.position
        if state.phase is Phase.STREAMING and position:
            gap = LogGap(position.mark, "", reason.partition("\n")[0] or str(phase))
            left = replace(left, doubts=(), left_stream=gap)
        self._set(name, left, None)
        return state.phase is not phase or state.reason != reason

    def _amend(self, name: str, state: TableState) -> None:
        """For a change that leaves the table in its phase."""
        route = self.routes.get(name)
        self._set(name, state, route and replace(route, state=state))

    def _set(self, name: str, state: TableState, route: Route | None) -> None:
        self.checkpoints.set(name, state)
        self._set_route(name, route)

    def _set_route(self, name: str, route: Route | None) -> None:
        state = self.state(name)
        self._readers = None
        if route:
            self.routes[name] = route
        else:
            self.routes.pop(name, None)
        lacks_references = bool(route and route.shape.lookups and not route.memory.references)
        _include(self.loading, name, state.phase is Phase.LOADING)
        _include(self.doubted, name, bool(route and state.doubts))
        _include(self._with_old_key, name, bool(route and state.old_key))
        _include(self.held, name, state.held_at is not None)
        _include(self.without_references, name, lacks_references)


def _include(names: set[str], name: str, included: bool) -> None:
    if included:
        names.add(name)
    else:
        names.discard(name)


def _streaming_since(mark: str, shape: Shape, started_from: str, before: TableState) -> TableState:
    return TableState(
        Phase.STREAMING,
        source=shape.table,
        shape=shape.fingerprint,
        since=mark,
        kept=before.kept,
        started_from=started_from,
        withheld=before.withheld,
        gaps=_gaps_through(mark, before),
        former_parts=before.former_parts,
        archived=before.archived,
    )


def _after_step(state: TableState, doubt: Doubt, left: Doubt | None) -> TableState:
    if left == doubt:
        return state
    doubts = (left if other == doubt else other for other in state.doubts)
    state = replace(state, doubts=tuple(filter(None, doubts)))
    return state if state.doubts else replace(state, quarantine=after_mends(state.quarantine))


def _gaps_through(mark: str, before: TableState) -> tuple[LogGap, ...]:
    if not before.left_stream or before.left_stream.after == mark:
        return before.gaps
    return (*before.gaps, replace(before.left_stream, through=mark))[-_GAPS_KEPT:]


def _moved_on(state: TableState, end: Position, is_level: bool) -> TableState:
    """A held table's state once it has its changes through `end`, which may make it level with the others."""
    if is_level:
        return replace(state, held_at=None, reason="")
    return replace(state, held_at=end, reason="it is catching up with the other tables")
