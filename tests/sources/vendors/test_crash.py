"""Each source is killed under constant writes. Money moves between two accounts, and each move leaves a trail."""

import itertools
import shutil
import signal
from contextlib import contextmanager

import pytest

import tailrace
from tests.harness.background import repeating
from tests.harness.crash import CAPTURE_FAILPOINTS, CYCLE_FAILPOINTS, LOAD_FAILPOINTS
from tests.harness.duckdb_file import DuckDBFile

INTEGERS = {"sqlserver": "int", "oracle": "NUMBER(9)", "db2": "INTEGER"}
FEW = ["cycle.written"]
EVERY = [*LOAD_FAILPOINTS, *CYCLE_FAILPOINTS, *(f"{name}:2" for name in CAPTURE_FAILPOINTS + CYCLE_FAILPOINTS)]


@contextmanager
def simulated(request, scheme):
    database = request.getfixturevalue("simulate")(scheme)
    for table in ("ACCOUNTS", "TRAIL"):
        database.create(table, dict.fromkeys(["ID", "AMOUNT"], INTEGERS[scheme]))
    database.insert("ACCOUNTS", (1, 0), (2, 0))

    def move(step):
        with database.begin() as writer:
            writer.update("ACCOUNTS", 1, (1, -step))
            writer.insert("TRAIL", [(step, step)])
            writer.update("ACCOUNTS", 2, (2, step))
        if scheme == "oracle" and step % 50 == 0:
            database.switch_logs()

    yield {"url": database.url, "prepare": "auto"}, move


@contextmanager
def salesforce(request, _):
    org = request.getfixturevalue("org")
    for table in ("ACCOUNTS", "TRAIL"):
        org.create(table, {"AMOUNT": "int"})

    def move(step):
        org.write("ACCOUNTS", "1", AMOUNT=-step)
        org.write("TRAIL", str(step), AMOUNT=step)
        org.write("ACCOUNTS", "2", AMOUNT=step)

    move(1)
    yield org.source(poll="100ms", overlap="2s"), move


@contextmanager
def generic(request, method):
    database = request.getfixturevalue("any_sql")("postgresql")
    database.script("""CREATE TABLE accounts (id int PRIMARY KEY, amount int, changed timestamp DEFAULT now());
        CREATE TABLE trail (LIKE accounts INCLUDING ALL); INSERT INTO accounts VALUES (1, 0), (2, 0)""")

    def move(step):
        database.script(f"""UPDATE accounts SET amount = {step} * (2 * id - 3), changed = now();
            INSERT INTO trail VALUES ({step}, {step})""")

    yield {"url": database.generic_url, "poll": "100ms"} | ({"cursor": "changed"} if method == "cursor" else {}), move


SOURCES = dict.fromkeys(INTEGERS, simulated) | {"salesforce": salesforce, "copies": generic, "cursor": generic}


@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", SOURCES)
@pytest.mark.parametrize(
    "failpoints",
    [pytest.param(FEW, marks=pytest.mark.heavy, id="few"), pytest.param(EVERY, marks=pytest.mark.soak, id="every")],
)
def test_killed_under_writes(request, make_task, tmp_path, name, failpoints):
    mirror, feed, steps = (
        DuckDBFile(tmp_path / "mirror.duckdb"),
        DuckDBFile(tmp_path / "feed.duckdb"),
        itertools.count(1),
    )
    targets, exact = {"mirror": {"url": mirror.url, "schema": "copy"}}, name in INTEGERS
    targets |= {"feed": {"url": feed.url, "schema": "copy", "mode": "changes"}} if exact else {}
    totals = "SELECT sum(amount), max(amount), (SELECT count(*) FROM copy.trail) FROM copy.accounts"
    with SOURCES[name](request, name) as (source, move):
        task = make_task(source, targets=targets)
        with repeating(lambda: move(next(steps)), 0.05):
            for failpoint in failpoints:
                result = task.start(env={"TAILRACE_FAILPOINT": failpoint}).wait(200)
                assert result.status == -signal.SIGKILL, result.output
            tailrace.run(task.path, until_caught_up=True)
            shutil.rmtree(task.home)
            running = task.start(env={"TAILRACE_FAILPOINT": "cycle.committed:2"})
            assert running.wait(200).status == -signal.SIGKILL
            ((total, step, trail),) = mirror.sql(totals)
            assert (total, trail) == (0, step) or not exact
        tailrace.run(task.path, until_caught_up=True)
    last = next(steps) - 1
    assert mirror.sql(totals) == [(0, last, last)]
    assert not exact or feed.sql("SELECT count(*), count(DISTINCT id) FROM copy.trail") == [(last, last)]
