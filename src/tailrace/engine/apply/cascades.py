"""Derives the changes that foreign keys made without logging them, from the children that the target has.

The parents' changes are replayed in the log's order, among the children's own. Whatever is not certain becomes a doubt
about the rows that refer to those parents, and about all of the tables below them, whose parents are then not known.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import pyarrow as pa

from tailrace.engine.apply.child_rows import ChildRows, Moment, Row
from tailrace.engine.plan.policy import Policy
from tailrace.engine.tables.route import Route
from tailrace.model.batch import Batch, Cascade, Op, Rows
from tailrace.model.foreign_keys import (
    Action,
    Firing,
    ForeignKey,
    ForeignKeys,
    declared_keys,
    firings_from,
    next_firings,
)
from tailrace.model.schema import TableName
from tailrace.model.scope import Doubt, Scope, rows_with
from tailrace.model.search import Reference, Value
from tailrace.shape.shape import Shape


class Unwritten(NamedTuple):
    """What the cycle has for one table beyond what the target can find. The changes are shaped."""

    earlier: Batch
    logged: Batch
    doubts: Sequence[Doubt]
    written_through: str
    """The target already has changes through this mark, which may be later than a cascade."""
    reads_back: bool


class Settled(NamedTuple):
    route: Route
    changes: Batch
    """The logged ones and the derived ones."""
    doubts: list[Doubt]


class _Event(NamedTuple):
    """A foreign key acts for one row of its parent."""

    key: ForeignKey
    is_delete: bool
    old: Value | None
    """None if the log left it out."""
    new: Value

    @property
    def removes(self) -> bool:
        return self.is_delete and self.key.on_delete is Action.CASCADE


class Cascades:
    """The cascades that wait for a cycle's next write."""

    def __init__(self, policy: Policy, find: Callable[[Route, Reference, Rows, int], Rows | None]) -> None:
        self.routes: dict[str, Route] = {}
        """Those that the cascades may have reached."""
        self._policy = policy
        self._find = find
        self._cascades: dict[Cascade, None] = {}
        self._marks: defaultdict[str, set[str]] = defaultdict(set)

    def take(self, route: Route, batch: Batch) -> Batch:
        """Notes the cascades that reach a route's own table, and returns its other changes."""
        stands_in = batch.is_op(Op.STALE) & (batch.known_order == 0)
        if not stands_in.any():
            return batch
        self.routes[route.name] = route
        self._cascades.update(dict.fromkeys(batch.cascades))
        self._marks[route.name].update(batch.marks.filter(stands_in).to_pylist())
        return batch.take(~stands_in)

    def settle(self, unwritten: Mapping[str, Unwritten]) -> list[Settled]:
        """It needs an entry for each of `routes`, and nothing may be written to them meanwhile."""
        firings = {firing for cascade in self._cascades for firing in _firings_of(cascade)}
        keys = {key for key, _ in firings}
        children = [
            _Child(route, unwritten[name], self._marks[name], keys, self._policy) for name, route in self.routes.items()
        ]
        events = sorted(self._events(), key=lambda entry: entry[0])
        while True:
            replay = _Replay(children, self._policy.quarantines)
            for moment, event, below in events:
                replay.act(moment, event, below)
            lacked = [child.rows.search(partial(self._find, child.route)) for child in children if child.rows]
            if not any(lacked):
                break
        self.routes = {}
        self._cascades = {}
        self._marks.clear()
        return [child.settled() for child in children]

    def _events(self) -> Iterator[tuple[Moment, _Event, ForeignKeys]]:
        for cascade in self._cascades:
            changes = cascade.changes
            names = cascade.key.columns
            moments = map(Moment, changes.marks.to_pylist(), changes.known_order.tolist(), changes.times.tolist())
            olds = changes.old.to_tuples(names)
            filled = changes.new.filled_from(changes.old, names)
            news = filled.to_tuples(names)
            flags = zip(changes.is_op(Op.DELETE).tolist(), changes.old.lacks(names).tolist(), strict=True)
            for moment, old, new, (is_delete, lacks) in zip(moments, olds, news, flags, strict=True):
                yield moment, _Event(cascade.key, is_delete, None if lacks else old, new), cascade.keys


def _firings_of(cascade: Cascade) -> list[Firing]:
    kinds = set(cascade.changes.is_op(Op.DELETE).tolist())
    return firings_from(cascade.keys, [(cascade.key, is_delete) for is_delete in kinds])


