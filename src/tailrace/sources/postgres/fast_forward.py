"""Moves a slot's restart point up to what it has already released.

Until then the server keeps that log, and every reader passes over it again, a WAL sender at four times this cost.
"""

from contextlib import suppress

import psycopg

from tailrace.drivers.postgres.connection import Connection

_MOST_BYTES = 1 << 30
"""A restart point further back than this is held there by a long transaction."""
_SAFE_SINCE = {14: 140018, 15: 150013, 16: 160009, 17: 170005}
"""In earlier releases, fast-forwarding could let VACUUM remove rows of the catalog that decoding still needs."""
_ADVANCE = """
SELECT pg_replication_slot_advance(slot_name, confirmed_flush_lsn) FROM pg_replication_slots
WHERE slot_name = %s AND NOT active AND confirmed_flush_lsn - restart_lsn BETWEEN %s AND %s
"""


def fast_forward(connection: Connection, slot: str, least_bytes: int) -> None:
    version = connection.info.server_version
    if version < _SAFE_SINCE.get(version // 10_000, 0):
        return
    # Whatever is wrong with the slot, the stream will meet and report.
    with suppress(psycopg.Error):
        connection.execute(_ADVANCE, [slot, least_bytes, _MOST_BYTES])
