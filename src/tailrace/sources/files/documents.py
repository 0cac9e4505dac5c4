"""JSON and XML: a row per object or element, with whatever is nested in it as a JSON column."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from itertools import islice
from typing import Any

from tailrace.model.batch import Rows
from tailrace.model.errors import TableError
from tailrace.model.schema import BIGINT, BOOL, TEXT, Column, Kind, Type
from tailrace.sources.files.content import MAX_COLUMNS, MAX_DEPTH, Content, Document, Outline, too_deep
from tailrace.sources.files.json_rows import JsonReader, Number
from tailrace.sources.files.xml_rows import read_rows

_PIECE_BYTES = 4 << 20
_PIECE_ROWS = 10_000
_BY_LINE = re.compile(r"\.(jsonl|ndjson)(\.\w+)?$", re.IGNORECASE)
_PLAIN = re.compile(r"-?\d{1,38}(\.\d{1,38})?([eE][-+]?\d\d?)?")


def _rows_within(document: Document, depth: int = 0) -> str | None:
    """The member, at any depth, that looks like a list of rows."""
    for name, value in document.items():
        if isinstance(value, list) and (not value or isinstance(value[0], dict | list)):
            return name
        if isinstance(value, dict) and depth < MAX_DEPTH and (inner := _rows_within(value, depth + 1)):
            return f"{name}.{inner}"
    return None


def _refuse_wrapper(only: Document, what: str, fix: str) -> None:
    """A file's only row may well be a wrapper around its real rows."""
    if name := _rows_within(only):
        raise TableError(f"It has a single {what}, and the rows may be those in {name:.200}.", fix)
    if only and all(isinstance(value, dict | list) for value in only.values()):
        raise TableError(f"It has a single {what}, and the rows may be nested in that.", fix)


def _json_documents(content: Content) -> Iterator[Document]:
    with content.text() as text:
        source = JsonReader(text)
        member = content.reading.record
        if not source.peek():
            raise TableError("It is empty.")
        first = not _BY_LINE.search(content.path)
        while start := source.peek():
            values: Iterable[Any]
            if start == "[":
                values = source.items()
            elif member:
                values = source.items_of(member)
            else:
                values = [source.value()]
            for value in values:
                if not isinstance(value, dict):
                    source.fail("expected an object")
                if first and start == "{" and not member and not source.peek():
                    fix = "Set `record` to the member that lists them. If it is a row, put it in [ ]."
                    _refuse_wrapper(value, "object", fix)
                yield value
            first = False


def _xml_documents(content: Content) -> Iterator[Document]:
    with content.stream() as stream:
        rows = read_rows(stream, content.reading.record)
        first = list(islice(rows, 2))
        if len(first) == 1 and not content.reading.record:
            _refuse_wrapper(first[0], "element under its root", "Set `record` to the rows' element.")
        yield from first
        yield from rows


def as_json_text(value: object, depth: int = 0) -> str:
    if depth > MAX_DEPTH:
        too_deep()
    if isinstance(value, dict):
        members = (f"{as_json_text(name)}: {as_json_text(inner, depth + 1)}" for name, inner in value.items())
        return "{" + ", ".join(members) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(as_json_text(inner, depth + 1) for inner in value) + "]"
    if isinstance(value, Number | Decimal):
        return str(value)
    return json.dumps(value.hex() if isinstance(value, bytes) else value, ensure_ascii=False, default=str)


@dataclass
class _Seen:
    """What the values of one column have been."""

    kinds: frozenset[type] = frozenset()
    whole: int = 0
    scale: int = 0

    def add(self, value: object) -> None:
        if value is not None and type(value) not in self.kinds:
            self.kinds |= {type(value)}
        if isinstance(value, Number):
            # Any other number counts as too long for a decimal, which makes its column text.
            digits = format(Decimal(value), "f") if _PLAIN.fullmatch(value) else "9" * 99
            whole, _, fraction = digits.partition(".")
            self.whole = max(self.whole, len(whole.lstrip("-")))
            self.scale = max(self.scale, len(fraction))

    @property
    def type(self) -> Type:
        if self.kinds & {dict, list}:
            return Type(Kind.JSON)
        if self.kinds == {Number} and self.whole + self.scale <= 38:
            return BIGINT if self.whole <= 18 and not self.scale else Type(Kind.DECIMAL, 38, self.scale)
        return BOOL if self.kinds == {bool} else TEXT


def _spell(value: Any, type_: Type) -> str | None:
    if value is None:
        return None
    if type_.kind in (Kind.INT, Kind.DECIMAL) and isinstance(value, Number):
        return format(Decimal(value), f"z.{type_.scale or 0}f")
    if type_.kind is Kind.BOOL:
        return "t" if value else "f"
    return str(value) if isinstance(value, str) and type_.kind is Kind.TEXT else as_json_text(value)


def _documents(content: Content) -> Iterable[Document]:
    return _xml_documents(content) if content.reading.format == "xml" else _json_documents(content)


def outlines(content: Content) -> dict[str, Outline]:
    """Reads the whole file, since any row may bring a column."""
    seen: dict[str, _Seen] = defaultdict(_Seen)
    for document in _documents(content):
        for name, value in document.items():
            seen[name].add(value)
        if len(seen) > MAX_COLUMNS:
            raise TableError(f"It has more than {MAX_COLUMNS:,} columns, the limit.")
    if "" in seen:
        raise TableError("A row has a member with no name.", "Name it, or leave it out of the export.")
    # Sorted, so that the order of the rows cannot change that of the columns.
    return {"": Outline(tuple(Column(name, seen[name].type) for name in sorted(seen)))}


def read(content: Content, part: str, columns: tuple[Column, ...]) -> Iterator[Rows]:
    names = [column.name for column in columns]
    rows = []
    size = 0
    for document in _documents(content):
        rows.append([_spell(document.get(column.name), column.type) for column in columns])
        size += sum(map(len, filter(None, rows[-1]))) + 8 * len(names)
        if len(rows) >= _PIECE_ROWS or size > _PIECE_BYTES:
            yield Rows.from_tuples(names, rows)
            rows = []
            size = 0
    yield Rows.from_tuples(names, rows)
