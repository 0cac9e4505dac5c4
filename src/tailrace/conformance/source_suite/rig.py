"""The setting in which each test of a source begins."""

import threading
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from tailrace.conformance.source_suite.driver import Capability, SourceDriver
from tailrace.conformance.source_suite.follower import Follower, Row, load, publish
from tailrace.model.position import Position
from tailrace.model.schema import Table
from tailrace.model.source import Snapshot, Source


class Rig:
    """A task that has begun keeping the log of `items`, beside a table `others` that it does not take."""

    def __init__(self, driver: SourceDriver, stack: ExitStack) -> None:
        self.driver = driver
        self.stack = stack
        driver.create("items")
        driver.create("others")
        self.untouched = driver.footprint()
        self.source = self.open("conformance")
        (self.items,) = publish(self.source, "items")
        self.source.start_afresh()
        self.start = self.source.head()

    def open(self, task: str) -> Source:
        return self.stack.enter_context(closing(self.driver.open(task)))

    def has(self, capability: Capability) -> bool:
        return capability not in self.driver.lacks

    @property
    def shared_marks(self) -> bool:
        return self.has(Capability.TRANSACTIONS) and self.has(Capability.TRANSACTION_MARKS)

    def require(self, capability: Capability) -> None:
        if not self.has(capability):
            pytest.skip(f"This source has no {capability}.")

    def follow(self, after: Position | None = None, source: Source | None = None) -> Follower:
        follower = Follower(source or self.source, after or self.start, self.shared_marks)
        return self.stack.enter_context(closing(follower))

    def snapshot(self) -> Snapshot:
        return self.stack.enter_context(closing(self.source.snapshot()))

    def insert(self, *ids: int, table: str = "items") -> None:
        with self.driver.begin() as writer:
            writer.insert(table, [(id_, "x") for id_ in ids])

    def rows(self, table: Table) -> Counter[Row]:
        with closing(self.source.snapshot()) as snapshot:
            return load(snapshot, table)

    def meanwhile(self, step: Callable[[], None]) -> Callable[[], None]:
        """Repeats `step` in a thread, until the function returned is called."""
        done = threading.Event()

        def loop() -> None:
            while not done.wait(0.002):
                step()

        future = self.stack.enter_context(ThreadPoolExecutor(1)).submit(loop)
        self.stack.callback(done.set)

        def finish() -> None:
            done.set()
            future.result()

        return finish
