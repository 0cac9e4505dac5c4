"""Parquet and Avro, which carry their own types."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from itertools import islice
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tailrace.formats import typed
from tailrace.model.batch import Rows
from tailrace.model.errors import TableError, TailraceError, how_to_install
from tailrace.model.row_values import without_values
from tailrace.model.schema import Column, Kind, Type
from tailrace.sources.files.content import Content, Outline
from tailrace.sources.files.documents import as_json_text

_PIECE_ROWS = 10_000
_AVRO = {
    "boolean": pa.bool_(),
    "int": pa.int32(),
    "long": pa.int64(),
    "float": pa.float32(),
    "double": pa.float64(),
    "date": pa.date32(),
    **dict.fromkeys(("bytes", "fixed"), pa.binary()),
    **dict.fromkeys(("string", "enum", "uuid"), pa.string()),
    **dict.fromkeys(("time-millis", "time-micros"), pa.time64("us")),
    **dict.fromkeys(("timestamp-millis", "timestamp-micros"), pa.timestamp("us", "UTC")),
    **dict.fromkeys(("local-timestamp-millis", "local-timestamp-micros"), pa.timestamp("us")),
}
_JSON = {b"json": b""}


def _parquet(file: Any, unit: str) -> Any:
    return pq.ParquetFile(file, pre_buffer=False, page_checksum_verification=True, coerce_int96_timestamp_unit=unit)


def _int96_unit(file: Any) -> str:
    """Spark's and Hive's timestamps. Arrow wraps them past 2262 as nanoseconds, and cuts them as microseconds."""
    names = [column.path for column in _parquet(file, "ns").schema if column.physical_type == "INT96"]
    if not names:
        return "us"

    def pieces(unit: str) -> Any:
        return _parquet(file, unit).iter_batches(_PIECE_ROWS, columns=names, use_threads=False)

    finer = False
    wider = False
    for fine, coarse in zip(pieces("ns"), pieces("us"), strict=True):
        finer |= not coarse.cast(fine.schema, safe=False).equals(fine)
        try:
            coarse.cast(fine.schema)
        except pa.ArrowInvalid:
            wider = True
    if finer and wider:
        raise TableError(
            "Its INT96 timestamps have both nanoseconds and years outside 1678 to 2261.", "Write them as INT64."
        )
    return "ns" if finer else "us"


@contextmanager
def _opened(content: Content) -> Iterator[tuple[pa.Schema, Iterator[pa.RecordBatch]]]:
    name = str(content.reading.format).title()
    try:
        if name == "Parquet":
            with content.seekable() as file:
                parquet = _parquet(file, _int96_unit(file))
                yield parquet.schema_arrow, parquet.iter_batches(_PIECE_ROWS, use_threads=False)
        else:
            with content.stream() as stream:
                yield _avro(stream)
    except ModuleNotFoundError as error:
        fix = how_to_install("avro")
        raise TableError(f"Avro needs the module {error.name}, which is not installed.", fix) from None
    except (TailraceError, OSError):
        raise
    except Exception as error:  # Damaged bytes make these libraries raise nearly anything.
        raise TableError(f"It is cut short, or cannot be read as {name}: {without_values(str(error)):.300}") from None


def _avro_field(name: str, type_: Any) -> tuple[pa.Field, Callable[[Any], Any] | None]:
    options = [option for option in type_ if option != "null"] if isinstance(type_, list) else [type_]
    described: dict[str, Any] = {}
    if len(options) == 1:
        described = options[0] if isinstance(options[0], dict) else {"type": options[0]}
    if (logical := described.get("logicalType")) == "decimal":
        decimal = pa.decimal128 if described["precision"] <= 38 else pa.decimal256
        return pa.field(name, decimal(described["precision"], described.get("scale", 0))), None
    if known := _AVRO.get(logical or "") or _AVRO.get(str(described.get("type"))):
        return pa.field(name, known), str if logical == "uuid" else None
    return pa.field(name, pa.string(), metadata=_JSON), as_json_text


def _avro(stream: Any) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    import fastavro

    reader = fastavro.reader(stream)
    if not isinstance(written := reader.writer_schema, dict) or "fields" not in written:
        raise TableError("Its values are not records.")
    fields = [_avro_field(field["name"], field["type"]) for field in written["fields"]]
    schema = pa.schema(field for field, _ in fields)

    def pieces() -> Iterator[pa.RecordBatch]:
        while rows := list[Any](islice(reader, _PIECE_ROWS)):
            for name, convert in ((field.name, convert) for field, convert in fields if convert):
                for row in rows:
                    row[name] = None if row[name] is None else convert(row[name])
            yield pa.RecordBatch.from_pylist(rows, schema)

    return schema, pieces()


def _own_type(field: pa.Field) -> Type | None:
    """For the types that DuckDB lacks or would round."""
    if field.metadata == _JSON:
        return Type(Kind.JSON)
    if pa.types.is_decimal(field.type) and field.type.precision > 38:
        return Type(Kind.DECIMAL, field.type.precision, field.type.scale)
    if pa.types.is_timestamp(field.type) and field.type.unit == "ns" and field.type.tz:
        return Type(Kind.TIMESTAMPTZ, 9)
    return Type(Kind.TIME, 9) if field.type == pa.time64("ns") else None


def _own_text(values: pa.Array, type_: Type) -> pa.Array:
    if type_.kind is Kind.DECIMAL:
        return pa.array([None if value is None else format(value, "f") for value in values.to_pylist()], pa.string())
    if type_.kind is Kind.JSON:
        return values
    zoned = type_.kind is Kind.TIMESTAMPTZ
    texts = (values.cast(pa.timestamp("ns")) if zoned else values).cast(pa.string())
    texts = pc.ascii_rtrim(pc.ascii_rtrim(texts, "0"), ".")
    return pc.binary_join_element_wise(texts, "+00" if zoned else "", "")


def outlines(content: Content) -> dict[str, Outline]:
    with _opened(content) as (schema, _), closing(typed.sandbox()) as sandbox:
        if len(set(schema.names)) < len(schema.names):
            raise TableError("Two of its columns have the same name.")

        def type_of(field: pa.Field) -> Type:
            try:
                return _own_type(field) or typed.logical_type(
                    str(sandbox.from_arrow(pa.schema([field]).empty_table()).types[0])
                )
            except duckdb.Error:
                raise TableError(f"Column {field.name} has the type {field.type}, which cannot be read.") from None

        return {"": Outline(tuple(Column(field.name, type_of(field)) for field in schema))}


def read(content: Content, part: str, columns: tuple[Column, ...]) -> Iterator[Rows]:
    with _opened(content) as (schema, pieces):
        own = [column for column in columns if _own_type(schema.field(column.name))]
        usual = [column for column in columns if column not in own]
        for piece in pieces:
            for name in (column.name for column in usual if piece[column.name].type == pa.duration("ns")):
                if (piece[name].view(pa.int64()).fill_null(0).to_numpy() % 1000).any():
                    raise TableError(f"Column {name} has durations finer than a microsecond.", "`exclude` it.")
            rows = typed.from_arrow(pa.table(piece), usual) if usual else Rows(piece.num_rows)
            yield rows.with_cells({column.name: _own_text(piece[column.name], column.type) for column in own})
