"""A load that its readers see arrive, as on Kafka. Each cycle commits a range of keys, and how far the load has come.

An instalment has the rows of the next range, and the logged changes to the rows that earlier instalments have sent.
Changes to rows that are still to come are left out, since those rows are read later. So every key gets one loaded row,
and then each of its changes. Only the source can say on which side of a range's end a key lies.
"""

import logging
import math
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tailrace.engine.load.changed_rows import Changes, read_changes
from tailrace.engine.load.order import FinishedLoad, Instalment, LoadOrder, LoadResources
from tailrace.engine.load.pace import Pace
from tailrace.engine.load.readings import READING_SECONDS, Reading
from tailrace.engine.tables.bad_rows import refuse_bad_rows
from tailrace.engine.tables.doubts import add_doubts
from tailrace.model.batch import Batch, Mask, Op, Rows, as_mask
from tailrace.model.checkpoint import Counts, LoadState
from tailrace.model.errors import Side, TableError, arising_at
from tailrace.model.failpoints import failpoint
from tailrace.model.position import Position
from tailrace.model.row_sets import is_among
from tailrace.model.scope import Doubt, Range, Scope
from tailrace.shape.shape import Memory, Outcome

log = logging.getLogger(__name__)

_FIRST_ROWS = 100_000
_FEWEST_ROWS = 100
_MOST_ROWS = 2_000_000
_SECONDS = 2
"""A crash repeats the instalment in progress, so each is sized to take about this long."""
_BACKLOG_BYTES = 32 << 20
"""With more of the log than this behind it, an instalment brings only changes."""
_SPOOL_LOOK_SECONDS = 0.005
_LOOK_SECONDS = 0.25


@dataclass
class _Logged:
    """What a stretch of the log has for an instalment."""

    of_sent_rows: list[Callable[[], Batch]] = field(default_factory=list)
    of_range: list[Batch] = field(default_factory=list)
    """The reading may or may not have these."""
    doubts: list[Doubt] = field(default_factory=list)


