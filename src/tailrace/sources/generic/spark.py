"""Spark SQL, which is reached through Hive's dialect and is not Hive.

That dialect takes the name of Spark's database for that of each table, does not quote the names that it describes,
and reports most types as text. Spark's Thrift server gives a timestamp in its own time zone, without saying which.
"""

import re
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import pyarrow as pa
import sqlalchemy as sa

from tailrace.drivers import spelling
from tailrace.formats import typed
from tailrace.model.schema import TEXT, Column, Kind, TableName, Type

_TYPES = {
    "boolean": Type(Kind.BOOL),
    "tinyint": Type(Kind.INT, 16),
    "smallint": Type(Kind.INT, 16),
    "int": Type(Kind.INT, 32),
    "bigint": Type(Kind.INT, 64),
    "float": Type(Kind.FLOAT, 32),
    "double": Type(Kind.FLOAT, 64),
    "binary": Type(Kind.BINARY),
    "date": Type(Kind.DATE),
    "timestamp": Type(Kind.TIMESTAMPTZ, 6),
    "timestamp_ntz": Type(Kind.TIMESTAMP, 6),
    "array": Type(Kind.JSON),
    "map": Type(Kind.JSON),
    "struct": Type(Kind.JSON),
    "variant": Type(Kind.JSON),
}
_JSON_OPTIONS = """map(
    'ignoreNullFields', 'false',
    'timeZone', 'UTC',
    'timestampFormat', 'yyyy-MM-dd HH:mm:ss.SSSSSSx',
    'timestampNTZFormat', 'yyyy-MM-dd HH:mm:ss.SSSSSS')"""
_SELECTED = {
    # As numbers, these depend on no time zone, and go beyond the years that the driver can parse.
    Kind.DATE: "unix_date({})",
    # Spark's `timestampdiff` would go by the server's zone, and move a time that its clocks skip.
    Kind.TIMESTAMP: "bigint(CAST({} - TIMESTAMP_NTZ '1970-01-01' AS decimal(20, 6)) * 1000000)",
    Kind.TIMESTAMPTZ: "unix_micros({})",
    # The server's own text for a nested value does not escape the quotes in it.
    Kind.JSON: f"to_json({{}}, {_JSON_OPTIONS})",
    Kind.TEXT: "CAST({} AS string)",
}
_COUNTED = {
    Kind.DATE: pa.date32(),
    Kind.TIMESTAMP: pa.timestamp("us"),
    Kind.TIMESTAMPTZ: pa.timestamp("us", "UTC"),
}


def is_spark(connection: sa.Connection) -> bool:
    """Hive gives its list of tables other headings."""
    return connection.dialect.name == "hive" and "tableName" in _run(connection, "SHOW TABLES").keys()  # noqa: SIM118


def table_names(connection: sa.Connection, schema: str) -> list[str]:
    views = {row.viewName for row in _run(connection, f"SHOW VIEWS IN {_quoted(schema)}")}
    listed = _run(connection, f"SHOW TABLES IN {_quoted(schema)}")
    return [row.tableName for row in listed if not row.isTemporary and row.tableName not in views]


def columns(connection: sa.Connection, table: TableName) -> tuple[Column, ...]:
    described = _run(connection, f"DESCRIBE TABLE {_quoted(*table)}").all()
    # A heading, which has no type, begins the part about partitions.
    listed = takewhile(lambda row: row.data_type, described)
    return tuple(Column(row.col_name, _logical_type(row.data_type)) for row in listed)


def select(connection: sa.Connection, table: TableName, wanted: Sequence[Column]) -> sa.CursorResult[Any]:
    """Returns records for `spell`."""
    # Otherwise the server gathers the whole table in its own memory before it sends a row.
    _run(connection, "SET spark.sql.thriftServer.incrementalCollect=true").close()
    return _run(connection, _query(table, wanted))


def probe(connection: sa.Connection, table: TableName, wanted: Sequence[Column]) -> None:
    """Raises if this user may not read these columns."""
    _run(connection, f"{_query(table, wanted)} WHERE 1 = 0").close()


def spell(values: Sequence[Any], type_: Type) -> pa.Array:
    if type_.kind not in _COUNTED:
        return spelling.spell(values, type_)
    moments = pa.table({"value": pa.array(values, _COUNTED[type_.kind])})
    return typed.from_arrow(moments, [Column("value", type_)]).column("value")


def _query(table: TableName, wanted: Sequence[Column]) -> str:
    cells = [_SELECTED.get(column.type.kind, "{}").format(_quoted(column.name)) for column in wanted]
    return f"SELECT {', '.join(cells)} FROM {_quoted(*table)}"


def _logical_type(name: str) -> Type:
    if match := re.fullmatch(r"decimal\((\d+),(\d+)\)", name):
        return Type(Kind.DECIMAL, int(match[1]), int(match[2]))
    return _TYPES.get(name.partition("<")[0], TEXT)


def _quoted(*names: str) -> str:
    return ".".join("`" + name.replace("`", "``") + "`" for name in names)


def _run(connection: sa.Connection, statement: str) -> sa.CursorResult[Any]:
    """Without parameters, the driver gives a % in a name no meaning."""
    return connection.exec_driver_sql(statement, execution_options={"no_parameters": True})
