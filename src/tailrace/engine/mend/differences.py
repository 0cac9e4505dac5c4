"""Finds the inserts, updates and deletes that would make a scope of the target equal to the source."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow.compute as pc

from tailrace.engine.mend.compare import Comparison, Difference
from tailrace.engine.mend.narrowing import suspects_in
from tailrace.engine.mend.sides import Sides
from tailrace.engine.tables.archive import is_archived
from tailrace.model.batch import Batch, Mask, Op, Rows, as_mask
from tailrace.model.digests import Digest
from tailrace.model.errors import TableError
from tailrace.model.schema import ORDERED_KINDS
from tailrace.model.scope import Scope
from tailrace.model.source import Part

_REMEMBERED_BYTES = 64 << 20


@dataclass
class Findings:
    """What a verification learns besides the differences. Without one, a key with several rows is an error."""

    scope: Scope
    source: Digest = field(default_factory=Digest)
    """Of the source's rows that were compared."""
    repeats_keys: bool = False
    misleading: str = ""
    """Why rows that read the same may still differ."""
    overlapping: list[Rows] = field(default_factory=list)
    """The keys of a history that have two versions at one time."""


def differences_in(sides: Sides, scope: Scope, folder: Path, findings: Findings | None = None) -> Iterator[Batch]:
    """Two servers may disagree about a scope, so a row that only one of them gives is looked up in the other."""
    suspects = suspects_in(sides, scope)
    # A key's two rows may lie in different buckets.
    is_narrowed = suspects.equal is not None
    confirms = bool(sides.table.key) and (is_narrowed or not scope.is_whole_table)
    confirms_inserts = is_narrowed or not _follows_key(sides, scope)
    if findings and suspects.equal:
        findings.source += suspects.equal
    if not suspects.source and is_narrowed:
        return
    for found in _compare(sides, suspects.source, suspects.target, folder, findings, suspects.suspected):
        if confirms:
            found = _confirm(sides, found, confirms_inserts)
        if len(batch := _as_batch(sides, found)):
            yield batch


def differences_at(sides: Sides, keys: Rows, folder: Path, findings: Findings | None = None) -> Iterator[Batch]:
    """Of the rows that have these keys; without a key, of the copies of these rows."""
    source = [partial(sides.source_with, keys)]
    return differences_between(sides, source, partial(sides.target_with, keys), folder, findings)


def differences_between(
    sides: Sides, source: Sequence[Part], target: Part, folder: Path, findings: Findings | None
) -> Iterator[Batch]:
    for found in _compare(sides, source, target, folder, findings):
        yield _as_batch(sides, found)


def _compare(
    sides: Sides,
    source: Sequence[Part],
    target: Part,
    folder: Path,
    findings: Findings | None,
    digest: Digest | None = None,
) -> Iterator[Difference]:
    """The source's own `digest` of these rows is preferred, so that its sum does not depend on which rows were read."""
    table = sides.table
    memory = _PieceMemory()
    source = [memory.remembering(part) for part in source]
    comparison = Comparison(source, memory.remembering(target), table.key, sides.compared, table.names)
    if findings:
        findings.source += digest or comparison.source.digest
    first_reading = len(sides.outcomes)
    for found in comparison.differences(folder):
        if found.repeated.any() and findings:
            findings.repeats_keys = True
        elif found.repeated.any():
            index = int(np.argmax(found.repeated))
            side = "source" if found.in_source[index] else "target"
            rows = found.source if found.in_source[index] else found.target
            raise TableError(f"The {side} has several rows with the key {rows.row(index, table.key)}.")
        yield _without_archived(sides, found)
    # A row that is read twice counts once.
    del sides.outcomes[first_reading:]


def _without_archived(sides: Sides, found: Difference) -> Difference:
    if not sides.archived:
        return found
    is_due = found.in_source | found.repeated | ~is_archived(found.target, sides.archived, sides.table)
    return replace(
        found,
        source=found.source.take(is_due),
        target=found.target.take(is_due),
        in_source=found.in_source[is_due],
        in_target=found.in_target[is_due],
        repeated=found.repeated[is_due],
    )


class _PieceMemory:
    """A comparison passes over both sides twice. What fits in here is read from the servers only once."""

    def __init__(self) -> None:
        self._nbytes = 0

    def remembering(self, part: Part) -> Part:
        remembered: list[list[Rows]] = []

        def read() -> Iterator[Rows]:
            if remembered:
                yield from remembered[0]
                return
            pieces = []
            for rows in part():
                self._nbytes += rows.nbytes
                if self._nbytes <= _REMEMBERED_BYTES:
                    pieces.append(rows)
                yield rows
            if self._nbytes <= _REMEMBERED_BYTES:
                remembered.append(pieces)

        return read


def _follows_key(sides: Sides, scope: Scope) -> bool:
    """Whether a row is in the scope on both sides or on neither, because only its key decides that."""
    kinds = {column.name: column.type.kind for column in sides.shape.table.columns}
    by_key = all(sides.shape.plain[name] in sides.table.key for name in scope.columns)
    return by_key and not scope.where and all(kinds[name] in ORDERED_KINDS for name in scope.columns)


def _confirm(sides: Sides, found: Difference, inserts_too: bool) -> Difference:
    # A key's further rows have no partner, since its first row has taken that.
    source, in_source = _completed(sides, found.source, found.in_source, found.target, sides.source_with)
    found = replace(found, source=source, in_source=np.where(found.repeated, found.in_source, in_source))
    if inserts_too:
        target, in_target = _completed(sides, found.target, found.in_target, found.source, sides.target_with)
        found = replace(found, target=target, in_target=np.where(found.repeated, found.in_target, in_target))
    return found


def _completed(
    sides: Sides, rows: Rows, present: Mask, other_side: Rows, search: Callable[[Rows], Iterable[Rows]]
) -> tuple[Rows, Mask]:
    """One side's rows, with those that it turns out to have outside the scope."""
    key = sides.table.key
    pieces = list(filter(len, search(other_side.select(key).take(~present))))
    if not pieces:
        return rows, present
    outside = Rows.concat(pieces)
    places = pc.index_in(other_side.encode(key), outside.encode(key))
    found = as_mask(places.is_valid()) & ~present
    chosen = np.where(found, len(rows) + places.fill_null(0).to_numpy(), np.arange(len(rows)))
    return Rows.concat([rows, outside.select(sides.table.names)]).take(chosen), present | found


def _as_batch(sides: Sides, found: Difference) -> Batch:
    """The cycle that writes it gives it its mark and its time."""
    in_both = found.in_source & found.in_target
    ops = np.select([in_both, found.in_source], [Op.UPDATE, Op.INSERT], Op.DELETE).astype(np.uint8)
    batch = replace(Batch.of(sides.shape.table.id, Op.UPDATE, found.source, "", 0), ops=ops, old=found.target)
    return batch.take(~in_both | found.source.differs(found.target, sides.compared))
