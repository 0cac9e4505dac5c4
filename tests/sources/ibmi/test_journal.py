"""What is particular to journals, on the simulator."""

import json
import sqlite3
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from datetime import UTC, datetime

import pytest

import tailrace
from tailrace.conformance.source_suite.follower import Follower, load, needs, publish, replay
from tailrace.model.batch import Op
from tailrace.model.errors import BadRow, Gap, TailraceError, Transient, UsageError
from tailrace.sources.ibmi.catalog import field_of
from tailrace.sources.ibmi.session import Session, connection_string, library_of
from tests.harness.outside_data import OUTSIDE_DATA, needs_outside_data
from tests.simulators.sources.ibmi.columns import Col
from tests.simulators.sources.ibmi.system import Work

DATA = OUTSIDE_DATA / "mainframe"
COLUMNS = [Col("ID"), Col("BODY", "VARCHAR", 20)]


@pytest.fixture
def items(system):
    system.create("items", COLUMNS, ["ID"])


def ops(changes):
    return [change.op for change in changes]


@needs_outside_data
@pytest.mark.parametrize("forgetful", [False, True], ids=["held", "read again"])
@pytest.mark.parametrize("case", ["D_savepoint", "T_commit"])
def test_real_transactions_replay_to_their_published_rows(system, start, monkeypatch, case, forgetful):
    if forgetful:
        monkeypatch.setattr("tailrace.sources.ibmi.cursor.HELD_BYTES", 0)
    found = json.loads((DATA / f"ibmi-journal-transactions/{case}.json").read_text())
    system.create("t", [Col("ID")], ["ID"])
    _, (table,), follower = start()
    with system.step():
        for e in found["entries"]:
            system.journals["JRN"].next, data = e["sequence"], bytes.fromhex(e["entry_data_hex"])
            system.write("JRN", e["code"], e["type"], "t" * (e["code"] != "C"), e["rrn"], e["commit_cycle"], data)
    rows = replay(table, Counter((str(id_),) for id_ in found["rows_before"]), follower.catch_up())
    assert sorted(int(id_) for (id_,) in rows.elements()) == found["source_rows_after"]


@needs_outside_data
def test_real_images_of_dates_and_times(system, start):
    folder = DATA / "ibmi-journal-temporal"
    facts = json.loads((folder / "temporal-columns.json").read_text())
    system.create("m", [Col("ID")], ["ID"])
    with system.step():
        system.sql("DELETE FROM SYSCOLUMNS2")
        names = [name for _, name, *_ in system.sql("PRAGMA table_info(SYSCOLUMNS2)")]
        for column in facts:
            values = column | {"TABLE_SCHEMA": "SHOP", "TABLE_NAME": "m"}
            system.sql(f"INSERT INTO SYSCOLUMNS2 VALUES ({', '.join('?' * len(names))})", *map(values.get, names))
    _, _, follower = start()
    with system.step():
        for raw in (bytes.fromhex(entry["hex"]) for entry in json.loads((folder / "temporal-rows.json").read_text())):
            nulls, data = int.from_bytes(raw[4:8]), int.from_bytes(raw[8:12])
            image = raw[data + 16 :][: int(raw[data : data + 5].decode("cp037"))]
            flags = raw[nulls + 4 :][: len(facts)].decode("cp037")
            system.write("JRN", "R", raw[99:101].decode("cp037"), "m", int.from_bytes(raw[56:64]), 0, image, flags)

    def canonical(column, value):
        if value is None or column.data_type in ("INTEGER", "DATE", "TIME"):
            return value and str(value).replace(".", ":")
        return f"{value[:10]} {value[11:19].replace('.', ':')}{value[19:].rstrip('0').rstrip('.')}"

    derived = [json.loads(line)["values"] for line in (folder / "derived-rows.jsonl").read_text().splitlines()]
    expected = [{field.name: canonical(field, row[field.name]) for field in map(field_of, facts)} for row in derived]
    assert [image for change in follower.catch_up() for image in (change.old, change.new) if image] == expected
    assert "24:00:00" in {row["T"] for row in expected}


@pytest.mark.parametrize("held", [0, 1 << 20])
def test_savepoints_undo_rows_and_clears(system, items, start, monkeypatch, held):
    monkeypatch.setattr("tailrace.sources.ibmi.cursor.HELD_BYTES", held)
    _, (table,), follower = start()
    with system.begin() as work:
        work.insert("items", [(1, "a"), (2, "b")])
        with work.undone():
            work.update("items", 1, (1, "x"))
            system.switch()
            with work.undone():
                work.truncate("items")
            work.delete("items", 2)
        work.update("items", 2, (2, "c"))
    assert ops(follower.catch_up()) == [Op.INSERT, Op.INSERT, Op.UPDATE]
    assert replay(table, Counter(), follower.changes) == system.content("items")
    system.directly.truncate("items")
    assert ops(follower.catch_up()) == [Op.TRUNCATE]


