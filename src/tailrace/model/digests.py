"""Digests, by which two servers compare rows without sending them.

A row's text is its cells in canonical text, joined by `|`. NULL is `~N`, and `~` goes before any `~` or `|` in a value,
so only equal rows have equal texts. A row's hash is the first 64 bits of the SHA-256 of that text in UTF-8.
Two servers of one engine may agree on a quicker hash of their own instead.
"""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from tailrace.model.batch import Rows

SEPARATOR = "|"
ESCAPE = "~"
NULL = "~N"
HASH_RANGE = 1 << 64


@dataclass(frozen=True)
class Digest:
    """Of some rows, in any order. It is stored with the progress of a verification."""

    rows: int = 0
    total: int = 0
    """The sum of their hashes, modulo 2**64."""

    def __add__(self, other: "Digest") -> "Digest":
        return Digest(self.rows + other.rows, (self.total + other.total) % HASH_RANGE)

    def __sub__(self, other: "Digest") -> "Digest":
        return Digest(self.rows - other.rows, (self.total - other.total) % HASH_RANGE)

    def __str__(self) -> str:
        return hashlib.sha256(f"{self.rows} {self.total}".encode()).hexdigest()


@dataclass(frozen=True)
class Buckets:
    """A row lies in the bucket abs(value) modulo `count`.

    The value is that of an integer `column`, with 0 for NULL. Without a column it is the low 60 bits of the row's hash.
    """

    column: str | None
    count: int
    chosen: tuple[int, ...] | None = None
    """None means all of them."""
    by_own_hash: bool = False
    """Rows are hashed as `Hasher.own_hash` says, and not by SHA-256."""


class Hasher(ABC):
    """The rows of one scope on one side, which their server can hash."""

    integers: Collection[str] = ()
    """The columns that `Buckets` may name."""

    @abstractmethod
    def own_hash(self) -> str | None:
        """Names the engine's quicker hash of these rows, if it has one. Two servers that give one name hash alike."""

    @abstractmethod
    def digests(self, within: Buckets, count: int) -> dict[int, Digest | None]:
        """Divides the rows of some buckets among `count` smaller ones, and returns those that have rows.

        None stands for a bucket with a row that the server could not hash exactly.
        """

    @abstractmethod
    def rows(self, within: Buckets) -> Iterator[Rows]: ...
