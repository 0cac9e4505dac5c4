"""The target contract, for any dialect."""

import secrets
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial

from tailrace.drivers.stores import database_store
from tailrace.model.batch import Rows
from tailrace.model.checkpoint import Checkpoint, CycleRecord, Quarantined
from tailrace.model.connector import Endpoint
from tailrace.model.destination import Destination, Evolution, Mode
from tailrace.model.errors import Problem, TableError, TailraceError, Transient
from tailrace.model.purge import Purge
from tailrace.model.resumable import ResumableLoader
from tailrace.model.schema import Kind, TableName
from tailrace.model.store import Store
from tailrace.model.target import Cycle, Loader, Occupancy, View
from tailrace.model.together import LoadingTogether
from tailrace.model.verification import VerificationRecord
from tailrace.targets.relational.alter_plan import alters
from tailrace.targets.relational.checks import RENAME_FIX, refuse
from tailrace.targets.relational.control_rows import table_prefix
from tailrace.targets.sql.alter import adapt
from tailrace.targets.sql.catalog import Catalog
from tailrace.targets.sql.change_log import has_present_rows
from tailrace.targets.sql.checks import SqlChecks
from tailrace.targets.sql.control import Control
from tailrace.targets.sql.cycle import SqlCycle
from tailrace.targets.sql.dialect import Dialect, Session, Stored
from tailrace.targets.sql.indexes import provide_indexes
from tailrace.targets.sql.layout import create
from tailrace.targets.sql.loader import SqlLoader, discard_together, drop
from tailrace.targets.sql.pending import Pending
from tailrace.targets.sql.purge import Purger
from tailrace.targets.sql.reference_indexes import ReferenceIndexes
from tailrace.targets.sql.resumable_loader import ResumableSqlLoader, drop_load, stem
from tailrace.targets.sql.small_loads import fill_together, provide_for
from tailrace.targets.sql.table import SqlTable
from tailrace.targets.sql.view import SqlView


