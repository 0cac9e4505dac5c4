"""Apache Iceberg, through pyiceberg."""

from contextlib import suppress
from typing import Any

import pyarrow as pa
from pyiceberg import manifest
from pyiceberg.conversions import to_bytes
from pyiceberg.table import update
from pyiceberg.table.metadata import TableMetadata
from pyiceberg.typedef import Record

from tailrace.model.connector import Endpoint
from tailrace.model.destination import Destination
from tailrace.model.errors import TableError
from tailrace.model.schema import TableName
from tailrace.targets.lake.journal import Edit, Entry, Purpose
from tailrace.targets.lake.tables.iceberg.catalogs import Catalog, FolderCatalog, NamedCatalog
from tailrace.targets.lake.tables.iceberg.commits import NewSnapshot
from tailrace.targets.lake.tables.iceberg.contents import Contents
from tailrace.targets.lake.tables.iceberg.file_io import path_in
from tailrace.targets.lake.tables.iceberg.history import History
from tailrace.targets.lake.tables.iceberg.locations import CatalogFolder
from tailrace.targets.lake.tables.iceberg.partitions import IcebergPartitioning, partition_values
from tailrace.targets.lake.tables.iceberg.position_deletes import FILE_PATH
from tailrace.targets.lake.tables.iceberg.schemas import DELETED_FIELD, iceberg_schema, iceberg_type, schema_updates
from tailrace.targets.lake.tables.iceberg.snapshot import IcebergSnapshot
from tailrace.targets.lake.tables.pending_table import PendingTable
from tailrace.targets.lake.tables.snapshot import VERSION_PROPERTY, Snapshot, parquet_file
from tailrace.targets.lake.tables.target import Stamp, TableTarget

_LONGEST_BOUND = 64


