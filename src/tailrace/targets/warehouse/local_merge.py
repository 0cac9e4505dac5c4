"""Runs the SQL targets' merge on the rows that a cycle touches, in the private DuckDB."""

import secrets
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import pyarrow as pa

from tailrace.drivers.dbapi import literal
from tailrace.formats import typed
from tailrace.model.batch import Batch, Mask, Rows
from tailrace.model.destination import DELETED, VALID_TO, Mode
from tailrace.model.errors import BadRow, TableError
from tailrace.model.key_events import KeyEvents
from tailrace.model.target import Care, Written
from tailrace.targets.duckdb.attachment import errors
from tailrace.targets.sql.bad_rows import BAD_ROW_FIX, RowChecker
from tailrace.targets.sql.merge import Merge
from tailrace.targets.sql.pending import finish
from tailrace.targets.sql.table import SqlTable
from tailrace.targets.warehouse import bounds
from tailrace.targets.warehouse.local_database import LocalDatabase, local_table, parsed, spelled
from tailrace.targets.warehouse.table import END, REMOVE, ChangeSet, WarehouseTable


class LocalMerge:
    """Merges one cycle's changes to one table, in a local schema.

    `touched` has the identities that the changes named. `before` has the warehouse's rows with those identities, and
    `rows` has those rows as the changes left them. `unread` has the keys whose rows were not fetched, each with the
    time of its first change. Whatever row the warehouse has under such a key is replaced or ended.
    """

    def __init__(self, database: LocalDatabase, table: WarehouseTable, cycle_id: int) -> None:
        self._table = table
        self._cycle_id = cycle_id
        self._session = database.connect()
        self._cursor = self._session.cursor
        self._schema = f"merge_{secrets.token_hex(6)}"
        nullable = [column.nullable for column in table.columns]
        stored = local_table(table.destination, table.types, nullable, f"{self._schema}.rows")
        self._local = SqlTable(database, table.destination, stored, table.task, cycle_id)
        self._identity = ", ".join(f"c{place}" for place in table.identity)
        columns = ", ".join(f"c{place} {typed.type_name(type_)}" for place, type_ in enumerate(table.types))
        self._run(f"""
            CREATE SCHEMA {self._schema}; USE {self._schema};
            CREATE TABLE before ({columns}); CREATE TABLE rows ({columns}, fetched BOOLEAN);
            CREATE TABLE touched AS SELECT {self._identity} FROM before; CREATE TABLE fresh AS FROM touched;
            CREATE TABLE unread AS SELECT *, 0::BIGINT AS micros, true AS existed FROM touched""")

    def _run(self, statement: str, **tables: pa.Table) -> None:
        with errors():
            for name, table in tables.items():
                self._cursor.register(name, table)
            try:
                self._cursor.execute(statement)
            finally:
                for name in tables:
                    self._cursor.unregister(name)

    def _read(self, query: str) -> pa.Table:
        with errors():
            return self._cursor.sql(query).to_arrow_table()

    def _count(self, query: str) -> int:
        return int(self._read(f"SELECT count(*) FROM ({query})")[0][0].as_py())

    def _identities(self, rows: Rows) -> tuple[pa.Table, Mask]:
        """Returns those that the warehouse can have stored, in columns c0, c1 and so on, and which they are."""
        table = self._table
        names = table.destination.key or table.destination.names
        rows, findable = RowChecker(self._session, self._local, True).findable(rows)
        values = parsed(rows.take(findable), names, [table.types[place] for place in table.identity])
        return typed.numbered(values.columns[1:]), findable

    def touch(self, batch: Batch) -> None:
        """Notes the identities in the batch, so that their rows are fetched."""
        destination = self._table.destination
        names = destination.key or destination.names
        new = batch.new.select(names).filled_from(batch.old, names).take(batch.has_new)
        wanted, _ = self._identities(Rows.concat([batch.old.select(names).take(batch.has_old), new]))
        self._run("INSERT INTO fresh FROM wanted", wanted=wanted)

    def unfetched(self) -> tuple[Iterator[pa.Table], bounds.Bounds] | None:
        """Returns the identities whose rows are still to be fetched, each after an `op`, if there are any."""
        self._run("CREATE OR REPLACE TABLE fresh AS FROM fresh EXCEPT FROM touched")
        if not self._count("FROM fresh"):
            return None
        places = self._table.identity if self._table.destination.key else []
        return self._stream("SELECT 1, * FROM fresh"), self._bounds("FROM fresh", places)

    def _bounds(self, query: str, places: Iterable[int]) -> bounds.Bounds:
        table = self._table
        warehouse = table.warehouse
        origin = table.places.get(table.destination.origin_column or "")
        found = {}
        for place in places:
            if place != origin and bounds.can_bound(warehouse, table.columns[place]):
                ends = self._read(f"SELECT min(c{place}), max(c{place}) FROM ({query})").columns
                low, high = (bounds.constant(warehouse, end[0].as_py(), table.types[place]) for end in ends)
                if low and high:
                    found[place] = (low, high)
        return found

    def receive(self, parts: Iterator[pa.Table]) -> None:
        """Takes in the warehouse's rows with the identities that `unfetched` last returned."""
        table = self._table.destination
        title = self._table.warehouse.title
        self._run("CREATE OR REPLACE TABLE arrived AS FROM before LIMIT 0")
        for part in parts:
            self._run("INSERT INTO arrived FROM part", part=part)
        if self._count(f"SELECT {self._identity} FROM arrived EXCEPT FROM fresh"):
            message = f"{table.name}: {title} takes values for equal that differ on the source."
            raise TableError(message, "Give the table's text columns a binary collation on the target.")
        if table.key and self._count(f"SELECT {self._identity} FROM arrived GROUP BY ALL HAVING count(*) > 1"):
            message = f"{table.name} has several live rows with one key on the target."
            raise TableError(message, f"Delete them there, then run `tailrace reload TASK {table.name}`.")
        self._run("INSERT INTO before FROM arrived; INSERT INTO rows SELECT *, true FROM arrived; DROP TABLE arrived")
        self._run("INSERT INTO touched FROM fresh; TRUNCATE fresh")

    def merge(self, batch: Batch, care: Care) -> Written:
        # Only isolating finds a duplicate key where no index would.
        thorough = replace(care, isolate=True, overwrite=care.isolate and care.overwrite)
        written = finish(Merge(self._session, self._local, thorough, self._cycle_id).write(batch))
        if written.rejected and not care.isolate:
            raise BadRow(str(written.rejected[0]), BAD_ROW_FIX)
        return written

    def merge_unread(self, batch: Batch, care: Care) -> Written:
        """Merges whole rows without those that they replace. Each update and delete is taken to find its row."""
        key = self._table.destination.key
        batch = replace(batch, new=batch.new.filled_from(batch.old, key))
        events = KeyEvents.of(batch, key)
        first = events.only(events.first)
        keys, findable = self._identities(first.images(batch, key))
        keys = keys.append_column("micros", pa.array(batch.times[first.row][findable]))
        keys = keys.append_column("existed", pa.array(first.is_old[findable]))
        identity = self._identity
        self._run("CREATE OR REPLACE TABLE named AS FROM unread LIMIT 0; INSERT INTO named FROM keys", keys=keys)
        self._run(f"""
            CREATE OR REPLACE TABLE met AS SELECT {identity}, min(micros) AS micros, bool_or(existed) AS existed
            FROM named ANTI JOIN touched USING ({identity}) GROUP BY ALL;
            INSERT INTO unread FROM met; INSERT INTO touched SELECT {identity} FROM met""")
        written = self.merge(batch, care)
        ended = self._count(f"FROM {self._ended('met')} WHERE existed")
        return replace(written, rows=written.rows + ended, unmatched=0)

    def _ended(self, keys: str) -> str:
        """Returns those of the unread keys whose stored rows are ended, and not replaced."""
        if self._table.destination.mode is Mode.HISTORY:
            return keys
        return f"{keys} ANTI JOIN rows USING ({self._identity})"

    def _endings(self) -> str:
        """Returns a query for the rows of a change set that end the rows which were not read."""
        table = self._table
        destination = table.destination
        stamps = {}
        if destination.mode is Mode.SOFT_DELETE:
            stamps[DELETED] = "true"
        if destination.mode is Mode.HISTORY:
            stamps[VALID_TO] = "make_timestamp(micros)::TIMESTAMPTZ"
        if destination.cycle_column:
            stamps[destination.cycle_column] = str(self._cycle_id)
        if destination.origin_column:
            stamps[destination.origin_column] = literal(table.task)
        values = {table.places[name]: value for name, value in stamps.items()}
        values |= {place: f"c{place}" for place in table.identity}
        cells = [f"{values.get(place, 'NULL')}::{typed.type_name(type_)}" for place, type_ in enumerate(table.types)]
        op = REMOVE if destination.mode is Mode.MIRROR else END
        return f"SELECT {op}, {', '.join(cells)} FROM {self._ended('unread')}"

    def outcome(self, stage: Callable[[Iterator[pa.Table]], str]) -> ChangeSet | None:
        """Returns None if nothing changed. `stage` takes the change set's rows, and returns a query for them."""
        table = self._table
        mode = table.destination.mode
        every = table.cells("")
        values = list(every)
        if table.has_row_key:
            for place in table.unique:
                values[place] = f"coalesce({every[place]}, uuid()::VARCHAR) AS {every[place]}"
        logged = mode is Mode.CHANGES
        put = f"SELECT 1 AS op, {', '.join(values)} FROM rows {'WHERE fetched IS NULL' if logged else ''}"
        finding = table.unique or table.identity
        kept = ", ".join(value if place in finding else "NULL" for place, value in enumerate(every))
        gone = f"SELECT DISTINCT 0, {kept} FROM before"
        if table.unique:
            gone += f" ANTI JOIN rows USING ({', '.join(every[place] for place in finding)})"
        removes = not logged and self._count(gone) > 0
        has_unread = self._count("FROM unread") > 0
        ends = has_unread and self._count(self._endings()) > 0
        if not removes and not ends and not self._count(put):
            return None
        query = put
        if removes:
            query += f" UNION ALL {gone}"
        if ends:
            query += f" UNION ALL {self._endings()}"
        is_sought = bool(table.unique or (table.destination.key and not logged)) and not table.has_row_key
        return ChangeSet(
            stage(self._stream(query)),
            removes=removes or (ends and mode is Mode.MIRROR),
            ends=ends and mode is not Mode.MIRROR,
            only_new=mode is Mode.MIRROR and not has_unread and not self._count("FROM before"),
            bounds=self._bounds(query, finding if is_sought else []),
        )

    def _stream(self, query: str) -> Iterator[pa.Table]:
        with errors():
            for batch in self._cursor.sql(query).to_arrow_reader(20_000):
                yield pa.Table.from_batches([batch])

    def undo(self) -> tuple[Rows, Rows]:
        """Returns the identities touched, and the rows that had them, in canonical text."""
        table = self._table
        destination = table.destination
        touched = typed.numbered(self._read(f"FROM touched UNION ALL SELECT {self._identity} FROM before").columns)
        types = [table.types[place] for place in table.identity]
        before = spelled(self._read("FROM before"), destination.names, table.types)
        return spelled(touched, destination.key or destination.names, types), before

    def close(self) -> None:
        try:
            self._run(f"USE main; DROP SCHEMA {self._schema} CASCADE")
        finally:
            self._cursor.close()
