"""A short-lived cache of what the target's catalog says about its tables."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from tailrace.model.schema import TableName
from tailrace.targets.relational.catalog import Stored
from tailrace.targets.relational.checks import missing_table
from tailrace.targets.sql.dialect import Dialect, Session

_FRESH_SECONDS = 30
"""An index that the user adds can go unnoticed for this long."""


class _Cached(NamedTuple):
    table: Stored
    read_at: float


class Catalog:
    def __init__(self, dialect: Dialect) -> None:
        self._dialect = dialect
        self._known: dict[TableName, _Cached] = {}

    def read(self, session: Session, names: Sequence[TableName]) -> dict[TableName, Stored]:
        """Reads the tables afresh, and leaves out those that do not exist."""
        normalise_table = self._dialect.normalise_table
        now = time.monotonic()
        found = {normalise_table(stored.name): stored for stored in session.describe(names)}
        self._known.update({name: _Cached(stored, now) for name, stored in found.items()})
        return {name: found[normalise_table(name)] for name in names if normalise_table(name) in found}

    def refresh(self, session: Session, names: Sequence[TableName]) -> None:
        """Reads together those of the tables that `require` would read one by one."""
        outdated = [name for name in names if not self._fresh(name)]
        if len(outdated) > 1:
            self.read(session, outdated)

    def require(self, session: Session, name: TableName) -> Stored:
        stored = self._fresh(name) or self.read(session, [name]).get(name)
        if stored is None:
            raise missing_table(name)
        return stored

    def _fresh(self, name: TableName) -> Stored | None:
        cached = self._known.get(self._dialect.normalise_table(name))
        return cached.table if cached and time.monotonic() - cached.read_at <= _FRESH_SECONDS else None

    def find(self, session: Session, name: TableName) -> Stored | None:
        """Checks the cache against the table first, because DDL must not go by columns that have since changed."""
        present = session.glance(name)
        if present is None:
            return None
        cached = self._known.get(self._dialect.normalise_table(name))
        if cached and _outline(cached.table) != _outline(present):
            self.forget(name)
        return self.require(session, name)

    def forget(self, name: TableName | None = None) -> None:
        if name is None:
            self._known.clear()
        else:
            self._known.pop(self._dialect.normalise_table(name), None)


def _outline(table: Stored) -> list[tuple[str, str, bool]]:
    return [(column.name, column.declared, column.nullable) for column in table.columns.values()]
