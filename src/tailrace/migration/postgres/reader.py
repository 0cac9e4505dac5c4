"""Reads the source's schema, and reads it again once it has changed."""

import threading
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace

from tailrace.drivers.pool import Pool
from tailrace.drivers.postgres.arrays import run
from tailrace.drivers.postgres.connection import Connection, Server
from tailrace.migration.contract import Left, Moved
from tailrace.migration.postgres.blueprint import Drafter
from tailrace.migration.postgres.catalog import catalog_version, read_catalog
from tailrace.migration.postgres.dump import Address, entries
from tailrace.migration.postgres.items import Blueprint
from tailrace.migration.postgres.programs import dump_schema, program_problem
from tailrace.migration.postgres.rules import LOCK_TIMEOUT
from tailrace.migration.postgres.withheld import copied_tables, withheld_parts
from tailrace.model.errors import BadRow, Locked, TailraceError, Transient

_TRIES = 3
_CHECKS_NEEDS = """
SELECT classid::bigint, objid::bigint, refclassid::bigint, refobjid::bigint
FROM pg_depend JOIN pg_constraint k ON classid = k.tableoid AND objid = k.oid WHERE contype = 'c'
"""
_BEYOND_A_DUMP = """
SELECT 'publication ' || pubname, 'it would publish the target''s changes' FROM pg_publication
WHERE pubname !~ '^tailrace_'
UNION ALL
SELECT 'subscription ' || subname, 'it would write to the target' FROM pg_subscription
JOIN pg_database d ON d.oid = subdbid WHERE datname = current_database()
UNION ALL
SELECT DISTINCT 'the setting ' || split_part(setting, '=', 1), 'ALTER DATABASE and ALTER ROLE are not copied'
FROM pg_db_role_setting JOIN pg_database d ON d.oid = setdatabase, unnest(setconfig) setting
WHERE datname = current_database()
"""


class SchemaReader:
    def __init__(self, url: str) -> None:
        self.server = Server(url, "source", search_path="", lock_timeout=LOCK_TIMEOUT)
        self._pool = Pool(self.server.connect)
        self._lock = threading.Lock()
        self._last: tuple[object, Blueprint] | None = None

    def read(self, tables: Sequence[Moved]) -> Blueprint:
        """Returns the very same blueprint for as long as nothing has changed."""
        with self._lock:
            with self._pool.lend() as connection, self.server.errors():
                shapes = [(moved.table.id, moved.shape.destination, moved.intact) for moved in tables]
                version = (catalog_version(connection), shapes)
            if not self._last or self._last[0] != version:
                self._last = version, self._draft_between_migrations(tables)
            return self._last[1]

    def _draft_between_migrations(self, tables: Sequence[Moved]) -> Blueprint:
        for _ in range(_TRIES - 1):
            with suppress(Locked, BadRow):
                return self._draft(tables)
        try:
            return self._draft(tables)
        except BadRow as error:
            # The server spells a definition as it is now, whatever the snapshot, and fails if it is gone.
            raise Transient("The source's schema changed while it was being read.") from error

    def _draft(self, tables: Sequence[Moved]) -> Blueprint:
        with closing(self.server.connect()) as connection, self.server.errors():
            if problem := program_problem(connection.info.server_version):
                raise TailraceError(problem.message, problem.fix)
            connection.execute("BEGIN ISOLATION LEVEL REPEATABLE READ, READ ONLY")
            ((snapshot,),) = connection.execute("SELECT pg_export_snapshot()").fetchall()
            catalog = read_catalog(connection)
            copied = copied_tables(catalog, tables)
            drafter = Drafter(catalog, copied, withheld_parts(connection, catalog, tables))
            checks_needs = _checks_needs(connection)
            left = [Left(what, why) for what, why in run(connection, _BEYOND_A_DUMP)]
            relations = catalog.relations.values()
            others = [table.name for table in relations if table.kind in ("r", "p") and table.root not in copied]
            script = dump_schema(self.server, snapshot, others)
        blueprint = drafter.draft(list(entries(script)), checks_needs)
        return replace(blueprint, left=(*blueprint.left, *left))

    def close(self) -> None:
        self._pool.close()
        self.server.interrupt()


def _checks_needs(connection: Connection) -> dict[Address, list[Address]]:
    needs = defaultdict(list)
    for catalog, oid, other_catalog, other_oid in run(connection, _CHECKS_NEEDS):
        needs[catalog, oid].append((other_catalog, other_oid))
    return needs
