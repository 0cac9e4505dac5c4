"""Lends connections, and keeps them for the next borrower."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Generic, Protocol, TypeVar


class Reusable(Protocol):
    def alive(self) -> bool:
        """Of an idle session."""

    def reset(self) -> bool:
        """Rolls back and makes it fit for its next user, if it can be."""

    def close(self) -> None: ...


Lent = TypeVar("Lent", bound=Reusable)


class Pool(Generic[Lent]):
    def __init__(self, connect: Callable[[], Lent]) -> None:
        self._connect = connect
        self._idle: list[Lent] = []
        self._closings = 0
        self._users = 0
        self._lock = threading.Lock()

    def _take(self) -> Lent:
        while True:
            try:
                session = self._idle.pop()
            except IndexError:
                return self._connect()
            if session.alive():
                return session
            session.close()

    @contextmanager
    def lend(self) -> Iterator[Lent]:
        closings = self._closings
        session = self._take()
        try:
            yield session
        finally:
            if closings == self._closings and session.reset():
                self._idle.append(session)
            else:
                session.close()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """The last user to leave closes the pool."""
        with self._lock:
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self.close()

    def close(self) -> None:
        """Those that are lent are closed when they come back."""
        self._closings += 1
        with suppress(IndexError):
            while True:
                self._idle.pop().close()
