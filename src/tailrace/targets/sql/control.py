"""The control tables: who owns the target, where each task stands, and what its cycles did."""

import json
import time
from collections.abc import Collection, Iterable, Sequence
from datetime import UTC, datetime, timedelta

from tailrace.model.checkpoint import (
    FORMAT_VERSION,
    Checkpoint,
    Counts,
    CycleRecord,
    Rejection,
    StepResult,
    TableState,
    from_json,
    require_readable,
    to_json,
)
from tailrace.model.destination import Destination
from tailrace.model.errors import Fenced
from tailrace.model.position import Position
from tailrace.model.schema import BIGINT, TEXT, TIMESTAMPTZ, Column, Kind, TableName, Type
from tailrace.targets.sql.dialect import Dialect, Session
from tailrace.targets.sql.layout import create

_JSON = Type(Kind.JSON)
_KEPT = timedelta(days=7)
_STATUS, _TABLES, _CYCLES, _EXCEPTIONS = (f"tailrace_{n}" for n in ("status", "tables", "cycles", "exceptions"))
# Every table starts with `task` and `target`, which also lead its key.
_COLUMNS = {
    _STATUS: {
        "format_version": BIGINT,
        "epoch": BIGINT,
        "owner": TEXT,
        "source": TEXT,
        "position": TEXT,
        "resume": TEXT,
        "source_committed_at": TIMESTAMPTZ,
        "cycle_id": BIGINT,
        "next_seq": BIGINT,
        "updated_at": TIMESTAMPTZ,
    },
    _TABLES: {"source_table": TEXT, "schema_name": TEXT, "table_name": TEXT, "origin_column": TEXT, "state": _JSON},
    _CYCLES: {
        "id": BIGINT,
        "from_position": TEXT,
        "to_position": TEXT,
        "started_at": TIMESTAMPTZ,
        "committed_at": TIMESTAMPTZ,
        "source_committed_at": TIMESTAMPTZ,
        "tables": _JSON,
        "pending_step": BIGINT,
        "steps": _JSON,
    },
    _EXCEPTIONS: {
        "cycle_id": BIGINT,
        "recorded_at": TIMESTAMPTZ,
        "table_name": TEXT,
        "row_key": _JSON,
        "column_name": TEXT,
        "reason": TEXT,
        "row_data": _JSON,
    },
}
_KEYS: dict[str, tuple[str, ...]] = {_STATUS: (), _TABLES: ("source_table",), _CYCLES: ("id",)}


