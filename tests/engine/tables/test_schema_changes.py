import random
import signal

import pytest

import tailrace
from tailrace.operations import commands
from tailrace.taskfile import read_task
from tests.harness.compare import assert_equal
from tests.harness.live import live, loads

HARMLESS = [
    "ALTER TABLE items ADD colour text",
    "ALTER TABLE items ADD size varchar(5) NOT NULL DEFAULT 'M''s'",
    "ALTER TABLE items RENAME colour TO shade",
    "ALTER TABLE items ALTER size TYPE varchar(50), ALTER size DROP NOT NULL",
    "ALTER TABLE items DROP shade",
    "ALTER TYPE mood ADD VALUE 'cross'; COMMIT; UPDATE moods SET mood = 'cross'",
    "CREATE TABLE days_2 PARTITION OF days FOR VALUES IN (2); INSERT INTO days VALUES (2)",
]
CHURN = "UPDATE items SET note = md5(note); INSERT INTO items (id) SELECT max(id) + 1 FROM items"


@pytest.mark.parametrize("stopped", [False, True], ids=["running", "stopped"])
def test_harmless_changes_need_no_load(source, any_target, make_task, caplog, cleanup, stopped):
    source.script("""
        CREATE TYPE mood AS ENUM ('calm'); CREATE TABLE moods (id int PRIMARY KEY, mood mood);
        CREATE TABLE days (day int PRIMARY KEY) PARTITION BY LIST (day);
        CREATE TABLE days_1 PARTITION OF days FOR VALUES IN (1);
        INSERT INTO moods VALUES (1, 'calm'); INSERT INTO days VALUES (1);
    """)
    task = make_task(source, any_target)
    sync = (
        (lambda: tailrace.run(task.path, until_caught_up=True)) if stopped else cleanup.enter_context(live(task)).sync
    )
    sync()
    loads(caplog)
    for change in HARMLESS:
        source.script(f"{CHURN}; {change}; {CHURN};")
        sync()
        assert loads(caplog) == [], change
        assert_equal(source, any_target)
    cleanup.close()


def test_keep_neither_drops_nor_narrows(source, target, make_task):
    with live(make_task(source, target, on_schema_change="keep")) as task:
        source.sql(
            "ALTER TABLE items DROP note; INSERT INTO items VALUES (6); ALTER TABLE orders ALTER qty TYPE smallint"
        )
        task.sync()
        assert target.sql("SELECT note FROM items WHERE id > 4 ORDER BY id") == [("item 5",), (None,)]
        assert target.value("SELECT DISTINCT pg_typeof(qty)::text FROM orders") == "integer"
        source.sql("ALTER TABLE items ADD note text DEFAULT 'anew'")
        task.sync()
    assert target.sql("SELECT note__before_1, note FROM items WHERE id = 5") == [("item 5", "anew")]
    target.sql("ALTER TABLE items DROP note__before_1")
    assert_equal(source, target)


def test_suspend_waits_for_a_reload(source, target, make_task):
    task = make_task(source, target, on_schema_change="suspend")
    with live(task) as running:
        source.sql("ALTER TABLE items ADD size int DEFAULT 1; UPDATE items SET size = 2; UPDATE orders SET qty = 0")
        assert "size is new" in running.sync().tables()["public.items"].reason
        assert_equal(source, target, ["public.orders"])
        assert target.sql("SELECT * FROM items WHERE id = 1") == [(1, "item 1")]
        assert not commands.reload(read_task(task.path), ["items"]).suspended
    assert_equal(source, target)


def test_changes_from_before_an_alteration_stay_in_the_history(source, target, make_task):
    task = make_task(source, {"url": target.url, "mode": "changes"}, tables=["orders"])
    tailrace.run(task.path, until_caught_up=True)
    source.script(
        "DELETE FROM orders WHERE id > 1; ALTER TABLE orders ALTER qty TYPE bigint; UPDATE orders SET qty = 9"
    )
    tailrace.run(task.path, until_caught_up=True)
    log = target.sql("SELECT _op, qty FROM orders ORDER BY _seq")
    assert [op for op, _ in log[5:]] == ["delete"] * 4 + ["update"] and log[-1][1] == 9


def test_kill_after_altering_the_target_then_another_change(task, source, target):
    tailrace.run(task.path, until_caught_up=True)
    source.sql("ALTER TABLE items RENAME note TO second")
    assert task.try_catch_up(env={"TAILRACE_FAILPOINT": "evolve.altered"}).status == -signal.SIGKILL
    source.sql("ALTER TABLE items RENAME second TO third")
    tailrace.run(task.path, until_caught_up=True)
    assert_equal(source, target)


