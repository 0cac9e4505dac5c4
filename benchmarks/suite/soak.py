"""One process for twenty minutes, under writes, faults, DDL, mends and sweeps. Compares its first and last third."""

import itertools
import json
import random
import statistics
import time
from contextlib import suppress

import psutil

from tests.harness.background import repeating
from tests.harness.bank import Bank
from tests.harness.compare import assert_equal
from tests.harness.crash import CrashDrill

SECONDS = 1200
PATIENT = {"env": {"TAILRACE_RETRY_SECONDS": "120"}, "timeout": 600}
END_CONNECTIONS = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = 'tailrace'"
COUNTERS = """CREATE TABLE counters (id int PRIMARY KEY, count int);
              INSERT INTO counters SELECT g, 0 FROM generate_series(1, 100) g"""
ALTERED = ("orders", "counters")
"""Each round verifies these. The bank's tables are left to the schedule and the auditor, so that rounds stay short."""
DDL = [
    "ALTER TABLE {table} ADD COLUMN extra int DEFAULT 7",
    "CREATE TABLE visitor (id int PRIMARY KEY); INSERT INTO visitor SELECT generate_series(1, 20000)",
    "ALTER TABLE {table} RENAME COLUMN extra TO spare",
    "ALTER TABLE {table} ALTER COLUMN spare TYPE numeric(9,2) USING spare + id % 3",
    "TRUNCATE visitor",
    "ALTER TABLE {table} DROP COLUMN spare",
    "DROP TABLE visitor",
]
CHURN = "UPDATE orders SET qty = qty + 1 WHERE id % 10 = {}"
BACKLOG = "CREATE TEMP TABLE kept AS TABLE orders; " + "DELETE FROM orders; INSERT INTO orders TABLE kept; " * 2
SLOTS = "SELECT count(*), max(pg_current_wal_lsn() - restart_lsn)::bigint / 1000000 FROM pg_replication_slots"
SWEEPS = "SELECT count(*) FROM tailrace.tailrace_verifications WHERE started_by = 'schedule'"


def run(bench):
    source = bench.orders(min(bench.rows, 100_000))
    source.script(COUNTERS)
    target = bench.postgres_target()
    copy = bench.duckdb_target()
    history = bench.postgres_target()
    targets = {
        "postgres": target.url,
        "duckdb": copy.url,
        "history": {"url": history.url, "mode": "history", "tables": ["counters"]},
    }
    task = bench.task(source, target)
    task.edit(target=None, targets=targets, verify={"every": "30s", "repair": True})
    deadline = time.monotonic() + bench.scaled(SECONDS, at_least=60)
    with CrashDrill(task, Bank(source, 1), target) as drill:
        running = drill.start_streaming()
        # A history begins with its load, so the counting waits for that.
        task.run("verify", **PATIENT).expect(0)
        with repeating(lambda: count_one(source), 0.05):
            samples = list(rounds(drill, running, deadline))
        running.stop()
    assert_equal(source, copy)
    versions = assert_every_version(source, history)
    third = len(samples) // 3
    for label, part in {"first third": samples[:third], "last third": samples[-third:]}.items():
        for name, summary in {"median": statistics.median_low, "highest": max}.items():
            bench.record(f"{label}, {name}", **{key: summary(found[key] for found in part) for key in part[0]})
    bench.record("in all", rounds=len(samples), versions=versions, sweeps=target.value(SWEEPS))


def rounds(drill, running, deadline):
    """Yields a sample after each."""
    task = drill.task
    source = drill.bank.source
    process = psutil.Process(running.process.pid)

    def fall_behind(_):
        process.suspend()
        source.script(BACKLOG)
        source.sql(END_CONNECTIONS)
        process.resume()

    faults = [drill.crash_source, lambda _: drill.target.sql(END_CONNECTIONS), drill.crash_target, fall_behind]
    for number, fault, ddl in zip(itertools.count(), itertools.cycle(faults), itertools.cycle(DDL)):
        if time.monotonic() > deadline and number >= 3:
            return
        for statement in dict.fromkeys(ddl.format(table=table) for table in ALTERED):
            source.script(statement)
        source.sql(CHURN.format(number % 10))
        fault(running)
        drill.expect_progress(running)
        # This waits for a load that a new type has begun, since a table that is loading cannot be reloaded in part.
        task.run("verify", *ALTERED, **PATIENT).expect(0)
        drill.target.sql(f"UPDATE orders SET city = 'damaged' WHERE id = {number + 1}")
        task.run("reload", *ALTERED, "--where", "id <= 1000", **PATIENT).expect(0)
        task.run("verify", *ALTERED, **PATIENT).expect(0)
        time.sleep(2)
        yield sample(task, source, process)


def count_one(source):
    with suppress(*source.transient_errors):
        source.sql("UPDATE counters SET count = count + 1 WHERE id = %s", [random.randint(1, 100)])


def assert_every_version(source, history):
    """Each counter went up by one at a time, so its history must have every number. Returns how many those are."""
    last_counts = source.sql("SELECT id, count FROM counters")
    expected = {(key, count) for key, last in last_counts for count in range(last + 1)}
    assert set(history.sql("SELECT id, count FROM counters")) == expected
    return len(expected)


def sample(task, source, process):
    spool = json.loads(task.run("status", "--json").expect(0).stdout)["spool_bytes"]
    ((slots, kept_megabytes),) = source.sql(SLOTS)
    return {
        "MB": process.memory_info().rss // 10**6,
        "descriptors": process.num_fds(),
        "threads": process.num_threads(),
        "spool_kB": spool // 1000,
        "slots": slots,
        "log_kept_MB": kept_megabytes,
    }
