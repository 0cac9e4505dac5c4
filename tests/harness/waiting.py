"""Waiting for something to become true."""

import time


def wait_until(condition, what, *, timeout=60, interval=0.05):
    """Returns the first true value of `condition()`. `what` names it, and may be a function called on failure."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"Waited {timeout} s for {what() if callable(what) else what}")
        time.sleep(interval)
    return value
