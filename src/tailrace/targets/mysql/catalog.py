"""Reads tables from information_schema."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tailrace.drivers.mysql.connection import literal, quote
from tailrace.drivers.mysql.types import describe
from tailrace.model.schema import Kind, TableName
from tailrace.targets.mysql.types import Types, plain
from tailrace.targets.relational.catalog import Index, Stored, StoredColumn, indexes_of

Query = Callable[[str], list[tuple[Any, ...]]]

_COLUMNS = """
SELECT table_name, column_name, column_type, character_set_name, collation_name, is_nullable, column_default, extra
FROM information_schema.columns WHERE {} ORDER BY ordinal_position"""
_INDEXES = """
SELECT table_name, index_name, non_unique, column_name, sub_part
FROM information_schema.statistics WHERE {} ORDER BY seq_in_index"""
_CHECKS = "SELECT table_name FROM information_schema.table_constraints WHERE {} AND constraint_type = 'CHECK'"
_TRIGGERS = "SELECT event_object_table FROM information_schema.triggers WHERE {}"
_ENGINES = "SELECT table_name, engine FROM information_schema.tables WHERE {}"


@dataclass(frozen=True)
class MySQLColumn(StoredColumn):
    extra: str = ""
    """What MODIFY COLUMN would take away if it were not said again."""


class MySQLCatalog:
    def __init__(self, query: Query, types: Types, database: str, ignores_case: bool) -> None:
        self._query = query
        self._types = types
        self._database = database
        self._fold: Callable[[str], str] = str.lower if ignores_case else str

    def _read(self, query: str, names: Sequence[TableName], of: str = "table") -> dict[str, list[Any]]:
        """Returns the rows by table. Only `=` spares the server a look at every table."""
        table = "table_name" if of == "table" else f"{of}_table"
        where = f"{of}_schema = {literal(self._database)}"
        if len(names) == 1:
            where += f" AND {table} = {literal(names[0].name)}"
        elif len(names) <= 200:
            where += f" AND {table} IN ({', '.join(literal(name.name) for name in names) or 'NULL'})"
        found = defaultdict(list)
        for row in self._query(query.format(where)):
            name, *facts = (value.decode(errors="replace") if isinstance(value, bytes) else value for value in row)
            found[self._fold(name)].append(facts)
        return found

    def describe(self, names: Sequence[TableName], fully: bool) -> list[Stored]:
        columns = self._read(_COLUMNS, names)
        names = [name for name in names if self._fold(name.name) in columns]
        reads_more = fully and bool(names)
        indexes = self._read(_INDEXES, names) if reads_more else {}
        checks = self._read(_CHECKS, names) if reads_more else {}
        triggers = self._read(_TRIGGERS, names, "event_object") if reads_more else {}
        tables = []
        for name in names:
            key = self._fold(name.name)
            own = {facts[0].lower(): self._column(*facts) for facts in columns[key]}
            keys = _indexes(indexes.get(key, []))
            tables.append(Stored(name, quote(name.name), own, keys, key in triggers, key in checks))
        return tables

    def with_triggers(self, names: Sequence[TableName]) -> set[TableName]:
        found = self._read(_TRIGGERS, names, "event_object")
        return {name for name in names if self._fold(name.name) in found}

    def storage_engines(self, names: Sequence[TableName]) -> dict[TableName, list[str | None]]:
        """A table that does not exist has no entry in its list, and a view has None."""
        found = self._read(_ENGINES, names)
        return {name: [engine for (engine,) in found.get(self._fold(name.name), ())] for name in names}

    def _column(self, name: str, *facts: Any) -> MySQLColumn:
        column_type, charset, collation, nullable, default, extra = facts
        type_ = describe(self._types.engine, column_type, charset, collation)
        declared = plain(column_type + (f" CHARACTER SET {charset} COLLATE {collation}" if collation else ""))
        if default is not None and self._types.engine == "mysql" and type_.kind is not Kind.BINARY:
            if "DEFAULT_GENERATED" not in extra:
                default = default if column_type.startswith("bit") else literal(default)
            elif not default.startswith("CURRENT_TIMESTAMP"):
                default = "(" + default.replace("\\'", "'") + ")"
        return MySQLColumn(
            name,
            declared,
            type_,
            nullable == "YES",
            None if default == "NULL" else default,
            generated=bool(re.search("(?i)virtual|stored|persistent", extra)),
            loose=collation not in (None, self._types.exact),
            base="" if type_.native else self._types.name(type_),
            extra=" ".join(re.findall(r"(?i)auto_increment|on update \S+|invisible", extra)),
        )


def _indexes(rows: Sequence[Any]) -> tuple[Index, ...]:
    """A unique prefix says less than a unique column, but a primary key is still known by its columns."""
    parts = (
        (index, not int(repeats), False, None if prefix and not int(repeats) and index != "PRIMARY" else column)
        for index, repeats, column, prefix in rows
    )
    return indexes_of(parts, str.lower)
