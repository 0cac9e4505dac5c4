"""Shows a task's text without its secrets, and takes it back with them unchanged."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

import yaml
from pydantic import ByteSize

from tailrace.model.connector import Role, find, scheme_of
from tailrace.model.errors import UsageError
from tailrace.model.secrets import SECRET_SETTING, redact
from tailrace.model.settings import SourceSettings, TargetSettings
from tailrace.taskfile import MAX_DEPTH, MAX_VALUES, Location

MASK = "***"

# A value that is masked here is hidden only in its own place, and not in every message, so more names can count.
_WORDS = rf"{SECRET_SETTING}|pass\b|pwd|(?:[_.-]|account)key\b|sig\b|odbc_connect"
_SECRET_KEY = re.compile(_WORDS, re.IGNORECASE)
_REFERENCE = re.compile(r"\$\{[^}]*\}")
_IN_PARAMETER = re.compile(rf"([?&;](?=[\w.-]*?(?:{_WORDS}))[\w.-]*=)([^&;\s]+)", re.IGNORECASE)
# A port is no password, though an @ follows among the parameters.
_IN_LOGIN = re.compile(r"(://[^/:@\s]*:)(?!\d+(?:/[^@?]*)?\?\w+=)(.*)(?=@)")
_IN_COMMENT = re.compile(rf"(#.*?(?:{_WORDS})[\w.]*\s*[:=]\s*)\S.*", re.IGNORECASE)
PATTERNS = {"key": _SECRET_KEY.pattern, "parameter": _IN_PARAMETER.pattern, "login": _IN_LOGIN.pattern}
"""For the console, so they must mean the same in JavaScript."""

_NAMES_NO_HOST = {"topic", "memory_limit", "objects", "libraries", "schemas", "cursor", "capture_schema", "time_zone"}
"""Connectors' options that hold free text, and yet cannot send a secret elsewhere."""


@dataclass(frozen=True)
class _Scalar:
    at: Location
    value: str
    start: int
    end: int
    block: bool

    @property
    def full_path(self) -> Location:
        """The same whether an end is written as a bare URL or with keys, and as `target` or among `targets`."""
        at = ("targets", "default", *self.at[1:]) if self.at[:1] == ("target",) else self.at
        is_bare_url = at == ("source",) or (len(at) == 2 and at[0] == "targets")
        return (*at, "url") if is_bare_url else at

    @property
    def shown(self) -> str:
        keys = [key for key in self.at[2 if self.at[:1] == ("targets",) else 0 :] if isinstance(key, str)]
        # Under `tables`, a key is a column's name.
        if keys and "tables" not in keys and _SECRET_KEY.search(keys[-1]):
            return _hide(self.value)
        return _hide_in_urls(self.value)

    @property
    def stands_for_secret(self) -> bool:
        """It has the mask just where a secret would be hidden, and not as text of the user's own."""
        filled = replace(self, value=self.value.replace(MASK, "x"))
        return MASK in self.value and filled.shown == self.value


def _hide(secret: str) -> str:
    return secret if not secret or _REFERENCE.fullmatch(secret) else MASK


def _hide_in_urls(text: str) -> str:
    for pattern in (_IN_PARAMETER, _IN_LOGIN):
        text = pattern.sub(lambda found: found[1] + _hide(found[2]), text)
    return text


def place(url: str) -> str:
    """With no user, password or options."""
    rest = re.sub(r"[?;].*", "", _hide_in_urls(url).partition("://")[2], flags=re.DOTALL)
    return redact(f"{scheme_of(url)}://{re.sub(r'^[^/]*@', '', rest)}")


def _scalars(text: str) -> list[_Scalar]:
    """Raises `yaml.YAMLError` or `RecursionError`. An anchor is left out of a scalar's span."""
    root = yaml.compose(text, yaml.SafeLoader)
    starts = {
        token.end_mark.index: token.start_mark.index
        for token in yaml.scan(text)
        if isinstance(token, yaml.ScalarToken) and token.start_mark and token.end_mark
    }
    budget = MAX_VALUES

    def walk(node: yaml.Node | None, at: Location) -> Iterator[_Scalar]:
        nonlocal budget
        budget -= 1
        if budget < 0 or len(at) > MAX_DEPTH:
            raise RecursionError
        if isinstance(node, yaml.MappingNode):
            for key, value in node.value:
                yield from walk(value, (*at, str(key.value)))
        elif isinstance(node, yaml.SequenceNode):
            for index, item in enumerate(node.value):
                yield from walk(item, (*at, index))
        elif isinstance(node, yaml.ScalarNode) and node.value and (end := node.end_mark.index) in starts:
            yield _Scalar(at, node.value, starts[end], end, node.style in ("|", ">"))

    return list(walk(root, ()))


