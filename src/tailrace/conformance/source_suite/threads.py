"""The part of the suite for sources which holds that no thread outlives the close of what started it."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from traceback import walk_stack
from unittest.mock import patch

import pytest

from tailrace.conformance.source_suite.rig import Rig
from tailrace.drivers import links
from tailrace.model.source import Snapshot, Source, Stream


class SourceThreads(list[threading.Thread]):
    def alive(self) -> set[threading.Thread]:
        return set(filter(threading.Thread.is_alive, self))


@contextmanager
def watching_threads() -> Iterator[SourceThreads]:
    """Notes the threads that a source, stream or snapshot starts, and those that they start. None may outlive it."""
    threads = SourceThreads()
    start = threading.Thread.start

    def noting(thread: threading.Thread) -> None:
        # That one serves the whole process, and ends by itself soon after the last connection.
        if thread.name == links.THREAD_NAME:
            return start(thread)
        callers = (frame.f_locals.get("self") for frame, _ in walk_stack(sys._getframe()))
        if threading.current_thread() in threads or any(isinstance(c, Source | Stream | Snapshot) for c in callers):
            threads.append(thread)
        return start(thread)

    with patch.object(threading.Thread, "start", noting):
        yield threads
    assert not threads.alive(), f"these outlived the source that started them: {threads.alive()}"


class ThreadConformance:
    @pytest.fixture(autouse=True)
    def threads(self) -> Iterator[SourceThreads]:
        with watching_threads() as threads:
            yield threads

    @pytest.mark.parametrize("closed", ["stream", "source"])
    def test_no_thread_outlives_close(self, rig: Rig, threads: SourceThreads, closed: str) -> None:
        before = threads.alive()
        follower = rig.follow()
        rig.insert(1)
        follower.catch_up()
        for _ in range(3):
            if not threads.alive() - before:
                follower.read()
        (follower if closed == "stream" else rig.source).close()
        assert threads.alive() <= (before if closed == "stream" else set()), f"a thread outlived the {closed}"
