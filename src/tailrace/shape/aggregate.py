"""Counts, sums, averages, minima and maxima by group, kept right under updates and deletes.

The state has a row per group and combination of *kept* values, with its multiplicity and its running sums. Values
are kept where a result cannot be undone by subtraction: minima, maxima, and sums of floats, which would drift.

The state's columns are `n` for the multiplicity, `g0`, `g1`... for the group, and for measure number i its count
`c{i}` and either its kept value `k{i}` or its sum `s{i}`. Targets store the state, so these are a stored format.

A minimum needs only a group's few lowest values. The others are *forgotten*: they are counted, with NULL in `k{i}`.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tailrace.formats import typed
from tailrace.model.batch import Batch, Op, Rows, as_mask
from tailrace.model.errors import TableError
from tailrace.model.fold import fold
from tailrace.model.row_values import without_values
from tailrace.model.schema import Column, Kind
from tailrace.shape.expressions import Expression, compile_expression

_CALL = re.compile(r"\s*(count|sum|avg|min|max)\s*\((.*)\)\s*", re.IGNORECASE | re.DOTALL)
_KEPT_VALUES = 4_000
"""The groups share so many values for each minimum or maximum."""
_FEWEST_KEPT_VALUES = 4


@dataclass(frozen=True)
class Measure:
    name: str
    function: str
    argument: Expression

    @staticmethod
    def compile(name: str, text: str, columns: Sequence[Column], where: str) -> "Measure":
        call = _CALL.fullmatch(text)
        if not call or not _never_closes_early(call[2]) or re.match(r"\s*distinct\b", call[2], re.IGNORECASE):
            raise TableError(f"{where}: write one of count, sum, avg, min and max around an expression.")
        function = call[1].lower()
        argument = compile_expression("1" if call[2].strip() in ("*", "") else call[2], columns, where)
        if function in ("sum", "avg") and argument.type.kind not in (Kind.INT, Kind.DECIMAL, Kind.FLOAT):
            raise TableError(f"{where}: {function} needs a number, not {argument.type_name}.")
        return Measure(name, function, argument)

    @property
    def kept(self) -> bool:
        """Says whether the state keeps each distinct value, because subtraction cannot undo the result."""
        if self.is_extreme:
            return True
        return self.function != "count" and self.argument.type.kind is Kind.FLOAT

    @property
    def is_extreme(self) -> bool:
        return self.function in ("min", "max")

    def kept_value(self, index: int) -> str:
        return typed.parse(f"k{index}", typed.type_name(self.argument.type))

    @property
    def sum_type(self) -> str:
        return f"DECIMAL(38,{self.argument.type.scale or 0})"

    @property
    def type_name(self) -> str:
        if self.function == "count":
            return "BIGINT"
        if self.function == "avg":
            return "DOUBLE"
        if self.function == "sum":
            return "DOUBLE" if self.kept else self.sum_type
        return typed.type_name(self.argument.type)

    def result(self, index: int) -> str:
        """Returns SQL for the measure's value over a group's rows of the state."""
        value = self.kept_value(index)
        if self.is_extreme:
            return f"{self.function}({value})"
        if self.kept:
            count = f"sum(n) FILTER (k{index} IS NOT NULL)"
            total = f"sum(n * {value}::DOUBLE ORDER BY k{index})"
        else:
            count = f"sum(c{index})"
            total = f"sum(s{index})"
        if self.function == "count":
            return f"coalesce({count}, 0)"
        if self.function == "avg":
            return f"CASE WHEN {count} > 0 THEN {total}::DOUBLE / {count} END"
        return f"CASE WHEN {count} > 0 THEN {total} END"


def _never_closes_early(text: str) -> bool:
    """Tells the argument of `sum((a) + (b))` from what would pass for one in `sum(a) + sum(b)`."""
    bare = re.sub(r"""'[^']*'|"[^"]*\"""", "", text)
    depth = 0
    for character in bare:
        if character == "(":
            depth += 1
        elif character == ")":
            depth -= 1
        if depth < 0:
            return False
    return True


