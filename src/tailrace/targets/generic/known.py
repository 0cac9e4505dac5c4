"""What SQLite, PostgreSQL and MySQL all can do, which makes the generic target quicker there."""

from tailrace.targets.generic.dialect import GenericDialect
from tailrace.targets.sql.dbapi.session import DbapiSession


class KnownDialect(GenericDialect):
    renames_tables = True
    has_snapshots = True
    savepoints = True
    merges = False
    insert_rows = 500
    snapshot_statements: tuple[str, ...]

    def start_snapshot(self, session: DbapiSession) -> None:
        session.query(*self.snapshot_statements)