class Control:
    def __init__(self, dialect: Dialect, task: str, target: str) -> None:
        self._dialect, self._task, self._target = dialect, task, target
        self._ours = f"task = {dialect.literal(task)} AND target = {dialect.literal(target)}"
        self._prune_at = 0.0
        self.status_name = TableName(dialect.control_schema, _STATUS)
        self.owner: str | None = None
        self.epoch = 0

    def _table(self, name: str) -> str:
        return self._dialect.table(TableName(self._dialect.control_schema, name))

    def _texts(self, alias: str, names: Iterable[str]) -> str:
        text = self._dialect.type_name(TEXT)
        return ", ".join(f"CAST({alias}.{self._dialect.quote(name)} AS {text})" for name in names)

    def _inserts(self, table: str, rows: Sequence[Sequence[object]]) -> list[str]:
        columns = ", ".join(map(self._dialect.quote, ["task", "target", *_COLUMNS[table]]))
        values = [f"({', '.join(map(self._dialect.literal, (self._task, self._target, *row)))})" for row in rows]
        pieces = (", ".join(values[start : start + 500]) for start in range(0, len(values), 500))
        return [f"INSERT INTO {self._table(table)} ({columns}) VALUES {piece}" for piece in pieces]

    def _set(self, session: Session, condition: str, **values: object) -> None:
        assignments = ", ".join(f"{self._dialect.quote(n)} = {self._dialect.literal(v)}" for n, v in values.items())
        if not session.run(f"UPDATE {self._table(_STATUS)} SET {assignments} WHERE {self._ours} AND {condition}"):
            raise Fenced

    def exists(self, session: Session) -> bool:
        return session.glance(self.status_name) is not None

    def create(self, session: Session) -> None:
        if self.exists(session):
            return
        session.provide(self._dialect.control_schema, ())
        session.query(*self._dialect.begin)
        session.lock(_STATUS)
        if not self.exists(session):
            for name, types in _COLUMNS.items():
                columns = tuple(Column(*pair) for pair in {"task": TEXT, "target": TEXT, **types}.items())
                key = ("task", "target", *_KEYS[name]) if name in _KEYS else ()
                create(self._dialect, session, Destination(TableName(self._dialect.control_schema, name), columns, key))
        session.query("COMMIT")

    def take_over(self, session: Session, owner: str | None, again: bool) -> None:
        query = f"SELECT format_version, owner, epoch FROM {self._table(_STATUS)} WHERE {self._ours}"
        found = session.query(query)
        for version, _, _ in found:
            require_readable(version)
        if again and [row[1] for row in found] != [owner]:
            raise Fenced
        session.evict()
        session.query(*self._dialect.begin)
        session.lock(f"{self._task}/{self._target}")
        # This waits for a commit in doubt, which holds the row.
        still = f"AND owner = {self._dialect.literal(owner)}" if again else ""
        raised = f"SET epoch = epoch + 1, owner = {self._dialect.literal(owner)} WHERE {self._ours} {still}"
        if not session.run(f"UPDATE {self._table(_STATUS)} {raised}"):
            if again:
                raise Fenced
            row = (FORMAT_VERSION, 1, owner, "", None, "", None, 0, 1, datetime.now(UTC))
            session.query(*self._inserts(_STATUS, [row]))
        epoch = session.query(query)[0][2]
        session.query("COMMIT")
        self.owner, self.epoch = owner, epoch

    def begin(self, session: Session) -> None:
        """Starts a transaction, unless another process has taken over."""
        owned = f"{self._ours} AND owner = {self._dialect.literal(self.owner)}"
        if not session.query(*self._dialect.begin, f"SELECT 1 FROM {self._table(_STATUS)} WHERE {owned}"):
            raise Fenced

    def commit_alteration(self, session: Session) -> None:
        self._set(session, f"epoch = {self.epoch}", updated_at=datetime.now(UTC))
        session.query("COMMIT")

    def commit(
        self,
        session: Session,
        epoch: int,
        checkpoint: Checkpoint,
        changed: Collection[str],
        record: CycleRecord | None,
        rejected: Sequence[Rejection],
    ) -> None:
        now, position, literal = datetime.now(UTC), checkpoint.position, self._dialect.literal
        self._set(
            session,
            f"epoch = {epoch}",
            format_version=checkpoint.format_version,
            source=checkpoint.source,
            position=position and position.mark,
            resume=position.resume if position else "",
            source_committed_at=checkpoint.source_committed_at,
            cycle_id=checkpoint.cycle_id,
            next_seq=checkpoint.next_seq,
            updated_at=now,
        )
        statements = []
        if changed:
            names = ", ".join(map(literal, changed))
            statements.append(f"DELETE FROM {self._table(_TABLES)} WHERE {self._ours} AND source_table IN ({names})")
            states = [_state_row(name, checkpoint.tables[name]) for name in set(changed) if name in checkpoint.tables]
            statements += self._inserts(_TABLES, states)
        if record:
            cycles = f"DELETE FROM {self._table(_CYCLES)} WHERE {self._ours}"
            if time.monotonic() >= self._prune_at:
                self._prune_at = time.monotonic() + 3600
                statements.append(f"{cycles} AND pending_step IS NULL AND committed_at < {literal(now - _KEPT)}")
            statements += [f"{cycles} AND id = {record.id}", *self._inserts(_CYCLES, [_cycle_row(record)])]
        cycle_id = record.id if record else checkpoint.cycle_id
        exceptions = [
            (cycle_id, now, r.table, json.dumps(r.key), r.column, r.reason, json.dumps(r.row)) for r in rejected
        ]
        session.query(*statements, *self._inserts(_EXCEPTIONS, exceptions), "COMMIT")

    def forget(self, session: Session) -> None:
        session.query(*self._dialect.begin)
        self._set(session, f"epoch = {self.epoch}", source="", position=None, resume="", source_committed_at=None)
        session.query(f"DELETE FROM {self._table(_TABLES)} WHERE {self._ours}", "COMMIT")

    def knows_task(self, session: Session) -> bool:
        return self.exists(session) and bool(session.query(f"SELECT 1 FROM {self._table(_STATUS)} WHERE {self._ours}"))

    def checkpoint(self, session: Session) -> Checkpoint:
        if not self.exists(session):
            return Checkpoint()
        for (version,) in session.query(f"SELECT format_version FROM {self._table(_STATUS)} WHERE {self._ours}"):
            require_readable(version)
        # One statement, so that the position and the states are of the same commit.
        rows = session.query(f"""
            SELECT {self._texts("s", ["source", "position", "resume", "source_committed_at"])}, s.cycle_id, s.next_seq,
                   s.format_version, {self._texts("t", ["source_table", "state"])}
            FROM (SELECT * FROM {self._table(_STATUS)} WHERE {self._ours}) s
            LEFT JOIN {self._table(_TABLES)} t ON t.task = s.task AND t.target = s.target""")
        if not rows:
            return Checkpoint()
        source, mark, resume, committed_at, cycle_id, next_seq, version = rows[0][:7]
        tables = {name: from_json(TableState, state) for *_, name, state in rows if name is not None}
        position = None if mark is None else Position(mark, resume)
        return Checkpoint(source, position, _time(committed_at), cycle_id, next_seq, tables, version)

    def writers(self, session: Session) -> list[tuple[TableName, str, bool]]:
        """Each table that a task writes, with that task and whether it shares the table."""
        if not self.exists(session):
            return []
        query = f"SELECT schema_name, table_name, task, origin_column FROM {self._table(_TABLES)}"
        rows = session.query(f"{query} WHERE table_name IS NOT NULL")
        return [(TableName(schema, name), task, origin is not None) for schema, name, task, origin in rows]

    def cycles(self, session: Session, limit: int, through: int | None, pending: bool) -> list[CycleRecord]:
        if not self.exists(session):
            return []
        terms = [self._ours, f"id <= {int(through)}" if through is not None else "", pending and "pending_step >= 0"]
        rows = session.query(f"""
            SELECT {self._texts("c", _COLUMNS[_CYCLES])} FROM {self._table(_CYCLES)} c
            WHERE {" AND ".join(term for term in terms if term)} ORDER BY c.id DESC
            FETCH FIRST {int(limit)} ROWS ONLY""")
        return [
            CycleRecord(
                int(id_),
                start,
                end,
                datetime.fromisoformat(started_at),
                datetime.fromisoformat(committed_at),
                _time(source_committed_at),
                from_json(dict[str, Counts], tables),
                None if step is None else int(step),
                from_json(tuple[StepResult, ...], steps),
            )
            for id_, start, end, started_at, committed_at, source_committed_at, tables, step, steps in rows
        ]


def _time(text: str | None) -> datetime | None:
    return datetime.fromisoformat(text) if text else None


def _state_row(name: str, state: TableState) -> tuple[object, ...]:
    table = state.destination
    return (name, *((*table.name, table.origin_column) if table else (None, None, None)), to_json(state))


def _cycle_row(record: CycleRecord) -> tuple[object, ...]:
    times = (record.started_at, record.committed_at, record.source_committed_at)
    tables, steps = to_json(record.tables, dict[str, Counts]), to_json(record.steps, tuple[StepResult, ...])
    return (record.id, record.from_position, record.to_position, *times, tables, record.pending_step, steps)
