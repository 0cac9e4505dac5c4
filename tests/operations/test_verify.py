import hashlib
import json
from datetime import timedelta
from importlib.metadata import version

import pyarrow.compute as pc
import pytest
from pyarrow import parquet

import tailrace
from tailrace.engine.tuning.throttle import Throttle
from tailrace.operations.verify import table as verify_table
from tests.harness.bank import Bank
from tests.harness.compare import assert_equal
from tests.harness.live import live


def test_differences_are_listed_and_only_they_are_written(source, any_target, make_task):
    task = make_task(source, {"url": any_target.url, "cycle_column": "cycle"})
    tailrace.run(task.path, until_caught_up=True)
    any_target.sql("""
        UPDATE public.items SET note = NULL WHERE id = 1;
        DELETE FROM public.items WHERE id = 2;
        INSERT INTO public.items VALUES (9, 'stray', 1);
    """)
    record = json.loads(task.run("verify", "--json").expect(3).stdout)
    items, orders = record["tables"]
    assert not record["equal"] and (items["missing"], items["extra"], items["changed"]) == (1, 1, 1)
    assert sorted((row["kind"], row["key"]["id"], row["columns"]) for row in items["differences"]) == [
        ("changed", "1", ["note"]),
        ("extra", "9", []),
        ("missing", "2", []),
    ]
    assert items["source_digest"] != items["target_digest"] and orders["source_digest"] == orders["target_digest"]
    assert orders["position"] and (orders["verdict"], orders["target_rows"]) == ("equal", 5)
    task.run("verify", "items", "--repair").expect(0, "repaired", "changed (id=1): note")
    assert any_target.sql("SELECT id FROM public.items WHERE cycle > 1 ORDER BY id") == [(1,), (2,)]
    assert any_target.sql("SELECT id, note FROM public.items ORDER BY id") == source.sql("SELECT * FROM items")


@pytest.mark.heavy
def test_no_false_difference_under_writes(source, any_target, make_task):
    bank, task = Bank(source, 1), make_task(source, any_target)
    with bank.writing(), live(task):
        records = [tailrace.verify(task.path) for _ in range(2)]
    assert all(record["equal"] for record in records)
    assert len({record["tables"][0]["position"] for record in records}) == 2


def test_keyless_duplicates_are_counted(source, any_target, make_task):
    source.sql(
        "CREATE TABLE twins AS SELECT 1 AS n FROM generate_series(1, 4); ALTER TABLE twins REPLICA IDENTITY FULL"
    )
    task = make_task(source, any_target, tables=["twins"])
    tailrace.run(task.path, until_caught_up=True)
    any_target.sql("INSERT INTO public.twins VALUES (1), (1)")
    (table,) = tailrace.verify(task.path, repair=True)["tables"]
    assert (table["verdict"], table["extra"]) == ("repaired", 2)
    assert_equal(source, any_target, ["public.twins"])


def test_every_type_is_equal_across_engines(source, duckdb_target, make_task):
    source.sql(r"""
        CREATE TABLE kinds AS SELECT 1 AS id, 1e15::float8 a, 1e-7::float4 b, 1.50::numeric c, -0.5::numeric(3,2) d,
            '\x00ff'::bytea e, '0044-03-15 BC'::date f, 'infinity'::timestamptz g, '-1 mon +2 days 03:00'::interval h,
            ARRAY['a b', NULL, 'NULL', ''] i, '{"a":  1}'::json j, '12:00+05:30'::timetz k, true l, 'x'::char(3) m;
        ALTER TABLE kinds ADD PRIMARY KEY (id)
    """)
    task = make_task(source, duckdb_target, tables=["kinds"])
    tailrace.run(task.path, until_caught_up=True)
    assert tailrace.verify(task.path)["equal"]
    duckdb_target.sql("UPDATE public.kinds SET a = nextafter(a, 0), i = ['a b', 'NULL', 'NULL', '']")
    assert tailrace.verify(task.path)["tables"][0]["differences"][0]["columns"] == ["a", "i"]


@pytest.mark.parametrize("mode", ["soft_delete", "history", "changes"])
def test_modes_are_compared_by_their_live_rows(source, target, make_task, mode):
    task = make_task(source, {"url": target.url, "mode": mode})
    with live(task):
        source.sql("DELETE FROM items WHERE id = 1; UPDATE items SET note = 'new'")
        assert tailrace.verify(task.path)["equal"]
        target.sql("DELETE FROM items WHERE id = 2")
        assert [table["verdict"] for table in tailrace.verify(task.path, repair=True)["tables"]] == [
            "repaired",
            "equal",
        ]


def test_nothing_to_compare_is_no_success(source, make_task, tmp_path):
    task = make_task(source, {"url": f"file://{tmp_path}/files", "format": "json"})
    with pytest.raises(tailrace.TailraceError, match="has not run yet"):
        tailrace.verify(task.path)
    assert source.slots() == {}
    with live(task):
        with pytest.raises(tailrace.TailraceError, match="Nothing can be verified"):
            tailrace.verify(task.path)
        with pytest.raises(tailrace.TailraceError, match=r"Did you mean public\.items"):
            tailrace.verify(task.path, "public.itmes")


