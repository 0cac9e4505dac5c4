"""What the user adds to a table between two cycles, or in the middle of one, never acts on a replicated row."""

import sqlite3
from collections import Counter
from contextlib import closing

import psycopg
import pytest

from tailrace.conformance.target_suite.rig import Change, Rig, delete, insert, update
from tailrace.model.batch import Op
from tailrace.model.destination import Evolution, Mode
from tailrace.model.errors import TableError, TailraceError
from tailrace.targets import generic
from tailrace.targets.sql.merge import Merge
from tests.targets.drivers import PostgresDriver
from tests.targets.generic.drivers import SQLiteDriver
from tests.targets.mysql_driver import MySQLDriver

ONE = insert(id="1", body="one", n="1")
TWO = insert(id="2", body="two", n="2")
OUTBOX = """
    CREATE TABLE outbox (id bigint);
    CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER
        AS 'BEGIN INSERT INTO public.outbox VALUES (NEW.id); RETURN NEW; END';
    CREATE TABLE child (id bigint);
    INSERT INTO child VALUES (1);
"""
ADDITIONS = {
    "trigger": "CREATE TRIGGER note BEFORE INSERT ON shop.items FOR EACH ROW EXECUTE FUNCTION note()",
    "rule": "CREATE RULE note AS ON DELETE TO shop.items DO ALSO INSERT INTO public.outbox VALUES (OLD.id)",
    "foreign key": "ALTER TABLE child ADD FOREIGN KEY (id) REFERENCES shop.items ON DELETE CASCADE",
}
each_addition = pytest.mark.parametrize("addition", ADDITIONS.values(), ids=ADDITIONS)


def written_once(rig):
    table = rig.create(rig.table())
    rig.apply(table, ONE)
    return table


def assert_nothing_fired(target):
    assert target.sql("SELECT id FROM outbox") == []
    assert target.sql("SELECT id FROM child") == [(1,)]


@each_addition
@pytest.mark.parametrize("loaded", [False, True], ids=["streamed", "loaded"])
def test_postgres_silences_it(postgres, target, addition, loaded):
    table = written_once(postgres)
    target.sql(OUTBOX + addition)
    if loaded:
        postgres.load(Evolution(table, table), [("2", "two", "2")])
    else:
        postgres.apply(table, TWO, delete("1"))
    assert postgres.stored(table, "id") == Counter([("2",)])
    assert_nothing_fired(target)


def test_postgres_silences_the_trigger_of_a_partition(postgres, target):
    target.sql("CREATE TABLE shop.items (id bigint PRIMARY KEY, body text, n bigint) PARTITION BY RANGE (id)")
    target.sql("CREATE TABLE shop.items_rest PARTITION OF shop.items DEFAULT")
    table = written_once(postgres)
    target.sql(OUTBOX + ADDITIONS["trigger"].replace("shop.items", "shop.items_rest"))
    postgres.apply(table, TWO)
    assert_nothing_fired(target)


@each_addition
def test_a_role_that_may_not_silence_it_writes_nothing_until_it_has_the_grant(target, cleanup, addition):
    role = target.server.create_role()
    target.sql(f"GRANT CREATE ON DATABASE {target.name} TO {role}")
    driver = PostgresDriver(target)
    driver.url = target.url_with(user=role)
    rig = Rig(driver, cleanup)
    table = written_once(rig)
    target.sql(OUTBOX + addition)
    with pytest.raises(TableError, match="may not set session_replication_role") as refusal:
        rig.apply(table, TWO, delete("1"))
    assert rig.stored(table, "id") == Counter([("1",)])
    target.sql(refusal.value.fix.splitlines()[-1])
    rig.apply(table, TWO, delete("1"))
    assert rig.stored(table, "id") == Counter([("2",)])
    assert_nothing_fired(target)
    cleanup.close()


LARGE = insert(id="3", body="x" * 300_000, n="3")


