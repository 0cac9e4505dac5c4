"""Applies a batch to a table, in each mode."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tailrace.model import changelog
from tailrace.model.batch import Batch, Indices, Mask, Op, Rows
from tailrace.model.changelog import change_rows, timestamps
from tailrace.model.destination import DELETED, VALID_FROM, VALID_TO, Mode
from tailrace.model.errors import BadRow
from tailrace.model.fold import complete, fold
from tailrace.model.key_events import KeyEvents, codes
from tailrace.model.target import Care, Written
from tailrace.targets.sql.bad_rows import RowChecker, at_once
from tailrace.targets.sql.dialect import Session, require_written
from tailrace.targets.sql.keyless import end_by_value
from tailrace.targets.sql.pending import Pending, Steps, known
from tailrace.targets.sql.table import SqlTable

_SORTED_FROM = 1000
"""Fewer rows than this are not worth sorting."""

_DUPLICATE = "duplicate key: the target already has such a row"
_WHOLE_ROWS_FIX = "Make the source log whole rows (`tailrace check TASK` prints the statement), then reload the table."


class _Update(NamedTuple):
    """An update that has been sent, and may yet turn out to have missed some of its rows."""

    rows: Rows
    names: Sequence[str]
    found: Pending[int]


class Merge:
    """Writes one batch to one table, and counts what became of its rows.

    It sends all that it can before it reads a result, and yields first. See `Steps`.
    """

    def __init__(self, session: Session, table: SqlTable, care: Care, cycle_id: int) -> None:
        self._session = session
        self._table = table
        self._care = care
        self._cycle_id = cycle_id
        self._key = table.key
        self._names = table.names
        self._mode = table.destination.mode
        self._checker = RowChecker(session, table, care.isolate)
        self._written = self._checker.written
        self._overwrite = care.isolate and care.overwrite
        self._counts: list[Pending[None]] = []
        """Reading one of these adds a statement's count to `_written`."""

    def write(self, batch: Batch) -> Steps[Written]:
        yield from self._prepare(batch)
        if batch.has_old.any():
            batch = replace(batch, new=batch.new.filled_from(batch.old, self._key or self._names))
        if self._mode is Mode.CHANGES:
            yield from self._write_change_log(batch)
        else:
            yield from self._write_between_truncates(batch)
        yield
        # Each count refers back to this object, so keeping it would leave its statement's values to the collector.
        while self._counts:
            self._counts.pop(0).result()
        return self._written

    def _prepare(self, batch: Batch) -> Steps[None]:
        searches = len(batch)
        if self._mode is Mode.MIRROR and not self._care.isolate:
            # Here an insert looks for no row.
            searches = int(batch.has_old.sum())
        indexed = bool(self._key and self._table.stored.indexes)
        self._session.expect(self._table.stored)
        yield
        self._session.prepare(self._table.stored, searches, indexed)

    def _write_between_truncates(self, batch: Batch) -> Steps[None]:
        truncates = np.flatnonzero(batch.is_op(Op.TRUNCATE)).tolist()
        if not truncates:
            yield from self._write_part(batch)
            return
        if self._mode is Mode.MIRROR:
            # A mirror keeps nothing of what came before the last truncate.
            truncates = truncates[-1:]
        else:
            yield from self._write_part(batch.take(np.arange(truncates[0])))
        for truncate, end in pairwise([*truncates, len(batch)]):
            self._table.end_all(self._session, int(batch.times[truncate]))
            yield from self._write_part(batch.take(np.arange(truncate + 1, end)))

    def _write_part(self, batch: Batch) -> Steps[None]:
        if not len(batch):
            return
        if self._mode is Mode.MIRROR:
            yield from self._write_mirror(batch)
        else:
            yield from self._write_keeping_past(batch)

    # A mirror holds only the present rows, so it takes each key's net change.

    def _write_mirror(self, batch: Batch) -> Steps[None]:
        net = self._without_bad_rows(self._net_changes(batch))
        deletes = self._in_key_order(net.old.select(self._key or self._names), net.is_op(Op.DELETE))
        yield from self._end(deletes, is_expected=True)
        updates = self._in_key_order(net.new, net.is_op(Op.UPDATE))
        update = yield from self._update(updates, self._names, is_expected=True)
        is_insert = net.ops <= Op.INSERT  # A loaded row counts as an insert.
        if is_insert.any():
            yield from self._insert_into_mirror(net.new.take(is_insert))
        missed = yield from self._insert_missed(update)
        self._written.unmatched += missed

    def _insert_into_mirror(self, inserts: Rows) -> Steps[None]:
        incomplete = inserts.lacks(self._names)
        self._written.unmatched += int(incomplete.sum())
        self._written.incomplete += int(incomplete.sum())
        inserts = inserts.take(~incomplete)
        if self._overwrite and self._key and len(inserts):
            inserts = inserts.take(_last_of_each(codes(inserts.encode(self._key))))
            self._table.delete(self._session, inserts)
        yield from self._insert(inserts, self._names)

    def _net_changes(self, batch: Batch) -> Batch:
        row_was_absent = False

        def fetch(keys: Rows, names: Sequence[str]) -> Rows:
            nonlocal row_was_absent
            found = self._fetch(keys, names).result()
            row_was_absent = bool(found.lacks(names).any())
            return found

        net = fold(batch, self._key, self._names, fetch)
        if not row_was_absent:
            return net
        # A row moved here from a key that we do not have. It must not inherit the cells of the row it replaces.
        completed = complete(batch, self._key, self._names, fetch)
        return self._without_incomplete(fold(completed, self._key, self._names))

    def _in_key_order(self, rows: Rows, which: Mask) -> Rows:
        """Takes some of the rows, sorted so that the target visits each page of its index once."""
        chosen = np.flatnonzero(which)
        if not len(chosen):
            return Rows(0)
        if len(chosen) >= _SORTED_FROM and self._key:
            values = rows.column(self._key[0]).take(chosen)
            # Putting shorter texts first also puts whole numbers in order.
            sort_keys = pa.table({"length": pc.binary_length(values), "text": values})
            order = pc.sort_indices(sort_keys, [("length", "ascending"), ("text", "ascending")])
            chosen = chosen[order.to_numpy()]
        return rows.take(chosen)

    # Soft delete and history modes keep what a change takes away, so they follow each key through the batch.

    def _write_keeping_past(self, batch: Batch) -> Steps[None]:
        batch = yield from self._completed(batch)
        batch = self._without_bad_rows(self._without_incomplete(batch))
        if not len(batch):
            return
        if not self._key:
            yield from self._write_keyless_keeping_past(batch)
            return

        events = KeyEvents.of(batch, self._key)
        keys = events.only(events.first).images(batch, self._key)
        stored = yield from self._present(keys)
        # For each event, this says whether its key has a live row just before it.
        live = events.follows_new()
        live[events.first] = stored
        duplicates = events.row[live & ~events.is_old]
        if len(duplicates) and not self._overwrite:
            faults = dict.fromkeys(duplicates.tolist(), (", ".join(self._key), _DUPLICATE))
            rejected = self._checker.reject(batch.new, faults)
            yield from self._write_keeping_past(_without_new(batch, rejected))
            return

        self._written.unmatched += int((events.is_old & ~live).sum())
        stored_keys = keys.take(stored)
        first_of_stored = events.first & live
        if self._mode is Mode.HISTORY:
            yield from self._write_history(batch, events, stored_keys, first_of_stored)
        else:
            yield from self._write_soft_deletes(batch, events, stored_keys, first_of_stored)

    def _write_history(self, batch: Batch, events: KeyEvents, stored_keys: Rows, first_of_stored: Mask) -> Steps[None]:
        """A stored version ends at its key's first event, and each new version at its key's next one."""
        times = batch.times[events.row]
        yield from self._end(stored_keys.with_cells({VALID_TO: timestamps(times[first_of_stored])}))
        is_new = ~events.is_old
        next_event = pa.array(np.flatnonzero(is_new) + 1, mask=events.last[is_new])
        period = {VALID_FROM: timestamps(times[is_new]), VALID_TO: timestamps(times).take(next_event)}
        versions = batch.new.take(events.row[is_new]).with_cells(period)
        yield from self._insert(versions, [*self._names, *period])

    def _write_soft_deletes(
        self, batch: Batch, events: KeyEvents, stored_keys: Rows, first_of_stored: Mask
    ) -> Steps[None]:
        """Each key keeps its last new row, marked as deleted if a later event gave the key up."""
        new_events = np.flatnonzero(~events.is_old)
        final = new_events[_last_of_each(events.code[new_events])]
        has_new_row = np.isin(events.code[first_of_stored], events.code[final])
        yield from self._end(stored_keys.take(~has_new_row))
        stays_live = events.last[final]
        deleted = pa.array(["t", "f"], pa.string()).take(stays_live.view(np.int8))
        rows = batch.new.take(events.row[final]).with_cells({DELETED: deleted})
        update = yield from self._update(rows, [*self._names, DELETED])
        yield from self._insert_missed(update)

    def _write_keyless_keeping_past(self, batch: Batch) -> Steps[None]:
        """Identical rows are interchangeable, so every new row can go in before any old one is ended."""
        changes_something = ~batch.is_op(Op.UPDATE) | batch.new.differs(batch.old, self._names)
        batch = batch.take(changes_something)
        times = timestamps(batch.times)
        if self._mode is Mode.HISTORY:
            new = batch.new.with_cells({VALID_FROM: times}).take(batch.has_new)
            yield from self._insert(new, [*self._names, VALID_FROM])
        else:
            new = batch.new.take(batch.has_new).with_constants({DELETED: "f"})
            yield from self._insert(new, [*self._names, DELETED])
        old = batch.old.with_cells({VALID_TO: times}).take(batch.has_old)
        yield from self._end(old, is_expected=True)

    # Changes mode appends one row for each change.

    def _write_change_log(self, batch: Batch) -> Steps[None]:
        # Rows from before a truncate are still in the log, but no update after it can refer to them.
        batch = yield from self._completed(batch)
        if self._care.isolate:
            reason = "the log left it out of an update, and the target has no earlier row to take it from"
            faults = {}
            for name in self._names:
                for row in np.flatnonzero(batch.new.lacks([name]) & batch.has_new):
                    faults[int(row)] = (name, reason)
            batch = batch.take(~self._checker.reject(batch.new, faults))
        if not len(batch):
            return
        rows = change_rows(batch, self._key, self._names, self._cycle_id, self._care.first_seq)
        rows, rejected = self._checker.admit(rows)
        log_names = [column.name for column in changelog.COLUMNS]
        yield from self._insert(rows.take(~rejected), [*self._names, *log_names])

    # All modes share the steps below.

    def _without_bad_rows(self, batch: Batch) -> Batch:
        if not batch.has_new.any():
            return batch
        new, rejected = self._checker.admit(batch.new, batch.has_new)
        return _without_new(replace(batch, new=new), rejected)

    def _without_incomplete(self, batch: Batch) -> Batch:
        """A row that cannot be completed is not on the target, so it becomes a delete that will find nothing."""
        incomplete = batch.new.lacks(self._names) & batch.has_new
        self._written.unmatched += int((incomplete & ~batch.has_old).sum())
        self._written.incomplete += int(incomplete.sum())
        return _without_new(batch, incomplete)

    def _completed(self, batch: Batch) -> Steps[Batch]:
        """A first pass finds which stored cells are needed, if any, and a second fills them in."""
        asked = []

        def ask(keys: Rows, names: Sequence[str]) -> Rows:
            asked.append(self._fetch(keys, names))
            return Rows(len(keys))

        completed = complete(batch, self._key, self._names, ask)
        if not asked:
            return completed
        yield
        (stored,) = asked
        return complete(batch, self._key, self._names, lambda keys, names: stored.result())

    def _fetch(self, keys: Rows, names: Sequence[str]) -> Pending[Rows]:
        keys, findable = self._checker.findable(keys)
        if not findable.any():
            return known(Rows(len(keys)))

        def for_every_key(found: Rows) -> Rows:
            # A key that cannot be stored points past the found rows, at one whose cells are all missing.
            places = np.where(findable, np.cumsum(findable) - 1, len(found))
            return Rows.concat([found, Rows(1)]).take(places)

        return self._table.fetch(self._session, keys.take(findable), names).then(for_every_key)

    def _present(self, keys: Rows) -> Steps[Mask]:
        """Says which of the keys have a live row on the target."""
        keys, findable = self._checker.findable(keys)
        present = np.zeros(len(keys), np.bool_)
        if findable.any():
            found = self._table.present(self._session, keys.take(findable))
            yield
            present[findable] = found.result()
        return present

    def _count_written(self, found: Pending[int]) -> None:
        def add(count: int) -> None:
            self._written.rows += count

        self._counts.append(found.then(add))

    def _count_unmatched(self, found: Pending[int], expected: int) -> None:
        def add(count: int) -> None:
            self._written.unmatched += expected - count

        self._counts.append(found.then(add))

    def _end(self, rows: Rows, is_expected: bool = False) -> Steps[None]:
        """Ends one live row for each of these. If they are expected to find one, the others count as unmatched."""
        if not len(rows):
            return
        table = self._table
        if not self._key and rows.lacks(self._names).any():
            message = f"{table.destination.name} has no key, and the log left out part of an old row."
            raise BadRow(message, _WHOLE_ROWS_FIX)
        by_key = at_once(partial(table.end_by_key, self._session))
        end = by_key if self._key else partial(end_by_value, table, self._session)
        rows, findable = self._checker.findable(rows)
        found, failed = yield from self._checker.attempt(rows.take(findable), end)
        self._count_written(found)
        if is_expected:
            self._count_unmatched(found, len(rows) - int(failed.sum()))

    def _update(self, rows: Rows, names: Sequence[str], is_expected: bool = False) -> Steps[_Update | None]:
        """Updates one row for each key. Returns what `_insert_missed` has yet to look into."""
        if not len(rows):
            return None
        if self._replaces_rows(names):
            deleted = yield from self._delete_and_insert(rows, names)
            if is_expected:
                self._count_unmatched(deleted.then(partial(min, len(rows))), len(rows))
            return None
        update = at_once(lambda some: self._table.update(self._session, some, names))
        found, failed = yield from self._checker.attempt(rows, update)
        self._count_written(found)
        if failed.any():
            # A row whose update was rejected must not stay with its old values.
            yield from self._end(rows.take(failed))
        return _Update(rows.take(~failed), names, found)

    def _insert_missed(self, update: _Update | None) -> Steps[int]:
        """Returns how many of the update's rows found none on the target. Of those, the whole ones are inserted."""
        if update is None:
            return 0
        yield
        absent = update.rows
        found = update.found.result()
        if not len(absent) or (found == len(absent) and self._table.key_is_unique):
            return 0
        may_skip_rows = self._session.may_skip_rows(self._table.stored)
        if found or may_skip_rows:
            present = self._table.present(self._session, absent, live=False)
            yield
            if may_skip_rows:
                require_written(self._table.stored, found, int(present.result().sum()))
            absent = absent.take(~present.result())
        incomplete = absent.lacks(update.names)
        self._written.incomplete += int(incomplete.sum())
        yield from self._insert(absent.take(~incomplete), update.names)
        return len(absent)

    def _replaces_rows(self, names: Sequence[str]) -> bool:
        """Says whether an update has to be, or had better be, a delete and an insert."""
        table = self._table
        if any(table.column(name).fixed for name in names if name not in self._key):
            return True
        if table.has_other_unique:
            # Updating in place could trip a unique index on the way to a state that satisfies it.
            return True
        # The values of the user's own columns would have to travel here and back.
        return self._care.replace and self._mode is Mode.MIRROR and not table.user_columns

    def _delete_and_insert(self, rows: Rows, names: Sequence[str]) -> Steps[Pending[int]]:
        """Returns how many rows it deleted."""
        user_columns = self._table.user_columns
        wanted = [name for name in (*names, *user_columns) if rows.lacks([name]).any()]
        if wanted:
            stored = self._table.fetch(self._session, rows, wanted)
            yield
            rows = rows.filled_from(stored.result(), wanted)
        found = self._table.delete(self._session, rows)
        whole = ~rows.lacks(names)
        has_user_values = ~rows.lacks(user_columns)
        self._written.incomplete += int((~whole).sum())
        yield from self._insert(rows.take(whole & has_user_values), [*names, *user_columns])
        yield from self._insert(rows.take(whole & ~has_user_values), names)
        return found

    def _insert(self, rows: Rows, names: Sequence[str]) -> Steps[None]:
        if self._care.isolate and self._mode in (Mode.MIRROR, Mode.SOFT_DELETE):
            rows = self._without_duplicates(rows, names)
        insert = at_once(lambda some: self._table.insert(self._session, some, names))
        inserted, _ = yield from self._checker.attempt(rows, insert)
        self._count_written(inserted)

    def _without_duplicates(self, rows: Rows, names: Sequence[str]) -> Rows:
        for columns, per_task in self._unique_columns(names).items():
            if columns and len(rows):
                duplicates = self._table.collisions(self._session, rows, columns, per_task)
                faults = dict.fromkeys(duplicates.tolist(), (", ".join(columns), _DUPLICATE))
                rows = rows.take(~self._checker.reject(rows, faults))
        return rows

    def _unique_columns(self, names: Sequence[str]) -> dict[tuple[str, ...], bool]:
        """Lists the sets of these columns that must be unique, and whether that is only among the task's own rows."""
        table = self._table
        ours = {table.dialect.normalise_name(name): name for name in names}
        origin = table.dialect.normalise_name(table.destination.origin_column or "")
        unique = {tuple(self._key): True}
        for index in table.stored.indexes:
            indexed = [name for name in index.columns if name != origin]
            if index.unique and all(name in ours for name in indexed):
                columns = tuple(ours[name] for name in indexed)
                unique[columns] = origin in index.columns
        return unique


def _without_new(batch: Batch, which: Mask) -> Batch:
    """Drops the new rows of these changes, so that an update becomes a delete and an insert goes."""
    if not which.any():
        return batch
    ops = np.where(which, Op.DELETE, batch.ops).astype(np.uint8)
    return replace(batch, ops=ops).take(~which | batch.has_old)


def _last_of_each(numbers: Indices) -> Indices:
    """Returns the place at which each number occurs last, in order of place."""
    _, places_from_end = np.unique(numbers[::-1], return_index=True)
    return np.sort(len(numbers) - 1 - places_from_end)
