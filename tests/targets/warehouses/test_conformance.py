"""The conformance suite: whole on a simulator of each vendor, and on any real service whose settings are given."""

import os
from contextlib import closing

import pytest
import yaml

from tailrace.conformance.target_rig import Change
from tailrace.conformance.targets import TargetConformance
from tailrace.model.batch import Op
from tailrace.model.destination import Destination, Mode
from tailrace.model.errors import TableError
from tailrace.model.schema import TEXT, Column, TableName
from tests.targets.warehouses.drivers import WarehouseDriver

# As awkward as each allows, where it does not allow the suite's own.
NAMES = {
    "Doris": ("Pick-List", ["select", 'a "b"', "it's; --", "100%s {0} $1 ? :x", "長さ", "t", "s", "c0", "op"]),
    "Databricks": ('Pick`"List";%s$1', ["select", "a `b`", "it's; -- \\", "100%s {0} $1 ? :x", "長さ", "t", "s", "op"]),
    "BigQuery": ("Pick List-1", ["select", "a 'b'", "100% -- #", ":x", "長さ", "t", "s", "c0", "op"]),
}


class Conformance(TargetConformance):
    def test_awkward_names_are_only_names(self, rig):
        if (title := rig.target.warehouse.title) not in NAMES:
            return super().test_awkward_names_are_only_names(rig)
        with pytest.raises(TableError, match=f"{title} does not allow"):
            super().test_awkward_names_are_only_names(rig)
        name, names = NAMES[title]
        for key in (tuple(names[:2]), ()):
            columns = tuple(Column(name, TEXT) for name in names)
            table = rig.create(Destination(TableName("shop", f"{name}{len(key)}"), columns, key, key, Mode.MIRROR))
            first, second = {name: name for name in names}, {name: f"{name}'" for name in names}
            rig.apply(table, Change(Op.INSERT, None, first))
            rig.apply(table, Change(Op.UPDATE, first, second))
            assert list(rig.stored(table).elements()) == [tuple(second.values())]


class TestSimulated(Conformance):
    """conftest.py says which part of it CI runs."""


@pytest.mark.soak
class TestReal(Conformance):
    """TAILRACE_TEST_WAREHOUSE holds a target as a task file would. Its schemas `shop` and `tailrace` are emptied."""

    @pytest.fixture
    def driver(self):
        if not (settings := yaml.safe_load(os.environ.get("TAILRACE_TEST_WAREHOUSE", ""))):
            pytest.skip("TAILRACE_TEST_WAREHOUSE names no warehouse.")
        with closing(WarehouseDriver(settings if isinstance(settings, dict) else {"url": settings})) as driver:
            driver.empty()
            yield driver
