"""The changes that foreign keys make without logging them are derived, or else mended."""

import logging
import random
from collections import Counter
from contextlib import suppress
from itertools import groupby

import pyarrow.parquet as pq
import pymysql
import pytest
from deltalake import DeltaTable

import tailrace
from tailrace.engine.apply import child_rows
from tailrace.targets.sql import reference_indexes
from tests.harness.compare import assert_equal
from tests.harness.live import live, loads
from tests.harness.waiting import wait_until
from tests.servers.mysql import MySQLServer

BOTH = "ON DELETE CASCADE ON UPDATE CASCADE"
NULLS = "ON DELETE SET NULL ON UPDATE SET NULL"
PLACES = f"""
    CREATE TABLE country (code varchar(4) COLLATE utf8mb4_general_ci PRIMARY KEY, n int);
    CREATE TABLE town (code varchar(4) COLLATE utf8mb4_general_ci, id int, n int, PRIMARY KEY (code, id),
                       FOREIGN KEY (code) REFERENCES country (code) {BOTH});
    CREATE TABLE street (id int PRIMARY KEY, code varchar(4) COLLATE utf8mb4_general_ci, town int, n int,
                         FOREIGN KEY (code, town) REFERENCES town (code, id) {BOTH});
    CREATE TABLE house (id int PRIMARY KEY, street int, annex_of int, n int,
                        FOREIGN KEY (street) REFERENCES street (id) {NULLS},
                        FOREIGN KEY (annex_of) REFERENCES house (id) ON DELETE CASCADE);
"""
COLUMNS = {"town": "code, id, n", "street": "id, code, town, n", "house": "id, street, annex_of, n"}
FAMILY = f"""
    CREATE TABLE parent (id int PRIMARY KEY);
    CREATE TABLE child (id int PRIMARY KEY, parent int, n int, FOREIGN KEY (parent) REFERENCES parent (id) {BOTH});
    CREATE TABLE toy (id int PRIMARY KEY, child int, FOREIGN KEY (child) REFERENCES child (id) {BOTH});
    INSERT INTO parent VALUES (1), (2), (3);
    INSERT INTO child VALUES (10, 1, 0), (11, 1, 1), (20, 2, 0);
    INSERT INTO toy VALUES (100, 10), (110, 11), (200, 20);
"""


@pytest.fixture(autouse=True)
def info(caplog):
    caplog.set_level(logging.INFO, "tailrace")


def catch_up(task):
    tailrace.run(task, until_caught_up=True)


def random_statement(chance):
    def code():
        return "'{}'".format(chance.choice(["a", "A", "b", "B ", "c"]))

    def number():
        return chance.randint(1, 5)

    def some(column, table):
        return f"(SELECT x FROM (SELECT {column} AS x FROM {table} ORDER BY rand({number()}) LIMIT 1) one)"

    growing = [
        f"INSERT INTO country VALUES ({code()}, 0)",
        f"INSERT INTO town VALUES ({some('upper(code)', 'country')}, {number()}, 0)",
        f"INSERT INTO street SELECT {number()}, lower(code), id, 0 FROM town ORDER BY rand({number()}) LIMIT 1",
        f"INSERT INTO house VALUES ({number()}, {some('id', 'street')}, {some('id', 'house')}, 0)",
        f"UPDATE house SET street = {some('id', 'street')} WHERE id >= {number()}",
    ]
    changing = [
        f"UPDATE {chance.choice(list(COLUMNS))} SET n = n + 1 WHERE id >= {number()}",
        f"UPDATE country SET code = {code()} WHERE code = {code()}",
        f"UPDATE {chance.choice(list(COLUMNS))} SET id = {number()} WHERE id = {number()}",
        f"DELETE FROM {chance.choice(list(COLUMNS))} WHERE id = {number()}",
        f"REPLACE INTO country VALUES ({code()}, 1)",
    ]
    return chance.choice(growing * 2 + changing)


