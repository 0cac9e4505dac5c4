"""Canonical text as PostgreSQL's binary values, a column at a time. The server reads these in half the time.

An encoder takes only what the server would parse to the same value, and raises `ValueError` for anything else. The
rows then go as text, so that the server alone decides what is a bad row.
"""

import binascii
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import groupby
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

BINARY_ROWS = 500
"""Fewer rows than this are quicker sent as text."""

_DAYS_TO_2000 = 10_957
_DAYS_TO_YEAR_1 = -719_162
_MICROSECONDS_A_DAY = 86_400_000_000
_POWERS = 10 ** np.arange(19, dtype=np.int64)
_MOST_DECIMALS = 16  # As many whole digits of base 10,000 as fit in 64 bits.
_CELLS_TOGETHER = 32_768
"""Short columns of one type are encoded as one, up to about so many cells, because each call has a fixed cost."""
# With its type given, or Arrow tries to import dateutil each time it infers one.
_NOTHING = pa.scalar(b"", pa.binary())

Numbers = NDArray[Any]
Field: TypeAlias = Numbers | pa.Array
"""Bytes for each row: big-endian numbers, a row of them for each, or Arrow's binary if their lengths vary."""
Encoder = Callable[[pa.Array], Field]
"""It is given values without NULL."""


def _require(condition: object) -> None:
    if not condition:
        raise ValueError


def _offsets(values: pa.Array) -> Numbers:
    return np.frombuffer(values.buffers()[1], np.int32, len(values) + 1, 4 * values.offset)


def _lengths(values: pa.Array) -> Numbers:
    offsets = _offsets(values)
    return offsets[1:] - offsets[:-1]


def _bytes(values: pa.Array) -> Numbers:
    offsets = _offsets(values)
    return np.frombuffer(values.buffers()[2], np.uint8, offsets[-1] - offsets[0], offsets[0])


def _numbers(values: pa.Array, type_: pa.DataType, width: str) -> Numbers:
    return np.frombuffer(values.cast(type_).buffers()[1], width, len(values))


def _integer(size: int, type_: pa.DataType, values: pa.Array) -> Numbers:
    _require(_bytes(values).max() <= ord("9"))
    return _numbers(values, type_, f"i{size}").astype(f">i{size}")


def _float(size: int, type_: pa.DataType, values: pa.Array) -> Numbers:
    numbers = _numbers(values, type_, f"f{size}")
    # Arrow turns what is out of range into infinity or zero.
    _require(np.isfinite(numbers).all() and (_lengths(values)[numbers == 0] <= len("-0.0")).all())
    return numbers.astype(f">f{size}")


def _bool(values: pa.Array) -> Numbers:
    letters = _bytes(values)
    true: Numbers = letters == ord("t")
    _require((_lengths(values) == 1).all() and (true | (letters == ord("f"))).all())
    return true


def _date(values: pa.Array) -> Numbers:
    days = _numbers(values, pa.date32(), "i4")
    _require(days.min() >= _DAYS_TO_YEAR_1)
    return (days - _DAYS_TO_2000).astype(">i4")


def _timestamp(zone: str | None, values: pa.Array) -> Numbers:
    _require(_lengths(values).min() >= len("2000-01-01 00:00:00"))
    moments = _numbers(values, pa.timestamp("us", zone), "i8")
    _require(moments.min() >= (_DAYS_TO_YEAR_1 + 1) * _MICROSECONDS_A_DAY)
    return (moments - _DAYS_TO_2000 * _MICROSECONDS_A_DAY).astype(">i8")


def _uuid(values: pa.Array) -> Numbers:
    _require((_lengths(values) == 36).all())
    letters = _bytes(values).reshape(-1, 36)
    _require((letters[:, 8:24:5] == ord("-")).all())
    digits = binascii.unhexlify(letters.tobytes().translate(None, b"-"))
    return np.frombuffer(digits, np.uint8).reshape(len(values), 16)


def _without_points(values: pa.Array) -> tuple[Numbers, Numbers]:
    """Reads decimals as integers with a zero for the point, so -1.25 as -1025. Also returns their scales."""
    letters = _bytes(values).copy()
    _require(letters.max() <= ord("9"))
    offsets = _offsets(values) - _offsets(values)[0]
    points = np.flatnonzero(letters == ord("."))
    letters[points] = ord("0")
    if len(points) == len(values):
        scales = offsets[1:] - points - 1
        _require(scales.min() > 0 and (points >= offsets[:-1]).all())
    else:
        owners = np.searchsorted(offsets[1:], points, "right")
        scales = np.zeros(len(values), np.int64)
        scales[owners] = offsets[owners + 1] - points - 1
        # This fails for a value that has two points, or that ends with one.
        _require(np.count_nonzero(scales) == len(points))
    digits = pa.Array.from_buffers(pa.string(), len(values), [None, pa.py_buffer(offsets), pa.py_buffer(letters)])
    return _numbers(digits, pa.int64(), "i8"), scales


