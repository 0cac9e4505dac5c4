"""The oldest and the newest MySQL that the manual names, at both ends. The other tests run on 8.4."""

import functools
import logging
from contextlib import ExitStack, closing

import pytest

import tailrace
from tailrace.conformance.sources import SourceConformance
from tailrace.model.errors import TailraceError, Transient
from tests.harness.capabilities import PinnedTarget
from tests.harness.compare import assert_equal
from tests.harness.live import live, loads
from tests.servers.mysql import MySQLServer
from tests.servers.process import LOOPBACK
from tests.sources.mysql import conftest, test_conformance, test_log, test_server, test_values
from tests.targets import mysql_driver

pytestmark = pytest.mark.peers

follow = conftest.follow
mysql_target = conftest.mysql_target
open_source = conftest.open_source
set_global = conftest.set_global
turn_gtids_off = conftest.turn_gtids_off


@pytest.fixture(scope="module")
def servers():
    with ExitStack() as stack:
        yield functools.cache(lambda version: stack.enter_context(MySQLServer(version)))


@pytest.fixture(params=["8.0", "9"])
def server(request, servers):
    assert servers(request.param).admin.value("SELECT version()").startswith(request.param)
    return servers(request.param)


@pytest.fixture
def database(server):
    with server.create_database() as database:
        yield database


class TestSource(SourceConformance):
    @pytest.fixture
    def driver(self, database):
        return test_conformance.MySQLDriver(database)


class TestTarget(PinnedTarget):
    @pytest.fixture
    def driver(self, database):
        return mysql_driver.MySQLDriver(database)


def test_random_values_of_every_type_with_binary_json_and_vectors(database, follow, open_source):
    test_values.test_stream_and_load_give_what_the_server_says(database, follow, open_source, seed=1)


def test_compressed_transactions(database, follow, set_global):
    database.sql("CREATE TABLE items (id int PRIMARY KEY, body longtext)")
    test_log.test_compressed_events_are_read(database, follow, set_global)


test_the_statements_that_check_prints_are_enough = test_server.test_the_statements_that_check_prints_are_enough


def test_a_migration_with_schema_changes(database, mysql_target, make_task, caplog, monkeypatch):
    monkeypatch.setattr("tailrace.operations.cutover.QUIET_SECONDS", 0)
    caplog.set_level(logging.INFO)
    has_vectors = database.value("SELECT version()").startswith("9")
    kind, value = ("vector(2)", "string_to_vector('[0.1, 2]')") if has_vectors else ("varbinary(8)", "X'00FF'")
    database.script(f"""
        CREATE TABLE items (id int AUTO_INCREMENT PRIMARY KEY, note varchar(9), doc json, v {kind}, KEY (note));
        INSERT INTO items (note, doc, v) VALUES ('a', '{{"n": [1.5, null]}}', {value}), ('b', NULL, NULL)""")
    task = make_task(database, {"url": mysql_target.url, "copy_schema": True})
    with live(task) as running:
        loads(caplog)
        database.script(f"""
            SET binlog_transaction_compression = ON;
            ALTER TABLE items RENAME COLUMN note TO title, ADD n int NOT NULL DEFAULT 7, ADD w {kind};
            UPDATE items SET v = {value}, w = {value}, doc = JSON_OBJECT('é', 1) WHERE id = 2;
            INSERT INTO items (title) VALUES ('c');
            DELETE FROM items WHERE title = 'c'""")
        running.sync()
        assert_equal(database, mysql_target)
        assert loads(caplog) == []
    assert tailrace.verify(task.path)["equal"]
    assert list(tailrace.cutover(task.path)["targets"]["default"]["sequences"].values()) == [4]


def test_vectors_with_and_without_a_key_also_on_a_server_that_has_no_such_type(servers, database, make_task, cleanup):
    newest = cleanup.enter_context(servers("9").create_database())
    database.schema = newest.name
    newest.script("""
        CREATE TABLE keyed (id int PRIMARY KEY, v vector(2)); CREATE TABLE keyless (v vector(2));
        INSERT INTO keyed VALUES (1, to_vector('[1, 2]')), (2, to_vector('[3]'));
        INSERT INTO keyless SELECT v FROM keyed UNION ALL SELECT v FROM keyed""")
    task = make_task(newest, database)
    tailrace.run(task.path, until_caught_up=True, strict=True)
    newest.script("UPDATE keyed SET v = to_vector('[0.1, -0.0]') WHERE id = 2; DELETE FROM keyless LIMIT 1")
    assert tailrace.verify(task.path)["equal"]
    database.sql("UPDATE keyed SET v = X'00000000' WHERE id = 1")
    assert not tailrace.verify(task.path)["equal"]
    tailrace.verify(task.path, repair=True)
    assert_equal(newest, database)


@pytest.mark.parametrize("ssl_mode", ["disabled", "required"])
def test_each_plugin_logs_in_and_a_wrong_password_is_not_tried_again(database, open_source, ssl_mode):
    admin = database.server.admin
    query = "SELECT plugin_name FROM information_schema.plugins WHERE plugin_type = 'AUTHENTICATION'"
    plugins = [name for (name,) in admin.sql(query)]
    assert "caching_sha2_password" in plugins
    for plugin in plugins:
        user = f"{plugin}_{ssl_mode}"
        admin.sql(f"CREATE USER {user}@'{LOOPBACK}' IDENTIFIED WITH {plugin} BY 'correct-horse'")
        admin.sql(f"GRANT SELECT, REPLICATION CLIENT, REPLICATION SLAVE ON *.* TO {user}@'{LOOPBACK}'")
        url = f"mysql://{user}:{{}}@{LOOPBACK}:{database.server.port}/{database.name}?ssl_mode={ssl_mode}"
        with pytest.raises(TailraceError, match="Access denied") as refusal:
            open_source(url.format("wrong-horse")).head()
        assert not isinstance(refusal.value, Transient)
        # The second login finds the password in the server's cache, which is another exchange.
        for _ in range(2):
            source = open_source(url.format("correct-horse"))
            with closing(source.changes(source.head())) as stream:
                assert not stream.read(0).batches
