"""Repeated verification of a running task, under constant writes to a tenth of --rows."""

import statistics

from benchmarks.traffic import updating_orders
from benchmarks.usage import measure
from tests.harness.compare import wait_equal


def run(bench):
    times = bench.scaled(50, at_least=3)
    for label, target in {"PostgreSQL": bench.postgres_target(), "DuckDB": bench.duckdb_target()}.items():
        source = bench.orders(bench.scaled(100_000, at_least=10_000))
        task = bench.task(source, target)
        running = task.start()
        wait_equal(running, source, target, timeout=600)
        with updating_orders(bench, source, rate=200) as reached:
            # A false difference is exit status 3, which fails the benchmark.
            seconds = [measure(task, "verify")["seconds"] for _ in range(times)]
        wait_equal(running, source, target, timeout=600)
        running.stop()
        spread = {"median_seconds": statistics.median(seconds), "worst_seconds": max(seconds)}
        bench.record(label, verifications_all_equal=times, **spread, **reached)
