"""A shadow that outlives the process. Each part is one transaction, which adds a row to a table of notes beside it."""

import base64
import hashlib
import secrets
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from tailrace.model.batch import Packed, Rows
from tailrace.model.destination import Destination, Evolution
from tailrace.model.errors import BadRow, Transient
from tailrace.model.resumable import LoadPart, ResumableLoader
from tailrace.model.schema import BIGINT, TEXT, Column, TableName
from tailrace.model.target import Written
from tailrace.targets.sql.bad_rows import RowChecker
from tailrace.targets.sql.control import Control
from tailrace.targets.sql.dialect import Dialect, Session, Stored
from tailrace.targets.sql.layout import create, inline_keys, key_statements
from tailrace.targets.sql.loader import SqlLoader, drop
from tailrace.targets.sql.table import SqlTable

_INDEX_ATTEMPTS = 10
_INDEX_PAUSE_SECONDS = 0.5
_NOTE_COLUMNS = (
    Column("number", BIGINT, nullable=False),
    Column("row_count", BIGINT),
    Column("note", TEXT),
    Column("attachment", TEXT),
)


def stem(prefix: str, token: str) -> str:
    """Starts the names of all the tables of the load that has this token."""
    return prefix + token.partition("-")[0]


def drop_load(dialect: Dialect, session: Session, prefix: str, token: str) -> None:
    if names := session.tables_named(stem(prefix, token)):
        drop(dialect, session, names)


