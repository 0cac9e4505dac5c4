"""Copies one table's rows, ready for a cycle to join: in spans or instalments, or else from one exact snapshot."""

import threading
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace

from tailrace.engine.load.instalments import InstalmentLoad
from tailrace.engine.load.order import FinishedLoad, LoadOrder, LoadResources
from tailrace.engine.load.pace import Pace
from tailrace.engine.load.sealing import has_hashed_key
from tailrace.engine.load.snapshot_load import SnapshotLoad
from tailrace.engine.load.span_load import SpanLoad, suits_spans
from tailrace.engine.load.staged import staged_loader
from tailrace.model.checkpoint import Counts, LoadState
from tailrace.model.errors import Stopped, TailraceError, Transient
from tailrace.model.failpoints import failpoint
from tailrace.model.resumable import ResumableLoader


class TableLoad:
    """A load's threads own it. The applier's may call `cancel` and `committed`, and read `result` and properties."""

    def __init__(self, order: LoadOrder) -> None:
        self.order = order
        self.result: Future[FinishedLoad] = Future()
        self._cancelled = threading.Event()
        self._resources: LoadResources | None = None
        self._pace: Pace | None = None
        self._loader: ResumableLoader | None = None
        self._in_spans: SpanLoad | None = None
        self._in_instalments: InstalmentLoad | None = None
        self._from_snapshot: SnapshotLoad | None = None
        self._in_group: FinishedLoad | None = None

    @property
    def rows_read(self) -> int:
        if self._in_group:
            return self._in_group.counts.read
        if self._pace:
            return self._pace.rows_read
        return self.order.resumes.rows_read if self.order.resumes else 0

    @property
    def has_read(self) -> bool:
        return bool(self._in_group or (self._pace and self._pace.has_read))

    @property
    def part_seconds(self) -> float:
        """See `ResumableLoader.part_seconds`."""
        return self._loader.part_seconds if self._loader else 0

    @property
    def state(self) -> LoadState | None:
        """A load from one snapshot has none. See `SpanLoad.state`."""
        load = self._in_spans or self._in_instalments
        return load.state if load else None

    @property
    def offered(self) -> FinishedLoad | None:
        """An instalment that waits for its cycle. The last is the load's `result` instead."""
        return self._in_instalments.offered if self._in_instalments else None

    def committed(self, state: LoadState) -> None:
        """Learns that the instalment it offered is on the target."""
        assert self._in_instalments
        self._in_instalments.committed(state)

    @property
    def has_started_again(self) -> bool:
        """It was to resume an earlier load, and has found that it cannot."""
        if not self.order.resumes:
            return False
        if self._loader:
            return self._loader.token != self._earlier_token
        if self._in_instalments:
            return not self._in_instalments.is_resumed
        return self._from_snapshot is not None

    @property
    def mark(self) -> str:
        """The load needs the changes after this mark. It is empty until the source has been read."""
        if self.result.done() and not self.result.exception():
            return self.result.result().mark
        if state := self.state:
            return state.since.mark
        return self._from_snapshot.mark if self._from_snapshot else ""

    @property
    def is_cancelled(self) -> bool:
        return self._cancelled.is_set()

    def cancel(self, keep: bool = False) -> None:
        """Calls the load off, or cleans up after it has joined. A load that is running stops when it notices.

        With `keep`, what a later load can resume stays on the target.
        """
        self._cancelled.set()
        self.result.add_done_callback(lambda _: self._clean_up(keep))

    def run(self, resources: LoadResources, group: "Future[dict[str, FinishedLoad]] | None" = None) -> None:
        """`group` is a load of small tables, which may do this one's work."""
        self._resources = resources
        try:
            self._in_group = group.result().get(self.order.name) if group else None
            finished = self._in_group or self._load(resources)
            failpoint("load.finished")
            self.result.set_result(finished)
        except BaseException as error:
            if isinstance(error, Stopped):
                # Whoever ended the reading, rows are missing, so the load must not pass for complete.
                error = Transient(f"The load of {self.order.name} was interrupted.")
            self.result.set_exception(error)

    def _load(self, resources: LoadResources) -> FinishedLoad:
        order = self.order
        pace = Pace(resources, self._cancelled, self.rows_read)
        self._pace = pace
        pace.require_wanted()
        target = resources.target
        in_spans = not order.merges and suits_spans(order.shape)
        in_spans = in_spans and resources.context.source.loads_in_spans(order.shape.table)
        # The table's state has the key at which the next instalment begins, in clear.
        if in_spans and target.takes_instalments and not has_hashed_key(order.shape):
            self._in_instalments = InstalmentLoad(order, resources, pace)
            return self._in_instalments.run(pin=self)
        if in_spans and (loader := target.resumable_loader(order.evolution, self._earlier_token)):
            return self._load_in_spans(resources, loader, pace)
        bulk_loader = None if order.merges else target.loader(order.evolution)
        if in_spans and not bulk_loader:
            return self._load_staged(resources, pace)
        pace.rows_read = 0
        self._from_snapshot = SnapshotLoad(order, resources, pace, bulk_loader)
        return self._from_snapshot.run()

    def _load_in_spans(self, resources: LoadResources, loader: ResumableLoader, pace: Pace) -> FinishedLoad:
        self._loader = loader
        self._in_spans = SpanLoad(self.order, resources, loader, pace)
        return self._in_spans.run(pin=self)

    def _load_staged(self, resources: LoadResources, pace: Pace) -> FinishedLoad:
        order = self.order
        folder = resources.target.load_folder() or resources.local_folder
        loader = staged_loader(folder, resources.spill, order.shape.destination, self._earlier_token)
        finished = self._load_in_spans(resources, loader, pace)

        batches = order.batches(loader.pieces(), finished.mark, finished.time)
        # The cycle counts the rows as it writes them.
        assert self.state
        counts = Counts(read=self.state.rows_read, filtered=finished.counts.filtered)
        return replace(finished, loader=None, batches=batches, counts=counts)

    @property
    def _earlier_token(self) -> str:
        return self.order.resumes.token if self.order.resumes else ""

    def _clean_up(self, keep: bool) -> None:
        assert self._resources
        self._resources.context.spool.leave(self)
        with suppress(TailraceError):
            if self._in_group and self._in_group.loader:
                self._in_group.loader.discard()
            if self._from_snapshot:
                self._from_snapshot.discard()
            if self._loader and not (keep and self._loader.is_kept):
                self._loader.discard()
            if self._earlier_token and not self._loader and not keep:
                self._resources.target.discard_load(self._earlier_token)
                self._resources.local_folder.discard_load(self._earlier_token)
