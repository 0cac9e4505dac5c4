"""Brings a table on PostgreSQL to what was translated for it, a phase at a time."""

import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tailrace.drivers.postgres.arrays import run
from tailrace.drivers.postgres.connection import Connection, Server, literal, quote, sqlstate
from tailrace.migration.contract import Left
from tailrace.migration.mysql.made import Made
from tailrace.migration.mysql_to_postgres.columns import Retyping
from tailrace.migration.mysql_to_postgres.translation import Constraint, Translated, object_name
from tailrace.model.errors import BadRow, TailraceError, Transient
from tailrace.model.schema import Definition
from tailrace.targets.postgres.types import provide_schema, provide_type, type_name
from tailrace.targets.sql.layout import INDEX_MARK

log = logging.getLogger(__name__)

LOCK_TIMEOUT = "2s"
"""Cycles queue behind a statement that waits for its lock."""

_COLUMNS = """
SELECT attname, format_type(atttypid, atttypmod), attnotnull, attidentity <> '', nspname, typname,
       ARRAY(SELECT enumlabel::text FROM pg_enum WHERE enumtypid = atttypid ORDER BY enumsortorder)
FROM pg_attribute JOIN pg_type t ON t.oid = atttypid JOIN pg_namespace n ON n.oid = typnamespace
WHERE attrelid = to_regclass(%s) AND attnum > 0 AND NOT attisdropped
"""
_CONSTRAINTS = """
SELECT CASE contype WHEN 'f' THEN 'foreign key ' ELSE 'check ' END || conname, convalidated
FROM pg_constraint WHERE conrelid = to_regclass(%(table)s) AND contype IN ('f', 'c')
UNION ALL
SELECT CASE WHEN indisprimary THEN 'primary key ' WHEN indisunique THEN 'unique index ' ELSE 'index ' END || relname,
       indisvalid
FROM pg_index JOIN pg_class c ON c.oid = indexrelid WHERE indrelid = to_regclass(%(table)s)
"""
_BROKEN_BY_ROWS = ("23503", "23514")


@dataclass(frozen=True)
class _Stored:
    declared: str
    is_required: bool
    is_identity: bool
    type_schema: str
    type_name: str
    labels: list[str]


