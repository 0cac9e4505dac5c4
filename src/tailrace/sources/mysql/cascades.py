"""Reads the foreign keys that cascade, and finds the logged changes that set them off."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow.compute as pc
import pymysql

from tailrace.drivers.mysql.buffer import Offsets
from tailrace.drivers.mysql.connection import Connection, error_code, quote
from tailrace.drivers.mysql.types import among, family, read_columns
from tailrace.model.batch import Batch, Cascade, Mask, Op, Rows, as_mask
from tailrace.model.foreign_keys import Action, Collation, ForeignKey, ForeignKeys, firings_from
from tailrace.model.schema import Column, Kind, TableName
from tailrace.sources.mysql.images import RowEvent

_KEYS = """SELECT table_name, constraint_name, column_name,
                  referenced_table_schema, referenced_table_name, referenced_column_name
           FROM information_schema.key_column_usage
           WHERE table_schema = %s AND {} AND referenced_table_name IS NOT NULL ORDER BY ordinal_position"""
_GONE = 1146
_DENIED = 1142
_CASELESS = re.compile(r"[a-z0-9]+_(general|swedish|unicode(_520)?|(0900|uca1400)(_nopad)?_a[is])(_nopad)?_ci")
"""In these collations, printable ASCII is equal only to itself in another case. In Turkish, for one, it is not so."""
_ROW_BITS = 28
"""A change's order has its event's place in the transaction above this many bits, which count the rows."""


def read_cascades(connection: Connection, database: str, children: Collection[str] | None) -> list[ForeignKey]:
    """Those into these tables. For None, all of this database and of each one from which a cascade can reach it."""
    found: list[ForeignKey] = []
    schemas = [database]
    for schema in schemas:
        for key in _read_keys(connection, schema, children):
            found.append(key)
            if children is None and key.parent.schema not in schemas:
                schemas.append(key.parent.schema)
    return found


def _read_keys(connection: Connection, schema: str, children: Collection[str] | None) -> Iterator[ForeignKey]:
    pairs: defaultdict[str, dict[tuple[str, TableName], list[tuple[str, str]]]] = defaultdict(dict)
    found = connection.run(_KEYS.format(among(children)), [schema])
    for table, name, column, parent_schema, parent_name, referenced in found:
        pairs[table].setdefault((name, TableName(parent_schema, parent_name)), []).append((column, referenced))
    columns = read_columns(connection, schema, pairs.keys()) if pairs else {}
    for table, constraints in pairs.items():
        child = TableName(schema, table)
        definition = _definition(connection, child)
        expressions = "".join(re.findall(r"GENERATED ALWAYS AS .*", definition)).lower()
        for (name, parent), paired in constraints.items():
            line = re.search(rf"^  CONSTRAINT {re.escape(quote(name))} FOREIGN KEY .*", definition, re.MULTILINE)
            own = tuple(column for column, _ in paired)
            key = ForeignKey(
                child=child,
                columns=own,
                parent=parent,
                referenced=tuple(referenced for _, referenced in paired),
                on_delete=_action(line, "DELETE"),
                on_update=_action(line, "UPDATE"),
                collations=_collations(own, columns.get(table, [])),
                feeds_computed=any(quote(column).lower() in expressions for column in own),
            )
            if key.on_delete or key.on_update:
                yield key


def _action(constraint: re.Match[str] | None, event: str) -> Action | None:
    if constraint is None:
        return Action.UNKNOWN
    rules = constraint[0].rpartition(")")[2]
    if f"ON {event} CASCADE" in rules:
        return Action.CASCADE
    if f"ON {event} SET NULL" in rules:
        return Action.SET_NULL
    return Action.UNKNOWN if f"ON {event} SET" in rules else None


def _collations(names: Sequence[str], columns: Sequence[Column]) -> tuple[Collation, ...] | None:
    by_name = {column.name: column for column in columns}
    found = [_collation(by_name[name]) if name in by_name else None for name in names]
    return None if None in found else tuple(filter(None, found))


def _collation(column: Column) -> Collation | None:
    # An ENUM refers to its parent by number, whatever the labels are.
    if column.type.kind is Kind.FLOAT or family(column.type) in ("", "enum", "set"):
        return None
    _, has_collation, name = str(column.type).rpartition(" COLLATE ")
    if not has_collation:
        return Collation()
    pads = "nopad" not in name and "0900" not in name
    if name.endswith("_bin"):
        return Collation(ignores_padding=pads)
    return Collation(ignores_case=True, ignores_padding=pads) if _CASELESS.fullmatch(name) else None


def _definition(connection: Connection, table: TableName) -> str:
    """MariaDB hides a foreign key's rules in information_schema from a user who may only read."""
    try:
        text = connection.run(f"SHOW CREATE TABLE {quote(*table)}")[0][1]
    except pymysql.Error as error:
        if error_code(error) not in (_GONE, _DENIED):
            raise
        return ""
    return text.decode(errors="replace") if isinstance(text, bytes) else str(text)


