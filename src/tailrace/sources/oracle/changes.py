"""Turns a committed transaction's redo into changes."""

import logging
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tailrace.drivers.dbapi import MOST_KEYS_MOVED, DbapiServer
from tailrace.drivers.oracle import XML, error_number, quote, selected, spell
from tailrace.drivers.spelling import spell_records
from tailrace.model.batch import Op
from tailrace.model.errors import TableError, TailraceError
from tailrace.model.schema import Table
from tailrace.sources.oracle.redo import Image, RedoError, Value, parse
from tailrace.sources.oracle.transactions import Code, Mined
from tailrace.sources.shared.stale_rows import SHARED_KEY

log = logging.getLogger(__name__)

TOO_OLD = (1466, 1555, 8181)
"""The errors of reading as of an SCN that undo or the table's definition no longer reaches."""

_READ_AT_ONCE = 20
_FALSE_NULL = "the redo has NULL in a column that may have its default instead"
_NO_PLACE = "A" * 12
"""Ends a row id that names no block, as in an index-organized table."""
_OPS = {Code.INSERT: Op.INSERT, Code.DELETE: Op.DELETE}

_Key = tuple[str, tuple[Value, ...]]
"""A table's id, and the key of one of its rows."""


class Wanted:
    def __init__(self, table: Table, names: Iterable[str], defaulted: Collection[str] = ()) -> None:
        self.table = table
        taken = {*names, *table.key}
        self.columns = [column for column in table.columns if column.name in taken]
        self.large = [column for column in self.columns if column.may_be_missing]
        self.has_xml = any(str(column.type) == XML for column in self.large)
        small = [column for column in self.columns if not column.may_be_missing]
        self.doubtful_nulls = [column.name for column in small if not column.nullable or column.name in defaulted]
        self.every_large = {column.name for column in table.columns if column.may_be_missing}

    def key_of(self, image: Image) -> tuple[Value, ...]:
        return tuple(image.get(name) for name in self.table.key)


@dataclass(slots=True)
class Change:
    table: str
    op: Op
    scn: int
    time: int
    size: int = 0
    old: Image = field(default_factory=dict)
    new: Image = field(default_factory=dict)
    doubt: str = ""
    """If set, it is not applied. It says why its keys are in doubt, or the whole table if it is `STALE`."""


def mark(scn: int) -> str:
    return f"{scn:020}"


