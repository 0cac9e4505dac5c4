"""What every format's reader is given, and gives."""

import codecs
import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TextIO

from tailrace.model.batch import Rows
from tailrace.model.errors import TableError
from tailrace.model.schema import Column
from tailrace.sources.files.options import Reading

MAX_COLUMNS = 10_000
MAX_ROW_BYTES = 16 << 20


@dataclass(frozen=True)
class Content:
    reading: Reading
    stream: Callable[[], Any]
    """Opens the file as an Arrow stream, decompressed."""
    seekable: Callable[[], Any]
    folder: Path
    """Relative paths start here."""
    scratch: Path

    @contextmanager
    def text(self) -> Iterator[TextIO]:
        """A byte order mark beats `encoding`. Line ends stay as they are."""
        with io.BufferedReader(self.stream()) as raw:
            start, encoding = raw.peek(4), self.reading.encoding
            if start.startswith(codecs.BOM_UTF8):
                encoding = "utf-8-sig"
            elif start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                encoding = "utf-16"
            elif start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
                raise TableError("It is a spreadsheet or an archive, not text.", "Save it as CSV.")
            try:
                yield io.TextIOWrapper(raw, encoding, newline="")
            except UnicodeError as error:
                fix = "Save it as UTF-8, or set `encoding`, such as windows-1252."
                raise TableError(
                    f"It is cut short, or not {encoding} text: {getattr(error, 'reason', error)}.", fix
                ) from None


@dataclass(frozen=True)
class Outline:
    """One of a file's tables."""

    columns: tuple[Column, ...]
    key: tuple[str, ...] = ()


class Reader(Protocol):
    """A format's module."""

    def outlines(self, content: Content) -> dict[str, Outline]:
        """By part of the file; the only part is called ''."""

    def read(self, content: Content, part: str, columns: tuple[Column, ...]) -> Iterator[Rows]: ...
