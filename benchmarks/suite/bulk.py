"""Draining a backlog of inserts, 10,000 to a transaction."""

from benchmarks.race import race


def run(bench):
    race(bench, bench.orders(), backlog=f"CALL bulk({bench.rows})")
