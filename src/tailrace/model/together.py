"""The contracts of a cycle, a target and a snapshot that can serve many tables in one round trip."""

from abc import abstractmethod
from collections.abc import Generator, Iterable, Sequence
from typing import NamedTuple

from tailrace.model.batch import Batch, Rows
from tailrace.model.destination import Destination, Evolution
from tailrace.model.errors import Locked, TableError
from tailrace.model.schema import Table, TableName
from tailrace.model.source import Need, Snapshot
from tailrace.model.target import Care, Cycle, Loader, Target, Written


class Write(NamedTuple):
    table: Destination
    batch: Batch
    care: Care


class Join(NamedTuple):
    loader: Loader
    time: int


class TableFailed(Exception):
    """Says which of several destinations an error is about."""

    def __init__(self, table: TableName, error: TableError | Locked) -> None:
        self.table = table
        self.error = error


class WritingTogether(Cycle):
    """Each method does what its singular does, for different destinations, and raises `TableFailed`."""

    saves_trips = True
    """If this is false, as for an engine in this process, the engine gains nothing by gathering writes."""

    @abstractmethod
    def write_all(self, writes: Sequence[Write]) -> list[Written]: ...

    @abstractmethod
    def join_all(self, joins: Sequence[Join]) -> None: ...


class LoadingTogether(Target):
    saves_trips = True
    """See `WritingTogether.saves_trips`."""

    @abstractmethod
    def load_together(self, loads: Sequence[tuple[Evolution, Rows]]) -> list[Loader | None]:
        """Returns a finished loader with all the rows of each first load, or None for one that needs more care."""


class ReadingTogether(Snapshot):
    @abstractmethod
    def sizes(self, tables: Sequence[Table]) -> dict[str, int]:
        """Estimates the bytes of those tables that `read_each` could read, by id."""

    @abstractmethod
    def read_each(self, needs: Sequence[Need]) -> Generator[Iterable[Rows], None, None]:
        """Gives the rows of each table in turn. It may be closed at any point."""
