"""Completes a decoded batch with what only the server knows: its text, generated columns, money and partitions."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np

from tailrace.drivers.postgres.connection import Connected
from tailrace.model.batch import Batch, Indices, Op
from tailrace.model.errors import TableError
from tailrace.model.schema import Table
from tailrace.model.source import Choose
from tailrace.sources.postgres.catalog import Catalog
from tailrace.sources.postgres.encoding import converted, legacy_encoding
from tailrace.sources.postgres.generated import add_generated
from tailrace.sources.postgres.pgoutput import Decoded
from tailrace.sources.postgres.visibility import Visibility
from tailrace.sources.postgres.young_partitions import YoungPartitions
from tailrace.sources.shared.stale_rows import in_doubt


class Finisher:
    """Used by the stream's thread. `read_tables` brings the catalog's reading of some tables up to date."""

    def __init__(
        self, connected: Connected, catalog: Catalog, read_tables: Callable[[Choose], object], visibility: Visibility
    ) -> None:
        self._connected = connected
        self._catalog = catalog
        self._read_tables = read_tables
        self._visibility = visibility
        self._young_partitions = YoungPartitions(connected)

    @cached_property
    def _legacy_encoding(self) -> str | None:
        with self._connected() as connection:
            return legacy_encoding(connection)

    def finish(self, decoded: Decoded) -> list[Batch]:
        if decoded.batches:
            self._visibility.note_delivered(decoded.xids)
        batches = zip(decoded.batches, decoded.first_xids, strict=True)
        return [self._finished(batch, first_xid, decoded.xids) for batch, first_xid in batches]

    def _finished(self, batch: Batch, first_xid: int, xids: Indices) -> Batch:
        table = self._catalog.known.get(batch.table)
        if table and not batch.parts <= table.parts:
            self._read_tables({table.name}.intersection)
            table = self._catalog.known.get(batch.table)
        if encoding := self._legacy_encoding:
            with self._connected() as connection:
                batch = converted(connection, encoding, batch, table.key if table else ())
        if not table:
            return batch
        batch = self._catalog.with_amounts(self._with_generated(batch, xids, table))
        if not batch.doubts:
            batch = in_doubt(batch, table.key, {})
        return self._young_partitions.checked(batch, first_xid, table) if table.parts else batch

    def _with_generated(self, batch: Batch, xids: Indices, table: Table) -> Batch:
        if not table.fingerprint["computed"] or table.signature != batch.signature:
            return batch
        try:
            with self._connected() as connection:
                return add_generated(connection, table, batch, xids)
        except TableError:
            return replace(batch, ops=np.full(len(batch), Op.STALE, np.uint8), doubts=())
