import pytest

import tailrace
from tailrace.conformance.source_suite.follower import load, needs
from tailrace.model.errors import TableError
from tailrace.task_connectors import create_source
from tailrace.taskfile import task_from_values


@pytest.fixture
def inbox(tmp_path):
    (folder := tmp_path / "in").mkdir()
    return folder


@pytest.fixture
def open_source(inbox, cleanup):
    def open_(task="files", **options):
        values = {"name": task, "source": {"url": inbox.as_uri(), "settle": "0s", **options}}
        source = create_source(task_from_values(values, targets=False))
        cleanup.callback(source.close)
        return source

    return open_


@pytest.fixture
def read(inbox, open_source):
    """read(file name, content, **options): by table, its rows as dicts. Raises what the source would report."""

    def run(name, content, **options):
        (inbox / name).write_bytes(content.encode() if isinstance(content, str) else content)
        source = open_source(**options)
        source.drop()
        wanted = needs(source, *(table.name.name.lower() for table in source.tables()))
        if problems := [problem for problem in source.prepare(wanted, False) if not problem.warning]:
            raise TableError(str(problems[0]))
        snapshot = source.snapshot()
        return {
            table.id: [dict(zip(table.layout, row, strict=True)) for row in load(snapshot, table).elements()]
            for table in source.tables()
        }

    return run


@pytest.fixture
def catch_up(inbox, duckdb_target):
    """Runs a task from the inbox to DuckDB in this process, and returns its status."""

    def run(task=None, target=None, **options):
        source = {"url": inbox.as_uri(), "settle": "0s", **options}
        spec = {"name": "files", "source": source, "target": {"url": duckdb_target.url, **(target or {})}}
        return tailrace.run(spec | (task or {}), until_caught_up=True)

    return run
