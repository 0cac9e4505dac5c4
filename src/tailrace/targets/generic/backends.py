"""Creates the generic target, with the dialect that suits its URL's engine."""

from tailrace.drivers.alchemy.connection import Server
from tailrace.model.connector import Endpoint
from tailrace.targets.generic.dialect import GenericDialect
from tailrace.targets.generic.firebird import Firebird
from tailrace.targets.generic.mysql import MySQL
from tailrace.targets.generic.postgres import PostgreSQL
from tailrace.targets.generic.sqlite import SQLite
from tailrace.targets.sql.bound_target import BoundTarget


def create_target(endpoint: Endpoint) -> BoundTarget:
    url = f"sql+{endpoint.url}" if endpoint.url.lower().startswith("sqlite") else endpoint.url
    server = Server(url, "target", endpoint.folder)
    known = {"sqlite": SQLite, "postgresql": PostgreSQL, "mysql": MySQL, "mariadb": MySQL, "firebird": Firebird}
    dialect_class = known.get(server.url.get_backend_name(), GenericDialect)
    return BoundTarget(endpoint, dialect_class(endpoint, server))
