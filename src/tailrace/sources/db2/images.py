"""Turns the records of a change-data table, which hold an update's two rows side by side, into one for each row."""

from collections.abc import Iterator, Sequence

from tailrace.drivers.dbapi import MOST_KEYS_MOVED, Record
from tailrace.sources.shared.change_tables.contract import Image

_IMAGES = {"I": Image.INSERTED, "U": Image.AFTER, "D": Image.DELETED}


class Images:
    """Db2 checks keys when a statement ends, so `SET id = id + 1` logs rows that briefly share one.

    No log can say which of two such rows moves next. So a key that is taken by a move, and then left by another
    in the same transaction, is in doubt, and so is the one that the second row took.
    """

    def __init__(self, width: int, key: Sequence[int]) -> None:
        self._width = width
        self._key = key
        self._lsn = b""
        self._taken: set[Record | None] = set()
        self._deleted: Record | None = None
        """The row that the record before deleted."""

    def _key_of(self, values: Record) -> Record | None:
        return tuple(values[at] for at in self._key) or None

    def of(self, record: Record) -> Iterator[Record]:
        values = record[: self._width]
        operation, lsn = record[-2:]
        if lsn != self._lsn:
            self._lsn = lsn
            self._taken = set()
            self._deleted = None
        key = self._key_of(values)
        old = self._deleted
        self._deleted = None
        if operation == "U":
            old = record[self._width : -2]
            if old:
                yield (*old, None, None, Image.BEFORE, lsn)
        elif operation == "D":
            self._deleted = values
            old = None
        yield (*values, None, key, _IMAGES.get(operation, -1), lsn)
        left = self._key_of(old) if old else None
        if old and left and left != key:
            if len(self._taken) >= MOST_KEYS_MOVED:
                yield (*values, None, None, Image.UNKNOWABLE, lsn)
                self._taken.clear()
            elif left in self._taken:
                yield (*old, None, None, Image.SHARED_KEY, lsn)
                yield (*values, None, None, Image.SHARED_KEY, lsn)
            self._taken.add(key)
