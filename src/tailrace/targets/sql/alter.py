"""Brings a table that exists on a SQL engine to a new layout."""

import secrets
from collections.abc import Collection
from dataclasses import dataclass, replace

from tailrace.model.destination import Evolution, Mode
from tailrace.model.errors import BadRow, TableError
from tailrace.model.schema import TableName
from tailrace.targets.relational.alter_plan import (
    alters,
    cannot_alter,
    emptied_columns,
    first_values,
    plan_renames,
    refuse_losses,
    removed_columns,
)
from tailrace.targets.relational.catalog import Index, Key, Stored, StoredColumn
from tailrace.targets.relational.checks import refuse
from tailrace.targets.sql.catalog import Catalog
from tailrace.targets.sql.checks import SqlChecks
from tailrace.targets.sql.dialect import Dialect, Session
from tailrace.targets.sql.layout import INDEX_MARK, create_statements, key_statements, keys_of, outcome
from tailrace.targets.sql.table import SqlTable
from tailrace.targets.sql.value_index import value_indexes


def adapt(
    dialect: Dialect, session: Session, catalog: Catalog, evolution: Evolution, task: str, replacing: bool
) -> Stored | None:
    """Returns the table, altered if need be and found fit for its rows, or None if it does not exist."""
    new = evolution.new
    stored = catalog.find(session, new.name)
    if stored is None:
        catalog.forget(new.name)
        return None
    checks = SqlChecks(dialect)
    refuse(checks.name_problems(new, stored))
    if alters(evolution):
        session.prepare(stored, 0, True)
        _Alterer(dialect, session, evolution, task, replacing).run()
        stored = catalog.read(session, [new.name])[new.name]
    refuse(checks.column_problems(new, stored))
    return stored


@dataclass(frozen=True)
class _Restructuring:
    """The changes that some engines can make only by building the table again."""

    retyped: dict[str, StoredColumn]
    dropped: list[StoredColumn]
    old_indexes: list[Index]
    new_keys: list[Key]


