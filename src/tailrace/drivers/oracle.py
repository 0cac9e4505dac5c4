"""Connections to Oracle through python-oracledb, its errors, and its types."""

import re
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Any

import numpy as np
import oracledb
import pyarrow as pa
import pyarrow.compute as pc

from tailrace.drivers import spelling
from tailrace.drivers.address import Address
from tailrace.drivers.dbapi import DbapiServer, Session, literal, quote
from tailrace.drivers.error_codes import ORACLE_PASSING
from tailrace.model.errors import BadRow, TableError, TailraceError, Transient, UsageError
from tailrace.model.row_values import without_values
from tailrace.model.schema import TEXT, Kind, Native, Type

__all__ = ["ENGINE", "XML", "Server", "error_number", "literal", "logical_type", "quote", "selected", "spell"]

ENGINE = "oracle"
XML = "XMLTYPE"

# These fix how dates are written, by TO_CHAR and by LogMiner alike. The S keeps the sign of a year BC.
# The calendar comes first, in case setting it resets the formats.
_SETTINGS = (
    "ALTER SESSION SET NLS_CALENDAR = 'GREGORIAN' NLS_DATE_FORMAT = 'SYYYY-MM-DD HH24:MI:SS' "
    "NLS_TIMESTAMP_FORMAT = 'SYYYY-MM-DD HH24:MI:SS.FF9' "
    "NLS_TIMESTAMP_TZ_FORMAT = 'SYYYY-MM-DD HH24:MI:SS.FF9 TZH:TZM' "
    "NLS_NUMERIC_CHARACTERS = '.,' TIME_ZONE = '+00:00'"
)
_URL_OPTIONS = ("protocol", "wallet_location", "wallet_password", "ssl_server_cert_dn", "server_type", "config_dir")
_OWN_OPTIONS = ("descriptor", "client")
_NO_HOST = "-"
_loading = threading.Lock()
_EXAMPLE = "oracle://user:password@host:port/service"
_CLIENT_FIX = "Install Oracle's Instant Client, and write ?client=system, or its folder as ?client=FOLDER."
_BAD_VALUE = {1, 1400, 1401, 1407, 1426, 1438, 1461, 1722, 1840, 1841, 1843, 1847, 1858, 1861, 2290, 2291, 2292, 12899}
_QUOTES_A_VALUE = {1465, 1830, 1839, 6502, 14400, 61800}
_ABOUT_A_TABLE = {904, 942, 955, 957, 972, 997, 1031, 1430, 1439, 1440, 1441, 1450, 1758, 22858, 41900}
_REFUSALS = {
    r"ORA-(01017|01005|2800[01])|DPY-4001": "Check the user and password in its URL.",
    r"ORA-01045": "Grant CREATE SESSION to this user.",
    r"DPY-3015": "This user's password has only a 10G verifier. Have a DBA set the password again.",
    r"DPY-300[01]|DPY-3010": f"The driver's thin mode cannot use this server's settings. {_CLIENT_FIX}",
    r"DPY-40(00|17|18|26|27|30|31|32)|ORA-12154": "Check `descriptor` and `config_dir` in its URL.",
    r"SSL: \w*CERTIFICATE|DPY-6006": "Check protocol, wallet_location and ssl_server_cert_dn in its URL.",
}
_TYPES = {
    "BINARY_FLOAT": Type(Kind.FLOAT, 32),
    "BINARY_DOUBLE": Type(Kind.FLOAT, 64),
    "FLOAT": Type(Kind.DECIMAL),
    "DATE": Type(Kind.TIMESTAMP, 0),
    "BLOB": Type(Kind.BINARY),
    "LONG RAW": Type(Kind.BINARY),
    "BOOLEAN": Type(Kind.BOOL),
    "JSON": Type(Kind.JSON),
}
_INTEGER_BITS = {4: 16, 9: 32, 18: 64}
"""By the most digits that always fit."""
_REDO_BYTES = 16_000
"""A piece of SQL_REDO has 4,000 bytes, which may grow fourfold on their way to UTF-8."""
_USUAL_MOMENT = r"^ ?\d{4}-\d\d-\d\d \d\d:\d\d:\d\d(\.\d*)?$"
_MOMENT = re.compile(r" ?(-?)(\d{4}-\d\d-\d\d \d\d:\d\d:\d\d)(\.\d*)?(?: ?([-+])(\d\d):(\d\d))? *")
_SPAN = re.compile(r"([-+]?)(?:(\d+)-(\d+)|(\d+) (\d+):(\d+):(\d+)(?:\.(\d{0,9}))?)")


