"""Transactions on one SQLite file, and its errors.

Nothing here opens the file except through SQLite: closing any other descriptor would drop this process's locks.
"""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from sqlite3 import Connection

from tailrace.drivers.pool import Pool
from tailrace.model.errors import TailraceError, Transient

BUSY_SECONDS = 2.0


class FileLocked(Transient):
    """Another connection holds the file. It is no `Locked`, which the engine takes to be about a target's table."""


def quote(name: str) -> str:
    return '"{}"'.format(name.replace('"', '""'))


def is_busy(code: int) -> bool:
    return code & 0xFF in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_PROTOCOL)


def connect(uri: str) -> Connection:
    connection = sqlite3.connect(uri, BUSY_SECONDS, isolation_level=None, check_same_thread=False, uri=True)
    # SQLite stores text that is not UTF-8 if told to. It must get far enough to be refused by name.
    connection.text_factory = partial(str, encoding="utf-8", errors="surrogateescape")
    return connection


class Database:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self._pool = Pool(partial(_Session, self))

    def connect(self) -> Connection:
        self.inode()
        with self.errors():
            return connect(f"{self.path.as_uri()}?mode=rw")

    def inode(self) -> int:
        fix = "Check the path in its URL: sqlite:///relative (to the task file) or sqlite:////absolute."
        try:
            return self.path.stat().st_ino
        except OSError as error:
            raise TailraceError(f"Cannot open the source {self.path}: {error.strerror}.", fix) from error

    @contextmanager
    def transaction(self, write: bool = False, patience: float = BUSY_SECONDS) -> Iterator[Connection]:
        """Keep it short: unless the file is in WAL mode, even a reader holds up the application's commits."""
        with self._pool.lend() as session, self.errors():
            connection = session.connection
            session.finished = False
            connection.execute(f"PRAGMA busy_timeout = {round(patience * 1000)}")
            connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            yield connection
            connection.execute("COMMIT")
            session.finished = True

    @contextmanager
    def errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if is_busy(code):
                raise FileLocked(f"The source {self.path} is locked by another connection.") from error
            if code == sqlite3.SQLITE_FULL:
                fix = "Free some space beside it, and in the temporary folder."
                raise Transient(f"A disk is full while using the source {self.path}.", fix) from error
            if code == sqlite3.SQLITE_NOTADB:
                fix = "Check the path in its URL. An encrypted database cannot be read."
                raise TailraceError(f"The source {self.path} is not a SQLite database.", fix) from error
            fixes = {
                sqlite3.SQLITE_CANTOPEN: "Its URL must name a file that this user may read and write.",
                sqlite3.SQLITE_READONLY: "Let this user write the file and its folder.",
                sqlite3.SQLITE_CORRUPT: "Run PRAGMA integrity_check on it.",
            }
            raise TailraceError(f"The source {self.path} reports: {error}.", fixes.get(code, "")) from error

    def close(self) -> None:
        self._pool.close()


class _Session:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._inode = database.inode()
        self.connection = database.connect()
        self.finished = True

    def alive(self) -> bool:
        """It would go on reading a file that has been replaced."""
        with suppress(TailraceError):
            return self._database.inode() == self._inode
        return False

    def reset(self) -> bool:
        """After an error, a statement that was left unfinished may still hold a lock."""
        return self.finished

    def close(self) -> None:
        with suppress(sqlite3.Error):
            self.connection.rollback()
        self.connection.close()
