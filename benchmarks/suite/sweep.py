"""No `tuning` against fixed settings: the median of three rounds, each at half of --rows."""

import statistics
from collections import defaultdict

from benchmarks import workloads
from benchmarks.bench import BULK_TRANSACTION, Bench
from benchmarks.usage import measure_catch_up
from tests.harness.compare import assert_equal

ROUNDS = 3
THREADS = [{"load_threads": count} for count in (1, 2, 4, 8)]
SIZES = [{"cycle_size": size} for size in ("2MB", "16MB", "256MB")]
WAYS = [{"apply": way} for way in ("merge", "replace")]
SWEEPS = {
    "load": (workloads.LOAD, Bench.postgres_target, THREADS),
    "bulk": (workloads.BULK, Bench.postgres_target, SIZES),
    "oltp": (workloads.OLTP, Bench.postgres_target, [*SIZES, WAYS[1]]),
    "small_tables": (workloads.SMALL_TABLES, Bench.postgres_target, SIZES),
    "wide_rows": (workloads.WIDE_ROWS, Bench.postgres_target, [*SIZES, WAYS[1]]),
    "large_values": (workloads.LARGE_VALUES, Bench.postgres_target, SIZES),
    "oltp into DuckDB": (workloads.OLTP, Bench.duckdb_target, WAYS),
}


def run(bench):
    bench.rows = max(bench.rows // 2 // BULK_TRANSACTION, 1) * BULK_TRANSACTION
    for name, (workload, make_target, fixed) in SWEEPS.items():
        seconds = defaultdict(list)
        for number in range(ROUNDS):
            # Whoever goes first warms the source for the rest, so each round starts with another.
            settings = [{}, *fixed][number:] + [{}, *fixed][:number]
            for tuning, spent in one_round(bench, workload, make_target, settings):
                seconds[", ".join(f"{key}: {value}" for key, value in tuning.items())].append(spent)
        medians = {label: statistics.median(found) for label, found in seconds.items()}
        own = medians.pop("")
        ranked = sorted(medians, key=medians.get)
        best = ranked[0]
        worst = ranked[-1]
        figures = {"best_fixed": best, "its_seconds": medians[best], "worst_seconds": medians[worst]}
        bench.record(name, seconds=own, against_best=own / medians[best], **figures)


def one_round(bench, workload, make_target, settings):
    source = workload.source(bench)
    targets = [make_target(bench) for _ in settings]
    tasks = [bench.task(source, target, tuning=tuning) for target, tuning in zip(targets, settings, strict=True)]
    if workload.backlog:
        for task in tasks:
            task.catch_up()
        workload.add_backlog(bench, source)
    bench.settle(source, *targets)
    for tuning, task, target in zip(settings, tasks, targets, strict=True):
        yield tuning, measure_catch_up(task)["seconds"]
        bench.settle(target)
    for target in targets:
        assert_equal(source, target)
    source.drop_slots()
