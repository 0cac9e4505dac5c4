"""HDFS as a target and as a source. But for Delta, what was written is read back through WebHDFS."""

import gzip
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import polars
import pytest
from hdfs_native import Client
from pyarrow import fs
from pyiceberg.io.pyarrow import PyArrowFileIO

import tailrace
from tailrace.conformance.target_suite.rig import Rig, insert
from tailrace.drivers.storage import Storage, StorageOptions
from tailrace.model.errors import Transient, UsageError
from tailrace.sources.shared.copy_diff.source import Unfinished
from tailrace.targets.lake.folder import Folder, table_path
from tailrace.task_connectors import create_source
from tailrace.taskfile import task_from_values
from tests.peers import lakes
from tests.servers.hdfs import HdfsServer
from tests.servers.hive_metastore import HiveMetastore
from tests.servers.process import LOOPBACK, free_port
from tests.targets.lake.readers import Lake, Store

pytestmark = pytest.mark.peers


class OnHdfs(Lake):
    """Polars cannot reach HDFS."""

    def _iceberg(self, table):
        found = self.iceberg_table(table)
        return found and found.scan().to_arrow()

    def _delta(self, table):
        if not self.store.listing(f"{table_path(table)}/_delta_log"):
            return None
        return self.delta_table(table).to_pyarrow_table(engine="datafusion")


class InHiveOnHdfs(OnHdfs, lakes.HiveLake):
    pass


@pytest.fixture(scope="module")
def hdfs():
    with HdfsServer() as server:
        yield server


@pytest.fixture
def store(hdfs, monkeypatch):
    for name in [name for name in os.environ if name.startswith("HADOOP_")]:
        monkeypatch.delenv(name)
    files = fs.PyFileSystem(fs.FSSpecHandler(hdfs.web()))
    monkeypatch.setattr(PyArrowFileIO, "_initialize_hdfs_fs", lambda *_: files)
    path = hdfs.new_path()
    return Store(f"{hdfs.url}{path}", files, path)


def folder_at(url):
    return Folder(Storage(url, StorageOptions()))


def test_a_whole_task_into_delta(store, source, make_task, monkeypatch):
    lakes.follow_a_whole_task(OnHdfs(store, "delta"), source, make_task, monkeypatch)


def test_a_whole_task_into_iceberg_with_hive(store, source, make_task, monkeypatch):
    with HiveMetastore() as metastore:
        lakes.follow_a_whole_task(InHiveOnHdfs(store, metastore), source, make_task, monkeypatch)


def test_a_cycle_happens_once_whichever_write_it_is_cut_or_sleeps_at(store, cleanup):
    lakes.cut_and_take_over_at_every_write(OnHdfs(store, "parquet"), cleanup)


def test_one_of_several_creators_wins_and_a_replaced_file_is_never_absent_or_partial(store):
    folders = [folder_at(store.url) for _ in range(4)]
    contents = [bytes([number]) * 70_000 for number in range(4)]
    with ThreadPoolExecutor(4) as pool:
        for name in map(str, range(10)):
            won = list(pool.map(Folder.create, folders, [name] * 4, contents))
            assert won.count(True) == 1
            assert store.read(name) == contents[won.index(True)]
        replacing = pool.submit(lambda: [folders[0].overwrite("0", content) for content in contents * 5])
        while not replacing.done():
            assert folders[1].exists("0")
        replacing.result()
    assert store.read("0") == contents[-1]
    assert store.listing() == [str(number) for number in range(10)]


