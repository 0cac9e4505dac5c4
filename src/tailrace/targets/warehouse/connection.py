"""Connections to a warehouse. Each statement commits by itself, unless a transaction was begun."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from typing import Any

from tailrace.model.errors import BadRow, TableError, TailraceError, Transient

PAGE_ROWS = 20_000

Page = Sequence[Sequence[Any]]


def by_sqlstate(state: str | None, message: str) -> TailraceError:
    kinds = {"08": Transient, "40": Transient, "53": Transient, "57": Transient, "22": BadRow, "23": BadRow}
    return {**kinds, "42": TableError}.get((state or "")[:2], TailraceError)(message)


class Connection(ABC):
    @abstractmethod
    def run(self, statement: str) -> int:
        """Returns how many rows an UPDATE changed."""

    @abstractmethod
    def pages(self, query: str) -> Iterator[Page]: ...

    @abstractmethod
    def close(self) -> None:
        """Rolls back, and never raises."""

    def begin(self, statements: Sequence[str]) -> None:
        for statement in statements:
            self.run(statement)

    def step(self, statement: str) -> None:
        """Runs one of the user's statements."""
        self.run(statement)

    def commit_if(self, update: str) -> bool:
        """Commits the transaction only if this last statement changes a row."""
        changed = self.run(update) > 0
        self.run("COMMIT" if changed else "ROLLBACK")
        return changed


class DriverConnection(Connection):
    """Of any driver that follows Python's database API."""

    def __init__(self, driver: Any, errors: Callable[[], AbstractContextManager[object]]) -> None:
        self.driver, self._errors, self._began = driver, errors, False

    def cursor(self) -> Any:
        return self.driver.cursor()

    def changed(self, cursor: Any) -> int:
        return int(cursor.rowcount or 0)

    def run(self, statement: str) -> int:
        with self._errors(), closing(self.driver.cursor()) as cursor:
            cursor.execute(statement)
            return self.changed(cursor)

    def pages(self, query: str) -> Iterator[Page]:
        with self._errors(), closing(self.cursor()) as cursor:
            cursor.execute(query)
            while page := cursor.fetchmany(PAGE_ROWS):
                yield page

    def begin(self, statements: Sequence[str]) -> None:
        self._began = True
        super().begin(statements)

    def commit_if(self, update: str) -> bool:
        changed = super().commit_if(update)
        self._began = False
        return changed

    def close(self) -> None:
        # Some drivers commit on closing, and some servers keep a lost session's locks for minutes.
        with suppress(Exception):
            if self._began:
                self.run("ROLLBACK")
        with suppress(Exception):
            self.driver.close()


class Pool:
    """A connection on which anything failed is closed, so that none is reused in an unknown state."""

    def __init__(self, connect: Callable[[], Connection]) -> None:
        self._connect = connect
        self._idle: list[Connection] = []

    @contextmanager
    def borrow(self) -> Iterator[Connection]:
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = self._connect()
        try:
            yield connection
        except BaseException as error:
            connection.close()
            if isinstance(error, Transient):
                self.close()
            raise
        self._idle.append(connection)

    def close(self) -> None:
        idle, self._idle = self._idle, []
        for connection in idle:
            connection.close()
