"""A server that a short Java program of ours starts, where the project's own launcher would listen on every address."""

from pathlib import Path

from tests.servers.process import Server

_SOURCES = Path(__file__).with_name("java")
_OPTIONS = ("-Xmx512m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-Djava.net.preferIPv4Stack=true")


class JavaServer(Server):
    """The program gets the port and the server's folder, and prints READY once it serves."""

    program = ""

    def __init__(self):
        super().__init__()
        # A catalog writes into the test's own folder, which no other user may enter.
        self._owner = None
        self._starts = 0

    def class_path(self):
        raise NotImplementedError

    def command(self):
        self._starts += 1
        options = [*_OPTIONS, f"-Djava.io.tmpdir={self.folder}", "-cp", self.class_path()]
        return ["java", *options, _SOURCES / f"{self.program}.java", str(self.port), self.folder]

    def start(self, timeout=400):
        super().start(timeout)

    def is_ready(self):
        return self.log.splitlines().count("READY") == self._starts
