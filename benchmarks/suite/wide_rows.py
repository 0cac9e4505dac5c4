"""Draining a backlog of inserts and updates to a table of 300 columns."""

from benchmarks.race import race
from benchmarks.workloads import WIDE_ROWS


def run(bench):
    race(bench, WIDE_ROWS)
