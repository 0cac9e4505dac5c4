"""Turns what a step found into what a cycle writes, given the keys that the stream has touched since."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tailrace.engine.mend.resend import doubted_keys, whole_table
from tailrace.engine.mend.step import StepOrder, StepResult
from tailrace.engine.mend.touched import Touched
from tailrace.engine.tables.doubts import scope_of_keys
from tailrace.model.batch import Batch, Rows
from tailrace.model.checkpoint import Rejection
from tailrace.model.row_sets import is_among
from tailrace.model.scope import Doubt


@dataclass(frozen=True)
class MendWork:
    """What one cycle writes of a step's result, after the cycle's logged changes."""

    order: StepOrder
    result: StepResult
    first: int
    end: int
    """It takes the result's batches from `first` up to this one."""

    @property
    def name(self) -> str:
        return self.order.route.name

    @property
    def is_last(self) -> bool:
        return self.end == len(self.result.batches)

    @property
    def rejected(self) -> Sequence[Rejection]:
        return self.result.rejected if self.first == 0 else ()

    def changes(self, touched: Touched) -> Iterator[Batch]:
        batches = (read_batch() for read_batch in self.result.batches[self.first : self.end])
        if self.order.sends_whole_table:
            shape = self.order.route.shape
            netted_by = shape.compared if shape.rekeyed else ()
            return whole_table(touched.table, batches, self.result.through, touched.changes, netted_by)
        return map(touched.still_due, batches)

    def cancelled_out(self, touched: Touched) -> Rows:
        """The keys that may be wrong, and whose changes netting has kept from the target since."""
        is_by_key = touched.table.key and not self.order.sends_whole_table and not self.order.route.shape.aggregate
        if touched.survivors is None or not is_by_key:
            return Rows(0)
        batches = self.result.batches[self.first : self.end]
        found = [touched.cancelled_out(read_batch()) for read_batch in batches]
        return Rows.concat([Rows(0), *found, self._read_in_passing(touched)])

    def _read_in_passing(self, touched: Touched) -> Rows:
        """A wrong row looks right to a step that reads the source between a change and its undoing."""
        if not self.is_last:
            return Rows(0)
        shape = self.order.route.shape
        keys = touched.undone(self.result.through)
        # The next step must have fewer rows to read than this one, or the mend of a busy table would never end.
        if (doubted := doubted_keys(self.order.doubt, shape)) is not None:
            keys = keys.take(is_among(keys, [doubted], touched.identity))
        return Rows(0) if scope_of_keys(keys, shape).is_whole_table else keys

    def to_count_again(self, touched: Touched) -> Rows | None:
        """Of a keyless table, the rows that changed while the step was reading."""
        if touched.table.key or self.order.sends_whole_table or self.order.route.shape.aggregate:
            return None
        rows = touched.to_read_again(self.order.only)
        return rows if len(rows) else None

    def leaves(self, touched: Touched) -> Doubt | None:
        """What is left of the doubt once this has been written."""
        doubt = self.order.doubt
        if not self.is_last or self.to_count_again(touched) is not None:
            return doubt
        if self.result.mended_below is None:
            return None
        return replace(doubt, mended_below=self.result.mended_below)
