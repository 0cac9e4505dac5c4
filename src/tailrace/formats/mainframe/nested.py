"""Decoded records, with their groups and tables, as JSON text or as typed Arrow."""

import pyarrow as pa
import pyarrow.compute as pc

from tailrace.formats.json_lines import json_objects, json_values
from tailrace.formats.mainframe.layout import Member
from tailrace.model.schema import Kind, Type


def as_json(member: Member, values: pa.Array, end: str = "") -> pa.Array:
    """JSON text for each of a member's values. NULL stays NULL."""
    if pa.types.is_list(values.type):
        items = as_json(member, values.values).fill_null("null")
        lists = pa.ListArray.from_arrays(values.offsets, items)
        text = pc.binary_join_element_wise("[", pc.binary_join(lists, ","), "]", "")
    elif member.type:
        return json_values(values, member.type)
    else:
        inner = {m.name: as_json(m, field) for m, field in zip(member.named, values.flatten(), strict=True)}
        text = json_objects(inner, len(values), end)
    return pc.if_else(values.is_valid(), text, None) if values.null_count else text


def as_typed(member: Member, values: pa.Array) -> pa.Array:
    """With Arrow's own types in place of canonical text."""
    mask = values.is_null() if values.null_count else None
    if pa.types.is_list(values.type):
        return pa.ListArray.from_arrays(values.offsets, as_typed(member, values.values), mask=mask)
    match member.type:
        case None:
            fields = [as_typed(inner, field) for inner, field in zip(member.named, values.flatten(), strict=True)]
            return pa.StructArray.from_arrays(fields, [inner.name for inner in member.named], mask=mask)
        case Type(Kind.INT, bits):
            return values.cast(f"int{bits}")
        case Type(Kind.FLOAT, bits):
            return values.cast(f"float{bits}")
        case Type(Kind.DECIMAL, int(digits), scale):
            return values.cast((pa.decimal128 if digits <= 38 else pa.decimal256)(digits, scale))
        case Type(Kind.BINARY):
            return pa.array([text and bytes.fromhex(text[2:]) for text in values.to_pylist()], pa.binary())
    return values
