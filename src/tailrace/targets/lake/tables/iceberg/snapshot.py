"""An Iceberg table as of one commit."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import pyarrow as pa
from pyiceberg.table import Table
from pyroaring import BitMap

from tailrace.model.batch import Indices
from tailrace.model.errors import TableError
from tailrace.model.schema import TableName
from tailrace.targets.lake.folder import Folder
from tailrace.targets.lake.tables.iceberg.contents import Contents, manifest_list
from tailrace.targets.lake.tables.iceberg.file_io import path_in
from tailrace.targets.lake.tables.iceberg.partitions import IcebergPartitioning, terms_of
from tailrace.targets.lake.tables.iceberg.position_deletes import delete_rows, read_positions
from tailrace.targets.lake.tables.iceberg.schemas import stored_columns
from tailrace.targets.lake.tables.snapshot import DataFile, Places, Snapshot, as_places, require_known

_MODES = ("write.delete.mode", "write.update.mode", "write.merge.mode")
_DELETED_ROWS_AGE = "tailrace.deleted-rows.max-age-ms"
_ONE_WEEK_MS = 7 * 86400 * 1000


class IcebergSnapshot(Snapshot):
    def __init__(self, folder: Folder, name: TableName, table: Table, latest: dict[TableName, Contents]) -> None:
        """`latest` has the contents of each table's last snapshot, so that a cycle reads only what is new."""
        self.folder = folder
        self.name = name
        self.table = table
        self._latest = latest
        metadata = table.metadata
        require_known(table.properties)
        self.data_folder = f"{path_in(folder, table.location())}/data"
        if metadata.format_version > 2:
            raise TableError(
                f"The Iceberg table {name} has format version {metadata.format_version}, with its deletion vectors "
                "and row lineage; Tailrace writes versions 1 and 2.",
                "Write to another table with `as`.",
            )
        self.columns = stored_columns(table.schema())
        self.partitioning = IcebergPartitioning(name, terms_of(name, metadata), self.columns)
        self.last_id = metadata.last_column_id
        self.pinned = {f.source_id for f in table.spec().fields} | {f.source_id for f in table.sort_order().fields}
        self.partition_fields = [(f.name, f.source_id) for spec in metadata.partition_specs for f in spec.fields]
        # A cycle deletes, updates and merges at once, so none of the three may ask for whole files.
        modes = {table.properties[mode].lower() for mode in _MODES if mode in table.properties}
        self.merges_on_read = modes == {"merge-on-read"} and metadata.format_version > 1
        self.shares_delete_files = table.properties.get("write.delete.granularity", "").lower() != "file"

    @cached_property
    def contents(self) -> Contents:
        contents = self._latest.get(self.name)
        if contents is None or contents.manifest_list != manifest_list(self.table):
            contents = Contents(self.folder, self.name, self.table, contents)
            self._latest[self.name] = contents
        return contents

    def files(self) -> Mapping[str, DataFile]:
        return self.contents.files

    def applied(self, writer: str) -> int:
        """A property, unlike a snapshot's summary, outlives the expiry of snapshots."""
        return int(self.table.properties.get(writer, 0))

    def constants(self, path: str) -> Mapping[str, Any]:
        if path not in self.contents.files:
            return {}
        file = self.contents.entries[path].data_file
        names = {column.id: column.name for column in self.columns}
        constants = {}
        for index, field in enumerate(self.table.metadata.specs()[file.spec_id].fields):
            if str(field.transform) == "identity" and field.source_id in names:
                constants[names[field.source_id]] = file.partition[index]
        return constants

    def deleted(self, path: str) -> Places:
        return self.contents.deleted.get(path, ())

    def delete_files(self) -> Mapping[str, DataFile]:
        return self.contents.delete_files

    def overdue_files(self) -> set[str]:
        """Merged delete files no longer tell when a row was deleted, but it cannot be before its file was written."""
        if not self.contents.deleted:
            return set()
        stated = self.table.properties.get(_DELETED_ROWS_AGE, "")
        age_ms = int(stated) if stated.isdecimal() else _ONE_WEEK_MS
        young = self.folder.names_written_after(self.data_folder, time.time() - age_ms / 1000)
        return {path for path in self.contents.deleted if path.rpartition("/")[2] not in young}

    def overlap(self, delete_files: Sequence[str]) -> int:
        named = Counter(path for delete_file in delete_files for path in self.contents.applied[delete_file])
        return max(named.values(), default=0)

    def delete_rows(self, places: Mapping[str, Indices]) -> Iterator[pa.Table]:
        for paths in self._sharing([path for path in places if len(places[path])]):
            yield from delete_rows((self.contents.location(path), places[path]) for path in paths)

    def merged_deletes(self, delete_files: Sequence[str]) -> Iterator[pa.Table]:
        merged: dict[str, BitMap] = defaultdict(BitMap)
        for delete_file in delete_files:
            for path, places in self.contents.applied[delete_file].items():
                merged[path] |= places
        for paths in self._sharing(list(merged)):
            yield from delete_rows((self.contents.location(path), as_places(merged[path])) for path in paths)

    def _sharing(self, paths: Sequence[str]) -> list[list[str]]:
        """Groups the data files that may share a delete file, which applies only within one partition."""
        groups = defaultdict(list)
        for path in sorted(paths, key=self.contents.location):
            file = self.files().get(path)
            groups[file.partition if file and self.shares_delete_files else path].append(path)
        return list(groups.values())

    def read_delete_file(self, path: str) -> Mapping[str, Indices]:
        positions = read_positions(self.folder, path)
        return {path_in(self.folder, location): as_places(places) for location, places in positions.items()}
