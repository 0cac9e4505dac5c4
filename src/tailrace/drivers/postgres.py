"""Connections to PostgreSQL, its errors, and rows in and out by COPY."""

import re
import select
import struct
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import psycopg
import pyarrow as pa
import pyarrow.compute as pc
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import ExecStatus
from psycopg.pq.abc import PGconn, PGresult
from pyarrow import csv

from tailrace.model.batch import Rows
from tailrace.model.errors import BadRow, TableError, TailraceError, Transient, UsageError
from tailrace.model.schema import TableName
from tailrace.model.source import CHUNK_BYTES

Connection = psycopg.Connection[tuple[Any, ...]]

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
}
_DEFAULTS = {
    "application_name": "tailrace",
    "connect_timeout": "10",
    "keepalives_idle": "20",
    "keepalives_interval": "5",
    "keepalives_count": "4",
}
_REFUSALS = {
    "password|authentication failed": "Check the user and password in its URL.",
    "pg_hba.conf": "Add a line for this user and host to pg_hba.conf, and reload the server.",
    "does not exist": "Check the user and database in its URL, or create them.",
    "permission denied|must be superuser|not permitted to log in": "`tailrace check TASK` prints the grants.",
    "certificate|does not support SSL|invalid .* value": "Check sslmode, sslrootcert and other options in its URL.",
}
# With its type given, or Arrow tries to import dateutil each time it infers one.
_NOTHING = pa.scalar(b"", pa.binary())
_TRANSIENT_STATES = ("08", "40", "53", "55006", "55P03", "57", "58", "25006", "25P03")


def quote(*names: str) -> str:
    return ".".join('"' + name.replace('"', '""') + '"' for name in names)


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def readable(name: TableName) -> str:
    """For statements that a person will read. After a dot, even a reserved word needs no quotes."""
    plain = name.schema == "public" and re.fullmatch(r"[a-z_][a-z0-9_]*", name.name)
    return f"public.{name.name}" if plain else quote(*name)


class Server:
    """Makes connections to one database, and can interrupt them all."""

    def __init__(self, url: str, role: str, **settings: str) -> None:
        try:
            self._parameters: dict[str, Any] = _DEFAULTS | conninfo_to_dict("postgresql://" + url.partition("://")[2])
        except psycopg.ProgrammingError:
            # libpq's message quotes the piece it could not read, which may be part of the password.
            self._parameters = {}
        if not self._parameters or "@" in str(self._parameters.get("host", "")):
            fix = "Write postgresql://user:password@host:port/database, with the password as ${NAME} or %-encoded."
            raise UsageError(f"The URL of the {role} is not a valid PostgreSQL URL.", fix)
        self.role = role
        self._settings = _SETTINGS | settings
        self._connections: weakref.WeakSet[Connection] = weakref.WeakSet()
        self._lock = threading.Lock()

    def connect(self, replication: bool = False) -> Connection:
        parameters: dict[str, Any] = (
            self._parameters | {"client_encoding": "UTF8"} | ({"replication": "database"} if replication else {})
        )
        try:
            connection = psycopg.connect(**parameters, autocommit=True, prepare_threshold=None)
        except psycopg.OperationalError as error:
            reason = " ".join(str(error).partition("\n")[0].removeprefix("connection failed: ").split())
            message = f"Cannot connect to the {self.role}: {reason}"
            for pattern, fix in _REFUSALS.items():
                if re.search(pattern, reason):
                    raise TailraceError(message, fix) from error
            raise Transient(message, "Check the host and port in its URL, and that the server is up.") from error
        with self._lock:
            self._connections.add(connection)
        values = ", ".join(f"({literal(name)}, {literal(value)})" for name, value in self._settings.items())
        with self.errors():
            connection.execute(
                f"SELECT set_config(name, value, false) FROM (VALUES {values}) wanted (name, value) "
                "WHERE current_setting(name, true) IS NOT NULL"
            )
        return connection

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
            if state.startswith(("22", "23", "54000")):
                raise BadRow(reason) from error
            message = f"The {self.role} reports: {reason}"
            if state.startswith(_TRANSIENT_STATES):
                raise Transient(message, "Free some disk space on that server." if state == "53100" else "") from error
            if state.startswith(("42", "0A", "2B", "3F", "P0")):
                raise TableError(message, error.diag.message_detail or error.diag.message_hint or "") from error
            raise TailraceError(message) from error


def sqlstate(error: BaseException) -> str:
    """Of the driver's error behind one of ours."""
    return getattr(error.__cause__, "sqlstate", None) or ""


def wait_readable(pgconn: PGconn, seconds: float) -> bool:
    poller = select.poll()
    poller.register(pgconn.socket, select.POLLIN)
    return bool(poller.poll(max(seconds, 0) * 1000))


