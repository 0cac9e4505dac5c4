"""What a task keeps in its control topics. The status topic has a key for each thing that changes by itself."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeVar

from tailrace.formats.quarantine import exception_json
from tailrace.model.checkpoint import (
    FORMAT_VERSION,
    Checkpoint,
    CycleRecord,
    Phase,
    Rejection,
    TableState,
    from_json,
    require_readable,
    to_json,
)
from tailrace.model.errors import TailraceError
from tailrace.model.schema import TableName
from tailrace.targets.kafka.progress import Progress
from tailrace.targets.kafka.types import is_from_mysql

Stored = TypeVar("Stored")
Entries = dict[str, str | None]
"""Keys and their new values. None removes one."""

CONFIGURATION = {
    "cleanup.policy": "compact",
    # Only closed segments are compacted, and every start reads the whole topic.
    "segment.bytes": str(50 << 20),
    "segment.ms": str(600_000),
    "min.cleanable.dirty.ratio": "0.1",
    "max.message.bytes": str(8 << 20),
}
OPENING = "opening"
OWNER = "owner"
FIRST_FORMS = "first_forms"

_CHECKPOINT = "checkpoint"
_TABLE = "table/"
_CYCLE = "cycle/"
_PROGRESS = "progress/"
_CYCLES_KEPT = 10_000
_EXCEPTION_CHARACTERS = 100_000


@dataclass(frozen=True)
class _Versioned:
    format_version: int


@dataclass(frozen=True)
class Claim:
    """Who writes a topic. The topic's name is its key in the topic of owners."""

    task: str
    target: str
    format_version: int = field(default=FORMAT_VERSION, compare=False)


def _parse(kind: type[Stored], value: bytes, topic: str, key: str) -> Stored:
    try:
        return from_json(kind, value)
    except ValueError:
        fix = "Only Tailrace may write there. Delete the topic, and start the task afresh."
        raise TailraceError(f"Topic {topic} holds a value for {key} that is not Tailrace's.", fix) from None


def claims(topic: str, entries: Mapping[str, bytes], wanted: Collection[str]) -> dict[str, Claim]:
    """Only those wanted, since a newer Tailrace may run other tasks on the same cluster."""
    found = {key: entries[key] for key in wanted if key in entries}
    for key, value in found.items():
        require_readable(_parse(_Versioned, value, topic, key).format_version)
    return {key: _parse(Claim, value, topic, key) for key, value in found.items()}


class Status:
    """The checkpoint is part of every commit that stores a state, so its format version covers the whole topic."""

    def __init__(self, topic: str, entries: Mapping[str, bytes]) -> None:
        self._topic = topic
        self._entries = entries
        self.owner = entries.get(OWNER, b"").decode(errors="replace")
        self.opening = entries.get(OPENING, b"").decode(errors="replace")
        if _CHECKPOINT in entries:
            require_readable(self._parse(_Versioned, _CHECKPOINT).format_version)

    def _parse(self, kind: type[Stored], key: str) -> Stored:
        return _parse(kind, self._entries[key], self._topic, key)

    def _all(self, kind: type[Stored], prefix: str) -> Iterator[tuple[str, Stored]]:
        return ((key.removeprefix(prefix), self._parse(kind, key)) for key in self._entries if key.startswith(prefix))

    def checkpoint(self) -> Checkpoint:
        tables = dict(self._all(TableState, _TABLE))
        cut_short = {name for name, progress in self.progress().items() if progress.loading}
        for name, state in tables.items():
            if state.phase is Phase.STREAMING and state.destination and str(state.destination.name) in cut_short:
                tables[name] = replace(state, phase=Phase.LOADING, reason="its load was cut short")
        stored = self._parse(Checkpoint, _CHECKPOINT) if _CHECKPOINT in self._entries else Checkpoint()
        return replace(stored, tables=tables)

    def first_form_topics(self, topic_of: Callable[[TableName], str]) -> list[str]:
        """Lists the topics that release 0.1.0 began for MySQL's tables, whose types it did not give Debezium's forms.

        They keep their forms for good, since a key in another form would replace no earlier message. A truncate does
        not free them: many consumers pass over it, and a registry remembers the schemas.
        """
        if FIRST_FORMS in self._entries:
            return self._parse(list[str], FIRST_FORMS)
        # Every later release stores the list as it opens the target, before it can own a table.
        owned = (state.destination for _, state in self._all(TableState, _TABLE) if state.destination)
        return sorted(topic_of(table.name) for table in owned if is_from_mysql(table))

    def progress(self) -> dict[str, Progress]:
        return dict(self._all(Progress, _PROGRESS))

    def cycles(self) -> list[CycleRecord]:
        return sorted((record for _, record in self._all(CycleRecord, _CYCLE)), key=lambda record: -record.id)


def checkpoint_entries(checkpoint: Checkpoint, changed: Collection[str], record: CycleRecord | None = None) -> Entries:
    entries: Entries = {_CHECKPOINT: to_json(replace(checkpoint, tables={}))}
    for name in changed:
        entries[_TABLE + name] = to_json(checkpoint.tables[name]) if name in checkpoint.tables else None
    if record:
        entries[f"{_CYCLE}{record.id % _CYCLES_KEPT}"] = to_json(record)
    return entries


def progress_entries(old: Mapping[str, Progress], new: Mapping[str, Progress]) -> Entries:
    changed = (name for name in {*old, *new} if old.get(name) != new.get(name))
    return {_PROGRESS + name: to_json(new[name]) if name in new else None for name in changed}


def exception(task: str, cycle_id: int, rejection: Rejection) -> str:
    """A row may have been rejected for its size, so long values are shortened, and named."""
    sizes = [len(value or "") for value in (*rejection.row.values(), *rejection.key.values())]
    longest = _EXCEPTION_CHARACTERS
    if sum(sizes) > _EXCEPTION_CHARACTERS:
        longest //= len(sizes)
    key = {name: value and value[:longest] for name, value in rejection.key.items()}
    row = {name: value and value[:longest] for name, value in rejection.row.items()}
    shortened = [name for name, value in (rejection.key | rejection.row).items() if len(value or "") > longest]
    return exception_json(task, cycle_id, replace(rejection, key=key, row=row), shortened=shortened)
