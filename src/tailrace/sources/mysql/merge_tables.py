"""Finds the rows that were written through a MERGE table.

They are logged under its name, and not under that of the MyISAM table that holds them. But the statement also maps
each table beneath it, so the log itself says which ones may have changed.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache

from tailrace.drivers.mysql.connection import Connection
from tailrace.drivers.mysql.types import read_columns
from tailrace.model.batch import Batch
from tailrace.model.schema import Column, Table, TableName
from tailrace.model.scope import Doubt
from tailrace.sources.mysql.layout import Layout
from tailrace.sources.shared.stale_rows import in_doubt

MERGE = "MRG_MyISAM"
REASON = "it may have been written through a MERGE table"


def is_merge(table: Table) -> bool:
    """MySQL and MariaDB spell the engine's name in different cases."""
    return bool(table.fingerprint["engine"].lower() == MERGE.lower())


@lru_cache(4096)
def with_part(whole: Layout, part: Layout) -> Layout:
    """Notes that `part` may lie beneath `whole`, if their rows are stored alike."""
    if part in whole.parts or _storage(whole) != _storage(part):
        return whole
    return replace(whole, parts=(*whole.parts, part))


def _storage(layout: Layout) -> list[tuple[int, int, int]]:
    return [(field.stored, field.size, field.prefix) for field in layout.fields]


def read_merge_columns(connection: Connection, name: TableName) -> Sequence[Column] | None:
    """Returns no columns for a table of another engine, and None if it is gone or the account cannot see it."""
    query = "SELECT LOWER(engine) FROM information_schema.tables WHERE table_schema = %s AND table_name = %s"
    engines = [engine for (engine,) in connection.run(query, [*name])]
    if not engines:
        return None
    if MERGE.lower() not in engines:
        return ()
    return next(iter(read_columns(connection, name.schema, [name.name]).values()), None)


def may_lie_beneath(part: Table, whole: Sequence[Column] | None) -> bool:
    """For a TRUNCATE, which maps no table. The catalog may be ahead of the log, so it is not asked for the list."""
    if whole is None:
        return True
    return [column.type.kind for column in part.columns] == [column.type.kind for column in whole]


def doubts_in(batch: Batch, whole: Layout, part: Layout, key: Sequence[str]) -> Iterator[Doubt]:
    """`batch` has the changes that were logged for `whole`. Columns are paired by their places."""
    names = {ours.name: theirs.name for ours, theirs in zip(whole.fields, part.fields, strict=True)}
    old = batch.old.rename(names)
    new = batch.new.rename(names).filled_from(old, key)
    yield from in_doubt(replace(batch, new=new, old=old), key, dict.fromkeys(range(len(batch)), REASON)).doubts
