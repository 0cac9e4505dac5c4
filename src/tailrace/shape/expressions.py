"""Users' DuckDB expressions: checked once, then evaluated over whole batches in a sandbox."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from tailrace.formats import typed
from tailrace.model.batch import Mask, Rows
from tailrace.model.errors import BadRow, TableError
from tailrace.model.names import suggest
from tailrace.model.row_values import without_values
from tailrace.model.schema import Column, Type

MAX_LENGTH = 10_000
FAILS = "the expression fails on it"

_MOST_EXPLAINED = 200
"""Only so many distinct failing inputs of a batch are explained, since each costs a query."""
_NOT_ROW_BY_ROW = {"SUBQUERY": "a subquery", "WINDOW": "a window", "STAR": "*", "PARAMETER": "a parameter"}
_CLOCKS = "now today current_date current_time current_timestamp localtime localtimestamp transaction_timestamp ago"
_UNREPEATABLE = frozenset(
    f"{_CLOCKS} current_localtime current_localtimestamp get_current_time get_current_timestamp "
    "random uuid uuidv4 uuidv7 gen_random_uuid nextval currval txid_current".split()
)


@dataclass(frozen=True)
class Expression:
    sql: str
    inputs: tuple[Column, ...]
    type_name: str
    cast_failure: str = ""
    """If this is a `cast`, it is the reason that a row is given when it fails."""

    @property
    def is_cast(self) -> bool:
        return bool(self.cast_failure)

    @property
    def type(self) -> Type:
        return typed.logical_type(self.type_name)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(column.name for column in self.inputs)


@dataclass(frozen=True)
class Evaluated:
    cells: dict[str, pa.Array]
    faults: list[tuple[str, str, Mask]]
    """Each fault is a column, a reason, and the rows that have no value for that reason."""


def compile_expression(text: str, columns: Sequence[Column], where: str) -> Expression:
    if len(text) > MAX_LENGTH:
        raise TableError(f"{where}: an expression may have {MAX_LENGTH:,} characters.")
    sql = f"(\n{text}\n)"
    words = set()
    known = {column.name.casefold() for column in columns}
    for node in _nodes(_parse(sql, where)):
        names = {name.casefold() for name in node.get("column_names", ())}
        words |= names
        if what := _NOT_ROW_BY_ROW.get(node.get("class", "")):
            raise TableError(f"{where}: an expression sees one row, so it cannot hold {what}.", "Use `lookup`.")
        if node.get("class") == "POSITIONAL_REFERENCE":
            raise TableError(f"{where}: an expression cannot refer to a column by its number.", "Write its name.")
        function = node.get("function_name", "").casefold()
        # The parser takes a clock with no brackets, such as current_date, for a column.
        clocks = (names - known) & set(_CLOCKS.split())
        if function in _UNREPEATABLE:
            clocks.add(function)
        is_age_from_now = function == "age" and len(node.get("arguments", ())) == 1
        if clocks or is_age_from_now:
            fix = "Use `cycle_column`, which leads to each row's time in tailrace_cycles, or compute it on the target."
            raise TableError(f"{where}: {min(clocks, default='age')} would not give the same value twice.", fix)
    inputs = tuple(column for column in columns if column.name.casefold() in words)
    if len({column.name.casefold() for column in inputs}) < len(inputs):
        raise TableError(f"{where}: it uses a column whose name differs from another's only in case.")
    import duckdb

    try:
        # A WHERE clause admits neither aggregates nor functions that return several rows.
        query = f"SELECT typeof(any_value({sql})) FROM {_typed_rows(inputs)} WHERE {sql} IS NULL"
        name: str = typed.evaluate(query, rows=_texts(inputs, Rows(0)))[0][0].as_py()
    except duckdb.Error as error:
        first_line = str(error).casefold().partition("\n")[0]
        unknown = [word for word in words - known if f'"{word}"' in first_line]
        if unknown:
            fix = suggest(unknown[0], (column.name for column in columns))
            raise TableError(f"{where}: there is no column {unknown[0]}.", fix) from error
        raise TableError(f"{where}: {_first_line(error)}") from error
    return Expression(sql, inputs, name)


def syntax_tree(text: str) -> dict[str, Any]:
    """Returns DuckDB's tree for an expression that has already been compiled."""
    return dict(_parse(f"(\n{text}\n)", "")[0])


def _parse(sql: str, where: str) -> Any:
    query = pa.table({"text": [f"SELECT {sql}"]})
    found = typed.evaluate("SELECT json_serialize_sql(text, skip_empty := true, skip_null := true) FROM q", q=query)
    try:
        tree = json.loads(found[0][0].as_py())
    except RecursionError:
        raise TableError(f"{where}: the expression is nested too deeply.") from None
    if tree["error"]:
        raise TableError(f"{where}: {tree['error_message']}.", "Expressions are DuckDB SQL.")
    node = tree["statements"][0]["node"]
    clauses = {"where_clause", "modifiers", "group_expressions", "having", "qualify"} & set(node)
    single = len(tree["statements"]) == 1 and len(node.get("select_list", ())) == 1
    if not single or clauses or node["from_table"]["type"] != "EMPTY":
        raise TableError(f"{where}: this is not one expression.")
    return node["select_list"]


