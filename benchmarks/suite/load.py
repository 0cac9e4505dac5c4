"""Copying a table's existing rows."""

from benchmarks.race import race
from benchmarks.workloads import LOAD


def run(bench):
    race(bench, LOAD, duckdb=True)
