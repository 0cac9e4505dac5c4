"""What a target stores for a task, in the same commit as the rows. Nothing else is needed to resume."""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from functools import cache
from typing import Any, TypeVar

from pydantic import TypeAdapter

from tailrace.model.destination import Destination, Evolution
from tailrace.model.errors import TailraceError
from tailrace.model.lineage import Lineage
from tailrace.model.position import Position
from tailrace.model.quarantine import Quarantine
from tailrace.model.schema import Column, Table
from tailrace.model.scope import Archived, Doubt, LogGap
from tailrace.model.store import Trail
from tailrace.model.stretch import OldKey, Stretch
from tailrace.model.verification import Verified
from tailrace.model.withheld import Residue, Withheld

FORMAT_VERSION = 1

Stored = TypeVar("Stored")


class Phase(StrEnum):
    LOADING = "loading"
    STREAMING = "streaming"
    SUSPENDED = "suspended"
    REMOVED = "removed"
    """The table has left the task or the source. The task still owns the target's table, in case it comes back."""


@dataclass(frozen=True)
class Transition:
    """A transition lets changes that were logged before an in-place alteration be applied after it."""

    through: str
    lineups: tuple[tuple[int, ...], ...] = ()
    added: dict[str, str | None] = field(default_factory=dict)
    """The first release stored this and `lineups` in place of `stretches`."""
    stretches: tuple[Stretch, ...] = ()
    kept: dict[str, Column] = field(default_factory=dict)
    """The source has lost these columns, and the target has them. The keys are their places in a stretch."""


@dataclass(frozen=True)
class StoredGroups:
    """An aggregate's running counts and sums, from which it goes on after a restart."""

    shape: str
    """They were counted under this `Shape.own_fingerprint`."""
    state: str = field(default="", repr=False)
    """This is an Arrow stream in Base64. `shape/aggregate.py` has its columns."""
    complete: bool = False
    """No group was left out."""


@dataclass(frozen=True)
class LookedUp:
    """The tables that a shape looks up, as they were last seen."""

    shape: str
    """This is the shape's `own_fingerprint`."""
    tables: tuple[Table, ...]
    altered_through: str = ""
    """Their changes through this mark may be in an earlier layout."""
    hidden_through: str = ""
    """By this mark, an alteration may have changed their rows behind the log."""
    unread: bool = False
    """They have not been read since that alteration."""


@dataclass(frozen=True)
class LoadState:
    """A load that can go on after a restart. Its rows and the rest of its progress are in the target's loader."""

    token: str
    fingerprint: str
    """This is of the shape and the destination that the rows were made for."""
    table: Table
    began: str
    """Every reading of the load has had the transactions through this mark."""
    since: Position
    """The loader has the keys that changed through here. The log is needed from here on."""
    note_count: int = 0
    """The loader has stored at least so many notes."""
    rows_read: int = 0
    doubts: tuple[Doubt, ...] = ()
    """The table will have these once it has joined."""
    sent_below: str | None = None
    """A load in instalments has no loader. It has sent the rows whose key's first column is below this value."""


@dataclass(frozen=True)
class TableState:
    phase: Phase
    reason: str = ""
    """This says why the table is loading or suspended."""
    source: Table | None = None
    """This is the source's table as it was last loaded or altered."""
    destination: Destination | None = None
    """This is set once the task owns the target's table."""
    shape: str = ""
    since: str = ""
    """This is the mark of the table's load, which already includes all earlier changes."""
    transition: Transition | None = None
    old_key: OldKey | None = None
    unready: bool = False
    """The table is suspended for want of something that `check` names, so it resumes by itself."""
    evolution: Evolution | None = None
    """An evolution is stored before it is carried out, so that after a crash exactly the same one is finished."""
    kept: tuple[str, ...] = ()
    """The source has dropped these columns, and the target still has them."""
    started_from: str = ""
    """This is the argument of the last `run --from`. It outlasts loads, so that it never skips changes again."""
    trails: tuple[Trail, ...] = ()
    """The table's changes come here by these routes. A task that reads the table uses them to notice a ring."""
    held_at: Position | None = None
    """This is set while a streaming table is behind the checkpoint. It has its changes only through here."""
    lineage: Lineage | None = field(default=None, compare=False)
    """This is set as the state is stored. Only a task that holds columns back has one."""
    withheld: Withheld | None = None
    """This is None in a state that an earlier release stored."""
    doubts: tuple[Doubt, ...] = ()
    """A streaming table may have these rows wrong, until they are mended."""
    left_stream: LogGap | None = None
    """A loaded table that has left the stream has this gap, whose end is not known yet."""
    gaps: tuple[LogGap, ...] = ()
    """These are the latest stretches of the log that the table has missed."""
    groups: StoredGroups | None = None
    looked_up: LookedUp | None = None
    keys_added_by: str = ""
    """The table gained a foreign key that cascades at some point before this mark."""
    former_parts: dict[str, str] = field(default_factory=dict)
    """These partitions have left the table. The log may still name each one, through the mark given."""
    archived: tuple[Archived, ...] = ()
    """These are the bounds of the partitions whose rows `on_partition_drop: keep` has kept."""
    load: LoadState | None = None
    """Only a loading table has one."""
    verified: Verified = field(default_factory=Verified)
    quarantine: Quarantine | None = None
    """This is None where it is not known which of the table's quarantined rows are mended."""

    @property
    def residues(self) -> tuple[Residue, ...]:
        """Lists the columns that wait for a purge."""
        return self.withheld.residues if self.withheld and self.destination else ()


