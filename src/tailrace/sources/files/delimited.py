"""CSV with a header row. Every column is text, so that nothing is guessed."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import Any, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tailrace.model.batch import Mask, Rows, as_mask
from tailrace.model.errors import TableError
from tailrace.model.schema import TEXT, Column
from tailrace.sources.files.content import MAX_ROW_BYTES, Content, Outline
from tailrace.sources.files.dialect import Dialect
from tailrace.sources.files.header import choose_delimiter, distinct_names, header_names
from tailrace.sources.files.options import Reading
from tailrace.sources.files.summary_rows import ends_with_totals, starts_with_units

_DELIMITERS = ",;\t|"
_BLOCK = 4 << 20
_BLANK_LINES = re.compile(rf'[ "\ufeff\r\n{_DELIMITERS}]*(?:[\r\n]|\Z)')
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)")
_DECLARATION = re.compile(r'"?sep=([\t -!#-~])"?[,; ]*(?:\r\n?|\n)', re.IGNORECASE)
_TITLE_FIX = "If there is a title above the header, set `skip_rows` to the number of lines to pass over."


def _lines(text: str) -> int:
    return text.count("\n") or text.count("\r")


def _bad_quote(line: int) -> TableError:
    return TableError(
        f"In the row on line {line:,}, a quoted value is not closed, or text follows its closing quote.",
        'The file is cut short, or has another `delimiter`, or a quote inside a value is not written twice (""). '
        "If a backslash comes before it, set `escape: \\`. If values are never quoted, set `quote: none`.",
    )


class _Csv:
    def __init__(self, text: TextIO, reading: Reading) -> None:
        self._text = text
        self._reading = reading
        self._line = 1
        self._rest = text.read(_BLOCK)
        if len(self._rest) < _BLOCK:
            self._rest += "\n"
        declared = self._pass_to_header()
        delimiter = reading.delimiter or declared
        self._guessed = not delimiter
        quote = "" if reading.quote == "none" else reading.quote or '"'
        # An escape that is the quote itself says that inner quotes are written twice, which is always understood.
        escape = "" if reading.escape == quote else reading.escape or ""
        dialect = Dialect((delimiter,) if delimiter else tuple(_DELIMITERS), quote, escape)
        if set(quote + escape) & set(delimiter):
            raise TableError("Its `delimiter` holds its `quote` or its `escape`.", "Give each its own character.")
        header = self._take(re.compile(replace(dialect, spaced=delimiter != " ").row))
        if not header:
            raise _bad_quote(self._line)
        self._dialect = dialect if delimiter else choose_delimiter(header, dialect)
        self.names = header_names(header, self._dialect)
        self._quotes_in_doubt = self._dialect.delimiter == "\t" and not reading.quote and '"' not in header
        for _ in range(reading.skip_after_header or 0):
            self._take(_LINE)

    def _pass_to_header(self) -> str:
        """Returns the delimiter that a sep= line declares, if there is one."""
        declaration = self._take(_DECLARATION)
        for _ in range(self._reading.skip_rows or 0):
            self._take(_LINE)
        self._take(_BLANK_LINES)
        declaration = self._take(_DECLARATION) or declaration
        self._take(_BLANK_LINES)
        if not self._rest:
            fix = "Check `skip_rows`." if self._reading.skip_rows else ""
            raise TableError("It is empty: there is not even a header row.", fix)
        if "\0" in self._rest[:4]:
            raise TableError("Its header row is not text.", "Set `encoding`, such as utf-16-le, or `format`.")
        return declaration.partition("=")[2][:1]

    def _take(self, pattern: re.Pattern[str], end: int | None = None) -> str:
        match = pattern.match(self._rest, 0, len(self._rest) if end is None else end)
        taken = match[0] if match else ""
        self._rest = self._rest[len(taken) :]
        self._line += _lines(taken)
        return taken

    def _footer_start(self) -> int:
        """Returns where the lines of `skip_last_rows` would start, if the file ended with what has been read."""
        if not self._reading.skip_last_rows:
            return len(self._rest)
        end = len(self._rest.rstrip(f" \t\r\n\x1a{self._dialect.delimiter}"))
        start = end
        line_end = "\n" if "\n" in self._rest[:end] else "\r"
        for _ in range(self._reading.skip_last_rows):
            start = self._rest.rfind(line_end, 0, end) + 1
            end = max(start - 1, 0)
        return start

    def refuse_title(self) -> None:
        """A title seldom has as many fields as the row below it. Taken for the header, it would name the columns."""
        blanks = _BLANK_LINES.match(self._rest)
        start = blanks.end() if blanks else 0
        if row := re.compile(self._dialect.row).match(self._rest, start, self._footer_start()):
            self._parse(self._rest[: row.end()], self._line)

    def pieces(self) -> Iterator[list[pa.Array]]:
        """Arrow lets a stray quote swallow rows or vanish, so it is given only rows whose quotes are in order."""
        rows = re.compile(f"(?:{self._dialect.row})*")
        for more in chain([""], iter(lambda: self._text.read(_BLOCK), ""), ["\n"]):
            self._rest += more
            line = self._line
            block = self._take(rows, self._footer_start())
            if block.strip("\r\n\x1a"):
                yield self._parse(block, line)
            if len(self._rest) > MAX_ROW_BYTES:
                if self._dialect.quote and self._dialect.quote in self._rest:
                    raise _bad_quote(self._line)
                raise TableError(f"Line {self._line:,} is longer than {MAX_ROW_BYTES >> 20} MB, the limit.")
        if self._footer_start():
            raise _bad_quote(self._line)

    def _parse(self, block: str, line: int) -> list[pa.Array]:
        dialect = self._dialect
        if self._guessed and len(self.names) == 1:
            self._refuse_more_fields(block)
        if self._quotes_in_doubt and '"' in block:
            self._refuse_doubtful_quotes(block, line)
        ragged = []

        def on_ragged(row: Any) -> str:
            if not row.text.strip(f" \t\x1a{dialect.quote}{dialect.delimiter}"):
                return "skip"
            ragged.append(row)
            return "error"

        try:
            return dialect.parse(re.sub(r"\x1a[\r\n\x1a]*\Z", "", block), len(self.names), on_ragged)
        except pa.ArrowInvalid:
            if not ragged:
                raise
        raise TableError(
            f"The header has {len(self.names)} fields, and line {line + self._ragged_at(block):,} has "
            f"{ragged[0].actual_columns}.",
            f"The file is cut short, or a value that holds {dialect.delimiter!r} is not quoted. "
            "If it has a title above the header, set `skip_rows`; if it has a footer, `skip_last_rows`.",
        )

    def _ragged_at(self, block: str) -> int:
        """Counts the lines before the first row that has too few or too many fields."""
        dialect = self._dialect
        whole = f"(?>(?:{dialect.field}{dialect.edge}){{{len(self.names) - 1}}}{dialect.field})"
        blank = f"[ \t\x1a{re.escape(dialect.quote + dialect.delimiter)}]*+"
        sound = re.match(rf"(?>(?:{whole}|{blank})(?:\r\n?|\n))*", block)
        return _lines(sound[0] if sound else "")

    def _refuse_more_fields(self, block: str) -> None:
        if other := re.search(f"[{_DELIMITERS}]", re.sub(self._dialect.quoted, "", block)):
            fix = f"{_TITLE_FIX} If there is just one column, set `delimiter`."
            raise TableError(f"Its first row has one field, and later rows could be split at {other[0]!r}.", fix)

    def _refuse_doubtful_quotes(self, block: str, line: int) -> None:
        """Some writers of tab-separated values quote and others never do. Most quotes could come from either."""
        for found in re.finditer(f"{self._dialect.start}{self._dialect.quoted}", block):
            value = found[0][1:-1]
            needs_quotes = not value or re.search(r'["\r\n]', value)
            if "\t" in value or not needs_quotes:
                line += _lines(block[: found.start()])
                raise TableError(
                    f"It is tab-separated, and the quotes on line {line:,} could enclose a value or be part of it.",
                    "If they are data, set `quote: none`. If they enclose values, as Excel's do, set `quote: '\"'`.",
                )


def _filled(column: pa.Array) -> Mask:
    return as_mask(pc.greater(pc.binary_length(pc.ascii_trim_whitespace(column)), 0))


def _rows(file: _Csv) -> Iterator[Rows]:
    """Leaves blank rows out."""
    names = distinct_names(file.names)
    for columns in file.pieces():
        rows = Rows(len(columns[0]), dict(zip(names, columns, strict=True)))
        rows = rows.take(np.logical_or.reduce([_filled(column) for column in columns]))
        if len(rows):
            yield rows


def _texts(rows: Rows, index: int) -> list[str]:
    """Returns a row's values, without the blank ones."""
    return [value.strip() for value in rows.row(index, rows.cells).values() if value and value.strip()]


