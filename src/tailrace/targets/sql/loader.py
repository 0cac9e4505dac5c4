"""Loads a table into a shadow beside it, which a cycle then renames or copies from."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from tailrace.model.batch import Packed, Rows
from tailrace.model.destination import DELETED, VALID_FROM, Evolution, Mode
from tailrace.model.errors import BadRow, TailraceError, Transient
from tailrace.model.schema import TableName
from tailrace.model.target import Loader, Written
from tailrace.targets.relational.catalog import Key
from tailrace.targets.relational.naming import ALWAYS, both
from tailrace.targets.sql.bad_rows import RowChecker
from tailrace.targets.sql.control import Control
from tailrace.targets.sql.dialect import Dialect, Session, Stored, require_written
from tailrace.targets.sql.layout import create_statements, inline_keys, key_statements, keys_of, outcome
from tailrace.targets.sql.pending import Pending, known
from tailrace.targets.sql.table import SqlTable


class SqlLoader(Loader):
    def __init__(
        self,
        dialect: Dialect,
        control: Control,
        evolution: Evolution,
        existing: Stored | None,
        stem: str,
        on_discard: Callable[["SqlLoader"], object] = lambda _: None,
    ) -> None:
        """The shadow has the types that the table will have, so that bad rows show while they can be isolated."""
        self._dialect = dialect
        self._control = control
        self.on_discard = on_discard
        self.evolution = evolution
        table = evolution.new
        self.names = [TableName(table.name.schema, f"{stem}{number}") for number in range(4)]
        """This load may make tables of these names."""
        self.filling = self.names[0]
        """The shadow has this name while rows arrive."""
        self.name = self.names[1]
        """The finished shadow gets a new name, so that a failover cannot take us back to part of it unnoticed."""
        self.successor = self.names[2]
        """Where DDL commits, a stand-in in the table's own layout has this name."""
        self.aside = self.names[3]
        """Where DDL commits, the table that the stand-in replaces gets this name."""
        self.renamable = existing is None and table.all_columns == table.columns
        """The shadow has the table's very layout, so that it can simply take the table's name."""
        self.pending_rename: TableName | None = None
        """A commit may have made this one the table, so that only the next `open` can tell whether to drop it."""
        self.is_discarded = False
        self.row_count = 0
        columns = outcome(dialect, evolution, existing)
        self._loaded = tuple(column for column in table.columns if not columns[column.name].generated)
        self._columns = [replace(columns[column.name], default=None) for column in self._loaded]
        self._keys = keys_of(dialect, table) if self.renamable else []
        self._added_keys = inline_keys(dialect, self._keys)
        self._is_miscounted = False
        self._change_values: dict[str, str] = {}
        self._lock = threading.Lock()

    def creation(self) -> list[str]:
        label = self.evolution.new.name.name
        return create_statements(self._dialect, self.filling, self._columns, self._added_keys, label)

    def create(self, session: Session) -> None:
        self._control.begin(session)
        session.query(*self.creation(), "COMMIT")
        stored = session.glance(self.filling)
        assert stored
        self.take_shadow(stored)

    def take_shadow(self, stored: Stored) -> None:
        table = self.evolution.new
        bare = replace(table, columns=self._loaded, mode=Mode.MIRROR, cycle_column=None, origin_column=None)
        self._shadow = SqlTable(self._dialect, bare, stored, "")
        self.packing = self._dialect.packing(stored) if self._loaded == table.columns else ""

    def write(self, rows: Rows, isolate: bool) -> Written:
        with self._dialect.session() as session:
            self._control.begin(session)
            checker = RowChecker(session, self._shadow, isolate)
            count = checker.append(rows)
            session.query("COMMIT")
        with self._lock:
            self.row_count += count
        return replace(checker.written, rows=count)

    def admitted(self, session: Session, rows: Rows) -> Rows:
        """Returns the rows as they will be stored, or raises `BadRow`."""
        converted, _ = RowChecker(session, self._shadow, isolate=False).admit(rows)
        return converted

    def send_rows(self, session: Session, rows: Rows) -> None:
        """Adds admitted rows in the caller's transaction."""
        if len(rows):
            self._shadow.insert(session, rows, self._shadow.names)
        self.row_count += len(rows)

    def write_packed(self, rows: Packed) -> None:
        with self._dialect.session() as session:
            self._control.begin(session)
            session.append_packed(self._shadow.stored, rows)
            session.query("COMMIT")
        with self._lock:
            self.row_count += len(rows)

    def finish(self) -> None:
        dialect = self._dialect
        table = self.evolution.new
        with dialect.session() as session:
            self._control.begin(session)
            # A failover, or a commit whose reply was lost, leaves other rows than we counted.
            counted = session.query(f"SELECT {dialect.count_rows} FROM {self._shadow.stored.relation}")
            if counted != [(self.row_count,)]:
                self._is_miscounted = True
                raise self.interrupted()
            try:
                if self.repeats_unguarded_key(session).result():
                    raise BadRow(f"two rows have the same ({', '.join(table.key)}) on the target")
                session.query(*self.completion(), "COMMIT")
            except BadRow as error:
                fix = "Give the key a type on the target that keeps the source's values apart."
                raise BadRow(f"{table.name}: duplicate key: {error.message}", fix) from error

    def completion(self) -> list[str]:
        dialect = self._dialect
        indexes = key_statements(dialect, self._keys_to_add(), self.filling, self.evolution.new.name.name)
        return [*indexes, *dialect.analyze(self.filling), dialect.rename_table(self.filling, self.name.name)]

    def repeats_unguarded_key(self, session: Session) -> Pending[bool]:
        """A query looks for duplicates, unless the shadow gets a constraint that would find them."""
        if not self.evolution.new.key or any(planned.kind != "INDEX" for planned in self._keys):
            return known(False)
        return self._repeats_key(session)

    def _repeats_key(self, session: Session) -> Pending[bool]:
        columns = ", ".join(map(self._shadow.ref, self._shadow.writable(self.evolution.new.key)))
        return self._shadow.any_row(session, grouping=f"GROUP BY {columns} HAVING count(*) > 1")

    def _keys_to_add(self) -> list[Key]:
        dialect = self._dialect
        keys = self._keys
        if not (self.renamable or dialect.row_id) and self.evolution.new.key and dialect.plain_indexes:
            # Copying from the shadow looks rows up in it, and not every engine can hash.
            keys = [replace(key, kind="INDEX") for key in keys_of(dialect, self._shadow.destination)]
        return [key for key in keys if key not in self._added_keys]

    def require_whole(self, session: Session) -> None:
        """Is called by the cycle that joins it, which has found the finished shadow."""

    def interrupted(self) -> Transient:
        return Transient(f"The load of {self.evolution.new.name} was interrupted on the target, and starts again.")

    def discard(self) -> None:
        discard_together(self._dialect, [self])

    def leftovers(self) -> list[TableName]:
        return [name for name in self._own_tables() if name != self.pending_rename]

    def _own_tables(self) -> list[TableName]:
        return [self.filling, self.name] if self._dialect.transactional_ddl else self.names

    def number_changes(self, mark: str, first_seq: int) -> None:
        self._change_values = {
            "_op": self._dialect.literal("load"),
            "_position": self._dialect.literal(mark),
            "_seq": f"{first_seq - 1} + row_number() OVER ()",
        }

    def rename(self, session: Session) -> None:
        session.send_query(self._dialect.rename_table(self.name, self.evolution.new.name.name))

    def copy(self, session: Session, table: SqlTable, time: int, cycle_id: int, empty: bool) -> None:
        """Makes the table's live rows those of the shadow. Outside a mirror, an unchanged keyed row is left alone.

        The statements may be only queued.
        """
        dialect = self._dialect
        mode = table.destination.mode
        shadow = f"{dialect.table(self.name)} s"
        values = self._shadow.refs(table.writable(self._shadow.names), "s")
        session.prepare(table.stored, self.row_count, indexed=False)
        if empty or mode is Mode.CHANGES:
            is_new = ALWAYS
        elif mode is Mode.MIRROR or not table.key:
            table.end_all(session, time)
            is_new = ALWAYS
        else:
            is_new = _reconcile_by_key(session, table, shadow, values, time)

        if mode is Mode.SOFT_DELETE:
            values[DELETED] = dialect.literal(False)
        elif mode is Mode.HISTORY:
            values[VALID_FROM] = table.moment(time)
        elif mode is Mode.CHANGES:
            values |= self._change_values
            values["_committed_at"] = table.moment(time)
            values["_cycle_id"] = str(cycle_id)
        values |= table.stamp_constants
        columns = ", ".join(dialect.quote(table.column(name).name) for name in values)
        insert = (
            f"INSERT INTO {dialect.table(table.stored.name)} ({columns}) {dialect.inserting} "
            f"SELECT {', '.join(values.values())} FROM {shadow} WHERE {is_new}"
        )
        if session.may_skip_rows(table.stored):
            expected = session.send_query(f"SELECT count(*) FROM {shadow} WHERE {is_new}")
            require_written(table.stored, session.run(insert), expected.result()[0][0])
        else:
            session.send_query(insert)
        if dialect.transactional_ddl:
            for statement in dialect.analyze(table.stored.name):
                session.send_query(statement)


