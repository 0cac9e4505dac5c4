"""Writes rows as one file of JSON Lines, CSV, Parquet or Avro."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from tailrace.formats.json_lines import json_lines
from tailrace.model.batch import Rows
from tailrace.model.errors import UsageError, how_to_install
from tailrace.model.schema import Column, Kind, Type
from tailrace.targets.lake.values import as_numbers, stored_type

_NUMBERS = (Kind.INT, Kind.DECIMAL, Kind.FLOAT)
_FORMULA = r"^([=+\-@\t\r\n'＝＋－＠]|\s+[=+\-@])"


@dataclass(frozen=True)
class Encoding:
    suffix: str
    typed: bool
    """Takes stored types. Otherwise it takes canonical text, and can hold every value."""
    write: Callable[[Any, pa.Table, Sequence[Column]], object]


def encoding(format_: str, escape_formulas: bool) -> Encoding:
    if format_ == "avro":
        try:
            import fastavro  # noqa: F401
        except ModuleNotFoundError as error:
            raise UsageError("Avro files need fastavro.", how_to_install("avro")) from error
    return {
        "json": Encoding("jsonl", False, _write_json),
        "csv": Encoding("csv", False, partial(_write_csv, escape_formulas=escape_formulas)),
        "parquet": Encoding("parquet", True, lambda stream, rows, _: write_parquet(stream, rows)),
        "avro": Encoding("avro", True, _write_avro),
    }[format_]


def write_parquet(stream: Any, rows: pa.Table) -> None:
    import pyarrow.parquet as pq

    # A dictionary of values that hardly repeat costs time, and saves nothing.
    sample = rows.slice(0, 1000)
    repeating = [name for name in rows.column_names if len(sample[name].unique()) <= 0.7 * len(sample)]
    pq.write_table(
        rows,
        stream,
        compression="snappy",
        use_dictionary=repeating,
        store_decimal_as_integer=True,
        # In pages of the second version, booleans have an encoding that Spark cannot read from an Iceberg table.
        data_page_version="1.0",
        # Statistics leave NaN out, so by them Spark would skip a file that has one, even in a search for it.
        write_statistics=[name for name in rows.column_names if not _has_nan(rows[name])],
    )


def _has_nan(values: pa.ChunkedArray) -> bool:
    return pa.types.is_floating(values.type) and bool(pc.any(pc.is_nan(values)).as_py())


def _write_json(stream: Any, rows: pa.Table, columns: Sequence[Column]) -> None:
    for batch in rows.to_batches(20_000):
        stream.write(json_lines(Rows.from_arrow(batch), columns))


def _write_csv(stream: Any, rows: pa.Table, columns: Sequence[Column], escape_formulas: bool) -> None:
    from pyarrow import csv

    if escape_formulas:
        guard = partial(pc.replace_substring_regex, pattern=_FORMULA, replacement=r"'\1")
        values = []
        for column, texts in zip(columns, rows.columns, strict=True):
            number = column.type.kind in _NUMBERS and pc.match_substring_regex(texts, r"^-[\d.]+([eE][-+]?\d+)?$")
            values.append(pc.if_else(number, texts, guard(texts)))
        rows = pa.table(values, names=guard(pa.array(rows.column_names)).to_pylist())
    csv.write_csv(rows, stream, csv.WriteOptions(quoting_style="all_valid"))


def avro_name(name: str) -> str:
    return re.sub(r"^[0-9]|[^A-Za-z0-9_]", lambda match: f"_x{ord(match[0]):X}", name) or "_"


def _avro_type(stored: Type) -> object:
    narrow = stored.precision == 32
    return {
        Kind.BOOL: "boolean",
        Kind.INT: "int" if narrow else "long",
        Kind.FLOAT: "float" if narrow else "double",
        Kind.BINARY: "bytes",
        Kind.DECIMAL: {"type": "bytes", "logicalType": "decimal", "precision": stored.precision, "scale": stored.scale},
        Kind.DATE: {"type": "int", "logicalType": "date"},
        Kind.TIMESTAMP: {"type": "long", "logicalType": "local-timestamp-micros"},
        Kind.TIMESTAMPTZ: {"type": "long", "logicalType": "timestamp-micros"},
    }.get(stored.kind, "string")


def _write_avro(stream: Any, rows: pa.Table, columns: Sequence[Column]) -> None:
    import fastavro

    names = [avro_name(column.name) for column in columns]
    fields = [
        {"name": name, "doc": column.name, "type": ["null", _avro_type(stored_type(column.type))], "default": None}
        for name, column in zip(names, columns, strict=True)
    ]

    def records() -> Iterator[dict[str, object]]:
        for batch in pa.table([as_numbers(values) for values in rows.columns], names=names).to_batches(10_000):
            yield from batch.to_pylist()

    fastavro.writer(stream, {"type": "record", "name": "Change", "fields": fields}, records(), codec="deflate")
