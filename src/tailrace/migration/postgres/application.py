"""A PostgreSQL database, as `cutover` sees it."""

from collections.abc import Collection
from typing import Any

from tailrace.drivers.pool import Pool
from tailrace.drivers.postgres.arrays import run
from tailrace.drivers.postgres.connection import Server, literal, quote
from tailrace.migration.application import Application, ColumnName, Counter, Trait
from tailrace.migration.postgres import notes
from tailrace.migration.postgres.traits import RELATIONS, TRAITS
from tailrace.model.schema import TableName

# A column is fed by the sequence of its identity, or by one whose nextval is all of its default.
_COUNTERS = rf"""
WITH relations AS ({RELATIONS}), feeds AS (
    SELECT objid AS counter, refobjid AS relation, refobjsubid AS number FROM pg_depend
    WHERE classid = 'pg_class'::regclass AND refclassid = 'pg_class'::regclass AND deptype IN ('a', 'i')
      AND NOT EXISTS (SELECT FROM pg_attrdef WHERE adrelid = refobjid AND adnum = refobjsubid)
    UNION
    SELECT refobjid, adrelid, adnum FROM pg_attrdef d JOIN pg_depend ON objid = d.oid
    WHERE classid = 'pg_attrdef'::regclass AND refclassid = 'pg_class'::regclass
      AND pg_get_expr(adbin, adrelid) ~ '^\(?nextval\(''.*''::regclass\)(\)::\w+)?$')
SELECT s.nspname, s.relname, s.oid::regclass::text, seqincrement, seqmin, seqmax, seqcycle,
       has_schema_privilege(s.relnamespace, 'USAGE') AND has_sequence_privilege(seqrelid, 'SELECT'),
       (SELECT json_agg(json_build_array(t.nspname, t.relname, attname) ORDER BY t.oid, attnum)
        FROM feeds JOIN relations t ON t.oid = relation JOIN pg_attribute ON attrelid = relation AND attnum = number
        JOIN pg_type ON pg_type.oid = atttypid WHERE counter = s.oid AND typcategory = 'N')
FROM pg_sequence JOIN relations s ON s.oid = seqrelid ORDER BY 1, 2
"""
_UNLOGGED_DATA = """
SELECT 'the rows of materialized view ' || oid::regclass FROM pg_class WHERE relkind = 'm' AND relispopulated
UNION ALL SELECT 'large objects' WHERE EXISTS (SELECT FROM pg_largeobject_metadata) ORDER BY 1
"""
# A transaction gets its id when it first writes. A prepared one has no process.
_IS_STANDBY_BEHIND = """
SELECT WHERE pg_is_in_recovery() AND NOT (
    EXISTS (SELECT FROM pg_stat_wal_receiver)
    AND coalesce(pg_last_wal_replay_lsn() >= pg_last_wal_receive_lsn(), false))
"""
_WRITERS = """
SELECT l.pid, n.nspname, c.relname FROM pg_locks l
JOIN pg_class c ON c.oid = coalesce(pg_partition_root(l.relation), l.relation)
JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE l.mode IN ('RowExclusiveLock', 'AccessExclusiveLock') AND l.granted
  AND l.database = (SELECT oid FROM pg_database WHERE datname = current_database())
  AND l.virtualtransaction IN (SELECT virtualtransaction FROM pg_locks WHERE locktype = 'transactionid' AND granted)
"""


class PostgresApplication(Application):
    def __init__(self, url: str, role: str, task: str) -> None:
        self._server = Server(url, role, search_path="", lock_timeout="10s")
        self._pool = Pool(self._server.connect)
        self._task = task

    @property
    def dialect(self) -> str:
        return "postgresql"

    def _rows(self, query: str) -> list[tuple[Any, ...]]:
        with self._pool.lend() as connection, self._server.errors():
            return run(connection, query).fetchall()

    def counters(self) -> list[Counter]:
        counters = []
        for schema, name, label, step, lowest, highest, cycles, readable, feeds in self._rows(_COUNTERS):
            next_value = None
            if readable:
                ((value, used),) = self._rows(f"SELECT last_value, is_called FROM {label}")
                next_value = value + step if used else value
            columns = tuple((TableName(*table), column) for *table, column in feeds or ())
            values = range(lowest, highest + 1)
            counters.append(Counter(label, TableName(schema, name), next_value, step, values, cycles, columns))
        return counters

    def furthest(self, column: ColumnName, counter: Counter) -> int | None:
        table, name = column
        extreme = "max" if counter.step > 0 else "min"
        within = f"{quote(name)} BETWEEN {counter.values[0]} AND {counter.values[-1]}"
        ((value,),) = self._rows(f"SELECT {extreme}({quote(name)})::bigint FROM {quote(*table)} WHERE {within}")
        return None if value is None else int(value)

    def set_counter(self, counter: Counter, next_value: int) -> None:
        # Some applications read last_value, so it is the number before the next wherever there is one.
        last = next_value - counter.step
        arguments = f"{last}, true" if last in counter.values else f"{next_value}, false"
        self._rows(f"SELECT setval({literal(counter.label)}, {arguments})")

    def traits(self) -> list[Trait]:
        return [
            Trait(TableName(schema, table), kind, definition, tuple(columns or ()), name)
            for schema, table, kind, definition, columns, name in self._rows(TRAITS)
        ]

    def unlogged_data(self) -> list[str]:
        return [what for (what,) in self._rows(_UNLOGGED_DATA)]

    def open_writer(self, tables: Collection[TableName]) -> str | None:
        if self._rows(_IS_STANDBY_BEHIND):
            return "it is a standby that is behind its primary, or cut off from it"
        for process, schema, name in self._rows(_WRITERS):
            if TableName(schema, name) in tables:
                who = f"process {process}" if process else "a prepared transaction"
                return f"{who} has uncommitted changes to {TableName(schema, name)}"
        return None

    def note(self, name: str) -> str | None:
        with self._pool.lend() as connection, self._server.errors():
            return notes.read(connection, self._task, name).get("")

    def set_note(self, name: str, text: str) -> None:
        with self._pool.lend() as connection, self._server.errors():
            notes.provide_table(connection)
            notes.write(connection, self._task, name, text)

    def forget_notes(self) -> None:
        with self._pool.lend() as connection, self._server.errors():
            notes.remove_all(connection, self._task)

    def close(self) -> None:
        self._pool.close()
