"""One run of the `tailrace` command."""

import os
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tests.harness.waiting import wait_until


@dataclass(frozen=True)
class Result:
    status: int
    stdout: str
    stderr: str

    @property
    def output(self):
        return self.stdout + self.stderr

    def expect(self, status, *words):
        """Asserts the exit status, that each word was said (in any case, over any line breaks), and no traceback."""
        assert self.status == status, f"Exit status {self.status}, not {status}:\n{self.output}"
        assert "Traceback" not in self.output, self.output
        for word in words:
            assert self.says(word), f"No {word!r} in:\n{self.output}"
        return self

    def says(self, word):
        return word.lower() in " ".join(self.output.lower().split())


class Command:
    """Starts at once, in the background. Output goes to files in `folder`, so a full pipe can never stall it."""

    def __init__(self, arguments, folder, *, env=None, wrapper=()):
        self.arguments = [str(argument) for argument in arguments]
        self._output = Path(tempfile.mkdtemp(prefix="output-", dir=folder))
        with (self._output / "stdout").open("wb") as stdout, (self._output / "stderr").open("wb") as stderr:
            self.process = subprocess.Popen(
                [*wrapper, sys.executable, "-m", "tailrace", *self.arguments],
                cwd=folder,
                env={**os.environ, **{name: str(value) for name, value in (env or {}).items()}},
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
            )

    @property
    def alive(self):
        return self.process.poll() is None

    @property
    def log(self):
        return self._read("stderr")

    def assert_alive(self):
        assert self.alive, f"tailrace exited with status {self.process.returncode}:\n{self.log}"

    def wait(self, timeout=120):
        try:
            status = self.process.wait(timeout)
        except subprocess.TimeoutExpired:
            self.kill()
            raise AssertionError(f"`tailrace {' '.join(self.arguments)}` ran for {timeout} s:\n{self.log}") from None
        return Result(status, self._read("stdout"), self.log)

    def wait_until(self, condition, what, **options):
        """Like `wait_until`, but fails at once if the command exits, and shows its log."""

        def holds():
            self.assert_alive()
            return condition()

        return wait_until(holds, lambda: f"{what() if callable(what) else what}\n{self.log}", **options)

    def stop(self):
        """Sends SIGTERM, and asserts a clean exit."""
        self.assert_alive()
        self.process.send_signal(signal.SIGTERM)
        return self.wait(30).expect(0)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def _read(self, stream):
        return (self._output / stream).read_text(encoding="utf-8", errors="replace")