def error_number(error: BaseException) -> int:
    """The ORA number of the error behind one of ours, or 0."""
    found = re.match(r"ORA-(\d+)", str(error.__cause__))
    return int(found[1]) if found else 0


def logical_type(name: str, length: int | None, precision: int | None, scale: int | None) -> Type:
    """From ALL_TAB_COLUMNS. `length` is CHAR_LENGTH, or DATA_LENGTH for RAW."""
    if name == "NUMBER":
        if scale is None:
            return Type(Kind.DECIMAL, native=Native(ENGINE, name))
        digits = precision or 38
        native = Native(ENGINE, f"NUMBER({digits},{scale})")
        if scale == 0 and digits <= 18:
            bits = next(bits for most, bits in _INTEGER_BITS.items() if digits <= most)
            return Type(Kind.INT, bits, native=native)
        return Type(Kind.DECIMAL, max(digits - min(scale, 0), scale), max(scale, 0), native=native)
    if name.startswith("TIMESTAMP"):
        return Type(Kind.TIMESTAMPTZ if "ZONE" in name else Kind.TIMESTAMP, scale, native=Native(ENGINE, name))
    if name.startswith("INTERVAL"):
        return Type(Kind.INTERVAL, native=Native(ENGINE, name))
    if name in ("CHAR", "VARCHAR2", "NCHAR", "NVARCHAR2", "RAW"):
        unit = " CHAR" if name in ("CHAR", "VARCHAR2") else ""
        kind = Kind.BINARY if name == "RAW" else Kind.TEXT
        return Type(kind, length, native=Native(ENGINE, f"{name}({length}{unit})"))
    return replace(_TYPES.get(name, TEXT), native=Native(ENGINE, name))


def selected(column: str, type_: Type) -> str:
    """SQL for a quoted column, in a form that the driver returns whole and `spell` accepts."""
    if type_.kind is Kind.JSON:
        return f"JSON_SERIALIZE({column} RETURNING CLOB)"
    if str(type_) == XML:
        return f"XMLSERIALIZE(CONTENT {column} AS CLOB NO INDENT)"
    return f"TO_CHAR({column})" if type_.kind in (Kind.TIMESTAMP, Kind.TIMESTAMPTZ, Kind.INTERVAL) else column


def spell(values: Sequence[Any], type_: Type) -> pa.Array:
    """Canonical text of values as `selected` or LogMiner gives them. Raises ValueError for any other text."""
    if type_.kind is Kind.TIMESTAMP and set(map(type, values)) <= {str, type(None)}:
        texts = pa.array(values, pa.string())
        if pc.all(pc.match_substring_regex(texts, _USUAL_MOMENT), min_count=0).as_py():
            return pc.replace_substring_regex(pc.ascii_ltrim_whitespace(texts), r"(\.\d*[1-9])0*$|\.0*$", r"\1")
    if type_.kind in (Kind.TIMESTAMP, Kind.TIMESTAMPTZ):
        return pa.array([value and _moment(value, type_.kind is Kind.TIMESTAMPTZ) for value in values], pa.string())
    if type_.kind is Kind.INTERVAL:
        return pa.array([value and _span(value) for value in values], pa.string())
    if type_.kind is Kind.BOOL:
        values = [{"TRUE": 1, "FALSE": 0, "1": 1, "0": 0}.get(value, value) for value in values]
    if (type_.kind, type_.precision) == (Kind.FLOAT, 32):  # The redo has nine digits of it.
        values = [value and float(np.float32(value)) for value in values]
    try:
        return spelling.spell(values, type_)
    except ArithmeticError as error:
        raise ValueError("a number is not readable") from error


def _moment(text: str, zoned: bool) -> str:
    found = _MOMENT.fullmatch(text) if isinstance(text, str) else None
    if not found:
        raise ValueError("a date is not readable")
    before_christ, clock, fraction, sign, hours, minutes = found.groups()
    if sign and (shift := timedelta(hours=int(sign + hours), minutes=int(sign + minutes))):
        if before_christ or clock.startswith(("0001-01-01", "9999-12-31")):
            return f"{clock}{(fraction or '').rstrip('.0')}{sign}{hours}:{minutes}{before_christ and ' BC'}"
        clock = (datetime.fromisoformat(clock) - shift).isoformat(" ")
    return f"{clock}{(fraction or '').rstrip('.0')}{'+00' if zoned else ''}{before_christ and ' BC'}"


def _span(text: str) -> str:
    found = _SPAN.fullmatch(text.strip()) if isinstance(text, str) else None
    if not found:
        raise ValueError("an interval is not readable")
    years, months, days, hours, minutes, seconds = (int(part or 0) for part in found.groups()[1:7])
    sign = -1 if found[1] == "-" else 1
    fraction = int((found[8] or "").ljust(9, "0"))
    nanoseconds = (hours * 3600 + minutes * 60 + seconds) * 10**9 + fraction
    return spelling.interval(sign * (12 * years + months), sign * days, sign * nanoseconds)


