"""Plays the engine towards a target."""

import secrets
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pytest

from tailrace.conformance.target_suite.driver import Row, TargetDriver
from tailrace.model.batch import Batch, Op, Rows
from tailrace.model.checkpoint import Checkpoint, Counts, CycleRecord, Rejection
from tailrace.model.destination import Destination, Evolution, Mode
from tailrace.model.position import Position
from tailrace.model.schema import BIGINT, TEXT, Column, TableName
from tailrace.model.target import Care, Cycle, Loader, Written

Image = Mapping[str, str | None]
"""A column that is left out is missing."""

COLUMNS = (Column("id", BIGINT, False, 1), Column("body", TEXT, id=2, may_be_missing=True), Column("n", BIGINT, id=3))
TEXTS = (None, "", "NULL", "\\N", "\\.", 'a,"b"\r\n', " it's ", "\ufeff長🙂", "$1 %s :x")


@dataclass(frozen=True)
class Change:
    op: Op
    old: Image | None = None
    new: Image | None = None
    second: int = 0
    """Of its commit, since 1970."""


def insert(**new: str | None) -> Change:
    return Change(Op.INSERT, None, new)


def update(id_: str, /, **new: str | None) -> Change:
    return Change(Op.UPDATE, {"id": id_}, {"id": id_, **new})


def delete(id_: str) -> Change:
    return Change(Op.DELETE, {"id": id_})


def spelled(second: int) -> str:
    return datetime.fromtimestamp(second, UTC).strftime("%Y-%m-%d %H:%M:%S+00")


def batch_of(changes: Sequence[Change], names: Sequence[str]) -> Batch:
    def rows(images: Sequence[Image | None]) -> Rows:
        cells = Rows.from_tuples(names, [[(image or {}).get(name) for name in names] for image in images])
        missing = {name: np.array([image is not None and name not in image for image in images]) for name in names}
        return cells.with_cells(cells.cells, missing)

    ops = np.array([c.op for c in changes], np.uint8)
    seconds = np.array([c.second for c in changes], np.int64)
    marks = pa.array([f"{second:08}" for second in seconds])
    new = rows([change.new for change in changes])
    old = rows([change.old for change in changes])
    return Batch("", ops, new, old, marks, seconds * 1_000_000, tuple(names))


class Rig:
    """A task that has opened its target."""

    def __init__(self, driver: TargetDriver, stack: ExitStack, task: str = "conformance") -> None:
        self.driver = driver
        self.stack = stack
        self.task = task
        self.target = stack.enter_context(closing(driver.open(task)))
        self.owner = f"owner {secrets.token_hex(8)}"
        self.checkpoint = self.target.open(self.owner, again=False)

    def table(self, name: str = "items", mode: Mode | None = None, keyed: bool = True) -> Destination:
        if mode and mode not in self.target.modes:
            pytest.skip(f"This target has no {mode} mode.")
        key = ("id",) if keyed else ()
        return Destination(TableName(self.driver.schema, name), COLUMNS, key, key, mode or self.target.modes[0])

    def create(self, table: Destination) -> Destination:
        self.target.evolve(Evolution(None, table))
        return table

    def begin(self) -> Cycle:
        cycle = self.target.begin(self.checkpoint.cycle_id + 1)
        self.stack.callback(cycle.abort)
        return cycle

    def record(self, id_: int) -> CycleRecord:
        now = datetime.now(UTC)
        return CycleRecord(id_, f"{id_ - 1:08}", f"{id_:08}", now, now, now, {"shop.items": Counts(3, 1, 2)})

    def commit(self, cycle: Cycle, rejected: Sequence[Rejection] = ()) -> None:
        id_ = self.checkpoint.cycle_id + 1
        following = replace(self.checkpoint, source="source", position=Position(f"{id_:08}"), cycle_id=id_)
        cycle.commit(following, (), self.record(id_), rejected)
        self.checkpoint = following

    def write(self, cycle: Cycle, table: Destination, changes: Sequence[Change], care: Care | None = None) -> Written:
        first = self.checkpoint.next_seq
        self.checkpoint = replace(self.checkpoint, next_seq=first + 2 * len(changes))
        return cycle.write(table, batch_of(changes, table.names), replace(care or Care(), first_seq=first))

    def apply(self, table: Destination, *changes: Change, care: Care | None = None) -> Written:
        """As one cycle."""
        cycle = self.begin()
        try:
            written = self.write(cycle, table, changes, care)
            self.commit(cycle, written.rejected)
        except BaseException:
            cycle.abort()
            raise
        return written

    def loader(self, evolution: Evolution) -> Loader:
        if (loader := self.target.loader(evolution)) is None:
            pytest.skip("This target has no loader for such a table.")
        self.stack.callback(loader.discard)
        return loader

    def load(self, evolution: Evolution, rows: Sequence[Row], second: int = 0) -> None:
        loader = self.loader(evolution)
        if rows:
            loader.write(Rows.from_tuples(evolution.new.names, rows), isolate=False)
        self.join(loader, second)

    def join(self, loader: Loader, second: int = 0) -> None:
        loader.finish()
        cycle = self.begin()
        try:
            cycle.join(loader, second * 1_000_000)
            self.commit(cycle)
        except BaseException:
            cycle.abort()
            raise
        finally:
            loader.discard()

    def stored(self, table: Destination, *names: str) -> Counter[Row]:
        columns = {column.name: column for column in table.all_columns}
        return Counter(self.driver.read(table.name, [columns[name] for name in names or table.names]) or ())

    def viewed(self, table: Destination) -> Counter[Row]:
        with closing(self.target.view()) as view:
            return counted(list(view.rows(table)), table.names)

    def peek(self) -> Checkpoint:
        with closing(self.driver.open(self.task)) as other:
            return other.peek()


def counted(parts: Sequence[Rows], names: Sequence[str]) -> Counter[Row]:
    return Counter(row for part in parts for row in zip(*(part.column(n).to_pylist() for n in names), strict=True))
