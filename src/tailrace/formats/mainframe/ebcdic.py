"""Text by CCSID, a column at a time. The code pages' tables come from the C library's iconv."""

import ctypes
from collections.abc import Sequence
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tailrace.formats.mainframe.blocks import Block, Decoded, slices, strings
from tailrace.model.batch import Indices, Mask
from tailrace.model.errors import UsageError

BINARY = 65535
UTF_8 = 1208
UTF_16 = (1200, 13488, 61952)

_MIXED = {ccsid: ccsid for ccsid in (930, 933, 935, 937, 939, 1364, 1371, 1388, 1390, 1399)} | {5026: 930, 5035: 939}
"""Double-byte runs lie between a shift-out and a shift-in. The value is the CCSID whose table serves."""
_DOUBLE = {300: 930, 4396: 930, 16684: 1390, 834: 933, 835: 937, 837: 935}
_NAMES = {367: "ASCII", 819: "ISO-8859-1", 923: "ISO-8859-15"}
_SHIFT_OUT = 0x0E
_SHIFT_IN = 0x0F
_NO_CHARACTER = 0xFFFFFFFF
_HEX = np.frombuffer(bytes(range(256)).hex().encode(), "u2")

Points = NDArray[np.uint32]


@cache
def _iconv() -> ctypes.CDLL:
    library = ctypes.CDLL(None)
    library.iconv_open.restype = ctypes.c_ssize_t
    library.iconv.restype = ctypes.c_ssize_t
    return library


def _convert(ccsid: int, samples: Sequence[bytes]) -> list[str]:
    """Empty for a sample that is no character."""
    name = _NAMES.get(ccsid, f"CP{ccsid}" if 1250 <= ccsid <= 1258 else f"IBM{ccsid:03}")
    opened = _iconv().iconv_open(b"UTF-8", name.encode())
    if opened == -1:
        fix = "Usual ones are 37, 273, 284, 297, 500, 1025, 1047, 1140 to 1149, 930 and 939. They need glibc's iconv."
        raise UsageError(f"This machine has no table for CCSID {ccsid}.", fix)
    handle = ctypes.c_void_p(opened)
    try:
        return [_convert_sample(handle, sample) for sample in samples]
    finally:
        _iconv().iconv_close(handle)


def _convert_sample(handle: ctypes.c_void_p, sample: bytes) -> str:
    output = ctypes.create_string_buffer(16)
    source = ctypes.c_char_p(sample)
    unread = ctypes.c_size_t(len(sample))
    target = ctypes.c_void_p(ctypes.addressof(output))
    room = ctypes.c_size_t(len(output))
    result = _iconv().iconv(handle, *map(ctypes.byref, (source, unread, target, room)))
    # A call with no input writes what is held back, and resets the shift state for the next sample.
    _iconv().iconv(handle, None, None, ctypes.byref(target), ctypes.byref(room))
    return "" if result < 0 else output.raw[: len(output) - room.value].decode()


def _table(ccsid: int, samples: Sequence[bytes]) -> Points:
    return np.array([ord(text) if len(text) == 1 else _NO_CHARACTER for text in _convert(ccsid, samples)], np.uint32)


@cache
def _single_bytes(ccsid: int) -> Points:
    return _table(_MIXED.get(ccsid, ccsid), [bytes([byte]) for byte in range(256)])


@cache
def _double_bytes(ccsid: int) -> Points:
    pairs = [high << 8 | low for high in range(0x40, 0xFF) for low in range(0x40, 0xFF)]
    table = np.full(1 << 16, _NO_CHARACTER, np.uint32)
    table[pairs] = _table(ccsid, [bytes([_SHIFT_OUT, *pair.to_bytes(2), _SHIFT_IN]) for pair in pairs])
    return table


@cache
def _ascii(ccsid: int) -> bytes:
    """For `bytes.translate`. Whatever is not ASCII gets the top bit."""
    return np.minimum(_single_bytes(ccsid), 0x80).astype(np.uint8).tobytes()


def require_known(ccsid: int) -> None:
    if ccsid not in (BINARY, UTF_8, *UTF_16):
        _single_bytes(_DOUBLE.get(ccsid, ccsid))


def is_ebcdic(ccsid: int) -> bool:
    return ccsid == BINARY or (ccsid not in (UTF_8, *UTF_16) and _single_bytes(_DOUBLE.get(ccsid, ccsid))[0xF0] == 0x30)


def double_byte_half(ccsid: int) -> int | None:
    """The CCSID of the graphic fields that go with a mixed one."""
    table = {939: 930, 1399: 1390}.get(_MIXED.get(ccsid, 0), _MIXED.get(ccsid))
    return next((double for double, mixed in _DOUBLE.items() if mixed == table), None)


