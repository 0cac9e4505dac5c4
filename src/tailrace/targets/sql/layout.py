"""The columns and keys that a destination gets on a SQL engine, and the statements that create them."""

import secrets
from collections.abc import Sequence
from dataclasses import replace

from tailrace.model.destination import VALID_TO, Destination, Evolution, Mode
from tailrace.model.schema import Column, TableName
from tailrace.targets.relational.alter_plan import keeps_columns
from tailrace.targets.relational.catalog import Key, Stored, StoredColumn
from tailrace.targets.sql.dialect import Dialect, Session
from tailrace.targets.sql.fitting import may_take
from tailrace.targets.sql.value_index import VALUE_MARK

INDEX_MARK = "_tailrace_"
"""An index with this in its name was made by Tailrace."""
_NAME_BYTES = 50
"""An index's name has this many bytes before its random part."""


def compared(table: Destination) -> set[str]:
    """The columns that may be indexed or compared with a constant, which some engines allow only for short text."""
    names = {*table.key, *table.primary_key}
    if table.origin_column:
        names.add(table.origin_column)
    if table.mode is Mode.CHANGES:
        names.add("_op")
    return names


def keys_of(dialect: Dialect, table: Destination) -> list[Key]:
    """The keys and indexes that the table needs, as far as the engine can make them."""
    types = {column.name: dialect.column_type(table, column) for column in table.all_columns}
    keys = []
    for key in _wanted_keys(dialect, table):
        prefixes = dialect.key_prefixes(table, key.columns)
        indexable = all(name in prefixes or dialect.indexable(types[name]) for name in key.columns)
        if indexable and (key.kind != "INDEX" or dialect.plain_indexes):
            keys.append(replace(key, prefixes=tuple(prefixes.items())))
    return keys


def _wanted_keys(dialect: Dialect, table: Destination) -> list[Key]:
    origin = (table.origin_column,) if table.origin_column else ()
    primary = table.primary_key if set(table.primary_key) <= set(table.names) else ()
    if table.mode is Mode.CHANGES:
        # A key's latest change gives a mend its present row, and an update the values that the log left out.
        return [Key("INDEX", (*table.key, *origin, "_seq"))] if table.key else []
    if not table.key:
        # A deferrable key may be held by two rows in the middle of a transaction.
        by_primary_key = [Key("INDEX", (*primary, *origin))] if primary else []
        return by_primary_key + value_keys(dialect, [planned(dialect, table, column) for column in table.columns])
    if table.mode is Mode.HISTORY:
        if dialect.expression_indexes:
            return [Key("INDEX", (*table.key, *origin), f"({dialect.quote(VALID_TO)} IS NULL)")]
        return [Key("INDEX", (*table.key, *origin, VALID_TO))]
    if set(primary) == set(table.key):
        return [Key("PRIMARY KEY", (*primary, *origin))]
    if table.mode is Mode.MIRROR and primary:
        return [Key("PRIMARY KEY", (*primary, *origin)), Key("UNIQUE", (*table.key, *origin))]
    return [Key("PRIMARY KEY", (*table.key, *origin))]


def value_keys(dialect: Dialect, columns: Sequence[StoredColumn]) -> list[Key]:
    """The index that finds a row by its values in these columns, if the engine can make one."""
    value_index = dialect.value_index
    if value_index and (covered := value_index.choose(columns)):
        return [Key("INDEX", (), value_index.definition(covered), finds_values=True)]
    return []


def _index_name(label: str, key: Key) -> str:
    mark = VALUE_MARK if key.finds_values else INDEX_MARK
    start = label.encode()[: _NAME_BYTES - len(mark)].decode(errors="ignore")
    return f"{start}{mark}{secrets.token_hex(4)}"


def key_statements(dialect: Dialect, keys: Sequence[Key], name: TableName, label: str) -> list[str]:
    """`label` is the name by which the table will be known."""
    return [dialect.add_key(name, key, _index_name(label, key)) for key in keys]


def inline_keys(dialect: Dialect, keys: Sequence[Key]) -> list[Key]:
    """The keys to make with their table. Where DDL commits, a crash must not leave a table without them."""
    if dialect.transactional_ddl and not dialect.inline_keys:
        return []
    return [key for key in keys if key.kind != "INDEX"]


def planned(dialect: Dialect, table: Destination, column: Column) -> StoredColumn:
    """The column as it would be made in a new table."""
    nullable = column.nullable or not dialect.not_null
    return StoredColumn(column.name, dialect.column_type(table, column), column.type, nullable)


def create_statements(
    dialect: Dialect, name: TableName, columns: Sequence[StoredColumn], keys: Sequence[Key], label: str
) -> list[str]:
    inline = inline_keys(dialect, keys)
    required: set[str] = set()
    for key in inline:
        if key.kind == "PRIMARY KEY" or not dialect.not_null:
            required.update(key.columns)
    columns = [replace(column, nullable=False) if column.name in required else column for column in columns]
    parts = [dialect.definition(column) for column in columns]
    parts += [dialect.constraint(key, _index_name(label, key)) for key in inline]
    later = [key for key in keys if key not in inline]
    return [dialect.create_table(name, parts), *key_statements(dialect, later, name, label)]


def create(dialect: Dialect, session: Session, table: Destination) -> Stored:
    """Creates the table, and returns just enough of a description to insert from another table."""
    session.flush()
    stored = send_create(dialect, session, table)
    session.flush()
    return stored


def send_create(dialect: Dialect, session: Session, table: Destination) -> Stored:
    columns = [planned(dialect, table, column) for column in table.all_columns]
    session.send_query(*create_statements(dialect, table.name, columns, keys_of(dialect, table), table.name.name))
    return Stored(
        table.name, dialect.table(table.name), {dialect.normalise_name(column.name): column for column in columns}
    )


def outcome(dialect: Dialect, evolution: Evolution, stored: Stored | None) -> dict[str, StoredColumn]:
    """Each column of the destination as it will be once the table has been created or altered."""
    before = {new.name: old for old, new in evolution.pairs}
    present = stored.columns if stored else {}
    columns = {}
    for new in evolution.new.all_columns:
        old = before.get(new.name)
        found = present.get(dialect.normalise_name(new.name))
        if found is None and old:
            found = present.get(dialect.normalise_name(old.name))
        if found is None:
            column = planned(dialect, evolution.new, new)
        else:
            column = _evolved(dialect, evolution, old, new, dialect.holding(found, (old or new).type))
        columns[new.name] = replace(column, name=new.name)
    return columns


def _evolved(
    dialect: Dialect, evolution: Evolution, old: Column | None, new: Column, found: StoredColumn
) -> StoredColumn:
    """Decides whether a column that exists keeps its type. A type that the user chose is kept where it suits."""
    if evolution.old is None or found.generated:
        return found
    wanted = planned(dialect, evolution.new, new)
    made_as = dialect.column_type(evolution.old, old) if old else None
    chosen_by_user = found.declared != made_as
    source_unchanged = old is not None and str(old.type) == str(new.type)
    wide_enough = found.type.holds(new.type) and may_take(found, new.type)
    if found.declared == wanted.declared:
        keeps_type = True
    elif source_unchanged:
        keeps_type = chosen_by_user or made_as == wanted.declared
    else:
        keeps_type = wide_enough and (chosen_by_user or keeps_columns(evolution))
    became_nullable = new.nullable and not (old and old.nullable)
    column = found if keeps_type else wanted
    return replace(column, nullable=found.nullable or became_nullable, default=found.default)
