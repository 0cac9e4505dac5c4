"""The reusable part of a source that has no log: it compares each new copy of a table with the last.

Subclass `CopySource`, take options derived from `options.CopyOptions`, and write:

    identity()                  as for any source; it also names the local folder
    catalog()                   the tables now; `key` if a table has one, else it is compared as a multiset
    read_copy(table, columns)   one consistent copy, as pieces of canonical text
    version(table)              optional: saves reading a table that has not changed
    check(needs)                optional: what keeps a table from being copied

All else of `Source` is done here. Call `super().close()` if you add to it. A read that can wait for long should do
so inside `self.interrupter.cancelling`, as closing waits for it.

- Copies and unreleased changes are kept under TAILRACE_HOME. The copies found in one look are one transaction.
- A copy that raises `TableError`, repeats a key or deletes more than `max_deletes` is refused: its table is
  suspended, keeps its rows, and resumes by itself with the next good copy. The other tables go on.
- A position carries each copy's row count and version. So on an empty disk an unchanged table just goes on, one
  that has shrunk too much is still refused, and any other is stale, which makes the engine mend it.

In the conformance suite such a source lacks EVERY_CHANGE, FOOTPRINT, LOSE_LOG and both LOCATE capabilities.
"""

import hashlib
import shutil
import threading
import time
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import cached_property

import pyarrow as pa
from filelock import Timeout

from tailrace.drivers.interrupts import AGAIN_SECONDS, Interrupter
from tailrace.model.batch import Op, Rows
from tailrace.model.connector import Endpoint
from tailrace.model.errors import Gap, Problem, Stale, TableError, TailraceError, Transient
from tailrace.model.local import root
from tailrace.model.position import Position
from tailrace.model.schema import Table
from tailrace.model.source import LogHealth, Need, Snapshot, Source, Stream
from tailrace.sources.shared.copy_diff import compare
from tailrace.sources.shared.copy_diff.log import Changes, Copy, Entry, Index, Log, remembered, time_of
from tailrace.sources.shared.copy_diff.options import CopyOptions
from tailrace.sources.shared.copy_diff.stream import CopySnapshot, CopyStream, Look

FEW_ROWS = 3
"""So many deletes are never a mass, unless they empty the table."""
_PATIENCE_SECONDS = 15


class Unfinished(Transient):
    """From `version` or `read_copy`: the table's next copy is still being written. The last one stands meanwhile."""


def _digest(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:20]


def _form(table: Table, columns: Sequence[str]) -> str:
    types = {column.name: str(column.type) for column in table.columns}
    return _digest([(name, types.get(name)) for name in columns], table.layout, table.key, table.signature)


def _asked(need: Need) -> Copy:
    """The task's own `key` pairs the rows of a table that has none."""
    key = need.table.key or need.key
    return Copy(0, columns=tuple(name for name in need.table.layout if name in (*need.columns, *key)), key=key)


