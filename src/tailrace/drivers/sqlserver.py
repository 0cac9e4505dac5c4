"""Connections to SQL Server and Azure SQL through Microsoft's mssql-python, its errors, and its types."""

import re
from dataclasses import replace
from typing import Any

import mssql_python

from tailrace.drivers.address import CHECK_ADDRESS, Address
from tailrace.drivers.dbapi import DbapiServer
from tailrace.drivers.error_codes import SQLSERVER_PASSING, without_names
from tailrace.model.errors import BadRow, Locked, TableError, TailraceError, Transient, UsageError
from tailrace.model.row_values import RAISED_BY_USER_CODE, without_values
from tailrace.model.schema import TEXT, Kind, Native, Type

ENGINE = "sqlserver"

_LOGIN_SECONDS = 15
_DEFAULTS = {"encrypt": "yes"}
_LOCK_TIMEOUT = 1222
_WRAPPED = re.compile(r"error returned was (\d+):")
"""The procedures of CDC report another error under a number of their own."""
_BAD_VALUE = {220, 232, 241, 242, 245, 515, 547, 1946, 2601, 2627, 2628, 8114, 8115, 8152, 8169}
_FIRST_USER_ERROR = 50000
_ENTRA_UNREACHED = re.compile(r"(?i)no response from|failed to create \w+Credential")
_REFUSED = {
    **dict.fromkeys((4060, 40532, 40615), "Check the database in its URL, and on Azure the server's firewall rules."),
    **dict.fromkeys(
        (18452, 18456, 18470, 18486, 18487, 18488), "Check the user, password and `Authentication` in its URL."
    ),
}
# These are for what the driver refuses by itself, which has no number of the server's.
_REFUSALS = {
    "Azure AD authentication failed": "Check that this machine has the Entra identity that `Authentication` names.",
    "certificate": "Trust the server's certificate authority, or add ?TrustServerCertificate=yes to its URL.",
    "cannot open (database|server)": _REFUSED[4060],
    "login failed|authenticat|credential": _REFUSED[18456],
    "invalid (value|connection string)": "Check the options in its URL.",
}
_TYPES = {
    "bit": Type(Kind.BOOL),
    "tinyint": Type(Kind.INT, 16),
    "smallint": Type(Kind.INT, 16),
    "int": Type(Kind.INT, 32),
    "bigint": Type(Kind.INT, 64),
    "real": Type(Kind.FLOAT, 32),
    "float": Type(Kind.FLOAT, 64),
    "money": Type(Kind.DECIMAL, 19, 4),
    "smallmoney": Type(Kind.DECIMAL, 10, 4),
    "date": Type(Kind.DATE),
    "datetime": Type(Kind.TIMESTAMP, 3),
    "smalldatetime": Type(Kind.TIMESTAMP, 0),
    "uniqueidentifier": Type(Kind.UUID),
    "json": Type(Kind.JSON),
    "image": Type(Kind.BINARY),
}
_TIMED = {"time": Kind.TIME, "datetime2": Kind.TIMESTAMP, "datetimeoffset": Kind.TIMESTAMPTZ}
_SERIALISED = ("hierarchyid", "geometry", "geography")


def quote(*names: str) -> str:
    return ".".join("[" + name.replace("]", "]]") + "]" for name in names)


def literal(text: str) -> str:
    return "N'" + text.replace("'", "''") + "'"


def error_number(error: BaseException) -> int:
    """SQL Server's number for the error behind one of ours, or 0."""
    return getattr(error.__cause__, "native_error", None) or 0


def logical_type(name: str, length: int, precision: int, scale: int) -> Type:
    """From sys.columns: the system type's name, `max_length` in bytes, `precision` and `scale`."""
    if name in ("timestamp", "rowversion"):
        return logical_type("binary", 8, 0, 0)  # A copy must be able to store the same bytes.
    if name in _SERIALISED:
        return Type(Kind.BINARY)
    if name in ("decimal", "numeric"):
        return Type(Kind.DECIMAL, precision, scale, native=Native(ENGINE, f"{name}({precision},{scale})"))
    if name in _TIMED:
        return Type(_TIMED[name], scale, native=Native(ENGINE, f"{name}({scale})"))
    if name.endswith(("char", "binary")):
        character_bytes = 2 if name.startswith("n") else 1
        size = None if length < 0 else length // character_bytes
        kind = Kind.TEXT if name.endswith("char") else Kind.BINARY
        return Type(kind, size, native=Native(ENGINE, f"{name}({size or 'max'})"))
    return replace(_TYPES.get(name, TEXT), native=Native(ENGINE, name))


