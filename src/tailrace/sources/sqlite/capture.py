"""Keeps a table's triggers in step with the table, and describes the table as they log it."""

import sqlite3
from collections.abc import Collection, Sequence
from sqlite3 import Connection

from tailrace.model.errors import TableError
from tailrace.model.schema import Column, Table, TableName
from tailrace.sources.sqlite.catalog import Structure, read_structures
from tailrace.sources.sqlite.changetable import Capture, ChangeTable, Layout, seq_of
from tailrace.sources.sqlite.database import quote
from tailrace.sources.sqlite.triggers import Triggers, odd_key

SCHEMA = "main"


def read_tables(
    connection: Connection, log: ChangeTable, as_text: Sequence[str], only: str | None = None
) -> list[Table]:
    captures = log.captures(connection, only)
    return [_table(log, found, captures.get(found.name)) for found in read_structures(connection, as_text, only)]


def _table(log: ChangeTable, structure: Structure, capture: Capture | None) -> Table:
    key = _key(structure, capture)
    return Table(
        id=structure.name,
        name=TableName(SCHEMA, structure.name),
        columns=structure.columns,
        key=key,
        primary_key=key,
        whole_before=True,
        signature=structure.signature,
        fingerprint={
            "sql": structure.sql,
            # A migration may rebuild the table and put our triggers back as they were.
            "root": structure.root,
            "triggers": [capture.id, capture.layout.since] if capture and is_current(log, structure, capture) else None,
        },
    )


def _key(structure: Structure, capture: Capture | None) -> tuple[str, ...]:
    return () if capture and capture.odd_key and odd_key(structure, "") else structure.primary_key


def is_current(log: ChangeTable, structure: Structure, capture: Capture) -> bool:
    """Whether the triggers are those that we would write now, and fire before any of the application's."""
    layout = capture.layout
    if structure.refusal or capture.odd_key is None:
        return False
    if (layout.signature, layout.key) != (structure.signature, _key(structure, capture)):
        return False
    relevant = [t for t in structure.triggers if t.name.startswith(log.prefix) or not t.name.startswith("tailrace_")]
    expected = list(Triggers(log, structure, capture).statements().values())
    return [trigger.sql for trigger in relevant[-len(expected) :]] == expected


def logged_columns(structure: Structure, excluded: Collection[str]) -> tuple[Column, ...]:
    return tuple(c for c in structure.columns if c.name not in excluded or c.name in structure.primary_key)


def remove_triggers(connection: Connection, log: ChangeTable, structure: Structure) -> None:
    for trigger in structure.triggers:
        if trigger.name.startswith(log.prefix):
            connection.execute(f"DROP TRIGGER {quote(trigger.name)}")


def make_triggers(connection: Connection, log: ChangeTable, structure: Structure, excluded: Collection[str]) -> None:
    """After a `TableError`, roll back."""
    remove_triggers(connection, log, structure)
    key = _key(structure, log.captures(connection, structure.name).get(structure.name))
    names = tuple(column.name for column in structure.columns)
    logged = logged_columns(structure, excluded)
    layout = Layout(structure.name, structure.signature, names, logged, key, seq_of(log.head(connection)))
    odd = None if key and odd_key(structure, "") else key != structure.primary_key
    before = _faults(connection, structure)
    try:
        for statement in Triggers(log, structure, log.add(connection, layout, odd)).statements().values():
            connection.execute(statement)
        faults = _faults(connection, structure) - before
    except sqlite3.OperationalError as error:
        if error.sqlite_errorcode != sqlite3.SQLITE_ERROR:
            raise
        faults = {str(error)}
    if faults:
        raise TableError(f"cannot have triggers that SQLite accepts here ({min(faults)})")


def _faults(connection: Connection, structure: Structure) -> set[str]:
    """SQLite compiles a trigger only when it is to fire, which must not be how the application finds a mistake."""
    table = quote(structure.name)
    faults = set()
    column = quote(next(column.name for column in structure.columns if column.name not in structure.generated))
    writes = (f"INSERT INTO {table} DEFAULT VALUES", f"UPDATE {table} SET {column} = 1", f"DELETE FROM {table}")
    (version,) = connection.execute("PRAGMA schema_version").fetchone()
    for write in writes:
        try:
            # A cached EXPLAIN is never compiled again, so its text must be new.
            connection.execute(f"EXPLAIN {write} -- {version}").close()
        except sqlite3.OperationalError as error:
            faults.add(str(error))
    return faults


def has_odd_key(connection: Connection, structure: Structure) -> bool:
    query = f"SELECT 1 FROM {quote(structure.name)} AS stored WHERE {odd_key(structure, 'stored') or 0} LIMIT 1"
    return bool(connection.execute(query).fetchall())
