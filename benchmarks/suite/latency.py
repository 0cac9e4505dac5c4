"""Time from a commit on the source until a reader of the target sees it."""

import time
from contextlib import nullcontext

from benchmarks.subscription import Subscription
from benchmarks.traffic import HEARTBEAT, measuring_lag, updating_orders
from tests.harness.compare import assert_equal, wait_equal


def run(bench):
    source = orders(bench)
    subscription = Subscription(source, bench.postgres_target())
    subscription.load()
    observe(bench, "Subscription", source, subscription.target)
    subscription.stop()
    assert_equal(source, subscription.target)

    source = orders(bench)
    target = bench.postgres_target()
    running = bench.task(source, target).start()
    wait_equal(running, source, target)
    observe(bench, "Tailrace", source, target)
    running.stop()
    assert_equal(source, target)


def orders(bench):
    source = bench.orders(min(bench.rows, 100_000))
    source.sql(HEARTBEAT)
    return source


def observe(bench, name, source, target):
    for label, rate in {"lightly loaded": 0, "1,000 transactions/s": 1000}.items():
        bench.settle(source, target)
        traffic = updating_orders(bench, source, rate) if rate else nullcontext({})
        with traffic as reached, measuring_lag(source, target) as lag:
            time.sleep(bench.scaled(30, at_least=3))
        bench.record(f"{name}, {label}", **lag, **reached)
    with measuring_lag(source, target):  # These beats follow the last update, so the copy can now be compared.
        time.sleep(0.5)
