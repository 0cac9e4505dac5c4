"""SQL Server and Db2, in the cases that their documentation warns of."""

from datetime import datetime, timedelta
from urllib.parse import urlsplit

import pytest

import tailrace
from tailrace.conformance.source_suite.follower import load, needs, publish
from tailrace.model.batch import Op
from tailrace.model.errors import Gap, TailraceError, Transient
from tailrace.model.source import Need
from tailrace.sources.shared.change_tables import source as changetables
from tailrace.sources.shared.change_tables import stream
from tests.simulators.sources.simulator import Cursor, now
from tests.simulators.sources.sqlserver import lsn
from tests.sources.vendors.following import follow, net_rows, open_source

ITEMS = {"id": "int", "body": "varchar(20)"}
DB2_ITEMS = {"ID": "INTEGER", "BODY": "VARCHAR(20)"}


@pytest.fixture
def sqlserver(simulate):
    database = simulate("sqlserver")
    database.create("items", ITEMS)
    return database


def test_the_mask_of_a_wide_table_tells_an_unchanged_large_value_from_null(sqlserver, cleanup):
    sqlserver.create(
        "wide", {"id": "int", "a": "varchar(max)", **{f"n{i}": "int" for i in range(8)}, "z": "varbinary(max)"}
    )
    follower, middle = follow(cleanup, sqlserver, "wide"), [0] * 8
    with sqlserver.begin() as writer:
        writer.insert("wide", [(1, None, *middle, b"z")])
        writer.update("wide", 1, (1, "a", *middle, b"z"))
        writer.update("wide", 1, (1, "a", *middle, None))
    assert [(c.old["a"], c.old["z"]) for c in follower.catch_up()[1:]] == [(None, r"\x7a"), ("a", r"\x7a")]


def test_the_old_value_of_a_text_column_is_missing_not_null(sqlserver, cleanup):
    sqlserver.create("notes", {"id": "int", "note": "text", "n": "int"})
    follower = follow(cleanup, sqlserver, "notes")
    with sqlserver.begin() as writer:
        writer.insert("notes", [(1, "a", 1)])
        writer.update("notes", 1, (1, "a", 2))
        writer.update("notes", 1, (1, "b", 2))
        writer.delete("notes", 1)
    assert [change.old.get("note", ...) for change in follower.catch_up()[1:]] == ["a", ..., ...]
    (problem,) = follower.source.check(needs(follower.source, "notes", whole_before="a test asks"))
    assert "no old value of note" in problem.message


def test_an_update_is_never_split_between_chunks(sqlserver, cleanup, monkeypatch):
    monkeypatch.setattr("tailrace.drivers.dbapi.CHUNK_BYTES", 100)
    monkeypatch.setattr(stream, "CHUNK_BYTES", 100)
    follower = follow(cleanup, sqlserver, "items")
    sqlserver.paused = True
    for id_ in range(3):
        with sqlserver.begin() as writer:
            writer.insert("items", [(id_, "0")])
            for step in range(1, 9):
                writer.update("items", id_, (id_, str(step)))
    sqlserver.paused = False
    assert net_rows(follower) == [(str(id_), "8") for id_ in range(3)]
    assert len(follower.changes) == 27 and any(chunk.batches and not chunk.position for chunk in follower.chunks)


def test_a_keyless_table_that_changes_under_its_load_is_tried_again(sqlserver, cleanup):
    sqlserver.create("bag", ITEMS, keyed=False)
    follower = follow(cleanup, sqlserver, "bag")
    snapshot = follower.source.snapshot()
    sqlserver.insert("bag", (1, "x"))
    with pytest.raises(Transient, match="pause its writers"):
        load(snapshot, follower.tables[0])


