"""A task's local files. None is needed to resume, although a load that was staged here has to start again."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from tailrace.model.errors import TailraceError
from tailrace.model.local import root
from tailrace.model.settings import TaskSettings


class Busy(TailraceError):
    """Another process holds the task's lock."""


def disk_error(what: str, folder: Path, error: OSError) -> tuple[str, str]:
    """Returns the message and the fix for a local file that cannot be written."""
    message = f"Cannot write {what} in {folder}: {error.strerror}."
    return message, "Free some space there, or point TAILRACE_HOME at another disk. Nothing is lost."


def _last_used(folder: Path) -> int:
    try:
        return folder.stat().st_mtime_ns
    except OSError:
        return -1


class Home:
    """A task keeps its lock, its status and its socket's address in this folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.status = folder / "status.json"
        self.loads = folder / "loads"
        self.behind = folder / "behind"
        """This file is there from the start of a run until one has caught up and ends."""
        self.address = folder / "socket-address"

    @staticmethod
    def of(task: TaskSettings) -> "Home":
        """Finds the task's folder.

        Tasks of one name on different sources get different folders. A change of credentials or options keeps the
        folder.
        """
        url = task.source.url
        without_credentials = re.sub(r"://[^/]*@", "://", url, count=1)
        plain = re.split(r"[?;]", without_credentials)[0]
        # Folders on users' disks are also named by these two spellings, in which options leave a trace.
        spellings = (plain, f"{plain}://", re.sub(r"://.*@|[?;].*", "://", url))
        is_relative_path = re.search(r":///(?!/)", plain)
        place = str(task.folder.resolve()) if is_relative_path else ""
        folders = []
        for spelling in spellings:
            digest = hashlib.sha256((spelling + place).encode()).hexdigest()[:8]
            folders.append(root() / "tasks" / f"{task.name}-{digest}")
        return Home(max(folders, key=_last_used))

    @staticmethod
    def all() -> list["Home"]:
        return [Home(status.parent) for status in sorted(root().glob("tasks/*/status.json"))]

    @contextmanager
    def locked(self, timeout: float = 1) -> Iterator[None]:
        lock = FileLock(self.folder / "lock", thread_local=False)
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            lock.acquire(timeout)
        except Timeout:
            fix = "Stop it first, or start this one with --standby to take over when it ends."
            raise Busy("The task is already running on this machine.", fix) from None
        except OSError as error:
            raise TailraceError(*disk_error("the task's files", self.folder, error)) from error
        try:
            yield
        finally:
            lock.release()

    def write(self, path: Path, text: str) -> None:
        draft = path.with_suffix(".draft")
        draft.write_text(text, "utf-8")
        draft.replace(path)
