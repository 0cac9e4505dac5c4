"""Canonical text to DuckDB's types and back, as SQL. Through DuckDB, also to and from typed Arrow.

Most tasks never need DuckDB, so the modules that every task loads import it only where they call it.
"""

import re
import threading
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tailrace.formats.lossy import lossy_pattern
from tailrace.model.batch import Mask, Rows, as_mask
from tailrace.model.schema import TEXT, Column, Kind, Type

if TYPE_CHECKING:
    import duckdb

OFFLINE: dict[str, str | bool | int | float | list[str]] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
}

_TYPES = {
    "BOOLEAN": Type(Kind.BOOL),
    "TINYINT": Type(Kind.INT, 8),
    "SMALLINT": Type(Kind.INT, 16),
    "INTEGER": Type(Kind.INT, 32),
    "BIGINT": Type(Kind.INT, 64),
    "FLOAT": Type(Kind.FLOAT, 32),
    "DOUBLE": Type(Kind.FLOAT, 64),
    "VARCHAR": TEXT,
    "BLOB": Type(Kind.BINARY),
    "DATE": Type(Kind.DATE),
    "TIME": Type(Kind.TIME, 6),
    "TIME WITH TIME ZONE": Type(Kind.TIMETZ, 6),
    "TIMESTAMP": Type(Kind.TIMESTAMP, 6),
    "TIMESTAMP_NS": Type(Kind.TIMESTAMP, 9),
    "TIMESTAMP WITH TIME ZONE": Type(Kind.TIMESTAMPTZ, 6),
    "INTERVAL": Type(Kind.INTERVAL),
    "UUID": Type(Kind.UUID),
    "JSON": Type(Kind.JSON),
}
_OTHER_TYPES = {
    "UTINYINT": Type(Kind.INT, 16),
    "USMALLINT": Type(Kind.INT, 32),
    "UINTEGER": Type(Kind.INT, 64),
    "UBIGINT": Type(Kind.DECIMAL, 20, 0),
    "HUGEINT": Type(Kind.DECIMAL, 38, 0),
    "UHUGEINT": Type(Kind.DECIMAL, 39, 0),
    "TIMESTAMP_S": Type(Kind.TIMESTAMP, 0),
    "TIMESTAMP_MS": Type(Kind.TIMESTAMP, 3),
}
_DATED = (Kind.DATE, Kind.TIMESTAMP, Kind.TIMESTAMPTZ)
_ELEMENT = r'"(?:[^"\\]|\\.)*"|[^,{}"]+'
_threads = threading.local()


