import pytest

from tailrace.conformance.targets import TargetConformance
from tests.targets.mysql_driver import MySQLDriver


class TestMySQL(TargetConformance):
    @pytest.fixture
    def driver(self, mysql_target):
        return MySQLDriver(mysql_target)