def test_only_the_rows_of_a_condition_are_verified_and_repaired(source, target, make_task):
    task = make_task(source, target, tables=["items"])
    with live(task) as running:
        target.sql("UPDATE items SET note = 'wrong'")
        record = tailrace.verify(task.path, "items", repair=True, where="id >= 2")
        (table,) = record["tables"]
        assert (record["where"], table["verdict"]) == ("id >= 2", "repaired")
        assert table["changed"] == table["source_rows"] == 4
        assert target.sql("SELECT id FROM items WHERE note = 'wrong'") == [(1,)]
        assert running.tables()["public.items"].verified_at is None
        with pytest.raises(tailrace.TailraceError, match="not true or false"):
            tailrace.verify(task.path, "items", where="id + 1")


@pytest.mark.heavy
@pytest.mark.parametrize("key", ["g", "md5(g::text)"])
def test_only_buckets_that_differ_are_read(source, target, make_task, monkeypatch, key):
    source.sql(f"""
        CREATE TABLE t AS SELECT {key} AS id, g, 'a' AS v, 0.1::float8 AS f FROM generate_series(1, 30000) g;
        ALTER TABLE t ADD PRIMARY KEY (id)
    """)
    read = []
    spend = Throttle.spend
    monkeypatch.setattr(
        Throttle, "spend", lambda self, nbytes, check: (read.append(nbytes), spend(self, nbytes, check))
    )
    monkeypatch.setattr(verify_table, "_FIRST_ROWS", 9000)
    task = make_task(source, target, tables=["t"])
    with live(task):
        load = sum(read)
        read.clear()
        (equal,) = tailrace.verify(task.path)["tables"]
        assert (equal["verdict"], equal["target_rows"], sum(read)) == ("equal", 30000, 0)
        target.sql("""
            UPDATE t SET v = 'A' WHERE g = 7; UPDATE t SET v = 'a ' WHERE g = 9001;
            UPDATE t SET f = 0.10000000000000002 WHERE g = 29999; DELETE FROM t WHERE g = 20000
        """)
        (damaged,) = tailrace.verify(task.path)["tables"]
        assert (damaged["changed"], damaged["missing"], damaged["target_rows"]) == (3, 1, 29999)
        assert damaged["source_digest"] == equal["source_digest"] != damaged["target_digest"]
        assert 0 < sum(read) < load / 20
        (repaired,) = tailrace.verify(task.path, repair=True)["tables"]
        assert (repaired["verdict"], repaired["changed"]) == ("repaired", 3)
        assert repaired["target_digest"] == equal["target_digest"]
    assert_equal(source, target, ["public.t"])


@pytest.mark.heavy
def test_an_interrupted_verification_goes_on_where_it_was(source, target, make_task, monkeypatch):
    source.sql("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t SELECT generate_series(1, 300)")
    task = make_task(source, target, tables=["t"])
    tailrace.run(task.path, until_caught_up=True)
    (whole,) = tailrace.verify(task.path)["tables"]
    monkeypatch.setattr(verify_table, "_FIRST_ROWS", 100)
    monkeypatch.setattr(verify_table, "_SAVE_SECONDS", 0)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(verify_table, "failpoint", lambda _: 1 / 0)
        tailrace.verify(task.path)
    target.sql("DELETE FROM t WHERE id IN (50, 250)")
    record = tailrace.verify(task.path)
    (resumed,) = record["tables"]
    assert [row["key"]["id"] for row in resumed["differences"]] == ["250"]
    assert resumed["started_at"] < record["started_at"] and resumed["source_digest"] == whole["source_digest"]
    assert tailrace.verify(task.path)["tables"][0]["missing"] == 2


@pytest.mark.soak
@pytest.mark.parametrize("moment", ["repaired", "saved"])
def test_a_resumed_verification_reports_what_was_repaired_before(source, target, make_task, monkeypatch, moment):
    source.sql("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t SELECT generate_series(1, 300)")
    task = make_task(source, target, tables=["t"])
    tailrace.run(task.path, until_caught_up=True)
    target.sql("DELETE FROM t WHERE id IN (50, 250)")
    monkeypatch.setattr(verify_table, "_FIRST_ROWS", 100)
    monkeypatch.setattr(verify_table, "_SAVE_SECONDS", 0)
    repair = verify_table.TableVerifier._repair
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(verify_table, "failpoint", lambda _: 1 / 0)
        if moment == "repaired":
            patch.setattr(verify_table.TableVerifier, "_repair", lambda *given: repair(*given) or 1 / 0)
        tailrace.verify(task.path, repair=True)
    assert target.sql("SELECT id FROM t WHERE id IN (50, 250)") == [(50,)]
    (resumed,) = tailrace.verify(task.path, repair=True)["tables"]
    assert (resumed["verdict"], resumed["missing"], resumed["source_rows"]) == ("repaired", 2, 300)
    assert tailrace.verify(task.path)["tables"][0]["verdict"] == "equal"


