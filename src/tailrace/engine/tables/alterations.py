"""Follows a change to a streaming table's columns, key or shape in place, and doubts what that leaves uncertain."""

import logging
from dataclasses import replace

from tailrace.engine.plan.plan import Planned
from tailrace.engine.plan.protection import possible_swap, unseen_rename
from tailrace.engine.tables.evolutions import (
    describe_change,
    plan_evolution,
    takes_values,
    with_old_key,
    with_pending_evolution,
)
from tailrace.engine.tables.pairing import origins_of, pair_columns, successors_of
from tailrace.engine.tables.residues import masks_logged_key, noticed_in_alteration
from tailrace.engine.tables.table_states import TableStates
from tailrace.engine.tables.transitions import Succession, extend
from tailrace.model.checkpoint import TableState, Transition
from tailrace.model.destination import Destination, Evolution, Mode
from tailrace.model.position import Position
from tailrace.model.schema import Alteration, Column, Kind, Table
from tailrace.model.scope import Doubt, Scope
from tailrace.model.source import Source
from tailrace.model.stretch import OldKey

log = logging.getLogger(__name__)


def follow(states: TableStates, name: str, planned: Planned, source: Source, reshaped: bool) -> None:
    """`reshaped` says that the same source rows may now give other target rows."""
    state = states.state(name)
    shape = planned.shape
    head = states.plan.head
    assert shape and head and state.source and state.destination
    change = describe_change(state.source, shape.table)
    reason = change or "its shape, or a table that it looks up, has changed"
    is_altered = name in states.altered or state.source != shape.table
    alteration = _ask(states, name, shape.table, source) if is_altered else Alteration()
    if rename := unseen_rename(state.source, alteration.became or {}, shape, planned.recipe):
        states.suspend(name, rename)
        return
    alteration = _as_it_bears_on_target(alteration, states, state.destination)
    is_all_in_doubt = any(doubt.scope.is_whole_table and not doubt.of_impossible_dates for doubt in alteration.doubts)
    if is_all_in_doubt and (swap := possible_swap(shape, states.plan.lineages)):
        states.suspend(name, swap)
        return
    if not _is_written_alike(state.destination, shape.destination):
        states.start_load(name, reason)
        return
    if reshaped and masks_logged_key(state):
        # A mend would delete each clear key and insert its digest, and after a purge the two would be one key.
        states.replace_rows(name, "its key is masked now")
        return

    follower = _Follower(states, state, planned, alteration)
    doubts = follower.doubts()
    if reshaped:
        doubts.insert(0, Doubt("its shape, or a table that it looks up, has changed"))
    if not follower.keeps_rows() or (doubts and not states.policy.mends):
        states.start_load(name, change or (doubts[0].reason if doubts else reason))
        return
    states.stream(name, follower.state(head.mark, is_altered), shape)
    follower.report(name, change)
    states.doubt(name, [replace(doubt, mark=head.mark) for doubt in doubts])


def _as_it_bears_on_target(alteration: Alteration, states: TableStates, table: Destination) -> Alteration:
    """Leaves out the doubts about impossible dates if the target has none, or is to keep those rows."""
    doubts = alteration.doubts
    if not any(doubt.of_impossible_dates for doubt in doubts):
        return alteration
    if not states.checkpoints.target.holds_impossible_dates(table):
        doubts = tuple(doubt for doubt in doubts if not doubt.of_impossible_dates)
    elif states.policy.keeps_partitions:
        # To keep the whole table's rows would stop every later mend from deleting any.
        doubts = tuple(doubt for doubt in doubts if not (doubt.of_impossible_dates and doubt.partition_dropped))
    return replace(alteration, doubts=doubts)


def _ask(states: TableStates, name: str, new: Table, source: Source) -> Alteration:
    state = states.state(name)
    head = states.plan.head
    position = state.held_at or states.checkpoints.draft.position
    assert state.source and head
    alteration = None
    if position and new.name not in states.plan.unsettled:
        followed = state.transition.through if state.transition else ""
        alteration = source.alteration(state.source, new, Position(max(position.mark, followed), position.resume), head)
    reason = describe_change(state.source, new) or "it changed in a way that the log does not show"
    return alteration or Alteration(doubts=(Doubt(reason),))


def _is_written_alike(old: Destination, new: Destination) -> bool:
    return (old.name, old.mode, old.origin_column) == (new.name, new.mode, new.origin_column)


