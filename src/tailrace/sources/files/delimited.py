"""CSV with a header row. Every column is text, so that nothing is guessed."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import Any, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from tailrace.model.batch import Mask, Rows, as_mask
from tailrace.model.errors import TableError
from tailrace.model.schema import TEXT, Column
from tailrace.sources.files.content import MAX_COLUMNS, MAX_ROW_BYTES, Content, Outline

_DELIMITERS = ",;\t|"
_BLOCK = 4 << 20
# Groups are atomic, not possessive, which Python gets wrong before 3.11.5.
_QUOTED = r'"(?>(?:[^"]++|"")*)"'
_BLANK_LINES = re.compile(rf'[ "\ufeff\r\n{_DELIMITERS}]*(?:[\r\n]|\Z)')
_DECLARATION = re.compile(r'"?sep=([\t -!#-~])"?[,; ]*(?=[\r\n])', re.IGNORECASE)
_HEADER_FIX = "The first row must name each column once, with no title above it."


def _row(delimiters: str, spaced: bool = False) -> str:
    """A pattern. A quote opens a value only at its start, or after blanks if `spaced`, and closes at its end."""
    edge, gap = re.escape(delimiters) + r"\r\n", " *+" * spaced
    field = rf'{gap}(?:{_QUOTED}|(?!")[^{edge}]*+)'
    return rf'(?>[^"\r\n]*+(?!")|(?:{field}[{re.escape(delimiters)}])*{field}\x1a?)(?:\r\n?|\n)'


def _lines(text: str) -> int:
    return text.count("\n") or text.count("\r")


def _bad_quote(line: int) -> TableError:
    return TableError(
        f"In the row on line {line:,}, a quoted value is not closed, or text follows its closing quote.",
        'The file is cut short, or has another `delimiter`, or a quote inside a value is not written twice ("").',
    )


class _Csv:
    def __init__(self, text: TextIO, delimiter: str | None) -> None:
        self._text, self._rest, self._line = text, text.read(_BLOCK), 1
        self._rest += "\n" * (len(self._rest) < _BLOCK)
        self._take(_BLANK_LINES)
        if not delimiter and (declared := _DECLARATION.match(self._rest)):
            delimiter = declared[1]
        self._take(_DECLARATION)
        self._take(_BLANK_LINES)
        if not self._rest:
            raise TableError("It is empty: there is not even a header row.")
        if "\0" in self._rest[:4]:
            raise TableError("Its header row is not text.", "Set `encoding`, such as utf-16-le, or `format`.")
        header = self._take(re.compile(_row(delimiter or _DELIMITERS, spaced=delimiter != " ")))
        if not header:
            raise _bad_quote(self._line)
        self._guessed, self.delimiter = not delimiter, delimiter or _commonest(header)
        self.names = _names(header, self.delimiter)
        bare = re.sub(_QUOTED, "q", header)
        self._spaced = self._guessed and 0 < bare.count(self.delimiter) == bare.count(f"{self.delimiter} ")

    def _take(self, pattern: re.Pattern[str]) -> str:
        taken = match[0] if (match := pattern.match(self._rest)) else ""
        self._rest, self._line = self._rest[len(taken) :], self._line + _lines(taken)
        return taken

    def pieces(self) -> Iterator[pa.Table]:
        """Arrow lets a stray quote swallow rows or vanish, so it is given only rows whose quotes are in order."""
        rows = re.compile(f"(?:{_row(self.delimiter, self._spaced)})*")
        for more in chain([""], iter(lambda: self._text.read(_BLOCK), ""), [None]):
            self._rest = self._rest + "\n" if more is None else self._rest + more
            line = self._line
            if (block := self._take(rows).rstrip("\r\n\x1a")).strip("\r\n"):
                yield self._parse(block, line)
            if len(self._rest) > MAX_ROW_BYTES and '"' not in self._rest:
                raise TableError(f"Line {self._line:,} is longer than {MAX_ROW_BYTES >> 20} MB, the limit.")
            if len(self._rest) > MAX_ROW_BYTES:
                break
        if self._rest:
            raise _bad_quote(self._line)

    def _parse(self, block: str, line: int) -> pa.Table:
        if (
            self._guessed
            and len(self.names) == 1
            and (other := re.search(f"[{_DELIMITERS}]", re.sub(_QUOTED, "", block)))
        ):
            fix = f"{_HEADER_FIX} If there is just one column, set `delimiter`."
            raise TableError(f"Its first row has one field, and later rows could be split at {other[0]!r}.", fix)
        if self._spaced:
            block = re.sub(rf"(?<![^{self.delimiter}\r\n]) *({_QUOTED})?", r"\1", block)
        numbered, ragged, data = [str(place) for place in range(len(self.names))], list[Any](), (block + "\n").encode()

        def on_ragged(row: Any) -> str:
            if not row.text.strip(f' \t\x1a"{self.delimiter}'):
                return "skip"
            ragged.append(row)
            return "error"

        try:
            return pyarrow.csv.read_csv(
                pa.BufferReader(data),
                pyarrow.csv.ReadOptions(use_threads=False, block_size=len(data), column_names=numbered),
                pyarrow.csv.ParseOptions(
                    delimiter=self.delimiter, newlines_in_values=True, invalid_row_handler=on_ragged
                ),
                pyarrow.csv.ConvertOptions(
                    column_types=dict.fromkeys(numbered, pa.string()),
                    null_values=[""],
                    strings_can_be_null=True,
                    quoted_strings_can_be_null=False,
                ),
            )
        except pa.ArrowInvalid:
            if not ragged:
                raise
        found = re.search(rf"(?<![^\r\n]){re.escape(ragged[0].text)}(?![^\r\n])", block)
        line += _lines(block[: found.start() if found else 0])
        raise TableError(
            f"The header has {len(self.names)} fields, and line {line:,} has {ragged[0].actual_columns}.",
            f"The file is cut short, has a title or footer, or a value that holds {self.delimiter!r} is not quoted.",
        )


def _commonest(header: str) -> str:
    bare = re.sub(rf"(?<![^{_DELIMITERS} ]){_QUOTED}", "", header)
    (delimiter, most), (other, next_most) = Counter({d: bare.count(d) for d in _DELIMITERS}).most_common(2)
    if most and most == next_most:
        raise TableError(f"Its header row could be split at {delimiter!r} or at {other!r}.", "Set `delimiter`.")
    return delimiter


def _names(header: str, delimiter: str) -> list[str]:
    """In lower case."""
    edge = re.escape(delimiter)
    fields = re.findall(rf"(?: *({_QUOTED})|([^{edge}]*)){edge}", header.rstrip("\r\n") + delimiter)
    if len(fields) > MAX_COLUMNS:
        raise TableError(f"It has more than {MAX_COLUMNS:,} columns, the limit.")
    texts = (quoted[1:-1].replace('""', '"') or bare for quoted, bare in fields)
    names = [" ".join(text.replace("\ufeff", "").split()).lower() for text in texts]
    if twice := [name for name, count in Counter(filter(None, names)).items() if count > 1]:
        raise TableError(f"Its header row has the column {twice[0]} twice.", _HEADER_FIX)
    return names


def _filled(column: pa.Array) -> Mask:
    return as_mask(pc.greater(pc.binary_length(pc.ascii_trim_whitespace(column)), 0))


def outlines(content: Content) -> dict[str, Outline]:
    with content.text() as text:
        return {"": Outline(tuple(Column(name, TEXT) for name in _Csv(text, content.reading.delimiter).names if name))}


def read(content: Content, part: str, columns: tuple[Column, ...]) -> Iterator[Rows]:
    with content.text() as text:
        file = _Csv(text, content.reading.delimiter)
        for piece in file.pieces():
            values = [column.combine_chunks() for column in piece.columns]
            filled = [_filled(column) for column in values]
            for place in (place for place, name in enumerate(file.names) if not name and filled[place].any()):
                raise TableError(f"Column {place + 1} has values but no name.", _HEADER_FIX)
            cells = {name: column for name, column in zip(file.names, values, strict=True) if name}
            yield Rows(piece.num_rows, cells).take(np.logical_or.reduce(filled))
