"""What a position means in a binlog."""

import json
from dataclasses import astuple, dataclass

from tailrace.model.errors import Gap
from tailrace.model.position import Position
from tailrace.sources.mysql.gtids import read_gtids

_FORMAT_VERSION = 1


def mark(number: int) -> str:
    return f"{number:020d}"


def file_number(file: str) -> int:
    return int(file.rpartition(".")[2])


def number_in_file(file: str, offset: int) -> int:
    return file_number(file) * 10**10 + offset


@dataclass(frozen=True)
class Place:
    """A point between two transactions. With GTIDs, the file only serves to notice that the log was reset."""

    engine: str
    server: str
    file: str
    offset: int
    created: int
    """When the file was, in seconds. A file of the same name from another time is of another log."""
    gtids: str | None
    """All that came before. None where the server has no GTIDs."""

    def __str__(self) -> str:
        return self.gtids or f"{self.file}:{self.offset}"

    @property
    def number(self) -> int:
        if self.gtids is None:
            return number_in_file(self.file, self.offset)
        return read_gtids(self.engine, self.gtids).count

    def position(self, through: int | None = None) -> Position:
        """To read again from here. `through` is the number of a later mark that has been delivered."""
        resume = json.dumps([_FORMAT_VERSION, *astuple(self)], separators=(",", ":"))
        return Position(mark(self.number if through is None else through), resume)

    @staticmethod
    def of(position: Position) -> "Place":
        try:
            version, *fields = json.loads(position.resume)
            if version == _FORMAT_VERSION:
                return Place(*fields)
        except (ValueError, TypeError):
            pass
        raise Gap(f"Position {position} is not one that this version of Tailrace can find in a binlog.")
