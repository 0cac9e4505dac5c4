"""What Delta and Iceberg share. Rows are merged here, file by file; a format only lists files and commits."""

import threading
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from weakref import WeakSet

from tailrace.model.checkpoint import Checkpoint
from tailrace.model.connector import Endpoint
from tailrace.model.destination import Destination, Evolution, Mode
from tailrace.model.errors import Problem, TableError, TailraceError, Transient
from tailrace.model.failpoints import failpoint
from tailrace.model.purge import Purge
from tailrace.model.resumable import ResumableLoader
from tailrace.model.schema import TableName
from tailrace.model.target import Cycle, Loader, View
from tailrace.targets.lake.folder import table_path
from tailrace.targets.lake.journal import Edit, Entry, Purpose, StoredColumn, Work
from tailrace.targets.lake.purge import purged_rows
from tailrace.targets.lake.staging import LoadStaging, Staging
from tailrace.targets.lake.tables.compaction import Compactor
from tailrace.targets.lake.tables.cycle import TableCycle
from tailrace.targets.lake.tables.key_index import KeyIndex
from tailrace.targets.lake.tables.layout import Layout
from tailrace.targets.lake.tables.loader import ResumableTableLoader, TableLoader
from tailrace.targets.lake.tables.partitioning import Partitioning
from tailrace.targets.lake.tables.pending_table import PendingTable
from tailrace.targets.lake.tables.redo import redo
from tailrace.targets.lake.tables.snapshot import FOREIGN, Bounds, Snapshot, allows, parquet_file
from tailrace.targets.lake.tables.upkeep import Upkeep
from tailrace.targets.lake.tables.versions import ENDINGS
from tailrace.targets.lake.tables.view import TableView
from tailrace.targets.lake.target import LakeTarget
from tailrace.targets.lake.values import stored_type

_COMMIT_ATTEMPTS = 10


@dataclass(frozen=True)
class Stamp:
    """What a table's commit says of its origin."""

    writer: str
    number: int
    facts: dict[str, str]


