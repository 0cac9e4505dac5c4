"""A table's partitions, and the scopes that hold their rows."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Any

from tailrace.drivers.mysql.connection import Connection
from tailrace.drivers.mysql.types import among
from tailrace.model.schema import Column, Kind
from tailrace.model.scope import Range, Scope, rows_with
from tailrace.sources.mysql.ddl.tokens import Words, tokens, unquoted

_PARTITIONS = """SELECT table_name, partition_method, partition_expression, partition_name, partition_description,
                        subpartition_name
                 FROM information_schema.partitions WHERE table_schema = %s AND {} AND partition_name IS NOT NULL
                 ORDER BY partition_ordinal_position, subpartition_ordinal_position"""
_DAY = 86400
_DAYS_BEFORE_YEAR_ONE = 366
"""As TO_DAYS counts them, through the first of January."""
_FUNCTIONS = ("YEAR", "TO_DAYS", "TO_SECONDS", "UNIX_TIMESTAMP")
_CALL = re.compile(r"(\w+)\('([^']*)'\)")


@dataclass(frozen=True)
class Partition:
    name: str
    values: tuple[str, ...] = ()
    """The first column's upper bound, or its listed values, each as SQL. It is empty if none are known."""
    subpartitions: tuple[str, ...] = ()


def read_partition(words: Words) -> Partition:
    """From its definition in a statement."""
    words.skip("PARTITION")
    name = words.name()
    if words.skip("VALUES LESS THAN"):
        return Partition(name, _first_values(words.group())[:1])
    return Partition(name, _first_values(words.group()) if words.skip("VALUES IN") else ())


def _first_values(items: Sequence[Words]) -> tuple[str, ...]:
    return tuple("".join((item.group() or [item])[0].rest) for item in items)


def read_partitioning(connection: Connection, database: str, tables: Collection[str]) -> dict[str, dict[str, Any]]:
    """For each table that is partitioned by RANGE or LIST, what `Partitioning` needs, as JSON values."""
    found: dict[str, dict[str, Any]] = {}
    partitions: defaultdict[str, dict[str, list[Any]]] = defaultdict(dict)
    rows = connection.run(_PARTITIONS.format(among(tables)), [database]) if tables else []
    for table, method, expression, name, description, subpartition in rows:
        if method.startswith(("RANGE", "LIST")):
            entry = partitions[table].setdefault(name, [name, description, []])
            entry[2] += [subpartition] if subpartition else []
            found[table] = {"method": method.split()[0], "expression": expression}
    return {table: facts | {"partitions": list(partitions[table].values())} for table, facts in found.items()}


def keeps_bounds(old: dict[str, Any] | None, new: dict[str, Any] | None) -> bool:
    """Whether partitions were at most dropped, or added at the end, so that none has lost a part of its range."""
    if not old or not new:
        return not new
    kept = [partition for partition in old["partitions"] if partition in new["partitions"]]
    added = {name for name, *_ in new["partitions"][len(kept) :]}
    is_extended = new["partitions"][: len(kept)] == kept and added.isdisjoint(name for name, *_ in old["partitions"])
    return is_extended and old["expression"] == new["expression"]


