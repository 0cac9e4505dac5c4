"""Verifying against loading, and finding and repairing one changed cell."""

from benchmarks.usage import measure, measure_catch_up
from tests.harness.compare import assert_equal


def run(bench):
    source = bench.orders(bench.rows)
    for name, target in {"PostgreSQL": bench.postgres_target(), "DuckDB": bench.duckdb_target()}.items():
        task = bench.task(source, target)
        bench.settle(source)
        usage = {"load": measure_catch_up(task)}
        bench.settle(target)
        usage["verify, equal"] = measure(task, "verify")
        changed = bench.rows // 2 + 1
        target.sql(f"UPDATE public.orders SET qty = qty + 1 WHERE id = {changed}")
        usage["verify, one cell changed"] = measure(task, "verify", status=3)
        task.commands[-1].wait().expect(3, str(changed), "qty")
        usage["repair"] = measure(task, "verify", "--repair")
        assert_equal(source, target)
        for step, figures in usage.items():
            bench.record(f"{name}: {step}", **figures, time_against_load=figures["seconds"] / usage["load"]["seconds"])