@dataclass(frozen=True)
class Checkpoint:
    source: str = ""
    """This is the source's identity."""
    position: Position | None = None
    source_committed_at: datetime | None = None
    cycle_id: int = 0
    next_seq: int = 1
    tables: dict[str, TableState] = field(default_factory=dict)
    """The keys are the names of source tables."""
    format_version: int = FORMAT_VERSION

    @property
    def oldest_position(self) -> Position | None:
        """The source's log is needed from here on."""
        held = [state.held_at for state in self.tables.values() if state.held_at]
        loading = [state.load.since for state in self.tables.values() if state.load]
        return min([self.position, *held, *loading]) if self.position else None

    @property
    def load_tokens(self) -> list[str]:
        """These name the loads that a target must keep as it opens."""
        return [state.load.token for state in self.tables.values() if state.load]


@dataclass
class Counts:
    read: int = 0
    filtered: int = 0
    written: int = 0
    unmatched: int = 0
    """This counts the updates and deletes that found no row."""
    quarantined: int = 0

    def add(self, other: "Counts") -> None:
        for name, count in vars(other).items():
            setattr(self, name, getattr(self, name) + count)


@dataclass(frozen=True)
class StepResult:
    step: str
    ok: bool
    finished_at: datetime
    attempts: int = 1
    detail: str = ""
    dismissed: bool = False
    """It failed, and an operator has said that it need not be run again."""

    @property
    def number(self) -> str:
        """This is the step's place in `after_cycle`, from 1."""
        return self.step.partition(":")[0]


@dataclass(frozen=True)
class CycleRecord:
    id: int
    from_position: str
    to_position: str
    started_at: datetime
    committed_at: datetime
    source_committed_at: datetime | None
    tables: dict[str, Counts]
    """The keys are the names of destinations."""
    pending_step: int | None = None
    """This is the index of the first `after_cycle` step still to run."""
    steps: tuple[StepResult, ...] = ()

    @property
    def failures(self) -> list[StepResult]:
        """Lists the steps that failed when they last ran, unless that was dismissed."""
        latest = {result.number: result for result in self.steps}
        return [result for result in latest.values() if not result.ok and not result.dismissed]

    @property
    def has_failed(self) -> bool:
        """A step has failed, and nothing but a replay will run it again."""
        return self.pending_step is None and bool(self.failures)


@dataclass(frozen=True)
class Rejection:
    """A row that the target cannot hold, or a change that found no row."""

    table: str
    key: dict[str, str | None]
    column: str | None
    reason: str
    row: dict[str, str | None]

    def __str__(self) -> str:
        where = [self.table] if self.table else []
        if self.key:
            cells = [f"{name}={'NULL' if value is None else value[:80]}" for name, value in self.key.items()]
            where.append(f"key ({', '.join(cells)})")
        if self.column:
            where.append(f"column {self.column}")
        return f"{', '.join(where)}: {self.reason}"


@dataclass(frozen=True)
class Quarantined:
    cycle_id: int
    rejection: Rejection


_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


def to_json(value: object, kind: Any = None) -> str:
    return _adapter(kind or type(value)).dump_json(value).decode()


def from_json(kind: type[Stored], text: str | bytes) -> Stored:
    value: Stored = _adapter(kind).validate_json(text)
    return value


def require_readable(format_version: int) -> None:
    if format_version > FORMAT_VERSION:
        raise TailraceError(
            f"The target's control data has format {format_version}; this Tailrace reads up to {FORMAT_VERSION}.",
            "Upgrade Tailrace.",
        )
