"""Rows that SQL Server and Db2 change without telling their change tables."""

from contextlib import closing

import pytest

import tailrace
from tailrace.conformance.live.subject import Subject
from tailrace.conformance.source_suite.follower import needs
from tests.sources.vendors.following import open_source

ITEMS = {"id": "int", "body": "varchar(20)"}
DB2_ITEMS = {"ID": "INTEGER", "BODY": "VARCHAR(20)"}
TRACKING = {"method": "change_tracking", "poll": "1h"}


@pytest.mark.soak
@pytest.mark.parametrize("options", [{}, TRACKING], ids=["cdc", "change tracking"])
def test_a_restore_is_mended_though_the_server_has_passed_the_task_again(simulate, duckdb_target, options):
    database = simulate("sqlserver")
    database.allow_tracking()
    database.create("items", ITEMS)
    task = {"name": "shop", "source": {"url": database.url, "prepare": "auto", **options}, "target": duckdb_target.url}
    database.insert("items", (1, "kept"), (2, "after the backup"))
    tailrace.run(task, until_caught_up=True)
    database.sql('DELETE FROM "dbo.items" WHERE id = 2')
    database.fork()
    database.insert("items", (3, "after the restore"))
    tailrace.run(task, until_caught_up=True)
    assert duckdb_target.sql("SELECT id FROM dbo.items ORDER BY id") == [(1,), (3,)]


@pytest.mark.soak
@pytest.mark.parametrize("options", [{}, TRACKING], ids=["cdc", "change tracking"])
def test_a_restored_copy_in_the_place_of_an_azure_sql_database_is_mended(simulate, duckdb_target, options):
    database = simulate("sqlserver")
    database.set("edition", 5)
    database.allow_tracking()
    database.create("items", ITEMS)
    task = {"name": "shop", "source": {"url": database.url, "prepare": "auto", **options}, "target": duckdb_target.url}
    database.insert("items", (1, "kept"), (2, "after the backup"))
    tailrace.run(task, until_caught_up=True)
    database.sql('DELETE FROM "dbo.items" WHERE id = 2')
    database.sql('UPDATE "sys.databases" SET create_date = ?', "2030-02-02")
    database.insert("items", (3, "after the restore"))
    tailrace.run(task, until_caught_up=True)
    assert duckdb_target.sql("SELECT id FROM dbo.items ORDER BY id") == [(1,), (3,)]


@pytest.mark.soak
@pytest.mark.parametrize("options", [{}, TRACKING], ids=["cdc", "change tracking"])
def test_a_login_that_could_not_see_a_restore_is_refused(simulate, duckdb_target, options):
    database = simulate("sqlserver")
    database.allow_tracking()
    database.create("items", ITEMS)
    database.sql('DELETE FROM "sys.database_recovery_status"')
    task = {"name": "shop", "source": {"url": database.url, "prepare": "auto", **options}, "target": duckdb_target.url}
    with pytest.raises(tailrace.TailraceError, match="GRANT VIEW ANY DATABASE"):
        tailrace.run(task, until_caught_up=True)


def test_azure_sql_database_is_not_asked_for_a_recovery_fork(simulate):
    database = simulate("sqlserver")
    database.create("items", ITEMS)
    database.set("edition", 5)
    database.set("denied", "database_recovery_status")
    with closing(Subject.of("source", database.url, TRACKING).create_source("shop")) as source:
        assert len(source.tables()) == 1


@pytest.mark.parametrize(("platform", "history"), [("DB2/LINUXX8664", "DB_HISTORY"), ("DB2", "SYSCOPY")])
def test_db2s_load_puts_only_its_own_table_in_doubt(simulate, cleanup, platform, history):
    database = simulate("db2", platform=platform)
    database.create("ITEMS", DB2_ITEMS)
    database.create("OTHERS", DB2_ITEMS)
    source = open_source(cleanup, database)
    items, others = source.tables()
    database.run_utility("REORG", "OTHERS")
    database.run_utility("LOAD", "ITEMS")
    loaded, reorganised = source.tables()
    assert source.harmless(items, loaded).doubts
    assert reorganised == others

    database.set("denied", history)
    (problem,) = source.check(needs(source, "items"))
    assert not problem.warning
    assert history in problem.statements[0]
