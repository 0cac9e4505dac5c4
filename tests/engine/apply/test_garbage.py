"""Written rows are freed at once. The collector counts objects and not bytes, so it would let a backlog's pile up."""

import gc

import pytest

import tailrace
from tailrace.drivers.postgres.arrays import ArrayParameter
from tailrace.model.batch import Batch, Rows
from tailrace.targets.sql.merge import Merge

CHANGES = "UPDATE tally SET n = 1 WHERE id < 50; DELETE FROM tally WHERE id > 90; INSERT INTO tally VALUES (101, 0)"


def garbage_of(work):
    """Lists what the work leaves that only the collector could free."""
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        work()
        gc.collect()
        return list(gc.garbage)
    finally:
        gc.set_debug(0)
        gc.garbage.clear()


@pytest.mark.parametrize("mode", ["mirror", "soft_delete", "history", "changes"])
@pytest.mark.parametrize("kind", ["target", "duckdb_target"])
def test_a_cycle_leaves_no_rows_to_the_collector(request, source, make_task, kind, mode):
    source.script("CREATE TABLE tally (id int PRIMARY KEY, n int); INSERT INTO tally SELECT generate_series(1, 100), 0")
    task = make_task(source, {"url": request.getfixturevalue(kind).url, "mode": mode}, tables=["tally"])
    tailrace.run(task.path, until_caught_up=True)
    source.script(CHANGES)

    garbage = garbage_of(lambda: tailrace.run(task.path, until_caught_up=True))

    assert not {type(found) for found in garbage} & {Batch, Rows, Merge, ArrayParameter}
