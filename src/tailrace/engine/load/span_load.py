"""A load that can stop and go on: it needs no exact snapshot, and holds none for long.

1. The table is copied in spans, under a new reading whenever the last has grown old or the task has restarted.
2. Meanwhile the keys that the log touches are noted on the target. Every other row is the same in all the readings,
   and in the same span, so it is copied exactly once.
3. The noted keys are read again, in rounds. The last round takes the rows that changed during its own reading from
   the log, which makes the copy exact at that reading's position.
"""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace

from tailrace.engine.load.changed_rows import Changes, read_changes
from tailrace.engine.load.ledger import Ledger, Note
from tailrace.engine.load.order import FinishedLoad, LoadOrder, LoadResources, StartAgain
from tailrace.engine.load.pace import Pace
from tailrace.engine.load.readings import READING_SECONDS, Reading
from tailrace.engine.load.sealing import seal_for
from tailrace.engine.load.spans import Spans, write_shaped
from tailrace.engine.tables.bad_rows import refuse_bad_rows
from tailrace.engine.tables.doubts import add_doubts
from tailrace.model.batch import Rows
from tailrace.model.checkpoint import LoadState
from tailrace.model.errors import BadRow, Side, TableError, arising_at
from tailrace.model.failpoints import failpoint
from tailrace.model.position import Position
from tailrace.model.resumable import ResumableLoader
from tailrace.model.row_sets import distinct, is_among
from tailrace.model.schema import ORDERED_KINDS, Kind
from tailrace.model.scope import rows_with
from tailrace.shape.masks import ColumnMask
from tailrace.shape.shape import Memory, Shape

log = logging.getLogger(__name__)

_KEY_KINDS = ORDERED_KINDS | {Kind.TEXT, Kind.UUID, Kind.BINARY, Kind.BOOL, Kind.TIME}
"""Every source can find a row by the text of such a value."""
_NOTE_SECONDS = 30
_NOTE_BYTES = 32 << 20
"""Keys are noted this often, or once the spool has this much for the load."""
_WORTH_NOTING_BYTES = 256 << 10
_LEAST_NOTE_SECONDS = 1
"""Once the spool has enough to be worth a commit, they are noted as often as this."""
_RECENT_BYTES = 128 << 20
_KEYS_PER_NOTE = 50_000
_KEYS_PER_ROUND = 200_000
_MOST_KEYS_PER_ROUND = 5_000_000
_KEYS_PER_SCAN = 2_000_000
"""Before a table has its index, each removal reads all of it."""
_LOOK_SECONDS = 0.25
_SPOOL_LOOK_SECONDS = 0.005


def suits_spans(shape: Shape) -> bool:
    """Each row must follow from one source row alone, and be known on both sides by the same key."""
    table = shape.table
    if not table.key or table.inexact or shape.rekeyed or shape.lookups or shape.aggregate:
        return False
    # An outdated row could break a second unique key.
    if table.primary_key and set(table.primary_key) != set(table.key):
        return False
    kinds = {column.type.kind for column in table.columns if column.name in table.key}
    kept = [name for name in table.key if name not in shape.computed and _keeps_apart(shape.masks.get(name))]
    is_same_key = {shape.names.get(name) for name in kept} == set(shape.destination.key)
    return kinds <= _KEY_KINDS and len(kept) == len(table.key) and is_same_key


def _keeps_apart(mask: ColumnMask | None) -> bool:
    return mask is None or mask.kind == "hash"


