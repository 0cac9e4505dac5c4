"""Makes finished shadows the rows of their tables, within a cycle."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import NamedTuple

from tailrace.model.destination import Destination, Evolution, Mode
from tailrace.model.errors import BadRow, TableError
from tailrace.model.schema import TableName
from tailrace.model.together import Join
from tailrace.targets.relational.alter_plan import alters
from tailrace.targets.relational.checks import refuse
from tailrace.targets.sql.alter import adapt
from tailrace.targets.sql.catalog import Catalog
from tailrace.targets.sql.checks import SqlChecks
from tailrace.targets.sql.control import Control
from tailrace.targets.sql.dialect import Dialect, Session, Stored
from tailrace.targets.sql.layout import create, send_create
from tailrace.targets.sql.loader import SqlLoader
from tailrace.targets.sql.pending import Steps
from tailrace.targets.sql.table import SqlTable
from tailrace.targets.sql.turns import take_turns


class _StandIn(NamedTuple):
    """Holds a table's rows until the commit, after which it takes the table's name."""

    loader: SqlLoader
    name: TableName
    aside: str | None = None
    """If the table exists already, it is renamed to this at that moment."""


def _needs_lock(evolution: Evolution) -> bool:
    """The join may alter the table, or make one that other tasks share."""
    return bool(evolution.new.origin_column) or alters(evolution)


def _of_load(table: TableName, error: BadRow) -> BadRow:
    return BadRow(f"{table}: {error.message}", "Mend the row, or the target's table.")


class Joining:
    def __init__(
        self, dialect: Dialect, control: Control, catalog: Catalog, session: Session, task: str, cycle_id: int
    ) -> None:
        self._dialect = dialect
        self._control = control
        self._catalog = catalog
        self._session = session
        self._task = task
        self._id = cycle_id
        self._stand_ins: dict[TableName, _StandIn] = {}
        self.loaders: list[SqlLoader] = []
        """These have joined."""

    def join_all(self, joins: Sequence[Join]) -> None:
        times = {}
        for loader, time in joins:
            assert isinstance(loader, SqlLoader)
            times[loader] = time
        self.loaders += times
        session = self._session
        present = session.glance_at([name for loader in times for name in (loader.name, loader.evolution.new.name)])
        for loader in times:
            if loader.name not in present:
                raise loader.interrupted()
            loader.require_whole(session)
        plain = [loader for loader in times if not _needs_lock(loader.evolution)]
        existing = [loader.evolution.new.name for loader in plain if loader.evolution.new.name in present]
        stored = self._catalog.read(session, existing) if existing else {}
        absent = [loader for loader in plain if loader.evolution.new.name not in stored]
        successors = self._make_successors([loader for loader in absent if not loader.renamable])
        works = {}
        for loader, time in times.items():
            name = loader.evolution.new.name
            works[name] = self._joining(loader, time, stored.get(name), successors.get(loader))
        assert len(works) == len(joins)
        take_turns(session, works, _of_load)

    def stored_name(self, table: Destination) -> TableName:
        """Returns the name under which the cycle finds the table's rows."""
        return self._stand_ins[table.name].name if table.name in self._stand_ins else table.name

    def give_up_stand_ins(self) -> None:
        """Gives every table that has joined its own name already, at the cost of copying its rows."""
        while self._stand_ins:
            _, stand_in = self._stand_ins.popitem()
            self._copy_from_stand_in(stand_in)

    def record_renames(self) -> bool:
        """Comes before the commit. Returns whether any rename is left for after it."""
        for name, stand_in in self._stand_ins.items():
            stand_in.loader.pending_rename = stand_in.name
            self._control.record_pending_rename(self._session, stand_in.name, name.name, stand_in.aside)
        return bool(self._stand_ins)

    def _make_successors(self, loaders: Sequence[SqlLoader]) -> dict[SqlLoader, Stored]:
        """Where DDL commits, readers would see a table made before its rows, so a stand-in takes them."""
        if self._dialect.transactional_ddl or not loaders:
            return {}
        with self._ddl_session() as session:
            works = {loader.evolution.new.name: self._making_successor(session, loader) for loader in loaders}
            made = take_turns(session, works, _of_load)
        return {loader: made[loader.evolution.new.name] for loader in loaders}

    def _making_successor(self, session: Session, loader: SqlLoader) -> Steps[Stored]:
        # An earlier try at this cycle may have left it behind.
        for statement in self._dialect.drop_table(session, loader.successor):
            session.send_query(statement)
        stored = send_create(self._dialect, session, replace(loader.evolution.new, name=loader.successor))
        yield
        return stored

    def _joining(self, loader: SqlLoader, time: int, stored: Stored | None, successor: Stored | None) -> Steps[None]:
        evolution = loader.evolution
        new = evolution.new
        if _needs_lock(evolution):
            self._session.lock(str(new.name))
            yield from self._join_under_lock(loader, time)
        elif stored:
            checks = SqlChecks(self._dialect)
            refuse(checks.name_problems(new, stored))
            refuse(checks.column_problems(new, stored))
            yield from self._copy(loader, new, stored, time, empty=False)
        else:
            self._catalog.forget(new.name)
            yield from self._join_as_new(loader, time, successor)

    def _join_as_new(self, loader: SqlLoader, time: int, successor: Stored | None) -> Steps[None]:
        new = loader.evolution.new
        if successor:
            yield from self._copy(loader, replace(new, name=successor.name), successor, time, empty=True)
            self._stand_ins[new.name] = _StandIn(loader, successor.name)
        elif not self._dialect.transactional_ddl:
            self._stand_ins[new.name] = _StandIn(loader, loader.name)
        elif loader.renamable:
            loader.rename(self._session)
        else:
            yield from self._copy(loader, new, send_create(self._dialect, self._session, new), time, empty=True)

    def _join_under_lock(self, loader: SqlLoader, time: int) -> Steps[None]:
        evolution = loader.evolution
        new = evolution.new
        # Where DDL commits, readers would see a table emptied before its rows come, so that is the last resort.
        try:
            stored = self._adapt(evolution, replacing=self._dialect.transactional_ddl)
        except TableError:
            if self._dialect.transactional_ddl or not alters(evolution):
                raise
            successor = replace(new, name=loader.successor)
            if stored := self._imitate(evolution, successor):
                yield from self._copy(loader, successor, stored, time, empty=False)
                self._stand_ins[new.name] = _StandIn(loader, successor.name, loader.aside.name)
                self._catalog.forget(new.name)
                return
            stored = self._adapt(evolution, replacing=True)
        # A shared table cannot wait for one task's rename: another may make it meanwhile.
        if stored or new.origin_column:
            yield from self._copy(loader, new, stored or self._create(new), time, empty=stored is None)
        else:
            successors = self._make_successors([] if loader.renamable else [loader])
            yield from self._join_as_new(loader, time, successors.get(loader))

    def _imitate(self, evolution: Evolution, successor: Destination) -> Stored | None:
        """Makes an empty copy of the table in its new layout, if one can take its place."""
        old = evolution.old
        new = evolution.new
        if not old or old.origin_column or new.origin_column or new.mode is not Mode.MIRROR:
            return None
        self._drop_leftover(successor)
        with self._ddl_session() as session:
            if not session.imitate(new.name, successor.name):
                return None
        try:
            on_successor = replace(evolution, old=replace(old, name=successor.name), new=successor)
            return self._adapt(on_successor, replacing=True)
        except TableError as error:
            # The user knows the table by its own name.
            message = error.message.replace(successor.name.name, new.name.name)
            fix = error.fix.replace(successor.name.name, new.name.name)
            raise TableError(message, fix) from error

    def _drop_leftover(self, successor: Destination) -> None:
        """An earlier try at this cycle may have left the successor behind."""
        with self._ddl_session() as session:
            for statement in self._dialect.drop_table(session, successor.name):
                session.query(statement)

    @contextmanager
    def _ddl_session(self) -> Iterator[Session]:
        """Gives a session whose DDL does not commit the cycle."""
        if self._dialect.transactional_ddl:
            yield self._session
            return
        with self._dialect.session() as session:
            self._control.begin(session)
            yield session
            session.query("COMMIT")

    def _adapt(self, evolution: Evolution, replacing: bool) -> Stored | None:
        suitable = self._ddl_session() if alters(evolution) else nullcontext(self._session)
        with suitable as session:
            return adapt(self._dialect, session, self._catalog, evolution, self._task, replacing)

    def _create(self, table: Destination) -> Stored:
        with self._ddl_session() as session:
            return create(self._dialect, session, table)

    def _copy(self, loader: SqlLoader, table: Destination, stored: Stored, time: int, empty: bool) -> Steps[None]:
        self._session.expect(stored)
        yield
        sql_table = SqlTable(self._dialect, table, stored, self._task, self._id)
        loader.copy(self._session, sql_table, time, self._id, empty)
        self._session.confirm_silent(stored)

    def _copy_from_stand_in(self, stand_in: _StandIn) -> None:
        """Puts a stand-in's rows in the table itself, within the cycle's transaction."""
        dialect = self._dialect
        evolution = stand_in.loader.evolution
        new = evolution.new
        stored = self._adapt(evolution, replacing=True) if stand_in.aside else None
        table = SqlTable(dialect, new, stored or self._create(new), self._task)
        names = table.writable([column.name for column in new.all_columns])
        columns = ", ".join(dialect.quote(table.column(name).name) for name in names)
        source = f"{dialect.inserting} SELECT {columns} FROM {dialect.table(stand_in.name)}"
        self._session.prepare(table.stored, 0, indexed=True)
        self._session.query(f"INSERT INTO {dialect.table(new.name)} ({columns}) {source}")
        self._session.confirm_silent(table.stored)
