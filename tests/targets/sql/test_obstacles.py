"""What `diagnose` learns from the PostgreSQL and DuckDB targets."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tailrace.conformance.target_suite.rig import delete, insert
from tailrace.model.errors import Transient
from tailrace.targets.duckdb import attachment
from tests.harness.waiting import wait_until
from tests.targets.drivers import DuckDBDriver

HOLD = "import duckdb, sys; held = duckdb.connect(sys.argv[1]); print(flush=True); sys.stdin.read()"


def test_postgres_names_the_holder_of_a_lock(postgres):
    table, target = postgres.create(postgres.table()), postgres.target
    postgres.apply(table, insert(id="1", body=None, n=None))
    assert (target.obstacle(), target.waits_for_network()) == (None, False)
    assert target.round_trip() > 0
    with ThreadPoolExecutor(1) as pool, postgres.driver.database.connect(autocommit=False) as holder:
        holder.execute("SELECT * FROM shop.items FOR UPDATE")
        writing = pool.submit(postgres.apply, table, delete("1"))
        problem = wait_until(target.obstacle, "the lock")
        assert f"process {holder.info.backend_pid} of user postgres" in problem.message
        assert "SELECT * FROM shop.items FOR UPDATE" in problem.message
    assert writing.result().rows == 1
    postgres.write(postgres.begin(), table, [delete("1")])
    wait_until(target.waits_for_network, "the open cycle")


def test_duckdb_names_the_process_that_has_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(attachment, "_PATIENCE", 0)
    path, pipes = tmp_path / "shop.duckdb", {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with closing(DuckDBDriver(path).open("task")) as target:
        with subprocess.Popen([sys.executable, "-c", HOLD, path], **pipes) as holder:
            holder.stdout.readline()
            with pytest.raises(Transient):
                target.open("owner", again=False)
            assert f"PID {holder.pid}" in target.obstacle().message
        target.open("owner", again=False)
        assert target.obstacle() is None
