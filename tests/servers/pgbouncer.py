"""Debian's PgBouncer, in front of a PostgreSQL test server."""

import functools
import socket

from tests.servers import programs
from tests.servers.process import LOOPBACK, Server


@functools.cache
def pgbouncer_program():
    root = programs.debian_files("pgbouncer")
    programs.debian_libraries("pgbouncer")
    return root / "usr" / "sbin" / "pgbouncer"


class PgBouncer(Server):
    """Pools every database of `server`. But for `settings`, it has its defaults."""

    def __init__(self, server, mode, **settings):
        self.program = pgbouncer_program()
        super().__init__()
        self._behind = server
        self._settings = {"pool_mode": mode, **settings}

    def initialise(self):
        settings = {
            "listen_addr": LOOPBACK,
            "listen_port": self.port,
            "unix_socket_dir": "",
            "auth_type": "trust",
            "auth_file": self.write_file("users", '"postgres" ""\n'),
            **self._settings,
        }
        lines = ["[databases]", f"* = host={LOOPBACK} port={self._behind.port}", "[pgbouncer]"]
        lines += [f"{name} = {value}" for name, value in settings.items()]
        self.write_file("pgbouncer.ini", "\n".join(lines) + "\n")

    def command(self):
        return [self.program, self.folder / "pgbouncer.ini"]

    def is_ready(self):
        with socket.socket() as probe:
            return probe.connect_ex((LOOPBACK, self.port)) == 0

    def url(self, database):
        return database.url_with(port=self.port)
