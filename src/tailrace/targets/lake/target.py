"""What files and tables share: stage, commit to the journal, publish, and finish that after a crash."""

import json
import time
from abc import abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime

from tailrace.drivers.storage import Storage
from tailrace.model.checkpoint import Checkpoint, CycleRecord, Phase, Rejection, from_json, to_json
from tailrace.model.connector import Endpoint
from tailrace.model.destination import Destination
from tailrace.model.errors import Problem, Transient
from tailrace.model.schema import TableName
from tailrace.model.target import Cycle, Occupancy, Target
from tailrace.targets.lake.folder import CONTROL, Folder, escape, table_path
from tailrace.targets.lake.journal import Edit, Entry, Journal, Move, Purpose, Work, read_head
from tailrace.targets.lake.staging import Staging

_EXCEPTIONS = TableName("tailrace", "tailrace_exceptions")
_MEDDLED = "another program changed its files during a commit"


@dataclass(frozen=True)
class ListedFile:
    path: str
    rows: int


@dataclass(frozen=True)
class Manifest:
    """Marks a cycle complete."""

    cycle: CycleRecord
    files: tuple[ListedFile, ...]
    format_version: int = 1


class LakeTarget(Target):
    default_window = 5.0
    heartbeat = 10.0

    def __init__(self, endpoint: Endpoint) -> None:
        self.task = endpoint.task
        self.folder = Folder(Storage(endpoint.url, endpoint.options, endpoint.folder))
        self.journal = Journal(self.folder, endpoint.task, endpoint.name, endpoint.options.format)

    @abstractmethod
    def has_rows(self, table: TableName) -> bool: ...

    def apply(self, edit: Edit, entry: Entry) -> bool:
        """Makes a table's own commit, unless that was done. False if the table no longer allows it."""
        raise NotImplementedError

    def check(self, tables: Sequence[Destination]) -> list[Problem]:
        return self.folder.problems([table.name for table in tables])

    def occupancy(self, tables: Sequence[Destination]) -> dict[TableName, Occupancy]:
        owners: dict[TableName, str] = {}
        for task in self.folder.names(CONTROL) if tables else ():
            for home in (f"{CONTROL}/{task}/{target}" for target in self.folder.names(f"{CONTROL}/{task}")):
                if home != self.journal.home and (head := read_head(self.folder, home)):
                    owners |= {s.destination.name: task for s in head.checkpoint.tables.values() if s.destination}
        return {table.name: Occupancy(self.has_rows(table.name), owners.get(table.name)) for table in tables}

    def peek(self) -> Checkpoint:
        head = self.journal.head()
        return head.checkpoint if head else Checkpoint()

    def open(self, owner: str, again: bool) -> Checkpoint:
        entry = self.journal.open(owner, again)
        if lost := {edit.table for edit in self._publish(entry) if edit.purpose in (Purpose.CHANGE, Purpose.REPLACE)}:
            # The position has passed these changes, so only a load can make their tables right.
            states = {
                name: replace(state, phase=Phase.LOADING, reason=_MEDDLED, transition=None)
                for name, state in entry.checkpoint.tables.items()
                if state.destination and state.destination.name in lost and state.phase is Phase.STREAMING
            }
            checkpoint = replace(entry.checkpoint, tables=entry.checkpoint.tables | states)
            entry = self.journal.append(checkpoint, Work(record=entry.work.record, amends=True))
            self._publish(entry)
        self.staging().sweep()
        return entry.checkpoint

    def staging(self) -> Staging:
        return Staging(self.folder, self.journal.home, self.journal.last.epoch)

    def commit(self, checkpoint: Checkpoint, work: Work, stagings: Sequence[Staging]) -> None:
        for staging in stagings:
            staging.promise(move.staged for move in work.moves)
        for edit in self._publish(self.journal.append(checkpoint, work)):
            if edit.purpose is not Purpose.COMPACT:
                raise Transient(f"{edit.table}: {_MEDDLED}.")

    def _publish(self, entry: Entry) -> list[Edit]:
        """Returns the edits that could not be made."""
        work = entry.work
        for move in work.moves:
            self.folder.move(move.staged, move.path)
        refused = [edit for edit in work.edits if not self.apply(edit, entry)]
        if work.record and not refused:
            path = self._manifest_path(work.record.id)
            earlier = self._manifest(work.record.id) if work.amends else None
            files = earlier.files if earlier else tuple(ListedFile(move.path, move.rows) for move in work.moves)
            content = to_json(Manifest(work.record, files)).encode()
            (self.folder.overwrite if work.amends else self.folder.create)(path, content)
        return refused

    def _manifest_path(self, cycle_id: int) -> str:
        return f"{self.journal.home}/cycles/{cycle_id:012}.json"

    def _manifest(self, cycle_id: int) -> Manifest | None:
        content = self.folder.read(self._manifest_path(cycle_id))
        try:
            return from_json(Manifest, content) if content else None
        except ValueError:  # Manifests are the users' to archive or spoil. The journal does not depend on them.
            return None

    def cycles(self, limit: int, through: int | None = None, pending: bool = False) -> list[CycleRecord]:
        if (head := self.journal.head()) is None:
            return []
        last = head.checkpoint.cycle_id if through is None else min(through, head.checkpoint.cycle_id)
        known = {record.id: record for record in head.pending}
        if pending:
            return [known[id_] for id_ in sorted(known, reverse=True) if id_ <= last][:limit]
        known |= {head.work.record.id: head.work.record} if head.work.record else {}
        found = []
        for id_ in range(last, max(last - limit, 0), -1):
            if id_ in known:
                found.append(known[id_])
            elif manifest := self._manifest(id_):
                found.append(manifest.cycle)
            else:
                break
        return found

    def forget(self) -> None:
        if self.journal.head():
            checkpoint = self.open("dropped", again=False)
            self.journal.append(Checkpoint(cycle_id=checkpoint.cycle_id, next_seq=checkpoint.next_seq), Work())

    def round_trip(self) -> float | None:
        if self.folder.storage.scheme == "file":
            return None
        started = time.perf_counter()
        self.folder.names(f"{self.journal.home}/journal")
        return time.perf_counter() - started

    def close(self) -> None:
        """Nothing stays open between requests but the libraries' idle connections."""


