"""The statements that read and write one table by sets of rows. Every one keeps to the task's own rows."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime, timedelta
from functools import cached_property

import numpy as np
import pyarrow as pa

from tailrace.model.batch import Indices, Mask, Rows, constant
from tailrace.model.destination import DELETED, VALID_TO, Destination, Mode
from tailrace.model.errors import TableError
from tailrace.targets.sql.dialect import Dialect, Outputs, Session, Stored, StoredColumn
from tailrace.targets.sql.grammar import ALWAYS, both
from tailrace.targets.sql.keyless import end_by_rewriting, end_by_row_id
from tailrace.targets.sql.stage import NUMBER, Stage

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


class SqlTable:
    """Statements know the stored table as `t`."""

    def __init__(
        self, dialect: Dialect, table: Destination, stored: Stored, task: str, cycle_id: int | None = None
    ) -> None:
        self.dialect, self.destination, self.stored, self._task = dialect, table, stored, task
        self.key, self.names = table.key, table.names
        self._touch = {table.cycle_column: str(cycle_id)} if table.cycle_column and cycle_id is not None else {}
        self.stamps = self._touch | ({table.origin_column: task} if table.origin_column else {})
        self.stamp_constants = self.stamps | (
            {table.origin_column: dialect.literal(task)} if table.origin_column else {}
        )
        self._types = {column.name: column.type for column in table.all_columns}

    def column(self, name: str) -> StoredColumn:
        if column := self.stored.columns.get(self.dialect.fold(name)):
            return self.dialect.holding(column, self._types[name]) if name in self._types else column
        where = self.destination.name
        raise TableError(f"{where} on the target has no column {name}.", f"Run `tailrace reload TASK {where}`.")

    def ref(self, name: str, alias: str = "t") -> str:
        return f"{alias}.{self.dialect.quote(self.column(name).name)}"

    def refs(self, names: Sequence[str], alias: str = "t") -> dict[str, str]:
        return {name: self.ref(name, alias) for name in names}

    def writable(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if not self.column(name).generated]

    @cached_property
    def _unique(self) -> list[set[str]]:
        """The columns of each unique index, but for the origin."""
        origin = {self.dialect.fold(self.destination.origin_column or "")}
        return [set(index.columns) - origin for index in self.stored.indexes if index.unique]

    @cached_property
    def _folded_key(self) -> set[str]:
        return set(map(self.dialect.fold, self.key))

    @property
    def key_is_unique(self) -> bool:
        return any(columns and columns <= self._folded_key for columns in self._unique)

    @property
    def has_other_unique(self) -> bool:
        return any(not (columns and columns <= self._folded_key) for columns in self._unique)

    @property
    def extras(self) -> list[str]:
        """The user's own columns."""
        ours = {self.dialect.fold(column.name) for column in self.destination.all_columns}
        return self.writable([column.name for name, column in self.stored.columns.items() if name not in ours])

    def scope(self, live: bool = True, alias: str = "t") -> str:
        table, dialect, terms = self.destination, self.dialect, []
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
        return {name: stage.add(rows.column(name), self.column(name)) for name in names}

    def match(self, values: Mapping[str, str], alias: str = "t", exact: bool = True) -> str:
        terms = [f"{self.ref(name, alias)} {self.column(name).equals} {value}" for name, value in values.items()]
        if exact and (loose := {name: value for name, value in values.items() if self.column(name).loose}):
            terms.append(self.same(loose, alias))
        return " AND ".join(terms)

    def image(self, values: Mapping[str, str]) -> str | None:
        return self.dialect.image([(value, self.column(name)) for name, value in values.items()])

    def same(self, values: Mapping[str, str], alias: str = "t") -> str:
        """That the stored row has exactly these values, NULL included. It is never unknown, so it can be negated."""
        stored = self.refs(list(values), alias)
        if image := self.image(values):
            return f"{self.image(stored)} = {image}"
        terms = (
            f"({self.dialect.identical(ours, values[name], self.column(name))} "
            f"OR ({ours} IS NULL AND {values[name]} IS NULL))"
            for name, ours in stored.items()
        )
        return f"CASE WHEN {' AND '.join(terms)} THEN 1 ELSE 0 END = 1"

    def assignments(self, values: Mapping[str, str]) -> dict[str, str]:
        """By quoted name, and with the cycle's stamp."""
        return {self.dialect.quote(self.column(name).name): value for name, value in {**self._touch, **values}.items()}

    def selection(self, values: Mapping[str, str]) -> tuple[str, Outputs]:
        """The start of a query for these columns' values. The name "" is for a number."""
        outputs = {name: self.column(name) if name else NUMBER for name in values}
        spelled = (self.dialect.spell(value, outputs[name]) if name else value for name, value in values.items())
        return f"SELECT {', '.join(f'{value} AS v{index}' for index, value in enumerate(spelled))}", outputs

    def read(self, session: Session, values: Mapping[str, str], rest: str, stage: Stage | None = None) -> Rows:
        start, outputs = self.selection(values)
        return session.read(f"{start} {rest}", outputs, stage)

    def read_back(self, session: Session, rows: Rows, names: Sequence[str]) -> Rows:
        """These cells as they would be read after being stored."""
        stage = self.stage()
        values = self.staged(stage, rows, names)
        if self.dialect.keeps_order:
            return self.read(session, values, f"FROM {stage}", stage)
        values[""] = stage.number(len(rows))
        found = self.read(session, values, f"FROM {stage}", stage)
        return found.select(names).take(np.argsort(_numbers(found)))

    def append(self, session: Session, rows: Rows, names: Sequence[str]) -> int:
        cells = {name: rows.column(name) for name in self.writable(names)}
        cells |= {name: constant(value, len(rows)) for name, value in self.stamps.items()}
        session.append(self.stored, [self.column(name) for name in cells], list(cells.values()))
        return len(rows)

    def update(self, session: Session, rows: Rows, names: Sequence[str]) -> int:
        """Live or not. A missing cell keeps its stored value. Returns how many rows were found."""
        stage, values = self.stage(), {}
        match = self.match(self.staged(stage, rows, self.key))
        for name in self.writable([name for name in names if name not in self.key]):
            gap = rows.lacks([name])
            if not gap.all():
                values[name] = stage.add(rows.column(name), self.column(name))
                if gap.any():
                    flag = stage.add(pa.array(gap.view(np.int8)))
                    values[name] = f"CASE WHEN {flag} = 1 THEN {self.ref(name)} ELSE {values[name]} END"
        if not (assignments := self.assignments(values)):
            return int(self.present(session, rows, live=False).sum())
        statement = self.dialect.update(self.stored, assignments, self.scope(live=False), str(stage), match)
        return session.change(statement, stage)

    def delete(self, session: Session, keys: Rows) -> int:
        """Live or not."""
        stage = self.stage()
        match = self.match(self.staged(stage, keys, self.key))
        return session.change(self.dialect.delete(self.stored, self.scope(live=False), str(stage), match), stage)

    def ending(self, time: str, where: str, source: str = "", match: str = "") -> str:
        """The statement that takes rows out of the live ones, as the mode does that."""
        if self.destination.mode is Mode.MIRROR:
            return self.dialect.delete(self.stored, where, source, match)
        ended = {VALID_TO: time} if self.destination.mode is Mode.HISTORY else {DELETED: self.dialect.literal(True)}
        return self.dialect.update(self.stored, self.assignments(ended), where, source, match)

    def times(self, stage: Stage, rows: Rows) -> str:
        return self.staged(stage, rows, [VALID_TO])[VALID_TO] if self.destination.mode is Mode.HISTORY else "0"

    def moment(self, time: int) -> str:
        """Microseconds since 1970, as a constant."""
        return self.dialect.literal(_EPOCH + timedelta(microseconds=time))

    def end_all(self, session: Session, time: int, condition: str = ALWAYS) -> int:
        return session.run(self.ending(self.moment(time), both(self.scope(), condition)))

    def end(self, session: Session, rows: Rows) -> int:
        """Ends one live row for each of these, which in history mode carry `_valid_to`. Returns how many it found."""
        if not self.key:
            return (end_by_row_id if self.dialect.row_id else end_by_rewriting)(self, session, rows)
        stage = self.stage()
        match, time = self.match(self.staged(stage, rows, self.key)), self.times(stage, rows)
        return session.change(self.ending(time, self.scope(), str(stage), match), stage)

    def has_rows(self, session: Session, where: str = ALWAYS, grouping: str = "") -> bool:
        query = f"SELECT 1 AS found FROM {self.stored.relation} t WHERE {where} {grouping}"
        return bool(session.query(self.dialect.first(query, 1)))

    def present(self, session: Session, keys: Rows, live: bool = True) -> Mask:
        stage = self.stage()
        match, number = self.match(self.staged(stage, keys, self.key)), stage.number(len(keys))
        exists = f"EXISTS (SELECT 1 FROM {self.stored.relation} t WHERE {both(match, self.scope(live))})"
        found = np.ones(len(keys), np.bool_)
        found[_numbers(self.read(session, {"": number}, f"FROM {stage} WHERE NOT {exists}", stage))] = False
        return found

    def collisions(self, session: Session, rows: Rows, names: Sequence[str], own: bool) -> Indices:
        """The rows that equal a stored one, or an earlier one of these, in these columns. `own` keeps to the task's."""
        stage = self.stage()
        values, number = self.staged(stage, rows, names), stage.number(len(rows))
        match = both(self.match(values, exact=False), self.scope(live=False) if own else ALWAYS)
        nth = f"row_number() OVER (PARTITION BY {', '.join(values.values())} ORDER BY {number})"
        known = " AND ".join(f"{value} IS NOT NULL" for value in values.values())
        rest = f"""FROM (SELECT s.*, {nth} AS nth FROM {stage} WHERE {known}) s
                   WHERE nth > 1 OR EXISTS (SELECT 1 FROM {self.stored.relation} t WHERE {match})"""
        return _numbers(self.read(session, {"": number}, rest, stage))

    def fetch(self, session: Session, keys: Rows, names: Sequence[str]) -> Rows:
        """See `fold.Fetch`. In changes mode it reads each key's latest row."""
        stage = self.stage()
        values, number = self.staged(stage, keys, self.key), stage.number(len(keys))
        where = self.scope()
        if self.destination.mode is Mode.CHANGES:
            latest = f"""SELECT max({self.ref("_seq", "u")}) FROM {self.stored.relation} u
                         WHERE {both(self.match(values, "u"), self.scope(alias="u"))}"""
            where += f" AND {self.ref('_seq')} = ({latest}) AND {self.ref('_op')} IN ('load', 'insert', 'update')"
        rest = f"FROM {stage} JOIN {self.stored.relation} t ON {self.match(values)} WHERE {where}"
        found = self.read(session, {"": number, **self.refs(names)}, rest, stage)
        place = np.full(len(keys), len(found))
        place[_numbers(found)] = np.arange(len(found))
        return Rows.concat([found.select(names), Rows(1)]).take(place)


def _numbers(rows: Rows) -> Indices:
    numbers: Indices = rows.column("").cast(pa.int64()).to_numpy()
    return numbers
