"""Tables in the control schema that hold rows on their way in. Their columns are `op`, c0, c1 and so on."""

import secrets
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from tailrace.drivers.scratch import scratch_folder
from tailrace.model.errors import BadRow, TableError, Transient
from tailrace.model.schema import BIGINT, TableName, Type
from tailrace.targets.warehouse.dialect import CONTROL_SCHEMA, Warehouse, one_of
from tailrace.targets.warehouse.parallel import for_each

FILE_BYTES = 64 << 20
"""A file is uploaded once its rows take this much memory."""
_MOST_USES = 200
"""A stage is then replaced, since a warehouse keeps some trace of every load and every emptying."""
_STAGING_FIX = "The user must be able to create, load and drop tables in the control schema, `tailrace`."


def cells(width: int, alias: str = "") -> list[str]:
    prefix = f"{alias}." if alias else ""
    return [f"{prefix}c{index}" for index in range(width)]


@contextmanager
def staging(warehouse: Warehouse) -> Iterator[None]:
    """A stage that fails is not the fault of the table whose rows it was to hold, so that table is not suspended."""
    try:
        yield
    except BadRow:
        raise
    except TableError as error:
        raise warehouse.judge(TableError(error.message, error.fix or _STAGING_FIX)) from error


class Stage:
    """A stage is one table, or several where the warehouse limits the files that one can be loaded from."""

    def __init__(
        self,
        warehouse: Warehouse,
        new_name: Callable[[], TableName],
        types: Sequence[Type],
        existing: Sequence[TableName] = (),
    ) -> None:
        self._warehouse = warehouse
        self.new_name = new_name
        self.types = tuple(types)
        self.uses = 0
        names = ["op", *cells(len(types))]
        self._columns = dict(zip(map(warehouse.spell, names), [BIGINT, *types], strict=True))
        self._head = f"SELECT {', '.join(names)}"
        self._files = 0
        self._lock = threading.Lock()
        self.tables = list(existing) or [self._create()]
        self.name = self.tables[0]

    def count_earlier_files(self, count: int) -> None:
        """Learns how many files its existing tables were loaded from. All but the last of them are full."""
        if most := self._warehouse.most_files:
            in_last = count - most * (len(self.tables) - 1)
            self._files = min(max(in_last, 0), most)

    def _create(self) -> TableName:
        name = self.new_name()
        with staging(self._warehouse):
            self._warehouse.run(self._warehouse.create_stage(name, self._columns))
        return name

    @property
    def relation(self) -> str:
        tables = [self._warehouse.table(name) for name in self.tables]
        if len(tables) == 1:
            return tables[0]
        union = " UNION ALL ".join(f"{self._head} FROM {table}" for table in tables)
        return f"({union})"

    @property
    def query(self) -> str:
        return f"{self._head} FROM {self.relation} staged"

    def upload(self, parts: Sequence[pa.Table]) -> None:
        schema = pa.schema({name: self._warehouse.types.on_the_wire(type_) for name, type_ in self._columns.items()})
        rows = pa.concat_tables(part.rename_columns(schema.names).cast(schema) for part in parts)
        rows = pa.table(list(map(self._warehouse.for_file, rows.columns)), schema.names)
        with self._lock:
            if self._files == self._warehouse.most_files:
                self.tables = [*self.tables, self._create()]
                self._files = 0
            self._files += 1
            name = self.tables[-1]
        with scratch_folder() as folder, staging(self._warehouse):
            file = folder / f"{name.name}_{secrets.token_hex(6)}.parquet"
            # Every engine reads pages of the first version, which is not Arrow's default.
            pq.write_table(rows, file, compression="snappy", store_schema=False, data_page_version="1.0")
            self._warehouse.upload(name, file)

    def select(self, values: str, rest: str) -> list[tuple[Any, ...]]:
        with staging(self._warehouse):
            return self._warehouse.query(f"SELECT {values} FROM {self.relation} s {rest}".rstrip())

    def counts(self) -> dict[int, int]:
        """Returns how many rows have each `op`."""
        return {int(op): int(count) for op, count in self.select(f"op, {self._warehouse.count_rows}", "GROUP BY op")}

    def require(self, count: int, ops: Sequence[int] = ()) -> None:
        """Bulk paths can skip rows, or load a file twice after a lost reply, and still report success."""
        where = f"WHERE {one_of('op', list(map(str, ops)))}" if ops else ""
        ((found,),) = self.select(self._warehouse.count_rows, where)
        if found != count:
            raise Transient(f"{self._warehouse.title} shows {found:,} of {count:,} rows that were just staged.")


class SpareStages:
    """The empty stages that earlier cycles have left for later ones.

    `open` drops them all and starts afresh, so that a statement which was in doubt, or is a stale writer's, must fail.
    """

    def __init__(self) -> None:
        self._by_types: dict[tuple[Type, ...], list[Stage]] = {}
        self._lock = threading.Lock()

    def take(self, types: Sequence[Type]) -> Stage | None:
        with self._lock:
            stages = self._by_types.get(tuple(types))
            return stages.pop() if stages else None

    def keep(self, stage: Stage) -> None:
        with self._lock:
            self._by_types.setdefault(stage.types, []).append(stage)


class Stages:
    """The stages of one cycle or one load. What a crash leaves is dropped by the next `open`."""

    def __init__(self, warehouse: Warehouse, prefix: str, spares: SpareStages | None = None) -> None:
        self._warehouse = warehouse
        self._prefix = prefix
        self._spares = spares or SpareStages()
        self._in_use: list[Stage] = []
        self.names: list[TableName] = []

    def _new_name(self) -> TableName:
        name = TableName(CONTROL_SCHEMA, self._prefix + secrets.token_hex(6))
        self.names.append(name)
        return name

    def create(self, types: Sequence[Type]) -> Stage:
        if stage := self._spares.take(types):
            stage.new_name = self._new_name
            self.names.append(stage.name)
        else:
            stage = Stage(self._warehouse, self._new_name, types)
        stage.uses += 1
        self._in_use.append(stage)
        return stage

    def settle(self, types: Sequence[Type], *queries: str) -> str:
        """Stages the rows that the queries give now, because a change set must not read the table that it changes."""
        stage = self.create(types)
        for query in queries:
            self._warehouse.run(f"INSERT INTO {stage.relation} {query}")
        return stage.query

    def put(self, types: Sequence[Type], parts: Iterable[pa.Table]) -> Stage:
        stage = self.create(types)
        count = 0
        waiting: list[pa.Table] = []
        for part in parts:
            waiting.append(part)
            count += len(part)
            if sum(each.nbytes for each in waiting) >= FILE_BYTES:
                stage.upload(waiting)
                waiting = []
        if any(map(len, waiting)):
            stage.upload(waiting)
        stage.require(count)
        return stage

    def release(self) -> None:
        """Empties the stages for the next cycle, and drops those that are worn out."""
        reusable = [stage for stage in self._in_use if len(stage.tables) == 1 and stage.uses < _MOST_USES]
        self._in_use = []
        for_each(reusable, self._empty)
        self.drop()

    def _empty(self, stage: Stage) -> None:
        self._warehouse.run(self._warehouse.empty_stage(stage.name))
        self.names.remove(stage.name)
        self._spares.keep(stage)

    def drop(self) -> None:
        while self.names:
            self._warehouse.run(self._warehouse.drop_table(self.names[-1]))
            self.names.pop()
