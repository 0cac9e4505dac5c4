"""Connections to PostgreSQL, its errors, and how it quotes names."""

import re
import select
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from itertools import cycle
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq.abc import PGconn, PGresult

from tailrace.drivers import links
from tailrace.drivers.address import CHECK_ADDRESS, require_known_options
from tailrace.drivers.error_codes import PASSING_STATES, without_names
from tailrace.drivers.postgres import pooler
from tailrace.model.errors import BadRow, Locked, TableError, TailraceError, Transient, Unreachable, UsageError
from tailrace.model.row_values import RAISED_BY_USER_CODE, raised_by_user_code, without_values
from tailrace.model.schema import TableName
from tailrace.model.secrets import current

# The first group fixes how values are spelled, whatever the database's own defaults are.
_SETTINGS = {
    "DateStyle": "ISO, YMD",
    "IntervalStyle": "postgres",
    "TimeZone": "UTC",
    "extra_float_digits": "3",
    "bytea_output": "hex",
    "lc_monetary": "C",
    "xmloption": "content",
    "array_nulls": "on",
    "standard_conforming_strings": "on",
    "quote_all_identifiers": "off",
    "row_security": "off",
    "statement_timeout": "0",
    "lock_timeout": "0",
    "transaction_timeout": "0",
    "idle_session_timeout": "0",
    "idle_in_transaction_session_timeout": "0",
    "default_transaction_isolation": "read committed",
    "jit": "off",
    # Without these, the server would keep the snapshot and the locks of a session on a silent link for hours.
    "tcp_keepalives_idle": str(links.KEEPALIVE_IDLE_SECONDS),
    "tcp_keepalives_interval": str(links.KEEPALIVE_INTERVAL_SECONDS),
    "tcp_keepalives_count": str(links.KEEPALIVE_COUNT),
}
_DEFAULTS = {"application_name": "tailrace", "connect_timeout": "10"}
_REFUSALS = {
    "password|authentication failed": "Check the user and password in its URL.",
    "pg_hba.conf": "Add a line for this user and host to pg_hba.conf, and reload the server.",
    "unsupported startup parameter": "A pooler refuses it. Take it out of the URL, or connect to PostgreSQL itself.",
    "does not exist|no such (database|user)": "Check the user and database in its URL, or create them.",
    "permission denied|must be superuser|not permitted to log in": "`tailrace check TASK` prints the grants.",
    "certificate|does not support SSL|invalid .* value": "Check sslmode, sslrootcert and other options in its URL.",
}
_NO_ROUTE = "No route to host|Network is unreachable|Connection timed out|(resolve|translate) host"
_LOCK_TIMEOUT = "55P03"
_DROPPED_MEANWHILE = ("cache lookup failed", "could not open relation with OID")
"""A reading of the catalog that races with DDL fails so. These have no code of their own, and are never translated."""

Host = tuple[str, str]
"""A name and a port."""


def quote(*names: str) -> str:
    return ".".join('"' + name.replace('"', '""') + '"' for name in names)


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def readable(name: TableName) -> str:
    """For statements that a person will read. After a dot, even a reserved word needs no quotes."""
    plain = name.schema == "public" and re.fullmatch(r"[a-z_][a-z0-9_]*", name.name)
    return f"public.{name.name}" if plain else quote(*name)


class Connection(psycopg.Connection[tuple[Any, ...]]):
    """Fit for a `Pool`."""

    def alive(self) -> bool:
        # A server speaks to an idle connection only to say goodbye.
        return not wait_readable(self.pgconn, 0)

    def reset(self) -> bool:
        return self.info.transaction_status == psycopg.pq.TransactionStatus.IDLE


Connected = Callable[[], AbstractContextManager[Connection]]
"""Lends a connection, and raises the driver's errors as ours meanwhile."""


