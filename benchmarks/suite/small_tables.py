"""Draining a backlog of small transactions across 200 small tables."""

from benchmarks.race import race
from benchmarks.workloads import SMALL_TABLES


def run(bench):
    race(bench, SMALL_TABLES)
