"""Time and memory at ten times the size: a load, then a backlog of inserts, then one of small transactions."""

from benchmarks.usage import measure_catch_up
from tests.harness.compare import assert_equal

STEPS = {"load": "CALL bulk({})", "bulk": "CALL bulk({})", "oltp": "CALL oltp({})"}


def run(bench):
    usual = {}
    for rows in (bench.rows, 10 * bench.rows):
        source, target = bench.orders(), bench.postgres_target()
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
