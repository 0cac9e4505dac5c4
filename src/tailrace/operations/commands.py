"""What can be done with a task, running or not. A running one is asked; a stopped one is run for the purpose."""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import asdict, replace
from functools import partial

from tailrace.engine.after_cycle.queue import MAX_FAILED, describe_failure
from tailrace.engine.local_files import Busy, Home
from tailrace.engine.startup import RunOptions
from tailrace.model.checkpoint import from_json, to_json
from tailrace.model.errors import TailraceError, UsageError
from tailrace.model.settings import TaskSettings
from tailrace.model.target import Target
from tailrace.operations import command_socket, offline
from tailrace.operations.answers import answer, reloaded
from tailrace.operations.cutover import (
    Cutover,
    application_targets,
    cut_over_without_source,
    why_source_is_gone,
)
from tailrace.operations.cycles import CycleLists, CycleRequest, of_stopped_task
from tailrace.operations.diagnose.report import Diagnosis
from tailrace.operations.purge import PurgeReport
from tailrace.operations.quarantine import ExceptionLists, Page, QuarantineReport
from tailrace.operations.running_task import RunningTask
from tailrace.operations.status.collect import saved_status
from tailrace.operations.status.report import Status, TargetStatus, at_rest
from tailrace.operations.verify.report import Verification
from tailrace.task_connectors import create_target

log = logging.getLogger(__name__)

CATCHES_UP = "The task is stopped. It first catches up, so the changes that wait are written to its targets."

_STATUS_SECONDS = 10
_BUSY_SECONDS = 10


def start(settings: TaskSettings, options: RunOptions) -> RunningTask:
    """A task to enter."""
    return RunningTask(settings, options, answer)


def finish(task: RunningTask, until_caught_up: bool) -> None:
    """Returns when the task has caught up, if that is wanted. Raises `Stopped` when it is asked to stop."""
    if until_caught_up:
        task.catch_up(task.context.first_mark)
        task.home.behind.unlink(missing_ok=True)
        task.build_schemas()
    else:
        task.runtime.wait_until_stopped()


def _answer_by_running(settings: TaskSettings, request: command_socket.Request) -> str:
    log.info(CATCHES_UP)
    with start(settings, RunOptions(bounded=True, resume_only=True)) as task:
        return answer(task, request)


def _send(
    settings: TaskSettings,
    request: command_socket.Request,
    when_stopped: Callable[[command_socket.Request], str] | None = None,
) -> str:
    """A task that is not running is run for the purpose, unless `when_stopped` has another way to answer."""
    when_stopped = when_stopped or partial(_answer_by_running, settings)
    request = request | {"path": str(settings.path.resolve()) if settings.path else ""}
    deadline = time.monotonic() + _BUSY_SECONDS
    while (reply := command_socket.ask(Home.of(settings), request)) is None:
        try:
            return when_stopped(request)
        except Busy:
            # It was just starting or stopping.
            if time.monotonic() > deadline:
                raise
    return reply


def verify(settings: TaskSettings, tables: Sequence[str] = (), repair: bool = False, where: str = "") -> Verification:
    if where and not tables:
        raise UsageError("A condition needs the name of its table.", "Name the table before --where.")
    request = {"command": "verify", "tables": list(tables), "repair": repair, "where": where}
    return from_json(Verification, _send(settings, request))


def reload(settings: TaskSettings, tables: Sequence[str], where: str = "") -> Status:
    """With no tables, reloads all and accepts a lost log. The status has only the tables that were asked for."""

    def when_stopped(request: command_socket.Request) -> str:
        if where:
            return to_json(at_rest(from_json(Status, _answer_by_running(settings, request))))
        log.info(CATCHES_UP)
        with start(settings, RunOptions(bounded=True, reload=tuple(tables), reload_all=not tables)) as task:
            return to_json(at_rest(reloaded(task, task.choose(tables), task.context.first_mark)))

    if where and not tables:
        raise UsageError("A condition needs the name of its table.", "Name the table, and leave --all out.")
    request = {"command": "reload", "tables": list(tables), "where": where}
    return from_json(Status, _send(settings, request, when_stopped))