class InstalmentLoad:
    """One thread runs it. The applier's thread reads `state` and `offered`, and calls `committed`."""

    def __init__(self, order: LoadOrder, resources: LoadResources, pace: Pace) -> None:
        self.is_resumed = bool(order.resumes and order.resumes.sent_below is not None)
        self.state = order.resumes if self.is_resumed else None
        """It has no token until a cycle has committed it."""
        self.offered: FinishedLoad | None = None
        """This instalment waits for its cycle."""
        self._order = order
        self._resources = resources
        self._spool = resources.context.spool
        self._pace = pace
        self._table = order.shape.table
        self._rows = _FIRST_ROWS
        self._committed = threading.Event()
        pace.rows_read = self.state.rows_read if self.state else 0
        if self.state:
            log.info("The load of %s goes on after %s rows.", order.name, f"{pace.rows_read:,}")

    def committed(self, state: LoadState) -> None:
        self.state = state
        self.offered = None
        self._committed.set()

    def run(self, pin: object) -> FinishedLoad:
        """Returns the last instalment. The spool keeps the log for `pin` until the first is committed."""
        while True:
            self._pace.require_wanted()
            began_at = time.monotonic()
            rows_before = self._pace.rows_read
            prepared = self._prepare(pin)
            if prepared is None:
                self._pace.rows_read = rows_before
            elif prepared.instalment and not prepared.instalment.is_last:
                self._offer(prepared)
                if self._pace.rows_read > rows_before:
                    growth = min(_SECONDS / (time.monotonic() - began_at), 2)
                    self._rows = min(max(int(self._rows * growth), _FEWEST_ROWS), _MOST_ROWS)
            else:
                return prepared

    def _offer(self, instalment: FinishedLoad) -> None:
        self._committed.clear()
        self.offered = instalment
        self._resources.wake()
        while not self._committed.wait(_LOOK_SECONDS):
            self._pace.require_wanted()
        failpoint("load.span")

    def _prepare(self, pin: object) -> FinishedLoad | None:
        """Returns None if it has to be tried again, under a newer reading."""
        has_sent = bool(self.state and self.state.token)
        after = self.state.since.mark if self.state else ""
        with self._resources.readings.lend(after, None if has_sent else pin) as reading:
            if not has_sent:
                assert reading.log_start
                self.state = LoadState("", self._order.fingerprint, self._table, reading.after, reading.log_start)
            if self._await_capture(reading):
                return self._next_range(reading)
            return self._only_changes(reading)

    def _await_capture(self, reading: Reading) -> bool:
        """Returns whether the spool has the log as far as the reading, and not too much of it."""
        assert self.state
        while not self.state.token or self._spool.bytes_after(self.state.since.mark) <= _BACKLOG_BYTES:
            if self._spool.position.mark >= reading.through:
                return True
            self._pace.require_wanted()
            time.sleep(_SPOOL_LOOK_SECONDS)
            if self._spool.full or reading.age > READING_SECONDS:
                break
        return False

    def _only_changes(self, reading: Reading) -> FinishedLoad | None:
        state = self.state
        assert state
        through = self._spool.reach(state.since, _BACKLOG_BYTES, None)
        if not state.token or through == state.since:
            time.sleep(_LOOK_SECONDS)
            return None
        logged = self._logged(reading, through, None)
        return self._instalment(logged, [], [], replace(state, since=through), reading.time)

    def _next_range(self, reading: Reading) -> FinishedLoad | None:
        state = self.state
        assert state
        shape = self._order.shape
        through = self._spool.reach(state.since, math.inf, None)
        bounds = self._cut(reading, state.sent_below)
        logged = self._logged(reading, through, bounds)
        recent = Changes(shape.need, logged.of_range, ())
        recent_keys = recent.keys
        outdated = [Rows.from_tuples(shape.need.columns, [])]
        outcomes: list[Outcome] = []
        pieces: list[Callable[[], Rows]] = []

        def keep(rows: Rows) -> None:
            pieces.extend(map(self._resources.spill.put, filter(len, shape.rows([rows], Memory(), outcomes))))
            refuse_bad_rows(outcomes[-1].rejected, self._order.quarantines)
            failpoint("load.rows")

        for rows in self._read(reading, bounds):
            has_changed = is_among(rows, [recent_keys], self._table.key)
            outdated.append(rows.take(has_changed))
            keep(rows.take(~has_changed))
        if recent.batches:
            present = recent.rows_after(Rows.concat(outdated))
            if present is None:
                return None
            keep(present)
        state = replace(state, since=through, sent_below=bounds.high, rows_read=self._pace.rows_read)
        return self._instalment(logged, pieces, outcomes, state, max(reading.time, recent.last_time))

    def _cut(self, reading: Reading, low: str | None) -> Range:
        column = self._table.key[0]
        rest = Scope() if low is None else Scope((Range(column, low),))
        with arising_at(Side.SOURCE):
            return Range(column, low, reading.snapshot.cut(self._table, rest, column, self._rows))

    def _read(self, reading: Reading, bounds: Range) -> Iterator[Rows]:
        columns = self._order.shape.need.columns
        with arising_at(Side.SOURCE):
            if bounds.low is None and bounds.high is None:
                return self._pace.read(reading.snapshot.parts(self._table, columns))
            parts = reading.snapshot.parts_in(self._table, columns, Scope((bounds,)))
        if parts is None:
            raise TableError(f"The source cannot find a range of the rows of {self._table.name}.")
        return self._pace.read(parts)

    def _logged(self, reading: Reading, through: Position, bounds: Range | None) -> _Logged:
        state = self.state
        assert state
        logged = _Logged()
        for changes in read_changes(self._resources.context, self._order.shape.need, state.since, through, state.began):
            logged.doubts += changes.doubts
            for batch in changes.batches:
                if state.sent_below is not None:
                    sent = self._within(reading, batch, Range(self._table.key[0], None, state.sent_below))
                    logged.of_sent_rows += [self._resources.spill.put(sent)] if len(sent) else []
                if bounds and len(recent := batch.between(reading.after, through.mark)):
                    logged.of_range += filter(len, [self._within(reading, recent, bounds)])
        return logged

    def _within(self, reading: Reading, batch: Batch, bounds: Range) -> Batch:
        """Returns the changes to a range. An update that moves a row into it is an insert, and out of it a delete."""
        old = batch.old.column(bounds.column)
        new = batch.new.column(bounds.column)
        values = pc.unique(pa.concat_arrays([old.filter(batch.has_old), new.filter(batch.has_new)]))
        is_inside = np.ones(len(values), np.bool_)
        if bounds.low is not None:
            is_inside &= ~self._are_below(reading, values, bounds.low)
        if bounds.high is not None:
            is_inside &= self._are_below(reading, values, bounds.high)
        leaves = batch.has_old & as_mask(pc.is_in(old, values.filter(is_inside)))
        enters = batch.has_new & as_mask(pc.is_in(new, values.filter(is_inside)))
        crosses = batch.is_op(Op.UPDATE) & (enters != leaves)
        ops = np.where(crosses, np.where(enters, Op.INSERT, Op.DELETE), batch.ops)
        whole_new = batch.new.filled_from(batch.old, self._order.shape.need.columns)
        return replace(batch, ops=ops.astype(np.uint8), new=whole_new).take(enters | leaves)

    def _are_below(self, reading: Reading, values: pa.Array, bound: str) -> Mask:
        with arising_at(Side.SOURCE):
            return np.array(reading.snapshot.are_below(self._table, values.to_pylist(), bound), np.bool_)

    def _instalment(
        self,
        logged: _Logged,
        pieces: Sequence[Callable[[], Rows]],
        outcomes: Sequence[Outcome],
        state: LoadState,
        read_at: int,
    ) -> FinishedLoad:
        order = self._order
        is_first = not state.token
        state = replace(state, doubts=add_doubts(state.doubts, logged.doubts, order.shape, None))
        counts = Counts()
        for outcome in outcomes:
            counts.add(outcome.counts)
        instalment = Instalment(
            replace(state, token=state.token or secrets.token_hex(4)), is_first, logged.of_sent_rows
        )
        return FinishedLoad(
            name=order.name,
            shape=order.shape,
            evolution=order.evolution,
            replacing=order.replacing,
            mark=state.since.mark,
            time=read_at,
            loader=None,
            batches=order.batches(pieces, state.since.mark, read_at, is_first),
            memory=Memory(),
            counts=counts,
            rejected=[rejection for outcome in outcomes for rejection in outcome.rejected],
            finished_at=time.monotonic(),
            doubts=state.doubts if instalment.is_last else (),
            # A table that fits in one instalment joins as any other load does.
            instalment=None if is_first and instalment.is_last else instalment,
        )
