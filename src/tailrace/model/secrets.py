"""Keeps secrets out of everything that is shown, and gives the present value of those that are kept in files."""

import re
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar, cast
from urllib.parse import quote, unquote
from weakref import WeakSet

SECRET_SETTING = (
    r"password|secret|token|passphrase|credential|private_key$|account_key|webhook|notify"
    r"|authorization|connection.string|user.info|jaas|oauthbearer.config|api_?key"
)
"""Is found in the name of a setting that holds a secret. The console uses it too, so it must suit JavaScript."""
SECRET_PARAMETER = r"[\w.]*(?:password|pwd|secret|token|sig)"
"""Matches the whole name of a URL's parameter that holds a secret."""

_SHORTEST = 4  # Masking shorter values would garble every message and hide nothing.
_URL_PASSWORD = re.compile(r"(://[^/:@\s]*:)(\S*)(@)")
_NAMED_SECRET = re.compile(rf"(?i)([?&;]{SECRET_PARAMETER}=)([^&;\s]+)")

Setting = TypeVar("Setting")


class FileBacked(str):
    """A setting that holds `${file:PATH}`, as it was when the task was read. `current` reads it again."""

    read: Callable[[], str]


def current(setting: Setting) -> Setting:
    """A connector asks this of its URL and credentials each time that it signs in, since they may have been rotated."""
    found: Any = setting
    if isinstance(setting, FileBacked):
        found = setting.read()
    elif isinstance(setting, dict):
        found = {name: current(value) for name, value in setting.items()}
    return cast(Setting, found)


class SecretScope:
    """The secrets of one task in a program that may run others. They are forgotten when it is closed or collected."""

    def __init__(self) -> None:
        self.masks: dict[str, str] = {}
        with _lock:
            _open_scopes.add(self)

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Says that the calling thread works for this task, so that other tasks' secrets leave its messages alone."""
        token = _entered.set(self)
        try:
            yield
        finally:
            _entered.reset(token)

    def close(self) -> None:
        with _lock:
            _open_scopes.discard(self)


_masks: dict[str, str] = {}
"""By secret, what is shown in its place, for a process of our own. Such a process opens no scope."""
_open_scopes: WeakSet[SecretScope] = WeakSet()
_entered: ContextVar[SecretScope | None] = ContextVar("secret scope", default=None)
_lock = threading.RLock()
"""The garbage collector may close a generator in the thread that holds this, and an error raised there asks for it."""


def _scopes() -> list[SecretScope]:
    """A thread that has entered no scope may be working for any task, so it is given them all."""
    if entered := _entered.get():
        return [entered]
    with _lock:
        return list(_open_scopes)


def conceal(value: str, mask: str = "***") -> None:
    """From now on, `redact` shows `mask` in place of `value`."""
    holders = [scope.masks for scope in _scopes()] or [_masks]
    for spelling in (value, quote(value, safe=""), unquote(value)):
        if len(spelling) >= _SHORTEST:
            for masks in holders:
                masks.setdefault(spelling, mask)


def conceal_url(url: str) -> None:
    for pattern in (_URL_PASSWORD, _NAMED_SECRET):
        for match in pattern.finditer(url):
            conceal(match[2])


def masks_for(text: str) -> dict[str, str]:
    """The masks of the secrets in `text`, for a text that may be shown after its scope is closed."""
    masks = _masks.copy()
    for scope in _scopes():
        masks |= scope.masks.copy()
    return {secret: mask for secret, mask in masks.items() if secret in text}


def redact(text: str, kept: Mapping[str, str] | None = None) -> str:
    """`kept` is what `masks_for` gave earlier."""
    text = _NAMED_SECRET.sub(r"\1***", text)
    text = _URL_PASSWORD.sub(r"\1***\3", text)
    masks = masks_for(text) | dict(kept or {})
    if not masks:
        return text
    longest_first = sorted(masks, key=len, reverse=True)
    known = "|".join(map(re.escape, longest_first))
    return re.sub(rf"(?<![A-Za-z0-9])(?:{known})(?![A-Za-z0-9])", lambda match: masks[match[0]], text)
