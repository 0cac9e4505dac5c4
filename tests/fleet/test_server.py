"""Servers of their own: restarts, the catalog, TLS."""

import re
import sqlite3
import ssl
from contextlib import closing

import psutil
import pytest
import trustme

from tailrace.fleet import catalog
from tailrace.model.errors import TailraceError
from tests.fleet.serving import FleetServer
from tests.harness.bank import Bank
from tests.harness.compare import assert_equal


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
            gone = not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
            assert gone, "A server that is stopped stops its tasks"
            assert server.start().wait_state("bank")["pid"] != pid
            assert server.states() == {"bank": "streaming", "resting": "stopped"}
        assert server.call("POST", "/tasks/bank/verify")["equal"]
        assert_equal(source, target)
        assert len(source.slots()) == 1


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
    with catalog.opened(None) as first:
        assert first.entries() == []
    path = tailrace_home / "fleet" / "catalog.db"
    assert path.stat().st_mode & 0o077 == 0
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("UPDATE tailrace_catalog_version SET version_num = '999'")
    with pytest.raises(TailraceError, match="Upgrade"), catalog.opened(None):
        pass
    path.write_text("not a database, " * 100)
    with pytest.raises(TailraceError, match="Cannot use the catalog"), catalog.opened(None):
        pass
