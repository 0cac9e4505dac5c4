"""Salesforce as a source.

A table's cursor is a list of times: of the last look at its changed records, its deleted ones, and any formulas.
"""

from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import cached_property
from weakref import WeakSet

from tailrace.model.batch import Op, Rows
from tailrace.model.connector import Endpoint
from tailrace.model.errors import Problem, Stale
from tailrace.model.position import Position
from tailrace.model.schema import Table
from tailrace.model.scope import Doubt, Scope
from tailrace.model.source import LogHealth, Need, Part
from tailrace.sources.salesforce import SalesforceOptions, records
from tailrace.sources.salesforce.client import Client, Refused
from tailrace.sources.salesforce.objects import Object, Objects
from tailrace.sources.shared.polling import Cursor, Found, Hints, Polled, PollingSource

_DAY = 86_400
_DELETES_KEPT = 15 * _DAY
_DELETES_EVERY = 120
"""The list of deleted records is by the minute, and its range must be longer than one."""
_DELETES_LOST = ("INVALID_REPLICATION_DATE", "EXCEEDED_ID_LIMIT")


def _iso(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%H:%M:%SZ}"


def _seconds(text: str) -> int:
    return int(datetime.fromisoformat(text).timestamp())


class SalesforceSource(PollingSource):
    reads_by_key = True

    def __init__(self, endpoint: Endpoint) -> None:
        self._options: SalesforceOptions = endpoint.options
        super().__init__(self._options.poll)
        self._client = Client(endpoint)
        self._objects = Objects(self._client, self._options.objects, self._options.formulas is not None)
        self._listening: WeakSet[Hints] = WeakSet()

    def identity(self) -> str:
        return f"salesforce:{self._client.login().org}"

    def tables(self) -> list[Table]:
        return [found.table for found in self._objects.all().values()]

    def check(self, needs: Sequence[Need]) -> list[Problem]:
        problems = super().check(needs)
        objects = self._objects.all()
        for found in (objects[need.table.id] for need in needs if need.table.id in objects):
            name = str(found.table.name)
            if not found.cursor or not found.table.key:
                message = f"{name} has no Id, or no field that says when a record changed."
                problems.append(Problem(message, "List it under `exclude`.", table=name))
            elif not (found.soft_deletes or found.lists_deletes):
                message = f"Salesforce does not report deleted records of {name}."
                problems.append(Problem(message, "`tailrace reload` removes them.", table=name, warning=True))
            if found.left_out:
                message = f"{name}: formula and file fields are left out ({', '.join(found.left_out)})."
                fix = "Set `formulas` to take those, or use `derive`."
                problems.append(Problem(message, fix, table=name, warning=True))
        if not self._sees_all:
            message = "This user lacks View All Data, so records that are not shared with it do not arrive."
            problems.append(Problem(message, "Grant that, or View All on each object.", warning=True))
        calls = int(2 * len(needs) * _DAY / max(self.interval, 0.001))
        if self._client.usage and calls > (1 - self._options.api_reserve) * self._client.usage[1]:
            message = f"Polling may take {calls:,} API calls a day, and the org has {self._client.usage[1]:,}."
            problems.append(Problem(message, "Raise `poll`, or take fewer objects.", warning=True))
        return problems

    @cached_property
    def _sees_all(self) -> bool:
        with suppress(Refused):
            found = self._client.get("query", q="SELECT PermissionsViewAllData FROM UserPermissionAccess")["records"]
            return any(record["PermissionsViewAllData"] for record in found)
        return False

    @contextmanager
    def _object(self, table: Table) -> Iterator[Object]:
        found = self._objects.all().get(table.id)
        if not found or found.table != table:
            raise Stale("its fields changed")
        try:
            yield found
        except Refused as error:
            if error.code in ("INVALID_FIELD", "INVALID_TYPE", "API_ERROR"):
                self._objects.forget()
                if self._objects.all().get(table.id) != found:
                    raise Stale("its fields changed") from error
            raise

    def cursor(self, table: Table) -> Cursor:
        return [int(self._client.now().timestamp())] * 2

    def read(self, table: Table, columns: Sequence[str]) -> Iterator[Rows]:
        with self._object(table) as found:
            yield from records.load(self._client, found, columns)

    def read_in(self, table: Table, columns: Sequence[str], scope: Scope) -> Part | None:
        if scope.ranges or not scope.values or scope.values.columns != ("Id",):
            return None
        # A target may hold anything, and what is not an id names no record.
        ids = [id_ for (id_,) in scope.values.rows if id_ and records.ID.fullmatch(id_)]

        def read() -> Iterator[Rows]:
            with self._object(table) as found:
                yield from (rows for op, rows in records.reread(self._client, found, columns, ids) if op is Op.UPDATE)

        return read

    def poll(self, table: Table, columns: Sequence[str], cursor: Cursor) -> Generator[Found | Doubt, None, Cursor]:
        changed, deleted, *rest = cursor
        now = int(self._client.now().timestamp())
        with self._object(table) as found:
            if now - changed > _DELETES_KEPT:
                raise Stale("Salesforce no longer knows which of its records were deleted")
            if not found.lists_deletes:
                deleted = now
            elif now - deleted >= _DELETES_EVERY:
                # These may have left the recycle bin, or have come back from it.
                ids, deleted = self._deleted(found, deleted, now)
                yield from records.reread(self._client, found, columns, ids)
            where = f"{found.cursor} >= {_iso(changed - self._options.overlap)}"
            yield from records.select(self._client, found, columns, where)
        if self._options.formulas is None or found.formulas.isdisjoint(columns):
            return [now, deleted]
        compared = rest[0] if rest else changed
        if now - compared >= self._options.formulas:
            yield Doubt("its formula fields are due to be compared", may_remove=False)
            compared = now
        return [now, deleted, compared]

    def _deleted(self, found: Object, start: int, end: int) -> tuple[list[str], int]:
        try:
            answer = self._client.get(f"sobjects/{found.table.id}/deleted/", start=_iso(start), end=_iso(end))
        except Refused as error:
            if error.code in _DELETES_LOST:
                raise Stale("Salesforce cannot list its deleted records") from error
            raise
        if answer.get("earliestDateAvailable") and _seconds(answer["earliestDateAvailable"]) > start:
            raise Stale("Salesforce no longer knows which of its records were deleted")
        covered = _seconds(answer["latestDateCovered"]) if answer.get("latestDateCovered") else start
        return [record["id"] for record in answer["deletedRecords"]], max(covered, start)

    def hints(self, bookmark: Cursor) -> Hints:
        if not self._options.events:
            return Hints()
        from tailrace.sources.salesforce.events import Events

        def reread(polled: Polled, ids: Sequence[str]) -> Iterator[Found]:
            with self._object(polled.table) as found:
                yield from records.reread(self._client, found, polled.columns, ids)

        events = Events(self._client, self._options.pubsub, bookmark, reread)
        self._listening.add(events)
        return events

    def health(self, captured: Position) -> LogHealth:
        """Makes no API call, as alerts ask often."""
        usage = self._client.usage
        spent = self._client.spent()
        age = datetime.now(UTC).timestamp() - int(captured.mark) / 1e6
        return LogHealth(
            headroom_seconds=max(_DELETES_KEPT - age, 0),
            obstacle=Problem(spent.message, spent.fix) if spent else None,
            facts={"API calls in 24 hours": f"{usage[0]:,} of {usage[1]:,}"} if usage else {},
        )

    def close(self) -> None:
        self._client.close()
        for events in list(self._listening):
            events.close()
