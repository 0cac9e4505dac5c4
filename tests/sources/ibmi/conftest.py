import sys
from contextlib import closing

import pytest

from tailrace.conformance.source_suite.follower import Follower, publish
from tailrace.task_connectors import create_source
from tailrace.taskfile import task_from_values
from tests.simulators.sources.ibmi.driver import pyodbc
from tests.simulators.sources.ibmi.system import System


@pytest.fixture
def library():
    return "SHOP"


@pytest.fixture
def system(tmp_path, monkeypatch, library):
    monkeypatch.setitem(sys.modules, "pyodbc", pyodbc)
    with closing(System(tmp_path / "system.db", library)) as made:
        yield made


@pytest.fixture
def open_source(cleanup):
    def open_(url, task="journal", **options):
        values = {"name": task, "source": {"url": url, "poll": "5ms", **options}}
        return cleanup.enter_context(closing(create_source(task_from_values(values, targets=False))))

    return open_


@pytest.fixture
def start(system, open_source, cleanup):
    """Takes these tables or all, and returns the source, the tables and a follower."""

    def begin(*names, **options):
        source = open_source(system.url, **options)
        tables = publish(source, *names or system.columns)
        return source, tables, cleanup.enter_context(closing(Follower(source, source.head())))

    return begin
