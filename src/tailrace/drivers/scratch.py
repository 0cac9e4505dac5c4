"""Folders under TMPDIR for files that need a name. They may hold rows or secrets, so none may outlast its work."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_PREFIX = "tailrace-scratch-"


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Only this user can read it. If the process is killed, `remove_abandoned` removes it."""
    with ExitStack() as stack:
        # The folder gets its name once it is locked, so that no other process takes it for an abandoned one.
        unnamed = Path(tempfile.mkdtemp(prefix=f".{_PREFIX}"))
        stack.enter_context(_locked(unnamed))
        folder = unnamed.rename(unnamed.with_name(unnamed.name.removeprefix(".")))
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        yield folder


def remove_abandoned() -> None:
    """Removes this user's scratch folders whose processes have ended."""
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError), _locked(folder):
            if folder.stat().st_uid == os.getuid():
                shutil.rmtree(folder)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The system ends the lock with the process. Raises OSError if another has it."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)
