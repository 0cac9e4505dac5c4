"""The contract of a source. docs/internals/connectors.md has the canonical spellings and the conformance suite.

Methods of `Source` are called from several threads. Drivers' errors are raised as the kinds in `errors`.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from decimal import Decimal

from tailrace.model.batch import Chunk, Packed, Rows
from tailrace.model.digests import Hasher
from tailrace.model.errors import Problem, UsageError
from tailrace.model.position import Position
from tailrace.model.schema import Alteration, Table, TableName
from tailrace.model.scope import MAX_VALUES, Range, Scope
from tailrace.model.store import Store

CHUNK_BYTES = 8 << 20
"""About how much a source gathers into one chunk, or one piece of a load."""

SPAN_BYTES = 16 << 20
SPAN_ROWS = 100_000
"""A span of a load has about so many bytes at a scale of 1, or so many rows where only those can be counted."""

Part = Callable[[], Iterator[Rows]]
PackedPart = Callable[[], Iterator[Packed]]
Choose = Callable[[Collection[TableName]], Collection[TableName]]
"""This takes the names of all of a source's tables, and returns those that matter."""


@dataclass(frozen=True)
class Need:
    """A need says what the task requires of one table that it replicates."""

    table: Table
    columns: tuple[str, ...]
    """The task reads only these columns."""
    whole_before: str = ""
    """This says why whole before images are needed. It is empty if they are not."""
    prefers_whole: str = ""
    """This says what may happen without whole before images, if that is only worth a warning."""
    key: tuple[str, ...] = ()
    """This is the task's `key` for the table, if it has only plain columns. It serves a source that has no keys."""
    unseen: tuple[str, ...] = ()
    """If the table `has_unseen_columns`, these patterns match the ones that the task leaves out."""


@dataclass(frozen=True)
class LogHealth:
    """What `diagnose` and alerts learn from a source. Whatever it cannot tell stays as it is here."""

    written_bytes: int | None = None
    """The log ends here, on any scale that rises by one for each byte written."""
    unread_bytes: int | None = None
    headroom_bytes: int | None = None
    """This much more can be written before log that the task needs is discarded."""
    headroom_seconds: float | None = None
    """This takes the place of `headroom_bytes` where the log is kept by age."""
    obstacle: Problem | None = None
    """This holds changes back on the source itself, as a long open transaction or a stopped capture job does."""
    reader_stalled: Problem | None = None
    """The source's process that serves our stream has stopped working."""
    sender_waits: bool = False
    """That process has changes ready, and waits for the network or for us to take them."""
    facts: dict[str, str] = field(default_factory=dict)
    """These are shown as they are. One example is the journal receiver that is being read."""
    retained_bytes: int | None = None
    """This is set where the source holds back more log for the task than is unread."""


@dataclass(frozen=True)
class Span:
    """A stretch of a table, from `start` up to `end`. None leaves that end open. Only the source can compare ends."""

    start: str | None = None
    end: str | None = None


