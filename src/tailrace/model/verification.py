"""What a target stores about verifications. The fields are part of the stored format, and none holds a row's cells."""

from dataclasses import dataclass, replace
from datetime import UTC, datetime

from tailrace.model.digests import Digest


@dataclass(frozen=True)
class Progress:
    """A verification has found the rows below some key equal, and can go on from there."""

    subject: str
    """A digest of the table's load, shape and key, and of the condition. Once any changes, it has to start again."""
    started_at: datetime
    from_position: str
    below: str | None
    """A value of the key's first column. None if it has only begun a repair in its first range."""
    digest: Digest
    saved_at: datetime
    missing: int = 0
    """This and the next two count the rows that it has repaired."""
    extra: int = 0
    changed: int = 0


@dataclass(frozen=True)
class Verified:
    """Part of a table's state."""

    equal_at: datetime | None = None
    """When the last verification began that found all of the table equal, or left it so."""
    checked_at: datetime | None = None
    """When the last verification of all of the table began, whatever it found."""
    difference: str = ""
    """What has been found to differ, until a verification finds the table equal."""
    asked: Progress | None = None
    """Of a `verify` command that has not finished."""
    sweep: Progress | None = None
    differed_at: datetime | None = None
    """When `difference` was last noted. A verification that began earlier may have passed those rows by then."""

    def differing(self, difference: str, scheduled: bool) -> "Verified":
        """Once a sweep has found a difference, a command must not go on from beyond it."""
        asked = None if scheduled else self.asked
        return replace(self, difference=difference, differed_at=datetime.now(UTC), asked=asked)


@dataclass(frozen=True)
class VerificationRecord:
    """A row of `tailrace_verifications`, whose columns have these names."""

    source_table: str
    table_name: str
    verdict: str
    reason: str
    started_at: datetime
    finished_at: datetime
    started_by: str
    """`command` or `schedule`."""
    row_condition: str
    version: str
    definition: str
    source: str
    from_position: str | None
    to_position: str | None
    source_rows: int | None
    target_rows: int | None
    source_digest: str | None
    target_digest: str | None
    missing: int
    extra: int
    changed: int
    overlapping: int
