"""How long the source will keep the log that a task needs."""

import time
from collections import deque
from collections.abc import Mapping

from tailrace.engine.apply.applier import Applier
from tailrace.engine.capture.spool import Spool
from tailrace.model.position import Position
from tailrace.model.source import LogHealth

_SAMPLES = 120


def needed_from(spool: Spool, appliers: Mapping[str, Applier]) -> Position:
    """A restart empties the spool, so the log is needed from the slowest target's position, whatever is captured."""
    positions = (applier.status.checkpoint.oldest_position for applier in appliers.values())
    return min(filter(None, positions), default=spool.position)


class Headroom:
    """Turns bytes of headroom into time, at the rate at which the log has lately been written."""

    def __init__(self) -> None:
        self._written: deque[tuple[float, int]] = deque(maxlen=_SAMPLES)

    def seconds(self, health: LogHealth) -> float | None:
        if health.written_bytes is not None:
            self._written.append((time.monotonic(), health.written_bytes))
        if health.headroom_bytes is None or health.headroom_seconds is not None or not self._written:
            return health.headroom_seconds
        if health.headroom_bytes <= 0:
            return 0
        then, before = self._written[0]
        now, after = self._written[-1]
        return health.headroom_bytes * (now - then) / (after - before) if after > before else None
