"""What a load is asked to do, what it works with, and what it hands to the cycle that joins it."""

import hashlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from tailrace.engine.capture.spill import SpillFiles
from tailrace.engine.context import Context
from tailrace.engine.load.load_folders import LocalLoadFolder
from tailrace.engine.load.readings import Readings
from tailrace.engine.tuning.parallelism import LoadParallelism
from tailrace.model.batch import Batch, Op, Rows
from tailrace.model.checkpoint import Counts, LoadState, Rejection, to_json
from tailrace.model.destination import Evolution
from tailrace.model.errors import Stale
from tailrace.model.scope import Doubt
from tailrace.model.target import Loader, Target
from tailrace.shape.shape import Memory, Shape


class StartAgain(Stale):
    """The rows that have been copied so far are of no use."""


@dataclass(frozen=True)
class LoadOrder:
    """What is to be loaded, and how."""

    name: str
    shape: Shape
    evolution: Evolution
    merges: bool
    """Every row is written as a batch and none is removed, since applications write the target's table too."""
    replacing: bool
    """The target may have rows of this table already."""
    quarantines: bool
    resumes: LoadState | None = None

    @property
    def fingerprint(self) -> str:
        """Two orders with the same one make the same rows of the same source table."""
        text = f"{self.shape.fingerprint} {self.quarantines} {to_json(self.evolution.new)}"
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def batches(
        self, pieces: Sequence[Callable[[], Rows]], mark: str, time: int, is_first: bool = True
    ) -> list[Callable[[], Batch]]:
        """Returns shaped rows as a cycle writes them. The load's first come after a truncate, if rows may be there."""

        def batch(op: Op, read: Callable[[], Rows]) -> Batch:
            return Batch.of(self.shape.table.id, op, read(), mark, time)

        batches: list[Callable[[], Batch]] = []
        if is_first and self.replacing and not self.merges:
            batches.append(partial(batch, Op.TRUNCATE, lambda: Rows(1)))
        batches.extend(partial(batch, Op.LOAD, read) for read in pieces)
        return batches


@dataclass(frozen=True, eq=False)
class LoadResources:
    """What the loads that start together share."""

    context: Context
    target: Target
    snapshots: Readings
    """These are exact."""
    readings: Readings
    pool: ThreadPoolExecutor
    parallelism: LoadParallelism
    spill: SpillFiles
    local_folder: LocalLoadFolder
    wake: Callable[[], None]
    """This tells the applier that there is something to write."""


@dataclass(frozen=True)
class Instalment:
    """What makes a `FinishedLoad` one of several that a table gets, each in a cycle of its own."""

    state: LoadState
    """The load stands here once the instalment is committed."""
    is_first: bool
    changes: Sequence[Callable[[], Batch]]
    """These are to the rows of earlier instalments. They are in the source's columns, and come before the rows."""

    @property
    def is_last(self) -> bool:
        return self.state.sent_below is None


@dataclass(frozen=True)
class FinishedLoad:
    """A table's rows as of `mark`, in a loader or in batches, and unseen on the target until a cycle joins them."""

    name: str
    shape: Shape
    evolution: Evolution
    replacing: bool
    mark: str
    time: int
    loader: Loader | None
    batches: Sequence[Callable[[], Batch]]
    memory: Memory
    counts: Counts
    rejected: Sequence[Rejection]
    finished_at: float
    doubts: Sequence[Doubt] = ()
    """The source raised these while the table was loading."""
    instalment: Instalment | None = None