class _Replay:
    """One pass over the cascades, through every level."""

    def __init__(self, children: Sequence["_Child"], quarantines: bool) -> None:
        self._quarantines = quarantines
        self._children: defaultdict[TableName, list[_Child]] = defaultdict(list)
        for child in children:
            child.rewind()
            self._children[child.route.shape.table.name].append(child)

    def _reached(self, table: TableName, moment: Moment) -> list["_Child"]:
        """A table that is held or loading, or whose load came later, does not take this transaction now."""
        return [child for child in self._children[table] if moment.mark in child.marks]

    def act(self, moment: Moment, event: _Event, keys: ForeignKeys) -> None:
        key = event.key
        results = [(child, child.act(moment, event)) for child in self._reached(key.child, moment)]
        for below, is_delete in next_firings(keys, key, event.is_delete):
            for child, changed in results:
                names = child.names_of(below.referenced)
                # A row that is filtered or quarantined is not on the target, but its own children may be.
                if changed is not None and names and not child.route.shape.where and not self._quarantines:
                    self._pass_on(moment, (below, is_delete), names, changed, keys)
                    break
            else:
                self._doubt_below(moment, key, (below, is_delete), keys)

    def _pass_on(
        self,
        moment: Moment,
        firing: Firing,
        names: Sequence[str],
        changed: Sequence[tuple[Row, Row | None]],
        keys: ForeignKeys,
    ) -> None:
        below, is_delete = firing
        for old_row, new_row in changed:
            old = old_row.value(names)
            new = (new_row or old_row).value(names)
            if None not in old and (is_delete or old != new):
                self.act(moment, _Event(below, is_delete, old, new), keys)

    def _doubt_below(self, moment: Moment, cause: ForeignKey, firing: Firing, keys: ForeignKeys) -> None:
        reason = f"{cause} may have cascaded through {cause.child}, whose rows the target does not have for certain"
        for key, _ in firings_from(keys, [firing]):
            for child in self._reached(key.child, moment):
                child.doubt_all(reason)


@dataclass
class _Doubted:
    """The values of one foreign key whose children are to be mended."""

    reason: str
    values: dict[Value, None] = field(default_factory=dict)
    may_remove: bool = False


