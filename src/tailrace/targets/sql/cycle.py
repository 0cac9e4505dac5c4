"""One transaction on a SQL target."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack, suppress

from tailrace.model.batch import Batch
from tailrace.model.checkpoint import Checkpoint, CycleRecord, Rejection
from tailrace.model.destination import Destination
from tailrace.model.errors import BadRow, TableError, TailraceError, Transient
from tailrace.model.target import Care, Cycle, Loader, Written
from tailrace.targets.sql.catalog import Catalog, column_problems, name_problems, refuse
from tailrace.targets.sql.control import Control
from tailrace.targets.sql.dialect import Dialect
from tailrace.targets.sql.layout import Alterer, alters, create
from tailrace.targets.sql.loader import SqlLoader
from tailrace.targets.sql.merge import Merge
from tailrace.targets.sql.table import SqlTable
from tailrace.targets.sql.user_sql import bind


class SqlCycle(Cycle):
    def __init__(self, dialect: Dialect, control: Control, catalog: Catalog, task: str, cycle_id: int) -> None:
        self._dialect, self._control, self._catalog, self._task, self._id = dialect, control, catalog, task, cycle_id
        self._epoch = control.epoch
        with ExitStack() as stack:
            self._session = stack.enter_context(dialect.session())
            control.begin(self._session)
            self._stack = stack.pop_all()

    def _table(self, table: Destination) -> SqlTable:
        return SqlTable(self._dialect, table, self._catalog.require(self._session, table.name), self._task, self._id)

    def write(self, table: Destination, batch: Batch, care: Care) -> Written:
        return Merge(self._session, self._table(table), care, self._id).write(batch) if len(batch) else Written()

    def join(self, loader: Loader, time: int) -> None:
        assert isinstance(loader, SqlLoader)
        dialect, session, evolution, new = self._dialect, self._session, loader.evolution, loader.evolution.new
        if new.origin_column or alters(evolution):
            session.lock(str(new.name))
        existing = session.glance(new.name)
        refuse(name_problems(dialect, new))
        if existing is None:
            self._catalog.forget(new.name)
            if loader.renamable:
                return loader.rename(session)
            create(dialect, session, new)
        else:
            stored = self._catalog.require(session, new.name)
            refuse(name_problems(dialect, new, stored))
            if alters(evolution):
                session.prepare(stored, 0, True)
                Alterer(dialect, session, evolution, self._task, replacing=True).run()
                self._catalog.forget(new.name)
        table = self._table(new)
        refuse(column_problems(dialect, new, table.stored))
        session.prepare(table.stored, 1, False)
        try:
            loader.copy(session, table, time)
        except BadRow as error:
            raise BadRow(f"{new.name}: {error.message}", "Mend the row, or the target's table.") from error

    def execute(self, statement: str, parameters: Mapping[str, object]) -> None:
        for text, values in bind(statement, parameters, self._dialect.placeholder):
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
            self._control.commit(self._session, self._epoch, checkpoint, changed, record, rejected)
        except TableError as error:
            # No table can be blamed for a deferred constraint, or for the control tables.
            raise TailraceError(f"The target refused the commit. {error.message}", error.fix) from error
        self._stack.close()

    def abort(self) -> None:
        self._catalog.forget()
        with suppress(TailraceError):
            self._stack.close()
