"""One thread per target: it opens the target, and decides when the next cycle is due and how far it goes."""

import math
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future
from dataclasses import replace
from typing import TypeVar

from tailrace.engine.after_cycle.queue import StepQueue
from tailrace.engine.apply.cycle import CycleRunner
from tailrace.engine.apply.requests import Call, CatchUp
from tailrace.engine.apply.schema_keeper import SchemaKeeper
from tailrace.engine.apply.session import Session, StartOverride, start_over
from tailrace.engine.apply.status import ApplierStatus
from tailrace.engine.apply.waiting_tables import WaitingTables
from tailrace.engine.context import Context
from tailrace.engine.load.scheduler import LoadScheduler
from tailrace.engine.mend.scheduler import MendScheduler
from tailrace.engine.plan.preflight import require_same_source
from tailrace.engine.runtime import Retry
from tailrace.engine.tables.checkpoints import Checkpoints
from tailrace.engine.tables.evolving import finish_evolutions
from tailrace.engine.tables.review import review
from tailrace.engine.tables.table_states import TableStates
from tailrace.engine.tuning.cycles import Tuner
from tailrace.engine.tuning.meter import Meter
from tailrace.engine.tuning.parallelism import LoadParallelism
from tailrace.model.checkpoint import Counts
from tailrace.model.errors import (
    Fenced,
    Gap,
    Side,
    Stopped,
    TableError,
    TailraceError,
    Transient,
    UsageError,
    arising_at,
)
from tailrace.model.position import Position
from tailrace.model.scope import Doubt, Scope
from tailrace.model.target import Target

Answer = TypeVar("Answer")

_IDLE_SECONDS = 0.05
_LONGEST_PAUSE = 1.0
_LOADING_PAUSE = 0.25
_CHOICES_SECONDS = 0.25