class _Child:
    """One route that cascades may have reached. It decides for each event whether to derive or to doubt."""

    def __init__(
        self, route: Route, unwritten: Unwritten, marks: set[str], keys: set[ForeignKey], policy: Policy
    ) -> None:
        self.route = route
        self.marks = marks
        self._unwritten = unwritten
        shape = route.shape
        self._shape = shape
        self._policy = policy
        self._plain = {name.lower(): new for name, new in shape.plain.items() if new in shape.compared}
        self._declared = declared_keys(shape.table)
        self._inputs = _inputs_of(shape)
        own = (key for key in keys if key.child == shape.table.name)
        self._references = {key: reference for key in own if (reference := self._reference(key))}
        joined = [name for reference in self._references.values() for name in reference.names]
        for key in keys:
            if key.parent == shape.table.name:
                joined += self.names_of(key.referenced)
        self.rows = self._followed(joined)
        self.rewind()

    def _followed(self, joined: Sequence[str]) -> ChildRows | None:
        table = self.route.destination
        logged = self._unwritten.logged
        if not self._references or not table.key or self._shape.rekeyed or self._shape.aggregate:
            return None
        unordered = (logged.known_order < 0) & ~logged.is_op(Op.TRUNCATE)
        if self.marks.intersection(logged.marks.filter(pa.array(unordered)).to_pylist()):
            return None
        rows = ChildRows(table, set(self._references.values()), joined, self._unwritten.earlier, logged)
        return rows if rows.is_legible else None

    def names_of(self, columns: Sequence[str]) -> list[str]:
        """The target's names for these columns, or none unless it has them all as they are."""
        names = [self._plain.get(name.lower(), "") for name in columns]
        return names if all(names) else []

    def _reference(self, key: ForeignKey) -> Reference | None:
        names = self.names_of(key.columns)
        if not names or key.collations is None:
            return None
        columns = {column.name: column for column in self.route.destination.columns}
        return Reference(tuple(columns[name] for name in names), key.collations)

    def rewind(self) -> None:
        self._whole = ""
        self._doubted: dict[ForeignKey, _Doubted] = {}
        self._in_doubt: dict[ForeignKey, set[Value] | None] = {key: set() for key in self._references}
        """For each key, the folded values whose children may be wrong on the target. None if any may be."""
        for doubt in self._unwritten.doubts:
            values = doubt.scope.values
            self._note_doubt(values.columns if values else (), values.rows if values else ())
        if self.rows:
            self.rows.rewind()

    def _note_doubt(self, columns: Sequence[str], values: Sequence[Value]) -> None:
        for key, known in self._in_doubt.items():
            if known is not None and key.columns == columns:
                known.update(map(self._references[key].fold, values))
            else:
                self._in_doubt[key] = None

    def doubt_all(self, reason: str) -> None:
        self._whole = self._whole or reason
        self._note_doubt((), ())

    def act(self, moment: Moment, event: _Event) -> list[tuple[Row, Row | None]] | None:
        """Returns each row that changed, before and after, or None if others may have."""
        key = event.key
        reference = self._references.get(key)
        if event.old is None or reference is None:
            self.doubt_all(f"{key} may have cascaded, and {self._why_unknown(event)}")
            return None
        obstacle = self._obstacle_to(moment, event, reference.fold(event.old))
        found = None
        obscure = []
        if self.rows and not (obstacle and reference.is_exact):
            self.rows.advance(moment)
            found = self.rows.referring(reference, event.old)
            obscure = self.rows.obscure(reference)
        if found is None:
            obstacle = obstacle or "the target cannot find the children"
        # The target compares exactly, so a doubt must name each of the children's own spellings.
        spellings_unknown = not reference.is_exact and (found is None or reference.is_obscure(event.old))
        changed = [] if obstacle else self._derive(moment, event, reference, found or [])
        if spellings_unknown and self._unwritten.reads_back:
            self.doubt_all(f"{key} may have cascaded, and only the source can tell which text refers to that parent")
        elif obstacle or obscure or spellings_unknown:
            suspects = [*(found or []), *obscure] if obstacle else obscure
            why = obstacle or "only the source can tell which text refers to that parent"
            self._doubt(event, [event.old, *(row.value(reference.names) for row in suspects)], why)
        else:
            return changed
        return None

    def _why_unknown(self, event: _Event) -> str:
        if event.old is None:
            return "the log left out the parent's values"
        if event.key.collations is None:
            return "only the source can compare such values"
        return f"the target lacks {', '.join(event.key.columns)} as the source has it"

    def _obstacle_to(self, moment: Moment, event: _Event, folded: Value) -> str:
        """Says why the event cannot be derived, if it cannot."""
        key = event.key
        in_doubt = self._in_doubt[key]
        if self._policy.applications_write:
            return "applications write the table too"
        if moment.mark <= self._unwritten.written_through:
            return "later changes had to be written first"
        if key.action(event.is_delete) is Action.UNKNOWN:
            return "the foreign key's rule cannot be read"
        # The catalog is read later than the log was written, so the key may not have been there yet.
        if moment.mark <= self.route.state.keys_added_by or str(key) not in self._declared:
            return "the foreign key is new"
        if in_doubt is None or folded in in_doubt:
            return "the table was in doubt already"
        if self._shape.critical:
            return "the target has only critical columns up to date"
        if not event.removes and (key.feeds_computed or self._inputs.intersection(key.columns)):
            return "other values depend on the reference"
        return ""

    def _derive(
        self, moment: Moment, event: _Event, reference: Reference, rows: Sequence[Row]
    ) -> list[tuple[Row, Row | None]]:
        assert self.rows and event.old
        cells: dict[str, str | None] = dict.fromkeys(reference.names)
        if event.key.action(event.is_delete) is Action.CASCADE:
            # A child keeps its own spelling of each column that the parent did not change.
            pairs = zip(reference.names, event.old, event.new, strict=True)
            cells = {name: new for name, old, new in pairs if old != new}
        changed = []
        for old_row in rows:
            new_row = None if event.removes else Row(old_row.place, old_row.cells | cells)
            if new_row != old_row:
                self.rows.derive(moment, old_row, new_row)
                changed.append((old_row, new_row))
        return changed

    def _doubt(self, event: _Event, values: list[Value], why: str) -> None:
        key = event.key
        action = key.action(event.is_delete)
        moves_rows = bool(self._inputs.intersection(key.columns) and (self._shape.where or self._shape.rekeyed))
        changes_key = not set(self.names_of(key.columns)).isdisjoint(self.route.destination.key)
        if not event.is_delete:
            values.append(event.new)
        # A row that was set to NULL is otherwise found by its old value on the target, and by its key on the source.
        is_traceable = self._unwritten.reads_back and self.route.destination.key and not self._shape.rekeyed
        if action is not Action.CASCADE and (moves_rows or changes_key or not is_traceable):
            values.append((None,) * len(key.columns))
        doubted = self._doubted.setdefault(key, _Doubted(f"{key} may have cascaded, and {why}"))
        doubted.values.update(dict.fromkeys(values))
        may_delete = event.is_delete and action is not Action.SET_NULL
        doubted.may_remove |= may_delete or changes_key or moves_rows or self._shape.rekeyed
        self._note_doubt(key.columns, values)

    def settled(self) -> Settled:
        mark = max(self.marks)
        doubts = [
            Doubt(doubted.reason, rows_with(key.columns, doubted.values), mark, doubted.may_remove)
            for key, doubted in self._doubted.items()
        ]
        if self._whole:
            doubts = [Doubt(self._whole, Scope(), mark)]
        return Settled(self.route, self.rows.changes() if self.rows else self._unwritten.logged, doubts)


def _inputs_of(shape: Shape) -> set[str]:
    """The columns on which the shape's filter, lookups and derived values depend."""
    expressions = [*shape.computed.values(), *filter(None, [shape.where])]
    names = {name for expression in expressions for name in expression.names}
    return names | {name for lookup in shape.lookups for name in lookup.match}