def commit(database, statements):
    """In one transaction, without the statements that break a constraint."""
    with database.connect(autocommit=False) as connection, connection.cursor() as cursor:
        for statement in statements:
            with suppress(pymysql.IntegrityError, pymysql.OperationalError):
                cursor.execute(statement)
        connection.commit()


def states_in(target, table, schema):
    """The table's rows after each transaction that changed them, by its changes."""
    rows = set()
    states = []
    changes = target.sql(f"SELECT _position, _op, {COLUMNS[table]} FROM {schema}.{table} ORDER BY _seq")
    for _, transaction in groupby(changes, lambda change: change[0]):
        for _, op, *row in transaction:
            if op in ("delete", "update_before"):
                rows.remove(tuple(row))
            elif op != "truncate":
                rows.add(tuple(row))
        states.append(frozenset(rows))
    return states


def without_repeats(states):
    return [state for state, _ in groupby([frozenset(), *states])]


@pytest.mark.heavy
@pytest.mark.parametrize("seed", [1, pytest.param(2, marks=pytest.mark.soak)])
def test_every_transaction_leaves_the_children_as_the_source_had_them(
    database, target, mysql_target, duckdb_target, tmp_path, caplog, seed
):
    database.script(PLACES)
    mirrors = {
        "mysql": {"url": mysql_target.url},
        "duckdb": {"url": duckdb_target.url, "mode": "soft_delete"},
        "history": {"url": target.url, "schema": "history", "mode": "history"},
        "net": {"url": target.url, "schema": "net", "mode": "changes", "net": True},
        "iceberg": {"url": f"file://{tmp_path}/iceberg", "format": "iceberg"},
        "delta": {"url": f"file://{tmp_path}/delta", "format": "delta", "mode": "history"},
    }
    logs = {
        "changes": {"url": target.url, "schema": "changes", "mode": "changes"},
        "lake": {"url": f"file://{tmp_path}/log", "format": "delta", "mode": "changes"},
    }
    task = {"name": "places", "source": database.url, "targets": mirrors | logs}
    catch_up(task)
    loads(caplog)
    chance = random.Random(seed)
    states = {table: [] for table in COLUMNS}
    for _ in range(4):
        for _ in range(40):
            commit(database, [random_statement(chance) for _ in range(chance.randint(1, 5))])
            for table, columns in COLUMNS.items():
                states[table].append(frozenset(database.sql(f"SELECT {columns} FROM {table}")))
        catch_up(task)
    assert loads(caplog) == []
    for table in COLUMNS:
        assert without_repeats(states_in(target, table, "changes")) == without_repeats(states[table])
        assert len(without_repeats(states[table])) > 20
        lake = DeltaTable(f"{tmp_path}/log/{database.name}/{table}").to_pyarrow_dataset().to_table().sort_by("_seq")
        names = ["_op", *COLUMNS[table].split(", ")]
        expected = target.sql(f"SELECT {', '.join(names)} FROM changes.{table} ORDER BY _seq")
        assert Counter(tuple(row.values()) for row in lake.select(names).to_pylist()) == Counter(expected)
    assert tailrace.verify(task | {"targets": mirrors})["equal"]


@pytest.fixture
def family(database, target, caplog):
    """Loads three generations with these settings, and returns the task."""

    def load(more="", mode="mirror", **keys):
        database.script(FAMILY + more)
        task = {"name": "family", "source": database.url, "target": {"url": target.url, "mode": mode}} | keys
        catch_up(task)
        caplog.clear()
        return task

    return load


def doubts(caplog):
    """How much of each table was doubted."""
    found = [message.split(" is in doubt")[0].split(" of ") for message in caplog.messages if "is in doubt" in message]
    return {table.rpartition(".")[2]: extent for extent, table in found}


@pytest.mark.soak
@pytest.mark.parametrize("native", ["ON", "OFF"])
def test_a_cascade_of_mysql_9_arrives_once_whoever_carries_it_out(target, native):
    with MySQLServer("9", settings={"innodb-native-foreign-keys": native}) as server:
        database = server.create_database()
        database.script(FAMILY)
        task = {"name": "family", "source": database.url, "target": {"url": target.url, "mode": "changes"}}
        catch_up(task)
        database.sql("DELETE FROM parent WHERE id = 1")
        catch_up(task)
    assert target.sql(f"SELECT id FROM {database.name}.toy WHERE _op = 'delete' ORDER BY id") == [(100,), (110,)]


