"""SQLite as a source: triggers and a change table per task."""

import os
import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from sqlite3 import Connection

from tailrace.drivers.stores import database_store
from tailrace.model.connector import Endpoint
from tailrace.model.errors import Gap, Problem, TableError, TailraceError, UsageError
from tailrace.model.position import Position
from tailrace.model.schema import Table, TableName
from tailrace.model.source import Need, Snapshot, Source, Stream
from tailrace.model.store import Store
from tailrace.sources.sqlite import capture
from tailrace.sources.sqlite.catalog import Structure, read_structures
from tailrace.sources.sqlite.changetable import MARK, ChangeTable, seq_of
from tailrace.sources.sqlite.database import Database, FileLocked, is_busy, quote
from tailrace.sources.sqlite.snapshot import SqliteSnapshot
from tailrace.sources.sqlite.stream import SqliteStream

_OLDEST_LIBRARY = (3, 31)
_LOCK_SECONDS = 0.5
_DROPPED_AT_ONCE = 120
_TURN_SECONDS = 0.02  # Lets a writer that is polling for the lock have it.
_EXCLUDE = "List it under `exclude`."


class SqliteSource(Source):
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._database = Database(endpoint.path())
        self._log = ChangeTable(endpoint.task)
        self._as_text: Sequence[str] = endpoint.options.as_text

    def store(self) -> Store:
        return database_store(self._endpoint, self._rows)

    def _rows(self, query: str) -> list[tuple[object, ...]]:
        with self._database.transaction() as connection:
            return connection.execute(query).fetchall()

    @property
    def keeps_position(self) -> bool:
        return True

    def kept_position(self) -> Position | None:
        with self._database.transaction() as connection:
            return self._log.tail(connection)

    def identity(self) -> str:
        """A file has no id of its own. Another file at this path is told apart by its marks."""
        with self._database.transaction() as connection:
            self._log.exists(connection)
        return f"sqlite:{self._database.path.resolve()}"

    def tables(self) -> list[Table]:
        with self._database.transaction() as connection:
            return capture.read_tables(connection, self._log, self._as_text)

    def check(self, needs: Sequence[Need]) -> list[Problem]:
        if sqlite3.sqlite_version_info < _OLDEST_LIBRARY:
            return [Problem(f"This Python has SQLite {sqlite3.sqlite_version}.", "Tailrace needs 3.31 or later.")]
        path = self._database.path.resolve()
        with self._database.transaction() as connection:
            self._log.exists(connection)
            structures = {found.name: found for found in read_structures(connection, self._as_text)}
            problems = [p for need in needs for p in _table_problems(connection, need, structures.get(need.table.id))]
        if not (os.access(path, os.W_OK) and os.access(path.parent, os.W_OK)):
            message = f"The source {path} is read-only, and a task keeps its triggers and changes in it."
            problems.append(Problem(message, "Let this user write the file and its folder."))
        return problems

    def prepare(self, needs: Sequence[Need], alter: bool) -> list[Problem]:
        """The triggers are the task's own, as a publication is, so they need no `alter`."""
        problems = self.check(needs)
        blocked = {problem.table for problem in problems if not problem.warning}
        if None in blocked:
            return problems
        excluded = {
            need.table.id: set(need.table.layout) - set(need.columns)
            for need in needs
            if str(need.table.name) not in blocked
        }
        with self._database.transaction() as connection:
            due = self._due(connection, excluded)
        locked = False
        width = max((len(need.columns) for need in needs if need.table.id in excluded), default=0)
        for name in due:
            shown = str(TableName(capture.SCHEMA, name))
            try:
                while not locked and name == due[0] and not self._make_room(width):
                    time.sleep(_TURN_SECONDS)
                if not locked:
                    self._renew_triggers(name, excluded)
            except FileLocked:
                locked = True
            except TableError as error:
                problems.append(Problem(f"{shown} {error.message}.", _EXCLUDE, table=shown))
            if locked:
                message = f"Waiting for an open transaction on the source to end, to change the triggers of {shown}."
                problems.append(Problem(message, table=shown, warning=name not in excluded, waiting=True))
        return problems

    def _due(self, connection: Connection, excluded: dict[str, set[str]], only: str | None = None) -> list[str]:
        """The tables whose triggers are not as they should be."""
        captures = self._log.captures(connection, only)
        due = []
        for structure in read_structures(connection, self._as_text, only):
            found = captures.get(structure.name)
            if structure.name not in excluded:
                fine = not any(trigger.name.startswith(self._log.prefix) for trigger in structure.triggers)
            elif found and capture.is_current(self._log, structure, found):
                fine = found.layout.logged == capture.logged_columns(structure, excluded[structure.name])
            else:
                fine = False
            if not fine:
                due.append(structure.name)
        return due

    def _make_room(self, width: int) -> bool:
        with self._database.transaction(write=True, patience=_LOCK_SECONDS) as connection:
            if not self._log.exists(connection):
                self._log.create(connection, width)
            return self._log.widen(connection, width, 0.1)

    def _renew_triggers(self, name: str, excluded: dict[str, set[str]]) -> None:
        """A table at a time, so that the application gets its turn."""
        log = self._log
        with self._database.transaction(write=True, patience=_LOCK_SECONDS) as connection:
            if not self._due(connection, excluded, name):
                return
            (structure,) = read_structures(connection, self._as_text, name)
            if name not in excluded:
                capture.remove_triggers(connection, log, structure)
                return
            capture.make_triggers(connection, log, structure, excluded[name])
            made = log.captures(connection, name)[name]
        if made.odd_key is None:
            # The triggers watch new keys. The old ones are searched without the write lock.
            with self._database.transaction() as connection:
                odd = capture.has_odd_key(connection, structure)
            with self._database.transaction(write=True) as connection:
                connection.execute(
                    f"UPDATE {log.layouts} SET odd_key = coalesce(odd_key, ?) WHERE id = ?", [odd, made.id]
                )
            if odd:
                self._renew_triggers(name, excluded)

    def start_afresh(self) -> None:
        with self._database.transaction(write=True) as connection:
            if not self._log.exists(connection):
                self._log.create(connection, 0)
            start = self._log.restart(connection)
            more = self._log.prune(connection, start)
        with suppress(FileLocked):  # The stream prunes what is left.
            while more:
                time.sleep(_TURN_SECONDS)
                with self._database.transaction(write=True) as connection:
                    more = self._log.prune(connection, start)

    def head(self) -> Position:
        with self._database.transaction() as connection:
            return self._log.head(connection)

    def snapshot(self) -> Snapshot:
        return SqliteSnapshot(self._database, self._log, self._as_text)

    def changes(self, after: Position) -> Stream:
        return SqliteStream(self._database, self._log, after)

    def locate(self, start: str | datetime, tables: Sequence[Table], applied: datetime | None) -> Position:
        fix = "Give a position that `tailrace status` has shown, use `--from now`, or run without --from."
        if isinstance(start, datetime):
            raise UsageError("SQLite records no commit times, so a time could fall inside a transaction.", fix)
        if not MARK.fullmatch(start):
            raise UsageError(f"{start} is not a position of a SQLite source.", fix)
        position = Position(start)
        with self._database.transaction() as connection:
            try:
                self._log.require(connection, position)
            except Gap:
                raise TailraceError(f"The source's log for this task does not hold position {start}.", fix) from None
        for table in tables:
            triggers = table.fingerprint["triggers"]
            if not triggers or triggers[1] > seq_of(position):
                raise TailraceError(f"The source's log lacks changes of {table.name} since {start}.", fix)
        return position

    def drop(self) -> list[str]:
        removed: list[tuple[str, str]] = []
        while True:
            with self._database.transaction(write=True) as connection:
                some = self._log.remove(connection, _DROPPED_AT_ONCE)
            if not some:
                break
            removed += some
            time.sleep(_TURN_SECONDS)
        triggers = sum(type_ == "trigger" for type_, _ in removed)
        tables = [f"table {name}" for type_, name in removed if type_ == "table"]
        return [f"{triggers} triggers {self._log.prefix}_*", *tables] if triggers else tables

    def close(self) -> None:
        self._database.close()


def _table_problems(connection: Connection, need: Need, structure: Structure | None) -> Iterator[Problem]:
    name = str(need.table.name)
    if structure is None:
        return
    if structure.refusal:
        yield Problem(f"{name} {structure.refusal}.", _EXCLUDE, table=name)
        return
    columns = [quote(column.name) for column in structure.columns if column.name in need.columns]
    try:
        connection.execute(f"SELECT {', '.join(columns) or 1} FROM {quote(structure.name)} LIMIT 0")
    except sqlite3.OperationalError as error:
        if is_busy(error.sqlite_errorcode):
            raise
        yield Problem(f"{name} cannot be read outside its application ({error}).", _EXCLUDE, table=name)
    if structure.primary_key and not need.table.key:
        message = f"{name} has held a primary key that is NULL or ambiguous, so it is replicated without a key."
        yield Problem(message, "Its rows are matched by their whole value.", table=name, warning=True)
