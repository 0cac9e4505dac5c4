"""Files that are written before their commit, under names that no reader takes for data."""

import secrets
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import pyarrow as pa

from tailrace.model.errors import TailraceError, Transient
from tailrace.model.resumable import LoadFolder, owner_of
from tailrace.targets.lake.folder import Folder

FILE_BYTES = 32 << 20
"""A file holds about this many bytes of Arrow columns. One changed key makes a mirror rewrite as much."""
HELD_BYTES = 128 << 20
"""A cycle holds at most this much in memory over all its tables."""


def loads_path(home: str) -> str:
    return f"{home}/loads"


class Staging:
    """The files of one cycle or one load."""

    def __init__(self, folder: Folder, home: str, epoch: int) -> None:
        self._folder = folder
        self._home = f"{home}/staging"
        self._epoch = epoch
        self._paths: set[str] = set()

    def path(self, name: str) -> str:
        return f"{self._home}/{self._epoch}-{name}"

    @contextmanager
    def writing(self) -> Iterator[tuple[str, Any]]:
        path = self.path(secrets.token_hex(12))
        self._paths.add(path)
        with self._folder.writing(path) as stream:
            yield path, stream

    def hand_over(self, paths: Iterable[str]) -> None:
        """Gives these files up to a commit. Even if that seems to fail, only the next `sweep` may remove them."""
        ours = self._paths.intersection(paths)
        if not ours:
            return
        present = {f"{self._home}/{name}" for name in self._folder.names(self._home)}
        if ours - present:
            raise Transient(f"Files were removed from {self._folder.storage.url}/{self._home} before their commit.")
        self._paths -= ours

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


class LoadStaging(Staging):
    """The files of a load that can resume. They outlast the process, in a folder that no cycle has to list."""

    def __init__(self, folder: Folder, home: str, token: str) -> None:
        """Without a token, they are a new load's."""
        super().__init__(folder, home, 0)
        self._home = loads_path(home)
        # Files keep their names when they are published, and Delta knows ours by the number that starts them.
        self.owner = owner_of(token) or str(secrets.randbits(48))

    def path(self, name: str) -> str:
        return f"{self._home}/{self.owner}-{name}"

    def create(self, path: str, content: bytes) -> bool:
        """See `Folder.create`."""
        self._paths.add(path)
        return self._folder.create(path, content)

    def adopt(self) -> set[str]:
        """Takes over the files that earlier processes wrote for the load, and returns their paths."""
        names = self._folder.names(self._home)
        self._paths.update(f"{self._home}/{name}" for name in names if owner_of(name) == self.owner)
        return set(self._paths)


class LakeLoadFolder(LoadFolder):
    """The engine's own staged loads share that folder."""

    def __init__(self, folder: Folder, home: str) -> None:
        self._folder = folder
        self._home = loads_path(home)

    def names(self) -> list[str]:
        return self._folder.names(self._home)

    def read(self, name: str) -> bytes | None:
        return self._folder.read(f"{self._home}/{name}")

    def create(self, name: str, content: bytes) -> bool:
        return self._folder.create(f"{self._home}/{name}", content)

    def remove(self, name: str) -> None:
        self._folder.remove(f"{self._home}/{name}")


def sweep_loads(folder: Folder, home: str, tokens: Collection[str]) -> None:
    """Removes the files of all loads but these."""
    owners = set(map(owner_of, tokens))
    loads = loads_path(home)
    for name in folder.names(loads):
        if owner_of(name) not in owners:
            folder.remove(f"{loads}/{name}")


class RowBuffer:
    """Gathers rows, and hands them to `write` once they come to `scale` times `FILE_BYTES`."""

    def __init__(self, write: Callable[[pa.Table], None], scale: int = 1) -> None:
        self._write = write
        self._limit = scale * FILE_BYTES
        self._parts: list[pa.Table] = []
        self.nbytes = 0

    def add(self, rows: pa.Table) -> None:
        if rows.num_rows:
            self._parts.append(rows)
            self.nbytes += rows.nbytes
        if self.nbytes >= self._limit:
            self.flush()

    def flush(self) -> None:
        parts = self._parts
        self._parts = []
        self.nbytes = 0
        if parts:
            self._write(pa.concat_tables(parts))


def limit_memory(buffers: Iterable[RowBuffer]) -> None:
    """Writes the largest buffers out until the others fit in memory."""
    by_size = sorted(buffers, key=lambda buffer: buffer.nbytes)
    while sum(buffer.nbytes for buffer in by_size) > HELD_BYTES:
        largest = by_size.pop()
        largest.flush()
