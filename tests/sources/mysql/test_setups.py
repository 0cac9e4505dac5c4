"""Ordinary set-ups of a server: several databases, MERGE and versioned tables, and ways to log in."""

import logging

import pytest

import tailrace
from tailrace.model.errors import UsageError
from tests.harness.compare import assert_equal, table_names

on_mariadb = pytest.mark.parametrize("engine", ["mariadb"])


@pytest.fixture
def other(database):
    with database.server.create_database() as other:
        yield other


@pytest.mark.heavy
@on_mariadb
@pytest.mark.parametrize("url_has_database", [True, False])
def test_one_task_reads_several_databases(database, other, duckdb_target, url_has_database):
    database.script("CREATE TABLE people (id int PRIMARY KEY); INSERT INTO people VALUES (1), (2)")
    other.script(f"""
        CREATE TABLE people (id int PRIMARY KEY, boss int,
                             FOREIGN KEY (boss) REFERENCES {database.name}.people (id) ON DELETE CASCADE);
        CREATE TABLE unnamed (id int PRIMARY KEY);
        INSERT INTO people VALUES (7, 1), (8, 2)
    """)
    url = database.url if url_has_database else database.url.removesuffix(database.name)
    tables = ["*" if url_has_database else f"{database.name}.*", f"{other.name}.people"]
    task = {"name": "several", "source": url, "target": duckdb_target.url, "tables": tables}
    tailrace.run(task, until_caught_up=True)
    database.script("DELETE FROM people WHERE id = 1; INSERT INTO people VALUES (3)")
    other.script("ALTER TABLE people ADD note text; INSERT INTO people VALUES (9, 3, 'x')")
    tailrace.run(task, until_caught_up=True)
    assert table_names(duckdb_target) == {f"{database.name}.people", f"{other.name}.people"}
    assert_equal(database, duckdb_target)
    assert_equal(other, duckdb_target, [f"{other.name}.people"])


def test_a_url_without_a_database_needs_tables_that_name_one(open_source):
    with pytest.raises(UsageError, match=r"tables: \[shop"):
        open_source("mysql://u@127.0.0.1/")


@pytest.mark.heavy
@pytest.mark.parametrize("engine", ["mariadb", pytest.param("mysql", marks=pytest.mark.soak)])
def test_writes_through_a_merge_table_reach_the_tables_beneath(database, other, duckdb_target, caplog):
    database.script("""
        CREATE TABLE jan (id int PRIMARY KEY, n int) ENGINE = MyISAM;
        CREATE TABLE feb LIKE jan;
        INSERT INTO jan VALUES (1, 0), (2, 0);
        CREATE TABLE hits (id int PRIMARY KEY, n int) ENGINE = MERGE UNION = (jan, feb) INSERT_METHOD = LAST
    """)
    other.script(f"CREATE TABLE far (k int PRIMARY KEY, m int) ENGINE = MERGE UNION = ({database.name}.jan)")
    parts = [f"{database.name}.jan", f"{database.name}.feb"]
    task = {"name": "merge", "source": database.url, "target": duckdb_target.url, "tables": parts}
    tailrace.run(task, until_caught_up=True)
    database.script("INSERT INTO hits VALUES (3, 0); DELETE FROM hits WHERE id = 1")
    other.script("UPDATE far SET k = 5, m = 1; DROP TABLE far")
    caplog.set_level(logging.INFO)
    tailrace.run(task, until_caught_up=True)
    assert_equal(database, duckdb_target, parts)
    assert "Every row" not in caplog.text
    database.script("TRUNCATE hits")
    tailrace.run(task, until_caught_up=True)
    assert_equal(database, duckdb_target, parts)


@pytest.mark.soak
@pytest.mark.parametrize("engine", ["mariadb", "mysql"])
def test_truncate_of_a_merge_table_in_another_database_is_seen(database, other, duckdb_target, caplog):
    database.script("CREATE TABLE jan (id int PRIMARY KEY) ENGINE = MyISAM; INSERT INTO jan VALUES (1), (2)")
    other.script(f"""
        CREATE TABLE far (id int PRIMARY KEY) ENGINE = MERGE UNION = ({database.name}.jan) INSERT_METHOD = LAST;
        CREATE TABLE plain (id int PRIMARY KEY) ENGINE = MyISAM
    """)
    task = {"name": "merge", "source": database.url, "target": duckdb_target.url}
    tailrace.run(task, until_caught_up=True)
    caplog.set_level(logging.INFO)
    other.script("TRUNCATE plain")
    tailrace.run(task, until_caught_up=True)
    assert "MERGE" not in caplog.text
    for statements in ("TRUNCATE far", "INSERT INTO far VALUES (4); TRUNCATE far; DROP TABLE far"):
        database.script("INSERT INTO jan VALUES (3)")
        other.script(statements)
        tailrace.run(task, until_caught_up=True)
        assert duckdb_target.sql(f"FROM {database.name}.jan") == []


