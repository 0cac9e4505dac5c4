"""Between the terms of `partition_by` and Iceberg's partition specs."""

import re
from typing import Any

import numpy as np
import pyarrow as pa
from pyiceberg.partitioning import PartitionField, PartitionSpec
from pyiceberg.table import update
from pyiceberg.table.metadata import TableMetadata
from pyiceberg.transforms import Transform, parse_transform

from tailrace.model.batch import as_mask
from tailrace.model.errors import TableError
from tailrace.model.partitioning import KINDS, PartitionBy, PartitionTerm
from tailrace.model.schema import TableName, Type
from tailrace.targets.lake.tables.iceberg.schemas import iceberg_type, stored_columns
from tailrace.targets.lake.tables.partitioning import Partitioning
from tailrace.targets.lake.values import as_numbers

_BEFORE_FIRST_FIELD_ID = 999
_BY_TIME = {"year": "Y", "month": "M", "day": "D", "hour": "h"}
"""Each of these transforms counts this unit of numpy's since 1970."""


def _transform(term: PartitionTerm) -> Transform[object, object]:
    return parse_transform(f"{term.transform}[{term.width}]" if term.width else term.transform)


def partition_values(transform: Transform[Any, Any], type_: Type, cells: pa.Array) -> pa.Array:
    """Returns each cell's partition, as a manifest has it."""
    unit = _BY_TIME.get(str(transform))
    if unit is None:
        return as_numbers(transform.pyarrow_transform(iceberg_type(type_))(cells))
    # pyiceberg fails outside the years 1 to 9999, and its core puts a day's last second in the next day before 1970.
    numbers = as_numbers(cells).fill_null(0).to_numpy().astype(np.int64)
    moments = numbers.view("datetime64[D]" if pa.types.is_date(cells.type) else "datetime64[us]")
    counts = moments.astype(f"datetime64[{unit}]").view(np.int64)
    return pa.array(counts.astype(np.int32), mask=as_mask(cells.is_null()))


def terms_of(name: TableName, metadata: TableMetadata) -> PartitionBy:
    names = {column.id: column.name for column in stored_columns(metadata.schema())}
    terms = []
    for field in _in_use(metadata.spec()):
        match = re.fullmatch(r"(\w+)(?:\[(\d+)\])?", str(field.transform))
        if not match or match[1] not in KINDS or field.source_id not in names:
            raise TableError(f"The Iceberg table {name} is partitioned by {field.name}, which Tailrace cannot compute.")
        terms.append(PartitionTerm(names[field.source_id], match[1], int(match[2] or 0)))
    return tuple(terms)


def _in_use(spec: PartitionSpec) -> list[PartitionField]:
    """Format version 1 keeps a field that was removed, as a void one."""
    return [field for field in spec.fields if str(field.transform) != "void"]


class IcebergPartitioning(Partitioning):
    def check(self) -> None:
        super().check()
        timed = [term.column for term in self.terms if term.transform in _BY_TIME]
        if len(timed) != len(set(timed)):
            message = f"Iceberg cannot partition {self.table} by two units of one column's time."
            raise TableError(message, "Keep the smaller unit in its `partition_by`.")

    def values(self, term: PartitionTerm, cells: pa.Array) -> pa.Array:
        values = partition_values(_transform(term), self.source(term).type, cells)
        try:
            # Truncating rounds down, which takes the lowest decimals past the digits of their type.
            values.validate(full=pa.types.is_decimal(values.type))
        except pa.ArrowInvalid:
            message = f"{self.table} is partitioned by {term}, which for some row does not fit the column's type."
            raise TableError(message, "Change its `partition_by`, or `cast` the column to more digits.") from None
        return values

    def updates(self, metadata: TableMetadata) -> tuple[update.TableUpdate, ...]:
        """Returns what makes this the table's partitioning. Its present files stay in their old partitions."""
        wanted = [(self.source(term).id, _transform(term)) for term in self.terms]
        for spec in (metadata.spec(), *metadata.partition_specs):
            if [(field.source_id, field.transform) for field in _in_use(spec)] != wanted:
                continue
            if spec.spec_id == metadata.default_spec_id:
                return ()
            return (update.SetDefaultSpecUpdate.model_validate({"spec-id": spec.spec_id}),)

        earlier = [field for spec in metadata.partition_specs for field in spec.fields]
        known = {(field.source_id, field.transform): field for field in earlier}
        taken = {field.name for field in earlier} | {column.name for column in self.columns}
        last_id = max(metadata.last_partition_id or 0, _BEFORE_FIRST_FIELD_ID)
        fields = []
        for term, source in zip(self.terms, wanted, strict=True):
            if source in known:
                fields.append(known[source])
                continue
            last_id += 1
            name = term.column if term.transform == "identity" else f"{term.column}_{term.transform}"
            if term.transform != "identity" and name in taken:
                name += f"_{last_id}"
            taken.add(name)
            fields.append(PartitionField(source[0], last_id, source[1], name))
        spec = PartitionSpec(*fields, spec_id=max(metadata.specs()) + 1)
        return update.AddPartitionSpecUpdate(spec=spec), update.SetDefaultSpecUpdate()
