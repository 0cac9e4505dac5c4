"""Keeps the reading of the source's tables to the user's rate. See docs/guides/tuning.md."""

import math
import threading
import time
from collections.abc import Callable

from tailrace.engine.tuning.choice import Choice
from tailrace.engine.tuning.cycles import OVERRIDDEN, size
from tailrace.model.settings import Tuning

_POLL_SECONDS = 0.05
_RECENT_SECONDS = 2


class Throttle:
    """Shared by all that reads the source's tables."""

    def __init__(self, overrides: Callable[[], Tuning]) -> None:
        self._overrides = overrides
        self._owed_bytes = 0.0
        self._paid_at = time.monotonic()
        self._waited_at = -math.inf
        self._lock = threading.Lock()

    def spend(self, nbytes: int, check: Callable[[], object]) -> None:
        """Waits until so many bytes more are within the rate. `check` raises to end the wait."""
        while self._owes(nbytes):
            nbytes = 0
            self._waited_at = time.monotonic()
            check()
            time.sleep(_POLL_SECONDS)

    def _owes(self, more: int) -> bool:
        with self._lock:
            rate = self._overrides().load_rate
            now = time.monotonic()
            if rate:
                # Up to a second spent on reading and writing counts as waited.
                self._owed_bytes = max(self._owed_bytes - rate * (now - self._paid_at), -rate) + more
            else:
                self._owed_bytes = 0
            self._paid_at = now
            return self._owed_bytes > 0

    def choice(self) -> Choice:
        if rate := self._overrides().load_rate:
            slows = time.monotonic() - self._waited_at < _RECENT_SECONDS
            return Choice("load_rate", f"{size(rate)} a second", OVERRIDDEN, None, slows)
        return Choice("load_rate", "unlimited", "no rate is set")
