"""How a statement reads rows from its array parameters."""

from collections.abc import Sequence

from tailrace.model.schema import Kind
from tailrace.targets.sql.dialect import StoredColumn
from tailrace.targets.sql.stage import parsed_relation


def staged(columns: Sequence[StoredColumn]) -> str:
    """See `Dialect.staged`."""
    # In the select list, unnest streams. In FROM it would first store every row.
    texts = ", ".join(f"unnest(${index + 1}) AS c{index}" for index in range(len(columns)))
    return parsed_relation(f"(SELECT {texts}) stage", columns, _parse)


def _parse(text: str, column: StoredColumn) -> str:
    # With its scale a number reads as it will be stored, and too large a one still fails.
    scaled = (column.type.element or column.type).kind is Kind.DECIMAL and column.declared.startswith("numeric")
    return f"CAST({text} AS {column.declared if scaled else column.base})"
