"""Delta Lake. The library reads the log, writes its checkpoints and vacuums; a commit is one file, created here.

The library's own commits cannot replace some files and the schema together, and accept a replayed transaction.
"""

import json
import re
import time
import uuid
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import date, timedelta
from typing import Any
from urllib.parse import quote, unquote

import pyarrow as pa
from deltalake import DeltaTable
from deltalake.exceptions import DeltaError, DeltaProtocolError, TableNotFoundError

from tailrace.model.destination import Destination
from tailrace.model.errors import TableError
from tailrace.model.partitioning import KINDS
from tailrace.model.schema import TEXT, Kind, TableName, Type
from tailrace.targets.lake.folder import table_path
from tailrace.targets.lake.journal import Edit, Purpose, StoredColumn
from tailrace.targets.lake.tables.delta_partitions import DeltaPartitioning, column_name, is_added, spelled, term_of
from tailrace.targets.lake.tables.pending_table import PendingTable
from tailrace.targets.lake.tables.snapshot import (
    FOREIGN,
    VERSION_PROPERTY,
    DataFile,
    Snapshot,
    parquet_file,
    require_known,
)
from tailrace.targets.lake.tables.target import Stamp, TableTarget

_NAMES = {
    TEXT: "string",
    Type(Kind.BOOL): "boolean",
    Type(Kind.INT, 32): "integer",
    Type(Kind.INT, 64): "long",
    Type(Kind.FLOAT, 32): "float",
    Type(Kind.FLOAT, 64): "double",
    Type(Kind.BINARY): "binary",
    Type(Kind.DATE): "date",
    Type(Kind.TIMESTAMP, 6): "timestamp_ntz",
    Type(Kind.TIMESTAMPTZ, 6): "timestamp",
}
_TYPES = {name: type_ for type_, name in _NAMES.items()}
_FEATURES = {"appendOnly", "invariants", "timestampNtz", "changeDataFeed", "vacuumProtocolCheck"}
_RETENTION = {"delta.deletedFileRetentionDuration": "interval 1 days", "delta.logRetentionDuration": "interval 1 days"}
_OPERATIONS = {
    Purpose.CREATE: "CREATE TABLE",
    Purpose.CHANGE: "WRITE",
    Purpose.REPLACE: "CREATE OR REPLACE TABLE",
    Purpose.ALTER: "CHANGE COLUMN",
    Purpose.COMPACT: "OPTIMIZE",
}
_CHECKPOINT_INTERVAL = 20
_MEASURED_COLUMNS = 32
"""Like Delta's other writers, Tailrace keeps statistics of a table's first columns only."""
_OURS = re.compile(r"_delta_log|\d+-[0-9a-f]{24}\.parquet")
_FIX = "Let Tailrace create the table: delete it, or write to another with `as`."


def _stored_type(name: object) -> Type:
    if match := re.fullmatch(r"decimal\((\d+), ?(\d+)\)", str(name)):
        return Type(Kind.DECIMAL, int(match[1]), int(match[2]))
    return _TYPES.get(str(name), FOREIGN)


