"""The kinds of error, and what the engine does about each.

| Kind         | The engine                                              |
| ------------ | ------------------------------------------------------- |
| `Transient`  | retries with back-off, visibly                          |
| `Locked`     | holds back only the table that it was altering          |
| `BadRow`     | follows `on_bad_row`: suspend, stop or quarantine       |
| `TableError` | suspends that table                                     |
| `Stale`      | reads again, or mends that table                        |
| any other    | stops before the position moves                         |
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum, auto

from tailrace.model.secrets import masks_for, redact


class Side(Enum):
    """The end of a task at which an error arose."""

    SOURCE = auto()
    TARGET = auto()


class TailraceError(Exception):
    """The message says what happened and where, and `fix` says how to mend it."""

    exit_status = 1
    _side: Side | None = None
    """`arising_at` sets this, in work that uses both ends."""

    def __init__(self, message: str, fix: str = "") -> None:
        super().__init__(message, fix)
        self.message = message
        self.fix = fix
        self._masks = masks_for(f"{message}\n{fix}")
        """An error may be shown after its task has ended, and its secrets have been forgotten."""

    def __str__(self) -> str:
        return redact(f"{self.message}\n{self.fix}" if self.fix else self.message, self._masks)


@contextmanager
def arising_at(side: Side) -> Iterator[None]:
    """Notes the side on any error that is raised inside and has none yet."""
    try:
        yield
    except TailraceError as error:
        error._side = error._side or side
        raise


def side_of(error: TailraceError) -> Side | None:
    return error._side


class UsageError(TailraceError):
    """Wrong usage, or an invalid task file."""

    exit_status = 2


def how_to_install(extra: str) -> str:
    """The fix for a missing module. Tailrace is not on PyPI, where its name could fetch someone else's package."""
    return f"Install the extra tailrace[{extra}]. In your clone of Tailrace, run: pip install '.[{extra}]'"


class Transient(TailraceError):
    """The error may pass by itself, as with a network fault, a failover, a deadlock or a locked file."""


class Unreachable(Transient):
    """No answer came. An error that the system's timeout or failed look-up caused counts as one too."""


class Locked(Transient):
    """A statement gave up waiting for another session's lock. The connection is still good."""


class TableError(TailraceError):
    """One table cannot go on. The engine knows which from the call that raised."""


class BadRow(TableError):
    """The target cannot hold some row."""


class Stale(TailraceError):
    """What is being read or applied no longer describes the table."""


class Gap(TailraceError):
    """The source's log no longer holds changes that a target needs."""

    def __init__(self, message: str, fix: str = "") -> None:
        super().__init__(message, fix or "Run `tailrace reload TASK --all` to copy every table again and start afresh.")


class Fenced(TailraceError):
    """Another copy of the task has opened the target since we did."""

    def __init__(self, message: str = "Another copy of this task has taken over the target.", fix: str = "") -> None:
        super().__init__(message, fix or "Run one copy at a time; start a spare with `tailrace run TASK --standby`.")


class Stopped(Exception):
    """Unwinds a thread whose work has been called off."""


@dataclass(frozen=True)
class Problem:
    """A finding of `check`. Without `table` it concerns the whole source or target."""

    message: str
    fix: str = ""
    statements: tuple[str, ...] = ()
    table: str | None = None
    warning: bool = False
    """The task can run all the same."""
    automatic: bool = False
    """`prepare: auto` runs the statements."""
    waiting: bool = field(default=False, repr=False)
    """Only a lock is in the way, so `prepare` will be called again."""
    target: str | None = None
    """The statements are for this target's server, and not the source's. The engine sets it."""

    def __str__(self) -> str:
        lines = [self.message, self.fix, *(f"  {statement}" for statement in self.statements)]
        return redact("\n".join(line for line in lines if line))
