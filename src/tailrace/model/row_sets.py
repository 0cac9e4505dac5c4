"""Treats rows as sets, in which two rows are the same if some of their columns have the same text."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tailrace.model.batch import Batch, Mask, Rows, as_mask


def keys_of(batch: Batch, names: Sequence[str]) -> Rows:
    """Returns the key of each change, none of which may alter its key. A delete has it in its old row."""
    both = Rows.concat([batch.new.select(names), batch.old.select(names)])
    return both.take(np.arange(len(batch)) + len(batch) * ~batch.has_new)


def is_among(rows: Rows, others: Sequence[Rows], names: Sequence[str]) -> Mask:
    known = pa.chunked_array([other.encode(names) for other in others], pa.binary())
    return as_mask(pc.is_in(rows.encode(names), known))


def distinct(rows: Rows, names: Sequence[str]) -> Rows:
    encoded = rows.encode(names)
    return rows.take(pc.index_in(pc.unique(encoded), encoded).to_numpy())