def test_cleanup_of_one_table_makes_it_stale_and_of_all_is_a_gap(sqlserver, cleanup):
    sqlserver.create("others", ITEMS)
    follower = follow(cleanup, sqlserver, "items", "others")
    sqlserver.insert("items", (1, "x"))
    sqlserver.insert("others", (1, "x"))
    sqlserver.lose_log(only=f"%_{sqlserver.ids['items']}_%")
    assert [(c.table, c.op) for c in follower.catch_up()] == [
        (t.id, op) for t, op in zip(follower.tables, (Op.STALE, Op.INSERT), strict=True)
    ]
    assert follower.source.health(follower.position).headroom_seconds == 3 * 86400
    sqlserver.insert("items", (2, "x"))
    sqlserver.lose_log()
    assert follower.source.health(follower.position).headroom_seconds == 0
    with pytest.raises(Gap):
        follower.catch_up()


def test_an_added_column_gets_a_second_instance_and_the_first_is_removed(sqlserver, cleanup):
    follower = follow(cleanup, sqlserver, "items")
    (first,) = sqlserver.footprint()
    sqlserver.add_column("items", "extra", "int")
    sqlserver.insert("items", (1, "x", 1))
    (problem,) = follower.source.check(needs(follower.source, "items"))
    assert "second one" in problem.message and problem.automatic
    publish(follower.source, "items")
    sqlserver.insert("items", (2, "x", 2))
    assert [change.new for change in follower.catch_up()] == [
        {"id": "1", "body": "x"},
        {"id": "2", "body": "x", "extra": "2"},
    ]
    follower.stream.release(follower.position)
    assert len(sqlserver.footprint()) == 1 and first not in sqlserver.footprint()


def test_a_task_follows_ddl_and_backfills(sqlserver, duckdb_target):
    task = {"name": "shop", "source": {"url": sqlserver.url, "prepare": "auto"}, "target": duckdb_target.url}
    sqlserver.insert("items", (1, "x"))
    tailrace.run(task, until_caught_up=True)
    sqlserver.add_column("items", "extra", "int", 7)
    sqlserver.drop_column("items", "body")
    sqlserver.insert("items", (2, 8))
    tailrace.run(task, until_caught_up=True)
    assert duckdb_target.sql("SELECT * FROM dbo.items ORDER BY id") == [(1, 7), (2, 8)]
    assert tailrace.verify(task)["equal"]


def test_check_prints_the_enabling_calls_and_a_dbas_instance_is_left_alone(
    sqlserver, make_task, duckdb_target, cleanup
):
    script = make_task(sqlserver, duckdb_target).run("check", "--sql")
    assert script.says("EXEC sys.sp_cdc_enable_db;") and script.says("@source_name = N'items', @role_name = NULL")
    assert "secret-word" not in script.output and sqlserver.footprint() == []
    sqlserver.capture("items", "dbo_items")
    source = open_source(cleanup, sqlserver)
    assert source.prepare(needs(source, "items"), alter=False) == source.drop() == []
    assert sqlserver.footprint() == [("dbo_items",)]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"edition": 5, "tier": "S2"}, "tier S2"),
        ({"edition": 4}, "Express"),
        ({"lacks": "VIEW DATABASE STATE"}, "GRANT VIEW DATABASE STATE"),
        ({"lacks": "VIEW DEFINITION"}, "GRANT VIEW DEFINITION"),
        ({"secondary": 1}, "Always On secondary"),
    ],
)
def test_a_server_that_cannot_serve_is_not_altered(sqlserver, cleanup, settings, words):
    for name, value in settings.items():
        sqlserver.set(name, value)
    source = open_source(cleanup, sqlserver)
    assert words in "".join(map(str, source.prepare(needs(source, "items"), alter=True)))
    assert sqlserver.footprint() == []


@pytest.mark.parametrize("formula", ["([id]*(2))", "(len([note])) PERSISTED", "([dbo].[tax]([id])) PERSISTED"])
def test_a_computed_column_that_a_change_table_cannot_give_must_be_excluded(sqlserver, cleanup, formula):
    sqlserver.create("sums", {"id": "int", "note": "varchar(max)", "total": f"int AS {formula}"})
    source = open_source(cleanup, sqlserver)
    (need,) = needs(source, "sums")
    assert "is computed" in source.prepare([need], alter=True)[0].message
    assert source.prepare([Need(need.table, ("id",))], alter=True) == []


