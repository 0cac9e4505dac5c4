"""The target contract, for any warehouse."""

import secrets
from collections.abc import Sequence
from functools import partial

from tailrace.drivers.stores import database_store
from tailrace.model.checkpoint import Checkpoint, CycleRecord, Quarantined
from tailrace.model.connector import Endpoint
from tailrace.model.destination import Destination, Evolution, Mode
from tailrace.model.errors import Problem, TableError, TailraceError
from tailrace.model.purge import Purge
from tailrace.model.resumable import ResumableLoader
from tailrace.model.schema import TableName
from tailrace.model.store import Store
from tailrace.model.target import Cycle, Loader, Occupancy, Target, View
from tailrace.model.verification import VerificationRecord
from tailrace.targets.relational.alter_plan import alters
from tailrace.targets.relational.catalog import Stored
from tailrace.targets.relational.checks import refuse
from tailrace.targets.warehouse.alter import Alterer
from tailrace.targets.warehouse.change_log import has_present_rows
from tailrace.targets.warehouse.checks import WarehouseChecks
from tailrace.targets.warehouse.control import Control
from tailrace.targets.warehouse.cycle import Shared, WarehouseCycle
from tailrace.targets.warehouse.dialect import Warehouse
from tailrace.targets.warehouse.listings import Listings
from tailrace.targets.warehouse.load_tables import LoadTables, stem
from tailrace.targets.warehouse.loader import SnapshotLoader
from tailrace.targets.warehouse.local_database import LocalDatabase
from tailrace.targets.warehouse.parallel import for_each
from tailrace.targets.warehouse.purge import purging
from tailrace.targets.warehouse.resumable_loader import ResumableWarehouseLoader, Roster
from tailrace.targets.warehouse.stages import SpareStages, staging
from tailrace.targets.warehouse.view import Views