def _raise_if_failed(result: PGresult) -> None:
    if result.status == ExecStatus.FATAL_ERROR:
        if result.error_field(psycopg.pq.DiagnosticField.SQLSTATE):
            raise psycopg.errors.error_from_result(result)
        raise psycopg.OperationalError(result.get_error_message())


def end_copy(pgconn: PGconn) -> None:
    while (result := pgconn.get_result()) and result.status != ExecStatus.COPY_IN:
        _raise_if_failed(result)


def start_copy(connection: Connection, command: str) -> PGconn:
    """After an error, the connection is good only for closing."""
    pgconn = connection.pgconn
    pgconn.send_query(command.encode())
    while pgconn.flush() or pgconn.is_busy():
        wait_readable(pgconn, 0.05)
        pgconn.consume_input()
    if result := pgconn.get_result():
        _raise_if_failed(result)
    return pgconn


def copy_out(connection: Connection, query: str, names: Sequence[str]) -> Iterator[Rows]:
    pgconn = start_copy(connection, f"COPY ({query}) TO STDOUT (FORMAT csv)")
    take = pgconn.get_copy_data
    # A first line to skip, or Arrow would take a value's leading U+FEFF for a byte order mark.
    buffer, size = bytearray(b"-\n"), 0
    while size >= 0:
        size, row = take(1)
        while size > 0:
            buffer += row
            size, row = take(1)
        if size < 0:
            end_copy(pgconn)
        if len(buffer) >= CHUNK_BYTES or (size < 0 and len(buffer) > 2):
            yield _parse(buffer, names)
            buffer = bytearray(b"-\n")
        if size == 0:
            wait_readable(pgconn, 1)
            pgconn.consume_input()


def _parse(buffer: bytearray, names: Sequence[str]) -> Rows:
    table = csv.read_csv(
        pa.py_buffer(buffer),
        csv.ReadOptions(column_names=list(names), skip_rows=1, use_threads=False, block_size=len(buffer) + 1),
        csv.ParseOptions(newlines_in_values=True, ignore_empty_lines=False),
        csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()),
            null_values=[""],
            strings_can_be_null=True,
            quoted_strings_can_be_null=False,
            check_utf8=False,
        ),
    )
    return Rows.from_arrow(table)


def copy_in(connection: Connection, table: str, rows: Rows, names: Sequence[str]) -> None:
    statement = f"COPY {table} ({', '.join(map(quote, names))}) FROM STDIN (FORMAT csv)"
    with connection.cursor().copy(statement) as copy:
        # In slices, so that the server parses one while we write the next.
        for piece in rows.to_arrow(names).to_batches(4096):
            sink = pa.BufferOutputStream()
            csv.write_csv(piece, sink, csv.WriteOptions(include_header=False, batch_size=4096))
            copy.write(memoryview(sink.getvalue()).cast("B"))


def run(connection: Connection, statement: str, arrays: Sequence[pa.Array] = ()) -> psycopg.RawCursor[tuple[Any, ...]]:
    """Runs a statement in which $1, $2 and so on are these columns as text[], and % means nothing."""
    return psycopg.RawCursor(connection).execute(statement, [_TextArray(array) for array in arrays] or None)


def select_text(connection: Connection, query: str, arrays: Sequence[pa.Array], names: Sequence[str]) -> Rows:
    """A query's result as the server spells it, which a cast to text does not always give."""
    result = run(connection, query, arrays).pgresult
    assert result
    rows = range(result.ntuples)
    cells = {n: pa.array([result.get_value(row, i) for row in rows], pa.string()) for i, n in enumerate(names)}
    return Rows(len(rows), cells)


class _TextArray:
    def __init__(self, values: pa.Array) -> None:
        self.values = values


class _TextArrayDumper(psycopg.adapt.Dumper):
    """The binary form of text[]: a header, then each value after its length, built a column at a time."""

    format = psycopg.pq.Format.BINARY
    oid = psycopg.postgres.types["text"].array_oid

    def dump(self, obj: _TextArray) -> bytes:
        values, count = obj.values.view(pa.binary()), len(obj.values)
        header = struct.pack(">5i", 1, 1, psycopg.postgres.types["text"].oid, count, 1)
        lengths = pc.binary_length(values).fill_null(-1).to_numpy().astype(">i4")
        prefixes = pa.Array.from_buffers(pa.binary(4), count, [None, pa.py_buffer(lengths)]).cast(pa.binary())
        joined = pc.binary_join_element_wise(prefixes, values, _NOTHING, null_handling="skip")
        return header + bytes(memoryview(joined.buffers()[2])[: 4 * count + int(lengths.clip(0).sum())])


psycopg.adapters.register_dumper(_TextArray, _TextArrayDumper)
