"""The statements that read and write one table by sets of rows. Every one keeps to the task's own rows."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tailrace.model.batch import Indices, Mask, Rows, constant
from tailrace.model.destination import DELETED, VALID_FROM, VALID_TO, Destination, Mode
from tailrace.model.errors import TableError
from tailrace.model.schema import Kind, Type
from tailrace.targets.sql.dialect import Dialect, Session, Stored, StoredColumn

_COMPARABLE = (Kind.INT, Kind.DECIMAL, Kind.UUID, Kind.TIMESTAMP, Kind.TIMESTAMPTZ, Kind.DATE)


class Stage:
    """Columns on their way into one statement, which knows them as the relation `s`."""

    def __init__(self, dialect: Dialect) -> None:
        self._dialect = dialect
        self.arrays: list[pa.Array] = []
        self._values: list[str] = []

    def add(self, values: pa.Array, column: StoredColumn | None = None) -> str:
        """As the column's type, or else as an integer."""
        name = f"c{len(self.arrays)}"
        self.arrays.append(values.cast(pa.string()))
        parsed = self._dialect.parse(name, column) if column else f"CAST({name} AS INTEGER)"
        self._values.append(f"{parsed} AS {name}")
        return f"s.{name}"

    def number(self, count: int) -> str:
        return self.add(pa.array(np.arange(count)))

    def __str__(self) -> str:
        return f"(SELECT {', '.join(self._values)} FROM {self._dialect.stage(len(self.arrays))}) s"