class DeltaSnapshot(Snapshot):
    def __init__(self, target: "DeltaTarget", name: TableName, table: DeltaTable) -> None:
        self._target = target
        self.folder = target.folder
        self.name = name
        self.data_folder = table_path(name)
        self.table = table
        self.metadata = table.metadata()
        protocol = table.protocol()
        require_known(self.metadata.configuration)
        self.fields = {field["name"]: field for field in json.loads(table.schema().to_json())["fields"]}
        own = [field for field in self.fields.values() if not is_added(field)]
        self.columns = tuple(StoredColumn(field["name"], _stored_type(field["type"])) for field in own)
        terms = tuple(term_of(self.fields[column]) for column in self.metadata.partition_columns)
        self.partitioning = DeltaPartitioning(name, terms, self.columns)
        self.features = {str(feature) for feature in protocol.writer_features or ()}
        obstacles = sorted(self.features - _FEATURES)
        if 2 < protocol.min_writer_version < 7:
            obstacles.append(f"writer version {protocol.min_writer_version}")
        kinds = {column.name: column.type.kind for column in self.columns}
        for term in terms:
            if kinds.get(term.column) not in KINDS[term.transform]:
                obstacles.append(f"partitions by {term}")
        if self.metadata.configuration.get("delta.appendOnly") == "true":
            obstacles.append("delta.appendOnly")
        if any("delta.invariants" in field["metadata"] for field in self.fields.values()):
            obstacles.append("invariants")
        if obstacles:
            raise TableError(f"The Delta table {name} has {', '.join(obstacles)}, which Tailrace does not write.", _FIX)
        self.spellings: dict[str, str] = {}
        """The log's own spelling of each file's path."""
        self._files: dict[str, DataFile] = {}
        self._partitions: dict[str, dict[str, Any]] = {}
        actions = pa.table(table.get_add_actions())
        listed = actions.select(["path", "size_bytes", "num_records"]).to_pydict().values()
        partitions = actions["partition"].to_pylist() if terms and len(actions) else [{}] * len(actions)
        for spelling, size, rows, partition in zip(*listed, partitions, strict=True):
            path = f"{table_path(name)}/{unquote(spelling)}"
            if "://" in spelling or spelling.startswith("/") or ".." in path.split("/"):
                raise TableError(f"The Delta table {name} has files outside its folder.", _FIX)
            if rows is None:
                with parquet_file(target.folder, path) as file:
                    rows = file.rows
            self._files[path] = DataFile(path, size, rows, repr(partition))
            self._partitions[path] = partition or {}
            self.spellings[path] = spelling

    def files(self) -> Mapping[str, DataFile]:
        return self._files

    def constants(self, path: str) -> Mapping[str, Any]:
        return self._partitions[path]

    def applied(self, writer: str) -> int:
        with self._target.errors():
            return self.table.transaction_version(writer) or 0


