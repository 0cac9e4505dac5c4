"""Loads a table into a shadow beside it, which a cycle then renames or copies from."""

import hashlib
import secrets
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from tailrace.model.batch import Rows
from tailrace.model.changelog import timestamps
from tailrace.model.destination import DELETED, VALID_FROM, Evolution, Mode
from tailrace.model.errors import BadRow, TailraceError, Transient
from tailrace.model.schema import TableName
from tailrace.model.target import Loader, Written
from tailrace.targets.sql.control import Control
from tailrace.targets.sql.dialect import Dialect, Session, Stored
from tailrace.targets.sql.layout import create_statement, key_statements, keys_of, outcome, rename_statement
from tailrace.targets.sql.screen import Screen
from tailrace.targets.sql.table import SqlTable


def shadow_prefix(task: str, target: str) -> str:
    return f"tailrace_load_{hashlib.sha256(repr((task, target)).encode()).hexdigest()[:12]}"


class SqlLoader(Loader):
    def __init__(
        self,
        dialect: Dialect,
        control: Control,
        evolution: Evolution,
        prefix: str,
        on_discard: Callable[["SqlLoader"], object],
    ) -> None:
        self._dialect, self._control, self._on_discard = dialect, control, on_discard
        self.evolution = evolution
        # A name of its own once it is finished, so that a failover cannot take us back to part of it unnoticed.
        self.names = [TableName(evolution.new.name.schema, prefix + secrets.token_hex(4)) for _ in range(2)]
        self._filling, self.name = self.names
        self.renamable = False
        self._count, self._lock = 0, threading.Lock()

    def create(self, session: Session, existing: Stored | None) -> None:
        """The shadow has the types that the table will have, so that bad rows show while they can be isolated."""
        table, columns = self.evolution.new, outcome(self._dialect, self.evolution, existing)
        loaded = tuple(column for column in table.columns if not columns[column.name].generated)
        self._control.begin(session)
        shadow = [replace(columns[column.name], default=None) for column in loaded]
        session.query(create_statement(self._dialect, self._filling, shadow), "COMMIT")
        stored = session.glance(self._filling)
        assert stored
        bare = replace(table, columns=loaded, mode=Mode.MIRROR, cycle_column=None, origin_column=None)
        self._shadow = SqlTable(self._dialect, bare, stored, "")
        self.renamable = existing is None and table.all_columns == table.columns

    def write(self, rows: Rows, isolate: bool) -> Written:
        with self._dialect.session() as session:
            self._control.begin(session)
            screen, shadow = Screen(session, self._shadow, isolate), self._shadow
            rows, rejected = screen.admit(rows)
            count, _ = screen.attempt(rows.take(~rejected), lambda some: shadow.append(session, some, shadow.names))
            session.query("COMMIT")
        with self._lock:
            self._count += count
        return replace(screen.written, rows=count)

    def finish(self) -> None:
        dialect, table, shadow = self._dialect, self.evolution.new, self._shadow
        keys = keys_of(dialect, table) if self.renamable else []
        with dialect.session() as session:
            self._control.begin(session)
            # A failover, or a commit whose reply was lost, leaves other rows than we counted.
            if session.query(f"SELECT count(*) FROM {shadow.stored.relation}") != [(self._count,)]:
                raise self.interrupted()
            fix = "Give the key a type on the target that keeps the source's values apart."
            try:
                if table.key and not any(key.kind != "INDEX" for key in keys):
                    key = ", ".join(map(shadow.ref, shadow.writable(table.key)))
                    twice = f"SELECT 1 FROM {shadow.stored.relation} t GROUP BY {key} HAVING count(*) > 1"
                    if session.query(f"SELECT 1 WHERE EXISTS ({twice})"):
                        raise BadRow(f"two rows have the same ({', '.join(table.key)}) on the target")
                indexes = key_statements(dialect, keys, self._filling, table.name.name)
                renaming = rename_statement(dialect, self._filling, self.name.name)
                session.query(*indexes, *dialect.analyze(self._filling), renaming, "COMMIT")
            except BadRow as error:
                raise BadRow(f"{table.name}: duplicate key: {error.message}", fix) from error

    def interrupted(self) -> Transient:
        return Transient(f"The load of {self.evolution.new.name} was interrupted on the target, and starts again.")

    def discard(self) -> None:
        self._on_discard(self)
        with suppress(TailraceError), self._dialect.session() as session:
            drop(self._dialect, session, self.names)

    def rename(self, session: Session) -> None:
        session.query(rename_statement(self._dialect, self.name, self.evolution.new.name.name))

    def copy(self, session: Session, table: SqlTable, time: int, empty: bool) -> None:
        """Outside a mirror, a keyed row that the load finds unchanged is left as it is."""
        dialect, mode, now = self._dialect, table.destination.mode, timestamps(np.array([time]))[0].as_py()
        shadow, relation = f"{dialect.table(self.name)} s", table.stored.relation
        values = {name: self._shadow.ref(name, "s") for name in table.writable(self._shadow.names)}
        marks = {Mode.SOFT_DELETE: {DELETED: "FALSE"}, Mode.HISTORY: {VALID_FROM: dialect.literal(now)}}.get(mode, {})
        new = "TRUE"
        session.prepare(table.stored, self._count, indexed=False)
        if not empty and (mode is Mode.MIRROR or not table.key):
            table.end_all(session, now)
        elif not empty:
            match = table.match({name: values[name] for name in table.key})
            differs = f"{table.image({name: table.ref(name) for name in values})} <> {table.image(values)}"
            unless = f" AND NOT {differs}" if mode is Mode.HISTORY else ""
            table.end_all(session, now, f"NOT EXISTS (SELECT 1 FROM {shadow} WHERE {match}{unless})")
            if mode is Mode.SOFT_DELETE:
                changes = table.assignments({n: v for n, v in values.items() if n not in table.key} | marks)
                due = f"{match} AND {table.scope(live=False)} AND ({table.ref(DELETED)} OR {differs})"
                session.run(f"UPDATE {relation} t SET {changes} FROM {shadow} WHERE {due}")
            new = f"NOT EXISTS (SELECT 1 FROM {relation} t WHERE {match} AND {table.scope()})"
        values |= marks | {name: dialect.literal(value) for name, value in table.stamps.items()}
        columns = ", ".join(dialect.quote(table.column(name).name) for name in values)
        session.query(
            f"INSERT INTO {dialect.table(table.stored.name)} ({columns}) {dialect.inserting} "
            f"SELECT {', '.join(values.values())} FROM {shadow} WHERE {new}",
            *dialect.analyze(table.stored.name),
        )


def drop(dialect: Dialect, session: Session, shadows: Sequence[TableName]) -> None:
    session.query(*dialect.begin)
    session.lock(shadows[0].name)
    session.query(*(f"DROP TABLE IF EXISTS {dialect.table(shadow)}" for shadow in shadows), "COMMIT")
