"""`copy_schema` from PostgreSQL to PostgreSQL.

pg_dump gives the statements. Tables are made bare before their load, with only their keys. Indexes and constraints
follow beside the stream. Whatever reacts to a write, or would keep a column from being altered, waits for the cutover.
"""

import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial

from tailrace.drivers.postgres.connection import Server, quote
from tailrace.migration.contract import Left, Moved, SchemaCopy
from tailrace.migration.postgres import notes
from tailrace.migration.postgres.finish import Finisher
from tailrace.migration.postgres.items import Blueprint, Item, Stage
from tailrace.migration.postgres.large_objects import LargeObjects
from tailrace.migration.postgres.obstacles import clear_obstacles
from tailrace.migration.postgres.partitions import follow_partitions
from tailrace.migration.postgres.reader import SchemaReader
from tailrace.migration.postgres.readiness import problems
from tailrace.migration.postgres.restorer import Restorer, attempt
from tailrace.migration.postgres.rules import LOCK_TIMEOUT
from tailrace.model.checkpoint import from_json, to_json
from tailrace.model.errors import Locked, Problem
from tailrace.model.schema import TableName
from tailrace.targets.postgres.privileges import may_silence
from tailrace.targets.sql.layout import INDEX_MARK

log = logging.getLogger(__name__)

_LAST_BLUEPRINT = "blueprint"
_CUTOVER_LOCK_TIMEOUT = "30s"
_REACT_TO_WRITES = {"FK CONSTRAINT", "TRIGGER", "RULE", "ROW SECURITY"}


