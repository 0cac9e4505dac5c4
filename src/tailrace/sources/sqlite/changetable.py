"""A task's own tables in the source: its changes, the layouts they were logged in, and rows about to be replaced.

A trigger cannot see where a transaction ends, so each change has a mark of its own, and a position is the last
change that some reader saw committed. A mark holds a random number from its row. That row stays until a later one
is released, so finding it proves that this is still the same log.
"""

import hashlib
import math
import re
import time
from dataclasses import dataclass
from sqlite3 import Connection

from tailrace.model.checkpoint import from_json, to_json
from tailrace.model.errors import Gap, TailraceError
from tailrace.model.position import Position
from tailrace.model.schema import Column

FORMAT_VERSION = 1
BEFORE_UPDATE = 100
"""The `op` of an old image, which the new one follows. Other rows have an `Op`."""
MARK = re.compile(r"[0-9A-F]{16}-[0-9A-F]{8}")

_PRUNED_AT_ONCE = 10_000


def mark(seq: int, proof: int) -> str:
    return f"{seq:016X}-{proof:08X}"


def seq_of(position: Position) -> int:
    return int(position.mark[:16], 16) if MARK.fullmatch(position.mark) else -1


@dataclass(frozen=True)
class Layout:
    """What one set of triggers logs. It never changes."""

    table: str
    signature: str
    names: tuple[str, ...]
    logged: tuple[Column, ...]
    """In the change table's c0, c1 and so on."""
    key: tuple[str, ...]
    since: int


@dataclass(frozen=True)
class Capture:
    id: int
    layout: Layout
    odd_key: bool | None
    """Some row's key is NULL, or could be spelled like another's. None until the table has been searched."""


