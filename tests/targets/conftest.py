import pytest

from tailrace.conformance.targets import Rig
from tests.targets.drivers import DuckDBDriver, PostgresDriver


@pytest.fixture
def postgres(target, cleanup):
    """A task that has opened its target, in which the schema `shop` exists."""
    target.sql("CREATE SCHEMA shop")
    yield Rig(PostgresDriver(target), cleanup)
    cleanup.close()


@pytest.fixture
def duck(tmp_path, cleanup):
    rig = Rig(DuckDBDriver(tmp_path / "tailrace.duckdb"), cleanup)
    rig.driver.sql("CREATE SCHEMA shop")
    return rig


@pytest.fixture(params=["postgres", "duck"])
def either(request):
    return request.getfixturevalue(request.param)
