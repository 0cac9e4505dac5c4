"""What differs between SQL engines. The rest of this package speaks to a database only through these classes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import pyarrow as pa

from tailrace.drivers.timing import round_trip_seconds
from tailrace.formats.digests import HashGrammar
from tailrace.model.batch import Packed, Rows
from tailrace.model.destination import Destination
from tailrace.model.errors import BadRow, Problem, TableError, TailraceError, Transient
from tailrace.model.schema import Column, TableName, Type
from tailrace.targets.relational.catalog import Index, Stored, StoredColumn
from tailrace.targets.sql.grammar import Grammar
from tailrace.targets.sql.pending import Pending, known
from tailrace.targets.sql.stage import Stage

__all__ = ["SAVEPOINT", "Dialect", "Index", "Outputs", "Session", "SqlSnapshot", "Stored", "StoredColumn"]

SAVEPOINT = ("SAVEPOINT tailrace", "ROLLBACK TO SAVEPOINT tailrace", "RELEASE SAVEPOINT tailrace")
"""These statements set a savepoint, go back to it and, where the engine needs that, release it."""

Outputs = Mapping[str, StoredColumn]
"""A query selects its values as v0, v1 and so on. This gives each one's name and stored type, in that order."""


def require_written(table: Stored, written: int, expected: int) -> None:
    if written < expected:
        message = f"A trigger of {table.name} on the target skipped {expected - written:,} of {expected:,} rows."
        raise TableError(message, "Have it return every row, or enable it without ALWAYS or REPLICA.")


class Session(ABC):
    """One connection. Errors are raised as the kinds in `errors`.

    A statement that works on a set of rows reads them from a `Stage`, under the name that `Dialect.staged` gives.
    How the rows get there is the session's affair: as parameters, as Arrow arrays, or through a temporary table.

    The methods that start with `send` may only queue their statement. Every other method sends the queue first.
    """

    savepoint_statements: tuple[str, ...] = SAVEPOINT
    working_for: TableName | None = None
    """A statement that is queued now is this destination's. See `turns`."""

    @abstractmethod
    def query(self, *statements: str) -> list[tuple[Any, ...]]:
        """Runs the statements, in one round trip if the driver can, and returns the rows of the last."""

    @abstractmethod
    def run(self, statement: str, stage: Stage | None = None) -> int:
        """Returns how many rows the statement found, whether or not it changed their values."""

    @abstractmethod
    def read(self, query: str, outputs: Outputs, stage: Stage | None = None) -> Rows:
        """Returns the rows in canonical text. The query selects each value through `Dialect.spell`."""

    @abstractmethod
    def append(self, table: Stored, columns: Sequence[StoredColumn], arrays: Sequence[pa.Array]) -> None:
        """Inserts the rows by the engine's bulk path."""

    def send_run(self, statement: str, stage: Stage | None = None) -> Pending[int]:
        """See `run`."""
        return known(self.run(statement, stage))

    def send_query(self, *statements: str) -> Pending[list[tuple[Any, ...]]]:
        """See `query`. None of the statements may commit, since an earlier one's reply has yet to be checked."""
        return known(self.query(*statements))

    def send_check(self, check: Callable[[list[tuple[Any, ...]]], None], *statements: str) -> None:
        """Like `send_query`. As soon as the rows arrive, `check` sees them, and may raise."""
        check(self.query(*statements))

    def send_read(self, query: str, outputs: Outputs, stage: Stage | None = None) -> Pending[Rows]:
        """See `read`."""
        return known(self.read(query, outputs, stage))

    def send_append(self, table: Stored, columns: Sequence[StoredColumn], arrays: Sequence[pa.Array]) -> Pending[None]:
        """See `append`."""
        self.append(table, columns, arrays)
        return known(None)

    def flush(self) -> None:  # noqa: B027
        """Sends the queue, and raises the error of the first statement in it that fails."""

    def append_packed(self, table: Stored, rows: Packed) -> None:
        """Inserts rows that have every column of the table. See `Dialect.packing`."""
        raise NotImplementedError

    @abstractmethod
    def unfit(self, values: pa.Array, source: Type, column: StoredColumn, thorough: bool) -> dict[int, str]:
        """Returns, by row, why the column cannot hold a value.

        Values on which a write would raise `BadRow` need be found only if `thorough` is set.
        """

    def unfit_rows(self, columns: Sequence[tuple[pa.Array, StoredColumn]]) -> dict[int, str]:
        """Returns, by row, why the table cannot hold these values together."""
        return {}

    def unmatchable(self, values: pa.Array, source: Type, column: StoredColumn) -> Collection[int]:
        """Returns the places of the values that no row can have. They need not be values of the source's column."""
        return self.unfit(values, source, column, thorough=True)

    @abstractmethod
    def describe(self, names: Sequence[TableName]) -> list[Stored]:
        """Returns the tables that exist, as this transaction sees them. It may add others, if they cost no more."""

    def glance(self, name: TableName) -> Stored | None:
        """Returns only a committed table's columns, at a cost that does not grow with the catalog."""
        return next(iter(self.describe([name])), None)

    def glance_at(self, names: Sequence[TableName]) -> dict[TableName, Stored]:
        """Is `glance` for each of these that exists."""
        return {name: stored for name in names if (stored := self.glance(name))}

    @abstractmethod
    def tables_named(self, prefix: str) -> list[TableName]: ...

    @abstractmethod
    def provide(self, schema: str, columns: Sequence[Column]) -> None:
        """Creates the schema and whatever these columns' types need, in a transaction of its own."""

    def may_create(self, schema: str) -> bool:
        return True

    @abstractmethod
    def problems(self, tables: Sequence[tuple[Destination, Stored | None]], control: Stored | None) -> list[Problem]:
        """Returns what the engine or the user's privileges forbid. `control` is the table tailrace_status."""

    @abstractmethod
    def execute(self, statement: str, values: Sequence[object]) -> None:
        """Runs one of the user's statements, as the user's own connection would."""

    def expect(self, table: Stored) -> None:  # noqa: B027
        """Says that `prepare` will follow, so that the questions about many tables can share a round trip."""

    def prepare(self, table: Stored, searches: int, indexed: bool) -> None:  # noqa: B027
        """Silences triggers and steers the planner until the commit, before a write that looks for `searches` rows.

        It must look for triggers itself, since `table` may be older than they are. If it cannot silence them, it
        raises `TableError`.
        """

    def may_skip_rows(self, table: Stored) -> bool:
        """Says, after `prepare`, whether a trigger that cannot be silenced may keep a row from being written."""
        return False

    def confirm_silent(self, table: Stored) -> None:  # noqa: B027
        """Raises `TableError` if a trigger appeared during a write, where `prepare` cannot lock new ones out."""

    def imitate(self, table: TableName, successor: TableName) -> bool:
        """Makes an empty copy of the table, where DDL commits. Returns False if `swap` would lose the user's work."""
        return False

    def swap(self, table: TableName, successor: TableName, aside: str) -> None:
        """In one step, the table is renamed `aside` and its successor takes its name."""
        raise NotImplementedError

    def lock(self, name: str) -> None:  # noqa: B027
        """Keeps other tasks from the DDL of this name until the commit, and bounds the wait for the DDL's locks."""

    def evict(self) -> None:  # noqa: B027
        """Ends the open transactions of the task's other connections, which may belong to a frozen process."""

    @contextmanager
    def savepoint(self) -> Iterator[None]:
        setting, undoing, *releasing = self.savepoint_statements
        self.query(setting)
        try:
            yield
            # A statement that is still queued has to fail here, where its work can be undone.
            self.flush()
        except BadRow as error:
            try:
                self.query(undoing, *releasing)
            except Transient:
                raise
            except TailraceError as failure:
                # To go on would be to commit the position without the cycle's earlier rows.
                raise TableError(f"A bad row ended the target's transaction: {error.message}") from failure
            raise
        if releasing:
            self.query(*releasing)


