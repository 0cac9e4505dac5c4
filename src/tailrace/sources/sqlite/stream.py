"""Reads the change table in order, and prunes it."""

import time
from collections.abc import Sequence
from contextlib import closing, suppress
from sqlite3 import Connection

import numpy as np
import pyarrow as pa

from tailrace.model.batch import Batch, Chunk, Op, Rows
from tailrace.model.errors import TailraceError
from tailrace.model.position import Position
from tailrace.model.source import Stream
from tailrace.sources.shared.stale_rows import UNREADABLE, flagged, in_doubt, spell_apart
from tailrace.sources.sqlite.changetable import BEFORE_UPDATE, ChangeTable, Layout, mark, seq_of
from tailrace.sources.sqlite.database import Database, FileLocked
from tailrace.sources.sqlite.values import Record, gather, spell

_SEQ, _PROOF, _AT, _LAYOUT, _OP, _VALUES = range(6)
_UNIX_DAY = 2440587.5
_IDLE_SECONDS = 0.3
_POLL_SECONDS = 0.02
# Each pruning takes the write lock from the application, so a small one can wait.
_PRUNE_SECONDS = 10
_PRUNE_CHANGES = 10_000


class SqliteStream(Stream):
    def __init__(self, database: Database, log: ChangeTable, after: Position) -> None:
        self._database = database
        self._log = log
        self._layouts: dict[int, Layout] = {}
        self._read = after
        self._goal = after  # The end of a transaction, which may be several reads away.
        self._released: Position | None = None
        self._pruned: Position | None = None
        self._pruned_at = time.monotonic()
        with database.transaction() as connection:
            log.require(connection, after)

    def read(self, linger: float) -> Chunk:
        deadline = time.monotonic() + _IDLE_SECONDS
        while True:
            if self._read == self._goal:
                time.sleep(min(linger, _IDLE_SECONDS))
            with self._database.transaction() as connection:
                records = self._fetch(connection)
            if records or time.monotonic() > deadline:
                break
            time.sleep(_POLL_SECONDS)
        runs: dict[int, list[tuple[Record, Record]]] = {}
        old = None
        for record in records:
            if record[_OP] == BEFORE_UPDATE:
                old = record
            else:
                runs.setdefault(record[_LAYOUT], []).append((old or record, record))
                old = None
        # A table's later layout has the higher number.
        batches = [_batch(self._layouts[id_], *zip(*runs[id_], strict=True)) for id_ in sorted(runs)]
        return Chunk(batches, self._read if self._read == self._goal else None)

    def _fetch(self, connection: Connection) -> list[Record]:
        log = self._log
        after = seq_of(self._read)
        log.require(connection, self._read)
        if self._read == self._goal:
            self._goal = log.head(connection)
        log.require(connection, self._goal)
        query = f"SELECT * FROM {log.changes} WHERE seq > ? AND seq <= ? ORDER BY seq"
        with closing(connection.execute(query, [after, seq_of(self._goal)])) as cursor:
            records = gather(cursor)
            if not records:
                return []
            if records[-1][_OP] == BEFORE_UPDATE:
                records += cursor.fetchmany(1)
        if records[-1][_SEQ] != after + len(records):
            raise log.gap(self._read, "lacks some rows")
        for id_ in {record[_LAYOUT] for record in records} - self._layouts.keys():
            if not (layout := log.layout(connection, id_)):
                raise log.gap(self._read, "has rows that no layout describes")
            self._layouts[id_] = layout
        self._read = Position(mark(records[-1][_SEQ], records[-1][_PROOF]))
        return records

    def release(self, position: Position | None) -> None:
        self._released = position or self._released
        many = self._released and self._pruned and seq_of(self._released) - seq_of(self._pruned) >= _PRUNE_CHANGES
        if many or not self._pruned or time.monotonic() - self._pruned_at > _PRUNE_SECONDS:
            self._prune()

    def _prune(self) -> None:
        deadline = time.monotonic() + 0.5
        with suppress(FileLocked):
            while self._released and self._released != self._pruned and time.monotonic() < deadline:
                with self._database.transaction(write=True, patience=0.05) as connection:
                    more = self._log.prune(connection, self._released)
                if more:
                    time.sleep(_POLL_SECONDS)  # The application's turn.
                else:
                    self._pruned = self._released
                    self._pruned_at = time.monotonic()

    def close(self) -> None:
        with suppress(TailraceError):
            self._prune()


def _batch(layout: Layout, old: Sequence[Record], new: Sequence[Record]) -> Batch:
    def images(records: Sequence[Record]) -> Rows:
        return spell(layout.table, layout.logged, list(zip(*records, strict=True))[_VALUES:], len(records))

    def keys(records: Sequence[Record]) -> Rows:
        places = [at for at, column in enumerate(layout.logged) if column.name in layout.key]
        values = [[record[_VALUES + at] for record in records] for at in places]
        return spell(layout.table, [layout.logged[at] for at in places], values, len(records))

    # The mend that this asks for names the value and suspends the table, unless the value has gone by then.
    after, bad_after = spell_apart(new, images, keys)
    before, bad_before = spell_apart(old, images, keys) if old != new else (after, bad_after)
    ops = np.array([record[_OP] for record in new], np.uint8)
    reasons = flagged(bad_after | bad_before, UNREADABLE)
    reasons |= flagged(ops == Op.STALE, "a row changed again before its change was logged")
    # The triggers log the rows of a stale change too, so its keys are known as an update's are.
    ops[ops == Op.STALE] = Op.UPDATE
    marks = pa.array([mark(record[_SEQ], record[_PROOF]) for record in new], pa.string())
    milliseconds = np.round((np.array([record[_AT] for record in new]) - _UNIX_DAY) * 86_400_000).astype(np.int64)
    batch = Batch(layout.table, ops, after, before, marks, milliseconds * 1000, layout.names, layout.signature)
    return in_doubt(batch, layout.key, reasons)
