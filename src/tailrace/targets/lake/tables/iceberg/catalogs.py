"""Where an Iceberg table's current metadata is named: in its own folder, or in one of pyiceberg's catalogs."""

import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from pyiceberg import exceptions
from pyiceberg.catalog import load_catalog
from pyiceberg.catalog.noop import NoopCatalog
from pyiceberg.catalog.rest import RestCatalog
from pyiceberg.partitioning import UNPARTITIONED_PARTITION_SPEC
from pyiceberg.schema import Schema
from pyiceberg.table import Table, update
from pyiceberg.table.metadata import TableMetadata, TableMetadataUtil, new_table_metadata
from pyiceberg.table.sorting import UNSORTED_SORT_ORDER
from pyiceberg.table.update import TableRequirement, TableUpdate, update_table_metadata
from pyiceberg.utils.config import Config

from tailrace.model.errors import TableError, TailraceError, Transient, Unreachable, UsageError
from tailrace.model.schema import TableName
from tailrace.model.secrets import conceal, conceal_url, current
from tailrace.targets.lake.folder import table_path
from tailrace.targets.lake.tables.iceberg.file_io import FolderIO
from tailrace.targets.lake.tables.iceberg.locations import CatalogFolder, Properties

_MERGE_ON_READ = {f"write.{operation}.mode": "merge-on-read" for operation in ("delete", "update", "merge")}
_PROPERTIES = {
    **_MERGE_ON_READ,
    "history.expire.max-snapshot-age-ms": "3600000",
    "write.metadata.delete-after-commit.enabled": "true",
    "write.metadata.previous-versions-max": "20",
}
_MANAGED = {"s3tables": _MERGE_ON_READ, "unity-catalog": {}}
"""These services expire snapshots themselves. By a word in their address, the properties that a new table gets.

Unity's tables take no position deletes.
"""
_DELEGATION = "X-Iceberg-Access-Delegation"
_AWS_DENIED = {"AccessDeniedException", "UnrecognizedClientException", "InvalidSignatureException"}
_SECRET = re.compile("secret|token$|credential$|password|account-key|header.authorization", re.IGNORECASE)
_DENIED = (exceptions.UnauthorizedError, exceptions.ForbiddenError, exceptions.OAuthError)
_REFUSED = (exceptions.RESTError, exceptions.BadRequestError, NotImplementedError)
_INVALID_TABLE = {"InvalidObjectException", "InvalidInputException"}
"""These are Hive's and Glue's."""
_MISCONFIGURED = (ValueError, ImportError, exceptions.NotInstalledError, exceptions.NoSuchPropertyException)
_PATIENCE = 120
"""Seconds."""

Answer = TypeVar("Answer")
Updates = tuple[TableUpdate, ...]


class Catalog(ABC):
    keeps_history = False
    """The catalog expires snapshots and removes their files, and lets no client do so."""

    def __init__(self, folder: CatalogFolder) -> None:
        self._folder = folder
        self._io = FolderIO.of(folder)

    @abstractmethod
    def load(self, name: TableName) -> Table | None: ...

    @abstractmethod
    def create(self, name: TableName, schema: Schema) -> None:
        """Does nothing if the table is there."""

    @abstractmethod
    def commit(self, name: TableName, table: Table, updates: Updates) -> bool:
        """One try. pyiceberg's own would be made again on top of another writer's, which doubles a replayed append."""

    def new_location(self, name: TableName, schema: Schema) -> str:
        """Returns where a table that is not there yet will lie."""
        return self._location(name)

    def settle(self, name: TableName) -> None:  # noqa: B027
        """See `TableTarget.settle`."""

    def close(self) -> None:  # noqa: B027
        """Of its connections."""

    def _location(self, name: TableName) -> str:
        return f"{self._folder.url}/{table_path(name)}"


class FolderCatalog(Catalog):
    """The layout of Iceberg's Hadoop tables: metadata/vN.metadata.json, with N in version-hint.text for readers."""

    def _versions(self, name: TableName) -> list[int]:
        files = self._folder.names(f"{table_path(name)}/metadata")
        if any(re.fullmatch(r"\d+-.*\.metadata\.json", file) for file in files):
            raise TableError(f"The Iceberg table {name} belongs to a catalog.", "Name that in the target's `catalog`.")
        return sorted(int(match[1]) for file in files if (match := re.fullmatch(r"v(\d+)\.metadata\.json", file)))

    def _path(self, name: TableName, version: int) -> str:
        return f"{table_path(name)}/metadata/v{version}.metadata.json"

    def load(self, name: TableName) -> Table | None:
        if not (versions := self._versions(name)):
            return None
        location = f"{self._folder.url}/{self._path(name, versions[-1])}"
        try:
            metadata = TableMetadataUtil.parse_raw(self._io.new_input(location).open().read().decode())
        except (ValueError, exceptions.ValidationError) as error:
            raise TableError(f"{location} is damaged.", "Restore it from a backup, or delete the table.") from error
        return Table(tuple(name), metadata, location, self._io, NoopCatalog("folder"))

    def _write(self, name: TableName, version: int, metadata: TableMetadata) -> bool:
        return self._folder.create(self._path(name, version), metadata.model_dump_json().encode())

    def create(self, name: TableName, schema: Schema) -> None:
        layout = UNPARTITIONED_PARTITION_SPEC, UNSORTED_SORT_ORDER
        self._write(name, 1, new_table_metadata(schema, *layout, self._location(name), dict(_PROPERTIES)))

    def commit(self, name: TableName, table: Table, updates: Updates) -> bool:
        version = int(table.metadata_location.rpartition("/v")[2].partition(".")[0]) + 1
        metadata = update_table_metadata(table.metadata, updates, True, table.metadata_location)
        if not self._write(name, version, metadata):
            return False
        NoopCatalog._delete_old_metadata(self._io, table.metadata, metadata)
        return True

    def settle(self, name: TableName) -> None:
        """Looks again after writing, since a writer that slept through a takeover has just written an old number."""
        written: list[int] = []
        while (latest := self._versions(name)[-1:]) and latest != written:
            self._folder.overwrite(f"{table_path(name)}/metadata/version-hint.text", str(latest[0]).encode())
            written = latest


