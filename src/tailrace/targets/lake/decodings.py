"""Reads back a file that `encodings` wrote, as the rows and columns from which it would write the same again."""

import io
import json
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import csv

from tailrace.model.schema import BOOL, TEXT, Column, Kind, Type
from tailrace.targets.lake.values import ARROW_TYPES, arrow_type, as_numbers

Decoded = tuple[pa.Table, list[Column]]

_STORED_TYPES = {arrow: stored for stored, arrow in ARROW_TYPES.items()}
_AVRO_TYPES = {
    "string": TEXT,
    "boolean": BOOL,
    "int": Type(Kind.INT, 32),
    "long": Type(Kind.INT, 64),
    "float": Type(Kind.FLOAT, 32),
    "double": Type(Kind.FLOAT, 64),
    "bytes": Type(Kind.BINARY),
    "date": Type(Kind.DATE),
    "local-timestamp-micros": Type(Kind.TIMESTAMP, 6),
    "timestamp-micros": Type(Kind.TIMESTAMPTZ, 6),
}


def decode(suffix: str, content: bytes) -> Decoded:
    return {"jsonl": _read_json, "csv": _read_csv, "parquet": _read_parquet, "avro": _read_avro}[suffix](content)


class _Number(str):
    """A JSON number, with every digit."""

    __slots__ = ()


def _read_json(content: bytes) -> Decoded:
    objects = [json.loads(line, parse_int=_Number, parse_float=_Number) for line in content.splitlines()]
    cells = {}
    columns = []
    for name in objects[0] if objects else ():
        values = [each[name] for each in objects]
        kinds = set(map(type, values))
        type_ = TEXT
        if bool in kinds:
            type_ = BOOL
            values = [{True: "t", False: "f"}.get(value, value) for value in values]
        elif _Number in kinds:
            type_ = Type(Kind.DECIMAL)
        columns.append(Column(name, type_))
        cells[name] = pa.array(values, pa.string())
    return pa.table(cells), columns


def _read_csv(content: bytes) -> Decoded:
    """Cells that were escaped as formulas stay so."""
    reading = csv.ReadOptions(block_size=len(content) + 1)
    parsing = csv.ParseOptions(newlines_in_values=True)
    names = csv.open_csv(pa.BufferReader(content), reading, parsing).schema.names
    as_text = csv.ConvertOptions(
        column_types=dict.fromkeys(names, pa.string()),
        null_values=[""],
        strings_can_be_null=True,
        quoted_strings_can_be_null=False,
    )
    return csv.read_csv(pa.BufferReader(content), reading, parsing, as_text), [Column(name, TEXT) for name in names]


def _read_parquet(content: bytes) -> Decoded:
    rows = pq.ParquetFile(pa.BufferReader(content)).read()
    columns = [
        Column(field.name, _STORED_TYPES.get(field.type) or Type(Kind.DECIMAL, field.type.precision, field.type.scale))
        for field in rows.schema
    ]
    return rows, columns


def _avro_column(field: dict[str, Any]) -> Column:
    type_ = field["type"][1]
    if isinstance(type_, str):
        return Column(field["doc"], _AVRO_TYPES[type_])
    if type_["logicalType"] == "decimal":
        return Column(field["doc"], Type(Kind.DECIMAL, type_["precision"], type_["scale"]))
    return Column(field["doc"], _AVRO_TYPES[type_["logicalType"]])


def _read_avro(content: bytes) -> Decoded:
    import fastavro

    blocks = fastavro.block_reader(io.BytesIO(content))
    schema = json.loads(blocks.metadata["avro.schema"])
    columns = [_avro_column(field) for field in schema["fields"]]
    for field, column in zip(schema["fields"], columns, strict=True):
        # They are read as numbers, since Python's own types end at the years 1 and 9999.
        if pa.types.is_temporal(arrow_type(column.type)):
            field["type"][1] = field["type"][1]["type"]
    parsed = fastavro.parse_schema(schema)
    records: list[Any] = []
    block: Any
    for block in blocks:
        records += [fastavro.schemaless_reader(block.bytes_, parsed, None) for _ in range(block.num_records)]
    cells = {}
    for field, column in zip(schema["fields"], columns, strict=True):
        type_ = arrow_type(column.type)
        as_read = as_numbers(pa.nulls(0, type_)).type
        cells[column.name] = pa.array([record[field["name"]] for record in records], as_read).cast(type_)
    return pa.table(cells), columns
