"""Packed, zoned, binary, edited and floating-point numbers as canonical text, a column at a time.

Digits are held a row per decimal place, so that each step is one pass over a long, contiguous vector.
"""

from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tailrace.formats.mainframe.blocks import Block, Decoded, nulled, slices
from tailrace.formats.mainframe.ebcdic import decode_text
from tailrace.model.batch import Mask, as_mask
from tailrace.model.schema import Column, Kind, Type

Policy = Literal["fail", "null", "zero"]
"""What becomes of a number that is blank or has an invalid digit or sign."""

_PLUS = 0x4E
_MINUS = 0x60
_FROM_ASCII = np.frombuffer(bytes(range(256)).decode("latin-1").encode("cp037"), np.uint8).copy()
_FROM_ASCII[0x70:0x7A] = range(0xD0, 0xDA)  # How ASCII compilers mark a negative digit.


def _spell(digits: Block, negative: Mask, scale: int) -> pa.Array:
    count = digits.shape[1]
    before = max(scale + 1 - len(digits), 0)
    after = max(-scale, 0)
    if before or after:
        digits = np.concatenate([np.zeros((before, count), np.uint8), digits, np.zeros((after, count), np.uint8)])
    whole = len(digits) - max(scale, 0)
    text = np.full((1 + len(digits) + (scale > 0), count), ord("."), np.uint8)
    text[1 : 1 + whole] = (digits[:whole] & 15) + 48
    text[2 + whole :] = (digits[whole:] & 15) + 48
    starts = np.ones(count, np.uint8)
    leading = np.ones(count, np.bool_)
    for place in digits[: whole - 1]:
        leading &= place == 0
        starts += leading
    if negative.any():
        minus = np.flatnonzero(negative & digits.any(axis=0))
        starts[minus] -= 1
        text[starts[minus], minus] = ord("-")
    return slices(text.T, starts)


def _is_minus(sign: Block) -> Mask:
    minus: Mask = (sign == 0xD) | (sign == 0xB)
    return minus


def packed(block: Block, digits: int, scale: int, signed: bool = True) -> Decoded:
    """A, C, E and F are plus, and B and D minus."""
    places = np.ascontiguousarray(block.T)
    nibbles = np.empty((2 * len(places), len(block)), np.uint8)
    nibbles[0::2] = places >> 4
    nibbles[1::2] = places & 15
    sign = nibbles[-1]
    spare = len(nibbles) - 1 - digits
    negative = _is_minus(sign)
    invalid = (nibbles[:-1].max(axis=0) > 9) | (sign < 10) | nibbles[:spare].any(axis=0) | (negative & (not signed))
    return Decoded(_spell(nibbles[spare:-1], negative, scale), invalid)


def zoned(
    block: Block, scale: int, signed: bool = True, leading: bool = False, separate: bool = False, ebcdic: bool = True
) -> Decoded:
    """The sign is in the first byte if `leading`, else the last: in its zone, or a character if `separate`."""
    places = np.array(block.T, order="C") if ebcdic else _FROM_ASCII.take(block.T)
    at = 0 if leading else -1
    if separate:
        negative = places[at] == _MINUS
        invalid = ~negative & (places[at] != _PLUS)
        places = places[1:] if leading else places[:-1]
    else:
        negative = _is_minus(places[at] >> 4)
        invalid = (places[at] < 0xA0) | (negative & (not signed))
        places[at] |= 0xF0
    digits = places ^ np.uint8(0xF0)
    return Decoded(_spell(digits, negative, scale), invalid | (digits.max(axis=0) > 9))


def _rescale(digits: pa.Array, negative: Mask, width: int, scale: int) -> pa.Array:
    """Of strings of at most `width` digits."""
    padded = pc.ascii_lpad(digits, width, "0").cast(pa.binary(width))
    block = np.frombuffer(padded.buffers()[1], np.uint8, len(padded) * width).reshape(-1, width)
    return _spell(np.ascontiguousarray(block.T & 15, np.uint8), negative, scale)


