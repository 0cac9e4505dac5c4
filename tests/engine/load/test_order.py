"""A load that comes as batches empties the table first, unless applications write it too."""

from unittest.mock import Mock

import pytest

from tailrace.engine.load.order import LoadOrder
from tailrace.model.batch import Op, Rows


@pytest.mark.parametrize(
    ("replacing", "merges", "ops"),
    [(False, False, [Op.LOAD]), (True, False, [Op.TRUNCATE, Op.LOAD]), (True, True, [Op.LOAD])],
)
def test_only_a_load_that_replaces_rows_begins_with_a_truncate(replacing, merges, ops):
    order = LoadOrder("t", Mock(), Mock(), merges, replacing, quarantines=False)
    batches = order.batches([lambda: Rows.from_tuples(["id"], [["1"]])], "mark", 0)
    assert [read().ops[0] for read in batches] == ops
