"""One ODBC connection: SQL in, rows out."""

import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from tailrace.model.errors import TailraceError, Transient, UsageError

DRIVER = "IBM i Access ODBC Driver"
_FIXED = {"NAM": "0", "CMT": "0", "TRANSLATE": "0"}
"""SQL naming, no locks, and bytes left as bytes."""
_PASSING = re.compile(r"^(08|HYT|57|40)")
_EXAMPLE = "Write ibmi://user:password@host/LIBRARY."

Row = Sequence[Any]


class Refused(TailraceError):
    """The system did not run a statement, and trying again would not help."""


def quote(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def marks(values: Sequence[object]) -> str:
    return ", ".join("?" * len(values))


def library_of(url: str) -> str:
    return unquote(urlsplit(url).path.strip("/"))


def connection_string(url: str) -> str:
    """The URL's query holds further ODBC keywords."""
    try:
        parts = urlsplit(url)
        if not parts.hostname or parts.port:
            raise ValueError
    except ValueError:
        raise UsageError("An ibmi:// URL needs a host, and takes no port.", _EXAMPLE) from None
    keywords = {"DRIVER": DRIVER, "SYSTEM": parts.hostname, "SSL": "1", "CCSID": "1208"}
    keywords |= {"UID": unquote(parts.username or ""), "PWD": unquote(parts.password or "")}
    keywords |= {name.upper(): value for name, value in parse_qsl(parts.query)} | _FIXED
    if odd := [name for name in keywords if not re.fullmatch(r"\w+", name)]:
        raise UsageError(f"{odd[0]!r} is not an ODBC keyword.", _EXAMPLE)

    def braced(value: str) -> str:
        return value if re.fullmatch(r"[\w.-]*", value) else "{" + value.replace("}", "}}") + "}"

    return ";".join(f"{name}={braced(value)}" for name, value in keywords.items() if value)


class Session:
    def __init__(self, url: str) -> None:
        try:
            pyodbc: Any = import_module("pyodbc")
        except ModuleNotFoundError:
            raise
        except ImportError as error:
            raise UsageError(f"pyodbc cannot be loaded: {error}.", f"Install unixODBC and the {DRIVER}.") from None
        self._odbc, self._url, self._string = pyodbc, url, connection_string(url)
        self._connection: Any = None
        self._lock = threading.RLock()

    def another(self) -> "Session":
        return Session(self._url)

    def query(self, statement: str, *values: object) -> list[Row]:
        with self._cursor() as cursor:
            cursor.execute(statement, *values)
            return list(cursor.fetchall()) if cursor.description else []

    def pieces(self, statement: str, size: int) -> Iterator[list[Row]]:
        with self._cursor() as cursor:
            cursor.execute(statement)
            while rows := cursor.fetchmany(size):
                yield rows

    @contextmanager
    def _cursor(self) -> Iterator[Any]:
        with self._lock:
            try:
                self._connection = self._connection or self._odbc.connect(self._string, autocommit=True, timeout=20)
                cursor = self._connection.cursor()
                try:
                    yield cursor
                finally:
                    with suppress(self._odbc.Error):
                        cursor.close()
            except self._odbc.Error as error:
                state, text = str(error.args[0]), str(error.args[-1])
                if state in ("IM002", "01000") and not self._connection:
                    raise UsageError(f"The ODBC driver was not found: {text}", f"Install IBM's {DRIVER}.") from None
                if state == "28000":  # Not tried again, since a few failures disable the profile.
                    raise TailraceError(
                        f"Db2 for i refused to sign on: {text}", "Check the user and password."
                    ) from None
                if _PASSING.match(state):
                    self.close()
                    raise Transient(f"Db2 for i: {text}") from None
                fix = "See the authorities and the releases in docs/ibm-i.md."
                raise Refused(f"Db2 for i refused a statement: {text}", fix) from None

    def close(self) -> None:
        """A call that is running in another thread is left to end, as the driver cannot be interrupted safely."""
        if self._lock.acquire(blocking=False):
            connection, self._connection = self._connection, None
            self._lock.release()
            if connection:
                with suppress(self._odbc.Error):
                    connection.close()