def _numeric(values: pa.Array) -> Numbers:
    """Four numbers, then digits in base 10,000. The server trims the zeros at both ends."""
    numbers, scales = _without_points(values)
    most_decimals = int(scales.max())
    _require(most_decimals <= _MOST_DECIMALS and numbers.min() > np.iinfo(np.int64).min)
    # NumPy divides by one number much faster than by many.
    scale = most_decimals if scales.min() == most_decimals else scales
    size = np.abs(numbers)
    divisor = _POWERS[scale + (scale > 0)]
    whole = size // divisor
    whole_digits = -(-len(str(whole.max())) // 4)
    fraction_digits = -(-most_decimals // 4)
    fraction = (size - whole * divisor) * _POWERS[4 * fraction_digits - scale]

    fields = np.empty((len(values), 4 + whole_digits + fraction_digits), np.int16)
    fields[:, 0] = whole_digits + fraction_digits
    fields[:, 1] = whole_digits - 1
    fields[:, 2] = (numbers < 0) * np.int16(0x4000)
    fields[:, 3] = scale
    _put_digits(whole, fields[:, 4 : 4 + whole_digits])
    _put_digits(fraction, fields[:, 4 + whole_digits :])
    return fields.astype(">i2")


def _put_digits(numbers: Numbers, digits: Numbers) -> None:
    for place in reversed(range(digits.shape[1])):
        higher = numbers // 10_000
        digits[:, place] = numbers - higher * 10_000
        numbers = higher


def _text(values: pa.Array) -> pa.Array:
    return values.view(pa.binary())


def _jsonb(values: pa.Array) -> pa.Array:
    return pc.binary_replace_slice(_text(values), 0, 0, b"\x01")


def _bytea(values: pa.Array) -> pa.Array:
    _require(pc.all(pc.starts_with(values, "\\x")).as_py() and not (_lengths(values) % 2).any())
    digits = pc.binary_replace_slice(_text(values), 0, 2, b"")
    buffers = [None, pa.py_buffer(_offsets(digits) // 2), pa.py_buffer(binascii.unhexlify(_bytes(digits).data))]
    return pa.Array.from_buffers(pa.binary(), len(values), buffers)


ENCODERS: dict[str, Encoder] = {
    "smallint": partial(_integer, 2, pa.int16()),
    "integer": partial(_integer, 4, pa.int32()),
    "bigint": partial(_integer, 8, pa.int64()),
    "real": partial(_float, 4, pa.float32()),
    "double precision": partial(_float, 8, pa.float64()),
    "numeric": _numeric,
    "boolean": _bool,
    "date": _date,
    "timestamp without time zone": partial(_timestamp, None),
    "timestamp with time zone": partial(_timestamp, "UTC"),
    "uuid": _uuid,
    "bytea": _bytea,
    "jsonb": _jsonb,
    **dict.fromkeys(("text", "character varying", "character", "json"), _text),
}
"""By the server's name for the type."""


def _fields(values: pa.Array, type_: str) -> list[Field]:
    """The lengths, -1 for NULL, and the values."""
    if values.null_count == len(values):
        return [np.full(len(values), -1, ">i4")]
    if values.null_count and ENCODERS[type_] is _text and (texts := _nullable_texts(values)):
        return texts
    encoded = ENCODERS[type_](values.drop_null() if values.null_count else values)
    size = _lengths(encoded) if isinstance(encoded, pa.Array) else encoded.nbytes // len(encoded)
    if not values.null_count:
        return [np.full(len(values), size, ">i4"), encoded]
    sizes = np.zeros(len(values), np.int32)
    present = _is_valid(values)
    sizes[present] = size
    offsets = np.zeros(len(values) + 1, np.int32)
    sizes.cumsum(out=offsets[1:])
    data = _bytes(encoded) if isinstance(encoded, pa.Array) else encoded
    return [(sizes - ~present).astype(">i4"), _binary(offsets, data)]


def _nullable_texts(values: pa.Array) -> list[Field]:
    """Texts need no copy, unless a NULL among them takes up bytes, as Arrow allows. Then this gives nothing."""
    sizes = _lengths(values)
    is_null = ~_is_valid(values)
    if (sizes * is_null).any():
        return []
    return [(sizes - is_null).astype(">i4"), _binary(_offsets(values), values.buffers()[2])]


def _is_valid(values: pa.Array) -> Numbers:
    bits = np.frombuffer(values.buffers()[0], np.uint8)[values.offset // 8 :]
    skipped = values.offset % 8
    return np.unpackbits(bits, count=skipped + len(values), bitorder="little")[skipped:].view(np.bool_)


def _binary(offsets: Numbers, data: Numbers | pa.Buffer) -> pa.Array:
    return pa.Array.from_buffers(pa.binary(), len(offsets) - 1, [None, pa.py_buffer(offsets), pa.py_buffer(data)])


def _alike(columns: Sequence[pa.Array], types: Sequence[str]) -> Iterator[tuple[str, list[int]]]:
    """Gives the type and the places of columns that are worth encoding together."""
    places = defaultdict(list)
    for place, (values, type_) in enumerate(zip(columns, types, strict=True)):
        # Fields without NULL are quicker to join, so those columns are kept apart.
        places[type_, len(values), values.null_count > 0].append(place)
    for (type_, rows, _), alike in places.items():
        # Joining texts would copy them for nothing.
        count = 1 if ENCODERS[type_] is _text else 1 + _CELLS_TOGETHER // (rows + 1)
        for first in range(0, len(alike), count):
            yield type_, alike[first : first + count]


def _fields_of_each(columns: Sequence[pa.Array], type_: str) -> list[list[Field]]:
    """The columns have the same type and length."""
    if len(columns) == 1:
        return [_fields(columns[0], type_)]
    rows = len(columns[0])
    fields = _fields(pa.concat_arrays(columns), type_)
    return [[field[index * rows : (index + 1) * rows] for field in fields] for index in range(len(columns))]


@lru_cache(maxsize=1024)
def _record(widths: tuple[int, ...]) -> np.dtype[np.void]:
    return np.dtype([("", f"V{width}") for width in widths])


def _side_by_side(fields: Sequence[Numbers]) -> Numbers:
    """Joins fields of fixed width into one."""
    if len(fields) == 1:
        return fields[0]
    count = len(fields[0])
    record = _record(tuple(field.nbytes // count for field in fields))
    records = np.empty(count, record)
    for name, field in zip(record.names or (), fields, strict=True):
        records[name] = np.frombuffer(field, record[name])
    return records


def _interleave(fields: Sequence[Field]) -> memoryview:
    """Neighbours of fixed width are joined first, which is much quicker."""
    if not any(isinstance(field, pa.Array) for field in fields):
        return _side_by_side(fields).view(np.uint8).data
    arrays: list[pa.Array] = []
    for varying, group in groupby(fields, lambda field: isinstance(field, pa.Array)):
        if varying:
            arrays += group
        else:
            records = _side_by_side(list(group))
            offsets = np.arange(0, records.nbytes + 1, records.nbytes // len(records), dtype=np.int32)
            arrays.append(_binary(offsets, records.view(np.uint8)))
    return _bytes(pc.binary_join_element_wise(*arrays, _NOTHING)).data


def encode_rows(columns: Sequence[pa.Array], types: Sequence[str]) -> memoryview:
    """What goes between the header and the trailer of a COPY. There is at least one row."""
    fields: dict[int, list[Field]] = {}
    for type_, places in _alike(columns, types):
        fields.update(zip(places, _fields_of_each([columns[place] for place in places], type_), strict=True))
    counts = np.full(len(columns[0]), len(columns), ">i2")
    return _interleave([counts, *(field for place in range(len(columns)) for field in fields[place])])


def encode_elements(columns: Sequence[pa.Array], types: Sequence[str]) -> list[tuple[str, memoryview]]:
    """What follows the header of each column as an array, and its type: the one asked for, or else text."""
    tried = [
        type_ if type_ in ENCODERS and len(values) >= BINARY_ROWS else "text"
        for values, type_ in zip(columns, types, strict=True)
    ]
    encoded = {}
    for type_, places in _alike(columns, tried):
        alike = [columns[place] for place in places]
        try:
            sent_as = type_
            fields = _fields_of_each(alike, type_)
        except ValueError:
            sent_as = "text"
            fields = [_fields(values, "text") for values in alike]
        for place, own_fields in zip(places, fields, strict=True):
            encoded[place] = (sent_as, _interleave(own_fields))
    return [encoded[place] for place in range(len(columns))]