@pytest.mark.parametrize("when", ["ALWAYS", "REPLICA"])
def test_postgres_lets_no_active_rule_or_trigger_take_a_row(postgres, target, when):
    table = written_once(postgres)
    # The plain trigger makes the session a replica's.
    target.sql(OUTBOX + ADDITIONS["trigger"])

    def require_refused(message):
        for change in (TWO, LARGE, update("1", body="new", n="1")):
            with pytest.raises(TableError, match=message):
                postgres.apply(table, change)
        with pytest.raises(TableError, match=message):
            postgres.load(Evolution(table, table), [("2", "two", "2")])
        assert postgres.stored(table, "id", "body") == Counter([("1", "one")])
        assert_nothing_fired(target)

    target.sql(f"""
        CREATE RULE divert AS ON INSERT TO shop.items DO INSTEAD INSERT INTO public.outbox VALUES (NEW.id);
        ALTER TABLE shop.items ENABLE {when} RULE divert""")
    require_refused("rule divert")
    target.sql(f"""
        DROP RULE divert ON shop.items;
        CREATE FUNCTION skip() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
        CREATE TRIGGER skip BEFORE INSERT OR UPDATE ON shop.items FOR EACH ROW EXECUTE FUNCTION skip();
        ALTER TABLE shop.items ENABLE {when} TRIGGER skip""")
    require_refused("skipped 1 of 1 rows")


@pytest.mark.parametrize("mode", [Mode.MIRROR, Mode.SOFT_DELETE, Mode.HISTORY])
@pytest.mark.parametrize("keyed", [True, False], ids=["keyed", "keyless"])
def test_postgres_lets_no_active_trigger_keep_a_row_that_was_deleted(postgres, target, mode, keyed):
    table = postgres.create(postgres.table(mode=mode, keyed=keyed))
    postgres.apply(table, ONE, TWO)
    target.sql("""
        CREATE FUNCTION spare() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN RETURN CASE WHEN OLD.id <> 1 THEN coalesce(NEW, OLD) END; END';
        CREATE TRIGGER spare BEFORE DELETE OR UPDATE ON shop.items FOR EACH ROW EXECUTE FUNCTION spare();
        ALTER TABLE shop.items ENABLE ALWAYS TRIGGER spare""")

    def deletion(row):
        return Change(Op.DELETE, row.new)

    assert postgres.apply(table, deletion(TWO), deletion(LARGE)).unmatched == 1
    for change in (deletion(ONE), Change(Op.TRUNCATE)):
        with pytest.raises(TableError, match="skipped 1 of 1 rows"):
            postgres.apply(table, change)
    with pytest.raises(TableError, match="skipped 1 of 1 rows"):
        postgres.load(Evolution(table, table), [("2", "two", "2")])


def test_postgres_runs_an_active_rule_for_small_and_large_inserts(postgres, target):
    table = written_once(postgres)
    target.sql(f"""{OUTBOX}
        CREATE RULE note AS ON INSERT TO shop.items DO ALSO INSERT INTO public.outbox VALUES (NEW.id);
        ALTER TABLE shop.items ENABLE ALWAYS RULE note""")
    postgres.apply(table, TWO)
    postgres.apply(table, LARGE)
    postgres.load(Evolution(table, table), [("4", "four", "4")])
    assert target.sql("SELECT id FROM outbox ORDER BY id") == [(2,), (3,), (4,)]


def just_before_the_write(monkeypatch, action):
    """After the target has looked for triggers."""
    mirror = Merge._write_mirror

    def late(merge, batch):
        action()
        return mirror(merge, batch)

    monkeypatch.setattr(Merge, "_write_mirror", late)


def test_postgres_lets_no_trigger_slip_in_before_the_write(postgres, target, monkeypatch):
    def create_trigger():
        with pytest.raises(psycopg.errors.LockNotAvailable):
            target.sql(f"SET LOCAL lock_timeout = '50ms'; {ADDITIONS['trigger']}")

    table = written_once(postgres)
    target.sql(OUTBOX)
    just_before_the_write(monkeypatch, create_trigger)
    postgres.apply(table, TWO)
    assert_nothing_fired(target)