def binary_digits(width: int, signed: bool) -> int:
    """Compilers let a binary field hold more digits than its picture has."""
    return len(str(1 << (8 * width - signed)))


def binary(block: Block, scale: int = 0, signed: bool = True) -> Decoded:
    """Big-endian, in two's complement."""
    width = block.shape[1]
    if width in (1, 2, 4, 8):
        code = f"{'i' if signed else 'u'}{width}"
        values = pa.array(np.ascontiguousarray(block).view(f">{code}").ravel().astype(code)).cast(pa.string())
    else:
        values = pa.array([str(int.from_bytes(row.tobytes(), signed=signed)) for row in block], pa.string())
    if scale and len(block):
        values = _rescale(
            pc.ascii_ltrim(values, "-"), (block[:, 0] > 127) & signed, binary_digits(width, signed), scale
        )
    return Decoded(values, np.zeros(len(block), np.bool_))


def edited(block: Block, digits: int, scale: int, point: bool, overpunched: bool, ebcdic: bool = True) -> Decoded:
    """Numbers formatted for print, such as `$1,234.50CR`. Without a `point`, the scale is implied."""
    block = np.where(block == 0, np.uint8(0x40), block if ebcdic else _FROM_ASCII.take(block))
    zone = block[:, -1] >> 4
    punched = overpunched & ((zone == 0xC) | (zone == 0xD)) & (block[:, -1] & 15 <= 9)
    block[punched, -1] |= 0xF0
    texts = decode_text(block, 37).values
    fraction = rf"(?:\.(?P<fraction>\d{{0,{scale}}}))" if point else "(?P<fraction>)"
    pattern = rf"^[ *$]*(?P<before>[-+]?)[ *$,]*(?P<whole>\d[\d,]*)?{fraction} *(?P<after>[-+]|CR|DB|) *$"
    parts = pc.extract_regex(texts, pattern)
    before, whole, part, after = (field.fill_null("") for field in parts.flatten())
    whole = pc.ascii_ltrim(pc.replace_substring(whole, ",", ""), "0")
    joined = pc.binary_join_element_wise(whole, pc.ascii_rpad(part, scale, "0"), "") if point else whole
    invalid = as_mask(parts.is_null()) | as_mask(pc.greater(pc.binary_length(joined), digits))
    invalid |= ~as_mask(pc.match_substring_regex(texts, r"\d"))
    negative = as_mask(pc.or_(pc.equal(before, "-"), pc.is_in(after, pa.array(["-", "CR", "DB"]))))
    negative |= punched & (zone == 0xD)
    return Decoded(_rescale(pc.if_else(invalid, "", joined), negative, digits, scale), invalid)


def floating(block: Block, hexadecimal: bool = False) -> Decoded:
    """IEEE 754, or IBM's base-16 format as the nearest double. A long one has up to three bits more than that."""
    from tailrace.formats import typed  # It loads DuckDB, which few layouts need.

    width = block.shape[1]
    if hexadecimal:
        bits = np.ascontiguousarray(block).view(f">u{width}").ravel().astype(np.uint64)
        fraction = (bits & np.uint64((1 << (8 * width - 8)) - 1)).astype(np.float64)
        values = np.ldexp(fraction, 4 * ((block[:, 0] & 127).astype(np.int32) - 64) - (8 * width - 8))
        values[(block[:, 0] > 127) & (values != 0)] *= -1
    else:
        values = np.ascontiguousarray(block).view(f">f{width}").ravel().astype(f"f{width}")
    rows = typed.from_arrow(pa.table({"value": values}), [Column("value", Type(Kind.FLOAT, 8 * values.itemsize))])
    return Decoded(rows.column("value"), np.zeros(len(block), np.bool_))


def replaced(values: pa.Array, which: Mask, policy: Policy, scale: int) -> pa.Array:
    """With NULL or zero in place of these values."""
    if policy == "zero" and which.any():
        return pc.if_else(which, "0." + "0" * scale if scale > 0 else "0", values)
    return nulled(values, which)
