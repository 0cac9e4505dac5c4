"""Three Ray nodes, in a network namespace with only loopback: Ray looks for cloud metadata services by default."""

import os
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests.fleet.serving import FleetServer
from tests.harness.bank import Bank
from tests.harness.compare import assert_equal
from tests.harness.waiting import wait_until
from tests.servers.postgres import PostgresServer, postgres_programs

RAY = Path(sys.executable).with_name("ray")
HEAD = "127.0.0.2:6379"


def isolated():
    return list(psutil.net_if_addrs()) == ["lo"] and "TAILRACE_TEST_ISOLATED" in os.environ


def kill_tree(process):
    with suppress(psutil.NoSuchProcess):
        for member in [process, *process.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                member.kill()


@contextmanager
def node(number, folder, environment):
    """Each has its own TAILRACE_HOME, so a task that moves finds an empty disk."""
    assert isolated()
    role = ["--head", "--include-dashboard=false", f"--temp-dir={folder}/ray"] if number == 2 else [f"--address={HEAD}"]
    ports = [f"--min-worker-port={10000 + number * 1000}", f"--max-worker-port={10999 + number * 1000}"]
    command = [RAY, "start", "--block", *role, f"--node-ip-address=127.0.0.{number}", *ports, "--disable-usage-stats"]
    command += ["--num-cpus=1", "--object-store-memory=100000000"]
    own = {"TAILRACE_HOME": f"{folder}/node{number}", "PYTHONUNBUFFERED": "1"}
    log = folder / f"node{number}.log"
    with log.open("wb") as output:
        process = psutil.Popen(command, env=os.environ | environment | own, stdout=output, stderr=output)
    try:
        wait_until(lambda: "Ray runtime started" in log.read_text() or process.poll(), log.read_text, timeout=120)
        assert process.poll() is None, log.read_text()
        yield process
    finally:
        kill_tree(process)


@pytest.mark.soak
@pytest.mark.timeout(900)
def test_tasks_move_when_their_node_dies(request, tmp_path):
    if not isolated():
        postgres_programs()  # While there is a network to install it from.
        unshare = ["unshare", "--net", *([] if os.geteuid() == 0 else ["--map-current-user", "--keep-caps"])]
        again = [sys.executable, "-m", "pytest", "-qs", "--tb=short", f"{__file__}::{request.node.name}"]
        command = [*unshare, "sh", "-c", 'ip link set lo up && exec "$@"', "sh", *again]
        assert subprocess.run(command, env=os.environ | {"TAILRACE_TEST_ISOLATED": "1"}).returncode == 0
        return
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    with ExitStack() as stack:
        # Short, since Ray makes sockets in it.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ray", dir="/tmp")))
        (folder / "ray_bootstrap_config.yaml").write_text("{}")
        environment = {"HOME": str(folder), "RAY_AUTH_MODE": "token", "RAY_USAGE_STATS_ENABLED": "0"}
        generate = [RAY, "get-auth-token", "--generate"]
        subprocess.run(generate, env=os.environ | environment, check=True, capture_output=True)
        sources, targets = (stack.enter_context(PostgresServer()) for _ in range(2))
        nodes = {f"127.0.0.{number}": stack.enter_context(node(number, folder, environment)) for number in (2, 3, 4)}
        server = stack.enter_context(FleetServer(tmp_path, "--ray", HEAD, env=environment))
        drill(server, nodes, {f"bank{n}": (sources.create_database(), targets.create_database()) for n in range(3)})


def drill(server, nodes, pairs):
    banks = [Bank(source, seed=name) for name, (source, _) in pairs.items()]
    for name, (source, target) in pairs.items():
        server.put(name, source=source.url, target=target.url)
        server.call("POST", f"/tasks/{name}/start")
    before = {name: server.wait_state(name) for name in pairs}
    with ExitStack() as writing:
        for bank in banks:
            writing.enter_context(bank.writing())
        server.crash()
        server.start()
        assert all(server.wait_state(name)["pid"] == task["pid"] for name, task in before.items())

        doomed = max(task["node"] for task in before.values())
        assert doomed != "127.0.0.2", "Ray put every task on the head"
        kill_tree(nodes[doomed])
        for name, task in before.items():
            if task["node"] == doomed:
                server.wait_until(lambda: server.task(name)["node"] not in (doomed, ""), "the move")  # noqa: B023
                print(f"{name} moved from {doomed} to {server.wait_state(name)['node']}")
            else:
                assert server.task(name)["pid"] == task["pid"]
    for name, (source, target) in pairs.items():
        assert server.call("POST", f"/tasks/{name}/verify")["equal"]
        assert_equal(source, target)
    assert {task["state"] for task in server.call("POST", "/bulk/stop?all=true")} == {"stopped"}
    assert not any(reader for source, _ in pairs.values() for reader in source.slots().values())
    assert server.call("POST", "/tasks/bank0/drop")["removed"]
    server.call("DELETE", "/tasks/bank0")
