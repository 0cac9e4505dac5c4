"""Files as a source: each new copy of a file is compared with the last."""

import hashlib
import logging
import re
import threading
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pkgutil import resolve_name

import pyarrow as pa

from tailrace.drivers.storage import Storage
from tailrace.drivers.stores import FolderStore
from tailrace.formats.mainframe.copybook.tree import MAX_BYTES
from tailrace.model.batch import Rows
from tailrace.model.connector import Endpoint
from tailrace.model.errors import Problem, Stale, TableError, UsageError
from tailrace.model.names import match_column
from tailrace.model.row_values import without_values
from tailrace.model.schema import TEXT, Column, Table, TableName
from tailrace.model.source import Need
from tailrace.model.store import Store
from tailrace.sources.files.content import Content, Outline, Reader
from tailrace.sources.files.listing import Found, list_files, stamp_of
from tailrace.sources.files.options import FilesOptions
from tailrace.sources.shared.columns import signature_of
from tailrace.sources.shared.copy_diff.source import CopySource, Unfinished

log = logging.getLogger(__name__)

SCHEMA = "main"
_READERS = {
    "csv": "delimited",
    "json": "documents",
    "xml": "documents",
    "avro": "typed_files",
    "parquet": "typed_files",
}
_UNKNOWN = Outline((Column("unknown", TEXT),))
"""Stands in for a file that has never been readable, so that the task can say why."""
_DAMAGED = re.compile(r"compress|zlib|zstd|bz2|lz4|snappy|thrift|checksum|CRC|parquet|corrupt|page", re.IGNORECASE)


@dataclass(frozen=True)
class _File:
    found: Found
    version: str
    outlines: dict[str, Outline]
    error: TableError | None = None
    """With it, the outlines are those of an earlier version."""


