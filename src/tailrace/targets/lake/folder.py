"""The target's folder. Paths here are relative to it, and errors are of our kinds."""

import os
import re
import secrets
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from pyarrow import fs

from tailrace.drivers.storage import Storage
from tailrace.model.errors import Problem
from tailrace.model.schema import TableName
from tailrace.targets.lake.atomic import flush, is_draft, make_folder, putter

CONTROL = "_tailrace"
_UNSAFE = re.compile(rf'[\x00-\x1f\x7f/\\~%:*?"<>|#=^`\[\]{{}}]|^[. ]|[. ]$|^_(?=(?i:{CONTROL[1:]})$)')
_LONGEST_NAME = 255


def escape(name: str) -> str:
    """Spells a name as one part of a path. Different names stay different.

    The escape character is `~`, because whatever reads URLs would decode `%`.
    """
    return _UNSAFE.sub(lambda match: f"~{ord(match[0]):02X}", name) or "~"


def table_path(table: TableName) -> str:
    return f"{escape(table.schema)}/{escape(table.name)}"


class Folder:
    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self._put = putter(storage)
        self._local = storage.scheme == "file"

    @property
    def url(self) -> str:
        """The folder's URL as other engines spell it, with nothing quoted."""
        storage = self.storage
        if storage.scheme == "az":
            host = f"{storage.bucket}@{storage.access.access_key}.dfs.core.windows.net"
            return f"abfss://{host}{storage.root.removeprefix(storage.bucket)}"
        host = storage.host if storage.scheme == "hdfs" else ""
        return f"{storage.scheme}://{host}{storage.root}".rstrip("/")

    def location(self, path: str) -> str:
        """Returns the URL of a path."""
        return f"{self.url}/{path}"

    def relative(self, location: str) -> str | None:
        """Returns the path of a URL, if it is in the folder."""
        root = re.sub(r"^\w+:/*", "", self.url) + "/"
        for spelling in (location, unquote(location)):
            path = re.sub(r"^(\w+:)?/*", "", spelling)
            if path.startswith(root) and ".." not in path.split("/"):
                return path.removeprefix(root).rstrip("/")
        return None

    def problems(self, tables: Sequence[TableName], ignores_case: bool) -> list[Problem]:
        storage = self.storage
        found = []
        with storage.errors():
            if self._local:
                root = Path(storage.root)
                nearest = next(path for path in (root, *root.parents) if path.exists())
                if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
                    found.append(Problem(f"{nearest} is not a folder that this user may write.", "Name another."))
            elif storage.scheme != "hdfs" and not self.names("") and self._lacks(storage.bucket):
                found.append(Problem(f"There is no bucket or container {storage.bucket}.", "Create it first."))
        ignores_case |= self._local and sys.platform == "darwin"
        folded = Counter(table_path(table).casefold() for table in set(tables))
        for table in tables:
            fix = "Give it another name with `as`."
            if max(len(escape(part).encode()) for part in table) > _LONGEST_NAME:
                found.append(Problem(f"{table} needs a folder name of over 255 bytes.", fix, table=str(table)))
            elif ignores_case and folded[table_path(table).casefold()] > 1:
                found.append(Problem(f"{table} differs from another table only in case.", fix, table=str(table)))
        return found

    def names(self, path: str) -> list[str]:
        """Lists a folder's files and folders in order, without those that start with a dot."""
        return sorted(name for name in self._all_names(path) if not name.startswith("."))

    def remove_drafts(self, path: str) -> None:
        """A process that is killed in `create` or `overwrite` may leave the content under a hidden name."""
        for name in filter(is_draft, self._all_names(path)):
            self.remove(f"{path}/{name}")

    def _all_names(self, path: str) -> list[str]:
        with self.storage.errors():
            if self._local:
                # Arrow would also ask for the size of each file.
                try:
                    return os.listdir(self.storage.path(path))  # noqa: PTH208
                except (FileNotFoundError, NotADirectoryError):
                    return []
            selector = fs.FileSelector(self.storage.path(path).rstrip("/") or "/", allow_not_found=True)
            return [info.base_name for info in self.storage.files.get_file_info(selector)]

    def names_written_after(self, path: str, moment: float) -> set[str]:
        """Looks in the folder and in those below it. `moment` is in seconds since 1970."""
        selector = fs.FileSelector(self.storage.path(path).rstrip("/"), allow_not_found=True, recursive=True)
        with self.storage.errors():
            found = self.storage.files.get_file_info(selector)
        return {info.base_name for info in found if info.mtime and info.mtime.timestamp() > moment}

    def exists(self, path: str) -> bool:
        with self.storage.errors():
            return not self._lacks(self.storage.path(path))

    def _lacks(self, whole: str) -> bool:
        return bool(self.storage.files.get_file_info(whole).type == fs.FileType.NotFound)

    @contextmanager
    def reading(self, path: str) -> Iterator[Any]:
        with self.storage.errors(), self.storage.files.open_input_file(self.storage.path(path)) as stream:
            yield stream

    def read(self, path: str) -> bytes | None:
        with (
            self.storage.errors(),
            suppress(FileNotFoundError),
            self.storage.files.open_input_file(self.storage.path(path)) as stream,
        ):
            return bytes(stream.read())
        return None

    @contextmanager
    def writing(self, path: str) -> Iterator[Any]:
        """Opens a large file for writing. It does not appear whole, so nobody may read it until it has been moved."""
        whole = self.storage.path(path)
        with self.storage.errors():
            self._make_parent(whole)
            with self.storage.files.open_output_stream(whole, compression=None) as stream:
                yield stream
            if self._local:
                flush(Path(whole))
                flush(Path(whole).parent)

    def create(self, path: str, content: bytes) -> bool:
        """Writes a file if it is absent, and tells whether it now has this content, which no other caller may have."""
        with self.storage.errors():
            # A library that lost the reply may have tried again, and met our own file.
            return self._put(self.storage.path(path), content, False) or self.read(path) == content

    def overwrite(self, path: str, content: bytes) -> None:
        with self.storage.errors():
            self._put(self.storage.path(path), content, True)

    def move(self, source: str, path: str) -> None:
        """Makes the file appear whole at `path`. It is safe to repeat: without a `source`, it does nothing."""
        self._place(source, path, self._move_file)

    def _move_file(self, old: str, new: str) -> None:
        files = self.storage.files
        if self._local or self.storage.scheme == "hdfs":
            files.move(old, new)
        else:
            files.copy_file(old, new)
            files.delete_file(old)

    def copy(self, source: str, path: str) -> None:
        """Does what `move` does, but leaves `source` in place."""
        self._place(source, path, self._copy_file)

    def _copy_file(self, old: str, new: str) -> None:
        files = self.storage.files
        if self._local:
            with suppress(FileExistsError):
                os.link(old, new)
        elif self.storage.scheme == "hdfs":
            # A copy grows in full view there, so it is made beside its source.
            partial = f"{old}-{secrets.token_hex(4)}"
            files.copy_file(old, partial)
            files.move(partial, new)
        else:
            files.copy_file(old, new)

    def _place(self, source: str, path: str, transfer: Callable[[str, str], None]) -> None:
        """A failure counts only while `source` is there, since an earlier try may have done the work."""
        old = self.storage.path(source)
        new = self.storage.path(path)
        with self.storage.errors():
            try:
                self._make_parent(new)
                transfer(old, new)
            except OSError:
                if self.exists(source):
                    raise
            if self._local:
                flush(Path(new).parent)

    def remove(self, path: str) -> None:
        with self.storage.errors(), suppress(FileNotFoundError):
            self.storage.files.delete_file(self.storage.path(path))

    def _make_parent(self, whole: str) -> None:
        if self._local:
            make_folder(Path(whole).parent)
        elif self.storage.scheme == "hdfs":
            self.storage.files.create_dir(whole.rpartition("/")[0])