class NamedCatalog(Catalog):
    """SQL, REST, Glue, Hive and pyiceberg's others."""

    def __init__(self, folder: CatalogFolder, settings: str | dict[str, Any], task_folder: Path) -> None:
        super().__init__(folder)
        given: dict[str, Any] = {"name": settings} if isinstance(settings, str) else dict(settings)
        self._name = str(given.pop("name", "default"))
        self._file: Path | None = None
        if (uri := str(given.get("uri", ""))).startswith("sqlite:///"):
            self._file = (task_folder / uri.removeprefix("sqlite:///")).absolute()
            given["uri"] = f"sqlite:///{self._file}"
        self._properties = {**given, **self._io.properties}
        _conceal(given)
        configured = Config().get_catalog_config(self._name) or {}
        _conceal(configured)
        address = " ".join(str({**configured, **given}.get(key)) for key in ("uri", "warehouse"))
        managed = [
            properties for word, properties in _MANAGED.items() if address.startswith("http") and word in address
        ]
        self.keeps_history = bool(managed)
        self._table_properties = managed[0] if managed else _PROPERTIES
        self._client: Any = None
        self._client_properties: dict[str, Any] = {}
        self._lock = threading.Lock()

    def close(self) -> None:
        if self._client is not None:
            self._client.close()

    def _connected(self) -> Any:
        properties = current(self._properties)
        if self._client is None or properties != self._client_properties:
            self.close()
            try:
                self._client = load_catalog(self._name, **properties)
                self._client_properties = properties
                if isinstance(self._client, RestCatalog) and not _names_delegation(self._client):
                    # pyiceberg asks for credentials with every request, which a catalog that has none refuses.
                    del self._client._session.headers[_DELEGATION]
                elif type(self._client).__name__ == "HiveCatalog":
                    # Only those who use Hive have Thrift installed.
                    from tailrace.targets.lake.tables.iceberg.hive import HiveClient

                    metastore: Any = self._client
                    metastore._client = HiveClient(metastore._client)
            except _MISCONFIGURED as error:
                fix = "Check the target's `catalog`, which takes pyiceberg's properties."
                raise UsageError(f"The Iceberg catalog {self._name} cannot be used: {error}", fix) from error
        return self._client

    def _ask(self, request: Callable[[Any], Answer]) -> Answer:
        """In turn, since Hive's client has one connection, and on a thread, since it and REST's would wait for ever.

        A commit that arrives after it was given up is harmless: its requirements let only one try through.
        """
        answer: Future[Answer] = Future()

        def run() -> None:
            try:
                answer.set_result(request(self._connected()))
            except Exception as error:
                answer.set_exception(error if isinstance(error, TailraceError) else self._explain(error))

        with self._lock:
            thread = threading.Thread(target=run, name="catalog", daemon=True)
            thread.start()
            thread.join(_PATIENCE)
            if not answer.done():
                self._client = None
                raise Unreachable(f"The Iceberg catalog {self._name} did not answer in time.", "Check its `uri`.")
        return answer.result()

    def _explain(self, error: Exception) -> TailraceError:
        """Each kind of catalog raises its own client's errors."""
        message = f"The Iceberg catalog {self._name} failed: {' '.join(str(error).split())[:600]}"
        if _is_denial(error):
            return TailraceError(message, "Check the catalog's credentials.")
        if type(error).__name__ == "NoRegionError":
            return UsageError(message, "Set `glue.region` in the target's `catalog`, or AWS_DEFAULT_REGION.")
        if isinstance(error, exceptions.NoSuchNamespaceError):
            return TailraceError(message, "Create the namespace, or let the catalog's account do so.")
        if type(error).__name__ in _INVALID_TABLE:
            return TailraceError(message, "If the catalog refuses a name, give another with `as` or `rename`.")
        if type(error) in _REFUSED:
            fix = f"Check its `uri` and `warehouse`, and that it allows tables under {self._folder.url}."
            return TailraceError(message, fix)
        return Transient(message)

    def load(self, name: TableName) -> Table | None:
        def request(catalog: Any) -> Table | None:
            try:
                table: Table = catalog.load_table(tuple(name))
            except (exceptions.NoSuchIcebergTableError, exceptions.NoSuchPropertyException) as error:
                message = f"The catalog {self._name} has a table {name} that is not an Iceberg table."
                raise TableError(message, "Write to another table with `as`.") from error
            except (exceptions.NoSuchTableError, exceptions.NoSuchNamespaceError):
                return None
            table.io = self._io
            if isinstance(catalog, RestCatalog):
                self._folder.admit(table.location(), partial(self._credentials, name))
            return table

        return None if self._file and not self._file.exists() else self._ask(request)

    def _credentials(self, name: TableName) -> Properties:
        """Asks for access to a table's files. A catalog that has none to give leaves the target to use its own."""

        def request(catalog: RestCatalog) -> Properties:
            headers = catalog._session.headers
            if not _names_delegation(catalog):
                headers[_DELEGATION] = "vended-credentials"
                try:
                    with suppress(exceptions.BadRequestError, exceptions.ForbiddenError):
                        return _storage_properties(catalog.load_table(tuple(name)))
                finally:
                    del headers[_DELEGATION]
            return _storage_properties(catalog.load_table(tuple(name)))

        return self._ask(request)

    def create(self, name: TableName, schema: Schema) -> None:
        def request(catalog: Any) -> None:
            _provide_namespace(catalog, name.schema)
            create = partial(catalog.create_table, tuple(name), schema, properties=dict(self._table_properties))
            with suppress(exceptions.TableAlreadyExistsError):
                try:
                    create(location=self._location(name))
                except (exceptions.BadRequestError, exceptions.ForbiddenError):
                    # Some catalogs need to be given a location, and others refuse any but their own.
                    if not isinstance(catalog, RestCatalog):
                        raise
                    create()

        if self._file:
            with self._folder.storage.errors():
                self._file.parent.mkdir(parents=True, exist_ok=True)
        self._ask(request)

    def new_location(self, name: TableName, schema: Schema) -> str:
        """Only by creating the table does a catalog tell whether it takes the name, and a REST catalog its choice."""
        if self._file:
            return self._location(name)
        self.create(name, schema)
        table = self.load(name)
        if table is None:
            raise Transient(f"The Iceberg catalog {self._name} does not show {name}, which it has just created.")
        return table.location()

    def commit(self, name: TableName, table: Table, updates: Updates) -> bool:
        def request(catalog: Any) -> bool:
            table.catalog = catalog
            with suppress(exceptions.CommitFailedException):
                if self._folder.is_outside(table.location()):
                    # There the old metadata files are the catalog's to remove.
                    catalog.commit_table(table, _unchanged(table.metadata), updates)
                else:
                    table._do_commit(updates, _unchanged(table.metadata))
                return True
            return False

        return self._ask(request)


