"""Remembers the DDL that the stream has passed, and reads ahead in the binlog for what it has not."""

import threading
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass

from tailrace.drivers.mysql.connection import Server
from tailrace.model.batch import Op
from tailrace.model.position import Position
from tailrace.model.schema import TableName
from tailrace.model.source import CHUNK_BYTES
from tailrace.sources.mysql.ddl.query_event import Statement
from tailrace.sources.mysql.ddl.statements import Effect, StatementReader, Truncated, Wrote
from tailrace.sources.mysql.dump import Dump
from tailrace.sources.mysql.images import RowEvent
from tailrace.sources.mysql.layout import read_name
from tailrace.sources.mysql.place import Place
from tailrace.sources.mysql.transactions import Transaction, Transactions

_MAX_STATEMENTS = 10_000
_PATIENCE_SECONDS = 1
"""A stream that has not moved for so long is not waited for. Its spool may be full."""


@dataclass(frozen=True)
class Stretch:
    """What the log holds between two marks."""

    effects: Sequence[tuple[int, Effect]]
    """Each is with its transaction's number."""
    earlier: Sequence[Effect]
    """As many as happen to be remembered."""
    judged_late: frozenset[TableName]
    """These tables had updates or deletes whose cascades were, or will be, judged by a later catalog."""


class DdlHistory:
    """The stream's thread calls `note`, and others call `between`."""

    def __init__(self, server: Server, reader: StatementReader) -> None:
        self._server = server
        self.reader = reader
        self._moved = threading.Condition()
        self._reading_ahead = threading.Lock()
        self._known: list[tuple[int, Position]] = []
        """Every statement is known from each of these numbers through its position. They do not overlap."""
        self._statements: dict[int, dict[Statement, list[Effect]]] = {}
        self._judged_late: dict[TableName, int] = {}
        self._stream_at = 0

    def note(self, after: int, transactions: Sequence[Transaction], position: Position | None, catalog_at: int) -> None:
        """The stream has read from `after` through `position`, with a catalog that it read at `catalog_at`."""
        insert = Op.INSERT.value
        late = {
            step.layout.table: transaction.number
            for transaction in transactions
            if transaction.number <= catalog_at
            for step in transaction.steps
            if isinstance(step, RowEvent) and step.op != insert
        }
        self._remember(after, transactions, position, late)
        with self._moved:
            # Heartbeats repeat the position.
            if position and int(position.mark) != self._stream_at:
                self._stream_at = int(position.mark)
                self._moved.notify_all()

    def between(self, after: Position, through: Position, server_id: str) -> Stretch:
        """Raises `Gap` if the binlog no longer has that stretch."""
        low = int(after.mark)
        high = int(through.mark)
        with self._moved:
            while int(self._known_through(after).mark) < high and self._stream_at < high:
                if not self._moved.wait(_PATIENCE_SECONDS):
                    break
        with self._reading_ahead:
            while int((start := self._known_through(after)).mark) < high:
                self._read_ahead(start, high, server_id)
        with self._moved:
            effects = [
                (number, effect)
                for number, statements in sorted(self._statements.items())
                for effects in statements.values()
                for effect in effects
            ]
            return Stretch(
                effects=[(number, effect) for number, effect in effects if low < number <= high],
                earlier=[effect for number, effect in effects if number <= low],
                judged_late=frozenset(table for table, number in self._judged_late.items() if number > low),
            )

    def _known_through(self, after: Position) -> Position:
        with self._moved:
            return next((end for low, end in self._known if low <= int(after.mark) < int(end.mark)), after)

    def _read_ahead(self, start: Position, high: int, server_id: str) -> None:
        """Stops early where it meets a stretch that is known. It decodes no row."""
        place = Place.of(start)
        low = int(start.mark)
        table_maps: set[bytes] = set()
        transactions = Transactions(place, server_id, table_maps.add, lambda _: None)
        with closing(Dump(self._server, place.file, place.offset, place.gtids)) as dump:
            while True:
                transactions.follow(dump.gather(0.01, CHUNK_BYTES), 1 << 62)
                ended, position = transactions.take(1 << 62)
                if position is None:
                    continue
                reached = int(position.mark)
                written = {read_name(table_map)[0]: min(reached, high) for table_map in table_maps}
                table_maps.clear()
                self._remember(low, ended, position, written)
                if reached >= high or self._known_through(start).mark > max(position.mark, start.mark):
                    return

    def _remember(
        self, low: int, transactions: Sequence[Transaction], end: Position | None, late: Mapping[TableName, int]
    ) -> None:
        found = [
            (transaction.number, step, self.reader.effects(step))
            for transaction in transactions
            for step in transaction.steps
            if isinstance(step, Statement)
        ]
        with self._moved:
            for number, statement, effects in found:
                kept: list[Effect] = [effect for effect in effects if not isinstance(effect, Wrote | Truncated)]
                if kept:
                    self._statements.setdefault(number, {})[statement] = kept
            for table, number in late.items():
                self._judged_late[table] = max(number, self._judged_late.get(table, 0))
            if end and int(end.mark) > low:
                self._add_known(low, end)

    def _add_known(self, low: int, end: Position) -> None:
        apart = []
        for other_low, other_end in self._known:
            if other_low > int(end.mark) or int(other_end.mark) < low:
                apart.append((other_low, other_end))
            else:
                low = min(low, other_low)
                end = max(end, other_end, key=lambda position: position.mark)
        self._known = [*apart, (low, end)]

    def release(self, number: int) -> None:
        """Every target has passed this number. What came before is kept while it is little, for a table's shadow."""
        with self._moved:
            if len(self._statements) > _MAX_STATEMENTS:
                self._statements = {each: found for each, found in self._statements.items() if each > number}
                self._known = [(max(low, number), end) for low, end in self._known if int(end.mark) > number]
