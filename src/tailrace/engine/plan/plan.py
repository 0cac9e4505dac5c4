"""What the task file means for the source's tables as they are now."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain

from tailrace.engine.plan.protection import Lineages
from tailrace.engine.plan.rings import Loops
from tailrace.model.checkpoint import Checkpoint
from tailrace.model.connector import engine_of
from tailrace.model.errors import Problem
from tailrace.model.names import match_tables, suggest
from tailrace.model.position import Position
from tailrace.model.schema import Table, TableName
from tailrace.model.settings import TaskSettings
from tailrace.model.source import Need
from tailrace.model.store import Trail
from tailrace.model.target import Target
from tailrace.shape.masks import column_matches, covers_table
from tailrace.shape.recipe import Recipe
from tailrace.shape.shape import Shape

_SHORTEST_SECRET = 16


@dataclass(frozen=True)
class Planned:
    """One table on one target."""

    table: Table
    recipe: Recipe
    shape: Shape | None
    problems: tuple[Problem, ...] = ()
    """These keep the table from being replicated."""
    trails: tuple[Trail, ...] = ()
    """See `TableState.trails`."""


@dataclass(frozen=True)
class Plan:
    """The plan says how each source table is written to each target. `building.build_plan` makes it."""

    settings: TaskSettings
    catalog: dict[TableName, Table]
    targets: dict[str, dict[str, Planned]]
    """The keys are the target's name, then the source table's. A table's further entries end in `as NAME`."""
    unmatched: dict[str, list[str]]
    """For each target, these entries match no table."""
    source_problems: tuple[Problem, ...] = ()
    head: Position | None = None
    """At this position the tables were as `catalog` has them, but for the `unsettled` ones."""
    unsettled: frozenset[TableName] = field(default_factory=frozenset)
    messages: Table | None = None
    """Two-way replication sends its messages through this table."""
    lineages: Lineages = field(default_factory=dict)
    """This is empty for a task that has never held a column back."""
    loops: Loops = field(default_factory=Loops)
    loops_version: int = 0
    """The plan was built from this `Loops.version`."""

    def is_current(self, targets: Mapping[str, Target]) -> bool:
        """Says whether the plan reflects all that is known of the servers and of the tasks that feed the source."""
        self.loops.survey(targets.values())
        return self.loops.version == self.loops_version

    def same_engine(self, target: str) -> bool:
        source_engine = engine_of("source", self.settings.source.url)
        target_engine = engine_of("target", self.settings.targets[target].url)
        return source_engine == target_engine

    @property
    def planned(self) -> Iterator[Planned]:
        return (planned for tables in self.targets.values() for planned in tables.values())

    @property
    def needs(self) -> list[Need]:
        """Returns what all the targets together need of each source table."""
        merged = {}
        if self.messages:
            merged[self.messages.id] = Need(self.messages, self.messages.layout)
        for planned in self.planned:
            if not planned.shape:
                continue
            for need in planned.shape.needs:
                earlier = merged.get(need.table.id, need)
                merged[need.table.id] = Need(
                    table=need.table,
                    columns=tuple(dict.fromkeys([*earlier.columns, *need.columns])),
                    whole_before=earlier.whole_before or need.whole_before,
                    prefers_whole=earlier.prefers_whole or need.prefers_whole,
                    key=earlier.key or need.key,
                    unseen=earlier.unseen and need.unseen,
                )
        return list(merged.values())

    @property
    def problems(self) -> list[Problem]:
        of_tables = (problem for planned in self.planned for problem in planned.problems)
        return list(dict.fromkeys([*self.source_problems, *of_tables, *self.rule_warnings]))

    @cached_property
    def rule_warnings(self) -> list[Problem]:
        """Warns of rules under `protect` that probably do less than the user meant."""
        warnings = []
        for rule in self.settings.protect:
            tables = [table for table in self.catalog.values() if covers_table(rule, table.name)]
            columns = {name for table in tables for name in table.layout}
            for planned in self.planned:
                if planned.shape and covers_table(rule, planned.table.name):
                    columns.update(planned.shape.names, planned.shape.names.values())
            for text in rule.tables:
                if not match_tables(text, self.catalog):
                    fix = suggest(text, self.catalog) or "Check its spelling."
                    warnings.append(Problem(f"`protect`: no table matches {text}.", fix, warning=True))
            for text in rule.columns:
                if tables and not any(column_matches(text, name) for name in columns):
                    fix = suggest(text, columns) or "Check its spelling."
                    warnings.append(Problem(f"`protect`: no column matches {text}.", fix, warning=True))
            if rule.secret and len(rule.secret) < _SHORTEST_SECRET:
                message = f"`protect`: a secret of under {_SHORTEST_SECRET} characters can be guessed."
                warnings.append(Problem(message, "`openssl rand -hex 32` makes a good one.", warning=True))
        return list(dict.fromkeys(warnings))

    def with_problems(self, problems: Sequence[Problem]) -> "Plan":
        """Returns the plan with the problems that the source has found, each attached to the tables it blocks."""
        blocking = defaultdict(list)
        for problem in problems:
            if not problem.warning:
                blocking[problem.table].append(problem)

        def marked(planned: Planned) -> Planned:
            needs = planned.shape.needs if planned.shape else ()
            found = tuple(problem for need in needs for problem in blocking.get(str(need.table.name), ()))
            return replace(planned, problems=found) if found else planned

        targets = {}
        for target, tables in self.targets.items():
            targets[target] = {label: marked(planned) for label, planned in tables.items()}
        return replace(self, targets=targets, source_problems=tuple(problems))

    def mistyped(self, checkpoints: Mapping[str, Checkpoint], awaited: Collection[TableName]) -> list[Problem]:
        """Returns a problem for each entry that matches no table that is there, awaited, or stored by a target."""
        known = set(awaited)
        for checkpoint in checkpoints.values():
            known.update(state.source.name for state in checkpoint.tables.values() if state.source)
        problems = []
        for text in dict.fromkeys(chain.from_iterable(self.unmatched.values())):
            if match_tables(text, known):
                continue
            if text == "*" and not self.catalog:
                problems.append(Problem("The source has no tables.", "Check the database in its URL."))
            else:
                problems.append(Problem(f"No table of the source matches {text}.", self._hint(text)))
        return problems

    def _hint(self, text: str) -> str:
        if match_tables(text, self.catalog):
            return "`exclude` leaves out all that do."
        return suggest(text, self.catalog) or "Check its spelling under `tables`."
