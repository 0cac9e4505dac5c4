from dataclasses import replace

from tailrace.drivers import reaches
from tailrace.model.connector import Connector

CONNECTOR = Connector(
    title="MySQL",
    factory="tailrace.sources.mysql.source:MySQLSource",
    method="row binlog",
    guarantee="every committed change, in commit order",
    tested_against="real MySQL 8.0, 8.4 and 9.6",
    extra="mysql",
    reach=reaches.MYSQL,
    engine="mysql",
)
MARIADB = replace(CONNECTOR, title="MariaDB", tested_against="real MariaDB 10.11", extra="mariadb")
