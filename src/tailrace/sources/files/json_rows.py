"""A JSON file's rows, read one value at a time."""

import json
import re
from collections.abc import Iterator
from typing import Any, NoReturn, TextIO

from tailrace.model.errors import TableError
from tailrace.sources.files.content import MAX_ROW_BYTES, Document, too_deep

_READ = 1 << 20
_SPACE = re.compile(r"[ \t\r\n\ufeff]*")


class Number(str):
    """A number stays as it was written, so that no digit is lost."""


def _object(pairs: list[tuple[str, Any]]) -> Document:
    if len(found := dict(pairs)) < len(pairs):
        names = [name for name, _ in pairs]
        twice = next(name for name, kept in zip(names, [*found, None], strict=False) if name != kept)
        raise TableError(f"An object has the member {twice!r:.80} twice.")
    return found


class JsonReader:
    """Reads one value at a time, so that a long list needs no memory."""

    def __init__(self, text: TextIO) -> None:
        self._file = text
        self._text = ""
        self._at = 0
        self._lines = 1
        self._decoder = json.JSONDecoder(
            object_pairs_hook=_object, parse_float=Number, parse_int=Number, parse_constant=str
        )

    def _more(self) -> bool:
        if more := self._file.read(_READ):
            self._lines += self._text.count("\n", 0, self._at)
            self._text = self._text[self._at :] + more
            self._at = 0
        return bool(more)

    def peek(self) -> str:
        while True:
            space = _SPACE.match(self._text, self._at)
            if space:
                self._at = space.end()
            if self._at < len(self._text) or not self._more():
                return self._text[self._at : self._at + 1]

    def fail(self, reason: str, at: int | None = None) -> NoReturn:
        line = self._lines + self._text.count("\n", 0, at or self._at)
        fix = (
            "It is cut short, or is not JSON with an object for each row. "
            "JSON allows no comments, no text around it, and no comma before ] or }."
        )
        raise TableError(f"Line {line:,}: {reason}.", fix)

    def expect(self, marks: str) -> str:
        if not (mark := self.peek()) or mark not in marks:
            self.fail(f"expected {' or '.join(marks)}")
        self._at += 1
        return mark

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
                # A number may go on in what is not read yet.
                if end + 2 < len(self._text) or not self._more():
                    self._at = end
                    return value
            except json.JSONDecodeError as error:
                if len(self._text) - self._at > MAX_ROW_BYTES:
                    self.fail(f"{error.msg}, or a row is longer than {MAX_ROW_BYTES >> 20} MB, the limit", error.pos)
                if not self._more():
                    self.fail(error.msg, error.pos)
            except RecursionError:
                too_deep()

    def items(self) -> Iterator[Any]:
        self.expect("[")
        if self.peek() == "]":
            self.expect("]")
            return
        more = True
        while more:
            yield self.value()
            more = self.expect(",]") == ","

    def items_of(self, member: str) -> Iterator[Any]:
        """`member` may lie in others, as in data.items."""
        self.expect("{")
        more = True
        found = False
        while more:
            name = self.value()
            self.expect(":")
            if name == member:
                found = True
                yield from self.items()
            elif member.startswith(f"{name}."):
                found = True
                yield from self.items_of(member.removeprefix(f"{name}."))
            else:
                self.value()
            more = self.expect(",}") == ","
        if not found:
            raise TableError(f"It has no member {member}, which `record` names.")
