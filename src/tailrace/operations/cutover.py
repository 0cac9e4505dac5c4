"""Makes the targets ready for the application, once they have all that the source has committed."""

import re
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace

from tailrace.drivers.error_codes import without_names
from tailrace.engine.local_files import Home
from tailrace.engine.plan.preflight import moved_tables, owned
from tailrace.engine.task import Task
from tailrace.migration.application import Application, Counter
from tailrace.migration.contract import Left, SchemaCopy
from tailrace.migration.drift import drift
from tailrace.migration.engines import create_application, create_schema_copy, runs_applications
from tailrace.migration.names import Names
from tailrace.migration.sequences import SequenceSetter
from tailrace.model.destination import Mode
from tailrace.model.errors import TailraceError, Transient, UsageError
from tailrace.model.secrets import redact
from tailrace.model.settings import TargetSettings, TaskSettings
from tailrace.operations.source_watch import SourceWatch
from tailrace.operations.unapplied import incomplete_tables, require_started
from tailrace.task_connectors import create_source, create_target

QUIET_SECONDS = 2.0
"""The source counts as stopped once it has committed nothing for this long."""

_NO_DATABASE = re.compile(r'database ".*" does not exist|Unknown database|No such file')
_STILL_THERE = re.compile(
    r"too many|connection slots|max_user_connections|has exceeded|is blocked|database system is|standby|TLS files",
    re.IGNORECASE,
)
"""The server is busy, restarting or failing over, or we have not even tried to reach it."""
_NOT_CAUGHT_UP = (
    "the task's last run did not end by catching up. If the source can be brought back, run `cutover` again then"
)


@dataclass
class TargetCutover:
    sequences: dict[str, int]
    """Each of these gives this number next."""
    left: list[Left]
    drift: list[str] = field(default_factory=list)


@dataclass
class Cutover:
    targets: dict[str, TargetCutover]
    source_gone: str = ""
    """This says why the source could not be asked, so that its last changes may be missing."""
    complete: bool = True
    """Nothing has failed. What is left on purpose, and drift, are for the user to judge."""

    def __post_init__(self) -> None:
        for target in self.targets.values():
            target.left = [replace(left, why=redact(left.why)) for left in target.left]
        self.complete = not any(left.failed for target in self.targets.values() for left in target.left)

    def lines(self) -> list[str]:
        lines = []
        for name, target in self.targets.items():
            lines += [f"{name}: {sequence} gives {value} next." for sequence, value in target.sequences.items()]
            for left in target.left:
                verdict = "Failed" if left.failed else "Not copied"
                lines.append(f"{name}: {verdict}: {left.what}: {left.why.rstrip('.')}.")
            lines += [f"{name}: Drift: {difference}." for difference in target.drift]
        return [*lines, self._verdict()]

    def _verdict(self) -> str:
        if self.source_gone:
            return (
                f"The source is gone. {self.source_gone.rstrip('.')}.\nIts last changes may be missing, and sequences "
                "were set from the rows alone, so the numbers of deleted rows can come again."
            )
        if not self.complete:
            return "The cutover is not complete. Mend what has failed, and run `cutover` again."
        if any(target.left or target.drift for target in self.targets.values()):
            return "Every row has arrived. Go through what is listed above before the application moves."
        return "Every row has arrived, and the application can move."


def application_targets(settings: TaskSettings) -> list[str]:
    names = [name for name, target in settings.targets.items() if runs_applications("target", target.url)]
    if not names:
        raise UsageError("No target of this task has sequences to advance.", "`cutover` is for PostgreSQL and MySQL.")
    return names


def why_source_is_gone(settings: TaskSettings) -> str:
    """Returns nothing if the source answers. One that refuses the login is not gone, so that is raised."""
    try:
        with closing(create_source(settings)) as source:
            source.identity()
    except TailraceError as error:
        is_absent = isinstance(error, Transient) or _NO_DATABASE.search(error.message)
        if not is_absent or _STILL_THERE.search(without_names(error.message)):
            raise
        return redact(error.message)
    return ""


def cut_over_without_source(settings: TaskSettings, why: str) -> Cutover:
    checkpoints = {}
    for name in application_targets(settings):
        with closing(create_target(settings, name)) as target:
            checkpoints[name] = target.peek()
            require_started(name, checkpoints[name])
    done = {}
    for name, checkpoint in checkpoints.items():
        # Nothing can bring these rows any more, so the rest is done all the same.
        left = [Left("rows", line, failed=True) for line in incomplete_tables(checkpoint)]
        if Home.of(settings).behind.exists():
            left.append(Left("the source's last changes", _NOT_CAUGHT_UP, failed=True))
        if settings.targets[name].copy_schema:
            with closing(create_schema_copy(settings, name)) as schema_copy:
                left += schema_copy.cutover_without_source()
        with closing(create_application(settings, name)) as application:
            names = Names(application, owned(checkpoint.tables))
            setter = SequenceSetter(application, names, _is_shared(settings.targets[name]))
            sequences = setter.guess("the source is gone")
        done[name] = TargetCutover(sequences.next_values, left + sequences.left)
    return Cutover(done, why)


def cut_over(task: Task) -> Cutover:
    with ExitStack() as stack:
        source = None
        if runs_applications("source", task.settings.source.url):
            source = stack.enter_context(closing(create_application(task.settings, None)))
        watch = SourceWatch(task, source, application_targets(task.settings))
        before = watch.catch_up()
        _pause()
        watch.require_still(before)
        copies = _schema_copies(task, watch.targets, stack)
        stack.enter_context(watch.holding_stream())
        try:
            done = {name: _finish(task, name, copies.get(name), source, before.counters) for name in watch.targets}
            watch.require_nothing_new(before)
        except TailraceError:
            # The application stays on the source for now, so the stream has to be able to go on.
            for schema_copy in copies.values():
                schema_copy.reopen()
            raise
    return Cutover(done)


def _pause() -> None:
    time.sleep(QUIET_SECONDS)


def _schema_copies(task: Task, names: Sequence[str], stack: ExitStack) -> dict[str, SchemaCopy]:
    task.build_schemas()
    copies = {}
    for name in names:
        if task.settings.targets[name].copy_schema:
            stack.enter_context(task.context.schema_locks[name])
            copies[name] = stack.enter_context(closing(create_schema_copy(task.settings, name)))
    return copies


def _finish(
    task: Task, name: str, schema_copy: SchemaCopy | None, source: Application | None, counters: Sequence[Counter]
) -> TargetCutover:
    settings = task.settings.targets[name]
    tables = moved_tables(task.context.watcher.plan, name, task.appliers[name].status.checkpoint.tables)
    left = schema_copy.cutover(tables) if schema_copy else []
    differences = []
    with closing(create_application(task.settings, name)) as target:
        names = Names(target, [moved.name for moved in tables], tables)
        setter = SequenceSetter(target, names, _is_shared(settings))
        sequences = setter.follow(counters) if source else setter.guess("this kind of source does not show sequences")
        if source and not schema_copy and settings.mode in (None, Mode.MIRROR):
            differences = drift(source, target, names)
            left += [Left(what, "the log does not carry them") for what in source.unlogged_data()]
    return TargetCutover(sequences.next_values, left + sequences.left, differences)


def _is_shared(settings: TargetSettings) -> bool:
    return bool(settings.origin_column or settings.on_conflict)
