"""An exact snapshot: every table is read as of one SCN."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial

from tailrace.drivers.dbapi import DbapiServer
from tailrace.drivers.oracle import error_number, quote, selected, spell
from tailrace.drivers.spelling import spell_records
from tailrace.model.batch import Rows
from tailrace.model.errors import Stale, TailraceError, Transient
from tailrace.model.schema import Table
from tailrace.model.source import Part, Snapshot
from tailrace.sources.oracle.catalog import read_catalog
from tailrace.sources.oracle.stream import present

_ALTERED, _UNDO_GONE = (1466, 8103, 904, 942), 1555


class OracleSnapshot(Snapshot):
    def __init__(self, server: DbapiServer) -> None:
        self._server = server
        with server.session() as session:
            self.position = present(session)

    def parts(self, table: Table, columns: Sequence[str]) -> Sequence[Part]:
        return [partial(self._read, table, columns)]

    def _read(self, table: Table, names: Sequence[str]) -> Iterator[Rows]:
        known = {column.name: column for column in table.columns}
        columns = [known[name] for name in names]
        listed = ", ".join(selected(quote(column.name), column.type) for column in columns)
        query = f"SELECT {listed} FROM {quote(*table.name)} AS OF SCN {int(self.position.mark)}"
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
