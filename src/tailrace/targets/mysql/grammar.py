"""MySQL's spelling of statements. It needs no driver, so that the generic target can share it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tailrace.model.schema import TableName
from tailrace.targets.relational.catalog import Index, Stored, StoredColumn
from tailrace.targets.sql.grammar import Grammar, listed


def exact_collation(engine: str) -> str:
    """Names the collation that tells every two texts apart, by case and by trailing spaces too."""
    return "utf8mb4_nopad_bin" if engine == "mariadb" else "utf8mb4_0900_bin"


def cast(value: str, declared: str) -> str:
    """Casts to the nearest of the few types that CAST knows."""
    name = declared.lower().replace(", ", ",").partition(" ")[0].replace("timestamp", "datetime")
    if name.startswith(("decimal", "float", "double", "date", "time")):
        nearest = name
    elif re.match(r"\w*(?<!po)int|bit|year", name):
        nearest = "DECIMAL(65,0)"
    elif re.match(r"\w*(char|text)|enum|set|json", name):
        nearest = "CHAR"
    else:
        nearest = "BINARY"
    return f"CAST({value} AS {nearest})"


class MySQLGrammar(Grammar):
    quoted_text = r"""'(?:[^'\\]|\\.)*' | "(?:[^"\\]|\\.)*" | `[^`]*` | \#[^\n]*\n?"""

    def quote(self, name: str) -> str:
        return "`" + name.replace("`", "``") + "`"

    def joined(self, table: Stored, source: str, match: str) -> str:
        # With stale statistics the optimiser would scan the table, and wait for every row that another task holds.
        join = "STRAIGHT_JOIN" if table.indexes else "JOIN"
        return f"{source} {join} {table.relation} t ON {match}" if source else f"{table.relation} t"

    def update(self, table: Stored, values: Mapping[str, str], where: str, source: str = "", match: str = "") -> str:
        assignments = listed({f"t.{name}": value for name, value in (self._unmoved(table) | dict(values)).items()})
        return f"UPDATE {self.joined(table, source, match)} SET {assignments} WHERE {where}"

    def substitute(self, table: Stored, column: str, where: str, source: str, match: str) -> str:
        # An UPDATE joins only by nested loops. The server indexes a derived table, but only by a short value.
        short = "CAST(SHA2(CONVERT({} USING utf8mb4), 256) AS BINARY(64))".format
        pairs = f"SELECT DISTINCT {short('s.c0')} AS c0, CAST(s.c1 AS CHAR(64)) AS c1 FROM {source}"
        joined = f"{table.relation} t STRAIGHT_JOIN ({pairs}) p ON p.c0 = {short(f't.{column}')}"
        values = self._unmoved(table) | {column: "p.c1"}
        return f"UPDATE {joined} SET {listed({f't.{name}': value for name, value in values.items()})} WHERE {where}"

    def _unmoved(self, table: Stored) -> dict[str, str]:
        """A column with ON UPDATE takes the present time, unless an update gives it a value."""
        clocks = (column for column in table.columns.values() if "on update" in getattr(column, "extra", "").lower())
        return {self.quote(column.name): f"t.{self.quote(column.name)}" for column in clocks}

    def delete(self, table: Stored, where: str, source: str = "", match: str = "") -> str:
        return f"DELETE t FROM {self.joined(table, source, match)} WHERE {where}"

    def definition(self, column: StoredColumn) -> str:
        # An older server would make a bare TIMESTAMP NOT NULL, and have it follow the clock.
        default = column.default or ("0" if column.declared.startswith("timestamp") and not column.nullable else None)
        null = "NULL" if column.nullable else "NOT NULL"
        return f"{self.quote(column.name)} {column.declared} {null}{f' DEFAULT {default}' if default else ''}"

    def create_table(self, name: TableName, parts: Sequence[str]) -> str:
        return f"{super().create_table(name, parts)} ENGINE=InnoDB ROW_FORMAT=DYNAMIC DEFAULT CHARSET=utf8mb4"

    def drop_key(self, name: TableName, index: Index) -> str:
        return f"ALTER TABLE {self.table(name)} DROP INDEX {self.quote(index.name)}"

    def retype_column(self, name: TableName, column: StoredColumn, to: StoredColumn, converted: str) -> list[str]:
        definition = self.definition(replace(column, declared=to.declared))
        return [f"ALTER TABLE {self.table(name)} MODIFY {definition} {getattr(column, 'extra', '')}".rstrip()]

    def allow_null(self, name: TableName, column: StoredColumn) -> list[str]:
        return self.retype_column(name, replace(column, nullable=True), column, "")

    def drop_default(self, name: TableName, column: StoredColumn) -> list[str]:
        # After DROP DEFAULT, MySQL refuses an insert that leaves the column out.
        return self.allow_null(name, replace(column, default=None))