def _provide_namespace(catalog: Any, namespace: str) -> None:
    """An account that may create tables in a namespace need not be allowed to create namespaces, or even see them."""
    try:
        exists = catalog.namespace_exists((namespace,))
    except Exception as error:
        if not _is_denial(error):
            raise
        return
    if not exists:
        catalog.create_namespace_if_not_exists((namespace,))


def _is_denial(error: Exception) -> bool:
    """Glue's errors are botocore's, which need not be installed."""
    response = getattr(error, "response", None)
    code = response.get("Error", {}).get("Code") if isinstance(response, dict) else None
    return isinstance(error, _DENIED) or code in _AWS_DENIED or type(error).__name__ == "NoCredentialsError"


def _names_delegation(catalog: RestCatalog) -> bool:
    """Tells whether the user has set the header, which then goes with every request."""
    return f"header.{_DELEGATION}".lower() in map(str.lower, catalog.properties)


def _storage_properties(table: Table) -> Properties:
    """Whoever may alter a table can set its own properties, so they do not say where its files are sent."""
    given = {name: value for name, value in table.io.properties.items() if table.properties.get(name) != value}
    return {**table.config, **given}


def _unchanged(metadata: TableMetadata) -> tuple[TableRequirement, ...]:
    return (
        update.AssertTableUUID(uuid=metadata.table_uuid),
        update.AssertRefSnapshotId.model_validate({"ref": "main", "snapshot-id": metadata.current_snapshot_id}),
        update.AssertCurrentSchemaId.model_validate({"current-schema-id": metadata.current_schema_id}),
        update.AssertDefaultSpecId.model_validate({"default-spec-id": metadata.default_spec_id}),
    )


def _conceal(properties: Mapping[str, Any]) -> None:
    for key, value in properties.items():
        if isinstance(value, Mapping):
            _conceal(value)
        elif _SECRET.search(key):
            conceal(str(value))
            conceal(str(value).partition(":")[2])  # A credential is id:secret.
        else:
            conceal_url(str(value))
