"""Sets a task up as one direction of two-way replication, and notices one that should be."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from functools import cache

from tailrace.engine.plan.plan import Plan
from tailrace.model import connector
from tailrace.model.checkpoint import Checkpoint
from tailrace.model.connector import Endpoint
from tailrace.model.errors import Problem, TailraceError
from tailrace.model.position import Position
from tailrace.model.schema import TableName
from tailrace.model.settings import TaskSettings
from tailrace.model.source import Source
from tailrace.model.target import Target


@contextmanager
def _other_way(role: connector.Role, url: str, settings: TaskSettings) -> Iterator[Source | Target]:
    found = connector.find(role, connector.scheme_of(url))
    with closing(found.create(Endpoint(url, found.options(), settings.name, role, settings.folder))) as end:
        yield end


def source_site(settings: TaskSettings) -> str:
    """Makes the messages table on the source too, so that it is in the log before the other direction writes it."""
    if not any(target.on_conflict for target in settings.targets.values()):
        return ""
    with _other_way("target", settings.source.url, settings) as source:
        assert isinstance(source, Target)
        return source.site()


def unpaired(plan: Plan, targets: Mapping[str, Target], checkpoints: Mapping[str, Checkpoint]) -> list[Problem]:
    """Tables that would go back to where they came from, though one of the two tasks has no `on_conflict`."""
    problems = []
    for name, checkpoint in checkpoints.items():
        if not checkpoint.position and targets[name].two_way and plan.same_engine(name):
            # A role that may not read the control tables cannot be told.
            with suppress(TailraceError):
                problems += _unpaired(plan, name, targets[name])
    return problems


def _unpaired(plan: Plan, name: str, target: Target) -> list[Problem]:
    wanted = plan.settings.targets[name]
    if not (fed := _fed_tables(plan, name, target)):
        return []
    with _other_way("source", wanted.url, plan.settings) as other:
        assert isinstance(other, Source)
        # A task with `on_conflict` makes the table of messages on its source.
        if wanted.on_conflict and other.messages():
            return []
        # Databases on two MySQL servers have the same identity if they have the same name.
        identity = other.identity()
        recognises = cache(lambda mark, resume: other.recognises(Position(mark, resume)))
        back = [table for table, (sender, at) in fed.items() if sender == identity and recognises(at.mark, at.resume)]
    fix = "Set `on_conflict` on the target of both tasks: {latest: COLUMN}, source_wins or target_wins."
    if wanted.on_conflict:
        fix += " Start the other task with it first."
    return [Problem(f"{table} comes from target {name}, so this is two-way.", fix) for table in back]


def _fed_tables(plan: Plan, name: str, target: Target) -> dict[TableName, tuple[str, Position]]:
    """The source's tables that another task writes, and that this target already has. See `Target.feeders`."""
    with _other_way("target", plan.settings.source.url, plan.settings) as source:
        assert isinstance(source, Target)
        # Where there are no schemas, a task knows its tables by the schema of its own source.
        feeders = {table if table in plan.catalog else table.name: by for table, by in source.feeders().items()}
    fed = []
    for planned in plan.targets[name].values():
        feeder = feeders.get(planned.table.name) or feeders.get(planned.table.name.name)
        if planned.shape and feeder:
            fed.append((planned.shape, feeder))
    existing = target.occupancy([shape.destination for shape, _ in fed]) if fed else {}
    return {shape.table.name: feeder for shape, feeder in fed if shape.destination.name in existing}