class WarehouseTarget(Target):
    runs_sql = True
    shares_tables = True
    purges = True
    hashes_past = False
    beyond_purge = "the warehouse's time travel, fail-safe copies, clones and query history, until they expire"

    def __init__(self, endpoint: Endpoint, warehouse: Warehouse) -> None:
        self._endpoint = endpoint
        self.warehouse = warehouse
        self._task = endpoint.task
        self.default_window = warehouse.window
        self.heartbeat = warehouse.heartbeat
        self.room_for_groups = min(self.room_for_groups, warehouse.types.longest // 2)
        self.sql_in_cycle = warehouse.transactional
        self._control = Control(warehouse, endpoint.task, endpoint.name)
        self._checks = WarehouseChecks(warehouse)
        self._local = LocalDatabase(warehouse.types)
        self._views = Views(warehouse, self._local, endpoint.task)
        self._loaders: set[SnapshotLoader] = set()
        self._roster = Roster(self._control)
        self._listings = Listings(warehouse)
        self._spares = SpareStages()
        self._shared = Shared(warehouse, self._control, self._local, self._views, self._listings, endpoint.task)

    def holds_impossible_dates(self, table: Destination) -> bool:
        return False

    def check(self, tables: Sequence[Destination]) -> list[Problem]:
        warehouse = self.warehouse
        problems = warehouse.problems()
        if any(not problem.warning for problem in problems):
            return problems
        if warehouse.most_tables and len(tables) > warehouse.most_tables:
            message = f"{warehouse.title} can commit {warehouse.most_tables} tables at once, and not {len(tables)}."
            problems.append(Problem(message, "Divide them between targets, each with its own `tables`."))
        names = [table.name for table in tables]
        problems += warehouse.table_problems(names)
        stored = warehouse.describe(names)
        return problems + self._checks.problems(tables, stored, self._control.owned(warehouse))

    def occupancy(self, tables: Sequence[Destination]) -> dict[TableName, Occupancy]:
        stored = self.warehouse.describe([table.name for table in tables])
        return self._control.occupancy(self.warehouse, tables, stored, self._has_rows)

    def _has_rows(self, table: Destination, stored: Stored) -> bool:
        warehouse = self.warehouse
        query = f"SELECT 1 AS one FROM {stored.relation}"
        if table.origin_column and warehouse.normalise_name(table.origin_column) in stored.columns:
            query += f" WHERE {warehouse.column(table.origin_column)} = {warehouse.text(self._task)}"
        return warehouse.any(query)

    def store(self) -> Store:
        return database_store(self._endpoint)

    def peek(self) -> Checkpoint:
        return self._control.checkpoint(self.warehouse)

    def open(self, owner: str, again: bool) -> Checkpoint:
        warehouse = self.warehouse
        control = self._control
        self._listings.forget()
        self._spares = SpareStages()
        try:
            control.create()
            control.take_over(owner, again)
            checkpoint = control.checkpoint(warehouse)
            leftovers = set(warehouse.control_tables(control.prefix))
            tokens = set(checkpoint.load_tokens)
            if again:
                leftovers -= {name for loader in tuple(self._loaders) for name in loader.stages.names}
                tokens |= self._roster.unkept
            spared = tuple(stem(control, token) for token in tokens)
            for_each([name for name in leftovers if not name.name.startswith(spared)], self._drop_stage)
            return checkpoint
        except TableError as error:
            fix = "The user must be able to create and drop tables in the control schema, `tailrace`."
            raise TailraceError(error.message, error.fix or fix) from error

    def _drop_stage(self, name: TableName) -> None:
        self._control.require_owner()
        self.warehouse.run(self.warehouse.drop_table(name))

    def evolve(self, evolution: Evolution) -> None:
        self._listings.forget()
        self._control.require_owner()
        self._views.lose(evolution.new.name)
        Alterer(self.warehouse, evolution, self._task).run()

    def purge(self, purge: Purge) -> None:
        self._control.require_owner()
        if self.warehouse.find(purge.table.name):
            for statement in purging(self.warehouse, purge, self._task):
                self.warehouse.run(statement)
        self._control.purge(purge)

    def loader(self, evolution: Evolution) -> Loader | None:
        if evolution.new.mode is Mode.CHANGES:
            return None
        stored = self._prepare_for_load(evolution)
        loader = SnapshotLoader(self.warehouse, self._control, self._local, evolution, stored, self._loaders.discard)
        self._loaders.add(loader)
        loader.create()
        return loader

    def resumable_loader(self, evolution: Evolution, token: str) -> ResumableLoader | None:
        if evolution.new.mode is Mode.CHANGES:
            return None
        stored = self._prepare_for_load(evolution)
        control = self._control
        make = partial(ResumableWarehouseLoader, self.warehouse, control, self._local, evolution, stored, self._roster)
        if token:
            loader = make(token)
            if loader.token == token and loader.resume():
                return loader
            self.discard_load(token)
        loader = make("")
        loader.create()
        return loader

    def discard_load(self, token: str) -> None:
        with staging(self.warehouse):
            LoadTables(self.warehouse, self._control, token).drop_all()

    def _prepare_for_load(self, evolution: Evolution) -> Stored | None:
        """Returns the table if it exists."""
        new = evolution.new
        refuse(self._checks.name_problems(new))
        self._control.require_owner()
        stored = self.warehouse.find(new.name)
        if stored and not alters(evolution):
            refuse(self._checks.column_problems(new, stored))
        return stored

    def begin(self, cycle_id: int) -> Cycle:
        return WarehouseCycle(self._shared, self._spares, cycle_id)

    def cycles(self, limit: int, through: int | None = None, pending: bool = False) -> list[CycleRecord]:
        return self._control.cycles(self.warehouse, limit, through, pending)

    def failed_cycles(self, limit: int, through: int | None = None) -> list[CycleRecord]:
        return self._control.failed_cycles(self.warehouse, limit, through)

    def forget(self) -> None:
        if self._control.knows_task(self.warehouse):
            owner = self._control.owner
            last = self.open(owner or secrets.token_hex(16), again=owner is not None)
            cycle = self.begin(last.cycle_id)
            try:
                cycle.commit(Checkpoint(cycle_id=last.cycle_id, next_seq=last.next_seq), last.tables, None, ())
            finally:
                cycle.abort()
            self._spares = SpareStages()
            for_each(self.warehouse.control_tables(self._control.prefix), self._drop_stage)

    def view(self) -> View:
        return self._views.open(self.peek().next_seq)

    def view_for_load(self) -> View:
        return self._views.open_unsteady()

    def reads_back(self, table: Destination) -> bool:
        return table.mode is not Mode.CHANGES or has_present_rows(table)

    def exceptions(self, limit: int) -> list[Quarantined]:
        return self._control.exceptions(self.warehouse, limit)

    def add_verifications(self, records: Sequence[VerificationRecord]) -> None:
        self._control.add_verifications(records)

    def obstacle(self) -> Problem | None:
        return self.warehouse.obstacle()

    def close(self) -> None:
        self.warehouse.close()
        self._local.close()