class Decoder:
    """For one transaction. The redo has large values only in pieces, so they are read as of its commit."""

    def __init__(self, server: DbapiServer, wanted: Mapping[str, Wanted], scn: int, time: int) -> None:
        self._server = server
        self._wanted = wanted
        self._scn = scn
        self._time = time
        self._moved: dict[_Key, str] = {}
        self._last_deleted: _Key | None = None
        self._last_read: _Key | None = None
        self._unread: list[Change] = []
        self._owed: set[_Key] = set()
        """Rows that have not been found, though the transaction has neither moved nor deleted them."""
        self._stale: set[str] = set()

    def changes(self, mined: Iterable[Mined], stale: Mapping[str, str]) -> Iterator[Change]:
        for table, reason in stale.items():
            yield from self._give_up(table, reason)
        held: list[Change] = []
        for row in mined:
            if row.table in self._wanted and row.table not in self._stale:
                try:
                    held += self._decode(row, self._wanted[row.table])
                except RedoError as error:
                    held += self._give_up(row.table, str(error))
            if not self._unread or len(held) >= _READ_AT_ONCE:
                yield from self._completed(held)
                held = []
        yield from self._completed(held)
        for table, values in self._owed:
            key = dict(zip(self._wanted[table].table.key, values, strict=True))
            reason = "a row with a large value was not found by its key"
            yield Change(table, Op.INSERT, self._scn, self._time, new=key, doubt=reason)

    def _give_up(self, table: str, reason: str) -> list[Change]:
        if table in self._stale or table not in self._wanted:
            return []
        self._stale.add(table)
        log.info("The redo of %s at SCN %d cannot be used: %s.", self._wanted[table].table.name, self._scn, reason)
        return [Change(table, Op.STALE, self._scn, self._time, doubt="its redo cannot be used")]

    def _decode(self, row: Mined, wanted: Wanted) -> list[Change]:
        if row.code == Code.DDL:
            return [Change(row.table, Op.TRUNCATE, self._scn, self._time)]
        if row.code == Code.XML_BEGIN and not wanted.has_xml:
            return []
        old, assigned = parse(row.sql)
        if row.code == Code.LONG_STRING and not assigned.keys() <= wanted.every_large:
            raise RedoError("the redo writes a long string to a short column")
        # The redo has NULL for a column that was added with a default, in rows older than the column.
        unknown = {name for name in wanted.doubtful_nulls if old.get(name, "") is None}
        for name in unknown:
            del old[name]
        op = _OPS.get(Code(row.code), Op.UPDATE)
        new = old | assigned
        change = Change(row.table, op, self._scn, self._time, 2 * len(row.sql), old, new)
        left = (row.table, wanted.key_of(old))
        taken = (row.table, wanted.key_of(new))
        moves = op is Op.UPDATE and left != taken
        found = [change]
        if wanted.table.key and self._leaves_shared_key(op, left, taken, row.row_id):
            found.append(replace(change, doubt=SHARED_KEY))
        if unknown and not wanted.table.key:
            raise RedoError(_FALSE_NULL)
        if op is Op.UPDATE and not unknown <= assigned.keys():
            # The change goes on without the value. A mend brings it to shapes and targets that cannot do without.
            found.append(replace(change, doubt=_FALSE_NULL))
        if not wanted.every_large:
            return found
        # XML is stored in hidden columns, so any update may have written it under another name.
        written = wanted.has_xml or any(column.name in assigned for column in wanted.large)
        if op is Op.UPDATE and assigned.keys() <= wanted.every_large and (not written or taken == self._last_read):
            return []  # It only fills in a value that is not wanted, or that the change before it will have.
        for name in wanted.every_large:
            old.pop(name, None)
            new.pop(name, None)
        self._last_read = None
        if moves or op is Op.DELETE:
            self._owed.discard(left)
        if wanted.large and (op is Op.INSERT or moves or (written and op is Op.UPDATE)):
            if None in taken[1] or ... in taken[1]:
                raise RedoError("the redo lacks a row's key")
            self._unread.append(change)
            self._owed.add(taken)
            self._last_read = taken
        return found

    def _leaves_shared_key(self, op: Op, left: _Key, taken: _Key, row_id: str) -> bool:
        """Keys are checked when a statement ends, so `SET id = id + 1` logs rows that briefly share one.

        A row that moves to another partition, or within an index-organized table, is deleted and then inserted.
        """
        deleted = self._last_deleted
        self._last_deleted = left if op is Op.DELETE else None
        moves = op is Op.UPDATE and left != taken
        holder = self._moved.pop(left, None) if moves or op is Op.DELETE else None
        if moves or (op is Op.INSERT and deleted and deleted[0] == taken[0] and deleted != taken):
            if len(self._moved) >= MOST_KEYS_MOVED:
                raise RedoError(f"one transaction changed more than {MOST_KEYS_MOVED:,} keys")
            self._moved[taken] = row_id
        return holder is not None and (holder != row_id or row_id.endswith(_NO_PLACE))

    def _completed(self, held: list[Change]) -> list[Change]:
        unread = self._unread
        self._unread = []
        for table in {change.table for change in unread}:
            wanted = self._wanted[table]
            own = [change for change in unread if change.table == table]
            try:
                self._read_large(wanted, own)
            except TailraceError as error:
                if not isinstance(error, TableError) and error_number(error) not in TOO_OLD:
                    raise
                # The changes go on without those values, which a mend reads as they are now.
                reason = "some large values can no longer be read as they were"
                held += [replace(change, doubt=reason) for change in own]
                self._owed -= {(table, wanted.key_of(change.new)) for change in own}
        return held

    def _read_large(self, wanted: Wanted, changes: Sequence[Change]) -> None:
        """A row that the transaction later moves or deletes is not found, and gets NULL."""
        names = wanted.table.key
        key = [column for name in names for column in wanted.columns if column.name == name]
        keys = [wanted.key_of(change.new) for change in changes]
        tests = [" AND ".join(f"{quote(n)} = :k{i}_{j}" for j, n in enumerate(names)) for i in range(len(keys))]
        listed = ", ".join(selected(quote(column.name), column.type) for column in (*key, *wanted.large))
        records = self._server.rows(
            f"SELECT {listed} FROM {quote(*wanted.table.name)} AS OF SCN {self._scn} WHERE ({') OR ('.join(tests)})",
            {f"k{i}_{j}": value for i, values in enumerate(keys) for j, value in enumerate(values)},
        )
        found = dict(zip(spell_records(key, records, spell).encode(names).to_pylist(), records, strict=True))
        for change, encoded in zip(changes, spell_records(key, keys, spell).encode(names).to_pylist(), strict=True):
            if encoded in found:
                self._owed.discard((change.table, wanted.key_of(change.new)))
            values = found[encoded][len(key) :] if encoded in found else [None] * len(wanted.large)
            change.new.update(zip((column.name for column in wanted.large), values, strict=True))
            change.size += sum(2 * len(value or "") for value in values)
