"""Whole tasks with MySQL as the source."""

import pytest

import tailrace
from tests.harness.bank import ACCOUNTS, TOKENS, WALKERS, Bank
from tests.harness.compare import assert_equal, differences
from tests.harness.crash import SEED, CrashDrill

SETUP = f"""
    CREATE TABLE checking (id int PRIMARY KEY, balance bigint NOT NULL);
    CREATE TABLE savings LIKE checking;
    CREATE TABLE walkers (walker int, step int, PRIMARY KEY (walker, step));
    CREATE TABLE trail (walker int, step int, amount int);
    CREATE TABLE tokens (walker int, colour int, KEY (walker));
    INSERT INTO checking VALUES {", ".join(f"({id_ + 1}, 0)" for id_ in range(ACCOUNTS))};
    INSERT INTO savings SELECT * FROM checking;
    INSERT INTO walkers SELECT id, 0 FROM checking WHERE id <= {WALKERS};
    INSERT INTO tokens SELECT walker, id % 3 FROM walkers, checking WHERE id <= {TOKENS};
"""
PROCEDURE = """
    CREATE PROCEDURE transfer(who int, payer int, payee int, sum_ int) BEGIN
        START TRANSACTION;
        UPDATE checking SET balance = balance - sum_ WHERE id = payer;
        UPDATE savings SET balance = balance + sum_ WHERE id = payee;
        UPDATE walkers SET step = step + 1 WHERE walker = who;
        INSERT INTO trail SELECT walker, step, sum_ FROM walkers WHERE walker = who;
        DELETE FROM tokens WHERE walker = who LIMIT 1;
        INSERT INTO tokens VALUES (who, sum_ % 3);
        UPDATE tokens SET colour = (colour + 1) % 3 WHERE walker = who LIMIT 1;
        COMMIT;
    END
"""


@pytest.fixture
def drill(database, target, make_task):
    bank = Bank(database, SEED, setup=SETUP + PROCEDURE, transfer="CALL transfer({walker}, {payer}, {payee}, {amount})")
    drill = CrashDrill(make_task(database, target), bank, target)
    drill.auditor = type(drill.auditor)(target, schema=database.name)
    return drill


@pytest.mark.heavy
@pytest.mark.parametrize("engine", ["mariadb", pytest.param("mysql", marks=pytest.mark.soak)])
def test_killed_at_every_failpoint(drill):
    with drill:
        drill.kill_at_every_failpoint()


@pytest.mark.heavy
@pytest.mark.parametrize("engine", ["mysql", pytest.param("mariadb", marks=pytest.mark.soak)])
def test_a_standby_takes_over_and_outlives_a_crash_of_the_source(drill, tmp_path, set_global):
    set_global("innodb_flush_log_at_trx_commit", 1)
    with drill:
        first = drill.start_streaming()
        second = drill.task.start("--standby", env={"TAILRACE_HOME": tmp_path / "other-home"})
        second.wait_until(lambda: "is being read" in second.log, "the standby to say that it waits")
        drill.task.run("verify").expect(0)
        first.kill()
        drill.expect_progress(second)
        drill.crash_source(second)
        second.stop()


@pytest.mark.soak
def test_killed_at_random(drill):
    with drill:
        drill.kill_at_random(times=8)
        drill.delete_local_state()


def test_shapes_a_new_table_and_verify(database, duckdb_target, running):
    database.script(
        """CREATE TABLE branches (id int PRIMARY KEY, name varchar(20));
           CREATE TABLE accounts (id int PRIMARY KEY, region char(2), branch_id int, balance decimal(9,2), pin int);
           CREATE TABLE order_notes (id int PRIMARY KEY);
           INSERT INTO branches VALUES (1, 'Quay');
           INSERT INTO accounts VALUES (1, 'EU', 1, 10, 1234), (2, 'US', 1, 20, 1234)"""
    )
    accounts = {
        "name": "accounts",
        "where": "region = 'EU'",
        "exclude": ["pin", "branch_id"],
        "rename": {"balance": "total"},
        "derive": {"twice": "balance * 2"},
        "lookup": [{"table": "branches", "match": {"branch_id": "id"}, "take": {"branch": "name"}}],
    }
    task = {"name": "shop", "source": database.url, "target": duckdb_target.url, "tables": [accounts, "order_*"]}
    tailrace.run(task, until_caught_up=True)
    with running(task) as wait:
        database.script(
            """UPDATE accounts SET region = IF(region = 'EU', 'US', 'EU'), balance = balance + 0.25;
               CREATE TABLE order_lines (id int PRIMARY KEY, at timestamp(3) NULL, took time);
               INSERT INTO order_lines VALUES (1, '2030-01-02 03:04:05.6', '-30:00:00')"""
        )
        lines = [f"{database.name}.order_lines"]
        wait(lambda: not differences(database, duckdb_target, lines), "the new table")
        database.sql("INSERT INTO order_lines VALUES (2, NULL, '01:02:03')")
        assert tailrace.verify(task)["equal"]
    assert_equal(database, duckdb_target, lines)
    shaped = duckdb_target.sql(f"SELECT id, total::text, twice::text, branch FROM {database.name}.accounts")
    assert shaped == [(2, "20.25", "40.50", "Quay")]
    database.script("SET sql_log_bin = 0; DELETE FROM order_lines WHERE id = 1")
    assert [table["extra"] for table in tailrace.verify(task, "order_lines")["tables"]] == [1]
    tailrace.verify(task, repair=True)
    assert_equal(database, duckdb_target, lines)


@pytest.mark.heavy
@pytest.mark.parametrize("engine", ["mariadb"])
def test_a_purged_log_stops_the_task_and_a_reload_removes_what_was_deleted(database, duckdb_target, make_task):
    database.script("CREATE TABLE items (id int PRIMARY KEY); INSERT INTO items VALUES (1), (2)")
    task = make_task(database, duckdb_target)
    task.catch_up()
    database.sql("DELETE FROM items WHERE id = 1")
    database.server.purge_log()
    task.try_catch_up().expect(1, "gap", "reload")
    task.run("reload", "--all").expect(0)
    assert_equal(database, duckdb_target)
