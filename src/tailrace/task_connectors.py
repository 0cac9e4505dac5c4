"""Creates the source and the targets that a task's settings name."""

from typing import Any

from tailrace.model import connector
from tailrace.model.connector import Endpoint, Role
from tailrace.model.secrets import FileBacked
from tailrace.model.settings import EndpointSettings, TaskSettings
from tailrace.model.source import Source
from tailrace.model.target import Target


def create_source(task: TaskSettings) -> Source:
    source: Source = _create("source", task, "source", task.source)
    return source


def create_target(task: TaskSettings, name: str) -> Target:
    target: Target = _create("target", task, name, task.targets[name])
    return target


def _create(role: Role, task: TaskSettings, name: str, settings: EndpointSettings) -> Any:
    found = connector.find(role, connector.scheme_of(settings.url))
    written = settings.model_extra or {}
    options = found.options.model_validate(written)
    # Validation has made plain text of the options that are `FileBacked`.
    unconverted = {key: value for key, value in written.items() if _is_file_backed(value, getattr(options, key, None))}
    options = options.model_copy(update=unconverted)
    return found.create(Endpoint(settings.url, options, task.name, name, task.folder, _table_names(task)))


def _table_names(task: TaskSettings) -> tuple[str, ...]:
    names = []
    for entries in (task.tables, *(target.tables for target in task.targets.values())):
        for entry in entries or ():
            names += [entry.name, *(lookup.table for lookup in entry.lookup)]
    return tuple(names)


def _is_file_backed(written: object, validated: object) -> bool:
    texts = written.values() if isinstance(written, dict) else [written]
    return written == validated and any(isinstance(text, FileBacked) for text in texts)
