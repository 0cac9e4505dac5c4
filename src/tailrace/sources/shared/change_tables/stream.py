"""Reads every wanted change table over the same run of commits."""

import time
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from itertools import chain

import numpy as np

from tailrace.drivers.dbapi import clock_offset, microseconds
from tailrace.model.batch import Batch, Chunk, Op, Rows
from tailrace.model.errors import Gap, TableError, Transient
from tailrace.model.position import Position
from tailrace.model.source import CHUNK_BYTES, Stream
from tailrace.sources.shared.change_tables.contract import ChangeTables
from tailrace.sources.shared.stale_rows import in_doubt

_MOST_COMMITS = 50_000
_IDLE_SECONDS = 0.5
_RELEASE_SECONDS = 10


def require_reach(after: bytes, top: bytes | None, floors: Mapping[str, bytes]) -> None:
    if top and len(after) == len(top) and after > top:
        raise Gap(f"The source's log ends at {top.hex()}, before position {after.hex()}. Was the database restored?")
    if floors and after < (oldest := min(floors.values())):
        raise Gap(f"The source's change tables start after {oldest.hex()}, and the task needs {after.hex()} onwards.")


class ChangeTableStream(Stream):
    def __init__(self, log: ChangeTables, after: Position) -> None:
        self._log = log
        self._after = bytes.fromhex(after.mark)
        self._commits = 500
        self._pause = 0.01
        self._released: Position | None = None
        self._released_at = -float("inf")
        self._floors()
        self._chunks = self._follow()

    def read(self, linger: float) -> Chunk:
        try:
            return next(self._chunks)
        except TableError as error:
            # A change table was dropped or altered. The next stream starts from the catalog as it is then.
            raise Transient(error.message, error.fix) from error

    def _floors(self) -> dict[str, bytes]:
        log = self._log
        floors = log.floors()
        taken = [tracked for tracked, _ in log.wanted()]
        if any(tracked.table.id not in log.joining for tracked in taken):
            require_reach(self._after, log.captured(), floors)
        return floors

    def _follow(self) -> Generator[Chunk, None, None]:
        while True:
            top = self._log.captured()
            if top and top > self._after:
                self._pause = 0.01
                yield from self._window(top)
            else:
                require_reach(self._after, top, {})
                time.sleep(self._pause)
                self._pause = min(1.5 * self._pause, _IDLE_SECONDS)
                yield Chunk(position=Position(self._after.hex()))

    def _window(self, top: bytes) -> Iterator[Chunk]:
        """As many commits as fit in a chunk, or else one in several chunks."""
        now = self._log.now()
        floors = self._floors()
        commits = self._log.commits(self._after, top, self._commits)
        through = commits[-1][0] if len(commits) == self._commits else top
        offset = clock_offset(now)
        lsns = np.array([lsn.hex() for lsn, _ in commits], str)
        moments = [moment for _, moment in commits]
        # A mark that is later than every listed commit is dated now.
        times = np.array([microseconds(moment, offset) for moment in (*moments, now)], np.int64)
        gathered: list[Batch] = []
        size = 0
        with closing(self._batches(floors, through)) as batches:
            for batch in batches:
                if size >= CHUNK_BYTES:
                    if len(commits) > 1:
                        self._commits = max(len(commits) // 4, 1)
                        yield Chunk()
                        return
                    yield Chunk(gathered)
                    gathered = []
                    size = 0
                marks = batch.marks.to_numpy(zero_copy_only=False).astype(str)
                gathered.append(replace(batch, times=times[np.searchsorted(lsns, marks)]))
                size += batch.nbytes
        # A read of a change table that is being cleaned up returns less, and no error.
        later = self._floors()
        if any(later.get(name, top) > max(floor, self._after) for name, floor in floors.items()):
            raise Transient("A change table on the source was cleaned up while it was being read.")
        if len(commits) == self._commits and size < CHUNK_BYTES // 2:
            self._commits = min(2 * self._commits, _MOST_COMMITS)
        self._after = through
        yield Chunk(gathered, Position(through.hex()))

    def _batches(self, floors: Mapping[str, bytes], through: bytes) -> Generator[Batch, None, None]:
        log = self._log
        after = self._after
        for tracked, names in log.wanted():
            table = tracked.table
            captures = [capture for capture in tracked.captures if capture.name in floors]
            starts = [floors[capture.name] for capture in captures]
            if starts and min(starts) <= after:
                log.joining.discard(table.id)
            elif table.id not in log.joining:
                stale = Batch.of(table.id, Op.STALE, Rows(1), min([through, *starts]).hex(), 0)
                yield in_doubt(stale, (), {0: "its change table lacks some of its changes"})
            for capture, start, end in zip(captures, starts, chain(starts[1:], [through]), strict=False):
                if max(start, after) < min(end, through):
                    yield from log.batches(table, capture, names, max(start, after), min(end, through))

    def release(self, position: Position | None) -> None:
        if position and position != self._released and time.monotonic() - self._released_at > _RELEASE_SECONDS:
            self._log.released(bytes.fromhex(position.mark))
            self._released = position
            self._released_at = time.monotonic()

    def close(self) -> None:
        self._chunks.close()
