"""Work on a task's source and targets for which the task does not run."""

import logging
import secrets
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from tailrace.engine.local_files import Busy, Home
from tailrace.engine.plan.building import build_first_plan
from tailrace.engine.plan.preflight import moved_tables, owned, refusal, require_same_source, target_findings
from tailrace.engine.two_way.pairing import unpaired
from tailrace.migration.engines import create_application, create_schema_copy, runs_applications
from tailrace.model.checkpoint import Checkpoint
from tailrace.model.destination import Evolution
from tailrace.model.errors import TailraceError, UsageError
from tailrace.model.names import suggest
from tailrace.model.settings import TaskSettings
from tailrace.model.target import Target
from tailrace.operations.purge import PurgeReport, foresee
from tailrace.operations.quarantine import ExceptionLists, Page, QuarantineReport, list_rows
from tailrace.operations.unapplied import never_applied
from tailrace.task_connectors import create_source, create_target

log = logging.getLogger(__name__)


@contextmanager
def _targets(settings: TaskSettings) -> Iterator[dict[str, Target]]:
    with ExitStack() as stack:
        yield {name: stack.enter_context(closing(create_target(settings, name))) for name in settings.targets}


def take_over(target: Target) -> Checkpoint:
    """Opens the target as its new owner, which fences any copy of the task that still runs elsewhere."""
    return target.open(secrets.token_hex(16), False)


def chosen_targets(settings: TaskSettings, target: str | None) -> list[str]:
    if target and target not in settings.targets:
        raise UsageError(f"The task has no target {target}.", suggest(target, settings.targets))
    return [target] if target else list(settings.targets)


def exceptions(settings: TaskSettings, limit: int) -> ExceptionLists:
    with _targets(settings) as targets:
        return {name: target.exceptions(limit) for name, target in targets.items()}


def quarantined(settings: TaskSettings, page: Page) -> QuarantineReport:
    with _targets(settings) as targets:
        chosen = {name: targets[name] for name in chosen_targets(settings, page.target)}
        return list_rows(chosen, {name: target.peek() for name, target in chosen.items()}, page)


def foresee_purge(settings: TaskSettings) -> PurgeReport:
    with closing(create_source(settings)) as source, _targets(settings) as targets:
        checkpoints = {name: target.peek() for name, target in targets.items()}
        return foresee(build_first_plan(settings, source, targets, checkpoints), targets, checkpoints)


def create_tables(settings: TaskSettings) -> list[str]:
    """Makes the tables that the task does not own yet. It does not claim them, so rows put there stay protected."""
    made = []
    with Home.of(settings).locked(), closing(create_source(settings)) as source, _targets(settings) as targets:
        checkpoints = {name: target.peek() for name, target in targets.items()}
        plan = build_first_plan(settings, source, targets, checkpoints)
        require_same_source(source.identity(), checkpoints)
        problems = [
            *plan.mistyped(checkpoints, source.awaited_tables()),
            *plan.problems,
            *unpaired(plan, targets, checkpoints),
        ]
        problems += target_findings(plan, targets, checkpoints, adopting=True)
        if blocking := [problem for problem in problems if not problem.warning]:
            raise refusal(blocking)
        for name, target in targets.items():
            states = take_over(target).tables
            ours = owned(states)
            if settings.targets[name].copy_schema:
                tables = moved_tables(plan, name, states)
                with closing(create_schema_copy(settings, name)) as schema_copy:
                    problems = schema_copy.before_load(tables, {moved.name for moved in tables if not moved.owned})
                if problems:
                    raise refusal(problems)
            for planned in plan.targets[name].values():
                if planned.shape and planned.shape.destination.name not in ours:
                    target.evolve(Evolution(None, planned.shape.destination))
                    made.append(f"{planned.shape.destination.name} on {name}")
    return made


def drop(settings: TaskSettings) -> dict[str, list[str]]:
    """Names what was `removed`, and what the targets lack and was therefore `never_applied`. Their rows stay."""
    home = Home.of(settings)
    try:
        with home.locked(), closing(create_source(settings)) as source, _targets(settings) as targets:
            identity = source.identity()
            lacking = []
            for name, target in targets.items():
                lacking += never_applied(settings, name, target, identity)
            removed = source.drop()
            for name, target in targets.items():
                checkpoint = target.peek()
                if checkpoint.source == identity:
                    _forget(settings, name, target, checkpoint)
                    removed.append(f"the position on target {name}")
                elif checkpoint.source:
                    log.warning(
                        "The position on target %s is from another source, %s, and stays.", name, checkpoint.source
                    )
            shutil.rmtree(home.folder)
    except Busy:
        raise TailraceError("The task is running.", "Stop it first.") from None
    return {"removed": [*removed, "local files"], "never_applied": lacking}


def _forget(settings: TaskSettings, name: str, target: Target, checkpoint: Checkpoint) -> None:
    take_over(target)
    if runs_applications("target", settings.targets[name].url):
        with closing(create_application(settings, name)) as application:
            application.forget_notes()
    target.forget()
    for state in checkpoint.tables.values():
        if state.destination and state.residues:
            columns = ", ".join(residue.column for residue in state.residues)
            log.warning("%s on %s was not purged of %s.", state.destination.name, name, columns)