class SqlTarget(LoadingTogether):
    runs_sql = True
    shares_tables = True
    purges = True
    beyond_purge = "the database's backups, logs and replicas, and space that it has not yet written over"

    def __init__(self, endpoint: Endpoint, dialect: Dialect) -> None:
        self._endpoint = endpoint
        self._dialect = dialect
        self._task = endpoint.task
        self.saves_trips = dialect.queues
        self.replaces_unseen = dialect.replaces_unseen
        self._control = Control(dialect, endpoint.task, endpoint.name)
        self._checks = SqlChecks(dialect)
        self._prefix = table_prefix("load", endpoint.task, endpoint.name)
        # A cycle sees its own uncommitted DDL, so the threads that start loads keep a catalog apart.
        self._catalog = Catalog(dialect)
        self._committed = Catalog(dialect)
        self._reference_indexes = ReferenceIndexes(self._control, self._catalog)
        self._loaders: set[SqlLoader] = set()
        self._views: set[SqlView] = set()
        self._viewed = threading.Condition()

    @property
    def dialect(self) -> Dialect:
        return self._dialect

    def check(self, tables: Sequence[Destination]) -> list[Problem]:
        problems = self._check_database(tables)
        for table in tables:
            problems += self._impossible_names(table)
        return problems

    def _check_database(self, tables: Sequence[Destination]) -> list[Problem]:
        dialect = self._dialect
        names = [table.name for table in tables]
        status_name = self._control.status_name
        with dialect.session(write=False) as session:
            stored = self._committed.read(session, [*names, status_name])
            pairs = [(table, stored.get(table.name)) for table in tables]
            problems = session.problems(pairs, stored.get(status_name))
            if any(problem.table is None and not problem.warning for problem in problems):
                return problems
            owned = self._control.owned(session)
        return problems + self._checks.problems(tables, stored, owned)

    def _impossible_names(self, table: Destination) -> list[Problem]:
        problems = []
        for name in self._dialect.impossible_names(table):
            message = f"{table.name}: {self._dialect.title} does not allow the name {name!r}."
            problems.append(Problem(message, RENAME_FIX, table=str(table.name)))
        return problems

    def occupancy(self, tables: Sequence[Destination]) -> dict[TableName, Occupancy]:
        with self._dialect.session(write=False) as session:
            stored = self._committed.read(session, [table.name for table in tables])
            existing = [table for table in tables if table.name in stored]
            has_rows = {table.name: self._has_rows(session, table, stored[table.name]) for table in existing}
            return self._control.occupancy(session, tables, stored, lambda table, _: has_rows[table.name].result())

    def _has_rows(self, session: Session, table: Destination, stored: Stored) -> Pending[bool]:
        """In a table that tasks share, only this task's rows count."""
        shared = self._dialect.normalise_name(table.origin_column or "") in stored.columns
        sql_table = SqlTable(self._dialect, table, stored, self._task)
        if shared:
            return sql_table.any_row(session, sql_table.scope(live=False))
        return sql_table.any_row(session)

    def store(self) -> Store:
        return database_store(self._endpoint, self._rows)

    def _rows(self, query: str) -> Sequence[Sequence[object]]:
        with self._dialect.session(write=False) as session:
            return session.query(query)

    def peek(self) -> Checkpoint:
        with self._dialect.session(write=False) as session:
            return self._control.checkpoint(session)

    def open(self, owner: str, again: bool) -> Checkpoint:
        self._catalog.forget()
        try:
            with self._dialect.session() as session:
                with self._dialect.creating:
                    self._control.create(session)
                self._take_over(session, owner, again)
                checkpoint = self._control.checkpoint(session)
                self._drop_shadows(session, again, checkpoint.load_tokens)
        except TableError as error:
            raise TailraceError(error.message, error.fix or "`tailrace check TASK` prints the grants.") from error
        if self._dialect.may_autocommit:
            self._control.require_rollback()
        if not again:
            self._provide_indexes([state.destination for state in checkpoint.tables.values() if state.destination])
        return checkpoint

    def _provide_indexes(self, tables: Sequence[Destination]) -> None:
        provide_indexes(self._dialect, self._control, self._task, tables)

    def _take_over(self, session: Session, owner: str | None, again: bool) -> None:
        self._control.take_over(session, owner, again)
        # The earlier owner may have begun another transaction just before the epoch rose.
        session.evict()
        if not self._dialect.transactional_ddl:
            self._control.finish_renames(session)

    def _drop_shadows(self, session: Session, again: bool, tokens: Sequence[str]) -> None:
        """After a reconnection, this process's own loads go on, as do those that resume. A crash left the others."""
        resuming = tuple(stem(self._prefix, token) for token in tokens)
        loaders = tuple(self._loaders) if again else ()
        in_use = {name.name for loader in loaders for name in loader.names}
        for name in session.tables_named(self._prefix):
            if name.name not in in_use and not name.name.startswith(resuming):
                drop(self._dialect, session, [name])

    def evolve(self, evolution: Evolution) -> None:
        dialect = self._dialect
        new = evolution.new
        refuse(self._impossible_names(new))
        refuse(self._checks.name_problems(new))
        with dialect.session() as session:
            self._provide_schemas_and_types(session, [new])
            self._control.begin(session)
            session.lock(str(new.name))
            try:
                if adapt(dialect, session, self._catalog, evolution, self._task, replacing=False) is None:
                    create(dialect, session, new)
                if not dialect.transactional_ddl:
                    session.query("COMMIT")
                    self._control.begin(session)
                self._control.commit_alteration(session)
            except BaseException:
                self._catalog.forget()
                raise
        self._provide_indexes([new])
        self._catalog.forget(new.name)

    def purge(self, purge: Purge) -> None:
        Purger(self._dialect, self._control, self._task, purge).run()

    def _provide_schemas_and_types(self, session: Session, tables: Sequence[Destination]) -> None:
        self._control.begin(session)
        session.query("COMMIT")
        provide_for(self._dialect, session, tables)

    def loader(self, evolution: Evolution) -> Loader | None:
        if evolution.new.mode is Mode.CHANGES:
            refuse(self._impossible_names(evolution.new))
            return None
        with self._dialect.session() as session:
            takes_shadow, stored = self._prepare_for_shadow(session, evolution)
            if not takes_shadow:
                return None
            loader = self._new_loader(evolution, stored)
            loader.create(session)
            return loader

    def _new_loader(self, evolution: Evolution, stored: Stored | None) -> SqlLoader:
        name = self._prefix + secrets.token_hex(4)
        loader = SqlLoader(self._dialect, self._control, evolution, stored, name, self._loaders.discard)
        self._loaders.add(loader)
        return loader

    def load_together(self, loads: Sequence[tuple[Evolution, Rows]]) -> list[Loader | None]:
        named = [(evolution, rows) for evolution, rows in loads if not self._name_problems(evolution.new)]
        filling: dict[SqlLoader, Rows] = {}
        finished: dict[TableName, Loader] = {}
        try:
            with self._dialect.session() as session:
                self._provide_schemas_and_types(session, [evolution.new for evolution, _ in named])
                stored = self._committed.read(session, [evolution.new.name for evolution, _ in named])
                may_create = cache(session.may_create)
                for evolution, rows in named:
                    found = stored.get(evolution.new.name)
                    with suppress(TableError):
                        if self._takes_shadow(evolution, found, may_create):
                            filling[self._new_loader(evolution, found)] = rows
                if filling:
                    filled = fill_together(self._dialect, self._control, session, filling)
                    finished = {loader.evolution.new.name: loader for loader in filled}
        finally:
            discard_together(self._dialect, [loader for loader in filling if loader.evolution.new.name not in finished])
        return [finished.get(evolution.new.name) for evolution, _ in loads]

    def _name_problems(self, table: Destination) -> list[Problem]:
        return self._impossible_names(table) or self._checks.name_problems(table)

    def resumable_loader(self, evolution: Evolution, token: str) -> ResumableLoader | None:
        if not self._dialect.resumes_loads:
            return None
        with self._dialect.session() as session:
            takes_shadow, stored = self._prepare_for_shadow(session, evolution)
            if not takes_shadow:
                return None
            make = partial(ResumableSqlLoader, self._dialect, self._control, evolution, stored, self._prefix)
            if token:
                loader = make(token)
                if loader.token == token and loader.resume(session):
                    return loader
                drop_load(self._dialect, session, self._prefix, token)
            loader = make("")
            loader.create(session)
            return loader

    def discard_load(self, token: str) -> None:
        with self._dialect.session() as session:
            self._control.begin(session)
            session.query("COMMIT")
            drop_load(self._dialect, session, self._prefix, token)

    def _prepare_for_shadow(self, session: Session, evolution: Evolution) -> tuple[bool, Stored | None]:
        """Returns whether a shadow can take the table's load, and the table if it exists."""
        new = evolution.new
        refuse(self._impossible_names(new))
        if not self._dialect.renames_tables:
            return False, None
        refuse(self._checks.name_problems(new))
        self._provide_schemas_and_types(session, [new])
        stored = self._committed.find(session, new.name)
        return self._takes_shadow(evolution, stored, session.may_create), stored

    def _takes_shadow(self, evolution: Evolution, stored: Stored | None, may_create: Callable[[str], bool]) -> bool:
        new = evolution.new
        if new.mode is Mode.CHANGES and (stored or evolution.old):
            # A later load of a table of changes begins with a truncate, so it comes as batches.
            return False
        if not stored:
            return True
        refuse(self._checks.name_problems(new, stored))
        if not alters(evolution):
            refuse(self._checks.column_problems(new, stored))
        # A shadow has none of the table's constraints, so rows that break them could not be isolated.
        table = SqlTable(self._dialect, evolution.new, stored, self._task)
        generated = any(column.generated for column in stored.columns.values())
        guarded = stored.checks or table.has_other_unique or generated
        if guarded and not (evolution.rekeyed or evolution.retyped):
            return False
        return may_create(stored.name.schema)

    def begin(self, cycle_id: int) -> Cycle:
        if not self._dialect.has_snapshots:
            with self._viewed:
                if not self._viewed.wait_for(lambda: not self._views, 60):
                    raise Transient("This target has no snapshots, so cycles wait until its rows have been compared.")
        self._reference_indexes.build()
        return SqlCycle(self._dialect, self._control, self._catalog, self._reference_indexes, self._task, cycle_id)

    def cycles(self, limit: int, through: int | None = None, pending: bool = False) -> list[CycleRecord]:
        with self._dialect.session(write=False) as session:
            return self._control.cycles(session, limit, through, pending)

    def failed_cycles(self, limit: int, through: int | None = None) -> list[CycleRecord]:
        with self._dialect.session(write=False) as session:
            return self._control.failed_cycles(session, limit, through)

    def forget(self) -> None:
        with self._dialect.session(write=False) as session:
            if not self._control.knows_task(session):
                return
        with self._dialect.session() as session:
            if self._control.owner is None:
                self._take_over(session, None, again=False)
            self._control.forget(session)
            self._drop_shadows(session, again=False, tokens=())

    def view(self) -> View:
        view = SqlView(self._dialect, self._task, self._forget_views, steady=True)
        self._views.add(view)
        return view

    def view_for_load(self) -> View:
        return SqlView(self._dialect, self._task, self._forget_views, steady=False)

    def reads_back(self, table: Destination) -> bool:
        return table.mode is not Mode.CHANGES or has_present_rows(self._dialect, table)

    def holds_impossible_dates(self, table: Destination) -> bool:
        if self._dialect.has_impossible_dates:
            return True
        with self._dialect.session(write=False) as session:
            stored = Catalog(self._dialect).find(session, table.name)
        dated = {column.name for column in table.columns if column.type.kind in (Kind.DATE, Kind.TIMESTAMP)}
        if stored is None:
            return False
        # A column that is not found by its name may be text as well.
        typed = {name for name, column in stored.columns.items() if column.type.kind is not Kind.TEXT}
        return not {name.lower() for name in dated} <= {name.lower() for name in typed}

    def _forget_views(self, *views: SqlView) -> None:
        with self._viewed:
            self._views.difference_update(views)
            self._viewed.notify_all()

    def obstacle(self) -> Problem | None:
        return self._dialect.obstacle()

    def waits_for_network(self) -> bool:
        return self._dialect.waits_for_network()

    def exceptions(self, limit: int) -> list[Quarantined]:
        with self._dialect.session(write=False) as session:
            return self._control.exceptions(session, limit)

    def add_verifications(self, records: Sequence[VerificationRecord]) -> None:
        with self._dialect.session() as session:
            self._control.add_verifications(session, records)

    def round_trip(self) -> float | None:
        return self._dialect.round_trip()

    def idle(self) -> None:
        self._dialect.idle()

    def close(self) -> None:
        self._dialect.close()
        self._forget_views(*self._views)
