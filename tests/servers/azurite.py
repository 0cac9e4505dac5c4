"""Azurite, Microsoft's emulator of Azure Blob Storage."""

import base64
import itertools
import os
import socket
import subprocess

from filelock import FileLock

from tests.servers.process import LOOPBACK, Server
from tests.servers.programs import NotInstallable, cache_folder, find_or_install, installed

ACCOUNT, KEY = "tailrace", base64.b64encode(b"not-a-real-secret").decode()


def program():
    """Node, and the script that it runs."""
    # The server's user may not be able to enter a home folder.
    public = (folder for folder in installed("node") if folder.is_relative_to("/usr") and (folder / "npm").exists())
    node = find_or_install(lambda: next(public, None), conda="nodejs=22")
    prefix = cache_folder() / "azurite"
    with FileLock(cache_folder() / "azurite.lock"):
        if not (prefix / ".complete").exists():
            command = [node / "npm", "install", "--prefix", prefix, "--no-audit", "--no-fund", "--ignore-scripts"]
            environment = {**os.environ, "PATH": f"{node}{os.pathsep}{os.environ['PATH']}"}
            done = subprocess.run([*command, "azurite@3"], env=environment, capture_output=True, text=True, umask=0o022)
            if done.returncode:
                raise NotInstallable(f"npm could not install azurite:\n{done.stderr[-2000:]}")
            (prefix / ".complete").touch()
    return node / "node", prefix / "node_modules" / ".bin" / "azurite-blob"


class AzuriteServer(Server):
    def initialise(self):
        self._numbers = itertools.count(1)
        self.environment = {"AZURITE_ACCOUNTS": f"{ACCOUNT}:{KEY}"}

    def command(self):
        quiet = ["--silent", "--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck"]
        return [*program(), *quiet, "--blobHost", LOOPBACK, "--blobPort", str(self.port)]

    def is_ready(self):
        with socket.socket() as probe:
            return probe.connect_ex((LOOPBACK, self.port)) == 0

    def options(self):
        """The keys that go beside `url` in a task file."""
        return {"endpoint": f"http://{LOOPBACK}:{self.port}", "access_key": ACCOUNT, "secret_key": KEY}

    def client(self):
        from azure.storage.blob import BlobServiceClient

        credential = {"account_name": ACCOUNT, "account_key": KEY}
        return BlobServiceClient(f"http://{LOOPBACK}:{self.port}/{ACCOUNT}", credential)

    def create_container(self):
        """Returns its name."""
        name = f"container{next(self._numbers)}"
        self.client().create_container(name)
        return name