class ResumableSqlLoader(SqlLoader, ResumableLoader):
    def __init__(
        self, dialect: Dialect, control: Control, evolution: Evolution, existing: Stored | None, prefix: str, token: str
    ) -> None:
        """Without a token, it is a new loader."""
        random = token.partition("-")[0] or secrets.token_hex(4)
        super().__init__(dialect, control, evolution, existing, prefix + random)
        # A shadow that was laid out for another table, such as one that has since been dropped, is of no use.
        layout = repr([self.renamable, *((each.name, each.declared, each.nullable) for each in self._columns)])
        self.token = f"{random}-{hashlib.sha256(layout.encode()).hexdigest()[:8]}"
        name = TableName(evolution.new.name.schema, f"{prefix}{random}n")
        self._notes_layout = Destination(name, _NOTE_COLUMNS, ("number",), ("number",))
        self._earlier_notes: list[str] = []
        self._unstored: list[tuple[str, ...]] = []
        """These rows wait for the table of notes to be made."""
        self._note_count = 0
        self._is_finished = False
        self._is_broken = False
        self._committing = threading.Lock()

    def resume(self, session: Session) -> bool:
        """Returns whether the target still has the load's tables."""
        notes = session.glance(self._notes_layout.name)
        finished = session.glance(self.name)
        stored = finished or session.glance(self.filling)
        if not notes or not stored:
            return False
        self.take_shadow(stored)
        self._is_finished = finished is not None
        self._notes = SqlTable(self._dialect, self._notes_layout, notes, "")
        rest = f"FROM {notes.relation} t ORDER BY {self._notes.ref('number')}"
        found = self._notes.read(session, self._notes.refs(["row_count", "note"]), rest)
        self._earlier_notes = [note or "" for note in found.column("note").to_pylist()]
        self._note_count = len(found)
        self.row_count = int(found.column("row_count")[-1].as_py()) if len(found) else 0
        self.is_kept = True
        return len(found) > 0

    def keep(self) -> None:
        with self._dialect.session() as session:
            self._control.begin(session)
            create(self._dialect, session, self._notes_layout)
            session.query("COMMIT")
            stored = session.glance(self._notes_layout.name)
            assert stored
            self._notes = SqlTable(self._dialect, self._notes_layout, stored, "")
            if self._unstored:
                self._control.begin(session)
                self._store(session, self._unstored)
                session.query("COMMIT")
        self.is_kept = True

    def _store(self, session: Session, rows: Sequence[tuple[str, ...]]) -> None:
        names = self._notes_layout.names
        try:
            self._notes.append(session, Rows.from_tuples(names, rows), names)
        except BadRow as error:
            # An earlier loader with this token has taken the number.
            raise self.interrupted() from error

    def notes(self) -> list[str]:
        return self._earlier_notes

    def attachment(self, number: int) -> bytes:
        notes = self._notes
        with self._dialect.session() as session:
            rest = f"FROM {notes.stored.relation} t WHERE {notes.ref('number')} = {number}"
            found = notes.read(session, notes.refs(["attachment"]), rest)
        if not len(found):
            raise self.interrupted()
        return base64.b64decode(found.column("attachment")[0].as_py())

    @contextmanager
    def part(self) -> Iterator[LoadPart]:
        with self._dialect.session() as session:
            self._control.begin(session)
            yield _Part(self, session, self._shadow)

    @property
    def refuses_repeats(self) -> bool:
        """The shadow was made with its key."""
        return bool(inline_keys(self._dialect, self._keys))

    @property
    def is_indexed(self) -> bool:
        return self.refuses_repeats or (self._is_finished and bool(self._keys))

    def commit_part(self, session: Session, added: int, note: str, attachment: bytes) -> int:
        with self._committing:
            if self._is_broken:
                raise self.interrupted()
            # Unless this commit is known to have succeeded, only a new loader can tell what the shadow holds.
            self._is_broken = True
            number = self._note_count
            row = (str(number), str(self.row_count + added), note, base64.b64encode(attachment).decode())
            if self.is_kept:
                self._store(session, [row])
            else:
                self._unstored.append(row)
            session.query("COMMIT")
            self._is_broken = False
            self.row_count += added
            self._note_count += 1
            return number

    def remove_repeated(self, keys: Iterable[Rows]) -> None:
        if self._is_finished or self.refuses_repeats:
            return
        # An engine that cannot hash needs its plain index to find the rows.
        plain = [key for key in self._keys_to_add() if key.kind == "INDEX"]
        if plain:
            with self._dialect.session() as session:
                self._control.begin(session)
                session.query(*key_statements(self._dialect, plain, self.filling, self.name.name), "COMMIT")
            self._added_keys += plain
        super().remove_repeated(keys)

    def finish(self) -> None:
        if self._is_finished:
            return
        try:
            self._finish_patiently()
        except Transient:
            if self._is_miscounted:
                self.discard()
            raise
        self._is_finished = True
        stored = self._shadow.stored
        self.take_shadow(replace(stored, name=self.name, relation=self._dialect.table(self.name)))

    def _finish_patiently(self) -> None:
        if not self._dialect.indexes_removed_rows:
            super().finish()
            return
        for _ in range(_INDEX_ATTEMPTS):
            try:
                super().finish()
                return
            except BadRow:
                with self._dialect.session() as session:
                    if self._repeats_key(session).result():
                        raise
            time.sleep(_INDEX_PAUSE_SECONDS)
        raise Transient(f"The load of {self.evolution.new.name} waits for an older transaction on the target to end.")

    def require_whole(self, session: Session) -> None:
        """Parts that came after `finish` can be lost in a failover too."""
        if self.is_kept:
            count = session.query(f"SELECT {self._dialect.count_rows} FROM {self._notes.stored.relation}")
            if count != [(self._note_count,)]:
                raise self.interrupted()

    def _own_tables(self) -> list[TableName]:
        notes = [self._notes_layout.name] if self.is_kept else []
        return [*notes, *super()._own_tables()]


class _Part(LoadPart):
    def __init__(self, loader: ResumableSqlLoader, session: Session, shadow: SqlTable) -> None:
        self._loader = loader
        self._session = session
        self._shadow = shadow
        self._added = 0

    def remove(self, keys: Rows) -> None:
        keys, can_be_stored = RowChecker(self._session, self._shadow, isolate=True).findable(keys)
        keys = keys.take(can_be_stored)
        if len(keys):
            self._session.prepare(self._shadow.stored, len(keys), self._loader.is_indexed)
            self._added -= self._shadow.delete(self._session, keys).result()

    def write(self, rows: Rows, isolate: bool, may_repeat: bool) -> Written:
        shadow = self._shadow
        if may_repeat and self._loader.refuses_repeats:
            self.remove(rows.select(shadow.key))
        checker = RowChecker(self._session, shadow, isolate)
        count = checker.append(rows)
        self._added += count
        return replace(checker.written, rows=count)

    def write_packed(self, rows: Packed) -> None:
        self._session.append_packed(self._shadow.stored, rows)
        self._added += len(rows)

    def commit(self, note: str, attachment: bytes = b"") -> int:
        return self._loader.commit_part(self._session, self._added, note, attachment)
