"""Reads a logged change by the layout of its own time, and puts it in its table's present one.

The catalog shows an alteration before the log gets there, so the target's table is altered ahead of its changes.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from tailrace.engine.tables.doubts import MAX_STORED_VALUES
from tailrace.engine.tables.placing import Placement, guess, place
from tailrace.engine.tables.route import Route
from tailrace.engine.tables.transitions import present_stretch, stretches_of
from tailrace.model.batch import Batch, Op, Rows
from tailrace.model.destination import Mode
from tailrace.model.errors import Stale, TableError
from tailrace.model.position import LAST_MARK
from tailrace.model.scope import Scope, rows_with
from tailrace.model.source import Need
from tailrace.model.stretch import Stretch
from tailrace.shape.masks import column_matches


class Mismatch(Stale):
    """The batch does not fit the table as we know it, which the catalog may yet explain."""


class Altered(Mismatch):
    """The log has DDL about which the source has yet to be asked."""


class Unconfirmed(Stale):
    """The log has described the table again, and alike. Only the catalog can tell whether a name was used again."""


class NewKey(Stale):
    """The changes from this mark on were logged under a key that the target has yet to be given."""

    def __init__(self, mark: str, earlier: str = "") -> None:
        """`earlier` is the mark of the table's last transaction before that, if the cycle has one."""
        super().__init__("its key changed")
        self.mark = mark
        self.earlier = earlier


@dataclass(frozen=True)
class Conformed:
    batch: Batch
    """It is in the table's present layout. It lacks only the changes that do not say which row they are about."""
    doubt: str = ""
    """Why some rows are in doubt, if any are."""
    scope: Scope = field(default_factory=Scope)
    may_be_explained: bool = False
    """A newer reading of the catalog may remove that doubt."""
    kept: tuple[str, ...] = ()
    """The batch also has these columns of `Transition.kept`."""


def without_alterations(batch: Batch, route: Route) -> Batch:
    """Takes out the marks of DDL, once the table has followed it."""
    is_alter = batch.is_op(Op.ALTER)
    transition = route.state.transition
    followed = transition.through if transition else ""
    if batch.table == route.shape.table.id and batch.marks.filter(is_alter)[-1].as_py() > followed:
        raise Altered("its definition changed")
    return batch.take(~is_alter)


def conform_own(batch: Batch, route: Route, omitted: frozenset[str]) -> Iterator[Conformed]:
    """Yields the changes to the route's own table, in pieces that each have one layout."""
    table = route.shape.table
    stretches = [each for each in stretches_of(route.state.transition, table) if each.table == batch.table]
    after = ""
    for index, stretch in enumerate(stretches):
        piece = batch.between(after, stretch.through)
        after = max(after, stretch.through)
        logged_as = batch.relation.name if batch.relation else stretch.only_as
        if len(piece) and stretch.only_as in ("", logged_as):
            yield _checked(_translated(piece, route, stretches[index:]), route.shape.need, omitted, route)
    rest = batch.between(after, LAST_MARK)
    if len(rest) and batch.table == table.id:
        if route.state.old_key:
            raise NewKey(rest.marks[0].as_py())
        yield conform(rest, route.shape.need, route, omitted)


def conform(batch: Batch, need: Need, route: Route | None, omitted: frozenset[str]) -> Conformed:
    """Takes changes that should be in the present layout. A table that is only looked up has no route."""
    table = need.table
    found = Conformed(batch)
    if _has_rows(batch) and not _is_in_present_layout(batch, need):
        withheld = route.shape.withheld if route else ()
        placement = guess(batch, present_stretch(table, withheld), table.key)
        found = Conformed(_moved(batch, placement, need), "its columns changed", may_be_explained=True)
    return _checked(found, need, omitted, route)


def _has_rows(batch: Batch) -> bool:
    return bool(batch.ops.min() < Op.TRUNCATE)


def _is_in_present_layout(batch: Batch, need: Need) -> bool:
    has_columns = set(need.columns) <= set(batch.layout)
    if need.table.has_unseen_columns:
        # The signatures cannot agree, as the log's covers more columns. The source reports alterations itself.
        _require_left_out(batch, need)
        return has_columns
    return has_columns and batch.signature == need.table.signature


def _require_left_out(batch: Batch, need: Need) -> None:
    """Only the log can show that the account was not granted a column that the task should copy."""
    for name in batch.layout:
        if name not in need.table.layout and not any(column_matches(pattern, name) for pattern in need.unseen):
            raise TableError(
                f"{need.table.name} has a column {name}, which the source's account may not read.",
                "Grant SELECT on it, or list it under `exclude`.",
            )