def _pieces(text: str, scalars: list[_Scalar], values: dict[int, str]) -> Iterator[tuple[str, str]]:
    """Each scalar, respelled if `values` has its start, with the text before it."""
    done = 0
    for start, scalar in sorted({scalar.start: scalar for scalar in scalars}.items()):
        spelled = text[start : scalar.end]
        if start in values:
            spelled = yaml.safe_dump(values[start], default_style='"', width=math.inf).strip()
            if scalar.block:
                spelled += "\n"
        yield text[done:start], spelled
        done = scalar.end
    yield text[done:], ""


def masked(text: str) -> str:
    """Of a valid task."""
    scalars = _scalars(text)
    hidden = {scalar.start: scalar.shown for scalar in scalars if scalar.shown != scalar.value}
    pieces = _pieces(text, scalars, hidden)
    return "".join(_IN_COMMENT.sub(rf"\1{MASK}", _hide_in_urls(between)) + scalar for between, scalar in pieces)


def unmasked(text: str, stored: str) -> str:
    """A secret is kept only while all around it is unchanged, or an edit could send it to another host."""
    if MASK not in text:
        return text
    try:
        scalars = _scalars(text)
    except (yaml.YAMLError, RecursionError):
        return text  # Reading it as a task will say what is wrong.
    before = _scalars(stored)
    known = {scalar.full_path: scalar for scalar in before}
    secrets = {}
    shown = {scalar.full_path: scalar.shown for scalar in scalars}
    for scalar in scalars:
        if not scalar.stands_for_secret:
            continue
        old = known.get(scalar.full_path)
        if (
            not old
            or old.shown != scalar.value
            or _addresses(before, scalar.full_path) != _addresses(scalars, scalar.full_path)
            or any(shown.get(at) != value for at, value in _fellows(before, scalar.full_path).items())
        ):
            where = ".".join(map(str, scalar.at))
            fix = "Write the secret again, or refer to it as ${NAME} or ${file:PATH}."
            raise UsageError(f"{where}: {MASK} keeps a stored secret only in its old place, for the same URL.", fix)
        secrets[scalar.start] = old.value
    return "".join(between + scalar for between, scalar in _pieces(text, scalars, secrets))


def _addresses(scalars: list[_Scalar], at: Location) -> dict[Location, str]:
    """Whatever could say where the secrets of this source or target are sent. Other secrets hold their own address."""
    if at[0] not in ("source", "targets"):
        return {}
    end = at[: 1 if at[0] == "source" else 2]
    inside = {scalar.full_path[len(end) :]: scalar.shown for scalar in scalars if scalar.full_path[: len(end)] == end}
    plain = _plain_keys("source" if at[0] == "source" else "target", inside.get(("url",), ""))
    return {keys: shown for keys, shown in inside.items() if keys[0] not in plain}


def _plain_keys(role: Role, url: str) -> set[str]:
    """The task file's own keys, and those of the connector that are choices, flags or numbers."""
    settings = SourceSettings if role == "source" else TargetSettings
    plain = {field.alias or name for name, field in settings.model_fields.items() if name != "url"}
    with suppress(UsageError):
        options = find(role, scheme_of(url)).options.model_fields
        plain |= {field.alias or name for name, field in options.items() if _is_never_text(field.annotation)}
    return plain | _NAMES_NO_HOST


def _is_never_text(annotation: Any) -> bool:
    if get_origin(annotation) in (Union, UnionType):
        return all(map(_is_never_text, get_args(annotation)))
    return get_origin(annotation) is Literal or annotation in (bool, int, float, ByteSize, NoneType)


def _fellows(scalars: list[_Scalar], at: Location) -> dict[Location, str]:
    """The entries with secrets in this one's list, if there are several: moved, each would get another's secret."""
    depth = next((depth for depth, step in enumerate(at) if isinstance(step, int)), None)
    if depth is None:
        return {}
    listed = [scalar for scalar in scalars if scalar.full_path[:depth] == at[:depth]]
    entries = {scalar.full_path[depth] for scalar in listed if MASK in scalar.shown}
    return {
        scalar.full_path: scalar.shown for scalar in listed if len(entries) > 1 and scalar.full_path[depth] in entries
    }
