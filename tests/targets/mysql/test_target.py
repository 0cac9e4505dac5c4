"""What is particular to MySQL and MariaDB: DDL that commits, lax conversions, one database, locks."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import pytest

from tailrace.conformance.target_suite.rig import COLUMNS, Change, Rig, counted, delete, insert, update
from tailrace.model.batch import Op, Rows
from tailrace.model.destination import Evolution, Mode
from tailrace.model.errors import BadRow, TableError, TailraceError, Transient
from tailrace.model.schema import TEXT, Column, Kind, Native, TableName, Type
from tailrace.model.target import Care
from tailrace.targets.mysql import sending
from tailrace.targets.sql.control import Control
from tests.harness.waiting import wait_until
from tests.targets.mysql_driver import MySQLDriver

ONE = insert(id="1", body="one", n=None)


@pytest.fixture
def rig(mysql_target, cleanup):
    yield Rig(MySQLDriver(mysql_target), cleanup)
    cleanup.close()


def joined(rig, table, old=None):
    """A cycle in which a load has joined and been changed."""
    loader = rig.loader(Evolution(old, table))
    loader.write(Rows.from_tuples(table.names, [("1", "loaded", None), ("2", "loaded", None)]), isolate=False)
    loader.finish()
    cycle = rig.begin()
    cycle.join(loader, 0)
    rig.write(cycle, table, [delete("2")])
    return loader, cycle


LAYOUTS = pytest.mark.parametrize("added", [{}, {"cycle_column": "_cycle"}], ids=["renamed", "copied"])


@pytest.mark.parametrize("mode", [Mode.MIRROR, Mode.HISTORY])
def test_joining_a_load_commits_nothing(rig, mode):
    other, table = rig.create(rig.table("other")), rig.table(mode=mode)
    _, cycle = joined(rig, table)
    rig.write(cycle, other, [ONE])
    cycle.abort()
    assert rig.driver.read(table.name, table.columns) is None
    assert not rig.stored(other)


def commit_and_crash(rig, loader, cycle):
    def lost(*_):
        raise Transient("The connection was lost.")

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Transient):
        patch.setattr(Control, "finish_renames", lost)
        rig.commit(cycle)
    cycle.abort()
    loader.discard()


@LAYOUTS
def test_a_load_that_was_committed_gets_its_name_after_a_crash(rig, added):
    table = replace(rig.table(), **added)
    commit_and_crash(rig, *joined(rig, table))
    assert rig.driver.read(table.name, table.columns) is None
    assert Rig(rig.driver, rig.stack).checkpoint.cycle_id == 1
    assert rig.stored(table) == Counter([("1", "loaded", None)])
    assert rig.driver.sql("SELECT * FROM tailrace_joins") == []


def with_text_keys(rig):
    """A table whose row cannot take the layout of `rig.table()`."""
    old = rig.create(replace(rig.table(), columns=(replace(COLUMNS[0], type=Type(Kind.TEXT, 9)), *COLUMNS[1:])))
    rig.apply(old, insert(id="old", body="x", n=None))
    rig.driver.sql("ALTER TABLE items ADD note int DEFAULT 7, ADD INDEX mine (n)")
    return old


@pytest.mark.parametrize("ending", ["commit", "crash", "step"])
def test_a_reload_that_the_old_rows_do_not_fit_shows_them_until_it_commits(rig, ending):
    table, ids = rig.table(), "SELECT id, note FROM items"
    loader, cycle = joined(rig, table, with_text_keys(rig))
    cycle.abort()
    cycle = rig.begin()
    cycle.join(loader, 0)
    rig.write(cycle, table, [delete("1")])
    assert rig.driver.sql(ids) == [("old", 7)]
    if ending == "crash":
        commit_and_crash(rig, loader, cycle)
        assert rig.driver.sql(ids) == [("old", 7)]
        rig = Rig(rig.driver, rig.stack)
    else:
        if ending == "step":
            cycle.execute("DO 1", {})
        rig.commit(cycle)
        loader.discard()
    rig.apply(table, ONE)
    assert sorted(rig.driver.sql(ids)) == [(1, 7), (2, 7)]
    assert rig.driver.sql("SHOW INDEX FROM items WHERE key_name = 'mine'")
    assert not rig.driver.sql("SHOW TABLES LIKE 'tailrace_load%'")


def test_such_a_reload_keeps_the_users_foreign_keys(rig):
    old = with_text_keys(rig)
    rig.driver.sql("CREATE TABLE parent (n bigint PRIMARY KEY) ENGINE=InnoDB")
    rig.driver.sql("ALTER TABLE items ADD FOREIGN KEY (n) REFERENCES parent (n)")
    rig.load(Evolution(old, rig.table()), [("1", "one", "5")])
    assert rig.driver.sql("SELECT id FROM items") == [(1,)]
    assert "REFERENCES `parent`" in rig.driver.sql("SHOW CREATE TABLE items")[0][1]


@LAYOUTS
def test_a_step_reads_a_table_that_joins_in_its_cycle(rig, added):
    copy, table = rig.create(rig.table("copy")), replace(rig.table(), **added)
    _, cycle = joined(rig, table)
    cycle.execute("INSERT INTO copy SELECT id, 'it\\'s :id', :id FROM `items` # :id;", {"id": 5})
    assert not rig.stored(copy)
    rig.commit(cycle)
    assert (rig.stored(table), rig.stored(copy)) == (
        Counter([("1", "loaded", None)]),
        Counter([("1", "it's :id", "5")]),
    )


def test_a_step_may_not_run_ddl(rig):
    table, cycle = rig.create(rig.table()), rig.begin()
    rig.write(cycle, table, [ONE])
    with pytest.raises(TailraceError, match="would commit half a cycle"):
        cycle.execute("truncate items", {})
    cycle.abort()
    assert not rig.stored(table)


@pytest.mark.parametrize(
    ("declared", "type_", "good", "bad"),
    [
        ("varchar(3)", TEXT, "abc", "abc  "),
        ("char(3)", TEXT, "a", "a "),
        ("varchar(3) CHARACTER SET latin1", TEXT, "é", "長"),
        ("tinytext", TEXT, "a", "a" * 255 + " "),
        ("enum('a','b')", TEXT, "b", "B"),
        ("enum('a','b')", TEXT, "b", "1"),
        ("set('a','b')", TEXT, "a,b", "b,a"),
        ("binary(2)", Type(Kind.BINARY), r"\x0100", r"\x01"),
        ("year", Type(Kind.INT, 16), "1999", "99"),
        ("double(7,2)", Type(Kind.FLOAT, 64), "1.25", "1.255"),
        ("bit(64)", Type(Kind.INT, 64), "1", "-1"),
        ("int unsigned", Type(Kind.INT, 64), "4294967295", "-1"),
    ],
)
def test_a_column_of_the_users_changes_no_value(rig, declared, type_, good, bad):
    rig.driver.sql(f"CREATE TABLE items (id bigint PRIMARY KEY, v {declared}) ENGINE=InnoDB")
    table = rig.create(replace(rig.table(), columns=(COLUMNS[0], Column("v", type_))))
    changes = insert(id="1", v=good), insert(id="2", v=bad)
    with pytest.raises(BadRow):
        rig.apply(table, *changes)
    assert [(r.key, r.column) for r in rig.apply(table, *changes, care=Care(isolate=True)).rejected] == [
        ({"id": "2"}, "v")
    ]
    assert rig.stored(table) == Counter([("1", good)])


def test_values_of_every_length_arrive_across_several_requests(rig, monkeypatch):
    monkeypatch.setattr(sending, "REQUEST_BYTES", 120_000)
    table = rig.create(replace(rig.table(), columns=(*COLUMNS[:2], Column("data", Type(Kind.BINARY)))))
    rows = [(str(-n), "'" * n, "\\x" + "fb" * n) for n in (0, 1, 250, 251, 252, 65535, 65536)] + [("1", None, None)]
    rig.apply(table, *(insert(**dict(zip(table.names, row, strict=True))) for row in rows))
    assert rig.stored(table) == Counter(rows)


@pytest.mark.parametrize("mysql_target", ["mariadb"], indirect=True)
def test_mariadb_gets_many_bytes_in_bulk_and_no_statement_stays_prepared(rig):
    def counter(name):
        return int(rig.driver.sql(f"SHOW GLOBAL STATUS LIKE '{name}'")[0][1])

    table, before = rig.create(rig.table()), counter("Com_stmt_execute")
    large = insert(id="2", body="two" * 30_000, n="2")
    rig.apply(table, ONE, large)
    with pytest.raises(BadRow):
        rig.apply(table, large)
    assert counter("Com_stmt_execute") - before == 2
    wait_until(lambda: counter("Prepared_stmt_count") == 0, "every statement to be closed")


def test_the_servers_limits_hide_no_fault(mysql_target, cleanup):
    for name, value in (("max_error_count", 0), ("max_allowed_packet", 1 << 20)):
        restore = f"SET GLOBAL {name} = {mysql_target.value(f'SELECT @@global.{name}')}"
        cleanup.callback(mysql_target.server.admin.sql, restore)
        mysql_target.sql(f"SET GLOBAL {name} = {value}")
    mysql_target.sql("CREATE TABLE items (id bigint PRIMARY KEY, body tinytext, n bigint) ENGINE=InnoDB")
    rig = Rig(MySQLDriver(mysql_target), cleanup)
    table, huge = rig.create(rig.table()), insert(id="2", body="x" * (2 << 20), n=None)
    with pytest.raises(BadRow, match="max_error_count"):
        rig.apply(table, ONE, insert(id="2", body="a" * 255 + " ", n=None), insert(id="3", body="", n=None))
    with pytest.raises(BadRow, match="max_allowed_packet"):
        rig.apply(table, huge)
    with pytest.raises(TailraceError, match=r"(?s)quarantines.*max_allowed_packet"):
        rig.apply(table, huge, care=Care(isolate=True))
    cleanup.close()


@pytest.mark.heavy
@pytest.mark.parametrize("mysql_target", ["mysql"], indirect=True)
def test_json_rounds_no_number(rig):
    document = Column("v", Type(Kind.JSON, native=Native("mysql", "json")))
    table = rig.create(replace(rig.table(), columns=(COLUMNS[0], document)))
    kept = '[7.10, 0.30000000000000004, 18446744073709551615, "7.10", {"a.\\"\'\\\\": -1.00000000000000000001}]'
    changes = insert(id="1", v=kept), insert(id="2", v="[1.00000000000000000001e5]")
    assert [r.key for r in rig.apply(table, *changes, care=Care(isolate=True)).rejected] == [{"id": "2"}]
    with closing(rig.target.view()) as view:
        source = view.respell(table, Rows.from_tuples(table.names, [("1", kept)]))
    assert rig.viewed(table) == counted([source], table.names) == Counter([("1", kept)])


def test_an_enums_error_value_is_kept_and_hides_no_other_fault(rig):
    labels = Column("v", Type(Kind.TEXT, native=Native("mysql", "enum('a') CHARACTER SET latin1 COLLATE latin1_bin")))
    table = rig.create(replace(rig.table(), columns=(COLUMNS[0], labels)))
    rig.apply(table, insert(id="1", v=""))
    with pytest.raises(BadRow):
        rig.apply(table, insert(id="2", v=""), insert(id="1", v="a"))
    assert rig.stored(table) == Counter([("1", "")])


def test_a_key_of_the_users_that_ignores_case_merges_no_rows(rig):
    rig.driver.sql("CREATE TABLE items (id varchar(9) COLLATE utf8mb4_general_ci PRIMARY KEY, n bigint) ENGINE=InnoDB")
    table = rig.create(replace(rig.table(), columns=(Column("id", TEXT, False), COLUMNS[2])))
    rig.apply(table, insert(id="a", n="1"))
    twins = insert(id="A", n="2"), insert(id="a ", n="3")
    assert len(rig.apply(table, *twins, care=Care(isolate=True, overwrite=True)).rejected) == 2
    assert rig.apply(table, delete("A")).unmatched == 1
    assert rig.stored(table) == Counter([("a", "1")])
    rig.apply(table, update("a", id="A", n="4"))
    assert rig.stored(table) == Counter([("A", "4")])


def test_wide_tables_and_long_keys_can_be_made(rig):
    columns = tuple(Column(f"c{n}", Type(Kind.TEXT, 1000 if n % 2 else 50), n > 1) for n in range(120))
    table = rig.create(replace(rig.table(), columns=columns, key=("c0", "c1"), primary_key=("c0", "c1")))
    row = {column.name: "🙂" * 50 for column in columns}
    rig.apply(table, insert(**row))
    long = row | {"c1": "x" * 1000}
    rig.apply(table, insert(**long))
    # The index holds the first 710 characters.
    with pytest.raises(BadRow):
        rig.apply(table, insert(**row | {"c1": "x" * 711}))
    assert rig.stored(table) == Counter([tuple(row.values()), tuple(long.values())])


def test_rewriting_copies_of_a_keyless_row_keeps_the_users_columns(rig):
    rig.driver.sql("CREATE TABLE items (id bigint, body text, n bigint, note int DEFAULT 7) ENGINE=InnoDB")
    table = rig.create(rig.table(keyed=False))
    rig.apply(table, ONE, ONE, insert(id="1", body="ONE", n=None))
    rig.driver.sql("UPDATE items SET note = 8")
    rig.apply(table, Change(Op.DELETE, ONE.new))
    assert sorted(rig.driver.sql("SELECT body, note FROM items")) == [("ONE", 8), ("one", 8)]


def test_foreign_keys_are_silent_and_altering_keeps_defaults(rig):
    rig.driver.sql("CREATE TABLE items (id bigint PRIMARY KEY, body text, n int NOT NULL DEFAULT 4) ENGINE=InnoDB")
    rig.driver.sql(
        "CREATE TABLE child (id bigint, FOREIGN KEY (id) REFERENCES items (id) ON DELETE CASCADE) ENGINE=InnoDB"
    )
    old = rig.create(replace(rig.table(), columns=(*COLUMNS[:2], Column("n", Type(Kind.INT, 32), False, 3))))
    rig.apply(old, insert(id="1", body=None, n="1"))
    rig.driver.sql("INSERT INTO child VALUES (1)")
    rig.target.evolve(Evolution(old, rig.table()))
    rig.apply(rig.table(), delete("1"), insert(id="2", body=None, n=str(2**40)))
    rig.driver.sql("INSERT INTO items (id) VALUES (3)")
    assert rig.driver.sql("SELECT id, n FROM items UNION ALL SELECT id, 0 FROM child") == [(2, 2**40), (3, 4), (1, 0)]


def test_check_names_what_cannot_be_written(rig):
    for name, engine in (("loud", "InnoDB"), ("lax", "MyISAM")):
        rig.driver.sql(f"CREATE TABLE {name} (id bigint PRIMARY KEY, body text, n bigint) ENGINE={engine}")
    rig.driver.sql("CREATE TRIGGER doubles BEFORE INSERT ON loud FOR EACH ROW SET NEW.n = NEW.n * 2")
    tables = [rig.table("loud"), rig.table("lax"), rig.table(), replace(rig.table(), name=TableName("other", "items"))]
    found = {problem.table: problem.message for problem in rig.target.check(tables) if not problem.warning}
    assert "triggers" in found["shop.loud"]
    assert "no transactions" in found["shop.lax"]
    assert "cannot tell it from shop.items" in found["other.items"]
    with pytest.raises(TableError, match="triggers"):
        rig.apply(tables[0], ONE)


def test_the_grant_that_check_prints_is_enough(mysql_target, cleanup):
    driver = MySQLDriver(mysql_target)
    driver.url = mysql_target.url_with(user=mysql_target.server.create_user(f"SELECT ON {mysql_target.name}.*"))
    with closing(driver.open("task")) as target:
        (problem,) = target.check([])
    mysql_target.sql(*problem.statements)
    rig = Rig(driver, cleanup)
    assert [problem for problem in rig.target.check([rig.table()]) if not problem.warning] == []
    rig.load(Evolution(None, rig.table()), [("1", "one", None), ("2", "two", None)])
    rig.apply(rig.table(), delete("2"))
    assert rig.stored(rig.table()) == Counter([("1", "one", None)])
    cleanup.close()


@pytest.mark.parametrize("lock", ["SELECT * FROM items FOR UPDATE", "LOCK TABLES items WRITE"])
def test_the_holder_of_a_lock_is_named(rig, lock):
    table = rig.create(rig.table())
    rig.apply(table, ONE)
    assert rig.target.obstacle() is None
    assert rig.target.round_trip() > 0

    def write():
        while True:
            try:
                return rig.apply(table, delete("1"))
            except Transient:
                continue

    with ThreadPoolExecutor(1) as pool, rig.driver.database.connect(autocommit=False) as holder:
        holder.cursor().execute(lock)
        writing = pool.submit(write)
        ending = (f"KILL {holder.thread_id()};",)
        # The server renews its list of transactions only when nobody has read it for 0.1 s.
        wait_until(lambda: (found := rig.target.obstacle()) and found.statements == ending, "the holder", interval=0.2)
    assert writing.result().rows == 1
