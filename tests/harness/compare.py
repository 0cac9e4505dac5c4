"""Compares tables as multisets of rows of text, by column name.

A database takes part by having `transient_errors` and a context manager `reading()`, whose reader has
- `tables`: the column names of each `(schema, name)`,
- `rows(table, columns)`: tuples of text or None, spelled as PostgreSQL spells them,
- `query(statement)`: a list of rows,
- and, in PostgreSQL, `digest(table, columns)`, which is quicker than reading the rows.
"""

from collections import Counter
from itertools import islice


def differences(source, target, tables=None):
    """One line for each source table that the target lacks or holds differently.

    `tables` limits the comparison: a list of "schema.name", or a dict from the source's names to the target's.
    """
    with source.reading() as ours, target.reading() as theirs:
        if tables is None:
            pairs = {table: table for table in ours.tables}
        else:
            names = tables if isinstance(tables, dict) else {name: name for name in tables}
            pairs = {_split(name): _split(copy) for name, copy in names.items()}
        assert pairs, "There is nothing to compare"
        found = {table: _difference(ours, table, theirs, copy) for table, copy in pairs.items()}
    return [f"{'.'.join(table)}: {difference}" for table, difference in found.items() if difference]


def assert_equal(source, target, tables=None):
    found = differences(source, target, tables)
    assert not found, "\n".join(found)


def wait_equal(running, source, target, tables=None, *, timeout=60):
    """Waits for the `running` command to make the target equal."""
    found = []

    def equal():
        try:
            found[:] = differences(source, target, tables)
        except target.transient_errors as error:
            found[:] = [repr(error)]
        return not found

    running.wait_until(equal, lambda: "equal tables:\n" + "\n".join(found), timeout=timeout, interval=0.2)


def table_names(database):
    with database.reading() as reader:
        return {".".join(table) for table in reader.tables}


def _split(name):
    return tuple(name.split(".", 1))


def _difference(ours, table, theirs, copy):
    columns = ours.tables[table]
    if copy not in theirs.tables:
        return "not on the target"
    if sorted(columns) != sorted(theirs.tables[copy]):
        return f"columns {columns} on the source, {theirs.tables[copy]} on the target"
    # Digests first, so that equal tables of millions of rows need no memory.
    if (
        hasattr(ours, "digest")
        and hasattr(theirs, "digest")
        and ours.digest(table, columns) == theirs.digest(copy, columns)
    ):
        return None
    if _digest(ours.rows(table, columns)) == _digest(theirs.rows(copy, columns)):
        return None
    expected, actual = Counter(ours.rows(table, columns)), Counter(theirs.rows(copy, columns))
    return f"{columns}: missing {_sample(expected - actual)}; extra {_sample(actual - expected)}"


def _digest(rows):
    return sum(hash(repr(row)) for row in rows)


def _sample(rows):
    return f"{rows.total()} [{', '.join(repr(row)[:300] for row in islice(rows, 3))}]"