@pytest.mark.parametrize("keyed", [True, False])
def test_a_load_undoes_open_and_later_changes(system, start, keyed):
    system.create("items", COLUMNS, ["ID"] * keyed)
    system.directly.insert("items", [(id_, "old") for id_ in range(700)])
    source, (table,), follower = start()
    committed = system.content("items")
    with system.begin() as work:
        work.update("items", 1, (1, "open"))
        work.delete("items", 2)
        system.switch()
        work.insert("items", [(-1, "open")])
        (part,) = source.snapshot().parts(table, table.layout)
        pieces = part()
        first = next(pieces)
        system.directly.delete("items", 3)
        system.directly.delete("items", 600)
        system.directly.insert("items", [(3, "moved ahead")])
        system.directly.update("items", 601, (601, "later"))
        loaded = Counter(
            tuple(row.values()) for rows in (first, *pieces) for row in rows.to_arrow(table.layout).to_pylist()
        )
    assert loaded == committed
    assert replay(table, loaded, follower.catch_up()) == system.content("items")


def test_after_images_alone_are_keyed_by_record_number(system, start):
    system.create("items", COLUMNS, ["ID"], images="*AFTER")
    source, (table,), follower = start()
    system.directly.insert("items", [(1, "a"), (2, "b")])
    snapshot = source.snapshot()
    system.directly.update("items", 1, (5, "x"))
    system.directly.delete("items", 2)
    system.directly.insert("items", [(3, "c")])
    later = [change for change in follower.catch_up() if change.mark > snapshot.position.mark]
    assert table.key == ("_rrn",)
    assert replay(table, load(snapshot, table), later) == Counter([("5", "x", "1"), ("3", "c", "2")])
    with system.step():
        system.write("JRN", "F", "RG", "items")
    assert ops(follower.catch_up()) == [Op.STALE]


@pytest.mark.parametrize(
    "entry",
    [
        {"code": "F", "type_": "EJ"},
        {"code": "F", "type_": "MR"},
        {"code": "D", "type_": "CG", "data": bytes(200)},
        {"code": "R", "type_": "ZZ"},
        {"code": "R", "type_": "PT", "data": bytes(25)},
        {"code": "R", "type_": "PT", "data": bytes(26), "minimized": True},
        {"code": "R", "type_": "UP", "data": bytes(26)},
    ],
    ids=str,
)
def test_what_cannot_be_replayed_makes_the_table_stale(system, items, start, entry):
    follower = start()[2]
    with system.step():
        system.write("JRN", table="items", **entry)
    assert ops(follower.catch_up()) == [Op.STALE]


def test_keys_that_collide_inside_a_statement_are_stale(system, items, start):
    system.directly.insert("items", [(1, "a"), (2, "b")])
    follower = start()[2]
    with system.begin() as work:
        work.change("items", 1, (2, "a"))
        work.change("items", 2, (3, "b"))
    assert Op.STALE in ops(follower.catch_up())


@pytest.mark.parametrize("held", [0, 1 << 20])
def test_a_rollback_that_was_ended_early_leaves_its_changes_to_a_load(system, items, start, monkeypatch, held):
    monkeypatch.setattr("tailrace.sources.ibmi.cursor.HELD_BYTES", held)
    system.create("others", COLUMNS, ["ID"])
    source, (table, _), follower = start()
    work = Work(system, controlled=True)
    work.insert("items", [(1, "stays"), (2, "too")])
    work.end("CN")
    assert ops(follower.catch_up()) == [Op.STALE]
    assert load(source.snapshot(), table) == {("1", "stays"): 1, ("2", "too"): 1}


def test_no_start_before_an_alteration(system, items, start):
    source, tables, _ = start()
    before = source.head()
    with system.begin() as work:
        work.truncate("items")
    assert source.locate(before.mark, tables, None) == before
    system.alter("items", [Col("ID", "NUMERIC", 4, 0), COLUMNS[1]])
    with pytest.raises(UsageError, match=r"SHOP\.items was altered at"):
        source.locate(before.mark, source.tables(), None)
    assert source.locate(source.head().mark, source.tables(), None) == source.head()


def test_a_restart_between_the_images_of_an_update(system, items, start):
    with system.step():
        system.write("JRN", "R", "UB", "items", 1, data=bytes(26))
    follower = start()[2]
    with system.step():
        system.write("JRN", "R", "UP", "items", 1, data=b"\0\0\0\1" + bytes(22))
    assert [(change.old["ID"], change.new["ID"]) for change in follower.catch_up()] == [("0", "1")]


