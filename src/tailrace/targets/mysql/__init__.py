from dataclasses import replace

from tailrace.drivers import reaches
from tailrace.model.connector import Connector

CONNECTOR = Connector(
    title="MySQL",
    factory="tailrace.targets.mysql.dialect:create_target",
    method="extended inserts and staged merge",
    guarantee="exactly once: rows and position in one transaction",
    tested_against="real MySQL 8.0, 8.4 and 9.6",
    extra="mysql",
    reach=reaches.MYSQL,
    engine="mysql",
)
MARIADB = replace(
    CONNECTOR,
    title="MariaDB",
    method="bulk inserts and staged merge",
    tested_against="real MariaDB 10.11",
    extra="mariadb",
)