def decode_text(block: Block, ccsid: int, lengths: Indices | None = None, padding: str = "") -> Decoded:
    """`lengths` are in bytes. Characters in `padding` are taken off the end. CCSID 65535 gives binary values."""
    if ccsid == BINARY:
        digits = slices(_HEX[block].view(np.uint8), 0, None if lengths is None else 2 * lengths)
        return Decoded(pc.binary_join_element_wise("\\x", digits, ""), np.zeros(len(block), np.bool_))
    if ccsid == UTF_8:
        values, invalid = _utf_8(block, lengths)
    elif ccsid in UTF_16 or ccsid in _DOUBLE:
        values, invalid = _wide(block, ccsid, lengths)
    elif (plain := block.tobytes().translate(_ascii(ccsid))).isascii():
        values = slices(np.frombuffer(plain, np.uint8).reshape(block.shape), 0, lengths)
        invalid = np.zeros(len(block), np.bool_)
    elif ccsid in _MIXED:
        values, invalid = _mixed(block, ccsid, _within(block.shape, lengths))
    else:
        values, invalid = _gather(_single_bytes(ccsid).take(block), _within(block.shape, lengths))
    if padding:
        trim = pc.ascii_rtrim if padding.isascii() else pc.utf8_rtrim
        values = trim(values, padding)
    return Decoded(values, invalid)


def _within(shape: tuple[int, ...], lengths: Indices | None) -> Mask:
    return np.ones(shape, np.bool_) if lengths is None else np.arange(shape[1]) < lengths[:, None]


def _gather(points: Points, kept: Mask) -> Decoded:
    """The kept code points of each row."""
    invalid = np.zeros(len(points), np.bool_)
    if points.max(initial=0) == _NO_CHARACTER:
        wrong = points == _NO_CHARACTER
        invalid = np.asarray((wrong & kept).any(axis=1))
        kept = kept & ~wrong
    sizes = 1 + (points > 0x7F).view(np.uint8) + (points > 0x7FF).view(np.uint8) + (points > 0xFFFF).view(np.uint8)
    offsets = np.concatenate([[0], np.cumsum((sizes * kept).sum(axis=1, dtype=np.int32))])
    flat = points if kept.all() else points[kept]
    return Decoded(strings(flat.astype("<u4", copy=False).tobytes().decode("utf-32-le").encode(), offsets), invalid)


def _utf_8(block: Block, lengths: Indices | None) -> Decoded:
    values = slices(block, 0, lengths)
    try:
        values.validate(full=True)
    except pa.ArrowInvalid:
        raw = values.view(pa.binary()).to_pylist()
        texts = [value.decode(errors="ignore") for value in raw]
        return Decoded(
            pa.array(texts), np.array([text.encode() != value for text, value in zip(texts, raw, strict=True)])
        )
    return Decoded(values, np.zeros(len(block), np.bool_))


def _wide(block: Block, ccsid: int, lengths: Indices | None) -> Decoded:
    units = np.ascontiguousarray(block[:, : block.shape[1] // 2 * 2]).view(">u2").astype(np.uint32)
    kept = _within(units.shape, None if lengths is None else lengths // 2)
    if ccsid in _DOUBLE:
        points = _double_bytes(_DOUBLE[ccsid]).take(units)
    else:
        points = np.where(units >> 11 == 0x1B, np.uint32(_NO_CHARACTER), units)
        pairs = (units[:, :-1] >> 10 == 0x36) & (units[:, 1:] >> 10 == 0x37) & kept[:, 1:]
        points[:, :-1][pairs] = 0x10000 + ((units[:, :-1][pairs] & 0x3FF) << 10) + (units[:, 1:][pairs] & 0x3FF)
        kept[:, 1:] &= ~pairs
    values, invalid = _gather(points, kept)
    return Decoded(values, invalid | ((block.shape[1] if lengths is None else lengths) % 2 == 1))


def _mixed(block: Block, ccsid: int, kept: Mask) -> Decoded:
    places = np.arange(block.shape[1], dtype=np.int32)
    opened = np.maximum.accumulate(np.where(block == _SHIFT_OUT, places, -1), axis=1)
    closed = np.maximum.accumulate(np.where(block == _SHIFT_IN, places, -1), axis=1)
    kept = kept & (block != _SHIFT_OUT) & (block != _SHIFT_IN)
    double = (opened > closed) & kept
    first = double & ((places - opened) % 2 == 1)
    following = np.zeros(block.shape, np.uint32)
    following[:, :-1] = block[:, 1:] * double[:, 1:]
    points = _single_bytes(ccsid).take(block)
    points[first] = _double_bytes(_MIXED[ccsid]).take(block[first].astype(np.uint32) << 8 | following[first])
    return _gather(points, kept & (first | ~double))
