"""MySQL's binary JSON as the text that SELECT returns."""

import base64
import struct
from decimal import Decimal
from json.encoder import encode_basestring

from tailrace.sources.mysql.layout import digit_groups

_LITERAL, _DOUBLE, _STRING, _OPAQUE = 4, 11, 12, 15
_INTEGERS = {kind: struct.Struct(f"<{code}").unpack_from for kind, code in enumerate("hHiIqQ", 5)}
_TIMESTAMP, _DATE, _TIME, _DATETIME, _VAR_STRING, _DECIMAL = 7, 10, 11, 12, 253, 246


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
    code, size, last_inlined = ("I", 4, 8) if wide else ("H", 2, 6)
    (count,) = struct.unpack_from(f"<{code}", data, start)
    keys = start + 2 * size
    at = entries = keys + is_object * count * (size + 2)
    values = []
    for kind, offset in struct.iter_unpack(f"<B{code}", data[entries : entries + count * (size + 1)]):
        values.append(_value(data, kind, at + 1 if _LITERAL <= kind <= last_inlined else start + offset))
        at += size + 1
    if not is_object:
        return f"[{', '.join(values)}]"
    names = (
        data[start + at : start + at + n].decode() for at, n in struct.iter_unpack(f"<{code}H", data[keys:entries])
    )
    return "{" + ", ".join(f"{encode_basestring(name)}: {v}" for name, v in zip(names, values, strict=True)) + "}"


def _counted(data: bytes, at: int) -> bytes:
    length = shift = 0
    while data[at] & 0x80:
        length, shift, at = length | (data[at] & 0x7F) << shift, shift + 7, at + 1
    return data[at + 1 : at + 1 + (length | data[at] << shift)]


def _double(value: float) -> str:
    if 1e-4 <= abs(value) < 1e15 or not value:
        return repr(value)
    number = Decimal(repr(value)).normalize()
    exponent, digits = number.adjusted(), len(number.as_tuple().digits)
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
            return f'"{"-" * (number < 0)}{whole >> 12 & 1023:02d}{rest}"'
        date = "{:04d}-{:02d}-{:02d}".format(*divmod(whole >> 22, 13), whole >> 17 & 31)
        return f'"{date}"' if type_ == _DATE else f'"{date} {whole >> 12 & 31:02d}{rest}"'
    if type_ == _VAR_STRING:
        return encode_basestring(data.decode())
    return encode_basestring(f"base64:type{type_}:{base64.encodebytes(data).decode().rstrip()}")


def _decimal(precision: int, scale: int, data: bytes) -> str:
    negative = not data[0] & 0x80
    data = bytes(byte ^ 0xFF * negative for byte in (data[0] ^ 0x80, *data[1:]))
    text, at = "", 0
    for digits, size in digit_groups(precision, scale):
        text, at = text + f"{int.from_bytes(data[at : at + size]):0{digits}d}", at + size
    whole = precision - scale
    return "-" * negative + (text[:whole].lstrip("0") or "0") + f".{text[whole:]}" * bool(scale)