def test_the_clock_going_back_changes_nothing(system, items, start, open_source):
    source, (table,), follower = start()
    system.directly.insert("items", [(1, "a")])
    with system.step():
        system.sql("UPDATE SYSDUMMY1 SET TIMEZONE = 0")
    system.switch()
    system.directly.insert("items", [(2, "b")])
    publish(restarted := open_source(system.url), "items")
    assert replay(table, Counter(), follower.catch_up()) == system.content("items")
    assert restarted.head() == source.head() == follower.position


def test_several_journals_are_merged_and_resumed(system, start):
    system.create("a", COLUMNS, ["ID"], "FIRST")
    system.create("b", COLUMNS, ["ID"], "SECOND")
    source, tables, follower = start()
    positions = []
    for id_ in range(6):
        system.directly.insert("ab"[id_ % 2], [(id_, "x")])
        system.switch("FIRST", reset=True)
        positions.append(source.head())
    snapshot = source.snapshot()
    # Within one read, changes come table by table.
    changes = sorted(follower.catch_up(), key=lambda change: change.mark)
    assert [change.new["ID"] for change in changes] == list("012345")
    assert [load(snapshot, table) for table in tables] == [system.content("a"), system.content("b")]
    with closing(Follower(source, positions[2])) as again:
        assert sorted(again.catch_up(), key=lambda change: change.mark) == changes[3:]
    with system.step():
        system.sql("UPDATE SYSDUMMY1 SET SHIFT = -600")
    system.directly.insert("b", [(9, "late")])
    with system.step():
        system.sql("UPDATE SYSDUMMY1 SET SHIFT = 0")
    system.directly.insert("a", [(8, "x")])
    assert ops(sorted(follower.catch_up(), key=lambda change: change.mark)) == [Op.STALE, Op.INSERT]


def test_commit_times_are_in_utc_and_a_wrong_zone_is_refused(system, items, start, open_source):
    follower, began = start(time_zone="Africa/Lagos")[2], datetime.now(UTC).timestamp()
    system.directly.insert("items", [(1, "a")])
    assert began <= follower.catch_up()[0].time / 1e6 <= datetime.now(UTC).timestamp()
    wrong = open_source(system.url, time_zone="Asia/Tokyo")
    assert "UTC+1" in str(*wrong.check(needs(wrong, "items")))


def test_a_wrongly_tagged_column_is_read_as_told(system, start):
    system.create("items", [Col("ID"), Col("BODY", "CHAR", 3, ccsid=65535)], ["ID"])
    source, (table,), follower = start(ccsids={"items.body": 284})
    system.directly.insert("items", [(1, bytes.fromhex("C16A96"))])
    assert load(source.snapshot(), table) == replay(table, Counter(), follower.catch_up()) == {("1", "Año"): 1}


@pytest.mark.parametrize(("policy", "value"), [("null", None), ("zero", "0.00"), ("fail", None)])
def test_blanks_in_a_number_follow_the_policy(system, start, policy, value):
    system.create("items", [Col("ID"), Col("SUM", "DECIMAL", 5, 2)], ["ID"])
    source, (table,), follower = start(bad_numbers=policy)
    system.directly.insert("items", [(1, b"\x40\x40\x40")])
    if policy == "fail":
        assert ops(follower.catch_up()) == [Op.STALE]
        with pytest.raises(BadRow, match="record 1, column SUM: 40 40 40 is no valid DECIMAL"):
            load(source.snapshot(), table)
    else:
        assert load(source.snapshot(), table) == replay(table, Counter(), follower.catch_up()) == {("1", value): 1}


def test_blanks_in_a_key_are_never_replaced(system, start):
    system.create("items", [Col("ID", "DECIMAL", 5, 0)], ["ID"])
    source, (table,), follower = start(bad_numbers="zero")
    system.directly.insert("items", [(0,), (b"\x40\x40\x40",)])
    assert ops(follower.catch_up()) == [Op.INSERT, Op.STALE]
    with pytest.raises(BadRow, match="record 2, column ID"):
        load(source.snapshot(), table)


@pytest.mark.parametrize(("column", "said"), [(" ", "has row permissions"), ("BODY", "BODY of SHOP.items has a mask")])
def test_what_a_load_might_not_see_is_refused(system, items, open_source, column, said):
    source = open_source(system.url)
    earlier = source.tables()
    with system.step():
        system.sql("INSERT INTO SYSCONTROLS VALUES ('SHOP', 'items', ?, 'Y'), ('SHOP', 'items', 'ID', 'N')", column)
    (problem,) = source.check(needs(source, "items"))
    assert said in problem.message and not problem.warning
    assert source.tables() != earlier


