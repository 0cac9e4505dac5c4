"""A table's next commit.

Files never change. The rows that one has lost are listed in a delete file, or it is written again without them.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tailrace.model.batch import Indices, Mask, as_mask
from tailrace.targets.lake.encodings import write_parquet
from tailrace.targets.lake.folder import Folder
from tailrace.targets.lake.journal import Edit, Move, Purpose, StoredColumn
from tailrace.targets.lake.staging import RowBuffer, Staging
from tailrace.targets.lake.tables.key_index import KeyIndex, hashes
from tailrace.targets.lake.tables.partitioning import Partitioning
from tailrace.targets.lake.tables.snapshot import (
    Bounds,
    DataFile,
    Places,
    Snapshot,
    arrow_schema,
    as_places,
    read_file,
    rows_without,
    take_rows,
)
from tailrace.targets.lake.values import as_comparable, identities

BoundsOf = Callable[[str, StoredColumn], Bounds | None]
"""Given a file's path and a column, returns the least and greatest values there, if they are known."""


@dataclass(frozen=True)
class Match:
    """The rows of one file that a search has found."""

    path: str
    places: Indices
    """Their row numbers in the file."""
    wanted: Indices
    """For each, the index of the first wanted row that equals it."""

    def only(self, which: Mask) -> "Match":
        return Match(self.path, self.places[which], self.wanted[which])


def stage_file(staging: Staging, rows: pa.Table) -> DataFile:
    with staging.writing() as (path, stream):
        write_parquet(stream, rows)
        return DataFile(path, stream.tell(), rows.num_rows)