class SqlTable:
    """Statements know the stored table as `t`."""

    def __init__(
        self, dialect: Dialect, table: Destination, stored: Stored, task: str, cycle_id: int | None = None
    ) -> None:
        self.dialect, self.destination, self.stored, self._task = dialect, table, stored, task
        self.key, self.names = table.key, table.names
        self._touch = {table.cycle_column: str(cycle_id)} if table.cycle_column and cycle_id is not None else {}
        self.stamps = self._touch | ({table.origin_column: task} if table.origin_column else {})

    def column(self, name: str) -> StoredColumn:
        if column := self.stored.columns.get(self.dialect.fold(name)):
            return column
        where = self.destination.name
        raise TableError(f"{where} on the target has no column {name}.", f"Run `tailrace reload TASK {where}`.")

    def ref(self, name: str, alias: str = "t") -> str:
        return f"{alias}.{self.dialect.quote(self.column(name).name)}"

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
        # Subqueries hide the values from the planner, whose statistics may wrongly say that no row has them.
        table, terms = self.destination, []
        if table.origin_column:
            terms.append(f"{self.ref(table.origin_column, alias)} = (SELECT {self.dialect.literal(self._task)})")
        if live and table.mode is Mode.SOFT_DELETE:
            terms.append(f"({self.ref(DELETED, alias)} IS NOT TRUE) = (SELECT TRUE)")
        if live and table.mode is Mode.HISTORY:
            terms.append(f"({self.ref(VALID_TO, alias)} IS NULL) = (SELECT TRUE)")
        return " AND ".join(terms) or "TRUE"

    def staged(self, stage: Stage, rows: Rows, names: Sequence[str]) -> dict[str, str]:
        return {name: stage.add(rows.column(name), self.column(name)) for name in names}

    def match(self, values: Mapping[str, str], alias: str = "t", exact: bool = True) -> str:
        terms = [f"{self.ref(name, alias)} {self.column(name).equals} {value}" for name, value in values.items()]
        if exact and (loose := {name: value for name, value in values.items() if self.column(name).loose}):
            terms.append(f"{self.image({name: self.ref(name, alias) for name in loose})} = {self.image(loose)}")
        return " AND ".join(terms)

    def image(self, values: Mapping[str, str]) -> str:
        return self.dialect.image([(value, self.column(name)) for name, value in values.items()])

    def assignments(self, values: Mapping[str, str]) -> str:
        """With the cycle's stamp."""
        return ", ".join(
            f"{self.dialect.quote(self.column(n).name)} = {v}" for n, v in {**self._touch, **values}.items()
        )

    def append(self, session: Session, rows: Rows, names: Sequence[str]) -> int:
        cells = {name: rows.column(name) for name in self.writable(names)}
        cells |= {name: constant(value, len(rows)) for name, value in self.stamps.items()}
        session.append(self.stored, [self.column(name) for name in cells], list(cells.values()))
        return len(rows)

    def update(self, session: Session, rows: Rows, names: Sequence[str]) -> int:
        """Live or not. A missing cell keeps its stored value. Returns how many rows were found."""
        stage, values = Stage(self.dialect), {}
        match = f"{self.match(self.staged(stage, rows, self.key))} AND {self.scope(live=False)}"
        for name in self.writable([name for name in names if name not in self.key]):
            gap = rows.lacks([name])
            if not gap.all():
                values[name] = stage.add(rows.column(name), self.column(name))
                if gap.any():
                    flag = stage.add(pa.array(gap.view(np.int8)))
                    values[name] = f"CASE WHEN {flag} = 1 THEN {self.ref(name)} ELSE {values[name]} END"
        if not (assignments := self.assignments(values)):
            return int(self.present(session, rows, live=False).sum())
        return session.run(
            f"UPDATE {self.stored.relation} t SET {assignments} FROM {stage} WHERE {match}", stage.arrays
        )

    def delete(self, session: Session, keys: Rows) -> int:
        """Live or not."""
        stage = Stage(self.dialect)
        match = f"{self.match(self.staged(stage, keys, self.key))} AND {self.scope(live=False)}"
        return session.run(f"DELETE FROM {self.stored.relation} t USING {stage} WHERE {match}", stage.arrays)

    def _ending(self, time: str, others: str, condition: str) -> str:
        """Takes rows out of the live ones, as the mode does that."""
        if self.destination.mode is Mode.MIRROR:
            return f"DELETE FROM {self.stored.relation} t {others and f'USING {others}'} WHERE {condition}"
        ended = self.assignments({VALID_TO: time} if self.destination.mode is Mode.HISTORY else {DELETED: "TRUE"})
        return f"UPDATE {self.stored.relation} t SET {ended} {others and f'FROM {others}'} WHERE {condition}"

    def _times(self, stage: Stage, rows: Rows) -> str:
        return self.staged(stage, rows, [VALID_TO])[VALID_TO] if self.destination.mode is Mode.HISTORY else "0"

    def end_all(self, session: Session, time: str, condition: str = "TRUE") -> int:
        return session.run(self._ending(self.dialect.literal(time), "", f"{self.scope()} AND {condition}"))

    def end(self, session: Session, rows: Rows) -> int:
        """Ends one live row for each of these, which in history mode carry `_valid_to`. Returns how many it found."""
        if not self.key:
            return self._end_by_value(session, rows)
        stage = Stage(self.dialect)
        match, time = self.match(self.staged(stage, rows, self.key)), self._times(stage, rows)
        return session.run(self._ending(time, str(stage), f"{match} AND {self.scope()}"), stage.arrays)

    def _end_by_value(self, session: Session, rows: Rows) -> int:
        """Numbers the copies of each value on both sides, and pairs them."""
        stage, names = Stage(self.dialect), self.writable(self.names)
        values, time, number = self.staged(stage, rows, names), self._times(stage, rows), stage.number(len(rows))
        narrow, carried = "", ""
        if probe := self._probe(rows, names):
            narrow, carried = f"AND {self.ref(probe)} IN (SELECT probe FROM gone)", f", {values[probe]} AS probe"
        ids = [f"id{i}" for i in range(len(self.dialect.row_id))]
        hidden = list(zip(self.dialect.row_id, ids, strict=True))
        oldest = self.ref(VALID_FROM) if self.destination.mode is Mode.HISTORY else "0"
        pairs = f"""(
            WITH gone AS (SELECT {self.image(values)} AS image, {time} AS ended, {number} AS n {carried} FROM {stage}),
            kept AS (
                SELECT {", ".join(f"t.{own} AS {id_}" for own, id_ in hidden)}, {oldest} AS n,
                       {self.image({name: self.ref(name) for name in names})} AS image
                FROM {self.stored.relation} t WHERE {self.scope()} {narrow})
            SELECT {", ".join(ids)}, ended
            FROM (SELECT *, row_number() OVER (PARTITION BY image ORDER BY n) AS nth FROM gone) g
            JOIN (SELECT *, row_number() OVER (PARTITION BY image ORDER BY n) AS nth FROM kept
                  WHERE image IN (SELECT image FROM gone)) k ON g.image = k.image AND g.nth = k.nth) pairs"""
        same = " AND ".join(f"t.{own} = pairs.{id_}" for own, id_ in hidden)
        return session.run(self._ending("pairs.ended", pairs, same), stage.arrays)

    def _probe(self, rows: Rows, names: Sequence[str]) -> str | None:
        """A column whose `=` spares most rows the cost of their image, through an index if there is one."""
        indexed = {index.columns[0] for index in self.stored.indexes if index.columns}

        def merit(name: str) -> tuple[bool, int, bool]:
            distinct, kind = pc.count_distinct(rows.column(name)).as_py(), self.column(name).type.kind
            return self.dialect.fold(name) in indexed, distinct, kind not in (Kind.TEXT, Kind.DATE)

        def usable(name: str) -> bool:
            column = self.column(name)
            text = column.declared == self.dialect.type_name(Type(Kind.TEXT, column.type.precision))
            comparable = text or column.type.kind in _COMPARABLE
            return comparable and not rows.column(name).null_count

        return max(filter(usable, names), key=merit, default=None)

    def _numbers(self, session: Session, query: str, stage: Stage) -> Indices:
        numbers: Indices = session.select(query, stage.arrays, ["n"]).column("n").cast(pa.int64()).to_numpy()
        return numbers

    def present(self, session: Session, keys: Rows, live: bool = True) -> Mask:
        stage = Stage(self.dialect)
        match, number = self.match(self.staged(stage, keys, self.key)), stage.number(len(keys))
        exists = f"EXISTS (SELECT 1 FROM {self.stored.relation} t WHERE {match} AND {self.scope(live)})"
        found = np.ones(len(keys), np.bool_)
        found[self._numbers(session, f"SELECT {number} FROM {stage} WHERE NOT {exists}", stage)] = False
        return found

    def collisions(self, session: Session, rows: Rows, names: Sequence[str], own: bool) -> Indices:
        """The rows that equal a stored one, or an earlier one of these, in these columns. `own` keeps to the task's."""
        stage = Stage(self.dialect)
        values, number = self.staged(stage, rows, names), stage.number(len(rows))
        match = f"{self.match(values, exact=False)} AND {self.scope(live=False) if own else 'TRUE'}"
        nth = f"row_number() OVER (PARTITION BY {', '.join(values.values())} ORDER BY {number})"
        known = " AND ".join(f"{value} IS NOT NULL" for value in values.values())
        query = f"""SELECT {number} FROM (SELECT s.*, {nth} AS nth FROM {stage} WHERE {known}) s
                    WHERE nth > 1 OR EXISTS (SELECT 1 FROM {self.stored.relation} t WHERE {match})"""
        return self._numbers(session, query, stage)

    def fetch(self, session: Session, keys: Rows, names: Sequence[str]) -> Rows:
        """See `fold.Fetch`. In changes mode it reads each key's latest row."""
        stage = Stage(self.dialect)
        values, number = self.staged(stage, keys, self.key), stage.number(len(keys))
        match = f"{self.match(values)} AND {self.scope()}"
        if self.destination.mode is Mode.CHANGES:
            latest = f"""SELECT max({self.ref("_seq", "u")}) FROM {self.stored.relation} u
                         WHERE {self.match(values, "u")} AND {self.scope(alias="u")}"""
            match += f" AND {self.ref('_seq')} = ({latest}) AND {self.ref('_op')} IN ('load', 'insert', 'update')"
        query = f"SELECT {number}, {self.spelled(names)} FROM {stage} JOIN {self.stored.relation} t ON {match}"
        found = session.select(query, stage.arrays, ["", *names])
        place = np.full(len(keys), len(found))
        place[found.column("").cast(pa.int64()).to_numpy()] = np.arange(len(found))
        return Rows.concat([found.select(names), Rows(1)]).take(place)

    def spelled(self, names: Sequence[str]) -> str:
        return ", ".join(self.dialect.spell(self.ref(name), self.column(name)) for name in names)