class LakeCycle(Cycle):
    def __init__(self, target: LakeTarget, cycle_id: int) -> None:
        self._lake, self.id = target, cycle_id
        self.stagings = [target.staging()]
        """The cycle's own, then those of the loads that join it."""

    @abstractmethod
    def finish(self) -> Work:
        """Stages whatever is still in memory."""

    def file_name(self, part: int, suffix: str) -> str:
        """Sorts as the rows do. No other journal gives the same name."""
        return f"{self.id:012}-{part:05}-{self._lake.journal.last.journal}.{suffix}"

    def commit(
        self,
        checkpoint: Checkpoint,
        changed: Collection[str],
        record: CycleRecord | None,
        rejected: Sequence[Rejection],
    ) -> None:
        work = self.finish()
        moves = (*work.moves, self._quarantine(rejected)) if rejected else work.moves
        amends = record is not None and record.id <= self._lake.journal.last.checkpoint.cycle_id
        self._lake.commit(checkpoint, replace(work, moves=moves, record=record, amends=amends), self.stagings)
        self.stagings[0].discard()
        self.committed()

    def committed(self) -> None:
        """For upkeep."""

    def _quarantine(self, rejected: Sequence[Rejection]) -> Move:
        task = self._lake.task
        facts = {"task": task, "cycle_id": self.id, "recorded_at": datetime.now(UTC).isoformat()}
        names = ("table_name", "row_key", "column_name", "reason", "row_data")
        lines = (json.dumps(facts | dict(zip(names, asdict(r).values(), strict=True))) + "\n" for r in rejected)
        with self.stagings[0].writing() as (staged, stream):
            stream.write("".join(lines).encode())
        return Move(staged, f"{table_path(_EXCEPTIONS)}/{escape(task)}-{self.file_name(0, 'jsonl')}", len(rejected))

    def abort(self) -> None:
        self.stagings[0].discard()
