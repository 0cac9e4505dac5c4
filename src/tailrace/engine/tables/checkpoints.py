"""A target's checkpoint, and the table states that wait to be committed with the next cycle."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

from tailrace.engine.tables.storage import for_storage
from tailrace.model.checkpoint import Checkpoint, CycleRecord, Phase, Rejection, TableState
from tailrace.model.lineage import Lineage
from tailrace.model.store import Trail
from tailrace.model.target import Cycle, Target


class Checkpoints:
    """Only `TableStates` calls `set`."""

    def __init__(self, target: Target, checkpoint: Checkpoint) -> None:
        self.target = target
        self.committed = checkpoint
        self.draft = checkpoint
        """The next checkpoint, but for its tables."""
        self.tables = dict(checkpoint.tables)
        self._changed: set[str] = set()
        self._lineages = {name: state.lineage for name, state in checkpoint.tables.items() if state.lineage}
        self._trails: Mapping[str, tuple[Trail, ...]] | None = None

    @property
    def dirty(self) -> bool:
        return bool(self._changed) or self.draft is not self.committed

    def set(self, name: str, state: TableState) -> None:
        state = self._traced(name, state)
        if self.tables.get(name) != state:
            self.tables[name] = state
            self._changed.add(name)

    def trace(self, trails: Mapping[str, tuple[Trail, ...]]) -> None:
        """From now on each table's state carries these, whoever sets it."""
        self._trails = trails
        for name, state in list(self.tables.items()):
            self.set(name, state)

    def _traced(self, name: str, state: TableState) -> TableState:
        if self._trails is None or state.trails == self._trails.get(name, ()):
            return state
        return replace(state, trails=self._trails.get(name, ()))

    def remember(self, lineages: Iterable[Lineage]) -> None:
        """They are stored with the next commit, even those of tables that this target does not take."""
        for lineage in lineages:
            name = str(lineage.name)
            if self._lineages.get(name) != lineage:
                self._lineages[name] = lineage
                self.tables.setdefault(name, TableState(Phase.REMOVED))
                self._changed.add(name)

    def _lineage(self, name: str) -> Lineage | None:
        """A table's further entries, which have `as NAME` after its name, share the first one's."""
        own = self._lineages.get(name)
        if own and str(own.name) == name:
            return own
        return self._lineages.get(name.rpartition(" as ")[0]) or own

    @contextmanager
    def cycle(self) -> Iterator[Cycle]:
        cycle = self.target.begin(self.draft.cycle_id + 1)
        try:
            yield cycle
        except BaseException:
            cycle.abort()
            raise

    def commit(
        self,
        cycle: Cycle,
        checkpoint: Checkpoint,
        states: Mapping[str, TableState],
        record: CycleRecord | None,
        rejected: Sequence[Rejection] = (),
    ) -> None:
        """`states` are those that hold only if this commit does."""
        states = {name: self._traced(name, state) for name, state in states.items()}
        current = {**self.tables, **states}
        changed = self._changed | set(states)
        stored = {name: for_storage(current[name], self._lineage(name)) for name in changed}
        checkpoint = replace(checkpoint, tables={**self.committed.tables, **stored})
        cycle.commit(checkpoint, changed, record, rejected)
        self.tables.update(states)
        self.committed = checkpoint
        self.draft = checkpoint
        self._changed = set()

    def save(self, record: CycleRecord | None = None) -> None:
        """Commits without rows."""
        with self.cycle() as cycle:
            self.commit(cycle, self.draft, {}, record)
