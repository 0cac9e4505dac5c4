import json
import logging

import pytest

import tailrace
from tailrace.operations.check.check import check
from tailrace.taskfile import read_task
from tests.harness.live import live, loads

ACCOUNTS = """
    CREATE TABLE branches (id int PRIMARY KEY, name text, floor int);
    CREATE TABLE accounts (id int PRIMARY KEY, acct_no text NOT NULL, pin text, phone text, opened timestamp,
                           branch_id int, details jsonb, rate numeric);
    INSERT INTO branches VALUES (1, 'North', 1), (2, 'South', 1);
    INSERT INTO accounts VALUES (1, 'A1', '1234', '+1 (555) 010', '2020-02-03 04:05', 1, '{"a": {"b": [5, 6]}}', 1.5);
"""
WHOLE = "ALTER TABLE accounts REPLICA IDENTITY FULL"
LOOKUP = [{"table": "branches", "match": {"branch_id": "id"}, "take": {"branch": "name"}}]


@pytest.fixture
def source(source, caplog):
    caplog.set_level(logging.INFO)
    source.script(ACCOUNTS)
    return source


def test_load_and_stream_map_alike(source, any_target, make_task):
    derive = {"phone": "regexp_replace(phone, '[^0-9]', '', 'g')", "pin_hash": "md5(pin)", "doubled": "rate * 2"}
    derive |= {"second": "(details ->> '$.a.b[1]')::int", "pair": "{'no': acct_no}", "big": "id * 1e15"}
    entry = {"name": "ACCOUNTS", "as": "clean", "exclude": ["pin", "details"], "rename": {"Acct_No": "number"}}
    task = make_task(source, any_target, tables=[entry | {"cast": {"opened": "date"}, "derive": derive}])
    with live(task) as running:
        source.sql("INSERT INTO accounts SELECT 2, acct_no, pin, phone, opened, 1, details, rate FROM accounts")
        running.sync()
        assert tailrace.verify(task.path)["equal"]
    query = "SELECT number, phone, opened::text, pin_hash, doubled, second, pair::text FROM public.clean"
    loaded, streamed = any_target.sql(query)
    assert loaded == streamed
    assert loaded[:-1] == ("A1", "1555010", "2020-02-03", "81dc9bdb52d04dc20036dbd8313ed055", 3, 6)
    assert json.loads(loaded[-1]) == {"no": "A1"}
    with any_target.reading() as reader:
        assert not {"pin", "details", "acct_no"} & set(reader.tables["public", "clean"])


def test_own_key_that_is_swapped_in_one_transaction(source, target, make_task):
    source.sql(f"{WHOLE}; INSERT INTO accounts (id, acct_no) VALUES (2, 'A2')")
    task = make_task(source, target, tables=[{"name": "accounts", "key": "acct_no", "exclude": "id"}])
    with live(task) as running:
        source.sql("UPDATE accounts SET acct_no = 'A' || 3 - id")
        assert running.sync().states() == {"public.accounts": "streaming"}
    assert target.sql("SELECT acct_no, pin FROM accounts ORDER BY 1") == [("A1", None), ("A2", "1234")]


@pytest.mark.parametrize("critical", [[], ["rate"]], ids=["plain", "critical"])
def test_own_key_that_is_briefly_doubled_or_comes_and_goes(source, target, make_task, critical):
    source.sql(f"{WHOLE}; ALTER TABLE accounts DROP CONSTRAINT accounts_pkey, ADD PRIMARY KEY (id, acct_no)")
    with live(make_task(source, target, tables=[{"name": "accounts", "key": "acct_no", "critical": critical}])) as task:
        source.sql("""
            INSERT INTO accounts (id, acct_no) VALUES (2, 'A1'), (3, 'A3');
            UPDATE accounts SET phone = 'held back' WHERE id = 3;
            DELETE FROM accounts WHERE id IN (1, 3);
        """)
        task.sync()
    assert target.sql("SELECT id, acct_no FROM accounts") == [(2, "A1")]


def test_a_bad_row_shows_no_masked_or_excluded_value(source, target, make_task, caplog):
    source.sql("UPDATE accounts SET id = 4711, pin = 's3cret'")
    entry = {"name": "accounts", "exclude": ["pin"], "derive": {"id": "md5(id::text)", "odd": "pin::int % 2"}}
    tailrace.run(make_task(source, target, tables=[entry], on_bad_row="quarantine").path, until_caught_up=True)
    ((recorded,),) = target.sql(
        "SELECT concat(row_key, column_name, reason, row_data) FROM tailrace.tailrace_exceptions"
    )
    assert "odd" in recorded and "4711" not in recorded and "s3cret" not in recorded + caplog.text


def test_derived_column_follows_large_values_that_the_log_leaves_out(source, target, make_task, caplog):
    source.sql("UPDATE accounts SET pin = (SELECT string_agg(md5(g::text), '') FROM generate_series(1, 500) g)")
    derive = {"size": "length(pin)", "label": "left(pin, 3) || phone"}
    with live(make_task(source, target, tables=[{"name": "accounts", "derive": derive}])) as task:
        source.sql("UPDATE accounts SET phone = '7'")
        task.sync()
    assert target.sql("SELECT size, label FROM accounts") == [(16000, "c4c7")]
    assert "the row is read again to derive label" in caplog.text