class PostgresSchemaCopy(SchemaCopy):
    def __init__(self, source_url: str, target_url: str, task: str) -> None:
        self._reader = SchemaReader(source_url)
        settings = {"search_path": "", "check_function_bodies": "off", "lock_timeout": LOCK_TIMEOUT}
        self._server = Server(target_url, "target", **settings)
        self._task = task
        self._way_made_for: Blueprint | None = None
        self._built_for: Blueprint | None = None
        self._built_tables: set[TableName] = set()
        self._before_cutover: tuple[Blueprint, set[str]] | None = None
        """These are the labels of what had been made when this cutover began."""

    @contextmanager
    def _restoring(self, blueprint: Blueprint) -> Iterator[Restorer]:
        with closing(self._server.connect()) as connection:
            yield Restorer(self._server, connection, self._task, blueprint)

    def check(self, tables: Sequence[Moved]) -> list[Problem]:
        return problems(self._reader, self._server, tables)

    def before_load(self, tables: Sequence[Moved], loading: Collection[TableName]) -> list[Problem]:
        blueprint = self._reader.read(tables)
        found = []
        with self._restoring(blueprint) as restorer:
            self._clear_obstacles(restorer, tables)
            items = blueprint.tables
            due = [moved for moved in tables if moved.name in loading and moved.name in items and not moved.owned]
            for moved in due:
                if error := attempt(partial(_make_table, restorer, items[moved.name], moved)):
                    message = f"{moved.name} cannot be made as the source has it. {error.message}"
                    found.append(Problem(message, error.fix, table=str(moved.name)))
        return found

    def make_way(self, tables: Sequence[Moved]) -> bool:
        if not any(moved.owned for moved in tables):
            return False
        blueprint = self._reader.read(tables)
        if blueprint is self._way_made_for:
            return False
        with self._restoring(blueprint) as restorer:
            return self._clear_obstacles(restorer, tables)

    def _clear_obstacles(self, restorer: Restorer, tables: Sequence[Moved]) -> bool:
        changed = clear_obstacles(restorer, {moved.name for moved in tables if moved.owned})
        self._way_made_for = restorer.blueprint
        return changed

    def after_load(self, tables: Sequence[Moved], catch_up: Callable[[], None]) -> None:
        blueprint = self._reader.read(tables)
        streaming = {moved.name for moved in tables if moved.streaming}
        is_built = blueprint is self._built_for and streaming == self._built_tables
        if not streaming or is_built:
            return
        catch_up()
        with self._restoring(blueprint) as restorer:
            with restorer.transaction():
                notes.write(restorer.connection, self._task, _LAST_BLUEPRINT, to_json(blueprint))
            with self._server.errors():
                silences = may_silence(restorer.connection)
            chosen = [
                item
                for item in blueprint.items.values()
                if item.table in streaming and item.stage <= Stage.AFTER_LOAD and item.kind != "TABLE"
            ]
            # A foreign key refuses the stream's rows, which come table by table, unless it can be silenced.
            usable = [item for item in chosen if item.kind != "FK CONSTRAINT" or silences]
            due = [item for item in blueprint.with_needs(usable) if item.table is None or item.table in streaming]
            self._build_all(restorer, [item for item in due if item.kind != "TABLE"])
        self._built_for = blueprint
        self._built_tables = streaming

    def _build_all(self, restorer: Restorer, items: Sequence[Item]) -> None:
        """A table that someone keeps locked does not hold up the others."""
        locked: list[str] = []
        for item in items:
            if any(need in locked for need in item.needs):
                locked.append(item.label)
                continue
            try:
                self._build(restorer, item)
            except Locked:
                locked.append(item.label)
        if locked:
            raise Locked(f"Waiting for a lock on the target, to build {locked[0]}.")

    def _build(self, restorer: Restorer, item: Item) -> None:
        is_new = not restorer.is_current(item)
        if is_new and item.rule:
            log.debug("Building %s on the target.", item.label)
        if error := attempt(partial(restorer.make, item, beside_stream=True)):
            log.warning("%s could not be built, and is tried again at cutover. %s", item.label, error.message)
        if is_new:
            # The source may have dropped it while it was being built.
            self._way_made_for = None

    def cutover(self, tables: Sequence[Moved]) -> list[Left]:
        blueprint = self._reader.read(tables)
        with self._finishing(blueprint) as restorer, closing(self._reader.server.connect()) as source:
            finisher = Finisher(restorer)
            large_objects = LargeObjects(self._reader.server, source, restorer)
            is_whole = not blueprint.holds_back and not any(moved.shape.where for moved in tables)
            left = large_objects.copy(tables, is_whole)
            return [*finisher.finish(), *left, *finisher.give_access(large_objects.access)]

    def cutover_without_source(self) -> list[Left]:
        with closing(self._server.connect()) as connection, self._server.errors():
            stored = notes.read(connection, self._task, _LAST_BLUEPRINT).get("")
        if stored is None:
            return super().cutover_without_source()
        unknown = Left("large objects, and any migration of the last moments", "the source is gone")
        with self._finishing(from_json(Blueprint, stored)) as restorer:
            finisher = Finisher(restorer)
            return [*finisher.finish(), *finisher.give_access(()), unknown]

    @contextmanager
    def _finishing(self, blueprint: Blueprint) -> Iterator[Restorer]:
        with self._restoring(blueprint) as restorer:
            self._before_cutover = blueprint, set(restorer.made)
            restorer.execute(f"SET lock_timeout = '{_CUTOVER_LOCK_TIMEOUT}'")
            yield restorer

    def reopen(self) -> None:
        if not self._before_cutover:
            return
        blueprint, earlier = self._before_cutover
        with self._restoring(blueprint) as restorer:
            restorer.execute(f"SET lock_timeout = '{_CUTOVER_LOCK_TIMEOUT}'")
            for item in list(restorer.made.values()):
                if item.kind in _REACT_TO_WRITES and item.label not in earlier and item.label in restorer.made:
                    restorer.drop(item)

    def close(self) -> None:
        self._reader.close()
        self._server.interrupt()


def _make_table(restorer: Restorer, item: Item, moved: Moved) -> None:
    blueprint = restorer.blueprint
    earlier = restorer.made.get(item.label)
    if restorer.exists(item.label):
        if earlier is None:
            # The table is the user's, or one that the engine has made.
            return
        if earlier.statements != item.statements and not restorer.has_rows(moved.name):
            # The source has altered it while it was loading, and the engine alters only tables that have joined.
            restorer.drop(earlier)
            restorer.look_again()
    for needed in blueprint.with_needs([item]):
        if not restorer.exists(needed.label):
            restorer.make(needed)
    _make_keys(restorer, moved)
    if any(relation.root == moved.name and relation.bound for relation in blueprint.relations):
        restorer.look_again()
        follow_partitions(restorer, moved.name)


def _make_keys(restorer: Restorer, moved: Moved) -> None:
    """Where the source's key cannot be made yet, an index of our own lets the stream find its rows."""
    key = moved.shape.destination.key
    is_indexed = False
    for item in restorer.blueprint.items.values():
        if item.rule and item.rule.table == moved.name and item.stage is Stage.BEFORE_LOAD:
            error = attempt(partial(restorer.make, item))
            is_indexed |= error is None and set(item.rule.columns) == set(key)
    if key and not is_indexed:
        index = quote(f"key{INDEX_MARK}{moved.table.id}")
        restorer.execute(f"CREATE INDEX IF NOT EXISTS {index} ON {quote(*moved.name)} ({', '.join(map(quote, key))})")