class SpanLoad:
    """One thread runs it. Others may read `state`."""

    def __init__(self, order: LoadOrder, resources: LoadResources, loader: ResumableLoader, pace: Pace) -> None:
        self._order = order
        self._resources = resources
        self._spool = resources.context.spool
        self._pace = pace
        self._key = order.shape.table.key
        self._ledger = Ledger(loader, seal_for(order.shape))
        self._state = order.resumes if order.resumes and order.resumes.token == loader.token else None
        if self._state and self._ledger.note_count < self._state.note_count:
            raise StartAgain("the target has lost a part of its load")
        if self._state:
            log.info("The load of %s goes on after %s rows.", order.name, f"{self._ledger.rows_read:,}")
        self._noted_at = time.monotonic()
        pace.rows_read = self._ledger.rows_read

    @property
    def state(self) -> LoadState | None:
        """What the table's state must say for the load to resume. It has no token until there is something to keep."""
        state = self._state
        if state is None:
            return None
        ledger = self._ledger
        token = ledger.loader.token if ledger.loader.is_kept else ""
        return replace(state, token=token, note_count=ledger.note_count, rows_read=ledger.rows_read)

    @property
    def _since(self) -> Position:
        assert self._state
        return self._state.since

    def run(self, pin: object) -> FinishedLoad:
        """The spool keeps the log for `pin`, from where the load begins."""
        ledger = self._ledger
        reading, may_repeat = self._copy(pin)
        self._note_through(reading.through)
        self._noting_meanwhile(lambda: self._finish(may_repeat))
        if ledger.unsettled:
            mark, taken_at = self._settle(reading)
        else:
            mark = self._since.mark
            taken_at = reading.time
        assert self._state
        order = self._order
        return FinishedLoad(
            name=order.name,
            shape=order.shape,
            evolution=order.evolution,
            replacing=order.replacing,
            mark=mark,
            time=taken_at,
            loader=ledger.loader,
            batches=(),
            memory=Memory(),
            counts=ledger.counts,
            rejected=ledger.rejected,
            finished_at=time.monotonic(),
            doubts=self._state.doubts,
        )

    # Copying.

    def _copy(self, pin: object) -> tuple[Reading, bool]:
        """Returns the last reading, and whether a row that moved may have been copied twice."""
        order = self._order
        ledger = self._ledger
        spans = Spans(order, self._resources, ledger, self._pace)
        after = ""
        with spans.stopping_on_failure():
            while True:
                is_first = self._state is None
                with self._resources.readings.lend(after, pin if is_first else None) as reading:
                    if is_first:
                        assert reading.log_start
                        table = order.shape.table
                        self._state = LoadState("", order.fingerprint, table, reading.after, reading.log_start)
                    may_repeat = not is_first and bool(ledger.storage)
                    spans.copy(reading, may_repeat, self._note_beside_spans)
                if spans.are_copied:
                    return reading, may_repeat
                after = reading.through

    def _finish(self, may_repeat: bool) -> None:
        ledger = self._ledger
        if may_repeat:
            groups = list(ledger.unsettled_in_groups(_KEYS_PER_SCAN))
            ledger.loader.remove_repeated(self._on_target(ledger.keys(group)) for group in groups)
        ledger.loader.finish()

    def _on_target(self, keys: Rows) -> Rows:
        return self._order.shape.target_keys(distinct(keys, self._key))

    # Noting the keys that change.

    def _note_beside_spans(self) -> None:
        # A loader cannot begin to keep notes while its only span is open.
        if self._ledger.loader.is_kept:
            self._note_if_due()

    def _noting_meanwhile(self, work: Callable[[], None]) -> None:
        if not self._ledger.loader.is_kept:
            work()
            return
        with ThreadPoolExecutor(1) as pool:
            future = pool.submit(work)
            while wait([future], _LOOK_SECONDS).not_done:
                self._note_if_due()
            future.result()

    def _note_if_due(self) -> None:
        most_bytes = min(_NOTE_BYTES, self._spool.max_bytes / 4)
        waited = time.monotonic() - self._noted_at
        if waited > max(_LEAST_NOTE_SECONDS, self._ledger.loader.part_seconds):
            most_bytes = min(most_bytes, _WORTH_NOTING_BYTES)
        if waited > _NOTE_SECONDS or self._spool.bytes_after(self._since.mark) > most_bytes:
            self._note_next(None)

    def _note_through(self, mark: str) -> None:
        while self._since.mark < mark:
            self._pace.require_wanted()
            if not self._note_next(mark):
                time.sleep(_SPOOL_LOOK_SECONDS)

    def _note_next(self, limit: str | None) -> bool:
        """Notes the keys of the next stretch of the log. Returns whether the spool had any more of it."""
        end = self._spool.reach(self._since, _NOTE_BYTES, limit)
        if end == self._since:
            return False
        pieces: list[Rows] = []
        for changes in self._changes_through(end):
            self._take_doubts(changes)
            pieces.append(changes.keys)
            if sum(map(len, pieces)) >= _KEYS_PER_NOTE:
                self._note_keys(pieces)
                pieces = []
        self._note_keys(pieces)
        assert self._state
        self._state = replace(self._state, since=end)
        self._noted_at = time.monotonic()
        return True

    def _note_keys(self, pieces: Sequence[Rows]) -> None:
        if not any(map(len, pieces)):
            return
        keys = distinct(Rows.concat(pieces), self._key)
        for some in keys.in_pieces(_KEYS_PER_NOTE):
            self._ledger.add_keys(some)

    def _changes_through(self, end: Position) -> Iterator[Changes]:
        assert self._state
        return read_changes(self._resources.context, self._order.shape.need, self._since, end, self._state.began)

    def _take_doubts(self, changes: Changes) -> None:
        assert self._state
        doubts = add_doubts(self._state.doubts, changes.doubts, self._order.shape, None)
        self._state = replace(self._state, doubts=doubts)

    # Reading them again.

    def _settle(self, last: Reading) -> tuple[str, int]:
        """Returns the mark at which the copy is exact, and the time of that."""
        ledger = self._ledger
        most_keys = _KEYS_PER_ROUND
        left_over = None
        while True:
            # Catching up with a log that is far behind must not age the reading.
            with arising_at(Side.SOURCE):
                head = self._resources.context.source.head()
            self._note_through(head.mark)
            with self._resources.readings.lend(max(last.through, self._since.mark)) as reading:
                last = reading
                self._note_through(reading.after)
                left = sum(ledger.unsettled.values())
                if left_over is not None and left - left_over > most_keys / 2:
                    # A round has a fixed cost too, so larger ones may gain on the writes where these hardly do.
                    most_keys = min(2 * most_keys, _MOST_KEYS_PER_ROUND)
                settled, keys, pieces = self._read_notes_again(reading, most_keys)
                recent = self._recent_changes(reading) if len(settled) == len(ledger.unsettled) else None
                read = self._read_keys(reading, recent.keys, []) if recent else []
            self._replace(keys, pieces, settled)
            left_over = sum(ledger.unsettled.values())
            log.debug("The load of %s has read %d of %d changed keys again.", self._order.name, len(keys), left)
            failpoint("load.round")
            if recent and self._take_recent(recent, read):
                return reading.through, max(reading.time, recent.last_time)

    def _read_notes_again(self, reading: Reading, most_keys: int) -> tuple[list[int], Rows, list[Callable[[], Rows]]]:
        """Returns the oldest notes that there was time for, their keys, and the rows that the source has for them."""
        settled: list[int] = []
        pieces = []
        others: list[Rows] = []
        keys = Rows.from_tuples(self._key, [])
        for indices in self._ledger.unsettled_in_groups(min(_KEYS_PER_NOTE, most_keys)):
            new = distinct(self._ledger.keys(indices), self._key)
            new = new.take(~is_among(new, [keys], self._key))
            pieces += self._read_keys(reading, new, others)
            keys = Rows.concat([keys, new])
            settled += indices
            if sum(self._ledger.unsettled[index] for index in settled) >= most_keys or reading.age > READING_SECONDS:
                break
        # The target too may take 1.0 for 1.00, and remove the row of a key that is not among these.
        self._note_keys([other.take(~is_among(other, [keys], self._key)) for other in others])
        return settled, keys, pieces

    def _read_keys(self, reading: Reading, keys: Rows, others: list[Rows]) -> list[Callable[[], Rows]]:
        """Returns exactly the rows with these keys, on disk, so that the reading need not wait for the target.

        `others` gains the keys that the source takes for the same, although they are spelled otherwise.
        """
        shape = self._order.shape
        pieces = []
        for some in keys.in_pieces(reading.snapshot.most_values):
            scope = rows_with(self._key, some.to_tuples(self._key))
            with arising_at(Side.SOURCE):
                parts = reading.snapshot.parts_in(shape.table, shape.need.columns, scope)
            if parts is None:
                raise TableError(f"The source cannot find the rows of {shape.table.name} by their key.")
            for rows in self._pace.read(parts):
                is_exact = is_among(rows, [some], self._key)
                pieces.append(self._resources.spill.put(rows.take(is_exact)))
                others.append(rows.select(self._key).take(~is_exact))
        return pieces

    def _recent_changes(self, reading: Reading) -> Changes | None:
        """Returns the changes that the reading may or may not have, or None if there are too many to hold."""
        deadline = reading.opened_at + READING_SECONDS
        if not self._spool.wait_until_captured(reading.through, self._pace.require_wanted, deadline):
            return None
        parts = []
        nbytes = 0
        for changes in self._changes_through(reading.snapshot.position):
            parts.append(changes)
            nbytes += sum(batch.nbytes for batch in changes.batches)
            if nbytes > _RECENT_BYTES:
                return None
        return Changes.concat(self._order.shape.need, parts)

    def _take_recent(self, recent: Changes, read: Sequence[Callable[[], Rows]]) -> bool:
        """Returns whether the copy is now exact. If not, the next round notes these changes as any others."""
        if recent.batches:
            empty = Rows.from_tuples(self._order.shape.need.columns, [])
            rows = recent.rows_after(Rows.concat([empty, *(piece() for piece in read)]))
            if rows is None:
                return False
            self._replace(recent.keys, [lambda: rows], [])
        self._take_doubts(recent)
        return True

    def _replace(self, keys: Rows, pieces: Sequence[Callable[[], Rows]], settled: Sequence[int]) -> None:
        def rows() -> Iterator[Rows]:
            return (found for piece in pieces if len(found := piece()))

        def attempt(isolate: bool) -> Note:
            self._pace.require_wanted()
            with self._ledger.loader.part() as part:
                part.remove(self._on_target(keys))
                outcome = write_shaped(part, rows(), self._order, isolate, may_repeat=False)
                note = Note(rejected=tuple(outcome.rejected), settled=tuple(settled))
                if self._order.quarantines or not note.rejected:
                    self._ledger.commit(part, note)
            return note

        if not len(keys):
            return
        try:
            note = attempt(isolate=False)
        except BadRow:
            note = attempt(isolate=True)
        refuse_bad_rows(note.rejected, self._order.quarantines)
