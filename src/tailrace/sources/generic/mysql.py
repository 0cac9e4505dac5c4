"""MySQL and MariaDB, which send only six digits of a FLOAT unless it is selected as a double."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import sqlalchemy as sa

from tailrace.model.schema import Column, Kind, TableName, Type

SINGLE = Type(Kind.FLOAT, 32)

_SINGLES = sa.text(
    "SELECT column_name FROM information_schema.columns"
    " WHERE table_schema = :schema AND table_name = :name AND data_type = 'float'"
)


def with_singles_marked(connection: sa.Connection, table: TableName, columns: Sequence[Column]) -> Sequence[Column]:
    """Gives each FLOAT the type `SINGLE`, by which it is selected and spelled. The catalog calls them all doubles."""
    is_mysql = connection.dialect.name in ("mysql", "mariadb")
    if not is_mysql or not any(column.type.kind is Kind.FLOAT for column in columns):
        return columns
    singles = set(connection.scalars(_SINGLES, {"schema": table.schema, "name": table.name}))
    return [replace(column, type=SINGLE) if column.name in singles else column for column in columns]


def as_double(value: sa.ColumnElement[Any]) -> sa.ColumnElement[Any]:
    return value.op("+")(sa.literal_column("0e0"))