class CopySource(Source):
    def __init__(self, endpoint: Endpoint) -> None:
        self._task = endpoint.task
        self._copy_options: CopyOptions = endpoint.options
        self._wanted: dict[str, Copy] | None = None
        self._refusals: dict[str, tuple[str, float]] = {}
        """The version last refused, and when. Not stored, so that a restart with other options tries again."""
        self.interrupter = Interrupter()
        self._looks: list[Look] = []
        self._starting = threading.Lock()
        self._editor = threading.RLock()

    @abstractmethod
    def catalog(self) -> list[Table]:
        """Called every few seconds."""

    @abstractmethod
    def read_copy(self, table: Table, columns: Sequence[str]) -> Iterator[Rows]:
        """Raises `TableError` for a bad copy, and `Stale` if `table` no longer describes it."""

    def version(self, table: Table) -> str:
        """Differs whenever the rows may, and is the same on every machine. Empty means that only a copy can tell."""
        return ""

    def check(self, needs: Sequence[Need]) -> list[Problem]:
        return []

    @cached_property
    def _log(self) -> Log:
        return Log(root() / "copies" / f"{self._task}-{_digest(self.identity())[:8]}")

    def tables(self) -> list[Table]:
        """A refusal shows in the fingerprint, which makes the engine call `prepare` and learn of it."""
        refusals = {table: {"refused": message} for table, (message, _) in self._log.read().refused.items()}
        return [
            replace(table, whole_before=True, fingerprint=table.fingerprint | refusals.get(table.id, {}))
            for table in self.catalog()
        ]

    def prepare(self, needs: Sequence[Need], alter: bool) -> list[Problem]:
        problems = self.check(needs)
        blocked = {problem.table for problem in problems if not problem.warning}
        if None in blocked:
            return problems
        ready = [need for need in needs if str(need.table.name) not in blocked]
        self._wanted = {need.table.id: _asked(need) for need in ready}
        with self._refreshed(patient=True, every=False) as index:
            found = [(str(need.table.name), index.refused.get(need.table.id)) for need in ready]
        return problems + [Problem(*refusal, table=name) for name, refusal in found if refusal]

    def kept_position(self) -> Position | None:
        entries = self._log.read().entries
        return entries[0].position if entries else None

    def start_afresh(self) -> None:
        with self._editing() as index:
            index.copies = {table: copy for table, copy in index.copies.items() if table not in index.refused}
            index.append({})
            del index.entries[:-1]
            self._refusals.clear()

    def head(self) -> Position:
        with self._refreshed(patient=True) as index:
            return index.head

    def snapshot(self) -> Snapshot:
        with self._refreshed() as index:
            return CopySnapshot(self._log, index, _form)

    def changes(self, after: Position) -> Stream:
        if self._log.read().find(after) is None:
            self._adopt(after)
        return CopyStream(self._log, after, self._begin_look, self.interrupter, self._copy_options.poll)

    def _begin_look(self) -> Look:
        def refresh() -> None:
            with self._refreshed():
                pass

        with self._starting:
            self.interrupter.check()
            look = Look(refresh)
            look.start()
            self._looks = [*filter(Look.is_alive, self._looks), look]
        return look

    def health(self, captured: Position) -> LogHealth:
        index = self._log.read()
        facts = {"copies kept in": str(self._log.folder)}
        if index.entries:
            facts["last new copy"] = f"{datetime.fromtimestamp(time_of(index.head) / 1e6, UTC):%Y-%m-%d %H:%M:%S} UTC"
        return LogHealth(obstacle=next((Problem(*refusal) for refusal in index.refused.values()), None), facts=facts)

    def drop(self) -> list[str]:
        if not self._log.folder.exists():
            return []
        shutil.rmtree(self._log.folder)
        return [f"the copies in {self._log.folder}"]

    def close(self) -> None:
        """Once it returns, no thread takes a copy."""
        with self._starting:
            self.interrupter.interrupt()
        for look in self._looks:
            self.interrupter.end(look)
        while not self._editor.acquire(timeout=AGAIN_SECONDS):
            self.interrupter.interrupt()
        self._editor.release()

    def _lock_log(self, held: ExitStack) -> Index:
        """Another thread or process may have it for as long as a copy takes."""
        while not self._editor.acquire(timeout=AGAIN_SECONDS):
            self.interrupter.check()
        held.callback(self._editor.release)
        while True:
            self.interrupter.check()
            with suppress(Timeout):
                return held.enter_context(self._log.editing(AGAIN_SECONDS))

    @contextmanager
    def _editing(self) -> Iterator[Index]:
        try:
            with ExitStack() as held:
                yield self._lock_log(held)
        except OSError as error:
            message = f"Cannot keep copies in {self._log.folder}: {error.strerror or error}."
            raise Transient(message, "Free some space there, or point TAILRACE_HOME at another disk.") from error

    @contextmanager
    def _refreshed(self, patient: bool = False, every: bool = True) -> Iterator[Index]:
        """With new copies of `every` table, or of those that lack one. If `patient`, waits for unfinished ones."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while True:
            with self._editing() as index:
                unfinished = self._look(index, every)
                if not (unfinished and patient):
                    yield index
                    return
            if time.monotonic() > deadline:
                raise unfinished
            self.interrupter.check(0.2)

    def _look(self, index: Index, every: bool) -> Unfinished | None:
        kept = {table: copy for table, copy in index.copies.items() if copy.file}
        wanted = kept if self._wanted is None else self._wanted
        for gone in kept.keys() - wanted.keys():
            index.copies[gone] = Copy(kept[gone].rows, kept[gone].version)
        index.refused = {table: refusal for table, refusal in index.refused.items() if table in wanted}
        before = dict(index.copies)
        changes = {}
        unfinished = None
        for table in self.catalog():
            if table.id not in wanted:
                continue
            self.interrupter.check()
            asked = wanted[table.id]
            if not set(asked.columns) <= set(table.layout):
                continue  # It was altered, so the engine will call `prepare` again.
            blank = Copy(0, columns=asked.columns, key=asked.key, form=_form(table, asked.columns))
            try:
                if found := self._take(index, table, blank, every):
                    changes[table.id] = found
            except Unfinished as error:
                unfinished = error
            except Stale as error:
                unfinished = Unfinished(error.message)
        if changes or index.copies != before:
            index.append(changes)
        return unfinished

    def _take(self, index: Index, table: Table, new: Copy, every: bool) -> Changes | None:
        last = index.copies.get(table.id)
        version = ""
        found = None
        alike = last is not None and (last.form, last.key) == (new.form, new.key)
        usable = last if last and alike and (self._log.folder / last.file).is_file() else None
        if usable and not every and table.id not in index.refused:
            return None
        try:
            if told := self.version(table):
                version = _digest(told, new.form)
            tried, when = self._refusals.get(table.id, (None, 0))
            recent = version or (not every and time.monotonic() - when < self._copy_options.poll)
            if table.id in index.refused and tried == version and recent:
                return None
            if not (usable and version and usable.version == version):
                index.copies[table.id], found = self._compare(table, replace(new, version=version), last, bool(usable))
        except TableError as error:
            index.refused[table.id] = f"The copy of {table.name} was refused. {error.message}", error.fix
            self._refusals[table.id] = version, time.monotonic()
            return None
        index.refused.pop(table.id, None)
        return found

    def _compare(self, table: Table, new: Copy, last: Copy | None, comparable: bool) -> tuple[Copy, Changes | None]:
        path = self._log.new_file()
        count = compare.write_copy(path, self._pieces(table, new), new.columns, new.key)
        new = replace(new, file=path.name, rows=count)
        if new.key:
            compare.refuse_repeated_keys(path, new.key, self.interrupter)
        if last is None:
            return new, None
        self._guard(last.rows - new.rows, last.rows)
        if not comparable:
            if new.version and new.version == last.version:
                return new, None
            return new, Changes(layout=table.layout)
        found = self._log.new_file()
        earlier = self._log.folder / last.file
        try:
            counts = compare.write_changes(found, earlier, path, len(new.columns), bool(new.key), self.interrupter)
        except pa.ArrowInvalid:  # The last copy is damaged.
            return new, Changes(layout=table.layout)
        # Without a key an update is a delete too, so only the fall in the count says anything.
        if new.key and counts[Op.DELETE] > FEW_ROWS:
            self._guard(counts[Op.DELETE], last.rows)
        if not counts.total():
            return replace(last, version=new.version), None
        return new, Changes(found.name, new.columns, table.layout, table.signature)

    def _pieces(self, table: Table, copy: Copy) -> Iterator[Rows]:
        for rows in self.read_copy(table, copy.columns):
            self.interrupter.check()
            yield rows

    def _guard(self, deleted: int, rows: int) -> None:
        limit = self._copy_options.max_deletes
        if deleted > limit * rows and (deleted > FEW_ROWS or deleted == rows):
            raise TableError(
                f"It would delete {deleted:,} of {rows:,} rows, and `max_deletes` is {limit * 100:g}%.",
                "If it is incomplete, the next whole copy mends this. If those rows are really gone, "
                "run the task once with `max_deletes: 100%` on the source.",
            )

    def _adopt(self, after: Position) -> None:
        """Goes on from a position that was made on another disk, or on this one before it was emptied."""
        known = remembered(after)
        failure = None
        with self._editing() as index:
            if after.mark.endswith(index.chain) and after < index.entries[0].position:
                raise Gap(f"The changes after position {after} were released, so the target has gone back in time.")
            touched = {table for entry in index.entries for table in entry.changes}
            current = {t: copy for t, copy in index.copies.items() if t in (self._wanted or ()) and copy.file}
            index.copies = dict(known)
            stale = {}
            for table in self.catalog():
                if table.id not in current or table.id in index.refused:
                    continue
                new = current[table.id]
                last = known.get(table.id, Copy(0))
                try:
                    self._guard(last.rows - new.rows, last.rows)
                except TableError as error:
                    failure = TailraceError(f"The copy of {table.name} was refused. {error.message}", error.fix)
                    continue
                index.copies[table.id] = new
                if not new.version or new.version != last.version or table.id in touched:
                    stale[table.id] = Changes(layout=table.layout)
            index.append(stale, past=after)
            index.entries[:-1] = [Entry(after)]
            self._refusals.clear()
        if failure:
            # A load may already have read that copy, so the position must not move. The next start suspends the table.
            raise failure
