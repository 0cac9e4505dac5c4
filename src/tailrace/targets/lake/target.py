"""What files and tables share: stage, commit to the journal, publish, and finish that after a crash."""

import json
import logging
import re
import secrets
from abc import abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from tailrace.drivers.storage import Storage
from tailrace.drivers.stores import FolderStore
from tailrace.drivers.timing import round_trip_seconds
from tailrace.formats.quarantine import exception_json, read_exception
from tailrace.model.checkpoint import (
    FORMAT_VERSION,
    Checkpoint,
    CycleRecord,
    Phase,
    Quarantined,
    Rejection,
    from_json,
    require_readable,
    to_json,
)
from tailrace.model.connector import Endpoint
from tailrace.model.destination import Destination
from tailrace.model.errors import Problem, Transient
from tailrace.model.purge import Purge
from tailrace.model.resumable import LoadFolder
from tailrace.model.schema import TableName
from tailrace.model.store import Store
from tailrace.model.target import Cycle, Occupancy, Target
from tailrace.model.verification import VerificationRecord
from tailrace.targets.lake.folder import CONTROL, Folder, escape, table_path
from tailrace.targets.lake.journal import Entry, Journal, Move, Work, journal_path, read_head
from tailrace.targets.lake.purge import purged_exception
from tailrace.targets.lake.staging import LakeLoadFolder, LoadStaging, Staging, loads_path, sweep_loads

log = logging.getLogger(__name__)

FILE_NAME = r"(?P<cycle>\d{12})-\d{5,}-(?P<journal>[0-9a-f]{8})\.(?P<suffix>jsonl|csv|parquet|avro)"
"""This pattern matches what `LakeCycle.file_name` gives."""
_EXCEPTIONS = table_path(TableName("tailrace", "tailrace_exceptions"))
_VERIFICATIONS = table_path(TableName("tailrace", "tailrace_verifications"))
_MEDDLED = "another program changed its files during a commit"


@dataclass(frozen=True)
class ListedFile:
    path: str
    rows: int


@dataclass(frozen=True)
class Manifest:
    """A file that tells readers that a cycle is complete, and lists its files."""

    cycle: CycleRecord
    files: tuple[ListedFile, ...]
    format_version: int = FORMAT_VERSION


