"""moto, an emulator of AWS, for its Glue catalog."""

import sys
import urllib.request

from tests.servers.process import LOOPBACK, Server


class GlueServer(Server):
    def __init__(self):
        super().__init__()
        # It runs on the tests' own Python, which another user may not be able to reach.
        self._owner = None

    def command(self):
        return [sys.executable, "-m", "moto.server", "--host", LOOPBACK, "--port", str(self.port)]

    def is_ready(self):
        try:
            with urllib.request.urlopen(f"http://{LOOPBACK}:{self.port}/moto-api/data.json", timeout=5):
                return True
        except OSError:
            return False

    def properties(self):
        """The target's `catalog`."""
        return {
            "type": "glue",
            "glue.endpoint": f"http://{LOOPBACK}:{self.port}",
            "glue.region": "us-east-1",
            "glue.access-key-id": "tailrace",
            "glue.secret-access-key": "not-a-real-secret",
        }

    def clear(self):
        urllib.request.urlopen(f"http://{LOOPBACK}:{self.port}/moto-api/reset", b"", timeout=60).close()
