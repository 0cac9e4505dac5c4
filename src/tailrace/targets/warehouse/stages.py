"""Tables in the control schema that hold rows on their way in. Their columns are `op`, c0, c1 and so on."""

import secrets
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from tailrace.model.errors import Transient
from tailrace.model.schema import BIGINT, TableName, Type
from tailrace.targets.warehouse.dialect import CONTROL_SCHEMA, Warehouse

FILE_BYTES = 64 << 20
"""Of rows in memory, for one file."""


def cells(width: int, alias: str = "") -> list[str]:
    return [f"{alias}{alias and '.'}c{index}" for index in range(width)]


class Stage:
    def __init__(self, warehouse: Warehouse, name: TableName, types: Sequence[Type]) -> None:
        self._warehouse, self.name, self.relation = warehouse, name, warehouse.table(name)
        self._columns = dict(zip(map(warehouse.spell, ["op", *cells(len(types))]), [BIGINT, *types], strict=True))
        self.query = f"SELECT {', '.join(['op', *cells(len(types))])} FROM {self.relation}"

    def create(self) -> None:
        self._warehouse.run(self._warehouse.create_stage(self.name, self._columns))

    def upload(self, parts: Sequence[pa.Table]) -> None:
        schema = pa.schema({name: self._warehouse.types.on_the_wire(type_) for name, type_ in self._columns.items()})
        rows = pa.concat_tables(part.rename_columns(schema.names).cast(schema) for part in parts)
        with tempfile.TemporaryDirectory(prefix="tailrace-") as folder:
            file = Path(folder, f"{self.name.name}_{secrets.token_hex(6)}.parquet")
            pq.write_table(rows, file, compression="snappy", store_schema=False)
            self._warehouse.upload(self.name, file)

    def require(self, count: int) -> None:
        """Bulk paths can skip rows, or load a file twice after a lost reply, and still report success."""
        ((found,),) = self._warehouse.query(f"SELECT COUNT(*) FROM {self.relation}")
        if found != count:
            raise Transient(f"{self._warehouse.title} shows {found:,} of {count:,} rows that were just staged.")


class Stages:
    """Those of one cycle or one load. What a crash leaves is dropped by the next `open`."""

    def __init__(self, warehouse: Warehouse, prefix: str) -> None:
        self._warehouse, self._prefix = warehouse, prefix
        self.names: list[TableName] = []

    def create(self, types: Sequence[Type]) -> Stage:
        # A new table each time: BigQuery counts loads by table, and a stale writer's statements must fail.
        self.names.append(name := TableName(CONTROL_SCHEMA, self._prefix + secrets.token_hex(6)))
        stage = Stage(self._warehouse, name, types)
        stage.create()
        return stage

    def put(self, types: Sequence[Type], parts: Iterable[pa.Table]) -> Stage:
        stage, count = self.create(types), 0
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

    def drop(self) -> None:
        while self.names:
            self._warehouse.run(self._warehouse.drop_table(self.names[-1]))
            self.names.pop()
