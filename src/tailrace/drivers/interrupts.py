"""Lets one thread call off the work that others are doing."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from weakref import WeakSet

from tailrace.model.errors import Stopped

AGAIN_SECONDS = 0.05
"""A cancellation that comes just before its statement is lost, so whoever waits for the work repeats it this often."""


class Interrupter:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._everyone = threading.Event()
        self._stopped: WeakSet[threading.Thread] = WeakSet()
        self._cancels: dict[object, tuple[threading.Thread, Callable[[], object]]] = {}

    @property
    def interrupted(self) -> bool:
        return self._everyone.is_set() or threading.current_thread() in self._stopped

    def check(self, pause: float = 0) -> None:
        """Sleeps for `pause`, and raises `Stopped` if this thread's work has been called off."""
        self._everyone.wait(pause)
        if self.interrupted:
            raise Stopped

    @contextmanager
    def cancelling(self, cancel: Callable[[], object]) -> Iterator[None]:
        """`cancel` breaks off what this thread waits for meanwhile. The error that it causes becomes `Stopped`."""
        with self._lock:
            self.check()
            self._cancels[token := object()] = threading.current_thread(), cancel
        try:
            yield
        except Exception:
            self.check()
            raise
        finally:
            with self._lock:
                del self._cancels[token]

    def interrupt(self, thread: threading.Thread | None = None) -> None:
        """For good. By default, every thread."""
        with self._lock:
            if thread:
                self._stopped.add(thread)
            else:
                self._everyone.set()
            for worker, cancel in list(self._cancels.values()):
                if thread in (None, worker):
                    with suppress(Exception):  # Each driver has its own, and the work then ends at its next check.
                        cancel()

    def end(self, thread: threading.Thread) -> None:
        """Interrupts it and waits for it."""
        while thread.is_alive():
            self.interrupt(thread)
            thread.join(AGAIN_SECONDS)
