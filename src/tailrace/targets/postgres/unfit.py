"""Finds the values that a PostgreSQL column would refuse, or would store as other values."""

import re
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tailrace.drivers.postgres.arrays import run, select_text
from tailrace.drivers.postgres.connection import Connection, Server, sqlstate
from tailrace.drivers.postgres.money import SPELLED_DECIMALS, currency_decimals, holds_money
from tailrace.formats.lossy import lossy_pattern
from tailrace.model.batch import Indices, Mask, as_mask
from tailrace.model.destination import Destination
from tailrace.model.errors import BadRow, Problem, TailraceError
from tailrace.model.schema import Kind, Type
from tailrace.targets.postgres import geometry
from tailrace.targets.postgres.types import is_native
from tailrace.targets.relational.catalog import StoredColumn
from tailrace.targets.sql.bad_rows import bisect
from tailrace.targets.sql.dialect import Session
from tailrace.targets.sql.fitting import REPEATED_KEY, may_take, repeats_keys

_ABOUT_INPUT = ("XX000", "0A000", "42601", "42602", "42704", "42P01", "42883", "3F000")
"""Some types, such as PostGIS's and ltree, give these states to a text that they cannot read."""
_PADDED = re.compile(r"(?i)n?char(acter)?\b(?! varying)|bpchar")


def unfit(
    session: Session,
    server: Server,
    connection: Connection,
    values: pa.Array,
    source: Type,
    column: StoredColumn,
    thorough: bool,
) -> dict[int, str]:
    """Does what `Session.unfit` asks."""
    if values.null_count == len(values) or (is_native(source) and str(source) == column.declared):
        return {}
    found: dict[int, str] = {}
    for flags, reason in _silent_losses(values, source, column):
        found |= dict.fromkeys(np.flatnonzero(flags).tolist(), reason)
    reads_back = _must_read_back(source, column)
    if column.declared == "text" or not (thorough or reads_back):
        return found
    encoded = pc.dictionary_encode(values)
    reasons: dict[int, str] = {}
    # json_to_record applies a length as storing does, where a cast would cut the value.
    storing = f"""SELECT count(CAST(c AS {column.base})), count(x.v) FROM unnest($1::text[]) c,
                  json_to_record(json_build_object('v', c)) x (v {column.declared})"""
    reading = f"""SELECT {geometry.spell("v", column)}
                  FROM (SELECT CAST(unnest($1::text[]) AS {column.declared}) AS v OFFSET 0) stored"""

    def attempt(which: Indices) -> None:
        given = encoded.dictionary.take(which)
        sent = [geometry.sendable(given, column)]
        try:
            with server.errors():
                if not reads_back:
                    run(connection, storing, sent)
                    return
                back = select_text(connection, reading, sent, ["v"]).column("v")
        except TailraceError as error:
            if sqlstate(error) in _ABOUT_INPUT:
                raise BadRow(f"{column.declared} cannot read the value") from error
            raise
        changed = which[~as_mask(pc.equal(back, given))]
        reasons.update(dict.fromkeys(changed.tolist(), f"{column.declared} would not give it back as it is"))

    for code, error in bisect(session, np.arange(len(encoded.dictionary)), attempt).items():
        reasons[code] = error.message
    codes = encoded.indices.fill_null(-1).to_numpy()
    return {int(row): reasons[codes[row]] for row in np.flatnonzero(np.isin(codes, list(reasons)))} | found


def money_problems(connection: Connection, tables: Sequence[Destination]) -> list[Problem]:
    """The server would store a count of cents, and its users would read that as a count of another unit."""
    found = [(table.name, column.name) for table in tables for column in table.columns if holds_money(column.type)]
    if not found or (decimals := currency_decimals(connection)) == SPELLED_DECIMALS:
        return []
    fix = "Give the target's database an lc_monetary with two decimals, or `exclude` the column."
    return [
        Problem(f"{table}: column {name} is money, to which the target gives {decimals} decimals.", fix, (), str(table))
        for table, name in found
    ]


def _must_read_back(source: Type, column: StoredColumn) -> bool:
    """Says whether the type is not known to keep all that `_silent_losses` lets pass."""
    stored = column.type.element or column.type
    if column.opaque:
        return True
    if stored.kind is Kind.INTERVAL:
        # With fields or a precision, it drops the finer parts.
        return column.declared not in ("interval", "interval[]")
    if stored.kind is Kind.TEXT:
        return bool(column.type.element and stored.precision)
    if stored.kind in (Kind.INT, Kind.DECIMAL):
        # An oid takes a negative number for a large one.
        return column.base.startswith("oid") or (source.element or source).kind is Kind.TEXT
    return geometry.holds_geometry(column)


def _silent_losses(values: pa.Array, source: Type, column: StoredColumn) -> Iterator[tuple[Mask, str]]:
    """Finds what the server would round or cut with no error, and NUL, for which its error names no cause."""
    stored = column.type
    if column.opaque and not may_take(column, source):
        yield as_mask(values.is_valid()), f"{column.declared} is not known to hold {source} exactly"
    if source.kind in (Kind.TEXT, Kind.JSON, Kind.ARRAY) and not is_native(source):
        yield as_mask(pc.match_substring(values, "\0")), "PostgreSQL cannot store a NUL character in text"
    if stored.kind is Kind.TEXT and stored.precision:
        longest = pa.scalar(stored.precision, pa.int32())
        yield as_mask(pc.greater(pc.utf8_length(values), longest)), f"too long for {column.declared}"
    if column.base == "bpchar" and not _PADDED.match(str(source)):
        is_short = pc.utf8_length(values).fill_null(0).to_numpy() != stored.precision
        yield as_mask(pc.ends_with(values, " ")) & is_short, f"{column.declared} would lose its trailing spaces"
    if column.base == "jsonb":
        yield repeats_keys(values, source), REPEATED_KEY
    if pattern := lossy_pattern(stored.element or stored):
        yield as_mask(pc.match_substring_regex(values, pattern)), f"{column.declared} would round or cut it"
