"""What several sources work out from a table's columns."""

import hashlib
from collections.abc import Sequence

from tailrace.model.schema import Column, Table


def signature_of(columns: Sequence[Column]) -> str:
    """Returns a `Table.signature` from names and types. Targets store it, so it must never be worked out otherwise."""
    layout = [(column.name, str(column.type)) for column in columns]
    return hashlib.sha256(repr(layout).encode()).hexdigest()[:16]


def columns_named(table: Table, names: Sequence[str]) -> list[Column]:
    """Returns them in the order of the names."""
    known = {column.name: column for column in table.columns}
    return [known[name] for name in names]
