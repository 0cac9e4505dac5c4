"""Between a table's stored columns and Iceberg's schemas."""

from collections.abc import Mapping

from pyiceberg import types
from pyiceberg.schema import Schema
from pyiceberg.table import Table, update

from tailrace.model.destination import DELETED
from tailrace.model.schema import TEXT, Kind, Type
from tailrace.targets.lake.journal import StoredColumn
from tailrace.targets.lake.tables.snapshot import FOREIGN

_ICEBERG_TYPES: dict[Type, types.PrimitiveType] = {
    TEXT: types.StringType(),
    Type(Kind.BOOL): types.BooleanType(),
    Type(Kind.INT, 32): types.IntegerType(),
    Type(Kind.INT, 64): types.LongType(),
    Type(Kind.FLOAT, 32): types.FloatType(),
    Type(Kind.FLOAT, 64): types.DoubleType(),
    Type(Kind.BINARY): types.BinaryType(),
    Type(Kind.DATE): types.DateType(),
    Type(Kind.TIMESTAMP, 6): types.TimestampType(),
    Type(Kind.TIMESTAMPTZ, 6): types.TimestamptzType(),
}
_TYPES = {str(theirs): ours for ours, theirs in _ICEBERG_TYPES.items()}
DELETED_FIELD = "_tailrace_deleted"
"""Iceberg reserves `_deleted` for itself, and Spark refuses to read a column of that name."""


def _stored_type(type_: types.IcebergType) -> Type:
    if isinstance(type_, types.DecimalType):
        return Type(Kind.DECIMAL, type_.precision, type_.scale)
    return _TYPES.get(str(type_), FOREIGN)


def stored_columns(schema: Schema) -> tuple[StoredColumn, ...]:
    columns = []
    for field in schema.fields:
        name = DELETED if field.name == DELETED_FIELD else field.name
        columns.append(StoredColumn(name, _stored_type(field.field_type), field.field_id))
    return tuple(columns)


def iceberg_type(type_: Type) -> types.PrimitiveType:
    return _ICEBERG_TYPES.get(type_) or types.DecimalType(type_.precision or 0, type_.scale or 0)


def iceberg_schema(
    columns: tuple[StoredColumn, ...],
    docs: Mapping[int | None, str | None],
    schema_id: int = 0,
    deleted_field: str = DELETED_FIELD,
) -> Schema:
    fields = []
    for column in columns:
        name = deleted_field if column.name == DELETED else column.name
        fields.append(types.NestedField(column.id, name, iceberg_type(column.type), False, docs.get(column.id)))
    return Schema(*fields, schema_id=schema_id)


def schema_updates(table: Table, columns: tuple[StoredColumn, ...]) -> tuple[update.TableUpdate, ...]:
    """A REST catalog does not add a schema that the table has had before, as it has once a new column is dropped."""
    known = table.metadata.schemas
    docs: dict[int | None, str | None] = {field.field_id: field.doc for field in table.schema().fields}
    # A table that has the reserved name keeps it, since the queries of other engines may use it.
    deleted_field = DELETED if DELETED in table.schema().column_names else DELETED_FIELD
    schema = iceberg_schema(columns, docs, max(other.schema_id for other in known) + 1, deleted_field)
    if earlier := [other.schema_id for other in known if other == schema]:
        return (update.SetCurrentSchemaUpdate.model_validate({"schema-id": earlier[0]}),)
    return update.AddSchemaUpdate(schema=schema), update.SetCurrentSchemaUpdate()
