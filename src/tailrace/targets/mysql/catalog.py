"""Reads tables from information_schema, and says what keeps a task from writing them."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tailrace.drivers.mysql.connection import error_code, literal, quote
from tailrace.drivers.mysql.types import describe
from tailrace.model.destination import Destination
from tailrace.model.errors import Problem, TailraceError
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
_PRIVILEGES = "SELECT, INSERT, UPDATE, DELETE, CREATE, DROP, ALTER, INDEX, CREATE TEMPORARY TABLES, TRIGGER"
_DENIED = (1044, 1142, 1143)
_TRIGGER_GRANT = re.compile(
    r"(?P<verb>GRANT|REVOKE) [A-Z_, ]*\b(TRIGGER|ALL PRIVILEGES)\b[A-Z_, ]* ON (?P<database>\*|`.+`)\.\* (TO|FROM) "
)

TRIGGERS_FIX = "Drop them until the cutover: what they would do has been done on the source."


@dataclass(frozen=True)
class MySQLColumn(StoredColumn):
    extra: str = ""
    """What MODIFY COLUMN would take away if it were not said again."""


class MySQLCatalog:
    def __init__(self, query: Query, types: Types, database: str, ignores_case: bool) -> None:
        self._query, self._types, self._database = query, types, database
        self._fold: Callable[[str], str] = str.lower if ignores_case else str

    def _read(self, query: str, names: Sequence[TableName], of: str = "table") -> dict[str, list[Any]]:
        """By table. Only `=` spares the server a look at every table."""
        schema, table = ("table_schema", "table_name") if of == "table" else (f"{of}_schema", f"{of}_table")
        where = f"{schema} = {literal(self._database)}"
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
        columns, tables = self._read(_COLUMNS, names), []
        names = [name for name in names if self._fold(name.name) in columns]
        indexes, checks, triggers = (
            self._read(query, names, of) if fully and names else {}
            for query, of in ((_INDEXES, "table"), (_CHECKS, "table"), (_TRIGGERS, "event_object"))
        )
        for name in names:
            key = self._fold(name.name)
            own = {facts[0].lower(): self._column(*facts) for facts in columns[key]}
            keys = _indexes(indexes.get(key, []))
            tables.append(Stored(name, quote(name.name), own, keys, key in triggers, key in checks))
        return tables

    def with_triggers(self, names: Sequence[TableName]) -> set[TableName]:
        found = self._read(_TRIGGERS, names, "event_object")
        return {name for name in names if self._fold(name.name) in found}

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

    def problems(self, tables: Sequence[tuple[Destination, Stored | None]]) -> list[Problem]:
        settings = "SELECT current_user(), @@read_only, @@innodb_flush_log_at_trx_commit, @@log_bin, @@binlog_format"
        ((account, read_only, flush, logs, log_format),) = self._query(settings)
        if read_only not in (0, "OFF"):
            return [Problem("The target is read-only.", "Point its URL at the primary.")]
        if logs and log_format == "STATEMENT":
            message = "The target logs statements, which InnoDB does not allow under READ COMMITTED."
            return [Problem(message, "Have the DBA run:", ("SET GLOBAL binlog_format = ROW;",))]
        # The server checks privileges on preparing a statement, which changes nothing.
        trials = (
            "CREATE TEMPORARY TABLE tailrace_trial (n int)",
            "ALTER TABLE tailrace_trial RENAME TO tailrace_trial_2",
            "CREATE TABLE tailrace_trial (n int)",
            "INSERT INTO tailrace_trial SELECT n FROM tailrace_trial",
            "UPDATE tailrace_trial SET n = 1",
            "DELETE FROM tailrace_trial",
        )
        if any(map(self._denied, trials)):
            return [Problem(f"The target's user {account} lacks privileges.", "Have the DBA run:", (self._grant(),))]
        if blindness := self.blindness():
            return [blindness]
        found, engines = [], self._read(_ENGINES, [table.name for table, _ in tables])
        for table, stored in tables:
            where, relation = str(table.name), quote(table.name.name)
            for (engine,) in engines.get(self._fold(table.name.name), ()):
                if engine is None:
                    message = f"{where} on the target is not a table."
                    found.append(Problem(message, "Choose another name with `as`.", (), where))
                elif engine.lower() not in ("innodb", "rocksdb"):
                    message = f"{where} on the target uses {engine}, which has no transactions."
                    found.append(Problem(message, "Convert it:", (f"ALTER TABLE {relation} ENGINE = InnoDB;",), where))
            if stored and stored.triggers:
                found.append(Problem(triggers_message(table.name), TRIGGERS_FIX, (), where))
        if flush not in (1, 3):
            message = "A power cut can take back the target's last commits, and the source may no longer have them."
            statement = "SET GLOBAL innodb_flush_log_at_trx_commit = 1;"
            found.append(Problem(message, "Have the DBA run:", (statement,), warning=True))
        return found

    def _grant(self) -> str:
        ((account,),) = self._query("SELECT CURRENT_USER()")
        user = "@".join(map(quote, account.rsplit("@", 1)))
        return f"GRANT {_PRIVILEGES} ON {quote(self._database)}.* TO {user};"

    def blindness(self) -> Problem | None:
        """MySQL, unlike MariaDB, lists triggers only for those who may create them."""
        if self._types.engine == "mariadb":
            return None
        verbs = set()
        # No statement that needs the privilege can be prepared, and only SHOW GRANTS includes those of roles.
        for (line,) in self._query("SHOW GRANTS"):
            found = _TRIGGER_GRANT.match(line)
            if found and self._is_our_database(found["database"]):
                verbs.add(found["verb"])
        if verbs == {"GRANT"}:
            return None
        message = "The target's user lacks the TRIGGER privilege, so it cannot see which tables have triggers."
        return Problem(message, "Have the DBA run:", (self._grant(),))

    def _is_our_database(self, granted: str) -> bool:
        """A grant names every database, or those that match a quoted pattern."""
        if granted == "*":
            return True
        pattern = granted[1:-1].replace("``", "`")
        return self._query(f"SELECT {literal(self._database)} LIKE {literal(pattern)}") == [(1,)]

    def _denied(self, statement: str) -> bool:
        try:
            self._query(f"PREPARE tailrace_trial FROM {literal(statement)}")
        except TailraceError as error:
            if error_code(error) not in (*_DENIED, 1146, 1295):
                raise
            return error_code(error) in _DENIED
        return False


def triggers_message(name: TableName) -> str:
    return f"{name} has triggers on the target, which this engine cannot silence."


def _indexes(rows: Sequence[Any]) -> tuple[Index, ...]:
    """A unique prefix says less than a unique column, but a primary key is still known by its columns."""
    parts = (
        (index, not int(repeats), False, None if prefix and not int(repeats) and index != "PRIMARY" else column)
        for index, repeats, column, prefix in rows
    )
    return indexes_of(parts, str.lower)
