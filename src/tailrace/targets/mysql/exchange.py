"""Runs many statements in one round trip, on a connection that allows several in a request."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

from tailrace.drivers.mysql.connection import Connection

_SEPARATOR = b";\n"
_REQUEST_BYTES = 4 << 20


class Statement(NamedTuple):
    text: bytes
    gives_bytes: bool = False
    """Its values are returned as the server sent them."""


class Reply(NamedTuple):
    found: int
    warnings: int
    rows: list[tuple[Any, ...]]


def run_together(connection: Connection, statements: Sequence[Statement], limit: int, replies: list[Reply]) -> None:
    """Adds each statement's reply. The first that fails raises, and the server skips the rest.

    `limit` is the server's max_allowed_packet.
    """
    for request in _requests(statements, min(limit - len(_SEPARATOR), _REQUEST_BYTES)):
        with connection.cursor() as cursor:
            for index, statement in enumerate(request):
                with _undecoded(connection) if statement.gives_bytes else nullcontext():
                    if index:
                        cursor.nextset()
                    else:
                        cursor.execute(_SEPARATOR.join(each.text for each in request))  # type: ignore[call-overload]
                replies.append(Reply(cursor.rowcount, cursor.warning_count, list(cursor.fetchall())))


def _requests(statements: Sequence[Statement], most_bytes: int) -> Iterator[list[Statement]]:
    request: list[Statement] = []
    size = 0
    for statement in statements:
        length = len(statement.text) + len(_SEPARATOR)
        if request and size + length > most_bytes:
            yield request
            request = []
            size = 0
        request.append(statement)
        size += length
    yield request


@contextmanager
def _undecoded(connection: Any) -> Iterator[None]:
    decoders = connection.decoders
    connection.decoders = {}
    connection.use_unicode = False
    try:
        yield
    finally:
        connection.decoders = decoders
        connection.use_unicode = True
