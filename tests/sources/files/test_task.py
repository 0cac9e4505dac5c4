"""Whole tasks, from a folder to DuckDB."""

import shutil
from types import SimpleNamespace

import pytest

from tailrace.model.checkpoint import Phase
from tailrace.model.errors import TailraceError
from tests.servers.minio import MinioServer


def save(inbox, rows, name="people"):
    (inbox / f"{name}.csv").write_text("id,name\n" + "".join(f"{id_},{text}\n" for id_, text in rows.items()))


def query(target, statement):
    with target.reading() as reader:
        return reader.query(statement)


def people(target):
    return {int(id_): name for id_, name in query(target, "SELECT id, name FROM main.people")}


def state(status, name="main.people"):
    return SimpleNamespace(**status["targets"]["default"]["tables"][name])


HUNDRED = {id_: f"n{id_}" for id_ in range(100)}
FEW = dict(list(HUNDRED.items())[:40])


@pytest.mark.parametrize("where", ["source", "tables"])
def test_a_new_copy_yields_inserts_updates_and_deletes(inbox, catch_up, duckdb_target, where):
    keys = {"key": ["ID"]} if where == "source" else {"task": {"tables": [{"name": "people", "key": ["id"]}]}}
    for rows in ({1: "a", 2: "b", 3: "c"}, {4: "d", 2: "B", 1: "a"}):
        save(inbox, rows)
        catch_up(target={"mode": "changes"}, **keys)
    found = query(duckdb_target, "SELECT _op, id, name FROM main.people WHERE _op <> 'load' ORDER BY _seq")
    assert found == [("delete", "3", "c"), ("insert", "4", "d"), ("update_before", "2", "b"), ("update", "2", "B")]


@pytest.mark.parametrize("cut", [0, 5, 300, 302], ids=["empty", "in the header", "at a line's end", "in a row"])
def test_a_truncated_copy_suspends_its_table_alone_until_a_whole_one_comes(inbox, catch_up, duckdb_target, cut):
    save(inbox, HUNDRED)
    save(inbox, {1: "a"}, "pets")
    catch_up(key="id")
    path = inbox / "people.csv"
    path.write_bytes(path.read_bytes()[: cut + 3 * (cut > 9)])
    save(inbox, {1: "b"}, "pets")
    found = state(catch_up(key="id"))
    assert found.state == Phase.SUSPENDED and "people" in found.reason
    assert people(duckdb_target) == HUNDRED
    assert query(duckdb_target, "SELECT name FROM main.pets") == [("b",)]
    save(inbox, HUNDRED | {5: "five"})
    assert state(catch_up(key="id")).state == Phase.STREAMING
    assert people(duckdb_target) == HUNDRED | {5: "five"}


def test_mass_deletes_can_be_allowed(inbox, catch_up, duckdb_target):
    save(inbox, HUNDRED)
    catch_up(key="id")
    save(inbox, {id_ + 50: name for id_, name in HUNDRED.items()})
    assert "would delete 50 of 100 rows" in state(catch_up(key="id")).reason
    catch_up(key="id", max_deletes="100%")
    assert min(people(duckdb_target)) == 50


def test_on_an_empty_disk_an_unchanged_file_is_not_sent_again(inbox, catch_up, duckdb_target, tailrace_home):
    save(inbox, FEW)
    catch_up(target={"mode": "changes"}, key="id")
    shutil.rmtree(tailrace_home)
    catch_up(target={"mode": "changes"}, key="id")
    save(inbox, FEW | {1: "one"})
    catch_up(target={"mode": "changes"}, key="id")
    counts = query(duckdb_target, "SELECT _op, count(*) FROM main.people GROUP BY 1")
    assert dict(counts) == {"load": 40, "update_before": 1, "update": 1}