def test_a_name_service_and_the_umask_come_from_hadoops_settings(hdfs, store, cleanup, tmp_path, monkeypatch):
    settings = {
        "fs.defaultFS": "hdfs://bank",
        "fs.permissions.umask-mode": "027",
        "dfs.ha.namenodes.bank": "down,up",
        "dfs.namenode.rpc-address.bank.down": f"{LOOPBACK}:{free_port()}",
        "dfs.namenode.rpc-address.bank.up": f"{LOOPBACK}:{hdfs.port}",
    }
    listed = "".join(
        f"<property><name>{key}</name><value>{value}</value></property>" for key, value in settings.items()
    )
    (tmp_path / "core-site.xml").write_text(f"<configuration>{listed}</configuration>")
    with pytest.raises(UsageError, match="HADOOP_CONF_DIR"):
        folder_at(f"hdfs://bank{store.root}").names("")
    monkeypatch.setenv("HADOOP_CONF_DIR", str(tmp_path))
    for name, host in (("named", "bank"), ("default", "")):
        store.url = f"hdfs://{host}{store.root}"
        rig = Rig(OnHdfs(store, "delta"), cleanup, task=name)
        table = rig.create(rig.table(name))
        rig.apply(table, insert(id="1", body=None, n=None))
        assert rig.stored(table).total() == 1
    found = hdfs.web().find(store.root, withdirs=True, detail=True).values()
    assert {(each["type"], each["permission"]) for each in found} == {("file", "640"), ("directory", "750")}


def test_a_user_who_may_not_write_is_told_so(store, source, make_task):
    source.script("CREATE TABLE notes (id int PRIMARY KEY)")
    task = make_task(source, {"url": store.url})
    source.script("ALTER TABLE notes REPLICA IDENTITY FULL")
    task.try_catch_up(env={"HADOOP_USER_NAME": "guest"}).expect(1, "Permission denied: user=guest")


def test_a_namenode_that_is_down_is_tried_again_later():
    with pytest.raises(Transient, match="refused"):
        folder_at(f"hdfs://{LOOPBACK}:{free_port()}/lake").names("")


def put(store, name, content):
    with store.files.open_output_stream(f"{store.root}/{name}", compression=None) as stream:
        stream.write(content)


def test_files_are_a_source(hdfs, store, target, tmp_path):
    # The first file has two blocks.
    rows = [f"{number},{'ñ' * 300}\n" for number in range(2000)]
    put(store, "wide.csv", "".join(["id,body\n", *rows]).encode())
    put(store, "packed.jsonl.gz", gzip.compress(b'{"id": 1}\n{"id": 2}\n'))
    polars.DataFrame({"id": [1, 2, 3]}).write_parquet(tmp_path / "typed")
    put(store, "typed.parquet", (tmp_path / "typed").read_bytes())
    task = {"name": "files", "source": {"url": store.url, "settle": "0s", "key": ["id"]}, "target": target.url}
    counts = "SELECT " + ", ".join(f"(SELECT count(*) FROM main.{name})" for name in ("wide", "packed", "typed"))
    tailrace.run(task, until_caught_up=True, strict=True)
    assert target.sql(counts) == [(2000, 2, 3)]
    put(store, "wide.csv", "".join(["id,body\n", "0,new\n", *rows[2:]]).encode())
    tailrace.run(task, until_caught_up=True, strict=True)
    assert target.sql(counts) == [(1999, 2, 3)]
    assert target.sql("SELECT body, count(*) FROM main.wide GROUP BY 1 ORDER BY 2") == [("new", 1), ("ñ" * 300, 1998)]
    assert tailrace.verify(task)["equal"]


def test_a_file_that_is_still_open_is_not_read(hdfs, store, cleanup):
    put(store, "orders-1.csv", b"id\n1\n")
    put(store, "orders-3.csv._COPYING_", b"id\n")
    values = {"name": "files", "source": {"url": f"{store.url}/orders-*", "settle": "0s"}}
    source = cleanup.enter_context(closing(create_source(task_from_values(values, targets=False))))

    def rows():
        (table,) = source.catalog()
        source.version(table)
        return sum(map(len, source.read_copy(table, ["id"])))

    assert rows() == 1
    client = Client(hdfs.url)
    for open_, count in ((client.create, 1), (client.append, 3)):
        with open_(f"{store.root}/orders-2.csv") as writer:
            writer.write(b"id\n1\n")
            if count == 1:
                with pytest.raises(Unfinished):
                    rows()
            writer.hsync()
            with pytest.raises(Unfinished):
                rows()
        assert rows() == count