class Server:
    """Makes connections to one database, and can interrupt them all."""

    def __init__(self, url: str, role: str, **settings: str) -> None:
        self.role = role
        self._url = url
        self._parameters = self._read_url()
        if len(self._hosts()) > 1:
            # Otherwise each connection would go to the first host that answers, even a standby.
            self._parameters.setdefault("target_session_attrs", "primary")
        self._settings = _SETTINGS | settings
        self._connections: weakref.WeakSet[Connection] = weakref.WeakSet()
        self._lock = threading.Lock()
        self._fit_poolers: set[Host] = set()

    def _read_url(self) -> dict[str, Any]:
        try:
            parameters = _DEFAULTS | conninfo_to_dict("postgresql://" + current(self._url).partition("://")[2])
        except psycopg.ProgrammingError:
            # libpq's message quotes the piece it could not read, which may be part of the password.
            parameters = {}
            known = [option.keyword.decode() for option in psycopg.pq.Conninfo.parse(b"")]
            require_known_options(re.findall(r"[?&]([\w.-]+)=", self._url.rpartition("@")[2]), known, self.role)
        if not parameters or "@" in str(parameters.get("host", "")):
            fix = "Write postgresql://user:password@host:port/database, with the password as ${NAME} or %-encoded."
            raise UsageError(f"The URL of the {self.role} is not a valid PostgreSQL URL.", fix)
        return parameters

    def _hosts(self) -> list[Host]:
        names = str(self._parameters.get("host", "")).split(",")
        ports = str(self._parameters.get("port", "")).split(",")
        return [(name, port or "5432") for name, port in zip(names, cycle(ports))]

    def other_hosts(self, connection: Connection) -> list[Host]:
        """Returns those in the URL that this connection did not go to."""
        hosts = self._hosts()
        reached = (connection.info.host, str(connection.info.port))
        return [host for host in hosts if host != reached] if len(hosts) > 1 else []

    def parameters(self) -> dict[str, Any]:
        """Returns libpq's, with the login as it is now."""
        login = {name: value for name, value in self._read_url().items() if name in ("user", "password")}
        return self._parameters | login

    def connect(self, replication: bool = False, host: Host | None = None) -> Connection:
        parameters: dict[str, Any] = self.parameters() | {"client_encoding": "UTF8"}
        if replication:
            parameters["replication"] = "database"
        if host:
            parameters |= {"host": host[0], "port": host[1], "target_session_attrs": "any"}
        open_ = partial(Connection.connect, **parameters, autocommit=True, prepare_threshold=None)
        try:
            connection = open_()
        except psycopg.OperationalError as error:
            reason = " ".join(str(error).partition("\n")[0].removeprefix("connection failed: ").split())
            message = f"Cannot connect to the {self.role}: {reason}"
            # libpq gives no SQLSTATE for a connection that fails, so only its words tell.
            for pattern, fix in _REFUSALS.items():
                if re.search(pattern, without_names(reason)):
                    raise TailraceError(message, fix) from error
            silent = isinstance(error, psycopg.errors.ConnectionTimeout) or re.search(_NO_ROUTE, reason)
            kind = Unreachable if silent else Transient
            raise kind(message, CHECK_ADDRESS) from error
        links.watch(connection.fileno())
        with self._lock:
            self._connections.add(connection)
        values = ", ".join(f"({literal(name)}, {literal(value)})" for name, value in self._settings.items())
        settle = (
            f"SELECT set_config(name, value, false) FROM (VALUES {values}) wanted (name, value) "
            "WHERE current_setting(name, true) IS NOT NULL"
        )
        with ExitStack() as on_failure, self.errors():
            on_failure.callback(connection.close)
            # A pooler makes up the process id that it announces. Behind one, this sets nothing.
            if not connection.execute(f"{settle} AND pg_backend_pid() = {connection.info.backend_pid}").rowcount:
                self._require_fit_pooler(connection, open_)
                connection.execute(settle)
            on_failure.pop_all()
        return connection

    def _require_fit_pooler(self, connection: Connection, open_: Callable[..., Connection]) -> None:
        reached = (connection.info.host, str(connection.info.port))
        if reached in self._fit_poolers:
            return
        with open_() as other:
            pooler.require_own_session(self.role, pooler.asking(connection), pooler.asking(other))
        if self.role == "source":
            pooler.require_replication(partial(open_, replication="database"))
        self._fit_poolers.add(reached)

    def interrupt(self) -> None:
        with self._lock:
            connections = list(self._connections)
        for connection in connections:
            with suppress(psycopg.Error):
                if connection.info.transaction_status == psycopg.pq.TransactionStatus.ACTIVE:
                    connection.cancel_safe(timeout=1)

    @contextmanager
    def errors(self) -> Iterator[None]:
        """Raises the driver's errors as ours. The driver's stays reachable as the cause."""
        try:
            yield
        except psycopg.Error as error:
            state = error.sqlstate or ("08" if isinstance(error, psycopg.OperationalError) else "")
            reason = error.diag.message_primary or " ".join(str(error).split())
            advice = error.diag.message_detail or error.diag.message_hint or ""
            if raised_by_user_code(error):
                reason = f"{RAISED_BY_USER_CODE} (SQLSTATE {state})"
                advice = "The server's own log has the text."
            elif state.startswith(("22", "23", "XX")):
                reason = without_values(reason)
            if state.startswith(("22", "23", "54000")):
                raise BadRow(reason) from error
            message = f"The {self.role} reports: {reason}"
            if state == _LOCK_TIMEOUT:
                raise Locked(message) from error
            if state.startswith(PASSING_STATES) or (state == "XX000" and reason.startswith(_DROPPED_MEANWHILE)):
                raise Transient(message, "Free some disk space on that server." if state == "53100" else "") from error
            if state.startswith(("42", "0A", "2B", "3F", "P0")):
                raise TableError(message, advice) from error
            raise TailraceError(message) from error


def sqlstate(error: BaseException) -> str:
    """Of the driver's error behind one of ours."""
    return getattr(error.__cause__, "sqlstate", None) or ""


def await_result(pgconn: PGconn) -> PGresult | None:
    """Sends what is still unsent, and waits for libpq's next result. None marks the end of a query's results."""
    # The server may stop reading until its replies are read, so both directions are served at once.
    while (is_sending := pgconn.flush()) or pgconn.is_busy():
        poller = select.poll()
        poller.register(pgconn.socket, select.POLLIN | (select.POLLOUT if is_sending else 0))
        poller.poll(100)
        pgconn.consume_input()
    return pgconn.get_result()


def wait_readable(pgconn: PGconn, seconds: float) -> bool:
    poller = select.poll()
    poller.register(pgconn.socket, select.POLLIN)
    return bool(poller.poll(max(seconds, 0) * 1000))