def _column_names(file: _Csv, reading: Reading) -> list[str]:
    """A column with neither a name nor any value is left out, since spreadsheets save many such."""
    names = distinct_names(file.names)
    empty = {name for name, written in zip(names, file.names, strict=True) if not written}
    if not empty:
        return names
    unnamed = set(empty)
    first_row: list[str] = []
    for rows in _rows(file):
        first_row = first_row or _texts(rows, 0)
        empty = {name for name in empty if not _filled(rows.column(name)).any()}
        if not empty:
            break
    kept = [name for name in names if name not in empty]
    # A spreadsheet pads its title to the table's width. A data frame's index has no name either, but comes first.
    padding = [name for name in kept[1:] if name in unnamed]
    is_mostly_blank = len(padding) >= len(names) - len(unnamed)
    has_names_below = not any(re.match(r"\W?\d", text) for text in first_row)
    if padding and (is_mostly_blank or has_names_below) and reading.skip_rows is None:
        message = f"Column {names.index(padding[0]) + 1} has values but no name, so the first row may be a title."
        raise TableError(message, f"{_TITLE_FIX} If the first row is the header, set `skip_rows: 0`.")
    return kept


def outlines(content: Content) -> dict[str, Outline]:
    with content.text() as text:
        file = _Csv(text, content.reading)
        file.refuse_title()
        names = _column_names(file, content.reading)
    return {"": Outline(tuple(Column(name, TEXT) for name in names))}


def read(content: Content, part: str, columns: tuple[Column, ...]) -> Iterator[Rows]:
    reading = content.reading
    ending: Rows | None = None
    for rows in _all_rows(content):
        if ending is None and reading.skip_after_header is None and starts_with_units(rows):
            fix = "Set `skip_after_header: 1` to leave it out, or `skip_after_header: 0` if it is data."
            raise TableError("The row under its header has words above columns of figures, as a row of units has.", fix)
        ending = _last_two(Rows.concat([ending, _last_two(rows)]) if ending else rows)
        yield rows.select(column.name for column in columns)
    if ending and reading.skip_last_rows is None and ends_with_totals(ending, lambda: _all_rows(content)):
        fix = "Set `skip_last_rows: 1` to leave it out, or `skip_last_rows: 0` if it is data."
        raise TableError("Its last row looks like a row of totals.", fix)


def _all_rows(content: Content) -> Iterator[Rows]:
    with content.text() as text:
        yield from _rows(_Csv(text, content.reading))


def _last_two(rows: Rows) -> Rows:
    return rows.take(np.arange(max(len(rows) - 2, 0), len(rows)))
