"""What differs between SQL engines. The rest of this package speaks to a database only through these two classes."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from tailrace.model.batch import Rows
from tailrace.model.destination import Destination
from tailrace.model.errors import Problem, UsageError
from tailrace.model.schema import Column, TableName, Type


@dataclass(frozen=True)
class StoredColumn:
    name: str
    declared: str
    """Its type, spelled as `Dialect.type_name` would."""
    type: Type
    nullable: bool = True
    default: str | None = None
    generated: bool = False
    fixed: bool = False
    """Can be inserted but not updated."""
    loose: bool = False
    """Its `=` holds between some values that are spelled differently."""
    base: str = ""
    """The type to cast to on the way in, if a cast to `declared` would cut values."""
    equals: str = "="


@dataclass(frozen=True)
class Index:
    name: str
    columns: tuple[str, ...]
    """Empty if it is partial or over an expression."""
    unique: bool = True
    constraint: bool = True


@dataclass(frozen=True)
class Stored:
    """A table as the catalog shows it."""

    name: TableName
    relation: str
    """How to name it in a query, an UPDATE or a DELETE."""
    columns: Mapping[str, StoredColumn]
    """By `Dialect.fold` of the name, as are the columns of an index."""
    indexes: tuple[Index, ...] = ()
    triggers: bool = False
    """Or foreign keys."""
    checks: bool = False


class Session(ABC):
    """One connection. Errors are raised as the kinds in `errors`.

    Where a statement comes with arrays, it reads them through `Dialect.stage`.
    """

    @abstractmethod
    def query(self, *statements: str) -> list[tuple[Any, ...]]:
        """Runs them in one round trip, and returns the rows of the last."""

    @abstractmethod
    def run(self, statement: str, arrays: Sequence[pa.Array] = ()) -> int:
        """Returns how many rows it changed."""

    @abstractmethod
    def select(self, query: str, arrays: Sequence[pa.Array], names: Sequence[str]) -> Rows:
        """Of a query whose values went through `Dialect.spell`."""

    @abstractmethod
    def append(self, table: Stored, columns: Sequence[StoredColumn], arrays: Sequence[pa.Array]) -> None:
        """The engine's bulk path."""

    @abstractmethod
    def unfit(self, values: pa.Array, source: Type, column: StoredColumn, thorough: bool) -> dict[int, str]:
        """Why the column cannot hold some values, by row. Those that raise `BadRow` are found only if `thorough`."""

    @abstractmethod
    def describe(self, names: Sequence[TableName]) -> list[Stored]:
        """Those that exist, as this transaction sees them. May return others too, where that costs no more."""

    def glance(self, name: TableName) -> Stored | None:
        """Only a committed table's columns, at a cost that does not grow with the catalog."""
        return next(iter(self.describe([name])), None)

    @abstractmethod
    def tables_named(self, prefix: str) -> list[TableName]: ...

    @abstractmethod
    def provide(self, schema: str, columns: Sequence[Column]) -> None:
        """Creates the schema and whatever these columns' types need, in a transaction of its own."""

    def may_create(self, schema: str) -> bool:
        return True

    @abstractmethod
    def problems(self, tables: Sequence[tuple[Destination, Stored | None]], control: Stored | None) -> list[Problem]:
        """What the engine or its privileges forbid. `control` is tailrace_status."""

    @abstractmethod
    def execute(self, statement: str, values: Sequence[object]) -> None:
        """Runs one of the user's statements, as the user's own connection would."""

    def prepare(self, table: Stored, searches: int, indexed: bool) -> None:  # noqa: B027
        """Before a write that looks for so many rows: silences triggers and steers the planner until the commit."""

    def lock(self, name: str) -> None:  # noqa: B027
        """Keeps other tasks from the DDL of this name until the commit, and bounds the wait for the DDL's locks."""

    def evict(self) -> None:  # noqa: B027
        """Ends the open transactions of the task's other connections, which may belong to a frozen process."""

    def advance_sequences(self, tables: Sequence[Stored]) -> dict[str, int]:
        raise UsageError("This target has no sequences to advance.")

    @contextmanager
    def savepoint(self) -> Iterator[None]:
        self.query("SAVEPOINT tailrace")
        try:
            yield
        except Exception as error:
            try:
                self.query("ROLLBACK TO SAVEPOINT tailrace", "RELEASE SAVEPOINT tailrace")
            finally:
                raise error
        self.query("RELEASE SAVEPOINT tailrace")


class Snapshot(ABC):
    @abstractmethod
    def describe(self, name: TableName) -> Stored | None: ...

    @abstractmethod
    def stream(self, query: str, names: Sequence[str]) -> Iterator[Rows]:
        """Of a query whose values went through `Dialect.spell`, in bounded memory."""


class Dialect(ABC):
    title: str
    control_schema = "tailrace"
    begin: tuple[str, ...] = ("BEGIN",)
    """Starts a transaction that writes."""
    row_id: tuple[str, ...]
    """The hidden columns that tell identical rows apart."""
    savepoints = True
    """Without them, a row that breaks a constraint is found only if a query can find it beforehand."""
    alters_keys = True
    """If not, a table is built again to change its keys or their types, or to drop a column that precedes them."""
    plain_indexes = True
    name_bytes: int | None = None
    creating: AbstractContextManager[object] = nullcontext()
    """Held while making schemas and control tables, where `Session.lock` does not keep threads apart."""
    inserting = ""
    """Goes between the column list and the SELECT of an INSERT."""

    @abstractmethod
    def session(self, write: bool = True) -> AbstractContextManager[Session]:
        """Rolls back on leaving whatever was not committed. Without `write`, it creates nothing."""

    @abstractmethod
    def snapshot(self) -> AbstractContextManager[Snapshot]: ...

    @abstractmethod
    def close(self) -> None: ...

    def idle(self) -> None:  # noqa: B027
        """See `Target.idle`."""

    @abstractmethod
    def type_name(self, type_: Type) -> str: ...

    @abstractmethod
    def stage(self, width: int) -> str:
        """A relation of the statement's arrays, in text columns named c0, c1 and so on."""

    @abstractmethod
    def parse(self, text: str, column: StoredColumn) -> str:
        """Canonical text as a value to store. What does not fit must fail, or be reported by `Session.unfit`."""

    @abstractmethod
    def spell(self, value: str, column: StoredColumn) -> str:
        """What to select to get a value in canonical text."""

    @abstractmethod
    def image(self, values: Sequence[tuple[str, StoredColumn]]) -> str:
        """One text that is equal only for the same stored or parsed values, and never NULL."""

    @abstractmethod
    def convert(self, value: str, column: StoredColumn, to: Type) -> str:
        """A stored value in another type."""

    def constant(self, text: str, column: StoredColumn) -> str:
        """Canonical text as a column's default. Raises `BadRow`, now or when it is used, if it does not fit."""
        return self.literal(text)

    def indexable(self, declared: str) -> bool:
        return True

    def analyze(self, name: TableName) -> list[str]:
        return []

    def fold(self, name: str) -> str:
        """Equal for two names that the engine takes for the same."""
        return name

    def quote(self, name: str) -> str:
        return '"' + name.replace('"', '""') + '"'

    def table(self, name: TableName) -> str:
        return ".".join(map(self.quote, name))

    def literal(self, value: object) -> str:
        if value is None:
            return "NULL"
        if isinstance(value, int):
            return str(value)
        return "'" + str(value).replace("'", "''").replace("\0", "\\0") + "'"

    def placeholder(self, number: int) -> str:
        return f"${number}"

    def fold_table(self, name: TableName) -> TableName:
        return TableName(*map(self.fold, name))
