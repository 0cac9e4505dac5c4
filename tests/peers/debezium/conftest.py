import pytest

from tests.servers.apicurio import Apicurio
from tests.servers.kafka import KafkaServer
from tests.servers.mysql import MySQLServer


@pytest.fixture(scope="package")
def kafka():
    with KafkaServer() as server:
        yield server


@pytest.fixture(scope="package")
def apicurio():
    with Apicurio() as server:
        yield server


@pytest.fixture(scope="package")
def mysql_server():
    with MySQLServer() as server:
        yield server


@pytest.fixture
def mysql(mysql_server):
    with mysql_server.create_database() as database:
        yield database
