"""What `tailrace status` reports. It is also kept on disk, for when the task is not running."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from enum import StrEnum

from tailrace.engine.tuning.choice import Choice
from tailrace.model.checkpoint import Checkpoint, Counts, Phase
from tailrace.model.scope import LogGap
from tailrace.model.secrets import redact


def worst_lag(lags: Iterable[float | None]) -> float | None:
    """A lag that is not known may be the worst, so then the worst is not known either."""
    given = list(lags)
    known = [lag for lag in given if lag is not None]
    return max(known, default=None) if len(known) == len(given) else None


class State(StrEnum):
    STOPPED = "stopped"
    STARTING = "starting"
    LOADING = "loading"
    STREAMING = "streaming"
    RETRYING = "retrying"
    FAILED = "failed"


@dataclass
class TableStatus:
    state: Phase
    reason: str = ""
    destination: str = ""
    counts: Counts = field(default_factory=Counts)
    loaded_rows: int | None = None
    """Read so far by a load that is under way."""
    estimated_rows: int | None = None
    lag_seconds: float | None = None
    """The age of the oldest change that it lacks, less any wait for a `window`. None if that is not known."""
    doubts: list[str] = field(default_factory=list)
    """Why some of its rows are being mended. The oldest doubt counts as its lag."""
    gaps: list[LogGap] = field(default_factory=list)
    verified_at: datetime | None = None
    """When the last verification began that proved all of it equal."""
    difference: str = ""
    """What a verification has found to differ, until another finds it equal."""
    unmended: int = 0
    """Its quarantined rows that are not mended yet."""
    run_counts: Counts = field(default_factory=Counts)
    """The part of `counts` that is from this run, or from the last one."""
    withheld: dict[str, str] = field(default_factory=dict)
    """The source's columns that are not sent as they are, each with `drop`, `nullify`, `hash` or `derive`."""


@dataclass
class TargetStatus:
    position: str | None = None
    source_committed_at: datetime | None = None
    lag_seconds: float | None = None
    """The worst of its tables'."""
    cycle_id: int = 0
    error: str = ""
    step_error: str = ""
    """The latest failure of an `after_cycle` step that has been neither put right nor dismissed."""
    tables: dict[str, TableStatus] = field(default_factory=dict)
    unpurged: dict[str, list[str]] = field(default_factory=dict)
    """By the target's table, the columns that are now excluded or masked and whose old values it may still hold."""
    failed_cycles: list[int] = field(default_factory=list)
    """The latest cycles with a failed step that only a replay will run again, newest first."""

    @staticmethod
    def of(checkpoint: Checkpoint, counts: dict[str, Counts]) -> "TargetStatus":
        tables = {
            name: TableStatus(
                state.phase,
                redact(state.reason),
                str(state.destination.name) if state.destination else "",
                counts.get(name) or Counts(),
                doubts=list(dict.fromkeys(redact(doubt.reason) for doubt in state.doubts)),
                gaps=[replace(gap, reason=redact(gap.reason)) for gap in state.gaps],
                verified_at=state.verified.equal_at,
                difference=state.verified.difference,
                unmended=state.quarantine.count if state.quarantine else 0,
            )
            for name, state in sorted(checkpoint.tables.items())
            if state.phase is not Phase.REMOVED
        }
        unpurged = {
            str(state.destination.name): [residue.column for residue in state.residues]
            for state in checkpoint.tables.values()
            if state.destination and state.residues
        }
        position = checkpoint.position.mark if checkpoint.position else None
        return TargetStatus(
            position, checkpoint.source_committed_at, None, checkpoint.cycle_id, tables=tables, unpurged=unpurged
        )

    def with_lags(self, lags: Mapping[str, float]) -> "TargetStatus":
        """The lag of a table that is left out is not known."""
        tables = {name: replace(table, lag_seconds=lags.get(name)) for name, table in self.tables.items()}
        return replace(self, tables=tables, lag_seconds=worst_lag(table.lag_seconds for table in tables.values()))

    @property
    def counts(self) -> dict[str, Counts]:
        return {name: table.counts for name, table in self.tables.items()}


@dataclass
class Status:
    name: str
    state: State = State.STOPPED
    tags: list[str] = field(default_factory=list)
    error: str = ""
    """Why it failed, what it is retrying or waiting for, or why the last edit to its file was refused."""
    pid: int | None = None
    position: str | None = None
    """How far the source's log has been captured."""
    spool_bytes: int = 0
    targets: dict[str, TargetStatus] = field(default_factory=dict)
    tuning: list[Choice] = field(default_factory=list)
    updated_at: datetime = field(default_factory=lambda: datetime.now(UTC))
    format_version: int = 1

    @property
    def lag_seconds(self) -> float | None:
        return worst_lag(target.lag_seconds for target in self.targets.values())

    @property
    def suspended(self) -> list[tuple[str, str, TableStatus]]:
        """Each with its target's name and its own."""
        tables = ((target, *entry) for target, status in self.targets.items() for entry in status.tables.items())
        return [(target, name, table) for target, name, table in tables if table.state is Phase.SUSPENDED]

    @property
    def unmended(self) -> list[tuple[str, str, TableStatus]]:
        """The tables that lack quarantined rows, each with its target's name and its own."""
        tables = ((target, *entry) for target, status in self.targets.items() for entry in status.tables.items())
        return [(target, name, table) for target, name, table in tables if table.unmended]


def at_rest(saved: Status) -> Status:
    """Without what holds only while the task runs."""
    targets = {name: replace(target.with_lags({}), error="") for name, target in saved.targets.items()}
    has_failed = saved.state is State.FAILED
    state = State.FAILED if has_failed else State.STOPPED
    error = saved.error if has_failed else ""
    return replace(saved, state=state, error=error, pid=None, spool_bytes=0, targets=targets, tuning=[])
