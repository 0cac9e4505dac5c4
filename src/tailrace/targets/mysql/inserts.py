"""Spells rows as extended INSERT statements, a column at a time.

LOAD DATA LOCAL is off by default in MySQL 8, and turns every error into a warning and a changed value.
"""

import re
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc
from pymysql.constants import COMMAND

from tailrace.drivers.mysql.connection import Connection
from tailrace.drivers.mysql.text import contents, joined
from tailrace.model.errors import BadRow
from tailrace.model.schema import Kind
from tailrace.targets.mysql.alike import AlikeColumns
from tailrace.targets.mysql.documents import with_decimals
from tailrace.targets.mysql.sending import Outcomes, exchange, pieces
from tailrace.targets.relational.catalog import StoredColumn

_BACKSLASH = ord("\\")
_QUOTE = ord("'")


def insert(
    connection: Connection, head: str, columns: Sequence[StoredColumn], arrays: Sequence[pa.Array], limit: int
) -> Outcomes:
    """`head` ends with VALUES, and `limit` is the server's max_allowed_packet."""
    alike = AlikeColumns(columns)

    def encode(some: list[pa.Array]) -> pa.Array:
        count = len(some[0])
        cells = list(some)
        for places, spelled in alike.converted(some, constants):
            for index, place in enumerate(places):
                cells[place] = spelled.slice(index * count, count)
        return joined("(", pc.binary_join_element_wise(*cells, pa.scalar(",", pa.string())), "),")

    prefix = head.encode()
    statements = (prefix + piece[:-1] for piece in pieces(arrays, encode, len(prefix), limit))
    return exchange(connection, COMMAND.COM_QUERY, statements)


def acceptable(values: pa.Array, column: StoredColumn) -> pa.Array:
    """Returns canonical text as the server spells it, and bytes as bare hexadecimal digits."""
    match column.type.kind:
        case Kind.BOOL:
            return pc.replace_substring(pc.replace_substring(values, "t", "1"), "f", "0")
        case Kind.TIMESTAMPTZ:
            return pc.replace_substring(values, "+00", "")
        case Kind.BINARY:
            return pc.ascii_ltrim(values, "\\x")
        case Kind.FLOAT if column.type.precision == 32:
            # The server reads a double first, and finds the largest float's shortest spelling out of range.
            return values.cast(pa.float32()).cast(pa.float64()).cast(pa.string())
    return values


def constants(values: pa.Array, column: StoredColumn) -> pa.Array:
    """Whatever a value holds, it stays between its quotes."""
    opening = "X'" if column.type.kind is Kind.BINARY else "'"
    closing = "'"
    given = acceptable(values, column)
    values = given
    data = contents(values)
    if column.declared.startswith(("bit", "year")):
        # As text they would be bytes, and '0' the year 2000.
        opening = "CAST('"
        closing = "' AS UNSIGNED)"
        if pc.any(pc.starts_with(values, "-")).as_py():
            raise BadRow(f"column {column.name} cannot hold a negative number")
    if (data == _BACKSLASH).any():
        values = pc.replace_substring(values, "\\", "\\\\")
    if (data == _QUOTE).any():
        values = pc.replace_substring(values, "'", "''")
    spelled = joined(opening, values, closing).fill_null("NULL")
    return with_decimals(given, spelled) if column.declared == "json" else spelled


def error_values(values: pa.Array, column: StoredColumn) -> int:
    """Counts the empty texts that a lenient source stored in an ENUM in place of a wrong label."""
    if not column.declared.startswith("enum(") or "" in re.findall(r"'((?:[^']|'')*)'", column.declared):
        return 0
    return int(pc.sum(pc.equal(pc.binary_length(values), 0), min_count=0).as_py())