class Applier:
    """Other threads read `status` and `meter`, and call the methods that come before `run`."""

    def __init__(
        self, name: str, target: Target, context: Context, override: StartOverride, totals: Mapping[str, Counts]
    ) -> None:
        self.name = name
        self.target = target
        self.status = ApplierStatus(totals=totals)
        self.meter = Meter()
        self._context = context
        self._override = override
        self._totals = totals
        self._tuner = Tuner(name, context.watcher.tuning, target.replaces_unseen)
        self._parallelism = LoadParallelism(name, context.watcher.tuning)
        self._owner = secrets.token_hex(16)
        self._retry = Retry(context.runtime, f"Target {name}", Side.TARGET, name)
        self._mailbox: deque[Call] = deque()
        self._alarm = threading.Event()
        self._retired = threading.Event()
        self._catch_ups: list[CatchUp] = []
        self._schema_waiters: list[Future[None]] = []
        self._committed_at = time.monotonic()
        self._choices_at = 0.0
        context.spool.advance(self, None)
        context.spool.listeners[self] = self.wake

    @property
    def is_retired(self) -> bool:
        """The target has left the task, so no request will be answered any more."""
        return self._retired.is_set()

    def wake(self) -> None:
        self._alarm.set()

    def retire(self) -> None:
        self._retired.set()
        self.wake()

    def ask(self, work: Callable[[Session], Answer]) -> "Future[Answer]":
        """Has the applier's own thread do something between two cycles. A lost connection makes it start again."""
        answer: Future[Answer] = Future()
        self._mailbox.append(Call(work, answer))
        self.wake()
        return answer

    def reload(self, names: Collection[str], mark: str, where: str = "") -> "Future[None]":
        """Puts these tables in doubt, or their rows that meet the condition. `mark` is where the log ends now."""

        def doubt(session: Session) -> None:
            states = session.states
            scopes = {name: _asked_scope(states, name, where) for name in names}
            for name, scope in scopes.items():
                session.loads.start_again(name)
                states.reload(name, Doubt("a reload was asked for", scope, mark, may_remove=not where, asked=True))
            session.checkpoints.save()

        return self.ask(doubt)

    def catch_up(self, mark: str, names: Collection[str] | None) -> "Future[None]":
        """No window holds that mark back. See `CatchUp`."""
        request = CatchUp(mark, names)
        self.ask(lambda _: self._catch_ups.append(request))
        return request.answer

    def build_schema(self) -> "Future[None]":
        """Is answered once `copy_schema` has built what it builds after the load."""
        answer: Future[None] = Future()
        self.ask(lambda _: self._schema_waiters.append(answer))
        return answer

    def run(self) -> None:
        try:
            while True:
                try:
                    self._serve(self._open())
                except Transient as error:
                    self.status = replace(self.status, connected=False, loads={})
                    self._back_off(self._retry.failed(error))
        except TailraceError:
            if not self.is_retired:
                raise
        finally:
            self._retry.connected()
            if self.is_retired:
                self._context.spool.leave(self)
                self.target.close()

    def _require_wanted(self) -> None:
        self._context.runtime.sleep()
        if self.name not in self._context.watcher.plan.targets:
            self._retired.set()
        if self.is_retired:
            raise Stopped

    def _back_off(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            self._require_wanted()
            self._context.runtime.sleep(_IDLE_SECONDS)

    # Opening the target.

    def _await_safe_plan(self) -> None:
        """A target that was down when the plan was made may turn out to be the source itself."""
        watcher = self._context.watcher
        version = watcher.plan.loops.meet(self.target)
        if watcher.plan.loops_version < version:
            watcher.request()
        while watcher.plan.loops_version < version:
            self._back_off(_IDLE_SECONDS)

    def _open(self) -> Session:
        context = self._context
        self._await_safe_plan()
        checkpoints = Checkpoints(self.target, self.target.open(self._owner, self.status.has_opened))
        self.status = replace(self.status, has_opened=True)
        new_position = self._enter_spool(checkpoints)
        plan = context.watcher.plan
        self._require_wanted()
        states = TableStates(self.name, checkpoints, plan)
        finish_evolutions(states, may_wait=new_position is None)
        if new_position:
            start_over(states, context, new_position, self._override)
        loads = LoadScheduler(states, context, self._parallelism, self.wake, self)
        mends = MendScheduler(states, context, self.wake)
        steps = StepQueue(plan.settings, self.name, checkpoints, context.runtime, self.wake, context.step_runs)
        schema = SchemaKeeper(states, context, lambda mark: self.catch_up(mark, None))
        cycles = CycleRunner(states, loads, mends, steps, schema, context, self.meter, self._tuner)
        schema.before_review(plan)
        review(states, plan, context.source)
        if checkpoints.dirty:
            checkpoints.save()
        self._override = StartOverride()
        self._retry.connected()
        waiting_tables = WaitingTables(states, context, self.wake)
        return Session(checkpoints, states, loads, mends, steps, cycles, waiting_tables, schema)

    def _enter_spool(self, checkpoints: Checkpoints) -> Position | None:
        """Returns where the target has to start over, or None if it goes on from its own position."""
        stored = checkpoints.committed
        if self._override.position or not stored.position:
            return self._context.spool.enter(self, self._override.position)
        require_same_source(self._context.identity, {self.name: stored})
        if not self.status.position:
            with arising_at(Side.SOURCE):
                self._context.source.require_history(stored.position)
        needed = stored.oldest_position
        position = self._context.spool.enter(self, needed)
        if position == needed:
            return None
        if self.status.position:
            raise Gap(f"Target {self.name} has gone back to position {needed}, and that log has been released.")
        return position

    # The turns of a session.

    def _serve(self, session: Session) -> None:
        try:
            self._publish(session, idle=True)
            while True:
                self._alarm.clear()
                self._require_wanted()
                pause = self._turn(session)
                if pause > 0 and not self._alarm.wait(min(pause, _IDLE_SECONDS)):
                    self.target.idle()
                    self._alarm.wait(pause - _IDLE_SECONDS)
        finally:
            self.status = replace(self.status, step_failure=session.steps.failure)
            session.close()

    def _turn(self, session: Session) -> float:
        """Does what is due, and returns how long nothing more will be."""
        checkpoints = session.checkpoints
        # A request may rely on a plan that was made before it, so the requests are counted before the plan is read.
        requests = len(self._mailbox)
        reading = self._context.watcher.reading
        if reading.plan is not session.states.plan:
            self._require_wanted()
            session.steps.settings = reading.plan.settings
            session.schema.before_review(reading.plan)
            review(session.states, reading.plan, self._context.source)
        for _ in range(requests):
            self._answer_next(session)
        position = checkpoints.draft.position
        assert position
        session.schema.before_loads()
        session.loads.poll(position.mark)
        session.schema.poll(self._schema_waiters)
        session.waiting_tables.poll()
        session.mends.poll(position)
        session.steps.advance()
        if reading.read_at <= session.cycles.review_after or session.steps.blocking:
            pause = _LONGEST_PAUSE
        else:
            pause = self._run_due_cycle(session, position)
        if checkpoints.dirty and pause:
            checkpoints.save()
        self._publish(session, idle=pause > 0)
        self._answer_catch_ups(session)
        return min(pause, _LOADING_PAUSE) if session.states.loading or session.states.doubted else pause

    def _answer_next(self, session: Session) -> None:
        call = self._mailbox[0]
        try:
            answer = call.work(session)
            self._publish(session, idle=False)
            call.answer.set_result(answer)
        except Transient:
            # The request stays in the mailbox for the next session.
            raise
        except TailraceError as error:
            call.answer.set_exception(error)
            if isinstance(error, Fenced):
                raise
        self._mailbox.popleft()

    def _answer_catch_ups(self, session: Session) -> None:
        checkpoint = session.checkpoints.committed
        is_settled = not session.checkpoints.dirty and session.states.plan is self._context.watcher.plan
        for request in list(self._catch_ups):
            if is_settled:
                request.note(checkpoint)
            if request.last_cycle is not None and session.steps.are_done_through(request.last_cycle):
                self._catch_ups.remove(request)
                request.answer.set_result(None)

    def _publish(self, session: Session, idle: bool) -> None:
        checkpoint = session.checkpoints.committed
        if checkpoint is not self.status.checkpoint:
            # The spool, and so the source, can forget what every table of this target now has.
            self._context.spool.advance(self, checkpoint.oldest_position)
        choices = self.status.choices
        if idle or time.monotonic() - self._choices_at > _CHOICES_SECONDS:
            choices = (*self._tuner.choices(), self._parallelism.choice())
            self._choices_at = time.monotonic()
        self.status = ApplierStatus(
            checkpoint=checkpoint,
            has_opened=True,
            connected=True,
            window=session.states.policy.window,
            totals=self._totals,
            loads=session.loads.progress(),
            step_failure=session.steps.failure,
            failed_cycles=session.steps.failed_cycles,
            waits_for_step=session.steps.blocking,
            choices=choices,
        )

    # Choosing the next cycle.

    def _run_due_cycle(self, session: Session, position: Position) -> float:
        """Returns 0 if it tried a cycle, and otherwise the seconds until one may be due."""
        if self._catch_up_held(session, position):
            return 0
        window = session.states.policy.window
        end = self._context.spool.reach(position, math.inf if window else self._tuner.cycle_bytes, None)
        ready = session.loads.ready()
        instalments = [load for load in ready if load.instalment]
        if passed := [load for load in instalments if load.mark <= position.mark]:
            # A cycle without the log's changes is short, so the target can commit it at once.
            self._count(session.cycles.run(position, position, session.loads.prepare_to_join(passed[:1])))
            return 0
        loads = [load for load in ready if load.mark <= end.mark and not load.instalment]
        mends = session.mends.ready(end.mark)
        awaited = [*(request.mark for request in self._catch_ups), *session.mends.awaited_marks()]
        awaited += [load.mark for load in instalments]
        is_awaited = any(position.mark < mark <= end.mark for mark in awaited)
        if not loads and not mends and not is_awaited:
            pause = _LONGEST_PAUSE if end == position else self._seconds_until_due(position, window)
            if pause > 0:
                return min(pause, _LONGEST_PAUSE)
        started_at = time.monotonic()
        if self._count(session.cycles.run(position, end, session.loads.prepare_to_join(loads), mends)):
            self._committed_at = started_at
        return 0

    def _seconds_until_due(self, position: Position, window: float) -> float:
        spool = self._context.spool
        first = spool.first_after(position.mark)
        if first is None:
            return self._committed_at + self.target.heartbeat - time.monotonic()
        return first.due(window) - time.time() if window and not spool.full else 0

    def _catch_up_held(self, session: Session, position: Position) -> bool:
        """Gives a cycle to the held tables that are furthest behind and no longer wait. Returns whether it did."""
        states = session.states
        standing = {name: at for name in states.held - states.waiting if (at := states.state(name).held_at)}
        if not standing:
            return False
        start = min(standing.values())
        end = self._context.spool.reach(start, self._tuner.cycle_bytes, position.mark)
        if end == start and start < position:
            # After a restart, capture has yet to read that part of the log again.
            return False
        self._count(session.cycles.run(start, end, held=[name for name, at in standing.items() if at == start]))
        return True

    def _count(self, counts: Mapping[str, Counts] | None) -> bool:
        """Adds a cycle's counts to the totals. Returns whether that cycle committed."""
        if counts is None:
            return False
        self._retry.progressed()
        totals = dict(self._totals)
        for name, added in counts.items():
            totals[name] = replace(totals.get(name) or Counts())
            totals[name].add(added)
        self._totals = totals
        return True


def _asked_scope(states: TableStates, name: str, where: str) -> Scope:
    if not where:
        return Scope()
    from tailrace.shape.conditions import scope_of

    route = states.routes.get(name)
    if route is None or not states.policy.mends:
        why = f"is {states.state(name).phase}" if route is None else "is replicated both ways"
        raise UsageError(f"{name} {why} on {states.target}, so only all of it can be reloaded.", "Leave --where out.")
    try:
        return scope_of(where, route.shape)
    except TableError as error:
        raise UsageError(error.message, error.fix) from error
