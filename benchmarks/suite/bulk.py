"""Draining a backlog of inserts, 10,000 to a transaction."""

from benchmarks.race import race
from benchmarks.workloads import BULK


def run(bench):
    race(bench, BULK, duckdb=True)
