"""A load from one exact snapshot, by the target's loader or as batches. After a failure it starts again."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from tailrace.engine.load.order import FinishedLoad, LoadOrder, LoadResources
from tailrace.engine.load.pace import Pace
from tailrace.engine.tables.bad_rows import refuse_bad_rows
from tailrace.engine.tuning.metered import MeteredSnapshot, Piece
from tailrace.model.batch import Packed, Rows
from tailrace.model.checkpoint import Counts, Rejection
from tailrace.model.errors import BadRow, Stopped, TailraceError
from tailrace.model.failpoints import failpoint
from tailrace.model.source import Snapshot
from tailrace.model.target import Loader
from tailrace.shape.shape import Memory, Outcome


class SnapshotLoad:
    def __init__(self, order: LoadOrder, resources: LoadResources, pace: Pace, loader: Loader | None) -> None:
        self.mark = ""
        """This is the snapshot's. It is empty until that has been taken."""
        self._order = order
        self._resources = resources
        self._pace = pace
        self._loader = loader
        self._pieces: list[Callable[[], Rows]] = []
        """Without a loader, the rows wait on disk."""
        self._memory = Memory()
        self._outcomes: list[Outcome] = []

    def run(self) -> FinishedLoad:
        order = self._order
        with self._resources.snapshots.lend() as reading:
            self.mark = reading.through
            self._copy(MeteredSnapshot(reading.snapshot, self._pace.note))
        if self._loader:
            self._loader.finish()
        self._refuse_bad_rows()
        counts = Counts()
        for outcome in self._outcomes:
            counts.add(outcome.counts)
        return FinishedLoad(
            name=order.name,
            shape=order.shape,
            evolution=order.evolution,
            replacing=order.replacing,
            mark=self.mark,
            time=reading.time,
            loader=self._loader,
            batches=() if self._loader else order.batches(self._pieces, self.mark, reading.time),
            memory=self._memory,
            counts=counts,
            rejected=self._rejected(),
            finished_at=time.monotonic(),
        )

    def discard(self) -> None:
        """Cleans up, joined or not."""
        if self._loader:
            with suppress(TailraceError):
                self._loader.discard()
        self._loader = None

    def _rejected(self) -> list[Rejection]:
        return [rejection for outcome in self._outcomes for rejection in outcome.rejected]

    def _refuse_bad_rows(self) -> None:
        refuse_bad_rows(self._rejected(), self._order.quarantines)

    def _copy(self, snapshot: Snapshot) -> None:
        if self._pass_through(snapshot):
            return
        parts, self._memory = self._order.shape.read(snapshot, self._outcomes)
        self._copy_parts(parts, self._write)

    def _pass_through(self, snapshot: Snapshot) -> bool:
        """Copies the engine's own bytes, where the types match and nothing is shaped. Returns whether that worked."""
        loader = self._loader
        shape = self._order.shape
        if not loader or not loader.packing or not shape.unchanged:
            return False
        parts = snapshot.packed_parts(shape.table, shape.unchanged, loader.packing)
        if not parts:
            return False

        def write(rows: Packed) -> None:
            loader.write_packed(rows)
            self._outcomes.append(Outcome(Counts(read=len(rows), written=len(rows))))

        try:
            self._copy_parts(parts, write)
        except BadRow:
            # Only rows in text can be told apart, so the load starts again that way.
            self.discard()
            self._pace.failed.clear()
            self._pace.rows_read = 0
            self._outcomes = []
            self._loader = self._resources.target.loader(self._order.evolution)
            return False
        return True

    def _copy_parts(self, parts: Sequence[Callable[[], Iterator[Piece]]], write: Callable[[Piece], None]) -> None:
        resources = self._resources

        def copy(part: Callable[[], Iterator[Piece]]) -> None:
            try:
                with resources.parallelism.turn(resources):
                    self._pace.require_wanted()
                    for rows in filter(len, part()):
                        write(rows)
                        failpoint("load.rows")
                        self._refuse_bad_rows()
            except BaseException:
                self._pace.failed.set()
                raise

        futures = [resources.pool.submit(copy, part) for part in parts]
        errors = [error for future in futures if (error := future.exception())]
        if errors:
            # The other parts stopped only because one had failed.
            raise next((error for error in errors if not isinstance(error, Stopped)), errors[0])

    def _write(self, rows: Rows) -> None:
        if not self._loader:
            self._pieces.append(self._resources.spill.put(rows))
            return
        try:
            written = self._loader.write(rows, isolate=False)
        except BadRow:
            written = self._loader.write(rows, isolate=True)
        self._outcomes.append(Outcome(Counts(written=written.rows), written.rejected))
