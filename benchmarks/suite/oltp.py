"""Draining a backlog of small transactions that insert, update and delete."""

from benchmarks.race import race
from benchmarks.workloads import OLTP


def run(bench):
    race(bench, OLTP, duckdb=True)
