"""What the task file asks of one target, resolved once for each plan."""

from dataclasses import dataclass

from tailrace.model.destination import Mode
from tailrace.model.settings import TargetSettings, TaskSettings
from tailrace.model.target import Target


@dataclass(frozen=True)
class Policy:
    settings: TargetSettings
    window: float
    """Seconds."""
    on_bad_row: str | None
    on_schema_change: str
    applications_write: bool
    """Applications write the target's tables too, so the task may neither reload them unasked nor overwrite a row."""

    @staticmethod
    def of(settings: TaskSettings, name: str, target: Target) -> "Policy":
        own = settings.targets[name]
        return Policy(
            settings=own,
            window=target.default_window if own.window is None else own.window,
            on_bad_row=settings.on_bad_row,
            on_schema_change=settings.on_schema_change,
            applications_write=bool(own.on_conflict),
        )

    @property
    def quarantines(self) -> bool:
        return self.on_bad_row == "quarantine"

    @property
    def mends(self) -> bool:
        """Rows that applications write too are not ours to correct."""
        return not self.applications_write

    @property
    def keeps_partitions(self) -> bool:
        return self.settings.on_partition_drop == "keep"

    def stops_at_bad_row(self, mode: Mode) -> bool:
        """By default a table that keeps history stops the task, since suspending it would lose changes."""
        return self.on_bad_row == "stop" or (self.on_bad_row is None and mode.keeps_history)