class TableTarget(LakeTarget):
    numbers_columns = False
    """Whether the format knows a column by an id, as Iceberg does, and not only by its name."""
    partitioning: type[Partitioning]

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        self.bounds_of = lru_cache(100_000)(self._read_bounds)
        self._views: WeakSet[TableView] = WeakSet()
        self._views_lock = threading.Lock()
        self._compactor = Compactor(self.snapshot, self.staging, self._commit_work)
        self.upkeep = Upkeep(self.journal, self._compactor, self.expire)
        self.key_index = KeyIndex()

    @abstractmethod
    def snapshot(self, table: TableName) -> Snapshot | None:
        """Raises `TableError` for a table that Tailrace must not write."""

    @abstractmethod
    def data_folder(self, draft: PendingTable) -> str:
        """Returns the folder for the table's new files."""

    @abstractmethod
    def write_commit(self, snapshot: Snapshot | None, edit: Edit, stamp: Stamp) -> bool:
        """Commits the edit. Returns False if the table has had another commit since `snapshot`."""

    @abstractmethod
    def expire(self, table: TableName) -> None:
        """Deletes the history, and the files, that are past the table's retention."""

    @abstractmethod
    def erase_history(self, table: TableName) -> None:
        """Deletes every earlier snapshot, with its files and their statistics. It is safe to repeat."""

    def settle(self, table: TableName) -> None:
        """Runs after each commit, even one that a crash interrupted."""

    def check_columns(self, table: Destination) -> None:
        """Raises `TableError` if the format cannot have these columns."""

    def check(self, tables: Sequence[Destination]) -> list[Problem]:
        problems = super().check(tables)
        if problems:
            return problems
        for table in tables:
            try:
                self.check_columns(table)
                columns = tuple(StoredColumn(column.name, stored_type(column.type)) for column in table.all_columns)
                self.partitioning(table.name, table.partition_by, columns).check()
                if snapshot := self.snapshot(table.name):
                    snapshot.files()
            except TableError as error:
                problems.append(Problem(error.message, error.fix, table=str(table.name)))
        return problems

    def open(self, owner: str, again: bool) -> Checkpoint:
        # Opening sweeps away the files that were staged before.
        self._compactor.abandon()
        return super().open(owner, again)

    def close(self) -> None:
        last = self.journal.last.work
        # A new entry would replace one whose work is unfinished.
        if not (last.moves or last.edits or (last.record and not last.amends)):
            with suppress(TailraceError):
                self._compactor.finish()
        self._forget_copies()

    def _forget_copies(self) -> None:
        """Drops the rows and keys that are held outside the tables."""
        self._compactor.abandon()
        self.key_index.clear()

    def has_rows(self, table: TableName) -> bool:
        try:
            snapshot = self.snapshot(table)
            if snapshot is None:
                return False
            return any(file.rows > len(snapshot.deleted(path)) for path, file in snapshot.files().items())
        except TableError:
            return True

    def _read_bounds(self, path: str, column: StoredColumn) -> Bounds | None:
        with parquet_file(self.folder, path) as file:
            return file.bounds(column)

    def deliver(self, entry: Entry) -> set[TableName]:
        refused = [edit for edit in entry.work.edits if not self._apply(edit, entry)]
        harmless = {Purpose.COMPACT}
        if entry.is_inherited:
            # The checkpoint still has an alteration as an intent, so the task that has just opened makes it again.
            harmless.add(Purpose.ALTER)
        return {edit.table for edit in refused if edit.purpose not in harmless}

    def _apply(self, edit: Edit, entry: Entry) -> bool:
        """Makes a table's own commit, unless that was done. Returns False if the table no longer allows it."""
        checkpoint = entry.checkpoint
        position = checkpoint.position.mark if checkpoint.position else ""
        facts = {"tailrace.cycle_id": str(checkpoint.cycle_id), "tailrace.position": position}
        stamp = Stamp(self._writer, entry.work.number, facts)
        with self._views_lock:
            views = list(self._views)
        try:
            for view in views:
                view.pin(edit.table)
            for _ in range(_COMMIT_ATTEMPTS):
                snapshot = self.snapshot(edit.table)
                already_applied = snapshot and snapshot.applied(stamp.writer) >= stamp.number
                if not already_applied:
                    starts_afresh = edit.purpose in (Purpose.CREATE, Purpose.REPLACE)
                    if not starts_afresh and self._has_lost_commit(edit.table, snapshot):
                        return False
                    due = edit if self._is_intact(snapshot, edit, entry) else self._redo(snapshot, edit)
                    if due is None:
                        return False
                    if not self.write_commit(snapshot, due, stamp):
                        continue
                    for path in {*edit.added, *edit.deletes} - {*due.added, *due.deletes}:
                        self.folder.remove(path)
                self.journal.table_commits[table_path(edit.table)] = stamp.number
                self.settle(edit.table)
                return True
        except TableError:
            return False
        raise Transient(f"Another program keeps committing to {edit.table}.")

    @property
    def _writer(self) -> str:
        return f"tailrace.{self.task}.{self.journal.last.journal}"

    def _has_lost_commit(self, table: TableName, snapshot: Snapshot | None) -> bool:
        """On local disk and S3, Spark looks for a commit's file and then writes it, which can replace one of ours.

        Such a table must get no further commit until its load is decided, since that would hide the loss.
        """
        applied = snapshot.applied(self._writer) if snapshot else 0
        # Zero proves nothing, since a Delta table can be set to forget its writers.
        return 0 < applied < self.journal.table_commits.get(table_path(table), 0)

    def undone_tables(self, checkpoint: Checkpoint) -> set[TableName]:
        tables = {state.destination.name for state in checkpoint.tables.values() if state.destination}
        commits = self.journal.table_commits
        for path in commits.keys() - map(table_path, tables):
            # The table has left the task, and is loaded if it comes back.
            del commits[path]
        undone = set()
        for table in tables:
            with suppress(TableError):
                if table_path(table) in commits and self._has_lost_commit(table, self.snapshot(table)):
                    undone.add(table)
        return undone

    def _is_intact(self, snapshot: Snapshot | None, edit: Edit, entry: Entry) -> bool:
        if not allows(snapshot, edit):
            return False
        # Files that were moved a moment ago are there. Those of an earlier process may have been deleted.
        return not entry.is_inherited or all(map(self.folder.exists, (*edit.added, *edit.deletes)))

    def _redo(self, snapshot: Snapshot | None, edit: Edit) -> Edit | None:
        if snapshot is None:
            return None
        staging = self.staging()
        try:
            return redo(edit, snapshot, staging, self.bounds_of)
        finally:
            staging.discard()

    def draft(self, staging: Staging, evolution: Evolution, replacing: bool) -> tuple[PendingTable, Layout]:
        self.check_columns(evolution.new)
        snapshot = self.snapshot(evolution.new.name)
        layout = Layout.plan(evolution, snapshot, self.numbers_columns, replacing)
        if snapshot is None:
            purpose = Purpose.CREATE
        elif replacing:
            purpose = Purpose.REPLACE
        else:
            purpose = Purpose.ALTER
        partitioning = self.partitioning(evolution.new.name, layout.partition_by, layout.columns)
        if layout.partition_by == evolution.new.partition_by:
            partitioning.check()
        return PendingTable(self.folder, staging, snapshot, partitioning, purpose), layout

    def evolve(self, evolution: Evolution) -> None:
        self.journal.require_owner()
        staging = self.staging()
        try:
            draft, layout = self.draft(staging, evolution, replacing=False)
            old = draft.snapshot
            if old and set(old.columns) == set(layout.columns) and old.partitioning.terms == layout.partition_by:
                return
            if old and layout.rewrites(old):
                self._forget_copies()
                for rows in draft.take_out_all(list(layout.origins.values()) or layout.columns):
                    draft.add(layout.convert(rows))
            self._commit_alone(draft, staging)
        finally:
            staging.discard()

    def purge_files(self, purge: Purge) -> None:
        """Every file is written again, since one can hold a column or a row that its table no longer has."""
        self._forget_copies()
        name = purge.table.name
        snapshot = self.snapshot(name)
        if snapshot is None:
            return
        if foreign := [column.name for column in snapshot.columns if column.type == FOREIGN]:
            raise TableError(f"Another program has changed column {foreign[0]} of {name}.", "Undo that change.")
        staging = self.staging()
        try:
            draft = PendingTable.of(snapshot, staging)
            for rows in draft.take_out_all(draft.columns):
                draft.add(purged_rows(rows, purge))
            self._commit_alone(draft, staging)
        finally:
            staging.discard()
        failpoint("purge.files")
        self.erase_history(name)

    def _commit_alone(self, draft: PendingTable, staging: Staging) -> None:
        moves, edit = draft.finish(self.data_folder(draft))
        self._commit_work(Work(tuple(moves), (edit,)), staging)

    def _commit_work(self, work: Work, staging: Staging) -> None:
        """Commits outside any cycle, so the checkpoint stays as it is."""
        self.commit(self.journal.last.checkpoint, work, [staging])

    def idle(self) -> None:
        self.upkeep.run()

    def begin(self, cycle_id: int) -> Cycle:
        return TableCycle(self, cycle_id)

    def loader(self, evolution: Evolution) -> Loader | None:
        staging = self.staging()
        draft = self._draft_of_load(staging, evolution)
        if draft is None:
            return None
        return TableLoader(self.folder, self.journal, evolution.new, staging, draft, self.bounds_of)

    def resumable_loader(self, evolution: Evolution, token: str) -> ResumableLoader | None:
        staging = LoadStaging(self.folder, self.journal.home, token)
        draft = self._draft_of_load(staging, evolution)
        if not draft:
            return None
        loader = ResumableTableLoader(self.folder, self.journal, evolution.new, staging, draft, self.bounds_of)
        if not token or (loader.token == token and loader.resume()):
            return loader
        self.discard_load(token)
        return self.resumable_loader(evolution, "")

    def _draft_of_load(self, staging: Staging, evolution: Evolution) -> PendingTable | None:
        """A table has a loader only where a load leaves nothing of what it holds."""
        if evolution.new.mode is Mode.CHANGES:
            return None
        draft, _ = self.draft(staging, evolution, replacing=True)
        keeps_old_rows = evolution.new.mode in ENDINGS and draft.snapshot and draft.snapshot.files()
        return None if keeps_old_rows else draft

    def view(self) -> View:
        view = TableView(self)
        with self._views_lock:
            self._views.add(view)
        return view

    def view_for_load(self) -> View:
        """No commit has to pin its table for this view, which takes a snapshot of the one table that it reads."""
        return TableView(self)
