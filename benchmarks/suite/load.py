"""Copying a table's existing rows."""

from benchmarks.race import race


def run(bench):
    race(bench, bench.orders(bench.rows))
