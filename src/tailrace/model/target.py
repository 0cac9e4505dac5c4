"""The contract of a target. docs/internals/connectors.md has the canonical spellings and the conformance suite.

One thread calls `open`, `evolve`, `begin` and `idle`. Loaders and views are used from others at the same time, for
tables that the cycles then leave alone. Drivers' errors are raised as the kinds in `errors`.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tailrace.model.batch import Batch, Packed, Rows
from tailrace.model.checkpoint import Checkpoint, CycleRecord, Quarantined, Rejection
from tailrace.model.destination import Destination, Evolution, Mode
from tailrace.model.digests import Hasher
from tailrace.model.errors import Problem
from tailrace.model.position import Position
from tailrace.model.purge import Purge
from tailrace.model.schema import TableName, Type
from tailrace.model.scope import Scope
from tailrace.model.search import Reference
from tailrace.model.store import Store
from tailrace.model.verification import VerificationRecord

if TYPE_CHECKING:
    from tailrace.model.resumable import LoadFolder, ResumableLoader


@dataclass(frozen=True)
class Care:
    """Care says how to write a batch."""

    first_seq: int = 1
    """The batch may use two `_seq` numbers per change, starting here."""
    isolate: bool = False
    """An earlier try raised `BadRow`: take the time to find the rows at fault, and return them as rejected."""
    overwrite: bool = False
    """While isolating, an insert may replace a row that is in its way."""
    replace: bool = False
    """To update a mirror's rows, delete and insert them."""
    mending: bool = False
    """The rows are a mend's. Unlike the log's changes, they do not come again in the same order after a failure."""
    continues_load: bool = False
    """The batch is of an instalment that is not its load's first. See `Target.takes_instalments`."""


@dataclass
class Written:
    rows: int = 0
    rejected: list[Rejection] = field(default_factory=list)
    """The target cannot hold these rows, so they were left out. Their earlier versions are removed from a mirror."""
    unmatched: int = 0
    """This counts the updates and deletes that found no row. Such an update is inserted if it is whole."""
    incomplete: int = 0
    """This counts the unmatched updates that could not be inserted, because they have missing cells."""


@dataclass(frozen=True)
class Occupancy:
    """What is already at a destination."""

    has_rows: bool = False
    owner: str | None = None
    """This names another task that writes there and does not share the table by `origin_column`."""


class Loader(ABC):
    """A bulk path for one table's rows, which no reader sees until a cycle joins it."""

    packing = ""
    """This names the engine's own format and the columns' types, if it takes rows so. See `Snapshot.packed_parts`."""

    @abstractmethod
    def write(self, rows: Rows, isolate: bool) -> Written:
        """Adds rows, and is called from several threads at once. See `Care.isolate`."""

    def write_packed(self, rows: Packed) -> None:
        """Adds packed rows, from several threads.

        After a `BadRow`, the engine starts again with a new loader and `write`.
        """
        raise NotImplementedError

    def number_changes(self, mark: str, first_seq: int) -> None:
        """Comes before `Cycle.join` in `changes` mode. The rows are loads at this mark, numbered from `first_seq`."""
        raise NotImplementedError

    @abstractmethod
    def finish(self) -> None:
        """Does the slow work, such as building indexes, so that joining is quick."""

    @abstractmethod
    def discard(self) -> None:
        """Cleans up, joined or not. What a crash leaves is removed by the next `open`."""


class View(ABC):
    """The target's rows as of one commit."""

    narrows = False
    """The view can find the rows of a scope without reading all of the table, so a mend takes many short steps."""

    @abstractmethod
    def rows(self, table: Destination) -> Iterator[Rows]:
        """Reads the task's live rows (not deleted, not superseded) in `table.columns`. It may be called again."""

    def rows_in(self, table: Destination, scope: Scope) -> Iterator[Rows] | None:
        """Like `rows`, for those within the scope's ranges and values. With None, the engine filters `rows`.

        A range must be compared by the kind of the destination's column, whatever type the target has given it.
        """
        return None

    def hasher(self, table: Destination, hashed: Sequence[str], scope: Scope) -> Hasher | None:
        """Returns the rows of `rows_in` for the server to hash by the `hashed` columns, if it can."""
        return None

    def stored_type(self, table: Destination, name: str) -> Type | None:
        """Returns the type that the target's own column has, where a user may have chosen it."""
        return None

    def overlapping(self, table: Destination, scope: Scope) -> Iterator[Rows] | None:
        """Reads the keys of a history that have two versions at one time. With None, the engine looks for them."""
        return None

    def respell(self, table: Destination, rows: Rows) -> Rows:
        """Returns these source rows as `rows` would give them back.

        A value that the target cannot hold is unchanged.
        """
        return rows

    @abstractmethod
    def close(self) -> None: ...


