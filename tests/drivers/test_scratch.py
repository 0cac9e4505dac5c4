"""A scratch folder may hold rows, so it goes even if its process is killed."""

import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import tailrace
from tailrace.drivers.scratch import scratch_folder

KILLED = """
import os, signal
from tailrace.drivers.scratch import scratch_folder
with scratch_folder() as folder:
    (folder / "rows").write_text("personal")
    print(folder, flush=True)
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_start_removes_the_folder_of_a_killed_process_and_not_one_in_use(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    killed = subprocess.run([sys.executable, "-c", KILLED], env=environment, capture_output=True, text=True)
    abandoned = Path(killed.stdout.strip())
    assert (abandoned / "rows").exists()
    with closing(sqlite3.connect(tmp_path / "shop.db")) as connection:
        connection.execute("CREATE TABLE items (id integer PRIMARY KEY)")
    (tmp_path / "shop.yaml").write_text("source: sqlite:///shop.db\ntarget: duckdb:///shop.duckdb\n")

    with scratch_folder() as in_use:
        tailrace.run(tmp_path / "shop.yaml", until_caught_up=True)
        assert in_use.stat().st_mode & 0o777 == 0o700
    assert not abandoned.exists()
    assert not in_use.exists()
