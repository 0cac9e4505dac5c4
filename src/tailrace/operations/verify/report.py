"""The record that `tailrace verify` gives."""

from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum


class Verdict(StrEnum):
    EQUAL = "equal"
    DIFFERENT = "different"
    REPAIRED = "repaired"
    """It differed, was mended, and has been verified again."""
    SUSPENDED = "suspended"
    LOADING = "loading"
    NOT_COMPARABLE = "not_comparable"


@dataclass
class RowDifference:
    kind: str
    """missing, extra, changed or overlapping."""
    key: dict[str, str | None]
    columns: list[str]


@dataclass
class TableVerification:
    table: str
    target: str
    verdict: Verdict
    reason: str = ""
    destination: str = ""
    position: str | None = None
    columns: list[str] = field(default_factory=list)
    source_rows: int | None = None
    target_rows: int | None = None
    source_digest: str | None = None
    target_digest: str | None = None
    missing: int = 0
    extra: int = 0
    changed: int = 0
    differences: list[RowDifference] = field(default_factory=list)
    """The first hundred."""
    overlapping: int = 0
    """Versions in a history that end after the next of their key begins."""
    from_position: str | None = None
    """Each row was compared as it was at some point from here through `position`."""
    started_at: datetime | None = None
    """It is earlier than the verification's own if that went on where another had been interrupted."""
    finished_at: datetime | None = None

    @property
    def counts(self) -> str:
        counts = f"{self.missing:,} missing, {self.extra:,} extra, {self.changed:,} changed"
        return f"{counts}, {self.overlapping:,} overlapping" if self.overlapping else counts


@dataclass
class Verification:
    task: str
    source: str
    started_at: datetime
    finished_at: datetime
    equal: bool
    tables: list[TableVerification]
    where: str = ""
    version: str = ""
    """Tailrace's."""
    definition: str = ""
    """The SHA-256 of the task file."""
    format_version: int = 1

    @property
    def exit_status(self) -> int:
        verdicts = {table.verdict for table in self.tables}
        if Verdict.DIFFERENT in verdicts:
            return 3
        if Verdict.LOADING in verdicts:
            return 1
        return 4 if Verdict.SUSPENDED in verdicts else 0
