"""Reads the target's live rows: all of a table's, or those of a scope."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress

from tailrace.formats.digests import SUMS, SqlHasher
from tailrace.model.batch import Rows
from tailrace.model.destination import Conversion, Destination, Mode
from tailrace.model.digests import Hasher
from tailrace.model.errors import BadRow
from tailrace.model.schema import TEXT, Column, Kind, TableName, Type
from tailrace.model.scope import Scope
from tailrace.model.target import View
from tailrace.targets.relational.naming import ALWAYS, both
from tailrace.targets.sql.bad_rows import RowChecker
from tailrace.targets.sql.change_log import present_rows
from tailrace.targets.sql.dialect import Dialect, Outputs, Session, SqlSnapshot, Stored, StoredColumn
from tailrace.targets.sql.fitting import is_flag
from tailrace.targets.sql.overlaps import overlapping_versions
from tailrace.targets.sql.search import Search, Unsearchable
from tailrace.targets.sql.table import SqlTable

_ONE_SPELLING = (Kind.BOOL, Kind.INT, Kind.BINARY, Kind.DATE, Kind.UUID)
_NUMERAL = StoredColumn("n", "DECIMAL", Type(Kind.DECIMAL))


class SqlView(View):
    narrows = True

    def __init__(self, dialect: Dialect, task: str, on_close: Callable[["SqlView"], object], steady: bool) -> None:
        """Unless it is `steady`, each read is as of its own commit, and nothing is held between two reads."""
        self._dialect = dialect
        self._task = task
        self._steady = steady
        self._stack = ExitStack()
        snapshot = dialect.snapshot() if steady else closing(_SeparateReads(dialect))
        self._snapshot: SqlSnapshot = self._stack.enter_context(snapshot)
        self._stack.callback(on_close, self)
        self._lock = threading.Lock()  # Rows are read and respelled in different threads.
        self._tables: dict[TableName, SqlTable] = {}

    def _table(self, table: Destination) -> SqlTable | None:
        with self._lock:
            known = self._tables.get(table.name)
            if known is None or known.destination != table:
                stored = self._snapshot.describe(table.name)
                if stored is None:
                    return None
                known = SqlTable(self._dialect, table, stored, self._task)
                self._tables[table.name] = known
            return known

    def rows(self, table: Destination) -> Iterator[Rows]:
        if found := self._table(table):
            yield from self._scan(found, ALWAYS, ALWAYS)

    def rows_in(self, table: Destination, scope: Scope) -> Iterator[Rows] | None:
        found = self._table(table)
        if found is None:
            return iter(())
        try:
            with self._session() as session:
                search = Search(found, session, scope)
            return self._scan(found, search.condition(), search.condition(key_only=True))
        except Unsearchable:
            return None

    def hasher(self, table: Destination, hashed: Sequence[str], scope: Scope) -> Hasher | None:
        grammar = self._dialect.hashing
        found = self._table(table)
        if grammar is None or found is None:
            return None
        try:
            with self._session() as session:
                search = Search(found, session, scope)
            rest = _live_rows(found, search.condition(), search.condition(key_only=True))
        except Unsearchable:
            return None
        start, outputs = found.selection(found.refs(table.names))
        sums = dict.fromkeys(SUMS, _NUMERAL)
        columns = {name: found.column(name) for name in hashed}
        values = {name: (self._dialect.spell(found.ref(name), column), column.type) for name, column in columns.items()}
        for flag in table.columns:
            if flag.name in columns and is_flag(flag.type, columns[flag.name].type):
                # The source hashes it as the number that it is there.
                values[flag.name] = (f"CAST({found.ref(flag.name)} AS integer)", flag.type)
        return SqlHasher(
            grammar,
            values,
            rest,
            query=lambda query: self._snapshot.scan(query, sums),
            read=lambda condition: self._snapshot.scan(f"{start} {rest} AND {condition}", outputs),
            integers={name: found.ref(name) for name, column in columns.items() if column.type.kind is Kind.INT},
        )

    def stored_type(self, table: Destination, name: str) -> Type | None:
        found = self._table(table)
        return found.column(name).type if found else None

    def overlapping(self, table: Destination, scope: Scope) -> Iterator[Rows]:
        found = self._table(table)
        if found is None:
            return
        condition = ALWAYS
        with suppress(Unsearchable), self._session() as session:
            condition = Search(found, session, scope).condition(key_only=True)
        start, outputs = found.selection(found.refs(table.key))
        yield from self._snapshot.scan(f"{start} {overlapping_versions(found, condition)}", outputs)

    def _scan(self, table: SqlTable, condition: str, key_condition: str) -> Iterator[Rows]:
        start, outputs = table.selection(table.refs(table.names))
        yield from self._snapshot.scan(f"{start} {_live_rows(table, condition, key_condition)}", outputs)

    @contextmanager
    def _session(self) -> Iterator[Session]:
        """Gives a transaction in which values can be tried."""
        # Beside a running task, a file that was opened only for reading would keep the cycles out.
        with self._dialect.session(write=not self._steady) as session:
            if self._dialect.begin_reading:
                session.query(*self._dialect.begin_reading)
            yield session

    def respell(self, table: Destination, rows: Rows) -> Rows:
        found = self._table(table)
        if found is None or not len(rows):
            return rows
        columns = [column for column in table.columns if column.name in rows.cells]
        if not table.convert:
            columns = [column for column in columns if not self._keeps_spelling(column, found.column(column.name))]
        names = [column.name for column in columns]
        if not names:
            return rows
        try:
            return self._read_back(found, rows, names, thorough=Conversion.UNFIT_TO_NULL in table.convert)
        except BadRow:
            return self._read_back(found, rows, names, thorough=True)

    def _keeps_spelling(self, source: Column, column: StoredColumn) -> bool:
        """Says whether every value of the source's column is known to read back as the same text."""
        ours = column.type.native
        theirs = source.type.native
        if ours and theirs and (ours.engine, ours.name) == (theirs.engine, theirs.name):
            return not self._dialect.respells(column)
        same_kind = source.type.kind is column.type.kind
        return column.declared == self._dialect.type_name(TEXT) or (same_kind and column.type.kind in _ONE_SPELLING)

    def _read_back(self, table: SqlTable, rows: Rows, names: list[str], thorough: bool) -> Rows:
        with self._session() as session:
            checker = RowChecker(session, table, thorough)
            return checker.respell(rows, names, lambda fitting: table.read_back(session, fitting, names).result())

    def close(self) -> None:
        self._stack.close()


def _live_rows(table: SqlTable, condition: str, key_condition: str) -> str:
    """Returns the end of a query, from FROM to the end of its WHERE clause."""
    if table.destination.mode is Mode.CHANGES:
        return present_rows(table, condition, key_condition)
    return f"FROM {table.stored.relation} t WHERE {both(table.scope(), condition)}"


class _SeparateReads(SqlSnapshot):
    """Takes a snapshot for each read, so that the target is free while a mend reads its source."""

    def __init__(self, dialect: Dialect) -> None:
        self._dialect = dialect
        self._unfinished: set[ExitStack] = set()

    def describe(self, name: TableName) -> Stored | None:
        with self._dialect.session() as session:
            return session.glance(name)

    def scan(self, query: str, outputs: Outputs) -> Iterator[Rows]:
        with ExitStack() as stack:
            self._unfinished.add(stack)
            stack.callback(self._unfinished.discard, stack)
            yield from stack.enter_context(self._dialect.snapshot()).scan(query, outputs)

    def close(self) -> None:
        for stack in tuple(self._unfinished):
            stack.close()