def _translated(batch: Batch, route: Route, stretches: list[Stretch]) -> Conformed:
    """The first stretch is the batch's own. A later one may know its layout, if the table was altered meanwhile."""
    if not _has_rows(batch):
        return Conformed(batch)
    need = route.shape.need
    candidates = [stretches[0], *(stretch for stretch in stretches[1:] if stretch.signatures)]
    known = next(filter(None, (place(batch, stretch) for stretch in candidates)), None)
    placement = known or guess(batch, stretches[0], need.table.key)
    if route.state.old_key and not _has_old_key(batch, route, placement):
        raise NewKey(batch.marks[0].as_py())
    kept = tuple(name for name in route.kept if name in placement.places.values())
    found = Conformed(_moved(batch, placement, need, kept), kept=kept)
    if not known:
        return replace(found, doubt="the log has changes in a layout that the catalog never showed")
    if unplaced := [name for name in need.columns if name not in (*placement.places.values(), *placement.added)]:
        doubt = f"the log does not say for certain what some changes made of column {unplaced[0]}"
        return replace(found, doubt=doubt, scope=_scope_of_new_rows(found.batch, need.table.key))
    if placement.is_likeness:
        doubt = "the log does not say for certain which columns some changes were made to"
        return replace(found, doubt=doubt, scope=_scope_of_new_rows(found.batch, need.table.key))
    if kept and not route.destination.key and route.destination.mode is not Mode.CHANGES:
        return replace(found, doubt="it has no key, and a column by which its rows were known is gone")
    return found


def _has_old_key(batch: Batch, route: Route, placement: Placement) -> bool:
    """Says whether the batch can still be written under the key that the target has."""
    old_key = route.state.old_key
    assert old_key
    if batch.marks[0].as_py() > old_key.through:
        return False
    if batch.relation and batch.relation.key:
        return {placement.places.get(name) for name in batch.relation.key} == set(old_key.places)
    # The log has whole rows. Wherever the old key is unique, a key that has all of its columns is unique too.
    new_key = set(route.shape.table.key)
    is_wider = not new_key or (bool(old_key.places) and set(old_key.places) <= new_key)
    has_new_key = new_key <= set(placement.places.values())
    return set(old_key.places) <= set(placement.places.values()) and not (is_wider and has_new_key)


def _moved(batch: Batch, placement: Placement, need: Need, kept: tuple[str, ...] = ()) -> Batch:
    layout = (*need.table.layout, *kept)
    names = {logged: name for logged, name in placement.places.items() if name in layout}
    added = {name: value for name, value in placement.added.items() if name in layout}

    def moved(rows: Rows) -> Rows:
        return rows.rename(names).with_constants(added)

    return replace(batch, new=moved(batch.new), old=moved(batch.old), layout=layout, signature=need.table.signature)


def _scope_of_new_rows(batch: Batch, key: tuple[str, ...]) -> Scope:
    keys = batch.new.select(key).take(batch.has_new)
    if not key or keys.lacks(key).any() or len(keys) > MAX_STORED_VALUES:
        return Scope()
    return rows_with(key, keys.to_tuples(key))


def _with_keys_taken_as_unchanged(batch: Batch, key: tuple[str, ...]) -> Batch:
    """An update that was logged under another key most likely left this one alone. The table is mended in any case."""
    is_other = ~batch.is_op(Op.UPDATE)
    cells = {name: batch.new.column(name) for name in key}
    missing = {name: batch.new.lacks([name]) | is_other for name in key}
    return replace(batch, old=batch.old.filled_from(Rows(len(batch)).with_cells(cells, missing), key))


def _checked(found: Conformed, need: Need, omitted: frozenset[str], route: Route | None) -> Conformed:
    """Adds the doubts that any batch can raise, whatever its layout."""
    batch = found.batch
    table = need.table
    if batch.table == table.id and not batch.parts <= table.parts:
        found = replace(found, doubt="a partition came and went", scope=Scope(), may_be_explained=True)
    if not _has_rows(batch):
        return found
    if omitted.intersection(need.columns):
        doubt = "some of its changes were captured without columns that it now needs"
        found = replace(found, doubt=doubt, scope=Scope())
    if not batch.has_old.any():
        return found
    key = route.state.old_key.places if route and route.state.old_key else table.key
    unidentified = batch.old.lacks(need.columns if need.whole_before else key) & batch.has_old
    if unidentified.any():
        doubt = "the log has changes without the old values that identify their rows"
        found = replace(found, doubt=doubt, scope=Scope())
        if route and key and route.destination.mode is not Mode.MIRROR and not route.shape.rekeyed:
            # A mend cannot bring back a version, so the key has to be enough.
            batch = _with_keys_taken_as_unchanged(batch, key)
            unidentified &= batch.old.lacks(key)
        batch = batch.take(~unidentified)
    if table.whole_before:
        batch = replace(batch, new=batch.new.filled_from(batch.old, (*need.columns, *found.kept)))
    return replace(found, batch=batch)
