"""Takes the values of protected columns out of a table's state, before a target stores it."""

import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from tailrace.model.checkpoint import TableState
from tailrace.model.lineage import Lineage
from tailrace.model.schema import Table
from tailrace.model.scope import Scope


def for_storage(state: TableState, lineage: Lineage | None) -> TableState:
    """Returns the state as a target may hold it.

    Columns' defaults are left out, since they are the values of old rows. So are partitions' bounds.
    """
    hidden = lineage.origins.keys() - _sent_unmasked(state) if lineage else set()
    archived = tuple(replace(each, scope=_without_values(each.scope, hidden)) for each in state.archived)
    source = state.source
    if source and lineage and lineage.origins:
        source = _without_row_values(source, hidden)
    load = state.load
    if load and lineage and lineage.origins:
        load = replace(load, table=_without_row_values(load.table, hidden))
    looked_up = state.looked_up
    if looked_up:
        tables = tuple(_without_row_values(table, table.layout) for table in looked_up.tables)
        looked_up = replace(looked_up, tables=tables)
    return replace(state, source=source, lineage=lineage, load=load, looked_up=looked_up, archived=archived)


def _sent_unmasked(state: TableState) -> set[str]:
    """Lists the source's columns whose values this target has anyway, although another may not."""
    withheld = state.withheld
    if not withheld or not state.source or not state.destination:
        return set()
    ids = {column.id for column in state.destination.columns if column.name not in withheld.masks}
    return {column.name for column in state.source.columns if column.id is not None and column.id in ids}


def _without_row_values(table: Table, hidden: Collection[str]) -> Table:
    bounds = {part: tuple(_without_values(each, hidden) for each in scopes) for part, scopes in table.bounds.items()}
    facts = _without_fills(table.fingerprint)
    if partitioning := facts.get("partitioning"):
        facts["partitioning"] = _without_bounds(partitioning, hidden)
    return replace(table, fingerprint=facts, bounds=bounds)


def _without_bounds(partitioning: dict[str, Any], hidden: Collection[str]) -> dict[str, Any]:
    """MySQL spells the bounds of all columns as one text, so they all go if its expression names a hidden column."""
    expression = partitioning["expression"].replace("``", "`")
    if not any(re.search(rf"(?<!\w){re.escape(name)}(?!\w)", expression, re.IGNORECASE) for name in hidden):
        return partitioning
    partitions = [[name, None, subpartitions] for name, _, subpartitions in partitioning["partitions"]]
    return partitioning | {"partitions": partitions}


def _without_values(scope: Scope, hidden: Collection[str]) -> Scope:
    """The scope then holds more rows, but the target could not find rows by such a column in any case."""
    return scope.as_far_as({name: name for name in scope.columns if name not in hidden})


def _without_fills(facts: dict[str, Any]) -> dict[str, Any]:
    kept = dict(facts)
    for key, value in facts.items():
        if isinstance(value, dict):
            kept[key] = dict.fromkeys(value) if key == "fills" else _without_fills(value)
    return kept
