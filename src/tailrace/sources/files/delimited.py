"""CSV with a header row. Every column is text, so that nothing is guessed."""

import csv
import io
import re
import secrets
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator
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
_BLOCK_BYTES = 4 << 20


def _header(text: TextIO, delimiter: str | None) -> tuple[list[str], str, int]:
    """The names in lower case, the delimiter, and the number of lines read."""
    header, lines = "", 0
    while line := text.readline(MAX_ROW_BYTES):
        lines += 1
        if not header and (declared := re.fullmatch(r'"?sep=([\t -~])"?\s*', line, re.IGNORECASE)):
            delimiter = delimiter or declared[1]
        elif header or line.strip(f' \r\n"{_DELIMITERS}'):
            header += line
            if header.count('"') % 2 == 0 or len(header) >= MAX_ROW_BYTES or lines > 1000:
                break
    if not header:
        raise TableError("It is empty: there is not even a header row.")
    if "\0" in header:
        raise TableError("Its header row is not text.", "Set `encoding`, such as utf-16-le, or `format`.")
    if not delimiter:
        bare = re.sub(r'"[^"]*"', "", header)
        (delimiter, most), (other, next_most) = Counter({d: bare.count(d) for d in _DELIMITERS}).most_common(2)
        if most and most == next_most:
            raise TableError(f"Its header row could be split at {delimiter!r} or at {other!r}.", "Set `delimiter`.")
    try:
        names = next(
            csv.reader(io.StringIO(header, newline=""), delimiter=delimiter, skipinitialspace=delimiter != " ")
        )
    except csv.Error as error:
        raise TableError(f"Its header row cannot be read: {error}.") from None
    names = [" ".join(name.replace("\ufeff", "").split()).lower() for name in names]
    if len(names) > MAX_COLUMNS:
        raise TableError(f"It has more than {MAX_COLUMNS:,} columns, the limit.")
    if twice := [name for name, count in Counter(filter(None, names)).items() if count > 1]:
        raise TableError(
            f"Its header row has the column {twice[0]} twice.", "The first row must name each column once."
        )
    return names, delimiter, lines


def outlines(content: Content) -> dict[str, Outline]:
    with content.text() as text:
        names, _, _ = _header(text, content.reading.delimiter)
    return {"": Outline(tuple(Column(name, TEXT) for name in names if name))}


def read(content: Content, part: str, columns: tuple[Column, ...]) -> Iterator[Rows]:
    with (
        content.text() as text,
        tempfile.TemporaryFile("w+", encoding="utf-8", newline="", dir=content.scratch) as body,
    ):
        names, delimiter, lines = _header(text, content.reading.delimiter)
        shutil.copyfileobj(text, body, _BLOCK_BYTES)
        # Arrow takes an open quote at the end for a closed one. It would swallow this last row too.
        last = secrets.token_hex(16)
        body.write("\n" + last + delimiter * (len(names) - 1) + "\n")
        body.seek(0)
        ended = False
        for piece in _parse(f"/dev/fd/{body.fileno()}", names, delimiter, lines):
            if piece.num_rows and (ended := piece[0][-1].as_py() == last):
                piece = piece.slice(0, piece.num_rows - 1)
            filled = [_filled(column) for column in piece.columns]
            for place in (place for place, name in enumerate(names) if not name and filled[place].any()):
                raise TableError(f"Column {place + 1} has values but no name.", "Name it in the header row.")
            cells = {name: column for name, column in zip(names, piece.columns, strict=True) if name}
            yield Rows(piece.num_rows, cells).take(np.logical_or.reduce(filled))
        if not ended:
            raise TableError("It ends inside a quoted value.", "It is cut short, or a quote is not closed.")


def _filled(column: pa.Array) -> Mask:
    return as_mask(pc.greater(pc.binary_length(pc.ascii_trim_whitespace(column)), 0))


def _parse(path: str, names: list[str], delimiter: str, lines: int) -> Iterator[pa.RecordBatch]:
    numbered, ragged = [str(place) for place in range(len(names))], list[str]()

    def on_ragged(row: Any) -> str:
        if not row.text.strip(f' \t\x1a"{delimiter}'):
            return "skip"
        ragged.append(
            f"Row {lines + (row.number or 0):,} has {row.actual_columns} fields, and the header {len(names)}."
        )
        return "error"

    try:
        with pa.OSFile(path) as file:
            yield from pyarrow.csv.open_csv(
                file,
                pyarrow.csv.ReadOptions(use_threads=False, block_size=_BLOCK_BYTES, column_names=numbered),
                pyarrow.csv.ParseOptions(delimiter=delimiter, newlines_in_values=True, invalid_row_handler=on_ragged),
                pyarrow.csv.ConvertOptions(
                    column_types=dict.fromkeys(numbered, pa.string()),
                    null_values=[""],
                    strings_can_be_null=True,
                    quoted_strings_can_be_null=False,
                ),
            )
    except pa.ArrowInvalid as error:
        if ragged:
            fix = f"It may be cut short. Otherwise close each quote, and quote a value that holds {delimiter!r}."
            raise TableError(ragged[0], fix) from None
        if "straddl" in str(error):
            raise TableError(
                f"A row is longer than {_BLOCK_BYTES >> 20} MB, the limit, or a quote is not closed."
            ) from None
        raise