class FileSource(CopySource):
    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        self._options: FilesOptions = endpoint.options
        self._folder = endpoint.folder
        self._storage = Storage(endpoint.url, self._options, endpoint.folder)
        self._files: dict[str, _File] = {}
        self._parts: dict[str, tuple[_File, str]] = {}
        """By table id, as of the last `catalog`."""
        self._recalled: dict[str, Table] = {}
        self._first_seen: dict[object, float] = {}
        self._lock = threading.Lock()

    def store(self) -> Store:
        return FolderStore(self._storage, self._path)

    def _path(self, table: TableName) -> str:
        file, _ = self._parts.get(table.name, (None, ""))
        return file.found.path if file else self._storage.path(table.name)

    def identity(self) -> str:
        host = self._storage.host if self._storage.scheme == "hdfs" else ""
        return f"{self._storage.scheme}://{host}{self._storage.root}"

    def catalog(self) -> list[Table]:
        with self._lock:
            listed = list_files(self._storage, self._options)
            stamps = {(found.path, found.stamp) for found in listed.values()}
            self._first_seen = {stamp: self._first_seen.get(stamp, time.monotonic()) for stamp in stamps}
            self._files = {name: self._examine(name, found) for name, found in listed.items()}
            parts: dict[str, tuple[_File, str]] = {}
            for name, file in self._files.items():
                for part in file.outlines:
                    table = f"{name}_{part.lower()}" if len(file.outlines) > 1 else name
                    if table in parts:
                        raise UsageError(f"Two files would both be the table {table}.", "Name them under `files`.")
                    parts[table] = file, part
            self._parts = parts
        return [_table(name, file.outlines[part]) for name, (file, part) in parts.items()]

    def _examine(self, name: str, found: Found) -> _File:
        last = self._files.get(name)
        copybook = b""
        if found.reading.copybook and (path := self._folder / found.reading.copybook).is_file():
            with self._storage.errors(), path.open("rb") as file:
                copybook = file.read(MAX_BYTES)
        # Only what was set counts, so that an option added by a later release changes no version.
        facts = (found.path, found.stamp, found.rival, found.reading.model_dump(exclude_defaults=True), copybook)
        version = hashlib.sha256(repr(facts).encode()).hexdigest()
        if last and last.version == version:
            return last
        if last and not found.reading.copybook and not self._settled(found):
            return _File(found, "", last.outlines, last.error)
        try:
            with self._blaming(found):
                outlines = self._outlines(found)
                if not all(outline.columns for outline in outlines.values()):
                    outlines = self._outlines_without_rows(name, found)
                return _File(found, version, outlines)
        except TableError as error:
            if not last:
                # A task that names its columns would otherwise complain only of those.
                log.warning("%s", error)
            return _File(found, version, last.outlines if last and last.outlines else {"": _UNKNOWN}, error)

    def _outlines_without_rows(self, name: str, found: Found) -> dict[str, Outline]:
        """A file with no rows keeps the columns that it had. If it never had any, it is no table yet."""
        last = self._files.get(name)
        if last and last.outlines and _UNKNOWN not in last.outlines.values():
            return last.outlines
        if known := self._recalled.get(name):
            key = tuple(match_column(column, known.layout, "`key`") for column in found.reading.key)
            return {"": Outline(known.columns, key)}
        log.warning("%s has no rows, so its table is made once it has. If it has some, check `record`.", found.path)
        return {}

    def recall(self, tables: Collection[Table]) -> None:
        with self._lock:
            self._recalled = {table.id: table for table in tables}
            self._files = {name: file for name, file in self._files.items() if file.outlines}

    def awaited_tables(self) -> list[TableName]:
        return [TableName(SCHEMA, name) for name, file in self._files.items() if not file.outlines]

    def _outlines(self, found: Found) -> dict[str, Outline]:
        if found.reading.copybook:
            return _reader(found).outlines(self._content(found))
        _require_readable(found)
        outline = _reader(found).outlines(self._content(found))[""]
        names = [column.name for column in outline.columns]
        try:
            key = tuple(match_column(name, names, "`key`") for name in found.reading.key if names)
        except TableError as error:
            fix = f"Its columns are: {', '.join(names):.300}."
            if found.reading.format == "csv":
                fix += " If there is a title above the header, set `skip_rows`."
            raise TableError(error.message, fix) from None
        return {"": replace(outline, key=key)}

    def _settled(self, found: Found) -> bool:
        """By the file's time, or else by our own clock, in case the two disagree."""
        first_seen = self._first_seen.get((found.path, found.stamp), time.monotonic())
        age = time.time() - found.stamp[1] / 1e9 if found.stamp else 0
        if max(age, time.monotonic() - first_seen) < self._options.settle:
            return False
        return not self._is_being_written(found)

    def _is_being_written(self, found: Found) -> bool:
        # A file that may not be opened is reported when it is read.
        with self._storage.errors(), suppress(PermissionError):
            return self._storage.is_being_written(found.path)
        return False

    def _content(self, found: Found) -> Content:
        files = self._storage.files
        stream = partial(files.open_input_stream, found.path)
        seekable = partial(files.open_input_file, found.path)
        return Content(found.path, found.reading, stream, seekable, self._folder)

    @contextmanager
    def _blaming(self, found: Found) -> Iterator[None]:
        try:
            yield
        except TableError as error:
            raise TableError(f"{found.path}: {error.message}", error.fix) from None
        except UnicodeError:
            raise TableError(f"{found.path}: It has text that is not valid Unicode.") from None
        except (OSError, pa.ArrowException) as error:
            if isinstance(error, PermissionError | FileNotFoundError):
                raise TableError(f"{found.path}: It cannot be opened: {error}") from None
            if isinstance(error, OSError) and not _DAMAGED.search(str(error).replace(found.path, "")):
                raise self._storage.explain(error) from error
            raise TableError(f"{found.path}: It is cut short or damaged: {without_values(str(error)):.300}") from None

    def _file(self, table: Table) -> tuple[_File, str]:
        file, part = self._parts.get(table.id, (None, ""))
        if not file or _table(table.id, file.outlines[part]).columns != table.columns:
            raise Stale(f"The file of {table.name} has changed.")
        return file, part

    def check(self, needs: Sequence[Need]) -> list[Problem]:
        """A file that could be read before is left to `prepare`, which keeps its last copy."""
        problems = []
        for need in needs:
            file, part = self._parts.get(need.table.id, (None, ""))
            if file and file.error and file.outlines[part] is _UNKNOWN:
                problems.append(Problem(file.error.message, file.error.fix, table=str(need.table.name)))
            elif file and not file.found.stamp and file.found.reading.copybook:
                problems.append(Problem(f"There is no file {file.found.path}.", table=str(need.table.name)))
            elif not (need.table.key or need.key):
                message = f"{need.table.name} has no key, so a changed row arrives as a delete and an insert."
                problems.append(Problem(message, "Give it a `key`.", table=str(need.table.name), warning=True))
        return problems

    def version(self, table: Table) -> str:
        file, _ = self._file(table)
        if not file.version or not self._settled(file.found):
            raise Unfinished(f"{file.found.path} is still being written.", "It is read once it stays unchanged.")
        if file.error:
            raise file.error
        return file.version

    def read_copy(self, table: Table, columns: Sequence[str]) -> Iterator[Rows]:
        file, part = self._file(table)
        wanted = tuple(column for column in table.columns if column.name in columns)
        try:
            with self._blaming(file.found):
                _require_readable(file.found)
                yield from _reader(file.found).read(self._content(file.found), part, wanted)
        except TableError:
            self._require_unchanged(file.found)
            raise
        self._require_unchanged(file.found)

    def _require_unchanged(self, found: Found) -> None:
        with self._storage.errors():
            stamp = stamp_of(self._storage.files.get_file_info(found.path))
        # An object store's listing has fractions of a second, and its answer about one object has none.
        unit = 1 if self._storage.scheme == "file" else 10**9
        if _rounded(stamp, unit) != _rounded(found.stamp, unit) or self._is_being_written(found):
            raise Unfinished(f"{found.path} changed while it was being read.")


def _rounded(stamp: tuple[int, int] | None, unit: int) -> tuple[int, int] | None:
    if stamp is None:
        return None
    size, written_at = stamp
    return size, written_at // unit


def _require_readable(found: Found) -> None:
    if not found.stamp:
        raise TableError("There is no such file.", "Check the source's URL and `files`.")
    if found.rival:
        raise TableError(f"It and {found.rival} would be the same table.", "Name the tables under `files`.")
    if not (found.reading.format or found.reading.copybook):
        raise TableError("Its name does not say what format it has.", "Set `format` or `copybook`.")


def _reader(found: Found) -> Reader:
    module = "mainframe" if found.reading.copybook else _READERS[str(found.reading.format)]
    reader: Reader = resolve_name(f"{__package__}.{module}")
    return reader


def _table(name: str, outline: Outline) -> Table:
    columns = tuple(replace(column, nullable=column.name not in outline.key) for column in outline.columns)
    signature = signature_of(columns)
    return Table(name, TableName(SCHEMA, name), columns, outline.key, outline.key, signature=signature, unordered=True)
