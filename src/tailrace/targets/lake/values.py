"""Canonical text as the few types that every reader of Parquet, Avro, Delta and Iceberg knows."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tailrace.formats.json_lines import joined
from tailrace.model.batch import Batch, Mask, Rows, as_mask
from tailrace.model.changelog import change_rows
from tailrace.model.checkpoint import Rejection
from tailrace.model.destination import Conversion, Destination
from tailrace.model.errors import BadRow
from tailrace.model.schema import TEXT, Column, Kind, Type

ARROW_TYPES = {
    TEXT: pa.string(),
    Type(Kind.BOOL): pa.bool_(),
    Type(Kind.INT, 32): pa.int32(),
    Type(Kind.INT, 64): pa.int64(),
    Type(Kind.FLOAT, 32): pa.float32(),
    Type(Kind.FLOAT, 64): pa.float64(),
    Type(Kind.BINARY): pa.binary(),
    Type(Kind.DATE): pa.date32(),
    Type(Kind.TIMESTAMP, 6): pa.timestamp("us"),
    Type(Kind.TIMESTAMPTZ, 6): pa.timestamp("us", "UTC"),
}
_FIX = "Mend the row, `cast` the column to text, or set `on_bad_row: quarantine` or `convert` in the task file."


def stored_type(type_: Type) -> Type:
    """Returns the type that a lake stores for this one. What has no exact counterpart stays text."""
    match type_.kind:
        case Kind.BOOL | Kind.BINARY | Kind.DATE:
            return Type(type_.kind)
        case Kind.INT | Kind.FLOAT if (type_.precision or 64) <= 64:
            return Type(type_.kind, 32 if (type_.precision or 64) <= 32 else 64)
        case Kind.TIMESTAMP | Kind.TIMESTAMPTZ if (type_.precision or 6) <= 6:
            return Type(type_.kind, 6)
        case Kind.DECIMAL if type_.precision:
            scale = max(type_.scale or 0, 0)
            digits = max(type_.precision - min(type_.scale or 0, 0), scale)
            return Type(Kind.DECIMAL, digits, scale) if digits <= 38 else TEXT
    return TEXT


def arrow_type(stored: Type) -> pa.DataType:
    return pa.decimal128(stored.precision, stored.scale) if stored.kind is Kind.DECIMAL else ARROW_TYPES[stored]


def parse(texts: pa.Array, stored: Type) -> pa.Array:
    """Converts canonical text. The result is NULL wherever the type cannot hold the value exactly."""
    if stored.kind is Kind.TEXT:
        return texts
    if stored.kind is Kind.BOOL:
        values = pa.array([True, False]).take(pc.index_in(texts, pa.array(["t", "f"])))
        if values.null_count == texts.null_count:
            return values
    else:
        values = _cast(texts, stored)
        if values is not None:
            return values
    from tailrace.formats import typed

    values = typed.to_arrow(Rows(len(texts), {"value": texts}), [Column("value", stored)]).table.column(0)
    return values.combine_chunks().cast(arrow_type(stored))


def _cast(texts: pa.Array, stored: Type) -> pa.Array | None:
    """Uses Arrow's own cast, which is several times quicker. Returns None unless that is certain to be exact."""
    if stored.kind is Kind.BINARY:
        return None
    if stored.kind in (Kind.INT, Kind.DECIMAL):
        # Arrow would accept letters, as in `0x10` and `1e3`.
        if np.frombuffer(joined(texts), np.uint8).max(initial=0) > ord("9"):
            return None
        # Past 38 digits, Arrow's decimals wrap round.
        if (pc.max(pc.binary_length(texts)).as_py() or 0) + (stored.scale or 0) > 38:
            return None
    try:
        values = texts.cast(arrow_type(stored))
    except pa.ArrowInvalid:
        return None
    if stored.kind is Kind.FLOAT:
        # Out of range, a number becomes infinity or zero.
        extreme = texts.filter(pc.or_(pc.is_inf(values), pc.equal(values, 0)))
        if pc.any(pc.match_substring_regex(extreme, "[1-9]")).as_py():
            return None
    return values


def spell(values: pa.Array, stored: Type) -> pa.Array:
    if stored.kind in (Kind.TEXT, Kind.INT) or values.null_count == len(values):
        return values.cast(pa.string())
    from tailrace.formats import typed

    return typed.from_arrow(pa.table({"value": values}), [Column("value", stored)]).column("value")


