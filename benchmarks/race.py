"""The subscription and Tailrace do the same work, one after another, and every copy is checked."""

from benchmarks.subscription import Subscription
from benchmarks.usage import measure_catch_up
from tests.harness.compare import assert_equal


def race(bench, source, backlog=None):
    """Times the load; or, given a `backlog` statement to run after the load, the time to drain it."""
    subscription = Subscription(source, bench.postgres_target())
    targets = {"Tailrace into PostgreSQL": bench.postgres_target(), "Tailrace into DuckDB": bench.duckdb_target()}
    tasks = {label: bench.task(source, target) for label, target in targets.items()}
    copies = [subscription.target, *targets.values()]

    def heat(native_work):
        bench.settle(source, *copies)
        native = native_work()
        subscription.stop()
        bench.record("PostgreSQL's subscription", **native)
        for label, task in tasks.items():
            bench.settle(*copies)
            usage = measure_catch_up(task)
            bench.record(label, **usage, speed_against_subscription=native["seconds"] / usage["seconds"])

    heat(subscription.load)
    if backlog:
        source.sql(backlog)
        heat(subscription.drain)
    for copy in copies:
        assert_equal(source, copy)
