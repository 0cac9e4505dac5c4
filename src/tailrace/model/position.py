"""A point between two source transactions."""

from dataclasses import dataclass, field

LAST_MARK = "\x7f"
"""Sorts after every real mark."""


@dataclass(frozen=True, order=True)
class Position:
    mark: str
    """Delivered through here. Marks are ASCII without spaces, and sort as text in commit order."""
    resume: str = field(default="", compare=False)
    """Where to read the log again from, if the mark cannot say. Only the source understands it."""

    def __str__(self) -> str:
        return self.mark
