"""Where an Iceberg table's current metadata is named: in its own folder, or in one of pyiceberg's catalogs."""

import io
import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from pyiceberg import exceptions
from pyiceberg.catalog import load_catalog
from pyiceberg.catalog.noop import NoopCatalog
from pyiceberg.io import FileIO, InputFile, OutputFile
from pyiceberg.partitioning import UNPARTITIONED_PARTITION_SPEC
from pyiceberg.schema import Schema
from pyiceberg.table import Table
from pyiceberg.table.metadata import TableMetadata, TableMetadataUtil, new_table_metadata
from pyiceberg.table.sorting import UNSORTED_SORT_ORDER
from pyiceberg.table.update import TableRequirement, TableUpdate, update_table_metadata

from tailrace.model.errors import TableError, TailraceError, Transient, UsageError
from tailrace.model.schema import TableName
from tailrace.model.secrets import conceal, conceal_url
from tailrace.targets.lake.folder import Folder, table_path

_PROPERTIES = {
    "history.expire.max-snapshot-age-ms": "3600000",
    "write.metadata.delete-after-commit.enabled": "true",
    "write.metadata.previous-versions-max": "20",
}
_FOLDER_KEY = "tailrace.folder"
_folders: WeakValueDictionary[str, Folder] = WeakValueDictionary()

Updates = tuple[TableUpdate, ...]
Requirements = tuple[TableRequirement, ...]


def path_in(folder: Folder, location: str) -> str:
    if (path := folder.relative(location)) is None:
        fix = "Make the target's `url` the folder that holds the table, or write to another table with `as`."
        raise TableError(f"An Iceberg table keeps {location} outside {folder.storage.url}.", fix)
    return path


class _Upload(io.BytesIO):
    def __init__(self, folder: Folder, path: str) -> None:
        super().__init__()
        self._folder, self._path = folder, path

    def close(self) -> None:
        if not self.closed:
            content = self.getvalue()
            super().close()
            self._folder.overwrite(self._path, content)


class _File(InputFile, OutputFile):
    def __init__(self, folder: Folder, location: str) -> None:
        super().__init__(location)
        self._folder, self._path = folder, path_in(folder, location)

    def __len__(self) -> int:
        with self._folder.reading(self._path) as stream:
            return int(stream.size())

    def exists(self) -> bool:
        return self._folder.exists(self._path)

    def open(self, seekable: bool = True) -> Any:
        with self._folder.reading(self._path) as stream:
            return io.BytesIO(stream.read())

    def create(self, overwrite: bool = False) -> Any:
        return _Upload(self._folder, self._path)

    def to_input_file(self) -> InputFile:
        return self


class FolderIO(FileIO):
    """Takes pyiceberg's metadata through the target's folder: the same credentials, errors and durability."""

    def new_input(self, location: str) -> _File:
        return _File(_folders[self.properties[_FOLDER_KEY]], location)

    def new_output(self, location: str) -> _File:
        return self.new_input(location)

    def delete(self, location: str | InputFile | OutputFile) -> None:
        folder = _folders[self.properties[_FOLDER_KEY]]
        folder.remove(path_in(folder, location if isinstance(location, str) else location.location))


class Catalog(ABC):
    def __init__(self, folder: Folder) -> None:
        self._folder, key = folder, secrets.token_hex(8)
        _folders[key] = folder
        self._io = FolderIO({"py-io-impl": f"{__name__}.FolderIO", _FOLDER_KEY: key})

    @abstractmethod
    def load(self, name: TableName) -> Table | None: ...

    @abstractmethod
    def create(self, name: TableName, schema: Schema) -> None:
        """Does nothing if the table is there."""

    @abstractmethod
    def commit(self, name: TableName, table: Table, requirements: Requirements, updates: Updates) -> bool:
        """One try. pyiceberg's own would be made again on top of another writer's, which doubles a replayed append."""

    def settle(self, name: TableName) -> None:  # noqa: B027
        """See `TableTarget.settle`."""

    def _location(self, name: TableName) -> str:
        return f"{self._folder.url}/{table_path(name)}"


class FolderCatalog(Catalog):
    """The layout of Iceberg's Hadoop tables: metadata/vN.metadata.json, with N in version-hint.text for readers."""

    def _versions(self, name: TableName) -> list[int]:
        names = self._folder.names(f"{table_path(name)}/metadata")
        if any(re.fullmatch(r"\d+-.*\.metadata\.json", name) for name in names):
            raise TableError(f"The Iceberg table {name} belongs to a catalog.", "Name that in the target's `catalog`.")
        return sorted(int(match[1]) for name in names if (match := re.fullmatch(r"v(\d+)\.metadata\.json", name)))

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

    def commit(self, name: TableName, table: Table, requirements: Requirements, updates: Updates) -> bool:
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

    def __init__(self, folder: Folder, settings: str | dict[str, str], task_folder: Path) -> None:
        super().__init__(folder)
        self._properties = {"name": settings} if isinstance(settings, str) else dict(settings)
        self._name = self._properties.pop("name", "default")
        for key, value in self._properties.items():
            conceal_url(value)
            if re.search("secret|token$|credential|password|account-key|header.authorization", key, re.IGNORECASE):
                conceal(value)
        self._file: Path | None = None
        if (uri := self._properties.get("uri", "")).startswith("sqlite:///"):
            self._file = (task_folder / uri.removeprefix("sqlite:///")).absolute()
            self._properties["uri"] = f"sqlite:///{self._file}"

    @cached_property
    def _catalog(self) -> Any:
        try:
            return load_catalog(
                self._name, **{"warehouse": self._folder.url, **self._properties, **self._io.properties}
            )
        except (ValueError, exceptions.NotInstalledError, exceptions.NoSuchPropertyException) as error:
            raise UsageError(f"The Iceberg catalog {self._name} cannot be used: {error}") from error

    @contextmanager
    def _errors(self) -> Iterator[None]:
        """Each kind of catalog raises its own client's errors."""
        try:
            yield
        except TailraceError:
            raise
        except Exception as error:
            message = f"The Iceberg catalog {self._name} failed: {' '.join(str(error).split())[:600]}"
            if isinstance(error, exceptions.UnauthorizedError | exceptions.ForbiddenError | exceptions.OAuthError):
                raise TailraceError(message, "Check the catalog's credentials.") from error
            raise Transient(message) from error

    def load(self, name: TableName) -> Table | None:
        if self._file and not self._file.exists():
            return None
        with self._errors(), suppress(exceptions.NoSuchTableError, exceptions.NoSuchNamespaceError):
            table: Table = self._catalog.load_table(tuple(name))
            table.io = self._io
            return table
        return None

    def create(self, name: TableName, schema: Schema) -> None:
        with self._errors(), suppress(exceptions.TableAlreadyExistsError):
            if self._file:
                self._file.parent.mkdir(parents=True, exist_ok=True)
            self._catalog.create_namespace_if_not_exists((name.schema,))
            self._catalog.create_table(tuple(name), schema, self._location(name), properties=dict(_PROPERTIES))

    def commit(self, name: TableName, table: Table, requirements: Requirements, updates: Updates) -> bool:
        with self._errors():
            try:
                table._do_commit(updates, requirements)
            except exceptions.CommitFailedException:
                return False
        return True
