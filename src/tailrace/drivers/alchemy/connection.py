"""Connections to any database that SQLAlchemy has a dialect for, its errors, and its types."""

import logging
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from sqlalchemy import exc

from tailrace.drivers import links
from tailrace.drivers.address import CHECK_ADDRESS, require_known_options
from tailrace.drivers.alchemy import errors as alchemy_errors
from tailrace.model.errors import BadRow, TableError, TailraceError, Transient, UsageError
from tailrace.model.row_values import RAISED_BY_USER_CODE, raised_by_user_code, without_values
from tailrace.model.schema import TEXT, Kind, Type
from tailrace.model.secrets import current

_SQLITE_OPTIONS = ("timeout", "isolation_level", "detect_types", "check_same_thread", "cached_statements")
"""SQLAlchemy drops any other, where it hands those of other databases to their drivers."""
_PLAIN: list[tuple[type[Any], Type]] = [
    (sa.Boolean, Type(Kind.BOOL)),
    (sa.Date, Type(Kind.DATE)),
    (sa.Uuid, Type(Kind.UUID)),
    (sa.JSON, Type(Kind.JSON)),
    (sa.Enum, TEXT),
]


def logical_type(type_: sa.types.TypeEngine[Any]) -> Type:
    """Whatever has no kind of its own is text. Where systems disagree on a type's size, it is the widest."""
    if plain := next((found for class_, found in _PLAIN if isinstance(type_, class_)), None):
        return plain
    if getattr(type_, "charset", None) == "OCTETS":  # Firebird's bytes are a kind of its text.
        return Type(Kind.BINARY, getattr(type_, "length", None) if isinstance(type_, sa.VARCHAR) else None)
    if isinstance(type_, sa.Integer):
        unsigned = isinstance(type_, sa.BigInteger) and getattr(type_, "unsigned", False)
        return Type(Kind.DECIMAL, 20, 0) if unsigned else Type(Kind.INT, 64)
    if isinstance(type_, sa.Float):
        return Type(Kind.FLOAT, 64)
    if isinstance(type_, sa.Numeric):
        return Type(Kind.DECIMAL, type_.precision, type_.scale or 0) if type_.precision else Type(Kind.DECIMAL)
    if isinstance(type_, sa.DateTime):
        return Type(Kind.TIMESTAMPTZ if type_.timezone else Kind.TIMESTAMP, 6)
    if isinstance(type_, sa.Time):
        return Type(Kind.TIMETZ if type_.timezone else Kind.TIME, 6)
    if isinstance(type_, sa.String):
        return Type(Kind.TEXT, type_.length if isinstance(type_, sa.VARCHAR | sa.NVARCHAR) else None)
    return Type(Kind.BINARY) if isinstance(type_, sa.types._Binary) else TEXT