def as_numbers(values: Any) -> Any:
    """Dates and timestamps as days and microseconds, since Python's own types end at the years 1 and 9999."""
    if pa.types.is_temporal(values.type):
        return values.cast(pa.int32() if pa.types.is_date32(values.type) else pa.int64())
    return values


def as_comparable(values: Any) -> Any:
    """Returns the values in the form in which a file's bounds are given."""
    return values.view(pa.binary()) if values.type == pa.string() else as_numbers(values)


def identities(rows: pa.Table) -> pa.Array:
    """Returns one value per row, equal only where all the cells are."""
    columns = [column.combine_chunks() for column in rows.columns]
    if len(columns) == 1:
        return columns[0]
    pieces = []
    for column in columns:
        spelled = column if column.type == pa.binary() else as_numbers(column).cast(pa.string()).view(pa.binary())
        # Each cell follows its length, so no content can be taken for the separator.
        length = pc.binary_length(spelled).cast(pa.string()).view(pa.binary())
        pieces += [length, spelled]
    return pc.binary_join_element_wise(*pieces, b":", null_handling="replace", null_replacement=b"")


class Screen:
    """Converts a table's rows, and finds those that do not fit. Without `isolate`, the first raises `BadRow`."""

    def __init__(self, table: Destination, isolate: bool, typed: bool = True) -> None:
        self._table = table
        self._isolate = isolate
        self._types = {column.name: stored_type(column.type) if typed else TEXT for column in table.all_columns}
        self._keys = {*table.key, *table.primary_key}
        self.rejected: list[Rejection] = []

    def convert(self, rows: Rows, names: Sequence[str]) -> tuple[pa.Table, dict[str, Mask]]:
        """Returns the values as they would be stored, and by column those that do not fit, which become NULL."""
        columns = []
        unfit = {}
        for name in names:
            texts = rows.column(name)
            # A key is never altered, since it would then name another row.
            conversions = () if name in self._keys else self._table.convert
            if Conversion.STRIP_NUL in conversions:
                texts = pc.replace_substring(texts, "\0", "")
            values = parse(texts, self._types[name])
            columns.append(values)
            if values.null_count != texts.null_count and Conversion.UNFIT_TO_NULL not in conversions:
                unfit[name] = as_mask(pc.and_(texts.is_valid(), values.is_null()))
        return pa.table(columns, names=list(names)), unfit

    def admit(self, rows: Rows) -> tuple[pa.Table, Mask]:
        """Returns every row in the table's `all_columns`, and which of them fit."""
        table, unfit = self.convert(rows, list(self._types))
        fit = np.ones(len(rows), np.bool_)
        for name, mask in unfit.items():
            self.reject(rows, mask & fit, name, f"the value does not fit the type {self._types[name]}")
            fit &= ~mask
        return table, fit

    def fitting(self, rows: Rows) -> pa.Table:
        table, fit = self.admit(rows)
        return table if fit.all() else table.filter(fit)

    def changes(self, batch: Batch, cycle_id: int, first_seq: int) -> pa.Table:
        """Returns the rows of `changes` mode that fit."""
        table = self._table
        if self._isolate:
            reason = "the log left it out of an update, and the target cannot look it up"
            for name in table.names:
                gaps = batch.new.lacks([name]) & batch.has_new
                self.reject(batch.new, gaps, name, reason)
                batch = batch.take(~gaps)
        rows = change_rows(batch, table.key, table.names, cycle_id, first_seq) if len(batch) else Rows(0)
        return self.fitting(stamped(table, rows, cycle_id))

    def reject(self, rows: Rows, which: Mask, column: str | None, reason: str) -> None:
        table = self._table
        for row in np.flatnonzero(which).tolist():
            key = rows.row(row, table.key or table.primary_key)
            rejection = Rejection(str(table.name), key, column, reason, rows.row(row, table.names))
            if not self._isolate:
                raise BadRow(str(rejection), _FIX)
            self.rejected.append(rejection)

    def respell(self, rows: Rows) -> Rows:
        """Returns the rows as they would read after being stored. A value that does not fit stays as it is."""
        table, unfit = self.convert(rows, [name for name in self._table.names if name in rows.cells])
        cells = {name: spell(table[name].combine_chunks(), self._types[name]) for name in table.column_names}
        for name, mask in unfit.items():
            cells[name] = pc.if_else(mask, rows.cells[name], cells[name])
        return replace(rows, cells={**rows.cells, **cells})


def stamped(table: Destination, rows: Rows, cycle_id: int) -> Rows:
    """Adds the cycle's id, if the table has a column for it."""
    return rows.with_constants({table.cycle_column: str(cycle_id)}) if table.cycle_column else rows
