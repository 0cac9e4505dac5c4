"""What the wizard and the API learn about a task that is not saved yet. Only reads."""

import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from tailrace.engine.plan.building import build_plan
from tailrace.engine.plan.plan import Plan
from tailrace.engine.plan.preflight import refusal
from tailrace.engine.plan.selection import Selection
from tailrace.model.batch import Rows
from tailrace.model.errors import Problem, TailraceError, UsageError
from tailrace.model.names import match_tables, suggest
from tailrace.model.schema import Table
from tailrace.model.settings import TableSettings, TaskSettings
from tailrace.model.source import Part, Snapshot, Source
from tailrace.operations.check.check import check
from tailrace.shape.shape import Outcome, Shape
from tailrace.task_connectors import create_source, create_target

_SAMPLED = 1000
_SHOWN = 20
_CELL_LENGTH = 200
_TRIAL_SECONDS = 20


def survey(settings: TaskSettings) -> dict[str, Any]:
    """The source's tables, and the error of each end that cannot be reached."""
    found: dict[str, Any] = {"tables": [], "source_error": "", "target_errors": {}}
    try:
        with closing(create_source(settings)) as source:
            found["tables"] = [_describe(table) for table in sorted(source.tables(), key=lambda table: table.name)]
    except TailraceError as error:
        found["source_error"] = str(error)
    for name in settings.targets:
        try:
            with closing(create_target(settings, name)) as target:
                target.peek()
        except TailraceError as error:
            found["target_errors"][name] = str(error)
    return found


def mistyped_tables(settings: TaskSettings, earlier: TaskSettings) -> list[str]:
    """Says which of the entries that an edit adds under `tables` match no table of the source."""
    added = sorted(_listed(settings) - _listed(earlier))
    if not added:
        return []
    with closing(create_source(settings)) as source:
        names = {table.name for table in source.tables()}
    missing = [text for text in added if not match_tables(text, names)]
    return [f"No table of the source matches {text}. {suggest(text, names)}".strip() for text in missing]


def _listed(settings: TaskSettings) -> set[str]:
    lists = [settings.tables, *(target.tables for target in settings.targets.values())]
    return {entry.name for entries in lists for entry in entries or ()}


def _describe(table: Table) -> dict[str, Any]:
    columns = [{"name": column.name, "type": str(column.type)} for column in table.columns]
    names = {"name": str(table.name), "parts": list(table.name)}
    return names | {"key": table.key, "estimated_rows": table.estimated_rows, "columns": columns}


class _Sample(Snapshot):
    """The first rows of the shape's own table. Those that it looks up are whole."""

    def __init__(self, snapshot: Snapshot, shape: Shape) -> None:
        self._snapshot = snapshot
        self._shape = shape
        self.position = snapshot.position

    def parts(self, table: Table, columns: Sequence[str]) -> Sequence[Part]:
        parts = self._snapshot.parts(table, columns)
        if columns is not self._shape.need.columns:
            return parts
        rows = next((rows for part in parts for rows in part() if len(rows)), None)
        return [lambda: iter([rows.take(np.arange(min(len(rows), _SAMPLED)))] if rows else [])]

    def close(self) -> None:
        """The snapshot is its opener's to close."""


def _plan(settings: TaskSettings, source: Source) -> Plan:
    tables = source.chosen_tables(Selection(settings).choose)
    return build_plan(settings, tables, {name: create_target(settings, name) for name in settings.targets}, None)


def _first_rows(snapshot: Snapshot, shape: Shape) -> tuple[list[Rows], list[Outcome]]:
    outcomes: list[Outcome] = []
    parts = shape.read(_Sample(snapshot, shape), outcomes)[0]
    return [rows for part in parts for rows in part()], outcomes


def _bad_rows(settings: TaskSettings, table: str, outcomes: Sequence[Outcome]) -> Problem | None:
    rejected = [rejection for outcome in outcomes for rejection in outcome.rejected]
    if not rejected:
        return None
    kept = sum(outcome.counts.read - outcome.counts.filtered for outcome in outcomes)
    message = f"{len(rejected):,} of the first {kept:,} rows cannot be shaped. One is in {rejected[0]}"
    if settings.on_bad_row != "quarantine":
        return Problem(message, "Correct the shape or the rows, or choose `quarantine` for bad rows.", table=table)
    if len(rejected) < kept:
        return Problem(message, "They will be quarantined.", table=table, warning=True)
    return Problem(message, "All would be quarantined. Correct the shape.", table=table)


def check_with_rows(settings: TaskSettings) -> dict[str, object]:
    """`check` reads no rows, so it cannot see a cast that they fail."""
    findings = check(settings)
    if findings.ready:
        findings = replace(findings, problems=[*_try_shapes(settings), *findings.problems])
    return findings.as_dict()


def _try_shapes(settings: TaskSettings) -> list[Problem]:
    """Only tables with expressions are read, and only for as long as a person would wait."""
    deadline = time.monotonic() + _TRIAL_SECONDS
    problems = []
    with closing(create_source(settings)) as source:
        shapes = [each.shape for each in _plan(settings, source).planned if each.shape and _computes(each.recipe.entry)]
        if not shapes:
            return []
        with closing(source.glance()) as snapshot:
            for shape in shapes:
                table = str(shape.need.table.name)
                if time.monotonic() > deadline:
                    problems.append(Problem(f"There was no time to try the rows of {table} onwards.", warning=True))
                    break
                if problem := _bad_rows(settings, table, _first_rows(snapshot, shape)[1]):
                    problems.append(problem)
    # Several targets may take a table in the same shape.
    return list(dict.fromkeys(problems))


def _computes(entry: TableSettings) -> bool:
    return bool(entry.cast or entry.derive or entry.where)


def preview(settings: TaskSettings, table: str) -> dict[str, Any]:
    """A table's first rows, as the first target that takes it would get them."""
    with closing(create_source(settings)) as source:
        plan = _plan(settings, source)
        planned = next((planned for planned in plan.planned if str(planned.table.name) == table), None)
        if not planned:
            raise UsageError(f"The task has no table {table}.")
        if not (shape := planned.shape):
            raise refusal(planned.problems)
        with closing(source.glance()) as snapshot:
            pieces, outcomes = _first_rows(snapshot, shape)
    problem = _bad_rows(settings, table, outcomes)
    names = shape.destination.names
    rows = [piece.row(index, names) for piece in pieces for index in range(min(len(piece), _SHOWN))]
    return {
        "destination": str(shape.destination.name),
        "columns": [{"name": column.name, "type": str(column.type)} for column in shape.destination.columns],
        "rows": [[_cut(row.get(name)) for name in names] for row in rows],
        "sampled": sum(outcome.counts.read for outcome in outcomes),
        "filtered": sum(outcome.counts.filtered for outcome in outcomes),
        "bad_rows": problem and {"text": str(problem), "warning": problem.warning},
    }


def _cut(value: str | None) -> str | None:
    return f"{value[:_CELL_LENGTH]}…" if value and len(value) > _CELL_LENGTH else value
