"""Plain files: each cycle adds its change rows to each table's folder."""

import re
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import pyarrow as pa

from tailrace.model.batch import Batch
from tailrace.model.connector import Endpoint
from tailrace.model.destination import Destination, Evolution, Mode
from tailrace.model.errors import Problem, TableError
from tailrace.model.failpoints import failpoint
from tailrace.model.purge import Purge
from tailrace.model.schema import TableName
from tailrace.model.target import Care, Cycle, Written
from tailrace.targets.lake.decodings import decode
from tailrace.targets.lake.encodings import avro_name, encoding
from tailrace.targets.lake.folder import table_path
from tailrace.targets.lake.journal import Entry, Move, Work
from tailrace.targets.lake.purge import purged_file
from tailrace.targets.lake.staging import RowBuffer, limit_memory
from tailrace.targets.lake.target import FILE_NAME, LakeCycle, LakeTarget
from tailrace.targets.lake.values import Screen

_WRITERS = 2


class PlainTarget(LakeTarget):
    modes = (Mode.CHANGES,)
    comparable = False
    fills_missing = False

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        self.encoding = encoding(endpoint.options.format, endpoint.options.escape_formulas)
        self._escapes_formulas: bool = endpoint.options.escape_formulas

    def holds_impossible_dates(self, table: Destination) -> bool:
        return self.encoding.suffix not in ("avro", "parquet")

    def check(self, tables: Sequence[Destination]) -> list[Problem]:
        problems = super().check(tables)
        for table in tables:
            if error := self._clash(table):
                problems.append(Problem(error.message, error.fix, table=str(table.name)))
        return problems

    def _clash(self, table: Destination) -> TableError | None:
        if self.encoding.suffix == "avro":
            names = Counter(avro_name(column.name) for column in table.all_columns)
            name, count = names.most_common(1)[0]
            if count > 1:
                return TableError(f"Two columns of {table.name} would be named {name} in Avro.", "`rename` one.")
        return None

    def has_rows(self, table: TableName) -> bool:
        return bool(self.folder.names(table_path(table)))

    def deliver(self, entry: Entry) -> set[TableName]:
        """After a crash, staged files may have been deleted. Once there is a manifest, so may published ones."""
        work = entry.work
        if not entry.is_inherited or not work.record or self.manifest(work.record.id):
            return set()
        folders = {move.path.rpartition("/")[0] for move in work.moves if not self.folder.exists(move.path)}
        tables = (state.destination.name for state in entry.checkpoint.tables.values() if state.destination)
        return {table for table in tables if table_path(table) in folders}

    def evolve(self, evolution: Evolution) -> None:
        """Each file names its own columns, and earlier files stay as they are."""
        self.journal.require_owner()
        if error := self._clash(evolution.new):
            raise error

    def purge_files(self, purge: Purge) -> None:
        folder = table_path(purge.table.name)
        for name in self.folder.names(folder):
            if found := re.fullmatch(FILE_NAME, name):
                # Another journal's files are from before ours began, whatever their numbers.
                cycle_id = int(found["cycle"]) if found["journal"] == self.journal.last.journal else 0
                if cycle_id <= purge.through_cycle:
                    self._purge_file(f"{folder}/{name}", found["suffix"], purge, cycle_id)

    def _purge_file(self, path: str, suffix: str, purge: Purge, cycle_id: int) -> None:
        """The file keeps its name and its rows, so its cycle's manifest stays true."""
        content = self.folder.read(path)
        if content is None:
            return
        try:
            file = decode(suffix, content)
        except (ValueError, LookupError, TypeError, AttributeError, EOFError, OSError):
            message = f"{self.folder.storage.url}/{path} is not as Tailrace wrote it, so it cannot be purged."
            raise TableError(message, "Delete it, or move it away.") from None
        writer = encoding("json" if suffix == "jsonl" else suffix, escape_formulas=False)
        escaped = self._escapes_formulas and suffix == "csv"
        rows, columns = purged_file(file, purge, cycle_id, writer.typed, escaped)
        if rows.equals(file[0]):
            return
        staging = self.staging()
        try:
            with staging.writing() as (staged, stream):
                writer.write(stream, rows, columns)
            self.journal.require_owner()
            # A reader that has taken the file away meanwhile must not be given its rows twice.
            if self.folder.exists(path):
                self.folder.move(staged, path)
        finally:
            staging.discard()
        failpoint("purge.files")

    def begin(self, cycle_id: int) -> Cycle:
        return PlainCycle(self, cycle_id)


class PlainCycle(LakeCycle):
    def __init__(self, target: PlainTarget, cycle_id: int) -> None:
        super().__init__(target, cycle_id)
        self._encoding = target.encoding
        self._buffers: dict[Destination, RowBuffer] = {}
        self._moves: list[Future[Move]] = []
        self._writers = ThreadPoolExecutor(_WRITERS)

    def write(self, table: Destination, batch: Batch, care: Care) -> Written:
        screen = Screen(table, care.isolate, self._encoding.typed)
        rows = screen.changes(batch, self.id, care.first_seq)
        buffer = self._buffers.setdefault(table, RowBuffer(partial(self._start, table)))
        buffer.add(rows)
        limit_memory(self._buffers.values())
        return Written(rows.num_rows, screen.rejected)

    def _start(self, table: Destination, rows: pa.Table) -> None:
        """Has another thread encode and send a file while the next rows are converted."""
        if len(self._moves) >= _WRITERS:
            self._moves[-_WRITERS].result()
        self._moves.append(self._writers.submit(self._stage, table, rows, len(self._moves)))

    def _stage(self, table: Destination, rows: pa.Table, part: int) -> Move:
        with self.stagings[0].writing() as (staged, stream):
            self._encoding.write(stream, rows, table.all_columns)
        return Move(staged, f"{table_path(table.name)}/{self.file_name(part, self._encoding.suffix)}", rows.num_rows)

    def finish(self) -> Work:
        for buffer in self._buffers.values():
            buffer.flush()
        self._writers.shutdown()
        return Work(tuple(move.result() for move in self._moves))

    def abort(self) -> None:
        self._writers.shutdown()
        super().abort()