class Cycle(ABC):
    """One commit. Nothing of it is visible before `commit`, and after any error the engine calls `abort`."""

    @abstractmethod
    def write(self, table: Destination, batch: Batch, care: Care) -> Written:
        """Applies changes in the table's mode, on top of earlier writes of this cycle. See `fold`, `change_rows`."""

    def join(self, loader: Loader, time: int) -> None:
        """Replaces the task's rows in the table by the loader's, making the table if need be."""
        raise NotImplementedError

    def find(self, table: Destination, reference: Reference, values: Rows, limit: int) -> Rows | None:
        """Returns the present rows that may refer to these values, earlier writes of this cycle included.

        Those are the rows that `Reference.may_refer` flags, or just those that the source's own collation finds. It may
        stop once it has more than `limit`. The table has a key, and no value is NULL. With None, a cascade that the
        log omits is mended instead of derived.
        """
        return None

    def lock(self, table: Destination, keys: Rows) -> Rows:
        """Returns the rows with these keys, in order, and locks them until the commit.

        An absent row has every cell missing. Only two-way replication calls it.
        """
        raise NotImplementedError

    def execute(self, statement: str, parameters: Mapping[str, object]) -> None:
        """Runs the user's SQL, whose parameters are spelled `:name`."""
        raise NotImplementedError

    @abstractmethod
    def commit(
        self,
        checkpoint: Checkpoint,
        changed: Collection[str],
        record: CycleRecord | None,
        rejected: Sequence[Rejection],
    ) -> None:
        """Stores all of it with the rows, or raises `Fenced` if the target was opened by another since.

        `changed` names the table states that differ from the last commit or are gone. `record` replaces one with
        the same id; without it, no row was written.
        """

    @abstractmethod
    def abort(self) -> None:
        """Undoes the cycle, and never raises."""


