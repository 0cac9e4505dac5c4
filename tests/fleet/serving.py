"""`tailrace serve`, as a user starts it."""

import os
import signal
import socket
import sqlite3
from contextlib import closing, contextmanager, suppress

import httpx
import psutil

from tests.harness.command import Command
from tests.servers.process import LOOPBACK, free_port

TOKEN = "the-admin-token-of-the-tests"


class FleetServer:
    def __init__(self, folder, *arguments, env=None, scheme="http", verify=True):
        self.folder, self.arguments, self.port = folder, arguments, free_port()
        self.home = folder / "home"
        self.url = f"{scheme}://{LOOPBACK}:{self.port}"
        self.env = {"TAILRACE_HOME": self.home, "TAILRACE_URL": self.url, "TAILRACE_TOKEN": TOKEN} | (env or {})
        headers = {"Authorization": f"Bearer {TOKEN}"}
        # The server closes a connection that has idled for five seconds, so the client must give it up sooner.
        self.http = httpx.Client(
            base_url=f"{self.url}/api/v1",
            headers=headers,
            timeout=120,
            trust_env=False,
            verify=verify,
            limits=httpx.Limits(keepalive_expiry=1),
        )
        self.command, self._left = None, []

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_):
        self.crash()
        for process in self._left:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.http.close()

    def start(self):
        def answers():
            with suppress(httpx.TransportError):
                return self.http.get(f"{self.url}/healthz").is_success

        self.command = Command(["serve", "--port", self.port, *self.arguments], self.folder, env=self.env)
        self.command.wait_until(answers, "the server", timeout=120)
        return self

    def crash(self):
        """Its tasks outlive it, until the test ends."""
        if self.command.alive:
            self._left += self.processes()
            self.command.kill()

    def processes(self):
        return psutil.Process(self.command.process.pid).children(recursive=True)

    def run(self, *arguments, env=None):
        return Command(arguments, self.folder, env=self.env | (env or {})).wait()

    def call(self, method, path, **options):
        response = self.http.request(method, path, **options)
        assert response.is_success, f"{response.status_code}: {response.text}"
        return response.json() if response.content else None

    def put(self, name, **task):
        return self.call("PUT", f"/tasks/{name}", json=task)

    def task(self, name):
        return self.call("GET", f"/tasks/{name}")

    def states(self, **parameters):
        return {task["name"]: task["state"] for task in self.call("GET", "/tasks", params=parameters)}

    def wait_until(self, condition, what, timeout=120):
        def described():
            return f"{what}\n{[(task['name'], task['state'], task['error']) for task in self.call('GET', '/tasks')]}"

        return self.command.wait_until(condition, described, timeout=timeout, interval=0.1)

    def wait_state(self, name, state="streaming"):
        self.wait_until(lambda: self.task(name)["state"] == state, f"{name} to be {state}")
        return self.task(name)

    def kill_task(self, name):
        os.kill(self.task(name)["pid"], signal.SIGKILL)


def small_task(folder, name, **keys):
    """A task from a new SQLite file with one table, which needs no server."""
    path = folder / f"{name}.db"
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("CREATE TABLE t (id integer PRIMARY KEY, note text)")
        database.execute("INSERT INTO t VALUES (1, 'one'), (2, 'two')")
    return {"source": f"sqlite:///{path}", "target": f"duckdb:///{folder / name}.duckdb", **keys}


@contextmanager
def held_command(server, folder, pool):
    """The future answer to a catch-up of the new task `held`, which waits for a webhook that does not answer."""
    with socket.create_server((LOOPBACK, 0)) as hook:
        task = small_task(folder, "held")
        step = {"webhook": f"http://{LOOPBACK}:{hook.getsockname()[1]}", "timeout": "1h", "retries": 0}
        server.put("held", **task | {"target": {"url": task["target"], "after_cycle": [step]}})
        command = pool.submit(server.http.post, "/tasks/held/catch-up")
        hook.settimeout(120)
        with hook.accept()[0]:
            yield command
