"""Throwaway MariaDB and MySQL servers, ready to be a source or a target."""

import functools
import itertools
import uuid

import pymysql
import trustme

from tests.harness.waiting import wait_until
from tests.servers import programs
from tests.servers.mysql_database import MySQLDatabase
from tests.servers.process import LOOPBACK, Server

SETTINGS = {
    "bind-address": LOOPBACK,
    "log-bin": "binlog",
    "binlog-row-metadata": "FULL",
    "character-set-server": "utf8mb4",
    "max-allowed-packet": "256M",
    "max-connections": 300,
    "local-infile": "ON",
    "performance-schema": "OFF",
    "relay-log": "relay",
    # Tests crash the server, never the machine.
    "innodb-flush-log-at-trx-commit": 2,
    "innodb-doublewrite": "OFF",
    "innodb-use-native-aio": "OFF",
    "sync-binlog": 0,
}
_server_ids = itertools.count(1)


@functools.cache
def mariadb_program():
    def find():
        return next(iter(programs.installed("mariadbd", ["/usr/sbin", "/opt/homebrew/bin"])), None)

    return programs.find_or_install(find, apt="mariadb-server", conda="mariadb") / "mariadbd"


@functools.cache
def mysql_program(version):
    return programs.conda_environment(f"mysql-server={version}", f"mysql-client={version}") / "bin" / "mysqld"


class _Server(Server):
    """`settings` are options without their dashes. With `tls`, `authority` is the file that verifies the server."""

    def __init__(self, program, settings, tls):
        self.program = program
        super().__init__()
        self.settings = {**SETTINGS, "server-id": next(_server_ids), **settings}
        self.authority = self.folder / "authority.pem" if tls else None
        self.admin = MySQLDatabase(self, "mysql")
        self._place = ["--no-defaults", f"--datadir={self.folder / 'data'}", f"--tmpdir={self.folder}"]
        if tls:
            authority = trustme.CA()
            self.write_file(self.authority.name, authority.cert_pem.bytes().decode())
            chain = authority.issue_cert(LOOPBACK).private_key_and_cert_chain_pem.bytes().decode()
            self.settings |= dict.fromkeys(("ssl-cert", "ssl-key"), self.write_file("server.pem", chain))

    def command(self):
        settings = {"port": self.port, "socket": self.folder / "socket", "pid-file": self.folder / "pid"}
        options = (f"--{name}" if v is None else f"--{name}={v}" for name, v in (settings | self.settings).items())
        return [self.program, *self._place, *options]

    def is_ready(self):
        try:
            self.admin.connect().close()
        except pymysql.OperationalError:
            return False
        return True

    def create_database(self, name=None):
        """A fresh database. As a context manager, it is dropped afterwards."""
        name = name or f"db_{uuid.uuid4().hex[:10]}"
        self.admin.sql(f"CREATE DATABASE `{name}`")
        return MySQLDatabase(self, name)

    def purge_log(self):
        """Discards every file but a new one. The server keeps a file for a while after a commit or a reader."""
        self.admin.sql("FLUSH BINARY LOGS")
        newest = self.admin.sql("SHOW BINARY LOGS")[-1][0]

        def purged():
            self.admin.sql("FLUSH ENGINE LOGS")
            self.admin.sql("PURGE BINARY LOGS TO %s", [newest])
            return self.admin.sql("SHOW BINARY LOGS")[0][0] == newest

        wait_until(purged, "the binlog to be purged")

    def create_user(self, *grants, password=""):
        """Each grant reads like "SELECT ON shop.*"."""
        name = f"user_{uuid.uuid4().hex[:10]}"
        self.admin.sql(f"CREATE USER {name}@'{LOOPBACK}' IDENTIFIED BY %s", [password])
        for grant in grants:
            self.admin.sql(f"GRANT {grant} TO {name}@'{LOOPBACK}'")
        return name


class MariaDBServer(_Server):
    engine = "mariadb"

    def __init__(self, *, settings=None, tls=False):
        own = {"binlog-format": "ROW", "innodb-log-file-size": "32M", "skip-name-resolve": None}
        super().__init__(mariadb_program(), own | (settings or {}), tls)

    def initialise(self):
        prefix = self.program.parent.parent
        installer = next(p for folder in ("bin", "scripts") if (p := prefix / folder / "mariadb-install-db").exists())
        options = ["--auth-root-authentication-method=normal", "--skip-test-db", "--innodb-log-file-size=32M"]
        self.run_program(installer, *self._place, f"--basedir={prefix}", "--skip-name-resolve", *options)

    def replicate(self, primary, after):
        """Starts following `primary` after these GTIDs."""
        where = f"master_host = '{LOOPBACK}', master_port = {primary.port}, master_user = 'root'"
        self.admin.sql("SET GLOBAL gtid_slave_pos = %s", [after])
        self.admin.script(f"CHANGE MASTER TO {where}, master_use_gtid = slave_pos; START REPLICA")


class MySQLServer(_Server):
    """Takes some ten seconds to start: for tests marked heavy."""

    engine = "mysql"

    def __init__(self, version="8.4", *, settings=None, tls=False):
        own = {"mysqlx": "OFF", "gtid-mode": "ON", "enforce-gtid-consistency": "ON"}
        super().__init__(mysql_program(version), own | (settings or {}), tls)

    def initialise(self):
        quick = ["--innodb-doublewrite=OFF", "--innodb-flush-method=nosync", "--innodb-use-native-aio=OFF"]
        self.run_program(self.program, *self._place, "--initialize-insecure", *quick)

    def replicate(self, primary, after):
        """Starts following `primary` after these GTIDs."""
        where = f"source_host = '{LOOPBACK}', source_port = {primary.port}, source_user = 'root'"
        self.admin.sql("SET GLOBAL gtid_purged = %s", [after])
        self.admin.script(f"CHANGE REPLICATION SOURCE TO {where}, source_auto_position = 1; START REPLICA")
