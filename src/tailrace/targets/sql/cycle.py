"""One transaction on a SQL target."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack, suppress

from tailrace.model.batch import Batch
from tailrace.model.checkpoint import Checkpoint, CycleRecord, Rejection
from tailrace.model.destination import Destination
from tailrace.model.errors import BadRow, TableError, TailraceError, Transient
from tailrace.model.target import Care, Cycle, Loader, Written
from tailrace.targets.sql.alter import adapt
from tailrace.targets.sql.catalog import Catalog
from tailrace.targets.sql.control import Control
from tailrace.targets.sql.dialect import Dialect
from tailrace.targets.sql.layout import alters, create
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

    def write(self, table: Destination, batch: Batch, care: Care) -> Written:
        if not len(batch):
            return Written()
        bound = SqlTable(self._dialect, table, self._catalog.require(self._session, table.name), self._task, self._id)
        return Merge(self._session, bound, care, self._id).write(batch)

    def join(self, loader: Loader, time: int) -> None:
        assert isinstance(loader, SqlLoader)
        dialect, session, evolution, new = self._dialect, self._session, loader.evolution, loader.evolution.new
        if new.origin_column or alters(evolution):
            session.lock(str(new.name))
        if session.glance(loader.name) is None:
            raise loader.interrupted()
        stored = adapt(dialect, session, self._catalog, evolution, self._task, replacing=True)
        if stored is None and loader.renamable:
            return loader.rename(session)
        table = SqlTable(dialect, new, stored or create(dialect, session, new), self._task, self._id)
        try:
            loader.copy(session, table, time, empty=stored is None)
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
