"""Debezium's schema and value for each logical type, under its default settings."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from tailrace.model.destination import Destination
from tailrace.model.schema import BIGINT, TEXT, Kind, Type
from tailrace.targets.kafka import values
from tailrace.targets.kafka.connect import DECIMAL, Schema

UNAVAILABLE = "__debezium_unavailable_value"

_MYSQL_ENGINES = ("mysql", "mariadb")
_UNITS = {3: "", 6: "Micro", 9: "Nano"}
_SRID = ("srid", Schema("int32", optional=True))


@dataclass(frozen=True)
class Representation:
    schema: Schema
    blank: str
    """What Debezium puts in a NOT NULL column of an old row that the log gave only the key of."""
    convert: Callable[[pa.Array], pa.Array] = lambda column: column
    parsed_as: Type = TEXT
    """The type that `convert` is given."""
    unavailable: str | None = None
    """Stands for an unchanged large value that the log left out."""
    remedy: str = ""
    """What the user can do about a value that does not fit."""


def is_from_mysql(table: Destination) -> bool:
    return any(column.type.native and column.type.native.engine in _MYSQL_ENGINES for column in table.columns)


def represent(type_: Type, decimals_as_text: bool, first_forms: bool) -> Representation:
    """With `first_forms`, MySQL's types are sent as their logical types are. See `Status.first_form_topics`."""
    if type_.element:
        return _array(represent(type_.element, decimals_as_text, first_forms))
    native = type_.native
    if native and native.engine in _MYSQL_ENGINES and not first_forms and (own := _of_mysql(native.name)):
        return own
    digits = 6 if type_.precision is None else type_.precision
    unit = next((unit for unit in _UNITS if unit >= digits), 9)
    match type_.kind:
        case Kind.BOOL:
            return Representation(Schema("boolean"), "f", parsed_as=type_)
        case Kind.INT:
            size = next((size for size in (16, 32) if size >= (type_.precision or 64)), 64)
            return Representation(Schema(f"int{size}"), "0", parsed_as=Type(Kind.INT, size))
        case Kind.FLOAT:
            return Representation(Schema("float" if (type_.precision or 64) <= 32 else "double"), "0", parsed_as=type_)
        case Kind.DECIMAL:
            return Representation(Schema("string"), "0") if decimals_as_text else _decimal(type_)
        case Kind.BINARY:
            return Representation(
                Schema("bytes"), r"\x", parsed_as=type_, unavailable=rf"\x{UNAVAILABLE.encode().hex()}"
            )
        case Kind.DATE:
            return Representation(_named("int32", "time.Date"), "1970-01-01", values.days, type_)
        case Kind.TIME:
            schema = _named("int32" if unit == 3 else "int64", f"time.{_UNITS[unit]}Time")
            return Representation(schema, "00:00:00", partial(values.times, unit))
        case Kind.TIMESTAMP:
            schema = _named("int64", f"time.{_UNITS[unit]}Timestamp")
            parsed_as = Type(Kind.TIMESTAMP, max(unit, 6))
            return Representation(schema, "1970-01-01 00:00:00", partial(values.timestamps, unit), parsed_as)
        case Kind.TIMETZ:
            return Representation(_named("string", "time.ZonedTime"), "00:00:00+00", values.zoned_times)
        case Kind.TIMESTAMPTZ:
            schema = _named("string", "time.ZonedTimestamp")
            return Representation(schema, "epoch", partial(values.zoned_timestamps, digits))
        case Kind.INTERVAL:
            return Representation(_named("int64", "time.MicroDuration"), "00:00:00", values.durations)
        case Kind.UUID:
            return _text(_named("string", "data.Uuid"))
        case Kind.JSON:
            return _text(_named("string", "data.Json"))
    return _of_postgres(type_, decimals_as_text) or _text(Schema("string"))


def _named(type_: str, name: str, *parameters: tuple[str, str]) -> Schema:
    return Schema(type_, f"io.debezium.{name}", 1, parameters=parameters)


def _text(schema: Schema) -> Representation:
    return Representation(schema, "", unavailable=UNAVAILABLE)


