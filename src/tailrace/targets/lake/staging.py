"""Files that are written before their commit, under names that no reader takes for data."""

import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import pyarrow as pa

from tailrace.model.errors import TailraceError, Transient
from tailrace.targets.lake.folder import Folder

FILE_BYTES = 32 << 20
"""Of Arrow columns. It is also what one changed key makes a mirror rewrite."""
HELD_BYTES = 128 << 20
"""What a cycle holds in memory over all its tables."""


class Staging:
    """The files of one cycle or one load."""

    def __init__(self, folder: Folder, home: str, epoch: int) -> None:
        self._folder, self._home, self._epoch = folder, f"{home}/staging", epoch
        self._paths: set[str] = set()

    @contextmanager
    def writing(self) -> Iterator[tuple[str, Any]]:
        path = f"{self._home}/{self._epoch}-{secrets.token_hex(12)}"
        self._paths.add(path)
        with self._folder.writing(path) as stream:
            yield path, stream

    def promise(self, paths: Iterable[str]) -> None:
        """A commit is about to name these. Even if it seems to fail, only the next `sweep` may remove them."""
        if promised := self._paths.intersection(paths):
            if promised - {f"{self._home}/{name}" for name in self._folder.names(self._home)}:
                raise Transient(f"Files were removed from {self._folder.storage.url}/{self._home} before their commit.")
            self._paths -= promised

    def discard(self) -> None:
        with suppress(TailraceError):
            while self._paths:
                self._folder.remove(self._paths.pop())

    def sweep(self) -> None:
        """Removes what earlier owners left. A later owner's files stay, since we may have slept through a takeover."""
        for name in self._folder.names(self._home):
            epoch = name.partition("-")[0]
            if epoch.isdecimal() and int(epoch) < self._epoch:
                self._folder.remove(f"{self._home}/{name}")


class Pile:
    """Gathers rows, and hands them to `write` `slack` times `FILE_BYTES` at a time."""

    def __init__(self, write: Callable[[pa.Table], None], slack: int = 1) -> None:
        self._write, self._file_bytes = write, slack * FILE_BYTES
        self._parts: list[pa.Table] = []
        self.nbytes = 0

    def add(self, rows: pa.Table) -> None:
        if rows.num_rows:
            self._parts.append(rows)
            self.nbytes += rows.nbytes
        if self.nbytes >= self._file_bytes:
            self.flush()

    def flush(self) -> None:
        parts, self._parts, self.nbytes = self._parts, [], 0
        if parts:
            self._write(pa.concat_tables(parts))


def relieve(piles: Iterable[Pile]) -> None:
    """Writes the largest piles out until the others fit in memory."""
    ranked = sorted(piles, key=lambda pile: pile.nbytes)
    while sum(pile.nbytes for pile in ranked) > HELD_BYTES:
        ranked.pop().flush()
