"""Sends rows a request at a time, and makes the next request while the server works on the last."""

from collections.abc import Callable, Generator, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tailrace.drivers.mysql.connection import Connection
from tailrace.model.errors import BadRow

REQUEST_BYTES = 1 << 20


class Outcome(NamedTuple):
    """What the server reports of one request."""

    rows: int
    warnings: int


Outcomes = Generator[Outcome, None, None]


def pieces(
    arrays: Sequence[pa.Array], encode: Callable[[list[pa.Array]], pa.Array], overhead: int, limit: int
) -> Iterator[memoryview]:
    """Yields the bytes of whole rows, to each of which `encode` gives one value. `limit` is max_allowed_packet."""
    count = len(arrays[0])
    room = limit - overhead - 16
    total_bytes = max(sum(array.nbytes for array in arrays), 1)
    step = max(count * REQUEST_BYTES // total_bytes, 1)
    for first in range(0, count, step):
        rows = encode([array[first : first + step] for array in arrays])
        _, offsets, data = rows.buffers()
        bounds = np.frombuffer(offsets, np.int32, len(rows) + 1)
        text = memoryview(data or b"")
        start = 0
        while start < len(rows):
            reach = int(bounds[start]) + min(2 * REQUEST_BYTES, room)
            end = max(int(np.searchsorted(bounds, reach, "right")) - 1, start + 1)
            if (size := int(bounds[end] - bounds[start])) > room:
                raise BadRow(f"the row takes {size:,} bytes to send; raise max_allowed_packet from {limit:,}")
            yield text[bounds[start] : bounds[end]]
            start = end


def exchange(connection: Connection, command: int, requests: Iterator[bytes]) -> Outcomes:
    """Never sends ahead of a reply: after a deadlock, the next request would be committed by itself."""
    request = next(requests, None)
    while request is not None:
        connection.send(command, request)
        try:
            request = next(requests, None)
        finally:
            reply = connection._read_ok_packet()  # type: ignore[attr-defined]
        yield Outcome(reply.affected_rows, reply.warning_count)
