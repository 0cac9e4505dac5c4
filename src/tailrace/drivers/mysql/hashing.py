"""How MySQL and MariaDB hash a row, in the spellings of `rows`. Floats keep the server's own, which loses no digit."""

from collections.abc import Sequence

from tailrace.drivers.mysql.rows import exact_number, stored_charset
from tailrace.formats.digests import HashGrammar, escaped
from tailrace.model.digests import NULL, SEPARATOR
from tailrace.model.schema import Kind, Type


class MySQLHashing(HashGrammar):
    fence = "LIMIT 18446744073709551615"

    def cell(self, value: str, type_: Type) -> str:
        # A text longer than max_allowed_packet comes out as NULL, which must not pass for the cell's own NULL.
        # IS NULL can take a zero date for NULL, and a vector allows no <=>.
        test = "IS NULL" if type_.kind is Kind.BINARY else "<=> NULL"
        return f"CASE WHEN {value} {test} THEN _binary'{NULL}' ELSE CAST({_text(value, type_)} AS BINARY) END"

    def hash(self, cells: Sequence[str]) -> str:
        text = f", '{SEPARATOR}', ".join(cells)
        return f"CAST(CONV(LEFT(SHA2(CONCAT({text}), 256), 16), 16, 10) AS UNSIGNED)"


def _text(value: str, type_: Type) -> str:
    match type_.kind:
        case Kind.INT | Kind.DECIMAL | Kind.FLOAT:
            return exact_number(value, type_)
        case Kind.BOOL:
            return f"CASE {value} WHEN 1 THEN 't' WHEN 0 THEN 'f' ELSE CAST({value} AS CHAR) END"
        case Kind.BINARY:
            return f"CONCAT(X'5c78', LOWER(HEX({value})))"
        case Kind.DATE:
            return value
        case Kind.TIMESTAMP | Kind.TIME | Kind.INTERVAL:
            return _without_trailing_zeros(value, type_)
        case Kind.TIMESTAMPTZ:
            return f"CONCAT({_without_trailing_zeros(value, type_)}, '+00')"
    converted = f"CONVERT({value} USING utf8mb4)"
    text = escaped(f"CAST({converted} AS BINARY)")
    if charset := stored_charset(type_):
        # The server converts bytes that are no character to a question mark.
        is_exact = f"CAST(CONVERT({converted} USING {charset}) AS BINARY) = CAST({value} AS BINARY)"
        return f"CASE WHEN {is_exact} THEN {text} END"
    return text


def _without_trailing_zeros(value: str, type_: Type) -> str:
    text = f"CAST({value} AS CHAR)"
    if "(" not in str(type_) or "(0)" in str(type_):
        return text
    return f"TRIM(TRAILING '.' FROM TRIM(TRAILING '0' FROM {text}))"
