"""Verifies one table on one target, a range of keys at a time, and repairs what differs if that is asked for."""

import hashlib
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta

from tailrace.engine.apply.applier import Applier
from tailrace.engine.apply.session import Session
from tailrace.engine.mend.step import compared_columns
from tailrace.engine.tables.doubts import scope_of_keys
from tailrace.engine.tables.route import Route
from tailrace.model.batch import Rows
from tailrace.model.checkpoint import Phase, TableState
from tailrace.model.errors import Stale, TableError, UsageError
from tailrace.model.failpoints import failpoint
from tailrace.model.schema import ORDERED_KINDS
from tailrace.model.scope import Doubt, Scope
from tailrace.model.verification import Progress, Verified
from tailrace.operations.running_task import RunningTask
from tailrace.operations.verify.report import TableVerification, Verdict
from tailrace.operations.verify.stepper import Stepper
from tailrace.operations.verify.steps import Step, take_step
from tailrace.operations.verify.tally import Tally
from tailrace.shape.conditions import scope_of
from tailrace.shape.shape import SEARCHABLE_KINDS

_FIRST_ROWS = 200_000
_FEWEST_ROWS = 20_000
_MOST_ROWS = 2_000_000
_STEP_SECONDS = 2
_TRIES = 10
_SAVE_SECONDS = 5
_RESUMES_WITHIN = timedelta(hours=1)
"""A command that is run again after longer than this starts from the beginning."""
_RESTS = 4
"""A sweep rests so many times as long as its last step took to read."""


@dataclass(frozen=True)
class Request:
    repair: bool = False
    where: str = ""
    scheduled: bool = False


class TableVerifier:
    def __init__(self, task: RunningTask, applier: Applier, name: str, request: Request) -> None:
        self._task = task
        self._applier = applier
        self._name = name
        self._request = request
        self._stepper = Stepper(task, applier, name, hurries=not request.scheduled)

    def run(self) -> TableVerification:
        """Tries again whenever the table is disturbed, from where it was if it is still the same table."""
        walk = None
        tries = 0
        while True:
            state, route = self._task.result(self._applier, self._applier.ask(self._standing))
            if state.phase is Phase.SUSPENDED:
                return TableVerification(self._name, self._applier.name, Verdict.SUSPENDED, state.reason)
            try:
                if route is None:
                    raise Stale("it was being loaded")
                subject = _subject(route, self._request.where)
                if walk is None or walk.subject != subject:
                    walk = _Walk.resuming(route.state.verified, subject, self._request.scheduled)
                while not self._advance(walk, route):
                    tries = 0
                return self._result(walk, route)
            except Stale as error:
                tries += 1
                if tries == _TRIES:
                    reason = f"At every try, {error.message.rstrip('.')}."
                    return TableVerification(self._name, self._applier.name, Verdict.LOADING, reason)
                self._task.refresh()
                self._stepper.reach(self._task.context.source.head().mark)

    def _standing(self, session: Session) -> tuple[TableState, Route | None]:
        return session.states.state(self._name), session.states.routes.get(self._name)

    def _advance(self, walk: "_Walk", route: Route) -> bool:
        """Takes a step. Returns whether it was the last."""
        began = time.monotonic()
        step = self._step(walk, route)
        seconds = step.read_at - began
        found = step.tally
        if self._request.repair and found.differing and not found.repeats_keys and walk.repairing is None:
            self._repair(walk, route, step)
            # The same rows are now verified again.
            return False
        walk.add(step)
        if step.below is None:
            return True
        walk.rows = min(max(int(walk.rows * _STEP_SECONDS / max(seconds, 0.5)), _FEWEST_ROWS), _MOST_ROWS)
        if time.monotonic() - walk.saved_at >= _SAVE_SECONDS:
            self._save(walk)
        if self._request.scheduled:
            self._task.runtime.sleep(_RESTS * seconds)
        return False

    def _step(self, walk: "_Walk", route: Route) -> Step:
        scope = asked_scope(route, self._request.where)
        doubt = Doubt("it is being verified", scope, mended_below=walk.below)
        return take_step(self._stepper, route, doubt, walk.rows, walk.left)

    def _repair(self, walk: "_Walk", route: Route, step: Step) -> None:
        """What is repaired is stored with its doubt, since a resumed verification would find those rows equal."""
        doubt = Doubt("a verification found differences", _differing_rows(route, step), step.through, asked=True)
        walk.repairing = step.tally
        progress = walk.progress()

        def raise_doubt(session: Session) -> None:
            if self._name in session.states.routes:
                verified = session.states.state(self._name).verified
                session.states.note_verified(self._name, self._with_progress(verified, progress))
                session.states.doubt(self._name, [doubt])

        self._task.result(self._applier, self._applier.ask(raise_doubt))
        self._stepper.reach(step.through)

    def _save(self, walk: "_Walk") -> None:
        """Differences are not stored, so after a restart the verification goes on from before the first."""
        progress = walk.progress()
        difference = "" if walk.left.is_equal else f"{walk.left.differing + walk.left.overlapping:,} rows so far"

        def amend(verified: Verified) -> Verified:
            if difference:
                return verified.differing(difference, self._request.scheduled)
            return self._with_progress(verified, progress)

        store_verified(self._task, self._applier, {self._name: amend})
        walk.saved_at = time.monotonic()
        failpoint("verify.saved")

    def _with_progress(self, verified: Verified, progress: Progress | None) -> Verified:
        if progress is None:
            return verified
        return replace(verified, sweep=progress) if self._request.scheduled else replace(verified, asked=progress)

    def _result(self, walk: "_Walk", route: Route) -> TableVerification:
        left = walk.left
        verdict = Verdict.DIFFERENT
        if left.is_equal:
            verdict = Verdict.EQUAL if walk.repaired.is_equal else Verdict.REPAIRED
        shown = walk.repaired if left.is_equal else left
        target = left.source + left.surplus
        return TableVerification(
            self._name,
            self._applier.name,
            verdict,
            reason=_beyond_repair(left),
            destination=str(route.destination.name),
            position=walk.through,
            columns=list(compared_columns(route)),
            source_rows=left.source.rows,
            target_rows=target.rows,
            source_digest=str(left.source),
            target_digest=str(target),
            missing=shown.missing,
            extra=shown.extra,
            changed=shown.changed,
            differences=shown.listed,
            overlapping=shown.overlapping,
            from_position=walk.from_position,
            started_at=walk.started_at,
            finished_at=datetime.now(UTC),
        )


