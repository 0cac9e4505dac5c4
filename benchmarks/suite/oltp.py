"""Draining a backlog of small transactions that insert, update and delete."""

from benchmarks.race import race


def run(bench):
    race(bench, bench.orders(bench.rows), backlog=f"CALL oltp({bench.rows})")