def _nodes(tree: Any) -> Iterator[dict[str, Any]]:
    waiting = [tree]
    while waiting:
        node = waiting.pop()
        if isinstance(node, dict):
            yield node
            waiting.extend(node.values())
        elif isinstance(node, list):
            waiting.extend(node)


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0].partition("Error: ")[2] or str(error)


def _texts(inputs: Sequence[Column], rows: Rows) -> pa.Table:
    return typed.numbered([*(rows.column(column.name) for column in inputs), pa.nulls(len(rows), pa.string())])


def _typed_rows(inputs: Sequence[Column]) -> str:
    """Returns a subquery with each input in its own type, and a flag that says whether its text was not NULL."""
    values = []
    for index, column in enumerate(inputs):
        value = typed.parse(f"rows.c{index}", typed.input_type(column.type))
        values.append(f"{value} AS {typed.quote(column.name)}")
        values.append(f"rows.c{index} IS NOT NULL AS tailrace_given{index}")
    return f"(SELECT {', '.join(values) or '1'} FROM rows)"


def evaluate(expressions: Mapping[str, Expression], rows: Rows) -> Evaluated:
    """Returns the canonical text of each expression. A row on which one fails is reported, never given a NULL."""
    import duckdb

    try:
        return _evaluate(expressions, rows, tolerant=False)
    except duckdb.Error as error:
        try:
            return _evaluate(expressions, rows, tolerant=True)
        except duckdb.Error:
            raise BadRow(f"An expression fails on some row ({type(error).__name__}).") from error


def _evaluate(expressions: Mapping[str, Expression], rows: Rows, tolerant: bool) -> Evaluated:
    inputs = list(dict.fromkeys(column for expression in expressions.values() for column in expression.inputs))
    values = []
    spelled = []
    for index, expression in enumerate(expressions.values()):
        sql = f"TRY{expression.sql}" if tolerant else expression.sql
        values.append(f"{sql} AS v{index}")
        spelled.append(typed.spell(f"v{index}", expression.type_name))
    # The tests find first the inputs that their type could not hold, and then the expressions that failed.
    tests = [f"tailrace_given{index} AND {typed.quote(column.name)} IS NULL" for index, column in enumerate(inputs)]
    if tolerant:
        tests += [f"TRY({expression.sql} IS NULL) IS NULL" for expression in expressions.values()]
    inner = values + [f"{test} AS t{index}" for index, test in enumerate(tests)]
    outer = spelled + [f"t{index}" for index in range(len(tests))]
    query = f"SELECT {', '.join(outer)} FROM (SELECT {', '.join(inner)} FROM {_typed_rows(inputs)})"
    result = typed.evaluate(query, rows=_texts(inputs, rows))
    cells = Rows.from_arrow(result.select(range(len(values))).rename_columns(list(expressions))).cells
    masks = [np.asarray(column) for column in result.columns[len(values) :]]
    faults = []
    for column, mask in zip(inputs, masks, strict=False):
        if mask.any():
            reason = f"an expression reads it as {typed.input_type(column.type)}, which cannot hold the value"
            faults.append((column.name, reason, mask))
    for (name, expression), mask in zip(expressions.items(), masks[len(inputs) :], strict=False):
        if mask.any():
            faults += [(name, reason, which) for reason, which in _group_by_reason(expression, rows, mask).items()]
    return Evaluated(dict(cells), faults)


def _group_by_reason(expression: Expression, rows: Rows, failed: Mask) -> dict[str, Mask]:
    """Groups the failed rows by reason. DuckDB tells of one failure at a time, so each input is tried alone."""
    if expression.is_cast:
        return {expression.cast_failure: failed}
    by_input: dict[tuple[str | None, ...], str] = {}
    by_reason: dict[str, Mask] = {}
    for index in np.flatnonzero(failed).tolist():
        given = tuple(rows.row(index, expression.names).values())
        if given not in by_input and len(by_input) < _MOST_EXPLAINED:
            by_input[given] = _failure_reason(expression, rows.take(np.array([index])))
        reason = by_input.get(given, FAILS)
        if reason not in by_reason:
            by_reason[reason] = np.zeros(len(rows), np.bool_)
        by_reason[reason][index] = True
    return by_reason


def _failure_reason(expression: Expression, row: Rows) -> str:
    import duckdb

    try:
        _evaluate({"": expression}, row, tolerant=False)
    except duckdb.Error as error:
        return f"{FAILS}: {without_values(_first_line(error))}"
    return FAILS
