"""Follows edits to a running task's file, and refuses those that would do harm."""

import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from tailrace.engine.plan.building import build_plan
from tailrace.engine.plan.plan import Plan
from tailrace.engine.plan.preflight import refusal, source_findings
from tailrace.model.checkpoint import Checkpoint
from tailrace.model.errors import TailraceError, Transient, UsageError
from tailrace.model.secrets import current
from tailrace.model.settings import EndpointSettings, TaskSettings
from tailrace.model.source import Source
from tailrace.model.target import Target
from tailrace.task_connectors import create_target
from tailrace.taskfile import MAX_BYTES, parse_task

log = logging.getLogger(__name__)


class TaskFileWatcher:
    def __init__(self, settings: TaskSettings, source: Source, check: Callable[[TaskSettings], None]) -> None:
        self._path: Path | None = settings.path
        self._source = source
        self._check = check
        self._accepted = settings.content
        self._seen = settings.content
        self._refused: tuple[bytes, Plan] | None = None
        self.error = ""

    def poll(
        self, plan: Plan, targets: Mapping[str, Target], checkpoints: Mapping[str, Checkpoint], patient: bool
    ) -> tuple[TaskSettings, dict[str, Target]] | None:
        """New settings with their targets. If `patient`, the file must read the same twice, as it may be half saved."""
        previous = self._seen
        if self._path:
            with suppress(OSError), self._path.open("rb") as file:
                self._seen = file.read(MAX_BYTES + 1)
        content = self._seen
        if content == self._accepted:
            self.error = ""
            self._refused = None
        if not self._path or content == self._accepted or (patient and content != previous):
            return None
        # A refused edit gets another chance whenever the source's tables change.
        if self._refused and self._refused[0] == content and self._refused[1] is plan:
            return None
        try:
            edited = self._vet(parse_task(content, self._path), plan, targets, checkpoints)
        except Transient:
            raise
        except TailraceError as error:
            message = f"The edit to {self._path.name} is refused, and the old settings stay. {error}"
            if message != self.error:
                log.error("%s", message)
            self.error = message
            self._refused = (content, plan)
            return None
        self._accepted = content
        self.error = ""
        log.info("Following the edit to %s.", self._path.name)
        return edited

    def _vet(
        self, new: TaskSettings, plan: Plan, targets: Mapping[str, Target], checkpoints: Mapping[str, Checkpoint]
    ) -> tuple[TaskSettings, dict[str, Target]]:
        old = plan.settings
        self._check(new)
        if new.name != old.name or not _same_endpoint(new.source, old.source):
            raise UsageError("A running task cannot change its name or its source.", "Stop it and start it again.")
        if _conflict_rules(old) != _conflict_rules(new):
            raise UsageError("A running task cannot change `on_conflict`.", "Stop it and start it again.")
        kept = {
            name for name in new.targets if name in targets and _same_endpoint(new.targets[name], old.targets[name])
        }
        targets = {name: targets[name] if name in kept else create_target(new, name) for name in new.targets}
        drafted = build_plan(new, self._source.tables(), targets, plan)
        known = {*plan.problems, *drafted.rule_warnings}
        mistakes = [
            *drafted.mistyped(checkpoints, self._source.awaited_tables()),
            *(p for p in drafted.problems if p not in known),
        ]
        # A new table that is not ready is only suspended, but one that streams must not be made unready.
        sound = {str(planned.table.name) for planned in plan.planned if not planned.problems}
        found = source_findings(self._source, drafted).source_problems
        mistakes += [problem for problem in found if problem.table in sound and not problem.warning]
        if mistakes:
            raise refusal(mistakes)
        return new, dict(targets)


def _conflict_rules(settings: TaskSettings) -> dict[str, object]:
    return {name: target.on_conflict for name, target in settings.targets.items() if target.on_conflict}


def _same_endpoint(one: EndpointSettings, other: EndpointSettings) -> bool:
    """A secret that has been rotated in its file makes no other endpoint."""
    return current(one.url) == current(other.url) and current(one.model_extra) == current(other.model_extra)
