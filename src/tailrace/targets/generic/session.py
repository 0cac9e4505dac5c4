"""One connection through SQLAlchemy, which also reads the catalog."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from typing import Any

import sqlalchemy as sa

from tailrace.drivers.alchemy.connection import logical_type
from tailrace.model.errors import TailraceError
from tailrace.model.schema import Kind, TableName
from tailrace.targets.generic.traits import EngineTraits
from tailrace.targets.relational.catalog import Index, Stored, StoredColumn
from tailrace.targets.sql.dbapi.session import DbapiSession
from tailrace.targets.sql.dialect import Session


class _Cursor:
    """SQLAlchemy's result, as a DB-API cursor."""

    def __init__(self, result: sa.CursorResult[Any]) -> None:
        self.description = result.returns_rows
        self.rowcount = result.rowcount
        self.fetchall = result.fetchall
        self.fetchmany = result.fetchmany


class GenericSession(DbapiSession):
    dialect: EngineTraits
    connection: sa.Connection

    def __init__(self, dialect: EngineTraits, connection: sa.Connection) -> None:
        super().__init__(dialect, connection)
        self.stages: dict[str, TableName] = {}
        """The session stages in these ordinary tables, where the engine's temporary ones are unknown."""

    def errors(self) -> AbstractContextManager[None]:
        return self.dialect.errors()

    def _parameters(self, values: Sequence[object]) -> Any:
        named = self.connection.dialect.paramstyle == "named"
        return {f"p{number}": value for number, value in enumerate(values, 1)} if named else tuple(values)

    def with_markers(self, statement: str, markers: Sequence[str]) -> str:
        return super().with_markers(statement.replace("%", "%%") if "%s" in markers else statement, markers)

    @contextmanager
    def cursor(self, statement: str, parameters: Sequence[object] = (), stream: bool = False) -> Iterator[Any]:
        options = {"no_parameters": not parameters, "stream_results": stream}
        values = self._parameters(parameters) if parameters else None
        with self.errors(), closing(self.connection.exec_driver_sql(statement, values, options)) as result:
            yield _Cursor(result)

    def many(self, statement: str, columns: Sequence[StoredColumn], values: Sequence[Sequence[object]]) -> int:
        rows = list(map(self._parameters, zip(*values, strict=True)))
        with self.errors():
            count = self.connection.exec_driver_sql(statement, rows, {"preserve_rowcount": True}).rowcount
        return count if self.connection.dialect.supports_sane_multi_rowcount else -1

    def query(self, *statements: str) -> list[tuple[Any, ...]]:
        """Some engines allow nothing but a commit after DDL."""
        if self.dialect.temporary:
            return super().query(*statements)
        steps = []
        for statement in statements:
            steps.append(statement)
            if statement.startswith(("CREATE ", "ALTER ", "DROP ")):
                steps.append("COMMIT")
        return super().query(*steps)

    @contextmanager
    def trial(self) -> Iterator[Session]:
        if self.dialect.savepoints:
            yield self
            return
        with self.dialect.session() as other:
            assert isinstance(other, GenericSession)
            yield _Trial(other)

    def reset(self) -> bool:
        """SQLAlchemy would replace a lost connection by one without our settings."""
        return super().reset() and not self.connection.invalidated

    def close(self) -> None:
        with suppress(TailraceError), self.errors():
            self.connection.rollback()
            while self.stages:
                self.query(f"DROP TABLE {self.dialect.table(self.stages.popitem()[1])}")
        super().close()

    def _place(self, name: TableName) -> tuple[str, str | None]:
        """The names are quoted, or some dialects would take a name in lower case to mean one in upper case."""
        return sa.quoted_name(name.name, True), sa.quoted_name(name.schema, True) if self.dialect.has_schemas else None

    def _true_name(self, name: str) -> str:
        dialect = self.connection.dialect
        return str(dialect.denormalize_name(name) if dialect.requires_name_normalize else name)

    def _column(self, facts: Any) -> StoredColumn:
        type_ = logical_type(facts["type"])
        untyped = isinstance(facts["type"], sa.types.NullType)
        declared = "" if untyped else self.dialect.declared(facts["type"], self.connection.dialect)
        generated = bool(facts.get("computed"))
        name = self._true_name(facts["name"])
        loose = type_.kind is Kind.TEXT and self.dialect.is_loose(declared)
        default = facts.get("default") if self.dialect.rebuilds else None
        return StoredColumn(name, declared, type_, facts["nullable"], default, generated, loose=loose)

    def glance(self, name: TableName) -> Stored | None:
        with self.errors():
            inspector = sa.inspect(self.connection)
            if not inspector.has_table(*self._place(name)):
                return None
            columns = map(self._column, inspector.get_columns(*self._place(name)))
            return Stored(name, self.dialect.table(name), {self.dialect.normalise_name(c.name): c for c in columns})

    def describe(self, names: Sequence[TableName]) -> list[Stored]:
        with self.errors():
            return [self._in_full(table) for table in filter(None, map(self.glance, names))]

    def _in_full(self, table: Stored) -> Stored:
        inspector = sa.inspect(self.connection)
        place = self._place(table.name)

        def ask(method: Callable[..., Any], **options: bool) -> Any:
            with suppress(NotImplementedError):
                return method(*place, **options)
            return []

        def index(name: str | None, columns: Sequence[str], unique: bool, constraint: bool) -> Index:
            folded = tuple(map(self.dialect.normalise_name, columns)) if all(columns) else ()
            return Index(self._true_name(name or "PRIMARY"), folded, unique, constraint)

        primary = ask(inspector.get_pk_constraint) or {}
        found = []
        if key := primary.get("constrained_columns"):
            found.append(index(primary.get("name"), key, unique=True, constraint=True))
        for facts in ask(inspector.get_unique_constraints):
            found.append(index(facts["name"], facts["column_names"], unique=True, constraint=True))
        for facts in ask(inspector.get_indexes, include_auto_indexes=True):
            own = index(facts["name"], facts["column_names"], bool(facts["unique"]), "autoindex" in facts["name"])
            if not any((own.columns, own.unique) == (other.columns, other.unique) for other in found):
                found.append(own)
        active = self.is_active(table.name)
        checks = bool(ask(inspector.get_check_constraints))
        return Stored(table.name, table.relation, table.columns, tuple(found), active, checks)

    def is_active(self, name: TableName) -> bool:
        active = self.dialect.is_active(self, name)
        return self._has_foreign_keys(name) if active is None else active

    def _has_foreign_keys(self, name: TableName) -> bool:
        with self.errors(), suppress(NotImplementedError):
            return bool(sa.inspect(self.connection).get_foreign_keys(*self._place(name)))
        return False

    def tables_named(self, prefix: str) -> list[TableName]:
        dialect = self.dialect
        with self.errors():
            inspector = sa.inspect(self.connection)
            # Without renames there are no shadows, only stages.
            schemas = inspector.get_schema_names() if dialect.renames_tables else [dialect.control_schema]
            return [
                TableName(schema, name)
                for schema in (schemas if dialect.has_schemas else [""])
                for name in inspector.get_table_names(self._place(TableName(schema, ""))[1])
                if name.startswith(prefix)
            ]

    def has_schema(self, schema: str) -> bool:
        with self.errors():
            return schema in map(self._true_name, sa.inspect(self.connection).get_schema_names())

    def evict(self) -> None:
        """Standard SQL cannot end a connection. It can remove the stages that a crash left."""
        for name in self.tables_named(self.dialect.stage_prefix):
            if not name.name.startswith(self.dialect.own_stage_prefix):
                self.query(f"DROP TABLE {self.dialect.table(name)}", "COMMIT")


class _Trial(GenericSession):
    """A connection with nothing to lose, so that a rollback does for a savepoint."""

    def __init__(self, lent: GenericSession) -> None:
        super().__init__(lent.dialect, lent.connection)
        self.stages = lent.stages

    @contextmanager
    def savepoint(self) -> Iterator[None]:
        try:
            yield
        finally:
            with self.errors():
                self.connection.rollback()
