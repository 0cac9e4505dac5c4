"""An exact snapshot without a lock: a file is read as it is, and the journal undoes what came after the position."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial

import numpy as np
import pyarrow as pa

from tailrace.drivers.dbapi import quote
from tailrace.model.batch import Rows
from tailrace.model.errors import BadRow, Gap, Stale, TableError
from tailrace.model.position import Position
from tailrace.model.schema import Column, Kind, Table
from tailrace.model.scope import Scope
from tailrace.model.source import CHUNK_BYTES, Part, Snapshot
from tailrace.sources.ibmi import meaning, members
from tailrace.sources.ibmi.batches import Captured
from tailrace.sources.ibmi.catalog import MEMBER, RRN, File, Name
from tailrace.sources.ibmi.fields import Decoder, select_list
from tailrace.sources.ibmi.journal import Entry, Journal, Point, Wanted
from tailrace.sources.ibmi.session import Refused, Session
from tailrace.sources.shared.scopes import NUMBERS, Search, ascii_literal, cut_by_number, plain_constant, skipping

_FIX = "Correct the row, or set the source's `bad_numbers` or `ccsids`, or `exclude` the column."


class _Undo:
    """By record number, what each record that has been touched since held at the position. None is nothing."""

    def __init__(self, journal: Journal, file: File, member: str, point: Point, open_cycles: set[int]) -> None:
        self._journal = journal
        self._file = file
        self._point = point
        self._wanted = Wanted([file])
        self._member = member
        self.images: dict[int, Entry | None] = {}
        self._unknown: set[int] = set()
        for cycle in open_cycles:
            for entry in meaning.transaction(journal, cycle, point, self._wanted):
                self._note(entry)

    def catch_up(self) -> None:
        if self._file.is_cached:
            self._journal.flush(self._point)
        for point, entries in self._journal.scan(self._point, None, self._wanted, "JOURNAL_CODE <> 'C'"):
            self._point = point
            for entry in filter(meaning.matters, entries):
                self._note(entry)

    def _note(self, entry: Entry) -> None:
        if entry.code == "R" and self._file.by_member and entry.member != self._member:
            return
        if entry.code == "R" and (entry.rrn in self.images or entry.rrn in self._unknown):
            return
        if entry.code == "R" and entry.type in meaning.INSERTS:
            self.images[entry.rrn] = None
        elif entry.code == "R" and entry.type in ("UB", "DL") and entry.data:
            self.images[entry.rrn] = entry
        elif entry.code == "R" and not self._file.both:
            # The stream will overwrite or delete it by its number, whatever is read now.
            self._unknown.add(entry.rrn)
        else:
            raise Stale(f"{self._file.name} had journal entry {entry.code} {entry.type} while it was being read.")


class JournalSnapshot(Snapshot):
    narrows = True

    def __init__(
        self,
        position: Position,
        starts: dict[Name, tuple[Point, set[int]]],
        session: Session,
        describe: Callable[[Session, Table, Sequence[str]], Captured],
    ) -> None:
        """`starts` has each journal's point, and the transactions open there."""
        self.position = position
        self._starts = starts
        self._session = session
        self._describe = describe

    def parts(self, table: Table, columns: Sequence[str]) -> Sequence[Part]:
        return [partial(self._part, table, columns, Scope())]

    def parts_in(self, table: Table, columns: Sequence[str], scope: Scope) -> Sequence[Part] | None:
        is_possible = Search.of(table, scope, _reference, plain_constant).is_possible
        return [partial(self._part, table, columns, scope)] if is_possible else None

    def cut(self, table: Table, scope: Scope, column: str, rows: int) -> str | None:
        """A file has no index on its record numbers, so one that is known by them is taken whole. So are members."""
        with closing(self._session.another()) as session:
            captured = self._describe(session, table, [column])
            field = next((found for found in captured.fields if found.name == column), None)
            if field is None or field.type.kind not in NUMBERS or captured.file.by_member:
                return None
            name = _reference(column)
            condition = _search(captured.file, scope).condition
            select = f"SELECT RRN(T), {field.selected(name)} FROM {quote(*table.name)} T WHERE {condition}"

            def nth(also: str, skipped: int) -> str | None:
                query = f"{select} AND {also} ORDER BY {name} {skipping(skipped)} FOR READ ONLY WITH NC"
                for number, value in session.query(query):
                    decoder = captured.decoder([int(number)])
                    cells = {column: decoder.selected(field, [value])}
                    return _rows(decoder, cells, [int(number)]).row(0, [column])[column]
                return None

            try:
                return cut_by_number(name, rows, nth)
            except Refused as error:
                self._describe(session, table, [column])
                raise TableError(error.message, error.fix) from error

    def _part(self, table: Table, columns: Sequence[str], scope: Scope) -> Iterator[Rows]:
        with closing(self._session.another()) as session, closing(self._session.another()) as reader:
            try:
                captured = self._describe(session, table, [*columns, *scope.columns])
                for rows in self._read(session, reader, captured, _search(captured.file, scope)):
                    yield rows.select(columns)
            except Gap as error:
                raise Stale(error.message) from error
            except Refused as error:
                self._describe(session, table, columns)
                raise TableError(error.message, error.fix) from error
            self._describe(session, table, columns)

    def _read(self, session: Session, reader: Session, captured: Captured, search: Search) -> Iterator[Rows]:
        file = captured.file
        if not file.journal or file.journal not in self._starts:
            raise Stale(f"{file.name} was not journaled for this task when the snapshot was taken.")
        journal = Journal(session, file.journal)
        for member, relation in members.relations(reader, file):
            undo = _Undo(journal, file, member, *self._starts[file.journal])
            yield from self._read_member(reader, captured, search, undo, member, relation)

    def _read_member(
        self, reader: Session, captured: Captured, search: Search, undo: _Undo, member: str, relation: str
    ) -> Iterator[Rows]:
        file = captured.file
        fields = captured.fields
        given = np.zeros(0, np.bool_)
        size = min(max(CHUNK_BYTES // 2 // file.length, 20), 20_000)
        selected = select_list(fields)
        if selected is None:
            raise TableError(f"{file.name} has so many numbers that a load cannot select them all at once.")
        what = ", ".join(["RRN(T)", *selected])
        query = f"SELECT {what} FROM {relation} T WHERE {search.condition} FOR READ ONLY WITH NC"
        for piece in reader.pieces(query, size):
            # The journal is written ahead of the file, so it now has every change that these rows show.
            undo.catch_up()
            if rows := [row for row in piece if int(row[0]) not in undo.images]:
                first, *values = zip(*rows, strict=True)
                numbers = list(map(int, first))
                if max(numbers) >= len(given):
                    given = np.concatenate([given, np.zeros(max(numbers) + 1, np.bool_)])
                given[numbers] = True
                decoder = captured.decoder(numbers)
                cells = {field.name: decoder.selected(field, v) for field, v in zip(fields, values, strict=True)}
                yield search.among_selected(_rows(decoder, cells, numbers, member))
        undo.catch_up()
        restored = [image for rrn, image in undo.images.items() if image and not (rrn < len(given) and given[rrn])]
        for start in range(0, len(restored), size):
            images = restored[start : start + size]
            numbers = [image.rrn for image in images]
            decoder = captured.decoder(numbers)
            yield search.among_any(_rows(decoder, captured.images(decoder, images), numbers, member))

    def close(self) -> None:
        """It holds nothing on the system."""


def _reference(column: str) -> str:
    return "RRN(T)" if column == RRN else f"T.{quote(column)}"


def _search(file: File, scope: Scope) -> Search:
    fields = {field.name: field for field in file.fields}

    def constant(column: Column, text: str) -> str | None:
        """The system compares what is stored, which may not be what the task makes of it."""
        field = fields.get(column.name)
        if column.name == MEMBER or (field and (field.recoded or field.policy != "fail")):
            return None
        return ascii_literal(text) if column.type.kind is Kind.TEXT else plain_constant(column, text)

    return Search.of(file.table, scope, _reference, constant)


def _rows(decoder: Decoder, cells: dict[str, pa.Array], numbers: list[int], member: str = "") -> Rows:
    if decoder.reason:
        raise BadRow(f"{decoder.reason}.", _FIX)
    added = {RRN: pa.array(numbers, pa.int64()).cast(pa.string()), MEMBER: pa.repeat(member, len(numbers))}
    return Rows(len(numbers), added | cells)
