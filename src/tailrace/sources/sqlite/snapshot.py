"""An exact snapshot: a read transaction in WAL mode, and otherwise, as that would block writers, a private copy."""

import re
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from sqlite3 import Connection

from tailrace.model.batch import Rows
from tailrace.model.errors import Stale, Transient
from tailrace.model.schema import Column, Kind, Table
from tailrace.model.scope import Scope
from tailrace.model.source import Part, Snapshot
from tailrace.sources.shared.scopes import Search, ascii_literal, cut_by_number
from tailrace.sources.sqlite.capture import read_tables
from tailrace.sources.sqlite.changetable import ChangeTable
from tailrace.sources.sqlite.database import Database, FileLocked, connect, is_busy, quote
from tailrace.sources.sqlite.values import gather, spell

STEP_BYTES = (8 << 20, 64 << 20, 512 << 20)
"""How much is copied under one lock, on each try."""

_INTEGER = re.compile(r"-?\d{1,19}")
_REAL_OR_BLOB = re.compile(r"-?([\d.]+(e[-+]\d+)?|Infinity)|\\x.*")


class _Overtaken(Exception):
    """A commit made SQLite begin the copy again."""


class SqliteSnapshot(Snapshot):
    def __init__(self, database: Database, log: ChangeTable, as_text: Sequence[str]) -> None:
        self._database = database
        self._log = log
        self._as_text = as_text
        self._lock = threading.Lock()
        self._connection = database.connect()
        try:
            with database.errors():
                # Otherwise each reading copies the whole file, so a mend should take as few as it can.
                self.narrows = self._connection.execute("PRAGMA journal_mode").fetchone() == ("wal",)
                if not self.narrows:
                    with closing(self._connection) as original:
                        self._connection = self._copy(original)
                self._connection.execute("BEGIN")
                self._connection.execute("SELECT 1 FROM sqlite_master LIMIT 1").fetchall()
                self.position = log.head(self._connection)
        except BaseException:
            self.close()
            raise

    def _copy(self, original: Connection) -> Connection:
        path = self._database.path
        (page_size,) = original.execute("PRAGMA page_size").fetchone()
        left: list[int] = []

        def between_steps(status: int, remaining: int, _: int) -> None:
            if is_busy(status):
                raise FileLocked(f"The source {path} is locked by another connection.")
            if left and remaining >= left[-1]:
                raise _Overtaken
            left.append(remaining)
            time.sleep(0.005 if remaining else 0)

        for size in STEP_BYTES:
            copy = connect("")  # A temporary file with no name, which even a crash does not leave behind.
            left.clear()
            try:
                original.backup(copy, pages=max(size // page_size, 1), progress=between_steps)
                return copy
            except BaseException as error:
                copy.close()
                if not isinstance(error, _Overtaken):
                    raise
        message = f"The source {path} is too large and busy to be copied without holding up its writers."
        raise Transient(message, "Run PRAGMA journal_mode = WAL on it, or pause the writers.")

    @contextmanager
    def _reading(self) -> Iterator[Connection]:
        with self._lock, self._database.errors():
            yield self._connection

    def parts(self, table: Table, columns: Sequence[str]) -> Sequence[Part]:
        return [partial(self._select, table, columns, "")]

    def parts_in(self, table: Table, columns: Sequence[str], scope: Scope) -> Sequence[Part] | None:
        search = Search.of(table, scope, quote, _constant)
        return [partial(search.read, self._select, columns)] if self.narrows and search.is_possible else None

    def cut(self, table: Table, scope: Scope, column: str, rows: int) -> str | None:
        condition = Search.of(table, scope, quote, _constant).condition
        name = quote(column)

        def nth(also: str, skipped: int) -> str | None:
            clauses = f" WHERE {condition} AND {also} ORDER BY {name} LIMIT 1 OFFSET {skipped}"
            found = list(self._select(table, [column], clauses))
            value = found[0].row(0, [column])[column] if found else None
            return value if value and _INTEGER.fullmatch(value) else None

        is_integer = any(found.name == column and found.type.kind is Kind.INT for found in table.columns)
        return cut_by_number(name, rows, nth) if self.narrows and is_integer else None

    def _select(self, table: Table, names: Sequence[str], clauses: str) -> Iterator[Rows]:
        with self._reading() as connection:
            if read_tables(connection, self._log, self._as_text, table.id) != [table]:
                raise Stale("it was altered while it was being read")
            cursor = connection.execute(f"SELECT {', '.join(map(quote, names))} FROM {quote(table.id)}{clauses}")
        known = {column.name: column for column in table.columns}
        while True:
            with self._reading():
                records = gather(cursor)
            if not records:
                return
            yield spell(table.id, [known[name] for name in names], zip(*records, strict=True), len(records))

    def close(self) -> None:
        with self._lock:
            self._connection.close()


def _constant(column: Column, text: str) -> str | None:
    """Any column can hold any value, so the same text may stand for a number or a blob."""
    is_integer = bool(_INTEGER.fullmatch(text))
    if column.type.kind is Kind.INT:
        return text if is_integer else None
    if column.type.kind is not Kind.TEXT:
        return None
    if is_integer:
        # Text is only ever sought in a list after IN, which can take both.
        return f"'{text}', {text}" if str(int(text)) == text else f"'{text}'"
    return None if _REAL_OR_BLOB.fullmatch(text) else ascii_literal(text)
