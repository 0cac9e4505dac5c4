"""One process for twenty minutes, under writes, faults, DDL and verifications. Compares its first and last third."""

import itertools
import json
import statistics
import time

import psutil

from tests.harness.bank import Bank
from tests.harness.compare import assert_equal
from tests.harness.crash import CrashDrill

SECONDS = 1200
END_CONNECTIONS = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = 'tailrace'"
DDL = [
    "ALTER TABLE orders ADD COLUMN extra int DEFAULT 7",
    "CREATE TABLE visitor (id int PRIMARY KEY); INSERT INTO visitor SELECT generate_series(1, 20000)",
    "ALTER TABLE orders RENAME COLUMN extra TO spare",
    "ALTER TABLE orders ALTER COLUMN spare TYPE numeric(9,2) USING spare + id % 3",
    "TRUNCATE visitor",
    "ALTER TABLE orders DROP COLUMN spare",
    "DROP TABLE visitor",
]
CHURN = "UPDATE orders SET qty = qty + 1 WHERE id % 10 = {}"
BACKLOG = "CREATE TEMP TABLE kept AS TABLE orders; " + "DELETE FROM orders; INSERT INTO orders TABLE kept; " * 2


def run(bench):
    source, target, copy = bench.orders(min(bench.rows, 100_000)), bench.postgres_target(), bench.duckdb_target()
    task = bench.task(source, target)
    task.edit(target=None, targets={"postgres": target.url, "duckdb": copy.url})
    samples, deadline = [], time.monotonic() + bench.scaled(SECONDS, at_least=60)
    with CrashDrill(task, Bank(source, 1), target) as drill:
        running = drill.start_streaming()
        process = psutil.Process(running.process.pid)

        def fall_behind(_):
            process.suspend()
            source.script(BACKLOG)
            source.sql(END_CONNECTIONS)
            process.resume()

        faults = [drill.crash_source, lambda _: target.sql(END_CONNECTIONS), drill.crash_target, fall_behind]
        for number, fault, ddl in zip(itertools.count(), itertools.cycle(faults), itertools.cycle(DDL)):
            if time.monotonic() > deadline and len(samples) >= 3:
                break
            source.script(ddl)
            source.sql(CHURN.format(number % 10))
            fault(running)
            drill.expect_progress(running)
            task.run("verify", env={"TAILRACE_RETRY_SECONDS": "120"}, timeout=600).expect(0)
            time.sleep(2)
            samples.append(sample(task, process))
        running.stop()
    assert_equal(source, copy)
    third = len(samples) // 3
    for label, part in {"first third": samples[:third], "last third": samples[-third:]}.items():
        for name, summary in {"median": statistics.median_low, "highest": max}.items():
            figures = {key: summary(found[key] for found in part) for key in part[0]}
            bench.record(f"{label}, {name}", **figures, rounds_in_all=len(samples))


def sample(task, process):
    spool = json.loads(task.run("status", "--json").expect(0).stdout)["spool_bytes"]
    figures = {"descriptors": process.num_fds(), "threads": process.num_threads(), "spool_kB": spool // 1000}
    return {"MB": process.memory_info().rss // 10**6, **figures}