class Server:
    """`url` is SQLAlchemy's with sql+ before it. A relative SQLite path starts at `folder`."""

    def __init__(self, url: str, role: str, folder: Path = Path()) -> None:
        self.role = role
        fix = "Write sql+ and then a SQLAlchemy URL, such as sql+teradatasql://user:password@host."
        try:
            self.url = sa.make_url(url.partition("+")[2] if url.lower().startswith("sql+") else "")
        except (exc.ArgumentError, ValueError):
            raise UsageError(f"The URL of the {role} is not valid.", fix) from None
        if self.url.get_backend_name() == "sqlite" and self.url.database:
            require_known_options(self.url.query, _SQLITE_OPTIONS, role)
            self.url = self.url.set(database=str(folder / self.url.database))
        try:
            self.engine = sa.create_engine(
                self.url, pool_pre_ping=True, hide_parameters=True, pool_logging_name=__name__
            )
        except exc.NoSuchModuleError:
            fix = "Install the package that provides it; docs/sources/sqlalchemy.md lists some."
            raise UsageError(f"SQLAlchemy has no dialect {self.url.drivername} for the {role}.", fix) from None
        except ImportError as error:
            message = f"The {role} needs the driver {error.name or self.url.drivername}, which is not installed."
            raise UsageError(message, "Install it with pip, or name another after + in the URL.") from None
        except (exc.ArgumentError, ValueError, TypeError) as error:
            raise UsageError(f"The URL of the {role} is not valid: {error}", fix) from None
        self._written = url
        sa.event.listen(self.engine, "do_connect", self._open)
        if self.url.get_backend_name() == "firebird":
            # Its dialect gives up a connection by a method that the driver lacks, which leaves the transaction open.
            self.engine.dialect.do_terminate = self.engine.dialect.do_close  # type: ignore[method-assign]
        # It logs a traceback for each cursor that it cannot close on a connection that is lost.
        if isinstance(self.engine.pool.logger, logging.Logger):
            self.engine.pool.logger.disabled = True

    def _open(self, dialect: sa.Dialect, _record: object, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        if (rotated := current(self._written)) != self._written:
            login = sa.make_url(rotated.partition("+")[2])
            url = self.url.set(username=login.username, password=login.password, query=login.query)
            new_arguments, new_keywords = dialect.create_connect_args(url)
            arguments = list(new_arguments)
            keywords = {**keywords, **new_keywords}
        if dialect.driver == "psycopg":
            # Behind a pooler, the name of a prepared statement could stand for another client's.
            keywords = {**keywords, "prepare_threshold": None}
        if self.url.get_backend_name() == "firebird":
            # Otherwise text would come in each column's own bytes, and be read in this machine's encoding.
            keywords = {"charset": "UTF8", **keywords}
        with links.watch_opened():
            return dialect.connect(*arguments, **keywords)

    def quote(self, *names: str) -> str:
        """For `exec_driver_sql` with parameters: where the driver gives % a meaning, it comes doubled."""
        return ".".join(map(self.engine.dialect.identifier_preparer.quote, names))

    def connect(self) -> sa.Connection:
        try:
            return self.engine.connect()
        except (exc.SQLAlchemyError, OSError, TypeError) as error:
            message = f"Cannot connect to the {self.role}: {_reason(error)}"
            if alchemy_errors.is_refusal(error, self.url):
                raise TailraceError(message, "Check the user, password, database and options in its URL.") from error
            raise Transient(message, CHECK_ADDRESS) from error

    @contextmanager
    def errors(self) -> Iterator[None]:
        """Raises SQLAlchemy's errors as ours."""
        try:
            yield
        except exc.SQLAlchemyError as error:
            if alchemy_errors.is_about_data(error):
                raise BadRow(_reason_without_values(error)) from error
            message = f"The {self.role} reports: {_reason_without_values(error)}"
            if alchemy_errors.is_passing(error, self.url):
                raise Transient(message) from error
            raise TableError(message) from error
        except UnicodeDecodeError as error:
            message = f"The {self.role} holds text that is not valid {error.encoding}."
            raise TableError(message, "Name the character set that it is stored in, in the URL.") from None

    def close(self) -> None:
        self.engine.dispose()


def cancel(connection: Any) -> None:
    """Breaks off the statement on a driver's own connection, from another thread. DB-API has no word for it."""
    if hasattr(connection, "cancel_safe"):
        connection.cancel_safe(timeout=1)
    elif method := getattr(connection, "cancel", None) or getattr(connection, "interrupt", None):
        method()
    elif isinstance(cut := getattr(connection, "_sock", None), socket.socket):  # PyMySQL
        socket.socket.shutdown(cut, socket.SHUT_RDWR)


def abandon(connection: Any) -> None:
    """PyMySQL would read the rest of an unfinished result, even from a connection that is closed."""
    if getattr(result := getattr(connection, "_result", None), "unbuffered_active", False):
        result.unbuffered_active = False  # type: ignore[union-attr]


def _reason_without_values(error: Exception) -> str:
    """Drivers disagree on which class of error is about data, so any of them may quote a value."""
    if raised_by_user_code(getattr(error, "orig", None) or error):
        return RAISED_BY_USER_CODE
    # MySQL's drivers give a number and a text, which would be spelled as a tuple.
    match getattr(getattr(error, "orig", None), "args", ()):
        case (int() | str(), str(words)):
            return without_values(words)
    return without_values(_reason(error))


def _reason(error: Exception) -> str:
    return " ".join(alchemy_errors.first_sentence(error).split())
