from dataclasses import replace

from tailrace.drivers import reaches
from tailrace.model.connector import Connector
from tailrace.model.reach import Reach, UrlKind

CONNECTOR = Connector(
    title="Any SQLAlchemy database",
    factory="tailrace.targets.generic.backends:create_target",
    method="the driver's executemany and staged merge",
    guarantee="exactly once: rows and position in one transaction",
    tested_against="real SQLite, PostgreSQL 15, MariaDB 10.11 and Firebird 3",
    extra="sql",
    reach=reaches.SQLALCHEMY,
)
SQLITE = replace(CONNECTOR, title="SQLite", tested_against="real SQLite", reach=Reach(UrlKind.PATH))
