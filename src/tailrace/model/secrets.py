"""Puts secrets into settings, and keeps them out of everything that is shown."""

import re
from urllib.parse import quote, unquote

_SHORTEST = 4  # Masking shorter values would garble every message and hide nothing.
_URL_PASSWORD = re.compile(r"(://[^/:@\s]*:)(\S*)(@)")
_NAMED_SECRET = re.compile(r"(?i)([?&;][\w.]*(?:password|pwd|secret|token|sig)=)([^&;\s]+)")
_masks: dict[str, str] = {}


def conceal(value: str, mask: str = "***") -> None:
    """From now on, `redact` shows `mask` in place of `value`."""
    for spelling in (value, quote(value, safe=""), unquote(value)):
        if len(spelling) >= _SHORTEST:
            _masks.setdefault(spelling, mask)


def conceal_url(url: str) -> None:
    for pattern in (_URL_PASSWORD, _NAMED_SECRET):
        for match in pattern.finditer(url):
            conceal(match[2])


def redact(text: str) -> str:
    text = _URL_PASSWORD.sub(r"\1***\3", _NAMED_SECRET.sub(r"\1***", text))
    if not _masks:
        return text
    known = "|".join(map(re.escape, sorted(_masks, key=len, reverse=True)))
    return re.sub(rf"(?<![A-Za-z0-9])(?:{known})(?![A-Za-z0-9])", lambda match: _masks[match[0]], text)
