"""Tells from two readings of the catalog alone that a table's rows are as they were."""

from tailrace.model.schema import Alteration, Table
from tailrace.sources.mysql.ddl.partitions import keeps_bounds


def harmless(old: Table, new: Table) -> Alteration | None:
    """Only columns were added. Without positions, the statements in the log cannot be asked for more."""
    was = old.fingerprint
    now = new.fingerprint
    before = {column.name: column.type for column in old.columns}
    added = [name for name in new.layout if name not in before]
    if (
        (old.id, old.key, old.primary_key) != (new.id, new.key, new.primary_key)
        or list(before.items()) != [(column.name, column.type) for column in new.columns if column.name in before]
        or (was["engine"], was["computed"]) != (now["engine"], now["computed"])
        or was.get("period_end") != now.get("period_end")
        or not set(was["cascades"]) <= set(now["cascades"])
        or now.get("absence", was.get("absence")) != was.get("absence")
        or not keeps_bounds(was.get("partitioning"), now.get("partitioning"))
        or not set(added) <= now["fills"].keys()
        # A column that comes into view was perhaps only granted, and has had its values all along.
        or (added and old.has_unseen_columns)
    ):
        return None
    lineups = dict.fromkeys(tuple(column.id or 0 for column in table.columns) for table in (old, new))
    return Alteration({name: now["fills"][name] for name in added}, tuple(lineups))