class Snapshot(ABC):
    """The source's rows after exactly the transactions whose marks are at most `position`'s.

    A source without exact snapshots must make replaying from `position` harmless, and set `Table.inexact`.
    """

    position: Position
    time: int | None = None
    """When it was taken, in microseconds since 1970, by the clock and to the precision of the log's commit times."""
    narrows = False
    """The snapshot has `parts_in` and `cut`, so a mend reads only what is in doubt, a range at a time."""
    is_cheap = False
    """Taking another locks nothing and signs nobody in, so a load does that every second or so."""
    most_values = MAX_VALUES
    """A load asks `parts_in` for up to so many keys at once."""

    @abstractmethod
    def parts(self, table: Table, columns: Sequence[str]) -> Sequence[Part]:
        """Returns readers that together give each row once, spelled as the stream spells it.

        They may run in parallel, and more than once. They raise `Stale` if the table has since been altered.
        """

    def parts_in(self, table: Table, columns: Sequence[str], scope: Scope) -> Sequence[Part] | None:
        """Like `parts`, for the rows within the scope's ranges and values. With None, the engine filters `parts`.

        Values are compared as the server compares them. See `tailrace.formats.conditions`.
        """
        return None

    def cut(self, table: Table, scope: Scope, column: str, rows: int) -> str | None:
        """Returns a value of the key's first column, below which about so many rows of the scope lie, and at least one.

        None means that not many more than that are left.
        """
        return None

    def are_below(self, table: Table, values: Sequence[str], bound: str) -> Sequence[bool]:
        """Says of each value of the key's first column whether a range that ends at the bound would hold it.

        A source that `loads_in_spans` by anything but numbers must ask its server.
        """
        return [Decimal(value) < Decimal(bound) for value in values]

    def hasher(self, table: Table, columns: Sequence[str], hashed: Sequence[str], scope: Scope) -> Hasher | None:
        """Returns the rows of `parts_in` for the server to hash by the `hashed` columns, if it can."""
        return None

    def packed_parts(self, table: Table, columns: Sequence[str], packing: str) -> Sequence[PackedPart] | None:
        """Does what `parts` does, if these columns can be had in just the form that a `Loader.packing` names."""
        return None

    def span_end(self, table: Table, start: str | None, scale: float) -> str | None:
        """Returns where the next span of a load should end, or None if it is the last. The table has a key.

        A row that no logged change touches is in the same span under every snapshot with the same `storage`.
        """
        column = table.key[0]
        rest = Scope() if start is None else Scope((Range(column, start),))
        return self.cut(table, rest, column, max(int(scale * SPAN_ROWS), 1))

    def span_parts(self, table: Table, columns: Sequence[str], span: Span) -> Sequence[Part]:
        if span == Span():
            return self.parts(table, columns)
        parts = self.parts_in(table, columns, Scope((Range(table.key[0], span.start, span.end),)))
        assert parts is not None, "A source that can cut a table can read what it has cut."
        return parts

    def packed_span_parts(
        self, table: Table, columns: Sequence[str], packing: str, span: Span
    ) -> Sequence[PackedPart] | None:
        return None

    def storage(self, table: Table) -> dict[str, str]:
        """If spans are places and not keys, this names the version of each file that has rows of the table."""
        return {}

    @abstractmethod
    def close(self) -> None: ...


class Stream(ABC):
    """One reader of the log, used by one thread."""

    @abstractmethod
    def read(self, linger: float) -> Chunk:
        """Returns committed changes in commit order, gathered for about `linger` seconds or up to `CHUNK_BYTES`.

        Returns within about a second, with an empty chunk if need be. A chunk ends at its last commit and has a
        position; only part of a larger transaction has none. The position advances while the tables are idle, and
        reaches whatever `head` or a snapshot has returned. What cannot be understood raises; it is never skipped.
        """

    @abstractmethod
    def release(self, position: Position | None) -> None:
        """Learns that every target has committed through `position`.

        It is called every second, whether or not the stream is read, so it can also keep the connection alive.
        """

    @abstractmethod
    def close(self) -> None: ...


