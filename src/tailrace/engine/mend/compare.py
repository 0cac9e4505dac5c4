"""Compares two large multisets of rows in bounded memory: by hashed buckets, then the differing buckets row by row."""

import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from tailrace.engine.local_files import disk_error
from tailrace.engine.tuning.parallelism import first_threads
from tailrace.formats import typed
from tailrace.formats.digests import hash_halves, row_hashes
from tailrace.model.batch import Mask, Rows, as_mask
from tailrace.model.digests import Digest
from tailrace.model.errors import TableError, Transient
from tailrace.model.source import Part

if TYPE_CHECKING:
    import duckdb

_BUCKETS = 1 << 17
_SCRATCH_MEMORY = "256MB"
_ROWS_PER_PIECE = 20_000


@dataclass(frozen=True)
class Difference:
    """Rows of both sides, paired by key. Where a side has no such row, its cells are NULL."""

    source: Rows
    target: Rows
    in_source: Mask
    in_target: Mask
    repeated: Mask
    """This is true for each row that is not the first with its key."""


class Summary:
    """Holds each bucket's count of rows and the sums of both halves of their hashes.

    The order of the rows makes no difference to it.
    """

    def __init__(self) -> None:
        self.sums = np.zeros((3, _BUCKETS), np.uint64)
        self._lock = threading.Lock()

    def add(self, hashes: NDArray[np.uint64]) -> None:
        buckets = _buckets(hashes)
        with self._lock:
            np.add.at(self.sums[0], buckets, np.ones(len(hashes), np.uint64))
            np.add.at(self.sums[1], buckets, hashes[:, 0])
            np.add.at(self.sums[2], buckets, hashes[:, 1])

    @property
    def digest(self) -> Digest:
        return Digest(int(self.sums[0].sum()), int(self.sums[1].sum()))


def _buckets(halves: NDArray[np.uint64]) -> NDArray[np.int64]:
    return (halves[:, 0] % _BUCKETS).astype(np.int64)


class Comparison:
    """Rows are compared in `compared`, paired by `key`, and reported in `names`. Making one runs the first pass."""

    def __init__(
        self,
        source: Sequence[Part],
        target: Part,
        key: Sequence[str],
        compared: Sequence[str],
        names: Sequence[str],
    ) -> None:
        self._parts = [("target", target), *(("source", part) for part in source)]
        self._key = key
        self._compared = compared
        self._names = names
        self.source = Summary()
        self.target = Summary()
        self._read_both_sides(self._summarise)
        self._differing: Mask = (self.source.sums != self.target.sums).any(axis=0)

    @property
    def equal(self) -> bool:
        return not self._differing.any()

    def _summarise(self, side: str, rows: Rows) -> None:
        summary = self.source if side == "source" else self.target
        summary.add(hash_halves(row_hashes(rows, self._compared)))

    def _read_both_sides(self, visit: Callable[[str, Rows], None]) -> None:
        def read(side: str, part: Part) -> None:
            for rows in part():
                if len(rows):
                    visit(side, rows)

        with ThreadPoolExecutor(first_threads()) as pool:
            futures = [pool.submit(read, side, part) for side, part in self._parts]
            for future in futures:
                future.result()

    def differences(self, folder: Path) -> Iterator[Difference]:
        """Reads both sides again. Rows only on the target come first, so that they can be deleted first."""
        if self.equal:
            return
        count = len(self._names)
        columns = [f"{side}.c{index}" for side in ("source", "target") for index in range(count)]
        numbered = "(SELECT *, row_number() OVER (PARTITION BY k ORDER BY hash) AS n FROM {0}) {0}".format
        query = f"""SELECT {", ".join(columns)}, source.n IS NOT NULL, target.n IS NOT NULL, n > 1
                    FROM {numbered("source")} FULL JOIN {numbered("target")} USING (k, n)
                    WHERE source.hash IS DISTINCT FROM target.hash
                    ORDER BY source.n IS NOT NULL, target.n IS NULL"""
        with scratch_database(folder) as scratch:
            for side in ("source", "target"):
                texts = "".join(f", c{index} VARCHAR" for index in range(count))
                scratch.execute(f"CREATE TABLE {side} (k BLOB, hash BLOB{texts})")
            self._read_both_sides(partial(self._store_suspects, scratch))
            for piece in scratch.sql(query).to_arrow_reader(_ROWS_PER_PIECE):
                names = list(self._names)
                source = Rows.from_arrow(piece.select(range(count)).rename_columns(names))
                target = Rows.from_arrow(piece.select(range(count, 2 * count)).rename_columns(names))
                in_source, in_target, repeated = map(as_mask, piece.columns[2 * count :])
                yield Difference(source, target, in_source, in_target, repeated & bool(self._key))

    def _store_suspects(self, scratch: "duckdb.DuckDBPyConnection", side: str, rows: Rows) -> None:
        """Copies the rows that fall in a differing bucket to the scratch database."""
        hashes = row_hashes(rows, self._compared)
        suspect = self._differing[_buckets(hash_halves(hashes))]
        if suspect.any():
            rows = rows.take(suspect)
            hashes = hashes.filter(suspect)
            keys = rows.encode(self._key) if self._key else hashes
            columns = [keys, hashes, *map(rows.column, self._names)]
            with closing(scratch.cursor()) as cursor:
                cursor.from_arrow(typed.numbered(columns)).insert_into(side)


@contextmanager
def scratch_database(folder: Path) -> Iterator["duckdb.DuckDBPyConnection"]:
    import duckdb

    try:
        with tempfile.TemporaryDirectory(prefix="compare-", dir=folder) as place:
            config = {**typed.OFFLINE, "memory_limit": _SCRATCH_MEMORY, "threads": 2}
            with closing(duckdb.connect(Path(place, "rows.duckdb"), config=config)) as scratch:
                yield scratch
    except OSError as error:
        raise Transient(*disk_error("rows to compare", folder, error)) from error
    except (duckdb.IOException, duckdb.OutOfMemoryException) as error:
        raise TableError(f"Cannot compare its rows in {folder}: {str(error).splitlines()[0]}") from error