class DeltaTarget(TableTarget):
    partitioning = DeltaPartitioning

    def data_folder(self, draft: PendingTable) -> str:
        """The log names each file's partition, so partitions need no folders."""
        return table_path(draft.name)

    def check_columns(self, table: Destination) -> None:
        ((name, count),) = Counter(column.name.lower() for column in table.all_columns).most_common(1)
        if count > 1:
            raise TableError(f"Delta ignores case, and {table.name} has two columns named {name}.", "`rename` one.")

    @contextmanager
    def errors(self) -> Iterator[None]:
        try:
            yield
        except DeltaProtocolError as error:
            raise TableError(f"A Delta table in {self.folder.storage.url} cannot be read: {error}", _FIX) from error
        except (DeltaError, OSError) as error:
            raise self.folder.storage.explain(error) from error

    def _load(self, table: TableName) -> DeltaTable | None:
        storage = self.folder.storage
        access = storage.access
        options = {
            "s3": {
                "aws_access_key_id": access.access_key,
                "aws_secret_access_key": access.secret_key,
                "aws_region": getattr(storage.files, "region", None),
                "aws_endpoint_url": access.endpoint,
            },
            "az": {
                "azure_storage_account_name": access.access_key,
                "azure_storage_account_key": access.secret_key,
                "azure_storage_sas_token": access.sas_token,
                "azure_storage_endpoint": access.endpoint,
            },
            "gs": {"google_base_url": access.endpoint},
        }.get(storage.scheme, {})
        if (access.endpoint or "").startswith("http://"):
            options["allow_http"] = "true"
        url = quote(f"{self.folder.url}/{table_path(table)}", safe="/:@")
        # The library makes a local folder that is not there.
        if storage.scheme == "file" and not self.folder.exists(f"{table_path(table)}/_delta_log"):
            return None
        with self.errors():
            try:
                return DeltaTable(url, storage_options={name: value for name, value in options.items() if value})
            except TableNotFoundError:
                return None

    def snapshot(self, table: TableName) -> DeltaSnapshot | None:
        with self.folder.storage.errors():
            loaded = self._load(table)
        if loaded is None:
            if not all(map(_OURS.fullmatch, self.folder.names(table_path(table)))):
                # A vacuum would delete them.
                fix = "Move them away, or write to another table with `as`."
                raise TableError(f"The folder of {table} holds files that are not a Delta table's.", fix)
            return None
        with self.errors():
            return DeltaSnapshot(self, table, loaded)

    def write_commit(self, snapshot: Snapshot | None, edit: Edit, stamp: Stamp) -> bool:
        assert snapshot is None or isinstance(snapshot, DeltaSnapshot)
        now = time.time_ns() // 10**6
        version = snapshot.table.version() + 1 if snapshot else 0
        changes = edit.purpose is not Purpose.COMPACT
        origin = {"timestamp": now, "operation": _OPERATIONS[edit.purpose], "operationParameters": {}}
        partitioning = _partitioning(snapshot, edit)
        actions: list[dict[str, Any]] = [
            {"commitInfo": {**origin, "engineInfo": "Tailrace", "txnId": str(uuid.uuid4()), **stamp.facts}},
            *_definition(snapshot, partitioning, now),
            {"txn": {"appId": stamp.writer, "version": stamp.number, "lastUpdated": now}},
        ]
        if snapshot:
            for path in snapshot.files() if edit.purpose is Purpose.REPLACE else edit.removed:
                values = {name: spelled(value) for name, value in snapshot.constants(path).items()}
                size = snapshot.files()[path].size
                file = {"path": snapshot.spellings[path], "size": size, "partitionValues": values}
                extras = {"deletionTimestamp": now, "dataChange": changes, "extendedFileMetadata": True}
                actions.append({"remove": file | extras})
        for path in edit.added:
            described = self._describe(path, edit, partitioning)
            actions.append({"add": {**described, "modificationTime": now, "dataChange": changes}})
        content = "".join(json.dumps(action) + "\n" for action in actions).encode()
        if not self.folder.create(f"{table_path(edit.table)}/_delta_log/{version:020}.json", content):
            return False
        if snapshot and version % _CHECKPOINT_INTERVAL == 0:
            with self.errors():
                snapshot.table.update_incremental()
                snapshot.table.create_checkpoint()
        return True

    def _describe(self, path: str, edit: Edit, partitioning: DeltaPartitioning) -> dict[str, Any]:
        lows = {}
        highs = {}
        nulls = {}
        values = {}
        with parquet_file(self.folder, path) as file:
            for term in partitioning.terms:
                cells = pa.concat_tables(file.read([partitioning.source(term)])).column(0).unique()
                found = partitioning.values(term, cells).unique()
                if len(found) > 1:
                    raise partitioning.changed()
                values[column_name(term)] = spelled(found[0].as_py())
            for column in edit.columns[:_MEASURED_COLUMNS]:
                if column.name in values:
                    continue
                nulls[column.name] = file.nulls(column)
                bounds = [_statistic(bound, column.type) for bound in file.bounds(column) or [None]]
                if None not in bounds:
                    lows[column.name], highs[column.name] = bounds
        stats = json.dumps({"numRecords": file.rows, "minValues": lows, "maxValues": highs, "nullCount": nulls})
        return {"path": path.rpartition("/")[2], "partitionValues": values, "size": file.size, "stats": stats}

    def expire(self, table: TableName) -> None:
        if (loaded := self._load(table)) is not None:
            with self.errors():
                loaded.vacuum(dry_run=False, full=True)
                loaded.cleanup_metadata()

    def erase_history(self, table: TableName) -> None:
        """The log goes too, up to a new checkpoint, since it has each file's least and greatest values."""
        if (loaded := self._load(table)) is None:
            return
        with self.errors():
            # The library's own vacuum also commits, which fails on storage that cannot list from an offset.
            unneeded = loaded.vacuum(retention_hours=0, dry_run=True, enforce_retention_duration=False, full=True)
            loaded.create_checkpoint()
        for spelling in unneeded:
            self.folder.remove(f"{table_path(table)}/{unquote(spelling)}")
        log = f"{table_path(table)}/_delta_log"
        for name in self.folder.names(log):
            version = name.partition(".")[0]
            if version.isdecimal() and int(version) < loaded.version():
                self.folder.remove(f"{log}/{name}")