class SqlSnapshot(ABC):
    """The target's tables as of one commit."""

    @abstractmethod
    def describe(self, name: TableName) -> Stored | None: ...

    @abstractmethod
    def scan(self, query: str, outputs: Outputs) -> Iterator[Rows]:
        """Yields the rows that `Session.read` would return, in pieces, so that memory stays bounded."""


class Dialect(Grammar, ABC):
    """An engine's connections and types, and what it can and cannot do."""

    control_schema = "tailrace"
    begin: tuple[str, ...] = ("BEGIN",)
    """These statements start a transaction that writes."""
    begin_reading: tuple[str, ...] = ("BEGIN",)
    queues = False
    """Its sessions send many statements in one round trip."""
    ping: str | None = None
    """The cheapest query, by which `round_trip` times the network. An engine in this process has none."""
    transactional_ddl = True
    """Where DDL commits, a cycle's own connection never runs it, and keys are made with their table."""
    may_autocommit = False
    """The engine or its driver might ignore a rollback, so the target tries one when it opens."""
    keeps_order = False
    """Reading a stage gives its rows in their order."""
    savepoints = True
    """Without savepoints, a row that breaks a constraint is found only if a query can find it beforehand."""
    alters_keys = True
    """If this is false, a table is built again to change its keys or their types, or to drop a column before them."""
    alters_columns = True
    """If this is false, a table is built again to drop or retype any column."""
    not_null = True
    """If this is false, only keys are made NOT NULL, because the engine could not take the constraint back."""
    renames_tables = True
    """An engine that cannot rename a table has no shadows, so a load comes as batches."""
    resumes_loads = True
    """Several transactions of a few seconds can write one shadow at once, and keep no cycle waiting."""
    indexes_removed_rows = False
    """A new index takes in the rows that an older transaction can still see, so it may find old duplicates."""
    has_snapshots = True
    """Without snapshots, cycles wait while a view is open."""
    adds_defaults = True
    """A new column can fill the rows through a default, which is then dropped. Otherwise an UPDATE fills them."""
    has_impossible_dates = False
    """Its own date types hold values such as 2031-00-00."""
    replaces_unseen = False
    """See `Target.replaces_unseen`."""
    plain_indexes = True
    """An index that is not unique is of use to the engine."""
    indexes_references = False
    """A child table is given an index on its reference, where that keeps no column from being altered or dropped."""
    expression_indexes = False
    hashing: HashGrammar | None = None
    """With it, the engine hashes its own rows for a comparison."""
    inline_keys = False
    """Keys are made with their table even though DDL is transactional."""
    creating: AbstractContextManager[object] = nullcontext()
    """This is held while schemas and control tables are made, where `Session.lock` does not keep threads apart."""

    @abstractmethod
    def session(self, write: bool = True) -> AbstractContextManager[Session]:
        """Rolls back on leaving whatever was not committed. Without `write`, it creates nothing."""

    @abstractmethod
    def snapshot(self) -> AbstractContextManager[SqlSnapshot]: ...

    @abstractmethod
    def close(self) -> None: ...

    def idle(self) -> None:
        """See `Target.idle`."""

    def obstacle(self) -> Problem | None:
        """See `Target.obstacle`."""
        return None

    def waits_for_network(self) -> bool:
        """See `Target.waits_for_network`."""
        return False

    def round_trip(self) -> float | None:
        """See `Target.round_trip`."""
        query = self.ping
        if query is None:
            return None
        with self.session(write=False) as session:
            return round_trip_seconds(lambda: session.query(query))

    def impossible_names(self, table: Destination) -> list[str]:
        """Returns those names of the table and its columns that no quoting makes valid."""
        return []

    @abstractmethod
    def type_name(self, type_: Type) -> str: ...

    def column_type(self, table: Destination, column: Column) -> str:
        """Some engines need another type in a key, such as text with a length. See `layout.compared`."""
        return self.type_name(column.type)

    def holding(self, column: StoredColumn, source: Type) -> StoredColumn:
        """Returns the column as it is used for the source's type. A number may stand in for a boolean, for one."""
        return column

    def packing(self, table: Stored) -> str:
        """See `Loader.packing`."""
        return ""

    @abstractmethod
    def staged(self, columns: Sequence[StoredColumn]) -> str:
        """Returns a relation of a stage's rows, with columns c0, c1 and so on in these types.

        A value that does not fit its type must make the statement fail, or be reported by `Session.unfit`.
        """

    def spell(self, value: str, column: StoredColumn) -> str:
        """Returns what to select to get a value in canonical text."""
        return value

    def image(self, values: Sequence[tuple[str, StoredColumn]]) -> str | None:
        """Returns SQL for one text, never NULL, that is equal only for the same values. `row_id` needs it."""
        return None

    def identical(self, left: str, right: str, column: StoredColumn) -> str:
        """Returns the condition that two values, neither NULL, are exactly the same. It serves without `image`."""
        return f"{left} = {right}"

    def convert(self, value: str, column: StoredColumn, to: Type) -> str:
        """Returns SQL for a stored value in another type."""
        return f"CAST({value} AS {self.type_name(to)})"

    def constant(self, text: str, column: StoredColumn) -> str:
        """Spells canonical text as a column's default. If it does not fit, this or its use raises `BadRow`."""
        return self.literal(text)

    def comparand(self, text: str, column: StoredColumn) -> str:
        """Like `constant`, for a value that fits the column and is compared with it."""
        return self.constant(text, column)

    def respells(self, column: StoredColumn) -> bool:
        """Says whether a value may read back differently, even though it came from a column of the same type."""
        return False

    def retypes(self, column: StoredColumn, to: StoredColumn) -> bool:
        """Says whether ALTER can change the type. Otherwise the column is dropped and added, in an empty table."""
        return True

    def indexable(self, declared: str) -> bool:
        return True

    def key_prefixes(self, table: Destination, names: Sequence[str]) -> dict[str, int]:
        """Of a key's columns, returns those of which an index can hold only a prefix, with its length."""
        return {}

    def compares(self, column: StoredColumn) -> bool:
        """Says whether `=` and `<` work on the column. Some engines refuse them for large objects."""
        return self.indexable(column.declared)

    def beyond_ascii(self, value: str) -> str | None:
        """Returns the test that a text has a match of `search.BEYOND_ASCII`, if the engine has one."""
        return None

    def drop_table(self, session: Session, name: TableName) -> list[str]:
        """The statements must succeed even if the table does not exist."""
        return [f"DROP TABLE IF EXISTS {self.table(name)}"]
