"""pyiceberg's access to files, through the target's folder."""

import io
import secrets
from typing import Any
from weakref import WeakValueDictionary

from pyiceberg.io import FileIO, InputFile, OutputFile

from tailrace.model.errors import TableError
from tailrace.targets.lake.folder import Folder

_FOLDER_KEY = "tailrace.folder"
_folders: WeakValueDictionary[str, Folder] = WeakValueDictionary()


def path_in(folder: Folder, location: str) -> str:
    if (path := folder.relative(location)) is None:
        fix = "Make the target's `url` the folder that holds the table, or write to another table with `as`."
        raise TableError(f"An Iceberg table keeps {location} outside {folder.storage.url}.", fix)
    return path


class _Upload(io.BytesIO):
    def __init__(self, folder: Folder, path: str) -> None:
        super().__init__()
        self._folder = folder
        self._path = path

    def close(self) -> None:
        if not self.closed:
            content = self.getvalue()
            super().close()
            self._folder.overwrite(self._path, content)


class _File(InputFile, OutputFile):
    def __init__(self, folder: Folder, location: str) -> None:
        super().__init__(location)
        self._folder = folder
        self._path = path_in(folder, location)

    def __len__(self) -> int:
        with self._folder.reading(self._path) as stream:
            return int(stream.size())

    def exists(self) -> bool:
        return self._folder.exists(self._path)

    def open(self, seekable: bool = True) -> Any:
        with self._folder.reading(self._path) as stream:
            return io.BytesIO(stream.read())

    def create(self, overwrite: bool = False) -> Any:
        return _Upload(self._folder, self._path)

    def to_input_file(self) -> InputFile:
        return self


class FolderIO(FileIO):
    """Takes pyiceberg's metadata through the target's folder: the same credentials, errors and durability."""

    @staticmethod
    def of(folder: Folder) -> "FolderIO":
        """A catalog makes its own from these properties, which must be text."""
        key = secrets.token_hex(8)
        _folders[key] = folder
        return FolderIO({"py-io-impl": f"{__name__}.FolderIO", _FOLDER_KEY: key})

    def new_input(self, location: str) -> _File:
        return _File(_folders[self.properties[_FOLDER_KEY]], location)

    def new_output(self, location: str) -> _File:
        return self.new_input(location)

    def delete(self, location: str | InputFile | OutputFile) -> None:
        folder = _folders[self.properties[_FOLDER_KEY]]
        folder.remove(path_in(folder, location if isinstance(location, str) else location.location))
