"""A snapshot, read in page ranges or by scope. One that comes from a temporary slot is exact."""

import json
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import TypeVar

import psycopg

from tailrace.drivers.pool import Pool
from tailrace.drivers.postgres.connection import Connection, Server, literal, quote, sqlstate, wait_readable
from tailrace.drivers.postgres.copy import copy_out, copy_out_each, copy_out_packed, end_copy, packing_of
from tailrace.drivers.postgres.hashing import PostgresHashing
from tailrace.formats.conditions import sql_condition
from tailrace.formats.digests import SUMS, SqlHasher
from tailrace.model.batch import Rows
from tailrace.model.digests import Hasher
from tailrace.model.errors import Stale, Stopped, TableError, Transient
from tailrace.model.position import Position
from tailrace.model.schema import Kind, Table, Type
from tailrace.model.scope import Range, Scope
from tailrace.model.source import SPAN_BYTES, Need, PackedPart, Part, Span
from tailrace.model.together import ReadingTogether
from tailrace.sources.postgres.encoding import UNCONVERTIBLE
from tailrace.sources.postgres.locks import impatient
from tailrace.sources.postgres.money import selected
from tailrace.sources.postgres.pgoutput import mark
from tailrace.sources.postgres.slots import Slot

Piece = TypeVar("Piece")

_PAGES_PER_PART = 2048
_GONE = ("42P01", "42703", "3F000")
_LOCK_RETRY_SECONDS = 0.5
_ENDING_SECONDS = 0.5
# Asking for its size would wait for a table that is locked. Locking one in advance takes a grant on all of it.
_SIZES = """
SELECT oid::text, pg_table_size(oid) FROM pg_class
WHERE oid = ANY (%s::oid[]) AND relkind = 'r' AND has_table_privilege(oid, 'SELECT')
  AND oid <> ALL (ARRAY(SELECT relation FROM pg_locks WHERE locktype = 'relation' AND mode = 'AccessExclusiveLock'))
"""
# A table rewritten or replaced since the snapshot would read as empty.
_UNCHANGED = """
SELECT %s::text[]::regclass[]::oid[] = %s::oid[] AND count(*) FILTER (
    WHERE relfilenode IS DISTINCT FROM pg_relation_filenode(oid)) = 0
FROM pg_class WHERE oid = ANY (%s::oid[])
"""


@dataclass(frozen=True)
class _Heap:
    """Where a table's rows lie."""

    pages: int
    """The largest partition has so many."""
    nbytes: int
    """All partitions take this much, with their large values."""
    files: dict[str, str]
    """This is empty for a role that was granted only some columns, which may not see where rows lie."""