class _Alterer:
    """Each step goes by the table as it is now, so that whatever was already done is not done again."""

    def __init__(self, dialect: Dialect, session: Session, evolution: Evolution, task: str, replacing: bool) -> None:
        """`replacing` says that a load follows, so a mirror's present rows need not survive."""
        assert evolution.old
        self._dialect = dialect
        self._session = session
        self._evolution = evolution
        self._task = task
        self._old = evolution.old
        self._new = evolution.new
        self._replacing = replacing and self._new.mode is Mode.MIRROR

    def run(self) -> None:
        refuse_losses(self._evolution)
        wanted = outcome(self._dialect, self._evolution, self._read().stored)
        copies = self._rename()
        fills = self._add(wanted)
        self._restructure(wanted, copies)
        table = self._read()
        self._allow_nulls(table, wanted, copies)
        self._fill(table, wanted, copies, fills)
        self._empty_excluded(table)

    def _do(self, statements: list[str]) -> None:
        if statements:
            self._session.query(*statements)

    def _read(self) -> SqlTable:
        normalise_table = self._dialect.normalise_table
        name = self._new.name
        stored = next(
            stored for stored in self._session.describe([name]) if normalise_table(stored.name) == normalise_table(name)
        )
        return SqlTable(self._dialect, self._new, stored, self._task)

    def _find(self, table: SqlTable, name: str) -> StoredColumn | None:
        return table.stored.columns.get(self._dialect.normalise_name(name))

    def _rename(self) -> dict[str, str]:
        """Returns the old name of each column that has to be copied and cannot be renamed."""
        renames = plan_renames(self._dialect, self._evolution, self._read().stored)
        for name, source in renames.in_place.items():
            self._do(self._dialect.rename_column(self._new.name, source, name))
        return {new.name: old.name for old, new in self._evolution.pairs if new.name in renames.copied}

    def _add(self, wanted: dict[str, StoredColumn]) -> dict[str, str]:
        """Adds the missing columns, and returns the values that the task's rows are still to get."""
        dialect = self._dialect
        table = self._read()
        carried_over = {new.name for _, new in self._evolution.pairs}
        texts = first_values(self._evolution, self._task)
        fills = {}
        for name, column in wanted.items():
            text = texts.get(name)
            found = self._find(table, name)
            if found is None:
                by_default = text is not None and dialect.adds_defaults and not self._old.origin_column
                default = self._constant(column, text) if by_default else None
                added = replace(column, nullable=True, default=default)
                self._do(dialect.add_column(self._new.name, added))
                if by_default:
                    self._do(dialect.drop_default(self._new.name, added))
                    continue
            # A column that was kept, or that another task added, may hold anything.
            stale = found is not None and not found.generated and name not in carried_over and name in self._new.names
            if stale or text is not None:
                fills[name] = self._constant(column, text)
        return fills

    def _constant(self, column: StoredColumn, text: str | None) -> str:
        try:
            return "NULL" if text is None else self._dialect.constant(text, column)
        except BadRow as error:
            message = f"{self._new.name}: new column {column.name} cannot hold its default: {error.message}"
            raise TableError(message, f"Run `tailrace reload TASK {self._new.name}`.") from error

    def _allow_nulls(self, table: SqlTable, wanted: dict[str, StoredColumn], copies: dict[str, str]) -> None:
        """Besides the columns that became nullable, those that the task no longer writes must take NULL."""
        if not self._dialect.not_null:
            return
        names = [name for name, column in wanted.items() if column.nullable]
        unused = [column.name for column in self._evolution.dropped] + list(copies.values())
        names += [table.column(name).name for name in unused if self._find(table, name)]
        for name in names:
            column = self._find(table, name)
            if column and not column.nullable and not self._in_primary_key(name):
                self._do(self._dialect.allow_null(self._new.name, column))

    def _in_primary_key(self, name: str) -> bool:
        return any(key.kind == "PRIMARY KEY" and name in key.columns for key in keys_of(self._dialect, self._new))

    def _fill(
        self, table: SqlTable, wanted: dict[str, StoredColumn], copies: dict[str, str], fills: dict[str, str]
    ) -> None:
        values = {}
        for name, source in copies.items():
            values[name] = self._dialect.convert(table.ref(source), table.column(source), wanted[name].type)
        # A past change did not have the new columns, so it gets no value in them.
        if self._new.mode is not Mode.CHANGES:
            values |= fills
        self._update(table, values, live=not copies)

    def _empty_excluded(self, table: SqlTable) -> None:
        nulls = {column.name: "NULL" for column in emptied_columns(self._evolution) if self._find(table, column.name)}
        self._update(table, nulls, live=False)

    def _update(self, table: SqlTable, values: dict[str, str], live: bool) -> None:
        if values:
            self._session.run(self._dialect.update(table.stored, table.assignments(values), table.scope(live=live)))

    def _restructure(self, wanted: dict[str, StoredColumn], copies: dict[str, str]) -> None:
        """Changes types and keys, and drops columns."""
        table = self._read()
        retyped = {name: column for name, column in wanted.items() if column.declared != table.column(name).declared}
        removed = [table.column(c.name) for c in removed_columns(self._evolution) if self._find(table, c.name)]
        dropped = [column for column in removed if column.name not in copies.values()]
        new_keys = keys_of(self._dialect, self._new) if self._evolution.rekeyed else []
        changes = _Restructuring(retyped, dropped, self._old_indexes(table.stored, retyped), new_keys)
        if self._replacing:
            table.end_all(self._session, 0).result()
        try:
            for name, column in retyped.items():
                self._require_lossless(table, name, column)
            if self._needs_rebuild(table, changes):
                self._rebuild(table, changes)
            else:
                self._alter_in_place(table, changes)
        except BadRow as error:
            message = f"the rows on the target do not fit its new layout: {error.message}"
            raise cannot_alter(self._new.name, message) from error

    def _require_lossless(self, table: SqlTable, name: str, to: StoredColumn) -> None:
        column = table.column(name)
        if to.type.holds(column.type) and not to.type.rounds(column.type):
            return
        converted = self._dialect.convert(table.ref(name), column, to.type)
        back = self._dialect.convert(converted, to, column.type)
        if table.has_rows(self._session, f"NOT ({table.same({name: back})})"):
            raise BadRow(f"column {name} has values that {to.declared} would change")

    def _old_indexes(self, stored: Stored, retyped: Collection[str]) -> list[Index]:
        """When the key changes, all of the task's indexes are made again, since the primary key may be another."""
        if not self._evolution.rekeyed:
            # A column's new type may be one that the index of values cannot have.
            changing = set(map(self._dialect.normalise_name, retyped))
            return [index for index in value_indexes(stored) if changing.intersection(index.columns)]
        renamed = {old.name: new.name for old, new in self._evolution.pairs}
        unique_keys = set()
        for key in keys_of(self._dialect, self._old) + keys_of(self._dialect, self._new):
            if key.kind != "INDEX":
                unique_keys.add(
                    frozenset(self._dialect.normalise_name(renamed.get(name, name)) for name in key.columns)
                )
        return [
            index
            for index in stored.indexes
            if INDEX_MARK in index.name or (index.unique and frozenset(index.columns) in unique_keys)
        ]

    def _needs_rebuild(self, table: SqlTable, changes: _Restructuring) -> bool:
        dialect = self._dialect
        if (changes.retyped or changes.dropped) and not dialect.alters_columns:
            return True
        if dialect.alters_keys:
            return False
        if changes.old_indexes or changes.new_keys:
            return True
        order = list(table.stored.columns)
        indexed = {name for index in table.stored.indexes for name in index.columns}
        last_indexed = max(map(order.index, indexed), default=-1)
        if any(order.index(dialect.normalise_name(column.name)) <= last_indexed for column in changes.dropped):
            return True
        return any(
            dialect.normalise_name(name) in indexed or not column.type.holds(table.column(name).type)
            for name, column in changes.retyped.items()
        )

    def _alter_in_place(self, table: SqlTable, changes: _Restructuring) -> None:
        dialect = self._dialect
        table_name = table.stored.name
        statements = [dialect.drop_key(table_name, index) for index in changes.old_indexes]
        for column in changes.dropped:
            statements += dialect.drop_column(table_name, column)
        for name, column in changes.retyped.items():
            present = table.column(name)
            converted = dialect.convert(dialect.quote(name), present, column.type)
            if dialect.retypes(present, column):
                statements += dialect.retype_column(table_name, present, column, converted)
            elif table.has_rows(self._session):
                raise BadRow(f"{dialect.title} cannot change column {name} to {column.declared}")
            else:
                statements += dialect.drop_column(table_name, column)
                statements += dialect.add_column(table_name, column)
        primary_key = [name for key in changes.new_keys if key.kind == "PRIMARY KEY" for name in key.columns]
        for name in primary_key:
            column = changes.retyped.get(name) or table.column(name)
            if column.nullable:
                statements += dialect.forbid_null(table_name, column)
        statements += key_statements(dialect, changes.new_keys, table_name, table_name.name)
        self._do(statements)

    def _rebuild(self, table: SqlTable, changes: _Restructuring) -> None:
        dialect = self._dialect
        stored = table.stored
        self._refuse_to_lose_users_parts(stored)
        retyped = {dialect.normalise_name(name): column for name, column in changes.retyped.items()}
        columns = {}
        values = []
        for name, present in stored.columns.items():
            if present in changes.dropped:
                continue
            column = retyped.get(name, present)
            columns[name] = column if dialect.not_null else replace(column, nullable=True)
            value = table.ref(name)
            values.append(dialect.convert(value, table.column(name), column.type) if name in retyped else value)
        kept_indexes = [index for index in stored.indexes if index not in changes.old_indexes]
        keys = changes.new_keys + self._as_keys(kept_indexes, columns)
        rebuilt = TableName(stored.name.schema, f"tailrace_rebuild_{secrets.token_hex(4)}")
        self._session.query(
            *create_statements(dialect, rebuilt, list(columns.values()), keys, stored.name.name),
            f"INSERT INTO {dialect.table(rebuilt)} SELECT {', '.join(values)} FROM {stored.relation} t",
            f"DROP TABLE {dialect.table(stored.name)}",
            dialect.rename_table(rebuilt, stored.name.name),
        )

    def _refuse_to_lose_users_parts(self, stored: Stored) -> None:
        generated = any(column.generated for column in stored.columns.values())
        own_indexes = any(not index.constraint and INDEX_MARK not in index.name for index in stored.indexes)
        if stored.checks or generated or own_indexes:
            title = self._dialect.title
            message = f"{title} can alter {stored.name} only by making it again, and it has parts of yours."
            fix = "Drop its indexes, checks and generated columns, or alter it yourself; then reload it."
            raise TableError(message, fix)

    def _as_keys(self, indexes: list[Index], columns: dict[str, StoredColumn]) -> list[Key]:
        """Returns a key for each index that the rebuilt table can still have."""
        dialect = self._dialect
        kinds = {frozenset(map(dialect.normalise_name, key.columns)): key.kind for key in keys_of(dialect, self._new)}
        keys = []
        for index in indexes:
            if all(name in columns and dialect.indexable(columns[name].declared) for name in index.columns):
                kind = kinds.get(frozenset(index.columns), "UNIQUE")
                keys.append(Key(kind, tuple(columns[name].name for name in index.columns)))
        return keys