@dataclass(frozen=True)
class Aggregate:
    """An aggregate's input has the `by` columns, and each measure's argument under the measure's name."""

    by: tuple[Column, ...]
    measures: tuple[Measure, ...]

    @property
    def columns(self) -> list[Column]:
        return [*self.by, *(Column(measure.name, typed.logical_type(measure.type_name)) for measure in self.measures)]

    def tally(self, rows: Rows, sign: int = 1) -> pa.Table:
        """Returns the state that these rows alone would give. A `sign` of -1 gives the state that takes them away."""
        values = [f"{sign} AS n"]
        for index, column in enumerate(self.by):
            value = f"c{index}"
            if column.type.kind is Kind.DECIMAL and column.type.scale is None:
                # Trailing zeros are trimmed, since 1.0 and 1.00 are one group.
                value = rf"regexp_replace(c{index}, '(\.\d*[1-9])0+$|\.0+$', '\1')"
            values.append(f"{value} AS g{index}")
        for index, measure in enumerate(self.measures):
            text = f"rows.c{len(self.by) + index}"
            values.append(f"{sign} * ({text} IS NOT NULL)::BIGINT AS c{index}")
            if measure.kept:
                values.append(f"{text} AS k{index}")
            elif measure.function != "count":
                values.append(f"CAST({text} AS {measure.sum_type}) * {sign} AS s{index}")
        texts = typed.numbered(rows.column(column.name) for column in self.columns)
        return self._regroup(f"(SELECT {', '.join(values)} FROM rows)", texts)

    def _regroup(self, relation: str, rows: pa.Table) -> pa.Table:
        values = [*self._group_columns, "sum(n)::BIGINT AS n"]
        for index, measure in enumerate(self.measures):
            values.append(f"sum(c{index})::BIGINT AS c{index}")
            if measure.kept:
                values.append(f"k{index}")
            elif measure.function != "count":
                values.append(f"sum(s{index})::{measure.sum_type} AS s{index}")
        return _evaluate(f"SELECT {', '.join(values)} FROM {relation} GROUP BY ALL HAVING count(*) > 0", rows)

    @property
    def _group_columns(self) -> list[str]:
        return [f"g{index}" for index in range(len(self.by))]

    def results(self, state: pa.Table) -> Rows:
        values = []
        spelled = []
        for index, measure in enumerate(self.measures):
            values.append(f"CAST({measure.result(index)} AS {measure.type_name}) AS v{index}")
            spelled.append(typed.spell(f"v{index}", measure.type_name))
        inner = f"SELECT {', '.join([*self._group_columns, *values])} FROM rows GROUP BY ALL"
        table = _evaluate(f"SELECT {', '.join([*self._group_columns, *spelled])} FROM ({inner})", state)
        return Rows.from_arrow(table.rename_columns([column.name for column in self.columns]))

    def count(self, pieces: Iterable[Rows]) -> pa.Table:
        """Returns the state that all these rows give."""
        tallies = [self.tally(Rows(0))]
        for rows in pieces:
            tallies.append(self.tally(rows))
            # Merging only once the tallies have doubled bounds both the memory and the repeated work.
            if sum(map(len, tallies)) > 2 * len(tallies[0]):
                tallies = [self._add_counted(tallies)]
        state = self._add_counted(tallies)
        # With each group's rows together, the end of the state has whole groups for a target to store.
        return state.take(pc.sort_indices(self.group_keys(state)))

    def _add_counted(self, tallies: Sequence[pa.Table]) -> pa.Table:
        state = self.add(tallies[0], tallies[1:])
        return self.forgetting(state, self.values_to_keep(state))

    @property
    def sums_floats(self) -> bool:
        """Such a state has every row's value, and can forget none."""
        return any(measure.kept and not measure.is_extreme for measure in self.measures)

    @property
    def _forgetful(self) -> dict[int, Measure]:
        if self.sums_floats:
            return {}
        return {index: measure for index, measure in enumerate(self.measures) if measure.is_extreme}

    @property
    def _per_group(self) -> str:
        return f"PARTITION BY {', '.join(self._group_columns)}" if self.by else ""

    def values_to_keep(self, state: pa.Table) -> int:
        """The fewer the groups, the more it costs to count one again, and so the more values each may keep."""
        groups: int = pc.count_distinct(self.group_keys(state)).as_py() if self._forgetful else 1
        return max(_KEPT_VALUES // max(groups, 1), _FEWEST_KEPT_VALUES)

    def forgetting(self, state: pa.Table, keep: int) -> pa.Table:
        """Returns the state with only so many of each group's lowest or highest values."""
        if not self._forgetful or len(state) <= keep:
            return state
        replaced = []
        for index, measure in self._forgetful.items():
            order = f"{measure.kept_value(index)} {'ASC' if measure.function == 'min' else 'DESC'} NULLS LAST"
            rank = f"dense_rank() OVER ({self._per_group} ORDER BY {order})"
            replaced.append(f"CASE WHEN {rank} <= {keep} THEN k{index} END AS k{index}")
        return self._regroup(f"(SELECT * REPLACE ({', '.join(replaced)}) FROM rows)", state)

    def add(self, state: pa.Table, tallies: Sequence[pa.Table]) -> pa.Table:
        """Adds tallies to a state. A value that lies among those that its group has forgotten is forgotten too."""
        rows = pa.concat_tables([state, *tallies])
        relation = "rows"
        if self._forgetful:
            rows = rows.append_column("earlier", pa.array(np.arange(len(rows)) < len(state)))
            replaced = [self._unless_forgotten(index, measure) for index, measure in self._forgetful.items()]
            relation = f"(SELECT * REPLACE ({', '.join(replaced)}) FROM rows)"
        added = self._regroup(relation, rows)
        return added.filter(pc.not_equal(added["n"], 0))

    def _unless_forgotten(self, index: int, measure: Measure) -> str:
        value = measure.kept_value(index)
        group = f"OVER ({self._per_group})"
        has_forgotten = f"sum(c{index}) FILTER (earlier AND k{index} IS NULL) {group} > 0"
        if measure.function == "min":
            is_beyond = f"{value} > max({value}) FILTER (earlier) {group}"
        else:
            is_beyond = f"{value} < min({value}) FILTER (earlier) {group}"
        return f"CASE WHEN {has_forgotten} AND {is_beyond} THEN NULL ELSE k{index} END AS k{index}"

    def unanswerable(self, state: pa.Table) -> Rows:
        """Returns the groups that have only forgotten values left, or lost a row that they never had."""
        keys = self.group_keys(state)
        found = as_mask(pc.less(state["n"].combine_chunks(), 0))
        for index in self._forgetful:
            is_kept = state[f"k{index}"].combine_chunks().is_valid()
            has_values = as_mask(pc.greater(state[f"c{index}"].combine_chunks(), 0))
            found = found | has_values & ~as_mask(pc.is_in(keys, keys.filter(is_kept)))
        return self.groups_of(state.filter(found))

    def groups_of(self, state: pa.Table) -> Rows:
        """Returns the `by` columns of each of the state's rows."""
        names = {f"g{index}": column.name for index, column in enumerate(self.by)}
        return Rows.from_arrow(state.select(self._group_columns)).rename(names)

    def group_keys(self, state: pa.Table) -> pa.Array:
        return self.keys_of(self.groups_of(state))

    def keys_of(self, rows: Rows) -> pa.Array:
        return rows.encode([column.name for column in self.by])

    def difference(self, before: Rows, after: Rows, table: str, mark: str, time: int) -> Batch:
        """Returns the changes that turn these results into those."""
        names = [column.name for column in self.columns]
        deletes = Batch.of(table, Op.DELETE, before, mark, time)
        inserts = Batch.of(table, Op.INSERT, after, mark, time)
        # The first fold cancels the results that stayed the same, and the second pairs the others by group.
        changes = fold(Batch.concat([deletes, inserts]), (), names)
        if pc.count_distinct(self.keys_of(before)).as_py() == len(before):
            changes = fold(changes, [column.name for column in self.by], names)
        return replace(changes, layout=tuple(names))


def _evaluate(query: str, rows: pa.Table) -> pa.Table:
    import duckdb

    try:
        return typed.evaluate(query, rows=rows)
    except duckdb.DataError as error:
        reason = without_values(str(error).partition("Error: ")[2])
        raise TableError(f"An aggregate cannot be computed: {reason}") from error
