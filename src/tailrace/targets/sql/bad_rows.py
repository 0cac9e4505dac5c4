"""Finds the rows that a table cannot hold, after the conversions that the user chose."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tailrace.model.batch import Indices, Mask, Rows, as_mask
from tailrace.model.checkpoint import Rejection
from tailrace.model.destination import Conversion, Mode
from tailrace.model.errors import BadRow
from tailrace.model.schema import TableName
from tailrace.model.target import Written
from tailrace.targets.sql.dialect import Session
from tailrace.targets.sql.pending import Pending, Steps, finish, known
from tailrace.targets.sql.table import SqlTable

Faults = Mapping[int, tuple[str | None, str]]
"""Each bad row has the column at fault, if that is known, and the reason."""

BAD_ROW_FIX = "Mend the row or the target's column, or set `on_bad_row: quarantine` or `convert` in the task file."


def mask_of(rows: Iterable[int], length: int) -> Mask:
    mask = np.zeros(length, np.bool_)
    mask[list(rows)] = True
    return mask


def bisect(session: Session, which: Indices, attempt: Callable[[Indices], object]) -> dict[int, BadRow]:
    """Runs `attempt` on the rows in order, halving any set on which it fails. Returns the error of each bad row."""
    # The error of a statement that was queued earlier is not about these rows.
    session.flush()
    try:
        with session.savepoint():
            attempt(which)
    except BadRow as error:
        if len(which) == 1:
            return {int(which[0]): error}
        half = len(which) // 2
        return bisect(session, which[:half], attempt) | bisect(session, which[half:], attempt)
    return {}


class RowChecker:
    """Keeps bad rows out of a write. With `isolate` they are noted in `written`, and without it they raise `BadRow`."""

    def __init__(self, session: Session, table: SqlTable, isolate: bool) -> None:
        self._session = session
        self._table = table
        self.isolate = isolate
        self.written = Written()
        destination = table.destination
        self._types = {column.name: column.type for column in destination.columns}
        self._identity = destination.key or destination.primary_key
        self._keys = {*destination.key, *destination.primary_key}
        self._required = () if destination.mode is Mode.CHANGES else destination.key

    def convert(self, rows: Rows, names: Sequence[str]) -> tuple[Rows, dict[str, dict[int, str]]]:
        """Applies the user's conversions. Also returns, by column and row, why a cell still does not fit."""
        unfit = {}
        for name in self._table.writable([name for name in names if name in rows.cells]):
            # Converting a key could make two rows one.
            conversions = () if name in self._keys else self._table.destination.convert
            values = rows.cells[name]
            if Conversion.STRIP_NUL in conversions:
                values = pc.replace_substring(values, "\0", "")
            nullify = Conversion.UNFIT_TO_NULL in conversions
            thorough = self.isolate or nullify
            reasons = self._session.unfit(values, self._types[name], self._table.column(name), thorough)
            if reasons and nullify:
                values = _null_where(mask_of(reasons, len(rows)), values)
            elif reasons:
                unfit[name] = reasons
            if conversions:
                rows = Rows(len(rows), {**rows.cells, name: values}, rows.missing)
        return rows, unfit

    def admit(self, rows: Rows, judged: Mask | None = None) -> tuple[Rows, Mask]:
        """Returns the rows as they will be stored, and which were rejected. `judged` limits the rows that can be."""
        converted, unfit = self.convert(rows, self._table.names)
        columns = {name: converted.column(name) for name in self._table.writable(self._table.names)}
        whole = self._session.unfit_rows([(values, self._table.column(name)) for name, values in columns.items()])
        faults: dict[int, tuple[str | None, str]] = {row: (None, reason) for row, reason in whole.items()}
        for name, values in columns.items():
            if values.null_count and (name in self._required or not self._table.column(name).nullable):
                nulls = np.flatnonzero(as_mask(values.is_null()) & ~converted.lacks([name]))
                faults |= dict.fromkeys(nulls.tolist(), (name, "the target does not allow NULL here"))
            for row, reason in unfit.get(name, {}).items():
                faults[row] = (name, reason)
        if judged is not None:
            faults = {row: fault for row, fault in faults.items() if judged[row]}
        return converted, self.reject(rows, faults)

    def respell(self, rows: Rows, names: Sequence[str], read_back: Callable[[Rows], Rows]) -> Rows:
        """Does what `View.respell` asks. `read_back` is given only cells that fit, and the others stay as they are."""
        rows, unfit = self.convert(rows, names)
        masks = {name: mask_of(reasons, len(rows)) for name, reasons in unfit.items()}
        fitting = rows.with_cells({name: _null_where(mask, rows.cells[name]) for name, mask in masks.items()})
        cells = dict(read_back(fitting).cells)
        for name, mask in masks.items():
            cells[name] = pc.if_else(mask, rows.cells[name], cells[name])
        return Rows(len(rows), {**rows.cells, **cells}, rows.missing)

    def findable(self, rows: Rows) -> tuple[Rows, Mask]:
        """Returns old rows as they were stored, and which of them can have been stored at all."""
        converted, unfit = self.convert(rows, self._table.key or self._table.names)
        unfit_rows = chain.from_iterable(unfit.values())
        return converted, ~mask_of(unfit_rows, len(rows))

    def reject(self, rows: Rows, faults: Faults) -> Mask:
        for row, (column, reason) in sorted(faults.items()):
            key = rows.row(row, self._identity)
            image = rows.row(row, self._table.names)
            rejection = Rejection(str(self._table.destination.name), key, column, reason, image)
            if not self.isolate:
                raise BadRow(str(rejection), BAD_ROW_FIX)
            self.written.rejected.append(rejection)
        return mask_of(faults, len(rows))

    def attempt(self, rows: Rows, action: Callable[[Rows], Steps[Pending[int]]]) -> Steps[tuple[Pending[int], Mask]]:
        """Runs `action` on the rows. Returns the sum of its counts, and the rows that had to be left out."""
        if not len(rows):
            return known(0), np.zeros(0, np.bool_)
        if not (self.isolate and self._table.dialect.savepoints):
            try:
                return (yield from action(rows)), np.zeros(len(rows), np.bool_)
            except BadRow as error:
                raise named(self._table.destination.name, error) from error
        counts: list[int] = []

        def run_on(which: Indices) -> None:
            counts.append(finish(action(rows.take(which))).result())

        errors = bisect(self._session, np.arange(len(rows)), run_on)
        faults = {row: (None, error.message) for row, error in errors.items()}
        return known(sum(counts)), self.reject(rows, faults)

    def append(self, rows: Rows) -> int:
        """Adds the rows that the table can hold by the engine's bulk path, and returns their number."""
        table = self._table
        rows, rejected = self.admit(rows)
        appending = at_once(lambda some: known(table.append(self._session, some, table.names)))
        count, _ = finish(self.attempt(rows.take(~rejected), appending))
        return count.result()


def at_once(action: Callable[[Rows], Pending[int]]) -> Callable[[Rows], Steps[Pending[int]]]:
    """Suits an action that waits for nothing to `RowChecker.attempt`."""

    def steps(rows: Rows) -> Steps[Pending[int]]:
        yield from ()
        return action(rows)

    return steps


def named(table: TableName, error: BadRow) -> BadRow:
    """Gives the server's own error the table's name and a fix."""
    return error if error.fix else BadRow(f"{table}: {error.message}", BAD_ROW_FIX)


def _null_where(mask: Mask, values: pa.Array) -> pa.Array:
    return pc.if_else(mask, pa.scalar(None, pa.string()), values)
