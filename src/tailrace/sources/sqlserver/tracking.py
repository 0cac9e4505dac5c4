"""SQL Server's Change Tracking, which every edition has. It keeps only keys, so rows are read as they now are."""

import hashlib
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import NamedTuple

from tailrace.drivers.dbapi import Session
from tailrace.drivers.spelling import spell_records
from tailrace.drivers.sqlserver import Server, quote
from tailrace.drivers.stores import database_store
from tailrace.model.batch import Op, Rows
from tailrace.model.connector import Endpoint
from tailrace.model.errors import Problem, Stale, TableError
from tailrace.model.schema import Table
from tailrace.model.scope import Doubt
from tailrace.model.source import Need
from tailrace.model.store import Store
from tailrace.sources.shared.change_tables.contract import Tracked
from tailrace.sources.shared.columns import columns_named
from tailrace.sources.shared.polling import Cursor, Found, PollingSource
from tailrace.sources.sqlserver import altering, tracking_readiness, values
from tailrace.sources.sqlserver.catalog import identity, read_catalog

_VERSIONS = """
SELECT CHANGE_TRACKING_CURRENT_VERSION(), c.begin_version, CHANGE_TRACKING_MIN_VALID_VERSION(c.object_id), t.modify_date
FROM sys.change_tracking_tables c JOIN sys.tables t ON t.object_id = c.object_id WHERE c.object_id = ?
"""


class _Cursor(NamedTuple):
    """It is stored, as a list."""

    version: int
    began: int
    """Tracking of the table began at this version. TRUNCATE begins it again."""
    altered: str
    """The table's date of alteration, but only while the database is still at the version `began`."""
    has_rows: bool
    """This too is known only then."""


class TrackingSource(PollingSource):
    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint.options.poll)
        self._endpoint = endpoint
        self._server = Server(endpoint.url, "source")

    def store(self) -> Store:
        return database_store(self._endpoint, self._server.rows)

    def identity(self) -> str:
        return f"{identity(self._server)} by change tracking"

    def _catalog(self) -> dict[str, Tracked]:
        with self._server.session() as session:
            session.run(altering.GIVE_WAY)
            found = read_catalog(session, with_captures=False)
        return {tracked.table.id: replace(tracked, table=_as_polled(tracked.table)) for tracked in found}

    def tables(self) -> list[Table]:
        return [tracked.table for tracked in self._catalog().values()]

    def check(self, needs: Sequence[Need]) -> list[Problem]:
        catalog = self._catalog()
        with self._server.session() as session:
            return [*super().check(needs), *tracking_readiness.problems(session, needs, catalog)]

    def mend(self, needs: Sequence[Need]) -> list[Problem]:
        return altering.mend_automatic(self._server, lambda: self.check(needs))

    @contextmanager
    def _one_moment(self) -> Iterator[Session]:
        """Within a snapshot transaction, neither commits nor the cleanup can come between two statements.

        After an error the connection is closed, which ends the transaction.
        """
        with self._server.session() as session:
            session.run("SET TRANSACTION ISOLATION LEVEL SNAPSHOT")
            session.run("BEGIN TRANSACTION")
            yield session
            session.run("COMMIT TRANSACTION")
            session.run("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")

    def cursor(self, table: Table) -> Cursor:
        with self._one_moment() as session:
            return list(_present(session, table)[0])

    def poll(self, table: Table, columns: Sequence[str], cursor: Cursor) -> Generator[Found | Doubt, None, Cursor]:
        last = _Cursor(*cursor)
        with self._one_moment() as session:
            present, oldest_valid = _present(session, table)
            if not oldest_valid <= last.version <= present.version or last.began != present.began:
                yield Doubt("it was truncated or restored, or its changes were cleaned up before they were read")
                return list(present)
            if last.altered and _may_have_begun_again(session, table, last):
                yield Doubt("it may have been truncated")
            if present.version > last.version:
                yield from _changes(session, table, columns, last.version)
        return list(present)

    def read(self, table: Table, columns: Sequence[str]) -> Iterator[Rows]:
        tracked = self._catalog().get(table.id)
        if not tracked or tracked.table != table:
            raise Stale("it was altered while it was being read")
        wanted = columns_named(table, columns)
        query = f"SELECT {values.listed(wanted)} FROM {quote(*table.name)}"
        with self._one_moment() as session, closing(session.pieces(query)) as pieces:
            for piece in pieces:
                yield spell_records(wanted, piece, values.spell)

    def close(self) -> None:
        self._server.close()


def _as_polled(table: Table) -> Table:
    layout = [(column.name, column.id, str(column.type)) for column in table.columns]
    signature = hashlib.sha256(repr(layout).encode()).hexdigest()[:16]
    return replace(table, key=table.primary_key, whole_before=False, inexact=True, signature=signature)


def _present(session: Session, table: Table) -> tuple[_Cursor, int]:
    """Also returns the oldest version from which the table's changes are still known."""
    found = session.rows(_VERSIONS, [int(table.id)])
    if not found or None in found[0]:
        raise TableError(f"Change Tracking is off for {table.name}, or this user may not view it.")
    version, began, oldest_valid, altered = found[0]
    if version > began:
        return _Cursor(version, began, "", False), oldest_valid
    has_rows = bool(session.rows(f"SELECT TOP 1 1 FROM {quote(*table.name)}"))
    return _Cursor(version, began, str(altered), has_rows), oldest_valid


def _changed_keys(table: Table, since: int) -> tuple[str, str]:
    """Returns the table's changes as `c`, and the condition that pairs them with its rows, `t`."""
    same_key = " AND ".join(f"t.{quote(name)} = c.{quote(name)}" for name in table.key)
    return f"CHANGETABLE(CHANGES {quote(*table.name)}, {int(since)}) AS c", same_key


def _may_have_begun_again(session: Session, table: Table, last: _Cursor) -> bool:
    """Tracking that begins again at the very version at which it began shows in no number.

    Turning it off and on alters the table, and a TRUNCATE leaves only rows that have a tracked change.
    """
    if str(session.value("SELECT modify_date FROM sys.tables WHERE object_id = ?", [int(table.id)])) != last.altered:
        return True
    changes, same_key = _changed_keys(table, last.version)
    untouched = f"{quote(*table.name)} AS t LEFT JOIN {changes} ON {same_key} WHERE c.SYS_CHANGE_VERSION IS NULL"
    return last.has_rows and not session.rows(f"SELECT TOP 1 1 FROM {untouched}")


def _changes(session: Session, table: Table, names: Sequence[str], since: int) -> Iterator[Found]:
    key = columns_named(table, table.key)
    others = columns_named(table, [name for name in names if name not in table.key])
    selected = [values.whole(f"c.{quote(column.name)}", column.type) for column in key]
    selected += [values.whole(f"t.{quote(column.name)}", column.type) for column in others]
    selected.append(f"CASE WHEN t.{quote(table.key[0])} IS NULL THEN 1 ELSE 0 END")
    changes, same_key = _changed_keys(table, since)
    query = f"SELECT {', '.join(selected)} FROM {changes} LEFT JOIN {quote(*table.name)} AS t ON {same_key}"
    with closing(session.pieces(query)) as pieces:
        for piece in pieces:
            if gone := [record for record in piece if record[-1]]:
                yield Op.DELETE, spell_records(key, gone, values.spell)
            if present := [record for record in piece if not record[-1]]:
                yield Op.UPDATE, spell_records([*key, *others], present, values.spell).select(names)
