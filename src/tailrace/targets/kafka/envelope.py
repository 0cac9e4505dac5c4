"""One table's changes as Debezium's keys and envelopes, a column at a time."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib.metadata import version

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tailrace.formats.typed import to_arrow
from tailrace.model.batch import Batch, Indices, Mask, Op, Rows, as_mask
from tailrace.model.destination import Conversion, Destination
from tailrace.model.schema import BIGINT, TEXT, Column
from tailrace.targets.kafka import KafkaOptions
from tailrace.targets.kafka.avro_encoding import AvroEncoding
from tailrace.targets.kafka.connect import BYTES, Encoded, Encoding, Schema, Value, joined
from tailrace.targets.kafka.json_encoding import JsonEncoding
from tailrace.targets.kafka.types import is_from_mysql, represent

NEW_KEY = "__debezium.newkey"
OLD_KEY = "__debezium.oldkey"

Frame = tuple[bytes, bytes]
"""What goes before and after each encoded key or value."""

_LEFT_OUT = "the log left the value out, and this type has no placeholder; make the source log whole rows"
_OPS = pa.array(["r", "c", "u", "d", "t"])
_VERSION = f"tailrace-{version('tailrace')}"
_STRING = Schema("string")
_LONG = Schema("int64")
_MAYBE_STRING = replace(_STRING, optional=True)
_MAYBE_LONG = replace(_LONG, optional=True)
_SOURCE = Schema(
    "struct",
    "tailrace.Source",
    fields=(
        *((name, _STRING) for name in ("version", "connector", "name")),
        ("ts_ms", _LONG),
        ("snapshot", _MAYBE_STRING),
        ("db", _STRING),
        ("sequence", _MAYBE_STRING),
        *((name, _MAYBE_LONG) for name in ("ts_us", "ts_ns")),
        *((name, _STRING) for name in ("schema", "table")),
        *((name, _MAYBE_LONG) for name in ("txId", "lsn", "xmin")),
        # Optional, so that this schema can follow Debezium's own in a registry.
        ("position", _MAYBE_STRING),
        *((name, _MAYBE_LONG) for name in ("seq", "cycle_id")),
    ),
)
# To follow Debezium's schema for MySQL in a registry, ours must not require what that one lacks or leaves out.
_MYSQL_SOURCE_FIELDS = dict(_SOURCE.fields) | {"schema": _MAYBE_STRING, "table": _MAYBE_STRING}
_MYSQL_SOURCE = replace(_SOURCE, fields=tuple(_MYSQL_SOURCE_FIELDS.items()))
_TRANSACTION_FIELDS = (("id", _STRING), ("total_order", _LONG), ("data_collection_order", _LONG))
_TRANSACTION = Schema("struct", "event.block", 1, optional=True, fields=_TRANSACTION_FIELDS)


@dataclass(frozen=True)
class Stamp:
    """Where a batch comes from."""

    task: str
    source: str
    """Its identity."""
    cycle_id: int
    first_seq: int
    mending: bool = False


@dataclass(frozen=True)
class Fault:
    column: str | None
    reason: str
    changes: Indices


@dataclass(frozen=True)
class Messages:
    """One for each change, and two where a key changed: a delete, then a create."""

    changes: Indices
    """Each one's place in the batch."""
    ops: NDArray[np.uint8]
    keys: pa.Array
    values: pa.Array
    other_keys: pa.Array
    """Where a key changed, the other half's key as JSON."""
    subjects: pa.Array
    """What names each one's row: its key, or else all of it."""
    faults: list[Fault]

    def take(self, which: Indices) -> "Messages":
        return Messages(
            changes=self.changes[which],
            ops=self.ops[which],
            keys=self.keys.take(which),
            values=self.values.take(which),
            other_keys=self.other_keys.take(which),
            subjects=self.subjects.take(which),
            faults=self.faults,
        )


