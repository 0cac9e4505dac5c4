"""Any SQLAlchemy database as a source. With no log to read, it compares copies or polls a cursor column."""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from datetime import date, datetime, timedelta
from typing import Any

import sqlalchemy as sa

from tailrace.drivers.interrupts import Interrupter
from tailrace.model.batch import Op, Rows
from tailrace.model.connector import Endpoint
from tailrace.model.errors import Problem, TableError
from tailrace.model.schema import Column, Kind, Table
from tailrace.model.source import Need, Source
from tailrace.model.store import Store
from tailrace.sources.generic import GenericOptions
from tailrace.sources.generic.database import Database, column_name
from tailrace.sources.shared.copy_diff.source import CopySource
from tailrace.sources.shared.polling import Cursor, Found, PollingSource

_TIMES = (Kind.TIMESTAMP, Kind.TIMESTAMPTZ, Kind.DATE)
_TIME_OVERLAP = timedelta(minutes=5)
_COUNT_OVERLAP = 1000


def create(endpoint: Endpoint) -> Source:
    return CursorSource(endpoint) if endpoint.options.cursor else ComparingSource(endpoint)


class ComparingSource(CopySource):
    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        self._database = Database(endpoint, self.interrupter)

    def store(self) -> Store:
        return self._database.store()

    def identity(self) -> str:
        return self._database.identity()

    def catalog(self) -> list[Table]:
        return self._database.tables()

    def read_copy(self, table: Table, columns: Sequence[str]) -> Iterator[Rows]:
        return self._database.rows(table, columns)

    def check(self, needs: Sequence[Need]) -> list[Problem]:
        return self._database.unreadable(needs)

    def close(self) -> None:
        super().close()
        self._database.close()


class CursorSource(PollingSource):
    """A table's cursor is the column's name, and the greatest value that it has had, as text."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._options: GenericOptions = endpoint.options
        super().__init__(self._options.poll)
        self._database = Database(endpoint, Interrupter())

    def store(self) -> Store:
        return self._database.store()

    def identity(self) -> str:
        return f"{self._database.identity()} by cursor"

    def tables(self) -> list[Table]:
        return [replace(table, inexact=True) for table in self._database.tables()]

    def check(self, needs: Sequence[Need]) -> list[Problem]:
        problems = [*super().check(needs), *self._database.unreadable(needs)]
        for need in needs:
            try:
                self._column(need.table)
            except TableError as error:
                problems.append(Problem(error.message, error.fix, table=str(need.table.name)))
        fix = "`tailrace verify TASK --repair` removes them. Without `cursor`, copies are compared, which sees them."
        return [*problems, Problem("Polling a cursor column does not see deleted rows.", fix, warning=True)]

    def _column(self, table: Table) -> Column:
        fix = "Take the table in a task without `cursor`, which compares copies."
        if not table.key:
            raise TableError(f"{table.name} has no primary key, so polling cannot tell which row changed.", fix)
        known = {column.name.casefold(): column for column in table.columns} | {c.name: c for c in table.columns}
        found = (known.get(name) or known.get(name.casefold()) for name in self._options.cursor)
        if not (column := next(filter(None, found), None)):
            raise TableError(f"{table.name} has no column {' or '.join(self._options.cursor)}.", fix)
        timed = column.type.kind in _TIMES
        overlap = self._options.overlap
        if not timed and not (column.type.kind is Kind.INT or column.type.scale == 0):
            raise TableError(f"The cursor {column.name} of {table.name} is not a time, a date or an integer.", fix)
        if overlap is not None and timed != isinstance(overlap, timedelta):
            fix = f"Write {'a time, such as 5m' if timed else 'a count, such as 1000'}."
            raise TableError(f"`overlap` does not suit the cursor {column.name} of {table.name}.", fix)
        return column

    def cursor(self, table: Table) -> Cursor:
        column = self._column(table)
        greatest, now = self._database.greatest(table, column)
        if greatest is None or column.type.kind not in _TIMES:
            return [column.name, None if greatest is None else str(int(greatest))]
        if not isinstance(greatest, date):
            raise TableError(f"The cursor {column.name} of {table.name} holds a value that is not a time.")
        # One row dated in the future must not hide all the others.
        if not isinstance(greatest, datetime):
            now = now.date()
        elif greatest.tzinfo is None or now.tzinfo is None:
            now = now.replace(tzinfo=greatest.tzinfo)
        return [column.name, min(greatest, now).isoformat()]

    def poll(self, table: Table, columns: Sequence[str], cursor: Cursor) -> Generator[Found, None, Cursor]:
        column = self._column(table)
        following = self.cursor(table)
        where = None
        name, last = cursor
        if name == column.name and last is not None:
            polled: sa.ColumnClause[Any] = sa.column(column_name(table, name))
            where = sa.or_(polled >= self._lowest(column, last), polled.is_(None))
        for rows in self._database.rows(table, columns, where):
            yield Op.UPDATE, rows
        return following

    def _lowest(self, column: Column, last: str) -> Any:
        overlap: Any = self._options.overlap
        try:
            if column.type.kind not in _TIMES:
                return int(last) - (_COUNT_OVERLAP if overlap is None else overlap)
            lowest = datetime.fromisoformat(last) - (_TIME_OVERLAP if overlap is None else overlap)
        except (ValueError, OverflowError) as error:
            raise TableError(f"The cursor {column.name} cannot go on from {last}.") from error
        return lowest.date() if column.type.kind is Kind.DATE else lowest

    def read(self, table: Table, columns: Sequence[str]) -> Iterator[Rows]:
        return self._database.rows(table, columns)

    def close(self) -> None:
        self._database.close()