class TargetTable:
    def __init__(self, translated: Translated, server: Server, connection: Connection, made: Made) -> None:
        self.translated = translated
        self._destination = translated.moved.shape.destination
        self._name = translated.moved.name
        self._relation = quote(*self._name)
        self._server = server
        self._connection = connection
        self._made = made
        self.left: list[Left] = []
        """The target has refused these."""

    def _columns(self) -> dict[str, _Stored]:
        return {name: _Stored(*facts) for name, *facts in self._connection.execute(_COLUMNS, [self._relation])}

    def _constraints(self) -> dict[str, bool]:
        """Says by label whether each is valid."""
        return dict(self._connection.execute(_CONSTRAINTS, {"table": self._relation}).fetchall())

    def _run(self, *statements: str) -> None:
        """They are one transaction."""
        with self._server.errors():
            run(self._connection, "; ".join(statements))

    def _alter(self, *clauses: str) -> None:
        self._run(f"ALTER TABLE {self._relation} {', '.join(clauses)}")

    @contextmanager
    def _trying(self, what: str) -> Iterator[None]:
        try:
            yield
        except Transient:
            raise
        except TailraceError as error:
            self._leave(what, error.message, failed=True)

    def _leave(self, what: str, why: str, failed: bool) -> None:
        left = Left(f"{what} of {self.translated.moved.table.name}", why, failed)
        log.info("The target has not taken %s. %s", left.what, why)
        self.left.append(left)

    def exists(self) -> bool:
        return bool(self._columns())

    @property
    def _layout(self) -> str:
        return repr((self._destination.columns, self._destination.key, self.translated.retypings))

    def drop_if_outgrown(self) -> None:
        """The task follows changes of columns only in a table that it owns. Until then, it is made again."""
        if self.translated.moved.owned or not self.exists():
            return
        if not self._made.is_outgrown(str(self._name), self._layout):
            return
        if not run(self._connection, f"SELECT FROM {self._relation} LIMIT 1").rowcount:
            self._run(f"DROP TABLE {self._relation}")

    # Columns.

    def _enum(self, column: str) -> str:
        return quote(self._name.schema, object_name(self._name.name, column, "enum"))

    def create(self, unfit: Collection[str]) -> None:
        """The source has values in the `unfit` columns that their better types could not hold."""
        self._made.start_table(str(self._name), self._layout)
        if not self.translated.retypings:
            # The task loads a table faster if it may make it itself.
            return
        statements = []
        parts = []
        for column in self._destination.columns:
            retyping = None if column.name in unfit else self.translated.retypings.get(column.name)
            declared = retyping.name if retyping else type_name(column.type)
            if retyping and retyping.labels:
                declared = self._enum(column.name)
                statements += [f"DROP TYPE IF EXISTS {declared}", _create_enum(declared, retyping)]
            parts.append(f"{quote(column.name)} {declared}{'' if column.nullable else ' NOT NULL'}")
        if self._destination.key:
            parts.append(f"PRIMARY KEY ({', '.join(map(quote, self._destination.key))})")
        # If this fails, the task makes the table in its usual way, and the cutover changes the types.
        with self._trying("the types of the columns"):
            with self._server.errors():
                provide_schema(self._connection, self._name.schema)
            self._run(*statements, f"CREATE TABLE {self._relation} ({', '.join(parts)})")

    def follow_types(self) -> bool:
        """Adds new labels, and gives the usual type to a column that is no longer a flag or an enum."""
        stored_columns = self._columns()
        has_changed = False
        for column in self._destination.columns:
            stored = stored_columns.get(column.name)
            if not stored or column.name in self.translated.unknown:
                continue
            if not stored.labels and stored.declared != "boolean":
                continue
            retyping = self.translated.retypings.get(column.name)
            name = quote(column.name)
            with self._trying(f"the type of column {column.name}"):
                if stored.labels and retyping and retyping.labels:
                    if not set(retyping.labels) <= set(stored.labels):
                        enum = Definition("enum", stored.type_schema, stored.type_name, retyping.labels)
                        with self._server.errors():
                            provide_type(self._connection, enum)
                        has_changed = True
                elif (retyping.name if retyping else type_name(column.type)) != stored.declared:
                    # The task then converts it further, once it has made sure that no value would change.
                    usual = "text" if stored.labels else "smallint"
                    value = name if stored.labels else f"{name}::int"
                    self._alter(f"ALTER {name} DROP DEFAULT", f"ALTER {name} TYPE {usual} USING {value}")
                    has_changed = True
        return has_changed

    def finish_columns(self) -> None:
        translated = self.translated
        stored_columns = self._columns()
        for column in self._destination.columns:
            stored = stored_columns[column.name]
            name = quote(column.name)
            if retyping := translated.retypings.get(column.name):
                with self._trying(f"the type of column {column.name}"):
                    self._retype(column.name, stored, retyping)
            with self._trying(f"the definition of column {column.name}"):
                if not column.nullable and not stored.is_required:
                    self._alter(f"ALTER {name} SET NOT NULL")
                if column.name in translated.identities and not stored.is_identity:
                    self._alter(f"ALTER {name} DROP DEFAULT")
                    self._alter(f"ALTER {name} ADD GENERATED BY DEFAULT AS IDENTITY")
                if column.name in translated.defaults:
                    default = translated.defaults[column.name]
                    self._alter(f"ALTER {name} DROP IDENTITY IF EXISTS")
                    self._alter(f"ALTER {name} SET DEFAULT {default}" if default else f"ALTER {name} DROP DEFAULT")
        with self._trying("the comments"):
            for column_name, comment in translated.comments.items():
                subject = f"COLUMN {self._relation}.{quote(column_name)}" if column_name else f"TABLE {self._relation}"
                self._run(f"COMMENT ON {subject} IS {literal(comment)}")

    def _retype(self, column: str, stored: _Stored, retyping: Retyping) -> None:
        if retyping.name == stored.declared or (retyping.labels and list(retyping.labels) == stored.labels):
            return
        name = quote(column)
        declared = self._enum(column) if retyping.labels else retyping.name
        before = []
        after = []
        if stored.labels:
            # An enum can neither lose labels nor reorder them, so a new one takes its place.
            aside = object_name("tailrace_old", stored.type_name)
            before.append(f"ALTER TYPE {stored.declared} RENAME TO {quote(aside)}")
            after.append(f"DROP TYPE {quote(stored.type_schema, aside)}")
        if retyping.labels:
            before += [f"DROP TYPE IF EXISTS {declared}", _create_enum(declared, retyping)]
        clauses = f"ALTER {name} DROP DEFAULT, ALTER {name} TYPE {declared} USING {name}::text::{declared}"
        try:
            self._run(*before, f"ALTER TABLE {self._relation} {clauses}", *after)
        except BadRow:
            why = f"it has values that {retyping.name} cannot hold, so it stays {stored.declared}"
            self._leave(f"the type of column {column}", why, failed=False)

    # Indexes and constraints.

    def drop_outdated(self, kinds: Collection[str]) -> bool:
        """Drops those of these kinds that the source has dropped or changed."""
        wanted = {constraint.label: constraint.definition for constraint in self.translated.constraints}
        has_changed = False
        for label in self._made.outdated(str(self._name), wanted):
            for kind in kinds:
                if label.startswith(f"{kind} "):
                    with self._trying(label):
                        self._run(self._dropping(kind, label.removeprefix(f"{kind} ")))
                        self._made.remove(str(self._name), [label])
                        has_changed = True
        return has_changed

    def missing(self, kinds: Collection[str]) -> list[Constraint]:
        valid = self._constraints()
        return [each for each in self.translated.constraints if each.kind in kinds and not valid.get(each.label)]

    def build(self, constraint: Constraint) -> None:
        """Writes go on meanwhile."""
        name = quote(constraint.name)
        self._made.add(str(self._name), {constraint.label: constraint.definition})
        with self._trying(constraint.what):
            if constraint.kind.endswith("index"):
                self._build_index(constraint)
                return
            if constraint.label not in self._constraints():
                self._alter(f"ADD CONSTRAINT {name} {constraint.definition} NOT VALID")
            try:
                self._alter(f"VALIDATE CONSTRAINT {name}")
            except BadRow as error:
                if sqlstate(error) not in _BROKEN_BY_ROWS:
                    raise
                why = "some rows break it on PostgreSQL, so it is NOT VALID: it holds for new rows only"
                self._leave(f"the validation of {constraint.what}", why, failed=False)

    def _build_index(self, index: Constraint) -> None:
        # One that failed or was interrupted stays behind, invalid, and a unique one would still refuse rows.
        drop = f"DROP INDEX CONCURRENTLY IF EXISTS {quote(self._name.schema, index.name)}"
        create = f"CREATE {index.kind.upper()} CONCURRENTLY {quote(index.name)} ON {self._relation} {index.definition}"
        # It waits for older transactions as for a lock, and holds up no write while it does.
        self._run("SET lock_timeout = 0")
        try:
            if index.label in self._constraints():
                self._run(drop)
            self._run(create)
        except BadRow:
            self._run(drop)
            raise
        finally:
            if not self._connection.closed:
                self._run(f"SET lock_timeout = '{LOCK_TIMEOUT}'")

    def tidy(self) -> None:
        """Gives the task's primary key its usual name, and drops the indexes that only the task needed."""
        for label in self._constraints():
            if INDEX_MARK not in label:
                continue
            with self._trying(label):
                if label.startswith("index "):
                    self._run(self._dropping("index", label.removeprefix("index ")))
                elif label.startswith("primary key "):
                    usual = quote(object_name(self._name.name, "pkey"))
                    self._alter(f"RENAME CONSTRAINT {quote(label.removeprefix('primary key '))} TO {usual}")

    def absent_foreign_keys(self) -> list[Constraint]:
        present = self._constraints()
        return [
            each for each in self.translated.constraints if each.kind == "foreign key" and each.label not in present
        ]

    def drop(self, constraint: Constraint) -> None:
        self._run(self._dropping(constraint.kind, constraint.name))

    def _dropping(self, kind: str, name: str) -> str:
        if kind.endswith("index"):
            return f"DROP INDEX IF EXISTS {quote(self._name.schema, name)}"
        return f"ALTER TABLE IF EXISTS {self._relation} DROP CONSTRAINT IF EXISTS {quote(name)}"


def _create_enum(name: str, retyping: Retyping) -> str:
    return f"CREATE TYPE {name} AS ENUM ({', '.join(map(literal, retyping.labels))})"