def quote(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def input_type(type_: Type) -> str:
    """The type in which to compute with these values, even with decimals that no type of DuckDB's holds them all."""
    if type_.kind is Kind.DECIMAL and type_name(type_) == "VARCHAR":
        type_ = Type(Kind.DECIMAL, 38, 12) if type_.scale is None else replace(type_, precision=38)
    return type_name(type_)


def type_name(type_: Type) -> str:
    """A type that DuckDB lacks, such as a decimal of any size, stays text."""
    if type_.element:
        return f"{type_name(type_.element)}[]"
    if type_.kind is Kind.DECIMAL:
        scale = max(type_.scale or 0, 0)
        digits = max((type_.precision or 99) - min(type_.scale or 0, 0), scale)
        return f"DECIMAL({digits},{scale})" if digits <= 38 else "VARCHAR"
    names = [name for name, known in _TYPES.items() if known.kind is type_.kind]
    wanted = type_.precision or (64 if type_.kind in (Kind.INT, Kind.FLOAT) else 0)
    return next((name for name in names if (_TYPES[name].precision or wanted) >= wanted), names[-1])


def logical_type(name: str) -> Type:
    """Structs and maps count as JSON, and whatever else has no kind as text."""
    if name.startswith(("STRUCT", "MAP")) or name.endswith("][]"):
        return Type(Kind.JSON)
    if name.endswith("]"):
        return Type(Kind.ARRAY, element=logical_type(name[: name.rindex("[")]))
    if match := re.fullmatch(r"DECIMAL\((\d+), ?(\d+)\)", name):
        return Type(Kind.DECIMAL, int(match[1]), int(match[2]))
    return _TYPES.get(name) or _OTHER_TYPES.get(name, TEXT)


def parse(text: str, name: str, depth: int = 0) -> str:
    """SQL for the value of canonical `text` in the type `name`; NULL wherever that would be a different value."""
    type_ = logical_type(name)
    if name == "VARCHAR":
        return text
    if type_.element:
        item = f"item{depth}"
        unquoted = rf"regexp_replace(item{depth}[2:-2], '(?s)\\(.)', '\1', 'g')"
        items = f"regexp_extract_all({text}, '(?s){_ELEMENT}')"
        items = f"""list_transform({items}, lambda {item}: CASE WHEN {item}[1] = '"' THEN {unquoted}
                    WHEN {item} <> 'NULL' THEN {item} END)"""
        values = f"list_transform({items}, lambda {item}: {parse(item, name[: name.rindex('[')], depth + 1)})"
        flat = rf"regexp_full_match({text}, '(?s)\{{(?:(?:{_ELEMENT}),?)*\}}')"
        return f"CASE WHEN {flat} AND list_count({values}) = list_count({items}) THEN TRY_CAST({values} AS {name}) END"
    if type_.kind is Kind.BINARY:
        return rf"CASE WHEN starts_with({text}, '\x') THEN TRY(unhex({text}[3:])) END"
    source = text
    if type_.kind in _DATED:
        # DuckDB ignores a trailing BC, and wants it after the date.
        before_christ = rf"regexp_replace({text}, '^([\d-]+)(.*) BC$', '\1 (BC)\2')"
        source = f"CASE WHEN ends_with({text}, 'BC') THEN {before_christ} ELSE {text} END"
    elif type_.kind is Kind.INTERVAL:
        source = f"replace({text}, '+', '')"
    value = f"TRY_CAST({source} AS {name})"
    if type_.kind is Kind.FLOAT:
        # Out of range, a number becomes infinity or zero.
        kept = f"isfinite({value}) AND ({value} <> 0 OR NOT regexp_matches({text}, '^[^eE]*[1-9]'))"
        return rf"CASE WHEN NOT regexp_matches({text}, '[eE]|\d{{38}}') THEN {value} WHEN {kept} THEN {value} END"
    if type_.kind is Kind.TEXT:
        # A type that has no kind, such as BIT, takes a text only if it gives it back.
        return f"CASE WHEN CAST({value} AS VARCHAR) = {text} THEN {value} END"
    if lost := lossy_pattern(type_):
        return f"CASE WHEN NOT regexp_matches({text}, '{lost}') THEN {value} END"
    return value


def spell(value: str, name: str, depth: int = 0) -> str:
    """SQL for the canonical text of `value`, which has the type `name`."""
    type_ = logical_type(name)
    text = f"CAST({value} AS VARCHAR)"
    if type_.element:
        item = f"item{depth}"
        special = rf"""{item} = '' OR upper({item}) = 'NULL' OR regexp_matches({item}, '[{{}},"\\\s\v]')"""
        quoted = rf"""'"' || regexp_replace({item}, '["\\]', '\\\0', 'g') || '"'"""
        items = f"list_transform({value}, lambda {item}: {spell(item, name[: name.rindex('[')], depth + 1)})"
        items = f"""list_transform({items}, lambda {item}: CASE WHEN {item} IS NULL THEN 'NULL'
                    WHEN {special} THEN {quoted} ELSE {item} END)"""
        return f"CASE WHEN len({value}) = 0 THEN '{{}}' ELSE '{{' || array_to_string({items}, ',') || '}}' END"
    match type_.kind:
        case Kind.BOOL:
            return f"CASE WHEN {value} THEN 't' WHEN NOT {value} THEN 'f' END"
        case Kind.BINARY:
            return rf"'\x' || lower(hex({value}))"
        case Kind.FLOAT:
            finite = f"CASE WHEN ends_with({text}, '.0') THEN {text}[:-3] ELSE {text} END"
            return f"CASE WHEN isnan({value}) THEN 'NaN' ELSE replace({finite}, 'inf', 'Infinity') END"
        case Kind.DECIMAL if type_.precision == type_.scale:
            return f"replace({text}, '.', '0.')"
        case Kind.JSON if name != "JSON":
            return f"CAST(to_json({value}) AS VARCHAR)"
        case Kind.INTERVAL:
            # PostgreSQL's spelling, in which -1 is plural and a sign is explicit after a negative part.
            units = rf"regexp_replace(replace({text}, 'month', 'mon'), '(-1 (?:year|mon|day))\b', '\1s', 'g')"
            return rf"regexp_replace({units}, '(-\d+ [a-z]+ )(\d)', '\1+\2', 'g')"
        case kind if kind in _DATED:
            return rf"regexp_replace({text}, ' \(BC\)(.*)', '\1 BC')"
    return text


def sandbox() -> "duckdb.DuckDBPyConnection":
    """A private database in memory that cannot read files, reach the network or load extensions."""
    import duckdb

    connection = duckdb.connect(config={**OFFLINE, "enable_external_access": False, "threads": 1})
    connection.execute("SET GLOBAL TimeZone = 'UTC'; SET lock_configuration = true")
    return connection


def evaluate(query: str, **tables: pa.Table) -> pa.Table:
    """Runs a query over Arrow tables, in this thread's sandbox. Rows keep their order."""
    if not hasattr(_threads, "connection"):
        _threads.connection = sandbox()
    connection: duckdb.DuckDBPyConnection = _threads.connection
    try:
        for name, table in tables.items():
            connection.register(name, table)
        return connection.sql(query).to_arrow_table()
    finally:
        for name in tables:
            connection.unregister(name)


def numbered(columns: Iterable[pa.Array]) -> pa.Table:
    """Columns named c0, c1 and so on, since DuckDB ignores the case of names."""
    return pa.table({f"c{index}": column for index, column in enumerate(columns)})


@dataclass(frozen=True)
class Typed:
    table: pa.Table
    unfit: dict[str, Mask]
    """Per column, the values that its type cannot hold exactly. They are NULL in `table`."""


def to_arrow(rows: Rows, columns: Sequence[Column], finite: bool = True) -> Typed:
    """Typed Arrow columns. With `finite`, an infinite date or time is unfit, as Arrow has no such value."""
    values = []
    for index, column in enumerate(columns):
        value = parse(f"c{index}", type_name(column.type))
        if finite and (column.type.element or column.type).kind in _DATED:
            value = f"CASE WHEN NOT contains(c{index}, 'infinity') THEN {value} END"
        values.append(value)
    texts = [rows.column(column.name) for column in columns]
    table = evaluate(f"SELECT {', '.join(values)} FROM rows", rows=numbered(texts)).combine_chunks()
    table = table.rename_columns([column.name for column in columns])
    unfit = {
        column.name: as_mask(pc.and_(text.is_valid(), typed.combine_chunks().is_null()))
        for column, text, typed in zip(columns, texts, table.columns, strict=True)
        if typed.null_count != text.null_count
    }
    return Typed(table, unfit)


def from_arrow(table: pa.Table, columns: Sequence[Column]) -> Rows:
    """Canonical text of typed Arrow columns, which are matched to `columns` by name."""
    names = [type_name(column.type) for column in columns]
    values = ", ".join(spell(f"CAST(c{index} AS {name})", name) for index, name in enumerate(names))
    text = evaluate(f"SELECT {values} FROM rows", rows=numbered(table[column.name] for column in columns))
    return Rows.from_arrow(text.rename_columns([column.name for column in columns]))


def respell(rows: Rows, types: dict[str, str], null_if_unfit: Collection[str] = ()) -> Rows:
    """These columns as they read after being stored in these DuckDB types. An unfit value stays as it is."""
    if not types:
        return rows
    parsed = ", ".join(f"c{i}, {parse(f'c{i}', name)} AS v{i}" for i, name in enumerate(types.values()))
    spelled = ", ".join(
        spell(f"v{i}", name) if column in null_if_unfit else f"coalesce({spell(f'v{i}', name)}, c{i})"
        for i, (column, name) in enumerate(types.items())
    )
    result = evaluate(f"SELECT {spelled} FROM (SELECT {parsed} FROM rows)", rows=numbered(map(rows.column, types)))
    return rows.with_cells(Rows.from_arrow(result.rename_columns(list(types))).cells)


def unfit_cells(rows: Rows, types: dict[str, str]) -> dict[str, Mask]:
    """Per column, the values that these DuckDB types cannot hold exactly."""
    if not types:
        return {}
    tests = ", ".join(f"c{i} IS NOT NULL AND ({parse(f'c{i}', name)}) IS NULL" for i, name in enumerate(types.values()))
    result = evaluate(f"SELECT {tests} FROM rows", rows=numbered(map(rows.column, types)))
    masks = zip(types, (np.asarray(column) for column in result.columns), strict=True)
    return {name: mask for name, mask in masks if mask.any()}
