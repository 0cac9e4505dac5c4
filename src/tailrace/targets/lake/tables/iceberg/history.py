"""Removes an Iceberg table's old snapshots, and the files that only they need."""

import time
from collections.abc import Iterable

from pyiceberg.manifest import ManifestFile
from pyiceberg.table import Table, update
from pyiceberg.table.snapshots import Snapshot as Version
from pyiceberg.table.snapshots import ancestors_of

from tailrace.model.errors import TableError
from tailrace.model.failpoints import failpoint
from tailrace.model.schema import TableName
from tailrace.targets.lake.folder import Folder
from tailrace.targets.lake.tables.iceberg.catalogs import Catalog
from tailrace.targets.lake.tables.iceberg.commits import NewSnapshot
from tailrace.targets.lake.tables.iceberg.contents import Contents
from tailrace.targets.lake.tables.iceberg.file_io import path_in

_FIVE_DAYS_MS = 5 * 86400 * 1000


class History:
    def __init__(self, folder: Folder, catalog: Catalog) -> None:
        self._folder = folder
        self._catalog = catalog

    def erase(self, table: TableName) -> None:
        """Manifests go too, since they have each file's least and greatest values."""
        if (loaded := self._catalog.load(table)) is None:
            return
        if refs := sorted(set(loaded.metadata.refs) - {"main"}):
            message = f"The Iceberg table {table} has a tag or branch, {refs[0]}, which keeps old files."
            raise TableError(message, "Remove it.")
        if loaded.properties.get("gc.enabled") == "false":
            message = f"The Iceberg table {table} has `gc.enabled` false, so other tables may need its old files."
            raise TableError(message, "Remove that property.")
        # A snapshot still lists the files that it removed, so an empty one has to follow it.
        contents = Contents(self._folder, table, loaded, None)
        loaded = self._committed(table, loaded, NewSnapshot(loaded, loaded.metadata, contents).updates((), (), {}))
        current = loaded.current_snapshot()
        assert current
        earlier = [snapshot for snapshot in loaded.snapshots() if snapshot.snapshot_id != current.snapshot_id]
        needed = self._paths(loaded, [current])
        # Only the snapshots can name files that other programs wrote, so these go before them.
        for path in self._paths(loaded, earlier) - needed:
            if path.endswith(".parquet"):
                self._folder.remove(path)
        if earlier:
            loaded = self._committed(table, loaded, _removals(earlier))
        failpoint("purge.snapshots")
        home = path_in(self._folder, loaded.location())
        for folder in (f"{home}/data", f"{home}/metadata"):
            for name in self._folder.names(folder):
                if name.endswith((".parquet", ".avro")) and f"{folder}/{name}" not in needed:
                    self._folder.remove(f"{folder}/{name}")

    def _committed(self, name: TableName, table: Table, updates: tuple[update.TableUpdate, ...]) -> Table:
        loaded = self._catalog.load(name) if self._catalog.commit(name, table, updates) else None
        if loaded is None:
            raise TableError(f"Another program is committing to {name}.", "Stop it for now.")
        self._catalog.settle(name)
        return loaded

    def _paths(self, table: Table, snapshots: list[Version]) -> set[str]:
        """Of all the files that make up these snapshots."""
        manifests = _manifests(table, snapshots)
        files = _listed_files(table, manifests.values())
        lists = {snapshot.manifest_list for snapshot in snapshots}
        return {path_in(self._folder, location) for location in {*files, *manifests, *lists}}

    def expire(self, table: TableName) -> None:
        """pyiceberg would leave the files. With tags or branches, which may need them, it is left to the user."""
        loaded = self._catalog.load(table)
        if not loaded or set(loaded.metadata.refs) != {"main"} or loaded.properties.get("gc.enabled") == "false":
            return
        line = list(ancestors_of(loaded.current_snapshot(), loaded.metadata))
        age = int(loaded.properties.get("history.expire.max-snapshot-age-ms", _FIVE_DAYS_MS))
        # The newest of the old snapshots was still current within that time.
        young = sum(snapshot.timestamp_ms > time.time() * 1000 - age for snapshot in line)
        count = max(young + 1, int(loaded.properties.get("history.expire.min-snapshots-to-keep", 1)))
        if not (expired := line[count:]):
            return
        ids = {snapshot.snapshot_id for snapshot in expired}
        kept = _manifests(loaded, [snapshot for snapshot in loaded.snapshots() if snapshot.snapshot_id not in ids])
        gone = {path: manifest for path, manifest in _manifests(loaded, expired).items() if path not in kept}
        unneeded = _listed_files(loaded, gone.values()) - _listed_files(loaded, kept.values())
        io = loaded.io
        if self._catalog.commit(table, loaded, _removals(expired)):
            self._catalog.settle(table)
            for location in [*unneeded, *gone, *(snapshot.manifest_list for snapshot in expired)]:
                io.delete(location)


def _manifests(table: Table, snapshots: Iterable[Version]) -> dict[str, ManifestFile]:
    """Returns them by location."""
    return {manifest.manifest_path: manifest for snapshot in snapshots for manifest in snapshot.manifests(table.io)}


def _listed_files(table: Table, manifests: Iterable[ManifestFile]) -> set[str]:
    return {entry.data_file.file_path for manifest in manifests for entry in manifest.fetch_manifest_entry(table.io)}


def _removals(snapshots: Iterable[Version]) -> tuple[update.TableUpdate, ...]:
    """Older REST catalogs take only one id in each."""
    ids = [snapshot.snapshot_id for snapshot in snapshots]
    return tuple(update.RemoveSnapshotsUpdate.model_validate({"snapshot-ids": [id_]}) for id_ in ids)