def _whole_values(cursor: Any, column: Any) -> Any:
    """Numbers never pass through a float, and large values come with their row."""
    if column.type_code is oracledb.DB_TYPE_NUMBER and not (column.scale == 0 and column.precision):
        return cursor.var(Decimal, arraysize=cursor.arraysize)
    if column.name == "SQL_REDO":
        # One invalid byte would fail the fetch for every table. The miner looks for these escapes.
        return cursor.var(str, _REDO_BYTES, arraysize=cursor.arraysize, encoding_errors="surrogateescape")
    inline = {
        oracledb.DB_TYPE_CLOB: oracledb.DB_TYPE_LONG,
        oracledb.DB_TYPE_NCLOB: oracledb.DB_TYPE_LONG_NVARCHAR,
        oracledb.DB_TYPE_BLOB: oracledb.DB_TYPE_LONG_RAW,
    }.get(column.type_code)
    return inline and cursor.var(inline, arraysize=cursor.arraysize)


class Server(DbapiServer):
    """A NUMBER without a precision is returned as a Decimal. With `container`, each connection moves there."""

    driver_error = oracledb.Error

    def __init__(self, url: str, role: str, container: str = "") -> None:
        super().__init__(role)
        self.address = address = Address(url, role, _EXAMPLE, default_host=_NO_HOST, needs_database=False)
        address.allow_only((*_URL_OPTIONS, *_OWN_OPTIONS))
        self._container = container
        self._parameters: dict[str, Any] = {key: text for key, text in address.options.items() if key in _URL_OPTIONS}
        if descriptor := address.options.get("descriptor"):
            if address.host != _NO_HOST or address.port or address.database:
                fix = "Write oracle://user:password@/?descriptor=..., or leave the descriptor out."
                raise UsageError(f"The URL of the {role} has a descriptor, and also a host or a service.", fix)
            self._parameters["dsn"] = descriptor
            self._place = "its descriptor"
        elif address.host == _NO_HOST or not address.database:
            raise address.invalid()
        else:
            port = address.port or 1521
            self._parameters |= {"host": address.host, "port": port, "service_name": address.database}
            self._place = f"{address.host}:{port}"

    def _load_client(self, folder: str) -> None:
        """Oracle's library has native encryption. The driver then uses it for every connection of the process."""
        with _loading:
            if not oracledb.is_thin_mode():
                return
            try:
                oracledb.init_oracle_client(
                    lib_dir=None if folder == "system" else folder, config_dir=self._parameters.get("config_dir")
                )
            except oracledb.Error as error:
                reason = " ".join(str(error).split()).partition(" See http")[0]
                fix = "Give `client` in every Oracle URL of the task." if "DPY-2019" in reason else _CLIENT_FIX
                raise UsageError(f"Oracle's client cannot be loaded for the {self.role}: {reason}", fix) from error

    def _open(self) -> Any:
        address = self.address
        if folder := address.options.get("client"):
            self._load_client(folder)
        try:
            connection = oracledb.connect(
                user=address.user, password=address.password, expire_time=1, **self._parameters
            )
        except OSError as error:
            raise self._translate(error, True) from error
        connection.autocommit = True
        connection.outputtypehandler = _whole_values
        with self.errors(), ExitStack() as failing:
            failing.callback(Session(self, connection).close)
            cursor = connection.cursor()
            if self._container:
                cursor.execute(f"ALTER SESSION SET CONTAINER = {quote(self._container)}")
            cursor.execute(_SETTINGS)
            cursor.close()
            failing.pop_all()
        return connection

    def _translate(self, error: Any, connecting: bool) -> TailraceError:
        reason = " ".join(re.sub(r"Help: \S+", "", str(error)).split())
        found = re.match(r"ORA-(\d+)", reason)
        number = int(found[1]) if found else 0
        if connecting:
            return self._connect_error(self._place, reason, _REFUSALS)
        if number in _BAD_VALUE or number in _QUOTES_A_VALUE or 20000 <= number <= 20999:
            reason = without_values(reason)
        message = f"The {self.role} reports: {reason}"
        if number in ORACLE_PASSING or reason.startswith(("DPY-4011", "DPY-1001", "DPY-4024", "DPY-6005", "DPI-1080")):
            return Transient(message)
        if number in _BAD_VALUE:
            return BadRow(reason)
        return TableError(message) if number in _ABOUT_A_TABLE else TailraceError(message)
