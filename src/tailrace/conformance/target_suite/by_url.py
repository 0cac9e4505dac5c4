"""Drives any SQL engine or warehouse, given its URL.

It reads through the target's own dialect, so it cannot catch a value that is misspelled alike on the way in and out.
"""

from collections.abc import Mapping, Sequence
from contextlib import closing

import pytest

from tailrace.conformance.target_suite.driver import Row
from tailrace.conformance.target_suite.scratch import ScratchDriver, create_target
from tailrace.conformance.target_suite.warehouse import WarehouseDriver
from tailrace.model.destination import Destination
from tailrace.model.schema import Column, Kind, TableName, Type
from tailrace.targets.sql.dbapi.dialect import DbapiDialect
from tailrace.targets.sql.dialect import Dialect
from tailrace.targets.sql.loader import drop
from tailrace.targets.sql.table import SqlTable
from tailrace.targets.sql.target import SqlTarget
from tailrace.targets.warehouse.target import WarehouseTarget


class UrlDriver(ScratchDriver):
    def __init__(self, url: str, options: Mapping[str, object] | None = None) -> None:
        super().__init__(url, options)
        self.dialect: Dialect = self._reader.dialect
        if self.dialect.title == "SQLite":
            self.unfit = (Type(Kind.FLOAT, 64), "1.5", "NaN")  # It keeps any decimal, as text.
        self.evicts = not isinstance(self.dialect, DbapiDialect)
        self.snapshots = self.dialect.has_snapshots
        self.empty_text = self.dialect.title != "Oracle"
        if self.dialect.title == "Oracle":  # It has no name with a double quote.
            names = ["select", "Mixed Case", "it's; -- \\", "100%s {0} $1 ? :x", "長さ", "t", "s", "c0", "n"]
            self.awkward_names = "Pick.List %s $1 ", names
        self.require_empty()

    def read(self, table: TableName, columns: Sequence[Column]) -> Sequence[Row] | None:
        with self.dialect.session(write=False) as session:
            stored = session.glance(table)
            if stored is None:
                return None
            if not columns:
                return []
            bound = SqlTable(self.dialect, Destination(table, tuple(columns)), stored, "")
            rows = bound.read(session, bound.refs(bound.names), f"FROM {stored.relation} t")
            return list(zip(*(rows.column(name).to_pylist() for name in bound.names), strict=True))

    def footprint(self) -> list[TableName]:
        with self.dialect.session(write=False) as session:
            return sorted(name for name in session.tables_named("tailrace_") if "_stage_" not in name.name)

    def sql_name(self, table: TableName) -> str:
        return self.dialect.for_user([f" {self.dialect.table(table)}"])[0].strip(" ;")

    def sql_column(self, name: str) -> str:
        return self.dialect.quote(name)

    def sql_concat(self, left: str, right: str) -> str:
        bars = self.dialect.title in ("SQLite", "PostgreSQL", "postgresql", "Oracle", "Db2", "DuckDB", "Firebird")
        return super().sql_concat(left, right) if bars else f"CONCAT({left}, {right})"

    def close(self) -> None:
        if names := [*self._made, *self.footprint()]:
            with self.dialect.session() as session:
                drop(self.dialect, session, names)
        self._reader.close()


def driver_for(url: str, options: Mapping[str, object]) -> UrlDriver | WarehouseDriver:
    with closing(create_target(url, options, "reader")) as target:
        if isinstance(target, SqlTarget):
            return UrlDriver(url, options)
        if not isinstance(target, WarehouseTarget):
            pytest.exit("That target needs a driver of its own: see docs/internals/connectors.md.")
    driver = WarehouseDriver(url, options)
    driver.require_empty()
    return driver
