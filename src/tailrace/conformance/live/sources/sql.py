"""Any database that SQLAlchemy can write to, read by comparing copies."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import date
from decimal import Decimal
from typing import Any

import sqlalchemy as sa

from tailrace.conformance.live.sources.scratch import ScratchDriver
from tailrace.conformance.live.subject import Subject
from tailrace.conformance.source_suite.driver import Capability, Writer
from tailrace.conformance.source_suite.follower import Row
from tailrace.model.source import Source

AWKWARD = "é'%s :a\n"


class _Writer(Writer):
    def __init__(self, connection: sa.Connection, tables: Mapping[str, sa.Table]) -> None:
        self._run = connection.execute
        self._tables = tables

    def insert(self, table: str, rows: Sequence[tuple[int, str | None]]) -> None:
        self._run(self._tables[table].insert(), [{"id": id_, "body": body} for id_, body in rows])

    def update(self, table: str, id_: int, to: tuple[int, str | None]) -> None:
        self._run(self._tables[table].update().filter_by(id=id_).values(id=to[0], body=to[1]))

    def delete(self, table: str, id_: int) -> None:
        self._run(self._tables[table].delete().filter_by(id=id_))

    def truncate(self, table: str) -> None:
        self._run(self._tables[table].delete())


class Driver(ScratchDriver):
    creates = (
        "It makes tables named {scratch}_* in the default schema, and copies of them on this machine, and removes "
        "them. It writes about 35 MB, with transactions, primary keys and UPDATE."
    )
    lacks = frozenset(
        {Capability.EVERY_CHANGE, Capability.FOOTPRINT, Capability.LOSE_LOG}
        | {Capability.LOCATE_POSITION, Capability.LOCATE_TIME, Capability.TRANSACTION_MARKS}
    )
    options: Mapping[str, object] = {"max_deletes": "100%", "poll": "50ms"}
    samples: Sequence[tuple[Any, object, str]] = (
        (sa.BigInteger(), -(2**62), str(-(2**62))),
        (sa.Numeric(12, 3), Decimal("-0.5"), "-0.500"),
        (sa.Unicode(20), AWKWARD, AWKWARD),
        (sa.Date(), date(2030, 1, 2), "2030-01-02"),
    )
    """Each has a type, a value as the application writes it, and its canonical text."""

    def __init__(self, subject: Subject) -> None:
        super().__init__(subject)
        self.engine = sa.create_engine(subject.url.removeprefix("sql+"))
        self.removals.callback(self.engine.dispose)
        self._tables: dict[str, sa.Table] = {}

    def create_source(self, task: str) -> Source:
        return self.subject.create_source(task, **self.options)

    def create_table(self, table: str, *columns: sa.Column[Any]) -> None:
        self._tables[table] = sa.Table(self.name(table), sa.MetaData(), *columns)
        self._tables[table].create(self.engine)
        self.removals.callback(self._tables[table].drop, self.engine)

    def create(self, table: str, keyed: bool = True) -> None:
        id_ = sa.Column("id", sa.Integer, primary_key=keyed, autoincrement=False)
        self.create_table(table, id_, sa.Column("body", sa.Text))

    @contextmanager
    def begin(self) -> Iterator[Writer]:
        with self.engine.begin() as connection:
            yield _Writer(connection, self._tables)

    def create_samples(self, table: str) -> None:
        columns: list[sa.Column[Any]] = []
        for place, (type_, _, _) in enumerate(self.samples):
            columns.append(sa.Column(f"c{place}", type_, primary_key=place == 0, autoincrement=False))
        self.create_table(table, *columns)

    def insert_samples(self, table: str) -> list[Row]:
        _, written, canonical = zip(*self.samples, strict=True)
        with self.engine.begin() as connection:
            for values in (written, [2]):
                row = {f"c{place}": value for place, value in enumerate(values)}
                connection.execute(self._tables[table].insert(), row)
        return [canonical, ("2", *[None] * (len(written) - 1))]

    def footprint(self) -> object:
        inspector = sa.inspect(self.engine)
        ours = [name for name in sorted(inspector.get_table_names()) if self.subject.scratch in name.lower()]
        schemas = []
        with suppress(NotImplementedError):  # Some systems have none.
            schemas = inspector.get_schema_names()
        return schemas, {name: repr(inspector.get_columns(name)) for name in ours}

    def drop_column(self, table: str, column: str) -> None:
        drop = "DROP" if self.engine.url.get_backend_name() == "firebird" else "DROP COLUMN"
        with self.engine.begin() as connection:
            connection.exec_driver_sql(f"ALTER TABLE {self.name(table)} {drop} {column}")
