"""Tells whether an error under SQLAlchemy will pass. DB-API has no place for a code, so each driver has its own."""

import re

import sqlalchemy as sa
from sqlalchemy import exc

from tailrace.drivers import error_codes

_PASSING_NUMBERS = {
    "sqlite": error_codes.SQLITE_PASSING,
    "mysql": error_codes.MYSQL_PASSING,
    "mariadb": error_codes.MYSQL_PASSING,
    "mssql": error_codes.SQLSERVER_PASSING,
    "oracle": error_codes.ORACLE_PASSING,
}
_MYSQL_REFUSALS = {1044, 1045, 1049, 1130, 1698, 1820, 1862, 2026, 2059, 3118, 3159, 4151}
_REFUSAL_NUMBERS = {
    "mysql": _MYSQL_REFUSALS,
    "mariadb": _MYSQL_REFUSALS,
    "mssql": {4060, 18452, 18456},
    "oracle": {1005, 1017, 1045, 28000, 28001},
}
_REFUSAL_STATES = ("28", "3D", "42")
_VAGUE_STATES = ("HY000", "00000")
_STATE = re.compile(r"[0-9A-Z]{5}")
_STATE_IN_TEXT = re.compile(r"(?i)\bSQLSTATE[ =:]+([0-9A-Z]{5})\b")
_ODBC_NUMBER = re.compile(r"\((\d+)\) \(SQL\w+\)")
_FIREBIRD_PREAMBLE = re.compile(r"Dynamic SQL Error\n-|SQL error code = -\d+\n-")
_REFUSAL_WORDS = re.compile(
    r"(?i)\b(password|denied|authenticat|login failed|does not exist|unknown database|certificate"
    r"|error while trying to open file"  # This is Firebird's.
    r"|no such (database|user)|unsupported startup parameter|statement pooling)"  # These are PgBouncer's.
)
_PASSING_WORDS = re.compile(
    r"(?i)\b((dead)?lock(s|ed)?|time(d )? ?out|serializ\w+|connection|gone away|shut(ting)? ?down|disk|too many)\b"
)


def is_about_data(error: exc.SQLAlchemyError) -> bool:
    """Some drivers have one class for all errors, so that only the SQLSTATE tells."""
    if isinstance(error, exc.DataError | exc.IntegrityError):
        return True
    return type(error) is exc.DatabaseError and _state(error.orig).startswith(("22", "23"))


def first_sentence(error: Exception) -> str:
    """Later lines may quote a statement or a row. Only Firebird's carry the message on, each after a dash."""
    text = str(getattr(error, "orig", None) or error)
    if hasattr(getattr(error, "orig", None), "gds_codes"):
        text = _FIREBIRD_PREAMBLE.sub("", text).replace("\n-", "; ")
    return text.partition("\n")[0]


def is_passing(error: exc.SQLAlchemyError, url: sa.URL) -> bool:
    """Of a statement's error. Its words count only if it has no code."""
    if getattr(error, "connection_invalidated", False) or isinstance(error, exc.TimeoutError):
        return True
    if not isinstance(error, exc.DBAPIError):
        return False
    backend = url.get_backend_name()
    if number := _number(error.orig, backend):
        return number in _PASSING_NUMBERS[backend]
    if state := _state(error.orig):
        return state.startswith(error_codes.PASSING_STATES)
    if not isinstance(error, exc.OperationalError | exc.InterfaceError):
        return False
    # Some systems do not quote a name, but it then stands in the statement too.
    named = set(re.findall(r"\w+", (error.statement or "").lower())) - {"lock"}
    return any(found[0].lower() not in named for found in _PASSING_WORDS.finditer(_words(error)))


def is_refusal(error: Exception, url: sa.URL) -> bool:
    """Whether connecting would fail again in the same way."""
    if isinstance(error, TypeError | exc.ProgrammingError):
        return True
    cause = getattr(error, "orig", None) or error
    backend = url.get_backend_name()
    if _number(cause, backend) in _REFUSAL_NUMBERS.get(backend, ()) or _state(cause).startswith(_REFUSAL_STATES):
        return True
    # A failure of the network or of TLS has one code for all its causes, and libpq gives no code at all.
    words = _words(error)
    if url.host:
        words = re.sub(rf"(?<![\w-]){re.escape(url.host)}(?![\w-])", "", words)
    return bool(_REFUSAL_WORDS.search(words)) or "CERTIFICATE_VERIFY_FAILED" in str(cause)


def _number(cause: BaseException | None, backend: str) -> int:
    """The server's own number for the error, or 0 if it is not a server whose numbers we know."""
    first = cause.args[0] if cause and cause.args else None
    if backend == "sqlite":
        return getattr(cause, "sqlite_errorcode", 0) & 0xFF
    if backend == "oracle":
        return getattr(first, "code", 0)
    if backend not in _PASSING_NUMBERS:
        return 0
    if isinstance(first, int):
        return first
    if found := _ODBC_NUMBER.search(str(cause)):
        # ODBC reports a lost link with the operating system's number.
        return 0 if _state(cause).startswith(("08", "HYT")) else int(found[1])
    return getattr(cause, "native_error", None) or getattr(cause, "errno", None) or 0


def _state(cause: BaseException | None) -> str:
    first = cause.args[0] if cause and cause.args else None
    in_text = _STATE_IN_TEXT.search(str(cause))
    places = (
        getattr(cause, "sqlstate", None),
        getattr(cause, "pgcode", None),  # psycopg2
        first.get("C") if isinstance(first, dict) else first,  # pg8000, and ODBC
        in_text and in_text[1],  # Db2, Teradata and Vertica
    )
    states = (place for place in places if isinstance(place, str) and _STATE.fullmatch(place))
    return next((state for state in states if state not in _VAGUE_STATES), "")


def _words(error: Exception) -> str:
    return error_codes.without_names(first_sentence(error))
