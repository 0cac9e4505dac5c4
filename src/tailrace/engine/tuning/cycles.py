"""Chooses the size of a target's cycles and how they are applied, from what is measured. See docs/guides/tuning.md."""

import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from pydantic import ByteSize

from tailrace.engine.tuning.choice import Choice
from tailrace.model.batch import Batch, Op
from tailrace.model.settings import Tuning

OVERRIDDEN = "set in the task file"

_CYCLE_SECONDS = 2
_COMMIT_SHARE = 0.1
_FIRST_CYCLE_BYTES = 32 << 20
_MOST_CYCLE_BYTES = 256 << 20
_WRITE_BYTES = 16 << 20
_MEASURABLE_BYTES = 1 << 20
"""A smaller cycle says nothing about the target's speed."""
_MEASURABLE_UPDATES = 2000
_RETRIAL_BATCHES = 25
_RECENT_SECONDS = 10


@cache
def memory() -> int:
    """Returns the bytes of memory that the machine has, or that the container may use."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_bytes()))
    return min(limits)


def size(nbytes: float) -> str:
    return ByteSize(nbytes).human_readable(decimal=True, separator=" ")


def write_bytes() -> int:
    """Returns how many bytes a cycle gathers before it writes."""
    return min(_WRITE_BYTES, memory() // 64)


def _moving_average(known: float | None, new: float) -> float:
    return new if known is None else (known + new) / 2


@dataclass
class _Trials:
    """Holds the timings of the two ways to update one table: merging rows and replacing them."""

    seconds_per_row: dict[str, float] = field(default_factory=dict)
    count: int = 0

    @property
    def ranked(self) -> list[str]:
        """Lists the ways, quickest first. A way that has not been timed counts as the quickest."""
        return sorted(("merge", "replace"), key=lambda way: self.seconds_per_row.get(way, 0))


class Tuner:
    """Tunes one target. Only the applier's thread measures and asks, but any thread may read the choices."""

    def __init__(self, target: str, overrides: Callable[[], Tuning], replaces_unseen: bool) -> None:
        self._target = target
        self._overrides = overrides
        self._replaces_unseen = replaces_unseen
        self._speed: float | None = None
        self._commit_seconds = 0.0
        self._last_cycle = "no cycle has run yet"
        self._behind_at = -float("inf")
        self._forced_at = -float("inf")
        self._trials: dict[str, _Trials] = defaultdict(_Trials)
        self._applied = ("append", "nothing has been written yet")

    def _automatic_cycle_size(self) -> tuple[int, str]:
        """Returns the size in bytes that the measurements suggest, and the reason for it."""
        most = min(memory() // 32, _MOST_CYCLE_BYTES)
        if self._speed is None:
            return min(_FIRST_CYCLE_BYTES, most), "the target's speed is not known yet"
        seconds = max(_CYCLE_SECONDS, self._commit_seconds / _COMMIT_SHARE)
        if self._speed * seconds > most:
            return most, f"the target takes {size(self._speed)} a second, and memory allows no more"
        reason = f"the target takes {size(self._speed)} a second, and commits in {self._commit_seconds * 1e3:,.0f} ms"
        # Each write costs time for every table in it. Smaller ones would make the target seem slower still.
        return max(int(self._speed * seconds), write_bytes()), reason

    @property
    def cycle_bytes(self) -> int:
        """A cycle without a window takes what has arrived, up to the first transaction boundary past this."""
        return self._overrides().cycle_size or self._automatic_cycle_size()[0]

    def cycled(self, nbytes: int, rows: int, seconds: float, commit_seconds: float, behind: bool) -> None:
        self._commit_seconds = _moving_average(self._commit_seconds, commit_seconds)
        if nbytes >= _MEASURABLE_BYTES:
            self._speed = _moving_average(self._speed, nbytes / seconds)
        if behind:
            self._behind_at = time.monotonic()
        state = "changes were queuing" if behind else "that was all that had arrived"
        self._last_cycle = f"the last cycle took {rows:,} changes of {size(nbytes / max(rows, 1))}, and {state}"

    @contextmanager
    def applying(self, table: str, batch: Batch) -> Iterator[bool]:
        """Times the write of a batch to a mirror, and says whether it should replace the rows that it updates."""
        updates = int(batch.is_op(Op.UPDATE).sum())
        trials = self._trials[table]
        measurable = updates >= max(_MEASURABLE_UPDATES, len(batch) // 4)
        way, reason = self._automatic_method(batch, trials if measurable else None)
        if updates and (forced := self._overrides().apply):
            if forced != way or self._replaces_unseen:
                self._forced_at = time.monotonic()
            way = forced
        self._applied = (way, f"the last batch, for {table}, {reason}")
        started = time.monotonic()
        yield way == "replace"
        if measurable:
            seconds = (time.monotonic() - started) / len(batch)
            trials.seconds_per_row[way] = _moving_average(trials.seconds_per_row.get(way), seconds)
            trials.count += 1

    def _automatic_method(self, batch: Batch, trials: _Trials | None) -> tuple[str, str]:
        if not batch.has_old.any():
            return "append", "had only inserts"
        if not trials or not self._replaces_unseen:
            return "merge", "had updates or deletes"
        best, other = trials.ranked
        if best not in trials.seconds_per_row:
            return best, "had many updates, and this way was to be timed"
        if trials.count % _RETRIAL_BATCHES == 0:
            return other, "had many updates, and this way was to be timed again"
        ratio = trials.seconds_per_row[other] / trials.seconds_per_row[best]
        return best, f"had many updates, which take {ratio:.1f} times as long by {other}"

    def choices(self) -> list[Choice]:
        overrides = self._overrides()
        own, reason = self._automatic_cycle_size()
        now = time.monotonic()
        cycle = Choice("cycle_size", size(own), f"{reason}; {self._last_cycle}", self._target)
        if wanted := overrides.cycle_size:
            slows = 2 * wanted < own and now - self._behind_at < _RECENT_SECONDS
            reason = f"{OVERRIDDEN}, in place of {size(own)}; {self._last_cycle}"
            cycle = Choice(cycle.name, size(wanted), reason, self._target, slows)
        apply = Choice("apply", *self._applied, self._target)
        if overrides.apply:
            slows = now - min(self._behind_at, self._forced_at) < _RECENT_SECONDS and self._is_slower(overrides.apply)
            apply = Choice(apply.name, overrides.apply, OVERRIDDEN, self._target, slows)
        return [cycle, apply]

    def _is_slower(self, way: str) -> bool:
        if not self._replaces_unseen:
            return way == "replace"
        timed = [trials for trials in list(self._trials.values()) if len(trials.seconds_per_row) > 1]
        return any(trials.ranked[0] != way for trials in timed)