def test_on_an_empty_disk_the_guard_holds_and_a_changed_file_is_loaded(inbox, catch_up, duckdb_target, tailrace_home):
    save(inbox, HUNDRED)
    catch_up(key="id")
    shutil.rmtree(tailrace_home)
    save(inbox, FEW)
    with pytest.raises(TailraceError, match="would delete 60 of 100 rows"):
        catch_up(key="id")
    assert state(catch_up(key="id")).state == Phase.SUSPENDED
    assert people(duckdb_target) == HUNDRED
    for changed in ({**HUNDRED, 100: "new"}, dict.fromkeys(range(3, 99), "x")):
        shutil.rmtree(tailrace_home)
        save(inbox, changed)
        catch_up(key="id")
        assert people(duckdb_target) == changed


def test_a_task_that_returns_to_a_machine_does_not_trust_its_old_copies(inbox, catch_up, duckdb_target, monkeypatch):
    for machine, rows in (("a", FEW), ("b", FEW | {1: "on b", 77: "on b"}), ("a", FEW | {2: "on a"})):
        monkeypatch.setenv("TAILRACE_HOME", str(inbox.parent / machine))
        save(inbox, rows)
        catch_up(key="id")
        assert people(duckdb_target) == rows


@pytest.mark.heavy
def test_a_running_task_follows_new_copies_and_survives_kills(inbox, make_task, duckdb_target):
    task = make_task({"url": inbox.as_uri(), "key": ["id"], "poll": "100ms", "settle": "200ms"}, duckdb_target)
    for turn, failpoint in enumerate(["load.rows", "load.finished", "capture.spooled", "cycle.written"]):
        if turn == 2:
            task.catch_up()
        save(inbox, HUNDRED | {turn: failpoint})
        assert task.start(env={"TAILRACE_FAILPOINT": failpoint}).wait(90).status == -9
    running = task.start()

    def shows(rows):
        try:
            return people(duckdb_target) == rows
        except duckdb_target.transient_errors:
            return False

    running.wait_until(lambda: shows(HUNDRED | {3: "cycle.written"}), "the last copy")
    save(inbox, FEW)
    running.wait_until(lambda: "would delete 60" in running.log, "the refusal")
    (inbox / "people.csv").write_text("id,name,age\n" + "".join(f"{id_},old,9\n" for id_ in HUNDRED))
    running.wait_until(lambda: shows(dict.fromkeys(HUNDRED, "old")), "the copy with a new column")
    task.run("verify").expect(0)
    running.stop()


@pytest.mark.heavy
def test_copies_on_s3(catch_up, duckdb_target, cleanup):
    server = cleanup.enter_context(MinioServer())
    files = server.files()
    files.create_dir("copies")
    for rows in ({1: "a", 2: "b"}, {2: "B", 3: "c", 4: "d"}):
        with files.open_output_stream("copies/in/people.csv.gz") as file:
            file.write(("id,name\n" + "".join(f"{id_},{name}\n" for id_, name in rows.items())).encode())
        catch_up(url="s3://copies/in", key="id", **server.options())
        assert people(duckdb_target) == rows


@pytest.mark.soak
@pytest.mark.parametrize(
    ("name", "empty", "full"),
    [("people.json", "[]", '[{"id": 1}, {"id": 2}]'), ("people.xml", "<all/>", '<all><p id="1"/><p id="2"/></all>')],
    ids=["json", "xml"],
)
def test_a_task_starts_with_a_file_that_has_no_rows(inbox, catch_up, duckdb_target, tailrace_home, name, empty, full):
    (inbox / name).write_text(empty)
    catch_up(key="id")
    for content, count in ((full, 2), (empty, 0), (empty + " ", 0), (full, 2)):
        (inbox / name).write_text(content)
        assert state(catch_up(key="id", max_deletes="100%")).state == Phase.STREAMING
        assert query(duckdb_target, "SELECT count(*) FROM main.people") == [(count,)]
    shutil.rmtree(tailrace_home)
    (inbox / name).write_text(empty)
    assert state(catch_up(key="id", max_deletes="100%")).state == Phase.STREAMING
    assert query(duckdb_target, "SELECT count(*) FROM main.people") == [(0,)]
