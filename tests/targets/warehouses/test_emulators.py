"""Snowflake's own connector against fakesnow, as far as that goes."""

import re
import socket
import subprocess
import sys
from collections import Counter
from contextlib import closing

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from filelock import FileLock
from snowflake.connector.cursor import SnowflakeCursor

from tailrace.conformance.target_rig import Rig, delete, insert, update
from tests.servers.process import LOOPBACK, Server
from tests.servers.programs import cache_folder
from tests.targets.warehouses.drivers import WarehouseDriver

pytestmark = pytest.mark.heavy

# What fakesnow lacks, and what it is sent instead.
GAPS = {
    r", datetime_precision\b": "",
    r"^(BEGIN TRANSACTION|COMMIT)$": "SELECT 1",
}


def environment(name, *requirements):
    """The Python of a cached environment of its own, as the emulator pins what we use too."""
    folder = cache_folder() / f"venv-{name}"
    with FileLock(f"{folder}.lock"):
        if not (folder / ".complete").exists():
            subprocess.run([sys.executable, "-m", "venv", "--clear", "--without-pip", folder], check=True)
            install = ["--python", folder / "bin/python", "install", "--quiet", "--no-compile", *requirements]
            subprocess.run([sys.executable, "-m", "pip", *install], check=True, capture_output=True)
            (folder / ".complete").touch()
    return folder / "bin/python"


class Fakesnow(Server):
    def _hand_over(self, path):
        """It runs as the test's own user, as the connector writes into its stages."""
        self._owner = None

    def command(self):
        python = environment("fakesnow", "fakesnow[server]==0.12.1", "snowflake-connector-python<5")
        return [python, "-m", "uvicorn", "fakesnow.server:app", "--host", LOOPBACK, "--port", str(self.port)]

    def is_ready(self):
        with socket.socket() as probe:
            return probe.connect_ex((LOOPBACK, self.port)) == 0


@pytest.fixture
def driver(tmp_path, monkeypatch):
    def execute(cursor, statement, real=SnowflakeCursor.execute, **options):
        for pattern, instead in GAPS.items():
            statement = re.sub(pattern, instead, statement)
        return real(cursor, statement, **options)

    monkeypatch.setattr(SnowflakeCursor, "execute", execute)
    key, encryption = rsa.generate_private_key(65537, 2048), serialization.BestAvailableEncryption(b"open sesame")
    (tmp_path / "key.p8").write_bytes(
        key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, encryption)
    )
    with Fakesnow() as server:
        url = f"snowflake://etl@account:{server.port}/warehouse_db?host={LOOPBACK}&protocol=http"
        settings = {"url": url, "private_key_file": str(tmp_path / "key.p8"), "private_key_passphrase": "open sesame"}
        with closing(WarehouseDriver(settings)) as found:
            yield found


def test_key_pair_sign_in_put_copy_and_merge(rig):
    table = rig.create(rig.table())
    rig.apply(table, insert(id="1", body="it's \\ 100%s", n="1"), insert(id="2", body="", n=None))
    rig.apply(table, update("1", id="3"), delete("2"))
    assert rig.stored(table) == rig.viewed(table) == Counter([("3", "it's \\ 100%s", "1")])
    assert Rig(rig.driver, rig.stack).checkpoint == rig.checkpoint
