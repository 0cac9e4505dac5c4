"""Checks that a load's key is unique, which no table format does."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing

import duckdb
import pyarrow as pa

from tailrace.drivers.scratch import scratch_folder
from tailrace.formats import typed
from tailrace.model.destination import Destination
from tailrace.model.errors import BadRow, TableError, TailraceError
from tailrace.targets.lake.folder import Folder
from tailrace.targets.lake.journal import StoredColumn
from tailrace.targets.lake.tables.pending_table import BoundsOf, PendingTable
from tailrace.targets.lake.tables.snapshot import arrow_schema, read_file
from tailrace.targets.lake.values import spell

_MEMORY = "256MB"
"""Keys that need more go to the temporary folder."""


def require_unique_key(table: Destination, draft: PendingTable, folder: Folder, bounds_of: BoundsOf) -> None:
    if not table.key or not draft.files:
        return
    key = draft.select(table.key)
    try:
        with scratch_folder() as spill:
            config = {**typed.OFFLINE, "memory_limit": _MEMORY, "threads": 1, "temp_directory": str(spill)}
            with closing(duckdb.connect(config=config)) as scratch:
                for paths in _overlapping(list(draft.files), key[0], bounds_of):
                    if repeated := _repeated(scratch, folder, paths, key):
                        fix = "Give the table a `key` that is unique."
                        raise BadRow(f"{table.name}: duplicate key: several rows have ({repeated}).", fix)
    except (OSError, duckdb.IOException, duckdb.OutOfMemoryException) as error:
        message = f"Cannot check the key of {table.name} in {tempfile.gettempdir()}: {str(error).splitlines()[0]}"
        raise TableError(message, "Free some space there, or point TMPDIR at another disk.") from error


def _overlapping(paths: Sequence[str], column: StoredColumn, bounds_of: BoundsOf) -> list[list[str]]:
    """Groups the files so that no two groups share a value of the column. Rows in key order then need no disk."""
    ranges = []
    for path in paths:
        bounds = bounds_of(path, column)
        if bounds is None:
            return [list(paths)]
        ranges.append((*bounds, path))
    groups: list[list[str]] = []
    reach = None
    for low, high, path in sorted(ranges):
        if reach is None or low > reach:
            groups.append([])
            reach = high
        groups[-1].append(path)
        reach = max(reach, high)
    return groups


def _repeated(
    scratch: duckdb.DuckDBPyConnection, folder: Folder, paths: Sequence[str], key: Sequence[StoredColumn]
) -> str:
    """Returns one key that these files have twice, as a message names it, or an empty string."""
    schema = arrow_schema(key)
    names = [f"c{index}" for index in range(len(key))]
    failures = []

    def batches() -> Iterator[pa.RecordBatch]:
        try:
            for path in paths:
                for rows in read_file(folder, path, key):
                    yield from rows.rename_columns(names).to_batches()
        except TailraceError as error:
            # Raised through DuckDB, it would lose its kind.
            failures.append(error)

    reader = pa.RecordBatchReader.from_batches(pa.schema(zip(names, schema.types, strict=True)), batches())
    columns = ", ".join(names)
    counted = scratch.from_arrow(reader).aggregate(f"{columns}, count(*) AS copies", columns)
    found = counted.filter("copies > 1").project(columns).limit(1).to_arrow_table()
    if failures:
        raise failures[0]
    if not found.num_rows:
        return ""
    cells = []
    for column, values, type_ in zip(key, found.columns, schema.types, strict=True):
        text = spell(values.combine_chunks().cast(type_), column.type)[0].as_py()
        cells.append(f"{column.name}={'NULL' if text is None else text[:80]}")
    return ", ".join(cells)
