"""HDFS as one of Arrow's file systems, through hdfs-native, which the Delta library uses too.

Arrow's own needs Java and libhdfs, and replaces a file by deleting it first.
"""

import io
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
from hdfs_native import Client, FileReader, FileStatus, FileWriter, WriteOptions
from lxml import etree
from pyarrow import fs

from tailrace.model.errors import UsageError

_BUFFER_BYTES = 1 << 20
_STACK = re.compile(r"\n\tat |\\n\\tat ")
_UMASK = "fs.permissions.umask-mode"
_SETTINGS = {"dfs.client.failover.max.attempts": "4"}
"""By default a request to a NameNode that is down is repeated for minutes in silence. The task retries by itself."""


@contextmanager
def _as_os_errors() -> Iterator[None]:
    """The library raises many failures as RuntimeError, and leaves the NameNode's Java stack in the text."""
    try:
        yield
    except (RuntimeError, OSError) as error:
        reason = _STACK.split(str(error))[0]
        if "AccessControlException" in reason:
            raise PermissionError(reason) from error
        kind = type(error) if isinstance(error, OSError) else OSError
        raise kind(reason) from error


def _umask() -> int:
    """The library does not read this setting of Hadoop's, and would let everyone read the files."""
    folder = Path(os.getenv("HADOOP_CONF_DIR") or f"{os.getenv('HADOOP_HOME', '')}/etc/hadoop")
    stated = "022"
    for path in (folder / "core-site.xml", folder / "hdfs-site.xml"):
        if path.is_file():
            for setting in etree.parse(path).iter("property"):
                if setting.findtext("name", "").strip() == _UMASK:
                    stated = setting.findtext("value", "").strip()
    if not re.fullmatch("[0-7]{1,4}", stated):
        raise UsageError(f"{_UMASK} in {folder} is {stated}.", "Write it in octal, such as 027.")
    return int(stated, 8)


class _Input(io.RawIOBase):
    def __init__(self, reader: FileReader) -> None:
        self._reader = reader
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        starts = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._reader.size}
        self._position = starts[whence] + offset
        return self._position

    def read(self, size: int = -1) -> bytes:
        left = self._reader.size - self._position
        count = left if size < 0 else min(size, left)
        if count <= 0:
            return b""
        with _as_os_errors():
            content = self._reader.read_range(self._position, count)
        self._position += len(content)
        return content

    def readinto(self, buffer: Any) -> int:
        content = self.read(len(buffer))
        buffer[: len(content)] = content
        return len(content)


class _Output(io.RawIOBase):
    def __init__(self, writer: FileWriter) -> None:
        self._writer = writer

    def writable(self) -> bool:
        return True

    def write(self, content: Any) -> int:
        with _as_os_errors():
            return self._writer.write(bytes(content))

    def close(self) -> None:
        if not self.closed:
            super().close()
            with _as_os_errors():
                self._writer.close()


def _info(status: FileStatus) -> Any:
    kind = fs.FileType.Directory if status.isdir else fs.FileType.File
    return fs.FileInfo(status.path, kind, mtime_ns=status.modification_time * 10**6, size=status.length)


class Hdfs(fs.FileSystemHandler):  # type: ignore[misc]
    """`host` is namenode:port, a name service, or empty for Hadoop's default file system."""

    def __init__(self, host: str) -> None:
        try:
            self._client = Client(f"hdfs://{host}" if host else None, _SETTINGS)
        except (RuntimeError, OSError) as error:
            fix = "Write hdfs://namenode:port/path, or set HADOOP_CONF_DIR to the folder with hdfs-site.xml."
            raise UsageError(f"The NameNode of hdfs://{host}/ is not known: {error}", fix) from error
        self._umask = _umask()

    def get_type_name(self) -> str:
        return "hdfs"

    def normalize_path(self, path: str) -> str:
        return path

    def get_file_info(self, paths: list[str]) -> list[Any]:
        found = []
        for path in paths:
            try:
                with _as_os_errors():
                    found.append(_info(self._client.get_file_info(path)))
            except FileNotFoundError:
                found.append(fs.FileInfo(path, fs.FileType.NotFound))
        return found

    def get_file_info_selector(self, selector: Any) -> list[Any]:
        try:
            with _as_os_errors():
                return [_info(status) for status in self._client.list_status(selector.base_dir, selector.recursive)]
        except FileNotFoundError:
            if selector.allow_not_found:
                return []
            raise

    def is_being_written(self, path: str) -> bool:
        """Tells whether a writer has the file open. Its size and time do not show it: they stand still meanwhile."""
        with _as_os_errors(), suppress(FileNotFoundError):
            status = self._client.get_file_info(path)
            if self._was_never_closed(status):
                return True
            # The library's reader leaves out a block that is still open.
            return bool(self._client.read(path).size != status.length)
        return False

    def _was_never_closed(self, status: FileStatus) -> bool:
        """Until it is first closed or flushed, a file has its time of creation twice, and whole blocks only.

        So may a closed file whose times were set, as by `put -p`. But an open block is charged in full to the quota.
        """
        if status.modification_time != status.access_time or status.length % (status.blocksize or 1):
            return False
        if not status.length:
            # A writer asks for its first block only once it has data to send, so nothing tells the two apart.
            return True
        charged = self._client.get_content_summary(status.path).space_consumed
        return bool(charged != status.length * (status.replication or 1))

    def open_input_file(self, path: str) -> Any:
        with _as_os_errors():
            return pa.PythonFile(_Input(self._client.read(path)), mode="r")

    def open_input_stream(self, path: str) -> Any:
        """Each read is a request to a DataNode, so small ones are gathered."""
        with _as_os_errors():
            return pa.PythonFile(io.BufferedReader(_Input(self._client.read(path)), _BUFFER_BYTES), mode="r")

    def open_output_stream(self, path: str, metadata: object) -> Any:
        options = WriteOptions(permission=0o666 & ~self._umask, overwrite=True, create_parent=False)
        with _as_os_errors():
            writer = self._client.create(path, options)
        return pa.PythonFile(_Output(writer), mode="w")

    def create_dir(self, path: str, recursive: bool) -> None:
        with _as_os_errors():
            self._client.mkdirs(path, 0o777 & ~self._umask, recursive)

    def move(self, src: str, dest: str) -> None:
        """Replaces a file that is in the way, in the same step."""
        with _as_os_errors():
            self._client.rename(src, dest, overwrite=True)

    def move_if_absent(self, src: str, dest: str) -> bool:
        """Returns False if a file is in the way. The NameNode lets only one of several callers through."""
        with _as_os_errors(), suppress(FileExistsError):
            self._client.rename(src, dest, overwrite=False)
            return True
        return False

    def copy_file(self, src: str, dest: str) -> None:
        with self.open_input_file(src) as original, self.open_output_stream(dest, None) as copy:
            shutil.copyfileobj(original, copy, 8 * _BUFFER_BYTES)

    def delete_file(self, path: str) -> None:
        with _as_os_errors():
            if not self._client.delete(path):
                raise FileNotFoundError(path)

    def _unused(self, *_: object, **__: object) -> None:
        raise NotImplementedError

    # Arrow requires these, and Tailrace neither appends to a file nor removes a folder.
    open_append_stream = delete_dir = delete_dir_contents = delete_root_dir_contents = _unused
