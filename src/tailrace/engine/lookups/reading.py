"""Reads the tables that some streaming tables look up, in a thread of its own, while those tables stand still."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import closing
from functools import partial

from tailrace.engine.context import Context
from tailrace.engine.lookups.rewind import Backlog, Rewound, rewound
from tailrace.engine.tables.looked_up import is_untouched
from tailrace.engine.tables.route import Route
from tailrace.model.batch import Rows
from tailrace.model.errors import Side, Stale, Stopped, TableError, arising_at
from tailrace.model.position import Position
from tailrace.model.target import Target
from tailrace.shape.lookup import Lookup


class ReferenceReading:
    """`position` is where the tables stand that are not held. `result` has each table's references, or its error."""

    def __init__(self, routes: Sequence[Route], position: Position, context: Context, target: Target) -> None:
        self.routes = routes
        self.result: Future[dict[str, Rewound | TableError | Stale]] = Future()
        self._position = position
        self._context = context
        self._target = target
        self._cancelled = threading.Event()

    def cancel(self) -> None:
        self._cancelled.set()

    def run(self) -> None:
        try:
            self.result.set_result(self._read())
        except BaseException as error:
            self.result.set_exception(error)

    def _read(self) -> dict[str, Rewound | TableError | Stale]:
        source = self._context.source
        results: dict[str, Rewound | TableError | Stale] = {}
        rows: dict[str, list[Rows]] = {}
        with arising_at(Side.SOURCE):
            head = source.head()
            with closing(source.reading(head, lambda: not self._cancelled.is_set())) as reading:
                for route in self.routes:
                    try:
                        rows[route.name] = [lookup.read(reading) for lookup in route.shape.lookups]
                    except (TableError, Stale) as error:
                        results[route.name] = error
        read_at = reading.position.mark
        # A full spool cannot drain while these tables wait, so then they go on without it.
        is_captured = self._context.spool.wait_until_captured(read_at, self._require_wanted)
        for route in self.routes:
            if route.name not in rows:
                continue
            position = route.state.held_at or self._position
            segments = self._context.spool.segments(position.mark, read_at) if is_captured else None
            ask = partial(self._is_untouched, position, head)
            backlog = Backlog(max(position.mark, route.state.since), head.mark, read_at, segments, ask)
            try:
                results[route.name] = rewound(route, rows[route.name], backlog, self._target)
            except (TableError, Stale) as error:
                results[route.name] = error
        return results

    def _is_untouched(self, position: Position, head: Position, lookup: Lookup) -> bool:
        return is_untouched(lookup.table, lookup, self._context.source, position, head)

    def _require_wanted(self) -> None:
        if self._cancelled.is_set() or self._context.runtime.stopping.is_set():
            raise Stopped