class ChangeTable:
    def __init__(self, task: str) -> None:
        digest = hashlib.sha256(task.encode()).hexdigest()[:8]
        self.prefix = f"tailrace_{re.sub('[^a-z0-9]+', '_', task.lower())[:30]}_{digest}"
        self.changes = f"{self.prefix}_changes"
        self.layouts = f"{self.prefix}_layouts"
        self.displaced = f"{self.prefix}_displaced"
        self._format = f"{self.prefix}_format"

    def objects(self, connection: Connection) -> list[tuple[str, str]]:
        """The type and name of each thing that the task has made, triggers first."""
        query = "SELECT type, name FROM sqlite_master WHERE name GLOB ? ORDER BY type DESC, name"
        return connection.execute(query, [f"{self.prefix}_*"]).fetchall()

    def exists(self, connection: Connection) -> bool:
        tables = (self._format, self.changes, self.layouts, self.displaced)
        found = [connection.execute("SELECT 1 FROM pragma_table_info(?)", [name]).fetchone() for name in tables]
        version = found[0] and connection.execute(f"SELECT max(version) FROM {self._format}").fetchone()[0]
        if version and version > FORMAT_VERSION:
            message = f"The source's change table has format {version}; this Tailrace reads up to {FORMAT_VERSION}."
            raise TailraceError(message, "Upgrade Tailrace.")
        return all(found)

    def remove(self, connection: Connection, most: int | None = None) -> list[tuple[str, str]]:
        objects = self.objects(connection)[:most]
        for type_, name in objects:
            connection.execute(f"DROP {type_} {name}")
        return objects

    def create(self, connection: Connection, width: int) -> None:
        """Values go in columns without a type, which alter nothing. No constraint can fail the application's write."""
        self.remove(connection)
        at = "at DEFAULT (julianday('now'))"
        values = "".join(f", c{number}" for number in range(width))
        proof = "proof DEFAULT (random() & 2147483647)"
        for table in (
            f"{self.changes} (seq INTEGER PRIMARY KEY, {proof}, {at}, layout, op{values})",
            f"{self.displaced} (seq INTEGER PRIMARY KEY, {at}, layout, place{values})",
            f"{self.layouts} (id INTEGER PRIMARY KEY, name, layout, odd_key)",
            f"{self._format} AS SELECT {FORMAT_VERSION} AS version",
        ):
            connection.execute(f"CREATE TABLE {table}")
        self.restart(connection)

    def restart(self, connection: Connection) -> Position:
        """Begins after a hole, which no reader crosses. The clock keeps marks rising when the table is made again."""
        query = f"INSERT INTO {self.changes} (seq) SELECT max(?, coalesce(max(seq), 0) + 2) FROM {self.changes}"
        connection.execute(query, [time.time_ns() // 10])
        return self.head(connection)

    def head(self, connection: Connection) -> Position:
        query = f"SELECT seq, proof FROM {self.changes} ORDER BY seq DESC LIMIT 1"
        last = self.exists(connection) and connection.execute(query).fetchone()
        return Position(mark(*(last or (0, 0))))

    def tail(self, connection: Connection) -> Position | None:
        """The earliest position from which it can be read."""
        query = f"SELECT seq, proof FROM {self.changes} ORDER BY seq LIMIT 1"
        first = self.exists(connection) and connection.execute(query).fetchone()
        return Position(mark(*first)) if first else None

    def gap(self, after: Position, reason: str) -> Gap:
        return Gap(f"There is a gap in the source's log after position {after}: table {self.changes} {reason}.")

    def require(self, connection: Connection, after: Position) -> None:
        if not self.exists(connection):
            raise self.gap(after, "was removed, or the file was replaced")
        found = connection.execute(f"SELECT seq, proof FROM {self.changes} WHERE seq = ?", [seq_of(after)]).fetchone()
        if not found or mark(*found) != after.mark:
            raise self.gap(after, "was pruned or made again, or the file was replaced or restored")

    def prune(self, connection: Connection, keep: Position) -> bool:
        """Removes some of what is before `keep`, and says whether there may be more."""
        self.require(connection, keep)
        early = f"SELECT seq FROM {self.changes} WHERE seq < ? ORDER BY seq LIMIT {_PRUNED_AT_ONCE}"
        removed = connection.execute(f"DELETE FROM {self.changes} WHERE seq IN ({early})", [seq_of(keep)]).rowcount
        return removed == _PRUNED_AT_ONCE

    def captures(self, connection: Connection, table: str | None = None) -> dict[str, Capture]:
        """The latest of each table, whether or not its triggers are still there."""
        if not self.exists(connection):
            return {}
        query = f"SELECT max(id), layout, odd_key FROM {self.layouts} WHERE ?1 IS NULL OR name = ?1 GROUP BY name"
        found = [Capture(id_, from_json(Layout, text), odd) for id_, text, odd in connection.execute(query, [table])]
        return {capture.layout.table: capture for capture in found}

    def layout(self, connection: Connection, id_: int) -> Layout | None:
        found = connection.execute(f"SELECT layout FROM {self.layouts} WHERE id = ?", [id_]).fetchone()
        return from_json(Layout, found[0]) if found else None

    def widen(self, connection: Connection, width: int, seconds: float = math.inf) -> bool:
        """Says whether it got there in time. For each new column, SQLite parses the whole schema again."""
        deadline = time.monotonic() + seconds
        query = "SELECT count(*) FROM pragma_table_info(?) WHERE name GLOB 'c[0-9]*'"
        for number in range(connection.execute(query, [self.changes]).fetchone()[0], width):
            for table in (self.changes, self.displaced):
                connection.execute(f"ALTER TABLE {table} ADD COLUMN c{number}")
            if time.monotonic() > deadline:
                return False
        return True

    def add(self, connection: Connection, layout: Layout, odd_key: bool | None) -> Capture:
        self.widen(connection, len(layout.logged))
        query = f"INSERT INTO {self.layouts} (name, layout, odd_key) VALUES (?, ?, ?)"
        id_ = connection.execute(query, [layout.table, to_json(layout), odd_key]).lastrowid
        return Capture(id_ or 0, layout, odd_key)