class Target(ABC):
    modes: Sequence[Mode] = tuple(Mode)
    """The first mode is the default."""
    default_window = 0.0
    """The window lasts this many seconds unless the task file sets one."""
    heartbeat = 3.0
    """This many seconds pass between commits that only advance the position."""
    runs_sql = False
    sql_in_cycle = True
    """If this is false, SQL steps run after the cycle's commit, at least once, in a cycle without rows."""
    comparable = True
    """The target has `view`. Without it there is no `verify`. See also `reads_back`."""
    fills_missing = True
    """The target can look a missing cell up in what it stored."""
    takes_instalments = False
    """A load may come a range of keys at a time, each in a cycle of its own, although readers then see it arrive.

    A target that has kept a part of an instalment whose cycle failed raises `Stale`, and the load starts again.
    """
    shares_tables = False
    """The target supports `origin_column`."""
    replaces_unseen = False
    """The target heeds `Care.replace`, and nobody can tell, as it has no triggers and no log that others read."""
    two_way = False
    """The target supports `on_conflict`, so it has `site`, `feeders` and `Cycle.lock`."""
    purges = False
    """The target has `purge`."""
    hashes_past = True
    """A purge hashes a hashed column's old values. If not, it sets them to NULL."""
    room_for_groups = 250_000
    """A table's stored state may take so many characters more, for an aggregate's counts."""
    beyond_purge = "anything that was written there"
    """This tells the user where old values can still be after a purge."""

    @abstractmethod
    def check(self, tables: Sequence[Destination]) -> list[Problem]:
        """Returns what keeps the target or a table (named as its destination) from being written. It only reads."""

    @abstractmethod
    def occupancy(self, tables: Sequence[Destination]) -> dict[TableName, Occupancy]:
        """Says what is already at each destination, and only reads. Tables that do not exist may be left out."""

    @abstractmethod
    def peek(self) -> Checkpoint:
        """Returns where the task stands, or an empty checkpoint. It only reads."""

    @abstractmethod
    def open(self, owner: str, again: bool) -> Checkpoint:
        """Raises the epoch, so that earlier writers fail, waits out any commit in doubt, and says where it stands.

        `owner` is unique to this process. With `again` it is reconnecting, and raises `Fenced` if it is no longer
        the owner.
        """

    @abstractmethod
    def evolve(self, evolution: Evolution) -> None:
        """Creates or alters a table, outside any cycle. Harmless to repeat. Raises `TableError` if it cannot."""

    @abstractmethod
    def begin(self, cycle_id: int) -> Cycle: ...

    @abstractmethod
    def cycles(self, limit: int, through: int | None = None, pending: bool = False) -> list[CycleRecord]:
        """Returns the latest records with ids up to `through`, newest first.

        `pending` picks those with steps to run.
        """

    def failed_cycles(self, limit: int, through: int | None = None) -> list[CycleRecord]:
        """Like `cycles`, for the records with `has_failed`. By default it looks among the last 10,000."""
        return [record for record in self.cycles(10_000, through) if record.has_failed][:limit]

    @abstractmethod
    def forget(self) -> None:
        """Removes the task's checkpoint. Rows and the record of cycles stay, and cycle ids go on rising."""

    @abstractmethod
    def close(self) -> None:
        """Closes connections, and interrupts calls that are waiting in other threads where it can."""

    def loader(self, evolution: Evolution) -> Loader | None:
        """Returns a bulk path for the table, if the target has one.

        Without one, the engine stages the rows in files, calls `evolve`, and writes them as batches.
        """
        return None

    def resumable_loader(self, evolution: Evolution, token: str) -> "ResumableLoader | None":
        """Returns the loader that has this token, or else a new one. With None, the engine asks for `loader`."""
        return None

    def load_folder(self) -> "LoadFolder | None":
        """Returns where the engine may stage a load that has no loader. With None, it uses its own disk."""
        return None

    def discard_load(self, token: str) -> None:  # noqa: B027
        """Removes what is left of a load that will not resume. Harmless to repeat."""

    def purge(self, purge: Purge) -> None:  # noqa: B027
        """Erases a table's old values, between two cycles. Harmless to repeat. Raises `TableError` if it cannot."""

    def view(self) -> View:
        raise NotImplementedError

    def store(self) -> Store | None:
        """See `Source.store`."""
        return None

    def reads_back(self, table: Destination) -> bool:
        """Returns whether a view gives this table's present rows. If not, a mend sends it the source's rows again."""
        return self.comparable and table.mode is not Mode.CHANGES

    def holds_impossible_dates(self, table: Destination) -> bool:
        """Returns whether a date such as 2031-00-00 may be stored in this table, rather than be a bad row.

        A target that cannot be compared is sent the whole table by a mend, so it has to say so itself.
        """
        return self.comparable

    def view_for_load(self) -> View:
        """Returns a view that need not keep cycles waiting, because its rows may be of several commits."""
        return self.view()

    def site(self) -> str:
        """Returns this database's random name, and makes it and the tables of `two_way` if need be.

        It needs no `open`.
        """
        raise NotImplementedError

    def feeders(self) -> dict[TableName, tuple[str, Position]]:
        """Returns the source's identity and position for each table that any task writes here. It only reads."""
        raise NotImplementedError

    def obstacle(self) -> Problem | None:
        """Says what the task's writes wait for now, such as a lock and its holder. `diagnose` asks from any thread."""
        return None

    def waits_for_network(self) -> bool:
        """Says whether the server waits for bytes from us in an open cycle. `diagnose` asks from any thread."""
        return False

    def exceptions(self, limit: int) -> list[Quarantined]:
        """Returns the task's latest quarantined rows, newest first. It only reads."""
        return []

    def add_verifications(self, records: Sequence[VerificationRecord]) -> None:  # noqa: B027
        """Keeps these for good, between two cycles. A target that is `comparable` should have a place for them."""

    def round_trip(self) -> float | None:
        """Returns the seconds that the cheapest request takes, or None with no network.

        `diagnose` asks from any thread.
        """
        return None

    def idle(self) -> None:  # noqa: B027
        """Is called when no cycle has been due for a moment."""
