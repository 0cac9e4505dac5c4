"""Writes the control tables of a SQL engine, in the transactions of its cycles."""

from collections.abc import Collection, Sequence
from datetime import UTC, datetime
from typing import Any

from tailrace.model.checkpoint import FORMAT_VERSION, Checkpoint, CycleRecord, Rejection
from tailrace.model.errors import Fenced, TailraceError
from tailrace.model.schema import Column, TableName
from tailrace.model.verification import VerificationRecord
from tailrace.targets.relational.control_rows import (
    CYCLES,
    EXCEPTIONS,
    JOINS,
    LAYOUTS,
    STATUS,
    TABLES,
    VERIFICATIONS,
    Records,
    Wanted,
    cycle_row,
    exception_rows,
    state_row,
    status_values,
    verification_row,
)
from tailrace.targets.sql.dialect import Dialect, Session
from tailrace.targets.sql.layout import create, planned

_NAMES_PER_STATEMENT = 1000
"""Oracle allows no longer list after IN."""


class Control(Records[Session]):
    """Every name is quoted, so that it is in lower case on every engine."""

    def __init__(self, dialect: Dialect, task: str, target: str) -> None:
        super().__init__(dialect, dialect.quote, dialect.control_schema, task, target)
        self._dialect = dialect

    def _texts(self, session: Session, wanted: Wanted, rest: str, limit: int = 0) -> list[Any]:
        dialect = self._dialect
        values: list[str] = []
        outputs = {}
        for table, names in wanted.items():
            for name in names:
                column = planned(dialect, self._destination(table), Column(name, LAYOUTS[table][name]))
                outputs[name] = column
                spelled = dialect.spell(f"{table}.{dialect.quote(name)}", column)
                values.append(f"{spelled} AS v{len(values)}")
        query = f"SELECT {', '.join(values)} {rest}"
        if limit:
            query = dialect.first(query, limit)
        rows = session.read(query, outputs)
        columns = [rows.column(name).to_pylist() for name in outputs]
        return list(zip(*columns, strict=True))

    def _inserts(self, table: str, rows: Sequence[Sequence[object]]) -> list[str]:
        literals = []
        for row in rows:
            literals.append([self._dialect.literal(value) for value in (self._task, self._target, *row)])
        return list(self._dialect.insert(self._name(table), ["task", "target", *LAYOUTS[table]], literals))

    def _set(self, session: Session, epoch: int, **values: object) -> None:
        """Updates the status row, unless another process has raised its epoch. This is the fence."""
        if not session.run(self._update(self._ours(epoch=epoch), **values)):
            raise Fenced

    def exists(self, session: Session) -> bool:
        return session.glance(self.status_name) is not None

    def create(self, session: Session) -> None:
        if self.exists(session):
            return
        session.provide(self._dialect.control_schema, ())
        session.query(*self._dialect.begin)
        session.lock(STATUS)
        if not self.exists(session):
            joins = () if self._dialect.transactional_ddl else (JOINS,)
            # Where DDL commits, the table that tells whether they exist has to come last.
            for name in (*joins, TABLES, CYCLES, EXCEPTIONS, STATUS):
                if session.glance(self._name(name)) is None:
                    create(self._dialect, session, self._destination(name))
        session.query("COMMIT")

    def take_over(self, session: Session, owner: str | None, again: bool) -> None:
        """Raises the epoch, so that no earlier owner can commit. With `again`, we must still be the owner."""
        found = self._status(session, "owner")
        if again and found != (owner,):
            raise Fenced
        session.evict()
        session.query(*self._dialect.begin)
        session.lock(f"{self._task}/{self._target}")
        if not session.run(self._raising_epoch(owner, again)):
            if again:
                raise Fenced
            row = (FORMAT_VERSION, 1, owner, "", None, "", None, 0, 1, datetime.now(UTC))
            session.query(*self._inserts(STATUS, [row]))
        ((number,),) = session.query(f"{self._select(STATUS, 'epoch')} WHERE {self._ours()}")
        session.query("COMMIT")
        self.owner = owner
        self.epoch = int(number)

    def require_rollback(self) -> None:
        """An engine without transactions, or a driver left in autocommit, would keep half a cycle."""
        dialect = self._dialect
        status = self._table(STATUS)
        stamp = dialect.quote("updated_at")
        # Leaving a session rolls its transaction back.
        with dialect.session() as session:
            session.query(*dialect.begin, f"UPDATE {status} SET {stamp} = NULL WHERE {self._ours()}")
        with dialect.session() as session:
            if session.query(f"SELECT 1 FROM {status} WHERE {self._ours()} AND {stamp} IS NULL"):
                message = "The target kept a change that was rolled back, so a crash could double or lose rows."
                raise TailraceError(message, "It needs transactions: take autocommit out of its URL, if it is there.")

    def begin(self, session: Session) -> None:
        """Starts a transaction, unless another process has taken over."""
        self.send_begin(session)
        session.flush()

    def send_begin(self, session: Session) -> None:
        """Like `begin`, but `Fenced` may be raised only when the session's queue is sent."""
        owned = self._ours(epoch=self.epoch) if self.owner is None else self._ours(owner=self.owner)
        session.send_check(_require_row, *self._dialect.begin, f"SELECT 1 FROM {self._table(STATUS)} WHERE {owned}")

    def commit_alteration(self, session: Session) -> None:
        self._set(session, self.epoch, updated_at=datetime.now(UTC))
        session.query("COMMIT")

    def record_pending_rename(self, session: Session, shadow: TableName, name: str, aside: str | None) -> None:
        """Records, in the cycle's transaction, that a shadow is to take a table's name.

        Where DDL commits, the rename itself would end the cycle too early. So `finish_renames` does it afterwards.
        """
        session.send_query(*self._inserts(JOINS, [(shadow.name, shadow.schema, name, aside)]))

    def finish_renames(self, session: Session) -> None:
        """Does the recorded renames. It runs after the commit, and again on opening in case of a crash."""
        pending = session.query(f"{self._select(JOINS, *LAYOUTS[JOINS])} WHERE {self._ours()}")
        if not pending:
            return
        left = session.glance_at([TableName(schema, shadow_name) for shadow_name, schema, _, _ in pending])
        renames = []
        for shadow_name, schema, name, aside in pending:
            shadow = TableName(schema, shadow_name)
            if shadow not in left:
                continue  # It was renamed before a crash.
            if aside:
                session.swap(TableName(schema, name), shadow, aside)
            else:
                renames.append(self._dialect.rename_table(shadow, name))
        if renames:
            session.query(*renames)
        self.begin(session)
        session.query(f"DELETE FROM {self._table(JOINS)} WHERE {self._ours()}", "COMMIT")

    def commit(
        self,
        session: Session,
        epoch: int,
        checkpoint: Checkpoint,
        changed: Collection[str],
        record: CycleRecord | None,
        rejected: Sequence[Rejection],
    ) -> None:
        self._set(session, epoch, **status_values(checkpoint))
        statements = self._replacing_states(checkpoint, changed)
        if record:
            statements += self._pruning()
            statements.append(f"DELETE FROM {self._table(CYCLES)} WHERE {self._ours(id=record.id)}")
            statements += self._inserts(CYCLES, [cycle_row(record)])
        cycle_id = record.id if record else checkpoint.cycle_id
        statements += self._inserts(EXCEPTIONS, exception_rows(cycle_id, rejected))
        session.query(*statements, "COMMIT")

    def _replacing_states(self, checkpoint: Checkpoint, changed: Collection[str]) -> list[str]:
        """Returns the statements that store the states of the changed tables."""
        if not changed:
            return []
        names = [self._dialect.literal(name) for name in changed]
        column = self._dialect.quote("source_table")
        statements = []
        for start in range(0, len(names), _NAMES_PER_STATEMENT):
            listed = ", ".join(names[start : start + _NAMES_PER_STATEMENT])
            statements.append(f"DELETE FROM {self._table(TABLES)} WHERE {self._ours()} AND {column} IN ({listed})")
        states = [state_row(name, checkpoint.tables[name]) for name in set(changed) if name in checkpoint.tables]
        return statements + self._inserts(TABLES, states)

    def add_verifications(self, session: Session, records: Sequence[VerificationRecord]) -> None:
        """The table is made with its first row, so a target whose other control tables are older gets it too."""
        name = self._name(VERIFICATIONS)
        if session.glance(name) is None:
            with self._dialect.creating:
                session.query(*self._dialect.begin)
                session.lock(STATUS)
                if session.glance(name) is None:
                    create(self._dialect, session, self._destination(VERIFICATIONS))
                session.query("COMMIT")
        self.begin(session)
        session.query(*self._inserts(VERIFICATIONS, [verification_row(record) for record in records]), "COMMIT")

    def forget(self, session: Session) -> None:
        session.query(*self._dialect.begin)
        self._set(session, self.epoch, source="", position=None, resume="", source_committed_at=None)
        session.query(f"DELETE FROM {self._table(TABLES)} WHERE {self._ours()}", "COMMIT")


def _require_row(rows: Sequence[object]) -> None:
    if not rows:
        raise Fenced
