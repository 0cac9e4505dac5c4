"""Adds many tables to the publication in a few round trips, as far as that needs no waiting."""

from collections.abc import Sequence

import psycopg

from tailrace.drivers.postgres.connection import Connection, quote
from tailrace.model.schema import Table
from tailrace.sources.postgres.locks import impatient
from tailrace.sources.postgres.readiness import lacks_identity

_MOST_TABLES = 100
"""Their writers all wait for the few round trips that a group takes."""


def publish_together(connection: Connection, publication: str, tables: Sequence[Table]) -> list[Table]:
    """Returns the tables that are left, each of which needs patience or an explanation of its own."""
    left = [table for table in tables if table.parts]
    plain = [table for table in tables if not table.parts]
    for start in range(0, len(plain), _MOST_TABLES):
        left += _publish_by_halves(connection, publication, plain[start : start + _MOST_TABLES])
    return left


def _publish_by_halves(connection: Connection, publication: str, tables: Sequence[Table]) -> list[Table]:
    if len(tables) == 1:
        return list(tables)
    if _publish_all(connection, publication, tables):
        return []
    half = len(tables) // 2
    left = _publish_by_halves(connection, publication, tables[:half])
    return left + _publish_by_halves(connection, publication, tables[half:])


def _publish_all(connection: Connection, publication: str, tables: Sequence[Table]) -> bool:
    listed = ", ".join(f"ONLY {quote(*table.name)}" for table in tables)
    try:
        with impatient(connection):
            # Without the lock, a writer that is already open could go on unpublished. Waiting for one table while
            # holding others could deadlock the application.
            connection.execute(f"LOCK TABLE {listed} IN SHARE ROW EXCLUSIVE MODE NOWAIT")
            if lacks_identity(connection, tables):
                return False
            connection.execute(f"ALTER PUBLICATION {publication} ADD TABLE {listed}")
    except psycopg.Error:
        if connection.broken:
            raise
        return False
    return True