def test_a_cascade_has_its_parents_position_and_time_and_a_childless_parent_costs_no_row(
    family, database, target, caplog
):
    task = family(mode="changes")
    database.script(
        """UPDATE child SET n = 5 WHERE id = 10; DELETE FROM parent WHERE id = 3;
           SET foreign_key_checks = 0; DELETE FROM parent WHERE id = 2; SET foreign_key_checks = 1;
           DELETE FROM parent WHERE id = 1"""
    )
    catch_up(task)
    query = f"SELECT id, _position, _committed_at FROM {database.name}.{{}} WHERE _op = 'delete' ORDER BY id"
    _, *moment = target.sql(query.format("parent"))[0]
    assert target.sql(query.format("child")) == [(10, *moment), (11, *moment)]
    assert target.sql(query.format("toy")) == [(100, *moment), (110, *moment)]
    query = f"SELECT _op, n FROM {database.name}.child WHERE id = 10 AND _op <> 'update_before' ORDER BY _seq"
    assert target.sql(query) == [("load", 0), ("update", 5), ("delete", 5)]
    assert doubts(caplog) == {}


@pytest.mark.heavy
@pytest.mark.parametrize("engine", ["mariadb"])
@pytest.mark.parametrize(
    ("child", "doubted"),
    [
        (None, {"toy": "Every row"}),
        ({"exclude": ["parent"]}, {"child": "Every row", "toy": "Every row"}),
        ({"where": "n = 0"}, {"toy": "Every row"}),
        ({"where": "parent <> 7"}, {"child": "A part", "toy": "Every row"}),
        ({"rename": {"parent": "mother", "id": "number"}}, {}),
    ],
)
def test_what_the_target_cannot_tell_is_mended(family, database, caplog, child, doubted):
    entries = [{"name": f"{database.name}.child", **child}] if child else []
    task = family(tables=[f"{database.name}.toy", *entries])
    database.script("DELETE FROM parent WHERE id = 1; UPDATE parent SET id = 7 WHERE id = 2")
    catch_up(task)
    assert doubts(caplog) == doubted
    assert all(f"in {database.name}.parent (id)" in line for line in caplog.messages if "is in doubt" in line)
    assert tailrace.verify(task)["equal"]


@pytest.mark.heavy
@pytest.mark.parametrize("engine", ["mariadb"])
def test_too_many_children_are_mended(family, database, target, caplog, monkeypatch):
    monkeypatch.setattr(child_rows, "MAX_CHILDREN", 1)
    task = family()
    database.sql("DELETE FROM parent WHERE id = 1")
    catch_up(task)
    assert doubts(caplog) == {"child": "A part", "toy": "Every row"}
    assert_equal(database, target)


@pytest.mark.heavy
@pytest.mark.parametrize(("parent", "child"), [("e", "é"), ("é", "E"), ("ß", "s")])
def test_a_child_that_only_the_collation_takes_for_its_parents_goes_too(database, target, parent, child):
    database.script(PLACES + f"INSERT INTO country VALUES ('{parent}', 0); INSERT INTO town VALUES ('{child}', 1, 0)")
    task = {"name": "accents", "source": database.url, "target": target.url}
    catch_up(task)
    database.sql("DELETE FROM country")
    catch_up(task)
    assert target.sql(f"SELECT * FROM {database.name}.town") == []


