"""The task's tables, as information_schema shows them."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from tailrace.drivers.mysql.connection import Connection, quote
from tailrace.drivers.mysql.types import among, character_set, family, is_integer, read_columns
from tailrace.model.foreign_keys import ForeignKey
from tailrace.model.schema import Column, Kind, Table, TableName, Type
from tailrace.model.source import Choose
from tailrace.model.two_way import MESSAGES
from tailrace.sources.mysql.cascades import read_cascades
from tailrace.sources.mysql.databases import Databases
from tailrace.sources.mysql.ddl.partitions import read_partitioning
from tailrace.sources.mysql.grants import tables_granted_in_part
from tailrace.sources.mysql.layout import signature
from tailrace.sources.mysql.versioning import end_column

_TABLES = """SELECT table_name, table_type, engine, table_rows, create_options FROM information_schema.tables
             WHERE table_schema = %s AND {} AND table_type IN ('BASE TABLE', 'SYSTEM VERSIONED')"""
_UNIQUE = """SELECT table_name, index_name, column_name FROM information_schema.statistics
             WHERE table_schema = %s AND {} AND non_unique = 0 ORDER BY index_name, seq_in_index"""
_DEFAULTS = """SELECT table_name, column_name, column_default, extra, generation_expression, column_type
               FROM information_schema.columns WHERE table_schema = %s AND {}"""
_SETTINGS = """SELECT @@global.binlog_row_image, @@global.binlog_format, @@global.binlog_row_metadata,
                      @@global.lower_case_table_names"""
_PLAIN_DEFAULT = re.compile(r"[^'\\?\x00-\x1f]*")


@dataclass(frozen=True)
class Catalog:
    tables: dict[TableName, Table]
    cascades: list[ForeignKey]
    ignores_case: bool
    is_torn: bool
    """A table is left out because it was made, altered or dropped while the catalog was being read."""
    databases: tuple[str, ...]


def spelling(type_: Type) -> str:
    """What a table map can say as well. See `Field.spelling`."""
    name = family(type_)
    if is_integer(type_):
        return "unsigned" if "unsigned" in str(type_) else "signed"
    if type_.kind is Kind.BINARY:
        return "binary"
    return name if name in ("enum", "set") else character_set(type_) or name


def is_control(table: str) -> bool:
    """The messages of two-way replication are read like a user's rows."""
    return table.lower().startswith("tailrace_") and table != MESSAGES.name.name


def read_catalog(connection: Connection, databases: Databases, choose: Choose | None = None) -> Catalog:
    """Each statement holds a table's metadata lock only while it reads that table, and waits for no transaction."""
    (settings,) = connection.run(_SETTINGS)
    lower_case = settings[-1]
    schemas = databases.read(connection, lower_case)
    names: Collection[TableName] | None = None
    if choose or len(schemas) > 1 or not databases.home:
        listed = (name for schema in schemas for name in _names(connection, schema))
        names = [name for name in listed if databases.includes(name, bool(lower_case))]
        names = choose(names) if choose else names
    parts = []
    for schema in schemas:
        chosen = None if names is None else [name.name for name in names if name.schema == schema]
        parts.append(_read_database(connection, schema, chosen, settings, with_ancestors=choose is None))
    return Catalog(
        tables={name: table for part in parts for name, table in part.tables.items()},
        cascades=list(dict.fromkeys(key for part in parts for key in part.cascades)),
        ignores_case=bool(lower_case),
        is_torn=any(part.is_torn for part in parts),
        databases=tuple(schemas),
    )


