"""Checks the changes that were made to a partition by the time that it was created or attached.

A partition that is truncated in the transaction that made it keeps its file, so neither the log nor the catalog shows
that. Nor do they show what was done to a partition between an earlier time in the table and its present one.
"""

from dataclasses import replace

import numpy as np
import pyarrow.compute as pc

from tailrace.drivers.postgres.arrays import select_text
from tailrace.drivers.postgres.connection import Connected, quote
from tailrace.model.batch import Batch, Op, Rows, as_mask
from tailrace.model.errors import BadRow, Locked, TableError
from tailrace.model.schema import Table
from tailrace.model.scope import MAX_VALUES, Doubt, Scope, rows_with
from tailrace.sources.postgres.generated import typed_parameters
from tailrace.sources.postgres.locks import impatient

_LONGEST_TRANSACTION = 1 << 27
"""In transaction ids, which wrap around. An attachment that seems further ahead than this is long past."""


class YoungPartitions:
    """Used by the stream's thread."""

    def __init__(self, connected: Connected) -> None:
        self._connected = connected
        self._watched: dict[str, tuple[str, frozenset[str]]] = {}
        """By table, the mark of the last transaction that wrote to partitions that it had made, and their ids."""

    def checked(self, batch: Batch, xid: int, table: Table) -> Batch:
        """Adds doubts where they are due. `xid` is that of the first change, which named the batch's `parts`."""
        mark = batch.marks[0].as_py()
        watched_mark, watched = self._watched.get(table.id, ("", frozenset()))
        made = set(watched) if watched_mark == mark else set()
        doubts = []
        for oid in sorted(batch.parts & table.parts):
            leaf = table.fingerprint["leaves"][oid]
            lead = min((int(attached) - xid) % (1 << 32) for attached in leaf["attached"].split("/"))
            # A subtransaction has a later id than its transaction.
            if lead == 0 or (leaf["born"] and lead < _LONGEST_TRANSACTION):
                made.add(oid)
            elif lead < _LONGEST_TRANSACTION:
                reason = f"partition {leaf['name']} may have been detached and attached again"
                doubts += [Doubt(reason, scope, mark) for scope in table.bounds_of(oid)]
        if not made and not doubts:
            return batch
        is_first = as_mask(pc.equal(batch.marks, mark))
        if made := made & table.parts:
            self._watched[table.id] = (mark, frozenset(made))
            leaves = table.fingerprint["leaves"]
            reason = f"partition {leaves[min(made)]['name']} may have been truncated in the transaction that made it"
            scopes = self._scopes_of_lost_rows(batch.take(is_first), table, made)
            doubts += [Doubt(reason, scope, mark) for scope in scopes]
        if not doubts:
            return batch
        stale = Batch.of(table.id, Op.STALE, Rows(1), mark, int(batch.times[0]))
        return Batch.concat([batch.take(is_first), replace(stale, doubts=tuple(doubts)), batch.take(~is_first)])

    def _scopes_of_lost_rows(self, batch: Batch, table: Table, made: set[str]) -> list[Scope]:
        """A key that the table still has is right by the log, since only a logged change can have put it back."""
        bounds = [scope for oid in sorted(made) for scope in table.bounds_of(oid)]
        keys = batch.new.select(table.key).take(batch.has_new)
        if not table.key or batch.signature != table.signature or keys.lacks(table.key).any():
            return bounds
        try:
            lost = self._absent(keys, table)
        except (Locked, TableError, BadRow):
            lost = keys
        if len(lost) > MAX_VALUES:
            return bounds
        values = zip(*(lost.column(name).to_pylist() for name in table.key), strict=True)
        return [rows_with(table.key, values)] if len(lost) else []

    def _absent(self, keys: Rows, table: Table) -> Rows:
        same = " AND ".join(f"stored.{quote(name)} = given.{quote(name)}" for name in table.key)
        # OFFSET keeps the planner from joining, which could read the whole table.
        query = f"""SELECT tailrace_row FROM {typed_parameters(table, list(table.key))}
                    WHERE NOT EXISTS (SELECT FROM {quote(*table.name)} stored WHERE {same} OFFSET 0)"""
        with self._connected() as connection, impatient(connection):
            found = select_text(connection, query, [keys.column(name) for name in ("", *table.key)], ["row"])
        return keys.take(np.array([int(number) - 1 for number in found.column("row").to_pylist()], np.int64))
