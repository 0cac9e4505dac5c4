"""MinIO, which speaks S3 and honours conditional writes."""

import itertools
import urllib.request

from tests.servers.process import LOOPBACK, Server
from tests.servers.programs import conda_environment

ACCESS_KEY, SECRET_KEY = "tailrace", "not-a-real-secret"


def program():
    return conda_environment("minio-server") / "bin" / "minio"


class MinioServer(Server):
    def initialise(self):
        self._numbers = itertools.count(1)
        self.environment = {
            "MINIO_ROOT_USER": ACCESS_KEY,
            "MINIO_ROOT_PASSWORD": SECRET_KEY,
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_CALLHOME_ENABLE": "off",
        }

    def command(self):
        return [program(), "server", "--quiet", "--address", f"{LOOPBACK}:{self.port}", self.folder / "data"]

    def is_ready(self):
        try:
            with urllib.request.urlopen(f"http://{LOOPBACK}:{self.port}/minio/health/cluster", timeout=5):
                return True
        except OSError:
            return False

    def options(self, port=None):
        """The keys that go beside `url` in a task file. `port` is that of a proxy."""
        endpoint = f"http://{LOOPBACK}:{port or self.port}"
        return {"endpoint": endpoint, "region": "us-east-1", "access_key": ACCESS_KEY, "secret_key": SECRET_KEY}

    def files(self):
        from pyarrow.fs import S3FileSystem

        options = self.options()
        return S3FileSystem(endpoint_override=options.pop("endpoint"), allow_bucket_creation=True, **options)

    def create_bucket(self):
        """Returns its name."""
        name = f"bucket{next(self._numbers)}"
        self.files().create_dir(name)
        return name
