"""A hundred PostgreSQL tasks under one server, beside one `tailrace run` of the same kind."""

import time
from statistics import mean, median

import psutil

from tests.fleet.serving import FleetServer
from tests.harness.compare import wait_equal
from tests.servers.postgres import PostgresServer

ROOMY = {"max_connections": 1000, "max_replication_slots": 250, "max_wal_senders": 250}
TABLE = "CREATE TABLE {0} (id int PRIMARY KEY, note text); INSERT INTO {0} SELECT g, g FROM generate_series(1, 100) g;"


def timed(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def cpu_seconds(process):
    return sum(process.cpu_times()[:2])


def record_idle(bench, groups, seconds):
    before = {process: cpu_seconds(process) for group in groups.values() for process in group}
    elapsed = timed(lambda: time.sleep(seconds))
    used = {process: cpu_seconds(process) - earlier for process, earlier in before.items()}
    for label, group in groups.items():
        memory = [process.memory_full_info() for process in group]
        bench.record(
            label,
            private_MB=mean(each.uss for each in memory) / 1e6,
            proportional_MB=mean(each.pss for each in memory) / 1e6,
            CPU_percent=100 * mean(used[process] for process in group) / elapsed,
        )


def run(bench):
    count = bench.scaled(100, at_least=4)
    idle_seconds = bench.scaled(20, at_least=3)
    sources, targets = (bench.enter_context(PostgresServer(settings=ROOMY)) for _ in range(2))
    server = bench.enter_context(FleetServer(bench.folder))
    source = sources.create_database()
    target = targets.create_database()
    source.script("".join(TABLE.format(f"t{number}") for number in range(count + 1)))
    for number in range(count):
        tags = ["half"] * (number % 2)
        server.put(f"task{number}", source=source.url, target=target.url, tables=[f"t{number}"], tags=tags)

    def start(query):
        server.call("POST", f"/bulk/start?{query}")
        while set(server.states().values()) != {"streaming"}:
            assert "failed" not in server.states().values(), server.command.log
            time.sleep(0.5)

    alone = bench.task(source, target, tables=[f"t{count}"]).start()
    wait_equal(alone, source, target, [f"public.t{count}"])
    bench.record(f"start {count}, with their loads", seconds=timed(lambda: start("all=true")))
    wait_equal(alone, source, target)
    source.script("".join(f"UPDATE t{number} SET note = 'changed' WHERE id <= 10;" for number in range(count + 1)))
    wait_equal(alone, source, target)
    time.sleep(idle_seconds / 4)

    groups = {
        "a fleet task, idle": [psutil.Process(task["pid"]) for task in server.call("GET", "/tasks")],
        "tailrace run, idle": [psutil.Process(alone.process.pid)],
        "the server": [psutil.Process(server.command.process.pid)],
    }
    record_idle(bench, groups, idle_seconds)
    # The difference is what being watched costs a task.
    server.crash()
    record_idle(bench, {"a fleet task, idle, with no server": groups["a fleet task, idle"]}, idle_seconds)
    server.start()
    start("all=true")
    listings = [timed(server.states) for _ in range(20)]
    bench.record(f"list {count}", median_ms=median(listings) * 1e3, worst_ms=max(listings) * 1e3)
    bench.record(f"bulk stop of {count // 2}", seconds=timed(lambda: server.call("POST", "/bulk/stop?tag=half")))
    assert set(server.states(tag="half").values()) == {"stopped"}
    bench.record(f"bulk start of {count // 2}", seconds=timed(lambda: start("tag=half")))
