"""Shares a DuckDB file, which admits one process at a time, with its readers."""

import re
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import duckdb

from tailrace.formats.typed import OFFLINE
from tailrace.model.errors import BadRow, TableError, TailraceError, Transient
from tailrace.model.row_values import without_values

ALIAS = "tailrace_target_file"

_TURN = 2.0  # Seconds that we keep the file under load.
_GAP = 0.12  # Seconds that readers then have to take it.
_LINGER = 0.5  # Seconds that we keep it unused.
_PATIENCE = 3.0  # Seconds that we wait for a reader before saying so.
_CACHE_KEPT = 16 << 20  # Bytes of the file that stay in memory when the rest is dropped.

_attachments: "weakref.WeakValueDictionary[Path, Attachment]" = weakref.WeakValueDictionary()
_registry = threading.Lock()


@contextmanager
def errors() -> Iterator[None]:
    """Raises the driver's errors as ours."""
    try:
        yield
    except duckdb.Error as error:
        reason = str(error).partition("\n")[0]
        message = f"The target reports: {reason}"
        if isinstance(error, duckdb.IntegrityError | duckdb.DataError | duckdb.InvalidInputException):
            raise BadRow(without_values(reason.partition("Error: ")[2] or reason)) from error
        if isinstance(error, duckdb.OutOfMemoryException):
            raise TailraceError(message, "Raise `memory_limit` beside the target's url.") from error
        if "No space left" in reason:
            raise Transient(message, "Free some disk space.") from error
        if isinstance(error, duckdb.TransactionException | duckdb.InterruptException | duckdb.ConnectionException):
            raise Transient(message) from error
        if isinstance(error, duckdb.ProgrammingError | duckdb.NotSupportedError | duckdb.DependencyException):
            raise TableError(message) from error
        raise TailraceError(message) from error


def attachment(path: Path, memory_limit: str) -> "Attachment":
    """Each file has one, since the system's lock does not keep two parts of one process apart."""
    with _registry:
        found = _attachments.get(path) or Attachment(path, memory_limit)
        _attachments[path] = found
        return found


