"""Turns decoded changes into batches of canonical text."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from tailrace.drivers.oracle import spell
from tailrace.model.batch import Batch, Rows
from tailrace.model.schema import Column, Kind
from tailrace.sources.oracle.changes import Change, Wanted, mark
from tailrace.sources.oracle.redo import Image
from tailrace.sources.shared.stale_rows import UNREADABLE, flagged, in_doubt, spell_apart


def batches(wanted: Mapping[str, Wanted], changes: Iterable[Change]) -> list[Batch]:
    by_table = defaultdict(list)
    for change in changes:
        by_table[change.table].append(change)
    return [_batch(wanted[table], own) for table, own in by_table.items()]


def _batch(wanted: Wanted, changes: Sequence[Change]) -> Batch:
    table = wanted.table
    ops = np.array([change.op for change in changes], np.uint8)
    spell_whole = partial(_rows, wanted.columns)
    spell_key = partial(_rows, [column for column in wanted.columns if column.name in table.key])
    old, bad_old = spell_apart([change.old for change in changes], spell_whole, spell_key)
    new, bad_new = spell_apart([change.new for change in changes], spell_whole, spell_key)
    reasons = flagged(bad_old | bad_new, UNREADABLE)
    reasons |= {place: change.doubt for place, change in enumerate(changes) if change.doubt}
    marks = pa.array([mark(change.scn) for change in changes], pa.string())
    times = np.array([change.time for change in changes], np.int64)
    return in_doubt(Batch(table.id, ops, new, old, marks, times, table.layout, table.signature), table.key, reasons)


def _rows(columns: Sequence[Column], images: Sequence[Image]) -> Rows:
    cells = {}
    missing = {}
    for column in columns:
        name = column.name
        values = [image.get(name) for image in images]
        # Redo from before a change of type comes in Oracle's internal form, and some values come not at all.
        if not set(map(type, values)) <= {bytes if column.type.kind is Kind.BINARY else str, type(None)}:
            raise ValueError("a value has the wrong type")
        cells[name] = spell(values, column.type)
        if cells[name].null_count and (gaps := np.array([name not in image for image in images])).any():
            missing[name] = gaps
    return Rows(len(images), cells, missing)