class PendingTable:
    def __init__(
        self, folder: Folder, staging: Staging, snapshot: Snapshot | None, partitioning: Partitioning, purpose: Purpose
    ) -> None:
        """`partitioning` also gives the table's name, and the columns that it is to have."""
        self._folder = folder
        self._staging = staging
        self._schema = arrow_schema(partitioning.columns)
        self.name = partitioning.table
        self.snapshot = snapshot
        self.partitioning = partitioning
        self.columns = partitioning.columns
        self.purpose = purpose
        self._base: Mapping[str, DataFile] = snapshot.files() if snapshot and purpose is not Purpose.REPLACE else {}
        """The committed files that the edit starts from."""
        self.files = dict(self._base)
        """The files that the table has with the edit so far, both committed and staged."""
        self._dead: dict[str, Indices] = {}
        """The rows that this edit has removed from each file, in ascending order."""
        self.buffer = RowBuffer(self.stage)
        self.irreplaceable = False
        """No load could bring this edit back, so all that `redo` needs is kept until the table has it."""
        self.key_index: KeyIndex | None = None
        """This is set where every search is by the table's key, and files last for many cycles."""
        self.has_written_deletes = False

    @staticmethod
    def of(snapshot: Snapshot, staging: Staging) -> "PendingTable":
        """Starts a change of the table's rows."""
        return PendingTable(snapshot.folder, staging, snapshot, snapshot.partitioning, Purpose.CHANGE)

    def alike(self, staging: Staging) -> "PendingTable":
        """Starts another edit from the same snapshot, with the same purpose and layout."""
        return PendingTable(self._folder, staging, self.snapshot, self.partitioning, self.purpose)

    def select(self, names: Sequence[str]) -> list[StoredColumn]:
        by_name = {column.name: column for column in self.columns}
        return [by_name[name] for name in names]

    def _widened(self, rows: pa.Table, cells: Mapping[str, pa.Array]) -> pa.Table:
        given = {**dict(zip(rows.column_names, rows.columns, strict=True)), **cells}
        values = [given[f.name] if f.name in given else pa.nulls(rows.num_rows, f.type) for f in self._schema]
        return pa.table(values, schema=self._schema)

    def add(self, rows: pa.Table, cells: Mapping[str, pa.Array] | None = None) -> None:
        """`cells` replace or join the columns of `rows`. The table's other columns are NULL."""
        self.buffer.add(self._widened(rows, cells or {}))

    def stage(self, rows: pa.Table) -> None:
        """Writes rows as new files, one for each partition. A load calls it from several threads."""
        for piece in self.partitioning.split(self._widened(rows, {})):
            file = stage_file(self._staging, piece)
            self.files[file.path] = file

    def take_out_all(self, columns: Sequence[StoredColumn]) -> Iterator[pa.Table]:
        """Removes each committed file, and yields its rows so that the caller can add them in another form."""
        assert self.snapshot
        for path in self._base:
            del self.files[path]
            yield from self.snapshot.rows(path, columns)

    def clear(self) -> None:
        self.purpose = Purpose.REPLACE
        self.buffer = RowBuffer(self.stage)
        self._base = {}
        self.files = {}
        self._dead = {}

    def find(self, wanted: pa.Table, bounds_of: BoundsOf) -> list[Match]:
        """Finds the rows that equal a wanted one. It looks only in the files whose range allows it."""
        self.buffer.flush()
        if not wanted.num_rows:
            return []
        columns = tuple(self.select(wanted.column_names))
        sought = identities(wanted)
        sought_hashes = hashes(sought) if self.key_index else None
        leading = wanted.column(0).combine_chunks()
        matches = []
        for path, file in self.files.items():
            likely = _within(leading, bounds_of(path, columns[0]))
            if not len(likely) or not file.rows:
                continue
            if self.key_index and sought_hashes is not None and path in self._base:
                read_keys = partial(self._keys, path, columns)
                places, stored = self.key_index.candidates(self.name, path, columns, sought_hashes[likely], read_keys)
            else:
                places, stored = self._candidates(path, columns, leading.take(likely))
            if len(places):
                found = pc.index_in(stored, sought.take(likely))
                match = Match(path, places[as_mask(found.is_valid())], likely[found.drop_null().to_numpy()])
                matches.append(match.only(self._are_live(path, match.places)))
        return [match for match in matches if len(match.places)]

    def _keys(self, path: str, columns: Sequence[StoredColumn]) -> pa.Array:
        return identities(pa.concat_tables(self._read(path, columns)))

    def _candidates(self, path: str, columns: Sequence[StoredColumn], leading: pa.Array) -> tuple[Indices, pa.Array]:
        """Returns the rows whose first column has one of these values, and their identities."""
        first = self._keys(path, columns[:1])
        places = np.flatnonzero(as_mask(pc.is_in(first, leading)))
        if len(columns) == 1 or not len(places):
            return places, first.take(places)
        return places, identities(self.take(path, places, columns))

    def _deleted(self, path: str) -> Places:
        """Returns the rows that earlier commits have deleted."""
        return self.snapshot.deleted(path) if self.snapshot and path in self._base else ()

    def _are_live(self, path: str, places: Indices) -> Mask:
        live = np.ones(len(places), np.bool_)
        if deleted := self._deleted(path):
            live &= ~np.fromiter(map(deleted.__contains__, places.tolist()), np.bool_, len(places))
        if path in self._dead:
            live &= ~np.isin(places, self._dead[path])
        return live

    def every_row(self) -> Iterator[Match]:
        """Yields the rows that the table has now. Those that are added meanwhile are left out."""
        self.buffer.flush()
        for path, file in list(self.files.items()):
            places = np.arange(file.rows)
            places = places[self._are_live(path, places)]
            if len(places):
                yield Match(path, places, np.zeros(len(places), np.int64))

    def _read(self, path: str, columns: Sequence[StoredColumn]) -> Iterator[pa.Table]:
        """Reads every row of a file, live or not."""
        constants = self.snapshot.constants(path) if self.snapshot and path in self._base else {}
        return read_file(self._folder, path, columns, constants)

    def take(self, path: str, places: Indices, columns: Sequence[StoredColumn]) -> pa.Table:
        """Reads these rows of a file. `places` must be in ascending order."""
        return take_rows(self._read(path, columns), places)

    def values(self, matches: Sequence[Match], names: Sequence[str], length: int) -> pa.Table:
        """Reads these columns for each of the `length` wanted rows. One that was not found has NULL."""
        columns = self.select(names)
        index = np.full(length, -1)
        parts = [arrow_schema(columns).empty_table()]
        start = 0
        for match in matches:
            parts.append(self.take(match.path, match.places, columns))
            index[match.wanted] = start + np.arange(len(match.places))
            start += len(match.places)
        return pa.concat_tables(parts).take(pa.array(index, mask=index < 0))

    def remove(self, match: Match) -> None:
        if len(match.places):
            self._dead[match.path] = np.union1d(self._dead.get(match.path, match.places), match.places)

    def _rewrite(self, path: str, dead: Indices, ended: RowBuffer | None) -> set[str]:
        """Writes the file again with only its live rows. `dead` ones go to `ended`. Returns the new files."""
        deleted = as_places(self._deleted(path))
        if len(dead) + len(deleted) == self.files.pop(path).rows and not ended:
            return set()
        before = set(self.files)
        # The survivors are not mixed with other rows, so that their file keeps its narrow range of keys.
        survivors = RowBuffer(self.stage, scale=2)
        for rows, places in rows_without(self._read(path, self.columns), deleted):
            is_dead = np.isin(places, dead)
            survivors.add(rows.filter(~is_dead))
            if ended:
                ended.add(rows.filter(is_dead))
        survivors.flush()
        return self.files.keys() - before

    def finish(self, data_folder: str) -> tuple[list[Move], Edit]:
        """Stages what is left, and returns the moves and the edit that commit it all."""
        self.buffer.flush()
        snapshot = self.snapshot
        ended_files: list[DataFile] = []
        ended = RowBuffer(lambda rows: ended_files.append(stage_file(self._staging, rows)))
        carried: set[str] = set()
        listed: dict[str, Indices] = {}
        for path, dead in self._dead.items():
            if path not in self._base:
                self._rewrite(path, dead, None)
            elif snapshot and snapshot.merges_on_read:
                listed[path] = dead
                if self.irreplaceable:
                    ended.add(self.take(path, dead, self.columns))
            elif self.irreplaceable:
                carried |= self._rewrite(path, dead, ended)
            else:
                self._rewrite(path, dead, None)
        ended.flush()
        self._dead = {}

        moves = []
        for path, file in self.files.items():
            if path not in self._base:
                moves.append(replace(file.move_to(data_folder), keep=self.irreplaceable and path not in carried))
        deletes = []
        if snapshot and listed:
            deletes = [stage_file(self._staging, rows).move_to(data_folder) for rows in snapshot.delete_rows(listed)]
            self.has_written_deletes = True
        removed = tuple(path for path in self._base if path not in self.files)
        present_terms = snapshot.partitioning.terms if snapshot else ()
        edit = Edit(
            self.name,
            self.purpose,
            self.columns,
            added=tuple(move.path for move in moves),
            removed=removed,
            ended=tuple(file.path for file in ended_files),
            carried=tuple(move.path for move in moves if move.staged in carried),
            deletes=tuple(move.path for move in deletes),
            seen={path: len(self._deleted(path)) for path in (*removed, *listed)},
            partition_by=None if self.partitioning.terms == present_terms else self.partitioning.terms,
        )
        return [*moves, *deletes], edit


def _within(values: pa.Array, bounds: Bounds | None) -> Indices:
    """Returns the indices of the values that a file with these bounds may have."""
    # Bounds say nothing about NULL.
    if not bounds or values.null_count:
        return np.arange(len(values))
    comparable = as_comparable(values)
    low = pa.scalar(bounds[0], comparable.type)
    high = pa.scalar(bounds[1], comparable.type)
    return np.flatnonzero(as_mask(pc.and_(pc.greater_equal(comparable, low), pc.less_equal(comparable, high))))
