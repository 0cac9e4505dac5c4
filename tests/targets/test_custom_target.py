"""The example of a third party's target, found by the entry point that it declares."""

import os
import sqlite3
import subprocess
import sys
import tomllib
from contextlib import closing
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "custom-target"


@pytest.fixture
def installed(tmp_path):
    """What pip would leave, with no network."""
    project = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]
    folder = tmp_path / "site" / "tailrace_journal-1.0.0.dist-info"
    folder.mkdir(parents=True)
    (folder / "METADATA").write_text(f"Name: {project['name']}\nVersion: {project['version']}\n")
    ((group, entries),) = project["entry-points"].items()
    (folder / "entry_points.txt").write_text(f"[{group}]\n" + "".join(f"{k} = {v}\n" for k, v in entries.items()))
    return {"PYTHONPATH": os.pathsep.join([str(folder.parent), str(EXAMPLE)])}


def test_it_passes_the_conformance_suite(installed, tmp_path):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"--basetemp={tmp_path / 'runs'}"]
    done = subprocess.run([*command, EXAMPLE], env=os.environ | installed, capture_output=True, text=True)
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout


def test_a_task_writes_to_it(installed, tmp_path, make_task):
    with closing(sqlite3.connect(tmp_path / "shop.db")) as shop:
        shop.executescript(
            "CREATE TABLE items (id INTEGER PRIMARY KEY, name TEXT); INSERT INTO items VALUES (1, 'pen')"
        )
    task = make_task({"url": "sqlite:///shop.db", "prepare": "auto"}, "journal:///out")
    task.catch_up(env=installed)
    assert '{"id": "1", "name": "pen", "_op": "load"' in (tmp_path / "out" / "journal.json").read_text()