def test_a_stopped_capture_job_is_named_and_not_taken_for_quiet(sqlserver, cleanup, monkeypatch):
    follower = follow(cleanup, sqlserver, "items")
    with sqlserver.lock:
        sqlserver.paused = True
    sqlserver.insert("items", (1, "x"))
    monkeypatch.setattr(changetables, "PATIENCE_SECONDS", 0.1)
    for view, column in (("sys.dm_cdc_log_scan_sessions", "end_time"), ("cdc.change_tables", "create_date")):
        sqlserver.sql(f'UPDATE "{view}" SET {column} = ?', now() - timedelta(hours=1))
    with pytest.raises(Transient, match="SQL Server Agent"):
        follower.source.head()
    assert "not running" in follower.source.health(follower.position).obstacle.message


def test_neither_a_scan_under_way_nor_a_filler_row_shows_that_capture_has_caught_up(sqlserver, cleanup):
    source = follow(cleanup, sqlserver, "items").source
    with sqlserver.lock:
        sqlserver.paused = True
    passed, later = source.watch_capture(), now() + timedelta(seconds=1)
    with sqlserver.writing() as store:
        store.put(
            "sys.dm_cdc_log_scan_sessions", None, later, datetime(1900, 1, 1), 0, 0, 0, "1: Reading configuration"
        )
        store.put("cdc.lsn_time_mapping", lsn(store.tick()), later, 0)
    assert not passed()
    sqlserver.sql("""UPDATE "sys.dm_cdc_log_scan_sessions" SET scan_phase = 'Done'""")
    assert passed()


def test_db2s_bare_exception_in_mid_read_is_transient(simulate, cleanup, monkeypatch):
    def lost(*_):
        raise Exception("Fetch Failure: [IBM][CLI Driver] SQL30081N  A communication error.  SQLSTATE=08001")

    source = open_source(cleanup, simulate("db2"))
    monkeypatch.setattr(Cursor, "fetchmany", lost)
    with pytest.raises(Transient, match="SQL30081N"):
        source.tables()


def test_db2_doubts_a_table_when_too_many_keys_move(simulate, cleanup, monkeypatch):
    monkeypatch.setattr("tailrace.sources.db2.images.MOST_KEYS_MOVED", 1)
    database = simulate("db2")
    database.create("ITEMS", DB2_ITEMS)
    follower = follow(cleanup, database, "items")
    with database.begin() as writer:
        writer.insert("ITEMS", [(1, "a"), (2, "b")])
        writer.update("ITEMS", 1, (11, "a"))
        writer.update("ITEMS", 2, (12, "b"))
    assert follower.catch_up()[-1].op is Op.STALE


@pytest.mark.parametrize(("platform", "split"), [("DB2/LINUXX8664", True), ("DB2", False)])
def test_db2_on_both_platforms_with_both_kinds_of_update(simulate, cleanup, platform, split):
    database = simulate("db2", platform=platform, split=split)
    database.create("ITEMS", DB2_ITEMS)
    follower = follow(cleanup, database, "items")
    with database.begin() as writer:
        writer.insert("ITEMS", [(1, "a"), (2, "b")])
        writer.update("ITEMS", 1, (1, "c"))
        writer.update("ITEMS", 2, (3, "b"))
    assert net_rows(follower) == [("1", "c"), ("3", "b")]
    assert (follower.changes[2].op, follower.changes[2].old) == (Op.UPDATE, {"ID": "1", "BODY": "a"})
    with database.begin() as writer:  # SET ID = ID + 2
        for row_id, row in [*writer.find("ITEMS", 1), *writer.find("ITEMS", 3)]:
            writer.change("ITEMS", row_id, row, (row[0] + 2, row[1]))
    assert Op.STALE in [change.op for change in follower.catch_up()]


