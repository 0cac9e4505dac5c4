"""Has the server compress large values with lz4. Its own pglz takes most of the time of writing them."""

from collections.abc import Mapping

import pyarrow as pa
import pyarrow.compute as pc

from tailrace.drivers.postgres.connection import literal, quote
from tailrace.model.schema import TableName

END_LZ4 = "SELECT set_config(name, NULL, true) FROM pg_settings WHERE name = 'default_toast_compression'"

_LARGE_ROW_BYTES = 8_000
_LEAST_BYTES = 1 << 20
_PLAIN_IN_INDEX_BYTES = 500
"""An index compresses longer values too, and one that fits there with pglz may not fit with lz4."""


def start_lz4(table: TableName, cells: Mapping[str, pa.Array]) -> str | None:
    """Returns a statement to run before these new rows are written, if they are large.

    It does nothing where somebody has chosen a method, or where a long value might reach an index. A table with no
    index may be a load's, which gets them later. Partitions may have indexes of their own.
    """
    count = len(next(iter(cells.values())))
    size = sum(values.get_total_buffer_size() for values in cells.values())
    if size < max(_LEAST_BYTES, count * _LARGE_ROW_BYTES):
        return None
    short = ", ".join(literal(name) for name, values in cells.items() if _longest(values) <= _PLAIN_IN_INDEX_BYTES)
    return f"""
        SELECT set_config(name, 'lz4', true) FROM pg_settings
        WHERE name = 'default_toast_compression' AND source = 'default' AND 'lz4' = ANY (enumvals) AND (
            SELECT bool_and(relkind = 'r' AND coalesce(attname = ANY (ARRAY[{short}]::name[]), false))
            FROM pg_index JOIN pg_class ON pg_class.oid = indrelid
            CROSS JOIN unnest(indkey::int2[]) number
            LEFT JOIN pg_attribute ON attrelid = indrelid AND attnum = number
            WHERE indrelid = {literal(quote(*table))}::regclass)"""


def _longest(values: pa.Array) -> int:
    return int(pc.max(pc.binary_length(values)).as_py() or 0)