def _reconcile_by_key(session: Session, table: SqlTable, shadow: str, values: dict[str, str], time: int) -> str:
    """Ends or updates the stored rows that differ from the shadow's. Returns the condition that a row is still new."""
    dialect = table.dialect
    mode = table.destination.mode
    match = table.match({name: values[name] for name in table.key})
    stays = both(match, table.same(values) if mode is Mode.HISTORY else ALWAYS)
    table.end_all(session, time, f"NOT EXISTS (SELECT 1 FROM {shadow} WHERE {stays})")
    if mode is Mode.SOFT_DELETE:
        changes = {name: value for name, value in values.items() if name not in table.key}
        changes[DELETED] = dialect.literal(False)
        differs = f"({table.ref(DELETED)} = {dialect.literal(True)} OR NOT ({table.same(values)}))"
        where = both(table.scope(live=False), differs)
        session.send_run(dialect.update(table.stored, table.assignments(changes), where, shadow, match))
    return f"NOT EXISTS (SELECT 1 FROM {table.stored.relation} t WHERE {both(match, table.scope())})"


def discard_together(dialect: Dialect, loaders: Sequence[SqlLoader]) -> None:
    """What cannot be dropped now is tried again by the next `discard`, or by the next `open`."""
    left = [loader for loader in loaders if not loader.is_discarded]
    if not left:
        return
    for loader in left:
        loader.on_discard(loader)
    with suppress(TailraceError), dialect.session() as session:
        drop(dialect, session, [name for loader in left for name in loader.leftovers()])
        for loader in left:
            loader.is_discarded = True


def drop(dialect: Dialect, session: Session, shadows: Sequence[TableName]) -> None:
    session.query(*dialect.begin)
    session.lock(shadows[0].name)
    statements = []
    for shadow in shadows:
        statements += dialect.drop_table(session, shadow)
    session.query(*statements, "COMMIT")
