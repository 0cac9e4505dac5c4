"""Runs the loads that start together, in a thread of their own."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing

from tailrace.engine.capture.spill import SpillFiles
from tailrace.engine.context import Context
from tailrace.engine.load.load_folders import LocalLoadFolder
from tailrace.engine.load.order import FinishedLoad, LoadResources
from tailrace.engine.load.readings import Readings
from tailrace.engine.load.small_tables import SmallTables, small_groups
from tailrace.engine.load.table_load import TableLoad
from tailrace.engine.tuning.parallelism import LoadParallelism
from tailrace.model.target import Target

_TIDY_SECONDS = 1


class LoadGroup:
    def __init__(self, loads: Sequence[TableLoad], wake: Callable[[], None]) -> None:
        self._loads = loads
        self._wake = wake

    def run(self, context: Context, target: Target, parallelism: LoadParallelism, folder: LocalLoadFolder) -> None:
        # A load that resumes keeps the log from being released until it runs, so it waits for no other.
        resuming = [load for load in self._loads if load.order.resumes]
        fresh = [load for load in self._loads if not load.order.resumes]
        with (
            closing(Readings(context, True, self._is_wanted)) as snapshots,
            closing(Readings(context, False, self._is_wanted)) as readings,
            ThreadPoolExecutor(parallelism.most_threads) as parts,
            ThreadPoolExecutor(max(parallelism.threads, len(resuming))) as tables,
        ):
            spill = SpillFiles(context.home.folder)
            resources = LoadResources(
                context, target, snapshots, readings, parts, parallelism, spill, folder, self._wake
            )
            running = {tables.submit(load.run, resources) for load in resuming}
            # The pool works in order, so a group has started before any of its tables waits for it.
            groups: dict[str, Future[dict[str, FinishedLoad]]] = {}
            for orders in small_groups([load.order for load in fresh], resources):
                group = tables.submit(SmallTables(orders, resources, self._is_wanted).load)
                groups |= {order.name: group for order in orders}
            grouped = [load for load in fresh if load.order.name in groups]
            alone = [load for load in fresh if load.order.name not in groups]
            for load in [*grouped, *alone]:
                running.add(tables.submit(load.run, resources, groups.get(load.order.name)))
            while running := wait(running, _TIDY_SECONDS).not_done:
                snapshots.tidy()
                readings.tidy()

    def _is_wanted(self) -> bool:
        return not all(load.is_cancelled or load.result.done() for load in self._loads)
