"""A table's list of doubts: adding to it within bounds, and choosing those that the next step takes up."""

from collections.abc import Sequence
from dataclasses import replace

from tailrace.model.batch import Rows
from tailrace.model.scope import MAX_VALUES, Doubt, Scope, rows_with
from tailrace.shape.shape import Shape

MAX_DOUBTS = 200
MAX_STORED_VALUES = 10 * MAX_VALUES
"""Doubts are stored in the table's state. Past either limit, they give way to one about the whole table."""


def add_doubts(
    present: Sequence[Doubt], raised: Sequence[Doubt], shape: Shape, busy: Doubt | None
) -> tuple[Doubt, ...]:
    """A step is at work on the `busy` doubt, which therefore takes no other in."""
    doubts = list(present)
    for doubt in raised:
        # The target cannot find rows by a column that it lacks, and a masked value must not be stored there.
        if not doubt.scope.columns <= shape.plain.keys():
            doubt = replace(doubt, scope=Scope())
        for piece in _in_pieces(doubt):
            doubts = _with(doubts, piece, busy)
    if len(doubts) > MAX_DOUBTS or sum(map(_value_count, doubts)) > MAX_STORED_VALUES:
        begun = [doubt for doubt in doubts if doubt == busy or doubt.mended_below is not None]
        rest = [doubt for doubt in doubts if doubt not in begun]
        return (*begun, _merged(rest, Scope()))
    return tuple(doubts)


def scope_of_keys(keys: Rows, shape: Shape) -> Scope:
    """The keys are in the target's columns. It is the whole table if the source cannot be asked for them."""
    key = shape.destination.key
    origins = {new: name for name, new in shape.plain.items()}
    if not key or not set(key) <= origins.keys() or keys.lacks(key).any() or len(keys) > MAX_STORED_VALUES:
        return Scope()
    values = keys.to_tuples(key)
    return rows_with([origins[name] for name in key], values)


def next_doubt(doubts: Sequence[Doubt], position: str, long_turn: bool) -> Doubt | None:
    """Doubts about a few values take turns with long mends, so that neither kind keeps the other waiting."""
    due = [doubt for doubt in doubts if doubt.mark <= position]
    preferred = [doubt for doubt in due if bool(doubt.scope.values) != long_turn]
    return next(iter(preferred or due), None)


def _value_count(doubt: Doubt) -> int:
    return len(doubt.scope.values.rows) if doubt.scope.values else 0


def _in_pieces(doubt: Doubt) -> list[Doubt]:
    values = doubt.scope.values
    if not values:
        return [doubt]
    pieces = (values.rows[start : start + MAX_VALUES] for start in range(0, len(values.rows), MAX_VALUES))
    return [replace(doubt, scope=replace(doubt.scope, values=replace(values, rows=rows))) for rows in pieces]


def _with(doubts: list[Doubt], new: Doubt, busy: Doubt | None) -> list[Doubt]:
    for index, other in enumerate(doubts):
        if other != busy and other.mended_below is None and (scope := _covering(other, new)):
            return [*doubts[:index], _merged([other, new], scope), *doubts[index + 1 :]]
    return [*doubts, new]


def _covering(one: Doubt, other: Doubt) -> Scope | None:
    """One scope for both, if that costs no more to mend than the two."""
    if one.scope == other.scope or one.scope.is_whole_table:
        return one.scope
    ours = one.scope.values
    theirs = other.scope.values
    if not ours or not theirs or one.scope != Scope(values=ours) or other.scope != Scope(values=theirs):
        return None
    if ours.columns != theirs.columns or len(ours.rows) + len(theirs.rows) > MAX_VALUES:
        return None
    return rows_with(ours.columns, [*ours.rows, *theirs.rows])


def _merged(doubts: Sequence[Doubt], scope: Scope) -> Doubt:
    return Doubt(
        reason=doubts[0].reason,
        scope=scope,
        mark=max(doubt.mark for doubt in doubts),
        may_remove=any(doubt.may_remove for doubt in doubts),
        asked=any(doubt.asked for doubt in doubts),
        raised_at=min(doubt.raised_at for doubt in doubts),
    )
