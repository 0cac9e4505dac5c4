"""A file with a copybook as flat tables: one for each layout."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from tailrace.formats.mainframe.copybook.tree import read_copybook, spelled
from tailrace.formats.mainframe.layout import Layout, Member
from tailrace.formats.mainframe.nested import as_json
from tailrace.formats.mainframe.records import Piece, RecordReader
from tailrace.model.batch import Rows
from tailrace.model.errors import BadRow, Stale, UsageError
from tailrace.model.names import suggest
from tailrace.model.schema import Column, Kind, Type
from tailrace.sources.files.content import Content, Outline

Path = tuple[Member, ...]


@dataclass(frozen=True)
class _Field:
    path: Path
    choice: int
    """The layout whose records have it. If that is not the table's own, the latest such record gives the value."""

    @property
    def type(self) -> Type:
        leaf = self.path[-1]
        return leaf.type if leaf.type and not leaf.item.occurs else Type(Kind.JSON)

    def values(self, piece: Piece) -> pa.Array:
        values = piece.records
        for member in self.path:
            values = values.flatten()[values.type.get_field_index(member.name)]
        return as_json(self.path[-1], values) if self.path[-1].item.occurs else values


def _paths(member: Member, choice: int, above: Path = ()) -> Iterator[Path]:
    for inner in member.named:
        if inner.choice not in (None, choice):
            continue
        if inner.type or inner.item.occurs:
            yield (*above, inner)
        else:
            yield from _paths(inner, choice, (*above, inner))


class _Tables:
    def __init__(self, content: Content) -> None:
        reading = content.reading
        self._reading = reading
        self.layout = Layout(read_copybook(content.folder / str(reading.copybook)), reading)
        self.parts = [item.name for item in self.layout.choices] or [""]
        self._keys = {self._part(name, "keys"): key for name, key in reading.keys.items()}
        self.parents = {self._part(a, "parents"): self._part(b, "parents") for a, b in reading.parents.items()}
        if len(set(self.parts)) < len(self.parts):
            raise UsageError("`layouts`: two layouts have the same name.", "Rename one in the copybook.")

    def _part(self, name: str, option: str) -> int:
        if spelled(name) not in self.parts:
            raise UsageError(f"`{option}`: {name} is not one of the layouts.", suggest(spelled(name), self.parts))
        return self.parts.index(spelled(name))

    def describe(self, choice: int, below: tuple[int, ...] = ()) -> tuple[dict[str, _Field], tuple[str, ...]]:
        """A table's fields by column name, and its key. Both start with the key of its parent."""
        if choice in below:
            raise UsageError(f"`parents`: {self.parts[choice]} is its own ancestor.")
        paths = list(_paths(self.layout.record, choice))
        used = Counter(path[-1].name for path in paths)
        own = {}
        for path in paths:
            name = path[-1].name
            if used[name] > 1:
                name = "_".join(member.name for member in path)
            own[name] = _Field(path, choice)
        if len(own) < len(paths):
            raise UsageError("Two fields of the copybook would give columns of the same name.", "Rename one.")
        key = [name for given in self._keys.get(choice, self._reading.key) for name in self._named(given, own)]
        if (parent := self.parents.get(choice)) is None:
            return own, tuple(key)
        fields, parent_key = self.describe(parent, (*below, choice))
        if not parent_key:
            raise UsageError(f"`parents`: {self.parts[parent]} has children, so it needs an entry in `keys`.")
        inherited = {f"{self.parts[parent]}_{name}" if name in own else name: fields[name] for name in parent_key}
        whole_key = (*inherited, *key) if key else ()
        return inherited | own, whole_key

    def _named(self, given: str, fields: dict[str, _Field]) -> list[str]:
        """A group stands for its fields."""
        wanted = spelled(given)
        found = [name for name, field in fields.items() if wanted in (name, *(member.name for member in field.path))]
        if not found:
            raise UsageError(f"`key`: the copybook has no {given} in this layout.", suggest(wanted, fields))
        return [wanted] if wanted in fields else found


def outlines(content: Content) -> dict[str, Outline]:
    tables = _Tables(content)
    found = {}
    for choice, part in enumerate(tables.parts):
        fields, key = tables.describe(choice)
        found[part] = Outline(tuple(Column(name, field.type) for name, field in fields.items()), key)
    return found


def read(content: Content, part: str, columns: tuple[Column, ...]) -> Iterator[Rows]:
    tables = _Tables(content)
    choice = tables.parts.index(part) if part in tables.parts else -1
    fields, _ = tables.describe(choice)
    if choice < 0 or any(c.name not in fields or fields[c.name].type != c.type for c in columns):
        raise Stale(f"The copybook of {content.path} has changed.")
    latest: dict[str, pa.Array] = {}
    with content.stream() as stream:
        for piece in RecordReader(tables.layout).read(stream):
            rows = np.flatnonzero(piece.choice == choice)
            cells = {}
            for column in columns:
                name = column.name
                field = fields[name]
                values = field.values(piece)
                places = rows
                if field.choice != choice:
                    carried = latest.get(name, values.slice(0, 0))
                    values = pa.concat_arrays([carried, values.filter(piece.choice == field.choice)])
                    places = np.cumsum(piece.choice == field.choice)[rows] + len(carried) - 1
                    if len(places) and places[0] < 0:
                        raise BadRow(
                            f"A {part} record comes before any {tables.parts[field.choice]}.", "Check `parents`."
                        )
                    latest[name] = values[-1:]
                cells[name] = values.take(places)
            yield Rows(len(rows), cells)
