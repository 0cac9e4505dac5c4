"""Adds up what the steps of one table's verification find."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from tailrace.formats.digests import digest_of
from tailrace.model.batch import Batch, Op, Rows
from tailrace.model.checkpoint import Rejection
from tailrace.model.digests import Digest
from tailrace.model.row_sets import is_among, keys_of
from tailrace.operations.verify.report import RowDifference

MAX_LISTED = 100
_MOST_KEYS = 50_000
_KINDS = {Op.INSERT: "missing", Op.UPDATE: "changed", Op.DELETE: "extra"}


@dataclass
class Tally:
    source: Digest = field(default_factory=Digest)
    surplus: Digest = field(default_factory=Digest)
    """What the target's digest has more than the source's, because of the rows that differ."""
    missing: int = 0
    extra: int = 0
    changed: int = 0
    overlapping: int = 0
    repeats_keys: bool = False
    misleading: str = ""
    """Why rows that read the same may still differ."""
    listed: list[RowDifference] = field(default_factory=list)
    keys: list[Rows] = field(default_factory=list)
    """Of the rows that differ, until there are too many to keep."""

    @property
    def differing(self) -> int:
        return self.missing + self.extra + self.changed

    @property
    def is_equal(self) -> bool:
        return not self.differing and not self.overlapping and not self.misleading

    @property
    def has_all_keys(self) -> bool:
        return sum(map(len, self.keys)) == self.differing

    def count(self, batch: Batch, key: Sequence[str], compared: Sequence[str], earlier: "Tally") -> None:
        """The batch would make the target right. `earlier` has what the steps before have found."""
        is_update = batch.is_op(Op.UPDATE)
        batch = batch.take(~is_update | batch.new.differs(batch.old, compared))
        identity = key or compared
        if key:
            # Where two servers order a key differently, a changed row is met in two steps.
            is_known = is_among(keys_of(batch, key), earlier.keys, key)
            batch = batch.take(~(is_known & batch.is_op(Op.UPDATE)))
        self.missing += int(batch.is_op(Op.INSERT).sum())
        self.extra += int(batch.is_op(Op.DELETE).sum())
        self.changed += int(batch.is_op(Op.UPDATE).sum())
        self.surplus += digest_of(batch.old.take(batch.has_old), compared)
        self.surplus -= digest_of(batch.new.take(batch.has_new), compared)
        keys = keys_of(batch, identity)
        if key:
            self._keep([keys])
        for index in range(min(MAX_LISTED - len(self.listed), len(batch))):
            kind = _KINDS[Op(batch.ops[index])]
            ours = batch.new.row(index, compared)
            theirs = batch.old.row(index, compared)
            columns = [name for name in compared if ours[name] != theirs[name]] if kind == "changed" else []
            self.listed.append(RowDifference(kind, keys.row(index, identity), columns))

    def count_rejected(self, rejected: Sequence[Rejection]) -> None:
        """A row on which the shape fails cannot be on the target."""
        # A row with a key may have been read twice.
        keys = list({str(rejection.key or id(rejection)): rejection.key for rejection in rejected}.values())
        self.missing += len(keys)
        self._list(RowDifference("missing", key, []) for key in keys)

    def count_overlapping(self, keys: Rows) -> None:
        self.overlapping += len(keys)
        self._list(RowDifference("overlapping", keys.row(index, keys.cells), []) for index in range(len(keys)))

    def add(self, other: "Tally") -> None:
        self.source += other.source
        self.surplus += other.surplus
        self.missing += other.missing
        self.extra += other.extra
        self.changed += other.changed
        self.overlapping += other.overlapping
        self.repeats_keys |= other.repeats_keys
        self.misleading = self.misleading or other.misleading
        self._list(other.listed)
        self._keep(other.keys)

    def _list(self, differences: Iterable[RowDifference]) -> None:
        for difference in differences:
            if len(self.listed) == MAX_LISTED:
                return
            self.listed.append(difference)

    def _keep(self, keys: Sequence[Rows]) -> None:
        if sum(map(len, [*self.keys, *keys])) <= _MOST_KEYS:
            self.keys += filter(len, keys)
