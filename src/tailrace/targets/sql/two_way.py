"""What two-way replication asks of a SQL target whose engine can lock rows."""

import secrets
from contextlib import suppress
from dataclasses import replace

from tailrace.model.batch import Rows
from tailrace.model.destination import Destination, Evolution
from tailrace.model.errors import BadRow, TableError, Transient
from tailrace.model.position import Position
from tailrace.model.schema import TableName
from tailrace.model.target import Cycle
from tailrace.model.two_way import CONFLICTS, MESSAGES
from tailrace.targets.sql.cycle import SqlCycle
from tailrace.targets.sql.layout import create, planned
from tailrace.targets.sql.table import SqlTable
from tailrace.targets.sql.target import SqlTarget


class LockingCycle(SqlCycle):
    def lock(self, table: Destination, keys: Rows) -> Rows:
        session = self._session
        stored = self._catalog.require(session, table.name)
        sql_table = SqlTable(self._dialect, table, stored, self._task, self._id)
        stage = sql_table.stage()
        match = sql_table.match(sql_table.staged(stage, keys, table.key))
        wanted = f"EXISTS (SELECT 1 FROM {stage} WHERE {match})"
        locked = session.run(f"SELECT 1 FROM {sql_table.stored.relation} t WHERE {wanted} FOR UPDATE", stage)
        rows = sql_table.fetch(session, keys, table.names).result()
        if int((~rows.lacks(table.key)).sum()) != locked:
            raise Transient(f"A row of {table.name} was inserted on the target just as we came to write it.")
        return rows


class TwoWayTarget(SqlTarget):
    two_way = True
    copies_defaults = False
    """A source of this engine gives a new column's default, and not just the value that its rows got."""

    def evolve(self, evolution: Evolution) -> None:
        if evolution.old and evolution.two_way:
            evolution = replace(evolution, old=self._as_found(evolution.old, evolution))
        super().evolve(evolution)

    def _as_found(self, old: Destination, evolution: Evolution) -> Destination:
        """Adds to `old` the new columns that the table already has, since the change may have been made here first."""
        dialect = self._dialect
        new = evolution.new
        known = {column.name for _, column in evolution.pairs}
        with dialect.session() as session:
            stored = session.glance(new.name)
            if stored is None:
                return old
            fresh = [column for column in new.columns if column.name not in known]
            absent = [column for column in fresh if dialect.normalise_name(column.name) not in stored.columns]
            # Such a column's NULLs could win against the values on the other side.
            if unknown := [column.name for column in absent if column.name not in evolution.added]:
                message = f"{new.name} has no column {unknown[0]} on the target, and its values there cannot be told."
                raise TableError(message, "Make the same change to the table on that side.")
            while absent and self.copies_defaults:
                column = planned(dialect, new, absent.pop(0))
                text = evolution.added[column.name]
                added = replace(column, default=None if text is None else dialect.constant(text, column))
                self._control.begin(session)
                session.query(*dialect.add_column(new.name, added), "COMMIT")
        present = [column for column in fresh if column not in absent]
        return replace(old, columns=(*old.columns, *present))

    def begin(self, cycle_id: int) -> Cycle:
        self._reference_indexes.build()
        return LockingCycle(self._dialect, self._control, self._catalog, self._reference_indexes, self._task, cycle_id)

    def site(self) -> str:
        dialect = self._dialect
        query = f"SELECT body FROM {dialect.table(MESSAGES.name)} WHERE id = 'site'"
        with dialect.session() as session:
            if session.glance(MESSAGES.name) is None or not session.query(query):
                session.provide(dialect.control_schema, ())
                session.query(*dialect.begin)
                session.lock(MESSAGES.name.name)
                for table in (CONFLICTS, MESSAGES):
                    if session.glance(table.name) is None:
                        create(dialect, session, table)
                with suppress(BadRow):  # The other direction's task was first.
                    site = dialect.literal(secrets.token_hex(16))
                    session.query(f"INSERT INTO {dialect.table(MESSAGES.name)} (id, body) VALUES ('site', {site})")
                session.query("COMMIT")
            return str(session.query(query)[0][0])

    def feeders(self) -> dict[TableName, tuple[str, Position]]:
        dialect = self._dialect
        with dialect.session(write=False) as session:
            writers = self._control.writers(session)
            if not writers:
                return {}
            columns = ", ".join(map(dialect.quote, ("task", "source", "position", "resume")))
            rows = session.query(f"SELECT {columns} FROM {dialect.table(self._control.status_name)}")
        sources = {task: (source, Position(mark, resume)) for task, source, mark, resume in rows if mark}
        return {name: sources[task] for name, task, _ in writers if task in sources}
