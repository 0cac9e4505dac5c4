"""A warehouse as the suite drives it."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

import pyarrow as pa

from tailrace.conformance.target_suite.driver import Row
from tailrace.conformance.target_suite.scratch import ScratchDriver
from tailrace.formats import typed
from tailrace.model.errors import Transient
from tailrace.model.schema import TEXT, Column, TableName
from tailrace.targets.warehouse.dialect import Warehouse

_ANYWHERE = ["長さ", "t", "s", "c0", "n", "op", "MiXed"]
_AWKWARD = {
    "Doris": ("Pick-List", ["select", 'a "b"', "it's; --", "100%s {0} $1 ? :x", *_ANYWHERE]),
    "Databricks": ('Pick`"List";%s$1', ["select", "a `b`", "it's; -- \\", "100%s {0} $1 ? :x", *_ANYWHERE]),
    "BigQuery": ("Pick List-1", ["select", "a 'b'", "100% -- #", ":x", *_ANYWHERE]),
}


def publishes(statement: str) -> bool:
    """Whether it changes anything but a stage."""
    staging = not statement.startswith("UPDATE") and "tailrace_stage_" in " ".join(statement.lower().split()[:6])
    return not staging and not statement.startswith(("SELECT", "SHOW", "SET", "PUT", "REMOVE", "ROLLBACK"))


class Hooks:
    """`before` and `after` are called around each statement, to raise an error or to do something meanwhile."""

    def __init__(self) -> None:
        self.before: Callable[[str], object] = lambda statement: None
        self.after = self.before

    @contextmanager
    def outage(self, number: int, side: str, error: Exception) -> Iterator[list[str]]:
        seen = itertools.count()
        begun: list[str] = []
        usual = (self.before, self.after)

        def stay_down(statement: str) -> None:
            if begun:
                raise error

        def trip(statement: str) -> None:
            if not begun and publishes(statement) and next(seen) == number:
                begun.append(statement)
            stay_down(statement)

        self.before = trip if side == "before" else stay_down
        self.after = stay_down if side == "before" else trip
        try:
            with suppress(Transient):
                yield begun
        finally:
            self.before, self.after = usual


def texts(rows: pa.Table, columns: Sequence[Column]) -> list[Row]:
    """Whatever types the warehouse has for them, as the source would spell them."""
    values = []
    for place, column in enumerate(columns):
        name = "VARCHAR" if pa.types.is_string(rows.schema.types[place]) else typed.type_name(column.type)
        values.append(typed.spell(f"CAST(c{place} AS {name})", name))
    found = typed.evaluate(f"SELECT {', '.join(values)} FROM rows", rows=typed.numbered(rows.columns))
    return list(zip(*(column.to_pylist() for column in found.columns), strict=True))


class WarehouseDriver(ScratchDriver):
    """Reads through a connection of its own, and loses replies on our side of the vendor's driver."""

    def __init__(self, url: str, options: Mapping[str, object] | None = None) -> None:
        super().__init__(url, options)
        self.reader: Warehouse = self._reader.warehouse
        self.atomic = self.reader.transactional
        self.awkward_names = _AWKWARD.get(self.reader.title)
        self._hooks = Hooks()

    def open(self, task: str) -> Any:
        target = super().open(task)
        connect = target.warehouse.connect

        def hooked() -> Any:
            connection = connect()
            real = connection.run

            def run(statement: str) -> Any:
                self._hooks.before(statement)
                changed = real(statement)
                self._hooks.after(statement)
                return changed

            connection.run = run
            return connection

        target.warehouse.connect = hooked
        return target

    def outage(self, number: int, side: str) -> AbstractContextManager[list[str]]:
        return self._hooks.outage(number, side, Transient("The suite cut the connection."))

    def read(self, table: TableName, columns: Sequence[Column]) -> Sequence[Row] | None:
        reader = self.reader
        stored = reader.find(table)
        if stored is None:
            return None
        if not columns:
            return []
        types = [stored.columns[reader.normalise_name(column.name)].type or TEXT for column in columns]
        values = [f"{reader.column(column.name)} AS c{place}" for place, column in enumerate(columns)]
        query = f"SELECT {', '.join(values)} FROM {reader.table(table)}"
        return [row for part in reader.select(query, types) for row in texts(part, columns)]

    def footprint(self) -> list[TableName]:
        return sorted(self.reader.control_tables("tailrace_"))

    def leftovers(self) -> object:
        """Empty stages are kept for the next cycle."""
        reader = self.reader
        stages = reader.control_tables("tailrace_stage_")
        empty = [name for name in stages if not reader.any(f"SELECT 1 AS one FROM {reader.table(name)}")]
        return [name for name in self.footprint() if name not in empty]

    def sql_name(self, table: TableName) -> str:
        return self.reader.table(table)

    def sql_column(self, name: str) -> str:
        return self.reader.column(name)

    def sql_concat(self, left: str, right: str) -> str:
        return f"CONCAT({left}, {right})"

    def close(self) -> None:
        for name in [*self.reader.describe(list(self._made)), *self.footprint()]:
            self.reader.run(self.reader.drop_table(name))
        self._reader.close()
