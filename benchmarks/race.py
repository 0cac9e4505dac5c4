"""The subscription and Tailrace do the same work, one after another, and every copy is checked."""

from benchmarks.subscription import Subscription
from benchmarks.usage import measure_catch_up
from tests.harness.compare import assert_equal

INTO_POSTGRES, RATIO = "Tailrace into PostgreSQL", "speed_against_subscription"


def race(bench, workload, duckdb=False):
    """Times the drain of the workload's backlog, or its load if it has none."""
    source = workload.source(bench)
    subscription = Subscription(source, bench.postgres_target())
    targets = {INTO_POSTGRES: bench.postgres_target()}
    targets |= {"Tailrace into DuckDB": bench.duckdb_target()} if duckdb else {}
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
            bench.record(label, **usage, **{RATIO: native["seconds"] / usage["seconds"]})

    heat(subscription.load)
    if workload.backlog:
        workload.add_backlog(bench, source)
        heat(lambda: subscription.drain(workload.last))
    for copy in copies:
        assert_equal(source, copy)