@pytest.mark.heavy
@on_mariadb
def test_a_versioned_table_gives_only_the_changes_of_its_current_rows(database, duckdb_target, caplog):
    database.script("""
        CREATE TABLE hidden (id int PRIMARY KEY, n int) WITH SYSTEM VERSIONING;
        CREATE TABLE keyless (id int, n int) WITH SYSTEM VERSIONING;
        CREATE TABLE declared (id int PRIMARY KEY, n int, born timestamp(6) AS ROW START, died timestamp(6) AS ROW END,
                               PERIOD FOR SYSTEM_TIME (born, died)) WITH SYSTEM VERSIONING
    """)
    target = {"url": duckdb_target.url, "mode": "changes"}
    task = {"name": "versioned", "source": database.url, "target": target}
    tailrace.run(task, until_caught_up=True)
    for table in ("hidden", "keyless", "declared"):
        database.script(f"""
            INSERT INTO {table} (id, n) VALUES (1, 0), (2, 0);
            UPDATE {table} SET n = 1 WHERE id = 1;
            DELETE FROM {table} WHERE id = 2;
            DELETE HISTORY FROM {table}
        """)
    caplog.set_level(logging.INFO)
    tailrace.run(task, until_caught_up=True)
    assert "doubt" not in caplog.text
    for table in ("hidden", "declared"):
        logged = duckdb_target.sql(
            f"SELECT _op, id FROM {database.name}.{table} WHERE _op <> 'update_before' ORDER BY _seq"
        )
        assert logged == [("insert", 1), ("insert", 2), ("update", 1), ("delete", 2)]
    assert duckdb_target.sql(f"SELECT count(*) FROM {database.name}.keyless WHERE id = 2") == [(2,)]


@on_mariadb
def test_an_ed25519_account_and_the_options_of_other_clients(database, open_source):
    user = database.server.create_user("ALL ON *.*")
    ((host,),) = database.sql("SELECT host FROM mysql.user WHERE user = %s LIMIT 1", [user])
    database.sql("INSTALL SONAME 'auth_ed25519'")
    database.sql("ALTER USER %s@%s IDENTIFIED VIA ed25519 USING PASSWORD('made-up')", [user, host])
    source = open_source(database.url_with(user=user, password="made-up") + "?charset=latin1&ssl-mode=DISABLED")
    database.sql("CREATE TABLE `größe€` (id int PRIMARY KEY)")
    assert [table.name.name for table in source.tables()] == ["größe€"]
    source.changes(source.head()).close()


@pytest.mark.soak
@on_mariadb
def test_truncate_of_a_merge_table_that_the_catalog_does_not_show_is_seen(database, other, duckdb_target):
    database.script("CREATE TABLE jan (id int PRIMARY KEY) ENGINE = MyISAM")
    merge = f"(id int PRIMARY KEY) ENGINE = MERGE UNION = ({database.name}.jan)"
    other.script(f"CREATE TABLE gone {merge}; CREATE TABLE reborn {merge}; CREATE TABLE converted {merge}")
    task = {"name": "merge", "source": database.url, "target": duckdb_target.url}
    left = {}
    for statements in (
        "TRUNCATE gone; DROP TABLE gone",
        "TRUNCATE reborn; DROP TABLE reborn; CREATE TABLE reborn (id int)",
        "TRUNCATE converted; ALTER TABLE converted ENGINE = InnoDB",
    ):
        database.script("REPLACE INTO jan VALUES (1)")
        tailrace.run(task, until_caught_up=True)
        other.script(statements)
        tailrace.run(task, until_caught_up=True)
        left[statements] = duckdb_target.sql(f"FROM {database.name}.jan")
    assert not any(left.values()), left
