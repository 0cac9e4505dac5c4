"""The log that a source of copies keeps for itself on local disk: each table's last copy, and unreleased changes."""

import json
import os
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from weakref import WeakKeyDictionary

from filelock import FileLock

from tailrace.model.checkpoint import from_json, to_json
from tailrace.model.position import Position

FORMAT_VERSION = 1

pinned: WeakKeyDictionary[object, set[str]] = WeakKeyDictionary()
"""The files that each open snapshot reads."""


@dataclass(frozen=True)
class Copy:
    rows: int
    version: str = ""
    """Empty where the source cannot tell versions apart."""
    file: str = ""
    """Empty if only the above is known of it."""
    columns: tuple[str, ...] = ()
    key: tuple[str, ...] = ()
    form: str = ""
    """Equal only for copies that can be compared."""


@dataclass(frozen=True)
class Changes:
    file: str = ""
    """Empty if the table is stale."""
    columns: tuple[str, ...] = ()
    layout: tuple[str, ...] = ()
    signature: str = ""


@dataclass(frozen=True)
class Entry:
    position: Position
    changes: dict[str, Changes] = field(default_factory=dict)


@dataclass
class Index:
    chain: str = field(default_factory=lambda: secrets.token_hex(4))
    """Ends each mark made on this disk."""
    entries: list[Entry] = field(default_factory=list)
    """A stream can start after any of them, so the changes of the first are not kept."""
    copies: dict[str, Copy] = field(default_factory=dict)
    refused: dict[str, tuple[str, str]] = field(default_factory=dict)
    """By table id, what is wrong with its newest copy, and the fix."""
    format_version: int = FORMAT_VERSION

    @property
    def head(self) -> Position:
        return self.entries[-1].position

    def find(self, position: Position) -> int | None:
        return next((at for at, entry in enumerate(self.entries) if entry.position == position), None)

    def append(self, changes: dict[str, Changes], past: Position | None = None) -> None:
        """A mark is a time, so that it goes on rising on a machine that never saw the earlier ones."""
        moment = time.time_ns() // 1000
        if past:
            moment = max(moment, time_of(past) + 1)
        if self.entries:
            moment = max(moment, time_of(self.head) + 1)
        mark = f"{moment:017}-{self.chain}"
        sizes = {table: [copy.rows, copy.version] for table, copy in self.copies.items()}
        resume = json.dumps([FORMAT_VERSION, mark, sizes], separators=(",", ":"))
        self.entries.append(Entry(Position(mark, resume), changes))


def time_of(position: Position) -> int:
    return int(position.mark.partition("-")[0])


def remembered(position: Position) -> dict[str, Copy]:
    """What a position, which the target keeps, says of the copies that led to it."""
    with suppress(ValueError):
        format_version, mark, sizes = json.loads(position.resume)
        if format_version == FORMAT_VERSION:
            current = mark == position.mark
            return {table: Copy(rows, version if current else "") for table, (rows, version) in sizes.items()}
    return {}


class Log:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._path = folder / "index.json"

    def read(self) -> Index:
        """A log that is missing, damaged or of another format is a new one: nothing here is needed to resume."""
        with suppress(OSError, ValueError):
            if (index := from_json(Index, self._path.read_bytes())).format_version == FORMAT_VERSION:
                return index
        return Index()

    def new_file(self) -> Path:
        return self.folder / f"{secrets.token_hex(8)}.arrow"

    @contextmanager
    def editing(self, timeout: float) -> Iterator[Index]:
        """Stores the index as it is on leaving, and removes the files that nothing refers to."""
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        with FileLock(self.folder / "lock", timeout):
            index = self.read()
            before = to_json(index)
            if not index.entries:
                index.append({})
            try:
                yield index
                if (text := to_json(index)) != before:
                    self._write(text)
            finally:
                self._sweep(self.read())

    def _write(self, text: str) -> None:
        draft = self._path.with_suffix(".draft")
        with draft.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self._path)

    def _sweep(self, index: Index) -> None:
        kept = {copy.file for copy in index.copies.values()}.union(*list(pinned.values()))
        kept |= {changes.file for entry in index.entries[1:] for changes in entry.changes.values()}
        for path in self.folder.glob("*.arrow"):
            if path.name not in kept:
                path.unlink(missing_ok=True)
        for path in self.folder.glob("scratch-*"):
            shutil.rmtree(path, ignore_errors=True)
