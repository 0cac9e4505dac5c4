"""MySQL and MariaDB, as the conformance suite and the other tests here drive them."""

import socket
from contextlib import suppress

from tailrace.model.schema import Kind, Type
from tailrace.targets import mysql
from tailrace.targets.mysql.exchange import Statement
from tailrace.targets.mysql.session import MySQLSession
from tests.targets.drivers import SqlDriver
from tests.targets.outages import outage

_TRUTHS = {"1": "t", "0": "f"}


class MySQLDriver(SqlDriver):
    connector = mysql.CONNECTOR
    unfit = (Type(Kind.DECIMAL, 10, 2), "1.50", "1.505")

    def __init__(self, database):
        database.schema = self.schema
        self.database, self.url, self.reading, self.sql = database, database.url, database.reading, database.sql

    def read(self, table, columns):
        rows = super().read(table, columns)
        return rows and [tuple(map(as_the_source_had_it, row, columns)) for row in rows]

    def footprint(self):
        return self.sql("SHOW TABLES")

    def outage(self, number, side):
        exchange = MySQLSession._exchange

        def hang_up(session):
            """The error is then the driver's own."""
            if session.connection.open:
                with suppress(OSError):
                    session.connection._sock.shutdown(socket.SHUT_RDWR)
            exchange(session, [Statement(b"SELECT 1")], [])

        return outage(MySQLSession, ("_exchange", "_insert"), number, side, hang_up)

    def sql_name(self, table):
        return table.name

    def sql_concat(self, left, right):
        return f"CONCAT({left}, {right})"


def as_the_source_had_it(value, column):
    if value is not None and column.type.kind is Kind.TIMESTAMPTZ:
        return value.removesuffix("+00") + "+00"
    return _TRUTHS.get(value, value) if column.type.kind is Kind.BOOL else value
