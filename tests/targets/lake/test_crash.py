"""The crash drill, with real processes. A reader audits the lake throughout."""

import json
import shutil
import signal
import time
from collections import Counter
from contextlib import contextmanager

import duckdb
import pyarrow as pa
import pytest

from tailrace.model.schema import TableName
from tests.harness.bank import RULES, TABLES, Bank
from tests.harness.crash import SEED, CrashDrill
from tests.harness.duckdb_file import DuckDBReader
from tests.servers.proxy import Proxy
from tests.targets.lake.readers import parquet_table

KEYS = {"checking": ["id"], "savings": ["id"], "walkers": ["walker", "step"]}


class Copy:
    """The lake as a database, and its auditor. Plain files are replayed, one manifest after another."""

    transient_errors = ()

    def __init__(self, lake):
        self.lake, self.steps = lake, -1
        self._cycles, self._files, self._seq = 0, set(), Counter()
        self._rows, self._names = {}, {}

    def _replay(self):
        store = self.lake.store
        for path in [path for path in store.listing("_tailrace/shop/default/cycles") if "/." not in path][
            self._cycles :
        ]:
            manifest = json.loads(store.read(path))
            self._cycles += 1
            assert manifest["cycle"]["id"] == self._cycles
            for file in manifest["files"]:
                self._files.add(file["path"])
                rows = parquet_table(store.read(file["path"])).drop_columns("_committed_at").to_pylist()
                assert len(rows) == file["rows"]
                for row in rows:
                    self._change(file["path"].split("/")[1], row)

    def _change(self, table, row):
        assert row["_seq"] > self._seq[table]
        self._seq[table] = row["_seq"]
        names = self._names[table] = [name for name in row if not name.startswith("_")]
        key, copies = tuple(row[name] for name in KEYS.get(table, names)), self._rows.setdefault(table, {})
        if row["_op"] in ("update_before", "delete") or (row["_op"] == "update" and table in ("checking", "savings")):
            copies[key].pop()
        if row["_op"] in ("load", "insert", "update"):
            copies.setdefault(key, []).append({name: row[name] for name in names})

    def _tables(self):
        if self.lake.format != "parquet":
            return {name: self.lake.table(TableName("public", name)) for name in TABLES}
        self._replay()
        return {name: pa.Table.from_pylist(sum_of(copies)) for name, copies in self._rows.items()}

    @contextmanager
    def reading(self):
        with duckdb.connect(config={"threads": 1}) as connection:
            connection.execute("CREATE SCHEMA public")
            for name, rows in self._tables().items():
                if rows is not None:
                    connection.from_arrow(rows).to_table(f"public.{name}")
            yield DuckDBReader(connection)

    def audit(self):
        """Delta and Iceberg tables commit one by one, so only the rules about one table bind them."""
        time.sleep(2)
        with self.reading() as reader:
            present = {name: f"public.{name}" for _, name in reader.tables}
            for rule, query in RULES.items():
                named = {name for name in TABLES if f"{{{name}}}" in query}
                if named <= set(present) and (len(named) == 1 or self.lake.format == "parquet"):
                    assert reader.query(query.format(**present)) == [(0,)], rule
            if set(present) == TABLES:
                ((steps,),) = reader.query("SELECT sum(step) FROM public.walkers")
                assert steps >= self.steps
                self.steps = steps

    def assert_every_file_is_listed(self):
        assert self.lake.format != "parquet" or set(self.lake.store.listing("public")) == self._files


def sum_of(copies):
    return [row for rows in copies.values() for row in rows]


@pytest.fixture
def start_drill(source, make_task):
    def start(lake, **keys):
        drill = CrashDrill(make_task(source, lake.spec(window="2s", **keys)), Bank(source, SEED), Copy(lake))
        drill.auditor = drill.target
        return drill

    return start


def freeze_through_a_takeover(drill, first, home):
    first.process.send_signal(signal.SIGSTOP)
    for reader in drill.bank.source.slots().values():
        drill.bank.source.sql("SELECT pg_terminate_backend(%s)", [reader])
    second = drill.task.start(env={"TAILRACE_HOME": home})
    drill.expect_progress(second)
    first.process.send_signal(signal.SIGCONT)
    drill.expect_progress(first, second)
    time.sleep(drill.chance.random())
    first.kill()
    second.kill()


@pytest.mark.heavy
def test_parquet_survives_kills(make_lake, start_drill):
    with start_drill(make_lake("local-parquet")) as drill:
        drill.kill_at("cycle.written")
        drill.kill_at("cycle.committed", 2)
        drill.start_streaming().kill()
    drill.target.assert_every_file_is_listed()


@pytest.mark.soak
@pytest.mark.timeout(900)
@pytest.mark.parametrize("format_", ["parquet", "delta", "iceberg"])
@pytest.mark.parametrize("kind", ["local", "minio"])
def test_whole_drill(request, make_lake, start_drill, cleanup, tmp_path, kind, format_):
    lake, options = make_lake(f"{kind}-{format_}"), {}
    if kind == "minio":
        minio = request.getfixturevalue("minio")
        proxy = cleanup.enter_context(Proxy(minio.port))
        options = minio.options(proxy.port)
    with start_drill(lake, **options) as drill:
        drill.kill_at("cycle.written")
        drill.kill_at("cycle.committed")
        shutil.rmtree(drill.task.home)
        running = drill.start_streaming()
        commit = {"parquet": "0", "delta": "_delta_log/", "iceberg": "metadata/v"}[format_]
        for path in ("_tailrace/shop/default/journal/", f"public/trail/{commit}") if kind == "minio" else ():
            proxy.swallow_commit_reply(f"PUT /{lake.store.root}/{path}".encode(), b"HTTP/1.1 200")
            running.wait_until(proxy.tripped.is_set, "a reply to be lost")
        freeze_through_a_takeover(drill, running, tmp_path / "other-home")
    drill.target.assert_every_file_is_listed()
