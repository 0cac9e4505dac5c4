"""The columns and key that a destination gets on a warehouse, and whether a table there suits it."""

import re
from dataclasses import replace

from tailrace.model.destination import Destination, Mode
from tailrace.model.errors import Problem
from tailrace.model.schema import TEXT, Column, Kind, Type
from tailrace.targets.sql import catalog
from tailrace.targets.warehouse.dialect import Listing, Warehouse

ROW = "_row"
"""The key of a table that has none, on a warehouse that writes rows only by key."""


def unique_key(warehouse: Warehouse, table: Destination) -> tuple[str, ...]:
    """Empty if the table has none, and needs none."""
    origin = (table.origin_column,) if table.origin_column else ()
    if table.key and table.mode in (Mode.MIRROR, Mode.SOFT_DELETE):
        return (*table.key, *origin)
    if warehouse.transactional:
        return ()
    if table.mode is Mode.CHANGES:
        return ("_seq", *origin)
    return (ROW,) if warehouse.stores_by_key else ()


def columns_of(warehouse: Warehouse, table: Destination) -> tuple[Column, ...]:
    return (*table.all_columns, *([Column(ROW, TEXT)] if unique_key(warehouse, table) == (ROW,) else []))


def planned(warehouse: Warehouse, table: Destination) -> tuple[dict[str, Type], list[str]]:
    """The columns and the key to create it with."""
    columns = {warehouse.spell(c.name): warehouse.types.stored(c.type) for c in columns_of(warehouse, table)}
    return columns, list(map(warehouse.spell, unique_key(warehouse, table)))


def name_problems(warehouse: Warehouse, table: Destination) -> list[Problem]:
    title, columns = warehouse.title, columns_of(warehouse, table)
    problems = catalog.name_problems(
        warehouse, replace(table, columns=table.columns + columns[len(table.all_columns) :])
    )
    rules = [(part, warehouse.bad_in_table) for part in warehouse.place(table.name)]
    for name, pattern in rules + [(column.name, warehouse.bad_in_column) for column in columns]:
        if found := re.search(pattern, name):
            message = f"{table.name}: {title} does not allow {found[0]!r} in the name {name}."
            fix = "Give it another name with `as` or `rename` in the task file."
            problems.append(Problem(message, fix, table=str(table.name)))
    for column in table.columns if warehouse.stores_by_key else ():
        if column.name in unique_key(warehouse, table) and column.type.kind is Kind.FLOAT:
            message = f"{table.name}: {title} cannot have the floating-point column {column.name} in a key."
            problems.append(Problem(message, "`cast` it to text in the task file.", table=str(table.name)))
    return problems


def column_problems(warehouse: Warehouse, table: Destination, listing: Listing) -> list[Problem]:
    """What keeps a table that exists from holding the destination's rows exactly."""
    problems, where, types = [], str(table.name), warehouse.types
    for column in columns_of(warehouse, table):
        found, wanted = listing.get(warehouse.fold(column.name)), types.stored(column.type)
        if found is None:
            statement = warehouse.add_column(table.name, warehouse.spell(column.name), wanted)
            message = f"{where} on the target has no column {column.name}."
            problems.append(Problem(message, "Add it, or `exclude` it in the task file.", (f"{statement};",), where))
        elif found.type is None or ((meant := types.meant(found.type, wanted)) != wanted and meant.rounds(column.type)):
            message = f"{where}: column {column.name} is {found.declared} on the target and could alter {column.type}."
            problems.append(Problem(message, f"Make it {types.name(wanted)}, or `cast` it.", table=where))
    return problems


def key_problems(warehouse: Warehouse, table: Destination) -> list[Problem]:
    fault = warehouse.key_fault(table.name, planned(warehouse, table)[1])
    fix = "Drop or rename that table, and let the task create it."
    return [Problem(f"{table.name} on the target {fault}.", fix, table=str(table.name))] if fault else []