class Source(ABC):
    logs_ddl = False
    """Its `alteration` can tell which column became which, although the columns have no lasting ids."""

    @abstractmethod
    def identity(self) -> str:
        """Names the database whose log the positions refer to: the same after a failover, else different."""

    @abstractmethod
    def tables(self) -> list[Table]:
        """Returns every user table, and none of Tailrace's own. It holds no lock on one while it waits for another."""

    def recall(self, tables: Collection[Table]) -> None:  # noqa: B027
        """Is told at a start how the targets last knew the tables, in case the source cannot describe one itself."""

    def awaited_tables(self) -> Collection[TableName]:
        """Names the tables that were left out of the last listing only because their columns are not known yet."""
        return ()

    def chosen_tables(self, choose: Choose) -> list[Table]:
        """Returns at least the chosen tables.

        It is called every few seconds to notice changes, so it should be cheap.
        """
        return self.tables()

    @abstractmethod
    def check(self, needs: Sequence[Need]) -> list[Problem]:
        """Returns what keeps the server or a table from being replicated. It only reads."""

    @abstractmethod
    def prepare(self, needs: Sequence[Need], alter: bool) -> list[Problem]:
        """Makes the log carry exactly those of these tables that are ready, and returns what is left to mend.

        Touches the user's tables only if `alter`. Never holds up the application: it returns a `waiting` problem.
        Once it returns, every later change to a ready table reaches the stream, an open one too.
        """

    @abstractmethod
    def head(self) -> Position:
        """Returns a position past everything committed so far, from which `changes` can start."""

    @abstractmethod
    def snapshot(self) -> Snapshot: ...

    def snapshot_while(self, wanted: Callable[[], bool]) -> Snapshot:
        """Takes a snapshot, but raises `Stopped` once it is no longer `wanted`. Override it if `snapshot` can wait."""
        return self.snapshot()

    def reading(self, after: Position, wanted: Callable[[], bool]) -> Snapshot:
        """Returns the rows for a step of a mend, which needs no exact snapshot and should not wait for one.

        The rows have every transaction through `after`, even one that the log showed before the tables did, and none
        beyond the reading's own position. They may have any of the transactions in between. See `snapshot_while`.
        """
        return self.snapshot_while(wanted)

    def reading_of(self, table: Table, after: Position, wanted: Callable[[], bool]) -> Snapshot:
        """Returns a `reading` in which only this table is read. Override it if a reading locks its tables."""
        return self.reading(after, wanted)

    def loads_in_spans(self, table: Table) -> bool:
        """Says whether a load of this table can go on under another reading. See `Snapshot.span_end`.

        Its readings must find thousands of rows by key quickly, and spell every value as the stream does.
        """
        return False

    def reading_for_load(self, after: Position, wanted: Callable[[], bool]) -> Snapshot:
        """Returns a `reading` that several threads read at once."""
        return self.reading(after, wanted)

    def glance(self) -> Snapshot:
        """Returns rows to show to a person. The position means nothing, so it need not wait, lock or make anything."""
        return self.snapshot()

    @abstractmethod
    def changes(self, after: Position) -> Stream:
        """Streams every transaction with a later mark. Earlier ones may come too, and the engine drops them.

        Raises `Gap` if the log no longer reaches back that far. `after` may pair a later mark with the `resume`
        of an earlier position.
        """

    @abstractmethod
    def drop(self) -> list[str]:
        """Removes what `prepare` made, and names it."""

    def close(self) -> None:  # noqa: B027
        """Closes connections, and interrupts calls that are waiting in other threads where it can."""

    def store(self) -> Store | None:
        """Lets the engine refuse a target that would write these very tables. It must not connect."""
        return None

    @property
    def keeps_position(self) -> bool:
        """Says whether `kept_position` outlasts the local disk, so that None proves that the task is new."""
        return False

    def kept_position(self) -> Position | None:
        """Returns where this task's log begins, if the source keeps one by the task's name. It only reads.

        Raises `Gap` if it kept one and has lost it.
        """
        return None

    def reader(self) -> str | None:
        """Describes another process that is reading this task's log, where the source can tell."""
        return None

    def lasting_reader(self, seconds: float = 5) -> str | None:
        """Returns `reader` after waiting for it to go, since one that has just left holds the log a moment longer."""
        deadline = time.monotonic() + seconds
        while (reader := self.reader()) and time.monotonic() < deadline:
            time.sleep(0.01)
        return reader

    def messages(self) -> Table | None:
        """Returns the table `two_way.MESSAGES`, if it exists. A two-way task needs it like any other table."""
        return None

    def recognises(self, position: Position) -> bool:
        """Says whether a position that some task took from a source of this identity is in this log. It only reads."""
        return True

    def require_history(self, position: Position) -> None:  # noqa: B027
        """Raises `Gap` if a failover has lost commits up to this position, which a target has. It only reads.

        `changes` vouches only for the target that is furthest behind.
        """

    def has_failed_over(self, since: Position) -> bool:
        """Says whether commits after this position, which an unfinished load may have copied, could have been lost."""
        return False

    def health(self, captured: Position) -> LogHealth:
        """Reports on the log quickly, and only reads. Another process may call it while the task is not running."""
        return LogHealth()

    def round_trip(self) -> float | None:
        """Returns the seconds that the cheapest request takes, for `diagnose`, or None where there is no network."""
        return None

    def start_afresh(self) -> None:  # noqa: B027
        """Begins keeping the log for this task, and discards any kept before.

        Called after `prepare`, and only when no target has a position or the user accepts a lost log.
        """

    def harmless(self, old: Table, new: Table) -> Alteration | None:
        """Given two unequal readings of a table, says which rows may have changed behind the log. None means all."""
        return None

    def alteration(self, old: Table, new: Table, after: Position, through: Position) -> Alteration | None:
        """Does what `harmless` does, for a source that can also consult the DDL in its log.

        The target knows the table as `old` at `after`, and `new` was read at `through`. `after` may pair a later mark
        with the `resume` of an earlier position. The stream should put an `Op.ALTER` change at each DDL statement:
        the engine then asks this before it goes past, even if the two readings are equal.

        If columns can be told apart, say so in `became` and `namings`, and put whatever else is uncertain in
        `rewritten` and `doubts`. None doubts every row, and leaves the engine to pair the columns by id or name.
        """
        return self.harmless(old, new)

    def locate(self, start: str | datetime, tables: Sequence[Table], applied: datetime | None) -> Position:
        """Returns the position that `run --from` means, if the log has all of these tables' changes since.

        `applied` is the commit time of the last transaction that the task has applied, if any.
        """
        raise UsageError("This source's log cannot be entered at a chosen position or time.", "Run without --from.")
