"""Refuses a connection pooler, such as PgBouncer, that would not keep a session to ourselves.

Our settings, locks and temporary tables belong to a session. A pooler in transaction or statement mode would run our
statements without them, and hand them to its other clients.
"""

from collections.abc import Callable
from typing import Any

import psycopg

from tailrace.model.errors import TailraceError

Ask = Callable[[str], object]
"""Runs a query in a transaction of its own, and returns what it found."""

_BACKEND = "SELECT pg_backend_pid()"
_SESSION_MODE = "Connect to PostgreSQL itself, or set pool_mode = session for this database or user."
_ROUNDS = 4
"""On a busy pool, two clients can keep to their own sessions for a moment by chance."""


def asking(connection: psycopg.Connection[Any]) -> Ask:
    """The connection must be in autocommit."""
    return lambda query: connection.execute(query, prepare=False).fetchone()


def is_direct(connection: psycopg.Connection[Any]) -> bool:
    """A pooler makes up the process id that it announces."""
    return asking(connection)(_BACKEND) == (connection.info.backend_pid,)


def require_own_session(role: str, ask: Ask, ask_other: Ask) -> None:
    """Asks on two connections to the same place.

    No statement tells a pooler's mode, so it is observed. This leaves nothing behind in any session.
    """
    ours = set()
    others = set()
    for _ in range(_ROUNDS):
        # Asking twice shows a pool that takes its sessions in turn. The other shows one that reuses the latest.
        ours.add(ask(_BACKEND))
        ours.add(ask(_BACKEND))
        others.add(ask_other(_BACKEND))
        if len(ours) > 1 or len(others) > 1 or ours == others:
            raise TailraceError(
                f"The {role} is behind a pooler in transaction or statement mode, such as PgBouncer, "
                "which shares each session among its clients.",
                "Connect to PostgreSQL itself." if role == "source" else _SESSION_MODE,
            )


def require_replication(connect: Callable[[], psycopg.Connection[Any]]) -> None:
    """`connect` asks a pooler for a replication connection. The server's own refusals are left to `check`."""
    try:
        with connect() as connection:
            connection.execute("IDENTIFY_SYSTEM")
    except psycopg.Error as error:
        # A pooler that is told to ignore the parameter gives an ordinary connection, which knows no such command.
        if isinstance(error, psycopg.errors.SyntaxError) or "unsupported startup parameter" in str(error):
            raise TailraceError(
                "The source is behind a pooler, such as PgBouncer, that does not pass replication connections on.",
                "Connect to PostgreSQL itself.",
            ) from error
