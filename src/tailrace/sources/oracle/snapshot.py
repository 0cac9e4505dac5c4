"""An exact snapshot: every table is read as of one SCN."""

import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial

from tailrace.drivers.dbapi import DbapiServer
from tailrace.drivers.oracle import error_number, quote, selected, spell
from tailrace.drivers.spelling import spell_records
from tailrace.model.batch import Rows
from tailrace.model.errors import Stale, TailraceError, Transient
from tailrace.model.schema import Column, Kind, Table
from tailrace.model.scope import Scope
from tailrace.model.source import Part, Snapshot
from tailrace.sources.oracle.catalog import read_catalog
from tailrace.sources.oracle.stream import present
from tailrace.sources.shared.columns import columns_named
from tailrace.sources.shared.scopes import NUMBERS, Search, cut_by_number, plain_constant, skipping

_ALTERED = (1466, 8103, 904, 942)
_UNDO_GONE = 1555


class OracleSnapshot(Snapshot):
    narrows = True

    def __init__(self, server: DbapiServer) -> None:
        self._server = server
        with server.session() as session:
            self.position = present(session)

    def parts(self, table: Table, columns: Sequence[str]) -> Sequence[Part]:
        return [partial(self._select, table, columns, "")]

    def parts_in(self, table: Table, columns: Sequence[str], scope: Scope) -> Sequence[Part] | None:
        search = Search.of(table, scope, quote, _constant)
        return [partial(search.read, self._select, columns)] if search.is_possible else None

    def cut(self, table: Table, scope: Scope, column: str, rows: int) -> str | None:
        condition = Search.of(table, scope, quote, _constant).condition
        name = quote(column)

        def nth(also: str, skipped: int) -> str | None:
            clauses = f" WHERE {condition} AND {also} ORDER BY {name} {skipping(skipped)}"
            found = list(self._select(table, [column], clauses))
            return found[0].row(0, [column])[column] if found else None

        is_number = any(found.name == column and found.type.kind in NUMBERS for found in table.columns)
        return cut_by_number(name, rows, nth) if is_number else None

    def _select(self, table: Table, names: Sequence[str], clauses: str) -> Iterator[Rows]:
        columns = columns_named(table, names)
        listed = ", ".join(selected(quote(column.name), column.type) for column in columns)
        query = f"SELECT {listed} FROM {quote(*table.name)} AS OF SCN {int(self.position.mark)}{clauses}"
        try:
            with self._server.session() as session:
                if [described.table for described in read_catalog(session, table.name)] != [table]:
                    raise Stale("it was altered while it was being read")
                with closing(session.pieces(query)) as pieces:
                    for piece in pieces:
                        yield spell_records(columns, piece, spell)
        except TailraceError as error:
            if error_number(error) in _ALTERED:
                raise Stale("it was altered while it was being read") from error
            if error_number(error) == _UNDO_GONE:
                message = f"The source's undo did not last for the whole load of {table.name}."
                raise Transient(message, "Have a DBA raise UNDO_RETENTION, and the undo tablespace.") from error
            raise

    def close(self) -> None:
        """Nothing is held."""


def _constant(column: Column, text: str) -> str | None:
    if column.type.kind is Kind.BINARY and not column.may_be_missing and re.fullmatch(r"\\x[0-9a-f]+", text):
        return f"HEXTORAW('{text[2:]}')"
    return plain_constant(column, text)