class PostgresSnapshot(ReadingTogether):
    narrows = True

    def __init__(
        self, server: Server, pool: Pool[Connection], slot: Slot | None, source_closed: threading.Event
    ) -> None:
        """Without a slot it has the rows of this moment, and no position in the log."""
        self.is_cheap = slot is None
        self.position = slot.position if slot else Position(mark(0))
        self._server = server
        self._source_closed = source_closed
        self._heaps: dict[str, _Heap] = {}
        self._pool = pool
        with ExitStack() as stack, server.errors():
            stack.enter_context(pool.in_use())
            holder = stack.enter_context(pool.lend())
            stack.callback(_end_transaction, holder)
            if slot:
                self._enter(holder, slot.snapshot)
            else:
                holder.execute("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
            # A slot's snapshot is exported again by an ordinary connection, so that the slot can go at once.
            query = "SELECT pg_export_snapshot(), (extract(epoch FROM clock_timestamp()) * 1000000)::bigint"
            self._name, now = holder.execute(query).fetchall()[0]
            self.time = None if slot else now
            self._held = stack.pop_all()

    @staticmethod
    def _enter(connection: Connection, snapshot: str) -> None:
        try:
            connection.execute(
                f"BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET TRANSACTION SNAPSHOT {literal(snapshot)}"
            )
        except (psycopg.errors.InvalidParameterValue, psycopg.errors.UndefinedObject) as error:
            raise Transient("The source no longer has the snapshot that was being read.") from error

    @contextmanager
    def _reading(self, table: Table) -> Iterator[Connection]:
        try:
            with self._pool.lend() as connection, self._server.errors():
                self._enter(connection, self._name)
                yield connection
                connection.execute("COMMIT")
        except TableError as error:
            if sqlstate(error) in UNCONVERTIBLE:
                message = f"{table.name} has a value that is not valid text: {error.message}"
                fix = "Mend it on the source or exclude its column, then reload the table."
                raise TableError(message, fix) from error
            if sqlstate(error) in _GONE:
                raise Stale("it was altered while it was being read") from error
            raise

    def parts(self, table: Table, columns: Sequence[str]) -> Sequence[Part]:
        copy = partial(copy_out, names=columns)
        return [partial(self._read, table, columns, pages, copy) for pages in self._ranges(table)]

    def parts_in(self, table: Table, columns: Sequence[str], scope: Scope) -> Sequence[Part]:
        return [partial(self._read, table, columns, _condition(table, scope), partial(copy_out, names=columns))]

    def cut(self, table: Table, scope: Scope, column: str, rows: int) -> str | None:
        if any(each.name == column and is_compared_as_text(each.type) for each in table.columns):
            return None
        name = selected(table, column)
        select = f"SELECT {name} FROM {_relation(table)} WHERE {_condition(table, scope)}"
        lowest = f"{select} ORDER BY 1 LIMIT 1"
        far_enough = f"{select} ORDER BY 1 OFFSET {rows} LIMIT 1"
        query = f"{select} AND {name} > ({lowest}) AND {name} >= ({far_enough}) ORDER BY 1 LIMIT 1"
        with self._reading(table) as connection:
            self._lock_unchanged(connection, table)
            found = list(copy_out(connection, query, [column]))
        value: str | None = found[0].column(column)[0].as_py() if found else None
        return value

    def are_below(self, table: Table, values: Sequence[str], bound: str) -> Sequence[bool]:
        query = """SELECT format_type(atttypid, atttypmod), (
                       SELECT format('COLLATE %%s.%%I', collnamespace::regnamespace, collname)
                       FROM pg_collation WHERE oid = attcollation)
                   FROM pg_attribute WHERE attrelid = %s::oid AND attname = %s"""
        with self._reading(table) as connection:
            self._lock_unchanged(connection, table)
            type_, collation = connection.execute(query, [table.id, table.key[0]]).fetchall()[0]
            listed = f"json_array_elements_text({literal(json.dumps(values, ensure_ascii=False))})"
            test = f"value::{type_} {collation or ''} < {literal(bound)}"
            select = f"SELECT {test} FROM {listed} WITH ORDINALITY AS listed (value, place) ORDER BY place"
            return [is_below for (is_below,) in connection.execute(select)]

    def hasher(self, table: Table, columns: Sequence[str], hashed: Sequence[str], scope: Scope) -> Hasher:
        within = _condition(table, scope)

        def sums(query: str) -> list[Rows]:
            with self._reading(table) as connection:
                self._lock_unchanged(connection, table)
                return list(copy_out(connection, query, SUMS))

        def read(condition: str) -> Iterator[Rows]:
            return self._read(table, columns, f"{within} AND {condition}", partial(copy_out, names=columns))

        types = {column.name: column.type for column in table.columns}
        values = {name: (selected(table, name), types[name]) for name in hashed}
        return SqlHasher(PostgresHashing(), values, f"FROM {_relation(table)} WHERE {within}", sums, read)

    def packed_parts(self, table: Table, columns: Sequence[str], packing: str) -> Sequence[PackedPart] | None:
        if not _packs(table, columns, packing):
            return None
        return [partial(self._read, table, columns, pages, copy_out_packed) for pages in self._ranges(table)]

    def sizes(self, tables: Sequence[Table]) -> dict[str, int]:
        with self._pool.lend() as connection, self._server.errors(), impatient(connection):
            found = connection.execute(_SIZES, [[table.id for table in tables]]).fetchall()
        return {oid: size for oid, size in found if size is not None}

    def read_each(self, needs: Sequence[Need]) -> Generator[Iterable[Rows], None, None]:
        tables = [need.table for need in needs]
        with self._reading(tables[0]) as connection:
            # Holding some tables while waiting for another could deadlock the application.
            connection.execute(f"LOCK TABLE {', '.join(map(_relation, tables))} IN ACCESS SHARE MODE NOWAIT")
            _require_unchanged(connection, tables)
            yield from copy_out_each(connection, [(_select(need.table, need.columns), need.columns) for need in needs])

    def span_end(self, table: Table, start: str | None, scale: float) -> str | None:
        heap = self._heap(table)
        if not heap.files:
            return super().span_end(table, start, scale)
        pages = max(int(scale * SPAN_BYTES * heap.pages / max(heap.nbytes, 1)), 1)
        end = int(start or 0) + pages
        return str(end) if end < heap.pages else None

    def span_parts(self, table: Table, columns: Sequence[str], span: Span) -> Sequence[Part]:
        return [partial(self._read, table, columns, self._within(table, span), partial(copy_out, names=columns))]

    def packed_span_parts(
        self, table: Table, columns: Sequence[str], packing: str, span: Span
    ) -> Sequence[PackedPart] | None:
        if not _packs(table, columns, packing):
            return None
        return [partial(self._read, table, columns, self._within(table, span), copy_out_packed)]

    def storage(self, table: Table) -> dict[str, str]:
        return self._heap(table).files

    def _within(self, table: Table, span: Span) -> str:
        if span == Span() or self._heap(table).files:
            return _on_pages(span)
        return _condition(table, Scope((Range(table.key[0], span.start, span.end),)))

    def _heap(self, table: Table) -> _Heap:
        if table.id not in self._heaps:
            # The files are those of the snapshot. `_lock_unchanged` sees to it that they still are when they are read.
            query = """SELECT coalesce(max(pg_relation_size(oid)), 0) / current_setting('block_size')::int,
                              coalesce(sum(pg_table_size(oid)), 0)::bigint,
                              json_object_agg(oid, relfilenode), has_column_privilege(%s::oid, 'ctid', 'SELECT')
                       FROM pg_class WHERE oid = ANY (%s::oid[])"""
            with self._reading(table) as connection:
                arguments = [table.id, list(table.fingerprint["leaves"])]
                pages, nbytes, files, sees_places = connection.execute(query, arguments).fetchall()[0]
            self._heaps[table.id] = _Heap(pages, nbytes, files if files and sees_places else {})
        return self._heaps[table.id]

    def _ranges(self, table: Table) -> list[str]:
        heap = self._heap(table)
        cuts = [str(page) for page in range(_PAGES_PER_PART, heap.pages, _PAGES_PER_PART)] if heap.files else []
        return [_on_pages(Span(start, end)) for start, end in pairwise([None, *cuts, None])]

    def _read(
        self, table: Table, columns: Sequence[str], condition: str, copy: Callable[[Connection, str], Iterator[Piece]]
    ) -> Iterator[Piece]:
        with self._reading(table) as connection:
            self._lock_unchanged(connection, table)
            yield from copy(connection, f"{_select(table, columns)} WHERE {condition}")

    def _lock_unchanged(self, connection: Connection, table: Table) -> None:
        self._lock(connection, _relation(table))
        _require_unchanged(connection, [table])

    def _lock(self, connection: Connection, source: str) -> None:
        """Holding some partitions while waiting for another could deadlock an application that truncates them."""
        while True:
            with suppress(psycopg.errors.LockNotAvailable), impatient(connection):
                connection.execute(f"SELECT FROM {source} LIMIT 0")
                return
            if self._source_closed.wait(_LOCK_RETRY_SECONDS):
                raise Stopped

    def close(self) -> None:
        self._held.close()


def _end_transaction(connection: Connection) -> None:
    """It does not wait long for a silent link. The pool closes a connection whose transaction is still open."""
    with suppress(psycopg.Error):
        pgconn = connection.pgconn
        pgconn.send_query(b"ROLLBACK")
        if wait_readable(pgconn, _ENDING_SECONDS):
            end_copy(pgconn)


def _require_unchanged(connection: Connection, tables: Sequence[Table]) -> None:
    names = [quote(*table.name) for table in tables]
    leaves = [leaf for table in tables for leaf in table.fingerprint["leaves"]]
    if not connection.execute(_UNCHANGED, [names, [table.id for table in tables], leaves]).fetchall()[0][0]:
        raise Stale("it was rewritten while it was being read")


def _select(table: Table, columns: Sequence[str]) -> str:
    return f"SELECT {', '.join(selected(table, name) for name in columns)} FROM {_relation(table)}"


def _packs(table: Table, columns: Sequence[str], packing: str) -> bool:
    types = {column.name: str(column.type) if column.type.native else "" for column in table.columns}
    return packing_of(types[name] for name in columns) == packing


def _on_pages(span: Span) -> str:
    low = "true" if span.start is None else f"ctid >= '({int(span.start)},0)'"
    high = "true" if span.end is None else f"ctid < '({int(span.end)},0)'"
    return f"{low} AND {high}"


def _relation(table: Table) -> str:
    name = quote(*table.name)
    return name if table.parts else f"ONLY {name}"


def is_compared_as_text(type_: Type) -> bool:
    """An extension's operators are not on our search path, and a domain over an enum has none. No index helps then."""
    forms = {definition.form for definition in type_.native.definitions} if type_.native else set()
    return type_.kind is Kind.TEXT and ("extension" in forms or {"enum", "domain"} <= forms)


def _condition(table: Table, scope: Scope) -> str:
    types = {column.name: column.type for column in table.columns}

    def reference(name: str) -> str:
        return f"{quote(name)}::text" if is_compared_as_text(types[name]) else selected(table, name)

    def constant(name: str, text: str) -> str:
        """A value that comes from a target may be one that the column cannot hold. It then matches no row."""
        type_ = types[name]
        if type_.kind is Kind.INT:
            return f"{literal(text)}::bigint"
        definitions = type_.native.definitions if type_.native and type_.kind is Kind.TEXT else ()
        if [definition.form for definition in definitions] == ["enum"] and text not in definitions[0].members:
            return "NULL"
        return literal(text)

    return sql_condition(scope, reference, constant)
