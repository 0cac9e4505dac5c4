"""The conformance suite, whole, on a simulator of each vendor."""

from contextlib import ExitStack, closing

import pytest

from tailrace.conformance.target_suite.by_url import driver_for
from tailrace.conformance.target_suite.rig import Rig, insert
from tailrace.model.destination import Evolution
from tailrace.model.schema import BIGINT, TableName
from tests.harness.capabilities import PinnedTarget
from tests.targets.warehouses.drivers import split


class TestSimulated(PinnedTarget):
    """conftest.py says which part of it CI runs."""


@pytest.mark.parametrize("vendor", ["doris"])
def test_the_suite_leaves_a_database_of_the_users_as_it_was(engine):
    url, options = split(engine.target)
    with closing(driver_for(url, options)) as driver, ExitStack() as stack:
        driver.reader.provide("shop")
        driver.reader.run(driver.reader.create_stage(TableName("shop", "theirs"), {"op": BIGINT}))
        rig = Rig(driver, stack)
        rig.apply(table := rig.create(rig.table()), insert(id="1", body="one", n=None))
        assert list(rig.stored(table)) == [("1", "one", None)]
        with pytest.raises(pytest.exit.Exception, match=r"has a table shop\.theirs"):
            rig.create(rig.table("theirs"))
        with pytest.raises(pytest.exit.Exception, match=r"has a table shop\.theirs"):
            rig.target.resumable_loader(Evolution(None, rig.table("theirs")), "")
        with pytest.raises(pytest.exit.Exception, match="control tables"):
            driver_for(url, options)
    assert list(engine.tables) == [("shop", "theirs")]
