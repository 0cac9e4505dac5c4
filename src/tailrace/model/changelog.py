"""The rows of `changes` mode, alike on every target."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tailrace.model.batch import Batch, Op, Rows
from tailrace.model.errors import BadRow
from tailrace.model.schema import BIGINT, TEXT, TIMESTAMPTZ, Column

COLUMNS = (
    Column("_op", TEXT),
    Column("_position", TEXT),
    Column("_seq", BIGINT),
    Column("_committed_at", TIMESTAMPTZ),
    Column("_cycle_id", BIGINT),
)
_OPS = [op.name.lower() for op in Op] + ["update_before"]


def timestamps(micros: NDArray[np.int64]) -> pa.Array:
    moments, which = np.unique(micros, return_inverse=True)
    text = pa.array(moments, pa.timestamp("us")).cast(pa.string())
    return pc.binary_join_element_wise(pc.utf8_rtrim(pc.utf8_rtrim(text, "0"), "."), "+00", "").take(which)


def change_rows(batch: Batch, key: Sequence[str], names: Sequence[str], cycle_id: int, first_seq: int) -> Rows:
    """One row per change, and before an update one more if the log gave the whole old row or the key changed.

    Uses at most two sequence numbers per change. Cells that an old image lacks are NULL; a new image must be whole.
    """
    for name in names:
        if (batch.new.lacks([name]) & batch.has_new).any():
            raise BadRow(
                f"The log left column {name} out of an update, and a change row cannot say 'unchanged'.",
                "Make the source log whole rows (`tailrace check TASK` prints the statement), then reload the table.",
            )
    count = len(batch)
    tells = ~batch.old.lacks(names) | batch.old.differs(batch.new, key)
    before = batch.is_op(Op.DELETE) | (batch.is_op(Op.UPDATE) & tells)
    slots = np.flatnonzero(np.column_stack([before, ~batch.is_op(Op.DELETE)]))
    change, is_old = slots // 2, slots % 2 == 0
    images = batch.new.select(names)
    if batch.ops.max(initial=0) > Op.INSERT:
        place = np.where(batch.ops[change] == Op.TRUNCATE, 2 * count, change + count * is_old)
        images = Rows.concat([images, batch.old.select(names), Rows(1)]).take(place)
    ops = np.where(is_old & (batch.ops[change] == Op.UPDATE), len(Op), batch.ops[change])
    cells = {
        **{name: images.column(name) for name in names},
        "_op": pa.array(_OPS).take(ops),
        "_position": batch.marks.take(change),
        "_seq": pa.array(first_seq + np.arange(len(slots))).cast(pa.string()),
        "_committed_at": timestamps(batch.times[change]),
    }
    return Rows(len(slots), cells).with_constants({"_cycle_id": str(cycle_id)})