def _read_database(
    connection: Connection, database: str, chosen: list[str] | None, settings: tuple[Any, ...], with_ancestors: bool
) -> Catalog:
    """`with_ancestors` asks for every cascade that can reach the database, and not only for those into these tables."""
    image, format_, metadata, lower_case = settings
    condition = among(chosen)
    columns = read_columns(connection, database, chosen)
    cascades = read_cascades(connection, database, None if with_ancestors else chosen)
    unique: defaultdict[str, defaultdict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for table, index, column in connection.run(_UNIQUE.format(condition), [database]):
        unique[table][index].append(column)
    details: defaultdict[str, dict[str, list[Any]]] = defaultdict(dict)
    for table, column, *found in connection.run(_DEFAULTS.format(condition), [database]):
        details[table][column] = [fact.decode(errors="replace") if isinstance(fact, bytes) else fact for fact in found]
    parents = defaultdict(list)
    for cascade in cascades:
        parents[cascade.child].append(str(cascade))
    partly_granted = tables_granted_in_part(connection, database, columns)
    listed = connection.run(_TABLES.format(condition), [database])
    partitioned = [table for table, *_, options in listed if "partitioned" in (options or "")]
    partitioning = read_partitioning(connection, database, partitioned)
    tables = {}
    torn = {table for table, own in columns.items() if {column.name for column in own} != details[table].keys()}
    for table, kind, engine, rows, _ in listed:
        if is_control(table) or table in torn:
            continue
        name = TableName(database, table)
        own = columns.get(table, [])
        facts = details[table]
        required = {column.name for column in own if not column.nullable}
        primary = tuple(unique[table].get("PRIMARY", ()))
        key = primary or next((tuple(names) for names in unique[table].values() if set(names) <= required), ())
        fingerprint = {
            "engine": engine,
            "cascades": sorted(parents[name]),
            "computed": {column: expression for column, (_, _, expression, _) in facts.items() if expression},
            "fills": {c.name: fill for c in own for fill in _fill(connection.engine, c, *facts[c.name][:2])},
            # So that a running task checks the server again when these change.
            "log": [format_, metadata],
        }
        if counters := [column for column, (_, extra, *_) in facts.items() if "auto_increment" in extra.lower()]:
            fingerprint["counters"] = counters
        if kind == "SYSTEM VERSIONED":
            fingerprint["period_end"] = end_column(fingerprint["computed"])
        if table in partitioning:
            fingerprint["partitioning"] = partitioning[table]
        # An ENUM whose labels the catalog cannot show has no native type.
        spellings = [(c.name, spelling(c.type) or facts[c.name][3].partition("(")[0]) for c in own]
        identified = [replace(c, id=_id(c.name), may_be_missing=image != "FULL" and c.name not in key) for c in own]
        if own:
            tables[name] = Table(
                id=str(name),
                name=name,
                columns=tuple(identified),
                key=key,
                primary_key=primary,
                whole_before=image == "FULL",
                inexact=engine != "InnoDB",
                signature=signature(spellings),
                fingerprint=fingerprint,
                estimated_rows=rows,
                has_unseen_columns=table in partly_granted,
            )
    return Catalog(tables, cascades, bool(lower_case), not all(map(is_control, torn)), (database,))


def _names(connection: Connection, database: str) -> list[TableName]:
    listed = connection.run(f"SHOW FULL TABLES FROM {quote(database)}")
    return [TableName(database, name) for name, kind in listed if kind not in ("VIEW", "SEQUENCE")]


def _id(name: str) -> int:
    """The server has no ids for columns, so a renamed one counts as another."""
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:6])


def _fill(engine: str, column: Column, default: str | None, extra: str) -> list[str | None]:
    """What existing rows were given when the column was added, if its default tells."""
    type_ = column.type
    quotes = engine == "mariadb"
    if extra.upper().replace("INVISIBLE", "").strip():
        return []
    if default is None or (quotes and default == "NULL"):
        return [None] if column.nullable else []
    if type_.kind in (Kind.INT, Kind.DECIMAL) and family(type_) != "year":
        return [default] if re.fullmatch(r"-?(0|[1-9]\d*)(\.\d+)?", default) else []
    if family(type_) in ("char", "varchar", "enum", "date") and (not quotes or re.fullmatch("'.*'", default)):
        text = default[1:-1] if quotes else default
        return [text] if _PLAIN_DEFAULT.fullmatch(text) and not text.startswith("0x") else []
    return []