def _decimal(type_: Type) -> Representation:
    if type_.precision is None:
        fields = (("scale", Schema("int32")), ("value", Schema("bytes")))
        schema = replace(_named("struct", "data.VariableScaleDecimal"), fields=fields, doc="Variable scaled decimal")
        return Representation(schema, "0", values.variable_decimals)
    scale = max(type_.scale or 0, 0)
    digits = type_.precision - min(type_.scale or 0, 0)
    schema = Schema("bytes", DECIMAL, 1, parameters=(("scale", str(scale)), ("connect.decimal.precision", str(digits))))
    return Representation(schema, "0", partial(values.decimals, scale))


def _array(item: Representation) -> Representation:
    unavailable = item.unavailable and '{"' + item.unavailable.replace("\\", "\\\\") + '"}'
    if item.parsed_as in (Type(Kind.INT, 32), Type(Kind.INT, 64)):
        unavailable = "{" + ",".join(map(str, UNAVAILABLE.encode())) + "}"
    schema = Schema("array", items=replace(item.schema, optional=True))
    parsed_as = Type(Kind.ARRAY, element=item.parsed_as)
    return Representation(schema, "{}", partial(values.each_item, item.convert), parsed_as, unavailable)


def _of_postgres(type_: Type, decimals_as_text: bool) -> Representation | None:
    """PostgreSQL's types that travel as text, and that Debezium knows more about."""
    native = type_.native
    if not native or native.engine != "postgresql":
        return None
    if native.name == "money":
        if decimals_as_text:
            return Representation(Schema("string"), "0.00", values.amounts)
        schema = Schema("bytes", DECIMAL, 1, parameters=(("scale", "2"),))
        return Representation(schema, "0", lambda texts: values.decimals(2, values.amounts(texts)))
    if native.name == "bit(1)":
        return Representation(Schema("boolean"), "0", lambda texts: pc.equal(texts, "1"))
    if match := re.fullmatch(r"bit(?: varying)?(?:\((\d+)\))?", native.name):
        return Representation(_named("bytes", "data.Bits", ("length", match[1] or str(2**31 - 1))), "", values.bits)
    if native.name == "xml":
        return _text(_named("string", "data.Xml"))
    if native.definitions and native.definitions[-1].form == "enum":
        return _text(_named("string", "data.Enum", ("allowed", ",".join(native.definitions[-1].members))))
    return None


def _of_mysql(declared: str) -> Representation | None:
    """MySQL's types that Debezium does not send as their logical type would be."""
    family = re.split(r"\W", declared, maxsplit=1)[0]
    match family:
        case "bigint" if "unsigned" in declared:
            # Debezium's consumers expect a signed integer, so a value of 2**63 or more is a bad row.
            return Representation(Schema("int64"), "0", parsed_as=BIGINT, remedy="`cast` the column to decimal(20,0)")
        case "float" if "," in declared:
            return Representation(Schema("double"), "0", parsed_as=Type(Kind.FLOAT, 64))
        case "bit":
            length = int(re.sub(r"\D", "", declared) or 1)
            if length == 1:
                return Representation(Schema("boolean"), "0", lambda texts: pc.equal(texts, "1"))
            schema = _named("bytes", "data.Bits", ("length", str(length)))
            return Representation(schema, "0", partial(values.bits_of_numbers, length))
        case "year":
            return Representation(_named("int32", "time.Year"), "0", parsed_as=Type(Kind.INT, 32))
        case "time":
            return Representation(_named("int64", "time.MicroTime"), "00:00:00", values.durations)
        case "enum" | "set":
            labels = re.findall(r"'((?:[^']|'')*)'", declared)
            allowed = ",".join(label.replace("''", "'").replace(",", r"\,") for label in labels)
            return _text(_named("string", "data.Enum" if family == "enum" else "data.EnumSet", ("allowed", allowed)))
        case "point":
            fields = (("x", Schema("double")), ("y", Schema("double")), ("wkb", Schema("bytes", optional=True)), _SRID)
            schema = replace(_named("struct", "data.geometry.Point"), fields=fields, doc="Geometry (POINT)")
            return Representation(schema, r"\x", values.points, Type(Kind.BINARY))
    if re.fullmatch("geom.*|multipoint|(multi)?(linestring|polygon)", family):
        schema = _named("struct", "data.geometry.Geometry")
        schema = replace(schema, fields=(("wkb", Schema("bytes")), _SRID), doc="Geometry")
        unavailable = rf"\x00000000{UNAVAILABLE.encode().hex()}"
        return Representation(schema, r"\x", values.geometries, Type(Kind.BINARY), unavailable)
    return None
