"""Loads small tables in groups, since by itself each would cost some forty round trips for its few rows.

A group is read under one reading. A table that the log does not mention while that reading opens is exact at the
reading's position, whatever its key. Any table for which something is amiss is left to a load of its own.
"""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace

from tailrace.engine.load.order import FinishedLoad, LoadOrder, LoadResources
from tailrace.engine.load.readings import Reading
from tailrace.model.batch import Rows
from tailrace.model.errors import Stopped, TailraceError
from tailrace.model.failpoints import failpoint
from tailrace.model.together import LoadingTogether, ReadingTogether
from tailrace.shape.shape import Memory, Outcome

log = logging.getLogger(__name__)

_FEWEST_TABLES = 10
"""Fewer than this load side by side about as quickly."""
_MOST_TABLES = 100
"""The target's transaction holds several locks for each."""
_TABLE_BYTES = 1 << 20
_GROUP_BYTES = 16 << 20


def small_groups(orders: Sequence[LoadOrder], resources: LoadResources) -> list[list[LoadOrder]]:
    target = resources.target
    if not isinstance(target, LoadingTogether) or not target.saves_trips:
        return []
    source = resources.context.source
    orders = [order for order in orders if _is_plain(order) and source.loads_in_spans(order.shape.table)]
    if len(orders) < _FEWEST_TABLES:
        return []
    try:
        with resources.readings.lend() as reading:
            if not isinstance(reading.snapshot, ReadingTogether):
                return []
            sizes = reading.snapshot.sizes([order.shape.table for order in orders])
    except (TailraceError, Stopped):
        # Each table's own load will meet the same trouble, and knows what to do about it.
        return []
    return list(_grouped(orders, sizes))


def _is_plain(order: LoadOrder) -> bool:
    """It is a first load, and each row follows from one source row alone."""
    shape = order.shape
    is_first = not (order.resumes or order.replacing or order.merges or order.evolution.old)
    return is_first and not (shape.table.inexact or shape.lookups or shape.aggregate)


def _grouped(orders: Sequence[LoadOrder], sizes: Mapping[str, int]) -> Iterator[list[LoadOrder]]:
    group: list[LoadOrder] = []
    group_bytes = 0
    for order in orders:
        size = sizes.get(order.shape.table.id)
        if size is None or size > _TABLE_BYTES:
            continue
        if len(group) == _MOST_TABLES or group_bytes + size > _GROUP_BYTES:
            yield group
            group = []
            group_bytes = 0
        group.append(order)
        group_bytes += size
    if group:
        yield group


def _whole(tables: Iterable[Iterable[Rows]]) -> list[Rows]:
    """Sizes are estimates, and values may be compressed, so it stops at a table that would take too much memory."""
    found: list[Rows] = []
    room = 4 * _GROUP_BYTES
    for table in tables:
        pieces = []
        for rows in table:
            pieces.append(rows)
            room -= rows.nbytes
            if room < 0:
                return found
        found.append(Rows.concat(pieces or [Rows(0)]))
    return found


class SmallTables:
    def __init__(self, orders: Sequence[LoadOrder], resources: LoadResources, is_wanted: Callable[[], bool]) -> None:
        self._orders = orders
        self._resources = resources
        self._is_wanted = is_wanted

    def load(self) -> dict[str, FinishedLoad]:
        """Returns the tables that it has loaded, by name."""
        try:
            reading, read = self._read()
            return self._write(reading, read)
        except (TailraceError, Stopped) as error:
            log.debug("%d small tables are loaded one by one: %s", len(self._orders), error)
            return {}

    def _require_wanted(self) -> None:
        if not self._is_wanted():
            raise Stopped

    def _read(self) -> tuple[Reading, list[tuple[LoadOrder, Rows]]]:
        self._require_wanted()
        with self._resources.readings.lend() as reading:
            assert isinstance(reading.snapshot, ReadingTogether)
            needs = [order.shape.need for order in self._orders]
            with closing(reading.snapshot.read_each(needs)) as tables:
                read = list(zip(self._orders, _whole(tables), strict=False))
        self._resources.context.throttle.spend(sum(rows.nbytes for _, rows in read), self._require_wanted)
        mentioned = self._mentioned_during(reading)
        return reading, [(order, rows) for order, rows in read if order.shape.table.id not in mentioned]

    def _mentioned_during(self, reading: Reading) -> set[str]:
        """Returns the tables with changes that the reading may or may not have."""
        spool = self._resources.context.spool
        if not spool.wait_until_captured(reading.through, self._require_wanted):
            raise Stopped
        mentioned = set()
        for segment in spool.segments(reading.after, reading.through):
            for batch in segment.batches():
                if batch.table not in mentioned and len(batch.between(reading.after, reading.through)):
                    mentioned.add(batch.table)
        return mentioned

    def _write(self, reading: Reading, read: Sequence[tuple[LoadOrder, Rows]]) -> dict[str, FinishedLoad]:
        shaped = []
        for order, rows in read:
            outcomes = [Outcome()]
            # An empty table comes without columns, so there is nothing to shape.
            if len(rows):
                (rows,) = order.shape.rows([rows], Memory(), outcomes)
            outcome = outcomes[-1]
            if not outcome.rejected:
                shaped.append((order, rows, replace(outcome.counts, written=len(rows))))
        target = self._resources.target
        assert isinstance(target, LoadingTogether)
        loaders = target.load_together([(order.evolution, rows) for order, rows, _ in shaped])
        failpoint("load.rows")
        finished = {}
        for (order, _, counts), loader in zip(shaped, loaders, strict=True):
            if loader:
                finished[order.name] = FinishedLoad(
                    name=order.name,
                    shape=order.shape,
                    evolution=order.evolution,
                    replacing=False,
                    mark=reading.through,
                    time=reading.time,
                    loader=loader,
                    batches=(),
                    memory=Memory(),
                    counts=counts,
                    rejected=(),
                    finished_at=time.monotonic(),
                )
        return finished
