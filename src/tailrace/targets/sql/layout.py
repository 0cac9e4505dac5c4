"""The columns and keys that a destination gets, and the statements that create them."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tailrace.model.destination import VALID_TO, Destination, Evolution, Mode
from tailrace.model.schema import Column, TableName
from tailrace.targets.sql.dialect import Dialect, Session, Stored, StoredColumn

INDEX_MARK = "_tailrace_"


@dataclass(frozen=True)
class Key:
    kind: str
    """PRIMARY KEY, UNIQUE or INDEX."""
    columns: tuple[str, ...]
    expression: str = ""
    """Follows the columns in an INDEX."""


def keys_of(dialect: Dialect, table: Destination) -> list[Key]:
    origin = (table.origin_column,) if table.origin_column else ()
    primary = table.primary_key if set(table.primary_key) <= set(table.names) else ()
    keys = []
    if table.mode is Mode.CHANGES:
        if table.key and any(column.may_be_missing for column in table.columns):
            keys = [Key("INDEX", (*table.key, *origin, "_seq"))]
    elif not table.key:
        # A deferrable key may be held by two rows in the middle of a transaction.
        keys = [Key("INDEX", (*primary, *origin))] if primary else []
    elif table.mode is Mode.HISTORY:
        keys = [Key("INDEX", (*table.key, *origin), f"({dialect.quote(VALID_TO)} IS NULL)")]
    elif table.mode is Mode.MIRROR and primary and set(primary) != set(table.key):
        keys = [Key("PRIMARY KEY", (*primary, *origin)), Key("UNIQUE", (*table.key, *origin))]
    else:
        keys = [Key("PRIMARY KEY", (*(primary if set(primary) == set(table.key) else table.key), *origin))]
    types = {column.name: dialect.type_name(column.type) for column in table.all_columns}
    keys = [key for key in keys if all(dialect.indexable(types[name]) for name in key.columns)]
    return [key for key in keys if key.kind != "INDEX" or dialect.plain_indexes]


def key_statements(dialect: Dialect, keys: Sequence[Key], name: TableName, label: str) -> list[str]:
    """`label` is the name by which the table will be known."""
    statements = []
    for key in keys:
        index = dialect.quote(f"{label.encode()[:40].decode(errors='ignore')}{INDEX_MARK}{secrets.token_hex(4)}")
        parts = ", ".join(filter(None, [*map(dialect.quote, key.columns), key.expression]))
        if key.kind == "INDEX":
            statements.append(f"CREATE INDEX {index} ON {dialect.table(name)} ({parts})")
        else:
            statements.append(f"ALTER TABLE {dialect.table(name)} ADD CONSTRAINT {index} {key.kind} ({parts})")
    return statements


def planned(dialect: Dialect, column: Column) -> StoredColumn:
    return StoredColumn(column.name, dialect.type_name(column.type), column.type, column.nullable)


def create_statement(dialect: Dialect, name: TableName, columns: Sequence[StoredColumn]) -> str:
    definitions = (
        f"{dialect.quote(c.name)} {c.declared}{'' if c.nullable else ' NOT NULL'}"
        + (f" DEFAULT {c.default}" if c.default else "")
        for c in columns
    )
    return f"CREATE TABLE {dialect.table(name)} ({', '.join(definitions)})"


def rename_statement(dialect: Dialect, name: TableName, to: str) -> str:
    return f"ALTER TABLE {dialect.table(name)} RENAME TO {dialect.quote(to)}"


def create(dialect: Dialect, session: Session, table: Destination) -> Stored:
    """Returns just enough of a description to insert from another table."""
    columns = [planned(dialect, column) for column in table.all_columns]
    keys = key_statements(dialect, keys_of(dialect, table), table.name, table.name.name)
    session.query(create_statement(dialect, table.name, columns), *keys)
    return Stored(table.name, dialect.table(table.name), {dialect.fold(column.name): column for column in columns})


def alters(evolution: Evolution) -> bool:
    return evolution.old is not None and (evolution.old.all_columns != evolution.new.all_columns or evolution.rekeyed)


def outcome(dialect: Dialect, evolution: Evolution, stored: Stored | None) -> dict[str, StoredColumn]:
    """Each column of the destination as it will be once the table has been created or altered."""
    before = {new.name: old for old, new in evolution.pairs}
    # Other tasks still need what this one no longer does.
    keep = evolution.keep or bool(evolution.new.origin_column)
    result = {}
    for new in evolution.new.all_columns:
        old, wanted = before.get(new.name), planned(dialect, new)
        names = [dialect.fold(column.name) for column in (new, old) if column]
        found = next((stored.columns[name] for name in names if stored and name in stored.columns), None)
        if found and (evolution.old is None or found.generated):
            wanted = found
        elif found:
            nullable = found.nullable or (new.nullable and not (old and old.nullable))
            as_made = old is not None and found.declared == dialect.type_name(old.type)
            wide = found.type.holds(new.type) and not found.type.rounds(new.type) and (keep or not as_made)
            same = found.declared == wanted.declared or (old is not None and str(old.type) == str(new.type))
            wanted = replace(found if same or wide else wanted, nullable=nullable, default=found.default)
        result[new.name] = replace(wanted, name=new.name)
    return result
