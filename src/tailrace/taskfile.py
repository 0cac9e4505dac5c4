"""Reads a task file: YAML, then secrets, then validation, with every error tied to its line."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from typing import Any, get_args
from urllib.parse import quote

import yaml
from pydantic import BaseModel, ValidationError

from tailrace.model import connector
from tailrace.model.connector import Role
from tailrace.model.errors import UsageError
from tailrace.model.secrets import SECRET_SETTING, FileBacked, conceal, conceal_url
from tailrace.model.settings import NAME_PATTERN, EndpointSettings, TaskSettings

MAX_BYTES = 1 << 20
MAX_VALUES = 200_000
MAX_DEPTH = 20
_MOST_FAULTS = 10

_REFERENCE = re.compile(r"\$(\$?)\{([^}]*)\}")
_SECRET_KEY = re.compile(SECRET_SETTING, re.IGNORECASE)

# The keys of these sections are the user's own names for targets, tables, columns, fields and files.
_NAMED_BY_USER = {"targets", "files", "keys", "parents", "layouts", "ccsids"}
_NAMED_BY_USER |= {"rename", "cast", "derive", "match", "take", "columns"}

Location = tuple[str | int, ...]
Resolver = Callable[[str, Path], str]


def read_task(path: Path) -> TaskSettings:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        fix = "`tailrace init SOURCE TARGET` writes one."
        raise UsageError(f"Cannot read the task file {path}: {error.strerror}.", fix) from error
    return parse_task(content, path)


def resolve_reference(reference: str, folder: Path) -> str:
    """Returns the value of ${NAME} or ${file:PATH}."""
    if reference.startswith("file:"):
        try:
            return (folder / reference.removeprefix("file:")).read_text("utf-8-sig").rstrip("\r\n")
        except (OSError, UnicodeError) as error:
            raise ValueError(f"cannot read ${{{reference}}}: {getattr(error, 'strerror', 'not UTF-8')}") from error
    if reference not in os.environ:
        raise ValueError(f"the environment variable {reference} is not set; export it, or use ${{file:PATH}}")
    return os.environ[reference]


def parse_task(content: bytes | str, path: Path, resolve: Resolver = resolve_reference) -> TaskSettings:
    """`path` gives the default name, the start of relative paths, and the file named in errors."""
    if len(content) > MAX_BYTES:
        raise UsageError(f"{path} is larger than a task file may be (1 MiB).", "Name tables by pattern.")
    document = _Document(path, resolve)
    values = document.read(content)
    if not isinstance(values, dict):
        raise UsageError(f"{path} is not a task file.", "It needs at least a `source:` and a `target:` line.")
    values.setdefault("name", re.sub(r"[^\w .-]|^\W", "_", path.stem))
    settings: TaskSettings = document.validate(TaskSettings, values, ())
    settings._path = path.absolute()
    settings._content = content.encode() if isinstance(content, str) else content
    document.check_options("source", settings.source, ("source",))
    _restore_url(settings.source, values["source"])
    for name, target in settings.targets.items():
        at: Location = ("target",) if settings.target else ("targets", name)
        document.check_options("target", target, at)
        _restore_url(target, values["target"] if settings.target else values["targets"][name])
    return settings


def _restore_url(settings: EndpointSettings, written: str | Mapping[str, Any]) -> None:
    """Validation has made plain text of a URL that may be `FileBacked`."""
    settings.url = written if isinstance(written, str) else written["url"]


def task_from_values(values: Mapping[str, Any], targets: bool = True) -> TaskSettings:
    """Reads values as if they were a file named task.yaml in the working folder.

    They go through YAML so that references, secrets, limits and the typing of scalars work just as in a file. Without
    `targets`, the values need name no target, and the settings get one that is never opened.
    """
    stand_in = {} if targets else {"target": "duckdb:///unused"}
    settings = parse_task(yaml.safe_dump({**values, **stand_in}, sort_keys=False), Path("task.yaml"))
    settings._path = None
    return settings


class _Document:
    def __init__(self, path: Path, resolve: Resolver) -> None:
        self._path = path
        self._folder = path.absolute().parent
        self._resolve = resolve
        self._lines: dict[Location, int] = {}

    def read(self, content: bytes | str) -> Any:
        try:
            root = yaml.compose(content, yaml.SafeLoader)
        except yaml.MarkedYAMLError as error:
            # The library's own message quotes the line, which may hold a password.
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            fix = (
                "Use plain spaces, not tabs or non-breaking ones. Quote a value that starts with * or { or holds ': '."
            )
            raise UsageError(f"{self._path}, line {line}: not valid YAML: {error.problem}.", fix) from None
        except yaml.YAMLError:
            raise UsageError(f"{self._path} is not UTF-8 text.", "Save it as UTF-8.") from None
        except RecursionError:
            raise UsageError(f"{self._path} is nested more than {MAX_DEPTH} deep.") from None
        return root and self._value(root, ())

    def _value(self, node: yaml.Node, at: Location) -> Any:
        """Scalars stay text until a setting gives them a type, so a column may be called `no` or `007`."""
        self._lines.setdefault(at, node.start_mark.line + 1)
        if len(at) > MAX_DEPTH or len(self._lines) > MAX_VALUES:
            raise self._error(at[:1], f"a task file may be {MAX_DEPTH} deep and hold {MAX_VALUES:,} values")
        if isinstance(node, yaml.SequenceNode):
            return [self._value(item, (*at, index)) for index, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, at)
        if node.tag.endswith(":null"):
            return None
        if "${file:" in node.value:
            return self._file_backed(node.value, at)
        return self._text(node.value, at)

    def _file_backed(self, written: str, at: Location) -> FileBacked:
        latest = self._text(written, at)

        def read() -> str:
            nonlocal latest
            # A file that is just being replaced may be missing or empty for a moment.
            with suppress(UsageError, ValueError):
                references = (name for escaped, name in _REFERENCE.findall(written) if not escaped)
                if all(self._resolve(name, self._folder) for name in references if name.startswith("file:")):
                    latest = self._text(written, at)
            return latest

        text = FileBacked(latest)
        text.read = read
        return text

    def _text(self, written: str, at: Location) -> str:
        text = _REFERENCE.sub(lambda match: self._substitute(match, at), written)
        conceal_url(text)
        if _is_secret(at):
            conceal(text)
        return text

    def _mapping(self, node: yaml.MappingNode, at: Location) -> dict[str, Any]:
        values: dict[str, Any] = {}
        inherited: dict[str, Any] = {}
        for key, value in node.value:
            name = str(key.value)
            self._lines[*at, name] = key.start_mark.line + 1
            if name in values:
                raise self._error((*at, name), "this key is given twice; remove one")
            values[name] = self._value(value, (*at, name))
            if values[name] is None and name in ("tables", "where"):
                raise self._error((*at, name), "this key has no value; give one, or remove the key to take everything")
            if key.tag.endswith(":merge"):
                inherited |= self._merged(values.pop(name), (*at, name))
        return inherited | values

    def _merged(self, given: Any, at: Location) -> dict[str, Any]:
        """Returns the keys that `<<` brings in. As YAML has it, the first section of a list wins."""
        sections = given if isinstance(given, list) else [given]
        merged: dict[str, Any] = {}
        for section in sections:
            if not isinstance(section, dict):
                raise self._error(at, "expected keys with values here, or a list of them")
            merged = section | merged
        return merged

    def _substitute(self, match: re.Match[str], at: Location) -> str:
        if match[1]:
            # The user writes $${ for a literal ${.
            return match[0][1:]
        try:
            value = self._resolve(match[2], self._folder)
        except ValueError as error:
            raise self._error(at, str(error)) from None
        conceal(value, match[0])
        before = match.string[: match.start()]
        after = match.string[match.end() :]
        in_password = re.search(r"://[^/@]*:[^/@]*$", before) and re.match(r"[^/]*@", after)
        return quote(value, safe="") if in_password else value

    def check_options(self, role: Role, settings: EndpointSettings, at: Location) -> None:
        try:
            found = connector.find(role, connector.scheme_of(settings.url))
        except UsageError as error:
            raise UsageError(self._error(at, error.message).message, error.fix) from None
        self.validate(found.options, settings.model_extra or {}, at, type(settings))

    def validate(self, model: type[BaseModel], values: Any, at: Location, *beside: type[BaseModel]) -> Any:
        try:
            return model.model_validate(values)
        except ValidationError as error:
            messages = []
            # A mistyped key also leaves a required one missing, so it is named first.
            faults = sorted(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
            for fault in faults[:_MOST_FAULTS]:
                where, text = _explain(fault, model, beside)
                messages.append(self._error((*at, *where), text).message)
            raise UsageError("\n".join(dict.fromkeys(messages))) from None

    def _error(self, at: Location, text: str) -> UsageError:
        """Makes an error that names the line of this location, or of the nearest section around it."""
        known = at
        while known and known not in self._lines:
            known = known[:-1]
        line = self._lines.get(known, 1)
        where = ".".join(map(str, at))
        if where:
            text = f"{where}: {text}"
        return UsageError(f"{self._path}, line {line}: {text}")


def _explain(
    fault: Mapping[str, Any], model: type[BaseModel], beside: Sequence[type[BaseModel]]
) -> tuple[Location, str]:
    """Returns where a validation fault lies, and what to tell the user. The keys of `beside` share the section."""
    where = fault["loc"]
    if fault["type"] == "extra_forbidden":
        valid = _valid_keys(model, where[:-1])
        for other in beside:
            valid += _valid_keys(other)
        return where, _unknown_key_message(str(where[-1]), valid)
    if fault["type"] == "missing":
        given = [str(key) for key in fault["input"]]
        mistyped = get_close_matches(str(where[-1]), given, 1)
        if mistyped:
            return (*where[:-1], mistyped[0]), f"unknown key. Did you mean `{where[-1]}`?"
        return where, "this key is required"
    if fault["type"] == "string_pattern_mismatch" and fault["ctx"]["pattern"] == NAME_PATTERN:
        return where, "a name has only letters, digits, spaces, dots, dashes and underscores"
    if fault["type"] == "model_type":
        return where, "expected keys with values here"
    return where, fault["msg"].removeprefix("Value error, ")


def _is_secret(at: Location) -> bool:
    """Says whether this is a setting such as `password`, and not the entry of a column that is called so."""
    if not at or not _SECRET_KEY.search(str(at[-1])):
        return False
    if len(at) == 3 and at[0] == "targets":
        # A target may itself be called `files`.
        return True
    return len(at) == 1 or at[-2] not in _NAMED_BY_USER


def _unknown_key_message(key: str, valid: Sequence[str]) -> str:
    nearest = get_close_matches(key.lower(), valid, 1, 0.5)
    if nearest:
        return f"unknown key. Did you mean `{nearest[0]}`?"
    return f"unknown key. Valid here: {', '.join(valid)}."


def _valid_keys(model: type[BaseModel], at: Location = ()) -> list[str]:
    """Returns the valid keys of the section at `at`."""
    for step in at:
        fields = {field.alias or name: field for name, field in model.model_fields.items()}
        if step in fields:
            model = next(_sections(fields[str(step)].annotation), model)
    return [field.alias or name for name, field in model.model_fields.items()]


def _sections(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and not get_args(annotation) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _sections(argument)
