"""Another table's lag while a table of --rows rows is added to a running task, under writes."""

import time

from benchmarks.traffic import HEARTBEAT, measuring_lag, updating_orders
from tests.harness.compare import table_names, wait_equal


def run(bench):
    source = bench.orders(bench.rows)
    target = bench.postgres_target()
    source.sql(HEARTBEAT)
    bench.settle(source)
    task = bench.task(source, target, tables=["public.heartbeat"])
    running = task.start()
    wait_equal(running, source, target, ["public.heartbeat"])
    with updating_orders(bench, source, rate=200) as reached, measuring_lag(source, target) as lag:
        started = time.perf_counter()
        task.edit(tables=["public.heartbeat", "public.orders"])
        running.wait_until(lambda: "public.orders" in table_names(target), "the new table", timeout=3600, interval=0.25)
        seconds = time.perf_counter() - started
        time.sleep(2)  # The cycles just after the table joins count too.
    wait_equal(running, source, target, timeout=600)
    running.stop()
    bench.record("Into PostgreSQL", seconds_to_join=seconds, **lag, **reached)
