import pytest

from tailrace.conformance.targets import TargetConformance
from tests.targets.drivers import DuckDBDriver, PostgresDriver


class TestPostgres(TargetConformance):
    @pytest.fixture
    def driver(self, target):
        settings = ("DateStyle = German", "TimeZone = 'Asia/Tokyo'", "bytea_output = escape", "extra_float_digits = -3")
        target.sql("; ".join(f"ALTER DATABASE {target.name} SET {setting}" for setting in settings))
        return PostgresDriver(target)


class TestDuckDB(TargetConformance):
    @pytest.fixture
    def driver(self, tmp_path):
        return DuckDBDriver(tmp_path / "shop.duckdb")
