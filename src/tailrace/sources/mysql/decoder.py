"""Turns transactions into batches, and says which tables changed in ways that the log does not show."""

import logging
import re
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tailrace.drivers.mysql.buffer import Buffer, Offsets
from tailrace.drivers.mysql.connection import quote
from tailrace.drivers.mysql.text import Charsets
from tailrace.model.batch import Batch, Cascade, Mask, Op, Rows
from tailrace.model.errors import TableError
from tailrace.model.foreign_keys import ForeignKey
from tailrace.model.schema import Column, Table, TableName
from tailrace.model.scope import Doubt
from tailrace.sources.mysql import merge_tables
from tailrace.sources.mysql.cascades import cascades_of, order_of, reached, stand_ins
from tailrace.sources.mysql.catalog import Catalog, is_control
from tailrace.sources.mysql.databases import Databases
from tailrace.sources.mysql.ddl import statements as ddl
from tailrace.sources.mysql.ddl.query_event import Statement
from tailrace.sources.mysql.disguised import DISGUISES, disguises
from tailrace.sources.mysql.images import RowEvent, read_changes
from tailrace.sources.mysql.layout import Field, Layout, read_fields, read_name, signature
from tailrace.sources.mysql.transactions import Transaction, Unlogged
from tailrace.sources.mysql.unreadable import doubts_of, spell_readable, without_unreadable
from tailrace.sources.mysql.values import spell
from tailrace.sources.mysql.versioning import HIDDEN_PERIOD, current_changes
from tailrace.sources.shared.stale_rows import flagged, in_doubt

log = logging.getLogger(__name__)

_HIDDEN = re.compile(r"DB_ROW_HASH_\d+|!hidden!.*")  # Columns that the server adds for some indexes.
_TELLING = re.compile(
    rb"(?i)REFERENCES|FOREIGN|CONSTRAINT|RENAME|CHANGE|MODIFY|CONVERT|LIKE|UUID|INET|UNION|VERSIONING|\bAS\s*\("
)
"""A statement with such a word may change what only the catalog knows, and decoding needs."""
_CHANGES_ENGINE = re.compile(rb"(?is)\bALTER\b.*\bENGINE\b")
_MAX_LAYOUTS = 20_000
_REPEAT_SECONDS = 300

Entry = tuple[int, RowEvent | None]
"""The index of a transaction, and its rows or else a truncate."""


