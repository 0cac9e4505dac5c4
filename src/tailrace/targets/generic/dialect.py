"""Any database that SQLAlchemy has a dialect for, in standard SQL and assuming the least of it."""

import secrets
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from datetime import date, datetime
from decimal import Decimal
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import sqlalchemy as sa

from tailrace.drivers.alchemy.connection import Server
from tailrace.model.batch import Mask, as_mask
from tailrace.model.connector import Endpoint
from tailrace.model.errors import TailraceError
from tailrace.model.schema import Kind, TableName, Type
from tailrace.targets.generic.session import GenericSession
from tailrace.targets.generic.traits import EngineTraits
from tailrace.targets.relational.catalog import StoredColumn
from tailrace.targets.sql.dbapi.dialect import signature
from tailrace.targets.sql.dialect import Session

_MARKERS = {"qmark": "?", "format": "%s", "pyformat": "%s", "named": ":p{}", "numeric": ":{}", "numeric_dollar": "${}"}
_OBJECTS: dict[Kind, Callable[[str], object]] = {
    Kind.BOOL: "t".__eq__,
    Kind.INT: int,
    Kind.FLOAT: float,
    Kind.DECIMAL: Decimal,
    Kind.DATE: date.fromisoformat,
    Kind.TIMESTAMP: datetime.fromisoformat,
    Kind.TIMESTAMPTZ: lambda text: datetime.fromisoformat(text.removesuffix("+00")),
}


class GenericDialect(EngineTraits):
    transactional_ddl = False
    not_null = False
    renames_tables = False
    savepoints = False
    insert_rows = 1
    key_characters: int | None = 250
    large = r"(?i)text|lob|\(max\)|image"
    settings: tuple[str, ...] = ()
    """These statements run on each new connection."""
    holds_nul = False
    session_class = GenericSession
    objects = _OBJECTS
    """These make the object that the driver is given for each kind. Other kinds go as text."""

    def __init__(self, endpoint: Endpoint, server: Server) -> None:
        super().__init__()
        self.server = server
        self.title = server.engine.dialect.name
        self.stage_prefix = f"tailrace_stage_{signature([endpoint.task, endpoint.name])}"
        self.own_stage_prefix = self.stage_prefix + secrets.token_hex(2)

    def errors(self) -> AbstractContextManager[None]:
        return self.server.errors()

    def connect(self) -> GenericSession:
        session = self.session_class(self, self.server.connect())
        try:
            session.connection.detach()  # The pool is ours.
            session.query(*self.settings, "COMMIT")
        except BaseException:
            session.close()
            raise
        return session

    def close(self) -> None:
        super().close()
        self.server.close()

    def round_trip(self) -> float | None:
        self.ping = self._compiled(sa.select(sa.literal_column("1")))
        return super().round_trip()

    def _compiled(self, element: sa.ClauseElement) -> str:
        dialect = self.server.engine.dialect
        return self._single(str(element.compile(dialect=dialect, compile_kwargs={"literal_binds": True})))

    def _single(self, text: str) -> str:
        """SQLAlchemy doubles % for the drivers that give it a meaning. Most of our statements have no parameters."""
        return text.replace("%%", "%") if self.server.engine.dialect.identifier_preparer._double_percents else text

    def alchemy_type(self, type_: Type) -> sa.types.TypeEngine[Any]:
        size = type_.precision
        scale = type_.scale or 0
        match type_.kind:
            case Kind.BOOL:
                return sa.SmallInteger()
            case Kind.INT:
                return sa.BigInteger()
            case Kind.FLOAT:
                return sa.Double()
            case Kind.DECIMAL if size and 0 <= scale <= size <= 31:
                return sa.Numeric(size, scale)
            case Kind.BINARY:
                return sa.VARBINARY(size) if size and size <= 2000 else sa.LargeBinary()
            case Kind.DATE:
                return sa.Date()
            case Kind.TIMESTAMP | Kind.TIMESTAMPTZ if (size or 0) <= 6:
                return sa.DateTime()
            case Kind.TEXT if size and size <= 1000:
                return sa.Unicode(size)
            case Kind.UUID | Kind.TIME | Kind.TIMETZ | Kind.INTERVAL | Kind.TIMESTAMP | Kind.TIMESTAMPTZ:
                return sa.Unicode(100)
        return sa.UnicodeText()

    def type_name(self, type_: Type) -> str:
        try:
            return self.alchemy_type(type_).compile(self.server.engine.dialect)
        except sa.exc.SQLAlchemyError as error:
            raise TailraceError(f"The {self.title} dialect has no type for {type_}.", "`cast` the column.") from error

    def misfits(self, values: pa.Array, column: StoredColumn) -> Mask:
        if self.holds_nul or column.type.kind not in (Kind.TEXT, Kind.JSON):
            return super().misfits(values, column)
        return as_mask(pc.match_substring(values, "\0"))

    def bind(self, values: pa.Array, column: StoredColumn) -> list[Any]:
        kind = column.type.kind
        if kind is Kind.BINARY:
            return super().bind(values, column)
        texts = values.to_pylist()
        if kind is Kind.BOOL and "BOOL" not in column.declared.upper():
            return [text and int(text == "t") for text in texts]
        convert = self.objects.get(kind)
        return [None if text is None else convert(text) for text in texts] if convert else list(texts)

    def marker(self, number: int) -> str:
        return _MARKERS[self.server.engine.dialect.paramstyle].format(number)

    def make_stage(self, session: Session, parts: Sequence[str]) -> str:
        assert isinstance(session, GenericSession)
        if self.temporary:
            creation = f"CREATE TEMPORARY TABLE tailrace_stage ({', '.join(parts)})"
            session.query(f"DROP {self.temporary}tailrace_stage", creation)
            return "tailrace_stage"
        if not (name := session.stages.get(signature(parts))):
            name = TableName(self.control_schema, self.own_stage_prefix + secrets.token_hex(4))
            with self.session() as other:
                other.query(self.create_table(name, parts))
            session.stages[signature(parts)] = name
        session.query(f"DELETE FROM {self.table(name)}")
        return self.table(name)

    def normalise_name(self, name: str) -> str:
        return name.lower()

    def quote(self, name: str) -> str:
        return self._single(self.server.engine.dialect.identifier_preparer.quote_identifier(name))

    def compares(self, column: StoredColumn) -> bool:
        """No constant for bytes is known to every engine."""
        return column.type.kind is not Kind.BINARY and super().compares(column)

    def literal(self, value: object) -> str:
        if isinstance(value, str):
            return self._compiled(sa.literal(value.replace("\0", "\\0"), sa.Unicode()))
        if isinstance(value, datetime):
            return self._compiled(sa.literal(value.replace(tzinfo=None), sa.DateTime()))
        if isinstance(value, date):
            return self._compiled(sa.literal(value, sa.Date()))
        return str(value) if isinstance(value, float | Decimal) else super().literal(value)

    def first(self, query: str, count: int) -> str:
        """SQLAlchemy knows whether the engine says LIMIT, TOP, FIRST or FETCH."""
        selected, _, rest = query.removeprefix("SELECT ").partition(" FROM ")
        frame = self._compiled(sa.select(sa.text("\1")).select_from(sa.text("\2")).limit(count))
        before, _, after = frame.partition("\2")
        return before.replace("\1", selected) + rest + after
