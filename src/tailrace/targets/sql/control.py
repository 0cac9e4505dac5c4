"""The control tables: who owns the target, where each task stands, and what its cycles did."""

import json
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

from tailrace.model.checkpoint import (
    FORMAT_VERSION,
    Checkpoint,
    Counts,
    CycleRecord,
    Quarantined,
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
from tailrace.targets.sql.grammar import both
from tailrace.targets.sql.layout import create, planned

_JSON = Type(Kind.JSON)
_KEPT = timedelta(days=7)
_STATUS, _TABLES, _CYCLES, _EXCEPTIONS = (f"tailrace_{n}" for n in ("status", "tables", "cycles", "exceptions"))
_JOINS = "tailrace_joins"
# Every table starts with `task` and `target`, which also lead its key.
COLUMNS = {
    _STATUS: {
        "format_version": BIGINT,
        "epoch": BIGINT,
        "owner": Type(Kind.TEXT, 255),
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
_LAYOUTS = COLUMNS | {_JOINS: {"shadow": TEXT, "schema_name": TEXT, "table_name": TEXT}}
KEYS: dict[str, tuple[str, ...]] = {_STATUS: (), _TABLES: ("source_table",), _CYCLES: ("id",), _JOINS: ("shadow",)}


class Control:
    """Every name is quoted, so that it is in lower case on every engine."""

    def __init__(self, dialect: Dialect, task: str, target: str) -> None:
        self._dialect, self._task, self._target = dialect, task, target
        self._prune_at = 0.0
        self.status_name = self._name(_STATUS)
        self.owner: str | None = None
        self.epoch = 0

    def _name(self, name: str) -> TableName:
        return TableName(self._dialect.control_schema, name)

    def _table(self, name: str) -> str:
        return self._dialect.table(self._name(name))

    def _destination(self, name: str) -> Destination:
        columns = tuple(Column(*pair) for pair in {"task": TEXT, "target": TEXT, **_LAYOUTS[name]}.items())
        return Destination(self._name(name), columns, ("task", "target", *KEYS[name]) if name in KEYS else ())

    def _equal(self, **values: object) -> list[str]:
        return [f"{self._dialect.quote(name)} = {self._dialect.literal(value)}" for name, value in values.items()]

    def _ours(self, **values: object) -> str:
        return " AND ".join(self._equal(task=self._task, target=self._target, **values))

    def _select(self, table: str, *names: str) -> str:
        return f"SELECT {', '.join(map(self._dialect.quote, names))} FROM {self._table(table)}"

    def _texts(self, session: Session, wanted: Mapping[str, Iterable[str]], rest: str, limit: int = 0) -> list[Any]:
        """Rows of canonical text. `wanted` has the columns of each table, which `rest` calls by its name."""
        dialect, values, outputs = self._dialect, list[str](), {}
        for table, names in wanted.items():
            for name in names:
                outputs[name] = column = planned(dialect, self._destination(table), Column(name, _LAYOUTS[table][name]))
                values.append(f"{dialect.spell(f'{table}.{dialect.quote(name)}', column)} AS v{len(values)}")
        query = f"SELECT {', '.join(values)} {rest}"
        rows = session.read(dialect.first(query, limit) if limit else query, outputs)
        return list(zip(*(rows.column(name).to_pylist() for name in outputs), strict=True))

    def _inserts(self, table: str, rows: Sequence[Sequence[object]]) -> list[str]:
        values = ([*map(self._dialect.literal, (self._task, self._target, *row))] for row in rows)
        return list(self._dialect.insert(self._name(table), ["task", "target", *_LAYOUTS[table]], values))

    def _set(self, session: Session, epoch: int, **values: object) -> None:
        assignments = ", ".join(self._equal(**values))
        if not session.run(f"UPDATE {self._table(_STATUS)} SET {assignments} WHERE {self._ours(epoch=epoch)}"):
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
            joins = () if self._dialect.transactional_ddl else (_JOINS,)
            # Where DDL commits, the table that tells whether they exist has to come last.
            for name in (*joins, _TABLES, _CYCLES, _EXCEPTIONS, _STATUS):
                if session.glance(self._name(name)) is None:
                    create(self._dialect, session, self._destination(name))
        session.query("COMMIT")

    def take_over(self, session: Session, owner: str | None, again: bool) -> None:
        query = f"{self._select(_STATUS, 'format_version', 'owner', 'epoch')} WHERE {self._ours()}"
        found = session.query(query)
        for version, _, _ in found:
            require_readable(version)
        if again and [row[1] for row in found] != [owner]:
            raise Fenced
        session.evict()
        session.query(*self._dialect.begin)
        session.lock(f"{self._task}/{self._target}")
        # This waits for a commit in doubt, which holds the row.
        epoch, still = self._dialect.quote("epoch"), self._ours(owner=owner) if again else self._ours()
        raised = f"SET {epoch} = {epoch} + 1, {self._equal(owner=owner)[0]} WHERE {still}"
        if not session.run(f"UPDATE {self._table(_STATUS)} {raised}"):
            if again:
                raise Fenced
            row = (FORMAT_VERSION, 1, owner, "", None, "", None, 0, 1, datetime.now(UTC))
            session.query(*self._inserts(_STATUS, [row]))
        number = int(session.query(query)[0][2])
        session.query("COMMIT")
        self.owner, self.epoch = owner, number

    def begin(self, session: Session) -> None:
        """Starts a transaction, unless another process has taken over."""
        owned = self._ours(epoch=self.epoch) if self.owner is None else self._ours(owner=self.owner)
        if not session.query(*self._dialect.begin, f"SELECT 1 FROM {self._table(_STATUS)} WHERE {owned}"):
            raise Fenced

    def commit_alteration(self, session: Session) -> None:
        self._set(session, self.epoch, updated_at=datetime.now(UTC))
        session.query("COMMIT")

    def promise(self, session: Session, shadow: TableName, name: str) -> None:
        """Makes the commit say that a shadow is now the table of this name, where renaming it would commit."""
        session.query(*self._inserts(_JOINS, [(shadow.name, shadow.schema, name)]))

    def keep_promises(self, session: Session) -> None:
        """Runs after the commit, and again on opening in case of a crash."""
        if promises := session.query(f"{self._select(_JOINS, *_LAYOUTS[_JOINS])} WHERE {self._ours()}"):
            for shadow, schema, name in promises:
                if session.glance(TableName(schema, shadow)):
                    session.query(self._dialect.rename_table(TableName(schema, shadow), name))
            self.begin(session)
            session.query(f"DELETE FROM {self._table(_JOINS)} WHERE {self._ours()}", "COMMIT")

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
            epoch,
            format_version=checkpoint.format_version,
            source=checkpoint.source,
            position=position and position.mark,
            resume=position.resume if position else "",
            source_committed_at=checkpoint.source_committed_at,
            cycle_id=checkpoint.cycle_id,
            next_seq=checkpoint.next_seq,
            updated_at=now,
        )
        statements, quote = [], self._dialect.quote
        if changed:
            names, ours = list(map(literal, changed)), f"DELETE FROM {self._table(_TABLES)} WHERE {self._ours()}"
            for start in range(0, len(names), 1000):
                statements.append(f"{ours} AND {quote('source_table')} IN ({', '.join(names[start : start + 1000])})")
            states = [state_row(name, checkpoint.tables[name]) for name in set(changed) if name in checkpoint.tables]
            statements += self._inserts(_TABLES, states)
        if record:
            cycles = f"DELETE FROM {self._table(_CYCLES)} WHERE {self._ours()}"
            if time.monotonic() >= self._prune_at:
                self._prune_at = time.monotonic() + 3600
                old = f"{quote('committed_at')} < {literal(now - _KEPT)}"
                statements.append(f"{cycles} AND {quote('pending_step')} IS NULL AND {old}")
            statements += [f"{cycles} AND {quote('id')} = {record.id}", *self._inserts(_CYCLES, [cycle_row(record)])]
        cycle_id = record.id if record else checkpoint.cycle_id
        exceptions = [
            (cycle_id, now, r.table, json.dumps(r.key), r.column, r.reason, json.dumps(r.row)) for r in rejected
        ]
        session.query(*statements, *self._inserts(_EXCEPTIONS, exceptions), "COMMIT")

    def forget(self, session: Session) -> None:
        session.query(*self._dialect.begin)
        self._set(session, self.epoch, source="", position=None, resume="", source_committed_at=None)
        session.query(f"DELETE FROM {self._table(_TABLES)} WHERE {self._ours()}", "COMMIT")

    def knows_task(self, session: Session) -> bool:
        query = f"SELECT 1 FROM {self._table(_STATUS)} WHERE {self._ours()}"
        return self.exists(session) and bool(session.query(query))

    def checkpoint(self, session: Session) -> Checkpoint:
        if not self.exists(session):
            return Checkpoint()
        for (version,) in session.query(f"{self._select(_STATUS, 'format_version')} WHERE {self._ours()}"):
            require_readable(version)
        status = ["source", "position", "resume", "source_committed_at", "cycle_id", "next_seq", "format_version"]
        same = " AND ".join(f"{_TABLES}.{n} = {_STATUS}.{n}" for n in map(self._dialect.quote, ("task", "target")))
        # One statement, so that the position and the states are of the same commit.
        rest = f"""FROM (SELECT * FROM {self._table(_STATUS)} WHERE {self._ours()}) {_STATUS}
                   LEFT JOIN {self._table(_TABLES)} {_TABLES} ON {same}"""
        if not (rows := self._texts(session, {_STATUS: status, _TABLES: ["source_table", "state"]}, rest)):
            return Checkpoint()
        source, mark, resume, committed_at, cycle_id, next_seq, version = rows[0][:7]
        tables = {name: from_json(TableState, state) for *_, name, state in rows if name is not None}
        # Oracle stores an empty text as NULL.
        position = None if mark is None else Position(mark, resume or "")
        return Checkpoint(
            source or "", position, _time(committed_at), int(cycle_id), int(next_seq), tables, int(version)
        )

    def writers(self, session: Session) -> list[tuple[TableName, str, bool]]:
        """Each table that a task writes, with that task and whether it shares the table."""
        if not self.exists(session):
            return []
        rows = session.query(self._select(_TABLES, "schema_name", "table_name", "task", "origin_column"))
        return [(TableName(schema, name), task, origin is not None) for schema, name, task, origin in rows if name]

    def exceptions(self, session: Session, limit: int) -> list[Quarantined]:
        if limit < 1 or not self.exists(session):
            return []
        newest = f"ORDER BY {self._dialect.quote('cycle_id')} DESC"
        rest = f"FROM {self._table(_EXCEPTIONS)} {_EXCEPTIONS} WHERE {self._ours()} {newest}"
        rows = self._texts(session, {_EXCEPTIONS: _LAYOUTS[_EXCEPTIONS]}, rest, int(limit))
        return [
            Quarantined(int(cycle_id), Rejection(table, json.loads(key), column, reason or "", json.loads(row)))
            for cycle_id, _, table, key, column, reason, row in rows
        ]

    def cycles(self, session: Session, limit: int, through: int | None, pending: bool) -> list[CycleRecord]:
        if limit < 1 or not self.exists(session):
            return []
        number, waits = self._dialect.quote("id"), f"{self._dialect.quote('pending_step')} >= 0"
        where = both(self._ours(), "" if through is None else f"{number} <= {int(through)}", waits if pending else "")
        rest = f"FROM {self._table(_CYCLES)} {_CYCLES} WHERE {where} ORDER BY {number} DESC"
        rows = self._texts(session, {_CYCLES: _LAYOUTS[_CYCLES]}, rest, int(limit))
        return [
            CycleRecord(
                int(id_),
                start or "",
                end or "",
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


def state_row(name: str, state: TableState) -> tuple[object, ...]:
    table = state.destination
    return (name, *((*table.name, table.origin_column) if table else (None, None, None)), to_json(state))


def cycle_row(record: CycleRecord) -> tuple[object, ...]:
    times = (record.started_at, record.committed_at, record.source_committed_at)
    tables, steps = to_json(record.tables, dict[str, Counts]), to_json(record.steps, tuple[StepResult, ...])
    return (record.id, record.from_position, record.to_position, *times, tables, record.pending_step, steps)
