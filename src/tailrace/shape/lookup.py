"""Columns taken from a reference table, which is held in memory and kept current from its own changes."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tailrace.model.batch import Batch, Op, Rows, as_mask
from tailrace.model.errors import Stale, TableError
from tailrace.model.fold import fold
from tailrace.model.names import match_column, match_tables, suggest
from tailrace.model.schema import Column, Table, TableName
from tailrace.model.settings import Lookup as LookupSettings
from tailrace.model.source import Snapshot

MAX_BYTES = 1 << 30


@dataclass(frozen=True)
class Lookup:
    table: Table
    match: dict[str, str]
    """Our column, and the reference table's that must equal it."""
    take: dict[str, str]
    """The new column, and the reference table's that fills it."""

    @staticmethod
    def compile(
        settings: LookupSettings, columns: Sequence[Column], catalog: dict[TableName, Table], where: str
    ) -> "Lookup":
        found = match_tables(settings.table, catalog)
        if len(found) != 1:
            raise TableError(f"{where}: {settings.table} must name one table.", suggest(settings.table, catalog))
        table, ours = catalog[found[0]], {column.name: column.type for column in columns}
        theirs, there = {column.name: column.type for column in table.columns}, f"{where} in {table.name}"
        match = {match_column(a, ours, where): match_column(b, theirs, there) for a, b in settings.match.items()}
        for a, b in match.items():
            if (ours[a].kind, ours[a].scale) != (theirs[b].kind, theirs[b].scale):
                raise TableError(f"{where}: {a} is {ours[a]} and {b} is {theirs[b]}, so their values never match.")
        if taken := _first_shared(settings.take, ours):
            raise TableError(f"{where}: there is a column {taken} already.", "Take it under another name.")
        return Lookup(table, match, {name: match_column(b, theirs, there) for name, b in settings.take.items()})

    @property
    def used(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys([*self.match.values(), *self.take.values()]))

    @property
    def reads(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys([*self.used, *self.table.key]))

    @property
    def columns(self) -> list[Column]:
        types = {column.name: column.type for column in self.table.columns}
        return [Column(name, types[theirs]) for name, theirs in self.take.items()]

    def read(self, snapshot: Snapshot) -> "Reference":
        pieces, size = [Rows.from_tuples(self.reads, [])], 0
        for part in snapshot.parts(self.table, self.reads):
            for rows in part():
                pieces.append(rows)
                if (size := size + rows.nbytes) > MAX_BYTES:
                    fix = "Replicate it too, and join on the target."
                    raise TableError(f"The columns looked up in {self.table.name} exceed 1 GiB.", fix)
        return Reference(self, Rows.concat(pieces), snapshot.position.mark)


def _first_shared(names: Collection[str], others: Collection[str]) -> str | None:
    folded = {other.casefold() for other in others}
    return next((name for name in names if name.casefold() in folded), None)


class Reference:
    """A reference table's rows at one point. It never changes, so a cycle that fails leaves no trace in it."""

    def __init__(self, lookup: Lookup, rows: Rows, since: str) -> None:
        self.lookup, self.since, self._rows = lookup, since, rows
        theirs = list(lookup.match.values())
        self._matchable = rows.take(np.logical_and.reduce([as_mask(rows.column(name).is_valid()) for name in theirs]))
        self._keys = self._matchable.encode(theirs)
        if pc.count_distinct(self._keys).as_py() < len(self._keys):
            fix = "Match on columns that are unique there."
            raise TableError(f"Several rows of {lookup.table.name} have the same {', '.join(theirs)}.", fix)

    def extend(self, rows: Rows) -> Rows:
        """A row with no match gets NULLs."""
        ours = list(self.lookup.match)
        places, unknown = pc.index_in(rows.encode(ours), self._keys), rows.lacks(ours)
        cells = {name: self._matchable.column(theirs).take(places) for name, theirs in self.lookup.take.items()}
        return rows.with_cells(cells, dict.fromkeys(cells, unknown))

    def after(self, batch: Batch) -> tuple["Reference", bool]:
        """The reference after these changes to its table, and whether rows shaped before them may now be wrong."""
        fresh = batch.take(as_mask(pc.greater(batch.marks, self.since)))
        if not len(fresh):
            return self, True
        names, used = self.lookup.reads, self.lookup.used
        key = self.lookup.table.key
        whole = replace(fresh, new=fresh.new.filled_from(fresh.old, names))
        net = fold(whole, key, names, self._fetch)
        rows = self._rows.take(np.arange(0)) if net.is_op(Op.TRUNCATE).any() else self._rows
        gone = net.old.take(net.has_old).encode(key or names)
        added = net.new.take(net.has_new)
        if key:
            added = added.filled_from(self._fetch(added, names), names)
        if added.lacks(names).any():
            raise Stale(f"the log left out a column of {self.lookup.table.name}")
        kept = rows.take(~as_mask(pc.is_in(rows.encode(key or names), gone)))
        after = Reference(self.lookup, Rows.concat([kept, added.select(names)]), self.since)
        same = len(after._keys) == len(self._keys) and _among(
            after._matchable.encode(used), self._matchable.encode(used)
        )
        return after, len(fresh) < len(batch) or not same

    def _fetch(self, keys: Rows, names: Sequence[str]) -> Rows:
        key = self.lookup.table.key
        places = pc.index_in(keys.encode(key), self._rows.encode(key))
        cells = {name: self._rows.column(name).take(places) for name in names}
        return Rows(len(keys)).with_cells(cells, dict.fromkeys(names, as_mask(places.is_null())))


def _among(values: pa.Array, others: pa.Array) -> bool:
    return bool(as_mask(pc.is_in(values, others)).all())
