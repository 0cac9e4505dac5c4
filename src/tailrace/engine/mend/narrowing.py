"""Narrows a comparison by digests: each server hashes its own rows, and only the buckets that differ are opened."""

import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

from tailrace.engine.mend.sides import Sides
from tailrace.model.digests import Buckets, Digest, Hasher
from tailrace.model.errors import TableError
from tailrace.model.scope import Scope
from tailrace.model.source import Part

log = logging.getLogger(__name__)

_BUCKET_COUNTS = (251, 251 * 61, 251 * 61 * 59)
"""Each divides the next, so a bucket lies within one of the level before. Primes spread keys that go up in steps."""
_ROWS_WORTH_DIVIDING = 5_000
_ROWS_PER_BUCKET_WORTH_DIVIDING = 100
"""A bucket's digest costs about as much to send as a row does."""


@dataclass(frozen=True)
class Suspects:
    """The rows of a scope that have to be read, because digests have not shown them equal."""

    source: list[Part]
    target: Part
    equal: Digest | None
    """Of the other rows. None if digests were of no use, and so every row is a suspect."""
    suspected: Digest | None = None
    """Of the source's suspects, if its server could hash them all."""


def suspects_in(sides: Sides, scope: Scope) -> Suspects:
    try:
        narrowed = _narrowed(sides, scope)
    except TableError as error:
        # A server may lack the hash function, or refuse so long a text. Any other fault shows when rows are read.
        log.debug("%s is compared without digests: %s", sides.shape.table.name, error.message)
        narrowed = None
    return narrowed or Suspects(sides.source(scope), partial(sides.target, scope), None)


def _narrowed(sides: Sides, scope: Scope) -> Suspects | None:
    hashers = _hashers(sides, scope)
    if hashers is None:
        return None
    source, target = hashers
    origins = {new: name for name, new in sides.shape.plain.items()}
    # Buckets by an integer of the key can be chosen without hashing the other rows again.
    integers = [name for name in sides.table.key if name in target.integers and origins[name] in source.integers]
    column = integers[0] if len(sides.table.key) == len(integers) == 1 else None
    own_hash = target.own_hash()
    by_own_hash = own_hash is not None and own_hash == source.own_hash()
    theirs = Buckets(column, 1, by_own_hash=by_own_hash)
    ours = replace(theirs, column=column and origins[column])
    equal = Digest()
    for level, count in enumerate(_BUCKET_COUNTS):
        with ThreadPoolExecutor(1) as pool:
            on_target = pool.submit(target.digests, theirs, count)
            found = _Level(source.digests(ours, count), on_target.result())
        equal += found.equal
        if not found.differing:
            return Suspects([], lambda: iter(()), equal)
        # A few hundred changes on their way spoil every bucket of the first level, but not of the second.
        if not found.source or not found.target or (level and found.suspect_rows > equal.rows):
            return None
        ours = replace(ours, count=count, chosen=found.differing)
        theirs = replace(theirs, count=count, chosen=found.differing)
        if found.suspect_rows < max(_ROWS_WORTH_DIVIDING, _ROWS_PER_BUCKET_WORTH_DIVIDING * len(found.differing)):
            break
    return Suspects([lambda: sides.shaped(source.rows(ours))], partial(target.rows, theirs), equal, found.suspected)


def _hashers(sides: Sides, scope: Scope) -> tuple[Hasher, Hasher] | None:
    """Both servers must hold the very same rows, so a shape may only rename columns and leave some out."""
    shape = sides.shape
    origins = {new: name for name, new in shape.plain.items()}
    if not sides.view or shape.where or scope.where or scope.values or not set(sides.table.names) <= origins.keys():
        return None
    hashed = [origins[name] for name in sides.compared]
    source = sides.snapshot.hasher(shape.table, shape.need.columns, hashed, scope)
    target = source and sides.view.hasher(sides.table, sides.compared, scope.renamed(shape.plain))
    return (source, target) if source and target else None


class _Level:
    """Both sides' digests of the same buckets."""

    def __init__(self, source: dict[int, Digest | None], target: dict[int, Digest | None]) -> None:
        self.source = source
        self.target = target
        alike = {number: digest for number, digest in source.items() if digest and digest == target.get(number)}
        self.equal = sum(alike.values(), Digest())
        self.differing = tuple(sorted((source.keys() | target.keys()) - alike.keys()))
        suspects = [source.get(number) or target.get(number) for number in self.differing]
        self.suspect_rows = sum(digest.rows for digest in suspects if digest)
        on_source = [source[number] for number in self.differing if number in source]
        self.suspected = sum(filter(None, on_source), Digest()) if all(on_source) else None
        """See `Suspects.suspected`."""