@pytest.mark.parametrize(
    "earlier",
    [
        "ALTER TABLE items RENAME id TO number",
        "ALTER TABLE items DROP note; ALTER TABLE items ADD other int, ADD note text",
        "ALTER TABLE items RENAME note TO first; ALTER TABLE items ADD note text",
        "ALTER TABLE items DROP note; ALTER TABLE items RENAME last TO note",
    ],
    ids=["beside a rename", "came and went", "came and went after a rename", "had the name for a while"],
)
def test_a_value_of_a_dropped_column_stays_out_of_a_later_one_of_its_name(task, source, target, earlier):
    if "last" in earlier:
        source.sql("ALTER TABLE items ADD last text")
    tailrace.run(task.path, until_caught_up=True)
    source.script(f"{earlier}; UPDATE items SET note = 'gone'; ALTER TABLE items DROP note, ADD note text")
    tailrace.run(task.path, until_caught_up=True)
    assert target.sql("SELECT DISTINCT note FROM items") == [(None,)]
    assert_equal(source, target)


def test_a_value_reaches_a_new_column_that_had_a_dropped_ones_name_for_a_while(task, source, target):
    tailrace.run(task.path, until_caught_up=True)
    source.script("ALTER TABLE items DROP note, ADD note text; UPDATE items SET note = 'new'")
    source.sql("ALTER TABLE items RENAME note TO memo")
    tailrace.run(task.path, until_caught_up=True)
    assert target.sql("SELECT DISTINCT memo FROM items") == [("new",)]


class Meddler:
    """Random DML and DDL on one table."""

    def __init__(self, source, chance):
        self.chance, self.columns, self.key = chance, ["note"], "id"
        self.connection = source.connect()

    def value(self):
        return self.chance.choice(["NULL", "'1'", "'22'", f"'{self.chance.randint(0, 999)}'"])

    def step(self):
        chance, key = self.chance, self.key
        column, fresh = chance.choice(self.columns), chance.choice([n for n in "abcdefgh" if n not in self.columns])
        some = f"{key} % 3 = {chance.randint(0, 2)}"
        type_ = chance.choice(["int", "bigint", "text", "varchar(9)", "varchar(30)", "numeric(9,0)"])
        writes = [
            f"INSERT INTO items ({key}, {column}) SELECT coalesce(max({key}), 0) + 1, {self.value()} FROM items",
            f"UPDATE items SET {column} = {self.value()} WHERE {some}",
            f"UPDATE items SET {key} = (SELECT max({key}) + 1 FROM items) WHERE {key} = (SELECT min({key}) FROM items)",
            f"DELETE FROM items WHERE {key} = (SELECT min({key}) FROM items WHERE {some})",
        ]
        alterations = {
            f"ADD {fresh} {type_} DEFAULT {self.value()}": [*self.columns, fresh],
            f"ADD {fresh} int DEFAULT (random() * 99)::int": [*self.columns, fresh],
            f"RENAME {column} TO {fresh}": [fresh if name == column else name for name in self.columns],
            f"DROP {column}": [name for name in self.columns if name != column],
            f"DROP {column}, ADD {column} {type_}": self.columns,
            f"ALTER {column} DROP DEFAULT, ALTER {column} TYPE {type_} USING {column}::{type_}": self.columns,
            f"ALTER {column} DROP DEFAULT, ALTER {column} TYPE int USING length({column}::text)": self.columns,
            f"ALTER {column} SET DEFAULT {self.value()}": self.columns,
            f"REPLICA IDENTITY {chance.choice(['FULL', 'DEFAULT'])}": self.columns,
        }
        others = [
            "TRUNCATE items",
            "VACUUM FULL items",
            "ALTER TABLE items RENAME TO old; ALTER TABLE old RENAME TO items",
        ]
        others.append(
            "CREATE TABLE new (LIKE items INCLUDING ALL); INSERT INTO new SELECT * FROM items; DROP TABLE items; "
            "ALTER TABLE new RENAME TO items"
        )
        roll, (alteration, columns) = chance.random(), chance.choice(list(alterations.items()))
        if roll < 0.25 and 0 < len(columns) < 7:
            statement, self.columns = f"ALTER TABLE items {alteration}", columns
        elif 0.25 < roll < 0.27:
            self.key = "id" if key == "number" else "number"
            statement = f"ALTER TABLE items RENAME {key} TO {self.key}"
        else:
            statement = chance.choice(others if roll > 0.95 else writes)
        print(statement)
        self.connection.execute(statement)


@pytest.mark.parametrize("seed", [1, 2, *(pytest.param(seed, marks=pytest.mark.soak) for seed in range(3, 23))])
@pytest.mark.heavy
def test_random_writes_and_alterations_end_equal(source, any_target, make_task, cleanup, seed):
    source.sql("UPDATE items SET note = id")
    chance, task = random.Random(seed), make_task(source, any_target, tables=["items"])
    meddler = Meddler(source, chance)
    cleanup.callback(meddler.connection.close)
    for _ in range(2):
        with live(task) as running:
            assert_equal(source, any_target, ["public.items"])
            for _ in range(3):
                for _ in range(chance.choice([2, 6, 20])):
                    meddler.step()
                assert running.sync().states() == {"public.items": "streaming"}
                assert_equal(source, any_target, ["public.items"])
        for _ in range(chance.choice([4, 12])):
            meddler.step()
    assert tailrace.verify(task.path)["equal"]
    assert_equal(source, any_target, ["public.items"])
