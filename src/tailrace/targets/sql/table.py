"""The statements that read and write one table by sets of rows. Every one keeps to the task's own rows."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime, timedelta
from functools import cached_property

import numpy as np
import pyarrow as pa

from tailrace.model.batch import Indices, Mask, Rows, constant
from tailrace.model.destination import DELETED, VALID_TO, Destination, Mode
from tailrace.model.errors import TableError
from tailrace.targets.relational.naming import ALWAYS, both
from tailrace.targets.sql.dialect import Dialect, Outputs, Session, Stored, StoredColumn, require_written
from tailrace.targets.sql.pending import Pending, known
from tailrace.targets.sql.stage import NUMBER, Stage

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)

_ROW_NUMBER = ""
"""A query selects a staged row's number, or a count, under this name, which no column can have."""


class SqlTable:
    """A destination and the table that stores it. Statements know the stored table as `t`.

    A row is live until a change ends it. Ending a row deletes it in a mirror, marks it as deleted in soft delete mode,
    and closes its period in history mode.
    """

    def __init__(
        self, dialect: Dialect, table: Destination, stored: Stored, task: str, cycle_id: int | None = None
    ) -> None:
        self.dialect = dialect
        self.destination = table
        self.stored = stored
        self._task = task
        self.key = table.key
        self.names = table.names
        self._types = {column.name: column.type for column in table.all_columns}
        self._columns: dict[str, StoredColumn] = {}
        self._cycle_stamp: dict[str, str] = {}
        if table.cycle_column and cycle_id is not None:
            self._cycle_stamp[table.cycle_column] = str(cycle_id)
        self.stamps = dict(self._cycle_stamp)
        """Every new row gets these values in the cycle and origin columns, which are given in canonical text."""
        self.stamp_constants = dict(self._cycle_stamp)
        """These are the same values as SQL."""
        if table.origin_column:
            self.stamps[table.origin_column] = task
            self.stamp_constants[table.origin_column] = dialect.literal(task)

    def column(self, name: str) -> StoredColumn:
        if name not in self._columns:
            self._columns[name] = self._find_column(name)
        return self._columns[name]

    def _find_column(self, name: str) -> StoredColumn:
        column = self.stored.columns.get(self.dialect.normalise_name(name))
        if column is None:
            table = self.destination.name
            raise TableError(f"{table} on the target has no column {name}.", f"Run `tailrace reload TASK {table}`.")
        if name in self._types:
            return self.dialect.holding(column, self._types[name])
        return column

    def ref(self, name: str, alias: str = "t") -> str:
        return f"{alias}.{self.dialect.quote(self.column(name).name)}"

    def refs(self, names: Sequence[str], alias: str = "t") -> dict[str, str]:
        return {name: self.ref(name, alias) for name in names}

    def writable(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if not self.column(name).generated]

    @cached_property
    def _unique_columns(self) -> list[set[str]]:
        """Lists the columns of each unique index, leaving out the origin column."""
        origin = {self.dialect.normalise_name(self.destination.origin_column or "")}
        return [set(index.columns) - origin for index in self.stored.indexes if index.unique]

    @cached_property
    def _normalised_key(self) -> set[str]:
        return set(map(self.dialect.normalise_name, self.key))

    @property
    def key_is_unique(self) -> bool:
        return any(columns and columns <= self._normalised_key for columns in self._unique_columns)

    @property
    def has_other_unique(self) -> bool:
        return any(not (columns and columns <= self._normalised_key) for columns in self._unique_columns)

    @property
    def user_columns(self) -> list[str]:
        """Lists the writable columns that the user has added on the target."""
        ours = {self.dialect.normalise_name(column.name) for column in self.destination.all_columns}
        return self.writable([column.name for name, column in self.stored.columns.items() if name not in ours])

    def scope(self, live: bool = True, alias: str = "t") -> str:
        """Returns the condition that a row is the task's own and, with `live`, that no change has ended it."""
        table = self.destination
        dialect = self.dialect
        terms = []
        if table.origin_column:
            terms.append(f"{self.ref(table.origin_column, alias)} = {dialect.opaque(dialect.literal(self._task))}")
        if live and table.mode is Mode.SOFT_DELETE:
            deleted = self.ref(DELETED, alias)
            terms.append(dialect.opaque_test(f"({deleted} IS NULL OR {deleted} = {dialect.literal(False)})"))
        if live and table.mode is Mode.HISTORY:
            terms.append(dialect.opaque_test(f"({self.ref(VALID_TO, alias)} IS NULL)"))
        return both(*terms)

    def stage(self) -> Stage:
        return Stage(self.dialect.staged)

    def staged(self, stage: Stage, rows: Rows, names: Sequence[str]) -> dict[str, str]:
        """Adds these columns to the stage, and returns the SQL by which each is read."""
        return {name: stage.add(rows.column(name), self.column(name)) for name in names}

    def match(self, values: Mapping[str, str], alias: str = "t", exact: bool = True) -> str:
        """Returns the condition that a stored row has these values, in a form that an index can serve.

        A column's `=` may hold between different values, as under a collation. With `exact`, those do not match.
        """
        terms = [self.column(name).equality(self.ref(name, alias), value) for name, value in values.items()]
        if exact:
            loose = {name: value for name, value in values.items() if self.column(name).loose}
            if loose:
                terms.append(self.same(loose, alias))
        return " AND ".join(terms)

    def image(self, values: Mapping[str, str]) -> str | None:
        return self.dialect.image([(value, self.column(name)) for name, value in values.items()])

    def same(self, values: Mapping[str, str], alias: str = "t") -> str:
        """Returns the condition that a row has exactly these values, NULL too. It is never unknown, so NOT is safe."""
        stored = self.refs(list(values), alias)
        if image := self.image(values):
            return f"{self.image(stored)} = {image}"
        terms = []
        for name, ours in stored.items():
            identical = self.dialect.identical(ours, values[name], self.column(name))
            terms.append(f"({identical} OR ({ours} IS NULL AND {values[name]} IS NULL))")
        return f"CASE WHEN {' AND '.join(terms)} THEN 1 ELSE 0 END = 1"

    def assignments(self, values: Mapping[str, str]) -> dict[str, str]:
        """Returns what an UPDATE sets, by quoted name, with the cycle's stamp added."""
        stamped = {**self._cycle_stamp, **values}
        return {self.dialect.quote(self.column(name).name): value for name, value in stamped.items()}

    def selection(self, values: Mapping[str, str]) -> tuple[str, Outputs]:
        """Returns the SELECT clause for these columns' values, and a description of what it selects."""
        outputs = {}
        selected = []
        for index, (name, value) in enumerate(values.items()):
            if name == _ROW_NUMBER:
                outputs[name] = NUMBER
                selected.append(f"{value} AS v{index}")
            else:
                outputs[name] = self.column(name)
                selected.append(f"{self.dialect.spell(value, outputs[name])} AS v{index}")
        return f"SELECT {', '.join(selected)}", outputs

    def read(self, session: Session, values: Mapping[str, str], rest: str, stage: Stage | None = None) -> Rows:
        return self.send_read(session, values, rest, stage).result()

    def send_read(
        self, session: Session, values: Mapping[str, str], rest: str, stage: Stage | None = None
    ) -> Pending[Rows]:
        start, outputs = self.selection(values)
        return session.send_read(f"{start} {rest}", outputs, stage)

    def read_back(self, session: Session, rows: Rows, names: Sequence[str]) -> Pending[Rows]:
        """Returns these cells as they would be read after being stored."""
        stage = self.stage()
        values = self.staged(stage, rows, names)
        if self.dialect.keeps_order:
            return self.send_read(session, values, f"FROM {stage}", stage)
        values[_ROW_NUMBER] = stage.add_row_numbers(len(rows))
        numbered = self.send_read(session, values, f"FROM {stage}", stage)
        return numbered.then(lambda found: found.select(names).take(np.argsort(_row_numbers(found))))

    def _new_rows(self, rows: Rows, names: Sequence[str]) -> tuple[list[StoredColumn], list[pa.Array]]:
        cells = {name: rows.column(name) for name in self.writable(names)}
        cells |= {name: constant(value, len(rows)) for name, value in self.stamps.items()}
        return [self.column(name) for name in cells], list(cells.values())

    def append(self, session: Session, rows: Rows, names: Sequence[str]) -> int:
        session.append(self.stored, *self._new_rows(rows, names))
        return len(rows)

    def insert(self, session: Session, rows: Rows, names: Sequence[str]) -> Pending[int]:
        """Unlike `append`, it may queue the rows."""
        count = len(rows)
        return session.send_append(self.stored, *self._new_rows(rows, names)).then(lambda _: count)

    def update(self, session: Session, rows: Rows, names: Sequence[str]) -> Pending[int]:
        """Updates rows by key, live or not, and returns how many it found. A missing cell keeps its stored value."""
        stage = self.stage()
        match = self.match(self.staged(stage, rows, self.key))
        values = {}
        for name in self.writable([name for name in names if name not in self.key]):
            missing = rows.lacks([name])
            if missing.all():
                continue
            value = stage.add(rows.column(name), self.column(name))
            if missing.any():
                flag = stage.add(pa.array(missing.view(np.int8)))
                value = f"CASE WHEN {flag} = 1 THEN {self.ref(name)} ELSE {value} END"
            values[name] = value
        assignments = self.assignments(values)
        if not assignments:
            return self.present(session, rows, live=False).then(lambda found: int(found.sum()))
        statement = self.dialect.update(self.stored, assignments, self.scope(live=False), str(stage), match)
        return session.send_run(statement, stage)

    def delete(self, session: Session, keys: Rows) -> Pending[int]:
        """Deletes rows by key, live or not, and returns how many it found."""
        stage = self.stage()
        match = self.match(self.staged(stage, keys, self.key))
        return session.send_run(self.dialect.delete(self.stored, self.scope(live=False), str(stage), match), stage)

    def end(
        self, session: Session, time: str, where: str, source: str = "", match: str = "", stage: Stage | None = None
    ) -> Pending[int]:
        """Ends the rows that `match` one of `source`, if there is a source. Returns how many those were."""
        statement = self._ending(time, where, source, match)
        if not session.may_skip_rows(self.stored):
            return session.send_run(statement, stage)
        is_matched = f"EXISTS (SELECT 1 FROM {source} WHERE {match})" if source else ALWAYS
        rest = f"FROM {self.stored.relation} t WHERE {both(where, is_matched)}"
        (expected,) = _row_numbers(self.read(session, {_ROW_NUMBER: "count(*)"}, rest, stage))
        ended = session.run(statement, stage)
        require_written(self.stored, ended, int(expected))
        return known(ended)

    def _ending(self, time: str, where: str, source: str, match: str) -> str:
        """Returns the statement that ends rows, as the table's mode does that."""
        if self.destination.mode is Mode.MIRROR:
            return self.dialect.delete(self.stored, where, source, match)
        history = self.destination.mode is Mode.HISTORY
        ended = {VALID_TO: time} if history else {DELETED: self.dialect.literal(True)}
        return self.dialect.update(self.stored, self.assignments(ended), where, source, match)

    def end_times(self, stage: Stage, rows: Rows) -> str:
        """Stages the time at which each row ends, and returns the SQL that reads it. Only history mode needs one."""
        if self.destination.mode is not Mode.HISTORY:
            return "0"
        return stage.add(rows.column(VALID_TO), self.column(VALID_TO))

    def moment(self, time: int) -> str:
        """Spells a time, in microseconds since 1970, as a constant."""
        return self.dialect.literal(_EPOCH + timedelta(microseconds=time))

    def end_all(self, session: Session, time: int, condition: str = ALWAYS) -> Pending[int]:
        return self.end(session, self.moment(time), both(self.scope(), condition))

    def end_by_key(self, session: Session, rows: Rows) -> Pending[int]:
        """Ends the live row of each key, and returns how many it found. In history mode the rows carry `_valid_to`."""
        stage = self.stage()
        match = self.match(self.staged(stage, rows, self.key))
        time = self.end_times(stage, rows)
        return self.end(session, time, self.scope(), str(stage), match, stage)

    def has_rows(self, session: Session, where: str = ALWAYS, grouping: str = "") -> bool:
        return self.any_row(session, where, grouping).result()

    def any_row(self, session: Session, where: str = ALWAYS, grouping: str = "") -> Pending[bool]:
        query = f"SELECT 1 AS found FROM {self.stored.relation} t WHERE {where} {grouping}"
        return session.send_query(self.dialect.first(query, 1)).then(bool)

    def present(self, session: Session, keys: Rows, live: bool = True) -> Pending[Mask]:
        stage = self.stage()
        match = self.match(self.staged(stage, keys, self.key))
        number = stage.add_row_numbers(len(keys))
        exists = f"EXISTS (SELECT 1 FROM {self.stored.relation} t WHERE {both(match, self.scope(live))})"
        absent = self.send_read(session, {_ROW_NUMBER: number}, f"FROM {stage} WHERE NOT {exists}", stage)

        def flag_others(rows: Rows) -> Mask:
            found = np.ones(len(keys), np.bool_)
            found[_row_numbers(rows)] = False
            return found

        return absent.then(flag_others)

    def collisions(self, session: Session, rows: Rows, names: Sequence[str], own: bool) -> Indices:
        """Finds the rows that equal a stored one, or an earlier one of these, in the named columns.

        With `own`, only the task's own stored rows count.
        """
        stage = self.stage()
        values = self.staged(stage, rows, names)
        number = stage.add_row_numbers(len(rows))
        match = both(self.match(values, exact=False), self.scope(live=False) if own else ALWAYS)
        nth = f"row_number() OVER (PARTITION BY {', '.join(values.values())} ORDER BY {number})"
        known = " AND ".join(f"{value} IS NOT NULL" for value in values.values())
        rest = f"""FROM (SELECT s.*, {nth} AS nth FROM {stage} WHERE {known}) s
                   WHERE nth > 1 OR EXISTS (SELECT 1 FROM {self.stored.relation} t WHERE {match})"""
        return _row_numbers(self.read(session, {_ROW_NUMBER: number}, rest, stage))

    def fetch(self, session: Session, keys: Rows, names: Sequence[str]) -> Pending[Rows]:
        """Reads each key's live row, as `model.fold.Fetch` asks. In changes mode, that is the key's latest row."""
        stage = self.stage()
        values = self.staged(stage, keys, self.key)
        number = stage.add_row_numbers(len(keys))
        source = str(stage)
        match = self.match(values)
        where = self.scope()
        if self.destination.mode is Mode.CHANGES:
            # With max(), MySQL would read all of the key's changes.
            changes = f"""SELECT {self.ref("_seq", "u")} FROM {self.stored.relation} u
                          WHERE {both(self.match(values, "u"), self.scope(alias="u"))}"""
            backwards = ", ".join(f"{self.ref(name, 'u')} DESC" for name in (*self.key, "_seq"))
            latest = self.dialect.first(f"{changes} ORDER BY {backwards}", 1)
            source = f"(SELECT s.*, ({latest}) AS last_seq FROM {stage}) s"
            match += f" AND {self.ref('_seq')} = s.last_seq"
            where += f" AND {self.ref('_op')} IN ('load', 'insert', 'update')"
        rest = f"FROM {self.dialect.joined(self.stored, source, match)} WHERE {where}"

        def in_order(found: Rows) -> Rows:
            # A key that was not found points past the found rows, at one whose cells are all missing.
            place = np.full(len(keys), len(found))
            place[_row_numbers(found)] = np.arange(len(found))
            return Rows.concat([found.select(names), Rows(1)]).take(place)

        return self.send_read(session, {_ROW_NUMBER: number, **self.refs(names)}, rest, stage).then(in_order)


def _row_numbers(rows: Rows) -> Indices:
    numbers: Indices = rows.column(_ROW_NUMBER).cast(pa.int64()).to_numpy()
    return numbers