@pytest.mark.heavy
def test_a_foreign_key_acts_only_while_it_exists(family, database, target):
    task = family(
        "CREATE TABLE pet (id int PRIMARY KEY, parent int); INSERT INTO pet VALUES (1, 1), (3, 3)", mode="changes"
    )
    add = "ALTER TABLE pet ADD CONSTRAINT owner FOREIGN KEY (parent) REFERENCES parent (id) ON DELETE"
    drop = "ALTER TABLE pet DROP FOREIGN KEY owner"
    query = f"SELECT id, _op, parent FROM {database.name}.pet WHERE _op IN ('delete', 'update', 'insert') ORDER BY _seq"
    database.script(f"DELETE FROM parent WHERE id = 3; UPDATE pet SET parent = 2 WHERE id = 3; {add} SET NULL")
    catch_up(task)
    assert target.sql(query) == [(3, "update", 2)]
    database.script(f"DELETE FROM parent WHERE id = 2; {drop}; {add} CASCADE")
    catch_up(task)
    assert target.sql(query)[1:] == [(3, "update", None)]
    database.script(f"{drop}; DELETE FROM parent")
    catch_up(task)
    assert target.sql(query)[2:] == []


@pytest.mark.heavy
@pytest.mark.parametrize("engine", ["mariadb"])
def test_plain_files_are_sent_only_the_children_of_a_changed_key(database, make_task, tmp_path, caplog):
    database.script(FAMILY)
    checked = make_task(database, f"file://{tmp_path}/files")
    task = checked.path
    catch_up(task)
    database.sql("UPDATE parent SET id = 7 WHERE id = 2")
    catch_up(task)
    rows = pq.read_table(f"{tmp_path}/files/{database.name}/child").sort_by("_seq").to_pylist()
    after_load = [(row["_op"], row["id"], row["parent"]) for row in rows if row["_cycle_id"] == rows[-1]["_cycle_id"]]
    assert after_load == [("update", 20, 7)]
    assert doubts(caplog) == {"child": "A part"}
    assert f"All of {database.name}.toy may be sent" in " ".join(checked.run("check").stdout.split())


@pytest.mark.heavy
@pytest.mark.parametrize("engine", ["mariadb"])
def test_a_child_that_is_slow_to_search_gets_an_index_once(
    database, target, mysql_target, make_task, monkeypatch, caplog
):
    monkeypatch.setattr(reference_indexes, "SLOW_SECONDS", 0)
    database.script(
        f"""CREATE TABLE parent (id int PRIMARY KEY, code char(8) COLLATE utf8mb4_general_ci UNIQUE);
            CREATE TABLE child (id int PRIMARY KEY, parent int, code char(8) COLLATE utf8mb4_general_ci,
                                FOREIGN KEY (parent) REFERENCES parent (id) {BOTH},
                                FOREIGN KEY (code) REFERENCES parent (code) {BOTH});
            INSERT INTO parent SELECT seq, concat('p', seq) FROM seq_1_to_10000;
            INSERT INTO child SELECT id, id, upper(code) FROM parent"""
    )
    task = make_task(database, targets={"pg": {"url": target.url}, "my": {"url": mysql_target.url}})
    for _ in range(2):
        with live(task) as running:
            for _ in range(2):
                database.sql("DELETE FROM parent ORDER BY id LIMIT 1")
                running.sync()
    assert len([line for line in caplog.messages if line.startswith("Building an index")]) == 5
    assert_equal(database, target)
    assert_equal(database, mysql_target)
    condition = "LOWER(RTRIM(code)) IN (LOWER(RTRIM('p9'))) OR code::text COLLATE \"C\" ~ '[^ -~]'"
    target.sql("ANALYZE")
    assert "Seq Scan" not in str(target.sql(f"EXPLAIN SELECT * FROM {database.name}.child WHERE {condition}"))


@pytest.mark.heavy
@pytest.mark.parametrize("engine", ["mariadb"])
def test_minimal_images_and_a_child_without_a_key_lose_no_cascade(family, database, target, set_global, caplog):
    set_global("binlog_row_image", "MINIMAL")
    task = family()
    database.script("UPDATE child SET parent = 3 WHERE id = 10; DELETE FROM parent WHERE id = 1")
    catch_up(task)
    assert_equal(database, target)
    database.script("UPDATE child SET n = 7; UPDATE parent SET id = 4 WHERE id = 3; DELETE FROM parent WHERE id = 4")
    catch_up(task)
    assert_equal(database, target)
    set_global("binlog_row_image", "FULL")
    database.script(
        f"CREATE TABLE visit (parent int, FOREIGN KEY (parent) REFERENCES parent (id) {NULLS});"
        "INSERT INTO visit VALUES (2), (2), (NULL)"
    )
    catch_up(task)
    caplog.clear()
    database.sql("DELETE FROM parent")
    catch_up(task)
    assert doubts(caplog) == {"visit": "A part"}
    assert_equal(database, target)


