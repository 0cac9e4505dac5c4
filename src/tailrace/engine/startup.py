"""Decides where in the source's log a task starts, and makes the source ready for that."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from tailrace.engine.apply.session import StartOverride
from tailrace.engine.plan.building import build_first_plan
from tailrace.engine.plan.catalog_watcher import CatalogWatcher
from tailrace.engine.plan.plan import Plan
from tailrace.engine.plan.preflight import refusal, require_same_source, source_findings, target_findings
from tailrace.engine.runtime import Retry, Runtime
from tailrace.engine.two_way.pairing import source_site, unpaired
from tailrace.model.checkpoint import Checkpoint
from tailrace.model.errors import Gap, Side, TailraceError, Transient, arising_at
from tailrace.model.position import Position
from tailrace.model.settings import TaskSettings
from tailrace.model.source import Source
from tailrace.model.target import Target

log = logging.getLogger(__name__)

_READER_GRACE_SECONDS = 1


@dataclass(frozen=True)
class RunOptions:
    """How the user wants the task started."""

    bounded: bool = False
    """Retries end after TAILRACE_RETRY_SECONDS."""
    standby: bool = False
    origin: str = ""
    """The argument of `--from`."""
    reload: tuple[str, ...] = ()
    reload_all: bool = False
    resume_only: bool = False
    """A task that has never run is an error."""


@dataclass(frozen=True)
class StartPoint:
    identity: str
    watcher: CatalogWatcher
    position: Position
    override: StartOverride
    mark: str
    site: str


def _needed_positions(checkpoints: Mapping[str, Checkpoint]) -> list[Position]:
    return [position for checkpoint in checkpoints.values() if (position := checkpoint.oldest_position)]


class Startup:
    def __init__(
        self,
        settings: TaskSettings,
        options: RunOptions,
        source: Source,
        targets: Mapping[str, Target],
        runtime: Runtime,
    ) -> None:
        self._settings = settings
        self._options = options
        self._source = source
        self._targets = targets
        self._runtime = runtime
        self.waiting = ""
        self.undoable = False
        """The source has been prepared for a first run, so a start that fails should leave nothing there."""

    def run(self) -> StartPoint:
        retry = Retry(self._runtime, "Start")
        while True:
            try:
                started = self._attempt()
            except Transient as error:
                self._runtime.sleep(retry.failed(error))
            else:
                retry.progressed()
                return started

    def wait_for_local_copy(self) -> None:
        """A standby has found the task's lock taken."""
        if not self.waiting:
            self.waiting = "The task is running on this machine."
            log.info("%s Waiting to take over.", self.waiting)
        self._runtime.sleep(0.25)

    def _attempt(self) -> StartPoint:
        source = self._source
        options = self._options
        self._wait_for_log()
        identity = source.identity()
        checkpoints = self._checkpoints()
        positions = _needed_positions(checkpoints)
        if not positions and options.resume_only:
            fix = "Start it with `tailrace run`. If its file was renamed, put the old name in the file as `name`."
            raise TailraceError("This task has not run yet, so its targets hold no copy.", fix)
        origin = self._origin(checkpoints)
        if origin:
            afresh = origin == "now"
        else:
            afresh = not positions or (options.reload_all and self._lost(identity, checkpoints))
        if not options.reload_all:
            require_same_source(identity, checkpoints)
        plan = build_first_plan(self._settings, source, self._targets, checkpoints)
        self._refuse_mistakes(plan, checkpoints, first_run=not positions, adopting=bool(origin))
        position = self._locate(origin, plan, checkpoints) if origin and not afresh else None
        self.undoable = afresh and not positions
        site = source_site(self._settings)
        plan = replace(plan, messages=source.messages() if site else None)
        watcher = CatalogWatcher(source, plan, checkpoints.values())
        watcher.review(self._settings, self._targets)
        while self.undoable and any(problem.waiting for problem in watcher.plan.problems):
            self._runtime.sleep(0.5)
            watcher.review(self._settings, self._targets)
        if afresh:
            source.start_afresh()
            position = source.head()
        mark = max(filter(None, (watcher.plan.head, position))).mark
        return StartPoint(identity, watcher, position or min(positions), StartOverride(position, origin), mark, site)

    def _wait_for_log(self) -> None:
        if reader := self._source.lasting_reader(_READER_GRACE_SECONDS):
            message = f"The task seems to be running elsewhere: {reader}."
            if self._options.bounded and not self._options.standby:
                raise Transient(message, "Run this command there, or stop that copy first.")
            self.waiting = message
            log.warning("%s Waiting to take over.", message)
            absences = 0
            # One look could fall between two connections of a reader that is well.
            while absences < 3:
                self._runtime.sleep(0.4)
                absences = 0 if self._source.reader() else absences + 1
        self.waiting = ""

    def _checkpoints(self) -> dict[str, Checkpoint]:
        """A target that is down is left out, if another's position shows that the log must be kept."""
        checkpoints = {}
        failure = None
        for name, target in self._targets.items():
            try:
                with arising_at(Side.TARGET):
                    checkpoints[name] = target.peek()
            except Transient as error:
                failure = error
        moves = self._options.origin or self._options.reload_all
        if failure and (moves or not any(checkpoint.position for checkpoint in checkpoints.values())):
            raise failure
        return checkpoints

    def _origin(self, checkpoints: Mapping[str, Checkpoint]) -> str:
        """A `--from` that stays on a service's command line must not skip changes at each restart."""
        origin = self._options.origin
        earlier = {state.started_from for checkpoint in checkpoints.values() for state in checkpoint.tables.values()}
        if origin and origin in earlier:
            log.warning("The task was already started from %s, so it goes on from where it stands.", origin)
            return ""
        return origin

    def _lost(self, identity: str, checkpoints: Mapping[str, Checkpoint]) -> bool:
        try:
            require_same_source(identity, checkpoints)
            for checkpoint in checkpoints.values():
                if checkpoint.position:
                    self._source.require_history(checkpoint.position)
            self._source.changes(min(_needed_positions(checkpoints))).close()
        except Gap:
            return True
        self._wait_for_log()
        return False

    def _refuse_mistakes(
        self, plan: Plan, checkpoints: Mapping[str, Checkpoint], first_run: bool, adopting: bool
    ) -> None:
        """Once a task has run, a table that is not ready is only suspended, so that the others go on."""
        problems = plan.mistyped(checkpoints, self._source.awaited_tables())
        if first_run:
            problems += source_findings(self._source, plan).problems
            with arising_at(Side.TARGET):
                problems += unpaired(plan, self._targets, checkpoints)
                problems += target_findings(plan, self._targets, checkpoints, adopting)
        if blocking := [problem for problem in problems if not problem.warning]:
            raise refusal(blocking)

    def _locate(self, origin: str, plan: Plan, checkpoints: Mapping[str, Checkpoint]) -> Position:
        start: str | datetime = origin
        # Only with a date's dashes: a position may be all digits.
        with suppress(ValueError):
            moment = datetime.fromisoformat(origin if origin[4:5] == "-" else "")
            start = moment if moment.tzinfo else moment.replace(tzinfo=UTC)
        times = [checkpoint.source_committed_at for checkpoint in checkpoints.values()]
        applied = max(filter(None, times), default=None)
        position = self._source.locate(start, [need.table for need in plan.needs], applied)
        self._wait_for_log()
        return position