class LakeTarget(Target):
    default_window = 5.0
    heartbeat = 10.0
    purges = True
    beyond_purge = "the storage's own versions, snapshots and backups, and whatever readers have copied"
    ignores_case = False
    """Whether two table names that differ only in case would be taken for one."""
    folder_type = Folder

    def __init__(self, endpoint: Endpoint) -> None:
        self.task = endpoint.task
        self._name = endpoint.name
        self.folder = self.folder_type(Storage(endpoint.url, endpoint.options, endpoint.folder))
        self.journal = Journal(self.folder, endpoint.task, endpoint.name, endpoint.options.format)

    @abstractmethod
    def has_rows(self, table: TableName) -> bool: ...

    @abstractmethod
    def deliver(self, entry: Entry) -> set[TableName]:
        """Finishes the entry's work after its moves. Returns the tables that another program has kept it from."""

    @abstractmethod
    def purge_files(self, purge: Purge) -> None:
        """Purges the table's own files. `purge` sees to its quarantined rows."""

    def undone_tables(self, checkpoint: Checkpoint) -> set[TableName]:
        """Returns the task's tables in which another program has written its own commit over one of ours."""
        return set()

    def purge(self, purge: Purge) -> None:
        self.journal.require_owner()
        self.purge_files(purge)
        # A purge that was killed may have left a file's rows in its draft.
        self.folder.remove_drafts(_EXCEPTIONS)
        task = re.escape(escape(self.task))
        for name in self.folder.names(_EXCEPTIONS):
            if not re.fullmatch(rf"{task}-{FILE_NAME}", name):
                continue
            path = f"{_EXCEPTIONS}/{name}"
            content = self.folder.read(path) or b""
            purged = b"".join(purged_exception(line, purge) + b"\n" for line in content.splitlines())
            if purged != content:
                self.folder.overwrite(path, purged)

    def holds_impossible_dates(self, table: Destination) -> bool:
        return False

    def check(self, tables: Sequence[Destination]) -> list[Problem]:
        return self.folder.problems([table.name for table in tables], self.ignores_case)

    def occupancy(self, tables: Sequence[Destination]) -> dict[TableName, Occupancy]:
        if not tables:
            return {}
        owners = self._other_owners()
        return {table.name: Occupancy(self.has_rows(table.name), owners.get(table.name)) for table in tables}

    def _other_owners(self) -> dict[TableName, str]:
        """Reads the folder's other journals, and returns the task that writes each of their tables."""
        owners = {}
        for task in self.folder.names(CONTROL):
            for target in self.folder.names(f"{CONTROL}/{task}"):
                home = f"{CONTROL}/{task}/{target}"
                if home == self.journal.home:
                    continue
                head = read_head(self.folder, home)
                if head is None:
                    continue
                for state in head.checkpoint.tables.values():
                    if state.destination:
                        owners[state.destination.name] = task
        return owners

    def store(self) -> Store:
        storage = self.folder.storage
        return FolderStore(storage, lambda table: storage.path(table_path(table)))

    def peek(self) -> Checkpoint:
        head = self.journal.head()
        return head.checkpoint if head else Checkpoint()

    def open(self, owner: str, again: bool) -> Checkpoint:
        entry = self.journal.open(owner, again)
        lost = self._publish(entry)
        if lost:
            entry = self._reload_lost(entry, lost)
            self._publish(entry)
        if undone := self.undone_tables(entry.checkpoint):
            entry = self._reload_lost(replace(entry, work=Work()), undone)
        self.staging().sweep()
        sweep_loads(self.folder, self.journal.home, entry.checkpoint.load_tokens)
        if not again:
            # A draft may hold a load's rows or a doubt's keys. When we reconnect, it may be one that we are writing.
            self.folder.remove_drafts(loads_path(self.journal.home))
            self.folder.remove_drafts(journal_path(self.journal.home))
        return entry.checkpoint

    def _reload_lost(self, entry: Entry, lost: set[TableName]) -> Entry:
        """Commits that these tables must load again. The position has passed the changes that they lack."""
        for table in sorted(lost):
            log.warning("%s lacks the changes of a cycle up to %d: %s.", table, entry.checkpoint.cycle_id, _MEDDLED)
            self.journal.table_commits.pop(table_path(table), None)
        states = dict(entry.checkpoint.tables)
        for name, state in entry.checkpoint.tables.items():
            if state.destination and state.destination.name in lost and state.phase is Phase.STREAMING:
                states[name] = replace(state, phase=Phase.LOADING, reason=_MEDDLED, transition=None)
        folders = tuple(f"{table_path(table)}/" for table in lost)
        moves = tuple(move for move in entry.work.moves if not move.path.startswith(folders))
        return self.journal.append(replace(entry.checkpoint, tables=states), Work(moves, record=entry.work.record))

    def staging(self) -> Staging:
        return Staging(self.folder, self.journal.home, self.journal.last.epoch)

    def load_folder(self) -> LoadFolder:
        return LakeLoadFolder(self.folder, self.journal.home)

    def discard_load(self, token: str) -> None:
        self.journal.require_owner()
        staging = LoadStaging(self.folder, self.journal.home, token)
        staging.adopt()
        staging.discard()

    def commit(self, checkpoint: Checkpoint, work: Work, stagings: Sequence[Staging]) -> None:
        """Appends the work to the journal, which decides it, and then makes it visible."""
        staged = [move.staged for move in work.moves] + _kept_for_redo(work)
        for staging in stagings:
            staging.hand_over(staged)
        entry = self.journal.append(checkpoint, work)
        lost = self._publish(entry)
        if lost:
            raise Transient(f"{min(lost)}: {_MEDDLED}.")

    def _publish(self, entry: Entry) -> set[TableName]:
        """Makes an entry's work visible, and returns the tables that lack their changes.

        If there are none, the work is finished, and no restart repeats it.
        """
        work = entry.work
        for move in work.moves:
            if move.keep:
                self.folder.copy(move.staged, move.path)
            else:
                self.folder.move(move.staged, move.path)
        lost = self.deliver(entry)
        if lost:
            return lost
        for path in _kept_for_redo(work):
            self.folder.remove(path)
        if work.record:
            self._write_manifest(work, work.record)
        if work.moves or work.edits or (work.record and not work.amends):
            # An entry without work records that this one's is done.
            self.journal.append(entry.checkpoint, Work())
        return set()

    def _write_manifest(self, work: Work, record: CycleRecord) -> None:
        path = self._manifest_path(record.id)
        if not work.amends:
            files = tuple(ListedFile(move.path, move.rows) for move in work.moves)
            self.folder.create(path, to_json(Manifest(record, files)).encode())
        elif earlier := self.manifest(record.id):
            self.folder.overwrite(path, to_json(replace(earlier, cycle=record)).encode())

    def _manifest_path(self, cycle_id: int) -> str:
        return f"{self.journal.home}/cycles/{cycle_id:012}.json"

    def manifest(self, cycle_id: int) -> Manifest | None:
        """Returns None for one that is absent or damaged. Users may archive them: the journal needs none."""
        content = self.folder.read(self._manifest_path(cycle_id)) or b""
        try:
            require_readable(json.loads(content)["format_version"])
            return from_json(Manifest, content)
        except (ValueError, LookupError, TypeError):
            return None

    def cycles(self, limit: int, through: int | None = None, pending: bool = False) -> list[CycleRecord]:
        head = self.journal.head()
        if head is None:
            return []
        last = head.checkpoint.cycle_id if through is None else min(through, head.checkpoint.cycle_id)
        known = {record.id: record for record in head.pending}
        if pending:
            return [known[id_] for id_ in sorted(known, reverse=True) if id_ <= last][:limit]
        if head.work.record:
            # Its manifest may not have been written yet.
            known[head.work.record.id] = head.work.record
        found = []
        for id_ in range(last, max(last - limit, 0), -1):
            if id_ in known:
                found.append(known[id_])
            elif manifest := self.manifest(id_):
                found.append(manifest.cycle)
            else:
                break
        return found

    def failed_cycles(self, limit: int, through: int | None = None) -> list[CycleRecord]:
        head = self.journal.head()
        if head is None:
            return []
        found = []
        for id_ in [id_ for id_ in reversed(head.failed) if through is None or id_ <= through][:limit]:
            if head.work.record and head.work.record.id == id_:
                found.append(head.work.record)
            elif manifest := self.manifest(id_):
                found.append(manifest.cycle)
        return found

    def forget(self) -> None:
        if self.journal.head():
            checkpoint = self.open("dropped", again=False)
            self.journal.append(Checkpoint(cycle_id=checkpoint.cycle_id, next_seq=checkpoint.next_seq), Work())
            sweep_loads(self.folder, self.journal.home, ())

    def exceptions(self, limit: int) -> list[Quarantined]:
        head = self.journal.head()
        if head is None:
            return []
        ours = [name for name in self.folder.names(_EXCEPTIONS) if name.endswith(f"-{head.journal}.jsonl")]
        files = (self.folder.read(f"{_EXCEPTIONS}/{name}") or b"" for name in reversed(ours))
        lines = (line for content in files for line in reversed(content.splitlines()))
        return list(islice(filter(None, map(read_exception, lines)), limit))

    def add_verifications(self, records: Sequence[VerificationRecord]) -> None:
        writer = {"task": self.task, "target": self._name}
        lines = [json.dumps(writer | json.loads(to_json(record))) + "\n" for record in records]
        name = f"{escape(self.task)}-{records[0].finished_at:%Y%m%dT%H%M%S}-{secrets.token_hex(4)}.jsonl"
        self.folder.create(f"{_VERIFICATIONS}/{name}", "".join(lines).encode())

    def round_trip(self) -> float | None:
        if self.folder.storage.scheme == "file":
            return None
        return round_trip_seconds(lambda: self.folder.names(journal_path(self.journal.home)))

    def close(self) -> None:
        """Nothing stays open between requests but the libraries' idle connections."""


