"""The other end of the spawner: imports the libraries once, then forks a process for each request.

Its arguments are the grants of `serve --allow`.
"""

import gc
import importlib
import json
import logging
import os
import signal
import socket
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from tailrace.drivers import links
from tailrace.fleet.policy import Forbidden, Policy
from tailrace.fleet.runners import jobs, running
from tailrace.model.checkpoint import Checkpoint, CycleRecord, TableState, from_json, to_json
from tailrace.model.errors import Stopped, TailraceError, UsageError
from tailrace.model.row_values import describe_error
from tailrace.model.secrets import redact
from tailrace.model.signals import stop_on_signals
from tailrace.operations.status.report import Status
from tailrace.process_setup import make_process_lean
from tailrace.task_connectors import create_source, create_target
from tailrace.taskfile import parse_task

_GRACE_SECONDS = 6


def _warm() -> None:
    """Does once what each task would otherwise do in memory of its own. Nothing here connects or starts a thread."""
    for source, target in (("postgresql://host/a", "postgresql://host/b"), ("sqlite:///a", "duckdb:///b")):
        settings = parse_task(json.dumps({"source": source, "target": target, "tables": ["a"]}), Path("warm.yaml"))
        create_source(settings)
        create_target(settings, "default")
    from_json(Status, to_json(Status("warm")))
    for kind in (Checkpoint, CycleRecord, TableState):
        to_json(None, kind | None)
    to_json(Checkpoint())
    importlib.import_module("duckdb")
    # A collection would write to every object's page, and so unshare it.
    gc.collect()
    gc.freeze()


def _end_with(line: socket.socket) -> None:
    with suppress(OSError):
        line.recv(1)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_GRACE_SECONDS)
    os._exit(1)


def _kind_of(error: TailraceError) -> str:
    if isinstance(error, Forbidden):
        return "forbidden"
    return "usage" if isinstance(error, UsageError) else "failed"


def _serve(line: socket.socket) -> None:
    def reply(**content: Any) -> None:
        with suppress(OSError):
            line.sendall(json.dumps(content).encode() + b"\n")

    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    stop_on_signals()
    # What libraries print is not redacted, and a task outlives the server's terminal.
    nowhere = os.open(os.devnull, os.O_RDWR)
    for stream in (0, 2):
        os.dup2(nowhere, stream)
    logging.getLogger().addHandler(logging.NullHandler())
    links.watch_process()
    request = json.loads(line.makefile("rb").readline())
    if request.get("tied", True):
        threading.Thread(target=_end_with, args=(line,), daemon=True).start()
    policy = Policy(tuple(sys.argv[1:]))
    path = Path(request["path"])
    try:
        with ExitStack() as stack:
            folder = path.parent if path.parent.is_dir() else stack.enter_context(tempfile.TemporaryDirectory())
            os.chdir(folder)
            # Drivers look in the home folder for passwords, keys and settings, and elsewhere for Kerberos tickets.
            os.environ.setdefault("HOME", str(folder))
            if not policy.shares("KRB5CCNAME"):
                os.environ["KRB5CCNAME"] = "MEMORY:"
            if request["job"] == "task":
                return running.run(policy, path, request["launch"], lambda: reply(answer=None))
            answer = jobs.perform(request["job"], policy, request["text"], path, request["arguments"])
        reply(answer=answer)
    except TailraceError as error:
        reply(error=[_kind_of(error), redact(error.message), redact(error.fix)])
    except Stopped:
        reply(error=["failed", "Stopped before it was done.", ""])
    except Exception as error:
        reply(error=["failed", redact(f"Unexpected {describe_error(error)}"), "Please report this."])


def main() -> None:
    make_process_lean()
    _warm()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    channel = socket.socket(fileno=os.dup(0))
    while descriptors := socket.recv_fds(channel, 1, 1)[1]:
        # If there is no room for a process, closing the line tells the server.
        with socket.socket(fileno=descriptors[0]) as line, suppress(OSError):
            if os.fork() == 0:
                try:
                    channel.close()
                    line.set_inheritable(False)
                    _serve(line)
                finally:
                    # Threads that wait on a dead network must not keep it alive.
                    os._exit(0)


if __name__ == "__main__":
    main()
