"""SQL Server and Azure SQL as a source: the change tables that the capture job fills."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tailrace.drivers.dbapi import Record
from tailrace.drivers.sqlserver import Server, quote
from tailrace.drivers.stores import database_store
from tailrace.model.batch import Batch, Rows
from tailrace.model.connector import Endpoint
from tailrace.model.errors import Gap, Problem, TableError, TailraceError, Transient
from tailrace.model.schema import Column, Kind, Table, Type
from tailrace.model.source import Need
from tailrace.model.store import Store
from tailrace.sources.shared.change_tables.contract import IMAGE, MASK, Capture, Image, Tracked
from tailrace.sources.shared.change_tables.source import ChangeTableSource
from tailrace.sources.sqlserver import altering, readiness
from tailrace.sources.sqlserver.catalog import WITHOUT_OLD_VALUE, identity, is_azure_database, is_enabled, read_catalog
from tailrace.sources.sqlserver.computed import is_large
from tailrace.sources.sqlserver.values import listed, spell, whole

# A row that only fills a quiet time is dated after the scan that wrote it, so it proves nothing.
_LAST_COMMIT = """
SELECT TOP 1 start_lsn, tran_end_time FROM cdc.lsn_time_mapping WHERE tran_id <> 0x00 ORDER BY start_lsn DESC
"""
_EMPTY_SCANS = """
SELECT session_id, start_time, empty_scan_count FROM sys.dm_cdc_log_scan_sessions
WHERE session_id > 0 AND scan_phase = 'Done' AND tran_count = 0 AND error_count = 0
"""


class SqlServerSource(ChangeTableSource):
    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__()
        self._endpoint = endpoint
        self.server = Server(endpoint.url, "source")
        self._task = endpoint.task
        self._may_alter = False

    def store(self) -> Store:
        return database_store(self._endpoint, self.server.rows)

    def identity(self) -> str:
        return identity(self.server)

    def read_catalog(self) -> list[Tracked]:
        with self.server.session() as session:
            session.run(altering.GIVE_WAY)
            try:
                return read_catalog(session)
            except TableError as error:
                user = quote(session.value("SELECT USER_NAME()"))
                raise TailraceError(error.message, f"Have a DBA run: GRANT SELECT ON SCHEMA::cdc TO {user};") from error

    def check(self, needs: Sequence[Need]) -> list[Problem]:
        catalog = self.catalog()
        with self.server.session() as session:
            problems = list(readiness.server_problems(session))
            if not problems and (stall := readiness.stall(session, self.capture_pause)):
                problems.append(stall)
            return [*problems, *readiness.table_problems(session, needs, catalog, self._task)]

    def mend(self, needs: Sequence[Need], alter: bool) -> list[Problem]:
        self._may_alter = alter
        return altering.mend_automatic(self.server, lambda: self.check(needs)) if alter else self.check(needs)

    def remove(self) -> list[str]:
        removed = []
        for tracked in self.catalog().values():
            for capture in tracked.captures:
                if capture.name.startswith(readiness.prefix(self._task)):
                    altering.alter(self.server, readiness.disabling(tracked, capture.name))
                    removed.append(f"capture instance {capture.name}")
        return removed

    def released(self, lsn: bytes) -> None:
        """Removes a capture instance of ours that its successor has taken over from."""
        if not self._may_alter:
            return
        for tracked, _ in self.wanted():
            if len(tracked.captures) == 2 and tracked.captures[0].name.startswith(readiness.prefix(self._task)):
                old, new = tracked.captures
                floors = self.floors()
                if old.name in floors and new.name in floors and floors[new.name] <= lsn:
                    with suppress(Transient):
                        altering.alter(self.server, readiness.disabling(tracked, old.name))

    def stall(self) -> Problem | None:
        with self.server.session() as session:
            return readiness.stall(session, self.capture_pause)

    def _job_setting(self, job: str, setting: str) -> int | None:
        with self.server.session() as session:
            azure = is_azure_database(session)
        jobs = "cdc.cdc_jobs WHERE" if azure else "msdb.dbo.cdc_jobs WHERE database_id = DB_ID() AND"
        value: int | None = self.server.value(f"SELECT {setting} FROM {jobs} job_type = '{job}'")
        return value

    def capture_pause(self) -> float:
        """A user who may not read the job's settings gets an error, whose kind differs between servers."""
        with suppress(TableError, Transient):
            return self._job_setting("capture", "pollinginterval") or 0
        return 0

    def retention(self) -> float | None:
        minutes = self._job_setting("cleanup", "retention")
        return 60.0 * minutes if minutes else None

    def now(self) -> datetime:
        now: datetime = self.server.value("SELECT GETDATE()")
        return now

    def captured(self) -> bytes | None:
        with self.server.session() as session:
            if not is_enabled(session):
                raise Gap("Change data capture has been turned off in the source database.")
            lsn: bytes | None = session.value("SELECT sys.fn_cdc_get_max_lsn()")
        return lsn

    def floors(self) -> dict[str, bytes]:
        """sys.fn_cdc_get_min_lsn would give zero to a user outside an instance's gating role."""
        query = "SELECT capture_instance, start_lsn FROM cdc.change_tables"
        starts = {name: int.from_bytes(lsn or b"") for name, lsn in self.server.rows(query)}
        return {name: (start - 1).to_bytes(10) for name, start in starts.items() if start}

    def commits(self, after: bytes, through: bytes, limit: int) -> list[Record]:
        return self.server.rows(
            f"SELECT TOP {limit} start_lsn, tran_end_time FROM cdc.lsn_time_mapping "
            "WHERE start_lsn > ? AND start_lsn <= ? ORDER BY start_lsn",
            [after, through],
        )

    def last_commit(self, local: datetime) -> bytes | None:
        query = "SELECT MAX(start_lsn) FROM cdc.lsn_time_mapping WHERE tran_end_time <= ?"
        lsn: bytes | None = self.server.value(query, [local])
        return lsn

    def watch_capture(self) -> Callable[[], bool]:
        """It has passed once it has captured a later commit, or has begun a scan since and found nothing."""
        rows = self.server.rows
        since = self.now()
        known = rows(_LAST_COMMIT)
        counts = {session: count for session, _, count in rows(_EMPTY_SCANS)}

        def passed() -> bool:
            last = rows(_LAST_COMMIT)
            if last != known and last and last[0][1] > since:
                return True
            # Empty scans in a row share a session. The first to end may have begun before we did.
            return any(
                count >= counts.get(session, 0) + 2 or (session not in counts and began > since)
                for session, began, count in rows(_EMPTY_SCANS)
            )

        return passed

    def select(self, table: Table, columns: Sequence[Column]) -> str:
        return f"SELECT {listed(columns)} FROM {quote(*table.name)}"

    def quoted(self, column: str) -> str:
        return quote(column)

    def constant(self, column: Column, text: str) -> str | None:
        if column.type.kind is Kind.UUID:
            return f"'{text}'" if re.fullmatch(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", text) else None
        return super().constant(column, text)

    def records(
        self, table: Table, capture: Capture, columns: Sequence[Column], after: bytes, through: bytes
    ) -> Iterator[list[Record]]:
        selected = [whole(capture.formulas.get(column.name, quote(column.name)), column.type) for column in columns]
        ours = "[__$update_mask], [__$seqval], [__$operation], [__$start_lsn]"
        return self.server.pieces(
            f"SELECT {', '.join([*selected, ours])} FROM {capture.relation} "
            "WHERE [__$start_lsn] > ? AND [__$start_lsn] <= ? "
            "ORDER BY [__$start_lsn], [__$command_id], [__$seqval], [__$operation]",
            [after, through],
        )

    def spell(self, values: Sequence[Any], type_: Type) -> pa.Array:
        return spell(values, type_)

    def complete(self, capture: Capture, batch: Batch, records: Sequence[Record]) -> Rows:
        """The old image of an update lacks a large value that did not change. The mask tells that from NULL."""
        cells = {}
        missing = {}
        for column in capture.columns:
            if is_large(column) and column.name in batch.old.cells:
                bit = capture.ordinals[column.name] - 1
                same = np.array([_left_alone(record, bit) for record in records])
                cells[column.name] = pc.if_else(same, batch.new.cells[column.name], batch.old.cells[column.name])
                if str(column.type) in WITHOUT_OLD_VALUE:
                    missing[column.name] = ~same
        return batch.old.with_cells(cells, missing)


def _left_alone(record: Record, bit: int) -> bool:
    """Says whether the record is an update that did not write the column with this bit in the mask."""
    return record[IMAGE] == Image.AFTER and not int.from_bytes(record[MASK]) >> bit & 1
