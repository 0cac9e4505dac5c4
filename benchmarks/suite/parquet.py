"""A load, then a backlog of as many inserts: into Parquet files on local disk, beside the PostgreSQL target."""

from types import SimpleNamespace

import duckdb

from benchmarks.usage import measure_catch_up

TOTALS = "SELECT count(*), count(DISTINCT id), sum(amount), count(note), max(ordered_on) FROM {}"


def run(bench):
    source = bench.orders(bench.rows)
    postgres = bench.postgres_target()
    folder = bench.folder / "lake"
    files = SimpleNamespace(url={"url": f"file://{folder}", "format": "parquet"})
    tasks = {"PostgreSQL": bench.task(source, postgres), "Parquet": bench.task(source, files)}
    for work in ("Load", "Backlog"):
        if work == "Backlog":
            source.sql(f"CALL bulk({bench.rows})")
        usages = {}
        for label, task in tasks.items():
            bench.settle(source, postgres)
            usage = usages[label] = measure_catch_up(task)
            ratio = usages["PostgreSQL"]["seconds"] / usage["seconds"]
            bench.record(f"{work} into {label}", **usage, speed_against_PostgreSQL=ratio)
    written = duckdb.sql(TOTALS.format(f"'{folder}/public/orders/*.parquet'")).fetchall()
    assert written == source.sql(TOTALS.format("orders")) == postgres.sql(TOTALS.format("orders"))
