"""Keeps a partitioned table's partitions on the target in line with the source's.

The log is behind the catalog, and may still hold rows of a partition that the source has dropped or detached. So the
target keeps such a partition under another name, until the cutover or until a new one needs its bounds.
"""

from collections.abc import Sequence
from functools import partial

from tailrace.drivers.postgres.arrays import run
from tailrace.drivers.postgres.connection import literal, quote
from tailrace.migration.postgres.catalog import Relation
from tailrace.migration.postgres.restorer import Restorer, attempt
from tailrace.model.errors import TableError
from tailrace.model.schema import TableName

_FORMER = "tailrace_former_"


def is_former(table: TableName) -> bool:
    return table.name.startswith(_FORMER)


def follow_partitions(restorer: Restorer, root: TableName) -> bool:
    """Returns whether it changed anything. The table itself must exist."""
    wanted = {r.name: r for r in restorer.blueprint.relations if r.root == root and r.bound}
    present = [r for r in restorer.catalog.relations.values() if r.root == root and r.bound]
    formers = [r for r in present if not is_former(r.name) and not _is_alike(r, wanted.get(r.name))]
    # A partition of a former one is former too.
    formers += [r for r in present if r not in formers and any(r.parents[0] == former.name for former in formers)]
    staying = {relation.name for relation in present if relation not in formers}
    missing = {relation.label: relation for name, relation in wanted.items() if name not in staying}
    if not formers and not missing:
        return False
    with restorer.transaction():
        for relation in formers:
            _set_aside(restorer, relation)
        restorer.look_again()
        for item in restorer.blueprint.with_needs(restorer.blueprint.items[label] for label in missing):
            if item.label in missing:
                _add(restorer, missing[item.label])
            elif not restorer.exists(item.label):
                restorer.make(item)
    restorer.look_again()
    return True


def _is_alike(present: Relation, wanted: Relation | None) -> bool:
    if wanted is None:
        return False
    return (present.parents, present.bound, present.kind) == (wanted.parents, wanted.bound, wanted.kind)


def _set_aside(restorer: Restorer, relation: Relation) -> None:
    """Frees its name and those of its indexes, for the table that a detached partition becomes."""
    query = "SELECT indexrelid::regclass::text, indexrelid FROM pg_index WHERE indrelid = %s"
    for index, oid in restorer.connection.execute(query, [relation.oid]).fetchall():
        restorer.execute(f"ALTER INDEX {index} RENAME TO {_FORMER}{oid}")
    restorer.execute(f"ALTER TABLE {relation.quoted} RENAME TO {_FORMER}{relation.oid}")
    restorer.forget(relation.label)


def _add(restorer: Restorer, relation: Relation) -> None:
    item = restorer.blueprint.items[relation.label]
    if restorer.exists(item.label):
        if item.label not in restorer.made:
            raise TableError(f"The target has a table {relation.name} already.", "Rename or drop it there.")
        # The source has attached a table that we had copied. A mend of its bounds brings its rows again.
        restorer.drop(restorer.made[item.label])
    if attempt(partial(restorer.make, item)):
        _add_by_moving_rows(restorer, relation)


def _add_by_moving_rows(restorer: Restorer, relation: Relation) -> None:
    """The default partition or a former one has its bounds, and hands over the rows that lie within them."""
    restorer.look_again()
    parent = quote(*relation.parents[0])
    siblings = [r for r in restorer.catalog.relations.values() if r.bound and r.parents == relation.parents]
    donors = [r for r in siblings if is_former(r.name) or r.bound == "DEFAULT"]
    # A foreign key would keep the rows from moving. It is built again later.
    root = restorer.catalog.relations[relation.root].label
    for item in list(restorer.made.values()):
        if item.kind == "FK CONSTRAINT" and root in item.needs:
            restorer.drop(item)
    # After a cutover the table may have triggers. A role that may not silence them cannot stream into it either.
    attempt(partial(restorer.execute, "SET LOCAL session_replication_role = replica"))
    for donor in donors:
        restorer.execute(f"ALTER TABLE {parent} DETACH PARTITION {donor.quoted}")
    newcomers = [r for r in restorer.blueprint.relations if r.bound and r.root == relation.root]
    for newcomer in newcomers:
        if not restorer.exists(newcomer.label):
            restorer.make(restorer.blueprint.items[newcomer.label])
    _move_fitting_rows(restorer, relation.parents[0], donors)
    _attach_again(restorer, relation.parents[0], donors)


def _move_fitting_rows(restorer: Restorer, parent: TableName, donors: Sequence[Relation]) -> None:
    tree = f"pg_partition_tree({literal(quote(*parent))})"
    query = f"SELECT coalesce(pg_get_partition_constraintdef(relid), 'true') FROM {tree} WHERE isleaf"
    fits = " OR ".join(f"({condition})" for (condition,) in run(restorer.connection, query)) or "false"
    for donor in donors:
        _move_rows(restorer, donor, quote(*parent), fits)


def _attach_again(restorer: Restorer, parent: TableName, donors: Sequence[Relation]) -> None:
    """No row is dropped with a former partition, since `on_partition_drop: keep` may have kept it."""
    attaching = f"ALTER TABLE {quote(*parent)} ATTACH PARTITION"
    default = next((donor for donor in donors if donor.bound == "DEFAULT"), None)
    source_has_default = default is not None and not is_former(default.name)
    for donor in donors:
        if donor.bound == "DEFAULT":
            continue
        if not source_has_default:
            overlap = attempt(partial(restorer.execute, f"{attaching} {donor.quoted} {donor.bound}"))
            if overlap is None:
                continue
        if default:
            _move_rows(restorer, donor, default.quoted, "true")
        elif restorer.has_rows(donor.name):
            # Only a default partition can hold what is left of its bounds, so it becomes that.
            default = donor
            continue
        restorer.execute(f"DROP TABLE {donor.quoted}")
    if default is None:
        return
    attach_default = partial(restorer.execute, f"{attaching} {default.quoted} DEFAULT")
    if source_has_default or restorer.has_rows(default.name):
        attach_default()
    elif attempt(attach_default):
        # The source has a new default partition, which has taken all of its rows.
        restorer.execute(f"DROP TABLE {default.quoted}")


def _move_rows(restorer: Restorer, donor: Relation, receiver: str, condition: str) -> None:
    columns = ", ".join(column.quoted for column in donor.columns if not column.generated)
    taken = f"WITH taken AS (DELETE FROM {donor.quoted} WHERE {condition} RETURNING {columns})"
    restorer.execute(f"{taken} INSERT INTO {receiver} ({columns}) OVERRIDING SYSTEM VALUE SELECT {columns} FROM taken")
