import socket

import pytest

from tests.fleet.serving import FleetServer
from tests.servers.process import LOOPBACK


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """The folder that the shared server opens to tasks."""
    return tmp_path_factory.mktemp("data")


@pytest.fixture(scope="session")
def shared_server(tmp_path_factory, data):
    allowed = ("--allow", f"files:{data}", "--allow", "env:SHOP_*")
    variables = {"SHOP_PASSWORD": "from-the-environment", "UNSHARED": "kept-from-tasks"}
    with FleetServer(tmp_path_factory.mktemp("fleet"), *allowed, env=variables) as server:
        yield server


@pytest.fixture
def server(shared_server):
    """With no tasks. Ask for it after `source` and `target`, so that its tasks end before their databases."""
    yield shared_server
    shared_server.call("POST", "/bulk/stop?all=true")
    for name in shared_server.states():
        shared_server.call("DELETE", f"/tasks/{name}")


@pytest.fixture(scope="session")
def nowhere():
    """A host and port that refuse connections: bound, so that nothing else can have them, and not listening."""
    with socket.socket() as holder:
        holder.bind((LOOPBACK, 0))
        yield f"{LOOPBACK}:{holder.getsockname()[1]}"


@pytest.fixture
def folder(data, tmp_path):
    (data / tmp_path.name).mkdir()
    return data / tmp_path.name
