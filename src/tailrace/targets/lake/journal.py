"""A numbered list of entries in the target's folder. Creating the next one is the commit, and also the fence."""

import json
import secrets
import threading
from dataclasses import dataclass, field, replace
from enum import StrEnum

from tailrace.model.checkpoint import FORMAT_VERSION, Checkpoint, CycleRecord, from_json, require_readable, to_json
from tailrace.model.errors import Fenced, TailraceError, Transient, UsageError
from tailrace.model.partitioning import PartitionBy
from tailrace.model.schema import TableName, Type
from tailrace.targets.lake.folder import CONTROL, Folder, escape

_KEPT = 8
"""This many entries are kept, so that a listing made during a commit still finds one."""
_OPEN_ATTEMPTS = 20
_FAILED_KEPT = 1000


@dataclass(frozen=True)
class Move:
    """A staged file, and the path at which a commit makes it visible."""

    staged: str
    path: str
    rows: int
    keep: bool = False
    """The staged file stays until its table's commit, before which another program's vacuum may take the copy."""


@dataclass(frozen=True)
class StoredColumn:
    name: str
    type: Type
    id: int | None = None
    """Iceberg's field id."""


class Purpose(StrEnum):
    CREATE = "create"
    """The table seemed absent. If it has files after all, they stay and the edit is refused."""
    REPLACE = "replace"
    """The edit removes all that the table holds."""
    ALTER = "alter"
    CHANGE = "change"
    COMPACT = "compact"

    @property
    def sets_columns(self) -> bool:
        return self in (Purpose.CREATE, Purpose.REPLACE, Purpose.ALTER)


@dataclass(frozen=True)
class Edit:
    """One commit to one Delta or Iceberg table."""

    table: TableName
    purpose: Purpose
    columns: tuple[StoredColumn, ...]
    added: tuple[str, ...] = ()
    removed: tuple[str, ...] = ()
    ended: tuple[str, ...] = ()
    """These staged files hold the rows that the edit takes out. Only `redo` reads them."""
    carried: tuple[str, ...] = ()
    """These files of `added` hold the other rows of `removed`. `redo` leaves them out."""
    deletes: tuple[str, ...] = ()
    """These new delete files take rows out of files that stay."""
    removed_deletes: tuple[str, ...] = ()
    """A compaction has merged these delete files into `deletes`."""
    seen: dict[str, int] = field(default_factory=dict)
    """How many deleted rows each file had that the edit removes or deletes from. One that is left out had none."""
    partition_by: PartitionBy | None = None
    """The table's new partitioning, if it gets one."""


@dataclass(frozen=True)
class Work:
    """What a commit has decided, and whoever owns the journal must make visible. It is safe to repeat."""

    moves: tuple[Move, ...] = ()
    edits: tuple[Edit, ...] = ()
    record: CycleRecord | None = None
    amends: bool = False
    """The record replaces an earlier one."""
    number: int = 0
    """The number of the entry that decided the work. A later owner's entry carries the work on under this number."""


@dataclass(frozen=True)
class Entry:
    """One file of the journal. Its field names, and those of the classes above, are the stored JSON."""

    journal: str
    """The journal's id is random, so that numbers from a journal that was deleted are not taken for this one's."""
    format: str
    number: int = 0
    epoch: int = 0
    """The number of the entry with which the owner opened the target."""
    owner: str = ""
    checkpoint: Checkpoint = Checkpoint()  # noqa: RUF009
    pending: tuple[CycleRecord, ...] = ()
    """The cycles whose after-cycle steps have not all run."""
    work: Work = Work()
    format_version: int = FORMAT_VERSION
    failed: tuple[int, ...] = ()
    """The ids of the latest cycles with `has_failed`, oldest first. Their manifests have the rest."""
    table_commits: dict[str, int] = field(default_factory=dict)
    """By a table's path, the number of the last work that was committed to it. A table that says less has lost it."""

    @property
    def is_inherited(self) -> bool:
        """Whether the work was decided by an earlier entry, and taken over when the target was opened."""
        return self.work.number != self.number


