"""One task's process on this machine, seen from outside. On Ray, an actor holds one of these."""

import json
import os
import shutil
import signal
import threading
import time
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from tailrace.engine.local_files import Home, disk_error
from tailrace.fleet.runners.folder import Folder
from tailrace.fleet.runners.spawner import Line, Spawner
from tailrace.model.errors import TailraceError
from tailrace.model.local import root
from tailrace.operations import command_socket

_START_SECONDS = 60
_STATUS_SECONDS = 5
_STOP_SECONDS = 8


def task_file(name: str) -> Path:
    return root().absolute() / "fleet" / "tasks" / name / f"{name}.yaml"


@dataclass(frozen=True)
class Sighting:
    alive: bool
    launch: str = ""
    """What it was started with, and cannot follow an edit to."""
    status: dict[str, Any] | None = None
    error: str = ""
    """Why it ended, or why it gave no status."""
    final: bool = False
    """Starting it again would not help."""
    silent: bool = False
    """It ended without saying so."""
    node: str = ""


class Edition(NamedTuple):
    revision: int
    text: str


class Process(Protocol):
    def look(self) -> Sighting: ...
    def install(self, edition: Edition) -> None: ...
    def start(self, launch: str) -> None: ...
    def stop(self) -> None:
        """Also ends its commands that have no time limit: they would run the task themselves once it had gone."""

    def perform(self, job: str, edition: Edition, arguments: dict[str, Any], timeout: float | None) -> Any: ...
    def log(self, limit: int) -> list[dict[str, str]]: ...
    def remove(self) -> None: ...
    def rest(self) -> None:
        """Gives up whatever is held only for a task that runs."""


class LocalProcess:
    """If `tied`, the task stops when this process dies. Otherwise it goes on, and the next server finds it."""

    def __init__(self, name: str, spawner: Spawner, tied: bool = False, node: str = "") -> None:
        self._folder = Folder(task_file(name))
        self._spawner = spawner
        self._tied = tied
        self._node = node
        self._installing = threading.Lock()
        self._installed = 0
        self._line: Line | None = None
        self._commands: set[Line] = set()
        self._forget_the_dead()

    def _forget_the_dead(self) -> None:
        """Or its id, which may have passed on, would be taken for that of the next process to hold the lock."""
        if not self._folder.claimed:
            self._folder.clear()

    def look(self) -> Sighting:
        alive = self._folder.claimed
        record = self._folder.record()
        if not alive:
            ended = record.get("ended", {"error": "Its process died without a word.", "silent": True})
            return Sighting(False, status=record.get("status"), **ended)
        reply = None
        error = ""
        try:
            if "home" in record:
                reply = command_socket.ask(Home(Path(record["home"])), {"command": "status"}, _STATUS_SECONDS)
        except TailraceError as failure:
            error = str(failure)
        return Sighting(True, record.get("launch", ""), json.loads(reply) if reply else None, error, node=self._node)

    def install(self, edition: Edition) -> None:
        """A running task follows its file, so a command that set out before an edit must not put the old text back."""
        try:
            with self._installing:
                if edition.revision >= self._installed:
                    self._folder.write(self._folder.task_file, edition.text)
                    self._installed = edition.revision
        except OSError as error:
            raise TailraceError(*disk_error("the task's files", self._folder.path, error)) from error

    def start(self, launch: str) -> None:
        self.rest()
        self._forget_the_dead()
        request = {"job": "task", "path": str(self._folder.task_file), "launch": launch, "tied": self._tied}
        self._line = self._spawner.fork()
        try:
            self._line.ask(request, _START_SECONDS)
        finally:
            if not self._tied:
                self.rest()

    def stop(self) -> None:
        commands = self._commands.copy()
        deadline = time.monotonic() + _STOP_SECONDS
        for line in commands:
            line.hang_up()
        while commands & self._commands and time.monotonic() < deadline:
            time.sleep(0.05)
        for number in (signal.SIGTERM, signal.SIGKILL):
            deadline = time.monotonic() + _STOP_SECONDS
            sent = False
            while self._folder.claimed:
                # While the lock is held, the id cannot have passed to another process.
                if not sent and (pid := self._folder.record().get("pid")):
                    with suppress(ProcessLookupError):
                        os.kill(pid, number)
                    sent = True
                if time.monotonic() > deadline:
                    break
                time.sleep(0.05)
            else:
                return
        raise TailraceError("The task's process could not be ended.")

    def perform(self, job: str, edition: Edition, arguments: dict[str, Any], timeout: float | None) -> Any:
        request = {"job": job, "path": str(self._folder.task_file), "text": edition.text, "arguments": arguments}
        # A command would take a task that does not answer yet for a stopped one, and run it a second time.
        deadline = time.monotonic() + _STOP_SECONDS
        while (seen := self.look()).alive and not seen.status and time.monotonic() < deadline:
            time.sleep(0.05)
        if not seen.alive:
            self.install(edition)
        with closing(self._spawner.fork()) as line:
            if timeout is None:
                self._commands.add(line)
            try:
                return line.ask(request, timeout)
            finally:
                self._commands.discard(line)

    def log(self, limit: int) -> list[dict[str, str]]:
        lines: list[bytes] = []
        for path in (self._folder.log, Path(f"{self._folder.log}.1")):
            if len(lines) < limit:
                with suppress(OSError):
                    lines = path.read_bytes().splitlines() + lines
        entries = []
        for line in lines[-limit:]:
            with suppress(ValueError):  # The last may be half written.
                entries.append(json.loads(line))
        return entries

    def remove(self) -> None:
        shutil.rmtree(self._folder.path, ignore_errors=True)

    def rest(self) -> None:
        if self._line:
            self._line.close()
            self._line = None
