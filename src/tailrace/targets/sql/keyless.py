"""Ends rows of a table without a key, which match by exact value, one copy for each."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tailrace.model.batch import Indices, Mask, Rows
from tailrace.model.destination import DELETED, VALID_FROM, VALID_TO, Mode
from tailrace.model.errors import Transient
from tailrace.model.key_events import codes
from tailrace.model.schema import Kind, Type
from tailrace.targets.relational.naming import both
from tailrace.targets.sql.dialect import Session
from tailrace.targets.sql.pending import Pending, Steps, known
from tailrace.targets.sql.stage import Stage
from tailrace.targets.sql.table import SqlTable
from tailrace.targets.sql.value_index import value_indexes

_COMPARABLE = (Kind.INT, Kind.DECIMAL, Kind.UUID, Kind.TIMESTAMP, Kind.TIMESTAMPTZ, Kind.DATE)
_MOST_SHARERS = 8


def end_by_value(table: SqlTable, session: Session, rows: Rows) -> Steps[Pending[int]]:
    """Ends one live row for each of these, and returns how many it found. In history mode they carry `_valid_to`."""
    if table.dialect.row_id:
        return _end_by_row_id(table, session, rows)
    names = table.writable(table.names)
    as_stored = table.read_back(session, rows, names)
    yield
    # From here on, two rows are the same exactly if their texts are.
    rows = rows.with_cells(as_stored.result().cells)
    indexed = _suits_index(table, rows)
    ended = yield from _end_by_rewriting(table, session, rows.take(indexed), by_index=True)
    ended += yield from _end_by_rewriting(table, session, rows.take(~indexed), by_index=False)
    return known(ended)


def usable_value_index(table: SqlTable) -> list[str]:
    """Returns the destination's columns that an index for finding rows by value covers, or none without one."""
    if table.dialect.value_index is None:
        return []
    ours = {table.dialect.normalise_name(name): name for name in table.writable(table.names)}
    for index in value_indexes(table.stored):
        if index.columns and all(column in ours for column in index.columns):
            return [ours[column] for column in index.columns]
    return []


def _by_index(table: SqlTable, stage: Stage, values: Mapping[str, str]) -> str:
    """Returns `ValueIndex.condition` for these staged values, or nothing if the table has no such index."""
    covered = usable_value_index(table)
    if not covered or not table.dialect.value_index:
        return ""
    stored = list(table.refs(covered).values())
    return table.dialect.value_index.condition(stored, [values[name] for name in covered], str(stage))


def _suits_index(table: SqlTable, rows: Rows) -> Mask:
    """Many different rows that share an entry of the index would each read all the others, so one scan finds those."""
    covered = usable_value_index(table)
    value_index = table.dialect.value_index
    if not covered or not value_index:
        return np.zeros(len(rows), np.bool_)
    parts = Rows(len(rows), {name: value_index.indexed_part(rows.column(name)) for name in covered})
    entries = codes(parts.encode(covered))
    sharers = np.bincount(entries[_first_copies(rows, table.writable(table.names))])
    return np.less_equal(sharers[entries], _MOST_SHARERS)


def _first_copies(rows: Rows, names: Sequence[str]) -> Indices:
    _, places = np.unique(codes(rows.encode(names)), return_index=True)
    return places


def _end_by_row_id(table: SqlTable, session: Session, rows: Rows) -> Pending[int]:
    """Numbers the copies of each value on both sides, and pairs them."""
    stage = table.stage()
    names = table.writable(table.names)
    values = table.staged(stage, rows, names)
    time = table.end_times(stage, rows)
    number = stage.add_row_numbers(len(rows))
    by_index = _by_index(table, stage, values)
    narrow = by_index
    carried = ""
    if not by_index and (probe := _probe_column(table, rows, names)):
        narrow = f"{table.ref(probe)} IN (SELECT probe FROM gone)"
        if rows.column(probe).null_count:
            narrow = f"({narrow} OR {table.ref(probe)} IS NULL)"
        carried = f", {values[probe]} AS probe"
    ids = [f"id{i}" for i in range(len(table.dialect.row_id))]
    hidden = list(zip(table.dialect.row_id, ids, strict=True))
    oldest = table.ref(VALID_FROM) if table.destination.mode is Mode.HISTORY else "0"
    pairs = f"""(
        WITH gone AS (SELECT {table.image(values)} AS image, {time} AS ended, {number} AS n {carried} FROM {stage}),
        kept AS (
            SELECT {", ".join(f"t.{own} AS {id_}" for own, id_ in hidden)}, {oldest} AS n,
                   {table.image(table.refs(names))} AS image
            FROM {table.stored.relation} t WHERE {both(table.scope(), narrow)})
        SELECT {", ".join(ids)}, ended
        FROM (SELECT *, row_number() OVER (PARTITION BY image ORDER BY n) AS nth FROM gone) g
        JOIN (SELECT *, row_number() OVER (PARTITION BY image ORDER BY n) AS nth FROM kept
              WHERE image IN (SELECT image FROM gone)) k ON g.image = k.image AND g.nth = k.nth) pairs"""
    same = " AND ".join(f"t.{own} = pairs.{id_}" for own, id_ in hidden)
    return table.end(session, "pairs.ended", both(by_index), pairs, same, stage)