class Journal:
    def __init__(self, folder: Folder, task: str, target: str, format_: str) -> None:
        self._folder = folder
        self._format = format_
        self.home = f"{CONTROL}/{escape(task)}/{escape(target)}"
        self.last = Entry(secrets.token_hex(4), format_)
        """Our own last entry, once the journal is open."""
        self.table_commits: dict[str, int] = {}
        """What the next entry will store as `Entry.table_commits`."""
        self._lock = threading.Lock()

    def head(self) -> Entry | None:
        entry = read_head(self._folder, self.home)
        if entry and entry.format != self._format and entry.checkpoint.position:
            raise UsageError(
                f"This task has written {entry.format} to {self._folder.storage.url}, not {self._format}.",
                f"Set `format: {entry.format}` again, or name another folder.",
            )
        return entry

    def open(self, owner: str, again: bool) -> Entry:
        """Makes `owner` the only writer, and takes over the last entry's work, which may be unfinished."""
        with self._lock:
            for _ in range(_OPEN_ATTEMPTS):
                head = self.head()
                if again and (head is None or head.owner != owner):
                    raise Fenced()
                head = head or Entry(secrets.token_hex(4), self._format)
                work = head.work if head.format == self._format else Work()
                number = head.number + 1
                entry = replace(head, format=self._format, number=number, epoch=number, owner=owner, work=work)
                if self._create(entry):
                    self.table_commits = dict(entry.table_commits)
                    return entry
        raise Transient(f"Another copy of this task keeps writing to {self._folder.storage.url}.")

    def append(self, checkpoint: Checkpoint, work: Work) -> Entry:
        """Commits. The last entry's work must be finished, because the new entry replaces it."""
        with self._lock:
            number = self.last.number + 1
            pending = self.last.pending
            failed = set(self.last.failed)
            if record := work.record:
                pending = tuple(other for other in pending if other.id != record.id)
                if record.pending_step is not None:
                    pending += (record,)
                if record.has_failed:
                    failed.add(record.id)
                else:
                    failed.discard(record.id)
            work = replace(work, number=number)
            entry = replace(self.last, number=number, checkpoint=checkpoint, pending=pending, work=work)
            entry = replace(entry, failed=tuple(sorted(failed)[-_FAILED_KEPT:]), table_commits=dict(self.table_commits))
            if not self._create(entry):
                self._require_owner()
                raise Transient(f"An earlier commit to {self._folder.storage.url} arrived late.")
            return entry

    def require_owner(self) -> None:
        with self._lock:
            self._require_owner()

    def _require_owner(self) -> None:
        if _numbers(self._folder, self.home)[-1:] != [self.last.number]:
            head = self.head()
            if head is None or head.owner != self.last.owner:
                raise Fenced()

    def _create(self, entry: Entry) -> bool:
        if not self._folder.create(_path(self.home, entry.number), to_json(entry).encode()):
            return False
        # A writer that slept may have filled the place of an entry that was since removed.
        numbers = _numbers(self._folder, self.home)
        if numbers[-1:] != [entry.number]:
            return False
        self.last = entry
        for number in numbers[:-_KEPT]:
            self._folder.remove(_path(self.home, number))
        return True


def read_head(folder: Folder, home: str) -> Entry | None:
    """Returns the newest entry of the journal under `home`, which may be another task's."""
    numbers = _numbers(folder, home)
    if not numbers:
        return None
    path = _path(home, numbers[-1])
    content = folder.read(path)
    if content is None:
        raise Transient(f"{folder.storage.url}/{path} was removed while it was being read.")
    try:
        versions = json.loads(content)
        require_readable(versions["format_version"])
        require_readable(versions["checkpoint"]["format_version"])
        return from_json(Entry, content)
    except (ValueError, LookupError, TypeError) as error:
        raise TailraceError(
            f"{folder.storage.url}/{path}, which holds the task's position, is damaged.",
            "Restore it from a backup, or start afresh in another folder.",
        ) from error


def journal_path(home: str) -> str:
    return f"{home}/journal"


def _path(home: str, number: int) -> str:
    return f"{journal_path(home)}/{number:020}.json"


def _numbers(folder: Folder, home: str) -> list[int]:
    stems = (name.removesuffix(".json") for name in folder.names(journal_path(home)))
    return [int(stem) for stem in stems if len(stem) == 20 and stem.isdecimal()]
