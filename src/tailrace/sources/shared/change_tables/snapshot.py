"""An exact snapshot without locks or row versions: copy the table, then undo what its change table says came later.

A row that nothing touched is the same whenever it was read. For any other key, its first change has the old row.
"""

import tempfile
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc

from tailrace.model.batch import Batch, Op, Rows, as_mask
from tailrace.model.errors import Stale, TableError, Transient
from tailrace.model.key_events import KeyEvents
from tailrace.model.schema import Column, Table
from tailrace.model.scope import MAX_VALUES, Scope, Values
from tailrace.model.source import Part, Snapshot
from tailrace.sources.shared.change_tables.contract import NOT_BEGUN, Capture, ChangeTables, Tracked
from tailrace.sources.shared.scopes import NUMBERS, Search, cut_by_number, is_keyed_by_numbers, skipping

FEWEST_ROWS = 200_000
"""Of a range. Each reading waits twice for the capture job, so small ones would make a mend crawl."""


def is_worth_ranges(table: Table) -> bool:
    return is_keyed_by_numbers(table) and (table.estimated_rows is None or table.estimated_rows > FEWEST_ROWS)


class RewoundSnapshot(Snapshot):
    narrows = True
    most_values = 10 * MAX_VALUES
    """Each reading waits for the capture job, so one takes the keys of several statements."""

    def __init__(self, log: ChangeTables) -> None:
        self._log = log
        self._catalog = log.catalog()
        self.position = log.head()
        self._begun = log.floors().keys()

    def parts(self, table: Table, columns: Sequence[str]) -> Sequence[Part]:
        return [partial(self._read, table, columns, self._search(table, Scope()))]

    def parts_in(self, table: Table, columns: Sequence[str], scope: Scope) -> Sequence[Part] | None:
        search = self._search(table, scope)
        return [partial(self._read, table, columns, search)] if search.is_possible else None

    def cut(self, table: Table, scope: Scope, column: str, rows: int) -> str | None:
        columns = [found for found in table.columns if found.name == column and found.type.kind in NUMBERS]
        condition = self._search(table, scope).condition
        name = self._log.quoted(column)

        def nth(also: str, skipped: int) -> str | None:
            query = f"{self._log.select(table, columns)} WHERE {condition} AND {also} ORDER BY {name}"
            found = self._log.rows_of(columns, self._log.server.rows(f"{query} {skipping(skipped)}"))
            return found.row(0, [column])[column] if len(found) else None

        with self._unaltered(table):
            return cut_by_number(name, max(rows, FEWEST_ROWS), nth) if columns else None

    def _search(self, table: Table, scope: Scope) -> Search:
        return Search.of(table, scope, self._log.quoted, self._log.constant)

    @contextmanager
    def _unaltered(self, table: Table) -> Iterator[Tracked]:
        tracked = self._catalog.get(table.id)
        if not tracked or tracked.table != table:
            raise Stale("it was altered while it was being read")
        try:
            yield tracked
        except TableError:
            if self._log.catalog().get(table.id) != tracked:
                raise Stale("it was altered while it was being read") from None
            raise

    def _read(self, table: Table, wanted: Sequence[str], search: Search) -> Iterator[Rows]:
        with self._unaltered(table) as tracked:
            for rows in self._rewound(tracked, search.columns(wanted), search):
                yield rows.select(wanted)

    def _rewound(self, tracked: Tracked, wanted: Sequence[str], search: Search) -> Iterator[Rows]:
        table = tracked.table
        start = bytes.fromhex(self.position.mark)
        columns = [column for column in table.columns if column.name in (*wanted, *table.key)]
        names = [column.name for column in columns]
        capture = tracked.captures[-1] if tracked.captures else None
        try:
            with tempfile.TemporaryFile(prefix="tailrace-") as file:
                _store(file, names, self._selected(search, columns))
                touched = pa.array([], pa.binary())
                if capture and capture.name in self._begun:
                    touched = yield from self._undo(search, capture, names, start)
                file.seek(0)
                for rows in map(Rows.from_arrow, pa.ipc.open_stream(file)):
                    if len(touched):
                        rows = rows.take(~as_mask(pc.is_in(rows.encode(table.key), touched)))
                    yield rows
        except OSError as error:
            message = f"Cannot keep a copy of {table.name} in {tempfile.gettempdir()}: {error.strerror or error}."
            raise Transient(message, "Free some space there, or point TMPDIR at a larger disk.") from error

    def _selected(self, search: Search, columns: Sequence[Column]) -> Iterator[Rows]:
        log = self._log
        for scope in _statement_sized(search.scope):
            some = self._search(search.table, scope)
            with closing(log.server.pieces(f"{log.select(search.table, columns)} WHERE {some.condition}")) as pieces:
                for piece in pieces:
                    yield some.among_selected(log.rows_of(columns, piece))

    def _undo(
        self, search: Search, capture: Capture, names: Sequence[str], start: bytes
    ) -> Generator[Rows, None, pa.Array]:
        """Yields the rows that have changed since `start` as they were then, and returns every key touched."""
        table = search.table
        log = self._log
        touched = pa.array([], pa.binary())
        for batch in log.batches(table, capture, names, start, bytes.fromhex(log.head().mark)):
            if not table.key:
                fix = "Give it a primary key or a unique index, or pause its writers while it loads."
                raise Transient(f"{table.name} has no key, and changed while it was being copied.", fix)
            if batch.is_op(Op.STALE).any():
                raise Stale("it changed in a way that the log does not show")
            keys, rows = _first_changes(batch, table.key, touched)
            if table.whole_before and rows.lacks(names).any():
                raise Stale("the log lacks an old value of a row that changed while it was being read")
            touched = pa.concat_arrays([touched, keys])
            # An old value that was never logged reads as NULL, until the stream replaces the row.
            yield search.among_any(Rows(len(rows), {name: rows.column(name) for name in names}))
        if log.floors().get(capture.name, NOT_BEGUN) > start:
            raise Stale("its change table was cleaned up while it was being read")
        return touched

    def close(self) -> None:
        self._catalog = {}


def _statement_sized(scope: Scope) -> list[Scope]:
    values = scope.values
    if not values or len(values.rows) <= MAX_VALUES:
        return [scope]
    starts = range(0, len(values.rows), MAX_VALUES)
    return [replace(scope, values=Values(values.columns, values.rows[at : at + MAX_VALUES])) for at in starts]


def _store(file: IO[bytes], names: Sequence[str], pieces: Iterable[Rows]) -> None:
    schema = pa.schema(dict.fromkeys(names, pa.string()))
    with pa.ipc.new_stream(file, schema, options=pa.ipc.IpcWriteOptions(compression="lz4")) as writer:
        for rows in pieces:
            writer.write_table(rows.to_arrow(names))


def _first_changes(batch: Batch, key: Sequence[str], known: pa.Array) -> tuple[pa.Array, Rows]:
    """Returns the keys that are first touched here, and the rows that those of them which existed had."""
    events = KeyEvents.of(batch, key)
    first = events.only(events.first)
    keys = first.images(batch, key).encode(key)
    unknown = ~as_mask(pc.is_in(keys, known))
    return keys.filter(unknown), batch.old.take(first.row[unknown & first.is_old])
