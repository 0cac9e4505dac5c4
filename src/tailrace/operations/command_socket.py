"""The local socket by which commands reach a running task: one JSON request, one JSON reply."""

import json
import logging
import os
import selectors
import shutil
import socket
import socketserver
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from tailrace.engine.local_files import Home
from tailrace.model.errors import Stopped, TailraceError, UsageError
from tailrace.model.row_values import describe_error, describe_traceback
from tailrace.model.secrets import redact

log = logging.getLogger(__name__)

Request = dict[str, Any]

_MAX_REQUEST_BYTES = 1 << 20
_MAX_PATH_BYTES = 100
_PREFIX = "tailrace-socket-"


@contextmanager
def serving(home: Home, answer: Callable[[Request], str]) -> Iterator[None]:
    """The caller holds the task's lock. `answer` returns JSON."""

    class Handler(socketserver.StreamRequestHandler):
        def handle(self) -> None:
            with suppress(OSError, Stopped):
                try:
                    reply = "ok " + answer(json.loads(self.rfile.readline(_MAX_REQUEST_BYTES)))
                except TailraceError as error:
                    reply = "no " + json.dumps([error.exit_status, redact(error.message), redact(error.fix)])
                except (Stopped, OSError):
                    raise
                except Exception as error:
                    log.debug("A command failed.\n%s", describe_traceback(error))
                    message = redact(f"The running task could not answer: {describe_error(error)}")
                    reply = "no " + json.dumps([1, message, ""])
                self.wfile.write(reply.encode() + b"\n")

    with suppress(OSError):
        if (left := _socket_path(home).parent).name.startswith(_PREFIX):
            shutil.rmtree(left)
    with ExitStack() as folders:
        try:
            # Whoever can see the home can reach this, whatever /tmp they have.
            server = _listen(home, home.folder, Handler, folders)
        except OSError:
            # Some file systems hold no sockets, and only Linux has a way round a long path.
            server = _listen(home, Path(tempfile.gettempdir()), Handler, folders)
        stop, stopped = socket.socketpair()
        listener = threading.Thread(target=_accept, args=(server, stopped), name="commands", daemon=True)
        listener.start()
        try:
            yield
        finally:
            home.address.unlink(missing_ok=True)
            stop.send(b".")
            # Before anything is closed: a wait on a closed descriptor holds open whatever gets its number next.
            listener.join()
            for opened in (stop, stopped, server.socket):
                opened.close()


def _socket_path(home: Home) -> Path:
    return home.folder / home.address.read_text("utf-8")


@contextmanager
def _shortened(path: Path) -> Iterator[str]:
    """Another name for a socket's path, which may have only about 100 bytes."""
    if len(os.fsencode(path)) <= _MAX_PATH_BYTES:
        yield str(path)
        return
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)


def _listen(
    home: Home, parent: Path, handler: type[socketserver.BaseRequestHandler], folders: ExitStack
) -> socketserver.UnixStreamServer:
    """The socket gets a folder of its own, which no other user may enter."""
    folder = Path(folders.enter_context(tempfile.TemporaryDirectory(prefix=_PREFIX, dir=parent)))
    with _shortened(folder / "socket") as address:
        server = socketserver.ThreadingUnixStreamServer(address, handler)
    server.daemon_threads = True
    server.timeout = 0
    # A relative address holds wherever the home is mounted.
    home.write(home.address, f"{folder.name if parent == home.folder else folder}/socket")
    return server


def _accept(server: socketserver.UnixStreamServer, stopped: socket.socket) -> None:
    with selectors.PollSelector() as selector:
        selector.register(server.socket, selectors.EVENT_READ)
        selector.register(stopped, selectors.EVENT_READ)
        while stopped not in [key.fileobj for key, _ in selector.select()]:
            server.handle_request()


def ask(home: Home, request: Request, timeout: float | None = None) -> str | None:
    """The JSON reply, or None if the task is not running or ended before it answered."""
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(timeout)
            with _shortened(_socket_path(home)) as address:
                connection.connect(address)
            connection.sendall(json.dumps(request).encode() + b"\n")
            with connection.makefile("rb") as replies:
                reply = replies.readline().decode()
    except TimeoutError:
        raise TailraceError(f"The task is running, but did not answer in {timeout:g} s.") from None
    except OSError:
        return None
    if reply.startswith("no "):
        status, message, fix = json.loads(reply.removeprefix("no "))
        kind = UsageError if status == UsageError.exit_status else TailraceError
        raise kind(message, fix)
    return reply.removeprefix("ok ") if reply.endswith("\n") else None
