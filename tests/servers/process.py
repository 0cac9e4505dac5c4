"""What every server has: a folder, a port, and a process that is not root's."""

import os
import pwd
import random
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

LOOPBACK = "127.0.0.1"

# Cloud SDKs look for credentials at metadata addresses unless told otherwise.
OFFLINE_ENVIRONMENT = {"AWS_EC2_METADATA_DISABLED": "true", "SNOWFLAKE_DISABLE_PLATFORM_DETECTION": "true"}


def free_port():
    """A port below the ephemeral range, so that no client takes it while its server is down."""
    while True:
        port = random.SystemRandom().randrange(15000, 32000)
        with socket.socket() as probe:
            try:
                probe.bind((LOOPBACK, port))
            except OSError:
                continue
        return port


class Server:
    """Subclasses give `command` and `is_ready`, and usually `initialise`. Use one as a context manager."""

    stop_signal = signal.SIGTERM
    crash_signal = signal.SIGKILL

    def __init__(self):
        self._owner = pwd.getpwnam("nobody") if os.geteuid() == 0 else None
        # Root's own TMPDIR may be closed to other users.
        self.folder = Path(tempfile.mkdtemp(prefix="tailrace-server-", dir="/tmp" if self._owner else None))
        self._hand_over(self.folder)
        self.port = free_port()
        self.environment = {}
        self.process = None

    def initialise(self):
        """Prepares the folder, once, before the first start."""

    def command(self):
        raise NotImplementedError

    def is_ready(self):
        raise NotImplementedError

    def __enter__(self):
        try:
            self.initialise()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.crash()
        shutil.rmtree(self.folder, ignore_errors=True)

    @property
    def running(self):
        return self.process is not None and self.process.poll() is None

    @property
    def log(self):
        return (self.folder / "server.log").read_text(errors="replace")

    def start(self, timeout=120):
        if self.running:
            return
        self.process = self._spawn(self.command())
        deadline = time.monotonic() + timeout
        while not self.is_ready():
            if not self.running or time.monotonic() > deadline:
                raise RuntimeError(f"{type(self).__name__} did not start:\n{self.log[-4000:]}")
            time.sleep(0.02)

    def stop(self):
        self._end(self.stop_signal)

    def crash(self):
        self._end(self.crash_signal)

    def run_program(self, *command):
        """Runs a set-up program as the server's user."""
        if self._spawn(command).wait():
            raise RuntimeError(f"{command[0]} failed:\n{self.log[-4000:]}")

    def write_file(self, name, content):
        """Writes a file that only the server's user can read."""
        path = self.folder / name
        path.write_text(content)
        path.chmod(0o600)
        self._hand_over(path)
        return path

    def _hand_over(self, path):
        if self._owner:
            os.chown(path, self._owner.pw_uid, self._owner.pw_gid)

    def _spawn(self, command):
        owner = self._owner
        identity = {"user": owner.pw_uid, "group": owner.pw_gid, "extra_groups": []} if owner else {}
        environment = {**os.environ, **OFFLINE_ENVIRONMENT, "HOME": str(self.folder), **self.environment}
        with (self.folder / "server.log").open("ab") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            return subprocess.Popen(command, cwd=self.folder, env=environment, **streams, **identity)

    def _end(self, how):
        if not self.running:
            return
        self.process.send_signal(how)
        try:
            self.process.wait(60)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
