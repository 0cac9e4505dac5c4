"""Draining a backlog of 100 kB values, and of updates that leave them unchanged."""

from benchmarks.race import race
from benchmarks.workloads import LARGE_VALUES


def run(bench):
    race(bench, LARGE_VALUES)
