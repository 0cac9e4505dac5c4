"""Sets a task up as one direction of two-way replication, and notices one that should be."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress

from tailrace.engine.plan import Plan
from tailrace.model import connector
from tailrace.model.checkpoint import Checkpoint
from tailrace.model.connector import Endpoint
from tailrace.model.errors import Problem, TailraceError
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
    """Tables that would go back to where they came from, on targets without `on_conflict`."""
    settings, problems = plan.settings, []
    for name, checkpoint in checkpoints.items():
        wanted = settings.targets[name]
        if wanted.on_conflict or checkpoint.position or not targets[name].two_way or not plan.same_engine(name):
            continue
        # A role that may not read the control tables cannot be told.
        with suppress(TailraceError):
            with _other_way("target", settings.source.url, settings) as source:
                assert isinstance(source, Target)
                feeders = source.feeders()
            senders = {table.name: identity for table, identity in feeders.items()}
            shapes = [p.shape for p in plan.targets[name].values() if p.shape and p.table.name.name in senders]
            if existing := targets[name].occupancy([shape.destination for shape in shapes]) if shapes else {}:
                with _other_way("source", wanted.url, settings) as target:
                    assert isinstance(target, Source)
                    identity = target.identity()
                back = [s for s in shapes if s.destination.name in existing and senders[s.table.name.name] == identity]
                fix = "Set `on_conflict` on the target of both tasks: {latest: COLUMN}, source_wins or target_wins."
                problems += [
                    Problem(f"{s.table.name} comes from target {name}, so this is two-way.", fix) for s in back
                ]
    return problems
