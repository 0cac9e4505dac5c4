"""What one cycle of updates costs a Delta or Iceberg mirror of the orders table, on local disk."""

import random
import statistics
import time
from contextlib import ExitStack
from types import SimpleNamespace

from benchmarks.usage import measure_catch_up
from tailrace.conformance.target_suite.rig import Change, Rig, batch_of
from tailrace.model.batch import Op
from tailrace.model.target import Care
from tests.targets.lake.readers import Lake, local_store


def run(bench):
    source = bench.orders(bench.rows)
    chance = random.Random(1)
    for format_ in ("delta", "iceberg"):
        lake = Lake(local_store(bench.folder / format_), format_)
        task = bench.task(source, SimpleNamespace(url=lake.spec()))
        usage = measure_catch_up(task)
        with ExitStack() as stack:
            rig = Rig(lake, stack, task.path.stem)
            (table,) = (state.destination for state in rig.checkpoint.tables.values())
            bench.record(f"{format_}: load", seconds=usage["seconds"], **written({}, files(rig, table)))
            for label, keys in {
                "1 key": lambda: [chance.randint(1, bench.rows)],
                "1,000 adjacent keys": lambda: range(start := chance.randint(1, bench.rows - 1000), start + 1000),
                "1,000 scattered keys": lambda: chance.sample(range(1, bench.rows + 1), 1000),
            }.items():
                cycles = [cycle(rig, table, keys()) for _ in range(3)]
                medians = {name: statistics.median(each[name] for each in cycles) for name in cycles[0]}
                bench.record(f"{format_}: {label}", **medians)
        assert lake.table(table.name).num_rows == bench.rows


def cycle(rig, table, keys):
    """The target's own work, from a batch in memory to the end of the commit."""
    blank = dict.fromkeys(table.names)
    batch = batch_of([Change(Op.UPDATE, {"id": str(id_)}, blank | {"id": str(id_)}) for id_ in keys], table.names)
    before = files(rig, table)
    started = time.perf_counter()
    open_cycle = rig.begin()
    assert open_cycle.write(table, batch, Care()).unmatched == 0
    rig.commit(open_cycle)
    return {"seconds": time.perf_counter() - started, **written(before, files(rig, table))}


def files(rig, table):
    snapshot = rig.target.snapshot(table.name)
    return {**snapshot.files(), **snapshot.delete_files()}


def written(before, after):
    new = [file for path, file in after.items() if path not in before]
    return {"files_written": len(new), "MB_written": sum(file.size for file in new) / 1e6}
