"""MySQL's binary JSON as the text that SELECT returns."""

import base64
import struct
from decimal import Decimal
from json.encoder import encode_basestring

from tailrace.sources.mysql.layout import digit_groups

_LITERAL = 4
_DOUBLE = 11
_STRING = 12
_OPAQUE = 15
_INTEGERS = {kind: struct.Struct(f"<{code}").unpack_from for kind, code in enumerate("hHiIqQ", 5)}
_TIMESTAMP = 7
_DATE = 10
_TIME = 11
_DATETIME = 12
_VAR_STRING = 253
_DECIMAL = 246


def json_text(data: bytes) -> str:
    # A NOT NULL column that was given no value holds no bytes.
    return _value(data, data[0], 1) if data else "null"


def _value(data: bytes, kind: int, at: int) -> str:
    if kind == _STRING:
        return encode_basestring(_counted(data, at).decode())
    if kind in _INTEGERS:
        return str(_INTEGERS[kind](data, at)[0])
    if kind < _LITERAL:
        return _container(data, at, is_object=kind < 2, wide=kind % 2 == 1)
    if kind == _LITERAL:
        return ("null", "true", "false")[data[at]]
    if kind == _DOUBLE:
        return _double(struct.unpack_from("<d", data, at)[0])
    if kind == _OPAQUE:
        return _opaque(data[at], _counted(data, at + 1))
    raise ValueError(f"a JSON value has the unknown type {kind}")


def _container(data: bytes, start: int, is_object: bool, wide: bool) -> str:
    # A value that fits in the place of its offset is stored there. Only a wide one has room for four bytes.
    code, size, last_inlined = ("I", 4, 8) if wide else ("H", 2, 6)
    (count,) = struct.unpack_from(f"<{code}", data, start)
    keys = start + 2 * size
    entries = keys + count * (size + 2) if is_object else keys
    at = entries
    values = []
    for kind, offset in struct.iter_unpack(f"<B{code}", data[entries : entries + count * (size + 1)]):
        values.append(_value(data, kind, at + 1 if _LITERAL <= kind <= last_inlined else start + offset))
        at += size + 1
    if not is_object:
        return f"[{', '.join(values)}]"
    members = []
    for (offset, length), value in zip(struct.iter_unpack(f"<{code}H", data[keys:entries]), values, strict=True):
        name = data[start + offset : start + offset + length].decode()
        members.append(f"{encode_basestring(name)}: {value}")
    return "{" + ", ".join(members) + "}"


def _counted(data: bytes, at: int) -> bytes:
    """The bytes after a length, of which each byte holds seven bits and says whether another follows."""
    length = 0
    shift = 0
    while data[at] & 0x80:
        length |= (data[at] & 0x7F) << shift
        shift += 7
        at += 1
    length |= data[at] << shift
    return data[at + 1 : at + 1 + length]


def _double(value: float) -> str:
    if 1e-4 <= abs(value) < 1e15 or not value:
        return repr(value)
    number = Decimal(repr(value)).normalize()
    exponent = number.adjusted()
    digits = len(number.as_tuple().digits)
    if exponent >= -15 and (exponent < 15 or digits > exponent + 1):
        return f"{number:f}"
    return f"{number.scaleb(-exponent):f}e{exponent}"


def _opaque(type_: int, data: bytes) -> str:
    if type_ == _DECIMAL:
        return _decimal(data[0], data[1], data[2:])
    if type_ in (_DATE, _TIME, _DATETIME, _TIMESTAMP):
        number = int.from_bytes(data, "little", signed=True)
        whole, fraction = divmod(abs(number), 1 << 24)
        rest = f":{whole >> 6 & 63:02d}:{whole & 63:02d}.{fraction:06d}"
        if type_ == _TIME:
            sign = "-" if number < 0 else ""
            return f'"{sign}{whole >> 12 & 1023:02d}{rest}"'
        date = "{:04d}-{:02d}-{:02d}".format(*divmod(whole >> 22, 13), whole >> 17 & 31)
        return f'"{date}"' if type_ == _DATE else f'"{date} {whole >> 12 & 31:02d}{rest}"'
    if type_ == _VAR_STRING:
        return encode_basestring(data.decode())
    return encode_basestring(f"base64:type{type_}:{base64.encodebytes(data).decode().rstrip()}")


def _decimal(precision: int, scale: int, data: bytes) -> str:
    negative = not data[0] & 0x80
    # The first bit is the sign, and a negative number has every bit flipped.
    flip = 0xFF if negative else 0
    data = bytes(byte ^ flip for byte in (data[0] ^ 0x80, *data[1:]))
    text = ""
    at = 0
    for digits, size in digit_groups(precision, scale):
        text += f"{int.from_bytes(data[at : at + size]):0{digits}d}"
        at += size
    sign = "-" if negative else ""
    whole = text[: precision - scale].lstrip("0") or "0"
    return f"{sign}{whole}.{text[precision - scale :]}" if scale else f"{sign}{whole}"
