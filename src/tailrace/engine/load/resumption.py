"""Keeps in each loading table's state what its load needs in order to resume, and decides whether it may."""

import logging
import time
from dataclasses import replace

from tailrace.engine.context import Context
from tailrace.engine.load.load_folders import LocalLoadFolder
from tailrace.engine.load.order import LoadOrder
from tailrace.engine.load.table_load import TableLoad
from tailrace.engine.tables.table_states import TableStates
from tailrace.model.checkpoint import LoadState
from tailrace.model.errors import Stale, TableError
from tailrace.model.position import Position
from tailrace.model.schema import Table
from tailrace.model.source import Source

log = logging.getLogger(__name__)

_STORE_SECONDS = 5


def same_rows(source: Source, old: Table, new: Table) -> bool:
    """Whether rows that were copied from the older reading of the catalog are right for the newer."""
    if old == new:
        return True
    if old.columns != new.columns:
        return False
    alteration = source.harmless(old, new)
    return bool(alteration and not alteration.doubts and not alteration.rewritten)


class Resumption:
    """It runs in the applier's thread, for the scheduler of loads."""

    def __init__(self, states: TableStates, context: Context, applier: object, local_folder: LocalLoadFolder) -> None:
        self._states = states
        self._context = context
        self._applier = applier
        self._local_folder = local_folder
        self._stored_at: dict[str, float] = {}
        self._waiting = {
            name: state.load.token for name, state in states.checkpoints.committed.tables.items() if state.load
        }
        """These are the tokens of the loads that are on the target, and are not running."""
        self._stale: dict[str, tuple[LoadState | None, float]] = {}
        """Each of these loads met a table that it did not expect, in this state and at this time."""

    def since(self, name: str) -> str:
        """The log is kept from this mark for the table's load, if it is kept for it at all."""
        load = self._states.state(name).load
        return load.since.mark if load else ""

    def resuming(self, order: LoadOrder) -> LoadOrder:
        """Returns the order with the state to go on from, if there is one that still fits."""
        states = self._states
        load = states.state(order.name).load
        if not load:
            return order
        if load.fingerprint != order.fingerprint or not same_rows(self._context.source, load.table, order.shape.table):
            log.info("The load of %s into %s starts again: the table has changed.", order.name, states.target)
            states.note_load(order.name, None)
            return order
        if self._context.source.has_failed_over(load.since):
            log.info("The load of %s into %s starts again: the source has failed over.", order.name, states.target)
            states.note_load(order.name, None)
            return order
        self._waiting.pop(order.name, None)
        return replace(order, resumes=load)

    def follow(self, load: TableLoad, table: Table) -> None:
        """Stores how far a running load has come, and lets go of the log before that. `table` is the plan's latest."""
        name = load.order.name
        spool = self._context.spool
        self._forget_earlier(load)
        state = load.state
        if state is None:
            return
        if not state.token:
            if load.result.done():
                spool.leave(load)
            else:
                spool.pin(load, state.since)
            return
        stored = self._states.state(name).load
        # Storing it takes a commit, which is as slow on the target as a part's.
        frees_log = stored is not None and stored.since < state.since
        least_seconds = load.part_seconds if frees_log else max(_STORE_SECONDS, load.part_seconds)
        is_due = time.monotonic() - self._stored_at.get(name, 0) > least_seconds
        if not stored or stored.token != state.token:
            self.keep_log_from(state.since)
            self._states.note_load(name, replace(state, table=table))
            self._states.checkpoints.save()
            spool.leave(load)
            self._stored_at[name] = time.monotonic()
        elif spool.half_full or load.result.done() or is_due:
            self._states.note_load(name, replace(state, table=table))
            self._stored_at[name] = time.monotonic()

    def keep_log_from(self, since: Position) -> None:
        """Comes before a commit that will need it, which may succeed without our learning of it."""
        oldest = self._states.checkpoints.committed.oldest_position
        self._context.spool.advance(self._applier, min(since, oldest or since))

    def _forget_earlier(self, load: TableLoad) -> None:
        """The log that was kept for it could fill the spool, which would then never reach the new load's position."""
        name = load.order.name
        earlier = load.order.resumes
        stored = self._states.state(name).load
        if load.has_started_again and earlier and stored and stored.token == earlier.token:
            self._states.note_load(name, None)
            self._states.checkpoints.save()
            self._waiting[name] = earlier.token

    def outlasts(self, load: TableLoad, error: BaseException | None) -> bool:
        """Whether what the load has copied is still of use, now that it has to stop."""
        name = load.order.name
        if isinstance(error, Stale):
            # The catalog may explain what it met, such as a new partition. If it meets the same again, it did not.
            state = self._states.state(name).load
            earlier, _ = self._stale.get(name, (None, 0))
            self._stale[name] = (state, time.monotonic())
            return not (earlier and state and (earlier.token, earlier.since) == (state.token, state.since))
        return not isinstance(error, TableError)

    def awaiting_catalog(self) -> set[str]:
        reading = self._context.watcher.reading
        is_reviewed = reading.plan is self._states.plan
        stopped = ((name, at) for name, (state, at) in self._stale.items() if state)
        return {name for name, at in stopped if reading.read_at <= at or not is_reviewed}

    def ended(self, name: str, keep: bool) -> None:
        load = self._states.state(name).load
        if load and keep:
            self._waiting[name] = load.token
        elif load:
            self._states.note_load(name, None)

    def discard_abandoned(self) -> None:
        """A table that was suspended, removed or changed while its load was not running leaves that load behind."""
        for name, token in list(self._waiting.items()):
            load = self._states.state(name).load
            if not load or load.token != token:
                self._states.checkpoints.target.discard_load(token)
                self._local_folder.discard_load(token)
                del self._waiting[name]
