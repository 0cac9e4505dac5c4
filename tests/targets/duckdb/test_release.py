import threading
from contextlib import ExitStack

import pytest

from tailrace.task_connectors import create_target
from tailrace.taskfile import task_from_values


@pytest.mark.parametrize("in_use", [False, True])
def test_no_thread_outlives_a_closed_target_and_its_last_session(duckdb_target, in_use):
    before = set(threading.enumerate())
    settings = task_from_values({"name": "shop", "source": "sqlite:///unused.db", "target": duckdb_target.url})
    target = create_target(settings, "default")
    target.open("owner", False)
    with ExitStack() as stack:
        if in_use:
            stack.enter_context(target._dialect.session())
        target.close()
    assert set(threading.enumerate()) <= before
