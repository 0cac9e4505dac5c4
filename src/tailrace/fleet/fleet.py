"""All the tasks: saving, starting and stopping them, singly or by tag."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from typing import Any, Literal

from tailrace.fleet.catalog import Catalog, Entry
from tailrace.fleet.keeper import Keeper
from tailrace.fleet.runners.process import Process, task_file
from tailrace.fleet.runners.spawner import Spawner
from tailrace.model.errors import TailraceError, UsageError
from tailrace.model.names import suggest
from tailrace.operations.status.report import State

log = logging.getLogger(__name__)

MAX_JOBS = 16
QUICK_SECONDS = 60

_TURN_SECONDS = 10
_SETTLE_SECONDS = 30
_CLOSE_SECONDS = 4
_BY_NAME = "name"
_ALL = "all"
_SELECTION = "selection"

Change = Literal["created", "changed", "unchanged"]


class Missing(UsageError):
    pass


class Outdated(TailraceError):
    pass


class Overloaded(TailraceError):
    pass


class Fleet:
    def __init__(self, catalog: Catalog, spawner: Spawner, process: Callable[[str], Process]) -> None:
        self.catalog = catalog
        self._spawner = spawner
        self._process = process
        self._lock = threading.Lock()
        self._jobs = threading.Semaphore(MAX_JOBS)
        self._previewing = threading.Lock()
        self._leaving: set[str] = set()
        self._keepers = {entry.name: self._keep(entry, status) for entry, status in catalog.entries()}

    def _keep(self, entry: Entry, status: dict[str, Any] | None = None) -> Keeper:
        return Keeper(entry, status, self._process(entry.name), self.catalog, self._spawner.policy)

    def close(self) -> None:
        """The catalog still wants them, so the next server starts them again."""
        for keeper in self.tagged(()):
            keeper.close()
        _settle(self.tagged(()), _CLOSE_SECONDS)

    def keeper(self, name: str) -> Keeper:
        if not (keeper := self._keepers.get(name)):
            fix = suggest(name, list(self._keepers)) or "Add it with `tailrace apply FILE`."
            raise Missing(f"The fleet has no task {name}.", fix)
        return keeper

    def tagged(self, tags: Sequence[str]) -> list[Keeper]:
        """Those with any of the tags, or all."""
        keepers = [keeper for _, keeper in sorted(self._keepers.copy().items())]
        return [keeper for keeper in keepers if not tags or set(tags) & set(keeper.entry.tags)]

    @contextmanager
    def _job(self) -> Iterator[None]:
        if not self._jobs.acquire(timeout=_TURN_SECONDS):
            raise Overloaded(f"The server is already at work on {MAX_JOBS} commands.", "Try again when one has ended.")
        try:
            yield
        finally:
            self._jobs.release()

    def perform(self, name: str, job: str, timeout: float | None = None, **arguments: Any) -> Any:
        """Where the task runs."""
        keeper = self.keeper(name)
        keeper.settle(time.monotonic() + _SETTLE_SECONDS)
        with self._job():
            answer = keeper.process.perform(job, keeper.entry.edition, arguments, timeout)
            if timeout is None and not keeper.condition.alive:
                # The command may have run the task, or mended what its last status flags.
                with suppress(TailraceError):
                    status = keeper.process.perform("status", keeper.entry.edition, {}, QUICK_SECONDS)
                    if any(target["tables"] for target in status["targets"].values()):
                        keeper.remember(status)
            return answer

    def try_draft(self, name: str, text: str, job: str, **arguments: Any) -> Any:
        """The draft of an edit may have *** for the secrets of the stored task."""
        if len(name.encode()) > 200:
            raise UsageError("A task's name may have 200 bytes.")
        keeper = self._keepers.get(name)
        arguments["stored"] = keeper.entry.text if keeper else ""
        with self._job(), closing(self._spawner.fork()) as line:
            request = {"job": job, "path": str(task_file(name)), "text": text, "arguments": arguments}
            return line.ask(request, QUICK_SECONDS)

    def preview(self, name: str, text: str, table: str) -> Any:
        """Previews take turns, since each one reads a source and the wizard asks for them as its user types."""
        if not self._previewing.acquire(timeout=_TURN_SECONDS):
            raise Overloaded("The server is still at work on another preview.", "Try again when it has ended.")
        try:
            return self.try_draft(name, text, "preview", table=table)
        finally:
            self._previewing.release()

    def save(
        self, name: str, text: str, revision: int | None, dry_run: bool, keep_comments: bool, force: bool
    ) -> tuple[Change, Entry]:
        """With `revision`, only if the task is still at that one; 0 means that it must be new."""
        # An outdated edit may no longer fit the stored secrets, and must be told the true reason.
        self._require_revision(name, revision)
        admitted = self.try_draft(name, text, "admit", keep_comments=keep_comments)
        if not force:
            self._require_tables(name, text)
        with self._lock:
            self._require_staying(name)
            self._require_revision(name, revision)
            keeper = self._keepers.get(name)
            if not keeper:
                entry = Entry(name, **admitted, revision=self.catalog.first_revision(name))
                if not dry_run:
                    self.catalog.add(entry)
                    self._keepers[name] = self._keep(entry)
                return "created", entry
            if replace(keeper.entry, **admitted) == keeper.entry:
                return "unchanged", keeper.entry
            entry = replace(keeper.entry, **admitted, revision=keeper.entry.revision + 1)
            if not dry_run:
                self._change({keeper: entry})
            return "changed", entry

    def _require_tables(self, name: str, text: str) -> None:
        """A task that has run would take a mistyped table now, and fail at some later start that nobody watches."""
        keeper = self._keepers.get(name)
        if not keeper or not keeper.condition.tables or text == keeper.entry.text:
            return
        try:
            mistakes = self.try_draft(name, text, "mistyped_tables")
        except TailraceError as error:
            # A task must be open to edits while its source is down.
            log.warning("The tables in the edit of %s were not checked. %s", name, error.message)
            return
        if mistakes:
            fix = "Correct it. For a table that is still to be made, give `apply --force`, or `force=true` in the API."
            raise UsageError(" ".join(mistakes), fix)

    def _require_revision(self, name: str, revision: int | None) -> None:
        keeper = self._keepers.get(name)
        if revision is None or revision == (keeper.entry.revision if keeper else 0):
            return
        if not revision:
            raise Outdated(f"{name} already exists.", "Choose another name.")
        if not keeper:
            raise Outdated(f"Task {name} has been removed since it was read.", "Make it again, as a new task.")
        raise Outdated(f"Task {name} has been changed since it was read.", "Read it again, and repeat the edit.")

    def _require_staying(self, name: str) -> None:
        if name in self._leaving:
            raise TailraceError(f"Task {name} is being removed.")

    def _change(self, entries: dict[Keeper, Entry], stop: bool = False) -> None:
        """The catalog first, in one commit: a server that dies now leaves all of it done by the next, or none."""
        self.catalog.change(list(entries.values()))
        for keeper, entry in entries.items():
            keeper.want(entry, stop)

    def switch(self, name: str, wanted: bool) -> Keeper:
        with self._lock:
            self._require_staying(name)
            keeper = self.keeper(name)
            entry = replace(keeper.entry, wanted=wanted, holds=[] if wanted else [_BY_NAME])
            self._change({keeper: entry}, stop=not wanted)
        _settle([keeper], _SETTLE_SECONDS)
        return keeper

    def _chosen(self, tags: Sequence[str], names: Sequence[str]) -> list[Keeper]:
        """With `names`, only those of the tagged tasks."""
        known = {tag for keeper in self.tagged(()) for tag in keeper.entry.tags}
        if unknown := [tag for tag in tags if tag not in known]:
            raise Missing(f"No task has the tag {unknown[0]}.", suggest(unknown[0], known))
        named = {self.keeper(name) for name in names}
        keepers = [keeper for keeper in self.tagged(tags) if not names or keeper in named]
        return [keeper for keeper in keepers if keeper.entry.name not in self._leaving]

    def stop_group(self, tags: Sequence[str], names: Sequence[str]) -> list[Keeper]:
        def held(entry: Entry) -> Entry:
            holds = [f"tag:{tag}" for tag in tags if tag in entry.tags] or [_SELECTION if names else _ALL]
            # This stop does not stop a task that was never started, so the matching start must not wake it.
            earlier = [] if entry.wanted else entry.holds or [_BY_NAME]
            if holds == [_SELECTION]:
                # Selections have no names, so nothing would tell an earlier one from this.
                earlier = [_BY_NAME if hold == _SELECTION else hold for hold in earlier]
            return replace(entry, wanted=False, holds=list(dict.fromkeys([*earlier, *holds])))

        with self._lock:
            keepers = self._chosen(tags, names)
            self._change({keeper: held(keeper.entry) for keeper in keepers}, stop=True)
        _settle(keepers, _SETTLE_SECONDS)
        return keepers

    def start_group(self, tags: Sequence[str], names: Sequence[str], force: bool) -> list[Keeper]:
        """Undoes the matching stop. A task that was also stopped by name, or by another tag, stays stopped."""

        def released(entry: Entry) -> Entry:
            if tags:
                lifted = {_ALL, *(f"tag:{tag}" for tag in tags)}
            elif names:
                lifted = {_ALL, _SELECTION}
            else:
                lifted = set(entry.holds) - {_BY_NAME}
            holds = [] if force else [hold for hold in entry.holds if hold not in lifted]
            return replace(entry, wanted=not holds, holds=holds)

        with self._lock:
            keepers = self._chosen(tags, names)
            self._change({keeper: released(keeper.entry) for keeper in keepers})
        _settle(keepers, _SETTLE_SECONDS)
        return keepers

    def drop(self, name: str) -> dict[str, list[str]]:
        if self.keeper(name).condition.state not in (State.STOPPED, State.FAILED):
            raise TailraceError("The task is running.", "Stop it first.")
        # A failed task is still wanted, and the next server would set it up again.
        keeper = self.switch(name, wanted=False)
        dropped: dict[str, list[str]] = self.perform(name, "drop")
        keeper.remember(None)
        return dropped

    def remove(self, name: str) -> None:
        keeper = self.switch(name, wanted=False)
        with self._lock:
            self._require_staying(name)
            if keeper is not self.keeper(name) or keeper.entry.wanted or keeper.condition.state is not State.STOPPED:
                raise TailraceError(f"Task {name} has not stopped yet.", "Try again.")
            self._leaving.add(name)
        try:
            keeper.process.remove()
            self.catalog.remove(keeper.entry)
            keeper.close()
            _settle([keeper], _SETTLE_SECONDS)
            del self._keepers[name]
        finally:
            self._leaving.discard(name)


def _settle(keepers: Sequence[Keeper], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for keeper in keepers:
        keeper.settle(deadline)
