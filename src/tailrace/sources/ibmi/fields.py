"""A file's columns as they lie in its records. The journal and a load go through the same decoders."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from tailrace.drivers import spelling
from tailrace.drivers.dbapi import quote
from tailrace.formats.mainframe import decfloat, ebcdic, ibm_dates, numbers
from tailrace.formats.mainframe.blocks import Block, Decoded, block_of, nulled, shown
from tailrace.model.batch import Indices, Mask
from tailrace.model.schema import BOOL, TEXT, Kind, Type

log = logging.getLogger(__name__)

INTEGERS = ("SMALLINT", "INTEGER", "BIGINT")
FIXED_STRINGS = ("CHAR", "GRAPHIC", "BINARY")
VARYING_STRINGS = ("VARCHAR", "VARG", "VARBIN")
_CLOCKS = ("DATE", "TIME", "TIMESTMP")
_NUMBERS = (*INTEGERS, "DECIMAL", "NUMERIC", "FLOAT", "DECFLOAT")
_READABLE = (*_NUMBERS, *FIXED_STRINGS, *VARYING_STRINGS, *_CLOCKS, "BOOLEAN")
_ROW_BYTES = 32_000
"""A row of a result holds 32,766 bytes besides its large objects. This leaves room for its record number."""
_LOB_BYTES = 48
"""A large object takes at most so much of that, with its alignment."""
_NULL = ord("1")


@dataclass(frozen=True)
class Field:
    name: str
    data_type: str
    ordinal: int
    """From 0: its place among the null indicators."""
    offset: int
    size: int
    digits: int = 0
    scale: int = 0
    ccsid: int = ebcdic.BINARY
    format: str = "ISO"
    nullable: bool = False
    encoded: bool = False
    """A field procedure changes what is stored."""
    masked: bool = False
    """A column mask may change what SELECT shows."""
    recoded: bool = False
    """The task reads it in another CCSID than the system does."""
    policy: numbers.Policy = "fail"

    @property
    def readable(self) -> bool:
        return self.data_type in _READABLE and not self.encoded

    @property
    def type(self) -> Type:
        match self.data_type:
            case "DECIMAL" | "NUMERIC":
                return Type(Kind.DECIMAL, self.digits, self.scale)
            case integer if integer in INTEGERS and self.scale:
                return Type(Kind.DECIMAL, numbers.binary_digits(self.size, True), self.scale)
            case integer if integer in INTEGERS:
                return Type(Kind.INT, 8 * self.size)
            case "FLOAT":
                return Type(Kind.FLOAT, 8 * self.size)
            case "DECFLOAT":
                return Type(Kind.DECIMAL)
            case "DATE":
                return Type(Kind.DATE)
            case "TIME":
                return Type(Kind.TIME, 0)
            case "TIMESTMP":
                return Type(Kind.TIMESTAMP, max(self.size - 20, 0))
            case "BOOLEAN":
                return BOOL
        return Type(Kind.BINARY) if self.ccsid == ebcdic.BINARY else TEXT

    def selected(self, column: str) -> str:
        """SQL for the stored bytes, so that neither the system nor the driver converts or rejects anything."""
        if self.data_type in (*FIXED_STRINGS, *VARYING_STRINGS):
            return f"VARBINARY({column})"
        if self.data_type in _CLOCKS:
            return f"CHAR({column})" if self.data_type == "TIMESTMP" else f"CHAR({column}, JIS)"
        if self.data_type == "BOOLEAN":
            return f"CASE WHEN {column} THEN 'F1' WHEN NOT {column} THEN 'F0' END"
        return f"HEX({column})"

    def decode(self, block: Block, lengths: Indices | None) -> Decoded:
        match self.data_type:
            case "DECIMAL":
                return numbers.packed(block, self.digits, self.scale)
            case "NUMERIC":
                return numbers.zoned(block, self.scale)
            case integer if integer in INTEGERS:
                return numbers.binary(block, self.scale)
            case "FLOAT":
                return numbers.floating(block)
            case "DECFLOAT":
                values = spelling.spell([decfloat.decode(row.tobytes()) for row in block], self.type)
                return Decoded(values, np.zeros(len(block), np.bool_))
            case "DATE":
                return ibm_dates.dates(block, self.format)
            case "TIME":
                return ibm_dates.times(block, self.format)
            case "TIMESTMP":
                return ibm_dates.timestamps(block)
            case "BOOLEAN":
                return Decoded(pa.array(["f", "t"]).take(block[:, 0] & 1), block[:, 0] >> 1 != 0x78)
        if self.data_type in VARYING_STRINGS:
            return ebcdic.decode_text(block, self.ccsid, lengths)
        wide_blank = self.data_type == "GRAPHIC" and self.ccsid not in ebcdic.UTF_16
        return ebcdic.decode_text(block, self.ccsid, None, "\u3000" if wide_blank else " ")


def select_list(fields: Sequence[Field]) -> list[str] | None:
    """Returns what a load selects from the file `T`, or None if no row of a result could hold it.

    Numbers take twice their room in hex, so the widest strings may have to go as large objects.
    """
    strings = [field for field in fields if field.data_type in (*FIXED_STRINGS, *VARYING_STRINGS)]
    # Each value also has a length and a null flag.
    width = sum(3 + field.size * (2 if field.data_type in _NUMBERS else 1) for field in fields)
    selected = {field.name: field.selected(f"T.{quote(field.name)}") for field in fields}
    for field in sorted(strings, key=lambda field: -field.size):
        if width > _ROW_BYTES and field.size > _LOB_BYTES:
            selected[field.name] = f"CAST({selected[field.name]} AS BLOB({field.size}))"
            width -= field.size - _LOB_BYTES
    return list(selected.values()) if width <= _ROW_BYTES else None


class Decoder:
    """Applies `bad_numbers`, and notes the rows that are still bad."""

    def __init__(self, table: str, replaced: Counter[str], numbered: Sequence[int]) -> None:
        """`numbered` has the rows' record numbers; `replaced` counts by column."""
        self._table = table
        self._replaced = replaced
        self._numbered = numbered
        self.bad: Mask = np.zeros(len(numbered), np.bool_)
        self.reason = ""
        self._bad_in: dict[str | None, Mask] = {}

    def bad_in(self, columns: Sequence[str]) -> Mask:
        """Flags the rows in which any of these columns cannot be trusted."""
        found = np.zeros(len(self.bad), np.bool_)
        for column in (None, *columns):
            found |= self._bad_in.get(column, False)
        return found

    def refuse(self, rows: Mask, reason: str, column: str | None = None) -> None:
        """Without a column, the whole record is bad."""
        if rows.any():
            self._bad_in[column] = rows | self._bad_in.get(column, False)
            self.reason = self.reason or f"{self._table}, record {self._numbered[int(np.argmax(rows))]:,}, {reason}"
            self.bad |= rows

    def images(self, fields: Sequence[Field], data: Sequence[bytes], nulls: Sequence[str]) -> dict[str, pa.Array]:
        """From journal entries. An empty image gives NULLs."""
        records = block_of(data, max((field.offset + field.size for field in fields), default=1))
        flags = block_of([text.encode() for text in nulls], max((field.ordinal + 1 for field in fields), default=1))
        absent = np.fromiter((not image for image in data), np.bool_, len(data))
        cells = {}
        for field in fields:
            block = records[:, field.offset : field.offset + field.size]
            lengths = None
            null = absent | (flags[:, field.ordinal] == _NULL)
            if field.data_type in VARYING_STRINGS:
                lengths = (block[:, 0].astype(np.int64) << 8 | block[:, 1]) * (2 if field.data_type == "VARG" else 1)
                too_long = (lengths > field.size - 2) & ~null
                self.refuse(too_long, f"column {field.name}: its length is more than its room", field.name)
                lengths = np.where(null, 0, np.minimum(lengths, field.size - 2))
                block = block[:, 2 : 2 + max(int(lengths.max(initial=0)), 2)]
            cells[field.name] = self._column(field, block, lengths, null)
        return cells

    def selected(self, field: Field, values: Sequence[Any]) -> pa.Array:
        """From what `Field.selected` gave."""
        null = np.fromiter((value is None for value in values), np.bool_, len(values))
        if field.data_type in _CLOCKS:
            data = [(value or "").encode("cp037") for value in values]
            field = replace(field, format="ISO", size=10 if field.data_type == "DATE" else field.size)
        elif field.data_type in (*FIXED_STRINGS, *VARYING_STRINGS):
            data = [value or b"" for value in values]
        else:
            data = [bytes.fromhex(value or "") for value in values]
        lengths = np.fromiter(map(len, data), np.int64, len(data))
        if field.data_type in VARYING_STRINGS:
            return self._column(field, block_of(data, max(int(lengths.max(initial=0)), 2)), lengths, null)
        self.refuse((lengths != field.size) & ~null, f"column {field.name}: it does not have {field.size} bytes")
        return self._column(field, block_of(data, field.size), None, null)

    def _column(self, field: Field, block: Block, lengths: Indices | None, null: Mask) -> pa.Array:
        values, invalid = field.decode(block, lengths)
        if (invalid := invalid & ~null & ~self.bad_in([field.name])).any():
            row = int(np.argmax(invalid))
            what = f"text in CCSID {field.ccsid}" if field.type == TEXT else field.data_type
            found = shown(block[row, : None if lengths is None else lengths[row]])
            reason = f"column {field.name}: {found} is no valid {what}"
            if field.policy == "fail":
                self.refuse(invalid, reason, field.name)
            else:
                if (column := f"{self._table}.{field.name}") not in self._replaced:
                    message = "%s, record %s, %s. Such values become %s."
                    log.warning(message, self._table, self._numbered[row], reason, field.policy)
                self._replaced[column] += int(invalid.sum())
                values = numbers.replaced(values, invalid, field.policy, field.scale)
        return nulled(values, null)
