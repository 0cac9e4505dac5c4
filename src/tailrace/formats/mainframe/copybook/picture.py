"""What a PICTURE and a USAGE say about a field's bytes."""

import math
import re
from dataclasses import dataclass
from typing import Literal

MAX_DIGITS = 63
MAX_RECORD_BYTES = 16 << 20

Form = Literal["text", "national", "graphic", "zoned", "packed", "binary", "float", "edited"]

USAGES = {
    **dict.fromkeys(("DISPLAY", "DISPLAY-1", "NATIONAL"), "display"),
    **dict.fromkeys(("BINARY", "COMP", "COMP-0", "COMP-4", "COMP-5"), "binary"),
    **dict.fromkeys(("PACKED-DECIMAL", "COMP-3"), "packed"),
    **dict.fromkeys(("INDEX", "POINTER", "POINTER-32", "FUNCTION-POINTER"), "address"),
    "COMP-1": "float",
    "COMP-2": "float",
}


@dataclass(frozen=True)
class Picture:
    form: Form
    size: int
    digits: int = 0
    scale: int = 0
    """Negative where P's stand for zeros before the point."""
    signed: bool = False
    leading: bool = False
    separate: bool = False
    point: bool = False
    """An edited number has its decimal point written."""
    blank_is_zero: bool = False

    @property
    def numeric(self) -> bool:
        return self.form not in ("text", "national", "graphic")


def _expand(text: str) -> str:
    """9(3) is 999."""
    if not re.fullmatch(r"(?:(?:CR|DB|[ABEGNPSVXZ90/,.+*$-])(?:\(\d{1,9}\))?)+", text):
        raise ValueError(f"{text[:40]} is not a picture that Tailrace knows")
    counts = [int(count) for count in re.findall(r"\((\d+)\)", text)]
    if 0 in counts or sum(counts) > MAX_RECORD_BYTES:
        raise ValueError(f"a picture repeats a symbol from 1 to {MAX_RECORD_BYTES:,} times")
    return re.sub(r"(.)\((\d+)\)", lambda match: match[1] * int(match[2]), text)


def _scale(symbols: str) -> int:
    """Of a picture of 9, P and V."""
    if re.fullmatch(r"V?P+9+", symbols):
        return len(symbols.lstrip("V"))
    if re.fullmatch(r"9+P+V?", symbols):
        return -symbols.count("P")
    if re.fullmatch(r"9+V?|9*V9+", symbols):
        return len(symbols.partition("V")[2])
    raise ValueError("its picture needs a 9, at most one V, and P only at one end of the digits")


def _edited(symbols: str, blank_is_zero: bool) -> Picture:
    size = len(symbols) - sum(map(symbols.count, "SVP"))
    match = re.fullmatch(r"S?([$+-]*[$+*Z9-]*(?:,[$+*Z9-]{3})*)(?:([.V])([*Z9]*))?(?:[+-]|CR|DB)?", symbols[:200])
    # A Z after the point is COBOL only if every digit is one. So the point of ZZZ.ZZ9 parts thousands.
    if not match or len(symbols) > 2 * MAX_DIGITS or not size or re.search(r"\.[Z*].*9", symbols):
        # A date, a decimal comma or an exponent: as text it is at least never wrong.
        return Picture("text", max(size, 1))
    scale = len(match[3] or "")
    digits = max(len(match[1].replace(",", "")) + scale, 1)
    blank_is_zero |= "9" not in symbols
    return Picture("edited", size, digits, scale, symbols[0] == "S", point=match[2] == ".", blank_is_zero=blank_is_zero)


def _binary_size(digits: int) -> int:
    if digits <= 4:
        return 2
    if digits <= 9:
        return 4
    if digits <= 18:
        return 8
    return math.ceil((digits * math.log2(10) + 1) / 8)


def read_picture(text: str, usage: str, leading: bool, separate: bool, blank_is_zero: bool) -> Picture:
    """Raises ValueError with the reason."""
    kind = USAGES[usage]
    if kind in ("float", "address"):
        if text:
            raise ValueError(f"{usage} takes no picture")
        if kind == "address":
            return Picture("binary", 4, 9)
        return Picture("float", 4 if usage == "COMP-1" else 8)
    if not text:
        raise ValueError("it has no PIC and no fields under it")
    symbols = _expand(text)
    plain = not symbols.removeprefix("S").strip("9VP")
    if not plain and kind != "display":
        raise ValueError(f"{usage} needs a picture of S, 9, V and P")
    if not symbols.strip("NGB") and symbols.strip("B"):
        return Picture("graphic" if "G" in symbols or usage == "DISPLAY-1" else "national", 2 * len(symbols))
    if usage in ("NATIONAL", "DISPLAY-1") or "N" in symbols or "G" in symbols:
        raise ValueError("double-byte fields need a picture of N or G alone")
    if "X" in symbols or "A" in symbols:
        if symbols.strip("XA9B0/"):
            raise ValueError("a picture with X or A cannot have a sign or a point")
        return Picture("text", len(symbols))
    if not plain:
        return _edited(symbols, blank_is_zero)
    if len(symbols.strip("SV")) - ("V" in symbols.strip("SV")) > MAX_DIGITS:
        raise ValueError(f"a number has at most {MAX_DIGITS} digits")
    digits = symbols.count("9")
    scale = _scale(symbols.removeprefix("S"))
    signed = symbols[0] == "S"
    if kind == "packed":
        return Picture("packed", digits // 2 + 1, digits, scale, signed)
    if kind == "binary":
        return Picture("binary", _binary_size(digits), digits, scale, signed)
    return Picture("zoned", digits + separate, digits, scale, signed, leading, separate, blank_is_zero=blank_is_zero)
