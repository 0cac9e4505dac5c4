"""Debian's Firebird 3, with its Python driver and SQLAlchemy dialect."""

import functools
import shutil
import site
import socket
import sys
import uuid
from contextlib import closing
from pathlib import Path

from filelock import FileLock

from tests.servers import programs
from tests.servers.process import LOOPBACK, Server

PASSWORD = "firebird-test"
# These are installed apart, and without what they ask for, since one pins an older protobuf than Tailrace's.
DRIVER = ("sqlalchemy-firebird==2.2.0", "firebird-driver==2.1.0", "firebird-base==2.0.4")


@functools.cache
def firebird_program():
    """The engine and the tools are installed. The package of the server, which would start a service, is not."""
    root = programs.debian_files("firebird3.0-server")
    programs._apt_install("firebird3.0-server-core firebird3.0-utils", lambda: shutil.which("isql-fb") and _libraries())
    return root / "usr" / "sbin" / "firebird"


def _libraries():
    return next(Path("/usr/lib").glob("*/firebird/3.0/intl"), None)


@functools.cache
def driver_folder():
    """Makes the driver importable here. A command needs the folder on its PYTHONPATH."""
    folder = programs.cache_folder() / "_".join(DRIVER)
    with FileLock(programs.cache_folder() / "firebird.lock"):
        if not (folder / ".complete").exists():
            shutil.rmtree(folder, ignore_errors=True)
            programs._install([sys.executable, "-m", "pip", "install", "--no-deps", "--target", folder, *DRIVER])
            (folder / ".complete").touch()
    site.addsitedir(str(folder))
    return folder


class FirebirdServer(Server):
    def __init__(self):
        self.program = firebird_program()
        driver_folder()
        super().__init__()
        self.environment = dict.fromkeys(("FIREBIRD", "FIREBIRD_LOCK", "FIREBIRD_TMP"), str(self.folder))

    def initialise(self):
        # The server does not find its character sets through a link.
        shutil.copytree(_libraries(), self.folder / "intl")
        (self.folder / "plugins").symlink_to(_libraries().with_name("plugins"))
        security = self.folder / "security.fdb"
        settings = {
            "RemoteBindAddress": LOOPBACK,
            "RemoteServicePort": self.port,
            "SecurityDatabase": security,
            "DatabaseAccess": f"Restrict {self.folder}",
            "UdfAccess": "None",
        }
        self.write_file("firebird.conf", "".join(f"{name} = {value}\n" for name, value in settings.items()))
        script = f"CREATE DATABASE '{security}'; CREATE USER sysdba PASSWORD '{PASSWORD}'; COMMIT;"
        self.run_program("isql-fb", "-bail", "-user", "sysdba", "-input", self.write_file("security.sql", script))

    def command(self):
        return [self.program]

    def is_ready(self):
        with socket.socket() as probe:
            return probe.connect_ex((LOOPBACK, self.port)) == 0

    def create_database(self, charset="UTF8", page_size=8192):
        from firebird import driver

        database = FirebirdDatabase(self, self.folder / f"db_{uuid.uuid4().hex[:10]}.fdb")
        config = driver.driver_config.register_database(database.path.name)
        config.dsn.value = database.address
        config.db_charset.value = charset
        config.page_size.value = page_size
        # Tests crash the server, never the machine.
        config.forced_writes.value = False
        driver.create_database(database.path.name, user="sysdba", password=PASSWORD).close()
        return database


class FirebirdDatabase:
    def __init__(self, server, path):
        self.server = server
        self.path = path
        self.address = f"{LOOPBACK}/{server.port}:{path}"
        self.url = f"sql+firebird+firebird://sysdba:{PASSWORD}@{LOOPBACK}:{server.port}/{path}"

    def connect(self):
        from firebird import driver

        return driver.connect(self.address, user="sysdba", password=PASSWORD, charset="UTF8")

    def sql(self, statement, parameters=()):
        """Runs one transaction on a connection of its own, and returns the rows, if any."""
        with closing(self.connect()) as connection, closing(connection.cursor()) as cursor:
            cursor.stream_blob_threshold = sys.maxsize
            cursor.execute(statement, parameters)
            rows = cursor.fetchall() if cursor.description else []
            connection.commit()
            return rows

    def script(self, text):
        for statement in filter(str.strip, text.split(";")):
            self.sql(statement)
