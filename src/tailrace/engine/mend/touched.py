"""The keys that the log touches while a step reads, and what that means for the differences that the step found.

A step reads the source and the target at slightly different moments. For a key that no change touched in between, both
readings still hold. A key that was written whole, or deleted, is right by the stream, and the step leaves it alone.
"""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tailrace.model.batch import Batch, Op, Rows, as_mask
from tailrace.model.destination import Destination
from tailrace.model.fold import fold
from tailrace.model.key_events import KeyEvents, codes
from tailrace.model.row_sets import distinct, is_among, keys_of

_MARK = "tailrace_mark"


@dataclass(frozen=True)
class Touched:
    """It is replaced, never changed, so a cycle that fails leaves no trace in it. Rows are in the target's columns."""

    table: Destination
    keeps_changes: bool = False
    settled: tuple[Rows, ...] = ()
    """Keys that were written whole, or deleted."""
    partial: tuple[Batch, ...] = ()
    """Updates that left some cells as they were, so those cells are still in doubt."""
    uncertain: tuple[Rows, ...] = ()
    """Keys about which the readings can say nothing. Another step must read them again."""
    truncated: bool = False
    changes: tuple[Batch, ...] = ()
    """All of them, if `keeps_changes`."""
    tallied: tuple[Batch, ...] = ()
    """The changes that went into an aggregate."""
    survivors: tuple[Rows, ...] | None = None
    """If the table's changes are netted, only these of the settled keys were written."""
    committed: tuple[tuple[Rows, pa.Array], ...] = ()
    """If the table's changes are netted, the keys that a transaction left changed, each with its mark."""

    @property
    def identity(self) -> tuple[str, ...]:
        """The columns that tell rows apart."""
        return self.table.key or self.table.names

    def after(self, batch: Batch) -> "Touched":
        if self.keeps_changes:
            return replace(self, changes=(*self.changes, batch))
        if self.truncated or batch.is_op(Op.TRUNCATE).any():
            return Touched(self.table, truncated=True)
        old = batch.old.select(self.identity)
        new = batch.new.select(self.identity)
        if not self.table.key:
            # Copies of a value are counted, and the two readings may lie on either side of this change.
            return replace(self, uncertain=(*self.uncertain, old.take(batch.has_old), new.take(batch.has_new)))
        incomplete = batch.has_new & batch.new.lacks(self.table.names)
        in_place = batch.is_op(Op.UPDATE) & ~old.differs(new, self.identity)
        settled = [old.take(batch.has_old & ~in_place), new.take(batch.has_new & ~incomplete)]
        found = replace(self, settled=(*self.settled, *filter(len, settled)))
        if (incomplete & in_place).any():
            found = replace(found, partial=(*self.partial, batch.take(incomplete & in_place)))
        if (incomplete & ~in_place).any():
            found = replace(found, uncertain=(*self.uncertain, new.take(incomplete & ~in_place)))
        return found

    def before_netting(self, batch: Batch) -> "Touched":
        """No reading sees a change that its own transaction undoes, so only the others are noted."""
        if self.keeps_changes or self.truncated or not self.table.key:
            return self
        names = self.table.names
        old = batch.take(batch.has_old)
        new = batch.take(batch.has_new)
        marks = pa.concat_arrays([old.marks, new.marks])
        images = Rows.concat([old.old.select(names), new.new.select(names)]).with_cells({_MARK: marks})
        image = codes(images.encode([*names, _MARK]))
        balance = np.bincount(image, np.repeat([-1, 1], [len(old), len(new)]))
        lasts = balance[image] != 0
        return replace(
            self, committed=(*self.committed, (images.select(self.identity).take(lasts), marks.filter(lasts)))
        )

    def undone(self, through: str) -> Rows:
        """The keys that were changed by this mark, and for which netting has written nothing."""
        changed = [keys.take(as_mask(pc.less_equal(marks, through))) for keys, marks in self.committed]
        keys = distinct(Rows.concat([Rows.from_tuples(self.identity, []), *changed]), self.identity)
        return keys.take(~is_among(keys, self.survivors or (), self.identity))

    def after_netting(self, written: Batch) -> "Touched":
        """`written` is what is left of changes that `after` has already been given."""
        old = written.old.select(self.identity).take(written.has_old)
        new = written.new.select(self.identity).take(written.has_new)
        return replace(self, survivors=(*(self.survivors or ()), old, new))

    def cancelled_out(self, differences: Batch) -> Rows:
        """The keys of those differences that `still_due` leaves to the stream, although it wrote nothing for them."""
        keys = keys_of(differences, self.identity)
        is_settled = is_among(keys, self.settled, self.identity)
        return keys.take(is_settled & ~is_among(keys, self.survivors or (), self.identity))

    def still_due(self, differences: Batch) -> Batch:
        """Those of a step's differences that are as true now as when it read them."""
        if self.truncated:
            return differences.take(np.arange(0))
        keys = keys_of(differences, self.identity)
        differences = differences.take(~is_among(keys, [*self.settled, *self.uncertain], self.identity))
        return self._with_logged_cells(differences) if self.partial and len(differences) else differences

    def _with_logged_cells(self, differences: Batch) -> Batch:
        """Takes each cell that the log has given since from the log, and keeps the row only if it still differs."""
        names = self.table.names
        latest = fold(Batch.concat(self.partial), self.identity, names).new
        places = pc.index_in(keys_of(differences, self.identity).encode(self.identity), latest.encode(self.identity))
        updated = as_mask(places.is_valid())
        logged = Rows.concat([latest, Rows(1)]).take(places.fill_null(len(latest)).to_numpy())
        new = logged.filled_from(differences.new, names)
        old = logged.filled_from(differences.old, names)
        agrees = differences.is_op(Op.UPDATE) & ~new.differs(old, names)
        # A row that the log has just updated exists, whatever the reading of the source saw.
        needless = updated & (agrees | differences.is_op(Op.DELETE))
        return replace(differences, new=new, old=old).take(~needless)

    def to_read_again(self, only: Rows | None) -> Rows:
        """The uncertain keys. A step that was itself for `only` some values of a keyless table keeps to those."""
        keys = Rows.concat([Rows.from_tuples(self.identity, []), *self.uncertain])
        if only is not None and not self.table.key:
            keys = keys.take(is_among(keys, [only], self.identity))
        return distinct(keys, self.identity)


def without_idle_updates(batch: Batch, table: Destination) -> Batch:
    """Leaves out the updates that change none of the target's columns."""
    return batch.take(~batch.is_op(Op.UPDATE) | batch.old.differs(batch.new, table.names))


def with_passing_keys_deleted(batch: Batch, table: Destination) -> Batch:
    """A mirror writes nothing for a key that comes and goes, but one that is in doubt may have a row under that key."""
    if not batch.has_old.any():
        return batch
    events = KeyEvents.of(batch, table.key)
    came = ~events.is_old[events.first]
    went = events.is_old[events.last]
    deletes = batch.take(events.row[events.last][came & went])
    if not len(deletes):
        return batch
    return Batch.concat([replace(deletes, ops=np.full(len(deletes), Op.DELETE, np.uint8)), batch])