class Decoder:
    def __init__(
        self,
        databases: Databases,
        engine: str,
        collations: Mapping[int, str],
        charsets: Charsets,
        statements: ddl.StatementReader,
        read_catalog: Callable[[], Catalog],
        read_merge_columns: Callable[[TableName], Sequence[Column] | None],
    ) -> None:
        self._engine = engine
        self._collations = collations
        self._charsets = charsets
        self._read_catalog = read_catalog
        self._layouts: dict[bytes, Layout | None] = {}
        self._merges: dict[bytes, Layout | None] = {}
        self._read_merge_columns = read_merge_columns
        self._beneath: defaultdict[TableName, set[TableName]] = defaultdict(set)
        """The log has shown these tables under each MERGE table, which the catalog may not show at all."""
        self._truncated: set[TableName] = set()
        """Their truncates were judged by the catalog, which may have been ahead of the log."""
        self._databases = databases
        self._learnt_for: Collection[TableName] = ()
        self._said: dict[object, float] = {}
        self._statements = statements
        self._doubts: defaultdict[TableName, list[tuple[int, Doubt]]] = defaultdict(list)
        """Each is with the index of its transaction."""
        self._altered: defaultdict[TableName, set[int]] = defaultdict(set)
        self._cascades: list[Cascade] = []
        self._learn()

    def _learn(self) -> None:
        self._catalog = catalog = self._read_catalog()
        self._children: dict[TableName, list[ForeignKey]] = {}
        for cascade in catalog.cascades:
            self._children.setdefault(cascade.parent, []).append(cascade)
        self._linked = {*self._children, *(cascade.child for cascade in catalog.cascades)}
        self._names = {tuple(map(self._folded, name)): name for name in (*self._children, *catalog.tables)}

    def _folded(self, name: str) -> str:
        return name.lower() if self._catalog.ignores_case else name

    def _known(self, name: TableName) -> TableName:
        """As the catalog spells it."""
        return self._names.get(tuple(map(self._folded, name)), name) if self._catalog.ignores_case else name

    def describe(self, table_map: bytes) -> Layout | None:
        try:
            return self._layouts[table_map]
        except KeyError:
            pass
        name, at = read_name(table_map)
        name = self._known(name)
        ours = self._databases.includes(name, self._catalog.ignores_case) and not is_control(name.name)
        if len(self._layouts) > _MAX_LAYOUTS:
            self._layouts.clear()
        layout = None
        if ours or name in self._children:
            known = self._catalog.tables.get(name)
            hides_foreign_keys = bool(known and known.has_unseen_columns and self._engine == "mariadb")
            fields = read_fields(table_map, at, self._collations, self._engine)
            layout = Layout(name, fields, hides_foreign_keys, self._is_myisam(name))
        self._layouts[table_map] = layout
        return layout

    def _is_myisam(self, name: TableName) -> bool:
        known = self._catalog.tables.get(name)
        return bool(known and known.fingerprint["engine"] == "MyISAM")

    def describe_merge(self, table_map: bytes) -> Layout | None:
        """Any table that the catalog lacks may be one: it may be in another database, or have been dropped since."""
        if table_map not in self._merges:
            if len(self._merges) > _MAX_LAYOUTS:
                self._merges.clear()
            name, at = read_name(table_map)
            name = self._known(name)
            known = self._catalog.tables.get(name)
            layout = None
            if known is None or merge_tables.is_merge(known):
                layout = Layout(name, read_fields(table_map, at, self._collations, self._engine))
            self._merges[table_map] = layout
        return self._merges[table_map]

    def notice(self, statement: Statement) -> None:
        """A foreign key, a UUID, a generated column or a MERGE table must be known before the next rows are read."""
        if _TELLING.search(statement.text) and self._concerns_us(statement):
            self._learn()
            self._merges.clear()
            self._layouts = {
                table_map: layout
                for table_map, layout in self._layouts.items()
                if layout and not layout.hides_foreign_keys and layout.is_myisam == self._is_myisam(layout.table)
            }

    def _concerns_us(self, statement: Statement) -> bool:
        if self._databases.may_name(statement.database):
            return True
        schemas = set(map(self._folded, [*self._catalog.databases, *(parent.schema for parent in self._children)]))
        text = statement.text.decode(errors="replace")
        named = re.search(rf"(?i)(?<!\w)({'|'.join(map(re.escape, schemas))})[`\"]?\s*\.", text)
        return self._folded(statement.database) in schemas or bool(named)

    def batches(self, transactions: Sequence[Transaction], wanted: Collection[TableName] | None) -> list[Batch]:
        """`wanted` is None for every table."""
        wanted = self._catalog.tables.keys() if wanted is None else wanted
        if not {table.schema for table in wanted}.issubset(self._catalog.databases) and wanted is not self._learnt_for:
            # A database has been made that a pattern matches.
            self._learnt_for = wanted
            self._learn()
        entries: defaultdict[TableName, list[Entry]] = defaultdict(list)
        merged: defaultdict[Layout, list[tuple[int, RowEvent]]] = defaultdict(list)
        self._doubts.clear()
        self._altered.clear()
        self._cascades.clear()
        for index, transaction in enumerate(transactions):
            for step in transaction.steps:
                if isinstance(step, RowEvent):
                    entries[step.layout.table].append((index, step))
                    if step.layout.parts:
                        merged[step.layout].append((index, step))
                        self._beneath[step.layout.table].update(part.table for part in step.layout.parts)
                elif isinstance(step, Unlogged):
                    self._doubt([step.table] if step.table else wanted, [index], step.reason, wanted)
                elif emptied := self._statement(step, index, wanted):
                    entries[emptied].append((index, None))
                    self._doubt_beneath(emptied, index, wanted)
        numbers = pa.array([transaction.number for transaction in transactions], pa.uint64())
        marks = pc.ascii_lpad(numbers.cast(pa.string()), 20, "0")
        times = np.array([transaction.time for transaction in transactions], np.int64)

        def without_rows(table: TableName, op: Op, of: Offsets) -> Batch:
            ops = np.full(len(of), op, np.uint8)
            blank = Rows(len(of))
            known = self._catalog.tables.get(table)
            return Batch(str(table), ops, blank, blank, marks.take(of), times[of], known.layout if known else ())

        found: defaultdict[TableName, list[Batch]] = defaultdict(list)
        for table in (table for table in entries if table in wanted or table in self._children):
            for layout, group in groupby(entries[table], lambda entry: entry[1] and entry[1].layout):
                indices, events = zip(*group, strict=True)
                if layout is None:
                    found[table].append(without_rows(table, Op.TRUNCATE, np.array(indices)))
                elif batch := self._rows(events, np.array(indices), marks, times, wanted):
                    found[table].append(batch)
        for logged in merged.values():
            self._doubt_merged(logged, marks, times, wanted)
        stale: defaultdict[TableName, list[Batch]] = defaultdict(list)
        for table, doubted in self._doubts.items():
            if not doubted:
                continue
            doubts = tuple(replace(doubt, mark=marks[index].as_py()) for index, doubt in doubted)
            places = np.unique([index for index, _ in doubted])
            stale[table].append(replace(without_rows(table, Op.STALE, places), doubts=doubts))
        for table, altered in self._altered.items():
            stale[table].append(without_rows(table, Op.ALTER, np.array(sorted(altered))))
        for cascade in self._cascades:
            for table, batch in stand_ins(cascade):
                known = self._catalog.tables.get(table)
                stale[table].append(replace(batch, layout=known.layout if known else ()))
        for table, parts in stale.items():
            found[table] = _interleaved(found[table], _by_mark(parts))
        return [batch for table, batches in found.items() if table in wanted for batch in batches]

    def _doubt(
        self, tables: Collection[TableName], indices: Collection[int], reason: str, wanted: Collection[TableName]
    ) -> None:
        """The log lacks rows of these tables, and so also what their changes cascaded to."""
        named = list(map(self._known, tables))
        for table in reached(self._children, named):
            if table in wanted:
                doubt = Doubt(reason if table in named else f"a change in {named[0]} may have cascaded, as {reason}")
                self._doubts[table] += [(index, doubt) for index in set(indices)]

    def _doubt_rows(self, table: TableName, doubts: Iterable[Doubt], batch: Batch, of: Offsets) -> None:
        """The doubts have marks of the batch, and `of` has the index of each change's transaction."""
        indices = dict(zip(batch.marks.to_pylist(), of.tolist(), strict=True))
        self._doubts[table] += [(indices[doubt.mark], doubt) for doubt in doubts]

    def _doubt_beneath(self, emptied: TableName, index: int, wanted: Collection[TableName]) -> None:
        """To truncate a MERGE table empties the tables beneath it."""
        candidates = self._myisam_tables()
        if not candidates:
            return
        self._truncated.add(emptied)
        known = self._catalog.tables.get(emptied)
        if known and not merge_tables.is_merge(known):
            return
        columns = known.columns if known else self._read_merge_columns(emptied)
        parts = {table.name for table in candidates if merge_tables.may_lie_beneath(table, columns)}
        self._doubt(parts.union(self._beneath.get(emptied, ())), [index], merge_tables.REASON, wanted)

    def _myisam_tables(self) -> list[Table]:
        return [table for name, table in self._catalog.tables.items() if self._is_myisam(name)]

    def _doubt_misjudged(self, replaced: Collection[TableName], index: int, wanted: Collection[TableName]) -> None:
        """These names now stand for other tables, so one that was truncated earlier may have been a MERGE table."""
        if not self._truncated.isdisjoint(replaced):
            self._truncated.difference_update(replaced)
            self._doubt([table.name for table in self._myisam_tables()], [index], merge_tables.REASON, wanted)

    def _doubt_merged(
        self, logged: Sequence[tuple[int, RowEvent]], marks: pa.Array, times: Offsets, wanted: Collection[TableName]
    ) -> None:
        """The keys that were written through one MERGE table are in doubt in each table beneath it."""
        indices, events = zip(*logged, strict=True)
        whole = events[0].layout
        parts = [part for part in whole.parts if part.table in wanted]
        if not parts:
            return
        names = {field.name for field in whole.fields}
        try:
            changes = read_changes(events, names, partial(spell, charsets=self._charsets))
        except (TableError, ValueError):
            self._doubt([part.table for part in parts], indices, merge_tables.REASON, wanted)
            return
        of = np.array(indices)[changes.events]
        batch = Batch(str(whole.table), changes.ops, changes.new, changes.old, marks.take(of), times[of])
        for part in parts:
            known = self._catalog.tables.get(part.table)
            doubts = merge_tables.doubts_in(batch, whole, part, known.key if known else ())
            self._doubt_rows(part.table, doubts, batch, of)

    def _say(self, level: int, *message: object) -> None:
        if time.monotonic() >= self._said.get(message, 0):
            self._said[message] = time.monotonic() + _REPEAT_SECONDS
            log.log(level, *message)

    def _statement(self, statement: Statement, index: int, wanted: Collection[TableName]) -> TableName | None:
        """Returns the table that it truncates, if that is what it does."""
        if self._truncated and _CHANGES_ENGINE.search(statement.text):
            # A new engine has no effect on the table's own rows, so the statement's effects do not name the table.
            text = statement.text.decode(errors="replace").lower()
            self._doubt_misjudged([table for table in self._truncated if table.name.lower() in text], index, wanted)
        for effect in self._statements.effects(statement):
            if isinstance(effect, ddl.Truncated):
                return self._known(effect.table)
            if isinstance(effect, ddl.Wrote):
                self._unlogged_write(statement, index, wanted)
                continue
            tables = list(map(self._known, ddl.tables_in(effect)))
            if isinstance(effect, ddl.Dropped | ddl.Renamed):
                self._doubt_misjudged(tables, index, wanted)
            if isinstance(effect, ddl.DroppedDatabase):
                gone = [table for table in self._truncated if self._folded(table.schema) == self._folded(effect.name)]
                self._doubt_misjudged(gone, index, wanted)
                tables = [table for table in wanted if self._folded(table.schema) == self._folded(effect.name)]
            # No definition sets off a cascade, so the tables' children are not concerned.
            for table in (table for table in tables if table in wanted):
                if isinstance(effect, ddl.Altered | ddl.Dropped | ddl.Renamed):
                    self._altered[table].add(index)
                if reason := ddl.reason_to_doubt(effect):
                    self._doubts[table].append((index, Doubt(reason)))
        return None

    def _unlogged_write(self, statement: Statement, index: int, wanted: Collection[TableName]) -> None:
        if self._concerns_us(statement):
            self._doubt(wanted, [index], "a statement was logged instead of its rows", wanted)
        else:
            message = "Database %s is logged by statements. What its triggers or routines write here is not seen."
            self._say(logging.WARNING, message, statement.database or "(none)")

    def _rows(
        self, events: Sequence[RowEvent], of: Offsets, marks: pa.Array, times: Offsets, wanted: Collection[TableName]
    ) -> Batch | None:
        table = events[0].layout.table
        fields = events[0].layout.fields
        if not fields:
            self._doubt([table], of.tolist(), "its rows were logged without binlog_row_metadata=FULL", wanted)
            return None
        cascades = self._children.get(table, [])
        known = self._catalog.tables.get(table)
        present = known.layout if known else ()
        disguised = disguises(fields, known)
        shown = [field for field in fields if field.name in present or not _HIDDEN.fullmatch(field.name)]
        period_end = known.fingerprint.get("period_end") if known else None
        if period_end:
            shown = [field for field in shown if field.name in present or field.name not in HIDDEN_PERIOD]
        referenced = {column.lower() for cascade in cascades for column in cascade.referenced}
        read = {field.name for field in shown if table in wanted or field.name.lower() in referenced}
        unreadable: set[str] = set()

        def text(buffer: Buffer, field: Field, at: Offsets, ends: Offsets) -> pa.Array:
            try:
                values = spell(buffer, field, at, ends, self._charsets)
            except (TableError, UnicodeDecodeError):
                # If the task needs such a value, the mend that follows says what is wrong with it.
                unreadable.add(field.name)
                return spell_readable(lambda at, ends: spell(buffer, field, at, ends, self._charsets), at, ends)
            return DISGUISES[disguised[field.name]].spell(values) if field.name in disguised else values

        if not all(any(bitmap) for bitmap in {event.present for event in events}):
            self._doubt([table], of.tolist(), "a row was logged without any of its columns", wanted)
            return None
        changes = read_changes(events, read | {period_end} if period_end else read, text)
        if period_end:
            changes = current_changes(changes, period_end)
            changes = changes._replace(new=changes.new.select(read), old=changes.old.select(read))
            if not len(changes.ops):
                return None
        ops = changes.ops
        new = changes.new
        old = changes.old
        rows_of = of[changes.events]
        batch = Batch(str(table), ops, new, old, marks.take(rows_of), times[rows_of])
        if unreadable:
            key = known.key if known else ()
            self._doubts[table] += [(rows_of[row], doubt) for row, doubt in doubts_of(batch, sorted(unreadable), key)]
            new = without_unreadable(new, unreadable)
            old = without_unreadable(old, unreadable)
        if known and table in wanted and (outdated := _outdates_computed(batch, known, read)).any():
            keyed = replace(batch, new=new.filled_from(old, known.key), old=old)
            reasons = flagged(outdated, "the log leaves out a generated column that an update may have changed")
            self._doubt_rows(table, in_doubt(keyed, known.key, reasons).doubts, batch, rows_of)
        if new.missing and (ops == Op.UPDATE.value).any():
            new = new.filled_from(old, list(new.missing))
        layout = tuple(field.name for field in shown)
        described = signature((field.name, disguised.get(field.name, field.spelling)) for field in shown)
        batch = replace(batch, new=new, old=old, layout=layout, signature=described)
        if table in self._linked:
            batch = replace(batch, order=order_of(events, changes.events))
        if cascades and batch.has_old.any():
            checked = np.array([event.cascades for event in events])[changes.events]
            self._cascades += cascades_of(self._children, table, batch, checked)
        return batch


