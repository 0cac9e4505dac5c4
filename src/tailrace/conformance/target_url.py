"""The suite for targets, against an empty database of yours on any engine that uses the shared SQL merge:

TAILRACE_TEST_TARGET_URL=oracle://... pytest --pyargs tailrace.conformance.target_url

It drops the tables that it makes. It reads through the target's own dialect, so it cannot catch a value that is
misspelled alike on the way in and out.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

import pytest

from tailrace.conformance.target_driver import Row, TargetDriver
from tailrace.conformance.targets import TargetConformance
from tailrace.model.connector import Endpoint, find, scheme_of
from tailrace.model.destination import Destination, Evolution
from tailrace.model.schema import Column, Kind, TableName, Type
from tailrace.targets.sql.bound import BoundDialect
from tailrace.targets.sql.loader import drop
from tailrace.targets.sql.table import SqlTable
from tailrace.targets.sql.target import SqlTarget


class UrlDriver(TargetDriver):
    unfit: tuple[Type, str, str] | None = (Type(Kind.DECIMAL, 10, 2), "1.50", "1.505")

    def __init__(self, url: str) -> None:
        self._url, self._made = url, set[TableName]()
        self._reader = self._create("reader")
        self.dialect = dialect = self._reader.dialect
        if dialect.title == "SQLite":
            self.unfit = (Type(Kind.FLOAT, 64), "1.5", "NaN")  # It keeps any decimal, as text.
        self.evicts = not isinstance(dialect, BoundDialect)
        self.snapshots, self.empty_text = dialect.has_snapshots, dialect.title != "Oracle"
        if self.footprint():
            self._reader.close()
            pytest.exit(
                "That database has Tailrace's control tables, which the suite would drop. Give it an empty one."
            )

    def _create(self, task: str) -> SqlTarget:
        connector = find("target", scheme_of(self._url))
        target = connector.create(Endpoint(self._url, connector.options(), task, "default"))
        if not isinstance(target, SqlTarget):
            pytest.exit(f"{connector.title} needs a driver of its own: see docs/connectors.md.")
        return target

    def open(self, task: str) -> SqlTarget:
        target: Any = self._create(task)

        def noting(method: Any) -> Any:
            def noted(evolution: Evolution) -> Any:
                name = evolution.new.name
                if name not in self._made and self.read(name, evolution.new.columns[:0]) is not None:
                    pytest.exit(
                        f"That database has a table {name}, which the suite would change. Give it an empty one."
                    )
                self._made.add(name)
                return method(evolution)

            return noted

        target.evolve, target.loader = noting(target.evolve), noting(target.loader)
        opened: SqlTarget = target
        return opened

    def read(self, table: TableName, columns: Sequence[Column]) -> Sequence[Row] | None:
        with self.dialect.session(write=False) as session:
            if (stored := session.glance(table)) is None or not columns:
                return None if stored is None else []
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
        bars = self.dialect.title in ("SQLite", "PostgreSQL", "postgresql", "Oracle", "Db2", "DuckDB")
        return super().sql_concat(left, right) if bars else f"CONCAT({left}, {right})"

    def close(self) -> None:
        if names := [*self._made, *self.footprint()]:
            with self.dialect.session() as session:
                drop(self.dialect, session, names)
        self._reader.close()


class TestByUrl(TargetConformance):
    @pytest.fixture
    def driver(self) -> Iterator[TargetDriver]:
        if not (url := os.environ.get("TAILRACE_TEST_TARGET_URL")):
            pytest.skip("Set TAILRACE_TEST_TARGET_URL to an empty database.")
        with closing(UrlDriver(url)) as driver:
            yield driver
