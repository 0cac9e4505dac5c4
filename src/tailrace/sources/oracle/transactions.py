"""Keeps mined changes on disk until their transactions end, and takes back those that are undone."""

import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import count
from typing import NamedTuple

_NO_ROW = "AAAAAAAAAAAAAAAAAA"


class Code(IntEnum):
    """OPERATION_CODE of V$LOGMNR_CONTENTS."""

    INSERT = 1
    DELETE = 2
    UPDATE = 3
    DDL = 5
    START = 6
    COMMIT = 7
    LOB_LOCATOR = 9
    MARKER = 27
    MISSING_SCN = 34
    ROLLBACK = 36
    XML_BEGIN = 68
    LONG_STRING = 91
    UNSUPPORTED = 255


LARGE_WRITES = (Code.LOB_LOCATOR, Code.LONG_STRING, Code.XML_BEGIN)
"""Each names a row, and the column of it whose value follows in pieces."""
_UNDOES = {Code.DELETE: Code.INSERT, Code.INSERT: Code.DELETE, Code.UPDATE: Code.UPDATE}


class Mined(NamedTuple):
    table: str
    code: int
    row_id: str
    sql: str


@dataclass(slots=True)
class Transaction:
    number: int
    first_scn: int
    begun: bool
    """Its start was mined."""
    needed_from: int
    """LogMiner reads from here for it. This moves on while it has touched no wanted table."""
    changes: int = 0
    lob_writers: set[str] = field(default_factory=set)
    stale: dict[str, str] = field(default_factory=dict)
    """This says why each of these tables is in doubt if the transaction commits."""

    @property
    def is_idle(self) -> bool:
        return not (self.changes or self.stale)


class Transactions:
    """Open ones are known by undo segment and slot, since LogMiner may not know the rest of an XID."""

    def __init__(self) -> None:
        self.open: dict[bytes, Transaction] = {}
        self._numbers = count()
        # A temporary file with no name, which even a crash does not leave behind.
        self._store = sqlite3.connect("", check_same_thread=False)
        self._store.executescript("""
            PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA cache_size = -16000;
            CREATE TABLE mined (place INTEGER PRIMARY KEY, number INT, name TEXT, code INT, row_id TEXT, sql TEXT);
            CREATE INDEX by_number ON mined (number);
        """)

    def new(self, scn: int, begun: bool) -> Transaction:
        return Transaction(next(self._numbers), scn, begun, scn)

    def begin(self, xid: bytes, scn: int) -> None:
        if dead := self.end(xid):
            self.forget(dead)
        self.open[xid[:4]] = self.new(scn, begun=True)

    def of(self, xid: bytes, scn: int) -> Transaction:
        slot = xid[:4]
        if slot not in self.open:
            self.open[slot] = self.new(scn, begun=False)
        return self.open[slot]

    def end(self, xid: bytes) -> Transaction | None:
        return self.open.pop(xid[:4], None)

    def add(self, transaction: Transaction, change: Mined) -> None:
        self._store.execute("INSERT INTO mined VALUES (NULL, ?, ?, ?, ?, ?)", (transaction.number, *change))
        transaction.changes += 1
        if change.code in LARGE_WRITES:
            transaction.lob_writers.add(change.table)

    def undo(self, transaction: Transaction, undoing: Mined) -> None:
        """Cancels the newest change to that row, with those just before it that wait for its row id."""
        if undoing.table in transaction.stale:
            return
        group: list[tuple[int, int]] = []
        query = "SELECT place, code, row_id FROM mined WHERE number = ? AND name = ? ORDER BY place DESC"
        cursor = self._store.execute(query, (transaction.number, undoing.table))
        for place, code, row_id in cursor:
            if row_id == (_NO_ROW if group else undoing.row_id):
                group.append((place, code))
            elif group:
                break
        cursor.close()
        certain = group and group[-1][1] == _UNDOES.get(Code(undoing.code)) and undoing.row_id != _NO_ROW
        if certain and undoing.table not in transaction.lob_writers:
            self._store.executemany("DELETE FROM mined WHERE place = ?", [(place,) for place, _ in group])
        else:
            transaction.stale[undoing.table] = "a partial rollback does not say what it undid"

    def changes(self, transaction: Transaction) -> Iterator[Mined]:
        query = "SELECT name, code, row_id, sql FROM mined WHERE number = ? ORDER BY place"
        return map(Mined._make, self._store.execute(query, (transaction.number,)))

    def forget(self, transaction: Transaction) -> None:
        if transaction.changes:
            self._store.execute("DELETE FROM mined WHERE number = ?", (transaction.number,))

    def close(self) -> None:
        self._store.close()
