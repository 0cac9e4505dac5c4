"""Takes a reading of the tables that a streaming table looks up back to the position at which that table stands.

A reading is always of the present. The changes that lie between are in the spool, and are undone here, so that they
can be applied again in their turn.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace

import pyarrow as pa

from tailrace.engine.capture.spool import Segment
from tailrace.engine.mend.filters import target_rows
from tailrace.engine.tables.looked_up import doubts_about, readable
from tailrace.engine.tables.route import Route
from tailrace.model.batch import Batch, Op, Rows
from tailrace.model.errors import Stale
from tailrace.model.row_sets import is_among
from tailrace.model.scope import MAX_VALUES, Doubt, rows_with
from tailrace.model.target import Target
from tailrace.shape.lookup import Lookup
from tailrace.shape.reference import Cells, Reference, Row, cells_of, known_cells, moves_between

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Backlog:
    """What lies between a table's position and a reading of the source."""

    position: str
    head: str
    read_at: str
    """The reading has everything through `head`, and nothing beyond this mark."""
    segments: Sequence[Segment] | None
    """This is None if the spool cannot hold it all."""
    is_untouched: Callable[[Lookup], bool]
    """This asks the source whether the DDL through `head` left the lookup's columns as they were."""


@dataclass
class Rewound:
    references: list[Reference] = field(default_factory=list)
    doubts: list[Doubt] = field(default_factory=list)


def rewound(route: Route, rows: Sequence[Rows], backlog: Backlog, target: Target) -> Rewound:
    """`rows` has the reading of each table that the route looks up."""
    result = Rewound()
    formers = route.memory.former or [None] * len(rows)
    for lookup, found, former in zip(route.shape.lookups, rows, formers, strict=True):
        rewind = _Rewind(route, lookup, backlog, target, former)
        result.references.append(rewind.reference(found))
        matched = None if rewind.doubts_every_row else rewind.doubted
        result.doubts += doubts_about(route.shape, lookup, matched, backlog.read_at)
    return result


