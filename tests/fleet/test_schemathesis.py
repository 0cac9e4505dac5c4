import subprocess
import sys
from pathlib import Path

import pytest

from tests.fleet.serving import TOKEN, small_task


@pytest.mark.parametrize(
    "examples",
    [pytest.param(5, marks=pytest.mark.heavy), pytest.param(100, marks=[pytest.mark.soak, pytest.mark.timeout(1800)])],
)
def test_schemathesis_finds_no_server_error(server, folder, tmp_path, examples):
    """Generated bodies are never valid tasks, so the only task that can run is this one, on its own files."""
    server.put("known", **small_task(folder, "known"))
    server.call("POST", "/tasks/known/start")
    server.wait_state("known")
    # Removal would leave the later requests nothing to work on.
    (tmp_path / "schemathesis.toml").write_text(
        '[[operations]]\ninclude-path-regex = "/tasks/.name./"\nparameters = { name = "known" }\n'
    )
    options = ["--checks", "not_a_server_error", "--phases", "fuzzing", "--seed", "7", "--max-examples", str(examples)]
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/api/v1/openapi.json", *options]
    command += ["--header", f"Authorization: Bearer {TOKEN}", "--request-timeout", "120", "--suppress-health-check=all"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    print(done.stdout[-1500:])
    assert done.returncode == 0, done.stdout + done.stderr
    assert "/tasks/known/verify" in str(server.call("GET", "/audit?limit=10000"))
