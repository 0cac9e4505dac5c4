"""Follows quarantined rows through one cycle. Where it cannot tell whether a row is mended, it is not."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from tailrace.engine.mend.touched import Touched
from tailrace.engine.tables.route import Route
from tailrace.engine.tables.unmended import brought_up_to_date, followed_columns, key_of, with_refused, without
from tailrace.model.batch import Batch, Op, Rows
from tailrace.model.checkpoint import Rejection
from tailrace.model.quarantine import Key, Quarantine
from tailrace.model.row_sets import is_among

_REMOVED = -1
_Events = Mapping[Key, Sequence[int]]
"""What a batch does to each key, in order: the place of a change that gives it a row, or `_REMOVED`."""


class QuarantinedRows:
    def __init__(self, changed: dict[str, Quarantine], cycle_id: int) -> None:
        self._changed = changed
        """By table name, what holds if the cycle commits."""
        self._cycle_id = cycle_id
        self._failed: dict[str, set[Key]] = defaultdict(set)
        """An expression failed on these rows, so the delete that takes their earlier version away mends nothing."""

    def loaded(self, route: Route, rejected: Sequence[Rejection]) -> None:
        """A joining table's state has only those quarantined rows that the earlier instalments of its load left."""
        self._changed[route.name] = route.state.quarantine or Quarantine(followed_columns(route.shape))
        self._note(route, set(), rejected)

    def shaped(self, route: Route, logged: Batch, rejected: Sequence[Rejection]) -> None:
        """The shape passes on no delete of a row on which it fails, so those are looked for in the log's own batch."""
        if not self._is_concerned(route, rejected):
            return
        columns = followed_columns(route.shape)
        if logged.is_op(Op.TRUNCATE).any():
            self._changed[route.name] = Quarantine(columns)
        origins = {new: name for name, new in route.shape.plain.items()}
        gone = set()
        if set(columns) <= origins.keys():
            events = _events(logged, [origins[name] for name in columns], self._keys(route, rejected))
            gone = {key for key, found in events.items() if found[-1] == _REMOVED}
        self._failed[route.name].update(key_of(rejection, columns) for rejection in rejected)
        self._note(route, gone, [rejection for rejection in rejected if key_of(rejection, columns) not in gone])

    def read_again(self, route: Route, rejected: Sequence[Rejection], touched: Touched) -> None:
        """A mend's reading says nothing of the rows that the stream has written since."""
        columns = followed_columns(route.shape)
        if columns and rejected:
            keys = Rows.from_tuples(columns, [key_of(rejection, columns) for rejection in rejected])
            is_outdated = is_among(keys, touched.settled, columns)
            rejected = [rejected[index] for index in np.flatnonzero(~is_outdated).tolist()]
        self._failed[route.name].update(key_of(rejection, columns) for rejection in rejected)
        self._note(route, set(), rejected)

    def written(self, route: Route, batch: Batch, rejected: Sequence[Rejection]) -> None:
        if not self._is_concerned(route, rejected):
            return
        columns = followed_columns(route.shape)
        events = _events(batch, columns, self._keys(route, rejected))
        is_whole = ~batch.new.lacks(route.destination.names)
        mended = set()
        for key, found in events.items():
            last = found[-1]
            is_written = last != _REMOVED and is_whole[last]
            is_gone = last == _REMOVED and key not in self._failed[route.name]
            if is_written or is_gone:
                mended.add(key)
        standing = []
        for rejection in rejected:
            key = key_of(rejection, columns)
            if key not in mended or not _is_superseded(rejection, batch, events[key]):
                standing.append(rejection)
        self._note(route, mended, standing)

    def _is_concerned(self, route: Route, rejected: Sequence[Rejection]) -> bool:
        quarantine = self._changed.get(route.name) or route.state.quarantine
        return bool(rejected or (quarantine and quarantine.count))

    def _present(self, route: Route) -> Quarantine:
        stored = self._changed.get(route.name) or route.state.quarantine
        return brought_up_to_date(stored, route.shape, self._cycle_id - 1)

    def _keys(self, route: Route, rejected: Sequence[Rejection]) -> set[Key]:
        quarantine = self._present(route)
        return {*quarantine.keys, *(key_of(rejection, quarantine.columns) for rejection in rejected)}

    def _note(self, route: Route, mended: Collection[Key], rejected: Sequence[Rejection]) -> None:
        if mended or rejected:
            quarantine = without(self._present(route), mended)
            keys = [key_of(rejection, quarantine.columns) for rejection in rejected]
            self._changed[route.name] = with_refused(quarantine, keys, self._cycle_id)


def _events(batch: Batch, columns: Sequence[str], keys: Collection[Key]) -> _Events:
    events: dict[Key, list[int]] = defaultdict(list)
    if not columns or not keys:
        return events
    wanted = [Rows.from_tuples(columns, list(keys))]
    leaves = batch.has_old & ~batch.old.lacks(columns) & is_among(batch.old, wanted, columns)
    enters = batch.has_new & ~batch.new.lacks(columns) & is_among(batch.new, wanted, columns)
    for index in np.flatnonzero(leaves | enters).tolist():
        if leaves[index]:
            events[tuple(batch.old.row(index, columns).values())].append(_REMOVED)
        if enters[index]:
            events[tuple(batch.new.row(index, columns).values())].append(index)
    return events


def _is_superseded(rejection: Rejection, batch: Batch, events: Sequence[int]) -> bool:
    """A target that keeps every version may have refused an earlier one, and taken the last."""
    places = [place for place in events if place != _REMOVED]
    if events[-1] == _REMOVED:
        return bool(places)
    column = rejection.column
    if column is None or column not in rejection.row:
        return False
    values = batch.new.column(column).take(places).to_pylist()
    return rejection.row[column] in values[:-1] and rejection.row[column] != values[-1]