class _Follower:
    """Works out what one alteration makes of a table's state. It changes nothing itself."""

    def __init__(self, states: TableStates, state: TableState, planned: Planned, alteration: Alteration) -> None:
        assert planned.shape and state.source and state.destination
        self._target = states.target
        self._shape = planned.shape
        self._old = state.source
        self._new = planned.shape.table
        self._present = state.destination
        self._alteration = alteration
        self._became = pair_columns(self._old, self._new) if alteration.became is None else alteration.became
        self._origins = origins_of(self._present, self._old, self._shape)
        successors = successors_of(self._present, self._old, self._shape, self._became)
        cycle_id = states.checkpoints.draft.cycle_id
        self._state = noticed_in_alteration(state, planned, cycle_id, self._became, successors)
        evolution = plan_evolution(self._state, self._present, self._shape.destination, states.policy, successors)
        plain = self._shape.plain
        added = {plain[name]: value for name, value in self._known_values().items() if name in plain}
        self._final = replace(evolution, added=added)
        self._evolution = with_old_key(self._final) if self._keeps_old_key() else self._final

    # The target's table.

    def _known_values(self) -> dict[str, str | None]:
        """A default is the value of the old rows. It is stored with the state, so it must be no secret."""
        known = {}
        for name, value in self._alteration.added.items():
            if name not in self._alteration.rewritten and (value is None or name not in self._shape.withheld):
                known[name] = value
        return known

    def _unfilled(self) -> list[str]:
        """Lists the target's new columns in which its rows do not get their values."""
        filled = {new.name for _, new in self._final.pairs}
        filled.update(self._shape.names.get(name, "") for name in self._known_values())
        return [name for name in self._shape.destination.names if name not in filled]

    def _keeps_old_key(self) -> bool:
        """A key that only the task file changed has no place in the log, so the target takes it at once."""
        key = [self._became.get(name) for name in self._old.key]
        has_changed = set(key) != set(self._new.key) or self._lacks_key_values()
        return self._final.rekeyed and (has_changed or self._state.old_key is not None)

    def _lacks_key_values(self) -> bool:
        """A table of changes finds no row by its key, so it can do without."""
        table = self._shape.destination
        return table.mode is not Mode.CHANGES and bool(set(table.key) & set(self._unfilled()))

    def keeps_rows(self) -> bool:
        """A mirror is loaded again if its rows cannot take a type or a key. Other tables first take their changes."""
        if self._present.mode is not Mode.MIRROR:
            return True
        fits = all(new.type.holds(old.type) or new.type.kind is old.type.kind for old, new in self._final.retyped)
        return fits and not self._lacks_key_values()

    # What is in doubt.

    def doubts(self) -> list[Doubt]:
        doubts = list(self._alteration.doubts)
        needed = self._shape.need.columns
        if self._final.rekeyed:
            doubts.append(Doubt("its key changed"))
        unknown = [name for name in self._new.layout if name not in (*self._became.values(), *self._known_values())]
        rewritten = [name for name in needed if name in (*self._alteration.rewritten, *unknown, *self._respelled())]
        if names := rewritten or self._unfilled():
            reason = f"column {names[0]} got values that the log does not show"
            doubts.append(Doubt(reason, may_remove=self._may_remove()))
        elif self._has_shared_clash():
            doubts.append(Doubt("the name of a column was used again", may_remove=self._may_remove()))
        return doubts

    def _respelled(self) -> list[str]:
        """With more decimal places a number is the same, but not its text, which a mask or an expression may use."""
        shape = self._shape
        is_copied = not (shape.where or shape.computed or shape.rekeyed)
        scales = {self._became.get(column.name): column.type.scale or 0 for column in self._old.columns}
        names = [c.name for c in self._new.columns if c.name in scales and scales[c.name] != (c.type.scale or 0)]
        numbers = {column.name for column in shape.destination.columns if column.type.kind is Kind.DECIMAL}
        return [name for name in names if not (is_copied and shape.plain.get(name) in numbers)]

    def _may_remove(self) -> bool:
        """New values take no row away, unless they change its key or fail the filter."""
        shape = self._shape
        rewrites_key = bool(set(self._new.key) & set(self._alteration.rewritten))
        return rewrites_key or shape.rekeyed or shape.where is not None or not shape.destination.key

    def _has_shared_clash(self) -> bool:
        """A table that others write too cannot have a column set aside, so there the name is simply taken over."""
        final = self._final
        is_taken_over = set(self._known_values()) & set(self._state.kept)
        return not final.first and (final.became is None or bool(is_taken_over))

    def _carried_doubt(self, doubt: Doubt, mark: str) -> Doubt:
        """A doubt from before the alteration names the old columns."""
        unchanged = {old: new for old, new in self._became.items() if new not in self._alteration.rewritten}
        has_same_names = all(unchanged.get(name) == name for name in self._old.layout)
        scope = Scope()
        if doubt.scope.columns <= unchanged.keys() and (has_same_names or not doubt.scope.where):
            scope = doubt.scope.renamed(unchanged)
        if not scope.columns <= self._shape.plain.keys():
            scope = Scope()
        # A mend's progress is a value of the key's first column, so the order of the columns counts too.
        if self._final.rekeyed or tuple(unchanged.get(name) for name in self._old.key) != self._new.key:
            return replace(doubt, scope=scope, mark=max(doubt.mark, mark), mended_below=None)
        return replace(doubt, scope=scope)

    # The changes that are still to come.

    def state(self, mark: str, is_altered: bool) -> TableState:
        state = self._state
        succession = self._succession()
        transition = state.transition
        if is_altered:
            transition = extend(transition, succession, self._alteration, mark)
        elif transition:
            transition = extend(transition, succession, self._alteration, transition.through)
        state = replace(
            state,
            source=self._new,
            shape=self._shape.fingerprint,
            transition=transition,
            old_key=self._old_key(succession, mark),
            doubts=tuple(self._carried_doubt(doubt, mark) for doubt in state.doubts),
        )
        return with_pending_evolution(state, self._evolution)

    def _old_key(self, succession: Succession, mark: str) -> OldKey | None:
        if self._evolution is self._final:
            return None
        namings = self._alteration.namings
        earlier = self._state.old_key or OldKey(namings[-1].through if namings else mark, self._old.key)
        places = tuple(succession.places.get(name, name) for name in earlier.places)
        return OldKey(earlier.through, places, earlier.needs_load or self._lacks_key_values())

    def _succession(self) -> Succession:
        earlier = self._state.transition or Transition("")
        aside = self._evolution.set_aside
        kept = {place: replace(c, name=aside.get(c.name, c.name)) for place, c in earlier.kept.items()}
        added = dict.fromkeys(name for name in self._new.layout if name not in self._became.values())
        added |= self._known_values()
        copies = self._clear_copies()
        places = {}
        for column in self._old.columns:
            copy = copies.get(column.name)
            stays = copy and _as_kept(copy, self._evolution, self._final)
            successor = self._became.get(column.name, "")
            if stays:
                places[column.name] = f"tailrace_kept_{len(kept)}"
                kept[places[column.name]] = stays
                if successor:
                    added[successor] = None
            else:
                places[column.name] = successor if successor and self._reads_on(column, successor, copy) else ""
        withheld = [name for name in self._old.layout if name not in copies]
        return Succession(self._old, self._new, self._became, places, added, kept, withheld, self._shape.withheld)

    def _clear_copies(self) -> dict[str, Column]:
        """Maps each old column that reached the target as it was to its column there."""
        withheld = self._state.withheld
        masked = withheld.masks if withheld else {}
        # What follows the dash is the part that `protect` adds.
        same_rules = self._state.shape.partition("-")[2] == self._shape.fingerprint.partition("-")[2]
        columns = {column.name: column for column in self._old.columns}
        copies = {}
        for copy in self._present.columns:
            origin = columns.get(self._origins.get(copy.name, ""))
            # The record of masks goes by name, so it may already be about a new column that has this one's name.
            is_told = same_rules or copy.name not in self._evolution.set_aside
            if origin and is_told and copy.name not in masked and copy.id == origin.id and copy.type.holds(origin.type):
                copies[origin.name] = copy
        return copies

    def _reads_on(self, column: Column, successor: str, copy: Column | None) -> bool:
        """Says whether values that were logged in the column's old type can pass for values of its new one."""
        type_ = next(each.type for each in self._new.columns if each.name == successor)
        if copy and successor in self._shape.plain and not (self._shape.where or self._shape.computed):
            type_ = next(each.type for each in self._final.new.columns if each.name == self._shape.plain[successor])
        return takes_values(type_, column.type)

    def report(self, name: str, change: str) -> None:
        if change:
            log.info("%s: %s; followed in place on %s.", name, change, self._target)
        for old, new in self._final.set_aside.items():
            if self._final.keep and new not in (self._final.became or {}):
                log.info("%s: the earlier values of column %s are kept on %s as %s.", name, old, self._target, new)


def _as_kept(copy: Column, evolution: Evolution, final: Evolution) -> Column | None:
    """Returns the column as the target keeps it, if it does, once the task no longer writes it."""
    name = final.set_aside.get(copy.name, copy.name)
    if all(column.name != name for column in final.dropped) or name in final.excluded:
        return None
    return replace(copy, name=name, nullable=True) if final.keep or name in evolution.new.key else None