def cutover(settings: TaskSettings) -> Cutover:
    """Raises unless the targets have every row. What it could not do after that is in the report."""
    application_targets(settings)
    if why := why_source_is_gone(settings):
        return cut_over_without_source(settings, why)
    return from_json(Cutover, _send(settings, {"command": "cutover"}))


def purge(settings: TaskSettings, confirmed: bool) -> PurgeReport:
    """Unless it is confirmed, it only says what it would do."""
    if not confirmed:
        return offline.foresee_purge(settings)
    return from_json(PurgeReport, _send(settings, {"command": "purge"}))


def cycles(settings: TaskSettings, request: CycleRequest) -> CycleLists:
    """By target, newest first."""

    def when_stopped(_: command_socket.Request) -> str:
        return to_json(of_stopped_task(settings, request), CycleLists)

    return from_json(CycleLists, _send(settings, {"command": "cycles", "cycles": asdict(request)}, when_stopped))


def diagnose(settings: TaskSettings) -> Diagnosis:
    """Takes a few seconds."""

    def when_stopped(_: command_socket.Request) -> str:
        from tailrace.operations.diagnose.diagnose import diagnose_stopped

        return to_json(diagnose_stopped(settings, local_status(Home.of(settings)) or Status(settings.name)))

    return from_json(Diagnosis, _send(settings, {"command": "diagnose"}, when_stopped))


def exceptions(settings: TaskSettings, limit: int) -> ExceptionLists:
    """By target, the latest records of quarantined rows, as they were written."""

    def when_stopped(_: command_socket.Request) -> str:
        return to_json(offline.exceptions(settings, limit), ExceptionLists)

    return from_json(ExceptionLists, _send(settings, {"command": "exceptions", "limit": limit}, when_stopped))


def quarantined(settings: TaskSettings, page: Page) -> QuarantineReport:
    """Each quarantined row once, with whether it is mended."""

    def when_stopped(_: command_socket.Request) -> str:
        return to_json(offline.quarantined(settings, page))

    request = {"command": "quarantined", "page": asdict(page)}
    return from_json(QuarantineReport, _send(settings, request, when_stopped))


def retry_quarantined(settings: TaskSettings, page: Page) -> QuarantineReport:
    """Reads all unmended rows from the source again, also those of other pages, and then lists the page."""
    request = {"command": "retry_quarantined", "page": asdict(page)}
    return from_json(QuarantineReport, _send(settings, request))


def local_status(home: Home) -> Status | None:
    """From the running task, or else as it last reported. No database is asked."""
    if reply := command_socket.ask(home, {"command": "status"}, _STATUS_SECONDS):
        return from_json(Status, reply)
    return at_rest(saved) if (saved := saved_status(home)) else None


def status(settings: TaskSettings) -> Status:
    """Of a task that is not running here, the targets' own word counts."""
    found = local_status(Home.of(settings)) or Status(settings.name)
    if found.pid:
        return found
    targets = {}
    for name in settings.targets:
        known = found.targets.get(name, TargetStatus())
        try:
            with closing(create_target(settings, name)) as target:
                targets[name] = _of_stopped_target(settings, name, target, known)
        except TailraceError as error:
            targets[name] = replace(known, error=str(error))
    return replace(found, tags=settings.tags, targets=targets)


def _of_stopped_target(settings: TaskSettings, name: str, target: Target, known: TargetStatus) -> TargetStatus:
    status = TargetStatus.of(target.peek(), known.counts)
    for label, table in status.tables.items():
        if label in known.tables:
            table.withheld = known.tables[label].withheld
    if settings.targets[name].after_cycle and (failed := target.failed_cycles(MAX_FAILED)):
        status.failed_cycles = [record.id for record in failed]
        status.step_error = describe_failure(failed[0], name)
    return status
