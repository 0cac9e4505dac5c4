"""One transaction on a SQL target."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress

from tailrace.model.batch import Batch, Rows
from tailrace.model.checkpoint import Checkpoint, CycleRecord, Rejection
from tailrace.model.destination import Destination
from tailrace.model.errors import TableError, TailraceError, Transient
from tailrace.model.search import Reference
from tailrace.model.target import Care, Loader, Written
from tailrace.model.together import Join, TableFailed, Write, WritingTogether
from tailrace.targets.relational.user_sql import bind, refuse_ddl
from tailrace.targets.sql.bad_rows import named
from tailrace.targets.sql.catalog import Catalog
from tailrace.targets.sql.children import find_children
from tailrace.targets.sql.control import Control
from tailrace.targets.sql.dialect import Dialect
from tailrace.targets.sql.joining import Joining
from tailrace.targets.sql.loader import discard_together
from tailrace.targets.sql.merge import Merge
from tailrace.targets.sql.pending import Steps
from tailrace.targets.sql.reference_indexes import ReferenceIndexes
from tailrace.targets.sql.table import SqlTable
from tailrace.targets.sql.turns import take_turns


@contextmanager
def _for_one_table() -> Iterator[None]:
    try:
        yield
    except TableFailed as failure:
        raise failure.error from failure.error.__cause__


class SqlCycle(WritingTogether):
    def __init__(
        self, dialect: Dialect, control: Control, catalog: Catalog, indexes: ReferenceIndexes, task: str, cycle_id: int
    ) -> None:
        self.saves_trips = dialect.queues
        self._dialect = dialect
        self._control = control
        self._catalog = catalog
        self._indexes = indexes
        self._task = task
        self._id = cycle_id
        self._epoch = control.epoch
        with ExitStack() as stack:
            self._session = stack.enter_context(dialect.session())
            control.send_begin(self._session)
            self._stack = stack.pop_all()
        self._joining = Joining(dialect, control, catalog, self._session, task, cycle_id)

    def write(self, table: Destination, batch: Batch, care: Care) -> Written:
        with _for_one_table():
            return self.write_all([Write(table, batch, care)])[0]

    def write_all(self, writes: Sequence[Write]) -> list[Written]:
        self._catalog.refresh(self._session, [self._joining.stored_name(write.table) for write in writes])
        works = {write.table.name: self._writing(*write) for write in writes}
        written = take_turns(self._session, works, named)
        assert len(written) == len(writes)
        return [written[write.table.name] for write in writes]

    def _writing(self, table: Destination, batch: Batch, care: Care) -> Steps[Written]:
        if not len(batch):
            return Written()
        sql_table = self._table(table)
        written = yield from Merge(self._session, sql_table, care, self._id).write(batch)
        self._session.confirm_silent(sql_table.stored)
        return written

    def find(self, table: Destination, reference: Reference, values: Rows, limit: int) -> Rows | None:
        return find_children(self._session, self._table(table), reference, values, limit, self._indexes)

    def _table(self, table: Destination) -> SqlTable:
        stored = self._catalog.require(self._session, self._joining.stored_name(table))
        return SqlTable(self._dialect, table, stored, self._task, self._id)

    def join(self, loader: Loader, time: int) -> None:
        with _for_one_table():
            self.join_all([Join(loader, time)])

    def join_all(self, joins: Sequence[Join]) -> None:
        self._joining.join_all(joins)

    def execute(self, statement: str, parameters: Mapping[str, object]) -> None:
        # The step may read a table that has just joined, which must then have its name already.
        self._joining.give_up_stand_ins()
        # The fence may still be queued, and its error is not the step's.
        self._session.flush()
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
            has_renames = self._joining.record_renames()
            self._control.commit(self._session, self._epoch, checkpoint, changed, record, rejected)
            if has_renames:
                self._control.finish_renames(self._session)
        except TableError as error:
            # No table can be blamed for a deferred constraint, or for the control tables.
            raise TailraceError(f"The target refused the commit. {error.message}", error.fix) from error
        self._stack.close()
        discard_together(self._dialect, self._joining.loaders)

    def abort(self) -> None:
        self._catalog.forget()
        with suppress(TailraceError):
            self._stack.close()
