"""Servers of their own: restarts, the catalog, TLS."""

import re
import sqlite3
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import psutil
import pytest
import trustme

from tailrace.fleet import catalog_database
from tailrace.model.errors import TailraceError
from tests.fleet.serving import FleetServer, held_command, small_task
from tests.harness.bank import Bank
from tests.harness.compare import assert_equal
from tests.harness.waiting import wait_until

DUMPS = sorted(Path(__file__).with_name("catalogs").glob("*.sql"))


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.heavy
def test_a_restart_under_writes_loses_nothing_and_doubles_no_task(source, target, shared_postgres, tmp_path):
    bank = Bank(source, seed=7)
    with (
        shared_postgres("target", None).create_database() as kept,
        FleetServer(tmp_path, "--catalog", kept.url) as server,
    ):
        with bank.writing():
            for name in ("bank", "resting"):
                server.put(name, source=source.url, target=target.url)
            server.call("POST", "/tasks/bank/start")
            pid = server.wait_state("bank")["pid"]
            second = server.run("serve", "--port", 0, "--catalog", kept.url, env={"TAILRACE_HOME": tmp_path / "two"})
            second.expect(1, "Another server")

            server.crash()
            assert server.start().wait_state("bank")["pid"] == pid
            server.command.stop()
            wait_until(lambda: gone(pid), "the stopped server's task to end")
            assert server.start().wait_state("bank")["pid"] != pid
            assert server.task("resting")["state"] == "stopped"
        assert server.call("POST", "/tasks/bank/verify")["equal"]
        assert_equal(source, target)
        assert len(source.slots()) == 1


@pytest.mark.heavy
def test_a_command_is_told_when_the_server_stops_under_it(tmp_path, folder):
    with ThreadPoolExecutor(1) as pool, FleetServer(tmp_path, "--allow", f"files:{folder}") as server:
        with held_command(server, folder, pool) as command:
            server.command.stop()
        assert "server was stopped" in command.result().json()["message"]


@pytest.mark.heavy
def test_with_tls_and_no_token_given(tmp_path):
    authority, trusting = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(trusting)
    authority.cert_pem.write_to_path(tmp_path / "authority.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    options = {"env": {"TAILRACE_TOKEN": ""}, "scheme": "https", "verify": trusting}
    with FleetServer(tmp_path, "--tls-cert", "server.pem", **options) as server:
        assert server.http.get("/tasks").status_code == 401
        (token,) = re.findall(r"TAILRACE_TOKEN=(\S+)", server.command.stop().stdout)
        server.start()
        server.run("ls", env={"TAILRACE_TOKEN": token}).expect(1, "SSL_CERT_FILE")
        server.run("ls", env={"TAILRACE_TOKEN": token, "SSL_CERT_FILE": "authority.pem"}).expect(0, "No tasks")
        assert "TAILRACE_TOKEN" not in server.command.stop().stdout


def test_a_catalog_from_a_later_release_or_a_broken_one_is_refused(tailrace_home):
    with catalog_database.opened(None) as first:
        assert first.entries() == []
    path = tailrace_home / "fleet" / "catalog.db"
    assert path.stat().st_mode & 0o077 == 0
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("UPDATE tailrace_catalog_version SET version_num = '999'")
    with pytest.raises(TailraceError, match="Upgrade"), catalog_database.opened(None):
        pass
    path.write_text("not a database, " * 100)
    with pytest.raises(TailraceError, match="Cannot use the catalog"), catalog_database.opened(None):
        pass


def test_the_catalogs_lock_is_taken_again_after_its_connection_breaks(target, tmp_path, monkeypatch):
    holders = "SELECT pid FROM pg_locks JOIN pg_database d ON d.oid = database WHERE locktype = 'advisory'"
    holders += " AND datname = current_database()"
    monkeypatch.setattr(catalog_database, "_PING_SECONDS", 0.05)
    with catalog_database.opened(target.url) as first:
        lost = target.value(holders)
        target.sql("SELECT pg_terminate_backend(%s)", [lost])
        wait_until(lambda: target.sql(holders) not in ([], [(lost,)]), "the lock")
        monkeypatch.setenv("TAILRACE_HOME", str(tmp_path / "elsewhere"))
        with pytest.raises(TailraceError, match="Another server"), catalog_database.opened(target.url):
            pass
        assert first.entries() == []


@pytest.mark.parametrize("dump", DUMPS, ids=lambda dump: dump.stem)
def test_a_catalog_of_each_released_version_opens(dump, tmp_path, folder):
    """The dumps are of real servers, and are never edited. Their tasks' files were in /data."""
    small_task(folder, "shop")
    (tmp_path / "home" / "fleet").mkdir(parents=True)
    with closing(sqlite3.connect(tmp_path / "home" / "fleet" / "catalog.db")) as database:
        database.executescript(dump.read_text().replace("/data/", f"{folder}/"))
    with FleetServer(tmp_path, "--allow", f"files:{folder}") as server:
        held = server.task("held")
        assert (held["state"], held["holds"], held["revision"], held["tables"]) == ("stopped", ["tag:db1"], 2, 1)
        assert "***" in held["text"] and "a-stored-secret" not in held["text"]
        assert server.call("PUT", "/tasks/held", content=held["text"])["tags"] == ["db1"]
        assert [report["equal"] for report in server.call("GET", "/tasks/held/verifications")] == [True]
        assert "POST /api/v1/bulk/stop?tag=db1" in [entry["action"] for entry in server.call("GET", "/audit")]
        viewer = {"Authorization": "Bearer the-viewer-token-of-the-dumps"}
        metrics = server.http.get(f"{server.url}/metrics", headers=viewer).text
        assert 'tailrace_rows_total{outcome="written",target="default",task="held"} 2.0' in metrics
        assert server.http.post("/tasks/held/start", headers=viewer).status_code == 403
        server.wait_state("shop")
        assert server.call("POST", "/tasks/shop/verify")["tables"][0]["target_rows"] == 2