def test_a_library_name_is_never_cut_at_a_hash():
    assert library_of("ibmi://u:p@h/PAY%231") == "PAY#1"
    with pytest.raises(UsageError, match="%23 for #"):
        library_of("ibmi://u:p@h/PAY#1")


def test_a_connection_that_is_closed_while_busy_ends_with_its_call(system, items):
    system.directly.insert("items", [(1, "a")])
    session = Session(system.url)
    pieces = session.pieces('SELECT RRN(T) FROM "SHOP"."items" T WHERE RRN(T) > 0', 1)
    next(pieces)
    database = session._connection.database
    with ThreadPoolExecutor() as other:
        other.submit(session.close).result()
    assert list(pieces) == []
    with pytest.raises(sqlite3.ProgrammingError, match="closed"):
        database.execute("SELECT 1")


def test_check_prints_the_missing_commands(system, open_source):
    system.create("bare", [*COLUMNS, Col("NOTES", "CLOB")], journal=None)
    source = open_source(system.url)
    journaling, lob = source.check(needs(source, "bare"))
    assert [statement.split()[0] for statement in journaling.statements] == ["CRTJRNRCV", "CRTJRN", "STRJRNPF"]
    assert "NOTES" in lob.message and "exclude" in lob.fix
    system.create("half", COLUMNS, images="*AFTER")
    system.create("plain", COLUMNS, journal=None)
    assert all(table.whole_before for table in publish(source, "half", "plain", whole_before="a test asks"))
    with system.step():
        system.sql("UPDATE JOURNAL_INFO SET MINIMIZE_ESD_FOR_FILES = 'FLDBDY'")
        system.sql("INSERT INTO SYSPARTITIONSTAT VALUES ('SHOP', 'half', 'TWO', 'TWO')")
    said = "\n".join(map(str, source.check(needs(source, "half"))))
    assert all(words in said for words in ("MINENTDTA(*NONE)", "several members"))


def test_health_shows_the_receivers(system, items, start):
    source, _, follower = start()
    system.switch()
    facts = source.health(follower.position).facts
    assert (facts["SHOP/JRN: reading"][:11], facts["SHOP/JRN: attached"][:11]) == ("SHOP/RCV999", "SHOP/RCV998")
    assert facts["SHOP/JRN: behind"] == "receivers: 1, entries: 2"
    system.purge()
    lost = source.health(follower.position)
    assert lost.headroom_seconds == 0 and "RCV999" in lost.obstacle.message
    with pytest.raises(Gap, match="SHOP/RCV999 of journal SHOP/JRN has been deleted"):
        source.changes(follower.position)


def test_a_password_cannot_add_keywords_and_a_wrong_one_is_not_retried(system, open_source):
    assert "PWD={a;SSL=0}}};" in connection_string("ibmi://u:a%3BSSL=0%7D@h/L")
    with pytest.raises(TailraceError, match="refused to sign on") as caught:
        open_source(system.url.replace("secret", "wrong")).identity()
    assert type(caught.value) is TailraceError


def test_a_task_follows_an_alteration_of_equal_width(system, duckdb_target):
    system.create("items", [Col("ID"), Col("N", "NUMERIC", 4, 0)], ["ID"])
    spec = {"name": "i", "source": {"url": system.url, "poll": "5ms"}, "target": duckdb_target.url}
    tailrace.run(spec, until_caught_up=True)
    system.directly.insert("items", [(1, 12)])
    system.alter("items", [Col("ID"), Col("N", "NUMERIC", 4, 2)])
    with suppress(KeyError), system.begin() as work:
        work.update("items", 1, (1, 0))
        raise KeyError
    tailrace.run(spec, until_caught_up=True)
    with duckdb_target.reading() as reader:
        assert list(reader.rows(("SHOP", "items"), ["ID", "N"])) == [("1", "12.00")]


@pytest.mark.parametrize("message", ["SQL0913 - Row or object ITEMS in use.", "SQL0910 - Object has a pending change."])
def test_a_file_that_another_job_holds_is_waited_for(system, items, open_source, tmp_path, message):
    source = open_source(system.url)
    (tmp_path / "system.db.held").write_text(message)
    with pytest.raises(Transient, match=message[:7]):
        source.tables()


@pytest.mark.parametrize("width", [26_000, 32_000])
def test_a_record_near_the_limit_of_a_row_is_streamed_and_loaded(system, start, width):
    amounts = [Col(f"N{n}", "NUMERIC", 30) for n in range(20)]
    system.create("wide", [Col("ID"), Col("BODY", "VARCHAR", width), *amounts], ["ID"])
    source, (table,), follower = start()
    with system.begin() as work:
        work.insert("wide", [(1, "x" * width, *[7] * 20)])
    assert load(source.snapshot(), table) == system.content("wide")
    assert [change.new["BODY"] for change in follower.catch_up()] == ["x" * width]