def test_mysql_refuses_the_table(mysql_target, cleanup):
    driver = MySQLDriver(mysql_target)
    driver.url = mysql_target.url_with(user=mysql_target.server.create_user(f"SELECT ON {mysql_target.name}.*"))
    with closing(driver.open("task")) as target:
        (problem,) = target.check([])
    mysql_target.sql(*problem.statements)
    rig = Rig(driver, cleanup)
    table = written_once(rig)
    mysql_target.sql("CREATE TRIGGER doubles BEFORE INSERT ON items FOR EACH ROW SET NEW.n = NEW.n * 2")
    with pytest.raises(TableError, match="triggers"):
        rig.apply(table, TWO)
    assert rig.stored(table, "id") == Counter([("1",)])
    mysql_target.sql("DROP TRIGGER doubles")
    rig.apply(table, TWO)
    assert rig.stored(table, "n") == Counter([("1",), ("2",)])
    cleanup.close()


def test_a_generic_target_refuses_the_table(tmp_path, cleanup):
    rig = Rig(cleanup.enter_context(closing(SQLiteDriver(tmp_path / "replica.db"))), cleanup)
    table = written_once(rig)
    with closing(sqlite3.connect(tmp_path / "replica.db")) as connection:
        connection.execute("CREATE TRIGGER zeroes AFTER INSERT ON items BEGIN UPDATE items SET n = 0; END")
    with pytest.raises(TableError, match="triggers"):
        rig.apply(table, TWO)
    assert rig.stored(table, "id", "n") == Counter([("1", "1")])


def generic_rig(target, cleanup):
    driver = PostgresDriver(target)
    driver.connector = generic.CONNECTOR
    driver.url = target.url.replace("postgresql:", "sql+postgresql+psycopg:")
    return Rig(driver, cleanup)


@pytest.mark.parametrize(
    "taker",
    [
        """CREATE RULE take AS ON INSERT TO shop.items DO INSTEAD NOTHING;
           ALTER TABLE shop.items ENABLE ALWAYS RULE take""",
        """CREATE FUNCTION skip() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
           CREATE TRIGGER take BEFORE INSERT ON shop.items FOR EACH ROW EXECUTE FUNCTION skip();
           ALTER TABLE shop.items ENABLE ALWAYS TRIGGER take""",
    ],
    ids=["rule", "trigger"],
)
def test_a_generic_target_refuses_what_is_always_active_only_if_it_can_take_a_row(target, cleanup, taker):
    rig = generic_rig(target, cleanup)
    table = written_once(rig)
    target.sql(f"""{OUTBOX}
        CREATE TRIGGER note AFTER INSERT ON shop.items FOR EACH ROW EXECUTE FUNCTION note();
        ALTER TABLE shop.items ENABLE ALWAYS TRIGGER note""")
    rig.apply(table, TWO)
    assert target.sql("SELECT id FROM outbox") == [(2,)]
    target.sql(taker)
    with pytest.raises(TableError, match="triggers"):
        rig.apply(table, insert(id="3", body="three", n="3"))
    cleanup.close()


def test_a_generic_target_takes_back_a_write_that_a_trigger_slipped_in_before(target, cleanup, monkeypatch):
    rig = generic_rig(target, cleanup)
    table = written_once(rig)
    just_before_the_write(monkeypatch, lambda: target.sql(OUTBOX + ADDITIONS["trigger"]))
    with pytest.raises(TableError, match="triggers"):
        rig.apply(table, TWO)
    assert_nothing_fired(target)
    cleanup.close()


@pytest.mark.heavy
def test_mysql_needs_the_privilege_that_shows_triggers(mysql_target_servers):
    with mysql_target_servers("mysql").create_database() as database:
        privileges = "SELECT, INSERT, UPDATE, DELETE, CREATE, DROP, ALTER, INDEX, CREATE TEMPORARY TABLES"
        driver = MySQLDriver(database)
        driver.url = database.url_with(user=database.server.create_user(f"{privileges} ON {database.name}.*"))
        with closing(driver.open("task")) as target:
            (problem,) = target.check([])
            assert "TRIGGER privilege" in problem.message
            with pytest.raises(TailraceError, match="TRIGGER privilege"):
                target.open("owner", again=False)
