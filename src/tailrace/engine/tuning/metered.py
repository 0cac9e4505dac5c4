"""Wraps a snapshot, so that its reader can count, slow or stop what is read of the source."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeVar

from tailrace.model.batch import Packed, Rows
from tailrace.model.digests import Buckets, Digest, Hasher
from tailrace.model.errors import Side, arising_at
from tailrace.model.schema import Table
from tailrace.model.scope import Scope
from tailrace.model.source import PackedPart, Part, Snapshot

Piece = TypeVar("Piece", Rows, Packed)


class MeteredSnapshot(Snapshot):
    """Shows each piece that is read to `note`, which may wait or raise."""

    def __init__(self, snapshot: Snapshot, note: Callable[[Rows | Packed], None]) -> None:
        self.position = snapshot.position
        self.time = snapshot.time
        self.narrows = snapshot.narrows
        self._snapshot = snapshot
        self._note = note

    def _metered(self, part: Callable[[], Iterator[Piece]]) -> Iterator[Piece]:
        with arising_at(Side.SOURCE):
            for piece in part():
                self._note(piece)
                yield piece

    def parts(self, table: Table, columns: Sequence[str]) -> Sequence[Part]:
        with arising_at(Side.SOURCE):
            return [partial(self._metered, part) for part in self._snapshot.parts(table, columns)]

    def parts_in(self, table: Table, columns: Sequence[str], scope: Scope) -> Sequence[Part] | None:
        with arising_at(Side.SOURCE):
            parts = self._snapshot.parts_in(table, columns, scope)
        return parts and [partial(self._metered, part) for part in parts]

    def cut(self, table: Table, scope: Scope, column: str, rows: int) -> str | None:
        with arising_at(Side.SOURCE):
            return self._snapshot.cut(table, scope, column, rows)

    def hasher(self, table: Table, columns: Sequence[str], hashed: Sequence[str], scope: Scope) -> Hasher | None:
        with arising_at(Side.SOURCE):
            hasher = self._snapshot.hasher(table, columns, hashed, scope)
        return hasher and _MeteredHasher(hasher, self._metered)

    def packed_parts(self, table: Table, columns: Sequence[str], packing: str) -> Sequence[PackedPart] | None:
        with arising_at(Side.SOURCE):
            parts = self._snapshot.packed_parts(table, columns, packing)
        return parts and [partial(self._metered, part) for part in parts]

    def close(self) -> None:
        self._snapshot.close()


class _MeteredHasher(Hasher):
    def __init__(self, hasher: Hasher, metered: Callable[[Part], Iterator[Rows]]) -> None:
        self.integers = hasher.integers
        self._hasher = hasher
        self._metered = metered

    def own_hash(self) -> str | None:
        with arising_at(Side.SOURCE):
            return self._hasher.own_hash()

    def digests(self, within: Buckets, count: int) -> dict[int, Digest | None]:
        with arising_at(Side.SOURCE):
            return self._hasher.digests(within, count)

    def rows(self, within: Buckets) -> Iterator[Rows]:
        return self._metered(partial(self._hasher.rows, within))
