"""Fills in the generated columns that the log leaves out, by having the server evaluate their expressions."""

import re
import time
from dataclasses import replace

import numpy as np

from tailrace.drivers.postgres.arrays import select_text
from tailrace.drivers.postgres.connection import Connection, quote
from tailrace.model.batch import Batch, Indices, Mask, Rows
from tailrace.model.errors import Transient
from tailrace.model.schema import Table
from tailrace.sources.postgres.locks import impatient

_VISIBLE_SECONDS = 2


def add_generated(connection: Connection, table: Table, batch: Batch, xids: Indices) -> Batch:
    new = batch.new
    old = batch.old
    known_names = set(batch.layout)
    for name in table.fingerprint["computed"]:
        inputs = inputs_of(table, name)
        if not set(inputs) <= set(batch.layout):
            # The publication's column list leaves an input out, so the task does not need this column.
            continue
        known_names.add(name)
        # Where the log leaves out every input, none has changed, and so neither has this column.
        unchanged = np.full(len(new), bool(inputs))
        for column in inputs:
            unchanged &= new.lacks([column])
        if (partly := new.lacks(inputs) & ~unchanged & batch.has_new).any():
            _wait_until_visible(connection, xids)
            known = new.filled_from(_read_again(connection, table, new, partly, inputs), inputs)
        else:
            known = new
        new = _evaluate(connection, table, name, known, batch.has_new, new)
        if table.whole_before:
            old = _evaluate(connection, table, name, old, batch.has_old, old)
    return replace(batch, new=new, old=old, layout=tuple(name for name in table.layout if name in known_names))


def inputs_of(table: Table, name: str) -> list[str]:
    expression = re.sub(r"""("(?:[^"]|"")*")|'(?:[^']|'')*'""", r"\1", table.fingerprint["generated"][name])
    words = set(re.findall(r'"(?:[^"]|"")*"|[\w$]+', expression))
    plain = [column for column in table.layout if column not in table.fingerprint["generated"]]
    return [column for column in plain if column in words or quote(column) in words]


def typed_parameters(table: Table, names: list[str]) -> str:
    """A relation of the parameters in these columns' types, after a first one that only gives the row count."""
    types = {c.name: c.type for c in table.columns}
    collations = table.fingerprint["collations"]
    values = [
        f"c{i}::{types[n]}{' COLLATE ' + collations[n] if n in collations else ''} AS {quote(n)}"
        for i, n in enumerate(names, 1)
    ]
    numbers = range(len(names) + 1)
    arrays = ", ".join(f"${i + 1}::text[]" for i in numbers)
    aliases = ", ".join(f"c{i}" for i in numbers)
    columns = ", ".join([*values, "tailrace_row"])
    return f"(SELECT {columns} FROM unnest({arrays}) WITH ORDINALITY given ({aliases}, tailrace_row)) given"


def _spread(found: Rows, where: Mask) -> Rows:
    return Rows.concat([found, Rows(1)]).take(np.where(where, np.cumsum(where) - 1, len(found)))


def _evaluate(connection: Connection, table: Table, name: str, known: Rows, counts: Mask, into: Rows) -> Rows:
    inputs = inputs_of(table, name)
    wanted = counts & ~known.lacks(inputs)
    if not wanted.any():
        return into
    rows = known.take(wanted)
    type_ = next(column.type for column in table.columns if column.name == name)
    expression = table.fingerprint["generated"][name]
    query = f"SELECT ({expression})::{type_} FROM {typed_parameters(table, inputs)} ORDER BY tailrace_row"
    values = _spread(select_text(connection, query, [rows.column(c) for c in ("", *inputs)], [name]), wanted)
    return into.with_cells(values.cells, {name: counts & ~wanted})


def _read_again(connection: Connection, table: Table, new: Rows, where: Mask, inputs: list[str]) -> Rows:
    """Today's large values. If they have changed since, a later change to the row puts that right."""
    rows = new.take(where)
    key = list(table.key)
    same = " AND ".join(f"stored.{quote(column)} = given.{quote(column)}" for column in key)
    query = f"""SELECT {", ".join(f"stored.{quote(column)}" for column in (*inputs, key[0]))}
                FROM {typed_parameters(table, key)}
                LEFT JOIN {"" if table.parts else "ONLY "}{quote(*table.name)} stored ON {same} ORDER BY tailrace_row"""
    with impatient(connection):
        found = select_text(connection, query, [rows.column(column) for column in ("", *key)], [*inputs, ""])
    gone = found.column("").is_null().to_numpy(zero_copy_only=False)
    return _spread(Rows(len(found), found.select(inputs).cells, dict.fromkeys(inputs, gone)), where)


def _wait_until_visible(connection: Connection, xids: Indices) -> None:
    """A commit is in the log before others can see it, for long if it waits for a synchronous standby."""
    query = "SELECT FROM pg_locks WHERE locktype = 'transactionid' AND granted AND transactionid::text = ANY (%s)"
    deadline = time.monotonic() + _VISIBLE_SECONDS
    while connection.execute(query, [[str(xid) for xid in xids.tolist()]]).rowcount:
        if time.monotonic() > deadline:
            raise Transient("A commit on the source is logged but not yet visible; it may be waiting for a standby.")
        time.sleep(0.005)
