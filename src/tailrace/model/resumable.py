"""The contract of a loader whose rows outlive the process, so that a load can go on where it stopped."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import AbstractContextManager

from tailrace.model.batch import Packed, Rows
from tailrace.model.target import Loader, Written


class LoadPart(ABC):
    """One commit to a loader, used by one thread. Without `commit`, nothing of it counts."""

    @abstractmethod
    def remove(self, keys: Rows) -> None:
        """Removes the rows that have these keys, if any. It comes before the part's writes."""

    @abstractmethod
    def write(self, rows: Rows, isolate: bool, may_repeat: bool) -> Written:
        """After a `BadRow` the engine gives the part up, and tries another with `isolate`.

        With `may_repeat`, an earlier part may have some of these keys. The loader may keep both rows, or either.
        """

    def write_packed(self, rows: Packed) -> None:
        """These rows may always repeat a key."""
        raise NotImplementedError

    @abstractmethod
    def commit(self, note: str, attachment: bytes = b"") -> int:
        """Stores the engine's note with the rows, once the loader `is_kept`, and returns the note's number.

        Notes are numbered without gaps. Of two loaders with one token, only one may store a note of some number, and a
        loader that has failed to store one must store no more.
        """


class ResumableLoader(Loader):
    """It takes rows in parts, from several threads. Parts may also follow `finish`, but then repeat no key."""

    token: str
    """`Target.resumable_loader` finds the loader again by this."""
    is_kept = False
    """The loader stores notes. `Target.open` spares it for as long as some table's state has its token."""
    row_count = 0
    """The committed parts have left this many rows."""
    part_seconds: float = 0
    """A loader whose commits are slow asks for spans that take this long."""
    part_scale: float = 1
    """Its first span and its largest are this many times the usual size."""
    least_part_scale: float = 0
    """However long they take, its spans shrink no further than this. See `Snapshot.span_end`."""

    @property
    def refuses_repeats(self) -> bool:
        """Two parts that are open at once must not have the same key."""
        return False

    def write(self, rows: Rows, isolate: bool) -> Written:
        with self.part() as part:
            written = part.write(rows, isolate, may_repeat=False)
            part.commit("")
        return written

    @abstractmethod
    def keep(self) -> None:
        """Begins to store notes, with those of the parts so far. No part is open. A small table never needs them."""

    @abstractmethod
    def notes(self) -> list[str]:
        """Returns those that earlier loaders with this token have stored, in order."""

    @abstractmethod
    def attachment(self, number: int) -> bytes: ...

    @abstractmethod
    def part(self) -> AbstractContextManager[LoadPart]: ...

    def remove_repeated(self, keys: Iterable[Rows]) -> None:
        """Comes before `finish`, with every key that several rows may have. All their rows can go.

        It stores empty notes, if any.
        """
        for some in keys:
            with self.part() as part:
                part.remove(some)
                part.commit("")


def owner_of(name: str) -> str:
    """A load's token and the names of its files all start with this."""
    return name.partition("-")[0]


class LoadFolder(ABC):
    """A place for the files in which the engine stages a load. Several threads use it at once.

    Each name starts as its load's token does, up to the first hyphen. `Target.open` removes the files of any load whose
    token no table's state has, and `Target.discard_load` those of one.
    """

    @abstractmethod
    def names(self) -> list[str]: ...

    @abstractmethod
    def read(self, name: str) -> bytes | None: ...

    @abstractmethod
    def create(self, name: str, content: bytes) -> bool:
        """Writes a file, whole and for good, unless there is one of that name. Returns whether it did."""

    @abstractmethod
    def remove(self, name: str) -> None: ...