class IcebergTarget(TableTarget):
    numbers_columns = True
    partitioning = IcebergPartitioning
    folder_type = CatalogFolder
    folder: CatalogFolder

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        named = endpoint.options.catalog
        self._catalog: Catalog = (
            NamedCatalog(self.folder, named, endpoint.folder) if named else FolderCatalog(self.folder)
        )
        self.ignores_case = bool(named)  # Glue and Hive do, and a REST catalog may stand before either.
        if self._catalog.keeps_history:
            self.beyond_purge = f"the tables' earlier snapshots until the catalog expires them, {self.beyond_purge}"
        self._history = History(self.folder, self._catalog)
        self._latest: dict[TableName, Contents] = {}

    def close(self) -> None:
        super().close()
        self._catalog.close()

    def check_columns(self, table: Destination) -> None:
        if any(column.name == DELETED_FIELD for column in table.all_columns):
            message = f"{table.name} has a column named {DELETED_FIELD}, which in Iceberg marks deleted rows."
            raise TableError(message, "`rename` it.")

    def data_folder(self, draft: PendingTable) -> str:
        if draft.snapshot:
            return draft.snapshot.data_folder
        location = self._catalog.new_location(draft.name, iceberg_schema(draft.columns, {}))
        return f"{path_in(self.folder, location)}/data"

    def _publish(self, entry: Entry) -> set[TableName]:
        if entry.is_inherited:
            # Files may be waiting to be moved to a table's location, which is reachable once the catalog has named it.
            for edit in entry.work.edits:
                with suppress(TableError):
                    self._catalog.load(edit.table)
        return super()._publish(entry)

    def snapshot(self, table: TableName) -> IcebergSnapshot | None:
        loaded = self._catalog.load(table)
        return IcebergSnapshot(self.folder, table, loaded, self._latest) if loaded else None

    def settle(self, table: TableName) -> None:
        self._catalog.settle(table)

    def expire(self, table: TableName) -> None:
        if not self._catalog.keeps_history:
            self._history.expire(table)

    def erase_history(self, table: TableName) -> None:
        if not self._catalog.keeps_history:
            self._history.erase(table)

    def write_commit(self, snapshot: Snapshot | None, edit: Edit, stamp: Stamp) -> bool:
        if snapshot is None:
            self._catalog.create(edit.table, iceberg_schema(edit.columns, {}))
            return False
        assert isinstance(snapshot, IcebergSnapshot)
        table = snapshot.table
        updates = _layout_updates(snapshot, edit)
        metadata = update.update_table_metadata(table.metadata, updates) if updates else table.metadata
        added = [self._data_file(path, edit, metadata) for path in edit.added]
        removed = set(snapshot.files() if edit.purpose is Purpose.REPLACE else edit.removed)
        added += self._delete_files(edit, snapshot.contents, added)
        for path, applied in snapshot.contents.applied.items():
            # A delete file goes with the last of its data files.
            if path in edit.removed_deletes or applied.keys() <= removed:
                removed.add(path)
        if added or removed or not metadata.current_snapshot():
            new = NewSnapshot(table, metadata, snapshot.contents)
            updates += new.updates(added, removed, stamp.facts, compacts=edit.purpose is Purpose.COMPACT)
        properties = update.SetPropertiesUpdate(updates={**VERSION_PROPERTY, stamp.writer: str(stamp.number)})
        return self._catalog.commit(edit.table, table, (properties, *updates))

    def _data_file(self, path: str, edit: Edit, metadata: TableMetadata) -> manifest.DataFile:
        lows = {}
        highs = {}
        partition = []
        by_id = {column.id: column for column in edit.columns}
        with parquet_file(self.folder, path) as file:
            nulls = {column.id: count for column in edit.columns if (count := file.nulls(column)) is not None}
            for column in edit.columns:
                bounds = file.bounds(column)
                if bounds and not any(isinstance(bound, bytes) and len(bound) > _LONGEST_BOUND for bound in bounds):
                    encoded = (b if isinstance(b, bytes) else to_bytes(iceberg_type(column.type), b) for b in bounds)
                    lows[column.id], highs[column.id] = encoded
            for field in metadata.spec().fields:
                found: set[Any] = {None}
                if source := by_id.get(field.source_id):
                    cells = pa.concat_tables(file.read([source])).column(0).unique()
                    found = set(partition_values(field.transform, source.type, cells).unique().to_pylist())
                if len(found) > 1:
                    raise TableError(f"The partitioning of {edit.table} changed while its files were being written.")
                partition.append(found.pop())
        described = manifest.DataFile.from_args(
            content=manifest.DataFileContent.DATA,
            file_path=self.folder.location(path),
            file_format=manifest.FileFormat.PARQUET,
            partition=Record(*partition),
            record_count=file.rows,
            file_size_in_bytes=file.size,
            value_counts={column.id: file.rows for column in edit.columns},
            null_value_counts=nulls,
            lower_bounds=lows,
            upper_bounds=highs,
        )
        described.spec_id = metadata.default_spec_id
        return described

    def _delete_files(self, edit: Edit, contents: Contents, new: list[manifest.DataFile]) -> list[manifest.DataFile]:
        """Each belongs to the partition of the data files that it names."""
        data_files = {file.file_path: file for file in new}
        delete_files = []
        for path in edit.deletes:
            with parquet_file(self.folder, path) as file:
                locations = pa.concat_tables(file.read([FILE_PATH])).column(0).unique().to_pylist()
            for location in locations:
                if location in contents.paths:
                    data_files[location] = contents.entries[contents.paths[location]].data_file
            named = [data_files[location] for location in locations if location in data_files]
            if len(named) < len(locations):
                raise TableError(f"Files of {edit.table} went while rows were being deleted from them.")
            described = manifest.DataFile.from_args(
                content=manifest.DataFileContent.POSITION_DELETES,
                file_path=self.folder.location(path),
                file_format=manifest.FileFormat.PARQUET,
                partition=named[0].partition,
                record_count=file.rows,
                file_size_in_bytes=file.size,
                lower_bounds={FILE_PATH.id: min(locations).encode()},
                upper_bounds={FILE_PATH.id: max(locations).encode()},
            )
            described.spec_id = named[0].spec_id
            delete_files.append(described)
        return delete_files


def _layout_updates(snapshot: IcebergSnapshot, edit: Edit) -> tuple[update.TableUpdate, ...]:
    """Returns what gives the table the edit's columns and partitioning."""
    table = snapshot.table
    columns = edit.columns if edit.purpose.sets_columns else snapshot.columns
    if not set(snapshot.pinned) <= {column.id for column in columns}:
        raise snapshot.partitioning.changed()
    updates: tuple[update.TableUpdate, ...] = ()
    if columns != snapshot.columns or any(field.required for field in table.schema().fields):
        updates += schema_updates(table, columns)
    if edit.partition_by is not None:
        updates += IcebergPartitioning(edit.table, edit.partition_by, columns).updates(table.metadata)
    return updates
