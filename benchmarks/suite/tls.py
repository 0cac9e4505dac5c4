"""Draining the backlog of inserts, with TLS on every connection."""

from benchmarks.race import race
from benchmarks.workloads import BULK


def run(bench):
    bench.tls = True
    race(bench, BULK)
