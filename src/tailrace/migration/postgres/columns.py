"""Alters a table that has its rows to what the source's migrations have made of it since it was created."""

from collections.abc import Iterator, Sequence

from tailrace.drivers.postgres.connection import quote
from tailrace.migration.postgres.catalog import ColumnFacts, Relation

_REPLICA_IDENTITIES = {"d": "DEFAULT", "f": "FULL", "n": "NOTHING"}
_SET_ASIDE = "tailrace_moving"


def table_alterations(wanted: Relation, present: Relation) -> Iterator[tuple[str, list[str]]]:
    """Gives each thing to alter but the columns' order, and the statements that do it in one transaction."""
    table = f"ALTER TABLE {wanted.quoted}"
    alone = f"ALTER TABLE ONLY {wanted.quoted}"
    columns = {column.name: column for column in present.columns}
    for column in wanted.columns:
        found = columns.get(column.name)
        if found is None:
            continue
        what = f"{wanted.quoted}.{column.quoted}"
        altering = f"ALTER COLUMN {column.quoted}"
        if (column.type, column.collation) != (found.type, found.collation) and not column.inherited:
            yield f"the type of {what}", [f"{table} {altering} TYPE {column.type}{column.collation}"]
        if column.not_null != found.not_null:
            yield f"NOT NULL of {what}", [f"{table} {altering} {'SET' if column.not_null else 'DROP'} NOT NULL"]
        if column.default != found.default and not column.generated:
            change = "DROP DEFAULT" if column.default is None else f"SET DEFAULT {column.default}"
            yield f"the default of {what}", [f"{alone} {altering} {change}"]
    settings = []
    if surplus := [option.partition("=")[0] for option in present.options if option not in wanted.options]:
        settings.append(f"{alone} RESET ({', '.join(surplus)})")
    if wanted.options and wanted.options != present.options:
        settings.append(f"{alone} SET ({', '.join(wanted.options)})")
    if wanted.replica_identity != present.replica_identity and wanted.replica_identity in _REPLICA_IDENTITIES:
        settings.append(f"{alone} REPLICA IDENTITY {_REPLICA_IDENTITIES[wanted.replica_identity]}")
    if present.forces_security and not wanted.forces_security:
        settings.append(f"{alone} NO FORCE ROW LEVEL SECURITY")
    if not wanted.bound:
        for parent in present.parents:
            if parent not in wanted.parents:
                settings.append(f"{table} NO INHERIT {quote(*parent)}")
        settings += [f"{table} INHERIT {quote(*parent)}" for parent in wanted.parents if parent not in present.parents]
    if settings:
        yield f"the settings of {wanted.quoted}", settings


def _misplaced(wanted: Relation, present: Relation) -> Sequence[ColumnFacts]:
    """Returns the columns from the first that is out of order, or is plain on the target and should be generated.

    A column cannot be moved or given an expression, so it has to be added anew, and so do those after it.
    """
    if wanted.parents:
        return []
    columns = {column.name: column for column in present.columns}
    number = 0
    for place, column in enumerate(wanted.columns):
        found = columns.get(column.name)
        if found is None:
            continue
        if found.number < number or (column.generated and not found.generated):
            return [later for later in wanted.columns[place:] if later.name in columns]
        number = found.number
    return []


def column_placing(wanted: Relation, present: Relation) -> list[str]:
    """Returns the statements that add the misplaced columns anew. The indexes and constraints on those are dropped."""
    table = f"ALTER TABLE {wanted.quoted}"
    misplaced = _misplaced(wanted, present)
    statements = [f"{table} DROP COLUMN {column.quoted}" for column in misplaced if column.generated]
    for column in misplaced:
        adding = f"{table} ADD COLUMN {column.quoted} {column.type}{column.collation}"
        if column.generated:
            statements.append(f"{adding} GENERATED ALWAYS AS ({column.default}) {column.generated}")
            continue
        # Unlike an UPDATE, a change of type sets off no trigger and leaves no dead rows.
        statements += [
            f"{table} RENAME COLUMN {column.quoted} TO {_SET_ASIDE}",
            adding,
            f"{table} ALTER COLUMN {column.quoted} TYPE {column.type}{column.collation} USING {_SET_ASIDE}",
            f"{table} DROP COLUMN {_SET_ASIDE}",
        ]
    return statements
