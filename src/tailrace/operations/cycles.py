"""Lists a task's cycles, and replays or dismisses their steps."""

from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import closing
from dataclasses import dataclass

from tailrace.engine.after_cycle.queue import StepQueue
from tailrace.engine.local_files import Home
from tailrace.engine.runtime import Runtime
from tailrace.engine.tables.checkpoints import Checkpoints
from tailrace.model.checkpoint import CycleRecord
from tailrace.model.errors import TailraceError, UsageError
from tailrace.model.settings import TaskSettings
from tailrace.model.target import Target
from tailrace.operations.offline import chosen_targets, take_over
from tailrace.operations.running_task import RunningTask
from tailrace.task_connectors import create_target

CycleLists = dict[str, list[CycleRecord]]

_PATIENCE_SECONDS = 3


@dataclass(frozen=True)
class CycleRequest:
    limit: int = 20
    target: str | None = None
    through: int | None = None
    """The list starts at this cycle."""
    failed: bool = False
    """Only the cycles with a failed step are listed."""
    replay: int | None = None
    """This cycle's steps are run again first, and the list starts there."""
    dismiss: int | None = None
    """The failed cycles up to this one are first dismissed."""

    @property
    def acts(self) -> bool:
        return self.replay is not None or self.dismiss is not None

    def targets(self, settings: TaskSettings) -> list[str]:
        names = chosen_targets(settings, self.target)
        if self.acts:
            names = [name for name in names if settings.targets[name].after_cycle] or names[:1]
            if len(names) > 1:
                fix = f"Choose one with --target: {', '.join(names)}."
                raise UsageError("Each target numbers its own cycles.", fix)
        return names

    def act(self, steps: StepQueue) -> "Future[None] | None":
        """Returns the replay, if there is one."""
        if self.dismiss is not None:
            steps.dismiss(self.dismiss)
        return None if self.replay is None else steps.replay(self.replay)

    def read(self, target: Target) -> list[CycleRecord]:
        through = self.through if self.replay is None else self.replay
        return target.failed_cycles(self.limit, through) if self.failed else target.cycles(self.limit, through)


def of_running_task(task: RunningTask, request: CycleRequest) -> CycleLists:
    if request.acts:
        task.refresh()
    found = {}
    for name in request.targets(task.settings):
        if name not in task.appliers and not request.acts:
            # The task is still starting, or has yet to follow an edit.
            with closing(create_target(task.settings, name)) as target:
                found[name] = request.read(target)
            continue
        applier = task.appliers[name]
        if request.acts:
            replay = task.result(applier, applier.ask(lambda session: request.act(session.steps)))
            if replay:
                task.result(applier, replay)
        found[name] = _read_beside(task, name, applier.target, request.read)
    return found


def _read_beside(
    task: RunningTask, name: str, target: Target, read: Callable[[Target], list[CycleRecord]]
) -> list[CycleRecord]:
    """Does not go through the applier, which may be waiting for a lock. If the reading waits too, says for whom."""
    answer: Future[list[CycleRecord]] = Future()
    abandoned = False

    def work() -> None:
        # Readings take turns, so that those that were given up on do not each hold a connection.
        with task.reading_cycles[name]:
            try:
                answer.set_result([] if abandoned else read(target))
            except Exception as error:
                answer.set_exception(error)

    task.runtime.spawn(f"cycles {name}", work)
    while not wait([answer], _PATIENCE_SECONDS).done:
        task.runtime.sleep()
        obstacle = target.obstacle()
        if obstacle and not answer.done():
            abandoned = True
            fix = " ".join([obstacle.fix, *obstacle.statements])
            raise TailraceError(f"The cycles of {name} cannot be read now. {obstacle.message}", fix)
    return answer.result()


def of_stopped_task(settings: TaskSettings, request: CycleRequest) -> CycleLists:
    found = {}
    for name in request.targets(settings):
        with closing(create_target(settings, name)) as target:
            if request.acts:
                with Home.of(settings).locked():
                    _act_alone(settings, name, target, request)
            found[name] = request.read(target)
    return found


def _act_alone(settings: TaskSettings, name: str, target: Target, request: CycleRequest) -> None:
    runtime = Runtime()
    checkpoints = Checkpoints(target, take_over(target))
    steps = StepQueue(settings, name, checkpoints, runtime, lambda: None, {})
    replay = request.act(steps)

    def done() -> bool:
        steps.advance()
        return not steps.pending

    try:
        if replay:
            runtime.wait_for(done)
    finally:
        runtime.stopping.set()
