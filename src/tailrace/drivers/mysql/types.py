"""MySQL's and MariaDB's column types as logical types."""

import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

from tailrace.drivers.mysql.connection import Connection, literal
from tailrace.model.schema import TEXT, Column, Kind, Native, Type

ENGINES = ("mysql", "mariadb")
"""What `Native.engine` may be. Most names are valid on both, but not every collation."""

SPATIAL = (
    *("geometry", "point", "linestring", "polygon", "multipoint", "multilinestring", "multipolygon"),
    *("geometrycollection", "geomcollection"),
)
_BINARY = ("binary", "varbinary", "tinyblob", "blob", "mediumblob", "longblob", "vector", *SPATIAL)
_INTEGER_BITS = {"tinyint": 8, "smallint": 16, "mediumint": 24, "int": 32, "bigint": 64}
_PLAIN = {
    "float": Type(Kind.FLOAT, 32),
    "double": Type(Kind.FLOAT, 64),
    "year": Type(Kind.INT, 16),
    "date": Type(Kind.DATE),
    "time": Type(Kind.INTERVAL),  # It runs from -838 to 838 hours.
    "json": Type(Kind.JSON),
    "uuid": Type(Kind.UUID),
    **dict.fromkeys(_BINARY, Type(Kind.BINARY)),
}
_COLUMNS = """
SELECT table_name, column_name, column_type, character_set_name, collation_name, is_nullable
FROM information_schema.columns WHERE table_schema = %s AND {} ORDER BY ordinal_position
"""


def family(type_: Type) -> str:
    """The first word of a type that `describe` gave, such as varchar."""
    return re.split(r"\W", type_.native.name, maxsplit=1)[0] if type_.native else ""


def is_integer(type_: Type) -> bool:
    """Unlike the logical kind, this counts BIGINT UNSIGNED, and neither YEAR nor BIT."""
    return family(type_) in _INTEGER_BITS


def character_set(type_: Type) -> str | None:
    found = re.search(r" CHARACTER SET (\w+) COLLATE \w+$", type_.native.name) if type_.native else None
    return found[1] if found else None


def describe(engine: str, column_type: str, charset: str | None = None, collation: str | None = None) -> Type:
    """From information_schema's words. `Native.name` is the column type, then any character set and collation."""
    name = re.split(r"\W", column_type, maxsplit=1)[0]
    if name in ("enum", "set") and "?" in column_type:
        return TEXT  # The catalog shows ? for a character of four bytes, so it may not have the true labels.
    found = re.match(r"\w+\((\d+)(?:,(\d+))?\)", column_type)
    size, scale = (int(found[1]), int(found[2] or 0)) if found else (None, 0)
    if name in _INTEGER_BITS or name == "bit":
        bits = (size or 1) if name == "bit" else _INTEGER_BITS[name]
        if name == "bit" or "unsigned" in column_type:
            bits += 1  # Logical integers have a sign.
        logical = next((Type(Kind.INT, n) for n in (8, 16, 32, 64) if n >= bits), Type(Kind.DECIMAL, 20, 0))
    elif name == "decimal":
        logical = Type(Kind.DECIMAL, size, scale)
    elif name in ("datetime", "timestamp"):
        logical = Type(Kind.TIMESTAMP if name == "datetime" else Kind.TIMESTAMPTZ, size or 0)
    elif name in ("char", "varchar"):
        logical = Type(Kind.TEXT, size or None)
    else:
        logical = _PLAIN.get(name, TEXT)
    suffix = f" CHARACTER SET {charset} COLLATE {collation}" if charset and collation else ""
    return replace(logical, native=Native(engine, column_type + suffix))


def among(tables: Collection[str] | None) -> str:
    """A condition for information_schema, which spares the server opening other tables. None means all.

    The server may match the names ignoring case. Pass the result to a query that has parameters.
    """
    if tables is None:
        return "TRUE"
    names = ", ".join(literal(table).replace("%", "%%") for table in tables)
    return f"table_name IN ({names})" if names else "FALSE"


def read_columns(connection: Connection, database: str, tables: Collection[str] | None) -> dict[str, list[Column]]:
    """By table, views included."""
    columns = defaultdict(list)
    for owner, name, type_, charset, collation, nullable in connection.run(_COLUMNS.format(among(tables)), [database]):
        type_ = type_.decode(errors="replace") if isinstance(type_, bytes) else type_
        columns[owner].append(Column(name, describe(connection.engine, type_, charset, collation), nullable == "YES"))
    return dict(columns)
