"""A position: the latest mark of any journal, and a point in each."""

from dataclasses import dataclass

from tailrace.model.checkpoint import from_json, require_readable, to_json
from tailrace.model.errors import Gap
from tailrace.model.position import Position
from tailrace.sources.ibmi.catalog import Name
from tailrace.sources.ibmi.journal import Point

NOWHERE = "0"
"""The mark of a task that has no journal yet."""


@dataclass(frozen=True)
class _Resume:
    mark: str
    points: list[tuple[Name, Point]]
    format_version: int = 1


def position_of(mark: str, points: dict[Name, Point]) -> Position:
    return Position(mark, to_json(_Resume(mark, list(points.items()))))


def points_of(position: Position) -> tuple[str, dict[Name, Point]]:
    """With the mark that they were stored with, which may be earlier than the position's."""
    try:
        resume = from_json(_Resume, position.resume)
    except ValueError:
        raise Gap(f"{position} is not a position in a journal.") from None
    require_readable(resume.format_version)
    return resume.mark, dict(resume.points)


def just_after(mark: str) -> str:
    """Sorts before every later entry's mark."""
    stem, _, count = mark.partition("+")
    return f"{stem}+{int(count or 0) + 1:012}"
