"""Memory for one transaction of four times --rows inserts."""

from benchmarks.usage import measure_catch_up


def run(bench):
    source = bench.orders()
    targets = {"Into PostgreSQL": bench.postgres_target(), "Into DuckDB": bench.duckdb_target()}
    tasks = {label: bench.task(source, target) for label, target in targets.items()}
    for task in tasks.values():
        task.catch_up()
    source.sql(f"CALL add_orders(1, {4 * bench.rows})")
    for label, task in tasks.items():
        bench.settle(source)
        bench.record(label, rows=4 * bench.rows, **measure_catch_up(task))
        task.run("verify", timeout=3600).expect(0)