def _statistic(bound: Any, type_: Type) -> int | str | None:
    """Only what JSON holds exactly, since a reader skips files by it."""
    if bound is None:
        return None
    if type_.kind is Kind.INT:
        return int(bound)
    if type_.kind is Kind.DATE and abs(bound) < 100_000:
        return str(date(1970, 1, 1) + timedelta(bound))
    if type_.kind is Kind.TEXT and len(bound) <= 64:
        return str(bound.decode())
    return None


def _partitioning(snapshot: DeltaSnapshot | None, edit: Edit) -> DeltaPartitioning:
    """Returns the columns and the partitions that the table has once the edit is made."""
    columns = edit.columns if not snapshot or edit.purpose.sets_columns else snapshot.columns
    present = snapshot.partitioning.terms if snapshot else ()
    partitioning = DeltaPartitioning(edit.table, present if edit.partition_by is None else edit.partition_by, columns)
    if not {term.column for term in partitioning.terms} <= {column.name for column in columns}:
        raise partitioning.changed()
    leaves_files = snapshot and edit.purpose is not Purpose.REPLACE and snapshot.files().keys() - set(edit.removed)
    if leaves_files and partitioning.terms != present:
        raise partitioning.changed()
    return partitioning


def _definition(snapshot: DeltaSnapshot | None, partitioning: DeltaPartitioning, now: int) -> Iterator[dict[str, Any]]:
    """The actions that give the table these columns, all of which allow NULL, and these partitions."""
    old = snapshot.fields if snapshot else {}
    columns = partitioning.columns
    properties = {**(snapshot.metadata.configuration if snapshot else _RETENTION), **VERSION_PROPERTY}
    same = snapshot and (partitioning, properties) == (snapshot.partitioning, snapshot.metadata.configuration)
    if same and all(field["nullable"] for field in old.values()):
        return
    features = snapshot.features if snapshot else set()
    if any(column.type.kind is Kind.TIMESTAMP for column in columns) and "timestampNtz" not in features:
        readers = sorted({"timestampNtz"} | (features & {"vacuumProtocolCheck"}))
        writers = sorted({"timestampNtz", *features})
        versions = {"minReaderVersion": 3, "minWriterVersion": 7}
        yield {"protocol": {**versions, "readerFeatures": readers, "writerFeatures": writers}}
    elif not snapshot:
        yield {"protocol": {"minReaderVersion": 1, "minWriterVersion": 2}}
    fields = [
        {
            "name": column.name,
            "type": _NAMES.get(column.type) or f"decimal({column.type.precision},{column.type.scale})",
            "nullable": True,
            "metadata": old.get(column.name, {}).get("metadata", {}),
        }
        for column in columns
    ]
    fields += partitioning.added_fields()
    identity: dict[str, Any] = {"id": str(uuid.uuid4()), "createdTime": now}
    if snapshot:
        identity = {key: getattr(snapshot.metadata, key) for key in ("id", "name", "description")}
        identity["createdTime"] = snapshot.metadata.created_time
    layout = {
        "format": {"provider": "parquet", "options": {}},
        "partitionColumns": [column_name(term) for term in partitioning.terms],
        "configuration": properties,
    }
    yield {"metaData": {**identity, **layout, "schemaString": json.dumps({"type": "struct", "fields": fields})}}