def _end_by_rewriting(table: SqlTable, session: Session, rows: Rows, by_index: bool) -> Steps[int]:
    """Takes out every copy, pairs them here, and puts back the rest, since SQL cannot tell identical rows apart."""
    if not len(rows):
        return 0
    names = table.writable(table.names)
    mode = table.destination.mode
    stage = table.stage()
    if by_index:
        values = table.staged(stage, rows.take(_first_copies(rows, names)), names)
        where = table.scope()
        joining = (str(stage), both(_by_index(table, stage, values), table.same(values)))
    else:
        where = both(table.scope(), _equals_a_staged_row(table, stage, rows, names))
        joining = ("", "")
    our_columns = [column.name for column in table.destination.all_columns]
    all_columns = table.writable([*our_columns, *table.user_columns])
    relation = table.dialect.joined(table.stored, *joining)
    copies = table.send_read(session, table.refs(all_columns), f"FROM {relation} WHERE {where}", stage)
    yield
    found = copies.result()
    if not len(found):
        return 0
    if mode is Mode.HISTORY:
        # The oldest copy ends first.
        found = found.take(pc.sort_indices(found.column(VALID_FROM)).to_numpy())

    ended, ended_by = _pair_copies(found.encode(names), rows.encode(names))
    kept = [found.take(np.setdiff1d(np.arange(len(found)), ended))]
    if mode is not Mode.MIRROR:
        marked = found.take(ended).with_constants(table.stamps)
        if mode is Mode.HISTORY:
            kept.append(marked.with_cells({VALID_TO: rows.column(VALID_TO).take(ended_by)}))
        else:
            kept.append(marked.with_constants({DELETED: "t"}))

    deleted = session.send_run(table.dialect.delete(table.stored, where, *joining), stage)
    yield
    if deleted.result() != len(found):
        raise Transient(f"Something else changed {table.destination.name} on the target during the cycle.")
    put_back = Rows.concat(kept)
    if len(put_back):
        columns = [table.column(name) for name in all_columns]
        session.send_append(table.stored, columns, [put_back.column(name) for name in all_columns])
    return len(ended)


def _equals_a_staged_row(table: SqlTable, stage: Stage, rows: Rows, names: Sequence[str]) -> str:
    """Stages the rows, and returns the condition that a stored row has exactly the values of one of them."""
    values = table.staged(stage, rows, names)
    pairs = []
    # Rows that do not suit the table's index of values must not be led to it by one of its columns.
    indexed = usable_value_index(table)
    probes = [name for name in names if name not in indexed and not rows.column(name).null_count]
    if probe := _probe_column(table, rows, probes):
        pairs.append((table.ref(probe), values[probe]))
    if image := table.image(values):
        pairs.append((table.image(table.refs(names)) or "", image))
        return table.dialect.among(pairs, str(stage))
    return table.dialect.among(pairs, str(stage), table.same(values))


def _pair_copies(stored: pa.Array, wanted: pa.Array) -> tuple[Indices, Indices]:
    """Pairs the nth stored copy of each value with the nth wanted one, and returns the pairs' places on each side."""
    all_codes = codes(pa.concat_arrays([stored, wanted]))
    stored_codes, wanted_codes = np.split(all_codes, [len(stored)])
    # One number stands for a value and for which of its copies this is.
    stored_copies = _copy_numbers(stored_codes) * len(all_codes) + stored_codes
    wanted_copies = _copy_numbers(wanted_codes) * len(all_codes) + wanted_codes
    _, in_stored, in_wanted = np.intersect1d(stored_copies, wanted_copies, assume_unique=True, return_indices=True)
    return in_stored, in_wanted


def _copy_numbers(values: Indices) -> Indices:
    """Counts, for each value, the equal ones that come before it."""
    order = np.argsort(values, kind="stable")
    numbers = np.empty(len(values), np.int64)
    numbers[order] = np.arange(len(values)) - np.searchsorted(values[order], values[order])
    return numbers


def _probe_column(table: SqlTable, rows: Rows, names: Sequence[str]) -> str | None:
    """Chooses a column whose `=` spares most rows the cost of their image, through an index if there is one."""
    dialect = table.dialect
    indexed = {index.columns[0] for index in table.stored.indexes if index.columns}

    def merit(name: str) -> tuple[bool, int, bool]:
        distinct = pc.count_distinct(rows.column(name)).as_py()
        kind = table.column(name).type.kind
        return dialect.normalise_name(name) in indexed, distinct, kind not in (Kind.TEXT, Kind.DATE)

    def usable(name: str) -> bool:
        column = table.column(name)
        text = column.declared == dialect.type_name(Type(Kind.TEXT, column.type.precision))
        return (text or column.type.kind in _COMPARABLE) and dialect.indexable(column.declared)

    return max(filter(usable, names), key=merit, default=None)
