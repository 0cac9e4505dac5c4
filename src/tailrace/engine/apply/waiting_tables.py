"""Looks after the streaming tables that wait for something, so that the others of their target go on.

Such a table is *held*: its state says how far it got, and the spool and the source keep the log from there. Once the
wait is over, cycles of its own bring it up to the others.
"""

import time
from collections.abc import Callable, Mapping
from concurrent.futures import wait

from tailrace.engine.context import Context
from tailrace.engine.lookups.reading import ReferenceReading
from tailrace.engine.lookups.rewind import Rewound
from tailrace.engine.runtime import Retry
from tailrace.engine.tables.evolving import retry_locked
from tailrace.engine.tables.locks import LOCK_PAUSE_SECONDS, lock_trouble
from tailrace.engine.tables.review import review
from tailrace.engine.tables.route import Route
from tailrace.engine.tables.table_states import TableStates
from tailrace.model.errors import Side, Stale, TableError, Transient

_READING_SECONDS = 2
"""References that come this soon are waited for, so that in an ordinary start all tables stay in step."""
_STALE_PAUSE_SECONDS = 0.5


class WaitingTables:
    def __init__(self, states: TableStates, context: Context, wake: Callable[[], None]) -> None:
        self._states = states
        self._context = context
        self._wake = wake
        self._lock_retry = Retry(context.runtime, f"Target {states.target}", Side.TARGET, states.target)
        self._next_lock_try: float | None = None
        self._reading_retry = Retry(context.runtime, f"Lookups for {states.target}", Side.SOURCE, states.target)
        self._next_reading_try = 0.0
        self._reading: ReferenceReading | None = None

    def poll(self) -> None:
        """Must come before each cycle, since it holds the tables that a cycle could not serve."""
        self._retry_alterations()
        self._read_references()
        if self._context.spool.full:
            self._free_spool()

    def _retry_alterations(self) -> None:
        states = self._states
        if states.locked and self._next_lock_try is not None and time.monotonic() >= self._next_lock_try:
            self._next_lock_try = None
            if retry_locked(states):
                review(states, states.plan, self._context.source)
        if not states.locked:
            self._lock_retry.progressed()
        elif self._next_lock_try is None:
            delay = self._lock_retry.failed(lock_trouble(states.locked[-1], states.target), LOCK_PAUSE_SECONDS)
            self._next_lock_try = time.monotonic() + delay

    def _read_references(self) -> None:
        """That can take long, and has to wait for capture to get as far, so another thread does it."""
        states = self._states
        if self._reading and not all(map(self._still_waits, self._reading.routes)):
            self._abandon_reading()
        if not states.without_references:
            self._reading_retry.progressed()
            return
        if self._reading is None and time.monotonic() >= self._next_reading_try:
            wait([self._start_reading().result], _READING_SECONDS)
        if self._reading and self._reading.result.done():
            done = self._reading
            self._reading = None
            try:
                self._remember(done.result.result())
            except Transient as error:
                self._next_reading_try = time.monotonic() + self._reading_retry.failed(error)
        for name in list(states.without_references):
            states.hold(name, "it waits for the tables that it looks up to be read")

    def _still_waits(self, route: Route) -> bool:
        states = self._states
        if route.name not in states.without_references:
            return False
        return states.routes[route.name].shape.fingerprint == route.shape.fingerprint

    def _remember(self, results: Mapping[str, Rewound | TableError | Stale]) -> None:
        states = self._states
        for name, result in results.items():
            if isinstance(result, Rewound):
                states.remember_references(name, result.references, result.doubts)
            elif isinstance(result, Stale):
                self._context.watcher.request()
                self._next_reading_try = time.monotonic() + _STALE_PAUSE_SECONDS
            else:
                states.refuse(name, result)

    def _start_reading(self) -> ReferenceReading:
        states = self._states
        position = states.checkpoints.draft.position
        assert position
        routes = [states.routes[name] for name in sorted(states.without_references)]
        reading = ReferenceReading(routes, position, self._context, states.checkpoints.target)
        self._reading = reading
        reading.result.add_done_callback(lambda _: self._wake())
        self._context.runtime.spawn(f"lookups {states.target}", reading.run)
        return reading

    def _abandon_reading(self) -> None:
        if self._reading:
            self._reading.cancel()
            self._reading = None

    def _free_spool(self) -> None:
        """A load can stand in for a held table's changes, unless the table keeps each of them as history."""
        spool = self._context.spool
        for name in self._states.waiting:
            state = self._states.state(name)
            replaceable = state.destination and not state.destination.mode.keeps_history
            # A table that waits for its references goes on by itself once the spool is full.
            if replaceable and name in self._states.locked and state.held_at and spool.is_oldest(state.held_at.mark):
                self._states.start_load(name, "the spool filled up while it waited")

    def close(self) -> None:
        self._abandon_reading()
        self._lock_retry.connected()
        self._reading_retry.connected()
