"""Work that goes on beside a test."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager


@contextmanager
def repeating(step, interval):
    """Calls `step()` over and over in a thread. Yields a function that raises its failure, as does leaving."""
    finished = threading.Event()

    def loop():
        while not finished.wait(interval):
            step()

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(loop)
        try:
            yield lambda: future.done() and future.result()
        finally:
            finished.set()
        future.result()