class _Rewind:
    """Of one lookup. `former` is the reference at the table's position, if the task has not restarted since."""

    def __init__(
        self, route: Route, lookup: Lookup, backlog: Backlog, target: Target, former: Reference | None
    ) -> None:
        self.doubted: list[Cells] = []
        self.doubts_every_row = False
        self._route = route
        self._lookup = lookup
        self._backlog = backlog
        self._target = target
        self._former = former
        self._matched = list(lookup.match.values())

    def reference(self, rows: Rows) -> Reference:
        backlog = self._backlog
        lookup = self._lookup
        read_at = backlog.read_at
        as_read = Reference(lookup, rows, backlog.head, read_at=read_at).checked()
        if backlog.segments is None:
            self.doubts_every_row = True
            self._warn("more of the log waits than the spool holds", "Raise `spool.max`.")
            return as_read
        logged = self._logged(backlog.segments)
        altered_through = self._altered_through([batch for batch, _ in logged])
        found = [readable(batch, lookup, omitted, altered_through) for batch, omitted in logged]
        batches = [each.batch for each in found if len(each.batch)]
        hidden_through = max([self._hidden_by_alteration(), *(each.hidden_through for each in found)])
        if hidden_through > backlog.head:
            raise Stale(f"{lookup.table.name} changed behind the log while it was being read")
        # What the log does not show cannot be undone, so the rows go back no further than that.
        since = max(backlog.position, hidden_through)
        later = [batch for batch in (batch.between(since, read_at) for batch in batches) if len(batch)]
        reference = self._undone(replace(as_read, since=since), later, is_at_position=not hidden_through)
        reference = replace(reference, altered_through=altered_through)
        return self._across_hidden(reference) if hidden_through else reference

    def _logged(self, segments: Sequence[Segment]) -> list[tuple[Batch, frozenset[str]]]:
        """Returns the reference table's changes, each batch with the columns that capture left out."""
        table = self._lookup.table.id
        logged = []
        for segment in segments:
            for batch in segment.batches() if table in segment.tables else ():
                batch = batch.between(self._backlog.position, self._backlog.read_at)
                if batch.table == table and len(batch):
                    logged.append((batch, segment.omitted[table]))
        return logged

    def _altered_through(self, batches: Sequence[Batch]) -> str:
        """DDL that left no trace in the catalog, such as a new index, is asked about only now."""
        looked_up = self._route.state.looked_up
        followed = looked_up.altered_through if looked_up else ""
        marks = [mark for batch in batches for mark in batch.marks.filter(batch.is_op(Op.ALTER)).to_pylist()]
        last = max((mark for mark in marks if mark <= self._backlog.head), default="")
        return last if last > followed and self._backlog.is_untouched(self._lookup) else followed

    def _hidden_by_alteration(self) -> str:
        looked_up = self._route.state.looked_up
        if looked_up and (looked_up.unread or looked_up.hidden_through > self._backlog.position):
            return looked_up.hidden_through
        return ""

    def _across_hidden(self, reference: Reference) -> Reference:
        """The rows that were in memory show what the hidden change did, and serve until it happened."""
        if not self._former:
            self.doubts_every_row = True
            self._warn("it changed in a way that the log does not show", "")
            return reference
        names = self._lookup.reads
        was = self._former.rows
        gone = known_cells(_not_among(was, reference.rows, names), names)
        come = known_cells(_not_among(reference.rows, was, names), names)
        moves = list(moves_between(self._lookup, gone, come, reference.since, 0))
        self.doubted += [move.matched for move in moves]
        return replace(reference, moves=moves)

    def _undone(self, reference: Reference, batches: Sequence[Batch], is_at_position: bool) -> Reference:
        lookup = self._lookup
        earlier = self._first_images(batches)
        if not earlier:
            return reference
        identities = Rows.from_tuples(lookup.identity, list(earlier))
        as_read = self._by_identity(reference.rows, identities)
        remembered = self._by_identity(self._former.rows, identities) if self._former else {}
        known = []
        unknown = []
        for identity, image in earlier.items():
            if image is None:
                continue
            row = remembered.get(identity, {}) | image
            if len(row) == len(lookup.reads):
                known.append(row)
                continue
            self.doubts_every_row |= not row.keys() >= set(self._matched)
            blank: Row = dict.fromkeys(lookup.reads)
            unknown.append(blank | as_read.get(identity, {}) | row)
        self.doubted += [cells_of(row, self._matched) for row in unknown]
        if unknown:
            unknown = self._recovered(unknown, is_at_position)
        restored = Rows.from_tuples(lookup.reads, [cells_of(row, lookup.reads) for row in (*known, *unknown)])
        rows = Rows.concat([restored, _not_among(reference.rows, identities, lookup.identity)])
        return replace(reference, rows=rows, as_read=as_read)

    def _first_images(self, batches: Sequence[Batch]) -> dict[Cells, Row | None]:
        """Returns what the log says of each row as it was before its first change. None means that it was not there."""
        lookup = self._lookup
        earlier: dict[Cells, Row | None] = {}
        for batch in batches:
            olds = known_cells(batch.old, lookup.reads)
            news = known_cells(batch.new.filled_from(batch.old, lookup.identity), lookup.identity)
            for op, old, new in zip(batch.ops, olds, news, strict=True):
                if op == Op.TRUNCATE:
                    self.doubts_every_row = True
                    self._warn("it was truncated", "")
                    return earlier
                if op in (Op.UPDATE, Op.DELETE):
                    earlier.setdefault(cells_of(old, lookup.identity), old)
                if op <= Op.UPDATE:
                    earlier.setdefault(cells_of(new, lookup.identity), None)
        return earlier

    def _by_identity(self, rows: Rows, identities: Rows) -> dict[Cells, Row]:
        names = self._lookup.identity
        found = rows.take(is_among(rows, [identities], names))
        return {cells_of(row, names): row for row in known_cells(found, self._lookup.reads)}

    def _recovered(self, rows: list[Row], is_at_position: bool) -> list[Row]:
        """Takes the values that the log lacks from the target's rows, where the past is kept and so has to be right.

        Where those do not tell, NULL is safer than a value that may not have been true yet.
        """
        route = self._route
        lookup = self._lookup
        if not route.destination.mode.keeps_history:
            return rows
        fix = f"Have the source log whole old rows of {lookup.table.name}: `tailrace check` says how."
        shape = route.shape
        can_recover = shape.only_copies(lookup) and not shape.masks.keys() & lookup.take.keys()
        if not (can_recover and is_at_position and self._target.reads_back(route.destination)):
            self._warn("the log lacks its old values", fix)
            return rows
        taken = self._taken_on_target([cells_of(row, self._matched) for row in rows])
        recovered = []
        for row in rows:
            found = taken[cells_of(row, self._matched)]
            values = next(iter(found)) if len(found) == 1 else (None,) * len(lookup.take)
            kept = {name: row[name] for name in (*self._matched, *lookup.table.key)}
            recovered.append(row | dict(zip(lookup.take.values(), values, strict=True)) | kept)
        if any(len(found) != 1 for found in taken.values()):
            self._warn("neither the log nor the target has some of its old values", fix, outcome="NULL")
        return recovered

    def _taken_on_target(self, matched: Sequence[Cells]) -> dict[Cells, set[Cells]]:
        route = self._route
        ours = [route.shape.names[name] for name in self._lookup.match]
        taken = [route.shape.names[name] for name in self._lookup.take]
        found: dict[Cells, set[Cells]] = defaultdict(set)
        with closing(self._target.view_for_load()) as view:
            for start in range(0, len(matched), MAX_VALUES):
                scope = rows_with(ours, matched[start : start + MAX_VALUES])
                for rows in target_rows(view, route.destination, scope):
                    distinct: pa.Table = rows.to_arrow([*ours, *taken]).group_by([*ours, *taken]).aggregate([])
                    for row in distinct.to_pylist():
                        found[cells_of(row, ours)].add(cells_of(row, taken))
        return {values: found[values] for values in matched}

    def _warn(self, why: str, fix: str, outcome: str = "later values") -> None:
        """Only the past that a target keeps can be wrong for it, and only if the table itself has changes waiting."""
        route = self._route
        segments = self._backlog.segments
        has_changes = segments is None or any(route.shape.table.id in segment.tables for segment in segments)
        if route.destination.mode.keeps_history and has_changes:
            message = f"{route.name}: changes that were waiting may get {outcome} from {self._lookup.table.name}"
            log.warning("%s, since %s. %s", message, why, fix)


def _not_among(rows: Rows, others: Rows, names: Sequence[str]) -> Rows:
    return rows.take(~is_among(rows, [others], names))