class Attachment:
    def __init__(self, path: Path, memory_limit: str) -> None:
        self.path = path
        self._memory_limit = memory_limit
        self._database: duckdb.DuckDBPyConnection | None = None
        self._changed = threading.Condition()
        self._attached = False
        self._writable = False
        self._watched = False
        self._watcher: threading.Thread | None = None
        self.written = False
        self.holder: str | None = None
        """The program that had the file when we last tried to take it, if one did."""
        self.creating = threading.Lock()
        self._holders = 0
        self._due = 0.0
        """At this time it is the readers' turn."""
        self._used = 0.0
        self._returns = 0.0
        """Until this time the file is left to readers."""
        self._detaching = 0.0
        """The last DETACH took this many seconds."""

    @contextmanager
    def hold(self, write: bool) -> Iterator[duckdb.DuckDBPyConnection]:
        """Gives a connection on which the file is the catalog `ALIAS`. A file that is only read need not exist."""
        with self._changed, errors():
            cursor = self._admit(write).cursor()
            self._holders += 1
        try:
            yield cursor
        finally:
            with suppress(duckdb.Error):
                cursor.close()
            with self._changed:
                self._holders -= 1
                self._used = time.monotonic()
                self._changed.notify_all()
                if not self._writable:
                    self.let_go()

    def let_go(self) -> None:
        """Detaches the file, unless it is in use."""
        with self._changed:
            if self._attached and self._database and not self._holders:
                started = time.monotonic()
                self._attached = False
                try:
                    self._database.execute(f"DETACH {ALIAS}")
                except duckdb.Error:
                    # What was committed is in the file's log, which the next attach replays.
                    self._database.close()
                    self._database = None
                self._detaching = time.monotonic() - started
                self._changed.notify_all()

    def drop_cache(self) -> None:
        """DuckDB keeps the blocks that it has written until it reaches its limit, so that is lowered for a moment.

        Only a holder calls this, between statements. Another holder's statement could fail under the lower limit.
        """
        with self._changed, errors():
            if self._holders > 1 or not self._database:
                return
            ((cached, used),) = self._database.execute(
                "SELECT sum(memory_usage_bytes) FILTER (tag = 'BASE_TABLE'), sum(memory_usage_bytes) "
                "FROM duckdb_memory()"
            ).fetchall()
            if cached <= _CACHE_KEPT:
                return
            try:
                with suppress(duckdb.OutOfMemoryException):
                    self._database.execute(f"SET GLOBAL memory_limit = '{used - cached + _CACHE_KEPT}B'")
            finally:
                self._database.execute(f"SET GLOBAL memory_limit = '{self._memory_limit}'")

    def release(self) -> None:
        """Lets go for good: unless the file is in use, no thread of ours is left."""
        with self._changed:
            self.let_go()
            self._changed.wait_for(lambda: self._attached or not self._watched)
            ending = None if self._watched else self._watcher
        if ending:
            ending.join()

    def _admit(self, write: bool) -> duckdb.DuckDBPyConnection:
        if self._attached and self._writable and time.monotonic() > self._due:
            if self._changed.wait_for(lambda: not self._holders or time.monotonic() < self._due, 0.5):
                if time.monotonic() > self._due:
                    self.let_go()
                    self._returns = time.monotonic() + _GAP
            else:
                # A view or a long cycle has it, and waiting for them would only slow the rest.
                self._due = time.monotonic() + 2 * _TURN
        if write and not self._changed.wait_for(lambda: self._writable or not self._attached, _PATIENCE):
            raise Transient(f"{self.path} is being read in this process.")
        if self._database is None:
            config = {**OFFLINE, "memory_limit": self._memory_limit, "temp_directory": f"{self.path}.tmp"}
            self._database = duckdb.connect(config=config)
            self._database.execute("SET GLOBAL TimeZone = 'UTC'; SET GLOBAL catalog_error_max_schemas = 0")
            # Otherwise five groups of rows wait in memory, uncompressed, to be written together.
            self._database.execute("SET GLOBAL write_buffer_row_group_count = 1")
        if not self._attached:
            time.sleep(max(self._returns - time.monotonic(), 0))
            self._attach(self._database, write)
        return self._database

    def _attach(self, database: duckdb.DuckDBPyConnection, write: bool) -> None:
        path = str(self.path).replace("'", "''")
        what = f"'{path}' AS {ALIAS} (TYPE duckdb{'' if write else ', READ_ONLY'})"
        deadline = time.monotonic() + _PATIENCE
        while True:
            try:
                database.execute(f"ATTACH {what}" if write or self.path.exists() else f"ATTACH ':memory:' AS {ALIAS}")
                break
            except duckdb.Error as error:
                reason = str(error).partition("\n")[0]
                if not any(sign in reason for sign in ("Could not set lock", "handle conflict", "another process")):
                    fix = "Check that its folder exists and can be written, and that it is a DuckDB file."
                    raise TailraceError(f"Cannot open {self.path}: {reason}", fix) from error
                found = re.search(r"(?:held|open) in\s+(.*?\(PID \d+\)(?: by user [^.\s]+)?)", str(error), re.DOTALL)
                self.holder = found[1] if found else "another program"
                if time.monotonic() > deadline:
                    message = f"{self.path} is locked by another program; waiting for it."
                    raise Transient(message, "Close the file there, or read a copy of it.") from error
                time.sleep(0.02)
        self._attached = True
        self._writable = write
        self.holder = None
        self.written |= write
        # Detaching writes a checkpoint, which must not take most of the time.
        self._due = time.monotonic() + max(_TURN, 4 * self._detaching)
        if write and not self._watched:
            self._watched = True
            self._watcher = threading.Thread(target=self._watch, name="duckdb-release", daemon=True)
            self._watcher.start()

    def _watch(self) -> None:
        """Lets go when no cycle follows, as during a slow load."""
        with self._changed:
            while self._attached and self._writable:
                self._changed.wait(_LINGER / 2)
                if time.monotonic() - self._used > _LINGER:
                    self.let_go()
            self._watched = False
            self._changed.notify_all()
