"""Spells rows as extended INSERT statements, a column at a time.

LOAD DATA LOCAL is off by default in MySQL 8, and turns every error into a warning and a changed value.
"""

import re
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tailrace.drivers.mysql_text import joined
from tailrace.drivers.mysql_types import family
from tailrace.model.errors import BadRow
from tailrace.model.schema import Kind
from tailrace.targets.mysql.documents import with_decimals
from tailrace.targets.sql.stored import StoredColumn

_STATEMENT_BYTES = 1 << 20
_BACKSLASH, _QUOTE = b"\\'"


def _bytes(values: pa.Array) -> np.ndarray:
    _, offsets, data = values.buffers()
    bounds = np.frombuffer(offsets, np.int32, len(values) + 1, 4 * values.offset)
    return np.frombuffer(data or b"", np.uint8)[bounds[0] : bounds[-1]]


def constants(values: pa.Array, column: StoredColumn) -> pa.Array:
    """Whatever a value holds, it stays between its quotes."""
    opening, closing = "'", "'"
    match column.type.kind:
        case Kind.BOOL:
            values = pc.replace_substring(pc.replace_substring(values, "t", "1"), "f", "0")
        case Kind.TIMESTAMPTZ:
            values = pc.replace_substring(values, "+00", "")
        case Kind.BINARY:
            opening, values = "X'", pc.replace_substring_regex(values, r"^\\x", "")
        case Kind.FLOAT if column.type.precision == 32:
            # The server reads a double first, and finds the largest float's shortest spelling out of range.
            values = values.cast(pa.float32()).cast(pa.float64()).cast(pa.string())
        case _ if family(column.type) in ("bit", "year"):
            opening, closing = "CAST('", "' AS UNSIGNED)"  # As text they would be bytes, and '0' the year 2000.
    given, data = values, _bytes(values)
    if (data == _BACKSLASH).any():
        values = pc.replace_substring(values, "\\", "\\\\")
    if (data == _QUOTE).any():
        values = pc.replace_substring(values, "'", "''")
    spelled = joined(opening, values, closing).fill_null("NULL")
    return with_decimals(given, spelled) if column.declared == "json" else spelled


def error_values(values: pa.Array, column: StoredColumn) -> int:
    """How many are the empty text that a lenient source stored in an ENUM in place of a wrong label."""
    if not column.declared.startswith("enum(") or "" in re.findall(r"'((?:[^']|'')*)'", column.declared):
        return 0
    return int(pc.sum(pc.equal(pc.binary_length(values), 0), min_count=0).as_py())


def statements(head: str, columns: Sequence[StoredColumn], arrays: Sequence[pa.Array], limit: int) -> Iterator[bytes]:
    """`head` ends with VALUES, and `limit` is the server's max_allowed_packet."""
    cells = pc.binary_join_element_wise(*map(constants, arrays, columns), pa.scalar(",", pa.string()))
    rows = joined("(", cells, "),")
    _, offsets, data = rows.buffers()
    bounds, text, start = np.frombuffer(offsets, np.int32, len(rows) + 1), memoryview(data or b""), 0
    prefix = head.encode()
    room = limit - len(prefix) - 16
    while start < len(rows):
        reach = int(bounds[start]) + min(_STATEMENT_BYTES, room)
        end = max(int(np.searchsorted(bounds, reach, "right")) - 1, start + 1)
        if (size := int(bounds[end] - bounds[start])) > room:
            raise BadRow(f"the row takes {size:,} bytes as SQL; raise the target's max_allowed_packet from {limit:,}")
        yield prefix + text[bounds[start] : bounds[end] - 1]
        start = end