class Envelopes:
    def __init__(self, table: Destination, topic: str, options: KafkaOptions, first_forms: bool = False) -> None:
        self.table = table
        self._columns = list(table.columns)
        if table.cycle_column:
            self._columns.append(Column(table.cycle_column, BIGINT))
        decimals_as_text = options.decimals == "string"
        self._types = {column.name: represent(column.type, decimals_as_text, first_forms) for column in self._columns}
        self._encoding: Encoding = AvroEncoding() if options.format == "avro" else JsonEncoding()
        # Only a key is required: any other column can then be added, dropped or made NOT NULL compatibly.
        self._fields = {
            c.name: replace(self._types[c.name].schema, optional=c.nullable or c.name not in table.key)
            for c in self._columns
        }
        self._row = Schema("struct", f"{topic}.Value", optional=True, fields=tuple(self._fields.items()))
        self.key_schema = Schema("struct", f"{topic}.Key", fields=tuple((n, self._fields[n]) for n in table.key))
        fields = (
            *((name, self._row) for name in ("before", "after")),
            ("source", _MYSQL_SOURCE if is_from_mysql(table) and not first_forms else _SOURCE),
            ("transaction", _TRANSACTION),
            ("op", _STRING),
            *((name, _MAYBE_LONG) for name in ("ts_ms", "ts_us", "ts_ns")),
        )
        self.value_schema = Schema("struct", f"{topic}.Envelope", 2, fields=fields)

    def messages(self, batch: Batch, stamp: Stamp, key_frame: Frame, value_frame: Frame) -> Messages:
        key = self.table.key
        encode = self._encoding.encode
        batch = replace(batch, new=batch.new.filled_from(batch.old, key))  # An unchanged large key may be left out.
        if stamp.mending:
            # A row that is sent again has no `before`, without which Flink refuses an update.
            # Debezium's incremental snapshots send such rows as reads too.
            batch = replace(batch, ops=np.where(batch.is_op(Op.UPDATE), Op.LOAD, batch.ops).astype(np.uint8))
        updates = batch.is_op(Op.UPDATE)
        deletes = batch.is_op(Op.DELETE)
        moved = updates & batch.old.differs(batch.new, key) if updates.any() else updates
        shows_old = deletes | moved | (updates & ~batch.old.lacks(self.table.names))
        cells, faults = self._images(batch, shows_old, stamp.cycle_id)
        new_at = np.cumsum(batch.has_new) - 1
        old_at = np.cumsum(shows_old) - 1 + batch.has_new.sum()

        # Each change has two slots for messages: one that removes its old row, and one for anything else.
        slots = np.flatnonzero(np.column_stack([deletes | moved, ~deletes]))
        change = slots // 2
        removes = slots % 2 == 0
        ops = np.where(removes, Op.DELETE, np.where(moved[change], Op.INSERT, batch.ops[change])).astype(np.uint8)
        new = new_at[change]
        old = old_at[change]
        truncates = ops == Op.TRUNCATE
        own = pa.array(np.where(removes, old, new), mask=truncates)

        rows = encode(self._row, cells)
        now = time.time_ns()
        envelope: dict[str, Value] = {
            "before": Encoded(rows.take(pa.array(old, mask=~shows_old[change] | (ops == Op.INSERT)))),
            "after": Encoded(rows.take(pa.array(new, mask=ops > Op.UPDATE))),
            "source": self._source(batch, change, slots, stamp),
            "transaction": pa.scalar(None),
            "op": _OPS.take(ops),
            **{name: pa.scalar(now // unit) for name, unit in (("ts_ms", 10**6), ("ts_us", 10**3), ("ts_ns", 1))},
        }
        values = joined([value_frame[0], encode(self.value_schema, envelope), value_frame[1]])
        subjects = (encode(self.key_schema, cells) if key else rows).take(own)
        keys = other_keys = pa.nulls(len(slots), BYTES)
        if key:
            keys = joined([key_frame[0], subjects, key_frame[1]])
        if moved.any():
            other = pa.array(np.where(removes, new, old), mask=~moved[change])
            other_keys = JsonEncoding().encode(self.key_schema, cells).take(other)
        return Messages(change, ops, keys, values, other_keys, subjects, faults)

    def _source(self, batch: Batch, change: Indices, slots: Indices, stamp: Stamp) -> dict[str, Value]:
        connector, _, place = stamp.source.partition(":")
        marks = batch.marks.take(change)
        micros = batch.times[change]
        null = pa.scalar(None)
        constants = {
            "version": _VERSION,
            "connector": connector,
            "name": stamp.task,
            "db": place.partition("/")[2] if connector in ("postgresql", "sqlserver") else self.table.name.schema,
            "schema": self.table.name.schema,
            "table": self.table.name.name,
            "cycle_id": stamp.cycle_id,
            **dict.fromkeys(("sequence", "txId", "xmin")),
        }
        return {
            **{name: pa.scalar(value) for name, value in constants.items()},
            "ts_ms": pa.array(micros // 1000),
            "ts_us": pa.array(micros),
            "ts_ns": pa.array(micros * 1000),
            "snapshot": pc.if_else(batch.ops[change] == Op.LOAD, "incremental" if stamp.mending else "true", "false"),
            "lsn": _log_sequence_numbers(marks) if connector == "postgresql" else null,
            "position": marks,
            "seq": pa.array(stamp.first_seq + slots),
        }

    def _images(self, batch: Batch, shows_old: Mask, cycle_id: int) -> tuple[dict[str, pa.Array], list[Fault]]:
        """The values of the new rows, followed by those of the old rows that are shown."""
        table = self.table
        new = batch.new.select(table.names).take(batch.has_new)
        old = batch.old.select(table.names).take(shows_old)
        new = _filled(new, {name: self._types[name].unavailable for name in table.names})
        old = _filled(old, {c.name: None if c.nullable else self._types[c.name].blank for c in table.columns})
        texts = Rows.concat([rows for rows in (new, old) if len(rows)] or [new])
        if table.cycle_column:
            texts = texts.with_constants({table.cycle_column: str(cycle_id)})
        changes = np.concatenate([np.flatnonzero(batch.has_new), np.flatnonzero(shows_old)])
        cells = self._convert(texts)
        faults = []
        is_new = np.arange(len(texts)) < len(new)

        def note(column: str, reason: str, rows: Mask) -> None:
            if rows.any():
                faults.append(Fault(column, reason, changes[rows]))

        for column in table.columns:
            name = column.name
            field = self._fields[column.name]
            note(name, _LEFT_OUT, texts.lacks([name]) & is_new)
            if cells[name].null_count:
                lost = as_mask(cells[name].is_null())
                lost &= as_mask(texts.column(name).is_valid()) | (not field.optional)
                if name not in table.key:
                    # Such an old value was reported when it was new, and must not hold up the change that mends it.
                    lost &= is_new & (Conversion.UNFIT_TO_NULL not in table.convert)
                reason = f"{field.name or field.type} cannot hold the value"
                remedy = self._types[name].remedy
                note(name, f"{reason}; {remedy}" if remedy else reason, lost)
        return cells, faults

    def _convert(self, texts: Rows) -> dict[str, pa.Array]:
        if not len(texts):
            return {name: texts.column(name) for name in self._types}
        typed = [Column(name, type_.parsed_as) for name, type_ in self._types.items() if type_.parsed_as != TEXT]
        parsed = to_arrow(texts, typed, finite=False).table if typed else None
        return {
            name: type_.convert(parsed[name].chunk(0) if parsed and type_.parsed_as != TEXT else texts.column(name))
            for name, type_ in self._types.items()
        }


def _filled(rows: Rows, stand_ins: Mapping[str, str | None]) -> Rows:
    gaps = {name: gap for name, text in stand_ins.items() if text is not None and (gap := rows.lacks([name])).any()}
    return rows.with_cells({name: pc.if_else(gap, stand_ins[name], rows.column(name)) for name, gap in gaps.items()})


def _log_sequence_numbers(marks: pa.Array) -> pa.Array:
    """PostgreSQL's marks are two groups of eight hex digits."""
    return pc.binary_join_element_wise("0x", pc.replace_substring(marks, "/", ""), "").cast(pa.int64())
