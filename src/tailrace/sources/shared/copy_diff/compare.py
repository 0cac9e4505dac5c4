"""One copy of a table as an Arrow file, and the changes between two copies, found in bounded memory."""

import os
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tailrace.drivers.interrupts import Interrupter
from tailrace.formats import typed
from tailrace.model.batch import Indices, Op, Rows
from tailrace.model.errors import TableError
from tailrace.model.source import CHUNK_BYTES

_MEMORY = "256MB"
_OUTLINE = pa.schema({"k": pa.binary(), "hash": pa.binary(), "size": pa.int64(), "line": pa.int64()})
"""Precedes a copy's own columns. Only these are joined, so the width of the rows costs no memory."""


@contextmanager
def _writing(path: Path, schema: pa.Schema) -> Iterator[pa.RecordBatchFileWriter]:
    with path.open("wb") as file:
        with pa.ipc.new_file(file, schema) as writer:
            yield writer
        file.flush()
        os.fsync(file.fileno())


def _texts(count: int) -> list[pa.Field]:
    return [pa.field(f"c{index}", pa.string()) for index in range(count)]


def _cuts(sizes: Indices) -> Iterator[Indices]:
    """Runs of row numbers, each of about a chunk's bytes."""
    chunks = np.cumsum(sizes) // (CHUNK_BYTES // 2)
    yield from filter(len, np.split(np.arange(len(sizes)), np.flatnonzero(np.diff(chunks)) + 1))


def write_copy(path: Path, pieces: Iterable[Rows], columns: Sequence[str], key: Sequence[str]) -> int:
    """Returns the number of rows."""
    count = 0
    schema = pa.schema([*_OUTLINE, *_texts(len(columns))])
    with _writing(path, schema) as writer:
        for rows in filter(len, pieces):
            whole = rows.encode(columns)
            hashes = typed.evaluate("SELECT unhex(md5(c0)) FROM rows", rows=typed.numbered([whole]))[0].combine_chunks()
            sizes = pc.binary_length(whole).to_numpy().astype(np.int64) + 4 * len(columns)
            outline = [rows.encode(key) if key else hashes, hashes, sizes, np.arange(count, count + len(rows))]
            batch = pa.record_batch([*outline, *map(rows.column, columns)], schema=schema)
            for cut in _cuts(sizes):
                writer.write_batch(batch.slice(cut[0], len(cut)))
            count += len(rows)
    return count


def read_piece(path: Path, index: int) -> pa.RecordBatch | None:
    """None past the last piece. Its memory is mapped for as long as it is referred to."""
    with pa.memory_map(str(path)) as file:
        reader = pa.ipc.open_file(file)
        return reader.get_batch(index) if index < reader.num_record_batches else None


def _pieces(path: Path) -> Iterator[pa.RecordBatch]:
    index = 0
    while (piece := read_piece(path, index)) is not None:
        yield piece
        index += 1


def read_copy(path: Path, columns: Sequence[str]) -> Iterator[Rows]:
    for piece in _pieces(path):
        yield Rows(piece.num_rows, dict(zip(columns, piece.columns[len(_OUTLINE) :], strict=True)))


def split_changes(piece: pa.RecordBatch, columns: Sequence[str]) -> tuple[Indices, Rows, Rows]:
    """The operations, old rows and new rows of a piece that `write_changes` wrote."""
    # Taken, so that a batch does not count, or keep mapped, the whole file.
    piece = piece.take(np.arange(piece.num_rows))
    width = len(columns)
    old = dict(zip(columns, piece.columns[1 : 1 + width], strict=True))
    new = dict(zip(columns, piece.columns[1 + width :], strict=True))
    return piece[0].to_numpy(), Rows(piece.num_rows, old), Rows(piece.num_rows, new)


