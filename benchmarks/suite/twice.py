"""Two backlogs in a row, each drained by a `run --until-caught-up`, so that neither can leave work to the other."""

from benchmarks.race import Race
from benchmarks.workloads import BULK, OLTP


def run(bench):
    for name, workload in {"bulk": BULK, "oltp": OLTP}.items():
        race = Race(bench, workload)
        race.load(name=f"{name}, load: ")
        race.drain(until_caught_up=True, name=f"{name}, first: ")
        race.drain(until_caught_up=True, name=f"{name}, second: ")
        race.check()
