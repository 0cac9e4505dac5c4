"""Change events say which records to read now, without waiting for the next poll.

Their values are not used: they are partial, may be diffs, and lack SystemModstamp. So a gap event is like any other.
"""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tailrace.model.batch import Op, Rows
from tailrace.model.errors import Stale, TableError, Transient
from tailrace.sources.salesforce.client import Client
from tailrace.sources.salesforce.pubsub import Expired, Subscription
from tailrace.sources.shared.polling import Cursor, Found, Hints, Polled

log = logging.getLogger(__name__)

_RETRY_SECONDS = 60


class Events(Hints):
    def __init__(
        self, client: Client, address: str, bookmark: Cursor, reread: Callable[[Polled, Sequence[str]], Iterator[Found]]
    ) -> None:
        self._client = client
        self._address = address
        self._reread = reread
        self.bookmark = bookmark
        self._subscription = Subscription(client, address, bytes.fromhex(bookmark or ""))
        self._lock = threading.Lock()
        self._closed = False
        self._retry_at: float | None = None
        """When to subscribe again, after a failure."""

    def waiting(self) -> bool:
        if self._retry_at is not None:
            return time.monotonic() >= self._retry_at
        return self._subscription.waiting()

    def _subscribe(self, replay_id: bytes) -> None:
        with self._lock:
            self._subscription.close()
            if not self._closed:
                self._subscription = Subscription(self._client, self._address, replay_id)

    def _headers(self) -> Iterator[dict[str, Any]]:
        """Polling finds the same changes, so a subscription that fails must not stop it."""
        try:
            if self._retry_at is None:
                yield from self._subscription.headers()
            elif self.waiting():
                self._subscribe(self._subscription.replay_id)
                self._retry_at = None
        except Transient as error:
            log.warning("%s Polling goes on, and the task subscribes again in a minute.", error.message)
            self._retry_at = time.monotonic() + _RETRY_SECONDS

    def take(self, wanted: dict[str, Polled]) -> Iterator[tuple[Polled, Op, Rows]]:
        ids: dict[str, list[str]] = defaultdict(list)
        stale: set[str] = set()
        try:
            for header in self._headers():
                ids[header["entityName"]] += header["recordIds"]
                if header["changeType"] == "GAP_OVERFLOW" or any("*" in id_ for id_ in header["recordIds"]):
                    stale.add(header["entityName"])
        except Expired:
            log.warning("Salesforce no longer has the change events that the task missed, so every object is mended.")
            stale = set(wanted)
            self._subscribe(b"")
        for name, polled in wanted.items():
            try:
                if name in ids and name not in stale:
                    yield from ((polled, op, rows) for op, rows in self._reread(polled, ids[name]))
            except Stale:
                stale.add(name)
            except TableError:
                yield polled, Op.STALE, Rows.from_tuples(["Id"], [(id_,) for id_ in ids[name]])
            if name in stale:
                yield polled, Op.STALE, Rows(1)
        self.bookmark = self._subscription.replay_id.hex()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._subscription.close()