@pytest.mark.heavy
def test_damage_is_found_under_writes_even_in_a_group_that_never_rests(source, target, make_task):
    bank = Bank(source, 1)
    source.sql("ALTER TABLE savings REPLICA IDENTITY FULL")
    totals = {"name": "savings", "as": "totals", "aggregate": {"columns": {"total": "sum(balance)", "n": "count(id)"}}}
    task = make_task(source, target, tables=[totals, "tokens"])
    with bank.writing(), live(task):
        assert all(tailrace.verify(task.path)["equal"] for _ in range(2))
        target.sql("INSERT INTO tokens VALUES (9, 9); INSERT INTO totals VALUES (1, 1)")
        assert [table["extra"] for table in tailrace.verify(task.path)["tables"]] == [1, 1]


@pytest.mark.heavy
def test_versions_that_overlap_are_found(source, any_target, make_task):
    task = make_task(source, {"url": any_target.url, "mode": "history"}, tables=["items"])
    tailrace.run(task.path, until_caught_up=True)
    source.sql("UPDATE items SET note = 'new'")
    assert tailrace.verify(task.path)["equal"]
    any_target.sql("UPDATE public.items SET _valid_to = _valid_to + INTERVAL '1 second' WHERE id = 2")
    (table,) = tailrace.verify(task.path, repair=True)["tables"]
    assert (table["verdict"], table["overlapping"]) == ("different", 1)
    assert table["differences"] == [{"kind": "overlapping", "key": {"id": "2"}, "columns": []}]


def test_a_key_with_two_rows_is_a_difference_that_no_repair_guesses_at(source, target, make_task):
    task = make_task(source, target, tables=["items"])
    with live(task) as running:
        key = target.value("SELECT conname FROM pg_constraint WHERE conrelid = 'items'::regclass AND contype = 'p'")
        target.sql(f"ALTER TABLE items DROP CONSTRAINT {key}; INSERT INTO items SELECT * FROM items WHERE id = 1")
        (table,) = tailrace.verify(task.path, repair=True)["tables"]
        assert (table["verdict"], table["extra"]) == ("different", 1) and "several rows" in table["reason"]
        assert running.states() == {"public.items": "streaming"}


@pytest.mark.heavy
def test_every_verification_is_kept_on_its_target(source, target, make_task, tmp_path):
    lake = {"url": f"file://{tmp_path}/lake", "format": "delta", "mode": "mirror"}
    task = make_task(source, targets={"db": target.url, "lake": lake}, tables=["items"])
    with live(task):
        first = tailrace.verify(task.path)
        target.sql("DELETE FROM items WHERE id = 1")
        tailrace.verify(task.path)
    definition = hashlib.sha256(task.path.read_bytes()).hexdigest()
    table = first["tables"][0]
    columns = "verdict, version, definition, to_position, source_digest, missing"
    equal, different = target.sql(f"SELECT {columns} FROM tailrace.tailrace_verifications ORDER BY started_at")
    assert equal == ("equal", version("tailrace"), definition, table["position"], table["source_digest"], 0)
    assert (different[0], different[-1]) == ("different", 1)
    files = (tmp_path / "lake/tailrace/tailrace_verifications").glob("*.jsonl")
    assert [json.loads(file.read_text())["source_digest"] for file in files] == [
        first["tables"][1]["source_digest"]
    ] * 2
    status = tailrace.status(task.path)["targets"]["db"]["tables"]["public.items"]
    assert (status["verified_at"], status["difference"]) == (table["started_at"], "1 missing, 0 extra, 0 changed")


@pytest.mark.heavy
def test_a_number_whose_digits_were_taken_for_bits_is_not_equal(source, target, make_task):
    source.sql("CREATE TABLE door (id int PRIMARY KEY, flags int); INSERT INTO door VALUES (1, 10)")
    task = make_task(source, target, tables=["door"])
    tailrace.run(task.path, until_caught_up=True)
    target.sql("ALTER TABLE door ALTER flags TYPE varbit USING flags::text::varbit")
    (table,) = tailrace.verify(task.path)["tables"]
    assert table["verdict"] == "different" and "flags is bit varying" in table["reason"]


@pytest.mark.heavy
def test_versions_that_overlap_are_found_in_a_lake(source, make_task, tmp_path):
    task = make_task(source, {"url": f"file://{tmp_path}/lake", "format": "delta", "mode": "history"}, tables=["items"])
    tailrace.run(task.path, until_caught_up=True)
    source.sql("UPDATE items SET note = 'new'")
    assert tailrace.verify(task.path)["equal"]
    for path in (tmp_path / "lake/public/items").rglob("*.parquet"):
        rows = parquet.ParquetFile(path).read()
        if "_valid_to" in rows.column_names:
            later = pc.add(rows["_valid_to"], timedelta(seconds=1))
            place = rows.column_names.index("_valid_to")
            parquet.write_table(rows.set_column(place, rows.field(place), later), path)
    (table,) = tailrace.verify(task.path)["tables"]
    assert (table["verdict"], table["overlapping"], table["changed"]) == ("different", 5, 0)