class _Lookup:
    """Finds a copy's rows by their number."""

    def __init__(self, path: Path, width: int) -> None:
        self._path = path
        self._blank = pa.record_batch([[None]] * width, schema=pa.schema(_texts(width)))
        self._starts = np.cumsum([0, *(piece.num_rows for piece in _pieces(path))])

    def take(self, lines: Indices) -> list[pa.Array]:
        """Row -1 is all NULL."""
        order = np.argsort(lines, kind="stable")
        ordered = lines[order]
        bounds = np.searchsorted(ordered, self._starts)
        parts = [self._blank.take(np.zeros(bounds[0], np.int64))]
        for index in np.flatnonzero(np.diff(bounds)).tolist():
            piece = read_piece(self._path, index)
            assert piece is not None
            wanted = ordered[bounds[index] : bounds[index + 1]] - self._starts[index]
            parts.append(piece.select(self._blank.schema.names).take(wanted))
        columns: list[pa.Array] = pa.concat_batches(parts).take(np.argsort(order)).columns
        return columns


@contextmanager
def _scratch(interrupter: Interrupter, **copies: Path) -> Iterator[duckdb.DuckDBPyConnection]:
    """Each copy's outline can be scanned once."""
    folder = next(iter(copies.values())).parent
    with tempfile.TemporaryDirectory(prefix="scratch-", dir=folder) as place:
        config = {**typed.OFFLINE, "memory_limit": _MEMORY, "threads": 1, "temp_directory": place}
        try:
            with closing(duckdb.connect(config=config)) as scratch, interrupter.cancelling(scratch.interrupt):
                for name, path in copies.items():
                    outlines = (piece.select(_OUTLINE.names) for piece in _pieces(path))
                    scratch.register(name, pa.RecordBatchReader.from_batches(_OUTLINE, outlines))
                yield scratch
        except (duckdb.IOException, duckdb.OutOfMemoryException) as error:
            raise OSError(0, str(error).splitlines()[0]) from error


def refuse_repeated_keys(path: Path, key: Sequence[str], interrupter: Interrupter) -> None:
    with _scratch(interrupter, rows=path) as scratch:
        query = "SELECT min(line), max(line) FROM rows GROUP BY k HAVING count(*) > 1 ORDER BY 1 LIMIT 1"
        found = scratch.execute(query).fetchone()
    if found:
        # The task may mask the key, which a source cannot know, so the rows are named by their numbers.
        message = f"Rows {found[0] + 1:,} and {found[1] + 1:,} have the same key ({', '.join(key)})."
        raise TableError(message, "Remove one of them, or choose a key that is unique.")


def write_changes(path: Path, old: Path, new: Path, width: int, keyed: bool, interrupter: Interrupter) -> Counter[Op]:
    """Deletes first, then updates and inserts in the new copy's order. Equal rows without a key are counted."""
    rank = "1" if keyed else "row_number() OVER (PARTITION BY k ORDER BY line)"
    query = f"""SELECT coalesce(o.line, -1), coalesce(n.line, -1), coalesce(o.size, 0) + coalesce(n.size, 0)
                FROM (SELECT *, {rank} AS nth FROM earlier) o
                FULL JOIN (SELECT *, {rank} AS nth FROM later) n USING (k, nth)
                WHERE o.hash IS DISTINCT FROM n.hash ORDER BY 2, 1"""
    schema = pa.schema([pa.field("op", pa.uint8()), *_texts(2 * width)])
    before = _Lookup(old, width)
    after = _Lookup(new, width)
    counts = Counter[Op]()
    with _scratch(interrupter, earlier=old, later=new) as scratch, _writing(path, schema) as writer:
        for pairs in scratch.sql(query).to_arrow_reader(200_000):
            was, now, sizes = (column.to_numpy() for column in pairs.columns)
            ops = np.where(now < 0, Op.DELETE, np.where(was < 0, Op.INSERT, Op.UPDATE)).astype(np.uint8)
            counts.update({op: int((ops == op).sum()) for op in (Op.INSERT, Op.UPDATE, Op.DELETE)})
            for cut in _cuts(sizes):
                interrupter.check()
                writer.write_batch(pa.record_batch([ops[cut], *before.take(was[cut]), *after.take(now[cut])], schema))
    return counts
