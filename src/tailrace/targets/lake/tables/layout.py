"""The columns that a Delta or Iceberg table gets from an evolution, and its old rows in those columns."""

from dataclasses import dataclass, replace
from itertools import count

import pyarrow as pa

from tailrace.model.batch import constant
from tailrace.model.destination import Evolution
from tailrace.model.errors import TableError
from tailrace.model.partitioning import PartitionBy
from tailrace.targets.lake.journal import StoredColumn
from tailrace.targets.lake.tables.snapshot import FOREIGN, Snapshot
from tailrace.targets.lake.values import parse, spell, stored_type


@dataclass(frozen=True)
class Layout:
    evolution: Evolution
    columns: tuple[StoredColumn, ...]
    origins: dict[str, StoredColumn]
    """The columns that the table has now, each under its new name."""
    partition_by: PartitionBy

    @staticmethod
    def plan(evolution: Evolution, snapshot: Snapshot | None, numbered: bool, replacing: bool) -> "Layout":
        """Starts from the columns that the table has, so that a repeated evolution finds nothing to do."""
        present = {column.name: column for column in snapshot.columns} if snapshot else {}
        former_names = {new.name: old.name for old, new in evolution.pairs}
        unused_ids = count(snapshot.last_id + 1 if snapshot else 1)
        columns = []
        origins = {}
        for column in evolution.new.all_columns:
            type_ = stored_type(column.type)
            was = former_names.get(column.name, column.name)
            if was != column.name and {was, column.name} <= present.keys() and not replacing:
                message = f"Column {was} of {evolution.new.name} is now named {column.name}, like one that was kept."
                raise TableError(message, "`rename` it, or write to a new table with `as`.")
            old = present.pop(column.name, None) or present.pop(was, None)
            if old:
                origins[column.name] = old
            if old and old.type == type_:
                id_ = old.id
            elif numbered:
                id_ = next(unused_ids)
            else:
                id_ = None
            columns.append(StoredColumn(column.name, type_, id_))

        # What is left in `present` is not in the new table. It stays unless the evolution removes it.
        removed = set(present) if replacing and not evolution.keep else {column.name for column in evolution.removed}
        renames = {old: new for old, new in evolution.renames.items() if new not in evolution.new.names}
        for old in present.values():
            if old.name not in removed and not (replacing and old.type == FOREIGN):
                kept = replace(old, name=renames.get(old.name, old.name))
                columns.append(kept)
                origins[kept.name] = old
        name = evolution.new.name
        foreign = [old.name for old in origins.values() if old.type == FOREIGN]
        if foreign and not replacing:
            raise TableError(f"Column {foreign[0]} of {name} has a type that Tailrace does not write.")
        if snapshot and not set(snapshot.pinned) <= {column.id for column in columns}:
            fix = "Take the column out of the table's partitioning and sort order."
            raise TableError(f"{name} is partitioned or sorted by a column that must change or go.", fix)
        if snapshot:
            _require_free_names(snapshot, columns)
        return Layout(evolution, tuple(columns), origins, _partition_by(evolution, snapshot, origins))

    def rewrites(self, snapshot: Snapshot) -> bool:
        """Tells whether the present files would read wrongly, or hold an excluded column."""
        if any(old.name in self.evolution.excluded and old not in self.origins.values() for old in snapshot.columns):
            return True
        # A format without ids also has only one partitioning for all its files.
        if self.columns[0].id is None and self.partition_by != snapshot.partitioning.terms:
            return True
        # Without ids, a column is known only by its name.
        if any(old.id is None and old not in self.columns for old in snapshot.columns):
            return True
        for column in self.columns:
            old = self.origins.get(column.name)
            if old and old.type != column.type:
                return True
            # The present files would give a new column as NULL, not as its value for earlier rows.
            if not old and self.evolution.added.get(column.name) is not None:
                return True
        return False

    def convert(self, rows: pa.Table) -> pa.Table:
        """Turns rows with the columns of `origins` into rows with the new columns."""
        values = []
        for column in self.columns:
            old = self.origins.get(column.name)
            if old and old.type == column.type:
                values.append(rows[old.name])
                continue
            added = self.evolution.added.get(column.name)
            texts = spell(rows[old.name].combine_chunks(), old.type) if old else constant(added, rows.num_rows)
            values.append(parse(texts, column.type))
            if values[-1].null_count != texts.null_count:
                raise TableError(
                    f"Column {column.name} of {self.evolution.new.name} has values that do not fit {column.type}.",
                    "`cast` the column to text, or write to a new table with `as`.",
                )
        return pa.table(values, names=[column.name for column in self.columns])


def _require_free_names(snapshot: Snapshot, columns: list[StoredColumn]) -> None:
    """Iceberg's Java library cannot open a table in which a column is named like another's partition field."""
    ids = {column.name: column.id for column in columns}
    for name, source_id in snapshot.partition_fields:
        if ids.get(name, source_id) != source_id:
            raise TableError(
                f"{snapshot.name} has had partitions named {name}, and Iceberg lets no new column take that name.",
                "`rename` the column, or write to a new table with `as`.",
            )


def _partition_by(evolution: Evolution, snapshot: Snapshot | None, origins: dict[str, StoredColumn]) -> PartitionBy:
    """Returns the task's own terms, or else those that the table has, under their columns' new names."""
    table = evolution.new
    names = {column.name for column in table.all_columns}
    # While a column is being set aside, the task's terms can name one that is yet to come.
    if table.partition_by and all(term.column in names for term in table.partition_by):
        return table.partition_by
    new_names = {old.name: name for name, old in origins.items()}
    terms = []
    for term in snapshot.partitioning.terms if snapshot else ():
        if term.column not in new_names:
            message = f"{table.name} is partitioned by {term.column}, which must go."
            raise TableError(message, "Give the table another `partition_by`.")
        terms.append(replace(term, column=new_names[term.column]))
    return tuple(terms)
