"""Draining the OLTP backlog through a filter and three derived columns, both on REPLICA IDENTITY FULL."""

from benchmarks.usage import measure_catch_up
from tests.harness.compare import assert_equal

# These mean the same to DuckDB and to PostgreSQL, so the source can compute the expected result.
WHERE = "status <> 'closed'"
DERIVE = {"total": "amount * qty", "loud_status": "upper(status)", "route": "city || '/' || status"}


def run(bench):
    source = bench.orders(bench.rows)
    source.sql("ALTER TABLE orders REPLICA IDENTITY FULL")
    plain = bench.postgres_target()
    shaped = bench.postgres_target()
    tasks = {
        "Unshaped": bench.task(source, plain, tables=["public.orders"]),
        "Shaped": bench.task(source, shaped, tables=[{"name": "public.orders", "where": WHERE, "derive": DERIVE}]),
    }
    for task in tasks.values():
        task.catch_up(timeout=3600)
    source.sql(f"CALL oltp({bench.rows})")
    usage = {}
    for label, task in tasks.items():
        bench.settle(source, plain, shaped)
        usage[label] = measure_catch_up(task)
        speed = usage["Unshaped"]["seconds"] / usage[label]["seconds"]
        bench.record(label, **usage[label], speed_against_unshaped=speed)
    assert_equal(source, plain)
    derived = ", ".join(f"{expression} AS {name}" for name, expression in DERIVE.items())
    source.sql(f"CREATE TABLE expected AS SELECT *, {derived} FROM orders WHERE {WHERE}")
    assert_equal(source, shaped, {"public.expected": "public.orders"})