class Partitioning:
    """One table's partitions, as one statement after another changes them."""

    def __init__(self, facts: dict[str, Any]) -> None:
        self._is_list = facts["method"] == "LIST"
        expressions = Words(list(tokens(facts["expression"]))).split()
        self._has_more_columns = len(expressions) > 1
        self._function, self.column = _function_and_column(expressions[0])
        """The column is empty if the expression is not one that we can invert."""
        self._partitions = []
        for name, description, subpartitions in facts["partitions"]:
            values = _first_values(Words(list(tokens(description or ""))).split())
            self._partitions.append(Partition(name, values if self._is_list else values[:1], tuple(subpartitions)))

    def _index(self, name: str) -> int | None:
        for index, partition in enumerate(self._partitions):
            if name.lower() in (each.lower() for each in (partition.name, *partition.subpartitions)):
                return index
        return None

    def replace(self, names: Collection[str], added: Sequence[Partition]) -> None:
        """Without `names`, the partitions are added at the end."""
        gone = [index for index in map(self._index, names) if index is not None]
        at = min(gone, default=len(self._partitions))
        self._partitions = [partition for index, partition in enumerate(self._partitions) if index not in gone]
        self._partitions[at:at] = [partition for partition in added if self._index(partition.name) is None]

    def loses_rows(self, name: str, added: Sequence[Partition]) -> bool:
        """Reorganizing a LIST partition deletes the rows whose values the new partitions leave out."""
        index = self._index(name)
        kept = {value for partition in added for value in partition.values}
        values = () if index is None else self._partitions[index].values
        return self._is_list and (not values or not set(values) <= kept)

    def takes_impossible_dates(self, name: str) -> bool:
        """These functions give NULL for a date such as 2031-00-00, so it goes where NULL goes."""
        index = self._index(name)
        if index is None or self._function not in ("TO_DAYS", "TO_SECONDS"):
            return False
        if self._is_list:
            return "NULL" in map(str.upper, self._partitions[index].values)
        return index == 0

    def scopes(self, name: str, column: Column) -> list[Scope]:
        """These hold the partition's rows, but for impossible dates. The table is partitioned by `column`."""
        index = self._index(name)
        if index is None:
            return [Scope()]
        if self._is_list:
            return self._listed(self._partitions[index].values, column)
        low = self._bound(index - 1, column) if index else None
        high = self._bound(index, column)
        if low is None and high is None:
            return [Scope()]
        # A later column, or the time of day, may put a row below a bound that its first column equals.
        includes_high = self._has_more_columns or (self._function == "TO_SECONDS" and column.type.kind is Kind.DATE)
        scopes = [Scope((Range(column.name, low, high, includes_high),))]
        if low is None and column.nullable:
            scopes.append(rows_with([column.name], [[None]]))
        return scopes

    def _bound(self, index: int, column: Column) -> str | None:
        values = self._partitions[index].values
        return _lowest_with(self._function, values[0], column.type.kind) if values else None

    def _listed(self, values: Sequence[str], column: Column) -> list[Scope]:
        kind = column.type.kind
        exact: list[list[str | None]] = []
        scopes = []
        for value in values:
            if value.upper() == "NULL":
                exact.append([None])
            elif (low := _lowest_with(self._function, value, kind)) is None:
                return [Scope()]
            elif not self._function:
                exact.append([low])
            elif value.isdigit():
                bounds = Range(column.name, low, _lowest_with(self._function, str(int(value) + 1), kind))
                scopes.append(Scope((replace(bounds, includes_high=bounds.high == low),)))
            else:
                return [Scope()]
        if exact:
            scopes.append(rows_with([column.name], exact))
        return scopes or [Scope()]


def _function_and_column(words: Words) -> tuple[str, str]:
    """FLOOR changes nothing about which whole numbers a value lies between."""
    if len(words.rest) == 1:
        return "", words.name()
    function = words.take().upper()
    arguments = words.group()
    if words or len(arguments) != 1:
        return "", ""
    inner, column = _function_and_column(arguments[0])
    if function == "FLOOR" and inner == "UNIX_TIMESTAMP":
        return inner, column
    return (function, column) if function in _FUNCTIONS and not inner else ("", "")


def _lowest_with(function: str, value: str, kind: Kind) -> str | None:
    """The column's lowest value, in canonical text, for which the function gives `value`. None if it is not known.

    Text has none, because a target may not compare it as the source does.
    """
    if kind in (Kind.INT, Kind.DECIMAL):
        return str(int(value)) if not function and re.fullmatch("-?[0-9]+", value) else None
    moment = None
    with suppress(ValueError, OverflowError):
        moment = _moment(function, value)
    if moment is None or moment.tzinfo or moment.microsecond:
        return None
    spellings = {Kind.DATE: str(moment.date()), Kind.TIMESTAMP: str(moment), Kind.TIMESTAMPTZ: f"{moment}+00"}
    # Any other function of a TIMESTAMP would depend on the session's time zone.
    return spellings.get(kind) if (kind is Kind.TIMESTAMPTZ) == (function == "UNIX_TIMESTAMP") else None


def _moment(function: str, value: str) -> datetime | None:
    """A statement may give a bound as a call, such as TO_DAYS('2030-01-01'). The catalog gives its result."""
    if not function:
        return datetime.fromisoformat(unquoted(value))
    if call := _CALL.fullmatch(value):
        moment = datetime.fromisoformat(call[2])
        if call[1].upper() != function or function in ("YEAR", "UNIX_TIMESTAMP"):
            return None
        return moment if function == "TO_SECONDS" else datetime.combine(moment, datetime.min.time())
    number = int(value)
    if function == "YEAR":
        return datetime(number, 1, 1)
    if function == "UNIX_TIMESTAMP":
        return datetime(1970, 1, 1) + timedelta(seconds=number)
    seconds = number * _DAY if function == "TO_DAYS" else number
    return datetime.min + timedelta(seconds=seconds - _DAYS_BEFORE_YEAR_ONE * _DAY)
