"""Warehouses as the conformance suite drives them: simulated, or at a URL."""

from contextlib import closing

import pyarrow as pa

from tailrace.conformance.targets import TargetDriver
from tailrace.formats import typed
from tailrace.model.connector import Endpoint, find, scheme_of
from tailrace.model.schema import Kind, TableName, Type


def create_target(settings, task="conformance", **more):
    options = {**settings, **more}
    connector = find("target", scheme_of(url := options.pop("url")))
    return connector.create(Endpoint(url, connector.options(**options), task, "default"))


def _texts(rows, columns):
    """Whatever types the warehouse has for them, as the source would spell them."""
    texts = []
    for place, column in enumerate(columns):
        name = "VARCHAR" if pa.types.is_string(rows.schema.types[place]) else typed.type_name(column.type)
        texts.append(typed.spell(f"CAST(c{place} AS {name})", name))
    found = typed.evaluate(f"SELECT {', '.join(texts)} FROM rows", rows=typed.numbered(rows.columns))
    return list(zip(*(column.to_pylist() for column in found.columns), strict=True))


class WarehouseDriver(TargetDriver):
    """Reads through a connection of its own."""

    unfit = (Type(Kind.DECIMAL, 10, 2), "1.50", "1.505")

    def __init__(self, settings):
        self.settings, self.reader = settings, create_target(settings).warehouse
        self.atomic = self.reader.transactional

    def open(self, task):
        return create_target(self.settings, task)

    def read(self, table, columns):
        reader = self.reader
        if (listing := reader.listing(table)) is None:
            return None
        types = [listing[reader.known_as(column.name)].type for column in columns]
        query = f"SELECT {', '.join(reader.column(column.name) for column in columns)} FROM {reader.table(table)}"
        return [row for part in reader.select(query, types) for row in _texts(part, columns)]

    def footprint(self):
        schemas = (self.reader.place(TableName(schema, "")).schema for schema in (self.schema, "tailrace"))
        return sorted((schema, table) for schema in schemas for table in self.reader._list(schema, "1 = 1"))

    def empty(self):
        for name in self.footprint():
            self.reader.run(self.reader.drop_table(TableName(*name)))

    def close(self):
        self.reader.close()


class SimulatedDriver(WarehouseDriver):
    """Reads the simulator's own storage."""

    def __init__(self, engine, **options):
        super().__init__(engine.target | options)
        self.engine = engine

    def read(self, table, columns):
        engine, name = self.engine, tuple(self.reader.place(table))
        with engine.lock, closing(engine.database.cursor()) as cursor:
            if name not in engine.tables:
                return None
            names = ", ".join(engine.quoted(self.reader.spell(column.name)) for column in columns)
            return _texts(cursor.sql(f"SELECT {names} FROM {engine.quoted(*name)}").to_arrow_table(), columns)

    def footprint(self):
        return sorted(self.engine.tables), sorted(self.engine.schemas)
