"""Canonical text of MySQL's values, a column at a time. Loads and the binlog decoder both spell through here."""

import binascii
import re
from collections import defaultdict
from contextlib import closing
from itertools import islice, zip_longest

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tailrace.drivers.mysql.connection import Server
from tailrace.model.batch import as_mask
from tailrace.model.errors import TableError

_PAST_ANY_MOMENT = 100
_WIDE = {"ucs2": "utf-16-be", "utf16": "utf-16-be", "utf16le": "utf-16-le", "utf32": "utf-32-be"}
_CHARACTER = {
    **dict.fromkeys(("big5", "euckr", "gb2312", "gbk"), rb"[\x81-\xfe].|."),
    **dict.fromkeys(("sjis", "cp932"), rb"[\x81-\x9f\xe0-\xfc].|."),
    **dict.fromkeys(("ujis", "eucjpms"), rb"\x8f..|[\x80-\xfe].|."),
    "gb18030": rb"[\x81-\xfe][0-9]..|[\x81-\xfe].|.",
}


def joined(*parts: pa.Array | str) -> pa.Array:
    return pc.binary_join_element_wise(*(pa.scalar(p, pa.string()) if isinstance(p, str) else p for p in (*parts, "")))


def bounds_of(values: pa.Array) -> NDArray[np.int32]:
    """Where each text or binary value starts in the array's buffer, and where the last one ends."""
    return np.frombuffer(values.buffers()[1], np.int32, len(values) + 1, 4 * values.offset)


def contents(values: pa.Array) -> NDArray[np.uint8]:
    """The bytes of all the values."""
    bounds = bounds_of(values)
    return np.frombuffer(values.buffers()[2] or b"", np.uint8)[bounds[0] : bounds[-1]]


def hexadecimal(values: pa.Array) -> pa.Array:
    """Of binary values that are not a slice."""
    bounds = bounds_of(values)
    if int(bounds[-1]) * 2 + len(bounds) * 2 >= 1 << 31:
        raise TableError("A binary value is too large: the limit is 1 GB.", "Exclude its column.")
    digits = binascii.hexlify(contents(values).data)
    buffers = [values.buffers()[0], pa.py_buffer(bounds * 2), pa.py_buffer(digits)]
    return pc.binary_replace_slice(pa.Array.from_buffers(pa.string(), len(values), buffers), 0, 0, "\\x")


def without_trailing_zeros(times: pa.Array) -> pa.Array:
    """Of times that all have a fraction."""
    return pc.ascii_rtrim(pc.ascii_rtrim(times, "0"), ".")


def in_utc(moments: pa.Array) -> pa.Array:
    # A slice that starts past the end of a text is its end.
    return pc.binary_replace_slice(moments, _PAST_ANY_MOMENT, _PAST_ANY_MOMENT, "+00")


def floats(values: pa.Array) -> pa.Array:
    """The shortest digits that read back the same, with an exponent where PostgreSQL would use one."""
    text = values.cast(pa.string())
    size = np.abs((values.fill_null(0) if values.null_count else values).to_numpy())
    limit = 6 if size.dtype == np.float32 else 15
    odd = (size >= 10.0**limit) | ((size < 1e-4) & (size > 0))
    if (contents(text) == ord("e")).any():
        odd |= as_mask(pc.match_substring(text, "e"))
    if not odd.any():
        return text

    def spell(value: np.floating) -> str:
        scientific = np.format_float_scientific(value, trim="-", exp_digits=2)
        plain = -4 <= int(scientific.partition("e")[2]) < limit
        return np.format_float_positional(value, trim="-") if plain else scientific

    return pc.replace_with_mask(text, odd, pa.array(map(spell, values.filter(odd).to_numpy()), pa.string()))


class Charsets:
    """Turns stored bytes into text. What a legacy character set's bytes mean is asked of the server, once each."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._known: defaultdict[str, dict[bytes, str]] = defaultdict(dict)

    def decode(self, values: pa.Array, charset: str) -> pa.Array:
        """Raises `TableError` for bytes that are no character, which SELECT would show as a question mark."""
        try:
            if charset.startswith("utf8"):
                return values.cast(pa.string())
            if charset in _WIDE:
                return pa.array([v if v is None else v.decode(_WIDE[charset]) for v in values.to_pylist()], pa.string())
        except (pa.ArrowInvalid, UnicodeDecodeError) as error:
            raise self._invalid(charset, "bytes") from error
        if charset != "swe7" and np.frombuffer(values.buffers()[2] or b"", np.uint8).max(initial=0) < 0x80:
            return values.view(pa.string())
        if charset not in _CHARACTER:
            return self._single_bytes(values, charset)
        split = re.compile(_CHARACTER[charset], re.DOTALL).findall
        pieces = [v if v is None else split(v) for v in values.to_pylist()]
        meaning = self._meanings(charset, set().union(*filter(None, pieces))).__getitem__
        return pa.array([p if p is None else "".join(map(meaning, p)) for p in pieces], pa.string())

    def _single_bytes(self, values: pa.Array, charset: str) -> pa.Array:
        validity, offsets, data = values.buffers()
        bounds = np.frombuffer(offsets, np.int32, len(values) + 1)
        codes = np.frombuffer(data or b"", np.uint8, bounds[-1])
        known = self._meanings(charset, {bytes([code]) for code in np.flatnonzero(np.bincount(codes)).tolist()})
        characters = pa.array([known.get(bytes([code]), "") for code in range(256)], pa.string()).take(codes)
        _, starts, text = characters.buffers()
        bounds = np.frombuffer(starts, np.int32, len(codes) + 1)[bounds]
        return pa.Array.from_buffers(pa.string(), len(values), [validity, pa.py_buffer(bounds), text])

    def _meanings(self, charset: str, wanted: set[bytes]) -> dict[bytes, str]:
        known = self._known[charset]
        if unknown := wanted - known.keys():
            with closing(self._server.connect()) as connection, self._server.errors():
                codes = iter(unknown)
                while group := list(islice(codes, 1000)):
                    texts = (f"CONVERT(CONVERT(X'{code.hex()}' USING {charset}) USING utf8mb4)" for code in group)
                    for code, text in zip_longest(group, connection.run(f"SELECT {', '.join(texts)}")[0]):
                        if not text or (text in ("?", "\ufffd") and code != b"?"):
                            raise self._invalid(charset, f"the bytes {code.hex()}")
                        known[code] = text
        return known

    def _invalid(self, charset: str, what: str) -> TableError:
        message = f"A {charset} value on the {self._server.role} holds {what}, for which Unicode has no character."
        return TableError(message, "Mend the value, or exclude its column.")
