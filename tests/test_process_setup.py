import os
import platform
import subprocess
import sys

import pytest

ALLOCATE_IN_SIX_THREADS = """
import ctypes, threading
from tailrace.process_setup import make_process_lean

make_process_lean()
together = threading.Barrier(6)
threads = [threading.Thread(target=lambda: (bytearray(10_000), together.wait())) for _ in range(6)]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
ctypes.CDLL(None).malloc_stats()
"""
NAME_THE_POOL_AFTER_A_COMMAND = """
from tailrace.cli.main import app
from tailrace.model.errors import TailraceError

try:
    app()
except TailraceError:
    import pyarrow
    print(pyarrow.default_memory_pool().backend_name)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc has these arenas")
@pytest.mark.parametrize(("setting", "arenas"), [({}, 2), ({"MALLOC_ARENA_MAX": "4"}, 4)])
def test_threads_share_two_arenas_unless_the_user_says_otherwise(setting, arenas):
    environment = {name: value for name, value in os.environ.items() if name != "MALLOC_ARENA_MAX"} | setting
    command = [sys.executable, "-c", ALLOCATE_IN_SIX_THREADS]
    ran = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert ran.stderr.count("Arena ") == arenas


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's allocator has been measured")
@pytest.mark.parametrize("command", ["run", "verify", "reload", "cutover"])
def test_arrow_shares_the_allocator_of_a_commands_process(command, tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "ARROW_DEFAULT_MEMORY_POOL"}
    task = tmp_path / "shop.yaml"
    task.write_text("source: sqlite:///absent.db\ntarget: sqlite:///copy.db\n")
    arguments = [command, task, *(["orders"] if command == "reload" else [])]
    program = [sys.executable, "-c", NAME_THE_POOL_AFTER_A_COMMAND, *arguments]
    assert subprocess.check_output(program, env=environment, text=True) == "system\n"


def test_a_commands_help_does_not_wait_for_arrow_to_load():
    program = (
        "import sys; from tailrace.cli.main import app; "
        "app(['run', '--help'], standalone_mode=False); print('pyarrow' in sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert "--until-caught-up" in printed
    assert printed.endswith("\nFalse\n")


def test_a_task_between_postgresql_servers_does_not_wait_for_duckdb_to_load():
    modules = "tailrace.operations.commands, tailrace.sources.postgres.source, tailrace.targets.postgres.dialect"
    program = f"import sys, {modules}; print('duckdb' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"