def test_db2_says_how_to_register_and_what_it_cannot_capture(simulate, cleanup):
    database = simulate("db2")
    database.create("GROWN", DB2_ITEMS)
    database.add_column("GROWN", "EXTRA", "INTEGER")
    database.create("LARGE", {"ID": "INTEGER", "DOC": "CLOB(1000)"})
    database.registers = False
    database.create("ITEMS", DB2_ITEMS)
    source = open_source(cleanup, database)
    grown, large, items = map(str, source.prepare(needs(source, "grown", "large", "items"), alter=True))
    assert "EXTRA" in grown and "DOC" in large and "CREATE REGISTRATION" in items and "DATA CAPTURE CHANGES" in items
    assert database.footprint() == [[], []]


@pytest.mark.parametrize("scheme", ["sqlserver", "db2", "oracle"])
def test_an_outage_is_transient_and_a_refusal_is_not(simulate, cleanup, scheme):
    database = simulate(scheme)
    source = open_source(cleanup, database)
    identity = source.identity()
    database.set("down", 1)
    for _ in range(2):
        with pytest.raises(Transient):
            source.tables()
    database.set("down", 0)
    assert source.identity() == identity
    database.set("denied", "SELECT")
    with pytest.raises(TailraceError) as refusal:
        source.tables()
    assert not isinstance(refusal.value, Transient)


@pytest.mark.parametrize("scheme", ["sqlserver", "oracle", "db2"])
def test_a_failure_to_connect_names_the_host_and_port(simulate, cleanup, scheme):
    database = simulate(scheme)
    database.set("down", 1)
    with pytest.raises(Transient, match=f"at {urlsplit(database.url).netloc.partition('@')[2]}: "):
        open_source(cleanup, database).tables()


def test_a_row_that_db2_fails_to_fetch_is_not_left_out(simulate, cleanup):
    database = simulate("db2")
    database.create("ITEMS", DB2_ITEMS)
    database.insert("ITEMS", (1, "a"), (2, "b"), (3, "c"))
    follower = follow(cleanup, database, "items")
    database.set("bad", "b")
    with pytest.raises(TailraceError, match="22003"):
        load(follower.source.snapshot(), follower.tables[0])


@pytest.mark.parametrize(
    ("platform", "tables", "controls", "mask"),
    [
        ("DB2/LINUXX8664", "SYSCAT.TABLES", "SYSCAT.CONTROLS", "C"),
        ("DB2", "SYSIBM.SYSTABLES", "SYSIBM.SYSCONTROLS", "M"),
    ],
)
def test_db2s_active_masks_and_row_permissions_are_refused(simulate, cleanup, platform, tables, controls, mask):
    database = simulate("db2", platform=platform)
    database.create("ITEMS", DB2_ITEMS)
    with database.writing() as store:
        store.put(controls, "SHOP    ", "ITEMS", "BODY", mask, "Y")
    source = open_source(cleanup, database)
    (need,) = needs(source, "items")
    assert source.check([need]) == []
    database.sql(f"""UPDATE "{tables}" SET CONTROL = 'C'""")
    assert "has a mask" in source.check([need])[0].message
    assert source.check([Need(need.table, ("ID",))]) == []
    database.sql(f"""UPDATE "{tables}" SET CONTROL = 'R'""")
    assert "row permissions" in source.check([need])[0].message


@pytest.mark.parametrize("platform", ["DB2/LINUXX8664", "DB2"])
def test_a_partition_that_db2_attaches_puts_its_table_in_doubt(simulate, cleanup, platform):
    database = simulate("db2", platform=platform)
    database.create("ITEMS", DB2_ITEMS)
    source = open_source(cleanup, database)
    (before,) = source.tables()
    database.attach("ITEMS")
    (attached,) = source.tables()
    assert source.harmless(before, attached).doubts and before.fingerprint == attached.fingerprint
    database.sql('UPDATE "SYSCAT.DATAPARTITIONS" SET STATUS = ?', "")
    assert bool(source.harmless(attached, *source.tables()).doubts) == (platform != "DB2")
