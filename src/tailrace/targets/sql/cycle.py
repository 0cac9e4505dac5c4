"""One transaction on a SQL target."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress

from tailrace.model.batch import Batch
from tailrace.model.checkpoint import Checkpoint, CycleRecord, Rejection
from tailrace.model.destination import Destination, Evolution
from tailrace.model.errors import BadRow, TableError, TailraceError, Transient
from tailrace.model.schema import TableName
from tailrace.model.target import Care, Cycle, Loader, Written
from tailrace.targets.sql.alter import adapt
from tailrace.targets.sql.catalog import Catalog
from tailrace.targets.sql.control import Control
from tailrace.targets.sql.dialect import Dialect, Session, Stored
from tailrace.targets.sql.layout import alters, create
from tailrace.targets.sql.loader import SqlLoader
from tailrace.targets.sql.merge import Merge
from tailrace.targets.sql.table import SqlTable
from tailrace.targets.sql.user_sql import bind, refuse_ddl


class SqlCycle(Cycle):
    def __init__(self, dialect: Dialect, control: Control, catalog: Catalog, task: str, cycle_id: int) -> None:
        self._dialect, self._control, self._catalog, self._task, self._id = dialect, control, catalog, task, cycle_id
        self._epoch = control.epoch
        self._unnamed: dict[TableName, tuple[SqlLoader, int]] = {}
        """Where DDL commits: the loads whose shadows stand in for their tables until they are renamed, after it."""
        with ExitStack() as stack:
            self._session = stack.enter_context(dialect.session())
            control.begin(self._session)
            self._stack = stack.pop_all()

    def write(self, table: Destination, batch: Batch, care: Care) -> Written:
        if not len(batch):
            return Written()
        name = self._unnamed[table.name][0].name if table.name in self._unnamed else table.name
        bound = SqlTable(self._dialect, table, self._catalog.require(self._session, name), self._task, self._id)
        return Merge(self._session, bound, care, self._id).write(batch)

    def join(self, loader: Loader, time: int) -> None:
        assert isinstance(loader, SqlLoader)
        dialect, session, evolution, new = self._dialect, self._session, loader.evolution, loader.evolution.new
        if new.origin_column or alters(evolution):
            session.lock(str(new.name))
        if session.glance(loader.name) is None:
            raise loader.interrupted()
        stored = self._adapt(evolution)
        if stored or not loader.renamable:
            self._copy(loader, stored, time)
        elif dialect.transactional_ddl:
            loader.rename(session)
        else:
            self._unnamed[new.name] = loader, time

    @contextmanager
    def _defining(self) -> Iterator[Session]:
        """A session for DDL, which must not commit the cycle."""
        if self._dialect.transactional_ddl:
            yield self._session
            return
        with self._dialect.session() as session:
            self._control.begin(session)
            yield session
            session.query("COMMIT")

    def _adapt(self, evolution: Evolution) -> Stored | None:
        dialect, catalog = self._dialect, self._catalog
        if dialect.transactional_ddl or not alters(evolution):
            return adapt(dialect, self._session, catalog, evolution, self._task, replacing=True)
        # Readers would see the table emptied, so that is done only if its rows cannot take the new layout.
        with suppress(TableError), self._defining() as session:
            return adapt(dialect, session, catalog, evolution, self._task, replacing=False)
        with self._defining() as session:
            return adapt(dialect, session, catalog, evolution, self._task, replacing=True)

    def _copy(self, loader: SqlLoader, stored: Stored | None, time: int) -> None:
        new, empty = loader.evolution.new, stored is None
        if stored is None:
            with self._defining() as session:
                stored = create(self._dialect, session, new)
        try:
            loader.copy(self._session, SqlTable(self._dialect, new, stored, self._task, self._id), time, empty)
        except BadRow as error:
            raise BadRow(f"{new.name}: {error.message}", "Mend the row, or the target's table.") from error

    def execute(self, statement: str, parameters: Mapping[str, object]) -> None:
        # The step may read a table that has just joined, which must then have its name already.
        while self._unnamed:
            loader, time = self._unnamed.popitem()[1]
            self._copy(loader, None, time)
        for text, values in bind(statement, parameters, self._dialect.placeholder, self._dialect.quoted_text):
            if not self._dialect.transactional_ddl:
                refuse_ddl(text, self._dialect.title)
            try:
                self._session.execute(text, values)
            except Transient:
                raise
            except TailraceError as error:
                raise TailraceError(f"A SQL step failed. {error.message}", "Mend the step in the task file.") from error

    def commit(
        self,
        checkpoint: Checkpoint,
        changed: Collection[str],
        record: CycleRecord | None,
        rejected: Sequence[Rejection],
    ) -> None:
        try:
            for name, (loader, _) in self._unnamed.items():
                loader.promised = True
                self._control.promise(self._session, loader.name, name.name)
            self._control.commit(self._session, self._epoch, checkpoint, changed, record, rejected)
            if self._unnamed:
                self._control.keep_promises(self._session)
        except TableError as error:
            # No table can be blamed for a deferred constraint, or for the control tables.
            raise TailraceError(f"The target refused the commit. {error.message}", error.fix) from error
        self._stack.close()

    def abort(self) -> None:
        self._catalog.forget()
        with suppress(TailraceError):
            self._stack.close()
