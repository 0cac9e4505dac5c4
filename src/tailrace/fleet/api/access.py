"""Tokens and roles, and the limit on wrong tries."""

import hashlib
import secrets
import threading
import time
from collections import deque
from dataclasses import dataclass
from enum import StrEnum

from tailrace.fleet.catalog import Catalog
from tailrace.fleet.fleet import Missing
from tailrace.model.errors import TailraceError

MAX_TRIES = 10
TRY_SECONDS = 60

_STARTUP_NAME = "$TAILRACE_TOKEN"
_MAX_ADDRESSES = 10_000


class Role(StrEnum):
    VIEWER = "viewer"
    OPERATOR = "operator"
    ADMIN = "admin"

    def covers(self, other: "Role") -> bool:
        return list(Role).index(self) >= list(Role).index(other)


@dataclass(frozen=True)
class Caller:
    name: str
    role: Role


class LockedOut(Exception):
    pass


def _digest(token: str) -> str:
    """Stored tokens are 256 random bits, so a slow hash would add nothing."""
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


class Access:
    """Works from memory, so that the fleet can be watched while its catalog is down."""

    def __init__(self, catalog: Catalog, startup_token: str) -> None:
        self._catalog = catalog
        self._lock = threading.Lock()
        self._callers = {row["digest"]: Caller(row["name"], Role(row["role"])) for row in catalog.tokens()}
        self._startup = _digest(startup_token)
        if startup_token:
            # It is often the stored one that the first start printed.
            stored = self._callers.get(self._startup)
            self._callers[self._startup] = Caller(stored.name if stored else _STARTUP_NAME, Role.ADMIN)
        self._wrong: dict[str, deque[float]] = {}
        self._trusted: set[tuple[str, str]] = set()

    @property
    def has_admin(self) -> bool:
        return any(caller.role is Role.ADMIN for caller in self._callers.values())

    def issue(self, name: str, role: Role) -> str:
        token = f"tr_{secrets.token_urlsafe(32)}"
        with self._lock:
            if any(caller.name == name for caller in self._callers.values()):
                raise TailraceError(
                    f"There is already a token named {name}.", "Revoke it first, or choose another name."
                )
            self._catalog.add_token(name, role, _digest(token))
            self._callers[_digest(token)] = Caller(name, role)
        return token

    def revoke(self, name: str) -> None:
        with self._lock:
            digest = next((digest for digest, caller in self._callers.items() if caller.name == name), None)
            if not digest:
                raise Missing(f"There is no token named {name}.")
            if digest == self._startup:
                fix = "Start the server with another, then revoke this one."
                raise TailraceError(f"The token {name} is the server's TAILRACE_TOKEN.", fix)
            self._catalog.remove_token(name)
            del self._callers[digest]

    def identify(self, token: str, address: str) -> Caller | None:
        """After too many wrong tries, an address keeps only the tokens that it has already used."""
        digest = _digest(token)
        now = time.monotonic()
        caller = self._callers.get(digest)
        wrong = self._wrong.get(address, ())
        if caller and (address, digest) in self._trusted:
            return caller
        if len(wrong) == MAX_TRIES and now - min(wrong) < TRY_SECONDS:
            raise LockedOut
        if caller:
            if len(self._trusted) >= _MAX_ADDRESSES:
                self._trusted.pop()
            self._trusted.add((address, digest))
        else:
            if len(self._wrong) >= _MAX_ADDRESSES:
                del self._wrong[next(iter(self._wrong))]
            self._wrong.setdefault(address, deque(maxlen=MAX_TRIES)).append(now)
        return caller
