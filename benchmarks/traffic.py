"""Steady writes, and a heartbeat that measures how long they take to arrive."""

import itertools
import subprocess
import time
from contextlib import contextmanager

import numpy as np

from tests.harness.background import repeating
from tests.harness.waiting import wait_until

HEARTBEAT = "CREATE TABLE heartbeat (id int PRIMARY KEY)"


@contextmanager
def updating_orders(bench, source, rate):
    """Runs `rate` transactions a second. The dict it yields is given the rate that was reached."""
    script = bench.folder / "update.pgbench"
    top = source.value("SELECT max(id) FROM orders")
    script.write_text(f"\\set id random(1, {top})\nUPDATE orders SET qty = qty + 1 WHERE id = :id;\n")
    options = ["--no-vacuum", "--protocol=prepared", "--client=4", "--time=86400", f"--rate={rate}", f"--file={script}"]
    total = "SELECT sum(qty) FROM orders"
    figures = {}
    before = source.value(total)
    started = time.perf_counter()
    with subprocess.Popen([source.server.programs / "pgbench", *options, source.url], stdout=subprocess.PIPE) as writer:
        try:
            yield figures
            assert writer.poll() is None, "pgbench stopped early"
        finally:
            writer.terminate()
    seconds = time.perf_counter() - started
    figures["updates_per_second"] = round((source.value(total) - before) / seconds)


@contextmanager
def measuring_lag(source, target, table="heartbeat", insert="INSERT INTO heartbeat VALUES (%s)"):
    """Commits to the table about 40 times a second. The dict it yields is given the percentiles.

    The clock starts before the commit is sent, so the figures include the source's own commit.
    """
    sent = {}
    lags = []
    figures = {}
    ids = itertools.count(source.value(f"SELECT coalesce(max(id), 0) + 1 FROM {table}"))
    with source.connect() as writer, target.connect() as reader:

        def beat():
            number = next(ids)
            sent[number] = time.perf_counter()
            writer.execute(insert, [number])

        def look():
            (newest,) = reader.execute(f"SELECT coalesce(max(id), 0) FROM {table}").fetchone()
            now = time.perf_counter()
            lags.extend(now - sent.pop(number) for number in list(sent) if number <= newest)

        with repeating(look, 0.001):
            with repeating(beat, 0.025):
                yield figures
            wait_until(lambda: not sent, "the last heartbeat", timeout=600)
    for name, percentile in {"median_ms": 50, "p95_ms": 95, "p99_ms": 99, "worst_ms": 100}.items():
        figures[name] = float(np.percentile(lags, percentile)) * 1000
