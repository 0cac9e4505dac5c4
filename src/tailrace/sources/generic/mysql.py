"""MySQL and MariaDB, which send only six digits of a FLOAT, and a TIMESTAMP in local time, unless asked otherwise."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa

from tailrace.model.schema import Column, Kind, TableName, Type

SINGLE = Type(Kind.FLOAT, 32)
MOMENT = Type(Kind.TIMESTAMPTZ, 6)

_YEARS = range(1971, 2038)
_EPOCH: sa.ColumnClause[Any] = sa.literal_column("TIMESTAMP '1970-01-01 00:00:00.000000'")
_SINGLES = sa.text(
    "SELECT column_name FROM information_schema.columns"
    " WHERE table_schema = :schema AND table_name = :name AND data_type = 'float'"
)


def is_mysql(dialect: sa.Dialect) -> bool:
    return dialect.name in ("mysql", "mariadb")


def with_singles_marked(connection: sa.Connection, table: TableName, columns: Sequence[Column]) -> Sequence[Column]:
    """Gives each FLOAT the type `SINGLE`, by which it is selected and spelled. The catalog calls them all doubles."""
    if not is_mysql(connection.dialect) or not any(column.type.kind is Kind.FLOAT for column in columns):
        return columns
    singles = set(connection.scalars(_SINGLES, {"schema": table.schema, "name": table.name}))
    return [replace(column, type=SINGLE) if column.name in singles else column for column in columns]


def as_double(value: sa.ColumnElement[Any]) -> sa.ColumnElement[Any]:
    return value.op("+")(sa.literal_column("0e0"))


def shifts_its_clocks(connection: sa.Connection) -> bool:
    """Tells whether the session's zone has had several offsets, so that a local time can stand for two moments."""
    days = [datetime(year, month, 1, tzinfo=UTC) for year in _YEARS for month in (1, 7)]
    offsets = [sa.func.unix_timestamp(f"{day:%Y-%m-%d}") - int(day.timestamp()) for day in days]
    return len(set(connection.execute(sa.select(*offsets)).one())) > 1


def in_utc(moment: sa.ColumnElement[Any]) -> sa.ColumnElement[Any]:
    """Spells a TIMESTAMP from its stored seconds."""
    seconds = sa.func.unix_timestamp(moment)
    utc = sa.func.timestampadd(sa.literal_column("MICROSECOND"), seconds * 1_000_000, _EPOCH)
    # A zero date has no seconds, and is the same in every zone.
    return sa.func.concat(sa.case((seconds > 0, utc), else_=moment), "+00")