class _Walk:
    """How far the steps through a table have come, and what they have found."""

    def __init__(self, subject: str) -> None:
        self.subject = subject
        self.started_at = datetime.now(UTC)
        self.from_position = ""
        self.through = ""
        self.below: str | None = None
        self.rows = _FIRST_ROWS
        self.left = Tally()
        """What still differs."""
        self.repaired = Tally()
        self.repairing: Tally | None = None
        """What differed in the present range before it was mended."""
        self.saved_at = time.monotonic()

    @staticmethod
    def resuming(verified: Verified, subject: str, scheduled: bool) -> "_Walk":
        walk = _Walk(subject)
        progress = verified.sweep if scheduled else verified.asked
        if progress is None or progress.subject != subject:
            return walk
        if scheduled or walk.started_at - progress.saved_at < _RESUMES_WITHIN:
            walk.started_at = progress.started_at
            walk.from_position = progress.from_position
            walk.below = progress.below
            walk.left.source = progress.digest
            walk.repaired = Tally(missing=progress.missing, extra=progress.extra, changed=progress.changed)
        return walk

    def add(self, step: Step) -> None:
        self.left.add(step.tally)
        self.repaired.add(self.repairing or Tally())
        self.repairing = None
        self.from_position = self.from_position or step.after
        self.through = step.through
        self.below = step.below

    def progress(self) -> Progress | None:
        if not self.left.is_equal:
            return None
        repairing = self.repairing or Tally()
        return Progress(
            self.subject,
            self.started_at,
            self.from_position,
            self.below,
            self.left.source,
            saved_at=datetime.now(UTC),
            missing=self.repaired.missing + repairing.missing,
            extra=self.repaired.extra + repairing.extra,
            changed=self.repaired.changed + repairing.changed,
        )


def store_verified(task: RunningTask, applier: Applier, changes: Mapping[str, Callable[[Verified], Verified]]) -> None:
    """Commits what is known of these tables' verifications."""

    def store(session: Session) -> None:
        for name, amend in changes.items():
            session.states.note_verified(name, amend(session.states.state(name).verified))
        if session.checkpoints.dirty:
            session.checkpoints.save()

    task.result(applier, applier.ask(store))


def asked_scope(route: Route, where: str) -> Scope:
    try:
        return scope_of(where, route.shape) if where else Scope()
    except TableError as error:
        raise UsageError(error.message, error.fix) from error


def _subject(route: Route, where: str) -> str:
    facts = (route.state.since, route.shape.fingerprint, str(route.destination.name), route.destination.names, where)
    # How far it has come is a value of the key, in the order of that column's type.
    table = route.shape.table
    types = {column.name: str(column.type) for column in table.columns}
    key = [(name, types[name]) for name in table.key]
    return hashlib.sha256(repr((facts, key)).encode()).hexdigest()


def _differing_rows(route: Route, step: Step) -> Scope:
    """Their keys if both sides can look for those, and else all that the step covered."""
    table = route.destination
    kinds = {column.name: column.type.kind for column in table.columns}
    if step.tally.has_all_keys and all(kinds[name] in SEARCHABLE_KINDS for name in table.key):
        scope = scope_of_keys(Rows.concat(step.tally.keys), route.shape)
        if not scope.is_whole_table:
            return scope
    ranges = [bounds for bounds in step.scope.ranges if kinds[route.shape.plain[bounds.column]] in ORDERED_KINDS]
    return replace(step.scope, ranges=tuple(ranges))


def _beyond_repair(tally: Tally) -> str:
    if tally.repeats_keys:
        return "Some keys have several rows, and a repair cannot tell which to keep. Remove the others."
    if tally.overlapping:
        return "Some keys have two versions at one time. A repair never rewrites the past, so correct them by hand."
    return tally.misleading