def test_lookup_follows_its_reference_table(source, target, make_task, caplog):
    task = make_task(source, target, tables=[{"name": "accounts", "lookup": LOOKUP}])
    branches = "SELECT branch FROM accounts ORDER BY id"
    with live(task) as running:
        loads(caplog)
        source.sql("INSERT INTO accounts (id, acct_no, branch_id) VALUES (2, 'A2', 2), (3, 'A3', 3), (4, 'A4', NULL)")
        source.sql("UPDATE branches SET floor = 2")
        running.sync()
        assert (target.sql(branches), loads(caplog)) == ([("North",), ("South",), (None,), (None,)], [])
        source.sql("UPDATE branches SET name = 'Polar' WHERE id = 1; UPDATE branches SET id = 3 WHERE id = 2")
        running.sync()
        assert target.sql(branches) == [("Polar",), (None,), ("South",), (None,)]
    source.sql("DELETE FROM branches WHERE id = 1")
    assert tailrace.verify(task.path)["equal"]
    assert target.sql(branches) == [(None,), (None,), ("South",), (None,)]


def test_changing_a_shape_reloads_that_table_alone(source, target, make_task, caplog):
    task = make_task(source, target, tables=["accounts", "branches"])
    with live(task) as running:
        loads(caplog)
        task.edit(tables=["accounts", {"name": "branches", "where": "id > 1", "derive": {"loud": "upper(name)"}}])
        running.sync()
    assert loads(caplog) == ["public.branches"]
    assert target.sql("SELECT id, loud FROM branches") == [(2, "SOUTH")]


def test_verify_compares_only_key_and_critical_columns(source, target, make_task):
    source.sql(WHOLE)
    task = make_task(source, target, tables=[{"name": "accounts", "critical": ["rate"]}])
    with live(task):
        source.sql("UPDATE accounts SET phone = 'held back'")
        assert tailrace.verify(task.path)["tables"][0]["columns"] == ["id", "rate"]
        assert tailrace.verify(task.path)["equal"]
        target.sql("UPDATE accounts SET rate = 9")
        assert not tailrace.verify(task.path)["equal"]


@pytest.mark.parametrize("policy", ["suspend", "quarantine"])
def test_expression_that_fails_is_a_bad_row_not_a_null(source, target, make_task, policy):
    source.sql("UPDATE accounts SET phone = '5'")
    entry = {"name": "accounts", "cast": {"phone": "int"}, "exclude": ["pin"], "derive": {"twice": "rate * 2"}}
    with live(make_task(source, target, tables=[entry], on_bad_row=policy)) as task:
        source.sql("INSERT INTO accounts (id, acct_no, phone, rate) VALUES (2, '', '6', 1), (3, '', '7', 'NaN')")
        source.sql("UPDATE accounts SET phone = 'five' WHERE id = 1")
        table = task.sync().tables()["public.accounts"]
    if policy == "suspend":
        assert table.state == "suspended" and "id=" in table.reason
    else:
        assert target.sql("SELECT id, phone FROM accounts") == [(2, 6)]
        recorded = str(target.sql("SELECT * FROM tailrace.tailrace_exceptions"))
        assert "phone" in recorded and "rate" in recorded and "1234" not in recorded


MISTAKES = [
    ({"where": "regoin = 1"}, "no column regoin"),
    ({"where": "id + 1"}, "not true or false"),
    ({"where": "opened + phone > 1"}, "No function matches"),
    ({"where": "phone = 'x'"}, "REPLICA IDENTITY FULL"),
    ({"where": "true) OR (1 IN (SELECT 1)"}, "where"),
    ({"critical": ["rate"]}, "REPLICA IDENTITY FULL"),
    ({"critical": ["rat"]}, "Did you mean rate"),
    ({"exclude": ["id"]}, "part of the key"),
    ({"rename": {"pin": "phone"}}, "two columns named phone"),
    ({"cast": {"pin": "nonsense"}}, "nonsense"),
    ({"derive": {"x": "(SELECT content FROM read_text('shop.yaml'))"}}, "subquery"),
    ({"derive": {"x": "1); INSTALL httpfs; SELECT (1"}}, "derive.x"),
    ({"derive": {"x": "1) FROM read_text('shop.yaml') WHERE (true"}}, "not one expression"),
    ({"derive": {"x": "getenv('HOME')"}}, "getenv"),
    ({"derive": {"x": "now()"}}, "same value twice"),
    ({"derive": {"x": "sum(id)"}}, "aggregate"),
    ({"derive": {"x": "unnest([1, 2])"}}, "UNNEST"),
    ({"derive": {"x": "(" * 3000 + "1" + ")" * 3000}}, "derive.x"),
    ({"aggregate": {"columns": {"x": "sum(id) / count(id)"}}}, "one of count, sum"),
    ({"aggregate": {"columns": {"x": "sum(phone)"}}}, "needs a number"),
    ({"lookup": [{"table": "branches", "match": {"phone": "id"}, "take": {"b": "name"}}]}, "never match"),
]


def test_check_names_each_mistake(source, target, make_task):
    task = make_task(source, target)
    for entry, words in MISTAKES:
        task.edit(tables=[{"name": "accounts", **entry}])
        findings = check(read_task(task.path))
        assert not findings.ready and words in "\n".join(map(str, findings.problems)), (entry, findings)
