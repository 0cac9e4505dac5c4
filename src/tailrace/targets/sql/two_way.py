"""What two-way replication asks of a SQL target whose engine can lock rows."""

import secrets
from contextlib import suppress

from tailrace.model.batch import Rows
from tailrace.model.destination import Destination
from tailrace.model.errors import BadRow, Transient
from tailrace.model.position import Position
from tailrace.model.schema import TableName
from tailrace.model.target import Cycle
from tailrace.model.two_way import CONFLICTS, MESSAGES
from tailrace.targets.sql.cycle import SqlCycle
from tailrace.targets.sql.layout import create
from tailrace.targets.sql.table import SqlTable
from tailrace.targets.sql.target import SqlTarget


class LockingCycle(SqlCycle):
    def lock(self, table: Destination, keys: Rows) -> Rows:
        session = self._session
        bound = SqlTable(self._dialect, table, self._catalog.require(session, table.name), self._task, self._id)
        stage = bound.stage()
        match = bound.match(bound.staged(stage, keys, table.key))
        wanted = f"EXISTS (SELECT 1 FROM {stage} WHERE {match})"
        locked = session.change(f"SELECT 1 FROM {bound.stored.relation} t WHERE {wanted} FOR UPDATE", stage)
        rows = bound.fetch(session, keys, table.names)
        if int((~rows.lacks(table.key)).sum()) != locked:
            raise Transient(f"A row of {table.name} was inserted on the target just as we came to write it.")
        return rows


class TwoWayTarget(SqlTarget):
    two_way = True

    def begin(self, cycle_id: int) -> Cycle:
        return LockingCycle(self._dialect, self._control, self._catalog, self._task, cycle_id)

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
            if not (writers := self._control.writers(session)):
                return {}
            columns = ", ".join(map(dialect.quote, ("task", "source", "position", "resume")))
            rows = session.query(f"SELECT {columns} FROM {dialect.table(self._control.status_name)}")
        sources = {task: (source, Position(mark, resume)) for task, source, mark, resume in rows if mark}
        return {name: sources[task] for name, task, _ in writers if task in sources}
