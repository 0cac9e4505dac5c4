"""An exact snapshot from a temporary slot, read in page ranges."""

import logging
import secrets
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import TypeVar

from tailrace.drivers.pool import Pool
from tailrace.drivers.postgres import Connection, Server, literal, quote, sqlstate
from tailrace.drivers.postgres_copy import copy_out, copy_out_packed, packing_of
from tailrace.model.errors import Stale, TableError, TailraceError
from tailrace.model.position import Position
from tailrace.model.schema import Table
from tailrace.model.source import PackedPart, Part, Snapshot
from tailrace.sources.postgres.pgoutput import lsn_of, mark
from tailrace.sources.postgres.timeline import current_timeline

log = logging.getLogger(__name__)

Piece = TypeVar("Piece")

_PAGES_PER_PART = 2048
_GONE = ("42P01", "42703", "3F000")


@contextmanager
def temporary_slot(server: Server) -> Iterator[tuple[str, Position, str]]:
    """Its name, position and exported snapshot. Making one waits for every transaction that has written."""
    name = f"tailrace_snapshot_{secrets.token_hex(6)}"
    with closing(server.connect(replication=True)) as connection, server.errors():
        timeline, made = current_timeline(connection), threading.Event()
        reporter = threading.Thread(target=_report_wait, args=(server, connection.info.backend_pid, made), daemon=True)
        reporter.start()
        try:
            cursor = connection.execute(f"CREATE_REPLICATION_SLOT {name} TEMPORARY LOGICAL pgoutput EXPORT_SNAPSHOT")
        finally:
            made.set()
            reporter.join()
        _, lsn, snapshot, _ = cursor.fetchall()[0]
        yield name, Position(mark(lsn_of(lsn)), timeline), snapshot
        connection.execute(f"DROP_REPLICATION_SLOT {name}")


def _report_wait(server: Server, pid: int, made: threading.Event) -> None:
    pause = 1
    while not made.wait(pause):
        pause = 10
        with suppress(TailraceError), closing(server.connect()) as connection, server.errors():
            for (pids,) in connection.execute("SELECT array_to_string(pg_blocking_pids(%s), ', ')", [pid]):
                log.warning("Waiting for an open transaction on the source to end (process %s).", pids or "unknown")


class PostgresSnapshot(Snapshot):
    def __init__(self, server: Server) -> None:
        self._server = server
        self._pool = Pool(server.connect)
        self._holder = server.connect()
        try:
            # Exported again by an ordinary connection, so that the slot can go at once.
            with temporary_slot(server) as (_, self.position, exported):
                self._enter(self._holder, exported)
                self._name = self._holder.execute("SELECT pg_export_snapshot()").fetchall()[0][0]
        except BaseException:
            self.close()
            raise

    @staticmethod
    def _enter(connection: Connection, snapshot: str) -> None:
        connection.execute(
            f"BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET TRANSACTION SNAPSHOT {literal(snapshot)}"
        )

    @contextmanager
    def _reading(self, table: Table) -> Iterator[Connection]:
        try:
            with self._pool.lend() as connection, self._server.errors():
                self._enter(connection, self._name)
                yield connection
                connection.execute("COMMIT")
        except TableError as error:
            if sqlstate(error) in _GONE:
                raise Stale("it was altered while it was being read") from error
            raise

    def parts(self, table: Table, columns: Sequence[str]) -> Sequence[Part]:
        copy = partial(copy_out, names=columns)
        return [partial(self._read, table, columns, pages, copy) for pages in self._ranges(table)]

    def packed_parts(self, table: Table, columns: Sequence[str], packing: str) -> Sequence[PackedPart] | None:
        types = {column.name: str(column.type) if column.type.native else "" for column in table.columns}
        if packing_of(types[name] for name in columns) != packing:
            return None
        return [partial(self._read, table, columns, pages, copy_out_packed) for pages in self._ranges(table)]

    def _ranges(self, table: Table) -> list[str]:
        with self._reading(table) as connection:
            query = """SELECT coalesce(max(pg_relation_size(leaf)), 0) / current_setting('block_size')::int
                       FROM unnest(%s::oid[]) leaf"""
            pages = connection.execute(query, [list(table.fingerprint["leaves"])]).fetchall()[0][0]
        cuts = [f"'({page},0)'" for page in range(_PAGES_PER_PART, pages, _PAGES_PER_PART)]
        ranges = zip(["true", *(f"ctid >= {c}" for c in cuts)], [*(f"ctid < {c}" for c in cuts), "true"], strict=True)
        return [f"{low} AND {high}" for low, high in ranges]

    def _read(
        self, table: Table, columns: Sequence[str], condition: str, copy: Callable[[Connection, str], Iterator[Piece]]
    ) -> Iterator[Piece]:
        name = quote(*table.name)
        source = name if table.parts else f"ONLY {name}"
        with self._reading(table) as connection:
            connection.execute(f"SELECT FROM {source} LIMIT 0")
            # A table rewritten or replaced since the snapshot would read as empty.
            query = """SELECT %s::regclass::oid = %s::oid AND count(*) FILTER (
                           WHERE relfilenode IS DISTINCT FROM pg_relation_filenode(oid)) = 0
                       FROM pg_class WHERE oid = ANY (%s::oid[])"""
            if not connection.execute(query, [name, table.id, list(table.fingerprint["leaves"])]).fetchall()[0][0]:
                raise Stale("it was rewritten while it was being read")
            select = f"SELECT {', '.join(map(quote, columns))} FROM {source} WHERE {condition}"
            yield from copy(connection, select)

    def close(self) -> None:
        self._pool.close()
        self._holder.close()