@pytest.mark.heavy
@pytest.mark.parametrize("engine", ["mariadb"])
def test_a_dropped_column_keeps_its_last_changes_beside_a_cascade(family, database, target, caplog):
    task = family(mode="changes")
    database.script(
        """UPDATE child SET n = 5 WHERE id = 20; ALTER TABLE child DROP COLUMN n;
           INSERT INTO child VALUES (12, 1); DELETE FROM parent WHERE id = 1"""
    )
    catch_up(task)
    query = f"SELECT id, n FROM {database.name}.child WHERE _op = '{{}}' ORDER BY id"
    assert target.sql(query.format("update")) == [(20, 5)]
    assert [id_ for id_, _ in target.sql(query.format("delete"))] == [10, 11, 12]
    assert doubts(caplog) == {}


@pytest.mark.heavy
@pytest.mark.parametrize("engine", ["mariadb"])
@pytest.mark.parametrize("mode", ["changes", "history"])
def test_cascades_among_the_changes_from_before_a_dropped_column_are_derived(family, database, target, caplog, mode):
    task = family("ALTER TABLE toy ADD COLUMN size int", mode=mode)
    database.script(
        """DELETE FROM parent WHERE id = 1; UPDATE child SET n = 5 WHERE id = 20;
           ALTER TABLE child DROP COLUMN n;
           INSERT INTO child VALUES (10, 3); INSERT INTO toy VALUES (100, 10, 1);
           DELETE FROM parent WHERE id = 2; UPDATE toy SET size = 2;
           ALTER TABLE toy DROP COLUMN size;
           INSERT INTO toy VALUES (200, 10)"""
    )
    catch_up(task)
    assert doubts(caplog) == {}
    ended = "_op = 'delete'" if mode == "changes" else "_valid_to IS NOT NULL AND size IS NULL"
    assert target.sql(f"SELECT id FROM {database.name}.toy WHERE {ended} ORDER BY id") == [(100,), (110,), (200,)]
    assert tailrace.verify(task)["equal"]


@pytest.mark.heavy
@pytest.mark.parametrize("engine", ["mariadb"])
def test_cascades_during_a_mend_are_not_lost_and_are_derived_again_after_it(database, target, make_task, caplog):
    database.script(
        f"""{FAMILY}
            INSERT INTO parent SELECT seq FROM seq_1000_to_2999;
            INSERT INTO child SELECT seq, seq DIV 3, 0 FROM seq_3000_to_8999;
            INSERT INTO toy SELECT id, id FROM child WHERE id >= 3000"""
    )
    task = make_task(database, target)
    parents = iter(range(1000, 3000))

    def cascade():
        database.sql(f"DELETE FROM parent WHERE id = {next(parents)}")
        database.sql(f"UPDATE parent SET id = -id WHERE id = {next(parents)}")

    def is_mended_after_more():
        cascade()
        return "toy" in doubts(caplog) and not any(table.doubts for table in running.tables().values())

    with live(task) as running:
        target.sql(f"DELETE FROM {database.name}.child WHERE mod(id, 3) = 0")
        target.sql(f"UPDATE {database.name}.child SET parent = parent + 1 WHERE mod(id, 3) = 1")
        head = running.running.context.source.head().mark
        running.running.appliers["default"].reload([f"{database.name}.child"], head).result()
        wait_until(is_mended_after_more, "the mends to end", timeout=120, interval=0.2)
        running.sync()
        assert doubts(caplog).keys() == {"child", "toy"}
        caplog.clear()
        cascade()
        running.sync()
        assert doubts(caplog) == {}
    assert_equal(database, target)
