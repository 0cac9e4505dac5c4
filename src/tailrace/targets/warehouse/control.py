"""The control tables on a warehouse, and the commit that they make atomic.

With transactions, a commit ends with an update of the status row that only the owner's epoch can make. Without
them, that same update names a journal of statements, each harmless to repeat, which are then run: by the cycle, or
else by the next `open`. The last of them moves the position.
"""

import base64
import json
import time
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from typing import Any

import pyarrow as pa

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
)
from tailrace.model.destination import Destination
from tailrace.model.errors import Fenced, TableError, TailraceError, Transient
from tailrace.model.position import Position
from tailrace.model.schema import BIGINT, TEXT, TIMESTAMPTZ, Column, TableName
from tailrace.targets.sql.control import COLUMNS, KEYS, cycle_row, state_row
from tailrace.targets.sql.loader import shadow_prefix
from tailrace.targets.warehouse.dialect import CONTROL_SCHEMA, Listed, Warehouse
from tailrace.targets.warehouse.layout import planned
from tailrace.targets.warehouse.stages import Stages
from tailrace.targets.warehouse.table import Layer, WarehouseTable
from tailrace.targets.warehouse.types import arrow_type

STATUS, _TABLES, _CYCLES, _EXCEPTIONS = (f"tailrace_{n}" for n in ("status", "tables", "cycles", "exceptions"))
_KEPT = timedelta(days=7)
_PACKED = '"zlib:'
_INLINE_BYTES = 50_000
_JOURNAL = [BIGINT, TEXT, TEXT, TEXT]
"""A statement's number, the schema and the name of its table, and its text."""

Change = tuple[WarehouseTable, Layer]


def _destination(name: str) -> Destination:
    types = {
        "task": TEXT,
        "target": TEXT,
        **COLUMNS[name],
        **({"journal": TEXT, "sequence": BIGINT} if name == STATUS else {}),
    }
    key = ("task", "target", *KEYS[name]) if name in KEYS else ()
    return Destination(TableName(CONTROL_SCHEMA, name), tuple(Column(*pair) for pair in types.items()), key)