def _outdates_computed(batch: Batch, known: Table, logged: Collection[str]) -> Mask:
    """Flags the updates whose new image has an input of a generated column, and lacks that column."""
    outdated = np.zeros(len(batch), np.bool_)
    for name, expression in known.fingerprint["computed"].items():
        lacking = batch.new.lacks([name]) & batch.is_op(Op.UPDATE)
        if name not in logged or not lacking.any():
            continue
        for other in batch.new.cells:
            if quote(other).lower() in expression.lower():
                is_changed = batch.old.lacks([other]) | batch.old.differs(batch.new, [other])
                outdated |= lacking & ~batch.new.lacks([other]) & is_changed
    return outdated


def _by_mark(parts: Sequence[Batch]) -> Batch:
    joined = Batch.concat(parts)
    return joined.take(pc.sort_indices(joined.marks).to_numpy())


def _interleaved(batches: Sequence[Batch], stale: Batch) -> list[Batch]:
    """Every doubt keeps its place among the changes, as a load may have covered only the earlier ones."""
    merged = []
    after = ""
    for batch in batches:
        through = batch.marks[-1].as_py()
        merged.append(_by_mark([batch, stale.between(after, through)]))
        after = through
    rest = stale.between(after, "\x7f")
    return [*merged, rest] if len(rest) else merged
