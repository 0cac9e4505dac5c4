"""Iceberg in Glue on moto, in Iceberg's own REST server, and in Hive's metastore."""

import functools
from contextlib import ExitStack, closing

import pytest
from hive_metastore import ttypes
from pyiceberg.schema import Schema
from pyiceberg.types import LongType, NestedField

from tailrace.conformance.target_suite.rig import Rig, insert
from tailrace.conformance.targets import TargetConformance
from tailrace.model.destination import Mode
from tailrace.model.errors import TailraceError, Transient
from tailrace.targets.lake.tables.iceberg import hive
from tests.peers import lakes
from tests.servers.glue import GlueServer
from tests.servers.hive_metastore import Hive3Metastore, HiveMetastore
from tests.servers.iceberg_rest_server import IcebergRestServer
from tests.targets.lake.conftest import no_cloud_account  # noqa: F401
from tests.targets.lake.readers import Lake, local_store

pytestmark = pytest.mark.peers

SERVERS = {"glue": GlueServer, "rest": IcebergRestServer, "hive3": Hive3Metastore, "hive4": HiveMetastore}
every_catalog = pytest.mark.parametrize("catalog", SERVERS, indirect=True)


@pytest.fixture(scope="module")
def started():
    with ExitStack() as stack:
        yield functools.cache(lambda name: stack.enter_context(SERVERS[name]()))


@pytest.fixture
def catalog(request, started):
    server = started(request.param)
    server.clear()
    return server


@pytest.fixture
def lake(catalog, tmp_path):
    store = local_store(tmp_path / "lake")
    if isinstance(catalog, HiveMetastore):
        return lakes.HiveLake(store, catalog)
    return Lake(store, "iceberg", catalog=catalog.properties())


@every_catalog
def test_a_whole_task(lake, source, make_task, monkeypatch):
    lakes.follow_a_whole_task(lake, source, make_task, monkeypatch)


@pytest.mark.parametrize("catalog", ["rest", "hive3"], indirect=True)
def test_a_cycle_happens_once_whichever_write_it_is_cut_or_sleeps_at(lake, cleanup, monkeypatch):
    """Not on moto, which takes a commit to any version of a table. Glue takes one only to the newest."""
    monkeypatch.setattr(hive, "_LOCK_TIMEOUT_MS", 0)
    lakes.cut_and_take_over_at_every_write(lake, cleanup)


@every_catalog
def test_a_purge_leaves_no_old_value(lake, cleanup):
    TargetConformance().test_a_purge_leaves_no_old_value_and_is_harmless_to_repeat(Rig(lake, cleanup), Mode.HISTORY)


def lock(client, agent):
    table = ttypes.LockComponent(ttypes.LockType.EXCLUSIVE, ttypes.LockLevel.TABLE, "shop", "items")
    table.isTransactional = True
    response = client.lock(ttypes.LockRequest([table], user="etl", hostname="elsewhere", agentInfo=agent))
    assert response.state == ttypes.LockState.ACQUIRED
    return response.lockid


@pytest.mark.parametrize(
    ("catalog", "agent", "is_old", "waits"),
    [("hive4", "Tailrace", True, False), ("hive4", "Iceberg-Spark", True, True), ("hive3", "Tailrace", False, True)],
    indirect=["catalog"],
)
def test_a_lock_is_broken_only_if_it_is_ours_and_old(catalog, lake, cleanup, monkeypatch, agent, is_old, waits):
    if is_old:
        monkeypatch.setattr(hive, "_LOCK_TIMEOUT_MS", 0)
    lake.options["catalog"] |= {"lock-check-retries": "1"}
    rig = Rig(lake, cleanup)
    table = rig.create(rig.table())
    with catalog.client() as client:
        held = lock(client, agent)
        if waits:
            with pytest.raises(Transient):
                rig.apply(table, insert(id="1", body=None, n=None))
            assert not rig.stored(table)
            client.unlock(ttypes.UnlockRequest(held))
            Rig(lake, cleanup)
        else:
            rig.apply(table, insert(id="1", body=None, n=None))
        assert not client.show_locks(ttypes.ShowLocksRequest()).locks
    assert rig.stored(table).total() == 1


@pytest.mark.parametrize(
    ("catalog", "refused"), [("hive3", ["größe", "a-b $"]), ("hive4", ["größe"])], indirect=["catalog"]
)
def test_check_names_just_the_tables_that_hive_would_refuse(lake, cleanup, refused):
    rig = Rig(lake, cleanup)
    tables = [rig.table(name) for name in ("größe", "a-b $", "Plain_1")]
    assert [problem.table for problem in rig.target.check(tables)] == [
        str(table.name) for table in tables if table.name.name in refused
    ]
    for table in tables:
        if table.name.name in refused:
            with pytest.raises(TailraceError, match="not a valid object name"):
                rig.target._catalog.create(table.name, Schema(NestedField(1, "id", LongType())))
        else:
            rig.apply(rig.create(table), insert(id="1", body=None, n=None))
            assert rig.stored(table).total() == 1


@pytest.mark.parametrize("parameters", [{}, {"table_type": "DELTA"}])
@pytest.mark.parametrize("catalog", ["glue"], indirect=True)
def test_a_table_of_another_kind_is_refused_by_name(lake, cleanup, parameters):
    glue = lake.catalog().glue
    glue.create_database(DatabaseInput={"Name": "shop"})
    glue.create_table(DatabaseName="shop", TableInput={"Name": "items", "Parameters": {"owner": "bi", **parameters}})
    with closing(lake.open("other")) as target:
        (problem,) = target.check([Rig(lake, cleanup).table()])
    assert "not an Iceberg table" in problem.message