class Control:
    def __init__(self, warehouse: Warehouse, task: str, target: str) -> None:
        self._warehouse, self._task, self._target = warehouse, task, target
        self.prefix = shadow_prefix(task, target).replace("load", "stage")
        self.status = self._relation(STATUS)
        self._ours = self._where(task=task, target=target)
        self.owner: str | None = None
        self.epoch = 0
        self.in_doubt = False
        """A journal may be waiting, so no stage may be dropped."""
        self._sequence, self._prune_at, self._exists = 0, 0.0, False

    def _relation(self, name: str) -> str:
        return self._warehouse.table(TableName(CONTROL_SCHEMA, name))

    def _pairs(self, values: Mapping[str, object]) -> Iterator[str]:
        for name, value in values.items():
            timed = isinstance(value, datetime)
            text = self._warehouse.constant(value, TIMESTAMPTZ) if timed else self._warehouse.literal(value)
            yield f"{self._warehouse.column(name)} = {text}"

    def _where(self, **values: object) -> str:
        return " AND ".join(self._pairs(values))

    def _update(self, condition: str, **values: object) -> str:
        return f"UPDATE {self.status} SET {', '.join(self._pairs(values))} WHERE {self._ours} AND {condition}"

    def _select(self, table: str, *names: str) -> str:
        return f"SELECT {', '.join(map(self._warehouse.column, names))} FROM {self._relation(table)}"

    def _status(self, *names: str) -> tuple[Any, ...] | None:
        # Two first starts at one moment can each insert a row. Every later update then makes the two alike.
        order = f"ORDER BY {self._warehouse.column('epoch')} DESC"
        rows = self._warehouse.query(f"{self._select(STATUS, 'format_version', *names)} WHERE {self._ours} {order}")
        for version, *values in rows:
            require_readable(version)
            return tuple(values)
        return None

    def exists(self) -> bool:
        self._exists = self._exists or self._warehouse.listing(TableName(CONTROL_SCHEMA, STATUS)) is not None
        return self._exists

    def knows_task(self) -> bool:
        return self.exists() and self._status() is not None

    def create(self) -> None:
        warehouse, self._exists = self._warehouse, False
        if not self.exists():
            warehouse.provide(CONTROL_SCHEMA)
            warehouse.prepare_staging()
            # The status last, as it stands for all.
            for table in map(_destination, (_TABLES, _CYCLES, _EXCEPTIONS, STATUS)):
                warehouse.run(warehouse.create_control(table.name, *planned(warehouse, table)))

    def take_over(self, owner: str, again: bool) -> None:
        warehouse, epoch = self._warehouse, self._warehouse.column("epoch")
        if self._status() is None and not again:
            row = {
                "task": self._task,
                "target": self._target,
                "source": "",
                "resume": "",
                "format_version": FORMAT_VERSION,
            }
            row |= {"epoch": 0, "cycle_id": 0, "next_seq": 1, "sequence": 0}
            warehouse.run(
                f"INSERT INTO {self.status} ({', '.join(map(warehouse.column, row))}) "
                f"SELECT {', '.join(map(warehouse.literal, row.values()))} FROM (SELECT 1 AS one) s "
                f"WHERE NOT EXISTS (SELECT 1 FROM {self.status} WHERE {self._ours})"
            )
        # This waits for a commit in doubt, or conflicts with it.
        mine = self._where(owner=owner)
        still = f"AND {mine}" if again else ""
        warehouse.run(f"UPDATE {self.status} SET {epoch} = {epoch} + 1, {mine} WHERE {self._ours} {still}")
        found = self._status("owner", "epoch", "journal", "sequence")
        if found is None or found[0] != owner:
            raise Fenced
        self.owner, self.epoch, self._sequence = owner, int(found[1]), int(found[3])
        if found[2]:
            self._recover(found[2])
        self.in_doubt = False

    def require_owner(self) -> None:
        if self._status("owner") != (self.owner,):
            raise Fenced

    @contextmanager
    def blameless(self) -> Iterator[None]:
        """A new owner drops our stages, which is no fault of any table."""
        try:
            yield
        except TailraceError as error:
            if not isinstance(error, Transient | Fenced):
                self.require_owner()
            raise

    # Committing

    def statements(self, changes: Sequence[Change]) -> list[tuple[TableName, str]]:
        statements = []
        for table, layer in changes:
            # The clock keeps it above that of another task which once wrote the table.
            self._sequence = max(self._sequence + 1, time.time_ns() // 1000)
            statements += [(table.destination.name, text) for text in table.publish(layer, self._sequence)]
        return statements

    def changes(
        self,
        checkpoint: Checkpoint,
        changed: Collection[str],
        record: CycleRecord | None,
        rejected: Sequence[Rejection],
        stages: Stages | None,
    ) -> list[Change]:
        """Without `stages`, which cannot be made inside a transaction, the rows are spelled out."""
        now, cycle_id, tables = datetime.now(UTC), record.id if record else checkpoint.cycle_id, checkpoint.tables
        states = [(1, *state_row(name, tables[name])) if name in tables else (0, name) for name in set(changed)]
        faults = [
            (1, cycle_id, now, r.table, json.dumps(r.key), r.column, r.reason, json.dumps(r.row)) for r in rejected
        ]
        changes = self._layers(_TABLES, states, None if self._warehouse.transactional and len(states) < 20 else stages)
        cycles = [(1, *cycle_row(record))] if record else []
        changes += self._layers(_CYCLES, cycles, None if self._warehouse.transactional else stages)
        return changes + self._layers(_EXCEPTIONS, faults, stages)

    def _layers(self, name: str, rows: Sequence[Sequence[object]], stages: Stages | None) -> list[Change]:
        if not rows:
            return []
        warehouse, destination = self._warehouse, _destination(name)
        columns = planned(warehouse, destination)[0].items()
        listing = {warehouse.fold(column): Listed(column, "", type_) for column, type_ in columns}
        table = WarehouseTable(warehouse, destination, listing, self._task)
        whole = []
        for number, (op, *values) in enumerate(rows):
            values = [self._task, self._target, *(self._fit(value, name) for value in values)]
            values += [f"{self._task}/{self._target}/{time.time_ns()}/{number}"] * table.numbered
            whole.append([op, *values, *[None] * (len(table.types) - len(values))])
        if stages:
            arrays = map(pa.array, zip(*whole, strict=True), map(arrow_type, [BIGINT, *table.types]))
            part = pa.table({str(index): array for index, array in enumerate(arrays)})
            return [(table, Layer(stages.put(table.types, [part]).query, removes=False))]
        pieces: list[list[str]] = [[]]
        for op, *values in whole:
            if sum(map(len, pieces[-1])) > _INLINE_BYTES:
                pieces.append([])
            pieces[-1].append(table.select(1 if op else 0, list(map(warehouse.constant, values, table.types))))
        return [(table, Layer(" UNION ALL ".join(piece), removes=False)) for piece in pieces]

    def _fit(self, value: object, table: str) -> object:
        """A text that is too long for the warehouse is packed. If it only reports a bad row, it is cut, and says so."""
        longest = self._warehouse.types.longest
        if not isinstance(value, str):
            return value
        data = (value := value.replace("\0", "\\0")).encode()
        if len(data) <= longest:
            return value
        if table == _EXCEPTIONS:
            return f"{data[: min(longest, 60_000) - 100].decode(errors='ignore')}... (cut from {len(data):,} bytes)"
        if len(packed := f'{_PACKED}{base64.b64encode(zlib.compress(data)).decode()}"') > longest:
            message = f"A row of {table} is longer than {self._warehouse.title} allows."
            raise TailraceError(message, "Split the task's tables between two tasks.")
        return packed

    def _advance(self, checkpoint: Checkpoint, condition: str) -> str:
        position = checkpoint.position
        return self._update(
            condition,
            format_version=checkpoint.format_version,
            source=checkpoint.source,
            position=position and position.mark,
            resume=position.resume if position else "",
            source_committed_at=checkpoint.source_committed_at,
            cycle_id=checkpoint.cycle_id,
            next_seq=checkpoint.next_seq,
            updated_at=datetime.now(UTC),
            sequence=self._sequence,
            journal=None,
        )

    def advance(self, checkpoint: Checkpoint, epoch: int) -> str:
        """The update that stores the checkpoint, and finds no row once another has taken over."""
        return self._advance(checkpoint, self._where(owner=self.owner, epoch=epoch))

    def journal(
        self, statements: list[tuple[TableName, str]], checkpoint: Checkpoint, epoch: int, stages: Stages
    ) -> None:
        """Commits and publishes, without a transaction."""
        stage = stages.create(_JOURNAL)
        last = TableName(CONTROL_SCHEMA, STATUS), self._advance(checkpoint, self._where(journal=stage.name.name))
        rows = [(1, number, *name, text) for number, (name, text) in enumerate([*statements, last])]
        stage.upload([pa.table({str(index): column for index, column in enumerate(zip(*rows, strict=True))})])
        stage.require(len(rows))
        self.in_doubt = True
        if not self._warehouse.run(
            self._update(self._where(owner=self.owner, epoch=epoch), journal=stage.name.name, sequence=self._sequence)
        ):
            self.in_doubt = False
            raise Fenced
        self._publish(stage.name.name, [row[1:] for row in rows])
        self.in_doubt = False

    def _recover(self, journal: str) -> None:
        with self.blameless():
            rows = self._warehouse.query(f"SELECT c0, c1, c2, c3 FROM {self._relation(journal)} ORDER BY c0")
        self._publish(journal, rows)

    def _publish(self, journal: str, rows: Sequence[Sequence[Any]]) -> None:
        for number, schema, name, text in rows:
            try:
                with self.blameless():
                    self._warehouse.run(text)
            except TableError as error:
                table = TableName(schema, name)
                fix = (
                    "Mend that table and start the task again: it finishes the cycle first. If the table is gone for "
                    f"good, run `DELETE FROM {self._relation(journal)} WHERE c0 = {number}` and reload it."
                )
                raise TailraceError(
                    f"A committed cycle cannot be published to {table}. {error.message}", fix
                ) from error

    def prune(self) -> None:
        if time.monotonic() >= self._prune_at:
            warehouse, self._prune_at = self._warehouse, time.monotonic() + 6 * 3600
            old = f"{warehouse.column('committed_at')} < {warehouse.constant(datetime.now(UTC) - _KEPT, TIMESTAMPTZ)}"
            done = f"{warehouse.column('pending_step')} IS NULL"
            warehouse.run(f"DELETE FROM {self._relation(_CYCLES)} WHERE {self._ours} AND {done} AND {old}")

    # Reading

    def checkpoint(self) -> Checkpoint:
        if not self.knows_task():
            return Checkpoint()
        names = ("source", "position", "resume", "source_committed_at", "cycle_id", "next_seq", "format_version")
        column = self._warehouse.column
        values = [
            *(f"s.{column(name)}" for name in names),
            *(f"t.{column(name)}" for name in ("source_table", "state")),
        ]
        same = " AND ".join(f"t.{column(name)} = s.{column(name)}" for name in ("task", "target"))
        # One statement, so that the position and the states are of the same commit.
        rows = self._warehouse.query(
            f"SELECT {', '.join(values)} FROM (SELECT * FROM {self.status} WHERE {self._ours}) s "
            f"LEFT JOIN {self._relation(_TABLES)} t ON {same}"
        )
        source, mark, resume, committed_at, cycle_id, next_seq, version = max(rows, key=lambda row: row[4])[:7]
        tables = {name: from_json(TableState, _unpacked(state)) for *_, name, state in rows if name is not None}
        position = None if mark is None else Position(mark, resume)
        return Checkpoint(
            source, position, committed_at and _utc(committed_at), int(cycle_id), int(next_seq), tables, int(version)
        )

    def writers(self) -> list[tuple[TableName, str, bool]]:
        """Each table that a task writes, with that task and whether it shares the table."""
        query = self._select(_TABLES, "schema_name", "table_name", "task", "origin_column")
        rows = self._warehouse.query(query) if self.exists() else []
        return [(TableName(schema, name), task, origin is not None) for schema, name, task, origin in rows if name]

    def cycles(self, limit: int, through: int | None, pending: bool) -> list[CycleRecord]:
        id_, terms = self._warehouse.column("id"), [self._ours]
        terms += [f"{id_} <= {int(through)}"] if through is not None else []
        terms += [f"{self._warehouse.column('pending_step')} >= 0"] if pending else []
        query = f"{self._select(_CYCLES, *COLUMNS[_CYCLES])} WHERE {' AND '.join(terms)} ORDER BY {id_} DESC"
        rows = self._warehouse.query(self._warehouse.first(limit, query)) if self.exists() else []
        return [
            CycleRecord(
                int(number),
                start,
                end,
                _utc(started_at),
                _utc(committed_at),
                source_committed_at and _utc(source_committed_at),
                from_json(dict[str, Counts], _unpacked(tables)),
                None if step is None else int(step),
                from_json(tuple[StepResult, ...], _unpacked(steps)),
            )
            for number, start, end, started_at, committed_at, source_committed_at, tables, step, steps in rows
        ]

    def exceptions(self, limit: int) -> list[Quarantined]:
        select = self._select(_EXCEPTIONS, "cycle_id", "table_name", "row_key", "column_name", "reason", "row_data")
        query = f"{select} WHERE {self._ours} ORDER BY {self._warehouse.column('cycle_id')} DESC"
        rows = self._warehouse.query(self._warehouse.first(limit, query)) if self.exists() else []
        return [
            Quarantined(int(cycle_id), Rejection(table, _cells(key), column, reason, _cells(row)))
            for cycle_id, table, key, column, reason, row in rows
        ]


def _cells(text: str) -> dict[str, str | None]:
    """Of a row that was cut, only the text is left."""
    return dict(json.loads(text)) if text.endswith("}") else {"": text}


def _utc(moment: datetime) -> datetime:
    return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)


def _unpacked(text: str) -> str | bytes:
    return zlib.decompress(base64.b64decode(text[len(_PACKED) : -1])) if text.startswith(_PACKED) else text
