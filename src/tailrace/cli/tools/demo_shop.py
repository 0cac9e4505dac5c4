"""The demo's source: a small shop in a throwaway PostgreSQL where its programs are installed, else in SQLite."""

import os
import pwd
import random
import shutil
import signal
import sqlite3
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote

import psycopg

_CUSTOMERS = 5_000
_ORDERS = 100_000
_SETUP = f"""
CREATE TABLE customers (id integer PRIMARY KEY, name text NOT NULL, points integer NOT NULL);
CREATE TABLE orders (id integer PRIMARY KEY, customer_id integer NOT NULL, status text NOT NULL, cents integer);
WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {_CUSTOMERS})
INSERT INTO customers SELECT i, 'Customer ' || i, 0 FROM n;
WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {_ORDERS})
INSERT INTO orders SELECT i, 1 + i % {_CUSTOMERS}, 'new', i * 37 % 50000 FROM n
"""


class Shop:
    def __init__(self, engine: str, url: str, connection: Any) -> None:
        self.engine = engine
        self.url = url
        self._connection = connection
        self._last_order = _ORDERS
        self._commit(_SETUP)

    def _commit(self, script: str) -> None:
        for statement in script.split(";"):
            self._connection.execute(statement)
        self._connection.commit()

    def trade(self) -> None:
        self._last_order += 1
        customer = random.randint(1, _CUSTOMERS)
        cents = random.randint(100, 50_000)
        self._commit(f"""
            INSERT INTO orders VALUES ({self._last_order}, {customer}, 'new', {cents});
            UPDATE customers SET points = points + {cents // 100} WHERE id = {customer};
            UPDATE orders SET status = 'shipped' WHERE id = {random.randint(1, _ORDERS)};
            DELETE FROM orders WHERE id = {random.randint(1, 4 * _ORDERS)}
        """)


@contextmanager
def throwaway_shop(folder: Path) -> Iterator[Shop]:
    with ExitStack() as stack:
        if url := _start_postgres(folder, stack):
            yield Shop("PostgreSQL", url, stack.enter_context(closing(psycopg.connect(url))))
        else:
            connection = stack.enter_context(closing(sqlite3.connect(folder / "shop.db", timeout=30)))
            connection.execute("PRAGMA journal_mode = WAL")
            yield Shop("SQLite", "sqlite:///shop.db", connection)


def _start_postgres(folder: Path, stack: ExitStack) -> str | None:
    """It listens only on a socket in its own folder. None if there is no server of version 14 or later to start."""
    initdb = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    if not initdb:
        return None
    data = folder / "postgres"
    data.mkdir(0o700)
    options: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "cwd": data}
    if os.geteuid() == 0:  # The server refuses to run as root.
        nobody = pwd.getpwnam("nobody")
        folder.chmod(0o711)
        os.chown(data, nobody.pw_uid, nobody.pw_gid)
        options |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
    settings = ["--wal_level=logical", "--fsync=off", "--listen_addresses=", f"--unix_socket_directories={data}"]
    try:
        subprocess.run([initdb, "-D", data, "-U", "demo", "-E", "UTF8", "--no-locale", "-N"], check=True, **options)
        command = [str(Path(initdb).resolve().with_name("postgres")), "-D", str(data), "-p", "5432", *settings]
        server = stack.enter_context(subprocess.Popen(command, process_group=0, **options))
    except (OSError, subprocess.CalledProcessError):
        return None
    stack.callback(server.send_signal, signal.SIGQUIT)
    url = f"postgresql://demo@/postgres?host={quote(str(data))}&port=5432"
    while server.poll() is None:
        try:
            with psycopg.connect(url) as connection:
                return url if connection.info.server_version >= 140000 else None
        except psycopg.OperationalError:
            time.sleep(0.05)
    return None