def selected(column: str, type_: Type) -> str:
    """SQL for a quoted column, in a form that the driver returns whole and `spelling.spell` accepts."""
    if type_.kind is Kind.TIMESTAMPTZ:
        return f"CONVERT(varchar(40), SWITCHOFFSET({column}, '+00:00'), 121)"
    if type_.kind in (Kind.TIME, Kind.TIMESTAMP) and (type_.precision or 0) > 3:
        return f"CONVERT(varchar(40), {column}, 121)"
    if type_.kind is Kind.BINARY and not type_.native:
        return f"CONVERT(varbinary(max), {column})"
    name = type_.native.name if type_.native else ""
    # The server knows each column's code page; the driver would have to guess it.
    if name.startswith(("char", "varchar", "text", "xml", "json", "vector")):
        return f"CONVERT(nvarchar({type_.precision if 0 < (type_.precision or 0) <= 4000 else 'max'}), {column})"
    return column


class _UnpooledConnection(mssql_python.Connection):  # type: ignore[misc]
    """A pooled connection would keep its session and its locks after we close it.

    The driver's own switch is for the whole process, which may be a user's program with connections of its own.
    """

    @property
    def _pooling(self) -> bool:
        return False

    @_pooling.setter
    def _pooling(self, process_wide: bool) -> None:
        """The driver copies its switch here just before it connects."""


class Server(DbapiServer):
    """The URL's query holds the driver's own keywords, such as Authentication=ActiveDirectoryMSI."""

    driver_error = mssql_python.Error

    def __init__(self, url: str, role: str) -> None:
        super().__init__(role)
        self.address = Address(url, role)
        self._keywords()  # This refuses a wrong option before anything connects.

    def _keywords(self) -> str:
        address = self.address
        keywords = _DEFAULTS | {key.lower(): value for key, value in address.options.items()}
        for key in ("server", "database", "uid", "pwd"):
            if key in keywords:
                raise address.invalid(f"has the option {key}, which belongs before the ?")
        keywords |= {"server": f"tcp:{address.host}" + (f",{address.port}" if address.port else "")}
        keywords |= {"database": address.database, "uid": address.user, "pwd": address.password}
        if odd := [key for key in keywords if not re.fullmatch(r"[\w ]+", key)]:
            raise UsageError(f"{odd[0]} in the URL of the {self.role} is not an option of SQL Server's driver.")
        return ";".join(f"{key}={_braced(value)}" for key, value in keywords.items() if value)

    def _open(self) -> Any:
        try:
            return _UnpooledConnection(self._keywords(), autocommit=True, attrs_before={103: _LOGIN_SECONDS})
        except (mssql_python.ConnectionStringParseError, ValueError) as error:
            reason = " ".join(str(error).split())
            raise UsageError(f"The URL of the {self.role} has a wrong option. {reason}") from error
        except RuntimeError as error:
            fix = "On Debian, the driver needs libltdl7, libkrb5-3 and libgssapi-krb5-2."
            reason = " ".join(str(error).split())
            raise TailraceError(
                f"Cannot connect to the {self.role}: {reason}", fix if "load" in reason else ""
            ) from error

    def _is_the_drivers(self, error: Exception) -> bool:
        """A connection that is lost inside a large value raises a bare `RuntimeError`."""
        return super()._is_the_drivers(error) or (type(error) is RuntimeError and "Error fetching" in str(error))

    def _translate(self, error: Any, connecting: bool) -> TailraceError:
        if isinstance(error, RuntimeError):
            return Transient(f"The {self.role} broke off a result: {error}")
        reason = re.sub(r"^(\[[^\]]*\])+", "", " ".join((error.ddbc_error or error.driver_error).split()))
        number = error.native_error
        if wrapped := _WRAPPED.search(reason):
            number = int(wrapped[1])
        words = without_names(reason)
        passing = number in SQLSERVER_PASSING
        if connecting:
            message = f"Cannot connect to the {self.role} at {self.address.host}:{self.address.port or 1433}: {reason}"
            if _ENTRA_UNREACHED.search(reason):
                return Transient(message, "Check that this machine can reach Entra, or has a managed identity.")
            if number in _REFUSED:
                return TailraceError(message, _REFUSED[number])
            for pattern, fix in _REFUSALS.items():
                if not passing and re.search(pattern, words, re.IGNORECASE):
                    return TailraceError(message, fix)
            return Transient(message, CHECK_ADDRESS)
        if (number or 0) >= _FIRST_USER_ERROR:
            reason = RAISED_BY_USER_CODE
        message = f"The {self.role} reports: {reason}"
        if number in _BAD_VALUE or isinstance(error, mssql_python.DataError | mssql_python.IntegrityError):
            return BadRow(without_values(reason))
        if number == _LOCK_TIMEOUT:
            return Locked(message)
        if passing or isinstance(error, mssql_python.OperationalError | mssql_python.InterfaceError):
            return Transient(message)
        return TableError(message) if isinstance(error, mssql_python.ProgrammingError) else TailraceError(message)


def _braced(value: str) -> str:
    return value if re.fullmatch(r"[\w.,:\\@-]+", value) else "{" + value.replace("}", "}}") + "}"
