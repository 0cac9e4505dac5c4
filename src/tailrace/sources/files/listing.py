"""Finds the file that is each table's present copy."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from pyarrow import fs

from tailrace.drivers.storage import Storage
from tailrace.model.errors import TailraceError
from tailrace.sources.files.options import FilesOptions, Format, Reading

_FORMATS: dict[str, Format] = {"csv": "csv", "tsv": "csv", "json": "json", "jsonl": "json", "ndjson": "json"}
_FORMATS |= {"xml": "xml", "avro": "avro", "parquet": "parquet"}
_PACKED = re.compile(r"\.(gz|bz2|zst|lz4)$")
_UNWANTED = re.compile(
    r"^[._~]|(~|\.(tmp|temp|part|partial|filepart|crdownload|_copying_|draft|cpy|cob|cbl|ya?ml))$", re.IGNORECASE
)
"""Uploads under way, editors' files, and the copybooks and task files that may lie beside the data."""


@dataclass(frozen=True)
class Found:
    path: str
    """Of the file, or the pattern that nothing matches."""
    reading: Reading
    stamp: tuple[int, int] | None = None
    """Its size, and when it was written, in nanoseconds. None if it is missing."""
    rival: str = ""
    """Another file that would be the same table."""


def stamp_of(info: Any) -> tuple[int, int] | None:
    return (info.size, info.mtime_ns or 0) if info.type == fs.FileType.File else None


def _split(name: str) -> tuple[str, str]:
    stem, dot, ending = _PACKED.sub("", name).rpartition(".")
    return (stem, ending.lower()) if dot else (ending, "")


def _found(path: str, reading: Reading, stamp: tuple[int, int] | None) -> Found:
    format_ = reading.format or _FORMATS.get(_split(path.rpartition("/")[2])[1])
    return Found(path, reading.model_copy(update={"format": format_}), stamp)


def _files_in(storage: Storage, folder: str) -> Iterator[Any]:
    infos = storage.files.get_file_info(fs.FileSelector(folder, allow_not_found=True))
    return (info for info in infos if stamp_of(info) and not _UNWANTED.search(info.base_name))


def _newest(storage: Storage, pattern: str, reading: Reading) -> Found:
    folder, _, name = pattern.rpartition("/")
    if not set(name) & set("*?"):
        return _found(pattern, reading, stamp_of(storage.files.get_file_info(pattern)))
    matches = [info for info in _files_in(storage, folder or "/") if fnmatchcase(info.base_name, name)]
    newest = max(matches, key=lambda info: (info.mtime_ns or 0, info.path), default=None)
    return _found(newest.path, reading, stamp_of(newest)) if newest else _found(pattern, reading, None)


def list_files(storage: Storage, options: FilesOptions) -> dict[str, Found]:
    """By table name."""
    shared = Reading.model_construct(**{name: getattr(options, name) for name in Reading.model_fields})
    with storage.errors():
        if options.files:
            own = {name: file.model_dump(exclude_unset=True, exclude={"path"}) for name, file in options.files.items()}
            return {
                name: _newest(storage, storage.path(file.path), shared.model_copy(update=own[name]))
                for name, file in options.files.items()
            }
        if storage.files.get_file_info(storage.path()).type != fs.FileType.Directory:
            stem, ending = _split(storage.path().rpartition("/")[2])
            found = _newest(storage, storage.path(), shared)
            if not (found.stamp or ending or "*" in stem):
                raise TailraceError(f"There is no file or folder at {storage.url}.", "Check the source's URL.")
            return {re.sub(r"[\W_]*[*?].*", "", stem) or "file": found}
        tables: dict[str, Found] = {}
        for info in sorted(_files_in(storage, storage.path()), key=lambda info: info.path):
            name = _split(info.base_name)[0]
            found = _found(info.path, shared, stamp_of(info))
            if found.reading.format or found.reading.copybook:
                rival = tables[name].path if name in tables else ""
                tables[name] = Found(found.path, found.reading, found.stamp, rival)
        return tables
