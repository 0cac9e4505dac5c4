"""Time and memory at ten times the size: a load, then a backlog of inserts, then one of small transactions.

A second load, under writes, shows how large the spool grows and how old the source's snapshots get.
"""

import random

from benchmarks.bench import BULK_TRANSACTION
from benchmarks.usage import measure_catch_up
from tailrace.engine.startup import RunOptions
from tailrace.operations import commands
from tailrace.taskfile import read_task
from tests.harness.background import repeating
from tests.harness.compare import assert_equal

STEPS = {"load": "CALL bulk({})", "bulk": "CALL bulk({})", "oltp": "CALL oltp({})"}
OLDEST_SNAPSHOT = """
    SELECT coalesce(extract(epoch FROM max(clock_timestamp() - xact_start)), 0)::float8 FROM pg_stat_activity
    WHERE datname = current_database() AND backend_xmin IS NOT NULL AND backend_type = 'client backend'
"""


def run(bench):
    usual = {}
    smaller = max(bench.rows * 2 // 5 // BULK_TRANSACTION, 1) * BULK_TRANSACTION
    for rows in (smaller, 10 * smaller):
        source = bench.orders()
        target = bench.postgres_target()
        task = bench.task(source, target)
        for step, statement in STEPS.items():
            source.sql(statement.format(rows))
            bench.settle(source, target)
            usage = measure_catch_up(task)
            first = usual.setdefault(step, usage)
            growth = {f"{name}_growth": usage[name] / first[name] for name in ("seconds", "peak_MB")}
            bench.record(f"{step}, {rows:,}", **usage, **growth)
        assert_equal(source, target)
        source.drop_slots()
        bench.record(f"load under writes, {rows:,}", **load_under_writes(bench, rows))


def load_under_writes(bench, rows):
    source = bench.orders(rows)
    target = bench.postgres_target()
    bench.settle(source, target)
    task = bench.task(source, target)
    chance = random.Random(1)
    spool_bytes = [0]
    ages = [0]
    with source.connect() as connection, commands.start(read_task(task.path), RunOptions()) as running:

        def write_and_sample():
            keys = [chance.randint(1, rows) for _ in range(50)]
            connection.execute("UPDATE orders SET qty = qty + 1 WHERE id = ANY (%s)", [keys])
            ages.append(connection.execute(OLDEST_SNAPSHOT).fetchone()[0])
            spool_bytes.append(running.context.spool.nbytes)

        with repeating(write_and_sample, 0.05):
            running.catch_up(running.context.source.head().mark)
        running.catch_up(running.context.source.head().mark)
    assert_equal(source, target)
    source.drop_slots()
    return {"peak_spool_MB": max(spool_bytes) / 1e6, "oldest_snapshot_seconds": max(ages)}