def _kept_for_redo(work: Work) -> list[str]:
    """Lists the staged files that are needed only until every table has its commit."""
    kept = [move.staged for move in work.moves if move.keep]
    for edit in work.edits:
        kept.extend(edit.ended)
    return kept


class LakeCycle(Cycle):
    def __init__(self, target: LakeTarget, cycle_id: int) -> None:
        self._lake = target
        self.id = cycle_id
        self.stagings = [target.staging()]
        """The first is the cycle's own, and the others belong to the loads that join it."""

    @abstractmethod
    def finish(self) -> Work:
        """Stages whatever is still in memory."""

    def file_name(self, part: int, suffix: str) -> str:
        """Names a file so that names sort as the rows do. No other journal gives the same name."""
        return f"{self.id:012}-{part:05}-{self._lake.journal.last.journal}.{suffix}"

    def commit(
        self,
        checkpoint: Checkpoint,
        changed: Collection[str],
        record: CycleRecord | None,
        rejected: Sequence[Rejection],
    ) -> None:
        work = self.finish()
        moves = work.moves
        if rejected:
            moves += (self._quarantine(rejected),)
        amends = record is not None and record.id <= self._lake.journal.last.checkpoint.cycle_id
        self._lake.commit(checkpoint, replace(work, moves=moves, record=record, amends=amends), self.stagings)
        self.stagings[0].discard()
        self.committed()

    def committed(self) -> None:
        """Runs after the commit, for upkeep such as compaction."""

    def _quarantine(self, rejected: Sequence[Rejection]) -> Move:
        task = self._lake.task
        with self.stagings[0].writing() as (staged, stream):
            lines = [f"{exception_json(task, self.id, rejection)}\n" for rejection in rejected]
            stream.write("".join(lines).encode())
        return Move(staged, f"{_EXCEPTIONS}/{escape(task)}-{self.file_name(0, 'jsonl')}", len(rejected))

    def abort(self) -> None:
        self.stagings[0].discard()
