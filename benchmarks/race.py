"""The subscription and Tailrace do the same work, one after another, and every copy is checked."""

from functools import partial

from benchmarks.subscription import Subscription
from benchmarks.usage import measure_catch_up, measure_until
from benchmarks.workloads import wait_until_current
from tests.harness.compare import assert_equal

INTO_POSTGRES = "Tailrace into PostgreSQL"
INTO_DUCKDB = "Tailrace into DuckDB"
RATIO = "speed_against_subscription"
CHANGES = "SELECT sum(n_tup_ins + n_tup_upd + n_tup_del)::bigint FROM pg_stat_user_tables"


class Race:
    def __init__(self, bench, workload, duckdb=False):
        self._bench = bench
        self._workload = workload
        self._source = workload.source(bench)
        self._subscription = Subscription(self._source, bench.postgres_target())
        self._targets = {INTO_POSTGRES: bench.postgres_target()}
        if duckdb:
            self._targets[INTO_DUCKDB] = bench.duckdb_target()
        self._tasks = {label: bench.task(self._source, target) for label, target in self._targets.items()}
        self._copies = [self._subscription.target, *self._targets.values()]
        self._changes_so_far = 0

    def load(self, name=""):
        self._heat(self._subscription.load, lambda label: measure_catch_up(self._tasks[label]), name)

    def drain(self, until_caught_up=False, name=""):
        """The clock stops when a commit made after the backlog is visible, or else when the command has exited."""
        self._workload.add_backlog(self._bench, self._source)
        arrival = partial(wait_until_current, self._source, self._workload.last_row(self._source))

        def measure(label):
            # Nobody else can watch a DuckDB file while the task writes it.
            if until_caught_up or label == INTO_DUCKDB:
                return measure_catch_up(self._tasks[label])
            return measure_until(self._tasks[label], partial(arrival, self._targets[label]))

        self._heat(partial(self._subscription.drain, arrival), measure, name)

    def _heat(self, native_work, measure, name=""):
        bench = self._bench
        bench.settle(self._source, *self._copies)
        native = native_work()
        self._subscription.stop()
        bench.record(f"{name}PostgreSQL's subscription", **native)
        changes = self._source.value(CHANGES) - self._changes_so_far
        self._changes_so_far += changes
        for label in self._tasks:
            bench.settle(*self._copies)
            usage = measure(label)
            usage["rows_per_CPU_second"] = int(changes / usage["CPU_seconds"])
            bench.record(name + label, **usage, **{RATIO: native["seconds"] / usage["seconds"]})

    def check(self):
        # The last commit that stopped a clock has yet to reach the other copies.
        self._subscription.drain(partial(wait_until_current, self._source, "SELECT true"))
        self._subscription.stop()
        for task in self._tasks.values():
            task.catch_up()
        for copy in self._copies:
            assert_equal(self._source, copy)


def race(bench, workload, duckdb=False):
    """Times the drain of the workload's backlog, or its load if it has none."""
    contest = Race(bench, workload, duckdb)
    contest.load()
    if workload.backlog:
        contest.drain()
    contest.check()
