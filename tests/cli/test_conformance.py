"""`tailrace conformance` as a user runs it, against a real PostgreSQL, and on the simulators of vendor targets."""

import os
import re
import signal
import subprocess
import sys
from contextlib import closing

import ibm_db
import pytest

from tailrace.conformance.live.report import describe
from tailrace.conformance.live.runner import run
from tailrace.conformance.live.subject import Subject
from tailrace.model.errors import TailraceError
from tests.servers.mysql import MariaDBServer
from tests.simulators.targets.engines import Db2, Oracle, SqlServer
from tests.simulators.warehouses.bigquery import BigQuery
from tests.simulators.warehouses.doris import Doris
from tests.simulators.warehouses.vendors import Databricks, Redshift, Snowflake, Synapse
from tests.targets.warehouses.drivers import split

PASSWORD = "open/sesame"
OBJECTS = """
SELECT nspname, relname FROM pg_namespace n LEFT JOIN pg_class c ON c.relnamespace = n.oid
WHERE nspname !~ '^(pg_|information_schema)' AND (nspname <> 'tailrace' OR relname IS NOT NULL) ORDER BY 1, 2
"""


def start(folder, *arguments):
    """The folder has a set-up for pytest that would spoil the run, if it were obeyed."""
    (folder / "pytest.ini").write_text("[pytest]\naddopts = --no-such-option\n")
    (folder / "conftest.py").write_text("raise SystemExit")
    environment = os.environ | {"PASSWORD": PASSWORD, "PYTEST_ADDOPTS": "--collect-only"}
    command = [sys.executable, "-m", "tailrace", "conformance", *arguments]
    return subprocess.Popen(command, cwd=folder, env=environment, text=True, stdout=-1, stderr=-1)


def finish(process):
    report, log = process.communicate()
    assert "sesame" not in report + log
    return process.returncode, report, log


def with_password(database):
    return database.url.replace("@", ":${PASSWORD}@")


@pytest.mark.heavy
def test_it_says_what_it_would_make_and_removes_that_when_interrupted(source, tmp_path):
    source.sql("CREATE TABLE items (id int PRIMARY KEY, body text)")
    before = source.sql(OBJECTS)
    status, _, log = finish(start(tmp_path, "source", with_password(source)))
    assert status == 2 and "makes tables named trc_" in log and "Add --yes" in log
    process = start(tmp_path, "source", with_password(source), "--yes")
    assert any(line.startswith("passed") for line in process.stderr)
    process.send_signal(signal.SIGINT)
    status, report, _ = finish(process)
    assert status == 1 and "0 failed" in report and "It stopped early: it was interrupted." in report
    assert source.sql(OBJECTS) == before and not source.slots()


@pytest.mark.parametrize(
    ("end", "only"),
    [
        pytest.param("source", "another process", marks=pytest.mark.heavy),
        pytest.param("target", "typed values", marks=pytest.mark.heavy),
        pytest.param("source", "", marks=pytest.mark.soak),
        pytest.param("target", "", marks=pytest.mark.soak),
    ],
)
def test_postgresql_passes_and_is_left_as_it_was(source, tmp_path, end, only):
    source.sql("CREATE TABLE items (id int PRIMARY KEY, body text); INSERT INTO items VALUES (1, 'of the user')")
    before = source.sql(OBJECTS)
    status, report, log = finish(start(tmp_path, end, with_password(source), "--only", only, "--yes"))
    assert status == 0, report + log
    assert report.startswith(f"Conformance of PostgreSQL as a {end}\n") and len(report.splitlines()) == 4
    assert "passed, 0 failed" in report and " 0 passed" not in report
    assert source.sql(OBJECTS) == before and source.sql("SELECT * FROM items") == [(1, "of the user")]
    assert not source.slots() and not source.publications()


@pytest.mark.soak
def test_a_load_does_not_replace_a_table_of_the_users_where_there_is_one_schema(tmp_path):
    with MariaDBServer() as server, server.create_database() as database:
        database.sql("CREATE TABLE items (id bigint PRIMARY KEY, body text, n bigint)")
        database.sql("INSERT INTO items VALUES (9, 'of the user', NULL)")
        status, report, _ = finish(start(tmp_path, "target", database.url, "--only", "a load goes on", "--yes"))
        assert database.value("SELECT group_concat(body) FROM items") == "of the user"
        assert status == 1 and "which the suite would change" in report


def test_a_report_names_neither_the_server_nor_its_user():
    subject = Subject.of("source", "oracle://ana:hunter2@db.bank.example/ledger")
    error = TailraceError("Cannot connect to DB.bank.example:1521/ledger as ana with hunter2.")
    assert describe(error, subject.url) == "TailraceError: Cannot connect to HOST:1521/DATABASE as USER with ***."


@pytest.mark.parametrize(
    ("end", "url", "options", "words"),
    [
        ("source", "sqlite:///shop.db", {}, "It can for these: db2, ibmi"),
        ("target", "file:///lake", {}, "a SQL database or a warehouse"),
        ("source", "ibmi://user:secret@host/library", {"pol": "1s"}, "^source.pol: unknown key. Did you mean `poll`"),
    ],
)
def test_what_it_cannot_test_is_refused_before_connecting(end, url, options, words):
    with pytest.raises(TailraceError, match=words):
        run(Subject.of(end, url, options))


def require_passes(url, options=None):
    report = run(Subject.of("target", url, options), "typed values")
    assert report.checks and report.is_clean, "\n".join(report.lines())


@pytest.mark.heavy
@pytest.mark.parametrize("vendor", [SqlServer, Oracle, Db2])
def test_a_vendors_database_is_left_as_it_was(vendor, target, monkeypatch):
    simulator = vendor(target)
    monkeypatch.setattr(vendor.server, "_open", lambda _: simulator.connect())
    monkeypatch.setattr(ibm_db, "fetch_tuple", lambda statement: statement.fetch_tuple())
    before = target.sql(OBJECTS)
    require_passes(simulator.url)
    assert target.sql(OBJECTS) == before


@pytest.mark.parametrize(
    "vendor",
    [
        pytest.param(Redshift, marks=pytest.mark.heavy),
        *(pytest.param(each, marks=pytest.mark.soak) for each in (Snowflake, Doris, Databricks, BigQuery, Synapse)),
    ],
)
def test_a_warehouse_is_left_as_it_was(vendor, monkeypatch, tmp_path):
    with closing(vendor(monkeypatch, tmp_path)) as simulator:
        require_passes(*split(simulator.target))
        assert not simulator.tables and re.match(r"(?i)DROP (SCHEMA|DATABASE) .?trc_", simulator.log[-1])
