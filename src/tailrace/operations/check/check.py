"""Gathers all that would keep a task from running, and what it would send where."""

from contextlib import ExitStack, closing
from dataclasses import dataclass, field

from tailrace.engine.mend.resend import when_sent_whole
from tailrace.engine.plan.building import build_first_plan
from tailrace.engine.plan.plan import Plan
from tailrace.engine.plan.preflight import require_same_source, source_findings, target_findings
from tailrace.engine.two_way.pairing import unpaired
from tailrace.model.errors import Problem, TailraceError
from tailrace.model.problems import grouped, is_needed, script
from tailrace.model.secrets import redact
from tailrace.model.settings import TaskSettings
from tailrace.model.target import Target
from tailrace.operations.check.exposure import Withheld, exposure_warnings, withheld_columns
from tailrace.operations.purge import foresee, warnings
from tailrace.operations.status.alerts import require_sendable
from tailrace.task_connectors import create_source, create_target


@dataclass(frozen=True)
class Findings:
    problems: list[Problem]
    tables: dict[str, dict[str, str]]
    """By target, where each table goes."""
    withheld: Withheld = field(default_factory=dict)
    sent_whole: dict[str, dict[str, str]] = field(default_factory=dict)
    """By target, the tables that it cannot give back to a mend, and when each is therefore sent to it whole."""

    @property
    def ready(self) -> bool:
        return all(problem.warning for problem in self.problems)

    @property
    def script(self) -> str:
        """Has all the statements that a DBA has to run."""
        return script(self.problems)

    def as_dict(self) -> dict[str, object]:
        groups = [
            _as_dict(group.first) | {"same_for": group.same_for, "likewise": list(map(redact, group.likewise))}
            for group in grouped(self.problems)
        ]
        return {
            "ready": self.ready,
            "problems": [_as_dict(problem) for problem in sorted(self.problems, key=is_needed, reverse=True)],
            "groups": groups,
            "script": self.script,
            "tables": self.tables,
            "withheld": self.withheld,
            "sent_whole": self.sent_whole,
        }


def _as_dict(problem: Problem) -> dict[str, object]:
    return {
        "message": redact(problem.message),
        "fix": redact(problem.fix),
        "statements": problem.statements,
        "table": problem.table,
        "target": problem.target,
        "warning": problem.warning,
        "automatic": problem.automatic,
    }


def check(settings: TaskSettings) -> Findings:
    require_sendable(settings)
    with ExitStack() as stack:
        source = stack.enter_context(closing(create_source(settings)))
        targets = {name: stack.enter_context(closing(create_target(settings, name))) for name in settings.targets}
        problems = []
        checkpoints = {}
        for name, target in targets.items():
            try:
                checkpoints[name] = target.peek()
            except TailraceError as error:
                problems.append(Problem(error.message, error.fix))
        try:
            plan = source_findings(source, build_first_plan(settings, source, targets, checkpoints))
            require_same_source(source.identity(), checkpoints)
        except TailraceError as error:
            if error.exit_status != 1:
                raise
            return Findings([Problem(error.message, error.fix), *problems], {})
        problems += [
            *plan.mistyped(checkpoints, source.awaited_tables()),
            *plan.problems,
            *unpaired(plan, targets, checkpoints),
        ]
        problems += target_findings(plan, targets, checkpoints)
        problems += warnings(foresee(plan, targets, checkpoints))
        sent_whole = {name: _sent_whole(plan, name, target) for name, target in targets.items()}
    tables = {
        target: {label: str(planned.shape.destination.name) for label, planned in planned.items() if planned.shape}
        for target, planned in plan.targets.items()
    }
    return Findings([*problems, *exposure_warnings(plan)], tables, withheld_columns(plan), sent_whole)


def _sent_whole(plan: Plan, name: str, target: Target) -> dict[str, str]:
    shapes = {label: planned.shape for label, planned in plan.targets[name].items() if planned.shape}
    unreadable = {label: shape for label, shape in shapes.items() if not target.reads_back(shape.destination)}
    return {label: when_sent_whole(shape) for label, shape in unreadable.items()}