def reached(keys: ForeignKeys, tables: Iterable[TableName]) -> list[TableName]:
    """These tables, and all that any change to them can cascade to."""
    found = list(dict.fromkeys(tables))
    for table in found:
        found += {key.child for key in keys.get(table, ())}.difference(found)
    return found


def order_of(events: Sequence[RowEvent], owners: Offsets) -> Offsets:
    """Gives `Batch.order` for the changes of these events. `owners` has the index of each change's event."""
    places = np.array([event.place for event in events], np.int64)
    # Order 0 is kept for the stand-ins of cascades.
    order: Offsets = (places[owners] << _ROW_BITS) + np.arange(1, len(owners) + 1)
    return order


def cascades_of(keys: ForeignKeys, parent: TableName, batch: Batch, checked: Mask) -> Iterator[Cascade]:
    """`checked` flags the parent's changes whose cascades the log omits."""
    logged = {name.lower(): name for name in batch.layout}
    for key in keys[parent]:
        names = {logged.get(name.lower(), name): own for name, own in zip(key.referenced, key.columns, strict=True)}
        old = batch.old.rename(names)
        new = batch.new.rename(names)
        # The log may have another name for a referenced column than the catalog has now.
        changed = np.full(len(batch), not names.keys() <= set(batch.layout))
        has_null = np.zeros(len(batch), np.bool_)
        for name in key.columns:
            changed |= ~new.lacks([name]) & (old.lacks([name]) | old.differs(new, [name]))
            has_null |= as_mask(old.column(name).is_null()) & ~old.lacks([name])
        deletes = batch.is_op(Op.DELETE) & bool(key.on_delete)
        updates = batch.is_op(Op.UPDATE) & changed & bool(key.on_update)
        acts = (deletes | updates) & checked & ~has_null
        if acts.any():
            yield Cascade(key, replace(batch, old=old, new=new, layout=key.columns).take(acts), keys)


def stand_ins(cascade: Cascade) -> Iterator[tuple[TableName, Batch]]:
    """For each table that the cascade may have reached, a `STALE` change in each transaction in which it may have."""
    for is_delete in (True, False):
        changes = cascade.changes.take(cascade.changes.is_op(Op.DELETE) == is_delete)
        if not len(changes):
            continue
        changes = changes.take(pc.index_in(pc.unique(changes.marks), changes.marks).to_numpy())
        count = len(changes)
        ops = np.full(count, Op.STALE, np.uint8)
        order = np.zeros(count, np.int64)
        for table in dict.fromkeys(key.child for key, _ in firings_from(cascade.keys, [(cascade.key, is_delete)])):
            blank = Rows(count)
            yield (
                table,
                Batch(str(table), ops, blank, blank, changes.marks, changes.times, order=order, cascades=(cascade,)),
            )
